"""The plain flip-flop, and the chance of a unique MLE."""

import numpy as np
import pytest
from matrix.planted import correlated, dense
from numpy.testing import assert_allclose

import kronfit as kf


def test_a_sweep_is_the_textbook_one_and_the_sweeps_reach_the_mle():
    Y, start = correlated(0, 8, 5, 3), np.diag([1.0, 4, 9]) + 0.5
    R = Y - Y.mean(axis=0)
    rows = (R @ np.linalg.inv(start) @ R.mT).mean(axis=0) / 3
    columns = (R.mT @ np.linalg.inv(rows) @ R).mean(axis=0) / 5
    once, whole = kf.flipflop(Y, [None, start], sweeps=1), kf.flipflop(Y)
    assert_allclose(dense(once), np.kron(rows, columns))
    assert once.loglik == pytest.approx(kf.log_likelihood(Y, [rows, columns]))
    assert (once.outcome, whole.outcome, whole.verdict) == ("unfinished", "converged", "unique")
    assert_allclose(dense(whole), dense(kf.mle(Y)), atol=1e-6 * whole.variance)


def test_it_diverges_at_seven_by_four():
    run = kf.flipflop(correlated(0, 2, 7, 4), mean="zero")
    assert (run.outcome, run.verdict) == ("singular", "unbounded")
    assert (np.diff(run.trace.loglik) > 0).all() and run.trace["condition[row]"].iloc[-1] > 1e8
    assert kf.flipflop(correlated(0, 1, 7, 4), mean="zero").outcome == "singular"


def test_it_reaches_different_maximisers_at_six_by_four():
    Y = correlated(0, 2, 6, 4)
    a, b = (kf.flipflop(Y, "random", mean="zero", rng=seed) for seed in (1, 2))
    assert a.outcome == b.outcome == "converged" and a.verdict == "nonunique"
    assert a.loglik == pytest.approx(b.loglik)
    assert np.abs(a.factors[1] - b.factors[1]).max() > 0.01


@pytest.mark.parametrize("start", ["best", [np.eye(5)], [-np.eye(5), None]])
def test_bad_starts(start):
    with pytest.raises(kf.InputError):
        kf.flipflop(correlated(0, 8, 5, 3), start)


def test_the_chance_of_a_unique_mle():
    pairs = np.random.default_rng(0).normal(size=(2, 20_000, 2, 2))
    share = np.iscomplex(np.linalg.eigvals(np.linalg.solve(*pairs))).any(axis=1).mean()
    assert kf.plan((2, 2), n=2, mean="zero").probability == pytest.approx(share, abs=0.01)
    assert [kf.plan((7, 4), n).probability for n in (None, 3, 4)] == [None, 0, 1]
