"""Each model against a dense likelihood, and against a general-purpose optimiser on it."""

from functools import reduce
from itertools import product

import numpy as np
import pytest
from matrix.planted import correlated, dense, dense_loglik
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize

import kronfit as kf
from kronfit.matrix.general import fitting as general
from kronfit.matrix.general.structures import models_for
from kronfit.matrix.hypothesis.replicates import read_data
from kronfit.matrix.samples.means import design_for
from kronfit.matrix.samples.source import read_samples

STRUCTURES = ("unstructured", "identity", "diagonal", "cs", "ar1")


def sweeps(R, count=3000):
    """Textbook flip-flop on a dense covariance S of residuals R."""
    shape = R.shape[1:]
    factors = [np.eye(m) for m in shape]
    for _, k in product(range(count), range(len(shape))):
        rows = np.moveaxis(R, k + 1, 1).reshape(len(R), shape[k], -1)
        other = np.linalg.inv(reduce(np.kron, factors[:k] + factors[k + 1 :]))
        factors[k] = (rows @ other @ rows.mT).mean(axis=0) / len(other)
    return reduce(np.kron, factors)


def with_gaps(Y, share=0.15):
    return np.where(np.random.default_rng(1).random(Y.shape) < share, np.nan, Y)


@pytest.mark.parametrize(
    "size",
    [
        (9, 5, 3),
        (400, 3, 4),
        (3, 5, 4),
        (4, 3, 8),
        (5, 2, 4, 3),
        (4, 2, 3, 2, 2),
        (9, 1, 4),
        (8, 3, 1, 2),
    ],
)
@pytest.mark.parametrize("method", ["auto", "flipflop"])
def test_unstructured_fit(size, method):
    Y = correlated(0, *size) + 5
    fit = kf.mle(Y, method=method)
    assert_allclose(
        dense(fit),
        sweeps(Y - Y.mean(axis=0), 600 // len(Y) + 30),
        rtol=1e-5,
        atol=1e-5 * fit.variance,
    )
    assert_allclose(fit.mean, Y.mean(axis=0))
    assert_allclose(fit.covariance.dense(), dense(fit))
    assert_allclose([f.diagonal().mean() for f in fit.factors], 1)
    assert fit.loglik == pytest.approx(dense_loglik(Y, fit.mean, dense(fit)), rel=1e-10)
    assert fit.residual <= 1e-8


def test_sweeps_in_single_precision_leave_no_trace():
    Y = correlated(0, 60, 70, 90)
    fast, plain = kf.mle(Y), kf.mle(Y, method="flipflop", tol=1e-11)
    assert len(fast.trace) < 6
    for a, b in zip(fast.factors, plain.factors, strict=True):
        assert_allclose(a, b, atol=1e-8)


def test_closed_form_of_a_canonical_pair():
    fit = kf.mle(np.array([np.eye(9, 8), np.eye(9, 8, -1)]), mean="zero")
    precision = np.linalg.inv(fit.factors[1])
    assert_allclose(precision / precision[0, 0], np.diag([1, 7, 21, 35, 35, 21, 7, 1]), atol=1e-7)


def test_flip_flop_keeps_a_rising_trace_and_says_when_it_is_unfinished():
    Y = correlated(0, 2, 7, 6)
    trace = kf.mle(Y, mean="zero", method="flipflop").trace
    assert len(trace) > 100 and (np.diff(trace[:, 0]) > -1e-10).all()
    with pytest.raises(kf.ConvergenceError) as caught:
        kf.mle(Y, mean="zero", method="flipflop", max_iter=20)
    assert_allclose(caught.value.state, trace[:20])
    with pytest.raises(kf.MLEError, match="still moving"):
        kf.mle(correlated(0, 3, 20, 20), mean="zero", max_iter=1)


def test_regression_and_group_means():
    Y, rng = correlated(0, 14, 3, 4), np.random.default_rng(0)
    X, groups = rng.standard_normal((14, 2)) * [1e-6, 1e4], np.array([*"abc" * 4, *"aa"])
    designs = [
        (kf.Regression(X), np.c_[np.ones(14), X], X),
        (kf.Regression(X, intercept=False), X, X),
        (kf.Groups(groups), (groups[:, None] == [*"abc"]) * 1.0, groups),
    ]
    for mean, design, at in designs:
        fit = kf.mle(Y, mean=mean)
        coefficients = np.tensordot(np.linalg.pinv(design), Y, 1)
        R = Y - np.tensordot(design, coefficients, 1)
        assert_allclose(fit.mean, coefficients, rtol=1e-5)
        assert_allclose(dense(fit), sweeps(R, 50), rtol=1e-5, atol=1e-6)
        assert fit.logpdf(Y, at=at).sum() == pytest.approx(fit.loglik)
        Z, R = read_data(Y, mean).contrasts().reshape(-1, 12), R.reshape(14, 12)
        assert len(Z) == 14 - design.shape[1]
        assert_allclose(Z.T @ Z, R.T @ R, atol=1e-5)


def factor(name, m, x):
    lags = np.abs(np.subtract.outer(range(m), range(m)))
    root = np.eye(m) + np.tril(x[: m * m].reshape(m, m))
    return {
        "unstructured": root @ root.T,
        "diagonal": np.diag(np.exp(x[:m])),
        "identity": np.eye(m),
        "ar1": np.tanh(x[0]) ** lags,
        "cs": np.where(lags, 0.25 + 0.7499 * np.tanh(x[0]), 1.0),
    }[name]


@pytest.mark.parametrize(
    ("structure", "gaps", "tied"),
    [
        *(((a, b), False, ()) for a, b in zip(STRUCTURES, np.roll(STRUCTURES, 2), strict=True)),
        (("unstructured", "unstructured"), True, ()),
        (("unstructured", "unstructured"), False, (1,)),
        (("cs", "diagonal"), True, (1, 2)),
    ],
)
def test_no_general_optimiser_does_better(structure, gaps, tied):
    Y = correlated(2, 20, 3, 2) / 4 + 0.5
    Y[:6, 0, 1] = np.nan if gaps else Y[:6, 0, 1]
    fit = kf.mle(Y, structure=list(structure), mean=kf.ConstantAlong(*tied))
    shape = [1 if k in tied else m for k, m in ((1, 3), (2, 2))]

    def loss(x):
        cov = np.exp(x[0]) * np.kron(
            factor(structure[0], 3, x[1:]), factor(structure[1], 2, x[10:])
        )
        R, total = (Y - x[14:].reshape(shape)).reshape(20, 6), 0.0
        for part in (R[:6], R[6:]):
            seen = ~np.isnan(part[0])
            total -= stats.multivariate_normal.logpdf(part[:, seen], cov=cov[seen][:, seen]).sum()
        return total

    best = minimize(loss, np.zeros(14 + np.prod(shape)), method="L-BFGS-B", tol=1e-11)
    assert fit.verdict == "local"
    assert fit.loglik == pytest.approx(dense_loglik(Y, fit.mean, dense(fit)), rel=1e-10)
    assert -1e-8 < fit.loglik + best.fun < 1e-4
    assert all(np.ptp(fit.mean, axis=k - 1).max() == 0 for k in tied)


@pytest.mark.parametrize(
    ("structure", "gaps", "df", "weight", "mean"),
    [
        (("unstructured", "ar1", "diagonal"), True, np.inf, 0.0, kf.ConstantAlong(2)),
        (("cs", "unstructured", "identity"), True, np.inf, 0.3, kf.Groups([0, 1] * 8)),
        (("unstructured", "ar1"), False, 4.0, 0.2, kf.Regression(np.arange(16))),
        (("unstructured", "unstructured"), True, 4.0, 0.0, "free"),
        ((kf.Structure("matern", nugget=True), "toeplitz"), False, np.inf, 0.0, "additive"),
    ],
)
def test_score_is_the_gradient(structure, gaps, df, weight, mean):
    Y = correlated(3, 16, *(3, 4, 2)[: len(structure)])
    samples = read_samples(with_gaps(Y) if gaps else Y)
    data = general.Problem(
        samples, design_for(mean, samples), models_for(structure, samples.axes)[0]
    )
    model, point = general.start(data, df, weight)
    rng = np.random.default_rng(0)
    point = model.moved(point, 0.05 * model.random_tangent(point, rng))
    for block in point.blocks:
        x = np.zeros_like(model.at(point).score)
        x[block] = model.random_tangent(point, rng)[block]
        up, down = (model.at(model.moved(point, h * x)).objective for h in (1e-6, -1e-6))
        assert (down - up) / 2e-6 == pytest.approx(x @ model.at(point).score, rel=1e-5, abs=1e-8)


@pytest.mark.parametrize("size", [(25, 3, 2, 4), (12, 12, 15)])
def test_conditional_means_and_variances(size):
    Y = with_gaps(correlated(4, *size))
    Y[3] = np.nan
    fit = kf.mle(Y)
    (values, variances), cov = fit.impute(Y), dense(fit)
    assert fit.loglik == pytest.approx(dense_loglik(Y, fit.mean, cov), rel=1e-10)
    for y, value, variance, distance in zip(Y, values, variances, fit.mahalanobis(Y), strict=True):
        r = (y - fit.mean).ravel()
        gap, seen = np.isnan(r), ~np.isnan(r)
        slopes = np.linalg.solve(cov[seen][:, seen], cov[seen][:, gap]).T
        assert_allclose((value - fit.mean).ravel()[gap], slopes @ r[seen], atol=1e-7)
        left = cov[gap][:, gap] - slopes @ cov[seen][:, gap]
        assert_allclose(variance.ravel()[gap], left.diagonal())
        assert (value.ravel()[seen] == y.ravel()[seen]).all() and not variance.ravel()[seen].any()
        assert distance**2 == pytest.approx(r[seen] @ np.linalg.solve(cov[seen][:, seen], r[seen]))


def test_models_without_a_maximum_raise():
    Y = correlated(5, 30, 4, 3)
    constant, copied, apart, alike = Y.copy(), Y.copy(), Y.copy(), np.repeat(Y[:, :, :1], 3, 2)
    constant[:, 1], copied[:, 3] = 0.1, Y[:, 0]
    constant[0, 1, 1] = copied[4, 2, 0] = np.nan
    apart[:15, 0] = apart[15:, 1] = np.nan
    leaky = copied.copy()
    leaky[5, 3, 1] = np.nan
    cases = [
        (constant, {}, "unbounded", "drop row 1"),
        (copied, {}, "unbounded", "rows 0 and 3"),
        (leaky, {}, "unbounded", "rows 0 and 3"),
        (copied[5:], {"structure": {2: "ar1"}}, "unbounded", "rows 0 and 3"),
        (copied[5:], {"df": 5}, "unbounded", "rows 0 and 3"),
        (alike, {"structure": {2: "cs"}}, "undecided", "singular"),
        (apart, {"structure": {2: "identity"}}, "undecided", "flat"),
        (with_gaps(correlated(0, 2, 7, 4), 0.05), {"mean": "zero"}, "undecided", "singular"),
        (correlated(0, 2, 6, 3), {"mean": "zero", "structure": {2: "ar1"}}, "undecided", "flat"),
    ]
    for data, options, verdict, text in cases:
        with pytest.raises(kf.MLEError, match=text) as caught:
            kf.mle(data, **options)
        assert caught.value.verdict == verdict
    assert kf.diagnose(copied).verdict == "unbounded"
    assert kf.diagnose(with_gaps(Y)).verdict == "local"


def test_matrix_t_density_draws_and_df():
    base = kf.mle(correlated(7, 30, 3, 4), df=4)
    Y = base.sample(1500)
    fit = kf.mle(Y, df="estimate")
    row = fit.params.set_index("parameter").loc["df"]
    assert row.lower < 4 < row.upper and row.se < 0.4
    assert_allclose(fit.factors[0], base.factors[0], atol=0.1)
    fibre = kf.mle(Y[:, :, :1], df=4)
    law = stats.multivariate_t(fibre.mean.ravel(), fibre.scale * fibre.factors[0], df=4)
    assert fibre.loglik == pytest.approx(law.logpdf(Y[:, :, 0]).sum())
    assert fibre.variance == pytest.approx(2 * fibre.scale)
    value = kf.log_likelihood(Y, fit.factors, fit.scale, mean=fit.mean, df=fit.df)
    assert value == pytest.approx(fit.loglik)


def test_matrix_t_ignores_a_gross_outlier_and_finds_light_tails_normal():
    Y = np.random.default_rng(0).uniform(size=(200, 3, 4))
    light = kf.mle(Y, df="estimate")
    assert light.df == np.inf and light.loglik == pytest.approx(kf.mle(Y).loglik)
    clean = kf.mle(Y, df=5)
    Y[0, 1, 1] = 1e9
    assert kf.mle(Y, df=5).scale == pytest.approx(clean.scale, rel=0.1)


@pytest.mark.parametrize("size", [(2, 7, 4), (1, 9, 3), (2, 6, 3), (1, 9, 2, 2)])
@pytest.mark.parametrize("weight", [1e-3, 0.4, 1.0])
def test_the_penalised_fit_is_the_mle_of_the_blended_covariance(size, weight):
    Y = correlated(8, *size)
    fit, target = (
        kf.mle(Y, mean="zero", shrinkage=weight),
        dense(kf.mle(Y, mean="zero", shrinkage=1)),
    )
    flat = Y.reshape(len(Y), -1)
    blend = (1 - weight) * flat.T @ flat / len(Y) + weight * target
    pseudo = np.linalg.cholesky(blend * len(blend)).T.reshape(-1, *size[1:])
    assert fit.verdict == "penalised" and np.isnan(fit.aic)
    assert_allclose(target, np.diag(target.diagonal()), atol=1e-12)
    assert_allclose(dense(fit), dense(kf.mle(pseudo, mean="zero")), atol=1e-4 * fit.variance)
    assert fit.loglik == pytest.approx(dense_loglik(Y, 0, dense(fit)), rel=1e-8)


@pytest.mark.parametrize("n", [2, 4])
def test_cross_validation_shrinks_noise_more_than_structure(n):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((n, 24, 5))
    shared = noise + 6 * rng.standard_normal((n, 1, 5))
    assert kf.diagnose(shared).verdict == "unbounded"
    weak, strong = kf.mle(noise, shrinkage="cv"), kf.mle(shared, shrinkage="cv")
    assert strong.shrinkage < 0.6 < weak.shrinkage
    assert strong.shrinkage == strong.cv[strong.cv[:, 1].argmax(), 0]


def test_shrinkage_copes_with_a_constant_row_and_gaps():
    Y = with_gaps(correlated(9, 8, 4, 3), 0.1)
    Y[:, 1] = 7.0
    assert np.linalg.eigvalsh(dense(kf.mle(Y, shrinkage="cv")))[0] > 0


def test_core_shrinkage_lies_between_the_sample_covariance_and_the_mle():
    Y = correlated(10, 60, 4, 3)
    assert kf.core_shrinkage(Y).weight > 0.9
    Y[:, 0, 0] += 5 * Y[:, 3, 2]
    found, S = kf.core_shrinkage(Y), np.cov(Y.reshape(60, -1).T, bias=True)
    expected = (1 - found.weight) * S + found.weight * dense(kf.mle(Y))
    assert found.weight < 0.5 and found.spectrum.mean() == pytest.approx(1)
    assert_allclose(found.dense(), expected, atol=1e-8)
    assert_allclose(found.covariance @ np.eye(12), expected, atol=1e-8)


def test_public_likelihoods():
    Y = correlated(11, 6, 4, 3) + 2
    A, B = kf.mle(correlated(12, 9, 4, 3)).factors
    cov, R = 1.7 * np.kron(A, B), Y - Y.mean(axis=0)
    assert kf.log_likelihood(Y, [A, B], 1.7) == pytest.approx(dense_loglik(R, 0, cov))
    gappy = with_gaps(Y)
    assert kf.log_likelihood(gappy, [A, B], 1.7, mean=2) == pytest.approx(
        dense_loglik(gappy, 2, cov)
    )
    best = (R @ np.linalg.inv(B) @ R.mT).mean(axis=0) / 3
    profile = kf.profile_log_likelihood(Y, [None, B])
    assert profile == pytest.approx(dense_loglik(R, 0, np.kron(best, B)))
    assert kf.profile_log_likelihood(Y[:2], [None, B]) == np.inf
    for factors in ([A], [A, -B], [A, np.triu(B)], [A, None]):
        with pytest.raises(kf.InputError):
            kf.log_likelihood(Y, factors)
