"""Minus the Hessian, by forward differences of the gradient wherever the objective lacks it."""

import numpy as np
from scipy.linalg import block_diag

from kronfit.arrays import Array
from kronfit.progress import Progress
from kronfit.spacetime.search.objective import Bounds, Objective, P


def differenced_curvature(
    objective: Objective[P], point: P, bounds: Bounds, report: Progress
) -> Array:
    """The differences are rough ones, if those will do."""
    rules, p = objective.settings, objective.p
    block, doubtful = objective.coefficient_curvature(point)
    lengths = np.linalg.norm(doubtful, axis=1)
    directions = block_diag(doubtful / lengths[:, None], np.eye(len(point.x) - p))
    se = 1 / np.sqrt(np.maximum(point.curvature.diagonal(), 1e-12))
    steps, wider = (
        np.clip(k * np.r_[lengths, se[p:]], a, b)
        for k, a, b in (rules.difference, rules.rough_difference)
    )
    rough = rules.noisy or (objective.costly and len(steps) > 2)
    base = objective.gradient_beside(point.x, point, rough)
    if rough and not rules.noisy:
        error = np.abs((base.by_x - point.gradient) * se).max()
        if error < rules.difference_error * (wider / np.r_[lengths, se[p:]]).min():
            steps = wider
        else:
            base, rough = objective.gradient_beside(point.x, point, False), False
    steps = wider if rules.noisy else steps
    steps[(point.x + steps[:, None] * directions > bounds.high).any(axis=1)] *= -1

    falls, states, by_states = (np.zeros((len(steps), len(part))) for part in base)
    for j, (step, direction) in enumerate(zip(steps, directions, strict=True)):
        moved = objective.gradient_beside(point.x + step * direction, point, rough)
        for rows, before, after in zip((falls, states, by_states), base, moved, strict=True):
            rows[j] = (before - after) / step
        report.advance(note=f"standard errors: {j + 1} of {len(steps)}")

    # Make the known block agree with the differences along their directions (Schnabel 1983).
    known = block_diag(block, np.zeros((len(point.x) - p,) * 2))
    dual = block_diag(doubtful @ block * lengths[:, None], np.eye(len(point.x) - p))
    missed = falls - directions @ known
    change = dual.T @ (missed - (missed @ directions.T + by_states @ states.T) @ dual / 2)
    return known + change + change.T
