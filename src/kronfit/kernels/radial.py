"""Correlations that fall with distance, in any number of coordinates."""

import math
from abc import abstractmethod
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.base import Decaying, Stationary, Values, lengths
from kronfit.kernels.parameter import Parameter, Positive, Real
from kronfit.kernels.spline import KNOTS, Spline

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

    def displaced(self, steps: Array) -> Any:
        return list(steps) if self.anisotropic else lengths(steps)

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

    def profile(self, r: Array) -> Array:
        if self.nu not in (0.5, 1.5, 2.5):
            return _matern_splines(self.nu)[0](r)
        r *= math.sqrt(2 * self.nu)
        polynomial = 1.0 if self.nu == 0.5 else 1 + (r if self.nu == 1.5 else r * (1 + r / 3))
        np.exp(np.negative(np.minimum(r, FARTHEST, out=r), out=r), out=r)
        return np.multiply(r, polynomial, out=r)

    def decline(self, r: Array, profile: Array) -> Array:
        return _matern_splines(self.nu)[1](r)


@lru_cache(8)
def _matern_splines(nu: float) -> tuple[Spline, Spline]:
    """The profile f and its decline g = -r f'. By Bessel's equation, g' = 2 nu (g / r - r f)."""

    def bessel(r: Array, power: float, order: float, at_zero: float) -> Array:
        x = np.clip(math.sqrt(2 * nu) * r, 1e-250 ** (1 / max(power, 1)), FARTHEST + 2 * nu)
        scale = 2 ** (1 - nu) / math.gamma(nu)
        return np.where(r > 0, scale * x**power * special.kv(order, x), at_zero)

    profile = partial(bessel, power=nu, order=nu, at_zero=1.0)
    decline = partial(bessel, power=nu + 1, order=abs(nu - 1), at_zero=0.0)
    f, g = profile(KNOTS), decline(KNOTS)
    return Spline(f, -g / KNOTS, profile), Spline(g, 2 * nu * (g / KNOTS - KNOTS * f), decline)
