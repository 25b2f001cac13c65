"""Times and labels of the MLE. Release 0.1.0 wrote the files in version1/, once and for all."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import kronfit as kf

VERSION1 = Path(__file__).parent / "version1"
AR1 = {"structure": {"time": "ar1"}}
COLUMNS = {"sample": "s", "axes": ["c", "time"], "value": "y"}
K = np.arange(12)
STARTS = pd.date_range("2019-01-01", periods=13, freq="MS")
MID_MONTHS = STARTS[:-1] + (STARTS[1:] - STARTS[:-1]) / 2


def series(labels, rho=0.5, times=K):
    root = np.linalg.cholesky(rho ** np.abs(np.subtract.outer(times, times)))
    values = np.random.default_rng(0).normal(size=(40, 2, len(times))) @ root.T
    return xr.DataArray(values, {"time": labels}, ["s", "c", "time"], name="y")


def long(cube):
    index = pd.MultiIndex.from_product([cube.get_index(d) for d in cube.dims], names=cube.dims)
    return pd.DataFrame({"y": cube.values.ravel()}, index).reset_index()


def model_dates(start, freq, calendar):
    return xr.date_range(start, periods=12, freq=freq, calendar=calendar, use_cftime=True)


EVEN = [
    (K, "unit"),
    (K / 1000, "0.001 units"),
    ((K / 1000).astype("f4"), "0.001 units"),
    (4 * K + 1, "4 units"),
    (2000 + K / 12, "0.0833333 units"),
    (10**9 * K, "1e+09 units"),
    (MID_MONTHS, "month"),
    (pd.period_range("2019Q1", periods=12, freq="Q"), "quarter"),
    (pd.date_range("2019", periods=12, freq="6h"), "6 hours"),
    (pd.date_range("2019", periods=12, freq="ms"), "0.001 seconds"),
    (pd.date_range("2021-10-30 20:00", periods=12, freq="h", tz="Europe/Paris"), "hour"),
    (pd.date_range("2021-03-22", periods=12, freq="D", tz="Europe/Paris"), "day"),
    (pd.to_timedelta(K, "min"), "minute"),
    (model_dates("2001-02-24", "D", "360_day"), "day"),
    (model_dates("2001-01-01", "MS", "noleap"), "month"),
    ([int(f"{day:%Y%m%d}") for day in pd.date_range("2020-02-24", periods=12)], "day"),
    ([f"{day:%G-W%V}" for day in pd.date_range("2020-11-30", periods=12, freq="7D")], "ISO week"),
    ([f"wave {k}" for k in K], "step"),
    ([f"{2 * k}h" for k in K], "2 steps"),
]


@pytest.mark.parametrize("rho", [0.95, -0.5])
@pytest.mark.parametrize(("labels", "step"), EVEN)
def test_evenly_spaced_labels_give_one_fit(labels, step, rho, tmp_path):
    cube = series(labels, rho)
    expected = kf.mle(cube.values, structure={2: "ar1"})
    fit = kf.mle(cube, **AR1)
    fit.save(tmp_path / "fit")
    for found in (fit, kf.load(tmp_path / "fit")):
        assert found.loglik == pytest.approx(expected.loglik, abs=1e-8)
        assert_allclose(found.params.iloc[-1, 2:].tolist(), expected.params.iloc[-1, 2:].tolist())
        assert f"rho {expected.rho[1]:.4g} per {step}\n" in found.summary()
        assert found.logpdf(cube[:, :, ::-1]).sum() == pytest.approx(fit.loglik)
        assert json.loads(json.dumps(found.to_dict()))["steps"] == [None, step]
        assert found.covariance.sizes == (2, 12) and len(found.mean.time) == 12


@pytest.mark.parametrize(("labels", "step"), EVEN)
def test_tables_and_tests_read_the_same_times(labels, step):
    cube = series(labels, -0.5)
    fit = kf.mle(long(cube).sample(frac=1, random_state=0), **AR1, **COLUMNS)
    assert fit.loglik == pytest.approx(kf.mle(cube.values, structure={2: "ar1"}).loglik)
    assert fit.steps == (None, step)
    found, expected = (kf.test_factor(Y, 2, "ar1", method="chi2") for Y in (cube, cube.values))
    assert found.statistic == pytest.approx(expected.statistic)


UNEVEN = np.array([0, 2, 4, 5, 7, 11])


@pytest.mark.parametrize("unit", [1e-6, 0.25, 7, 86400])
def test_uneven_labels_give_one_fit_in_any_unit(unit):
    fit, expected = (kf.mle(series(u * UNEVEN, -0.6, UNEVEN), **AR1) for u in (unit, 1))
    assert fit.rho[1] == pytest.approx(expected.rho[1]) and fit.rho[1] < -0.5


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
def test_times_with_no_common_step(unit):
    times = np.sqrt([0, 2, 7, 19, 31, 73])
    fit, expected = (kf.mle(series(u * times, 0.7, times), **AR1) for u in (unit, 1))
    assert_allclose(fit.factors[1], expected.factors[1], atol=1e-6)
    assert expected.steps[1] == "unit" and expected.rho[1] == pytest.approx(0.7, abs=0.06)


@pytest.mark.parametrize(
    "labels",
    [
        MID_MONTHS[UNEVEN],
        [f"{day:%b %Y}" for day in STARTS[UNEVEN]],
        [f"{2000 + k}/{k + 1:02}" for k in UNEVEN],
        pd.date_range("2021-03-27 22:00", periods=12, freq="h", tz="Europe/Paris")[UNEVEN],
        pd.Categorical.from_codes(UNEVEN, list("zyxwvutsrqpo"), ordered=True),
    ],
)
def test_the_mle_and_the_glmm_see_the_same_lags(labels):
    table = long(series(UNEVEN, 0.7, UNEVEN))
    named = table.assign(time=pd.Series(labels).array.take(np.searchsorted(UNEVEN, table.time)))
    fits = [kf.mle(data, **AR1, **COLUMNS) for data in (named, table)]
    assert fits[0].rho[1] == pytest.approx(fits[1].rho[1])
    glmms = [kf.glmm("y ~ iid(s):iid(c):ar1(time)", data) for data in (named, table)]
    assert_allclose(glmms[0].params.estimate, glmms[1].params.estimate, rtol=1e-4, atol=1e-6)


def test_times_keep_their_zone_and_are_matched_as_instants():
    hours = pd.date_range("2021-10-30 20:00", periods=12, freq="h", tz="Europe/Paris")
    table = long(series(hours))
    elsewhere = table.assign(time=table.time.dt.tz_convert("Asia/Tokyo"))
    arrow = table.convert_dtypes(dtype_backend="pyarrow")
    for data in (table, arrow, pl.from_pandas(table)):
        fit = kf.mle(data, **COLUMNS)
        assert fit.factors[1].index.equals(hours.rename("time"))
        assert fit.logpdf(elsewhere, sample="s", value="y").sum() == pytest.approx(fit.loglik)


def test_labels_that_differ_only_in_storage_are_matched():
    cube, arm = series(STARTS[:12]).assign_coords(c=[7, 10]), np.arange(40) % 2
    fit = kf.mle(cube, mean=kf.Groups(arm))
    stored = cube.assign_coords(c=["07", "10"], time=STARTS[:12].strftime("%Y-%m-%d"))
    assert fit.logpdf(stored, at=arm.astype(str)).sum() == pytest.approx(fit.loglik)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([202050, 202051, 202052, 202101, 202102, 202103], "'time' holds times packed"),
        (["2020-01", "2020-02", "2020-03", "2020-04", "2020-05", "soon"], "order of 'time'"),
        (["1", "01", "2", "3", "4", "5"], "distinct, finite values of 'time'"),
        ([1, 2, 3, 4, 5, np.inf], "distinct, finite values of 'time'"),
    ],
)
def test_labels_that_are_not_times_are_refused(labels, message):
    with pytest.raises(kf.InputError, match=message):
        kf.mle(long(series(labels, times=K[:6])), **AR1, **COLUMNS)


def test_stacked_dimensions_are_labelled_as_text():
    cube = xr.DataArray(series(K).values.reshape(40, 2, 3, 4), dims=list("sabc"))
    fit = kf.mle(cube.stack(cell=["a", "b"]))
    assert fit.labels[1][-1] == "(1, 2)"


def test_other_text_in_an_array_counts_by_position():
    fit = kf.mle(series(list("zyxwvutsrqpo")), **AR1)
    assert fit.rho[1] == kf.mle(series(K), **AR1).rho[1] and fit.steps[1] == "level"


OLD_LABELS = {
    "bare": None,
    "numbers": [0, 4, 8, 16, 20, 24],
    "packed": [202010, 202011, 202012, 202101, 202102, 202103],
    "month_ends": pd.date_range("2020-01-31", periods=6, freq="2ME"),
    "mid_months": MID_MONTHS[:6],
    "zoned": pd.date_range("2021-03-27 18:00", periods=6, freq="3h", tz="Europe/Paris"),
    "calendar": xr.date_range("2001-02-27", periods=7, calendar="360_day", use_cftime=True).delete(
        4
    ),
    "durations": pd.to_timedelta([0, 10, 20, 40, 50, 60], "min"),
    "doses": ["2mg", "4mg", "6mg", "10mg", "12mg", "14mg"],
    "text": ["2020-01", "2020-02", "2020-04", "2020-05", "2020-06", "2020-09"],
}


def old_samples(name):
    values = np.sin(np.arange(144.0) ** 2).reshape(12, 2, 6).cumsum(axis=2)
    labels = {} if OLD_LABELS[name] is None else {"time": OLD_LABELS[name]}
    return xr.DataArray(values, labels, ["s", "c", "time"])


def old_answers(fit, data):
    rho = fit.params.iloc[-1][["estimate", "se", "lower", "upper"]]
    return [*rho, *fit.correlations("time").se[:5], fit.logpdf(data[:, :, ::-1]).sum()]


@pytest.mark.parametrize("name", OLD_LABELS)
def test_fits_saved_in_format_1_give_their_old_answers(name, tmp_path):
    expected = json.loads((VERSION1 / "answers.json").read_text())[name]
    fit = kf.load(VERSION1 / f"{name}.fit")
    fit.save(tmp_path / "again")
    for found in (fit, kf.load(tmp_path / "again")):
        assert_allclose(old_answers(found, old_samples(name)), expected, rtol=1e-8)
        assert f" per {fit.steps[1]}\n" in found.summary()


def test_a_table_with_zones_still_finds_its_fit_in_format_1(tmp_path):
    fit, table = kf.load(VERSION1 / "zoned_table.fit"), long(old_samples("zoned").rename("y"))
    fit.save(tmp_path / "again")
    for found in (fit, kf.load(tmp_path / "again")):
        assert found.logpdf(table, sample="s", value="y").sum() == pytest.approx(fit.loglik)
