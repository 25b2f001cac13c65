"""The fitted mean through time, with its band, beside the observations."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.data.frames import as_frame
from kronfit.data.labels import code_labels, find_labels
from kronfit.errors import InputError
from kronfit.plots.canvas import BLUE, GREY, MAX_PANELS, evenly_spaced, panels, short, title
from kronfit.plots.layout import NothingToDraw, layouts, timeline_of
from kronfit.plots.rows import names_of, response_name
from kronfit.plots.stations import station_names
from kronfit.spacetime.formula.bases import Covariates
from kronfit.spacetime.results.result import Result
from kronfit.text import listed, option


def series(
    figure: Figure,
    fit: Result,
    *,
    by: Any = None,
    groups: Any = None,
    new: Any = None,
    last: int = 100,
    level: float = 0.95,
    names: Any = None,
    label: str | None = None,
) -> None:
    line = timeline_of(fit, any_line=True)
    if line is None:
        raise NothingToDraw("A series needs a time in the model, as in ar1(year) or C(year).")
    design, data = fit.primary.design, fit.data
    columns = _grouping(fit, line.column) if by is None else names_of(by)
    if not all(name in data for name in columns):
        raise InputError(
            f"{option('by')} must name columns that the model uses: {listed(data.columns, 20)}."
        )
    called = station_names(fit, columns, names, label)
    known, when = line.locate(data)
    recent = when > when.max() - number("last", last, 0.0, np.inf)
    data, y = data[recent], fit.observed[recent]
    share = y / np.maximum(_trials(data, design.trials), 1)
    chosen = _choose(data, columns, share, _keys(groups, called))
    needed = [*fit.needs(), *columns, *filter(None, [design.trials])]
    future = None if new is None else design.as_fitted(as_frame(new, needed, what="new data"))

    grid = panels(figure, len(chosen), 3, (3.4, 2.3) if len(chosen) > 1 else (7, 3.5), sharex=True)
    pooled, drawn = False, []
    for panel, key in zip(grid, chosen, strict=True):
        mine = _members(data, columns, key)
        frames = [data[mine]]
        if future is not None and (more := _members(future, columns, key)).any():
            frames.append(future[more])
        for frame in frames:
            x, index = line.locate(frame)
            size = np.bincount(index, _trials(frame, design.trials))
            drawn.append(frame[[line.column]])
            pooled |= len(x) < len(frame)
            _band(panel, x, _mean_at(fit, frame, index, size, level), known, frame is not frames[0])
            if frame is frames[0]:
                seen = np.bincount(index, y[mine]) / np.where(size > 0, size, np.nan)
                panel.plot(x, seen, ".", color=GREY, markersize=4 if len(x) < 80 else 2.5)
        if columns:
            coded = f"{short(', '.join(columns))} = {short(key)}"
            panel.set_title(short(called[key], 40) if key in called else coded, fontsize=9)
    for panel in grid:
        line.mark(panel, pd.concat(drawn))
    figure.supxlabel(short(line.column) + f" (the last {last:,})" * (not recent.all()), fontsize=9)
    figure.supylabel(response_name(fit, None, True) + ", mean over rows" * pooled, fontsize=9)
    title(figure, f"Observed (dots), and the fitted mean with its {100 * level:g}% band")


def _grouping(fit: Result, time: str) -> list[str]:
    """The main term's other columns; but not sites that, as in a survey, are seldom revisited."""
    layout = next((own for own in layouts(fit) if not own.fit.design.terms[own.k].smooth), None)
    if layout is None:
        return []
    axes = [j for j in layout.others if not isinstance(layout.axis(j), Covariates)]
    if layout.space is not None:
        visits = np.bincount(layout.index(layout.space))
        axes = [layout.space, *axes] if np.median(visits[visits > 0]) >= 3 else axes
    columns = (name for j in axes for name in layout.axis(j).columns)
    return [name for name in dict.fromkeys(columns) if name != time]


def _keys(groups: Any, called: dict[tuple[Any, ...], Any]) -> list[tuple[Any, ...]] | None:
    """The groups that were asked for, by their names or by the values of their columns."""
    if groups is None:
        return None
    by_name = {name: key for key, name in called.items()}
    wanted = list(groups) if pd.api.types.is_list_like(groups) else [groups]
    for key in wanted if called and len(next(iter(called))) > 1 else ():
        if isinstance(key, str) and key not in by_name:
            raise InputError(f"No station is called {key!r}. There are {listed(by_name)}.")
    return [key if isinstance(key, tuple) else by_name.get(key, (key,)) for key in wanted]


def _choose(data: pd.DataFrame, names: list[str], y: Array, keys: Any) -> list[tuple[Any, ...]]:
    """The groups to draw: by default six well-observed ones, from the lowest to the highest."""
    if not names:
        return [()]
    grouped = pd.Series(y, data.index).groupby([data[name] for name in names], observed=True)
    table = grouped.agg(["size", "mean"])
    if keys is None:
        ranked = table[table["size"] >= table["size"].median() / 2].sort_values("mean").index
        keys = _keys(ranked[evenly_spaced(len(ranked), 6)], {})
    if not 0 < len(keys) <= MAX_PANELS:
        raise InputError(
            f"{option('groups')} must hold from 1 to {MAX_PANELS} groups, not {len(keys)}."
        )
    for key in keys:
        if len(key) != len(names) or not _members(data, names, key).any():
            raise InputError(
                f"No row drawn has {', '.join(names)} = {short(key)}. "
                f"There are {listed(table.index, 4)}."
            )
    return [next(data[_members(data, names, key)][names].itertuples(False, None)) for key in keys]


def _members(frame: pd.DataFrame, names: list[str], key: tuple[Any, ...]) -> Array:
    mask = np.ones(len(frame), dtype=bool)
    for name, value in zip(names, key, strict=True):
        labels = code_labels(frame[name])
        mask &= labels.codes == find_labels(pd.Index([value]), labels.levels)[0]
    return mask


def _trials(frame: pd.DataFrame, column: str | None) -> Array:
    return np.ones(len(frame)) if column is None else frame[column].to_numpy(float)


def _mean_at(fit: Result, frame: pd.DataFrame, index: Array, size: Array, level: float) -> Array:
    """The estimate and interval of the mean over the rows at each time."""
    ends = ["estimate", "lower", "upper"]
    if len(size) == len(frame):
        return fit.predict(frame, level=level)[ends].to_numpy()[np.argsort(index)].T
    key = "`time`"  # no formula can name a column with backticks in it
    totals = fit.total(frame.assign(**{key: index}), by=key, level=level, scale="response")
    return totals[ends].to_numpy().T / np.where(size > 0, size, np.nan)


def _band(panel: Any, x: Array, values: Array, known: Array, is_new: bool) -> None:
    """The line stops where this group skips a time that others have."""
    breaks = np.flatnonzero(np.diff(np.searchsorted(known, x)) > 1) + 1
    for run in np.split(np.arange(len(x)), breaks):
        estimate, lower, upper = values[:, run]
        if len(run) > 1:
            panel.fill_between(x[run], lower, upper, color=BLUE, alpha=0.25, linewidth=0)
            panel.plot(x[run], estimate, "--" if is_new else "-", color=BLUE, linewidth=1.2)
        else:
            panel.vlines(x[run], lower, upper, color=BLUE, alpha=0.25, linewidth=4)
            panel.plot(x[run], estimate, "_", color=BLUE, markersize=4)
