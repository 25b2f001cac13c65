"""Why a search ended without an answer, and what to try."""

from collections.abc import Sequence

from kronfit.errors import ConvergenceError, NotEstimableError
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.families import get_family
from kronfit.spacetime.search.objective import Stalled, Step

RUNAWAY = "a variance ran away to where the Laplace approximation does not hold"


def no_convergence(model: Model, stalled: Stalled, trace: Sequence[Step]) -> ConvergenceError:
    parameters, family, cause = model.parameters, model.family, stalled.cause
    theta = parameters.natural(stalled.x)
    values = {parameters.name(slot): float(theta[slot]) for slot in parameters.free}
    last = "; ".join(f"{name} = {value:.4g}" for name, value in values.items())
    advice = (
        "The data probably cannot support this model: try fewer random terms, a parameter held "
        "fixed, or priors."
    )
    if stalled.bound is not None:
        name = parameters.name(parameters.free[stalled.bound - len(stalled.x)])
        cause = f"the likelihood is still rising where {name} reaches the limit of its search"
        advice = "The model may fit some rows exactly: drop a term, or hold that parameter fixed."
        if model.weights.max() > 1:
            advice += " A weight counts as that many identical rows, so try weights of 1 or less."
        if name.endswith(".rho"):
            advice = "rho is the correlation over one unit of time: count time in a smaller unit."
    elif family.link != (usual := get_family(family.name).link):
        advice = (
            f"Under the {family.link} link the mean has probably reached the edge of its range: "
            f"try the {usual} link."
        )
    message = f"The fit did not converge: {cause}. {advice} Last values: {last or 'none'}."
    return ConvergenceError(message, {"params": values, "trace": list(trace)})


def confounded(names: Sequence[str]) -> NotEstimableError:
    return NotEstimableError(
        f"These are confounded, and cannot be estimated apart: {'; '.join(names)}. The rows show "
        "only their combined effect. Drop a term, hold one of them fixed, or add repeated rows."
    )
