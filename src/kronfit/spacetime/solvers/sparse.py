"""Exact for terms with sparse precisions: maps, groups and Markov axes, alone or in products, and
scattered terms that are conditioned on neighbours.

With Q the prior precision of all their nodes and A the map to the rows, it factorises
H = Q + A'W A. Then V = A H^-1 A', and the log-determinant is that of H less that of Q.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import transposed
from kronfit.linalg.fronts import Fronts
from kronfit.linalg.multifrontal import SparseCholesky
from kronfit.spacetime.fields.extension import AnyField, AnyGrid
from kronfit.spacetime.fields.grid import Projection
from kronfit.spacetime.fields.neighbours import SummedGrid
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.solvers.axes import SparseTerm
from kronfit.spacetime.solvers.base import PLAIN, Cost, Posterior, Solver, Stopping, Sweep, seconds
from kronfit.spacetime.solvers.summed import SummedTerm


def side_by_side(parts: Sequence[Projection]) -> Projection:
    starts = np.cumsum([0, *(part.size for part in parts)])
    index = np.vstack([part.index + start for part, start in zip(parts, starts, strict=False)])
    weight = np.vstack([np.ones(p.index.shape) if p.weight is None else p.weight for p in parts])
    return Projection(index, weight, int(starts[-1]))


def _pairs(projection: Projection) -> tuple[Array, Array]:
    """For each pair of a row's entries, as (pairs, rows): a key for their two nodes, and their
    weight in the row's variance. Entries of no weight are put on a diagonal."""
    assert projection.weight is not None
    first, second = np.triu_indices(len(projection.index))
    products = (
        projection.weight[first] * projection.weight[second] * (1 + (first < second))[:, None]
    )
    keys = _keys(projection.index[np.array([first, second])], projection.size)
    return np.where(products != 0, keys, 0), products


def _keys(pairs: Array, size: int) -> Array:
    return pairs.min(axis=0) * size + pairs.max(axis=0)


def sparse_term(grid: AnyGrid) -> Any:
    return SummedTerm(grid) if isinstance(grid, SummedGrid) else SparseTerm(grid)


class SparsePlan:
    """What does not change during a fit. The entries of H are those of one triangle."""

    def __init__(self, grids: Sequence[AnyGrid]) -> None:
        self.grids, self.terms = grids, list(map(sparse_term, grids))
        self.projection = side_by_side([term.projection for term in self.terms])
        size, starts = self.projection.size, np.cumsum([0, *(term.size for term in self.terms)])
        keys, products = _pairs(self.projection)
        priors = [
            _keys(term.pattern() + s, size) for term, s in zip(self.terms, starts, strict=False)
        ]
        entries, entry = np.unique(np.concatenate([*priors, keys.ravel()]), return_inverse=True)
        #: For each term, the entry of H that each of its own entries goes to.
        *self.of_prior, of_rows = np.split(entry, np.cumsum([len(own) for own in priors]))
        rows = np.tile(np.arange(keys.shape[1]), len(keys))
        #: It takes the entries of H^-1 to the rows' variances.
        self.squares = sparse.csr_array(
            (products.ravel(), (rows, of_rows)), (keys.shape[1], len(entries))
        )
        i, j = np.divmod(entries, size)
        self.halves = np.where(i == j, 1.0, 0.5)
        self.fronts = Fronts(i, j, size)


class Sparse(Solver):
    name = "sparse"

    def __init__(self, plan: SparsePlan) -> None:
        self.plan, self.grids = plan, plan.grids
        s, width = np.array([(f.size, f.width) for f in plan.fronts.fronts], float).T
        self.order = int(np.average(width, weights=s * width**2))

    @staticmethod
    def cost(plan: SparsePlan, columns: int) -> Cost:
        fronts = plan.fronts.fronts
        s, b, above = np.array(
            [(f.size, len(f.boundary), fronts[f.parent].width) for f in fronts], float
        ).T
        factor, entries = (s * (s + b)).sum(), plan.squares.nnz + sum(map(len, plan.of_prior))
        flops = plan.fronts.flops + columns * plan.fronts.solve_flops
        passes = (3 * b * above + (s + b) ** 2).sum() + 10 * entries + 10 * columns * (s + b).sum()
        time = seconds(flops, passes, 110 * len(fronts) + 1000 * len(plan.terms))
        return Cost(time, 8 * (2 * factor + 6 * (s + b).max() ** 2 + 10 * entries))

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        return SparsePosterior(self.plan, [grid.at(theta) for grid in self.grids], weights)


class SparsePosterior(Posterior):
    def __init__(self, plan: SparsePlan, fields: Sequence[AnyField], weights: Array) -> None:
        self.fields, self.weights, self._plan = fields, weights, plan
        pairs = zip(plan.terms, fields, strict=True)
        priors = [term.precision(field) for term, field in pairs]
        values = weights @ plan.squares
        for prior, where in zip(priors, plan.of_prior, strict=True):
            values += np.bincount(where, prior.entries, len(values))
        self._factor = SparseCholesky(plan.fronts, values * plan.halves)
        self._logdet = float(self._factor.logdet - sum(prior.logdet for prior in priors))

    def logdet(self) -> float:
        return self._logdet

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        matrix, result = self._plan.projection.matrix, np.empty_like(block)
        for part in blocks(len(block), max(matrix.shape)):
            result[part] = transposed(
                matrix @ self._factor.solve(matrix.T @ transposed(block[part]))
            )
        return result

    @cached_property
    def _inverse(self) -> Array:
        return self._factor.inverse_at_entries()

    def sweep(self, parameters: int) -> Sweep:
        gradient = np.zeros(parameters)
        for term, field, where in zip(
            self._plan.terms, self.fields, self._plan.of_prior, strict=True
        ):
            for slot, slope in term.gradient(field, self._inverse[where]):
                gradient[slot] += slope
        return Sweep(self._plan.squares @ self._inverse, gradient)

    def variance_at(self, targets: Sequence[Any]) -> Array:
        parts = zip(self._plan.terms, self.fields, targets, strict=True)
        weights, left = zip(*(term.read(f, t) for term, f, t in parts), strict=True)
        return self._factor.forms(sparse.hstack(weights, "csr")) + sum(left)
