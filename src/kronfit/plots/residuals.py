"""Checks of the quantile residuals, which are independent and standard normal if the model holds.

They are set against the fixed effects and not the fitted values. Those contain the field's mode,
which follows the noise, so even a true model would show a trend.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import betaincinv, ndtri

from kronfit.arrays import Array, Seed
from kronfit.data.labels import code_labels
from kronfit.plots.canvas import (
    BLUE,
    GREY,
    ORANGE,
    evenly_spaced,
    label_ticks,
    panels,
    short,
    title,
)
from kronfit.plots.layout import plane_of, timeline_of
from kronfit.plots.modes import with_smooths_fixed
from kronfit.plots.places import Dots
from kronfit.plots.scales import about_zero
from kronfit.spacetime.formula.axes import distinct_rows
from kronfit.spacetime.results.result import Result

MAX_DOTS, MOST_COLUMNS = 4000, 5
QUARTILES = np.array([0.25, 0.5, 0.75])


def residuals(figure: Figure, fit: Result, *, rng: Seed = 0) -> None:
    first, data = fit.primary, fit.data
    values = fit.residuals(rng=rng).to_numpy()
    line, plane = timeline_of(fit, any_line=True), plane_of(fit)
    rows = with_smooths_fixed(first)
    fixed = rows.offset + rows.X @ first.beta
    varies = bool(np.ptp(fixed) > 1e-9 * np.abs(fixed).max())
    columns = _further_columns(fit, [line.column] if line else [])
    count = 1 + varies + (line is not None) + (plane is not None) + len(columns)
    grid = iter(panels(figure, count, 2 if count == 4 else 3, (3.6, 2.9)))
    _quantiles(next(grid), values)
    if varies:
        name = "fixed effects and offset" + " of presence" * bool(first.part)
        _trend(next(grid), fixed, values, name)
    for name in columns:
        _against(next(grid), data[name], values)
    if line is not None:
        panel, (times, when) = next(grid), line.locate(data)
        _trend(panel, times[when], values, short(line.column))
        line.mark(panel, data)
    if plane is not None:
        _by_site(figure, next(grid), data[plane[0]], plane[1], values)
    title(figure, "Quantile residuals")


def _further_columns(fit: Result, drawn: list[str]) -> list[str]:
    """Those of the smooths and of the family's formulas, whose shapes may be too simple."""
    names = []
    for design in fit.each(lambda own: own.design):
        curves = [t.axes[0].columns for t in design.terms if t.smooth]
        names += [columns[0] for columns in curves if len(columns) == 1]
        names += [name for own in design.parsed.others.values() for name in own.predictor_names]
    return [n for n in dict.fromkeys(names) if n in fit.data and n not in drawn][:MOST_COLUMNS]


def _against(panel: Any, column: pd.Series, values: Array) -> None:
    if column.dtype.kind in "iuf":
        return _trend(panel, column.to_numpy(float), values, short(column.name))
    labels = code_labels(column)
    _trend(panel, labels.codes, values, short(column.name), 0.25)
    label_ticks(panel.xaxis, labels.levels, 12)


def _quantiles(panel: Any, values: Array) -> None:
    n = len(values)
    tails = np.arange(min(n, 200))
    rank = np.unique(np.r_[tails, evenly_spaced(n, 1000), n - 1 - tails]) + 1
    expected, low, high = ndtri(betaincinv(rank, n + 1 - rank, np.c_[[0.5, 0.025, 0.975]]))
    panel.fill_between(expected, low, high, color=GREY, alpha=0.2, linewidth=0)
    panel.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
    panel.plot(expected, np.sort(values)[rank - 1], ".", color=BLUE, markersize=3)
    panel.set(xlabel="normal quantile", ylabel="residual")
    panel.set_title("Distribution, with a 95% band for each dot", fontsize=9)


def _trend(panel: Any, x: Array, values: Array, name: str, jitter: float = 0.0) -> None:
    rng = np.random.default_rng(0)
    dots = rng.choice(len(x), min(len(x), MAX_DOTS), replace=False)
    across = x[dots] + rng.uniform(-jitter, jitter, len(dots))
    panel.plot(across, values[dots], ".", color=BLUE, markersize=2.5, alpha=0.35, mew=0)
    edges = np.quantile(x, np.linspace(0, 1, int(np.clip(len(x) // 60, 1, 20)) + 1)[1:-1])
    bins = x if jitter else np.searchsorted(edges, x, side="right")
    members = [bins == b for b in np.unique(bins)]
    observed = [np.quantile(values[m], QUARTILES) for m in members]
    panel.plot([x[m].mean() for m in members], observed, ".-", color=ORANGE, lw=1, markersize=3)
    for expected in ndtri(QUARTILES):
        panel.axhline(expected, color=GREY, linewidth=0.6, linestyle="--")
    panel.set(xlabel=name, ylabel="residual")
    panel.set_title("Quartiles, and where they should lie", fontsize=9)


def _by_site(
    figure: Figure, panel: Any, where: pd.DataFrame, geographic: bool, values: Array
) -> None:
    points, index = distinct_rows(list(where.to_numpy(float).T))
    score = np.bincount(index, values) / np.sqrt(np.bincount(index))
    colours = about_zero(np.array([4.0]))
    Dots(pd.DataFrame(points, columns=where.columns), geographic).paint(panel, score, colours)
    colours.explain(figure, panel, "")
    panel.set(xlabel=short(where.columns[0]), ylabel=short(where.columns[1]))
    panel.set_title("Each site's mean, as a z-score", fontsize=9)
