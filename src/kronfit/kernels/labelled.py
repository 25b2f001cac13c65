"""Kernels on labels, which are coded 0, 1, 2, ..."""

import math
from abc import abstractmethod
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError, TooLargeError
from kronfit.kernels.base import Chain, Kernel, Stationary, Values
from kronfit.kernels.parameter import Between, Parameter, Positive, Real
from kronfit.linalg.blas import eigh

MAX_UNSTRUCTURED, MAX_LOADINGS = 20, 1000


class _Exchangeable(Stationary):
    domain = "labels"
    exchangeable = True

    def geometry(self, a: Array, b: Array) -> Any:
        return (a[:, None] == b).all(axis=2)

    def displaced(self, steps: Array) -> Any:
        return ~steps.any(axis=0)


class IID(_Exchangeable):
    """Independent levels."""

    name = "iid"
    independent = True

    def evaluate(self, geometry: Any, values: Values) -> Array:
        return geometry.astype(float)

    def chain(self, points: Array, values: Values) -> Chain:
        return Chain(np.zeros(len(points)), np.ones(len(points)))


class CompoundSymmetric(_Exchangeable):
    """The same correlation rho between any two levels."""

    name = "cs"
    bounds = {"rho": (-1.0, 1.0)}  # noqa: RUF012

    def bind(self, points: Array) -> Self:
        if self.fixed.get("rho", 0.0) * (len(points) - 1) < -1:
            raise InputError(
                f"With {len(points)} levels, rho of cs must be -1/{len(points) - 1} or more."
            )
        return self

    def parameters(self, points: Array) -> list[Parameter]:
        low = -1 / max(len(points) - 1, 1)
        return [Parameter("rho", Between(low, 1.0), 0.3, low * (1 - 1e-7), 1 - 1e-7)]

    def evaluate(self, geometry: Any, values: Values) -> Array:
        return np.where(geometry, 1.0, values["rho"])

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        return np.where(geometry, 0.0, 1.0)


class Tabulated(Kernel):
    """A kernel that is one matrix on a fixed set of `size` labels."""

    size: int

    @abstractmethod
    def table(self, values: Values) -> Array: ...

    def table_derivative(self, values: Values, name: str) -> Array:
        raise NotImplementedError

    def geometry(self, a: Array, b: Array) -> Any:
        codes = np.arange(self.size)
        if not (np.isin(a, codes).all() and np.isin(b, codes).all()):
            raise InputError(f"{self.name} knows only the labels coded 0 to {self.size - 1}.")
        if np.array_equal(a[:, 0], codes) and np.array_equal(b[:, 0], codes):
            return ...
        return np.ix_(a[:, 0].astype(int), b[:, 0].astype(int))

    def evaluate(self, geometry: Any, values: Values) -> Array:
        return self.table(values)[geometry]

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        return self.table_derivative(values, name)[geometry]

    def diagonal(self, points: Array, values: Values) -> Array:
        return self.table(values).diagonal()[points[:, 0].astype(int)]

    def matrix(self, coordinates: ArrayLike | None = None, other: ArrayLike | None = None) -> Array:
        """The matrix on the labels with these codes; by default, on all of them."""
        return super().matrix(np.arange(self.size) if coordinates is None else coordinates, other)


class Unstructured(Tabulated):
    """Any covariance between a few levels, with the variance of the first set to 1.

    `sd_j` is the standard deviation of level j (from 1) relative to the first, and `cor_j_k` the
    partial correlation of levels j < k given the levels before j.
    """

    name = "unstructured"
    domain = "labels"
    saturated = True
    size = 0

    def __init__(self, **fixed: float) -> None:
        self.fixed = fixed  # checked by `bind`, which knows the number of levels

    def bind(self, points: Array) -> Self:
        m = self.size or len(points)
        if m > MAX_UNSTRUCTURED:
            raise TooLargeError(
                f"unstructured takes at most {MAX_UNSTRUCTURED} levels, and there are {m}. "
                "Use factors, cs, ar1 or iid."
            )
        bound = copy(self)
        bound.size = m
        bound.bounds = {f"sd_{k}": (0.0, math.inf) for k in range(2, m + 1)} | {
            f"cor_{j}_{k}": (-1.0, 1.0) for k in range(2, m + 1) for j in range(1, k)
        }
        bound.fixed = {key: bound.checked(key, value) for key, value in self.fixed.items()}
        return bound

    def parameters(self, points: Array) -> list[Parameter]:
        return [
            Parameter(name, Positive(), 1.0, 1e-4, 1e4)
            if name.startswith("sd")
            else Parameter(name, Between(-1.0, 1.0), 0.0, -1 + 1e-7, 1 - 1e-7)
            for name in self.bounds
        ]

    def table(self, values: Any) -> Array:
        root = np.zeros((self.size, self.size), np.result_type(float, *values.values()))
        for k in range(self.size):
            left = values.get(f"sd_{k + 1}", 1.0)
            for j in range(k):
                partial = values[f"cor_{j + 1}_{k + 1}"]
                root[k, j] = left * partial
                left = left * np.sqrt(1 - partial * partial)
            root[k, k] = left
        return root @ root.T

    def table_derivative(self, values: Values, name: str) -> Array:
        # The table is analytic, so a complex step differentiates it exactly.
        return self.table({**values, name: values[name] + 1e-30j}).imag * 1e30


class Effects(Unstructured):
    """Correlated coefficients, as in (1 + x | g). A point is a row's values of their covariates."""

    name = "|"
    saturated = False

    def bind(self, points: Array) -> Self:
        if points.shape[1] > MAX_UNSTRUCTURED:
            raise TooLargeError(f"At most {MAX_UNSTRUCTURED} effects can vary by one group.")
        bound = super().bind(points.T)
        bound.nodes = np.arange(bound.size, dtype=float)[:, None]
        return bound

    def parameters(self, points: Array) -> list[Parameter]:
        """They start out independent in the covariates' orthonormal basis, whatever their units."""
        root = np.linalg.cholesky(np.linalg.inv(points.T @ points))
        left = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1))[
            :, ::-1
        ]  # of each sd, given the earlier
        found = []
        for p in super().parameters(points):
            j, k = (int(p.name.split("_")[i]) - 1 for i in (1, -1))
            if p.name.startswith("sd"):
                ratio = left[k, 0] / left[0, 0]
                found.append(replace(p, start=ratio, low=p.low * ratio, high=p.high * ratio))
            else:
                start = root[k, j] / left[k, j]
                edge = 1 - max(1e-7 * (1 - abs(start)), 1e-14)
                found.append(replace(p, start=start, low=-edge, high=edge))
        return found

    def loadings(self, points: Array) -> Array:
        return points


class Factors(Tabulated):
    """L L' plus a diagonal: the covariance of many levels that share `rank` common factors.

    `loading_j_k` is that of level j on factor k, both from 1. It is 0 where k > j, which fixes the
    rotation. `sd_j` is the standard deviation of what is the level's own.
    """

    name = "factors"
    domain = "labels"
    scaled = True
    size = 0

    def __init__(self, rank: float = 2, **fixed: float) -> None:
        if number("rank of factors", rank, 0, math.inf) % 1:
            raise InputError(f"rank of factors must be a whole number, not {rank:g}.")
        self.rank, self.fixed = int(rank), fixed  # checked by `bind`

    def bind(self, points: Array) -> Self:
        m, bound = self.size or len(points), copy(self)
        if (m - self.rank) ** 2 < m + self.rank or self.rank >= m:
            raise InputError(
                f"{m} levels are too few for {self.rank} common factors and variances of their "
                "own. Use a lower rank, or unstructured()."
            )
        if m * (self.rank + 1) > MAX_LOADINGS:
            raise TooLargeError(f"factors takes at most {MAX_LOADINGS} levels times (rank + 1).")
        bound.size = m
        names = [f"loading_{j + 1}_{k + 1}" for j, k in zip(*bound._places, strict=True)]
        bound.bounds = dict.fromkeys(names, (-math.inf, math.inf))
        bound.bounds |= {f"sd_{j + 1}": (0.0, math.inf) for j in range(m)}
        bound.fixed = {key: bound.checked(key, value) for key, value in self.fixed.items()}
        return bound

    @property
    def _places(self) -> tuple[Array, ...]:
        return np.tril_indices(self.size, 0, self.rank)

    def parameters(self, points: Array) -> list[Parameter]:
        """Loadings of zero are a saddle, so each factor starts on a small pattern of its own."""
        j, k = self._places
        starts = np.where(j == k, 0.5, 0.2 * np.cos(j * k * 2.4)).tolist()
        return [
            Parameter(name, Real(), starts[i], -1e3, 1e3)
            if i < len(starts)
            else Parameter(name, Positive(), 0.9, 1e-4, 1e4)
            for i, name in enumerate(self.bounds)
        ]

    def _parts(self, values: Values) -> tuple[Array, Array]:
        numbers, loadings = [values[name] for name in self.bounds], np.zeros((self.size, self.rank))
        loadings[self._places] = numbers[: -self.size]
        return loadings, np.array(numbers[-self.size :])

    def table(self, values: Values) -> Array:
        loadings, sd = self._parts(values)
        return loadings @ loadings.T + np.diag(sd**2)

    def table_derivative(self, values: Values, name: str) -> Array:
        half, (level, *factor) = (
            np.zeros((self.size,) * 2),
            (int(i) - 1 for i in name.split("_")[1:]),
        )
        if factor:
            half[level] = self._parts(values)[0][:, factor[0]]
        else:
            half[level, level] = values[name]
        return half + half.T


class Known(Tabulated):
    """A positive semidefinite matrix of the user's own."""

    name = "known"
    domain = "matrix"

    def __init__(self, matrix: ArrayLike, **fixed: float) -> None:
        super().__init__(**fixed)
        table = np.array(matrix, dtype=float)
        if table.ndim != 2 or len(table) != table.shape[1] or not np.isfinite(table).all():
            raise InputError("The matrix of known() must be square, with no empty entry.")
        size = np.abs(table).max(initial=0.0)
        if not size or np.abs(table - table.T).max() > 1e-8 * size:
            raise InputError("The matrix of known() must be symmetric and not zero.")
        self._table, self.size = (table + table.T) / 2, len(table)
        eigenvalues = eigh(self._table)[0]
        if eigenvalues[0] < -1e-10 * eigenvalues[-1]:
            raise InputError(
                "The matrix of known() is not a covariance: it has the negative eigenvalue "
                f"{eigenvalues[0]:.3g}. Was it rounded, or is it a matrix of distances?"
            )

    def table(self, values: Values) -> Array:
        return self._table
