"""Scoring steps within a trust region (Nocedal and Wright 2006, chapters 3, 4 and 6).

Unlike plain BFGS, each step starts from the objective's own curvature at the current point, and
the updates from recent steps only correct it. The region is a box with a width for each coordinate.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from kronfit.arrays import Array
from kronfit.spacetime.search.objective import (
    Bounds,
    Objective,
    P,
    Point,
    Settings,
    Stalled,
    Step,
    Undefined,
)
from kronfit.spacetime.search.quadratic import boxed_step, refined


@dataclass(frozen=True)
class TrustRegion:
    """The first p coordinates keep a wide radius. `last` is the step before."""

    settings: Settings
    p: int
    radius: Array
    last: Array

    def step(self, point: Point, curvature: Array, bounds: Bounds) -> Array:
        radius = np.r_[np.full(self.p, self.settings.coefficient_radius), self.radius[self.p :]]
        low, high = bounds.low - point.x, bounds.high - point.x
        return boxed_step(
            curvature, point.gradient, np.maximum(low, -radius), np.minimum(high, radius)
        )

    def limits(self, step: Array) -> Array:
        return np.abs(step) >= 0.999 * self.radius

    def after(self, step: Array, share: float) -> "TrustRegion":
        """Doubled where it limited two steps the same way, and half the step where that turned
        back, as in Riedmiller and Braun (1993). It shrinks if only a share was taken."""
        rules, limited, turn = self.settings, self.limits(step), step * self.last
        usual, radius = rules.radius, self.radius
        if share == 1:
            long = limited | (np.minimum(np.abs(step), np.abs(self.last)) > rules.longest_secant)
            radius = np.where(limited, radius * (1 + (turn > 0)), usual)
            radius = np.where(long & (turn < 0), np.abs(step) / 2, radius)
        else:
            radius = np.minimum(radius, usual) * share
        return replace(self, radius=np.maximum(radius, rules.least_radius), last=step)


def climb(
    objective: Objective[P],
    point: P,
    bounds: Bounds,
    hessian: Array | None,
    record: Callable[[Step, P], None],
) -> tuple[P, Array]:
    """Step until little is left to gain. Returns the point, and the step that was not taken.

    Given a `hessian` to steer by, it takes at least one step.
    """
    rules, p, none = objective.settings, objective.p, np.zeros_like(point.x)
    region, idle, slow = TrustRegion(rules, p, none + rules.radius, none), 0, 0
    secants: list[tuple[Array, Array]] = []
    may_stop, checking = hessian is None, hessian is not None
    while True:
        curvature = refined(point.curvature if hessian is None else hessian, secants)
        step = region.step(point, curvature, bounds)
        gain = float(step @ (point.gradient - curvature @ step / 2))
        record(Step(point.value, gain), point)

        longest, negligible = np.abs(step[p:]).max(initial=0.0), gain < rules.negligible_gain
        small = gain < rules.final_gain and longest < rules.final_step
        # Near a bound the gradient is tiny even when it points back inside.
        returning = (region.limits(step) & (step * (bounds.centre - point.x) > 0)).any()
        accurate = point.slack <= objective.settled and not point.rough
        idle, slow = idle + negligible, slow + (gain < rules.slight_gain)
        spent = idle > rules.idle_steps or (slow > rules.slight_steps and gain < rules.slight_gain)
        if may_stop and (small or (negligible and not returning) or spent):
            step, gain = step * small, gain * small
            if accurate:
                return point, step
        far = gain > rules.rough_until or (
            longest > rules.rough_step and gain > rules.final_gain / 10
        )
        may_stop, rough = True, point.rough and bool(far)
        care = rules.care if checking or slow > rules.hasty_steps else 1.0
        found, share = backtrack(objective, point, step, gain, rough, care)
        if not share:
            if not point.rough and (secants or hessian is not None):
                secants, hessian = [], None
            elif accurate and point.slack <= care * objective.settled:
                return point, none
            else:
                point = backtrack(objective, point, none, gain * point.rough, False, care)[0]
            continue
        if share * longest >= rules.longest_secant:
            secants, hessian = [], None
        elif not (rules.noisy and found.rough != point.rough):  # or they differ by their noise too
            taken = found.x - point.x
            midway = (point.curvature + found.curvature) / 2 if hessian is None else hessian
            secant = taken, point.gradient - found.gradient - midway @ taken
            kept = secants[-2 * len(step) :] if share >= rules.misled_share else []
            secants = [*kept, secant]
        point, region = found, region.after(step, share)


def backtrack(
    objective: Objective[P], point: P, step: Array, gain: float, rough: bool, care: float = 1.0
) -> tuple[P, float]:
    """Go along `step` as far as improves the objective. Returns the point and the share taken."""
    rules, share = objective.settings, 1.0
    tolerance = care * max(rules.error_share * gain, objective.settled)
    while share > rules.shortest_share:
        shrink = rules.retreat
        with suppress(Undefined):
            trial = objective.evaluate(point.x + share * step, point, tolerance, rough)
            rise, slope = trial.value - point.value, share * (step @ point.gradient)
            unlike = trial.rough != point.rough
            if (rules.noisy or unlike) and abs(rise) < 4 * point.error + 1:  # slopes are surer
                rise = (slope + share * (step @ trial.gradient)) / 2
            slack = point.slack + trial.slack + 1e-8 + 1e-11 * abs(point.value)
            incomparable = rules.noisy and unlike
            if rise > rules.sufficient_rise * slope - slack or incomparable or not step.any():
                return trial, share
            shrink = float(np.clip(slope / (2 * (slope - rise)), 0.1, 0.5))  # to a parabola's top
        if not step.any():
            raise Stalled("the likelihood cannot be evaluated accurately", point.x)
        share *= shrink
    return point, 0.0
