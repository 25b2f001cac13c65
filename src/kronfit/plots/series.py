"""The fitted mean through time, with its band, beside the observations."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.data.frames import as_frame
from kronfit.errors import InputError
from kronfit.plots.canvas import BLUE, GREY, MAX_PANELS, evenly_spaced, panels, short, title
from kronfit.plots.layout import Layout, NothingToDraw
from kronfit.spacetime.results.result import Result
from kronfit.text import listed


def series(
    figure: Figure,
    fit: Result,
    *,
    by: Any = None,
    groups: Any = None,
    new: Any = None,
    last: int = 100,
    level: float = 0.95,
) -> None:
    layout = Layout.of(fit.primary)
    if layout.time is None:
        raise NothingToDraw("A series needs a random term with a time axis, such as ar1(year).")
    design, axis = layout.fit.design, layout.axis(layout.time)
    names = _grouping(layout) if by is None else [by] if isinstance(by, str) else list(by)
    data = fit.data
    if not all(isinstance(name, str) and name in data for name in names):
        raise InputError(f"by= must name columns that the model uses: {listed(data.columns, 20)}.")
    when = layout.index(layout.time)
    recent = when > when.max() - number("last", last, 0.0, np.inf)
    data = data[recent]
    y = fit.observed[recent]
    chosen = _choose(data, names, y / np.maximum(_trials(data, design.trials), 1), groups)
    inputs = [name for names in fit.each(lambda own: own.design.inputs) for name in names]
    needed = [*inputs, *names, *filter(None, [design.trials])]
    future = None if new is None else as_frame(new, needed, what="new data")

    grid = panels(figure, len(chosen), 3, (3.4, 2.3) if len(chosen) > 1 else (7, 3.5), sharex=True)
    known, pooled = layout.points(layout.time)[:, 0], False
    ticks: dict[float, Any] = {}
    for panel, key in zip(grid, chosen, strict=True):
        mine = _members(data, names, key)
        frames = [data[mine]]
        if future is not None and (more := _members(future, names, key)).any():
            frames.append(future[more])
        for frame in frames:
            points, index = design.locate(axis, frame)
            x, size = points[:, 0], np.bincount(index, _trials(frame, design.trials))
            ticks |= dict(zip(x[index], frame[axis.columns[0]], strict=True))
            pooled |= len(x) < len(frame)
            _band(panel, x, _mean_at(fit, frame, index, size, level), known, frame is not frames[0])
            if frame is frames[0]:
                seen = np.bincount(index, y[mine]) / np.where(size > 0, size, np.nan)
                panel.plot(x, seen, ".", color=GREY, markersize=4 if len(x) < 80 else 2.5)
        if names:
            panel.set_title(f"{short(', '.join(names))} = {short(key)}", fontsize=9)
    times = np.array(sorted(ticks))
    for panel in grid:
        layout.mark_time(panel, [ticks[time] for time in times], times)
    figure.supxlabel(short(axis.name) + f" (the last {last:,})" * (not recent.all()), fontsize=9)
    response = short(design.response) + (f" / {short(design.trials)}" if design.trials else "")
    figure.supylabel(response + ", mean over rows" * pooled, fontsize=9)
    title(figure, f"Observed (dots), and the fitted mean with its {100 * level:g}% band")


def _grouping(layout: Layout) -> list[str]:
    """The term's other columns; but not the sites if, as in a survey, they are seldom revisited."""
    axes = list(layout.others)
    if layout.space is not None:
        visits = np.bincount(layout.index(layout.space))
        axes = [layout.space, *axes] if np.median(visits[visits > 0]) >= 3 else axes
    return list(dict.fromkeys(name for j in axes for name in layout.axis(j).columns))


def _choose(data: pd.DataFrame, names: list[str], y: Array, wanted: Any) -> list[tuple[Any, ...]]:
    """The groups to draw: by default six well-observed ones, from the lowest to the highest."""
    if not names:
        return [()]
    grouped = pd.Series(y, data.index).groupby([data[name] for name in names], observed=True)
    table = grouped.agg(["size", "mean"])
    if wanted is None:
        ranked = table[table["size"] >= table["size"].median() / 2].sort_values("mean").index
        wanted = ranked[evenly_spaced(len(ranked), 6)]
    wanted = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
    keys = [key if isinstance(key, tuple) else (key,) for key in wanted]
    if not 0 < len(keys) <= MAX_PANELS:
        raise InputError(f"groups= must hold from 1 to {MAX_PANELS} groups, not {len(keys)}.")
    for key in keys:
        if len(key) != len(names) or not _members(data, names, key).any():
            raise InputError(
                f"No row drawn has {', '.join(names)} = {short(key)}. "
                f"There are {listed(table.index, 4)}."
            )
    return keys


def _members(frame: pd.DataFrame, names: list[str], key: tuple[Any, ...]) -> Array:
    mask = np.ones(len(frame), dtype=bool)
    for name, value in zip(names, key, strict=True):
        mask &= frame[name].isin([value]).to_numpy(bool)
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
