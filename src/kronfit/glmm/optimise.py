"""The outer search: scoring steps within a box, refined by BFGS, then a Newton step on the
Hessian that gives the standard errors."""

from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.glmm.families import get_family
from kronfit.glmm.laplace import SETTLED, Laplace, NoMode
from kronfit.glmm.model import Model
from kronfit.glmm.structure import NotEstimableError
from kronfit.linalg.symmetric import root
from kronfit.progress import Progress

MAX_STEPS = 300
REACH = 1.5  # the longest first step of a working parameter
BROKEN = 1.0  # the strain past which the Laplace approximation has peaks that are not real
COSTLY = 4e8  # the work of a pass from which differences are tried in single precision
ROUNDING = 5e-3  # the share of a difference that single precision may get wrong
FLAT = 2e-3  # curvature below which the data say nothing: a standard error of 22 on a log scale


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


def _positive(matrix: Array) -> Array:
    """The nearest matrix that is safe to solve with, judged after scaling to a unit diagonal."""
    scale = np.sqrt(np.maximum(np.abs(matrix.diagonal()), 1e-200))
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix / scale / scale[:, None]))
    return (vectors * np.maximum(np.abs(values), 1e-10)) @ vectors.T * scale * scale[:, None]


def boxed_step(curvature: Array, gradient: Array, low: Array, high: Array) -> Array:
    """Climb the quadratic model from 0, holding each coordinate once it meets the box."""
    scale = np.sqrt(curvature.diagonal())
    unit = curvature / scale / scale[:, None]
    step = np.zeros_like(gradient)
    free = ~(((low >= 0) & (gradient <= 0)) | ((high <= 0) & (gradient >= 0)))
    while free.any():
        move = np.zeros_like(step)
        pull = (gradient - curvature @ step) / scale
        move[free] = np.linalg.solve(unit[np.ix_(free, free)], pull[free]) / scale[free]
        room = np.full(len(step), np.inf)
        np.divide(np.where(move > 0, high, low) - step, move, out=room, where=move != 0)
        first = room.argmin()
        step += min(max(room[first], 0.0), 1.0) * move
        if room[first] >= 1:
            break
        free[first] = False
    return step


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
        self.blur = 0.0  # what rounding may have done to the current point's value
        self.variances_held = all(grid.slot in model.held for grid in model.grids)

    def run(self, eta: Array | None, errors: bool) -> Optimum:
        self.hurry(True)
        try:
            self.point = self.objective.evaluate(self.start, eta, 30.0 if eta is None else 0.1)
        except NoMode:
            self.fail("the random effects have no mode at the starting values")
        if np.array_equal(self.start[self.p :], self.centre[self.p :]):
            self.refuse_confounding()
        hessian = None
        for _ in range(8):
            step = self.climb(hessian)
            if not errors:
                unknown = np.zeros(len(step), bool)
                return self.finish(step, np.zeros((len(step),) * 2), unknown)
            hessian = self.hessian()
            covariance, undetermined, saddle = self.invert(hessian)
            step = covariance @ self.point.gradient
            close = np.abs(step[self.p :]).max(initial=0) < (0.02 if self.exact else 0.05)
            gain = step @ self.point.gradient / 2
            if saddle is not None and not self.leave_saddle(saddle):
                self.fail("the likelihood has no peak where the search stopped")
            elif saddle is None and (
                gain < 1e-6 or (close and gain < (2e-3 if self.exact else 2.0))
            ):
                return self.finish(step, covariance, undetermined)
        self.fail("the estimates kept moving")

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
            curvature = _positive(point.information if hessian is None else hessian)
            for s, y in pairs:
                if s @ y > 1e-3 * (s @ (image := curvature @ s)):
                    curvature += np.outer(y, y) / (s @ y) - np.outer(image, image) / (s @ image)
            reach[: self.p] = 10.0
            low, high = (
                np.maximum(self.low - point.x, -reach),
                np.minimum(self.high - point.x, reach),
            )
            curvature = _positive(curvature) if pairs else curvature
            step = boxed_step(curvature, point.gradient, low, high)
            gain = float(step @ (point.gradient - curvature @ step / 2))
            self.trace.append(Step(point.value, gain))
            self.report.advance(note=f"step {len(self.trace)}: log-likelihood {point.value:.3f}")

            # Near a bound the gradient is tiny even when it points back inside.
            capped = np.abs(step) >= 0.999 * reach
            returning = (capped & (step * (self.centre - point.x) > 0)).any()
            longest = np.abs(step[self.p :]).max(initial=0.0)
            idle += gain < 1e-6
            enough = (5e-4, 3e-3) if self.exact else (0.5, 0.01)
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
            if rise > -slack or trusted or not step.any():
                self.point, self.blur = trial, self.rough * 1e-6 * self.model.n
                if trial.strain > max(BROKEN, point.strain) and not self.variances_held:
                    self.fail(
                        "a variance ran away to where the Laplace approximation does not hold",
                        "That happens when single rows, such as 0/1 values, have random effects "
                        "nearly to themselves. Hold the variance or the range fixed, give them "
                        'priors, as in priors={"variance": (1, 0.01)}, or pool the rows.',
                    )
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
            try:
                hessian[j] = (base - self.objective.gradient_beside(x, point)) / steps[j]
            except NoMode:
                self.fail("the likelihood is not smooth where the search stopped")
            self.report.advance(note=f"standard errors: {j + 1} of {len(steps)}")
        self.hurry(False)
        hessian[:known, known:] = hessian[known:, :known].T
        return (hessian + hessian.T) / 2

    def invert(self, hessian: Array) -> tuple[Array, Array, Array | None]:
        """The covariance of x, the undetermined parameters, and any direction that curves up."""
        x, p = self.point.x, self.p
        pinned = (
            (np.abs(hessian.diagonal()) < FLAT) | (x <= self.low + 1e-6) | (x >= self.high - 1e-6)
        )
        pinned[:p] = False
        inside = np.flatnonzero(~pinned)
        block, covariance = hessian[np.ix_(inside, inside)], np.zeros_like(hessian)
        values, vectors = np.linalg.eigh(block[:p, :p])
        saddle = np.zeros(len(x))
        if p and values[0] <= 0:
            saddle[:p] = vectors[:, 0]
            return covariance, pinned, saddle
        # Flat directions are judged among the parameters, with the coefficients profiled out.
        given = (vectors / values) @ vectors.T
        values, vectors = np.linalg.eigh(block[p:, p:] - block[p:, :p] @ given @ block[:p, p:])
        directions = np.vstack([-given @ block[:p, p:] @ vectors, vectors])
        firm = values >= FLAT
        covariance[np.ix_(inside, inside)] = (directions[:, firm] / values[firm]) @ directions[
            :, firm
        ].T
        covariance[:p, :p] += given
        pinned[inside[p:]] = (vectors[:, ~firm] ** 2).sum(axis=1) > 0.01
        if len(values) and values[0] < -(10 * FLAT if self.exact else 0.5):
            saddle[inside] = directions[:, 0]
            return covariance, pinned, saddle
        return covariance, pinned, None

    def leave_saddle(self, direction: Array) -> bool:
        x, before = self.point.x, self.point.value
        step = (
            np.clip(
                x + direction * np.copysign(0.5, direction @ self.point.gradient),
                self.low,
                self.high,
            )
            - x
        )
        return bool(self.advance(step, 0.0)) and self.point.value > before

    def finish(self, step: Array, covariance: Array, undetermined: Array) -> Optimum:
        """Take the last step on the quadratic model, which is exact to its third order."""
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
        scale = np.sqrt(covariance.diagonal())
        unit = np.where(scale > 0, scale, 1.0)
        spread = (
            root(covariance / unit / unit[:, None]) * scale[:, None]
            if scale.any()
            else covariance[:, :0]
        )
        return Optimum(
            x,
            loglik,
            log_prior,
            point.error,
            spread,
            undetermined,
            gain,
            eta,
            self.trace,
            point.strain,
        )

    def refuse_confounding(self) -> None:
        """Parameters are confounded if their effects on the covariance are linearly dependent."""
        block = self.point.information[self.p :, self.p :]
        if not len(block) or not (block.diagonal() > 0).all():
            return
        scale = np.sqrt(block.diagonal())
        values, vectors = np.linalg.eigh(block / scale / scale[:, None])
        if abs(values[0]) < 1e-10:
            names = [
                self.model.name(self.model.free[j])
                for j in np.flatnonzero(np.abs(vectors[:, 0]) > 0.01)
            ]
            raise NotEstimableError(
                f"These are confounded, and cannot be estimated apart: {'; '.join(names)}. The "
                "rows show only their combined effect. Drop a term, hold one of them fixed, or "
                "add repeated rows."
            )

    def fail(self, cause: str, why: str | None = None) -> NoReturn:
        model, x = self.model, getattr(self, "point", None)
        theta = model.natural(self.start if x is None else x.x)
        values = {model.name(slot): float(theta[slot]) for slot in model.free}
        last = "; ".join(f"{name} = {value:.4g}" for name, value in values.items())
        family = model.family
        if why is None and family.link != (usual := get_family(family.name).link):
            why = (
                f"Under the {family.link} link the mean has probably reached the edge of its "
                f"range: try the {usual} link."
            )
        why = why or (
            "The data probably cannot support this model: try fewer random terms, "
            "a parameter held fixed, or priors."
        )
        raise ConvergenceError(
            f"The fit did not converge: {cause}. {why} Last values: {last or 'none'}.",
            {"params": values, "trace": self.trace},
        ) from None
