"""Which starts to search from, and which result to keep.

Where the data say little about a term, the likelihood often has several peaks: the term may be
broad or local, or leave its part to another. So such terms start again, from a Latin hypercube
(McKay, Beckman and Conover 1979) with as many points as the model's cost allows.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.linalg.blas import threads_for
from kronfit.progress import Progress, progress
from kronfit.spacetime.estimation.approximation import Guess
from kronfit.spacetime.estimation.automatic import HARDLY
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.optimum import Optimum, higher_peak, search
from kronfit.spacetime.estimation.restraint import to_restrain

#: The standard errors from which a parameter is vague: a variance, or else one that is unbounded,
#: on their working scales; and one that is bounded, such as a correlation, on its own.
VAGUE_VARIANCE, VAGUE_UNBOUNDED, VAGUE_BOUNDED = 0.55, 1.0, 0.17
#: How far below and above their usual start a variance and any other parameter may start again.
VARIANCE_SHIFT, OTHER_SHIFT = (-2.0, 1.0), (-3.5, 2.5)
DROPPED = 4.0  # how far a vague variance falls, on its working scale, for a start without its term
MOST_STARTS, FEW_STARTS, STARTS_AT_BOUNDARY = 12, 4, 2
BUDGET = 0.015  # the predicted seconds of one evaluation from every start; EP takes a half longer


def best_optimum(model: Model, warm: tuple[Array, Guess] | None, errors: bool) -> Optimum:
    """`warm` is an x to start from, with a guess of eta there."""
    default, method = model.working([p.start for p in model.parameters]), model.options.method
    # Filtering from both ends beats the BLAS's threads for longer, but needs positive weights.
    order = model.solver.order / (2 if model.solver.from_both_ends and model.family.regular else 1)
    with progress("Fitting") as report, threads_for(order):
        if warm is not None:
            with suppress(ConvergenceError):  # a start can be worse than none
                return _peak(model, method, *warm, errors, report)
        best = _first_peak(model, default, errors, report)
        for start in _other_starts(model, best, default):
            if to_restrain(model, best, errors):  # the fit with a prior has its own restarts
                break
            if other := higher_peak(model, best, start, report):
                with suppress(ConvergenceError):
                    best = _better(model, best, other, errors, report)
    return best


def _peak(
    model: Model, method: str, x: Array, guess: Guess, errors: bool, report: Progress
) -> Optimum:
    """On a flat likelihood, the one Newton step that vets Laplace's estimates falls short of those
    of expectation propagation. So where a whole search by that costs little, it is made."""
    found = search(model, method, x, guess, errors, report)
    if found.vetted and model.cost.seconds < BUDGET / FEW_STARTS and _vague(model, found).any():
        with suppress(ConvergenceError):
            other = search(model, "ep", found.x, found.guess, errors, report)
            se = np.minimum(found.errors, other.errors)
            moved = np.abs(other.x - found.x) > HARDLY[0] * se
            if (moved & ~(found.undetermined & other.undetermined)).any():
                return other
    return found


def _better(model: Model, best: Optimum, other: Optimum, errors: bool, report: Progress) -> Optimum:
    """The higher peak in full. If Laplace's method fails there, both are judged by the other."""
    method = "auto" if best.vetted else best.method
    found = _peak(model, method, other.x, other.guess, errors, report)
    if found.method != best.method:
        best = search(model, found.method, best.x, best.guess, errors, report)
    return max(best, found, key=lambda optimum: optimum.value)


def _first_peak(model: Model, default: Array, errors: bool, report: Progress) -> Optimum:
    try:
        return _peak(model, model.options.method, default, Guess(), errors, report)
    except ConvergenceError:
        # Smaller and smoother fields have a mode near the fit of the fixed effects, and a
        # posterior that is nearer to normal.
        at = model.parameters.positions
        for longer in (0.0, 2.0) if model.grids else ():
            x = default.copy()
            x[at(grid.slot for grid in model.grids)] -= 4.0 - longer
            x[at(slot for grid in model.grids for slot in grid.slots[1:])] += longer
            with suppress(ConvergenceError):
                return _peak(
                    model, model.options.method, _within(model, x), Guess(), errors, report
                )
        raise


def _within(model: Model, x: Array) -> Array:
    x[model.p :] = model.parameters.working(model.parameters.natural(x))
    return x


def _vague(model: Model, first: Optimum) -> Array:
    vague = first.undetermined.copy()
    for slot, j in model.parameters.position.items():
        own, se = model.parameters[slot], first.errors[j]
        if own.scale.natural(np.inf) < 1e300:
            vague[j] |= se * own.scale.slope(first.x[j]) > VAGUE_BOUNDED
        else:
            vague[j] |= se > (VAGUE_VARIANCE if own.name == "variance" else VAGUE_UNBOUNDED)
    return vague


def _other_starts(model: Model, first: Optimum, default: Array) -> Iterator[Array]:
    """The family's parameters start again too, and if they are vague then so is every term."""
    at, vague = model.parameters.positions, _vague(model, first)
    variances, family = at(g.slot for g in model.grids), at(model.parameters.family_slots)
    moved = [
        j for grid in model.grids if vague[at(grid.slots) + family].any() for j in at(grid.slots)
    ]
    if not (set(moved) - set(variances) and model.solver.exact):
        return
    for j in variances if len(variances) > 1 else ():  # the others may take over its part
        if vague[j] and not first.undetermined[j]:
            yield _within(model, first.x - DROPPED * (np.arange(-len(vague), 0) == j))
    least = STARTS_AT_BOUNDARY * first.undetermined.any()
    affordable = BUDGET / model.cost.seconds / (1.5 if first.method == "ep" else 1)
    count, rng = int(np.clip(affordable, least, MOST_STARTS)), np.random.default_rng(0)
    moved += family
    low, high = np.transpose([VARIANCE_SHIFT if j in variances else OTHER_SHIFT for j in moved])
    for shares in np.transpose([(rng.permutation(count) + 0.5) / count for _ in moved]):
        x = first.x.copy()
        x[moved] = default[moved] + low + shares * (high - low)
        yield _within(model, x)
