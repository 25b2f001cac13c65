"""Expectation propagation against dense algebra, quadrature and importance sampling."""

import numpy as np
import pandas as pd
import pytest
from glmm_cases import USUAL, model_of, prior_covariance, somewhere, survey, table
from scipy import optimize, special, stats

import kronfit as kf
from kronfit.spacetime.estimation import tilted
from kronfit.spacetime.estimation.automatic import propagated
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.ep import ExpectationPropagation
from kronfit.spacetime.families import FAMILIES, Response, get_family

FIELD = "exponential(x, y):ar1(time)"
CASES = [(f"{FIELD} + z:iid(g)", name, "markov") for name in FAMILIES]
CASES = [case for case in CASES if case[1] not in ("gaussian", "lognormal")]
CASES += [(FIELD, name, "dense") for name in ("binomial", "zipoisson", "student")]
CASES += [("ar1(time)", "nbinom2", "spectral"), ("leroux(site):ar1(time)", "poisson", "sparse")]
CASES += [("icar(site):rw1(time)", "poisson", "markov")]
CASES += [("exponential(x, y, knots=5):ar1(time)", "poisson", "markov")]


def dense_ep(model, x, flat=0.0):
    """The textbook iteration, one site at a time, with its integrals on a fine grid."""
    theta, rows = model.parameters.natural(x), model.rows
    K = prior_covariance(model, theta, rows, rows) + flat * rows.X @ rows.X.T
    fixed, values = rows.X @ model.coefficients.beta(x), model.parameters.family_values(theta)
    apart = np.eye(len(K)) * any(grid.approximate for grid in model.grids)
    _, first, cell = np.unique(K.round(7) + apart, axis=0, return_index=True, return_inverse=True)
    K, grid = K[np.ix_(first, first)], np.linspace(-14, 14, 2801)
    density = model.family.log_density(model.response, fixed + grid[:, None], values)
    logs = [(density * model.weights)[:, cell.ravel() == k].sum(1) for k in range(len(K))]
    (tau, nu, parts), eye = np.zeros((3, len(K))), np.eye(len(K))
    tau += 1.0
    for _ in range(40):
        V = np.linalg.solve(eye + K * tau, K)
        for k, own in enumerate(logs):
            v, m = V[k, k], V[k] @ nu
            precision, shift = 1 / v - tau[k], m / v - nu[k]
            weights = np.exp(own - own.max() + shift * grid - precision * grid**2 / 2)
            mean = weights @ grid / weights.sum()
            variance = weights @ (grid - mean) ** 2 / weights.sum()
            parts[k] = (
                np.log(weights.sum() * 0.01 / np.sqrt(2 * np.pi * v)) + own.max() - m * m / v / 2
            )
            change = 0.7 * (1 / variance - 1 / v)
            tau[k], nu[k] = tau[k] + change, nu[k] + 0.7 * (mean / variance - m / v)
            V -= np.outer(V[k], V[k]) * change / (1 + change * v)
    value = parts.sum() + nu @ V @ nu / 2 - np.linalg.slogdet(eye + K * tau)[1] / 2
    return value, fixed + (V @ nu)[cell.ravel()]


@pytest.mark.parametrize(("terms", "family", "solver"), CASES)
def test_value_gradient_and_mean(terms, family, solver):
    model = model_of(f"r ~ z + {terms}", table(family)[:50], family, "w", solver=solver)
    x, objective = somewhere(model), ExpectationPropagation(model, reml=False)
    point, (value, mean) = objective.evaluate(x, None, 1e-12), dense_ep(model, x)
    assert point.value == pytest.approx(value, abs=5e-4)
    np.testing.assert_allclose(point.eta, mean, atol=5e-4)
    sides = [
        [objective.evaluate(x + s * h, point, 1e-12).value for s in (1, -1)]
        for h in 1e-3 * np.eye(len(x))
    ]
    np.testing.assert_allclose(point.gradient, np.subtract(*np.transpose(sides)) / 2e-3, atol=3e-3)


def test_reml_is_a_flat_prior_on_the_coefficients():
    model = model_of(f"r ~ z + {FIELD}", table("nbinom2")[:50], "nbinom2")
    x, objective, flat = somewhere(model), ExpectationPropagation(model, reml=True), 1e4
    point = objective.evaluate(x[2:], None, 1e-12)
    assert point.value == pytest.approx(
        dense_ep(model, x, flat)[0] + np.log(2 * np.pi * flat), abs=1e-3
    )
    ahead, behind = (objective.evaluate(x[2:] + h, point, 1e-12).value for h in (1e-3, -1e-3))
    assert point.gradient.sum() == pytest.approx((ahead - behind) / 2e-3, abs=1e-3)


@pytest.mark.parametrize(("family", "sd"), [("binomial", 1.4), ("binomial", 9.0), ("poisson", 2.0)])
def test_one_grouping_term_is_quadrature(family, sd):
    rng, chosen = np.random.default_rng(1), get_family(family)
    data = pd.DataFrame({"g": np.repeat(range(250), 2), "z": rng.normal(size=500)})
    data["r"] = chosen.sample(
        -1 + data.z.to_numpy() + rng.normal(0, sd, 250)[data.g], {}, None, rng
    )
    grid, response = np.linspace(-7, 7, 1401)[:, None], Response(data.r.to_numpy())

    def loglik(b):
        density = chosen.log_density(response, b[0] + b[1] * data.z.to_numpy() + b[2] * grid, {})
        terms = density.reshape(len(grid), -1, 2).sum(2) + stats.norm.logpdf(grid) + np.log(0.01)
        return special.logsumexp(terms, axis=0).sum()

    fit = kf.glmm("r ~ z + (1 | g)", data, family)
    found = np.r_[fit.coef.estimate, fit.params.estimate**0.5]
    assert fit.method == "ep"
    assert fit.loglik == pytest.approx(loglik(found), abs=5e-3)
    assert np.abs(optimize.approx_fprime(found, loglik) * np.r_[fit.coef.se, 0.1 * sd]).max() < 0.02


@pytest.mark.parametrize(("family", "intercept"), [("binomial", 0.0), ("poisson", -2.0)])
def test_the_likelihood_of_a_small_field_by_importance_sampling(family, intercept):
    held = {"Intercept": intercept, "z": 0.5, "variance": 2.0, "range": 0.25, "rho": 0.7}
    data = survey(family, 10, 6, **held)
    ep, laplace = (kf.glmm(USUAL, data, family, fixed=held, method=m) for m in ("ep", "laplace"))
    K, fixed = prior_covariance(ep.model, ep.theta, ep.rows, ep.rows), ep.rows.X @ ep.beta
    V = np.linalg.inv(np.linalg.inv(K) + np.diag(ep.latent.posterior.weights))
    proposal = stats.multivariate_normal(ep.optimum.eta - fixed, 1.1 * V, seed=0)
    f = proposal.rvs(60_000)
    logs = ep.family.log_density(ep.model.response, fixed + f, {}).sum(1) - proposal.logpdf(f)
    truth = special.logsumexp(logs + stats.multivariate_normal(cov=K).logpdf(f)) - np.log(len(f))
    assert abs(ep.loglik - truth) < min(0.05, abs(laplace.loglik - truth) / 2)


def test_the_two_quadratures_agree(monkeypatch):
    model = model_of(USUAL, survey("student", dispersion=0.3, df=4), "student")
    points = []
    for sharp in (0.0, np.inf):
        monkeypatch.setattr(tilted, "SHARP", sharp)
        points.append(ExpectationPropagation(model, False).evaluate(somewhere(model), None, 1e-9))
    assert points[0].value == pytest.approx(points[1].value, abs=5e-3)
    np.testing.assert_allclose(points[0].gradient, points[1].gradient, atol=0.02)


def estimates(fit):
    return pd.concat([fit.coef, fit.params], ignore_index=True)


@pytest.mark.parametrize(("intercept", "method"), [(-2.0, "ep"), (3.0, "laplace")])
@pytest.mark.parametrize(
    "options", [{}, {"reml": True}, {"priors": {"range": (0.05, 0.05)}}], ids=str
)
def test_the_default_is_as_good_as_ep(intercept, method, options, tmp_path):
    data = survey(sites=40, times=15, Intercept=intercept)
    default, ep = (kf.glmm(USUAL, data, "poisson", method=m, **options) for m in ("auto", "ep"))
    # Under REML, Laplace's coefficients are a joint mode, which is further from their mean.
    method = "ep" if "reml" in options else method
    assert default.method == method
    assert {"ep": "expectation propagation", "laplace": "Laplace"}[method] in default.summary()
    ours, theirs = estimates(default), estimates(ep)
    assert ((ours.estimate - theirs.estimate) / theirs.se).abs().max() < 0.25
    np.testing.assert_allclose(ours.se, theirs.se, rtol=0.03)
    default.save(tmp_path / "fit")
    loaded = kf.load(tmp_path / "fit")
    assert str(loaded.summary()) == str(default.summary())
    pd.testing.assert_frame_equal(loaded.total(by="time"), default.total(by="time"), rtol=1e-6)


def test_laplace_is_vetted_on_the_true_gradient_where_each_site_hardly_changes():
    data = survey("binomial", 100, 20, Intercept=0.0, variance=0.3, range=1.0, rho=0.9)
    fit = kf.glmm(USUAL, data, "binomial", method="laplace")
    point = fit.at_estimates
    settled = ExpectationPropagation(fit.model, False).evaluate(point.x, None, 1e-10).gradient
    error = propagated(fit.model, point, False).gradient - settled
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(settled - point.gradient)


def test_standard_errors_invert_the_hessian():
    fit = kf.glmm(USUAL, survey("binomial", 40, 15, Intercept=0.0, variance=2.0), "binomial")
    objective, x, root = ExpectationPropagation(fit.model, False), fit.optimum.x, fit.optimum.root
    sides = [
        [objective.evaluate(x + s * h, None, 1e-12).gradient for s in (-1, 1)]
        for h in 1e-3 * np.eye(len(x))
    ]
    curvature = np.array([behind - ahead for behind, ahead in sides]) / 2e-3
    np.testing.assert_allclose(root.T @ curvature @ root, np.eye(len(x)), atol=0.04)


@pytest.mark.parametrize(("family", "intercept"), [("binomial", -1.0), ("poisson", 2.5)])
def test_the_iterative_solver_is_close(family, intercept):
    data = survey(family, 24, 12, Intercept=intercept, variance=2.0)
    rough, exact = (
        kf.glmm(USUAL, data, family, method="ep", solver=s) for s in ("iterative", "markov")
    )
    found, wanted = estimates(rough), estimates(exact)
    assert ((found.estimate - wanted.estimate) / wanted.se).abs().max() < 0.25
    np.testing.assert_allclose(found.se, wanted.se, rtol=0.1)
    assert rough.loglik == pytest.approx(exact.loglik, abs=0.3)
    assert abs(rough.loo().elpd - exact.loo().elpd) < 0.3 * exact.loo().se


@pytest.mark.parametrize(
    ("family", "link", "intercept", "variance"),
    [
        ("binomial", "probit", 0.5, 1.0),
        ("binomial", "cloglog", -1.0, 1.0),
        ("binomial", "log", -1.5, 0.3),
        ("poisson", "identity", 3.0, 2.0),
        ("poisson", "sqrt", 1.5, 0.4),
        ("gamma", "inverse", 4.0, 0.5),
        ("gaussian", "log", 1.0, 0.5),
        ("student", "identity", 0.0, 20.0),
    ],
)
def test_every_kind_of_link_recovers_the_truth(family, link, intercept, variance):
    data = survey(sites=40, times=15)
    truth = {"Intercept": intercept, "z": 0.2, "variance": variance, "range": 0.25, "rho": 0.7}
    own = {"gamma": {"dispersion": 0.2}, "gaussian": {"dispersion": 0.4}}
    own["student"] = {"dispersion": 1.0, "df": 3.0}
    truth |= own.get(family, {})
    data["r"] = kf.simulate(USUAL, data, family, link=link, params=truth)[0]
    found = estimates(kf.glmm(USUAL, data, family, link=link, method="ep"))
    errors, true = found.estimate - list(truth.values()), np.array(list(truth.values()))
    errors[2:] = found.estimate[2:] * np.log(found.estimate[2:] / true[2:])  # these are skewed
    assert (errors / found.se).abs().max() < 3.5


@pytest.mark.parametrize(
    ("family", "intercept"), [("poisson", -3.0), ("binomial", -3.0), ("binomial", 2.5)]
)
def test_sparse_data_add_up(family, intercept):
    """Laplace's method has false peaks here, with totals that are thousands of times too large."""
    for seed in range(4):
        data = survey(family, seed=seed, Intercept=intercept, variance=2, range=0.1, rho=0.3)
        fit = kf.glmm(USUAL, data, family)
        assert fit.total().estimate.item() == pytest.approx(data.r.sum(), rel=0.02)
        pd.testing.assert_series_equal(
            fit.predict(data[::-3]).estimate, fit.fitted[::-3], check_names=False
        )


def test_laplace_on_request_is_checked_against_ep():
    data = survey(Intercept=-4, variance=4, range=0.05, rho=0.3)
    fit = kf.glmm(USUAL, data, "poisson", method="laplace")
    assert fit.method == "laplace"
    with pytest.warns(kf.FitWarning) as caught:
        fit.total()
    assert any(
        "CHECK laplace" in str(w.message) and 'method="ep"' in str(w.message) for w in caught
    )
    assert kf.glmm(USUAL, survey(Intercept=3.0), "poisson", method="laplace").check()


def test_compare_uses_one_method():
    data = survey(Intercept=2.0)
    default, ep = (kf.glmm(USUAL, data, "poisson", method=m) for m in ("auto", "ep"))
    plain = kf.glmm("r ~ z", data, "poisson")
    assert default.method == "laplace" and abs(default.loglik - ep.loglik) > 0.1
    found = kf.compare(default=default, ep=ep, plain=plain)
    assert found.loglik["default"] == pytest.approx(ep.loglik, abs=2e-3)
    assert found.elpd["plain"] == plain.loo().elpd
    with pytest.raises(kf.InputError, match="one method"):
        kf.compare(kf.glmm(USUAL, data, "poisson", method="laplace"), ep)


@pytest.mark.parametrize("seed", range(6))
def test_the_default_ends_where_ep_does_on_a_flat_likelihood(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"site": np.repeat(range(15), 8), "time": np.tile(range(8), 15)})
    model = {"formula": "r ~ iid(site):ar1(time)", "data": data, "family": "binomial"}
    truth = {"Intercept": 0.0, "variance": 0.3, "rho": 0.5}
    data["r"] = kf.simulate(**model, params=truth, rng=rng)[0]
    fit = kf.glmm(**model)
    wanted = kf.glmm(**model, method="ep", start=fit).params
    assert not ((fit.params.estimate - wanted.estimate).abs() > 0.25 * wanted.se).any()


@pytest.mark.parametrize("seed", [0, 4])
def test_zeros_with_two_explanations_take_few_factorisations(monkeypatch, seed):
    """A zero among large counts is an extra one, or else the field is low there."""
    formula, calls, plain = "r ~ iid(site):ar1(time)", [], Conditional.condition
    data = pd.DataFrame(np.indices((60, 20)).reshape(2, -1).T, columns=["site", "time"])
    truth = {"Intercept": 1.5, "variance": 1.5, "rho": 0.3, "zero": 0.2}
    data["r"] = kf.simulate(formula, data, "zipoisson", params=truth, rng=seed)[0]
    monkeypatch.setattr(Conditional, "condition", lambda *a: calls.append(1) or plain(*a))
    fit = kf.glmm(formula, data, "zipoisson")
    assert fit.method == "ep" and len(fit.trace) < 12 and len(calls) < 45
    assert (np.abs(fit.params.estimate - [1.5, 0.3, 0.2]) < 3 * fit.params.se).all()
