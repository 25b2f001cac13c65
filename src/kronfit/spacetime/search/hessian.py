"""Minus the Hessian, by forward differences of the gradient wherever the objective lacks it."""

from functools import partial

import numpy as np
from scipy.linalg import block_diag

from kronfit.arrays import Array
from kronfit.linalg.cores import in_parallel
from kronfit.progress import Progress
from kronfit.spacetime.search.objective import Bounds, Gradient, Objective, P


def differenced_curvature(
    objective: Objective[P], point: P, bounds: Bounds, report: Progress
) -> Array:
    """The differences are rough ones, if those will do."""
    rules, p = objective.settings, objective.p
    block, doubtful = objective.coefficient_curvature(point)
    lengths = np.linalg.norm(doubtful, axis=1)
    directions = block_diag(doubtful / lengths[:, None], np.eye(len(point.x) - p))
    se = 1 / np.sqrt(np.maximum(point.curvature.diagonal(), 1e-12))
    scales = np.r_[lengths, se[p:]]

    def gradient(rough: bool, step: Array) -> Gradient:
        report.advance(note="standard errors")
        return objective.gradient_beside(point.x + step, point, rough)

    for rough in (True, False) if rules.noisy or objective.costly else (False,):
        size, least, most = rules.rough_difference if rough else rules.difference
        steps = np.clip(size * scales, least, most)
        steps[(point.x + steps[:, None] * directions > bounds.high).any(axis=1)] *= -1
        moves = [0 * point.x, *(steps[:, None] * directions)]
        # The first few show whether the rest are worth taking.
        first = objective.workers
        base, *moved = in_parallel(partial(gradient, rough), moves[:first], first)
        # An entry of the Hessian is the mean of two differences, here in standard errors.
        spans = np.r_[[size] * p, np.abs(steps / scales)[len(lengths) :]]
        errors = np.outer(np.abs(base.by_x - point.gradient) * se, 1 / spans)
        if rules.noisy or (errors + errors.T).max(initial=0) / 2 < rules.difference_error:
            break
    moved += in_parallel(partial(gradient, rough), moves[first:], first)
    falls, states, by_states = (
        (before - np.reshape([own[k] for own in moved], (len(steps), len(before)))) / steps[:, None]
        for k, before in enumerate(base)
    )

    # Make the known block agree with the differences along their directions (Schnabel 1983).
    known = block_diag(block, np.zeros((len(point.x) - p,) * 2))
    dual = block_diag(doubtful @ block * lengths[:, None], np.eye(len(point.x) - p))
    missed = falls - directions @ known
    change = dual.T @ (missed - (missed @ directions.T + by_states @ states.T) @ dual / 2)
    return known + change + change.T
