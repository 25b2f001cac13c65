"""Inputs on which other fitters return a wrong answer."""

import pickle
import tracemalloc

import numpy as np
import pytest
from matrix.planted import correlated, dense, disguised
from numpy.testing import assert_allclose

import kronfit as kf


def refusal(Y, **options):
    with pytest.raises(kf.MLEError) as caught:
        kf.mle(Y, **options)
    return caught.value


@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_centring_does_not_invent_a_degree_of_freedom(offset):
    Y = correlated(0, 3, 5, 3) + offset
    error = refusal(Y)
    assert error.verdict == "unbounded" and error.witness.verify(Y) < 1e-12
    assert "need n = 4" in str(error) and "Every flip-flop step is defined" in str(error)


@pytest.mark.parametrize("n", [12, 3000])
@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_dependent_rows_and_columns_are_named(n, kind):
    Y = (correlated(1, n, 6, 4) + 50).astype(kind)
    constant, copied, summed = Y.copy(), Y.copy(), Y.copy()
    constant[:, 2] = 0.1
    copied[:, :, 3] = Y[:, :, 1]
    summed[:, 5] = Y[:, 0] + Y[:, 3]
    expected = [
        (constant, "no variation about the mean in row 2", "drop row 2"),
        (copied, "among columns 1 and 3", "drop column 3"),
        (summed, "among rows 0, 3 and 5", "drop row"),
    ]
    for data, reason, advice in expected:
        for mean in ("free", kf.Regression(np.arange(n) + 1e9), kf.Groups(np.arange(n) % 3)):
            error = refusal(data, mean=mean)
            assert error.verdict == "unbounded" and reason in str(error) and advice in str(error)
            assert error.witness.verify(data, mean) < 10 * np.finfo(kind).eps


def test_zero_block_with_full_rank_margins():
    Y = correlated(2, 20, 5, 5)
    Y[:, 2:, :3] = 0
    error = refusal(Y)
    assert error.verdict == "unbounded"
    assert "block of rows 2, 3 and 4 by columns 0, 1 and 2" in str(error)
    hidden = disguised(np.random.default_rng(0), Y)
    witness = refusal(hidden).witness
    assert witness.excess > 0
    assert np.abs(witness.rows.T @ hidden @ witness.columns).max() < 1e-12 * np.abs(hidden).max()


def test_six_by_three_with_two_samples_has_many_maximisers():
    Y = correlated(3, 2, 6, 3)
    error = refusal(Y, mean="zero")
    assert (error.verdict, error.diagnosis.dimension) == ("nonunique", 5)
    assert pickle.loads(pickle.dumps(error)).verdict == "nonunique"
    fit = kf.mle(Y, mean="zero", nonunique="any")
    assert fit.verdict == "nonunique" and fit.params.se.isna().all()
    other = np.diag([1.0, 5.0, 25.0])
    assert kf.profile_log_likelihood(Y, [None, other], mean="zero") == pytest.approx(fit.loglik)


@pytest.mark.parametrize("rows", [np.full(5, 1e-6), np.full(5, 1e6), np.logspace(-8, 8, 5)])
@pytest.mark.parametrize("options", [{}, {"structure": {2: "ar1"}}, {"df": 6}, {"shrinkage": 0.3}])
def test_units_only_rescale_the_estimate(rows, options):
    Y = correlated(4, 12, 5, 4) + 3
    plain, scaled = kf.mle(Y, **options), kf.mle(Y * rows[:, None], **options)
    cells = np.repeat(rows, 4)
    assert scaled.verdict == plain.verdict
    assert_allclose(dense(scaled) / np.outer(cells, cells), dense(plain), rtol=1e-6, atol=1e-6)
    assert scaled.loglik == pytest.approx(plain.loglik - 12 * np.log(cells).sum())


def test_a_long_axis_does_not_underflow_the_determinant():
    Y = correlated(5, 100, 400, 6) * 1e-4
    fit = kf.mle(Y)
    assert fit.loglik == pytest.approx(kf.log_likelihood(Y, fit.factors, fit.variance), rel=1e-11)


@pytest.mark.parametrize("size", [1e12, 1e20, 9.97e36])
@pytest.mark.parametrize("where", [(3,), (3, 1), (3, 1, 2), (slice(3), 0, 0)])
def test_a_fill_value_is_not_taken_for_a_degenerate_pattern(size, where):
    Y = correlated(8, 12, 4, 4)
    Y[where] = size
    for structure in (None, {2: "identity"}):
        found = kf.diagnose(Y, structure=structure)
        assert found.verdict in ("unique", "local") or "fill value" in str(found)
        assert found.verdict in ("unique", "local", "undecided")


def test_far_too_long_an_axis_is_answered_with_a_small_witness():
    Y = np.random.default_rng(0).standard_normal((4, 3000, 3))
    for options in ({}, {"structure": {2: "ar1"}}):
        error = refusal(Y, **options)
        assert "for any data" in str(error) and error.witness.rows.shape == (3000, 1)
        assert error.witness.verify(Y) < 1e-14


@pytest.mark.parametrize(
    ("size", "kind"), [((100_000, 8, 12), "f8"), ((1500, 40, 50), "f8"), ((2500, 40, 50), "f4")]
)
def test_large_samples_need_little_more_memory(size, kind):
    Y = np.random.default_rng(0).standard_normal(size, kind)
    kf.mle(Y[:5, :3, :3])
    tracemalloc.start()
    verdict = kf.mle(Y).verdict
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert verdict == "unique" and peak < 2 * Y.nbytes


@pytest.mark.parametrize("mean", ["free", "zero"])
def test_one_nan_is_missing_and_infinity_is_an_error(mean):
    Y = correlated(6, 30, 4, 3)
    Y[0, 1, 2] = np.nan
    fit = kf.mle(Y, mean=mean)
    assert (fit.verdict, fit.n_missing) == ("local", 1)
    for gap in (np.nan, 1.0):
        Y[0, 1, 2], Y[7, 3, 0] = gap, -np.inf
        with pytest.raises(kf.InputError, match=r"Y\[7, 3, 0\] is -inf"):
            kf.mle(Y, mean=mean)


GOOD = correlated(7, 9, 3, 2)


@pytest.mark.parametrize(
    ("Y", "options", "message"),
    [
        (GOOD[0], {}, r"Y\[None\]"),
        (GOOD[:0], {}, "empty"),
        (GOOD + 0j, {}, "real numbers"),
        ([[[1, 2]], [[1]]], {}, "differ in shape"),
        ("data.npy", {}, "real numbers"),
        (GOOD * 1e200, {}, "change the units"),
        (GOOD * 1e-200, {}, "change the units"),
        (np.broadcast_to(1.0, (2, 99_000, 2)), {}, "GB of memory"),
        (GOOD, {"mean": "row"}, "mean must be"),
        (GOOD, {"mean": GOOD[0]}, "subtract it"),
        (GOOD, {"mean": kf.Groups([1, 2])}, "2 samples"),
        (GOOD, {"mean": kf.Regression([np.nan] * 9)}, "Covariate 0"),
        (GOOD, {"mean": kf.ConstantAlong(0)}, "no axis 0"),
        (GOOD, {"structure": "ar1"}, "by axis"),
        (GOOD, {"structure": {1: "banded"}}, "one of"),
        (GOOD, {"shrinkage": 2}, "between 0 and 1"),
        (GOOD, {"df": -1}, "df"),
        (GOOD[..., None], {"df": 5}, "law for matrices"),
        (GOOD, {"method": "flipflop", "df": 5}, "Leave out"),
        (GOOD, {"nonunique": True}, "'raise' or 'any'"),
        (GOOD, {"max_iter": 0}, "max_iter"),
        (GOOD, {"sample": "id"}, "not one"),
    ],
)
def test_bad_input(Y, options, message):
    with pytest.raises(kf.InputError, match=message):
        kf.mle(Y, **options)


def test_input_is_never_changed_and_may_be_of_any_real_type_or_order():
    Y = np.random.default_rng(0).integers(0, 200, (15, 4, 3))
    expected = kf.mle(Y.astype(float)).loglik
    for view in (Y.astype(np.uint8), Y.tolist(), np.asfortranarray(Y, float), Y.astype(">f8")):
        assert kf.mle(view).loglik == pytest.approx(expected, rel=1e-12)
    gappy = np.where(Y[0, 0, 0] == Y, np.nan, Y)
    gappy.flags.writeable = False
    assert kf.mle(np.ma.masked_equal(Y, Y[0, 0, 0])).loglik == kf.mle(gappy).loglik
