"""Maps of a prediction: its mean, its error, a relative risk or the chance of exceeding a value."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kronfit.arguments import one_of
from kronfit.arrays import Array
from kronfit.data.labels import code_labels
from kronfit.data.table import Table
from kronfit.errors import InputError
from kronfit.plots import scales
from kronfit.plots.areas import Atlas, NoMatch, read_areas
from kronfit.plots.canvas import share_note, short, title
from kronfit.plots.layout import NothingToDraw, part_note, plane_of, timeline_of
from kronfit.plots.places import Places, check_count, draw_maps, grid_or_dots, named_as_degrees
from kronfit.plots.rows import (
    at_times,
    held_note,
    names_of,
    read_rows,
    require_columns,
    response_name,
    usual_rate,
)
from kronfit.plots.timeline import Timeline
from kronfit.spacetime.formula.axes import Levels, distinct_rows
from kronfit.spacetime.formula.design import Selection
from kronfit.spacetime.results.result import Result
from kronfit.text import listed, option

SHOWN = "mean", "estimate", "se", "lower", "upper", "risk", "exceedance"
USUAL_COORDINATES = ("x", "y"), ("easting", "northing"), ("lon", "lat"), ("longitude", "latitude")


def prediction(
    figure: Figure,
    fit: Result,
    *,
    new: Any = None,
    show: str | None = None,
    exceed: float | None = None,
    areas: Any = None,
    label: str | None = None,
    coords: Any = None,
    times: Any = None,
    by: str | None = None,
    at: Any = None,
    scale: str | None = None,
    offset: bool | None = None,
    random: Any = True,
    part: str | None = None,
    level: float = 0.95,
) -> None:
    show = ("mean" if exceed is None else "exceedance") if show is None else show
    one_of(option("show"), show, SHOWN)
    model = fit if part is None else fit.named_part(part)
    quantity = _Quantity.of(model, show, exceed, scale, offset, level)
    extra = [*names_of(coords), *names_of(by)]
    rows = read_rows(fit, new, extra, at)
    require_columns(rows, extra, new is None)
    rows, panel, captions, share = _panels(rows, timeline_of(fit), times, names_of(by))
    if areas is None:
        places, place = _points(fit, rows, coords)
        count, atlas = len(places), None
    else:
        atlas, place, count = _areas(fit, rows, areas, label)
        places = atlas.places
    values, differing = quantity.by_cell(rows, panel * count + place, len(captions) * count, random)
    values = values.reshape(len(captions), count)
    values = values if atlas is None else atlas.spread(values)
    draw_maps(figure, places, values, captions, quantity.colours(values), quantity.name)
    averaged = f", averaged over {short(', '.join(differing))}" * bool(differing)
    title(figure, quantity.heading + part_note(model) + held_note(at) + averaged + share)


class _Quantity(NamedTuple):
    """`usual` is the rate that a map of risks leaves white, if the predictions are rates."""

    fit: Result
    show: str
    exceed: float | None
    scale: str | None
    offset: bool
    level: float
    usual: float | None

    @classmethod
    def of(
        cls, fit: Result, show: str, exceed: Any, scale: Any, offset: Any, level: float
    ) -> "_Quantity":
        if exceed is not None and show != "exceedance":
            raise InputError(f"{option('exceed')} applies to {option('show', 'exceedance')} only.")
        offset = show not in ("risk", "exceedance") if offset is None else offset
        usual = None if offset or scale == "link" else usual_rate(fit)
        if show == "risk" and usual is None:
            raise InputError(
                "A relative risk is the mean without its offset, so it needs the log link and a "
                f"term such as offset(log(expected)). Use {option('show', 'mean')}."
            )
        exceed = usual if exceed is None else exceed
        if show == "exceedance" and exceed is None:
            raise InputError(f"Give the value to be exceeded, as in {option('exceed', 10)}.")
        return cls(fit, show, exceed if show == "exceedance" else None, scale, offset, level, usual)

    @property
    def subject(self) -> str:
        return response_name(self.fit, self.scale, self.offset)

    @property
    def heading(self) -> str:
        return {
            "se": f"Standard error of the predicted {self.subject}",
            "lower": f"Lower end of the {100 * self.level:g}% interval for {self.subject}",
            "upper": f"Upper end of the {100 * self.level:g}% interval for {self.subject}",
            "exceedance": f"Probability that {self.mean} is above {self.exceed or 0:.4g}",
        }.get(self.show, f"Predicted {self.subject}")

    @property
    def mean(self) -> str:
        return f"the {'mean ' * (self.usual != 1)}{self.subject}"

    @property
    def name(self) -> str:
        return {"se": "standard error", "exceedance": "probability"}.get(self.show, self.subject)

    def colours(self, values: Array) -> scales.Colours:
        if self.show == "exceedance":
            return scales.chances()
        if (
            self.usual is not None
            and self.show != "se"
            and (self.show == "risk" or self.usual == 1)
        ):
            return scales.ratios(values, self.usual)
        logged = self.fit.named_part(None).family.link == "log" or self.scale == "original"
        return scales.amounts(values, logged and self.scale != "link")

    def by_cell(
        self, rows: pd.DataFrame, cell: Array, cells: int, random: Any
    ) -> tuple[Array, list[str]]:
        """The value in each cell; and the predictors that differ within one, and are averaged."""
        fit = self.fit
        needs = fit.needs(offset=self.offset, random=random)
        require_columns(rows, needs, False)
        count = len(np.unique(cell))
        differing = [
            name
            for name in needs
            if len(distinct_rows([cell, pd.factorize(rows[name])[0]])[0]) > count
        ]
        if differing and self.show not in ("mean", "estimate", "risk"):
            raise NothingToDraw(
                f"Some places have several rows in one map, which differ in {listed(differing)}. "
                f"Only means and risks can be averaged. Choose among the rows with {option('at')} "
                f"or {option('by')}, or give {option('new')} with one row for each place."
            )
        weights = np.ones(len(rows))
        design = fit.named_part(None).design
        exposure = Selection([], True, True)
        if differing and self.usual and set(design.needs(exposure)) <= set(rows):
            weights = np.exp(design.rows(rows, exposure).offset)
        options = {"exceed": self.exceed, "level": self.level, "random": random}
        table = fit.predict(rows, self.scale, offset=self.offset, **options)
        values = table[self.show if self.show in table else "estimate"].to_numpy()
        sizes = np.bincount(cell, weights, cells)
        sums = np.bincount(cell, weights * values, cells)
        return sums / np.where(sizes > 0, sizes, np.nan), differing


def _panels(
    rows: pd.DataFrame, line: Timeline | None, times: Any, by: list[str]
) -> tuple[pd.DataFrame, Array, list[str], str]:
    """The rows to draw, each one's panel, the panels' captions, and a note on the times left out.

    Rows with no time are repeated at the fitted times. Beside `by`, the default is the last time.
    """
    share, keys = "", {}
    if line is None and times is not None:
        raise InputError(
            f"The model has no time, so leave out {option('times')}. For a map at each value of "
            f"another column, use {option('by')}."
        )
    if line is not None:
        by = [name for name in by if name != line.column]
        every = line.distinct(rows if line.column in rows else line.fitted)
        chosen = every[-1:] if by and times is None else line.chosen(every, times, None)
        check_count(len(chosen))
        share = share_note(len(chosen), len(every), " times") * (times is None)
        rows = at_times(rows, chosen)
    for name in by:
        keys[name] = _codes(rows, name)[0]
    if line is not None:
        keys[line.column] = line.locate(rows)[1]
    codes = np.column_stack([np.zeros(len(rows), int), *keys.values()])
    _, first, panel = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    check_count(len(first))
    captions = [
        ", ".join(f"{short(name)} = {short(rows[name].iloc[i])}" for name in keys) for i in first
    ]
    return rows, panel.ravel(), captions, share


def _codes(rows: pd.DataFrame, name: str) -> tuple[Array, pd.Index]:
    table = Table(rows[[name]], new=True)
    table.require(~table.empty(name), f"Column {name!r} is empty")
    return table.labels(name).codes, table.labels(name).levels


def _points(fit: Result, rows: pd.DataFrame, coords: Any) -> tuple[Places, Array]:
    """The distinct places of the rows, and each row's."""
    names, geographic = plane_of(fit) or ([], False)
    spelt = {name.casefold(): name for name in rows}
    usual = [[spelt[n] for n in pair] for pair in USUAL_COORDINATES if set(pair) <= set(spelt)]
    usual = [pair for pair in usual if fit.primary.design.response not in pair]
    chosen = names_of(coords) or (names if set(names) <= set(rows) else []) or [*usual, names][0]
    if not chosen:
        raise NothingToDraw(
            f"A map needs places. Give polygons with {option('areas')}, or name two columns of "
            f"{option('new')} with {option('coords')}."
        )
    if len(set(chosen)) != 2:
        raise InputError(f"{option('coords')} must name two columns: across, then up.")
    require_columns(rows, chosen, False)
    geographic = (geographic and chosen == names) or named_as_degrees(chosen)
    table = Table(rows[chosen], new=True, readings=fit.primary.design.readings)
    columns = [table.numbers(name) for name in chosen]
    for name, values in zip(chosen, columns, strict=True):
        table.require(np.isfinite(values), f"Column {name!r} is empty or infinite")
    points, index = distinct_rows(columns)
    return grid_or_dots(pd.DataFrame(points, columns=chosen), geographic), index


def _areas(fit: Result, rows: pd.DataFrame, areas: Any, label: Any) -> tuple[Atlas, Array, int]:
    """The areas, each row's label, and the number of labels. The model's groups are tried first."""
    terms = [term for own in fit.each(lambda own: own.design.terms) for term in own]
    axes = [axis for term in terms for axis in term.axes if isinstance(axis, Levels)]
    line, design = timeline_of(fit), fit.primary.design
    skipped = {line and line.column, design.trials, *design.parsed.response_names, "geometry"}
    others = [name for name in rows if rows[name].dtype.kind in "OUiu"]
    graphs = [name for axis in axes if axis.kernel.domain == "areas" for name in axis.columns]
    groups = [name for axis in axes for name in axis.columns]
    failures = []
    for tried in (graphs, groups, others):
        names = [name for name in tried if name in rows and name not in skipped]
        if names:
            try:
                atlas = read_areas(areas, label, {n: code_labels(rows[n]).levels for n in names})
            except NoMatch as error:
                failures.append(error)
                continue
            codes, labels = _codes(rows, atlas.column)
            return atlas, codes, len(labels)
    raise next(iter(failures), None) or InputError(
        f"To draw areas, the rows need a column of their labels. Give {option('new')} with one."
    )
