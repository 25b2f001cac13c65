"""Checks of the quantile residuals, which are independent and standard normal if the model holds.

They are set against the fixed effects and not the fitted values. Those contain the field's mode,
which follows the noise, so even a true model would show a trend.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import betaincinv, ndtri

from kronfit.arrays import Array, Seed
from kronfit.plots.canvas import (
    BLUE,
    DIVERGING,
    GREY,
    ORANGE,
    colour_bar,
    evenly_spaced,
    panels,
    short,
    title,
)
from kronfit.plots.layout import Layout
from kronfit.spacetime.results.result import Result

MAX_DOTS = 4000
QUARTILES = np.array([0.25, 0.5, 0.75])


def residuals(figure: Figure, fit: Result, *, rng: Seed = 0) -> None:
    first = fit.primary
    values = fit.residuals(rng=rng).to_numpy()
    layout = Layout.of(first) if first.terms else None
    fixed = first.rows.offset + first.rows.X @ first.beta
    varies = bool(np.ptp(fixed) > 1e-9 * np.abs(fixed).max())
    timed, mapped = bool(layout and layout.time is not None), bool(layout and layout.is_map)
    count = 1 + varies + timed + mapped
    grid = iter(panels(figure, count, 2 if count == 4 else 3, (3.6, 2.9)))
    _quantiles(next(grid), values)
    if varies:
        name = "fixed effects and offset" + " of presence" * bool(first.part)
        _trend(next(grid), fixed, values, name)
    if layout and layout.time is not None:
        panel, times = next(grid), layout.points(layout.time)[layout.index(layout.time), 0]
        _trend(panel, times, values, short(layout.axis(layout.time).name))
        layout.mark_time(panel)
    if layout and mapped:
        _by_site(figure, next(grid), layout, values)
    title(figure, "Quantile residuals")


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


def _trend(panel: Any, x: Array, values: Array, name: str) -> None:
    dots = np.random.default_rng(0).choice(len(x), min(len(x), MAX_DOTS), replace=False)
    panel.plot(x[dots], values[dots], ".", color=BLUE, markersize=2.5, alpha=0.35, mew=0)
    edges = np.quantile(x, np.linspace(0, 1, int(np.clip(len(x) // 60, 1, 20)) + 1)[1:-1])
    bins = np.searchsorted(edges, x, side="right")
    members = [bins == b for b in np.unique(bins)]
    observed = [np.quantile(values[m], QUARTILES) for m in members]
    panel.plot([x[m].mean() for m in members], observed, ".-", color=ORANGE, lw=1, markersize=3)
    for expected in ndtri(QUARTILES):
        panel.axhline(expected, color=GREY, linewidth=0.6, linestyle="--")
    panel.set(xlabel=name, ylabel="residual")
    panel.set_title("Quartiles, and where they should lie", fontsize=9)


def _by_site(figure: Figure, panel: Any, layout: Layout, values: Array) -> None:
    assert layout.space is not None
    sites, index = layout.sites(), layout.index(layout.space)
    counts = np.bincount(index, minlength=len(sites))
    score = np.bincount(index, values, len(sites)) / np.sqrt(np.maximum(counts, 1))
    size = float(np.clip(4000 / len(sites), 3, 60))
    style = {"cmap": DIVERGING, "vmin": -4, "vmax": 4, "edgecolors": GREY, "linewidths": 0.2}
    seen = counts > 0
    dots = panel.scatter(*sites.to_numpy()[seen].T, c=score[seen], s=size, **style)
    colour_bar(figure, panel, dots)
    layout.shape_map(panel, sites)
    panel.set(xlabel=short(sites.columns[0]), ylabel=short(sites.columns[1]))
    panel.set_title("Each site's mean, as a z-score", fontsize=9)
