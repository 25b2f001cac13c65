"""Further small terms on top of any solver, by block solves with it (Woodbury's identity).

With Z the small terms' columns, R R' their prior covariance, J = Z - V W Z and
C = I + R' Z' W J R, the log-determinant gains log det C and V gains J R C^-1 R' J'.
REML is the same with the fixed effects as columns, and no I.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, matmul
from kronfit.linalg.symmetric import cholesky, invert_triangle, root
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.fields.targets import (
    Target,
    blocks,
    cross_grid,
    cross_rows,
    prior_variance,
)
from kronfit.spacetime.solvers.base import (
    PLAIN,
    Cost,
    Posterior,
    Solver,
    Stopping,
    Sweep,
    Wrapped,
    seconds,
)


class NoField(Solver, Posterior):
    """The solver for a model with no random term."""

    name, grids, fields = "none", (), ()

    def __init__(self, weights: Array | None = None) -> None:
        self.weights = np.zeros(0) if weights is None else weights

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        return NoField(weights)

    def logdet(self) -> float:
        return 0.0

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        return np.zeros_like(block)

    def sweep(self, parameters: int) -> Sweep:
        return Sweep(np.zeros_like(self.weights), np.zeros(parameters))

    def variance_at(self, targets: Sequence[Target]) -> Array:
        return np.zeros(1)


class Augmented(Solver):
    def __init__(self, main: Solver, small: Sequence[Grid]) -> None:
        self.main, self.small, self.grids = main, small, [*main.grids, *small]
        self.name, self.exact = main.name, main.exact
        self.columns = np.concatenate([grid.projection.matrix.T.toarray("C") for grid in small])
        self.order = max(main.order, len(self.columns))

    @staticmethod
    def cost(main: Sequence[Grid], columns: int) -> Cost:
        """What the columns cost beyond their solves."""
        rows, r = main[0].rows, float(columns)
        products = sum(6 * grid.size * sum(grid.shape[1:]) for grid in main)
        entries = r * (25 * rows + 15 * sum(grid.size for grid in main))
        return Cost(
            seconds(r * (2 * r * rows + 10 * r**2 + products), entries), 48 * r * (rows + r)
        )

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        fields = [grid.at(theta) for grid in self.small]
        return SmallTerms(self.main.condition(theta, weights), self.columns, fields)


class LowRank(Wrapped):
    """`base` with further columns. As it stands their prior is flat, which gives REML.

    `variance_at` is then given the coefficients, whose uncertainty the caller adds.
    """

    def __init__(self, base: Posterior, columns: Array) -> None:
        super().__init__(base, base.weights)
        self._moved = columns - base.solve(columns * self.weights, Stopping("columns", 1e-9))
        self._information = self._project(columns, self._moved * self.weights)
        system, half_prior = self._system()
        lower = cholesky(system)
        self._logdet = 2 * float(np.log(lower.diagonal()).sum())
        #: The posterior covariance of the columns' coefficients is half' half.
        self.half = matmul(invert_triangle(lower), half_prior.T)
        self._gain = matmul(self.half, self._moved)

    def _project(self, columns: Array, block: Array) -> Array:
        return matmul(block, columns.T)

    def _system(self) -> tuple[Array, Array]:
        return self._information.copy(), np.eye(len(self._information))

    def coefficients(self, block: Array) -> Array:
        """The columns' coefficients within `solve(block)`."""
        return matmul(matmul(block, self._gain.T), self.half)

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        return self.base.solve(block, stopping) + matmul(matmul(block, self._gain.T), self._gain)

    def sweep(self, parameters: int) -> Sweep:
        variances, gradient = self.base.sweep(parameters)
        gradient = gradient - self.base.quadratics(self._gain * self.weights, parameters)
        return Sweep(variances + np.einsum("ij,ij->j", self._gain, self._gain), gradient)


class SmallTerms(LowRank):
    def __init__(self, base: Posterior, columns: Array, small: Sequence[Field]) -> None:
        self._small = small
        super().__init__(base, columns)
        self.fields = [*base.fields, *small]

    derivatives, quadratics = Posterior.derivatives, Posterior.quadratics

    def _project(self, columns: Array, block: Array) -> Array:
        return np.hstack([field.grid.projection.scatter(block) for field in self._small])

    def _system(self) -> tuple[Array, Array]:
        half_prior = block_diag(*(root(field.covariance()) for field in self._small))
        system = matmul(half_prior.T, matmul(self._information, half_prior))
        return system + np.eye(len(system)), half_prior

    def sweep(self, parameters: int) -> Sweep:
        sweep, start = super().sweep(parameters), 0
        taken = matmul(self.half, self._information)
        by_prior = self._information - matmul(taken.T, taken)
        for field in self._small:
            own = slice(start, start := start + field.grid.size)
            for slot, slope in field.matrices():
                sweep.gradient[slot] = inner(by_prior[own, own], slope)
        return sweep

    def variance_at(self, targets: Sequence[Target]) -> Array:
        main = list(zip(self.base.fields, targets, strict=False))
        small = list(zip(self._small, targets[len(main) :], strict=True))
        variance = self.base.variance_at(targets[: len(main)])
        variance = variance + np.sum([prior_variance(*pair) for pair in small], axis=0)
        response = self._moved * self.weights
        for part in blocks(len(variance), len(response) / 2):
            through = np.sum([cross_rows(f, t.take(part), response) for f, t in main], axis=0)
            own = np.hstack([cross_grid(f, t.take(part)) for f, t in small]).T
            total = through + matmul(self._information, own)
            variance[part] -= (own * (through + total)).sum(axis=0)
            variance[part] += (matmul(self.half, total) ** 2).sum(axis=0)
        return variance
