import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from matrix.planted import correlated, dense
from numpy.testing import assert_allclose

import kronfit as kf
from kronfit.matrix.results.state import from_state, to_state

Y = correlated(0, 20, 3, 4)
COLUMNS = {"sample": "id", "axes": ["organ", "day"], "value": "y"}
CUBE = xr.DataArray(
    Y, {"id": range(20), "organ": ["gut", "liver", "lung"], "day": [1, 2, 3, 6]}, name="y"
).assign_coords(arm=("id", ["a", "b"] * 10), age=("id", np.arange(20.0) ** 2))
TABLE = CUBE.to_dataframe().reset_index().sample(frac=1, random_state=0)


@pytest.mark.parametrize("table", [TABLE, pl.DataFrame(TABLE.to_dict("list"))])
def test_long_tables_in_any_row_order(table):
    fit = kf.mle(table, **COLUMNS)
    assert_allclose(dense(fit), dense(kf.mle(Y)))
    assert fit.factors[0].index.tolist() == ["gut", "liver", "lung"]
    assert fit.mean.loc["liver", 6] == pytest.approx(Y[:, 1, 3].mean())
    assert fit.covariance.axes == ("organ", "day")
    named = [kf.Groups("arm"), kf.Regression(["age"])]
    given = [kf.Groups(CUBE.arm.values), kf.Regression(CUBE.age.values)]
    for a, b, at in zip(named, given, ["arm", None], strict=True):
        fit = kf.mle(table, mean=a, **COLUMNS)
        assert fit.loglik == pytest.approx(kf.mle(Y, mean=b).loglik)
        assert fit.logpdf(table, at=at, sample="id", value="y").sum() == pytest.approx(fit.loglik)
        with pytest.raises(kf.InputError, match="no order of their own"):
            kf.mle(table, mean=b, **COLUMNS)


def test_absent_rows_are_missing_and_bad_tables_are_refused():
    assert kf.mle(TABLE[2:], **COLUMNS).n_missing == 2
    bad = {
        "several rows for id=": pd.concat([TABLE, TABLE[:1]]),
        "no column 'y'": TABLE.drop(columns="y"),
        "'y' has 'a' in rows .* not a number": TABLE.assign(y="a"),
        "must hold numbers": TABLE.assign(y=pd.Timestamp("2020")),
        "'day' is empty": TABLE.assign(day=TABLE.day.where(TABLE.day > 1)),
        "no rows": TABLE[:0],
    }
    for message, table in bad.items():
        with pytest.raises(kf.InputError, match=message):
            kf.mle(table, **COLUMNS)


def test_xarray_in_and_out_matched_by_label():
    fit = kf.mle(CUBE.transpose("day", "id", "organ"), sample="id", axes=["organ", "day"])
    xr.testing.assert_allclose(fit.mean, CUBE.mean("id"))
    turned = CUBE.isel(organ=[2, 0, 1]).transpose("id", "day", "organ")
    assert_allclose(fit.whiten(turned), kf.mle(Y).whiten(Y))
    assert fit.mahalanobis(turned).index.name == "id"
    assert fit.impute(CUBE.sel(day=[1, 6])).variances.sel(day=2).min() > 0
    with pytest.raises(kf.InputError, match="include 9"):
        fit.whiten(CUBE.assign_coords(day=[1, 2, 3, 9]))
    copied = CUBE.copy()
    copied[:, 2] = copied[:, 0]
    assert "organ levels gut and lung" in str(kf.diagnose(copied))


@pytest.mark.parametrize(
    "days",
    [
        [1, 2, 3, 11],
        ["t1", "t2", "t3", "t11"],
        pd.to_datetime(["2020-01-31", "2020-02-29", "2020-03-31", "2020-11-30"]),
        pd.to_datetime("2020-01-01") + pd.to_timedelta([7, 14, 21, 77], "D"),
    ],
)
def test_ar1_lags_come_from_the_labels(days):
    table = TABLE.assign(day=TABLE.day.map(dict(zip([1, 2, 3, 6], days, strict=True))))
    fit = kf.mle(table, structure={"day": "ar1"}, **COLUMNS)
    assert_allclose(fit.factors[1].iloc[0], fit.rho[1] ** np.array([0, 1, 2, 10]), atol=1e-14)


def test_ar1_needs_an_order():
    with pytest.raises(kf.InputError, match="order of 'organ'"):
        kf.mle(TABLE, structure={"organ": "ar1"}, **COLUMNS)
    order = pd.Categorical(TABLE.organ, ["liver", "gut", "lung"], ordered=True)
    fit = kf.mle(TABLE.assign(organ=order), structure={"organ": "ar1"}, **COLUMNS)
    assert fit.loglik == pytest.approx(kf.mle(Y[:, [1, 0, 2]], structure={1: "ar1"}).loglik)


def test_whitening_distances_draws_and_criteria():
    fit = kf.mle(Y)
    R = (Y - fit.mean).reshape(20, -1)
    Z = np.linalg.solve(np.linalg.cholesky(dense(fit)), R.T).T
    assert_allclose(fit.whiten(Y).reshape(20, -1), Z, atol=1e-10)
    assert_allclose(fit.mahalanobis(Y), np.linalg.norm(Z, axis=1))
    draws = fit.sample(20_000)
    assert_allclose(np.cov(fit.whiten(draws).reshape(-1, 12).T), np.eye(12), atol=0.04)
    assert_allclose(fit.sample(3), draws[:3])
    assert fit.n_parameters == 12 + 6 + 10 - 1
    assert fit.aic == pytest.approx(54 - 2 * fit.loglik)
    penalty = np.dot([12, 5, 9, 1], np.log([20, 20 * 4, 20 * 3, 20 * 12]))
    assert fit.bic == pytest.approx(penalty - 2 * fit.loglik)


@pytest.mark.parametrize(
    ("options", "gaps"),
    [
        ({}, 0),
        ({"structure": ["diagonal", "ar1"]}, 0),
        ({"structure": {1: "cs"}}, 0.1),
        ({"df": 5}, 0),
    ],
)
def test_standard_errors_match_the_spread_of_refits(options, gaps):
    truth, rng = kf.mle(Y.cumsum(axis=2), **options), np.random.default_rng(0)

    def table(fit):
        both = pd.concat([fit.params, fit.correlations(1), fit.correlations(2)])
        return both[["estimate", "se", "lower", "upper"]].to_numpy()

    tables = []
    for _ in range(80):
        draws = truth.sample(80, rng=rng)
        draws[rng.random(draws.shape) < gaps] = np.nan
        tables.append(table(kf.mle(draws, **options)))
    estimate, se, lower, upper = np.transpose(tables, (2, 0, 1))
    true, free = table(truth)[:, 0], se[0] > 0
    ratios = se.mean(axis=0)[free] / estimate.std(axis=0)[free]
    assert ratios.min() > 0.75 and ratios.max() < 1.45 and 0.9 < np.median(ratios) < 1.15
    assert 0.92 < ((lower < true) & (true < upper))[:, free].mean() < 0.985


def test_the_interval_for_the_variance_allows_for_the_divisor():
    fit = kf.mle(np.random.default_rng(0).standard_normal((6, 40, 40)), structure=["identity"] * 2)
    row = fit.params
    assert row.lower[0] == row.estimate[0] < 0.87 < 1 < row.upper[0]
    assert f"Corrected, it is {fit.variance * 6 / 5:.5g}" in fit.summary()


FITS = [
    lambda: kf.mle(Y, mean="zero"),
    lambda: kf.mle(TABLE[3:], mean=kf.Groups("arm"), structure={"day": "ar1"}, **COLUMNS),
    lambda: kf.mle(CUBE.assign_coords(day=pd.date_range("2020", periods=4)), df="estimate"),
    lambda: kf.mle(Y, shrinkage="cv", mean=kf.Regression(np.arange(20))),
    lambda: kf.mle(Y, df=1.5),
    lambda: kf.mle(CUBE - CUBE.mean("organ"), rank="auto", robust=True),
    lambda: kf.mle(CUBE, sparse={"day": 0.1}, mean="additive"),
    lambda: kf.mle(CUBE, structure=[np.eye(3) + 1, kf.Structure("exponential", nugget=True)]),
    lambda: kf.mle(CUBE.where((CUBE.day > 1) | (CUBE.organ != "gut")), structure={2: "toeplitz"}),
]


@pytest.mark.parametrize("make", FITS)
def test_state_round_trip_and_json(make):
    fit = make()
    state, arrays = to_state(fit)
    again = from_state(json.loads(json.dumps(state, allow_nan=False)), arrays)
    assert not any(array.dtype.hasobject for array in arrays.values())
    assert again.summary() == fit.summary() and str(fit.verdict) in fit.summary()
    assert json.dumps(again.to_dict(), allow_nan=False) == json.dumps(fit.to_dict())
    assert again.correlations(2, partial=True).equals(fit.correlations(2, partial=True))
    assert_allclose(again.mean_se, fit.mean_se)


def test_a_damaged_state_is_refused_or_usable():
    state, arrays = to_state(FITS[1]())
    damaged = [({**state, key: bad}, arrays) for key in state for bad in (None, "x", -1, [1], {})]
    for key, array in arrays.items():
        damaged += [(state, {**arrays, key: bad}) for bad in (array[:-1], array[None], np.ones(()))]
    refused = 0
    for pair in damaged:
        try:
            fit = from_state(*pair)
        except kf.InputError:
            refused += 1
        else:
            assert fit.summary() and fit.to_dict()
    assert refused > 0.85 * len(damaged)
