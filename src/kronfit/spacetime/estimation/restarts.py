"""Which starts to search from, and which result to keep."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.linalg.blas import threads_for
from kronfit.progress import Progress, progress
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.search.scoring import Optimum, Search
from kronfit.spacetime.solvers.choose import choose, exact_logdet


def maximise(model: Model, warm: tuple[Array, Array | None] | None, errors: bool) -> Optimum:
    """`warm` is an x to start from, with a guess of eta there."""
    default = model.working([p.start for p in model.parameters])
    with progress("Fitting") as report, threads_for(model.solver.order):
        if warm is not None:
            with suppress(ConvergenceError):  # a start can be worse than none
                return _search(model, *warm, errors, report)
        best = _first_peak(model, default, errors, report)
        for start in _second_starts(model, best, default):
            with suppress(ConvergenceError):
                other = _search(model, start, best.eta, False, report)
                if other.loglik + other.log_prior > best.loglik + best.log_prior + 1e-4:
                    best = _search(model, other.x, other.eta, errors, report)
    return best


def _first_peak(model: Model, default: Array, errors: bool, report: Progress) -> Optimum:
    try:
        return _search(model, default, None, errors, report)
    except ConvergenceError:
        # Smaller and smoother fields have a mode near the fit of the fixed effects, and a
        # posterior that is nearer to normal.
        for longer in (0.0, 2.0) if model.grids else ():
            x = default.copy()
            x[_positions(model, [grid.slot for grid in model.grids])] -= 4.0 - longer
            x[_positions(model, [slot for grid in model.grids for slot in grid.slots[1:]])] += (
                longer
            )
            with suppress(ConvergenceError):
                return _search(model, _within(model, x), None, errors, report)
        raise


def _within(model: Model, x: Array) -> Array:
    return np.r_[x[: model.p], model.working(model.natural(x))[model.p :]]


def _positions(model: Model, slots: list[int]) -> list[int]:
    return [model.p + model.free.index(slot) for slot in slots if slot in model.free]


def _second_starts(model: Model, first: Optimum, default: Array) -> Iterator[Array]:
    """A term that ends at a boundary has lost its gradient, and may have a higher peak elsewhere.

    So it starts again with longer and with shorter correlations, while the others stay. If the
    family's parameter ends there, any term may have taken over its part.
    """
    terms = [(_positions(model, g.slots), _positions(model, g.slots[1:])) for g in model.grids]
    family = _positions(model, list(model.family_slots.values()))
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


def _search(model: Model, x: Array, eta: Array | None, errors: bool, report: Progress) -> Optimum:
    search = Search(model, x, report)
    optimum = search.run(eta, errors)
    if model.solver.exact:
        return optimum
    # A new solver has forgotten the search, so a reloaded fit gives the same answers.
    model.solver = choose(model.job, model.solver.name)
    if logdet := exact_logdet(model.job):
        report.advance(note="the exact log-likelihood")
        weights, estimate = search.point.main_logdet
        change = (estimate - logdet(model.natural(search.point.x), weights)) / 2
        return replace(optimum, loglik=optimum.loglik + change, error=0.0)
    return optimum
