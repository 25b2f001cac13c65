"""A variance estimated at zero is not known to be zero.

The delta method gives it no uncertainty, and so would give its term intervals of no width. The
errors of predictions therefore take it at one standard error from zero, as the likelihood has it.
"""

import math

from kronfit.arrays import Array
from kronfit.spacetime.estimation.approximation import Approximation
from kronfit.spacetime.estimation.optimum import Optimum
from kronfit.spacetime.search.objective import Undefined

AT_ZERO = 1e-3  # of its starting value
DROP = 0.5  # of the log-likelihood, at one standard error


def off_zero(objective: Approximation, optimum: Optimum, top: float) -> Array | None:
    """x with each such variance or dispersion raised, if there is any. `top` is the value at x."""
    parameters, raised = objective.model.parameters, optimum.x.copy()
    theta = parameters.natural(optimum.x)
    for slot, j in parameters.position.items():
        own = parameters[slot]
        scales = own.name in ("variance", "dispersion")
        if not (scales and optimum.undetermined[j] and theta[slot] < AT_ZERO * own.start):
            continue
        x = optimum.x.copy()
        x[j] = math.log(own.start / 30)
        for _ in range(8):
            try:
                drop = top - objective.evaluate(x, optimum.guess, 1e-2).value
            except Undefined:
                drop = math.inf
            # The drop goes as the variance if the slope at zero is steep, and else as its square.
            move = math.log(DROP / min(max(drop, 1e-2 * DROP), 1e2 * DROP)) / 1.5
            x[j] = min(x[j] + move, math.log(own.start))
            if abs(move) < 0.1 or x[j] == math.log(own.start):
                break
        raised[j] = max(x[j], raised[j])
    return raised if (raised != optimum.x).any() else None
