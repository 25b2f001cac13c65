"""Kernels, Toeplitz and known factors, additive means, graphs, and the robust fit."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis_tests.oracle import ar1
from matrix.planted import correlated, dense, dense_loglik, drawn
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.covariance import graphical_lasso

import kronfit as kf
from kronfit import kernels

XY = np.random.default_rng(0).random((7, 2))
CHAIN, STEPS = np.eye(7, k=1) + np.eye(7, k=-1), np.arange(7)
TRUTH = 0.7 * kernels.Matern(range=0.5).matrix(XY) + 0.3 * np.eye(7)
Y = drawn(np.random.default_rng(1), 40, ar1(0.5, 3), 0.5 * TRUTH + 0.5 * ar1(0.8, 7))


def with_nugget(matrix, x):
    return (1 - expit(x)) * matrix + expit(x) * matrix.diagonal().mean() * np.eye(7)


STRUCTURES = {
    "exponential": ("exponential", 1, lambda x: ar1(np.exp(-np.exp(-x[0])), 7)),
    "matern": (
        kf.Structure(kernels.Matern(2.5), XY, nugget=True),
        2,
        lambda x: with_nugget(kernels.Matern(2.5, range=np.exp(x[0])).matrix(XY), x[1]),
    ),
    "fixed": (
        kf.Structure(kernels.AR1(rho=0.9), nugget=True),
        1,
        lambda x: with_nugget(ar1(0.9, 7), x[0]),
    ),
    "periodic": (
        kf.Structure(kernels.Periodic(12), nugget=True),
        2,
        lambda x: with_nugget(kernels.Periodic(12, length=np.exp(x[0])).matrix(STEPS), x[1]),
    ),
    "leroux": (kernels.Leroux(CHAIN), 1, lambda x: kernels.Leroux(CHAIN, mix=expit(x[0])).matrix()),
    "walk": (
        kf.Structure("rw1", nugget=True),
        1,
        lambda x: with_nugget(kernels.RW1().matrix(STEPS), x[0]),
    ),
    "known": (TRUTH, 0, lambda x: TRUTH),
    "toeplitz": ("toeplitz", 6, lambda x: toeplitz(np.r_[1, 0.3 + x / 10])),
}


@pytest.mark.parametrize(("structure", "count", "matrix"), STRUCTURES.values(), ids=STRUCTURES)
def test_no_general_optimiser_does_better(structure, count, matrix):
    fit = kf.mle(Y, structure={2: structure})

    def loss(x):
        return -kf.profile_log_likelihood(Y, [None, matrix(x)]) / Y.size

    best = minimize(loss, np.zeros(count), method="SLSQP", tol=1e-13).fun if count else loss([])
    assert -1e-7 < fit.loglik + best * Y.size < 1e-4
    assert fit.loglik == pytest.approx(dense_loglik(Y, fit.mean, dense(fit)))
    assert fit.n_parameters == 21 + 6 + count and (fit.params.term == "column").sum() == count
    assert not (fit.params.lower > fit.params.estimate).any()


def test_a_kernels_intervals_cover_the_truth():
    rng, structure = np.random.default_rng(0), {1: kf.Structure("matern", XY, nugget=True)}
    rows = [
        kf.mle(drawn(rng, 60, TRUTH, ar1(0.5, 4)), structure=structure).params for _ in range(50)
    ]
    for i, truth in enumerate([1.0, 0.5, 0.3]):
        assert np.mean([row.lower[i] < truth < row.upper[i] for row in rows]) > 0.85


def test_a_nugget_may_rest_at_zero():
    data = drawn(np.random.default_rng(0), 40, ar1(0.5, 3), kernels.Matern(range=2).matrix(STEPS))
    fit = kf.mle(data, structure={2: kf.Structure("exponential", nugget=True)})
    assert fit.loglik == pytest.approx(kf.mle(data, structure={2: "exponential"}).loglik, abs=1e-3)
    assert "nugget of 'column' is at its bound" in fit.summary()
    assert fit.params.se.isna().tolist()[-2:] == [False, True]


def test_coordinates_and_matrices_are_matched_by_label_and_lags_come_from_labels():
    sites, order = list("abcdefg"), [3, 1, 6, 0, 2, 5, 4]
    cube = xr.DataArray(Y, {"site": sites}, ["s", "gene", "site"])
    places, known = pd.DataFrame(XY, sites).iloc[order], pd.DataFrame(TRUTH, sites, sites)
    pairs = [(kf.Structure("matern", places), kf.Structure("matern", XY))]
    for labelled, plain in [*pairs, (known.iloc[order, order], TRUTH)]:
        expected = kf.mle(Y, structure={2: plain}).loglik
        assert kf.mle(cube, structure={"site": labelled}).loglik == pytest.approx(expected)
    with pytest.raises(kf.InputError, match="lack site e"):
        kf.mle(cube, structure={"site": kf.Structure("matern", places[:-1])})
    days = cube[:, :, :4].assign_coords(site=[0, 2, 4, 10])
    fit = kf.mle(days, structure={"site": "toeplitz"})
    factor = fit.factors[1].to_numpy()
    assert factor[0, 1] == pytest.approx(factor[1, 2]) and fit.params.parameter.iloc[-1] == "rho[5]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": {2: "rw1"}}, "Give it a nugget"),
        ({"structure": {2: np.eye(3)}}, "has 3 rows"),
        ({"structure": {1: kernels.Leroux(CHAIN)}}, "given 7 levels"),
        ({"structure": {2: kf.Structure("diagonal", nugget=True)}}, "no nugget"),
        ({"structure": {2: kf.Structure("matern", XY[1:])}}, "need 7 rows"),
        ({"structure": {2: kf.Structure("toeplitz", XY[:, 0])}}, "whole steps"),
        ({"sparse": "ebic"}, "by axis"),
        ({"sparse": {1: -1}}, "above 0"),
        ({"sparse": {1: 0.1}, "structure": {1: "cs"}}, "no structure"),
        ({"robust": "yes"}, "True or False"),
        ({"robust": True, "mean": kf.Groups(np.arange(40) % 35)}, "needs 45 samples"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(kf.InputError, match=message):
        kf.mle(Y, **options)


@pytest.mark.parametrize(("size", "gaps"), [((20, 3, 4), 0), ((20, 3, 4), 0.1), ((9, 2, 3, 4), 0)])
def test_an_additive_mean_is_generalised_least_squares(size, gaps):
    data = correlated(0, *size) + 3
    data[np.random.default_rng(0).random(size) < gaps] = np.nan
    fit = kf.mle(data, mean="additive")
    X = np.hstack(
        [np.eye(m)[i.ravel()] for m, i in zip(size[1:], np.indices(size[1:]), strict=True)]
    )
    left, right, covariance = 0, 0, dense(fit)
    for y in data.reshape(len(data), -1):
        seen = ~np.isnan(y)
        weighted = np.linalg.solve(covariance[seen][:, seen], X[seen]).T
        left, right = left + weighted @ X[seen], right + weighted @ y[seen]
    assert_allclose(fit.mean.ravel(), X @ np.linalg.pinv(left, 1e-10) @ right, rtol=1e-6)
    assert fit.mean_parameters == np.linalg.matrix_rank(X)


def banded(m):
    return np.linalg.inv(np.eye(m) + 0.4 * (np.eye(m, k=1) + np.eye(m, k=-1)))


@pytest.mark.parametrize(("df", "gaps"), [(None, 0), (5, 0), (None, 0.05)])
def test_the_chosen_graphs_are_the_true_ones_in_any_units(df, gaps):
    rng = np.random.default_rng(0)
    data = drawn(rng, 60, banded(10), ar1(0.8, 7), df=df) * np.geomspace(1e-3, 1e3, 7)
    data[rng.random(data.shape) < gaps] = np.nan
    fit = kf.mle(data, sparse={1: "ebic", 2: "ebic"})
    for axis, m in ((1, 10), (2, 7)):
        graph = fit.graph(axis)
        assert graph["first"].tolist() == list(range(m - 1)) == (graph.second - 1).tolist()
    assert_allclose(fit.graph(1).partial_correlation, -0.4, atol=0.15)
    assert fit.verdict == "penalised" and np.isnan(fit.aic)
    assert fit.loglik == pytest.approx(fit.logpdf(data).sum())


def test_white_noise_has_no_edges_and_a_graph_exists_where_no_mle_does():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(10, 20, 8, 5))
    assert sum(len(kf.mle(data, sparse={1: "ebic"}).graph(1)) for data in noise) <= 3
    few = drawn(rng, 4, banded(20), np.eye(5))
    assert kf.diagnose(few).verdict == "unbounded"
    assert len(kf.mle(few, sparse={1: 0.4, 2: 0.4}).graph(1)) > 5
    with pytest.raises(kf.InputError, match="sparse="):
        kf.mle(Y).graph(1)


def test_a_given_penalty_is_the_graphical_lasso_given_the_other_factor():
    fit = kf.mle(Y, sparse={2: 0.2})
    residuals = Y - Y.mean(axis=0)
    scatter = (residuals.mT @ np.linalg.inv(fit.factors[0]) @ residuals).sum(axis=0)
    sizes = np.outer(*[np.sqrt(scatter.diagonal())] * 2)
    expected = graphical_lasso(scatter / sizes, 0.2, tol=1e-8, enet_tol=1e-10)[0] * sizes
    assert_allclose(fit.factors[1], expected / expected.diagonal().mean(), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "count"),
    [("cluster", 15), ("cluster", 35), ("fill", 15), ("gaps", 15), ("groups", 15)],
)
def test_planted_outliers_are_found_and_leave_the_fit_alone(kind, count):
    rng = np.random.default_rng(0)
    data, arm = drawn(rng, 100, ar1(0.7, 5), ar1(0.7, 6)), np.arange(100) % 2
    data[:count] = 0.5 * data[:count] + 1.5 * rng.choice([-1, 1], (5, 6))
    options = {}
    if kind == "fill":
        data[:count, 0, 0] = 1e12
    if kind == "gaps":
        data[::3, 1, 2] = np.nan
    if kind == "groups":
        data, options = data + 50 * arm[:, None, None], {"mean": kf.Groups(arm)}
    fit = kf.mle(data, robust=True, **options)
    flagged = fit.outliers().outlier.to_numpy()
    assert flagged[:count].all() and flagged[count:].mean() < 0.05
    expected = kf.mle(data[~flagged], **({"mean": kf.Groups(arm[~flagged])} if options else {}))
    assert_allclose(dense(fit), dense(expected), atol=1e-7)
    assert_allclose(fit.mean, expected.mean, atol=1e-7)
    assert f"{flagged.sum()} more were left out" in fit.summary()


def test_a_group_of_nothing_but_outliers_is_refused():
    data = Y.copy()
    data[0] += 100
    with pytest.raises(kf.InputError, match="Every sample of some group"):
        kf.mle(data, robust=True, mean=kf.Groups(np.arange(40) < 2))


def test_outliers_in_real_weather(shared):
    data = np.load(shared / "data/matrix/weather.npy")
    data = data[~np.isnan(data).any(axis=(1, 2))]
    data[:19] += data.std(axis=0) * np.random.default_rng(0).choice([-1, 1], (5, 12))
    flagged = kf.mle(data, robust=True).outliers().outlier
    assert flagged[:19].mean() >= 0.9 and flagged[19:].mean() < 0.05


def test_contributions_add_up_to_the_distance_and_point_to_the_cell():
    fit, data = kf.mle(Y), Y[:3].copy()
    data[0, 1, 4] += 20
    data[1, 0, 0] = np.nan
    shares = fit.contributions(data)
    assert_allclose(shares.sum(axis=(1, 2)), fit.mahalanobis(data) ** 2)
    residual = (data[0] - fit.mean).ravel()
    assert_allclose(shares[0].ravel(), residual * np.linalg.solve(dense(fit), residual))
    assert shares[0].argmax() == 11 and shares[1, 0, 0] == 0
    with pytest.raises(kf.InputError, match="robust=True"):
        fit.outliers()
