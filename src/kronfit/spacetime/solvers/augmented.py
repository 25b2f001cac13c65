"""Further small terms on top of any solver, by block solves with it (Woodbury's identity).

With Z the small terms' columns, R S R' their prior covariance, J = Z - V W Z and
C = S + R' Z' W J R, the log-determinant gains log |det C| and V gains J R C^-1 R' J'. S is the
identity, but with -1 for a term that is taken away. REML is the same with the fixed effects as
columns, and no S in C.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, matmul
from kronfit.linalg.symmetric import invert_triangle, root, signed_cholesky
from kronfit.spacetime.fields.extension import AnyGrid, extend
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.fields.targets import (
    Target,
    blocks,
    cross_grid,
    prior_variance,
)
from kronfit.spacetime.solvers.base import (
    PLAIN,
    Columns,
    Cost,
    Posterior,
    Solver,
    Stopping,
    Sweep,
    Wrapped,
    seconds,
    with_derivatives,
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
    """`main` with the `added` terms, and less those `taken`, whose covariances are negative."""

    def __init__(self, main: Solver, added: Sequence[Grid], taken: Sequence[Grid] = ()) -> None:
        self.main, self.small, self.grids = main, [*added, *taken], [*main.grids, *added, *taken]
        self.name, self.exact = main.name if main.grids else "lowrank", main.exact
        self.can_be_rough = main.can_be_rough and not taken  # or too many digits would cancel
        self.from_both_ends = main.from_both_ends
        self._signs = [1] * len(added) + [-1] * len(taken)
        matrices = [grid.projection.matrix for grid in self.small]
        matrix = sparse.csr_array(sparse.hstack(matrices))
        full = 8 * matrix.nnz > math.prod(matrix.shape) and not all(g.direct for g in self.small)
        self.columns = Columns(matrix.T.toarray("C") if full else matrix)
        self.order = max(main.order, sum(grid.size for grid in self.small))

    @staticmethod
    def cost(main: Sequence[AnyGrid], columns: int, on_states: bool) -> Cost:
        """What the columns cost beyond their solves. The Markov solver keeps them `on_states`."""
        rows, r, cells = main[0].rows, float(columns), sum(grid.size for grid in main)
        widths = [
            sum(d.factor.size if d.factor.formed or on_states else 300 for d in g.dimensions[1:])
            if isinstance(g, Grid)
            else 100.0 * g.count
            for g in main
        ]
        products = np.dot([grid.size for grid in main], widths) * (1.0 if on_states else 6.0)
        flops = r * (2 * r * (cells if on_states else rows) + 10 * r**2 + products)
        entries = r * (5 * rows if on_states else 25 * rows + 15 * cells)
        return Cost(seconds(flops, entries, 400), 48 * r * (rows + r))

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        fields = [grid.at(theta) for grid in self.small]
        base = self.main.condition(theta, weights, rough and self.can_be_rough)
        return SmallTerms(base, self.columns, fields, self._signs)


class LowRank(Wrapped):
    """`base` with further columns. As it stands their prior is flat, which gives REML.

    `variance_at` is then given the coefficients, whose uncertainty the caller adds.
    """

    def __init__(self, base: Posterior, columns: Columns) -> None:
        super().__init__(base, base.weights)
        self._unexplained = base.unexplained(columns)
        system, half_prior, self._signs = self._system(self._unexplained.information)
        lower = signed_cholesky(system, int((self._signs > 0).sum()))
        self._logdet = 2 * float(np.log(lower.diagonal()).sum())
        #: The posterior covariance of the columns' coefficients is half' diag(signs) half.
        self.half = matmul(invert_triangle(lower), half_prior.T)

    def _system(self, information: Array) -> tuple[Array, Array, Array]:
        """C, R and S."""
        return information.copy(), np.eye(len(information)), np.ones(len(information))

    @property
    def added_variances(self) -> Array:
        moved = self._unexplained.expand(self.half)
        return np.einsum("i,ij,ij->j", self._signs, moved, moved)

    def coefficients(self, block: Array) -> Array:
        """The columns' coefficients within `solve(block)`."""
        return matmul(
            matmul(self._unexplained.project(block), self.half.T) * self._signs, self.half
        )

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        return self.base.solve(block, stopping) + self._unexplained.expand(self.coefficients(block))

    def sweep(self, parameters: int) -> Sweep:
        variances, gradient = self.base.sweep(parameters)
        for sign in np.unique(self._signs):
            own = self._unexplained.sweep(self.half[self._signs == sign], parameters)
            variances, gradient = variances + sign * own.variances, gradient - sign * own.gradient
        return Sweep(variances, gradient)


class SmallTerms(LowRank):
    def __init__(
        self, base: Posterior, columns: Columns, small: Sequence[Field], signs: Sequence[int]
    ) -> None:
        self._small, self._term_signs = small, signs
        super().__init__(base, columns)
        self.fields = [*base.fields, *small]

    quadratics = Posterior.quadratics

    def derivatives(self, vector: Array) -> dict[int, Array]:
        return with_derivatives(self.base.derivatives(vector), self._small, vector)

    def _system(self, information: Array) -> tuple[Array, Array, Array]:
        pairs = zip(self._term_signs, self._small, strict=True)
        # Upper triangles make `half` a lower one, which halves the work of multiplying by it.
        roots = [root(sign * field.covariance()[::-1, ::-1])[::-1, ::-1] for sign, field in pairs]
        half_prior = block_diag(*roots)
        signs = np.repeat(self._term_signs, [own.shape[1] for own in roots]).astype(float)
        system = matmul(half_prior.T, matmul(information, half_prior))
        return system + np.diag(signs), half_prior, signs

    def sweep(self, parameters: int) -> Sweep:
        sweep, start, information = super().sweep(parameters), 0, self._unexplained.information
        taken = matmul(self.half, information)
        for field in self._small:
            own = slice(start, start := start + field.grid.size)
            by_prior = information[own, own] - matmul(taken[:, own].T * self._signs, taken[:, own])
            for slot, slope in field.matrices():
                sweep.gradient[slot] += inner(by_prior, slope)
        return sweep

    def variance_at(self, targets: Sequence[Any]) -> Array:
        main = list(zip(self.base.fields, targets, strict=False))
        small = list(zip(self._small, targets[len(main) :], strict=True))
        variance, information = (
            self.base.variance_at(targets[: len(main)]),
            self._unexplained.information,
        )
        variance = variance + np.sum([prior_variance(*pair) for pair in small], axis=0)
        response = self._unexplained.expand(np.eye(len(information))) * self.weights
        for part in blocks(len(variance), len(response) / 2):
            through = sum(extend(f, t.take(part)).cross(response) for f, t in main)
            own = np.hstack([cross_grid(f, t.take(part)) for f, t in small]).T
            total = through + matmul(information, own)
            variance[part] -= (own * (through + total)).sum(axis=0)
            variance[part] += matmul(self._signs[None], matmul(self.half, total) ** 2)[0]
        return variance
