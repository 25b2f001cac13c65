"""A term with a sparse precision: the Kronecker product of one for each axis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.kernels.areal import Leroux
from kronfit.kernels.base import Values
from kronfit.kernels.basis import BasisFactor
from kronfit.kernels.factor import Factor, symmetric_lu
from kronfit.linalg.blas import inner, outer
from kronfit.spacetime.fields.grid import Dimension, Field, Grid, Projection, projection_of
from kronfit.spacetime.fields.targets import Target, prior_variance
from kronfit.spacetime.solvers.precision import Bridge, tridiagonal

MOST_DENSE = 60
MOST_DIAGONALISED = 400  # areas, whose eigenvalues cost less than a factorisation at each step


class Precision(NamedTuple):
    """The entries and the log-determinant, or their derivatives."""

    entries: Array
    logdet: float


def _small(factor: Factor) -> bool:
    """Whether it is a covariance of a few levels or effects, whose whole inverse can serve."""
    return factor.kernel.domain == "labels" and factor.chain is None and factor.size <= MOST_DENSE


class SparseAxis:
    """The prior lives on `size` nodes: the factor's points, or the columns of a `basis`. Its
    precision has entries at `pattern`, which lists both triangles."""

    def __init__(self, factor: Factor) -> None:
        self.basis: Any = None
        self._fixed: Any = None
        self._last: dict[str | None, tuple[Values, Precision]] = {}
        if found := factor.kernel.sparse_basis(factor.points):
            self.basis, self._fixed = map(sparse.csr_array, found)
            links = self._fixed
        elif _small(factor):
            links = sparse.csr_array(np.ones((factor.size,) * 2))
        elif factor.chain is None:
            links = reduce(np.add, (abs(factor.precision(name)) for name in (None, *factor.values)))
        else:
            offsets = [0] if factor.kernel.independent or factor.size == 1 else [-1, 0, 1]
            links = sparse.diags_array(
                [1.0] * len(offsets), offsets=offsets, shape=(factor.size,) * 2
            )
        self.size, self.pattern = links.shape[0], np.array(links.tocoo().coords, np.int64)

    @staticmethod
    def suits(d: Dimension) -> bool:
        if _small(d.factor):
            return True
        forms = d.factor.chain, d.factor.precision(), d.factor.kernel.sparse_basis(d.factor.points)
        return d.loadings is None and any(form is not None for form in forms)

    def at(self, factor: Factor, name: str | None = None) -> Precision:
        """Or its derivative in the parameter `name`."""
        last = self._last.get(name)
        if last is None or last[0] != factor.values:
            last = self._last[name] = factor.values, self._precision(factor, name)
        return last[1]

    def _precision(self, factor: Factor, name: str | None) -> Precision:
        i, j = self.pattern
        if (chain := factor.chain) is not None:  # analytic, so a complex step is exact
            if name:
                slope = factor.chain_derivative(name)
                chain = type(chain)(*(a + 1e-30j * b for a, b in zip(chain, slope, strict=True)))
            now, across = tridiagonal(chain)
            entries, logdet = (
                np.where(i == j, now[i], across[np.maximum(i, j)]),
                -np.log(chain[1]).sum(),
            )
        elif _small(factor):
            matrix = factor.matrix + 1e-30j * factor.derivative(name) if name else factor.matrix
            sign, size = np.linalg.slogdet(matrix)
            entries, logdet = np.linalg.inv(matrix)[i, j], -size - np.log(sign)
        elif isinstance(factor.kernel, Leroux) and factor.size <= MOST_DIAGONALISED:
            excess, rates = factor.kernel.excess(factor.values["mix"])
            terms = rates / (1 + excess) if name else np.log1p(excess)
            return Precision(factor.precision(name)[i, j], -terms.sum())
        else:
            matrix = factor.precision() if self._fixed is None else self._fixed
            matrix = matrix + 1e-30j * factor.precision(name) if name else matrix
            lu = factor.precision_lu if matrix is factor.precision() else symmetric_lu(matrix)
            entries, logdet = matrix[i, j], np.log(lu.U.diagonal()).sum()
        return (
            Precision(1e30 * entries.imag, 1e30 * logdet.imag)
            if name
            else Precision(entries, logdet)
        )

    def kriged(self, factor: Factor, points: Array) -> tuple[Any, Array | None]:
        """New points' weights on the nodes, and the variance that those leave, if any."""
        if isinstance(factor, BasisFactor):
            return factor.loadings(points), None
        rows, position = np.arange(len(points)), factor.locate(points)
        shape, left = (len(points), factor.size), None
        if position.min() >= 0:
            weights = sparse.csr_array((np.ones(len(points)), (rows, position)), shape=shape)
        elif factor.chain is not None:
            bridge = Bridge.to(factor, points)
            places = np.r_[rows, rows], np.r_[bridge.left, bridge.right] % factor.size
            weights = sparse.csr_array(
                (np.r_[bridge.on_left, bridge.on_right], places), shape=shape
            )
            left = factor.variance(points) - bridge.explained
        else:
            dense, explained = factor.interpolate(points, lambda: factor.cross(points))
            dense = dense if self.basis is None else dense @ self.basis
            return sparse.csr_array(dense * (np.abs(dense) > 1e-9)), factor.variance(
                points
            ) - explained
        return weights if self.basis is None else sparse.csr_array(weights @ self.basis), left


class SparseTerm:
    """`projection` maps its nodes to the rows."""

    def __init__(self, grid: Grid) -> None:
        self.axes = [SparseAxis(d.factor) for d in grid.dimensions]
        pairs = zip(self.axes, grid.dimensions, strict=True)
        bases = [d.loadings if axis.basis is None else axis.basis for axis, d in pairs]
        self.grid, self._dimensions = grid, grid.dimensions
        self.projection = self._map([d.index for d in grid.dimensions], bases, grid.multiplier)
        self.size = self.projection.size

    def _map(
        self, index: Sequence[Array], weights: Sequence[Any], multiplier: Array | None
    ) -> Projection:
        parts = zip(self._dimensions, index, weights, strict=True)
        entries = [replace(d, index=own, loadings=w).entries for d, own, w in parts]
        return projection_of(entries, [axis.size for axis in self.axes], multiplier)

    def pattern(self) -> Array:
        """Rows and columns, with the axes' entries in C order."""
        pairs = np.zeros((2, 1), np.int64)
        for axis in self.axes:
            pairs = (pairs[:, :, None] * axis.size + axis.pattern[:, None]).reshape(2, -1)
        return pairs

    def _parts(self, field: Field) -> list[Precision]:
        return [axis.at(factor) for axis, factor in zip(self.axes, field.factors, strict=True)]

    def precision(self, field: Field) -> Precision:
        parts = self._parts(field)
        logdet = sum(part.logdet / axis.size for axis, part in zip(self.axes, parts, strict=True))
        whole = outer([part.entries for part in parts]).ravel() / field.variance
        return Precision(whole, self.size * (logdet - np.log(field.variance)))

    def gradient(self, field: Field, covariances: Array) -> Iterator[tuple[int, float]]:
        """Of the log-determinant by slot, from the posterior covariances at the `pattern`."""
        entries, variance = [part.entries for part in self._parts(field)], field.variance
        yield (
            field.grid.slot,
            (self.size - inner(outer(entries), covariances) / variance) / variance,
        )
        for j, (axis, factor) in enumerate(zip(self.axes, field.factors, strict=True)):
            for name, slot in field.slots(j).items():
                own = axis.at(factor, name)
                moved = outer([*entries[:j], own.entries / variance, *entries[j + 1 :]])
                yield slot, inner(moved, covariances) - self.size / axis.size * own.logdet

    def read(self, field: Field, target: Target) -> tuple[sparse.csr_array, Array | float]:
        """New rows as sums of the nodes, and the prior variance that those leave."""
        parts = list(zip(self.axes, field.factors, target.points, strict=True))
        weights, left = zip(*(axis.kriged(f, p) for axis, f, p in parts), strict=True)
        projection = self._map(target.index, weights, target.multiplier).matrix
        if all(own is None for own in left):
            return projection, 0.0
        pairs = zip(parts, left, strict=True)
        explained = [f.variance(p) - (0.0 if own is None else own) for (_, f, p), own in pairs]
        known = field.variance * target.multiplier**2 * target.product(explained)
        return projection, prior_variance(field, target) - known
