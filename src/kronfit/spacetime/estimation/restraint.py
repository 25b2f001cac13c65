"""Which variances of a binary response need a prior.

Binary data show a variance only relative to their own noise. Where the two look alike, the
likelihood is nearly flat as the variance and the coefficients grow together, and its peak may be
hundreds of times too far out.
"""

import math
from typing import TYPE_CHECKING

from kronfit.arrays import Array
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.search.objective import Point

if TYPE_CHECKING:
    from kronfit.spacetime.estimation.optimum import Optimum

LOGISTIC_VARIANCE = math.pi**2 / 3
UNBOUNDED = 0.75  # the standard error of a log variance
#: A rise in a log variance, and a gain from it that is too small for that standard error.
STRIDE, SLIGHT = 0.5, 0.1


def _large(model: Model, x: Array) -> list[int]:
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


def like_noise(model: Model, optimum: "Optimum") -> list[int]:
    """The slots of the large variances that the data cannot bound."""
    vague = optimum.undetermined | (optimum.errors > UNBOUNDED)
    return [slot for slot in _large(model, optimum.x) if vague[model.parameters.position[slot]]]


def to_restrain(model: Model, optimum: "Optimum", errors: bool) -> list[int]:
    """Those for which the fit is made again. It takes standard errors to tell."""
    return like_noise(model, optimum) if errors and model.options.method != "laplace" else []


class RunsAway(Exception):
    """At this `point` of a search, the variances `at` these places are known to be unbounded."""

    def __init__(self, point: Point, at: list[int]) -> None:
        self.point, self.at = point, at


class Ridge:
    """Follows a search, and raises `RunsAway` once it is sure to be made again with a prior."""

    def __init__(self, model: Model) -> None:
        self._model, self._passed = model, list[tuple[int, float, float]]()

    def watch(self, point: Point) -> None:
        parameters, at = self._model.parameters, []
        for slot in _large(self._model, point.x) * (self._model.options.method != "laplace"):
            own, j = parameters[slot], parameters.position[slot]
            flat = any(
                k == j and point.x[j] > x + STRIDE and point.value < value + SLIGHT
                for k, x, value in self._passed
            )
            at += [j] * bool(flat or point.x[j] > own.scale.working(own.high) - STRIDE)
            self._passed.append((j, point.x[j], point.value))
        if at:
            raise RunsAway(point, at)
