"""The sparse solver's model by conjugate gradients, where its factor would be too large.

For a probe z of random signs let y = R z and x = R M^-1 z, so that x y' has the mean V. Every
estimate is a mean over probes of products of those, in which the parts that are known, such as the
squared shocks, are replaced by their means. The probes stay fixed during the fit.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import inner
from kronfit.linalg.krylov import Run, conjugate_gradients
from kronfit.spacetime.fields.extension import AnyGrid
from kronfit.spacetime.fields.neighbours import SummedGrid
from kronfit.spacetime.solvers.base import Cost, Posterior, Sweep, seconds
from kronfit.spacetime.solvers.lumped import WIDTH, Coloured, Lumped
from kronfit.spacetime.solvers.refinement import KrylovPosterior, KrylovSolver
from kronfit.spacetime.solvers.sparse import side_by_side, sparse_term

PROBES, TOLERANCE, STEPS = (32, 8), 3e-3, 8
DRAWS = 256  # probes for the variances of predictions


class SparseIterative(KrylovSolver):
    """The first of the `grids` is the summed one, and any others have independent cells."""

    name = "sparse-iterative"

    def __init__(self, grids: Sequence[AnyGrid], seed: int) -> None:
        self.grids, self.terms = grids, list(map(sparse_term, grids))
        self.matrix = side_by_side([term.projection for term in self.terms]).matrix
        super().__init__(self.matrix.shape[1], seed, PROBES, True)
        self.order = 2 * WIDTH

    @staticmethod
    def cost(grids: Sequence[AnyGrid], seed: int, columns: int) -> Cost:
        summed, cells = grids[0], sum(grid.size for grid in grids)
        assert isinstance(summed, SummedGrid)
        vectors = PROBES[0] + 2 * columns
        time = seconds(
            entries=STEPS * vectors * cells * (0.7 * summed.count + 10), calls=3e4 * STEPS
        )
        return Cost(time, 8.0 * cells * (8 * summed.count + 4 * vectors + DRAWS))

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        return SparseIterativePosterior(self, theta, weights, rough)


class SparseIterativePosterior(KrylovPosterior):
    _solver: SparseIterative
    _white: Lumped

    def __init__(self, solver: SparseIterative, theta: Array, weights: Array, rough: bool) -> None:
        self._solver, self.weights, self.rough = solver, weights, rough
        self.fields: list[Any] = [grid.at(theta) for grid in solver.grids]
        others = [np.full(f.grid.size, 1 / f.variance) for f in self.fields[1:]]
        data = sparse.csr_array(solver.matrix.T @ (solver.matrix * weights[:, None]))
        projections = [term.projection for term in solver.terms]
        self._white = Lumped(self.fields[0], np.concatenate([[], *others]), projections, data)

    def _signal(self) -> float:
        return float(np.abs(self.weights).sum() * self.fields[0].covariance.variances.mean()) / 30

    def _probes(self, count: int, stream: int) -> Iterator[tuple[Array, Run]]:
        """A cell's signs go by its row, so that they stay when the neighbours change."""
        solver, rng = self._solver, np.random.default_rng([self._solver.seed, stream])
        rank = np.argsort(np.argsort(self.fields[0].grid.lines[:, -1]))
        nodes = np.r_[rank, len(rank) : solver.size]
        for start in range(0, count, 2 * WIDTH):
            signs = rng.integers(2, size=(min(2 * WIDTH, count - start), solver.size), dtype="i1")
            z = (2 * signs.take(nodes, axis=1) - 1).astype(solver.dtype)
            yield z, conjugate_gradients(self._white.apply, z, TOLERANCE)

    @cached_property
    def _probed(self) -> tuple[Array, Coloured, Coloured]:
        """log det M by each probe, y, and x - y."""
        [(z, run)] = self._probes(self._solver.probes[self.rough], 0)
        coloured = self._white.coloured
        return run.quadrature(np.log), coloured(z), coloured(run.solution - z)

    @cached_property
    def _logdets(self) -> Array:
        return self._probed[0] + self._white.logdet

    def sweep(self, parameters: int) -> Sweep:
        solver, gradient, (_, y, change) = self._solver, np.zeros(parameters), self._probed
        known = self._white.variances
        on_rows, shocks = solver.matrix @ y.x, solver.matrix @ y.shocks
        variances = _mean(on_rows - shocks, on_rows - shocks) + _mean(
            solver.matrix @ change.x, on_rows
        )
        for slot, slope in self._summed_gradient(y, change, known):
            gradient[slot] += slope
        start = solver.terms[0].size
        for field in self.fields[1:]:
            own = slice(start, start := start + field.grid.size)
            mean = np.mean(known[own] + _mean(change.x[own], y.x[own]))
            gradient[field.grid.slot] += (
                field.grid.size * (1 - mean / field.variance) / field.variance
            )
        return Sweep(variances + solver.matrix**2 @ known, gradient)

    def _summed_gradient(
        self, y: Coloured, change: Coloured, known: Array
    ) -> Iterator[tuple[int, float]]:
        """As in `SummedTerm`. A cell's residual is its shock less the part of B x that it lost."""
        field, own, n = self.fields[0], self._white.parts(y.x.dtype), len(y.predicted)
        lost, left = (1 - own.shrink) * y.predicted, field.regressions.left
        residual, moved = (
            y.shocks[:n] - lost,
            change.shocks[:n] - (1 - own.shrink) * change.predicted,
        )
        by_left = (1 - (known[:n] + _mean(lost, lost) + _mean(moved, residual)) / left) / left
        against_y, against_change = (2 * lost - moved) / own.left, -residual / own.left
        for slot, (b, d) in field.slopes.by_slot.items():
            matrix = field.grid.pattern.matrix(b.astype(y.x.dtype))
            forms = _mean(against_y, matrix @ y.x[:n]) + _mean(
                against_change, matrix @ change.x[:n]
            )
            yield slot, inner(by_left, d) + forms.sum()

    @cached_property
    def _draws(self) -> list[list[Array]]:
        probes = self._probes(int(np.clip(1e8 / self._solver.size, 64, DRAWS)) // 32 * 32, 1)
        return [[self._white.coloured(v).x for v in (z, run.solution)] for z, run in probes]

    def variance_at(self, targets: Sequence[Any]) -> Array:
        parts = zip(self._solver.terms, self.fields, targets, strict=True)
        weights, left = zip(*(term.read(f, t) for term, f, t in parts), strict=True)
        matrix = sparse.hstack(weights, "csr", self._solver.dtype)
        return np.mean([_mean(matrix @ y, matrix @ x) for y, x in self._draws], axis=0) + sum(left)


def _mean(a: Array, b: Array) -> Array:
    """Of the products, over the probes."""
    return np.einsum("ik,ik->i", a, b).astype(float) / a.shape[1]
