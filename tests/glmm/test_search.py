"""The search, on objectives that are not likelihoods of a GLMM."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der, rosen_hess

from kronfit.progress import Progress
from kronfit.spacetime.search.climb import backtrack
from kronfit.spacetime.search.maximum import maximise
from kronfit.spacetime.search.objective import EXACT, Bounds, Gradient, Point, Stalled, Undefined


class Plain:
    """A function with its gradient, and a curvature that tells nothing."""

    settings, p, settled, costly, workers = EXACT, 0, 1e-9, False, 1

    def __init__(self, value, gradient):
        self.value, self.gradient = value, gradient

    def evaluate(self, x, near=None, tolerance=0.0, rough=False):
        return Point(x, self.value(x), self.gradient(x), np.eye(len(x)), 0.0, 0.0, False)

    def gradient_beside(self, x, near, rough):
        return Gradient(self.gradient(x))

    def coefficient_curvature(self, point):
        return np.zeros((2, 0, 0))

    def top(self, *start, limit=20.0):
        x = np.array(start, float)
        bounds, quiet = Bounds(0 * x - limit, 0 * x + limit, 0 * x), Progress("", None, False)
        found = maximise(self, self.evaluate(x), bounds, True, [], quiet)
        return found.point.x + found.step, found.peak


def test_a_curved_valley():
    x, peak = Plain(lambda x: -rosen(x), lambda x: -rosen_der(x)).top(-1.2, 1.0, 0.5)
    np.testing.assert_allclose(x, 1, atol=1e-3)
    np.testing.assert_allclose(peak.covariance, np.linalg.inv(rosen_hess(np.ones(3))), rtol=0.3)


def test_a_saddle_is_left():
    objective = Plain(
        lambda x: x[0] ** 2 - x[0] ** 4 / 2 - x[1] ** 2,
        lambda x: np.array([2 * x[0] - 2 * x[0] ** 3, -2 * x[1]]),
    )
    np.testing.assert_allclose(np.abs(objective.top(0.0, 1.0)[0]), [1, 0], atol=1e-3)


def test_an_undefined_region_is_avoided():
    def value(x):
        if x[0] <= 0:
            raise Undefined
        return np.log(x[0]) - 5 * x[0]

    assert Plain(value, lambda x: 1 / x - 5).top(1.0)[0] == pytest.approx(0.2, abs=1e-4)


def test_a_bound_is_an_answer_only_where_the_objective_has_levelled_out():
    _, peak = Plain(lambda x: -np.exp(x[0]), lambda x: -np.exp(x)).top(0.0)
    assert peak.undetermined.all()
    with pytest.raises(Stalled) as caught:
        Plain(lambda x: x[0], np.ones_like).top(0.0)
    assert caught.value.bound == 0


def test_a_curvature_that_is_right_is_left_nearly_alone():
    class Newton(Plain):
        def evaluate(self, x, *rest):
            visited.append(x[0])
            return replace(super().evaluate(x), curvature=np.diag(np.exp(x)))

    visited = []
    Newton(lambda x: x[0] - np.exp(x[0]), lambda x: 1 - np.exp(x)).top(0.7)
    before, after = np.array(visited[:2]), visited[1:3]
    np.testing.assert_allclose(after, before + np.expm1(-before), atol=0.01)


def test_a_search_goes_on_along_a_ridge_that_is_straight_but_still_rises():
    objective = Plain(
        lambda x: 0.01 * x[0] - max(x[0] - 1, 0) ** 2,
        lambda x: 0.01 - 2 * np.maximum(x - 1, 0),
    )
    objective.settings = replace(EXACT, slight_steps=3)
    assert 0.5 < objective.top(0.0)[0] < 1.01  # its first climb gives up at 0.03


def test_a_rough_value_that_is_too_high_does_not_hold_back_an_accurate_step():
    objective = Plain(lambda x: -(x[0] ** 2), lambda x: -2 * x)
    rough = replace(objective.evaluate(np.array([0.02])), value=0.01, rough=True)
    found, share = backtrack(objective, rough, -rough.x, 4e-4, False)
    assert share == 1 and found.x == 0


def test_a_slow_search_asks_for_the_accuracy_that_a_flat_ridge_needs():
    class Inexact(Plain):
        settled = 1e-5

        def evaluate(self, x, near=None, tolerance=1e-5, rough=False):
            exact = super().evaluate(x)
            return replace(exact, gradient=exact.gradient + 10 * tolerance**0.5, slack=tolerance)

    def miss(care):
        objective = Inexact(lambda x: -0.02 * x[0] ** 2, lambda x: -0.04 * x)
        objective.settings = replace(EXACT, care=care, error_share=0.005)
        objective.gradient_beside = lambda x, near, rough: Gradient(
            near.gradient - 0.04 * (x - near.x)
        )
        return abs(objective.top(-1.0)[0][0])

    assert miss(1e-3) < 0.1 < miss(1.0)
