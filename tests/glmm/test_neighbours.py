"""Scattered fields that are conditioned on neighbours, against the dense solver."""

import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kronfit as kf
from kronfit.linalg import substitution
from kronfit.linalg.substitution import LowerPattern, Triangle
from kronfit.linalg.vecchia import earlier_neighbours, merged, most_informative
from kronfit.spacetime import api
from kronfit.spacetime.solvers import choose

pytestmark = pytest.mark.filterwarnings("ignore::kronfit.FitWarning")
LASTING, YEARLY = "exponential(x, y)", "matern(x, y, nu=1):ar1(year)"
FORMULA = f"r ~ z + {LASTING} + {YEARLY} + (1 | boat)"
TRUTH = {"Intercept": 1.5, "z": 0.3, "rho": 0.6, "iid(boat).variance": 0.1}
TRUTH |= {
    (LASTING, "variance"): 0.6,
    (LASTING, "range"): 0.3,
    (YEARLY, "variance"): 0.5,
    (YEARLY, "range"): 0.1,
}


def tows(n, seed=0):
    """Half are in one cluster, and some sites are visited again."""
    rng = np.random.default_rng(seed)
    xy = np.where(rng.random((n, 1)) < 0.5, rng.random((n, 2)), rng.normal(0.5, 0.1, (n, 2)))
    data = pd.DataFrame(xy[rng.integers(n, size=n)], columns=["x", "y"])
    data = data.assign(
        year=rng.integers(4, size=n), boat=rng.integers(6, size=n), z=rng.normal(size=n)
    )
    return data.assign(r=kf.simulate(FORMULA, data, "poisson", params=TRUTH, rng=rng)[0])


DATA = tows(700)
GRID = pd.DataFrame(
    np.mgrid[0:1:12j, 0:1:12j, 2:6].reshape(3, -1).T, columns=["x", "y", "year"]
).assign(z=0.0, boat=1)


@pytest.fixture(scope="module")
def dense():
    return kf.glmm(FORMULA, DATA, "poisson", method="ep", solver="dense")


@pytest.fixture(scope="module", params=["sparse", "sparse-iterative"])
def fit(request):
    return kf.glmm(FORMULA, DATA, "poisson", method="ep", solver=request.param)


def assert_near(found, exact, gap, share):
    assert (np.abs(found.estimate - exact.estimate) / exact.se).max() < gap
    np.testing.assert_allclose(found.se, exact.se, rtol=share)


def test_estimates_and_answers_are_those_of_the_dense_solver(fit, dense):
    noisy = fit.solver != "sparse"
    assert fit.loglik == pytest.approx(dense.loglik, abs=1 + 3 * fit.loglik_error)
    assert_near(fit.coef, dense.coef, 0.1, 0.05)
    assert_near(fit.params, dense.params, 0.25, 0.2 if noisy else 0.1)
    assert_near(
        fit.predict(GRID, "link"), dense.predict(GRID, "link"), 0.4, 0.15 if noisy else 0.05
    )
    assert_near(fit.predict(GRID, term=0), dense.predict(GRID, term=0), 0.5, 0.15)
    assert_near(fit.total(GRID, "year"), dense.total(GRID, "year"), 0.25, 0.1)
    assert fit.loo().elpd == pytest.approx(dense.loo().elpd, abs=5 if noisy else 2)
    assert any(finding.name == "neighbours" and finding.ok for finding in fit.check())
    assert "neighbours" in fit.summary()


def test_draws_have_the_errors_of_totals(fit):
    last = GRID[GRID.year == 5]
    total = fit.total(last).iloc[0]
    sums = fit.draws(last, 600).sum(axis=1)
    np.testing.assert_allclose(
        np.quantile(sums, [0.025, 0.975]), [total.lower, total.upper], rtol=0.2
    )


def test_a_prediction_does_not_depend_on_the_other_rows(fit):
    some = GRID.sample(9, random_state=0)
    pd.testing.assert_frame_equal(fit.predict(some), fit.predict(GRID).loc[some.index], rtol=1e-3)


def test_a_saved_fit_keeps_its_neighbours(fit, tmp_path):
    fit.save(tmp_path / "fit")
    for other in (kf.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert np.array_equal(other.model.job.summed.lines, fit.model.job.summed.lines)
        np.testing.assert_allclose(other.predict(GRID[:9]), fit.predict(GRID[:9]), rtol=1e-4)


def test_a_profile_is_exact_whichever_solver_fitted(fit, dense):
    gap = fit.profile("z") - dense.profile("z")
    assert np.abs(gap.to_numpy()).max() < 0.1 * dense.coef.se["z"]


def test_the_default_for_a_large_survey_has_no_knots(monkeypatch):
    data, formula = tows(2000).sample(frac=1, random_state=0), f"log1p(r) ~ z + {YEARLY}"
    monkeypatch.setattr(choose, "EXACT_UNTIL", 0.0)
    monkeypatch.setattr(choose, "EXACT_WITHIN", 0.0)
    fit = kf.glmm(formula, data, reml=True)
    exact = kf.glmm(formula.replace("nu=1", "nu=1, knots=None"), data, reml=True)
    assert (fit.solver, exact.solver) == ("sparse", "dense") and not any(fit.model.knots.values())
    assert_near(fit.params, exact.params, 0.25, 0.05)


def test_simulation_at_many_sites_has_the_stated_covariance(monkeypatch):
    monkeypatch.setattr(api, "MOST_SITES_EXACT", 100)
    rows, truth = DATA[:300], {"variance": 2.0, "range": 0.2, "dispersion": 1e-9}
    draws = kf.simulate(f"r ~ 0 + {LASTING}", rows, params=truth, n=4000)
    expected = 2 * kf.kernels.exponential(range=0.2).matrix(rows[["x", "y"]])
    assert np.abs(np.cov(draws.T) - expected).max() < 0.22


@given(st.integers(1, 120), st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_substitution_either_way(n, count, vectors, compiled):
    rng = np.random.default_rng(n)
    near = earlier_neighbours(rng.random((n, 2)), count)
    pattern, values, shrink = LowerPattern(near), rng.normal(0, 0.3, near.shape), rng.random((n, 1))
    B, x = pattern.matrix(values).toarray(), rng.normal(size=(n, vectors))
    assert not np.triu(B).any() and substitution._substitutes()
    with mock.patch.object(substitution, "_substitutes", lambda: compiled):
        triangle = Triangle(pattern, values, shrink)
        down, up = triangle.solve(x.copy()), triangle.solve_transposed(x)
    np.testing.assert_allclose(down - shrink * (B @ down), x, atol=1e-9)
    np.testing.assert_allclose(up - shrink * (B.T @ up), x, atol=1e-9)


def test_neighbours_are_chosen_by_what_they_add():
    """The second nearest point is behind the nearest, so the one on the other side says more."""
    points = np.array([1.0, 1.1, -2.0, 5.0, 0.0])
    matrix = np.exp(-np.abs(points[:, None] - points) / 3).astype(np.float32)
    present = np.array([[True, True, True, False, True]])
    chosen = most_informative(lambda at: matrix[at], np.ones((1, 5)), present, 4)
    assert chosen.tolist() == [[0, 2, 1, -1]]
    assert merged([np.array([[4, 2, -1]]), np.array([[2, 7, 4]])], 4).tolist() == [[4, 2, 7, -1]]
