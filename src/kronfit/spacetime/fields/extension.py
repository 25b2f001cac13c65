"""A term's prior, extended from the fitted rows to new ones: what predictions and sums need of it.

K* is the covariance of the new rows with the fitted ones. A group's sum is that of `amounts` times
the term over its rows, and the groups are 0, 1, ..., count - 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, transposed
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.fields.kriging import NeighbourTarget
from kronfit.spacetime.fields.neighbours import SummedField, SummedGrid
from kronfit.spacetime.fields.targets import (
    Target,
    blocks,
    cross_matrix,
    cross_rows,
    grouped,
    in_chunks,
)

AnyGrid = Grid | SummedGrid
AnyField = Field | SummedField
AnyTarget = Target | NeighbourTarget
#: From some of the pivots, some rows, and the target on those: their covariances.
Covariances = Callable[[slice, Array, Any], Array]
PAIRS = 1024


class Extension(ABC):
    @abstractmethod
    def cross(self, vectors: Array) -> Array:
        """K* v for each vector v on the fitted rows."""

    @abstractmethod
    def with_fitted(self, group: Array, amounts: Array, count: int) -> Array:
        """The covariance of each group's sum with each fitted row."""

    @abstractmethod
    def sum_variances(self, group: Array, amounts: Array, count: int) -> Array: ...

    @abstractmethod
    def columns(self, pivots: Array) -> Array:
        """Those rows of K*."""

    @abstractmethod
    def covariances(self, pivots: Array, explained: Array) -> Covariances:
        """Of those rows with others: the prior's, less K* times each pivot's vector `explained`."""


def extend(field: AnyField, target: Any) -> Extension:
    return ByKernels(field, target) if isinstance(field, Field) else ByNeighbours(field, target)


class ByKernels(Extension):
    def __init__(self, field: Field, target: Target) -> None:
        self._field, self._target = field, target

    def cross(self, vectors: Array) -> Array:
        return cross_rows(self._field, self._target, vectors)

    def with_fitted(self, group: Array, amounts: Array, count: int) -> Array:
        found = np.zeros((count, self._field.grid.rows))
        for own, members in zip(found, grouped(group, count), strict=True):
            if len(members):
                own[:] = _with_fitted(self._field, self._target.take(members), amounts[members])
        return found

    def sum_variances(self, group: Array, amounts: Array, count: int) -> Array:
        return _prior(self._field, self._target, group, amounts, count)

    def columns(self, pivots: Array) -> Array:
        return cross_matrix(self._field, self._target.take(pivots), slice(None))

    def covariances(self, pivots: Array, explained: Array) -> Covariances:
        field, every = self._field, self._target.take(pivots)

        def between(some: slice, rows: Array, other: Target) -> Array:
            prior = field.variance * np.outer(every.multiplier[some], other.multiplier)
            for j, factor in enumerate(field.factors):
                matrix = factor.covariance(every.points[j][every.index[j][some]], other.points[j])
                prior *= matrix.take(other.index[j], axis=1)
            return prior - cross_rows(field, other, explained[some])

        return between


class ByNeighbours(Extension):
    def __init__(self, field: SummedField, target: NeighbourTarget) -> None:
        self._field, self._target = field, target

    @cached_property
    def _weights(self) -> sparse.csr_array:
        return self._target.weights(self._field)[0]

    def _on_rows(self, weights: Any) -> Array:
        cells = transposed(self._field.times(weights.toarray()))
        return self._field.grid.projection.gather(cells)

    def cross(self, vectors: Array) -> Array:
        field, result = self._field, np.empty((len(vectors), len(self._target)))
        for part in blocks(len(vectors), field.grid.size):
            result[part] = transposed(self._weights @ field.times(field.scatter(vectors[part])))
        return result

    def with_fitted(self, group: Array, amounts: Array, count: int) -> Array:
        return self._on_rows(summing(group, amounts, count) @ self._weights)

    def sum_variances(self, group: Array, amounts: Array, count: int) -> Array:
        field, sums = self._field, summing(group, amounts, count)
        residual, found = self._target.residual(field), np.empty(count)
        for part in blocks(count, max(field.grid.size, residual.size)):
            spread = field.spread((sums[part] @ self._weights).toarray())
            found[part] = field.regressions.left @ spread**2 + (
                residual.loadings(sums[part]) ** 2
            ).sum(0)
        return found

    def columns(self, pivots: Array) -> Array:
        return self._on_rows(self._weights[pivots])

    def covariances(self, pivots: Array, explained: Array) -> Covariances:
        field, residual = self._field, self._target.residual(self._field)
        picked = sparse.eye_array(len(self._target), format="csr")[pivots]
        through = field.times(self._weights[pivots].toarray() - field.scatter(explained))
        table = self._weights @ through + residual.colour(residual.loadings(picked))
        return lambda some, rows, _: table[rows, some].T


def summing(code: Array, amounts: Array, count: int) -> sparse.csr_array:
    return sparse.csr_array((amounts, (code, np.arange(len(code)))), shape=(count, len(code)))


def _with_fitted(field: Field, target: Target, amounts: Array) -> Array:
    """The covariance of one sum with the field at each fitted row."""
    grid = field.grid
    if grid.scattered:
        parts, every = blocks(len(target), grid.rows), slice(None)
        return np.sum([amounts[p] @ cross_matrix(field, target.take(p), every) for p in parts], 0)
    weights, sizes = amounts * target.multiplier, [len(points) for points in target.points]
    crosses = [target.cross(field, axis) for axis in range(len(sizes))]
    if len(sizes) == 2:
        (times, sites), shape = target.index, (sizes[0], sizes[1])
        by_time: Any = sparse.csr_array((weights, (times, sites)), shape=shape) @ crosses[1]
    else:
        by_time = sum(
            summing(target.index[0][part], weights[part], sizes[0])
            @ target.section(crosses[1:], part)
            for part in blocks(len(target), grid.section)
        )
    return field.variance * grid.projection.gather(matmul(crosses[0].T, by_time)[None])[0]


def _prior(field: Field, target: Target, group: Array, amounts: Array, count: int) -> Array:
    """The prior variance of each sum.

    A slice is a group's rows at one point of every axis but the widest. Along that axis the
    slices' covariances are products of matrices, and the other axes only scale them.
    """
    wide = int(np.argmax([len(points) for points in target.points]))
    others = [j for j in range(len(target.points)) if j != wide]
    code = group
    for j in others:
        code = np.unique(code * len(target.points[j]) + target.index[j], return_inverse=True)[1]
    _, first, code = np.unique(code, return_index=True, return_inverse=True)
    slices = sparse.csr_array((amounts * target.multiplier, (code, target.index[wide])))
    owner, variance = group[first], np.zeros(count)
    chunks = [slice(start, start + PAIRS) for start in range(0, len(first), PAIRS)]
    for k, a in enumerate(chunks):
        for b in (c for c in chunks[k:] if owner[c][0] <= owner[a][-1]):
            left = slices[a]
            gram = _gram(field, wide, target.points[wide], left, left if a == b else slices[b])
            for j in others:
                points = target.points[j][target.index[j][first]]
                gram *= field.factors[j].covariance(points[a], points[b])
            within = (gram * (owner[a, None] == owner[b])).sum(axis=1)
            variance += np.bincount(owner[a], within, count) * (1 if a == b else 2)
    return field.variance * variance


def _gram(
    field: Field, axis: int, points: Array, a: sparse.csr_array, b: sparse.csr_array
) -> Array:
    """a K b', where K is one factor's matrix on the points."""
    left, right = np.unique(a.indices), np.unique(b.indices)
    same, factor = a is b, field.factors[axis]
    gram, a, b = np.zeros((a.shape[0], b.shape[0])), a[:, left], b[:, right]
    rows = a.toarray() if a.nnz * 30 > a.shape[0] * len(left) else a.tocsc()
    for part in blocks(len(right), max(len(left), PAIRS) * (2 if same else 1)):
        start = part.start * same  # a symmetric matrix needs only its lower triangle
        columns = partial(factor.covariance, b=points[right[part]])
        covariance = in_chunks(columns, points[left[start:]], part.stop - part.start)
        covariance[: same * (part.stop - part.start)] /= 2
        own = rows[:, start:]
        half = matmul(own, covariance) if isinstance(own, np.ndarray) else own @ covariance
        gram += matmul(half, b[:, part].toarray().T)
    return gram + gram.T if same else gram
