"""The covariance of the observed cells as one matrix: any model, a few thousand cells."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, matmul, routine
from kronfit.linalg.symmetric import (
    cholesky,
    half_inverse,
    invert_triangle,
    mirror,
    symmetric_times,
)
from kronfit.spacetime.fields.entries import Entries, correlated_until
from kronfit.spacetime.fields.grid import Field, Grid, Projection, distinct_cells
from kronfit.spacetime.fields.targets import Target, prior_variance
from kronfit.spacetime.solvers.base import (
    MAX_SIGNAL,
    PLAIN,
    Cost,
    Posterior,
    Solver,
    Stopping,
    Sweep,
    filtered_diagonal,
    noise_of,
    seconds,
)
from kronfit.spacetime.solvers.explained import explained_variance

SINGLE_FROM = 300  # cells, from which rough steps gain from single precision
SMALLEST_BLOCK = 128


def ordered_cells(grids: Sequence[Grid]) -> tuple[Array, Array]:
    """`distinct_cells`, with the independent levels of the largest term, or its times, together."""
    first, cell = distinct_cells(grids, grids[0].rows)
    axes = [d for grid in sorted(grids, key=lambda grid: -grid.size) for d in grid.dimensions]
    lead = max((d for d in axes if d.source is not None), key=lambda d: d.factor.kernel.independent)
    order = np.argsort(lead.index[first], kind="stable")
    return first[order], np.argsort(order)[cell]


def _independent_blocks(ends: Sequence[Array]) -> list[slice]:
    """The diagonal blocks outside which every term is zero. Small ones are merged."""
    reach = np.maximum.accumulate(np.max(ends, axis=0))
    cuts = np.flatnonzero(reach == np.arange(1, len(reach) + 1))[:-1] + 1
    cuts = cuts[np.diff(cuts // SMALLEST_BLOCK, prepend=0) > 0]
    return [slice(*pair) for pair in pairwise([0, *cuts.tolist(), len(reach)])]


class Dense(Solver):
    name, can_be_shared = "dense", True

    def __init__(self, grids: Sequence[Grid], first: Array, cell: Array) -> None:
        self.grids, self.first = grids, first
        self.projection = Projection(cell[None], None, len(first))
        self.entries = [Entries(grid, first) for grid in grids]
        self.blocks = _independent_blocks([correlated_until(grid, first) for grid in grids])
        self.order = max(block.stop - block.start for block in self.blocks)
        self.can_be_rough = self.order >= SINGLE_FROM

    @staticmethod
    def cost(grids: Sequence[Grid], first: Array, columns: int) -> Cost:
        cells, ends = float(len(first)), [correlated_until(grid, first) for grid in grids]
        flops = sum(float(block.stop - block.start) ** 3 for block in _independent_blocks(ends))
        entries = sum(
            (1.0 + len(grid.slots)) * (own - np.arange(cells)).sum()
            for grid, own in zip(grids, ends, strict=True)
        )
        time = seconds(flops + 2 * columns * cells**2, 5 * entries + 3 * cells**2, 300 + 3 * cells)
        return Cost(time, 8.0 * (2 * entries + 3 * cells**2))

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        return DensePosterior(self, [grid.at(theta) for grid in self.grids], weights, rough)


class DensePosterior(Posterior):
    """With N = W^-1 on the cells, G = (K + N)^-1 and V = N - N G N.

    Off the diagonal that product keeps its relative accuracy however large the noise is.
    """

    def __init__(self, solver: Dense, fields: Sequence[Field], weights: Array, rough: bool) -> None:
        self.fields, self.weights, self._first = fields, weights, solver.first
        self._cells = solver.projection
        # By slot: the derivative of K, as a scale and a matrix.
        self._slopes = {
            slot: (1.0 if slot == field.grid.slot else field.variance, panels)
            for field, entries in zip(fields, solver.entries, strict=True)
            for slot, panels in entries.at(field).items()
        }
        terms = [(field.variance, self._slopes[field.grid.slot][1]) for field in fields]
        prior = np.sum([variance * panels.diagonal() for variance, panels in terms], axis=0)
        pooled = self._cells.scatter(weights[None])[0]
        self.rough = (
            rough and solver.can_be_rough and inner(prior, pooled) < MAX_SIGNAL * len(prior)
        )
        dtype: Any = np.float32 if self.rough else float
        self._noise = noise_of(pooled.astype(dtype), float(prior.max()) or 1.0)

        # Products of tiny entries would be subnormal, which is slow.
        upper = np.full((len(prior),) * 2, 1e-12 * prior.mean() * self.rough, dtype)
        for variance, panels in terms:
            panels.add_to(upper, variance)
        np.fill_diagonal(upper, prior + self._noise)
        self._logdet = -float(np.log(np.abs(self._noise), dtype=float).sum())
        for own in solver.blocks:
            inverse, logdet = _invert_signed(upper[own, own].T, self._noise[own] < 0)
            upper[own, own.stop :] = upper[own, : own.start] = 0.0
            if not np.shares_memory(inverse, upper):
                upper[own, own] = inverse.T
            self._logdet += logdet

        self._traces = {k: m.product_diagonal(upper) for k, (_, m) in self._slopes.items()}
        times_prior = np.sum([f.variance * self._traces[f.grid.slot] for f in fields], axis=0)
        self._diagonal = upper.diagonal().astype(float)
        self._variances = filtered_diagonal(self._noise, self._diagonal, times_prior)
        np.fill_diagonal(upper, 0.0)
        self._off_diagonal = upper.T

    def logdet(self) -> float:
        return self._logdet

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        b = self._cells.scatter(block)
        across = symmetric_times(self._off_diagonal, (b * self._noise).astype(self._noise.dtype))
        return self._cells.gather(self._variances * b - self._noise * across)

    def sweep(self, parameters: int) -> Sweep:
        gradient = np.zeros(parameters)
        for slot, (scale, _) in self._slopes.items():
            gradient[slot] = scale * self._traces[slot].sum()
        return Sweep(self._cells.gather(self._variances[None])[0], gradient)

    def derivatives(self, vector: Array) -> dict[int, Array]:
        cells, gather = self._cells.scatter(vector[None]), self._cells.gather
        return {k: gather(scale * m.times(cells))[0] for k, (scale, m) in self._slopes.items()}

    def quadratics(self, block: Array, parameters: int) -> Array:
        cells, sums = self._cells.scatter(block), np.zeros(parameters)
        for slot, (scale, panels) in self._slopes.items():
            sums[slot] = scale * inner(panels.times(cells), cells)
        return sums

    @cached_property
    def _inverse(self) -> Array:
        inverse = mirror(self._off_diagonal.astype(float, "F")).T
        np.fill_diagonal(inverse, self._diagonal)
        return inverse

    def variance_at(self, targets: Sequence[Target]) -> Array:
        pairs = list(zip(self.fields, targets, strict=True))
        prior = np.sum([prior_variance(*pair) for pair in pairs], axis=0)
        return prior - explained_variance(pairs, self._first, self._inverse)


def _invert_signed(lower: Array, negative: Array) -> tuple[Array, float]:
    """The lower triangle of (K + N)^-1, and log |det|, from that triangle, which it may overwrite.

    K^-1 + W is positive definite only if the Schur complement of the cells with `negative` noise is
    negative definite. They are eliminated last.
    """
    cells = np.flatnonzero(negative)
    if len(cells):
        later = np.arange(len(lower)) >= cells[:, None]
        coupling = np.where(later, lower.T[cells], lower[cells])
        lower[cells], lower[:, cells], corner = 0.0, 0.0, coupling[:, cells]
        lower[cells, cells], coupling[:, cells] = 1.0, 0.0
    factor = cholesky(lower)
    logdet = 2 * float(np.log(factor.diagonal(), dtype=float).sum())
    inverse = half_inverse(factor)
    if not len(cells):
        return inverse, logdet
    inverse[cells, cells] = 0.0
    gain = symmetric_times(inverse, coupling)
    factor = cholesky(matmul(gain, coupling.T) - corner)
    logdet += 2 * float(np.log(factor.diagonal(), dtype=float).sum())
    gain[range(len(cells)), cells] = -1.0
    half = matmul(invert_triangle(factor), gain)
    return routine("syrk", half.dtype)(-1.0, half.T, 1.0, inverse, lower=1, overwrite_c=1), logdet
