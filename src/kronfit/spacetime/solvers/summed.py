"""A sum of scattered terms as the sparse solver sees it: Q = (I - B)' D^-1 (I - B)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import inner
from kronfit.spacetime.fields.kriging import NeighbourTarget
from kronfit.spacetime.fields.neighbours import SummedField, SummedGrid
from kronfit.spacetime.solvers.axes import Precision


class SummedTerm:
    """It has the methods of a `SparseTerm`. An entry of its pattern stands for both triangles."""

    def __init__(self, grid: SummedGrid) -> None:
        self.grid, self.projection, self.size = grid, grid.projection, grid.size

    def pattern(self) -> Array:
        return np.hstack([chunk.pairs for chunk in self.grid.cliques.chunks()], dtype=np.int64)

    def precision(self, field: SummedField) -> Precision:
        (b, left), entries = field.regressions, []
        contrasts = np.c_[-b, np.ones(len(b))] / np.sqrt(left)[:, None]
        for own, pairs, pair in self.grid.cliques.chunks():
            products = np.einsum("ki,kj->kij", contrasts[own], contrasts[own])
            entries.append(np.bincount(pair.ravel(), products.ravel(), pairs.shape[1]))
        return Precision(np.concatenate(entries), -float(np.log(left).sum()))

    def gradient(self, field: SummedField, covariances: Array) -> Iterator[tuple[int, float]]:
        (b, left), start = field.regressions, 0
        contrasts = np.c_[-b, np.ones(len(b))]
        with_residual = np.empty_like(
            contrasts
        )  # each member's covariance with the cell's residual
        for own, pairs, pair in self.grid.cliques.chunks():
            matrices = covariances[start : (start := start + pairs.shape[1])].take(pair)
            with_residual[own] = np.einsum("kij,kj->ki", matrices, contrasts[own])
        by_left = (1 - np.vecdot(with_residual, contrasts) / left) / left
        by_coefficients = -2 * with_residual[:, :-1] / left[:, None]
        for slot, slope in field.slopes.by_slot.items():
            yield slot, inner(by_left, slope.left) + inner(by_coefficients, slope.coefficients)

    def read(self, field: SummedField, target: NeighbourTarget) -> tuple[sparse.csr_array, Any]:
        return target.weights(field)
