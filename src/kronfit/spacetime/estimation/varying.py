"""A family's parameter that has a formula: a dispersion by its log, and `zero` by its logit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit, logit

from kronfit.arrays import Array
from kronfit.kernels.parameter import Parameter, Real

WIDEST = 40.0  # the most that a coefficient may change the linear predictor


class Varying:
    """`add` gives each of its parameters a slot.

    With an intercept, the first is the family's own parameter at the columns' means, which keeps it
    apart from the others whatever the covariates' origins.
    """

    def __init__(
        self, own: Parameter, names: Sequence[str], Z: Array, add: Callable[[Parameter], int]
    ) -> None:
        self.name, self._share, self.intercept = (
            own.name,
            own.name == "zero",
            names[0] == "Intercept",
        )
        self._link: Any = logit if self._share else np.log
        self._limits, self.middle = self._link([own.low, own.high]), Z.mean(axis=0) * self.intercept
        starts = np.linalg.lstsq(Z, np.full(len(Z), self._link(own.start) * (not self.intercept)))[
            0
        ]
        units = 1 / np.maximum(np.abs(Z - self.middle).max(axis=0), 1e-300)
        parameters = [
            Parameter(
                f"{own.name}[{name}]",
                Real(unit),
                start,
                start - WIDEST * unit,
                start + WIDEST * unit,
            )
            for name, start, unit in zip(names, starts.tolist(), units.tolist(), strict=True)
        ]
        self.slots = list(map(add, [own, *parameters[1:]] if self.intercept else parameters))

    def coefficients(self, theta: Array) -> Array:
        """Of the columns as they are."""
        own = theta[self.slots]
        if self.intercept:
            own[0] = self._link(own[0]) - self.middle[1:] @ own[1:]
        return own

    def values(self, theta: Array, Z: Array) -> Array:
        linear = np.clip(Z @ self.coefficients(theta), *self._limits)
        return expit(linear) if self._share else np.exp(linear)

    def rate(self, value: Any) -> Any:
        """The slope of a value in its linear predictor."""
        return value * (1 - value) if self._share else value

    def slopes(self, theta: Array, Z: Array) -> dict[int, Array]:
        """Of each row's value, by slot."""
        linear, columns = Z @ self.coefficients(theta), (Z - self.middle).T
        if self.intercept:
            columns[0] = 1 / self.rate(theta[self.slots[0]])
        inside = (linear >= self._limits[0]) & (linear <= self._limits[1])
        return dict(
            zip(self.slots, columns * (self.rate(self.values(theta, Z)) * inside), strict=True)
        )
