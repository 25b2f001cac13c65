"""Whether a fit can be trusted, and what to do if not."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kronfit.kernels.radial import extent, spacing
from kronfit.linalg.blas import threads_for
from kronfit.spacetime.estimation.approximation import Evaluation
from kronfit.spacetime.estimation.automatic import BROKEN, movement, propagated
from kronfit.spacetime.estimation.failures import remedies
from kronfit.spacetime.estimation.model import build_model
from kronfit.spacetime.estimation.optimum import approximation
from kronfit.spacetime.estimation.restraint import like_noise
from kronfit.spacetime.fields.grid import Dimension
from kronfit.spacetime.fields.knots import place_knots, spatial_axis
from kronfit.spacetime.results.estimates import Estimates
from kronfit.spacetime.results.findings import Checks, Finding
from kronfit.spacetime.search.objective import Undefined
from kronfit.text import listed, option

NEAR = 4.0  # on the working scale: this close to a bound, a flat parameter counts as on it
PEAK_DISTANCE, LAPLACE_SHIFT, KNOT_SHIFT, NEIGHBOUR_SHIFT = (
    0.1,
    0.25,
    0.5,
    0.5,
)  # in standard errors
LAPLACE_SHARE = 0.02  # of an estimate


def check(fit: Estimates) -> Checks:
    findings = [_gradient(fit)]
    boundary, ridge = _undetermined(fit)
    for name, faults, fine in (
        (
            "curvature",
            [*ridge, *_like_noise(fit)],
            "The likelihood curves down in every direction that is free.",
        ),
        ("boundary", boundary, "No parameter is at a boundary."),
        ("separation", list(_separation(fit)), "Every coefficient is finite."),
        ("range", list(_ranges(fit)), "The sites can identify every range."),
    ):
        findings += [Finding(name, False, fault) for fault in faults] or [Finding(name, True, fine)]
    if fit.optimum.method == "laplace" and not fit.model.exact:
        findings.append(_laplace(fit))
    if any(knots is not None for knots in fit.model.knots.values()):
        findings.append(_knots(fit))
    if fit.model.job.summed:
        findings.append(_neighbours(fit.model.job.summed.count, fit.optimum.neighbour_move))
    return Checks(findings)


def _neighbours(count: int, move: float) -> Finding:
    fine, message = (
        move < NEIGHBOUR_SHIFT,
        f"Each cell is conditioned on {count} neighbours. The last",
    )
    message += f" rise that was tried moved the estimates by at most {move:.2f} standard errors."
    advice = " They may be off by half of that. A rougher kernel needs fewer neighbours."
    return Finding("neighbours", fine, message + advice * (not fine))


def _gradient(fit: Estimates) -> Finding:
    """The search ends on a step that it does not evaluate, so this looks afresh from there."""
    model, root, point = fit.model, fit.optimum.root, fit.at_estimates
    distance = float(np.linalg.norm(point.gradient @ root[len(root) - len(point.x) :]))
    fine = distance < (PEAK_DISTANCE if model.solver.exact else 1.0)
    message = (
        f"By the gradient there, the estimates are {distance:.1g} standard errors from the peak."
    )
    return Finding("gradient", fine, message + " Their intervals may be as far off." * (not fine))


def _separation(fit: Estimates) -> Iterator[str]:
    estimate, pinned = fit.coef["estimate"], fit.model.limits.pinned
    if pinned is not None:
        yield (
            f"In {pinned.sum():,} rows {fit.design.response} is always zero, or always a success, "
            f"and {listed(estimate.index[np.isinf(estimate)], quotes=False)} can pick those "
            "rows out: the estimate is infinite. Such rows are predicted at that limit, with no "
            "interval. The other results hold."
        )
    if estimate.isna().any():
        unknown = listed(estimate.index[estimate.isna()], quotes=False)
        yield f"No row is left to estimate {unknown}, so predictions that depend on it are empty."


def _most_moved(
    fit: Estimates, here: Evaluation, there: Evaluation, share: float = 0.0
) -> tuple[str, float]:
    """The estimate that moves most between two objectives, of those that move by `share` of their
    size, and by how many standard errors."""
    parameters, root = fit.model.parameters, fit.optimum.root[len(fit.optimum.x) - len(here.x) :]
    in_errors, shares = movement(fit.model, here, there, root @ root.T)
    moved = np.r_[in_errors * (shares > share), 0.0]
    names = [*fit.design.columns, *map(parameters.name, parameters.free), "none"]
    return names[moved.argmax()], float(moved.max())


def _laplace(fit: Estimates) -> Finding:
    if fit.optimum.vetted:
        return Finding("laplace", True, "Expectation propagation would give the same estimates.")
    point, advice = fit.at_estimates, f" Refit with {option('method', 'ep')}."
    advice = advice if fit.model.options.method == "laplace" else " That did not converge here."
    try:
        if point.skewness > BROKEN:
            raise Undefined
        with threads_for(fit.model.solver.order):
            other = propagated(fit.model, point, fit.reml)
    except Undefined:
        message = "The posterior is far from normal, so these estimates may be far from those of"
        return Finding("laplace", False, f"{message} expectation propagation.{advice}")
    name, shift = _most_moved(fit, point, other, LAPLACE_SHARE)
    if shift < LAPLACE_SHIFT:
        return Finding("laplace", True, "Expectation propagation would give the same estimates.")
    message = f"Expectation propagation would move {name} by {shift:.2g} standard errors."
    return Finding("laplace", False, message + advice)


def _undetermined(fit: Estimates) -> tuple[list[str], list[str]]:
    model, boundary, ridge, dead = fit.model, [], [], set()
    for j in np.flatnonzero(fit.optimum.undetermined):
        slot = model.parameters.free[j - model.p]
        p, owner, x = model.parameters[slot], model.parameters.owners[slot], fit.optimum.x[j]
        below = x < p.scale.working(p.start)
        bound = p.scale.working(p.low if below else p.high)
        if owner in dead:
            continue
        if p.name == "variance" and below:
            dead.add(owner)
            if any(term.smooth and term.label == owner for term in fit.design.terms):
                continue  # it is a straight line, which is as good a curve as any
            boundary.append(
                f"The variance of {owner} is at its boundary, 0, so the term's parameters have no "
                f"standard errors. {remedies(model.parameters, [slot], 'drop the term')}"
            )
        elif abs(x - bound) < NEAR or not fit.optimum.root[j].any():
            limit = p.scale.natural(-np.inf if below else np.inf)
            edge = "infinity" if limit > 1e300 else f"{limit:g}"
            advice = _advice(p.name, edge, owner == model.family.name)
            boundary.append(
                f"The {p.name} of {owner} is at its boundary, {edge}, and has no standard error. "
                + advice
            )
        else:
            ridge.append(slot)
    names = "; ".join(map(model.parameters.name, ridge))
    message = (
        f"The likelihood is flat along a combination of {names}, so these have no standard "
        "errors. " + remedies(model.parameters, ridge, "hold one of them fixed", "drop a term")
    )
    return boundary, [message] * bool(ridge)


def _like_noise(fit: Estimates) -> Iterator[str]:
    parameters = fit.model.parameters
    for slot in like_noise(fit.model, fit.optimum):
        yield (
            f"The data say little about the variance of {parameters.owners[slot]}, so its "
            f"estimate, {fit.theta[slot]:.3g}, and the coefficients may be far too large. "
            + remedies(parameters, [slot], "hold that variance fixed")
        )
    for slot in map(parameters.find_one, fit.model.options.restrained):
        if prior := parameters.priors.get(slot):
            yield (
                f"The data cannot bound the variance of {parameters.owners[slot]}, so it was given "
                f"a prior: {prior.probability:.0%} of being above {prior.threshold:.3g}. The size "
                "of the coefficients depends on that. To choose for yourself, give a prior or hold "
                "that variance fixed."
            )


def _advice(name: str, edge: str, family: bool) -> str:
    if family:
        return (
            "The data need no more than a simpler family gives, or the random terms explain it all."
        )
    if name.startswith(("range", "rho")) and not edge.startswith("-"):
        if edge == "0":
            return "No correlation shows along that axis: use iid() for it."
        return "The field does not vary along that axis: leave that factor out."
    return "Hold it fixed there, or use a simpler kernel."


def _ranges(fit: Estimates) -> Iterator[str]:
    model = fit.model
    for term, rows, grid in zip(fit.design.terms, fit.rows.terms, model.grids, strict=True):
        for d, factor in zip(grid.dimensions, grid.at(fit.theta).factors, strict=True):
            slot, distance = d.slots.get("range"), factor.kernel.practical_range(factor.values)
            if (
                distance is None
                or slot is None
                or slot not in model.parameters.free
                or d.source is None
            ):
                continue
            if fit.optimum.undetermined[model.parameters.position[slot]]:
                continue
            sites = rows.points[d.source]
            near, far = float(np.quantile(spacing(sites), 0.1)), extent(sites)
            start = f"The correlation of {term.label} falls to 0.1 over {distance:.3g}, but "
            if distance < near:
                yield (
                    f"{start}few sites are closer than {near:.3g}, so the range is poorly "
                    f"identified. {remedies(model.parameters, [slot], 'use iid() for that factor')}"
                )
            elif distance > 3 * far:
                yield (
                    f"{start}the sites span only {far:.3g}, so the range and the variance are "
                    "poorly told apart. Predictions are little affected. "
                    + remedies(model.parameters, [slot], "hold the range fixed")
                )


def _knots(fit: Estimates) -> Finding:
    """One Newton step with twice the knots or, where that is slow, with half, which moves more."""
    model, others, phrases = fit.model, {}, []
    for term, rows, grid in zip(fit.design.terms, fit.rows.terms, model.grids, strict=True):
        axis: Dimension | None = spatial_axis(grid)
        others[term.label] = model.knots.get(term.label)
        if others[term.label] is not None and axis and axis.source is not None:
            sites, count = rows.points[axis.source], axis.factor.size
            other = min(2 * count, len(sites)) if count <= 400 else count // 2
            others[term.label] = place_knots(sites, other)
            phrases.append(f"{other:,} knots instead of {count:,}")
    options = replace(model.options, knots=others, reml=False, solver="auto")
    trial = build_model(fit.design, fit.rows, fit.family, options)
    try:
        with threads_for(trial.solver.order):
            point = approximation(trial, fit.optimum.method, False).evaluate(
                fit.optimum.x, fit.optimum.guess, 1e-2
            )
    except Undefined:
        return Finding(
            "knots", False, f"With {' and '.join(phrases)} the model has no mode. Raise knots=."
        )
    name, shift = _most_moved(fit, fit.latent.point, point)
    fine = shift < KNOT_SHIFT
    return Finding(
        "knots",
        fine,
        f"With {' and '.join(phrases)}, the estimate that moves most is {name}, by "
        f"{shift:.2f} standard errors."
        + ("" if fine else " More knots would change the answer: raise knots=, or leave it out."),
    )
