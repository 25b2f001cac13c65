"""A random term's fitted values: maps by time, or whatever its axes allow."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from kronfit.arguments import one_of
from kronfit.arrays import Array
from kronfit.data.labels import find_labels
from kronfit.errors import InputError
from kronfit.plots.canvas import (
    BLUE,
    DIVERGING,
    GREY,
    MAX_PANELS,
    colour_bar,
    evenly_spaced,
    label_ticks,
    panels,
    short,
    title,
)
from kronfit.plots.layout import Layout
from kronfit.spacetime.fields.rows import TermRows
from kronfit.spacetime.formula.axes import Levels
from kronfit.spacetime.results.estimates import z_value
from kronfit.spacetime.results.result import Result
from kronfit.text import listed

MESH = 4000  # the cells of one map
MAX_STRIPES = 300  # the rows, and the columns, of a heat map


def field(
    figure: Figure,
    fit: Result,
    *,
    term: str | int | None = None,
    part: str | None = None,
    times: Any = None,
    at: Mapping[str, Any] | None = None,
    show: str = "estimate",
    areas: Any = None,
) -> None:
    one_of("show", show, ("estimate", "se"))
    view = _View(Layout.of(fit.named_part(part), term), at or {}, show)
    layout = view.layout
    if times is not None and layout.time is None:
        raise InputError(f"{layout.title} has no time axis, so leave out times=.")
    if areas is not None and (layout.space is None or layout.is_map):
        raise InputError(f"{layout.title} is not over labelled areas, so leave out areas=.")
    if layout.is_map or areas is not None:
        _maps(figure, view, view.times(times, 8), areas)
    elif layout.space is not None and layout.time is not None:
        _stripes(figure, view, view.times(times, MAX_STRIPES))
    else:
        _profile(figure, view, view.times(times, 2000))
    title(figure, ", ".join([layout.title, *view.held_text]))


class _View:
    """A term at chosen places and times, with any further axes held at one level each."""

    def __init__(self, layout: Layout, at: Mapping[str, Any], show: str) -> None:
        self.layout, self.show = layout, show
        self.held: dict[int, Array] = {}
        self.held_text = []
        names = {layout.axis(j).name: j for j in layout.others}
        if not isinstance(at, Mapping) or not set(at) <= set(names):
            raise InputError(f"at= must be a dict whose keys are among: {listed(list(names))}.")
        for name, j in names.items():
            labels = layout.axis(j).labels
            code = find_labels(pd.Index([at[name]]), labels)[0] if name in at else 0
            if code < 0:
                raise InputError(f"{name} has no level {at[name]!r}. It has {listed(labels)}.")
            self.held[j] = layout.points(j)[[code]]
            self.held_text.append(f"{short(name)} = {short(labels[code])}")

    @property
    def quantity(self) -> str:
        slopes = self.layout.fit.design.terms[self.layout.k].slopes
        what = f"change in the slope of {short(slopes[0].text)}" if slopes else "effect"
        return "standard error" if self.show == "se" else f"{what}, link scale"

    def times(self, wanted: Any, most: int) -> pd.DataFrame:
        """The times to draw, as a frame of the time column; one empty row if there is none."""
        layout = self.layout
        if layout.time is None:
            return pd.DataFrame(index=[0])
        column = layout.axis(layout.time).columns[0]
        if wanted is not None:
            values = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
            if not values or pd.isna(values).any():
                raise InputError("times= must hold at least one time, and no empty value.")
            return pd.DataFrame({column: values})
        first = np.zeros(len(layout.points(layout.time)), dtype=int)
        first[layout.index(layout.time)] = layout.fit.rows.kept
        return layout.fit.design.frame[[column]].iloc[first[evenly_spaced(len(first), most)]]

    def evaluate(self, sites: tuple[Array, Array] | None, times: pd.DataFrame, se: bool) -> Array:
        """The mode and, if asked, its standard error, with shape (1 or 2, times, sites)."""
        layout, fit = self.layout, self.layout.fit
        count = 1 if sites is None else len(sites[1])
        when, where = np.divmod(np.arange(len(times) * count), count)
        located = []
        for j, axis in enumerate(fit.design.terms[layout.k].axes):
            if j in self.held:
                located.append((self.held[j], np.zeros_like(when)))
            elif j == layout.space and sites is not None:
                located.append((sites[0], sites[1][where]))
            else:
                points, index = fit.design.locate(axis, times)
                located.append((points, index[when]))
        rows = fit.rows.take(np.zeros_like(when))
        terms = [own.silenced(len(when)) for own in rows.terms]
        terms[layout.k] = TermRows(tuple(p for p, _ in located), tuple(i for _, i in located))
        rows = replace(rows, X=0 * rows.X, offset=0 * rows.offset, terms=tuple(terms))
        if se:
            moments = fit.latent.moments(rows, of="part")
            values = np.array([moments.mode, np.sqrt(moments.variance)])
        else:
            values = np.empty((1, len(when)))
            for block in fit.latent.blocks(rows, fit.latent.targets(rows)):
                values[0, block.rows] = block.mode
        return values.reshape(-1, len(times), count)

    def shown(
        self, sites: tuple[Array, Array], times: pd.DataFrame
    ) -> tuple[Array, dict[str, Any]]:
        """The values to colour by, and the colour scale for all of them."""
        values = self.evaluate(sites, times, self.show == "se")[-1]
        top = float(np.abs(values).max()) or 1.0
        if self.show == "se":
            return values, {"cmap": "viridis", "norm": Normalize(0, top)}
        return values, {"cmap": DIVERGING, "norm": Normalize(-top, top)}


def _maps(figure: Figure, view: _View, times: pd.DataFrame, areas: Any) -> None:
    if len(times) > MAX_PANELS:
        raise InputError(f"One figure holds at most {MAX_PANELS} maps, not {len(times)}.")
    painter = _Surface(view.layout) if areas is None else _Areas(view.layout, areas)
    values, colours = view.shown(painter.sites, times)
    width = 5.0 if len(times) == 1 else 2.5 if len(times) > 3 else 3.2
    size = width, width * float(np.clip(painter.tallness, 0.4, 1.4)) + 0.25
    grid = panels(figure, len(times), 4, size, sharex=True, sharey=True)
    for panel, own, time in zip(grid, values, times.to_numpy(dtype=object), strict=True):
        painter.paint(panel, own, colours)
        if len(time):
            panel.set_title(f"{short(times.columns[0])} = {short(time[0])}", fontsize=9)
    figure.supxlabel(short(painter.names[0]), fontsize=9)
    figure.supylabel(short(painter.names[1]), fontsize=9)
    colour_bar(figure, grid, ScalarMappable(**colours), view.quantity)


class _Surface:
    """The field on a regular mesh, left blank far from every site."""

    def __init__(self, layout: Layout) -> None:
        assert layout.space is not None
        self.layout, self.frame = layout, layout.sites()
        self.names = list(self.frame.columns)
        low, high = self.frame.min().to_numpy(), self.frame.max().to_numpy()
        margin = 0.05 * np.maximum(high - low, 0.2 * (high - low).max() or 1.0)
        low, high = low - margin, high + margin
        squeeze = 1.0
        if layout.axis(layout.space).geographic:
            low, high = np.maximum(low, [-360, -90]), np.minimum(high, [360, 90])
            squeeze = max(np.cos(np.radians(self.frame.iloc[:, 1].mean())), 0.1)
        self.tallness = (high - low)[1] / (high - low)[0] / squeeze
        counts = np.sqrt(MESH * np.clip(self.tallness, 0.1, 10) ** np.array([-1.0, 1.0]))
        self.lines = list(map(np.linspace, low, high, counts.astype(int)))
        mesh = np.column_stack([line.ravel() for line in np.meshgrid(*self.lines)])
        sites, scale = self.frame.to_numpy(), np.array([squeeze, 1.0])
        tree = KDTree(sites * scale)
        gaps = tree.query(tree.data, k=[min(2, len(sites))])[0]
        radius = max(1.5 * np.quantile(gaps, 0.9), 0.025 * np.hypot(*((high - low) * scale)))
        self.near = np.asarray(tree.query(mesh * scale)[0] <= radius)
        cells = pd.DataFrame(mesh[self.near], columns=self.names)
        self.sites = layout.fit.design.locate(layout.axis(layout.space), cells)

    def paint(self, panel: Any, values: Array, colours: dict[str, Any]) -> None:
        image = np.full(len(self.near), np.nan)
        image[self.near] = values
        panel.pcolormesh(*self.lines, image.reshape(len(self.lines[1]), -1), **colours)
        if len(self.frame) <= 500:
            panel.scatter(*self.frame.to_numpy().T, s=2, c=GREY, linewidths=0)
        panel.set_facecolor("#e4e4e4")
        self.layout.shape_map(panel, self.frame)


class _Areas:
    """The field at labelled areas, drawn as the user's polygons or at their centres."""

    def __init__(self, layout: Layout, areas: Any) -> None:
        assert layout.space is not None
        self.polygons = hasattr(areas, "total_bounds")
        if not self.polygons and not (isinstance(areas, pd.DataFrame) and areas.shape[1] == 2):
            raise InputError(
                "areas= must be indexed by the areas' labels, and be a GeoDataFrame or a "
                "DataFrame with two columns of coordinates."
            )
        labels = layout.axis(layout.space).labels
        codes = find_labels(areas.index, labels)
        if (codes < 0).all():
            raise InputError(
                f"The index of areas= must hold labels such as {listed(labels, 3)}, "
                f"but holds {listed(areas.index, 3)}. Use set_index()."
            )
        self.areas = areas[codes >= 0]
        self.sites = layout.points(layout.space), codes[codes >= 0]
        self.names = ["", ""] if self.polygons else list(areas.columns)
        corners = self.areas.total_bounds.reshape(2, 2) if self.polygons else self.areas.to_numpy()
        width, height = np.ptp(corners, axis=0)
        self.tallness = height / width if width else 1.0

    def paint(self, panel: Any, values: Array, colours: dict[str, Any]) -> None:
        style = {"edgecolor": GREY, "linewidth": 0.2}
        if self.polygons:
            fill = list(map(tuple, ScalarMappable(**colours).to_rgba(values)))
            self.areas.geometry.plot(ax=panel, color=fill, **style)
            panel.set_axis_off()
        else:
            size = float(np.clip(6000 / len(values), 4, 80))
            panel.scatter(*self.areas.to_numpy().T, c=values, s=size, **style, **colours)
            panel.set_aspect("equal")
            panel.locator_params(nbins=4)


def _stripes(figure: Figure, view: _View, times: pd.DataFrame) -> None:
    """One row for each site of a transect or, in order of their means, each area or group."""
    layout = view.layout
    assert layout.space is not None
    axis, points = layout.axis(layout.space), layout.points(layout.space)
    chosen = evenly_spaced(len(points), MAX_STRIPES)
    values, colours = view.shown((points, chosen), times)
    transect = points.shape[1] == 1 and not isinstance(axis, Levels)
    order = np.arange(len(chosen)) if transect else np.argsort(values.mean(axis=0))
    (panel,) = panels(figure, 1, 1, (7.5, float(np.clip(0.13 * len(chosen), 2.5, 6.5))))
    panel.imshow(values.T[order], aspect="auto", origin="lower", interpolation="nearest", **colours)
    label_ticks(panel.xaxis, times.iloc[:, 0], 11)
    label_ticks(panel.yaxis, axis.labels[chosen[order]], 50)
    panel.set_xlabel(short(times.columns[0]))
    name = short(axis.name) + _share(len(chosen), len(points))
    panel.set_ylabel(name if transect else f"{name}, in order of the mean")
    colour_bar(figure, panel, ScalarMappable(**colours), view.quantity)


def _profile(figure: Figure, view: _View, times: pd.DataFrame) -> None:
    """A term with one axis: a curve in time, or sorted effects, with 95% intervals."""
    layout = view.layout
    (panel,) = panels(figure, 1, 1, (7.0, 3.2))
    if layout.space is None:
        assert layout.time is not None
        axis = layout.axis(layout.time)
        points, index = layout.fit.design.locate(axis, times)
        mode, se = view.evaluate(None, times, True)[:, :, 0]
        order = np.argsort(index)
        x = points[index[order], 0]
        layout.mark_time(panel, times.iloc[order, 0], x)
        panel.set_xlabel(short(axis.name))
    else:
        axis, points = layout.axis(layout.space), layout.points(layout.space)
        chosen = evenly_spaced(len(points), MAX_STRIPES)
        mode, se = view.evaluate((points, chosen), times, True)[:, 0]
        order, x = np.argsort(mode), np.arange(len(chosen))
        label_ticks(panel.xaxis, axis.labels[chosen[order]], 50)
        panel.set_xlabel(short(axis.name) + _share(len(chosen), len(points)))
    y = (se if view.show == "se" else mode)[order]
    panel.plot(x, y, "-" if layout.space is None else ".", color=BLUE)
    if view.show == "estimate":
        band = panel.fill_between if layout.space is None else panel.vlines
        margin = z_value(0.95) * se[order]
        band(x, y - margin, y + margin, color=BLUE, alpha=0.3)
    panel.axhline(0, color=GREY, linewidth=0.6)
    panel.set_ylabel(view.quantity)


def _share(shown: int, total: int) -> str:
    return f" ({shown:,} of {total:,})" if shown < total else ""
