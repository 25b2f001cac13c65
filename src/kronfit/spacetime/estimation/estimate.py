"""A model's estimates, for which it may first have to be restated."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.spacetime.estimation.approximation import Guess
from kronfit.spacetime.estimation.failures import Confounded
from kronfit.spacetime.estimation.model import Model, build_model
from kronfit.spacetime.estimation.neighbours import optimum_of
from kronfit.spacetime.estimation.optimum import Optimum
from kronfit.spacetime.estimation.parameters import axis_key
from kronfit.spacetime.estimation.restraint import to_restrain

ABSORBED = 1e-7  # of its start: a residual variance that a term has taken over


def estimate(
    model: Model, start: Callable[[Model], tuple[Array, Guess] | None], errors: bool
) -> tuple[Model, Optimum]:
    """`start` gives an x to start from, if there is any, with a guess of eta there."""
    try:
        model, optimum = optimum_of(model, start(model), errors)
    except Confounded as tie:
        if not (held := _absorbed(model, tie.slots)):
            raise
        return estimate(_restated(model, fixed={**model.options.fixed, **held}), start, errors)
    if loose := to_restrain(model, optimum, errors):
        names = [*model.options.restrained, *map(model.parameters.name, loose)]
        try:
            return estimate(_restated(model, restrained=names), start, errors)
        except ConvergenceError:
            if optimum.undetermined[model.parameters.positions(loose)].any():  # it is no peak
                raise
    if errors and (axes := _at_zero(model, optimum)):
        other = _restated(model, alternating=[*model.options.alternating, *axes.values()])
        with suppress(ConvergenceError):
            other, found = optimum_of(other, None, errors)
            # The two models meet at 0, so a peak inside the second is the higher.
            if not found.undetermined[other.parameters.positions(axes)].all():
                return other, found
    return model, optimum


def _restated(model: Model, **changes: Any) -> Model:
    options = replace(model.options, conditioning=None, **changes)
    return build_model(model.design, model.rows, model.family, options)


def _absorbed(model: Model, tied: Sequence[int]) -> dict[str, float]:
    """The residual variance, held at next to nothing, if an unstructured term has room for it."""
    parameters = model.parameters
    residual = parameters.constant.get("dispersion")
    saturated = [g for g in model.grids if any(d.factor.kernel.saturated for d in g.dimensions)]
    if residual is None or residual not in tied or not any(grid.slot in tied for grid in saturated):
        return {}
    return {parameters.name(residual): ABSORBED * parameters[residual].start}


def _at_zero(model: Model, optimum: Optimum) -> dict[int, str]:
    """By slot, the axes whose rho ended at 0 only because their unit allows it no sign."""
    parameters, found = model.parameters, {}
    theta = parameters.natural(optimum.x)
    for term, grid in zip(model.design.terms, model.grids, strict=True):
        for d in grid.dimensions:
            slot = d.slots.get("rho")
            if slot not in parameters.position or d.source is None or model.design.version == 1:
                continue
            at_zero = (
                optimum.undetermined[parameters.position[slot]]
                and 0 <= theta[slot] < parameters[slot].start
            )
            alive = not optimum.undetermined[parameters.positions([grid.slot])].any()
            if at_zero and alive and d.factor.kernel.alternating(d.factor.points):
                found[slot] = axis_key(term, d.source)
    return found
