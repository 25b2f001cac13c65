"""Which starts to search from, and which result to keep."""

from collections.abc import Iterator
from contextlib import suppress

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.linalg.blas import threads_for
from kronfit.progress import Progress, progress
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.optimum import Optimum, search


def best_optimum(model: Model, warm: tuple[Array, Array | None] | None, errors: bool) -> Optimum:
    """`warm` is an x to start from, with a guess of eta there."""
    default = model.working([p.start for p in model.parameters])
    with progress("Fitting") as report, threads_for(model.solver.order):
        if warm is not None:
            with suppress(ConvergenceError):  # a start can be worse than none
                return search(model, *warm, errors, report)
        best = _first_peak(model, default, errors, report)
        for start in _second_starts(model, best, default):
            with suppress(ConvergenceError):
                other = search(model, start, best.eta, False, report)
                if other.loglik + other.log_prior > best.loglik + best.log_prior + 1e-4:
                    best = search(model, other.x, other.eta, errors, report)
    return best


def _first_peak(model: Model, default: Array, errors: bool, report: Progress) -> Optimum:
    try:
        return search(model, default, None, errors, report)
    except ConvergenceError:
        # Smaller and smoother fields have a mode near the fit of the fixed effects, and a
        # posterior that is nearer to normal.
        at = model.parameters.positions
        for longer in (0.0, 2.0) if model.grids else ():
            x = default.copy()
            x[at(grid.slot for grid in model.grids)] -= 4.0 - longer
            x[at(slot for grid in model.grids for slot in grid.slots[1:])] += longer
            with suppress(ConvergenceError):
                return search(model, _within(model, x), None, errors, report)
        raise


def _within(model: Model, x: Array) -> Array:
    x[model.p :] = model.parameters.working(model.parameters.natural(x))
    return x


def _second_starts(model: Model, first: Optimum, default: Array) -> Iterator[Array]:
    """A term that ends at a boundary has lost its gradient, and may have a higher peak elsewhere.

    So it starts again with longer and with shorter correlations, while the others stay. If the
    family's parameter ends there, any term may have taken over its part.
    """
    at = model.parameters.positions
    terms = [(at(grid.slots), at(grid.slots[1:])) for grid in model.grids]
    family = at(model.parameters.family_slots.values())
    lost = [
        (own, shape) for own, shape in terms if shape and first.undetermined[own + family].any()
    ]
    if not lost or not model.solver.exact:
        return
    for shift in (2.0, -1.5):
        x = first.x.copy()
        reset = family + [j for own, _ in lost for j in own]
        x[reset] = default[reset]
        x[[j for _, shape in lost for j in shape]] += shift
        yield _within(model, x)
