"""Kernels on labels, which are coded 0, 1, 2, ..."""

import math
from abc import abstractmethod
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kronfit.arrays import Array
from kronfit.errors import InputError, TooLargeError
from kronfit.kernels.base import Chain, Kernel, Stationary, Values
from kronfit.kernels.parameter import Between, Parameter, Positive
from kronfit.linalg.blas import eigh

MAX_UNSTRUCTURED = 20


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
                "Use cs, ar1 or iid."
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
