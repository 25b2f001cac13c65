"""Why a search ended without an answer, and what to try."""

from collections.abc import Sequence
from typing import Any

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.parameters import NotEstimableError
from kronfit.spacetime.families import get_family

RUNAWAY = (
    "a variance ran away to where the Laplace approximation does not hold",
    "That happens when single rows, such as 0/1 values, have random effects nearly to themselves. "
    'Hold the variance or the range fixed, give them priors, as in priors={"variance": (1, 0.01)}, '
    "or pool the rows.",
)
SEVERAL_MODES = (
    "the random effects have several modes, so the Laplace approximation does not hold",
    "Some rows fit either as ordinary values or as outliers or extra zeros. Try a plainer family, "
    "or hold its parameters fixed.",
)


def past_its_bound(name: str, weighted: bool) -> tuple[str, str]:
    advice = "The model may fit some rows exactly: drop a term, or hold that parameter fixed."
    if weighted:
        advice += " A weight counts as that many identical rows, so try weights of 1 or less."
    if name.endswith(".rho"):
        advice = "rho is the correlation over one unit of time: count time in a smaller unit."
    return f"the likelihood is still rising where {name} reaches the limit of its search", advice


def no_convergence(
    model: Model, x: Array, trace: Sequence[Any], cause: str, advice: str | None = None
) -> ConvergenceError:
    theta, family = model.natural(x), model.family
    values = {model.name(slot): float(theta[slot]) for slot in model.free}
    last = "; ".join(f"{name} = {value:.4g}" for name, value in values.items())
    if advice is None and family.link != (usual := get_family(family.name).link):
        advice = (
            f"Under the {family.link} link the mean has probably reached the edge of its range: "
            f"try the {usual} link."
        )
    advice = advice or (
        "The data probably cannot support this model: try fewer random terms, a parameter held "
        "fixed, or priors."
    )
    message = f"The fit did not converge: {cause}. {advice} Last values: {last or 'none'}."
    return ConvergenceError(message, {"params": values, "trace": list(trace)})


def confounded(names: Sequence[str]) -> NotEstimableError:
    return NotEstimableError(
        f"These are confounded, and cannot be estimated apart: {'; '.join(names)}. The rows show "
        "only their combined effect. Drop a term, hold one of them fixed, or add repeated rows."
    )
