"""Links: the map from the linear predictor eta to the mean, and its average over a normal eta."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from kronfit.arrays import Array
from kronfit.spacetime.families.quadrature import normal_average

Jet = Iterator[Array]
"""A function of eta and then, only if they are asked for, its first three derivatives."""


def normal_density(x: Array) -> Array:
    return np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi)


class Link(ABC):
    @abstractmethod
    def eta(self, mean: Array) -> Array: ...

    @abstractmethod
    def mean(self, eta: Array) -> Array: ...

    @abstractmethod
    def expected(self, centre: Array, variance: Array) -> Array: ...

    @abstractmethod
    def expected_slope(self, centre: Array, variance: Array) -> Array: ...


class IdentityLink(Link):
    def eta(self, mean: Array) -> Array:
        return mean

    def mean(self, eta: Array) -> Array:
        return eta

    def expected(self, centre: Array, variance: Array) -> Array:
        return centre + np.zeros_like(variance)

    def expected_slope(self, centre: Array, variance: Array) -> Array:
        return np.ones_like(centre + variance)


class Log(Link):
    def eta(self, mean: Array) -> Array:
        return np.log(mean)

    def mean(self, eta: Array) -> Array:
        return np.exp(eta)

    def expected(self, centre: Array, variance: Array) -> Array:
        return np.exp(centre + variance / 2)

    expected_slope = expected


class Sqrt(Link):
    def eta(self, mean: Array) -> Array:
        return np.sqrt(mean)

    def mean(self, eta: Array) -> Array:
        return np.maximum(eta, 0.0) ** 2

    def expected(self, centre: Array, variance: Array) -> Array:
        sd = np.sqrt(variance) + 1e-100
        z = centre / sd
        return (centre**2 + variance) * special.ndtr(z) + centre * sd * normal_density(z)

    def expected_slope(self, centre: Array, variance: Array) -> Array:
        sd = np.sqrt(variance) + 1e-100
        return 2 * (centre * special.ndtr(centre / sd) + sd * normal_density(centre / sd))


class Inverse(Link):
    """1 / eta has no mean under a normal law, so `expected` is its expansion to second order."""

    def eta(self, mean: Array) -> Array:
        return 1 / mean

    def mean(self, eta: Array) -> Array:
        with np.errstate(divide="ignore"):
            return 1 / np.maximum(eta, 0.0)

    def expected(self, centre: Array, variance: Array) -> Array:
        return self.mean(centre) * (1 + variance / centre**2)

    def expected_slope(self, centre: Array, variance: Array) -> Array:
        return -(self.mean(centre) ** 2) * (1 + 3 * variance / centre**2)


class Probit(Link):
    def eta(self, mean: Array) -> Array:
        return special.ndtri(mean)

    def mean(self, eta: Array) -> Array:
        return special.ndtr(eta)

    def expected(self, centre: Array, variance: Array) -> Array:
        return special.ndtr(centre / np.sqrt(1 + variance))

    def expected_slope(self, centre: Array, variance: Array) -> Array:
        sd = np.sqrt(1 + variance)
        return normal_density(centre / sd) / sd


class Threshold(Link):
    """The mean is P(U < eta) for a variable U with a smooth density.

    Its average is then P(U < centre + sd Z). Integrating over the narrower of U and sd Z keeps
    the integrand smooth, so a fixed number of nodes serves any variance.
    """

    grid: ClassVar[Array]
    narrow: ClassVar[float]

    @abstractmethod
    def slope(self, eta: Array) -> Array: ...

    def expected(self, centre: Array, variance: Array) -> Array:
        return self._average(centre, variance, self.mean, lambda d, sd: special.ndtr(d / sd))

    def expected_slope(self, centre: Array, variance: Array) -> Array:
        return self._average(
            centre, variance, self.slope, lambda d, sd: normal_density(d / sd) / sd
        )

    def _average(
        self,
        centre: Array,
        variance: Array,
        given_z: Callable[[Array], Array],
        given_u: Callable[[Array, Array], Array],
    ) -> Array:
        centre, sd = np.broadcast_arrays(centre, np.sqrt(variance))
        out = np.empty(centre.shape)
        wide = sd > self.narrow
        out[~wide] = normal_average(given_z, centre[~wide], sd[~wide] ** 2)
        m, s = centre[wide], sd[wide]
        weights = self.slope(self.grid) / self.slope(self.grid).sum()
        out[wide] = sum(w * given_u(m - u, s) for u, w in zip(self.grid, weights, strict=True))
        return out


class Logit(Threshold):
    grid = np.arange(-36, 30, 0.7)
    narrow = 1.0

    def eta(self, mean: Array) -> Array:
        return special.logit(mean)

    def mean(self, eta: Array) -> Array:
        return special.expit(eta)

    def slope(self, eta: Array) -> Array:
        return special.expit(eta) * special.expit(-eta)


class Cloglog(Threshold):
    grid = np.arange(-36, 4, 0.35)
    narrow = 0.5

    def eta(self, mean: Array) -> Array:
        return np.log(-np.log1p(-mean))

    def mean(self, eta: Array) -> Array:
        return -np.expm1(-np.exp(np.minimum(eta, 700.0)))

    def slope(self, eta: Array) -> Array:
        return np.exp(eta - np.exp(np.minimum(eta, 700.0)))


LINKS: dict[str, Link] = {
    "identity": IdentityLink(),
    "log": Log(),
    "sqrt": Sqrt(),
    "inverse": Inverse(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": Cloglog(),
}


def _exponential(eta: Array) -> Jet:
    yield from [np.exp(eta)] * 4


def _reciprocal(eta: Array) -> Jet:
    yield (r := 1 / np.where(eta > 0, eta, np.nan))
    square = r * r
    yield from (-square, 2 * square * r, -6 * square * square)


def _log_of_power(power: float, eta: Array) -> Jet:
    jet = _reciprocal(eta)
    yield -power * np.log(r := next(jet))
    yield from (power * r, power * next(jet), power * next(jet))


def _logit_of_probit(eta: Array) -> Jet:
    tail = special.log_ndtr(-np.abs(eta))
    rest = np.log1p(-np.exp(tail))
    yield np.copysign(rest - tail, eta)
    below, above = np.where(eta < 0, [tail, rest], [rest, tail])
    log_density = -0.5 * (eta * eta + np.log(2 * np.pi))
    a, b = np.exp(log_density - below), np.exp(log_density - above)
    a1, b1 = -a * (eta + a), b * (b - eta)
    a2, b2 = -a - a1 * (eta + 2 * a), b1 * (2 * b - eta) - b
    yield from (a + b, a1 + b1, a2 + b2)


def _logit_of_cloglog(eta: Array) -> Jet:
    u = np.exp(np.clip(eta, -700.0, 200.0))
    p = -np.expm1(-u)
    yield u + np.log(p)
    first = u / p
    rest = 1 - first * np.exp(-u)
    second = first * rest
    yield from (first, second, second * rest - first * (1 - rest) * (rest - u))


def _logit_of_log(eta: Array) -> Jet:
    first = -1 / np.expm1(np.where(eta < 0, eta, np.nan))
    yield eta + np.log(first)
    second = first * first * np.exp(eta)
    yield from (first, second, second * (2 * first - 1))


CHANGES: dict[tuple[str, str], Callable[[Array], Jet]] = {
    ("identity", "log"): _exponential,
    ("identity", "inverse"): _reciprocal,
    ("log", "identity"): partial(_log_of_power, 1.0),
    ("log", "sqrt"): partial(_log_of_power, 2.0),
    ("log", "inverse"): partial(_log_of_power, -1.0),
    ("logit", "probit"): _logit_of_probit,
    ("logit", "cloglog"): _logit_of_cloglog,
    ("logit", "log"): _logit_of_log,
}
"""For (a, b): link a of the mean, as a function of the eta of link b. NaN outside its domain."""
