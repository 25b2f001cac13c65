"""What a correlation function must provide. A kernel knows nothing of solvers or families."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.parameter import Parameter

Values = Mapping[str, float]
Domain = Literal["coordinates", "time", "labels", "areas", "matrix"]


class Chain(NamedTuple):
    """A first-order Markov form: x[t] = transition[t] x[t - 1] + noise of variance innovation[t].

    `transition[0]` is 0, so that `innovation[0]` is the initial variance.
    """

    transition: Array
    innovation: Array


class Kernel(ABC):
    """A covariance function on points, which are the rows of a float array.

    A subclass needs `name`, `evaluate` and, if it has any, `bounds` and `parameters`. Keywords
    given to the constructor hold those parameters fixed.
    """

    name: ClassVar[str]
    domain: ClassVar[Domain] = "coordinates"
    #: Each parameter's name and the open interval of its legal values.
    bounds: Mapping[str, tuple[float, float]] = {}
    #: Whether the variance is 1 at every point.
    stationary: ClassVar[bool] = False
    #: Whether distinct points are uncorrelated.
    independent: ClassVar[bool] = False
    #: Whether labels that were not fitted have a covariance too.
    exchangeable: ClassVar[bool] = False
    #: Whether it can be any covariance of its labels, and so has room for independent noise.
    saturated: ClassVar[bool] = False
    #: Whether its parameters are standard deviations or the like, so that a term needs no variance.
    scaled: ClassVar[bool] = False
    #: The graph Laplacian, if the points are areas with neighbours.
    laplacian: Any = None
    #: Where the prior lives, if not on the data's points, which then read it through `loadings`.
    nodes: Array | None = None

    def __init__(self, **fixed: float) -> None:
        self.fixed = {key: self.checked(key, value) for key, value in fixed.items()}

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v:g}' for k, v in self.fixed.items())})"

    def checked(self, key: str, value: Any) -> float:
        """`value` as a float, if it is legal for the parameter `key`."""
        if key not in self.bounds:
            known = ", ".join(self.bounds) or "none"
            raise InputError(f"{self.name} has no parameter '{key}'. Its parameters: {known}.")
        return number(f"{key} of {self.name}", value, *self.bounds[key])

    def in_version(self, version: int) -> "Kernel":
        """The kernel that the same formula meant in fits of that saved format."""
        return self

    def alternating(self, points: Array) -> "Kernel | None":
        """The kernel with a correlation that changes sign from step to step, if it can have one
        on these points but does not already allow it."""
        return None

    def bind(self, points: Array) -> Self:
        """The kernel as it is fitted to these points, and then kept for prediction."""
        return self

    def parameters(self, points: Array) -> list[Parameter]:
        """Every parameter, fixed or not, with a start that does not depend on units."""
        return []

    def geometry(self, a: Array, b: Array) -> Any:
        """What `evaluate` needs to know of two sets of points: by default, their distances."""
        return cdist(a, b)

    def displaced(self, steps: Array) -> Any:
        """The `geometry` of pairs of points from their differences, with the coordinates along
        the first axis; or None, if differences are not enough."""
        return lengths(steps) if type(self).geometry is Kernel.geometry else None

    @abstractmethod
    def evaluate(self, geometry: Any, values: Values) -> Array:
        """The covariances between the two sets of points."""

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        """The derivative of `matrix`, which `evaluate` gave. By default, a central difference."""
        low, high = self.bounds[name]
        value = values[name]
        room = min(value - low, high - value)
        step = 1e-5 * (room if math.isfinite(room) else max(abs(value), 1.0))
        up, down = (self.evaluate(geometry, {**values, name: value + h}) for h in (step, -step))
        return (up - down) / (2 * step)

    def diagonal(self, points: Array, values: Values) -> Array:
        """The variance at each point."""
        blocks = np.array_split(points, len(points) // 64 + 1)
        return np.concatenate(
            [self.evaluate(self.geometry(p, p), values).diagonal() for p in blocks]
        )

    def chain(self, points: Array, values: Values) -> Chain | None:
        """The Markov form on ascending points, if there is one."""
        return None

    def chain_derivative(self, points: Array, values: Values, name: str) -> Chain:
        """The derivative of `chain`; needed only if that exists and has parameters."""
        raise NotImplementedError

    def markov_parts(self) -> list["Kernel"]:
        """If this is a Markov kernel less its mean over the points: that kernel, and two of rank
        one, the second negative, which add up to this."""
        return []

    def sparse_parts(self) -> tuple[list["Kernel"], list["Kernel"]]:
        """If this has no sparse precision, but is a sum of kernels that have one or are of low
        rank: those that are positive, and those that are negative."""
        return [], []

    def sparse_basis(self, points: Array) -> tuple[Any, Any] | None:
        """Sparse B and Q, if the matrix on the points is B Q^-1 B' whatever the parameters."""
        return None

    def precision(self, values: Values, name: str | None = None) -> Any:
        """The sparse inverse of the matrix, or its derivative in `name`, if there is one."""
        return None

    def practical_range(self, values: Values) -> float | None:
        """The distance at which the correlation is 0.1, if it falls steadily with distance."""
        return None

    def loadings(self, points: Array) -> Any:
        """The matrix, dense or sparse, that makes each point a weighted sum of the `nodes`."""
        raise NotImplementedError

    def unpenalised(self, points: Array) -> Mapping[str, Array]:
        """Named columns, with a value for each point, that the term adds to the fixed effects."""
        return {}

    def describe(self, values: Values) -> list[str]:
        """Phrases that help to read the estimates."""
        return []

    def matrix(self, coordinates: ArrayLike, other: ArrayLike | None = None) -> Array:
        """The matrix on `coordinates`, or between those and `other`, given every parameter."""
        a = _points(coordinates)
        b = a if other is None else _points(other)
        if a.shape[1] != b.shape[1]:
            raise InputError(f"The points have {a.shape[1]} and {b.shape[1]} coordinates.")
        kernel = self.bind(np.unique(a, axis=0))
        if unset := [key for key in kernel.bounds if key not in kernel.fixed]:
            raise InputError(f"Give {self.name} a value for {', '.join(unset)}.")
        return kernel.evaluate(kernel.geometry(a, b), kernel.fixed)


class Stationary(Kernel):
    """A kernel of unit variance everywhere."""

    stationary = True

    def diagonal(self, points: Array, values: Values) -> Array:
        return np.ones(len(points))


class Decaying(Stationary):
    """On a line, a correlation that multiplies over adjacent lags, and so is Markov."""

    def chain(self, points: Array, values: Values) -> Chain | None:
        if points.shape[1] > 1:
            return None
        phi = np.r_[0.0, self.evaluate(np.diff(points[:, 0]), values)]
        return Chain(phi, (1 - phi) * (1 + phi))

    def chain_derivative(self, points: Array, values: Values, name: str) -> Chain:
        gaps = np.diff(points[:, 0])
        phi = self.evaluate(gaps, values)
        slope = self.derivative(gaps, values, name, phi)
        return Chain(np.r_[0.0, slope], np.r_[0.0, -2 * phi * slope])


def lengths(steps: Array) -> Array:
    """Of vectors whose coordinates run along the first axis."""
    return np.sqrt(np.einsum("j...,j...->...", steps, steps))


def _points(coordinates: ArrayLike) -> Array:
    try:
        points = np.asarray(coordinates, dtype=float)
    except (TypeError, ValueError):
        raise InputError("Coordinates must be numbers. Code labels as 0, 1, 2, ...") from None
    if points.ndim not in (1, 2) or not points.size or not np.isfinite(points).all():
        raise InputError("Coordinates must be finite numbers, with one row for each point.")
    return points.reshape(len(points), -1)
