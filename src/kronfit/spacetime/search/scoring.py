"""The outer search: scoring steps within a box, refined by BFGS, then a Newton step on the
Hessian that gives the standard errors."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from kronfit.arrays import Array
from kronfit.progress import Progress
from kronfit.spacetime.estimation import failures
from kronfit.spacetime.estimation.laplace import SETTLED, Laplace, NoMode
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.search.quadratic import (
    FLAT,
    Peak,
    boxed_step,
    dependent,
    examine,
    refined,
    spread_of,
)

MAX_STEPS = 300
REACH = 1.5  # the longest first step of a working parameter
BROKEN = 1.0  # the strain past which the Laplace approximation has peaks that are not real
COSTLY = 4e8  # the work of a pass from which differences are tried in single precision
ROUNDING = 5e-3  # the share of a difference that single precision may get wrong


class Step(NamedTuple):
    """One line of the optimiser's trace: the objective, and the rise predicted from there."""

    value: float
    expected_gain: float


@dataclass(frozen=True)
class Optimum:
    """`x` always includes the coefficients, and has the covariance spread spread'.

    `undetermined` marks the parameters that are at a boundary or on a ridge, which have no standard
    error. `gain` is the rise that was left at the last point evaluated, and `error` the Monte Carlo
    error of `loglik`.
    """

    x: Array
    loglik: float
    log_prior: float
    error: float
    spread: Array
    undetermined: Array
    gain: float
    eta: Array
    trace: list[Step]
    strain: float = 0.0


class Search:
    def __init__(self, model: Model, start: Array, report: Progress) -> None:
        self.model, self.report = model, report
        self.objective = Laplace(model, model.options.reml)
        self.p, skip = self.objective.p, model.p - self.objective.p
        self.low, self.high, self.centre = (
            model.working([getattr(q, end) for q in model.parameters])[skip:]
            for end in ("low", "high", "start")
        )
        self.low[: self.p], self.high[: self.p] = -np.inf, np.inf
        self.start = start[skip:]
        self.trace: list[Step] = []
        self.settled = SETTLED if self.exact else max(1e-4, 1e-7 * model.n)
        self.strayed = 0
        self.blur = 0.0  # what rounding may have done to the current point's value
        self.variances_held = all(grid.slot in model.held for grid in model.grids)

    def run(self, eta: Array | None, errors: bool) -> Optimum:
        self.begin(eta)
        hessian = None
        for _ in range(8):
            step = self.climb(hessian)
            point, at_bound = self.point, self.at_bound()
            if not errors:
                if self.trace[-1].expected_gain > (1e-2 if self.exact else 2.0):
                    self.fail("no step improves the likelihood, although its slope is not zero")
                return self.finish(step, Peak(np.zeros((len(step),) * 2), at_bound, None))
            try:
                hessian = self.hessian()
            except NoMode:
                self.fail("the likelihood is not smooth where the search stopped")
            peak = examine(hessian, self.p, at_bound, 10 * FLAT if self.exact else 0.5)
            if peak.saddle is not None:
                self.leave_saddle(peak.saddle)
                continue
            step = peak.covariance @ point.gradient
            gain, longest = step @ point.gradient / 2, np.abs(step[self.p :]).max(initial=0)
            enough = (2e-3, 0.02) if self.exact else (2.0, 0.05)
            if gain < 1e-6 or (gain < enough[0] and longest < enough[1]):
                return self.finish(step, peak)
        self.fail("the estimates kept moving")

    def begin(self, eta: Array | None) -> None:
        for rough in (True, False):
            self.hurry(rough)
            with suppress(NoMode):
                self.point = self.objective.evaluate(self.start, eta, 30.0 if eta is None else 0.1)
                break
            if not self.rough:
                self.fail("the random effects have no mode at the starting values")
        # Confounded parameters have linearly dependent effects on the covariance. A start near a
        # boundary can look like that too, so only the default one is judged.
        if np.array_equal(self.start[self.p :], self.centre[self.p :]):
            tied = dependent(self.point.information[self.p :, self.p :])
            if len(tied):
                raise failures.confounded([self.model.name(self.model.free[j]) for j in tied])

    def at_bound(self) -> Array:
        """The bounds lie where the likelihood should have stopped changing."""
        x, gradient = self.point.x, self.point.gradient
        outward = np.where(x <= self.low + 1e-6, -1, 1 * (x >= self.high - 1e-6))
        for j in np.flatnonzero(outward * gradient > 0.5):
            name = self.model.name(self.model.free[j - self.p])
            self.fail(*failures.past_its_bound(name, bool(self.model.weights.max() > 1)))
        return outward != 0

    @property
    def exact(self) -> bool:
        return self.model.solver.exact

    def hurry(self, rough: bool) -> None:
        """Far from the peak, and for differences, few probes or single precision are enough."""
        self.rough = self.model.solver.hurry(rough and not (self.exact and self.objective.reml))

    def climb(self, hessian: Array | None) -> Array:
        """Step until little is left to gain, and return the step that was not taken."""
        reach = np.full(len(self.start), REACH)
        pairs: list[tuple[Array, Array]] = []
        last, idle, first = np.zeros_like(reach), 0, hessian is not None
        while len(self.trace) < MAX_STEPS:
            point = self.point
            curvature = refined(point.information if hessian is None else hessian, pairs)
            reach[: self.p] = 10.0
            low = np.maximum(self.low - point.x, -reach)
            high = np.minimum(self.high - point.x, reach)
            step = boxed_step(curvature, point.gradient, low, high)
            gain = float(step @ (point.gradient - curvature @ step / 2))
            self.trace.append(Step(point.value, gain))
            self.report.advance(note=f"step {len(self.trace)}: log-likelihood {point.value:.3f}")

            # Near a bound the gradient is tiny even when it points back inside.
            capped = np.abs(step) >= 0.999 * reach
            returning = (capped & (step * (self.centre - point.x) > 0)).any()
            longest = np.abs(step[self.p :]).max(initial=0.0)
            idle += gain < 1e-6
            enough = (5e-4, 1e-3) if self.exact else (0.5, 0.01)
            small = gain < enough[0] and longest < enough[1]
            if not first and (small or (gain < 1e-6 and not returning) or idle > 12):
                if point.mismatch <= self.settled and not self.rough:
                    return step * small
                step *= small
            first, was_rough = False, self.rough
            self.hurry(self.rough and gain > (0.1 if self.exact else 3))
            length = self.advance(step, gain, was_rough != self.rough and not self.exact)
            if not length:
                if self.rough:
                    self.hurry(False)
                    self.advance(0 * step, gain)
                elif pairs or hessian is not None:
                    pairs, hessian = [], None
                elif point.mismatch > self.settled:
                    self.advance(0 * step, 0.0)
                else:
                    return 0 * step
                continue
            taken = self.point.x - point.x
            grown = np.where(capped & (step * last > 0), 2 * reach, np.where(capped, reach, REACH))
            reach = grown if length == 1 else np.maximum(np.minimum(reach, REACH) * length, 0.1)
            last = step
            if was_rough != self.rough and not self.exact:
                continue  # the gradients differ by their noise too
            if length * longest < 0.8:
                pairs = [*pairs[-2 * len(step) :], (taken, point.gradient - self.point.gradient)]
            else:
                pairs, hessian = [], None
        self.fail(f"it was still climbing after {MAX_STEPS} steps")

    def advance(self, step: Array, gain: float, trusted: bool = False) -> float:
        """Move along `step`, as far as improves the objective. Returns the fraction taken."""
        point, length = self.point, 1.0
        tolerance = max(0.03 * gain, self.settled)
        while length > 1e-3:
            try:
                trial = self.objective.evaluate(point.x + length * step, point, tolerance)
            except NoMode:
                length *= 0.3
                continue
            rise, slope = trial.value - point.value, length * (step @ point.gradient)
            slack = self.blur + point.mismatch + trial.mismatch + 1e-8 + 1e-11 * abs(point.value)
            if not self.exact and abs(rise) < 4 * point.error + 1:  # the gradients are less noisy
                rise = (slope + length * (step @ trial.gradient)) / 2
            if rise > 0 and trial.strain > max(BROKEN, point.strain) and not self.variances_held:
                self.strayed += 1  # one step may overshoot; a search that keeps on is lost
                if self.strayed > 5:
                    signed = trial.main_logdet[0].min() < 0
                    self.fail(*failures.SEVERAL_MODES if signed else failures.RUNAWAY)
                length *= 0.3
                continue
            if rise > -slack or trusted or not step.any():
                self.point, self.blur = trial, self.rough * 1e-6 * self.model.n
                return length
            length *= float(np.clip(slope / (2 * (slope - rise)), 0.1, 0.5))
        if not step.any():
            self.fail("the random effects have no mode")
        return 0.0

    def hessian(self) -> Array:
        """Minus the Hessian, by forward differences of the gradient."""
        point, p = self.point, self.p
        spread = 1 / np.sqrt(np.maximum(point.information.diagonal(), 1e-12))
        known = p if self.model.family.quadratic else 0
        hessian, base = point.information.copy(), point.gradient
        steps = np.clip(1e-3 * spread, 2e-5, 1e-3)
        costly = self.model.solver.order**2 * self.model.n > COSTLY and len(steps) > known + 2
        self.hurry(costly or not self.exact)
        if self.rough and self.exact:
            wider = np.clip(0.05 * spread, 1e-4, 4e-3)
            rounded = self.objective.gradient_beside(point.x, point)
            error = np.abs((rounded - base) * spread).max()
            self.hurry(bool(error < ROUNDING * (wider / spread).min()))
            steps, base = (wider, rounded) if self.rough else (steps, base)
        elif not self.exact:
            steps = np.clip(spread / 4, 2e-3, 0.02)
            base = self.objective.gradient_beside(point.x, point)
        steps = np.where(point.x + steps > self.high, -steps, steps)
        for j in range(known, len(steps)):
            x = point.x.copy()
            x[j] += steps[j]
            hessian[j] = (base - self.objective.gradient_beside(x, point)) / steps[j]
            self.report.advance(note=f"standard errors: {j + 1} of {len(steps)}")
        self.hurry(False)
        hessian[:known, known:] = hessian[known:, :known].T
        return (hessian + hessian.T) / 2

    def leave_saddle(self, direction: Array) -> None:
        point = self.point
        ahead = point.x + direction * np.copysign(0.5, direction @ point.gradient)
        self.advance(np.clip(ahead, self.low, self.high) - point.x, 0.0)
        if self.point.value <= point.value:
            self.fail("the likelihood has no peak where the search stopped")

    def finish(self, step: Array, peak: Peak) -> Optimum:
        """Take the last step on the quadratic model, whose error is of the third order."""
        covariance, undetermined, _ = peak
        model, point = self.model, self.point
        step = np.clip(point.x + step, self.low, self.high) - point.x
        x, gain = point.x + step, float(step @ point.gradient) / 2
        log_prior = sum(
            prior.log_density(x[self.p + model.free.index(k)]) for k, prior in model.priors.items()
        )
        if self.p < model.p:
            b, slopes, given = point.coefficients
            x, through = np.r_[b + step @ slopes, x], np.vstack([slopes.T, np.eye(len(x))])
            covariance = through @ covariance @ through.T
            covariance[: model.p, : model.p] += given
            undetermined = np.r_[np.zeros(model.p, bool), undetermined]
        loglik, eta = point.value + gain - log_prior, point.eta + step @ point.tangent
        errors = point.error, spread_of(covariance), undetermined
        return Optimum(x, loglik, log_prior, *errors, gain, eta, self.trace, point.strain)

    def fail(self, cause: str, advice: str | None = None) -> NoReturn:
        x = self.point.x if hasattr(self, "point") else self.start
        raise failures.no_convergence(self.model, x, self.trace, cause, advice) from None
