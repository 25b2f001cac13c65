"""Penalised-complexity priors: an exponential law for the distance from a simpler model.

They are from Simpson et al. (2017), Fuglstad et al. (2019) for the range, and Sørbye and Rue (2017)
for rho, whose simpler model is independence, as it is for a map's mix (Riebler et al. 2016).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kronfit.arguments import number
from kronfit.errors import InputError
from kronfit.kernels.parameter import Parameter

WITH_PRIORS = "variance", "range", "rho", "mix"
#: For a term that the data cannot bound: a variance in a typical row, and the chance of more.
RESTRAINT = 4.0, 0.05


@dataclass(frozen=True)
class Prior:
    """P(variance > threshold), P(range < threshold), P(|rho| > threshold) or P(mix < threshold) is
    `probability`. `kernel` is the one that has the parameter, if any."""

    parameter: Parameter
    threshold: float
    probability: float
    dimension: int
    kernel: Any

    @classmethod
    def read(cls, parameter: Parameter, given: Any, dimension: int, kernel: Any = None) -> "Prior":
        name = parameter.name
        if name not in WITH_PRIORS:
            raise InputError(f"Priors apply to variance, range, rho and mix, not to {name}.")
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise InputError(f"The prior on {name} must be a pair (threshold, probability).")
        top = 1.0 if name in ("rho", "mix") else math.inf
        threshold = number(f"The prior's threshold for {name}", given[0], 0.0, top)
        probability = number("A prior's probability", given[1], 0, 1)
        return cls(parameter, threshold, probability, dimension, kernel)

    def _distance(self, value: float) -> tuple[float, float]:
        """The distance from the simpler model, and the size of its slope."""
        if self.parameter.name == "rho":
            size = max(abs(value), 1e-100)
            distance = math.sqrt(-math.log1p(-size * size))
            return distance, size / (distance * (1 - size * size))
        if self.parameter.name == "mix":
            excess, slope = self.kernel.excess(value)
            # The series keeps the digits that the difference loses near independence.
            terms = np.where(
                np.abs(excess) < 1e-4, excess**2 * (0.5 - excess / 3), excess - np.log1p(excess)
            )
            distance = math.sqrt(terms.sum()) + 1e-100
            return distance, abs(slope @ (excess / (1 + excess))) / (2 * distance) + 1e-100
        power = 0.5 if self.parameter.name == "variance" else -self.dimension / 2
        return value**power, abs(power) * value ** (power - 1)

    def log_density(self, x: float) -> float:
        """On the working scale, where it vanishes at both ends and so keeps estimates inside."""
        scale = self.parameter.scale
        beyond = 1 - self.probability if self.parameter.name == "mix" else self.probability
        rate = -math.log(beyond) / self._distance(self.threshold)[0]
        distance, slope = self._distance(scale.natural(x))
        sides = 2 if self.parameter.low < 0 else 1
        return math.log(rate * slope * scale.slope(x) / sides) - rate * distance

    def expand(self, x: float, step: float = 1e-4) -> tuple[float, float, float]:
        """The log density, its slope, and its curvature where that is negative, sign reversed."""
        below, at, above = (self.log_density(x + h) for h in (-step, 0.0, step))
        return (
            at,
            (above - below) / (2 * step),
            min(max((2 * at - above - below) / step**2, 0), 1e3),
        )
