"""A maximum with its covariance: climb, take the Hessian, and end on a Newton step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import numpy as np

from kronfit.arrays import Array
from kronfit.progress import Progress
from kronfit.spacetime.search.climb import backtrack, climb
from kronfit.spacetime.search.hessian import differenced_curvature
from kronfit.spacetime.search.objective import Bounds, Objective, P, Stalled, Step, Undefined
from kronfit.spacetime.search.quadratic import Peak, examine


@dataclass(frozen=True)
class Maximum(Generic[P]):
    """It lies `step` from the last point evaluated, by a quadratic model."""

    point: P
    step: Array
    peak: Peak


def maximise(
    objective: Objective[P],
    point: P,
    bounds: Bounds,
    errors: bool,
    trace: list[Step],
    report: Progress,
    watch: Callable[[Step, P], None] | None = None,
) -> Maximum[P]:
    """Each step is added to `trace`, and shown to `watch`.

    Without `errors` the covariance is left at zero.
    """
    rules, p, hessian = objective.settings, objective.p, None

    def record(step: Step, at: P) -> None:
        nonlocal point
        point = at  # which frees the start
        if len(trace) >= rules.max_steps:
            raise Stalled(f"it was still climbing after {rules.max_steps} steps", at.x)
        trace.append(step)
        if watch:
            watch(step, at)
        report.advance(note=f"step {len(trace)}: log-likelihood {step.value:.3f}")

    def inside(step: Array) -> Array:
        return np.clip(point.x + step, bounds.low, bounds.high) - point.x

    for attempt in range(rules.max_hessians):
        point, step = climb(objective, point, bounds, hessian, record)
        outward = np.where(point.x <= bounds.low + 1e-6, -1, 1 * (point.x >= bounds.high - 1e-6))
        for j in np.flatnonzero(outward * point.gradient > rules.slope_at_bound):
            raise Stalled("the likelihood is still rising at a bound", point.x, int(j))
        if not errors:
            if trace[-1].expected_gain > rules.stalled_gain:
                raise Stalled("no step improves the likelihood, yet its slope is not zero", point.x)
            return Maximum(point, step, Peak(np.zeros_like(point.curvature), outward != 0, None))
        try:
            hessian = differenced_curvature(objective, point, bounds, report)
        except Undefined:
            raise Stalled(
                "the likelihood is not smooth where the search stopped", point.x
            ) from None
        peak = examine(hessian, p, outward != 0, rules)
        if peak.saddle is not None:
            away = peak.saddle * np.copysign(rules.saddle_step, peak.saddle @ point.gradient)
            before, point = point, backtrack(objective, point, inside(away), 0.0, False)[0]
            if point.value <= before.value:
                raise Stalled("the likelihood has no peak where the search stopped", point.x)
            continue
        step = peak.covariance @ point.gradient
        unseen = rules.noise * np.sqrt(peak.covariance.diagonal())
        gain, longest = step @ point.gradient / 2, (np.abs(step) - unseen)[p:].max(initial=0)
        near = gain < rules.newton_gain and longest < rules.newton_step
        along_ridge = np.abs(point.gradient - hessian @ step)[outward == 0].max(initial=0)
        level = rules.noisy or along_ridge < rules.slight_gain
        if level and (near or gain < rules.negligible_gain):
            return Maximum(point, inside(step), peak)
        if attempt and gain < rules.slight_gain:
            return Maximum(point, 0 * step, peak)
    raise Stalled("the estimates kept moving", point.x)
