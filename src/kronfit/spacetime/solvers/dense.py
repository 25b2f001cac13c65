"""The covariance of the observed cells as one matrix: any model, a few thousand cells."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, matmul, routine
from kronfit.linalg.symmetric import cholesky, invert_factored, invert_indefinite
from kronfit.spacetime.fields.grid import Field, Grid, Projection
from kronfit.spacetime.fields.targets import Target, blocks, cross_matrix, prior_variance
from kronfit.spacetime.solvers.base import (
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


def distinct_cells(grids: Sequence[Grid], rows: int) -> tuple[Array, Array]:
    """One row for each set of rows that share their random part, and each row's set."""
    keys = [d.index for grid in grids for d in grid.dimensions[::-1]]
    keys += [
        np.unique(g.multiplier, return_inverse=True)[1] for g in grids if g.multiplier is not None
    ]
    code = np.zeros(rows, np.int64)
    for key in keys:
        code = code * (int(key.max()) + 1) + key
        if code.max() > 1 << 30:
            code = np.unique(code, return_inverse=True)[1]
    _, first, cell = np.unique(code, return_index=True, return_inverse=True)
    return first, cell


class Dense(Solver):
    name = "dense"

    def __init__(self, grids: Sequence[Grid], rows: int) -> None:
        self.grids = grids
        self.first, cell = distinct_cells(grids, rows)
        self.order = len(self.first)
        self.projection = Projection(cell[None], None, self.order)
        self._priors: dict[Field, dict[int, Array]] = {}

    @staticmethod
    def cost(grids: Sequence[Grid], cells: int) -> Cost:
        matrices = 3 + sum(len(grid.slots) + len(grid.dimensions) for grid in grids)
        factors = sum(d.factor.size**2 * (2 + len(d.slots)) for g in grids for d in g.dimensions)
        entries = matrices * cells**2 + factors
        return Cost(seconds(float(cells) ** 3, 3 * entries, 300), 8.0 * entries)

    def _slopes(self, field: Field) -> dict[int, Array]:
        grid = field.grid

        def expand(axis: int, matrix: Array) -> Array:
            d, rows = grid.dimensions[axis], self.first
            if d.loadings is not None:
                return d.at_rows(d.at_rows(matrix, rows).T, rows)
            if np.array_equal(d.index[rows], np.arange(len(matrix))):
                return matrix
            return d.at_rows(matrix, rows).take(d.index[rows], axis=0)

        slopes = dict(field.matrices(0, np.multiply, expand))
        if grid.multiplier is None:
            return slopes
        scale = grid.multiplier[self.first]
        return {slot: slope * scale * scale[:, None] for slot, slope in slopes.items()}

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        fields = [grid.at(theta) for grid in self.grids]
        if list(self._priors) != fields:
            self._priors = {f: self._priors[f] for f in fields if f in self._priors}
            self._priors = {f: self._priors.get(f) or self._slopes(f) for f in fields}
            self.slopes = {k: m for slopes in self._priors.values() for k, m in slopes.items()}
            self.prior = fields[0].variance * self.slopes[fields[0].grid.slot]
            for field in fields[1:]:
                self.prior += field.variance * self.slopes[field.grid.slot]
        return DensePosterior(self, fields, weights)


class DensePosterior(Posterior):
    """With N = W^-1 on the cells, G = (K + N)^-1 and V = N G K."""

    def __init__(self, solver: Dense, fields: Sequence[Field], weights: Array) -> None:
        self.fields, self.weights, self._first = fields, weights, solver.first
        self._cells, self._prior, self._slopes = solver.projection, solver.prior, solver.slopes
        scale = float(self._prior.diagonal().max()) or 1.0
        self._noise = noise_of(self._cells.scatter(weights[None])[0], scale)
        total = self._prior.copy()
        total.reshape(-1)[:: len(total) + 1] += self._noise
        self._lower: Array | None = None
        if negative := int((self._noise < 0).sum()):
            self._inverse, logdet, found = invert_indefinite(total)
            if found != negative:
                raise np.linalg.LinAlgError("the posterior precision is not positive definite")
        else:
            self._lower = cholesky(total.T)
            logdet = 2 * np.log(self._lower.diagonal()).sum()
        self._logdet = float(logdet - np.log(np.abs(self._noise)).sum())

    @cached_property
    def _inverse(self) -> Array:
        lower, self._lower = self._lower, None
        assert lower is not None
        return invert_factored(lower)

    def logdet(self) -> float:
        return self._logdet

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        x = matmul(self._cells.scatter(block), self._prior)
        if self._lower is None:
            x = matmul(x, self._inverse)
        elif len(x) == 1:
            trsv = routine("trsv")
            x = trsv(self._lower, trsv(self._lower, x[0], lower=1), lower=1, trans=1)[None]
        else:
            x = routine("potrs")(self._lower, x.T, lower=1)[0].T
        return self._cells.gather(x * self._noise)

    def sweep(self, parameters: int) -> Sweep:
        gradient = np.zeros(parameters)
        for slot, slope in self._slopes.items():
            gradient[slot] = inner(self._inverse.T, slope)
        variances = filtered_diagonal(self._noise, self._inverse, self._prior.T)
        return Sweep(self._cells.gather(variances[None])[0], gradient)

    def derivatives(self, vector: Array) -> dict[int, Array]:
        cells = self._cells.scatter(vector[None])
        return {k: self._cells.gather(matmul(cells, m))[0] for k, m in self._slopes.items()}

    def quadratics(self, block: Array, parameters: int) -> Array:
        cells, sums = self._cells.scatter(block), np.zeros(parameters)
        for slot, slope in self._slopes.items():
            sums[slot] = inner(matmul(cells, slope), cells)
        return sums

    def variance_at(self, targets: Sequence[Target]) -> Array:
        pairs = list(zip(self.fields, targets, strict=True))
        variance = np.sum([prior_variance(*pair) for pair in pairs], axis=0)
        for part in blocks(len(variance), len(self._first)):
            cross = np.sum([cross_matrix(f, t.take(part), self._first) for f, t in pairs], axis=0)
            variance[part] -= np.einsum("ij,ij->i", matmul(cross, self._inverse), cross)
        return variance
