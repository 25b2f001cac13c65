"""The choice between Laplace's method and expectation propagation.

Laplace's is kept where one Newton step on the other's gradient would hardly move any estimate. A
search by it is abandoned as soon as that fails, or its posterior turns skewed, since its false
peaks lie that way.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from kronfit.arrays import Array
from kronfit.spacetime.estimation.approximation import Evaluation, Guess, Normal
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.ep import ExpectationPropagation
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.estimation.mode import find_mode
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.search.objective import Settings, Step
from kronfit.spacetime.search.quadratic import refined

SKEWED = 0.1  # see `Evaluation.skewness`
BROKEN = 1.0  # the skewness past which Laplace's method has peaks that the likelihood lacks
#: An estimate has hardly moved if by less than either: in standard errors, or as a share of itself.
HARDLY = 0.15, 0.012
NEAR = 0.1  # the gain left to a search when the test is first made
#: What that first test multiplies its step by, since the search's curvature is often too high.
MARGIN = 1.3
STALE = 0.3  # how far a parameter may move, on its working scale, before the test is made again


class LaplaceInDoubt(Exception):
    """`point` is the last that expectation propagation may start from, if any."""

    def __init__(self, point: Evaluation | None) -> None:
        self.point = point


class Provisional(Laplace):
    """Laplace's method, in doubt as soon as a mode is hard to find: there may be several."""

    def approximate(self, problem: Conditional, guess: Guess, tolerance: float) -> Normal:
        mode = find_mode(problem, guess.eta, tolerance, patient=False)
        if mode.slack > tolerance:
            raise LaplaceInDoubt(None)
        return self._at(problem, mode)


def propagated(model: Model, point: Evaluation, reml: bool) -> Evaluation:
    """Expectation propagation at a point that Laplace's method has evaluated."""
    objective = ExpectationPropagation(model, reml)
    return objective.evaluate(point.x, point, max(3e-3, objective.settled), point.rough)


class Movement(NamedTuple):
    """For each coefficient and then each free parameter: in standard errors, and as a share."""

    in_errors: Array
    share: Array


def movement(model: Model, here: Evaluation, there: Evaluation, covariance: Array) -> Movement:
    """How the estimates would move if the objective `here` gave way to that `there`, at the same x.

    It is one Newton step. Under REML the coefficients, which x lacks, differ directly too.
    """
    parameters, coefficients = model.parameters, model.coefficients
    x, step = here.x, covariance @ (there.gradient - here.gradient)
    if here.coefficients and there.coefficients:
        b, slopes, given = here.coefficients
        x, step = np.r_[b, x], np.r_[there.coefficients[0] - b + step @ slopes, step]
        covariance = block_diag(given, covariance)
    jacobian = block_diag(coefficients.jacobian, np.diag(parameters.slopes(x)))
    values = np.r_[coefficients.beta(x), parameters.natural(x)[parameters.free]]
    change, se = np.abs(jacobian @ step), np.sqrt(np.abs((jacobian @ covariance * jacobian).sum(1)))
    in_errors = np.divide(change, se, out=np.zeros_like(se), where=se > 0)
    return Movement(in_errors, change / (np.abs(values) + 1e-100))


class Vetting:
    """Follows a search by Laplace's method, and raises `LaplaceInDoubt` to end it."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._sound: Evaluation | None = None
        self._tested: tuple[Evaluation, Evaluation] | None = None

    def watch(self, step: Step, point: Evaluation) -> None:
        if point.skewness > SKEWED:
            raise LaplaceInDoubt(self._sound)
        self._sound, rules = point, self._settings
        near = step.expected_gain < max(NEAR, rules.rough_until)
        near = near and not (rules.noisy and point.rough)
        if near and self._tested is None:
            self.confirm(point, MARGIN * np.linalg.inv(refined(point.curvature)))

    def confirm(self, point: Evaluation, covariance: Array) -> None:
        model, free = self._model, len(self._model.parameters.free)
        if self._tested is None or (np.abs(self._tested[0].x - point.x)[::-1][:free] > STALE).any():
            self._tested = point, propagated(model, point, model.options.reml)
        in_errors, share = movement(model, *self._tested, covariance)
        if ((in_errors > HARDLY[0]) & (share > HARDLY[1])).any():
            raise LaplaceInDoubt(self._tested[1])
