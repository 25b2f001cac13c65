"""Which variances of a binary response need a prior."""

import math

from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.optimum import Optimum

LOGISTIC_VARIANCE = math.pi**2 / 3
UNBOUNDED = 0.75  # the standard error of a log variance


def like_noise(model: Model, optimum: Optimum) -> list[int]:
    """The slots of the large variances that have no prior, and that the data cannot bound.

    Binary data show a variance only relative to their own noise. Where the two look alike, the
    likelihood is nearly flat as the variance and the coefficients grow together, and its peak may
    be hundreds of times too far out.
    """
    if not model.family.uses_trials:
        return []
    parameters, vague = model.parameters, optimum.undetermined | (optimum.errors > UNBOUNDED)
    theta = parameters.natural(optimum.x)
    return [
        grid.slot
        for grid in model.grids
        if grid.slot not in parameters.priors
        and vague[parameters.positions([grid.slot])].any()
        and theta[grid.slot] * parameters.sizes[grid.slot] > LOGISTIC_VARIANCE
    ]


def to_restrain(model: Model, optimum: Optimum, errors: bool) -> list[int]:
    """Those for which the fit is made again. It takes standard errors to tell."""
    return like_noise(model, optimum) if errors and model.options.method != "laplace" else []
