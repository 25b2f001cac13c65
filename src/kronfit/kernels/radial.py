"""Correlations that fall with distance, in any number of coordinates."""

import math
from abc import abstractmethod
from typing import Any, Self

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.base import Decaying, Stationary, Values
from kronfit.kernels.parameter import Parameter, Positive, Real

STRETCHES = ("stretch_x", "stretch_xy")
FARTHEST = 70.0  # in ranges; beyond it products of correlations turn subnormal, which is slow


def spacing(points: Array) -> Array:
    """Each point's distance to the nearest other one."""
    return np.ravel(KDTree(points).query(points, k=[2])[0])


def extent(points: Array) -> float:
    """The diagonal of the points' bounding box."""
    return float(np.linalg.norm(np.ptp(points, axis=0)))


class Radial(Stationary):
    """profile(d / range).

    With `anisotropic=True`, d^2 = h' expm(-S) h for a displacement h in the plane, where
    S = [[stretch_x, stretch_xy], [stretch_xy, -stretch_x]]. So `range` is the geometric mean of
    the ranges along the two principal axes.
    """

    def __init__(self, anisotropic: bool = False, **fixed: float) -> None:
        if not isinstance(anisotropic, bool):
            raise InputError(f"anisotropic must be True or False, not {anisotropic!r}.")
        self.anisotropic = anisotropic
        stretches = dict.fromkeys(STRETCHES if anisotropic else (), (-20.0, 20.0))
        self.bounds = {"range": (0.0, math.inf), **stretches}
        super().__init__(**fixed)

    @abstractmethod
    def profile(self, r: Array) -> Array:
        """The correlation at r = d / range. It may overwrite r."""

    @abstractmethod
    def decline(self, r: Array, profile: Array) -> Array:
        """-r times the slope of the profile. It may overwrite r."""

    def bind(self, points: Array) -> Self:
        if self.anisotropic and points.shape[1] != 2:
            raise InputError(
                "anisotropic=True needs two planar coordinates. Project longitude and latitude."
            )
        return self

    def parameters(self, points: Array) -> list[Parameter]:
        near, far = (spacing(points), extent(points)) if len(points) > 1 else (np.ones(1), 1.0)
        typical = float(np.median(near))
        start = max(far / 8, min(typical, far / 2))
        low = max(float(near.min()), 1e-3 * typical) / 30
        own = [Parameter("range", Positive(), start, low, 1e4 * far)]
        return own + [Parameter(name, Real(), 0.0, -6.0, 6.0) for name in self.bounds][1:]

    def geometry(self, a: Array, b: Array) -> Any:
        if self.anisotropic:
            return [np.subtract.outer(a[:, j], b[:, j]) for j in range(2)]
        return super().geometry(a, b)

    def _scaled(self, geometry: Any, values: Values) -> Array:
        if self.anisotropic:
            geometry = np.sqrt(_quadratic(geometry, _metric(*(values[k] for k in STRETCHES))))
        r = geometry * (1 / values["range"])
        return np.minimum(r, FARTHEST, out=r)

    def evaluate(self, geometry: Any, values: Values) -> Array:
        return self.profile(self._scaled(geometry, values))

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        decline = self.decline(self._scaled(geometry, values), matrix)
        if name == "range":
            decline *= 1 / values["range"]
            return decline
        # The metric is analytic in the stretches, so a complex step differentiates it exactly.
        metric = _metric(*(values[k] + 1e-30j * (k == name) for k in STRETCHES))
        squared = np.maximum(_quadratic(geometry, metric.real), 1e-300)
        return -0.5 * decline * _quadratic(geometry, metric.imag * 1e30) / squared

    def practical_range(self, values: Values) -> float:
        r = np.geomspace(1e-6, 20, 4000)
        return values["range"] * float(np.interp(-0.1, -self.profile(r.copy()), r))

    def describe(self, values: Values) -> list[str]:
        phrases = [f"correlation is 0.1 at distance {self.practical_range(values):.4g}"]
        if self.anisotropic:
            x, xy = (values[k] for k in STRETCHES)
            ratio, angle = math.exp(math.hypot(x, xy)), math.degrees(math.atan2(xy, x)) / 2
            phrases.append(
                f"the longest range, {angle:.0f} degrees anticlockwise from the first "
                f"coordinate's axis, is {ratio:.3g} times the shortest"
            )
        return phrases


def _metric(x: complex, xy: complex) -> Array:
    """The entries (1, 1), (1, 2) and (2, 2) of expm(-[[x, xy], [xy, -x]])."""
    size = np.sqrt(x * x + xy * xy + 1e-8)  # the offset keeps the root smooth at isotropy
    cosh, sinhc = np.cosh(size), np.sinh(size) / size
    return np.array([cosh - sinhc * x, -sinhc * xy, cosh + sinhc * x])


def _quadratic(steps: list[Array], metric: Array) -> Array:
    dx, dy = steps
    return (metric[0] * dx + 2 * metric[1] * dy) * dx + metric[2] * dy * dy


class Exponential(Radial, Decaying):
    """exp(-d / range). Along a single coordinate it is Markov."""

    name = "exponential"

    def profile(self, r: Array) -> Array:
        return np.exp(np.negative(r, out=r), out=r)

    def decline(self, r: Array, profile: Array) -> Array:
        return np.multiply(r, profile, out=r)


class Gaussian(Radial):
    """exp(-(d / range)^2 / 2), the limit of `Matern` as nu grows."""

    name = "gaussian"

    def profile(self, r: Array) -> Array:
        return np.exp(-np.minimum(r * r / 2, FARTHEST))

    def decline(self, r: Array, profile: Array) -> Array:
        return r * r * profile


class Matern(Radial):
    """2^(1 - nu) / Gamma(nu) x^nu K_nu(x), with x = sqrt(2 nu) d / range and nu held fixed."""

    name = "matern"

    def __init__(self, nu: float = 1.5, anisotropic: bool = False, **fixed: float) -> None:
        self.nu = number("nu of matern", nu, 0.05, 30.5)
        super().__init__(anisotropic, **fixed)

    def _bessel(self, x: Array, power: float, order: float) -> Array:
        """2^(1 - nu) / Gamma(nu) x^power K_order(x), for x > 0."""
        x = np.maximum(x, 1e-250 ** (1 / max(power, 1)))
        if order in (0, 1):
            bessel = (special.k0, special.k1)[int(order)](x)
        else:
            bessel = special.kv(order, x)
        return x**power * bessel * (2 ** (1 - self.nu) / math.gamma(self.nu))

    def profile(self, r: Array) -> Array:
        x = np.minimum(math.sqrt(2 * self.nu) * r, FARTHEST + 2 * self.nu)
        if self.nu in (0.5, 1.5, 2.5):
            return np.polyval([1 / 3, 1, 1][int(2.5 - self.nu) :], x) * np.exp(-x)
        return np.where(x > 0, self._bessel(x, self.nu, self.nu), 1.0)

    def decline(self, r: Array, profile: Array) -> Array:
        x = np.minimum(math.sqrt(2 * self.nu) * r, FARTHEST + 2 * self.nu)
        if self.nu == 1.5:
            return profile * x * x / (1 + x)
        if self.nu == 2.5:
            return profile * x * x * (1 + x) / (3 + x * (3 + x))
        return np.where(x > 0, self._bessel(x, self.nu + 1, abs(self.nu - 1)), 0.0)
