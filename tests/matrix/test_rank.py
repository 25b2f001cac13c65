"""Dependence at the level of the data's rounding, and fits within the span."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matrix.planted import correlated, dense
from numpy.testing import assert_allclose
from scipy import signal

import kronfit as kf

RAW = 10 * correlated(0, 40, 6, 10)
REFERENCED = RAW - RAW.mean(axis=1, keepdims=True)
EXPORTS = {
    "exact": lambda Y: Y,
    "four decimals": lambda Y: Y.round(4),
    "whole numbers": lambda Y: Y.round(),
    "volts": lambda Y: Y.round(2) * 1e-6,
    "five digits": np.vectorize(lambda x: float(f"{x:.5g}")),
    "single": lambda Y: Y.round(2).astype(np.float32),
    "once single": lambda Y: Y.astype(np.float32).astype(float),
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_a_dependence_survives_its_export(export):
    data = export(REFERENCED)
    for options in ({}, {"structure": {2: "ar1"}}, {"df": 5}):
        with pytest.raises(kf.MLEError, match='rank="auto"') as caught:
            kf.mle(data, **options)
        assert caught.value.verdict == "unbounded"
    assert kf.mle(data, rank="auto").rank == (5, 10)
    assert kf.mle(export(RAW), rank="auto").rank == (6, 10)


def test_channels_that_were_on_a_grid_are_rounded_alike():
    data = (10 * np.random.default_rng(0).normal(size=(30, 64, 12))).round(2)
    data = (data - data.mean(axis=1, keepdims=True)).round(2)
    assert kf.diagnose(data).verdict == "unbounded"
    assert kf.mle(data, rank="auto").rank == (63, 12)


def test_real_eeg_referenced_and_filtered(shared):
    data = np.load(shared / "data/matrix/eeg_64x256.npy")
    data = data - data.mean(axis=1, keepdims=True)
    assert kf.diagnose(data.round(4)).verdict == "unbounded"
    data = signal.sosfiltfilt(signal.butter(4, 30, fs=256, output="sos"), data)
    for stored in (data, data.round(3), data.astype(np.float32)):
        channels, times = kf.mle(stored, rank="auto").rank
        assert channels == 63 and 60 < times < 150


def test_a_dependence_that_is_well_above_the_rounding_and_discrete_data_are_not_one():
    rng = np.random.default_rng(0)
    noisy = (REFERENCED + 1e-3 * rng.normal(size=RAW.shape)).round(4)
    for data in (noisy, rng.random(RAW.shape) < 0.05, rng.poisson(0.1, RAW.shape)):
        assert kf.diagnose(data).verdict == "unique"


@given(st.integers(0, 99), st.integers(1, 4), st.integers(1, 6), st.booleans())
def test_the_fit_is_that_of_the_sources(seed, rows, columns, units):
    rng = np.random.default_rng(seed)
    A, B = rng.normal(size=(5, rows)), rng.normal(size=(7, columns))
    A *= np.geomspace(1e-6, 1e6, 5)[:, None] if units else 1
    sources, mean = correlated(seed, 25, rows, columns), rng.normal(size=(5, 7)) * A[:, :1]
    data = A @ sources @ B.T + mean
    fit, expected = kf.mle(data, rank="auto"), kf.mle(sources)
    mixed = np.kron(A, B) @ dense(expected) @ np.kron(A, B).T
    sizes = np.sqrt(np.outer(mixed.diagonal(), mixed.diagonal()))
    assert fit.rank == (rows, columns) and fit.n_parameters == expected.n_parameters
    assert_allclose(dense(fit) / sizes, mixed / sizes, atol=1e-6)
    assert_allclose(fit.mean, data.mean(axis=0), rtol=1e-6)
    assert_allclose(fit.mahalanobis(data), expected.mahalanobis(sources), rtol=1e-5)
    assert fit.logpdf(data).sum() == pytest.approx(fit.loglik)


def test_filtered_data_and_a_flat_channel():
    filtered = np.fft.irfft(np.fft.rfft(REFERENCED)[..., :3], 10).round(3)
    data = np.concatenate([filtered, np.ones((40, 1, 10))], axis=1)
    fit = kf.mle(xr.DataArray(data, dims=["s", "channel", "time"]), rank="auto")
    assert fit.rank == (5, 5) and "of rank 5" in fit.summary()
    assert fit.whiten(data).shape == (40, 5, 5)
    draws = fit.sample(5).to_numpy()
    assert_allclose(draws.sum(axis=1), 1, atol=0.01)
    pairs = fit.correlations("channel")
    assert (pairs.se > 0).equals(pairs.second != 6)
    with pytest.raises(kf.InputError, match="rank 5 of 7"):
        fit.correlations("channel", partial=True)


def test_errors_do_not_depend_on_which_level_is_left_out():
    fit, turned = kf.mle(REFERENCED, rank="auto"), kf.mle(REFERENCED[:, ::-1], rank="auto")
    assert_allclose(fit.params.se[1:7], turned.params.se[6:0:-1], rtol=1e-6)
    assert_allclose(fit.mean_se, turned.mean_se[::-1])


def test_gaps_and_rounding_together():
    data = REFERENCED.round(3)
    data[:6, :, 0][np.eye(6, dtype=bool)] = np.nan
    assert kf.diagnose(data).verdict == "unbounded"
    fit = kf.mle(data, rank="auto")
    assert_allclose(dense(fit), dense(kf.mle(REFERENCED, rank="auto")), atol=0.02 * fit.variance)
    assert_allclose(fit.mean.sum(axis=0), 0, atol=0.01)


def test_too_few_samples_are_not_taken_for_a_low_rank():
    with pytest.raises(kf.MLEError, match="more samples"):
        kf.mle(correlated(0, 3, 3, 20), rank="auto")


def follow(advice, data):
    """Fit with each option that the advice spells out."""
    for line in advice:
        if "=" in line and "need n" not in line:
            option = line.removeprefix("a structured factor, such as ").split(", to ")[0]
            yield kf.mle(data, **eval(f"dict({option.split(', a pen')[0].split(', if ')[0]})"))


@pytest.mark.parametrize(
    ("data", "dims", "suggested"),
    [
        (REFERENCED, "s channel time", None),
        (correlated(0, 3, 20, 4), "s channel time", '{"channel": "cs"}'),
        (correlated(0, 3, 4, 20), "s channel time", '{"time": "ar1"}'),
        (correlated(0, 2, 9, 7), "s channel time", '{"channel": "cs", "time": "ar1"}'),
        (correlated(0, 3, 6, 3), "s gene tissue", '{"gene": "cs"}'),
    ],
)
def test_advice_suits_the_axis_and_works(data, dims, suggested):
    coords = {name: np.arange(m) for name, m in zip(dims.split(), data.shape, strict=True)}
    found = kf.diagnose(data := xr.DataArray(data, coords))
    assert (suggested in str(found)) if suggested else "structure" not in str(found)
    assert len([fit.loglik for fit in follow(found.advice, data)]) >= 2
