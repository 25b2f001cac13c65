"""How many neighbours scattered terms are conditioned on, and which.

The best neighbours depend on the parameters, and poor ones pull the estimates towards the values
that they were chosen for. So they are chosen again until the search has nearly arrived. From the
peak their number is then doubled until that hardly moves any estimate. Each doubling removes about
two thirds of the error, so what is left is less than half of the last move.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.linalg.blas import threads_for
from kronfit.progress import progress
from kronfit.spacetime.estimation.approximation import Guess
from kronfit.spacetime.estimation.model import FIRST_NEIGHBOURS, Model
from kronfit.spacetime.estimation.optimum import Optimum, approach, carried_over
from kronfit.spacetime.estimation.restarts import best_optimum
from kronfit.spacetime.fields.neighbours import SummedGrid, choose_neighbours
from kronfit.spacetime.solvers.choose import choose

MOST_NEIGHBOURS, MOST_CHOICES = 80, 4
ENOUGH = 0.45  # standard errors, that the last doubling may move an estimate
STALE = 0.15  # how far a parameter may move, on its working scale, and keep its standard error


def optimum_of(
    model: Model, warm: tuple[Array, Guess] | None, errors: bool
) -> tuple[Model, Optimum]:
    """With the model's final neighbours, if it has any to choose."""
    if model.job.summed is None or model.options.conditioning is not None:
        return model, best_optimum(model, warm, errors)
    with progress("Choosing neighbours") as report, suppress(ConvergenceError):
        if warm is not None:
            model = _conditioned(model, warm[0], FIRST_NEIGHBOURS)
        for _ in range(MOST_CHOICES):
            start = warm or (model.working(model.parameters.starting()), Guess())
            with threads_for(model.solver.order):
                near = approach(model, *start, report)
            if warm is not None and len(near.trace) == 1:
                break
            model, warm = _conditioned(model, near.x, FIRST_NEIGHBOURS), (near.x, near.guess)
    optimum, count = best_optimum(model, warm, True), FIRST_NEIGHBOURS
    while True:
        model, before = _conditioned(model, optimum.x, count := 2 * count), optimum
        optimum = _moved(model, before)
        optimum = replace(optimum, doubling=_largest_move(model, before, optimum))
        if optimum.doubling < ENOUGH or count >= MOST_NEIGHBOURS:
            break
    assert model.job.summed is not None
    options = replace(model.options, conditioning=model.job.summed.lines)
    final = _solved(replace(model, options=options, job=model.job._replace(provisional=False)))
    if final.solver.name != model.solver.name:
        optimum = replace(_moved(final, optimum), doubling=optimum.doubling)
    return final, optimum


def _conditioned(model: Model, x: Array, count: int) -> Model:
    assert model.job.summed is not None
    grids, theta = model.job.summed.grids, model.parameters.natural(x)
    summed = SummedGrid(grids, choose_neighbours(grids, theta, count), theta)
    return _solved(replace(model, job=model.job._replace(summed=summed)))


def _solved(model: Model) -> Model:
    solver, cost = choose(model.job, model.options.solver)
    return replace(model, solver=solver, cost=cost)


def _moved(model: Model, before: Optimum) -> Optimum:
    """The peak of a model that differs little from the one `before`."""
    with threads_for(model.solver.order), suppress(ConvergenceError):
        found = carried_over(model, before)
        if np.abs(found.x - before.x)[model.p :].max(initial=0.0) < STALE:
            return found
    return best_optimum(model, (before.x, before.guess), True)


def _largest_move(model: Model, before: Optimum, after: Optimum) -> float:
    """Of any coefficient or parameter, in standard errors."""
    both = np.c_[after.x - before.x, after.root]
    both = np.vstack([model.coefficients.jacobian @ both[: model.p], both[model.p :]])
    se = np.linalg.norm(both[:, 1:], axis=1)
    return float((np.abs(both[se > 0, 0]) / se[se > 0]).max(initial=0.0))
