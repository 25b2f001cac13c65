"""How many neighbours scattered terms are conditioned on, and which.

The best neighbours depend on the parameters, and poor ones pull the estimates towards the values
that they were chosen for. So they are chosen again until the search has nearly arrived. At the peak
their number is raised until that hardly moves any estimate. Each rise removes about half of the
error that is left.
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

#: The counts that are tried, for up to so many cells and for more.
FEW_CELLS, COUNTS = 10_000, ((56, 88, 120), (32, 56, 88))
#: The standard errors by which the next count may move an estimate: for the count before to stand,
#: and for itself to.
UNMOVED, LITTLE_MOVED = 0.15, 0.45
MOST_CHOICES, NEAR = 3, 50.0  # the gain from a choice, below which it was near enough
STALE = 0.15  # how far a parameter may move, on its working scale, and keep its standard error


def optimum_of(
    model: Model, warm: tuple[Array, Guess] | None, errors: bool
) -> tuple[Model, Optimum]:
    """With the model's final neighbours, if it has any to choose."""
    if model.job.summed is None or model.options.conditioning is not None:
        return model, best_optimum(model, warm, errors)
    first, *counts = COUNTS[_summed(model).size > FEW_CELLS]
    model, warm = _approached(model, warm, first)
    optimum = best_optimum(model, warm, True)
    for count in counts:
        finer = _with(model, optimum.x, count)
        found = _moved(finer, optimum)
        move = _largest_move(model, optimum, found)
        if move >= UNMOVED:
            model, optimum = finer, found
        if move < LITTLE_MOVED:
            break
    del finer
    options = replace(model.options, conditioning=_summed(model).lines)
    final = _solved(replace(model, options=options, job=model.job._replace(provisional=False)))
    if final.solver.name != model.solver.name:
        optimum = _moved(final, optimum)
    return final, replace(optimum, neighbour_move=move)


def _approached(
    model: Model, warm: tuple[Array, Guess] | None, count: int
) -> tuple[Model, tuple[Array, Guess] | None]:
    """The model with `count` neighbours that were chosen near its peak, and a start there."""
    with progress("Choosing neighbours") as report, suppress(ConvergenceError):
        for choice in range(MOST_CHOICES):
            if warm is not None:
                model = _with(model, warm[0], FIRST_NEIGHBOURS)
            start = warm or (model.working(model.parameters.starting()), Guess())
            with threads_for(model.solver.order):
                near = approach(model, *start, report)
            warm = near.x, near.guess
            if choice and near.trace[0].expected_gain < NEAR:
                break
    x = warm[0] if warm else model.working(model.parameters.starting())
    return _with(model, x, count), warm


def _summed(model: Model) -> SummedGrid:
    assert model.job.summed is not None
    return model.job.summed


def _with(model: Model, x: Array, count: int) -> Model:
    """With so many neighbours, that are the best at x."""
    grids, theta = _summed(model).grids, model.parameters.natural(x)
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
