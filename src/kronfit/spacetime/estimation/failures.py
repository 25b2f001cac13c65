"""Why a search ended without an answer, and what to try."""

from collections.abc import Sequence

from kronfit.errors import ConvergenceError, NotEstimableError
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.parameters import Parameters
from kronfit.spacetime.estimation.priors import WITH_PRIORS
from kronfit.spacetime.families import get_family
from kronfit.spacetime.search.objective import Stalled, Step
from kronfit.text import listed, option


def remedies(parameters: Parameters, slots: Sequence[int], *first: str) -> str:
    """What may be done about these parameters, leaving out a prior if they have or allow none."""
    bare = [k for k in slots if k not in parameters.priors]
    bare = [k for k in bare if parameters[k].name.split("[")[0] in WITH_PRIORS]
    steps = [*first, *(f"give {parameters[k].name} a prior" for k in bare[:1])]
    text = listed(steps, quotes=False, last=", or ")
    return f"{text[0].upper()}{text[1:]}."


def no_convergence(
    model: Model, method: str, stalled: Stalled, trace: Sequence[Step]
) -> ConvergenceError:
    parameters, family, cause = model.parameters, model.family, stalled.cause
    theta = parameters.natural(stalled.x)
    values = {parameters.name(slot): float(theta[slot]) for slot in parameters.free}
    last = "; ".join(f"{name} = {value:.4g}" for name, value in values.items())
    simpler = ["drop a random term"] * bool(model.grids) + ["hold a parameter fixed"] * bool(values)
    advice = "The data probably cannot support this model. "
    advice += remedies(parameters, parameters.free, *simpler or ["use fewer predictors"])
    if method == "laplace" and not model.exact and stalled.bound is None:
        advice = (
            f"Laplace's method fails where single rows say little: try {option('method', 'auto')}."
        )
    if stalled.bound is not None:
        name = parameters.name(parameters.free[stalled.bound - len(stalled.x)])
        cause = f"the likelihood is still rising where {name} reaches the limit of its search"
        if model.weights.max() > 1:
            advice = "A weight counts as that many identical rows, so try weights of 1 or less."
    elif family.link != (usual := get_family(family.name).link) and not family.regular:
        advice += (
            f" Under the {family.link} link the mean may have reached the edge of its range, "
            f"which the {usual} link avoids."
        )
    message = f"The fit did not converge: {cause}. {advice} Last values: {last or 'none'}."
    return ConvergenceError(message, {"params": values, "trace": list(trace)})


class Confounded(NotEstimableError):
    def __init__(self, names: str, slots: Sequence[int] = ()) -> None:
        super().__init__(names)
        self.slots = slots

    def __str__(self) -> str:
        return (
            f"These are confounded, and cannot be estimated apart: {self.args[0]}. The rows show "
            "only their combined effect. Drop a term, hold one of them fixed, or add repeated rows."
        )
