"""What the search knows of the function that it maximises, and the constants that tune it.

A curvature is minus a Hessian. Values are in units of log-likelihood, and coordinates are on
scales where 1 is a sizeable change.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from kronfit.arrays import Array


@dataclass(frozen=True)
class Settings:
    """A gain is the rise that a quadratic model predicts for a step."""

    max_steps: int = 300
    #: The trust region's half-width: at first, at least, and for the coefficients.
    radius: float = 1.5
    least_radius: float = 0.1
    coefficient_radius: float = 10.0
    #: Longer steps cross too much of the surface to tell BFGS about its curvature.
    longest_secant: float = 0.8
    #: If less than this share of a step could be taken, the earlier updates have misled it.
    misled_share: float = 0.2
    #: Backtracking ends at this share of a step, and retreats by this one from an undefined point.
    shortest_share: float = 1e-3
    retreat: float = 0.3
    #: A step must rise by this share of what its slope promises (Armijo's condition).
    sufficient_rise: float = 1e-4
    #: An evaluation may be off by this share of the gain, and is rough until the gain is this low.
    error_share: float = 0.03
    rough_until: float = 5e-3
    #: Or, while any gain is left, until the step is this short.
    rough_step: float = 0.01
    #: The climb ends below this gain and step, or after so many steps of negligible gain.
    final_gain: float = 5e-4
    final_step: float = 1e-3
    negligible_gain: float = 1e-6
    idle_steps: int = 12
    #: On a ridge that is all but flat it ends after so many steps that each gain less than this,
    #: which is a tenth of a standard error.
    slight_gain: float = 5e-3
    slight_steps: int = 25
    #: After so many of those, or a Hessian, `care` multiplies the tolerance of each evaluation.
    #: Along such a ridge, a small error in the gradient is a long way.
    hasty_steps: int = 3
    care: float = 1.0
    #: The gain that may be left where no step improves the value.
    stalled_gain: float = 1e-2
    #: Within this gain and step, a Newton step on the Hessian needs no further evaluation.
    newton_gain: float = 2e-3
    newton_step: float = 0.02
    max_hessians: int = 8
    #: Below this curvature the data say nothing: a standard error of 22 on a log scale.
    flat: float = 2e-3
    #: The upward curvature that marks a saddle, and the step that leaves one.
    saddle: float = 2e-2
    saddle_step: float = 0.5
    #: The bounds lie where the objective should have levelled out. This slope says it has not.
    slope_at_bound: float = 0.5
    #: A finite difference is the first number of standard errors, kept between the other two.
    difference: tuple[float, float, float] = (1e-3, 2e-5, 1e-3)
    rough_difference: tuple[float, float, float] = (0.05, 1e-4, 8e-3)
    #: The share of a difference that a rough evaluation may get wrong.
    difference_error: float = 5e-3
    #: Whether values have Monte Carlo error, with the same random numbers at every point.
    noisy: bool = False
    #: The standard errors by which that error may move an estimate.
    noise: float = 0.0


EXACT = Settings()
NOISY = replace(
    EXACT,
    rough_until=3.0,
    rough_step=np.inf,
    final_gain=0.5,
    final_step=0.01,
    stalled_gain=2.0,
    newton_gain=2.0,
    newton_step=0.05,
    saddle=0.5,
    rough_difference=(0.25, 2e-3, 0.02),
    noisy=True,
    noise=0.3,
)


@dataclass(frozen=True)
class Point:
    """`curvature` need only be near enough to steer by. `slack` bounds the numerical error of
    `value`, `error` is its Monte Carlo error, and `rough` says that accuracy was traded for time.
    """

    x: Array
    value: float
    gradient: Array
    curvature: Array
    slack: float
    error: float
    rough: bool


P = TypeVar("P", bound=Point)


class Undefined(ArithmeticError):
    """The objective has no value at this point."""


class Gradient(NamedTuple):
    """If the value is stationary in a hidden `state` that was not quite settled, `by_state` is its
    slope in that state. Differences of the gradient are then corrected to the second order."""

    by_x: Array
    state: Array = np.zeros(0)
    by_state: Array = np.zeros(0)


class Objective(Protocol[P]):
    settings: Settings
    #: How many of the first coordinates are coefficients, which are never flat or at a bound.
    p: int
    #: The largest slack that a final answer may have.
    settled: float
    #: Whether rough evaluations save enough time to be worth trying for the Hessian.
    costly: bool
    #: How many gradients may be taken at once.
    workers: int

    def evaluate(self, x: Array, near: P, tolerance: float, rough: bool = False) -> P:
        """With a slack within `tolerance`, starting from what was learnt at `near`."""

    def gradient_beside(self, x: Array, near: P, rough: bool) -> Gradient:
        """The gradient a tiny step from `near`, with the same errors, so that they cancel."""

    def coefficient_curvature(self, point: P) -> tuple[Array, Array]:
        """Their block of the curvature; and as rows, the directions in which it is in doubt,
        which it makes orthonormal."""


class Bounds(NamedTuple):
    """`centre` is an ordinary point inside."""

    low: Array
    high: Array
    centre: Array


class Step(NamedTuple):
    """One line of the search's trace: the objective, and the rise predicted from there."""

    value: float
    expected_gain: float


class Stalled(Exception):
    """The search ended at x without a maximum. `bound` is a coordinate that would pass its own."""

    def __init__(self, cause: str, x: Array, bound: int | None = None) -> None:
        super().__init__(cause, x, bound)
        self.cause, self.x, self.bound = cause, x, bound
