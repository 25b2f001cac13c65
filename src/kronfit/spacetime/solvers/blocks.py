"""Exact for terms that are all independent between the same groups, with a few effects in each.

Every group has a small matrix of its own, and one array operation serves all the groups.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, transposed
from kronfit.linalg.symmetric import root
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.fields.targets import Target, prior_variance
from kronfit.spacetime.solvers.base import PLAIN, Cost, Posterior, Solver, Stopping, Sweep, seconds
from kronfit.spacetime.solvers.observations import stacked_projection

MOST_EFFECTS = 20


class BlockDiagonal(Solver):
    """The groups are the grids' first axis. Arrays have them along their last."""

    name = "blocks"

    def __init__(self, grids: Sequence[Grid]) -> None:
        self.grids, self.groups, own = grids, grids[0].times, stacked_projection(grids)
        self.effects = q = own.size // self.groups
        group, effect = np.divmod(own.index, q)
        weight = np.ones(effect.shape) if own.weight is None else own.weight
        #: From the groups' effects to the rows, and from their covariances to the rows' variances.
        self.matrix = _by_rows(effect * self.groups + group, weight, own.size)
        pairs = (effect[:, None] * q + effect) * self.groups + group
        self.squares = _by_rows(pairs, weight[:, None] * weight, own.size * q)

    @staticmethod
    def cost(grids: Sequence[Grid], columns: int) -> Cost:
        q, rows = sum(grid.section for grid in grids), grids[0].rows
        each = sum(grid.reads for grid in grids)
        entries = grids[0].times * q * q * (8 * q + columns) + 3 * rows * each * (each + columns)
        return Cost(
            seconds(0, entries, 150 + 20 * q), 64.0 * (grids[0].times * q * q + rows * each**2)
        )

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        return BlocksPosterior(self, [grid.at(theta) for grid in self.grids], weights)


def _by_rows(index: Array, weight: Array, size: int) -> sparse.csr_array:
    """With the rows along the arguments' last axis."""
    rows = index.shape[-1]
    entries = (np.moveaxis(own, -1, 0).ravel() for own in (weight, index))
    return sparse.csr_array((*entries, np.arange(rows + 1) * (index.size // rows)), (rows, size))


def _between(matrix: Array, blocks: Array) -> Array:
    """matrix B matrix' for each block B."""
    return matrix @ np.tensordot(matrix, blocks, 1)


def _posterior_roots(half: Array, systems: Array) -> tuple[Array, float]:
    """half L^-T for each system L L', and the sum of their log-determinants."""
    q, logdet = len(systems), 0.0
    both = np.concatenate([systems, np.repeat(half[..., None], systems.shape[2], axis=2)])
    for j in range(q):
        if not (both[j, j] > 0).all():
            raise np.linalg.LinAlgError("the posterior precision is not positive definite")
        logdet += float(np.log(both[j, j]).sum())
        both[j:, j] /= np.sqrt(both[j, j])
        both[j + 1 :, j + 1 :] -= both[j + 1 :, j, None] * both[j + 1 : q, j]
    return both[q:], logdet


def _grams(blocks: Array) -> Array:
    return np.einsum("ikg,jkg->ijg", blocks, blocks)


class BlocksPosterior(Posterior):
    """It keeps square roots of the covariances, which under large weights lose far fewer digits."""

    def __init__(self, solver: BlockDiagonal, fields: Sequence[Field], weights: Array) -> None:
        self._solver, self.fields, self.weights = solver, fields, weights
        self._data = (weights @ solver.squares).reshape(solver.effects, solver.effects, -1)
        half = block_diag(*(root(field.covariance(1)) for field in fields))
        system = _between(half.T, self._data) + np.eye(half.shape[1])[..., None]
        self._roots, self._logdet = _posterior_roots(half, system)

    def logdet(self) -> float:
        return self._logdet

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        matrix, shape = self._solver.matrix, self._data.shape[1:]
        sums = transposed(matrix.T @ transposed(block))
        white = np.einsum("jig,kjg->kig", self._roots, sums.reshape(-1, *shape))
        effects = np.einsum("ijg,kjg->kig", self._roots, white)
        return transposed(matrix @ transposed(effects.reshape(sums.shape)))

    def _explained(self) -> Array:
        """Each group's block of A'G A."""
        return self._data - _grams(np.einsum("ijg,jkg->ikg", self._data, self._roots))

    def sweep(self, parameters: int) -> Sweep:
        gradient, start, by_prior = np.zeros(parameters), 0, self._explained().sum(axis=2)
        for field in self.fields:
            own = slice(start, start := start + field.grid.section)
            for slot, slope in field.matrices(1):
                gradient[slot] += inner(by_prior[own, own], slope)
        return Sweep(self._solver.squares @ _grams(self._roots).ravel(), gradient)

    def variance_at(self, targets: Sequence[Target]) -> Array:
        pairs, parts = list(zip(self.fields, targets, strict=True)), []
        for field, target in pairs:
            crosses = [target.cross(field, axis) for axis in range(1, len(target.points))]
            parts.append(
                transposed(target.section(crosses, slice(None)))
                * field.variance
                * target.multiplier
            )
        # A term that is left out has no group of its own.
        field, target = max(pairs, key=lambda pair: bool(pair[1].multiplier.any()))
        group, cross = field.factors[0].locate(target.points[0])[target.index[0]], np.vstack(parts)
        explained = np.einsum("in,ijn,jn->n", cross, self._explained()[..., group], cross)
        return sum(prior_variance(*pair) for pair in pairs) - explained * (group >= 0)
