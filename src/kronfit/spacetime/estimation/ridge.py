"""The ridge along which a variance of binary data runs away.

Such data show a variance only relative to their own noise. Where the two look alike, the likelihood
is nearly flat as the variance and the coefficients grow together, and its peak may be hundreds of
times too far out.
"""

import math

from kronfit.arrays import Array
from kronfit.spacetime.estimation.approximation import Evaluation
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.search.objective import Step

LOGISTIC_VARIANCE = math.pi**2 / 3
UNBOUNDED = 0.75  # the standard error of a log variance
#: A rise in a log variance, and a gain from it that is too small for that standard error.
STRIDE, SLIGHT = 0.5, 0.1
#: From this many times the noise's variance, any gain will do. Under REML it never levels out.
FAR = 1000.0


def large_variances(model: Model, x: Array) -> list[int]:
    """The slots of the free variances that have no prior, and exceed that of the noise."""
    if not model.family.uses_trials:
        return []
    parameters, theta = model.parameters, model.parameters.natural(x)
    return [
        slot
        for slot, size in parameters.sizes.items()
        if slot in parameters.position
        and slot not in parameters.priors
        and theta[slot] * size > LOGISTIC_VARIANCE
    ]


class RunsAway(Exception):
    """At this `point` of a search, the variances `at` these places are known to be unbounded."""

    def __init__(self, point: Evaluation, at: list[int]) -> None:
        self.point, self.at = point, at


class Ridge:
    """Follows a search, and raises `RunsAway` once a large variance has grown for little gain."""

    def __init__(self, model: Model) -> None:
        self._model = model
        #: By slot, the log variance and the objective at each step where that variance was large.
        self._passed: dict[int, list[tuple[float, float]]] = {}

    def watch(self, step: Step, point: Evaluation) -> None:
        parameters, at, top = self._model.parameters, [], step.value + step.expected_gain
        for slot in large_variances(self._model, point.x):
            j, passed = parameters.position[slot], self._passed.setdefault(slot, [])
            far = math.log(FAR * LOGISTIC_VARIANCE / parameters.sizes[slot])
            lower = [(x, value) for x, value in passed if x < point.x[j] - STRIDE]
            if any(top < value + SLIGHT or x > far for x, value in lower):
                at.append(j)
            passed.append((point.x[j], point.value))
        if at:
            raise RunsAway(point, at)
