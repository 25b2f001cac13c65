"""The empirical space-time variogram over the fitted one.

Both are of the response on the link scale, less its expectation. A count or a 0/1 response
adds noise to that in no closed form, so the fitted variogram is the mean of the same statistic
over data simulated from the fit. That covers every family and every sum of terms. Smooths count
as fixed effects, so they keep their fitted curves.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy.sparse.csgraph import dijkstra

from kronfit.arguments import whole_number
from kronfit.arrays import Array, Rng, Seed, generator_from
from kronfit.plots.canvas import BLUE, GREEN, GREY, ORANGE, panels, short, title
from kronfit.plots.layout import Layout, NothingToDraw
from kronfit.plots.modes import with_smooths_fixed
from kronfit.plots.pairs import Pairs
from kronfit.spacetime.families import Response
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.formula.axes import Levels
from kronfit.spacetime.formula.bases import Covariates
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.predictor import Predictor
from kronfit.spacetime.results.result import Result

MAX_PAIRS = 200_000  # for each curve
FEWEST_PAIRS = 20  # for each point
BINS = 12


class Curve(NamedTuple):
    """Pairs of rows, each with its distance or lag `x` and its bin. `lag` is None along time."""

    lag: float | None
    left: Array
    right: Array
    x: Array
    bins: Array

    def average(self, values: Array) -> Array:
        counts = np.bincount(self.bins)
        enough = counts >= FEWEST_PAIRS
        return np.bincount(self.bins, values)[enough] / counts[enough]

    def semivariance(self, values: Array) -> Array:
        return self.average((values[self.left] - values[self.right]) ** 2 / 2)


def variogram(
    figure: Figure,
    fit: Result,
    *,
    term: str | int | None = None,
    part: str | None = None,
    simulations: int = 39,
    rng: Seed = 0,
) -> None:
    layout = Layout.of(fit.named_part(part), term)
    if term is None and layout.fit.design.terms[layout.k].smooth and not layout.is_map:
        raise NothingToDraw("A variogram needs a random term over space or time.")
    generator = np.random.default_rng(generator_from(rng).integers(2**63))
    curves = [curve for curve in _curves(layout, generator) if len(curve.average(curve.x))]
    if not curves:
        raise NothingToDraw(f"{layout.title} has too few pairs in space or time for a variogram.")
    results = [
        [curve.semivariance(values) for curve in curves]
        for values in _departures(layout.fit, whole_number("simulations", simulations), generator)
    ]
    kinds = list(dict.fromkeys(curve.lag is None for curve in curves))
    grid = panels(figure, len(kinds), 2, (4.2, 3.3))
    colours = iter([BLUE, ORANGE, GREEN])
    for curve, (observed, *simulated) in zip(curves, zip(*results, strict=True), strict=True):
        panel, x = grid[kinds.index(curve.lag is None)], curve.average(curve.x)
        colour = GREY if curve.lag is None else next(colours)
        ends = np.quantile(simulated, [0.025, 0.975], axis=0, method="weibull")
        panel.fill_between(x, *ends, color=colour, alpha=0.13, linewidth=0)
        panel.plot(x, np.mean(simulated, axis=0), color=colour, linewidth=1.2)
        label = None if curve.lag is None or layout.time is None else f"lag {curve.lag:.3g}"
        panel.plot(x, observed, "o", color=colour, markersize=4, label=label)
    for panel, along_time in zip(grid, kinds, strict=True):
        j = layout.time if along_time else layout.space
        assert j is not None
        axis = layout.axis(j)
        if along_time:
            place = ", at one site" * (layout.space is not None)
            panel.set_xlabel(
                f"lag in {short(axis.name)}{f' ({axis.unit}s)' * bool(axis.unit)}{place}"
            )
        else:
            steps = axis.kernel.domain == "areas"
            unit = f" ({axis.unit})" * bool(axis.unit)
            panel.set_xlabel("steps between areas" if steps else f"distance{unit}")
        panel.set_xlim(left=min(panel.get_xlim()[0], 0))
        panel.set_ylim(bottom=0)
    grid[0].set_ylabel("semivariance, link scale")
    lags, names = grid[0].get_legend_handles_labels()
    keys = [Line2D([], [], color=GREY, marker="o", ms=4, ls=""), Line2D([], [], color=GREY)]
    figure.legend(
        [*keys, Patch(color=GREY, alpha=0.2, linewidth=0), *lags],
        ["data", "fitted", "95% of data sets from the fit", *names],
        loc="outside lower center",
        ncols=3 * len(grid),
        fontsize=8,
        frameon=False,
    )
    title(figure, f"Variogram for {layout.title}")


def _departures(fit: Fit, count: int, rng: Rng) -> Iterator[Array]:
    """On the link scale, the response less its expectation: the data's, then simulated ones."""
    rows = with_smooths_fixed(fit)
    predictor = Predictor([fit], [rows], pd.RangeIndex(fit.n_obs))

    def simulated() -> Iterator[Array]:
        for part in blocks(count, fit.n_obs):
            for y in predictor.simulate(part.stop - part.start, False, rng):
                yield fit.family.initial(Response(y, rows.trials))

    # Zeros and ones do not follow the fixed effects far, so taking those away would add a trend.
    expected = rows.offset + rows.X @ fit.beta if fit.family.quadratic else sum(simulated()) / count
    yield fit.family.initial(fit.model.response) - expected
    yield from (values - expected for values in simulated())


def _curves(layout: Layout, rng: Rng) -> Iterator[Curve]:
    groups = np.zeros(layout.fit.n_obs, dtype=np.int64)
    for j in (j for j in layout.others if not isinstance(layout.axis(j), Covariates)):
        groups = pd.factorize(groups * len(layout.points(j)) + layout.index(j))[0]
    times, when = np.zeros(1), np.zeros_like(groups)
    if layout.time is not None:
        times, when = layout.times()
    step = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
    max_lag = int(np.ceil(np.ptp(times) / step / 2))

    space = layout.space
    if space is not None and (
        not isinstance(layout.axis(space), Levels) or layout.axis(space).kernel.domain == "areas"
    ):
        pairs = Pairs(groups, times, when)
        for lag in sorted({0, min(1, max_lag), min(4, max_lag)}):
            left, right = pairs.within((lag - 0.5) * step, (lag + 0.5) * step, MAX_PAIRS, rng)
            if len(left):
                x = _distances(layout, space, layout.index(space)[left], layout.index(space)[right])
                near = x <= (limit := _limit(layout, space, x))
                bins = np.ceil(x[near] / limit * BINS).astype(int)  # the same site has bin 0
                yield Curve(lag * step, left[near], right[near], x[near], bins)
    if max_lag:
        if space is not None:
            groups = pd.factorize(groups * len(layout.points(space)) + layout.index(space))[0]
        pairs, longest = Pairs(groups, times, when), min(max_lag, 2 * BINS)
        left, right = pairs.within(step / 2, (longest + 0.5) * step, MAX_PAIRS, rng)
        x = times[when[right]] - times[when[left]]
        yield Curve(None, left, right, x, np.rint(x / step).astype(int))


def _distances(layout: Layout, j: int, a: Array, b: Array) -> Array:
    """Between sites; between areas, the number of borders crossed."""
    points, kernel = layout.points(j), layout.axis(j).kernel
    if kernel.domain != "areas":
        return np.linalg.norm(points[a] - points[b], axis=1)
    links, steps = abs(kernel.laplacian) > 0, np.empty(len(a))
    for part in blocks(len(points), len(points)):
        sources, own = np.arange(len(points))[part], (a >= part.start) & (a < part.stop)
        table = dijkstra(links, indices=sources, unweighted=True, limit=BINS)
        steps[own] = table[a[own] - part.start, b[own]]
    return steps


def _limit(layout: Layout, j: int, x: Array) -> float:
    """Half the extent of the sites: beyond that, only those on the edge have partners."""
    if layout.axis(j).kernel.domain == "areas":
        return float(np.clip(np.quantile(np.minimum(x, BINS), 0.8), 2, BINS))
    return float(np.linalg.norm(np.ptp(layout.points(j), axis=0))) / 2 or 1.0
