"""Figures for the Kronecker MLE: its factors, the samples its shape needs, and flip-flop's path."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from kronfit.matrix.plain_iteration import FlipFlop
from kronfit.matrix.results.estimate import Estimate
from kronfit.matrix.results.information import correlations_of
from kronfit.matrix.theory.plan import Plan
from kronfit.matrix.theory.thresholds import sample_size
from kronfit.plots.canvas import (
    BLUE,
    DIVERGING,
    GREY,
    colour_bar,
    evenly_spaced,
    label_ticks,
    panels,
    short,
    title,
)

MAX_LENGTHS = 1500


def factors(figure: Figure, fit: Estimate) -> None:
    """Each factor as correlations, above its relative variances."""
    count = len(fit.shape)
    figure.set_size_inches(3.9 * count + 1.0, 5.4)
    maps, bars = figure.subplots(2, count, squeeze=False, height_ratios=[3.5, 1], sharex="col")
    for k, (upper, lower) in enumerate(zip(maps, bars, strict=True)):
        factor, labels = np.asarray(fit.factors[k]), fit.labels[k]
        correlation = correlations_of(factor)[0]
        image = upper.imshow(correlation, cmap=DIVERGING, vmin=-1, vmax=1, aspect="auto")
        upper.set_title(f"{short(fit.names[k])}: {fit.structure[k]}", fontsize=10)
        lower.stairs(factor.diagonal(), np.arange(len(factor) + 1) - 0.5, fill=True, color=BLUE)
        lower.spines[["top", "right"]].set_visible(False)
        for axis, most in ((upper.yaxis, 25), (lower.xaxis, 20)):
            if labels is None:
                label_ticks(axis, range(len(factor)), 8)
            else:
                label_ticks(axis, labels, most)
        for panel in (upper, lower):
            panel.tick_params(labelsize=8)
    bars[0].set_ylabel("relative\nvariance", fontsize=9)
    colour_bar(figure, maps, image, "correlation")
    title(figure, f"Factors of the covariance (n = {fit.n:,}, verdict {fit.verdict})")


def thresholds(figure: Figure, fit: Estimate | Plan) -> None:
    """For each axis, the verdict at other lengths and sample sizes, with the other axes kept."""
    shape, rank = fit.shape, _mean_rank(fit)
    names = fit.names if isinstance(fit, Estimate) else range(1, len(shape) + 1)
    grid = panels(figure, len(shape), 3, (3.9, 3.3), sharey=True)
    top = 2.0 * max(fit.n or 0, 5)
    for k, panel in enumerate(grid):
        lengths = np.union1d(evenly_spaced(3 * max(shape), MAX_LENGTHS) + 1, [shape[k]])
        sizes = [sample_size((*shape[:k], int(m), *shape[k + 1 :]), rank) for m in lengths]
        exists, unique = np.array([(size.exists, size.unique) for size in sizes]).T - 0.5
        edges = np.r_[0.5, (lengths[1:] + lengths[:-1]) / 2, lengths[-1] + 0.5]
        top = max(top, 1.5 * unique.max())
        for values, colour, label in (
            (np.full(len(lengths), 1e18), "#cfe6f5", "unique"),
            (unique, "#f0c649", "exists, may not be unique"),
            (exists, "#e69a72", "no MLE"),
        ):
            panel.stairs(values, edges, baseline=0.5, fill=True, color=colour, label=label)
        panel.axvline(shape[k], color=GREY, linewidth=0.6, linestyle="--")
        if fit.n:
            panel.plot(shape[k], fit.n, "*", color="black", markersize=10, label=f"n = {fit.n:,}")
        panel.set(xlim=(0.5, edges[-1]), xlabel=f"length of axis: {short(names[k])}", yscale="log")
        panel.locator_params(axis="x", integer=True)
    for panel in grid:
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if top < 3000 else (1,)))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda n, _: f"{n:,.0f}" if n >= 1 else ""))
        panel.yaxis.set_minor_formatter(NullFormatter())
    grid[0].set(ylim=(0.6, top), ylabel="samples")
    handles, labels = grid[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    mean = {0: "zero mean", 1: "free mean"}.get(rank, f"mean of rank {rank}")
    title(figure, f"The MLE for complete data in general position: unstructured factors, {mean}")


def trace(figure: Figure, fit: FlipFlop) -> None:
    """The log-likelihood, the residual and each factor's condition number, sweep by sweep."""
    table, grid = fit.trace, panels(figure, 3, 3, (3.4, 2.8))
    grid[0].plot(table["sweep"], table["loglik"], color=BLUE)
    grid[1].semilogy(table["sweep"], table["residual"].clip(lower=1e-17), color=BLUE)
    for name in table.columns[3:]:
        grid[2].semilogy(table["sweep"], table[name], label=short(name))
    grid[2].legend(fontsize=8, frameon=False)
    for panel, name in zip(grid, ("log-likelihood", "residual", "condition number"), strict=True):
        panel.set(xlabel="sweep", ylabel=name)
        panel.locator_params(axis="x", integer=True)
    title(figure, f"Flip-flop: {fit.outcome} (verdict {fit.verdict})")


def _mean_rank(fit: Estimate | Plan) -> int:
    if isinstance(fit, Plan):
        return fit.mean_rank
    return int(fit.mean_model != "zero") if fit.terms is None else len(fit.terms)
