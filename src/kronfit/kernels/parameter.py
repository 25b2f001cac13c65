"""A model parameter, and the unbounded working scale on which it is estimated."""

import math
from dataclasses import dataclass
from typing import Protocol

from scipy.special import expit


class Scale(Protocol):
    """An increasing map from the real line onto a parameter's values."""

    def natural(self, x: float) -> float: ...
    def working(self, value: float) -> float: ...
    def slope(self, x: float) -> float: ...


@dataclass(frozen=True)
class Real:
    """Any value, in multiples of `unit`."""

    unit: float = 1.0

    def natural(self, x: float) -> float:
        return x * self.unit

    def working(self, value: float) -> float:
        return value / self.unit

    def slope(self, x: float) -> float:
        return self.unit


@dataclass(frozen=True)
class Positive:
    """Values above `low`, by their logarithm."""

    low: float = 0.0

    def natural(self, x: float) -> float:
        return self.low + math.exp(min(x, 700.0))

    def working(self, value: float) -> float:
        return math.log(value - self.low)

    def slope(self, x: float) -> float:
        return math.exp(x)


@dataclass(frozen=True)
class Between:
    """Values between `low` and `high`, by their logit."""

    low: float = 0.0
    high: float = 1.0

    def natural(self, x: float) -> float:
        return self.low + (self.high - self.low) * float(expit(x))

    def working(self, value: float) -> float:
        return math.log((value - self.low) / (self.high - value))

    def slope(self, x: float) -> float:
        return (self.high - self.low) * float(expit(x) * expit(-x))


@dataclass(frozen=True)
class Decay:
    """A correlation per unit of time, by the logarithm of its time constant."""

    def natural(self, x: float) -> float:
        return math.exp(-math.exp(min(-x, 700.0)))

    def working(self, value: float) -> float:
        return -math.log(-math.log(value))

    def slope(self, x: float) -> float:
        return self.natural(x) * math.exp(-x)


@dataclass(frozen=True)
class Alternation:
    """The same for a correlation that is negative."""

    def natural(self, x: float) -> float:
        return -Decay().natural(-x)

    def working(self, value: float) -> float:
        return -Decay().working(-value)

    def slope(self, x: float) -> float:
        return Decay().slope(-x)


@dataclass(frozen=True)
class Parameter:
    """`start`, `low` and `high` are natural values; the search stays within the last two.

    An estimate that ends on `low` or `high` is reported as being at a boundary, so these lie
    where the likelihood no longer changes.
    """

    name: str
    scale: Scale
    start: float
    low: float
    high: float
