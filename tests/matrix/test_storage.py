"""Masks and byte order, in each container and through each way into the MLE."""

import dask
import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matrix.planted import correlated
from numpy.testing import assert_allclose

import kronfit as kf
from kronfit.sklearn import KroneckerCovariance, KroneckerLDA, KroneckerQDA

Y = np.round(10 * correlated(0, 30, 3, 2))
GAPS = np.random.default_rng(1).random(Y.shape) < 0.04
MASKED = np.ma.masked_array(np.where(GAPS, -999, Y), GAPS)
GAPPY = MASKED.filled(np.nan)
ARM = np.arange(30) % 2
FIT = kf.mle(Y)
UNTUNED = {"shrinkage": None, "calibrate": False}


def undeclared(array):
    """A Dask array that does not know that its blocks are masked."""
    return da.from_delayed(dask.delayed(array), array.shape, array.dtype)


CONTAINERS = {
    "array": lambda a: a,
    "integers": lambda a: a.astype("i2"),
    "big-endian": lambda a: a.astype(">f8"),
    "list": list,
    "tuple of lists": lambda a: tuple(list(sample) for sample in a),
    "scalars": lambda a: [[list(row) for row in sample] for sample in a.astype(int)],
    "xarray": xr.DataArray,
    "list of xarray": lambda a: [xr.DataArray(sample) for sample in a],
    "dask": lambda a: da.from_array(a, chunks=(16, 2, -1)),
    "dask of integers": lambda a: undeclared(a.astype(">i4")),
    "list of dask": lambda a: [da.from_array(sample) for sample in a],
    "xarray of dask": lambda a: xr.DataArray(da.from_array(a, chunks=(16, -1, -1))),
    "xarray of undeclared dask": lambda a: xr.DataArray(undeclared(a)),
}
TAKE_GAPS = {
    "mle": lambda Y: kf.mle(Y).loglik,
    "diagnose": lambda Y: kf.diagnose(Y).loglik,
    "log_likelihood": lambda Y: kf.log_likelihood(Y, FIT.factors, FIT.variance, mean=FIT.mean),
    "logpdf": FIT.logpdf,
    "mahalanobis": FIT.mahalanobis,
    "impute": lambda Y: FIT.impute(Y).values,
    "covariance": lambda Y: KroneckerCovariance().fit_transform(Y),
    "lda": lambda Y: KroneckerLDA(**UNTUNED).fit(Y, ARM).predict_proba(Y),
    "qda": lambda Y: KroneckerQDA(**UNTUNED).fit(Y, ARM).predict_proba(Y),
    "matrix t": lambda Y: kf.log_likelihood(Y, FIT.factors, FIT.variance, mean=FIT.mean, df=5),
    "test_factor": lambda Y: kf.test_factor(Y, 1, simulations=19).statistic,
    "test_separability": lambda Y: kf.test_separability(Y, simulations=19).statistic,
}
REFUSE_GAPS = {
    "whiten": FIT.whiten,
    "core_shrinkage": lambda Y: kf.core_shrinkage(Y).weight,
    "profile": lambda Y: kf.profile_log_likelihood(Y, [None, FIT.factors[1]]),
}


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.parametrize("container", CONTAINERS)
def test_masked_entries_are_missing(container):
    data = CONTAINERS[container](MASKED)
    for name, answer in TAKE_GAPS.items():
        assert_allclose(answer(data), answer(GAPPY), rtol=1e-6, atol=1e-9, err_msg=name)
    for answer in REFUSE_GAPS.values():
        with pytest.raises(kf.InputError, match=r"missing|NaN"):
            answer(data)


def test_cross_validation_sees_the_mask_of_a_dask_array():
    fits = [kf.mle(data, shrinkage="cv") for data in (undeclared(MASKED), GAPPY)]
    assert_allclose(fits[0].cv, fits[1].cv)


def test_a_variable_of_an_open_netcdf_file(tmp_path):
    with netCDF4.Dataset(tmp_path / "y.nc", "w") as file:
        dims = [file.createDimension(name, m) for name, m in zip("sab", Y.shape, strict=True)]
        variable = file.createVariable("y", "f8", dims)
        variable[:] = MASKED
        assert kf.mle(variable).loglik == kf.mle(GAPPY).loglik


def test_a_masked_diagonal_is_left_out():
    matrix = np.random.default_rng(0).normal(size=(6, 6))
    masked = np.ma.masked_array(matrix, np.eye(6, dtype=bool))
    expected = kf.test_square(masked.filled(np.nan), simulations=19).statistic
    for data in (masked, list(masked), undeclared(masked)):
        assert kf.test_square(data, simulations=19).statistic == expected


@pytest.mark.parametrize("container", [lambda a: a, list])
def test_masked_groups_covariates_and_factors_are_refused(container):
    column = container(np.ma.masked_array(ARM, np.arange(30) == 4))
    matrix = container(np.ma.masked_equal(np.eye(3), 0))
    calls = [
        lambda: kf.mle(Y, mean=kf.Groups(column)),
        lambda: kf.mle(Y, mean=kf.Regression(column)),
        lambda: kf.mle(Y, mean=kf.Groups(ARM)).logpdf(Y, at=column),
        lambda: kf.mle(Y, mean=kf.Regression(ARM)).logpdf(Y, at=column),
        lambda: KroneckerLDA().fit(Y, column),
        lambda: kf.log_likelihood(Y, [matrix, np.eye(2)]),
        lambda: kf.test_factor(Y, 1, matrix),
        lambda: kf.Kronecker({"a": matrix}),
    ]
    for call in calls:
        with pytest.raises(kf.InputError, match=r"missing|masked|nan|finite"):
            call()


@pytest.mark.parametrize("dtype", [">f8", ">f4", ">i2"])
def test_big_endian_arrays(dtype):
    for name, answer in (TAKE_GAPS | REFUSE_GAPS).items():
        found, expected = answer(Y.astype(dtype)), answer(Y.astype(dtype[1:]))
        assert_allclose(found, expected, rtol=1e-6, atol=1e-6, err_msg=name)


def test_big_endian_and_masked_columns():
    s, a, b = np.indices(Y.shape).reshape(3, -1).astype(">i4")
    columns = {"s": s, "a": a, "b": b.astype(">f8"), "arm": ARM[s].astype(">i2")}
    names = {"sample": "s", "axes": ["a", "b"], "value": "y"}
    cube = xr.DataArray(
        GAPPY.astype(">f8"),
        {"a": np.arange(3, dtype=">i4"), "arm": ("s", ARM.astype(">i2"))},
        ["s", "a", "b"],
    )
    sources = [
        (pd.DataFrame({**columns, "y": GAPPY.ravel().astype(">f8")}), names),
        ({**columns, "y": MASKED.ravel().astype(">f8")}, names),
        (cube, {}),
    ]
    for mean in (kf.Groups, lambda arm: kf.Regression([arm] if isinstance(arm, str) else arm)):
        expected = kf.mle(GAPPY, mean=mean(ARM)).loglik
        assert kf.mle(GAPPY, mean=mean(ARM.astype(">i8"))).loglik == expected
        for data, how in sources:
            fit = kf.mle(data, mean=mean("arm"), **how)
            assert fit.loglik == pytest.approx(expected) and fit.factors[0].loc[2, 1] != 0
