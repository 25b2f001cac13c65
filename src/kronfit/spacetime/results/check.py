"""Whether a fit can be trusted, and what to do if not."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kronfit.kernels.radial import extent, spacing
from kronfit.linalg.blas import threads_for
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.estimation.model import build_model
from kronfit.spacetime.fields.grid import Dimension
from kronfit.spacetime.fields.knots import place_knots, spatial_axis
from kronfit.spacetime.results.estimates import Estimates
from kronfit.spacetime.search.objective import Undefined

NEAR = 4.0  # on the working scale: this close to a bound, a flat parameter counts as on it
SKEWED = 0.15  # see `Evaluation.skewness`; real survey and disease data give less than half of this
PEAK_DISTANCE, KNOT_SHIFT = 0.1, 0.5  # in standard errors

_SKEW = (
    "The random effects' posterior is far from normal, as it is for very sparse counts, so the "
    "variances and the intercept may be badly biased. Pool the rows into larger areas or periods, "
    "or give the variances priors."
)


class Finding(NamedTuple):
    name: str
    ok: bool
    message: str


class Checks(tuple[Finding, ...]):
    """True when every finding is fine."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self if not finding.ok]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(f"{'ok  ' if f.ok else 'FAIL'} {f.name}: {f.message}" for f in self)


def check(fit: Estimates) -> Checks:
    findings = [_gradient(fit)]
    boundary, ridge = _undetermined(fit)
    for name, faults, fine in (
        ("curvature", ridge, "The likelihood curves down in every direction that is free."),
        ("boundary", boundary, "No parameter is at a boundary."),
        (
            "laplace",
            [_SKEW] * (fit.latent.point.skewness > SKEWED),
            "The posterior is near normal.",
        ),
        ("range", list(_ranges(fit)), "The sites can identify every range."),
    ):
        findings += [Finding(name, False, fault) for fault in faults] or [Finding(name, True, fine)]
    if any(knots is not None for knots in fit.model.knots.values()):
        findings.append(_knots(fit))
    return Checks(findings)


def _gradient(fit: Estimates) -> Finding:
    """The search ends on a step that it does not evaluate, so this looks afresh from there."""
    model, root, point = fit.model, fit.optimum.root, fit.at_estimates
    distance = float(np.linalg.norm(point.gradient @ root[len(root) - len(point.x) :]))
    fine = distance < (PEAK_DISTANCE if model.solver.exact else 1.0)
    message = (
        f"By the gradient there, the estimates are {distance:.1g} standard errors from the peak."
    )
    return Finding("gradient", fine, message + " Refit with start=fit." * (not fine))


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
            boundary.append(
                f"The variance of {owner} is at its boundary, 0, so the term's parameters have no "
                "standard errors. Drop the term, or give the variance a prior."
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
            ridge.append(model.parameters.name(slot))
    message = (
        f"The likelihood is flat along a combination of {'; '.join(ridge)}, so these have no "
        "standard errors. Hold one of them fixed, give it a prior, or simplify the model."
    )
    return boundary, [message] * bool(ridge)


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
            if distance is None or slot not in model.parameters.free or d.source is None:
                continue
            if fit.optimum.undetermined[model.parameters.position[slot]]:
                continue
            sites = rows.points[d.source]
            near, far = float(np.quantile(spacing(sites), 0.1)), extent(sites)
            start = f"The correlation of {term.label} falls to 0.1 over {distance:.3g}, but "
            if distance < near:
                yield (
                    f"{start}few sites are closer than {near:.3g}, so the range is poorly "
                    "identified. Use iid() for that factor, or give the range a prior."
                )
            elif distance > 3 * far:
                yield (
                    f"{start}the sites span only {far:.3g}, so the range and the variance are "
                    "poorly told apart. Predictions are little affected. Add a trend, or give the "
                    "range a prior."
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
            point = Laplace(trial, reml=False).evaluate(fit.optimum.x, fit.optimum.eta, 1e-2)
    except Undefined:
        return Finding(
            "knots", False, f"With {' and '.join(phrases)} the model has no mode. Raise knots=."
        )
    root = fit.optimum.root
    step = root.T @ (point.gradient - (fit.latent.point.gradient if fit.reml else 0.0))
    each = np.vstack([model.coefficients.jacobian @ root[: model.p], root[model.p :]])
    shifts = np.abs(each @ step) / np.maximum(np.linalg.norm(each, axis=1), 1e-300)
    worst = int(shifts.argmax())
    name = [*fit.design.columns, *map(model.parameters.name, model.parameters.free)][worst]
    fine = bool(shifts[worst] < KNOT_SHIFT)
    return Finding(
        "knots",
        fine,
        f"With {' and '.join(phrases)}, the estimate that moves most is {name}, by "
        f"{shifts[worst]:.2f} standard errors."
        + ("" if fine else " More knots would change the answer: raise knots=."),
    )
