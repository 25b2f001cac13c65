"""Tests of groups, the sign test, and tests on samples with gaps: their size and their power."""

import numpy as np
import pytest
from hypothesis_tests.oracle import ar1
from matrix.planted import drawn
from numpy.testing import assert_allclose
from scipy import stats

import kronfit as kf
from kronfit.matrix.hypothesis import montecarlo, signs

ARM = np.repeat(["a", "b"], [10, 20])
ROWS, COLUMNS = ar1(0.6, 4), ar1(0.6, 3)


def gappy(Y, rng):
    return np.where(rng.random(Y.shape) < 0.1, np.nan, Y)


def wider_first_group(Y):
    return Y * np.where(ARM == "a", 2.0, 1.0)[:, None, None]


def shifted_first_group(Y):
    return Y + 9 * (ARM == "a")[:, None, None]


NULLS = {
    "mean": (6, lambda Y, **how: kf.test_mean(Y, ARM, **how)),
    "mean, unequal spread": (None, lambda Y, **how: kf.test_mean(wider_first_group(Y), ARM, **how)),
    "equal": (6, lambda Y, **how: kf.test_equal(shifted_first_group(Y), ARM, **how)),
    "equal factor": (None, lambda Y, **how: kf.test_equal(wider_first_group(Y), ARM, 1, **how)),
    "signs": (3, kf.test_separability),
    "factor, gaps": (
        None,
        lambda Y, **how: kf.test_factor(gappy(Y, how["rng"]), 2, COLUMNS, **how),
    ),
}


@pytest.mark.parametrize(("df", "test"), NULLS.values(), ids=NULLS)
def test_pvalues_are_uniform_under_the_null(df, test):
    rng = np.random.default_rng(0)
    samples = (drawn(rng, 30, ROWS, COLUMNS, df=df) for _ in range(100))
    pvalues = np.array([test(Y, simulations=19, rng=rng).pvalue for Y in samples])
    assert stats.kstest(pvalues - rng.random(100) / 20, "uniform").pvalue > 0.01


@pytest.mark.parametrize("gaps", [False, True])
def test_each_test_sees_its_own_departure_and_not_the_others(gaps):
    rng, arm = np.random.default_rng(1), np.repeat([0, 1, 2], 25)
    Y = drawn(rng, 75, ROWS, COLUMNS)
    moved, turned = Y + (arm == 2)[:, None, None] * np.eye(4, 3), Y.copy()
    turned[:25] = drawn(rng, 25, ar1(-0.3, 4), COLUMNS)
    if gaps:
        moved, turned = gappy(moved, rng), gappy(turned, rng)
    assert kf.test_mean(moved, arm).pvalue == 0.001 and kf.test_equal(moved, arm).pvalue > 0.01
    assert max(kf.test_equal(turned, arm, axis).pvalue for axis in (None, "row")) < 0.005
    assert min(kf.test_equal(turned, arm, 2).pvalue, kf.test_mean(turned, arm).pvalue) > 0.01


def test_groups_are_tested_where_no_mle_exists_and_in_any_units():
    Y, arm = np.random.default_rng(0).normal(size=(8, 40, 3)), np.arange(8) % 2
    for test in (kf.test_mean, kf.test_equal):
        scaled = test(Y * np.geomspace(1e-5, 1e5, 3), arm).statistic
        assert test(Y, arm).statistic == pytest.approx(scaled, rel=1e-3)


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        (["a"] * 30, kf.InputError, "two or more"),
        (["a"] * 29 + ["b"], kf.NoTestError, "group b has 1"),
        (ARM[1:], kf.InputError, "29 samples"),
    ],
)
def test_bad_groups(groups, error, message):
    with pytest.raises(error, match=message):
        kf.test_mean(drawn(np.random.default_rng(0), 30, ROWS, COLUMNS), groups)


@pytest.mark.parametrize("shape", [(9, 4, 3), (20, 2, 3, 2)])
def test_the_score_for_any_direction_matches_a_dense_projection(shape):
    z = np.random.default_rng(0).normal(size=shape)
    dims, tangent = shape[1:], []
    for k, m in enumerate(dims):
        before, after = (
            np.eye(np.prod(dims[:k], dtype=int)),
            np.eye(np.prod(dims[k + 1 :], dtype=int)),
        )
        tangent += [np.kron(np.kron(before, e.reshape(m, m)), after).ravel() for e in np.eye(m * m)]
    squares = np.array([np.outer(x, x).ravel() for x in z])
    left = squares - squares @ np.linalg.pinv(tangent) @ tangent
    pairs = (left @ left.T)[~np.eye(len(z), dtype=bool)]
    assert_allclose(signs._any_direction(z[None]), pairs.sum() / np.sqrt(2 * pairs @ pairs))


def test_the_sign_test_finds_added_noise_that_the_projection_test_misses():
    rng = np.random.default_rng(0)
    samples = drawn(rng, 25 * 12, ar1(0.9, 6), ar1(0.9, 5)) + rng.normal(size=(300, 6, 5))
    rejected = {
        method: sum(
            kf.test_separability(Y, method=method, simulations=39).pvalue <= 0.05
            for Y in samples.reshape(12, 25, 6, 5)
        )
        for method in ("auto", "projection")
    }
    assert rejected["auto"] >= 9 > rejected["projection"]


def test_the_share_explained_is_free_of_units():
    Y = drawn(np.random.default_rng(0), 40, ROWS, COLUMNS)
    scaled = Y * 10.0 ** np.arange(4)[:, None]
    share = kf.test_separability(scaled, simulations=9).details["share"]
    assert share == pytest.approx(kf.separability_departure(Y).share)


def test_gaps_leave_the_tests_their_power():
    rng = np.random.default_rng(0)
    Y = gappy(drawn(rng, 200, ar1(0.9, 5), ar1(0.9, 4)) + rng.normal(size=(200, 5, 4)), rng)
    for result in (kf.test_separability(Y, simulations=99), kf.test_factor(Y, 2, simulations=99)):
        assert result.pvalue == 0.01 and "filled" in result.notes[0]


def test_a_law_fitted_to_few_draws_gives_the_simulated_pvalues(monkeypatch):
    monkeypatch.setattr(montecarlo, "_COSTLY", 0)
    Y = np.random.default_rng(3).normal(size=(5, 21, 14))
    fitted, full = kf.test_factor(Y, 1), kf.test_factor(Y, 1, simulations=999)
    assert (fitted.simulations, full.simulations) == (49, 999)
    assert abs(fitted.pvalue - full.pvalue) < 3 * fitted.mc_error < 0.25
    draws = 3 * np.random.default_rng(0).chisquare(200, (4000, 50))
    pvalues = np.array([montecarlo.smoothed(row[0], row[1:])["pvalue"] for row in draws])
    assert (pvalues <= 0.05).mean() == pytest.approx(0.05, abs=0.01)
