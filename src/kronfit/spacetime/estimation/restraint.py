"""Which variances of a binary response need a prior."""

from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.optimum import Optimum
from kronfit.spacetime.estimation.ridge import UNBOUNDED, large_variances


def like_noise(model: Model, optimum: Optimum) -> list[int]:
    """The slots of the large variances that the data cannot bound."""
    vague, at = optimum.undetermined | (optimum.errors > UNBOUNDED), model.parameters.position
    return [slot for slot in large_variances(model, optimum.x) if vague[at[slot]]]


def to_restrain(model: Model, optimum: Optimum, errors: bool) -> list[int]:
    """Those for which the fit is made again. It takes standard errors to tell."""
    return like_noise(model, optimum) if errors and model.options.method != "laplace" else []
