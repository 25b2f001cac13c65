"""Kernels along time. Lags come from the time values, never from their ranks."""

import math
from typing import Any

import numpy as np

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.base import Chain, Decaying, Kernel, Stationary, Values
from kronfit.kernels.parameter import Alternation, Between, Decay, Parameter, Positive


def _whole(steps: Array) -> Array:
    return np.abs(steps - np.round(steps)) < 1e-6


def _allows_negative(points: Array) -> bool:
    """Whether every gap is whole and one is odd; otherwise -rho is undefined or equals rho."""
    gaps = np.diff(points[:, 0])
    return bool(np.all(gaps == np.round(gaps)) and np.any(gaps % 2 == 1))


class AR1(Decaying):
    """rho^|lag|, where rho is the correlation over one unit of time."""

    name = "ar1"
    domain = "time"
    bounds = {"rho": (-1.0, 1.0)}  # noqa: RUF012

    def alternating(self, points: Array) -> Kernel | None:
        gaps = np.diff(points[:, 0])
        even = len(gaps) and _whole(gaps / gaps.min()).all()
        return AlternatingAR1(gaps.min()) if even and not _allows_negative(points) else None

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


class AlternatingAR1(AR1):
    """|rho|^lag, with a sign that changes at each `step`. Times off those steps are independent."""

    def __init__(self, step: float) -> None:
        super().__init__()
        self.step = float(step)

    def parameters(self, points: Array) -> list[Parameter]:
        start, low, high = (-(r ** (1 / self.step)) for r in (0.3, 1 - 1e-7, 1e-11))
        return [Parameter("rho", Alternation(), start, max(low, 1e-15 - 1), min(high, -1e-300))]

    def evaluate(self, geometry: Any, values: Values) -> Array:
        steps = geometry / self.step
        sign = _whole(steps) * (1 - 2 * (np.round(steps) % 2))
        return sign * super().evaluate(geometry, {"rho": -values["rho"]})

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        return geometry * matrix / values["rho"]

    def chain(self, points: Array, values: Values) -> Chain | None:
        return (
            super().chain(points, values)
            if _whole(np.diff(points[:, 0]) / self.step).all()
            else None
        )

    def describe(self, values: Values) -> list[str]:
        return [f"the correlation is {-(abs(values['rho']) ** self.step):.3g} at lag {self.step:g}"]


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

    def displaced(self, steps: Array) -> Any:
        return 2 * np.sin(np.pi / self.period * steps[0]) ** 2

    def evaluate(self, geometry: Any, values: Values) -> Array:
        return np.exp(-np.minimum(geometry / values["length"] ** 2, 70.0))

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        return matrix * geometry * (2 / values["length"] ** 3)
