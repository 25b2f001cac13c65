"""Kernels along time. Lags come from the time values, never from their ranks."""

import math
from copy import copy
from typing import Any, Self

import numpy as np

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.base import Chain, Decaying, Kernel, Stationary, Values
from kronfit.kernels.parameter import Between, Decay, Parameter, Positive


def _allows_negative(points: Array) -> bool:
    """Whether every gap is whole and one is odd; otherwise -rho is undefined or equals rho."""
    gaps = np.diff(points[:, 0])
    return bool(np.all(gaps == np.round(gaps)) and np.any(gaps % 2 == 1))


class AR1(Decaying):
    """rho^|lag|, where rho is the correlation over one unit of time."""

    name = "ar1"
    domain = "time"
    bounds = {"rho": (-1.0, 1.0)}  # noqa: RUF012

    def parameters(self, points: Array) -> list[Parameter]:
        gaps = np.diff(points[:, 0]) if len(points) > 1 else np.ones(1)
        gap = float(np.median(gaps))
        start, high = max(0.5 ** (1 / gap), 1e-200), min(math.exp(-1e-7 / gap), 1 - 1e-15)
        if _allows_negative(points):
            return [Parameter("rho", Between(-1.0, 1.0), start, -high, high)]
        if self.fixed.get("rho", 0.0) < 0:
            raise InputError("rho may be negative only if all gaps are whole and one is odd.")
        return [Parameter("rho", Decay(), start, max(math.exp(-25 / gaps.min()), 1e-300), high)]

    def evaluate(self, geometry: Any, values: Values) -> Array:
        if values["rho"] < 0 and np.any(geometry != np.round(geometry)):
            raise InputError(
                f"rho is negative ({values['rho']:.3g}), so ar1 is defined only at times "
                "that are whole steps apart."
            )
        matrix = values["rho"] ** geometry
        matrix[np.abs(matrix) < 1e-30] = 0.0
        return matrix

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        if abs(values["rho"]) < 1e-20 and geometry.min(where=geometry > 0, initial=1) >= 1:
            return (geometry == 1).astype(float)
        return geometry * matrix / values["rho"]


class RW1(Kernel):
    """A random walk with variance 1 per unit of time, which is 0 one unit before the first time.

    At times before that anchor it is an independent walk backwards.
    """

    name = "rw1"
    domain = "time"
    anchor: float | None = None

    def bind(self, points: Array) -> Self:
        bound = copy(self)
        if bound.anchor is None:
            bound.anchor = float(points.min()) - 1
        return bound

    def geometry(self, a: Array, b: Array) -> Any:
        return a[:, :1] - self.anchor, b[:, 0] - self.anchor

    def evaluate(self, geometry: Any, values: Values) -> Array:
        s, t = geometry
        return np.where(s * t > 0, np.minimum(np.abs(s), np.abs(t)), 0.0)

    def diagonal(self, points: Array, values: Values) -> Array:
        return np.abs(points[:, 0] - self.anchor)

    def chain(self, points: Array, values: Values) -> Chain:
        t = points[:, 0] - self.anchor
        shared = np.r_[0.0, self.evaluate((t[1:], t[:-1]), values)]
        phi = shared / np.r_[1.0, np.maximum(np.abs(t[:-1]), 1e-300)]
        return Chain(phi, np.abs(t) - phi * shared)


class Periodic(Stationary):
    """exp(-2 sin^2(pi lag / period) / length^2), with the period held fixed."""

    name = "periodic"
    domain = "time"
    bounds = {"length": (0.0, math.inf)}  # noqa: RUF012

    def __init__(self, period: float | None = None, **fixed: float) -> None:
        if period is None:
            raise InputError("periodic needs its period, as in periodic(month, period=12).")
        self.period = number("period of periodic", period, 0.0, math.inf)
        super().__init__(**fixed)

    def parameters(self, points: Array) -> list[Parameter]:
        return [Parameter("length", Positive(), 1.0, 1e-3, 1e3)]

    def geometry(self, a: Array, b: Array) -> Any:
        return 2 * np.sin(np.pi / self.period * super().geometry(a, b)) ** 2

    def evaluate(self, geometry: Any, values: Values) -> Array:
        return np.exp(-np.minimum(geometry / values["length"] ** 2, 70.0))

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        return matrix * geometry * (2 / values["length"] ** 3)
