"""A fit as plain data, and back.

The estimates are stored on their natural scales and by name, so that the stored form does not
depend on how the search is parameterised. Restoring reads the data again and checks the likelihood.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kronfit.arguments import one_of
from kronfit.errors import InputError
from kronfit.spacetime.estimation.model import METHODS, Options, build_model
from kronfit.spacetime.estimation.optimum import CARRIED, Optimum
from kronfit.spacetime.families import get_family
from kronfit.spacetime.formula.stored import design_state, restore_design
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.hurdle import HurdleFit, Parts, rows_of
from kronfit.spacetime.search.objective import Step


def to_state(fit: Fit | HurdleFit) -> dict[str, Any]:
    """A nested dict whose leaves are JSON values, arrays and data frames."""
    if isinstance(fit, HurdleFit):
        return {"parts": {part.part: to_state(part) for part in fit.parts}}
    model, design, optimum = fit.model, fit.design, fit.optimum
    return design_state(design) | {
        "family": fit.family.name,
        "link": fit.family.link,
        "part": fit.part,
        "reml": fit.reml,
        "solver": fit.solver if model.grids else "auto",
        "forced": model.options.solver != "auto",
        "fixed": dict(model.options.fixed),
        "priors": {name: list(prior) for name, prior in model.options.priors.items()},
        "knots": dict(model.knots),
        "conditioning": model.options.conditioning,
        "neighbour_move": optimum.neighbour_move,
        "seed": model.options.seed,
        "method": model.options.method,
        "alternating": list(model.options.alternating),
        "restrained": list(model.options.restrained),
        "method_used": optimum.method,
        "vetted": optimum.vetted,
        "sites": optimum.sites,
        "coefficients": dict(zip(design.columns, fit.beta.tolist(), strict=True)),
        "parameters": {
            model.parameters.name(k): float(fit.theta[k]) for k in model.parameters.free
        },
        "coefficient_spread": fit.coefficient_root,
        "parameter_spread": model.parameters.slopes(optimum.x)[:, None] * optimum.root[model.p :],
        "undetermined": optimum.undetermined[model.p :],
        "eta": optimum.eta,
        "loglik": optimum.loglik,
        "loglik_error": optimum.error,
        "log_prior": optimum.log_prior,
        "gain": optimum.gain,
        "trace": np.reshape(optimum.trace, (-1, 2)),
    }


def from_state(state: Mapping[str, Any], objects: Any = None) -> Fit | HurdleFit:
    """`objects` supplies the user's own kernels, whose code is never stored."""
    try:
        if "parts" in state:
            first, second = (_restore(state["parts"][name], objects) for name in Parts._fields)
            if len(first.design.kept) != len(second.design.kept):
                raise InputError("The saved fit is damaged: its two parts have different rows.")
            return HurdleFit(first, second)
        return _restore(state, objects)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"The saved fit is damaged ({type(error).__name__}: {error}).") from error


def _migrated(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 1 had only Laplace's method. Its design keeps that version, and with it the old
    meanings: anchored walks, finite coefficients, and intervals of the first order."""
    if "reading_version" in state:
        return state
    return {
        **state,
        **dict.fromkeys(["method", "method_used"], "laplace"),
        **{"vetted": False, "sites": None, "alternating": []},
    }


def _restore(state: Mapping[str, Any], objects: Any) -> Fit:
    state = _migrated(state)
    design, rows = restore_design(state, objects)
    family, part = get_family(state["family"], state["link"]), state["part"]
    # Answers come from the solver that made the fit. A refit chooses anew, unless it was forced.
    options = Options(
        solver=state["solver"] if state.get("forced") else "auto",
        restrained=state.get("restrained", ()),
        conditioning=state.get("conditioning"),
        **{
            name: state[name]
            for name in ("reml", "fixed", "priors", "knots", "seed", "method", "alternating")
        },
    )
    model = build_model(design, rows_of(part, design, rows), family, options, state["solver"])

    parameters, order = state["parameters"], list(state["parameters"])
    position = [order.index(model.parameters.name(slot)) for slot in model.parameters.free]
    theta = {slot: float(parameters[model.parameters.name(slot)]) for slot in model.parameters.free}
    x = model.working(
        theta, np.array([state["coefficients"][name] for name in design.columns], float)
    )
    by_parameter = state["parameter_spread"][position] / model.parameters.slopes(x)[:, None]
    root = np.vstack([model.coefficients.working(state["coefficient_spread"]), by_parameter])
    undetermined = np.r_[np.zeros(model.p, bool), state["undetermined"][position].astype(bool)]
    loglik, prior, error, gain = (
        float(state[k]) for k in ("loglik", "log_prior", "loglik_error", "gain")
    )
    eta, trace = (
        state["eta"].astype(float).reshape(model.n),
        [Step(*row) for row in state["trace"].tolist()],
    )
    method, sites = state["method_used"], state["sites"]
    one_of("The saved method", method, METHODS[1:])
    one_of("The saved method", options.method, METHODS)
    sites = None if sites is None else sites.astype(float).reshape(2, model.n)
    if not all(np.isfinite(values).all() for values in (x, root, eta, [loglik, prior, error])):
        raise InputError("The saved fit is damaged: it holds values that are not finite.")
    fit = Fit(
        model,
        Optimum(
            x,
            loglik,
            prior,
            error,
            root,
            undetermined,
            gain,
            eta,
            trace,
            method,
            sites,
            bool(state["vetted"]),
            float(state.get("neighbour_move", 0.0)),
        ),
        part,
    )
    _verify(fit)
    return fit


def _verify(fit: Fit) -> None:
    model, optimum = fit.model, fit.optimum
    point = fit.at_estimates
    found = point.value - point.log_prior
    slack = 5e-3 + 1e-8 * abs(found) + (0 if model.solver.exact else 1 + 8 * point.error)
    slack += CARRIED * (model.job.summed is not None)
    if not abs(found - optimum.loglik) <= slack:
        raise InputError(
            f"The saved fit does not hold together: its data give the log-likelihood {found:.4f}, "
            f"and it records {optimum.loglik:.4f}. Fit the model again."
        )
