"""The structures that a factor may have. Each is a point that can say how to move from itself.

A factor has determinant 1, and its coordinates are scaled so that the expected information is the
identity. A step along the score is then a Fisher scoring step, whatever the structure.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import nan
from typing import Any, Self

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels import AR1, CompoundSymmetric
from kronfit.linalg import unfold
from kronfit.linalg.blas import inner, matmul
from kronfit.linalg.symmetric import cholesky, cholesky_or_none
from kronfit.matrix.samples.chunked import Axes, Lags

KERNELS = {"cs": CompoundSymmetric, "ar1": AR1}
STRUCTURES = ("unstructured", "identity", "diagonal", *KERNELS)
FREE_VARIANCES = ("unstructured", "diagonal")


class IdentityFactor:
    """`root` is the Cholesky factor, and `size` the number of coordinates."""

    size = 0
    rho = nan
    at_boundary = False

    def __init__(self, root: Array) -> None:
        self.root = root * np.exp(-np.log(root.diagonal()).mean())

    @cached_property
    def whitener(self) -> Array:
        return unfold.lower_inverse(self.root)

    def score(self, covariance: Array) -> Array:
        """The part of a whitened covariance that this structure can take up."""
        return np.zeros(0)

    def moved(self, step: Array) -> Self:
        return self

    def refitted(self, covariance: Array) -> Self:
        """A long move towards a whitened covariance, for starting values."""
        return self

    def step_size(self, step: Array) -> float:
        """The largest change of a log-eigenvalue, or a bound that is close when it exceeds 2."""
        return unfold.norm(step) * len(self.root) ** 0.5


class DiagonalFactor(IdentityFactor):
    def __init__(self, root: Array) -> None:
        super().__init__(root)
        self.size = len(root)

    def score(self, covariance: Array) -> Array:
        return (covariance.diagonal() - covariance.diagonal().mean()) / len(self.root) ** 0.5

    def moved(self, step: Array) -> Self:
        return type(self)(self.root * np.exp(step * len(step) ** 0.5 / 2))

    def refitted(self, covariance: Array) -> Self:
        return type(self)(self.root * np.sqrt(covariance.diagonal() + 1e-12 * covariance.trace()))

    def step_size(self, step: Array) -> float:
        return float(np.abs(step).max()) * len(step) ** 0.5


class UnstructuredFactor(IdentityFactor):
    def __init__(self, root: Array) -> None:
        super().__init__(root)
        self.size = root.size

    def score(self, covariance: Array) -> Array:
        m = len(covariance)
        part = unfold.plus_identity((covariance + covariance.T) / 2, -covariance.trace() / m)
        return part.ravel() / m**0.5

    def _matrix(self, step: Array) -> Array:
        return step.reshape(self.root.shape) * len(self.root) ** 0.5

    def moved(self, step: Array) -> Self:
        return self.refitted(unfold.exponential(self._matrix(step)))

    def refitted(self, covariance: Array) -> Self:
        root = cholesky_or_none(covariance)
        return self if root is None else type(self)(unfold.lower_product(self.root, root))

    def step_size(self, step: Array) -> float:
        bound = super().step_size(step)
        return bound if bound < 2 else unfold.spectral_norm(self._matrix(step))


class KernelFactor(IdentityFactor):
    """A kernel with one correlation parameter, at `working` on that parameter's free scale."""

    size = 1

    def __init__(self, name: str, points: Array, working: float | None = None) -> None:
        self.name, self.points, kernel = name, points, KERNELS[name]()
        (self.parameter,) = kernel.parameters(np.unique(points, axis=0))
        scale = self.parameter.scale
        low, high = scale.working(self.parameter.low), scale.working(self.parameter.high)
        self.working = scale.working(self.parameter.start) if working is None else working
        self.at_boundary = not low < self.working < high
        self.working = min(max(self.working, low), high)
        self.rho = scale.natural(self.working)
        self._kernel, self._geometry = kernel, kernel.geometry(points, points)
        self._matrix = kernel.evaluate(self._geometry, {"rho": self.rho})
        root = cholesky(self._matrix.copy("F"))
        super().__init__(root)
        self._whitener = unfold.lower_inverse(root)

    @property
    def slope(self) -> Array:
        return self._kernel.derivative(self._geometry, {"rho": self.rho}, "rho", self._matrix)

    @cached_property
    def direction(self) -> Array:
        """The whitened derivative of the factor in rho, at a fixed determinant."""
        change = matmul(matmul(self._whitener, self.slope), self._whitener.T)
        return unfold.plus_identity(change, -change.trace() / len(change))

    @cached_property
    def speed(self) -> float:
        """The change of the coordinate for a unit change of rho."""
        return unfold.norm(self.direction) / len(self.root) ** 0.5

    def _shift(self, step: Array) -> float:
        return float(step[0]) / (self.speed * self.parameter.scale.slope(self.working))

    def score(self, covariance: Array) -> Array:
        return np.array([inner(self.direction, covariance) / (self.speed * len(self.root))])

    def moved(self, step: Array) -> Self:
        return type(self)(self.name, self.points, self.working + self._shift(step))

    def step_size(self, step: Array) -> float:
        return abs(self._shift(step))


def first_factor(name: str, axes: Axes, k: int, deviations: Array) -> IdentityFactor:
    """A starting point for axis k, given the standard deviations of its levels."""
    if name in KERNELS:
        return KernelFactor(name, positions(axes, k, name))
    if name == "identity":
        return IdentityFactor(np.eye(len(deviations)))
    return (DiagonalFactor if name == "diagonal" else UnstructuredFactor)(np.diag(deviations))


def positions(axes: Axes, k: int, name: str) -> Array:
    """The levels as points. An ar1 axis with labels has been through `with_lags`."""
    if name == "ar1" and axes.labels[k] is not None:
        return axes.lags[k].times[:, None]
    return np.arange(axes.shape[k], dtype=float)[:, None]


def with_lags(axes: Axes, timed: Iterable[int]) -> Axes:
    """The axes, with the labels of those in `timed` read as times."""
    return replace(axes, lags={k: _lags(axes, k) for k in timed})


def _lags(axes: Axes, k: int) -> Lags:
    if axes.labels[k] is None:
        return Lags(np.arange(axes.shape[k], dtype=float), "level")
    from kronfit.matrix.samples.lags import read_lags  # pandas is slow to import

    return read_lags(axes, k)


def structure_for(structure: Any, axes: Axes) -> tuple[str, ...]:
    """One name for each axis. An axis of length 1 has nothing to structure."""
    names: list[Any] = ["unstructured"] * len(axes.shape)
    if isinstance(structure, Mapping):
        for axis, name in structure.items():
            names[axes.find(axis)] = name
    elif isinstance(structure, Sequence) and not isinstance(structure, str):
        if len(structure) != len(names):
            raise InputError(f"structure needs {len(names)} entries, one for each axis.")
        names = list(structure)
    elif structure is not None:
        raise InputError(
            'Give structure by axis, as in {2: "ar1"} or ["unstructured", "ar1"]; '
            f"got {structure!r}."
        )
    for name in names:
        if not isinstance(name, str) or name not in STRUCTURES:
            raise InputError(f"A structure is one of {', '.join(STRUCTURES)}; got {name!r}.")
    return tuple(
        name if m > 1 else "unstructured" for name, m in zip(names, axes.shape, strict=True)
    )


def parameter_count(name: str, m: int) -> int:
    return {"unstructured": m * (m + 1) // 2 - 1, "diagonal": m - 1, "identity": 0}.get(name, 1)
