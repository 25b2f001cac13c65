"""A random term's fitted values: maps by time, or whatever its axes allow."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kronfit.arguments import one_of
from kronfit.arrays import Array
from kronfit.data.labels import find_labels
from kronfit.errors import InputError
from kronfit.plots import scales
from kronfit.plots.areas import read_areas
from kronfit.plots.canvas import (
    BLUE,
    GREY,
    evenly_spaced,
    label_ticks,
    panels,
    share_note,
    short,
    title,
)
from kronfit.plots.layout import Layout
from kronfit.plots.modes import mode_at
from kronfit.plots.places import Places, Surface, check_count, draw_maps
from kronfit.plots.rows import held_values
from kronfit.plots.timeline import MOST_MAPS
from kronfit.spacetime.fields.rows import TermRows
from kronfit.spacetime.formula.axes import Levels
from kronfit.spacetime.formula.bases import Covariates
from kronfit.spacetime.results.estimates import z_value
from kronfit.spacetime.results.result import Result
from kronfit.text import listed, option

MAX_STRIPES = 300  # the rows, and the columns, of a heat map
Sites = tuple[Array, Array]  # distinct points, and the one at each place


def field(
    figure: Figure,
    fit: Result,
    *,
    term: str | int | None = None,
    part: str | None = None,
    times: Any = None,
    at: Any = None,
    show: str = "estimate",
    areas: Any = None,
    label: str | None = None,
) -> None:
    one_of(option("show"), show, ("estimate", "se"))
    layout = Layout.of(fit.named_part(part), term, held_values(at))
    view = _View(layout, held_values(at), show)
    if times is not None and layout.time is None:
        raise InputError(f"{layout.title} has no time axis, so leave out {option('times')}.")
    if areas is not None and not layout.is_labelled:
        raise InputError(
            f"{layout.title} is not over labelled areas, so leave out {option('areas')}."
        )
    share = ""
    if layout.is_map or areas is not None:
        share = _maps(figure, view, times, areas, label)
    elif layout.space is not None and layout.time is not None:
        _stripes(figure, view, view.times(times, MAX_STRIPES))
    else:
        _profiles(figure, view, view.times(times, 2000))
    title(figure, ", ".join([layout.title, *view.held_text]) + view.share + share)


class _View:
    """A term at chosen places and times, with any further axes held at one level each.

    A term with one of time and space has instead a panel for each level of one further axis.
    """

    def __init__(self, layout: Layout, at: Any, show: str) -> None:
        self.layout, self.show, self.line = layout, show, layout.timeline
        names = {layout.axis(j).name: j for j in layout.others}
        if not set(at) <= set(names):
            raise InputError(f"{option('at')} takes only these names: {listed(list(names))}.")
        free = [j for name, j in names.items() if name not in at]
        facet = free[0] if free and None in (layout.time, layout.space) else None
        held, self.held_text, self.share = {}, [], ""
        for name, j in names.items():
            labels = layout.axis(j).labels
            held[j] = find_labels(pd.Index([at[name]]), labels)[0] if name in at else 0
            if held[j] < 0:
                raise InputError(f"{name} has no level {at[name]!r}. It has {listed(labels)}.")
            self.held_text += [self._caption(j, held[j])] * (j != facet)
        self.facets = [("", held)]
        if facet is not None:
            count = len(layout.axis(facet).labels)
            codes = evenly_spaced(count, MOST_MAPS)
            self.facets = [(self._caption(facet, code), held | {facet: code}) for code in codes]
            self.share = share_note(len(codes), count, " levels")

    def _caption(self, j: int, code: int) -> str:
        axis = self.layout.axis(j)
        level = short(axis.labels[code])
        if isinstance(axis, Covariates):
            return level if level == "Intercept" else f"slope of {level}"
        return f"{short(axis.name)} = {level}"

    @property
    def quantity(self) -> str:
        slopes = self.layout.fit.design.terms[self.layout.k].slopes
        what = f"change in the slope of {short(slopes[0].text)}" if slopes else "effect"
        return "standard error" if self.show == "se" else f"{what}, link scale"

    def times(self, wanted: Any, most: int | None) -> pd.DataFrame:
        """The times to draw, as a frame of the time column; one empty row if there is none."""
        line = self.line
        return pd.DataFrame(index=[0]) if line is None else line.chosen(line.fitted, wanted, most)

    def evaluate(self, sites: Sites | None, times: pd.DataFrame, se: bool) -> Array:
        """The mode and, if asked, its standard error, with shape (1 or 2, facets, times, sites)."""
        return np.stack([self._evaluate(held, sites, times, se) for _, held in self.facets], axis=1)

    def _evaluate(
        self, held: dict[int, int], sites: Sites | None, times: pd.DataFrame, se: bool
    ) -> Array:
        layout, fit = self.layout, self.layout.fit
        term, count = fit.design.terms[layout.k], 1 if sites is None else len(sites[1])
        when, where = np.divmod(np.arange(len(times) * count), count)
        located = []
        for j, axis in enumerate(term.axes):
            if j in held:
                effects = isinstance(axis, Covariates)
                levels = np.eye(len(axis.labels)) if effects else layout.points(j)
                located.append((levels[[held[j]]], np.zeros_like(when)))
            elif j == layout.space and sites is not None:
                located.append((sites[0], sites[1][where]))
            else:
                points, index = fit.design.locate(axis, times)
                located.append((points, index[when]))
        rows = fit.rows.take(np.zeros_like(when))
        terms = [own.silenced(len(when)) for own in rows.terms]
        terms[layout.k] = TermRows(tuple(p for p, _ in located), tuple(i for _, i in located))
        X = 0 * rows.X
        for name, column in term.unpenalised(terms[layout.k]):  # such as the slope of rw2
            if name in fit.design.columns:
                X[:, fit.design.columns.index(name)] = column
        rows = replace(rows, X=X, offset=0 * rows.offset, terms=tuple(terms))
        if se:
            moments = fit.latent.moments(rows, of="part")
            values = np.array([moments.mode, np.sqrt(moments.variance)])
        else:
            values = mode_at(fit, rows)
        return values.reshape(-1, len(times), count)

    def shown(self, sites: Sites, times: pd.DataFrame) -> tuple[Array, scales.Colours]:
        """The values to colour by, with a row for each facet or time; and their colour scale."""
        values = self.evaluate(sites, times, self.show == "se")[-1].reshape(-1, len(sites[1]))
        return values, (scales.from_zero if self.show == "se" else scales.about_zero)(values)


def _maps(figure: Figure, view: _View, wanted: Any, areas: Any, label: str | None) -> str:
    """Gives a note on the times that are left out."""
    layout, line, times = view.layout, view.line, view.times(wanted, None)
    assert layout.space is not None
    check_count(len(times))
    axis, points = layout.axis(layout.space), layout.points(layout.space)
    places: Places
    if areas is None:
        places = surface = Surface(layout.sites(), axis.geographic)
        values, colours = view.shown(layout.fit.design.locate(axis, surface.frame), times)
    else:
        atlas = read_areas(areas, label, {axis.name: axis.labels})
        values, colours = view.shown((points, np.arange(len(points))), times)
        places, values = atlas.places, atlas.spread(values)
    captions = [caption for caption, _ in view.facets]
    if line is not None:
        captions = [line.caption(time) for time in times[line.column]]
    draw_maps(figure, places, values, captions, colours, view.quantity)
    if line is None or wanted is not None:
        return ""
    return share_note(len(times), len(line.distinct(line.fitted)), " times")


def _stripes(figure: Figure, view: _View, times: pd.DataFrame) -> None:
    """One row for each site of a transect or, in order of their means, each area or group."""
    layout = view.layout
    assert layout.space is not None
    axis, points = layout.axis(layout.space), layout.points(layout.space)
    chosen = evenly_spaced(len(points), MAX_STRIPES)
    values, colours = view.shown((points, chosen), times)
    transect = points.shape[1] == 1 and not isinstance(axis, Levels)
    order = np.arange(len(chosen))
    if not transect:  # a walk sums to zero over time, so its areas go by their change
        means, flat = values.mean(axis=0), np.ptp(values.mean(axis=0)) < 0.02 * np.ptp(values)
        order = np.argsort(values[-1] - values[0] if flat else means)
    (panel,) = panels(figure, 1, 1, (7.5, float(np.clip(0.13 * len(chosen), 2.5, 6.5))))
    style = {"aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    panel.imshow(values.T[order], **style, **colours.style)
    label_ticks(panel.xaxis, times.iloc[:, 0], 11)
    label_ticks(panel.yaxis, axis.labels[chosen[order]], 50)
    panel.set_xlabel(short(times.columns[0]))
    name = short(axis.name) + share_note(len(chosen), len(points))
    panel.set_ylabel(
        name if transect else f"{name}, in order of the {'change' if flat else 'mean'}"
    )
    colours.explain(figure, panel, view.quantity)


def _profiles(figure: Figure, view: _View, times: pd.DataFrame) -> None:
    """Curves in time, or effects in the order of the first panel's, with 95% intervals."""
    layout, line, count = view.layout, view.line, len(view.facets)
    grid = panels(figure, count, 1 + (count > 3), (7.0, 3.2) if count == 1 else (6.0, 2.2))
    if line is not None:
        modes, errors = view.evaluate(None, times, True)[..., 0]
        distinct, index = line.locate(times)
        order = np.argsort(index)
        x, name = distinct[index[order]], short(line.column)
    else:
        assert layout.space is not None
        axis, points = layout.axis(layout.space), layout.points(layout.space)
        chosen = evenly_spaced(len(points), MAX_STRIPES)
        modes, errors = view.evaluate((points, chosen), times, True)[:, :, 0]
        order, x = np.argsort(modes[0]), np.arange(len(chosen))
        name = short(axis.name) + share_note(len(chosen), len(points))
    joined = layout.time is not None and not isinstance(layout.axis(layout.time), Levels)
    for panel, (caption, _), mode, se in zip(grid, view.facets, modes, errors, strict=True):
        y = (se if view.show == "se" else mode)[order]
        panel.plot(x, y, "-" if joined else ".", color=BLUE)
        if view.show == "estimate":
            band, margin = panel.fill_between if joined else panel.vlines, z_value(0.95) * se[order]
            band(x, y - margin, y + margin, color=BLUE, alpha=0.3, linewidth=0 if joined else 1.5)
        panel.axhline(0, color=GREY, linewidth=0.6)
        panel.set_title(caption, fontsize=9)
        if line is not None:
            line.mark(panel, times)
        else:
            label_ticks(panel.xaxis, axis.labels[chosen[order]], 40)
    figure.supxlabel(name, fontsize=9)
    figure.supylabel(view.quantity, fontsize=9)
