"""Whether one separable term is enough for a fitted GLMM, by parametric bootstrap."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kronfit.arguments import one_of
from kronfit.arrays import Array, Rng, Seed
from kronfit.errors import ConvergenceError, InputError, NotEstimableError, TooLargeError
from kronfit.parallel import seeded_map
from kronfit.results import LEVEL, TestResult, check_simulations
from kronfit.spacetime.assessment.interaction import IMPORTANCE, interaction_scores
from kronfit.spacetime.assessment.validate import require_fit
from kronfit.spacetime.estimation.model import build_model
from kronfit.spacetime.formula.stored import design_state, restore_design
from kronfit.spacetime.formula.terms import Term
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.result import Result
from kronfit.text import option

MAX_POINTS = 5000
"""On one axis, for the score: each simulation takes an eigendecomposition of that size."""

_SHIFT = 0.7  # how far the two terms of a sum start either side of the fit, on the working scale

Tested = Sequence[tuple[Fit, int]]


def check_separability(
    fit: Result,
    term: str | int | None = None,
    *,
    method: str = "score",
    simulations: int = 199,
    rng: Seed = 0,
    workers: int | None = None,
) -> TestResult:
    """Test that a term's covariance is one Kronecker product, by simulating from the fit.

    "score" looks for an interaction between the axes, and refits the model once a simulation.
    "sum" takes the likelihood ratio against a sum of two such terms, and costs far more.
    """
    one_of("method", method, ("score", "sum"))
    count = check_simulations(simulations)
    tested = _select(require_fit(fit, "check_separability"), term)
    for part, k in tested:
        _check_testable(part, k, method)
    details: dict[str, Any] = {"term": tested[-1][0].terms[tested[-1][1]]}
    measure: Callable[[Fit, int], Array] = interaction_scores if method == "score" else _ratio
    seen = np.concatenate([measure(*pair) for pair in tested])
    job = partial(_simulate, tested, measure, len(seen))
    drawn = np.array(seeded_map(job, range(count), rng=rng, workers=workers, title="Refitting"))

    failed = np.isnan(drawn).any(axis=1)
    if failed.mean() > 0.5:
        raise ConvergenceError(
            f"{failed.sum()} of {count} data sets simulated from the fit could not be refitted, so "
            "the data cannot support this test. See fit.check(), and try a simpler model."
        )
    notes = [f"{failed.sum()} refits failed, and count against rejection."] * bool(failed.any())
    both = np.vstack([seen, drawn])
    if method == "score":
        # The data are standardised together with the simulations, which keeps them exchangeable.
        both = (both - np.nanmean(both, axis=0)) / np.maximum(np.nanstd(both, axis=0), 1e-9)
        details["scores"] = both[0]
        statistics = np.sum(np.tile(IMPORTANCE, len(tested)) * both**2, axis=1)
    else:
        statistics = both.sum(axis=1)
    result = TestResult.from_simulations(
        statistics[0],
        statistics[1:],
        method="Parametric bootstrap of "
        + ("interaction scores" if method == "score" else "the likelihood ratio against two terms"),
        null=f"the field {details['term']} is separable",
        assumptions="the fitted family, fixed effects and kernels",
        details=details | {"simulated": statistics[1:]},
    )
    if result.pvalue <= LEVEL:
        notes.append(
            "A wrong kernel or family can also cause this. Compare add_separable_term(fit) with "
            "fits that use other kernels, such as matern(), or a family with a dispersion."
        )
    return replace(result, notes=tuple(notes))


def add_separable_term(fit: Result, term: str | int | None = None) -> Result:
    """Refit with a second, independent copy of a separable term: the better of two starts."""
    chosen = dict(_select(require_fit(fit, "add_separable_term"), term))
    return fit.transformed(lambda own: _two_terms(own, chosen[own], True) if own in chosen else own)


def _select(fit: Result, term: str | int | None) -> Tested:
    """The term to test in each of the result's fits that has it."""
    errors = []

    def wanted(own: Fit) -> Tested:
        products = [k for k, other in enumerate(own.design.terms) if len(other.axes) > 1]
        if term is None and len(products) > 1:
            labels = "; ".join(own.terms[k] for k in products)
            raise InputError(f"The model has several separable terms. Name one in term=: {labels}.")
        try:
            return [(own, k) for k in products if term is None or k == own.term_number(term)]
        except InputError as error:
            errors.append(error)
            return []

    found = [pair for pairs in fit.each(wanted) for pair in pairs]
    if not found:
        raise next(iter(errors), None) or InputError(
            "Separability needs a term with two or more factors, as in exponential(x, y):ar1(year)."
        )
    return found


def _check_testable(fit: Fit, k: int, method: str) -> None:
    label, axes = fit.terms[k], fit.design.terms[k].axes
    if (fit.model.weights != 1).any():
        raise InputError(
            f"Weights do not say how to simulate the data. Refit without {option('weights')}."
        )
    if sum(not axis.kernel.independent for axis in axes) < 2:
        raise InputError(
            f"{label} has correlation along one axis at most, so there is no interaction to test. "
            "Replace iid() by a kernel such as ar1() or exponential()."
        )
    longest = max(len(points) for points in fit.rows.terms[k].points)
    if method == "score" and longest > MAX_POINTS:
        raise TooLargeError(
            f"{label} has {longest:,} points on one axis, and the limit for the score is "
            f"{MAX_POINTS:,}. Test a region or a period, or use {option('method', 'sum')}."
        )


def _simulate(
    tested: Tested,
    measure: Callable[[Fit, int], Array],
    size: int,
    _: int,
    rng: Rng,
) -> Array:
    """The measure on one data set from the fit, or NaN. A hurdle's amounts keep their rows."""
    found = []
    try:
        for fit, k in tested:
            y = fit.simulate(rng=rng)[0]
            found.append(measure(fit.refit(replace(fit.rows, y=y), errors=False), k))
    except (ConvergenceError, NotEstimableError):
        return np.full(size, np.nan)
    return np.concatenate(found)


def _ratio(fit: Fit, k: int) -> Array:
    gain = 2 * (_two_terms(fit, k, False).loglik - fit.loglik)
    # Where the second term is not wanted the gain is the optimiser's noise, and must tie with 0.
    return np.array([gain if gain > 0.01 else 0.0])


def _copy_of(term: Term, name: str) -> str:
    """The term as formula text, under a new name and with a free variance."""
    calls = [
        [arg.text for arg in axis.call.args]
        + [f"{key}={v.text}" for key, v in axis.call.keywords if key not in ("name", "variance")]
        for axis in term.axes
    ]
    calls[-1].append(f"name={json.dumps(name)}")
    factors = [f"{a.call.value}({', '.join(c)})" for a, c in zip(term.axes, calls, strict=True)]
    return ":".join([*(node.text for node in term.slopes), *factors])


def _two_terms(fit: Fit, k: int, errors: bool) -> Fit:
    old, model = fit.design, fit.model
    name = next(n for n in ("second", *(f"term{i}" for i in range(3, 99))) if n not in fit.terms)
    formula = f"{old.formula} + {_copy_of(old.terms[k], name)}"
    design, rows = restore_design(design_state(old) | {"formula": formula}, old.objects)
    rows = replace(rows.take(np.searchsorted(rows.kept, fit.rows.kept)), y=fit.rows.y)
    fixed = {
        key if key in old.columns else model.parameters.name(model.parameters.find_one(key)): value
        for key, value in model.options.fixed.items()
    }
    knots = {**model.knots, name: model.knots.get(fit.terms[k])}
    method = model.options.method if errors else fit.method  # a ratio needs one method for both
    options = replace(model.options, fixed=fixed, knots=knots, solver="auto", method=method)
    attempt = partial(
        Fit.of, build_model(design, rows, fit.family, options), errors=errors, part=fit.part
    )
    fits = []
    for sign in (1, -1):
        with suppress(ConvergenceError):
            fits.append(attempt(_split_start(fit, k, name, sign)))
    return max(fits, key=lambda two: two.loglik) if fits else attempt(fit)


def _split_start(fit: Fit, k: int, name: str, sign: int) -> dict[str, float]:
    """Half the variance each. One term starts broader than the fit on its first axis, and by `sign`
    broader or narrower on the others; the other term starts the opposite way."""
    model, grid = fit.model, fit.model.grids[k]
    start = {model.parameters.name(slot): float(fit.theta[slot]) for slot in model.parameters.free}
    start[model.parameters.name(grid.slot)] = start[f"{name}.variance"] = fit.theta[grid.slot] / 2
    for d in grid.dimensions:
        for slot in set(d.slots.values()) & set(model.parameters.free):
            p, shift = model.parameters[slot], _SHIFT * (sign if d.source else 1)
            centre = p.scale.working(p.start)  # near a bound the likelihood is too flat to start
            x = np.clip(p.scale.working(fit.theta[slot]), centre - 3, centre + 3)
            start[model.parameters.name(slot)] = p.scale.natural(x + shift)
            start[f"{name}.{p.name}"] = p.scale.natural(x - shift)
    return start
