"""Each way of conditioning on what is observed, against dense algebra."""

import numpy as np
import pytest
from matrix.planted import correlated, dense, dense_loglik
from numpy.testing import assert_allclose

import kronfit as kf
from kronfit.matrix.general import missing


@pytest.mark.parametrize("shape", [(9, 14), (4, 5, 7)])
@pytest.mark.parametrize("workers", [1, 3])
def test_the_e_step_for_few_gaps_whole_rows_a_grid_and_many_scattered(shape, workers, monkeypatch):
    monkeypatch.setattr(missing, "workers_for", lambda order: workers)
    rng = np.random.default_rng(0)
    data = rng.normal(size=(7, *shape))
    data[0, 0, 1] = data[1, [0, 2, 3]] = data[2, [0, 2, 3]] = data[3, 1:, ..., 1:] = np.nan
    data[4:6, rng.random(shape) < 0.5] = np.nan
    whiteners = [
        np.tril(rng.normal(size=(m, m)) / 4, -1) + np.diag(rng.random(m) + 1) for m in shape
    ]
    W, flat = whiteners[0], data.reshape(7, -1)
    for other in whiteners[1:]:
        W = np.kron(W, other)
    filled, precision, added = flat.copy(), W.T @ W, 0
    logdets, variances, scatters = missing.complete(filled, whiteners)
    for i, gap in enumerate(np.isnan(flat)):
        covariance = np.linalg.inv(precision[gap][:, gap])
        assert_allclose(filled[i, gap], -covariance @ precision[gap][:, ~gap] @ flat[i, ~gap])
        assert_allclose(variances[i, gap], covariance.diagonal())
        assert logdets[i] == pytest.approx(-np.linalg.slogdet(covariance)[1])
        added = added + W[:, gap] @ covariance @ W[:, gap].T
    for k, scatter in enumerate(scatters):
        grid = np.moveaxis(added.reshape(shape * 2), (k, len(shape) + k), (0, 1))
        side = len(W) // shape[k]
        assert_allclose(scatter, grid.reshape(*scatter.shape, side, side).trace(0, 2, 3), atol=1e-9)


@pytest.mark.parametrize("grouped", [False, True])
def test_cells_that_no_sample_has(grouped):
    data, arm = correlated(6, 40, 4, 4), np.arange(40) % 2
    data[:, range(4), range(4)] = np.nan
    data[::2, 0, 1] = np.nan
    fit, at = kf.mle(data, mean=kf.Groups(arm) if grouped else "free"), arm if grouped else None
    means = fit.mean[arm] if grouped else fit.mean
    assert np.isnan(fit.mean).sum() == (9 if grouped else 4) and fit.verdict == "local"
    assert (np.isnan(fit.mean) == np.isnan(fit.mean_se)).all()
    assert fit.mean_parameters == np.isfinite(fit.mean).sum()
    assert fit.loglik == pytest.approx(dense_loglik(data, means, dense(fit)))
    assert fit.logpdf(data, at=at).sum() == pytest.approx(fit.loglik)
    assert np.isnan(fit.impute(data, at=at).values[:, 0, 0]).all()


@pytest.mark.parametrize("shape", [(3, 4), (4, 3)])
def test_the_matrix_t_with_a_gap_is_near_its_integral(shape):
    fit, errors = kf.mle(correlated(0, 20, *shape), df=5), []
    grid = fit.mean[1, 2] + fit.variance**0.5 * np.sinh(np.linspace(-6, 6, 401))
    for sample in fit.sample(40):
        filled = np.tile(sample, (len(grid) + 1, 1, 1))
        filled[:, 1, 2] = [*grid, np.nan]
        densities = np.exp(fit.logpdf(filled) + 30)
        errors.append(np.log(densities[-1] / np.trapezoid(densities[:-1], grid)))
    assert abs(np.mean(errors)) < 0.04 and np.std(errors) < 0.15


def test_the_matrix_t_with_gaps_recovers_the_truth():
    truth = kf.mle(correlated(0, 20, 3, 4), df=5)
    data = truth.sample(300)
    whole = kf.mle(data, df=5)
    data[np.random.default_rng(0).random(data.shape) < 0.05] = np.nan
    fit = kf.mle(data, df=5)
    assert_allclose(dense(fit), dense(whole), atol=0.08 * whole.variance)
    assert "approximate" in fit.summary() and fit.params.se.gt(0).all()
