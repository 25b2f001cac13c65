"""Options of a fit, and what can be asked of it."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from glmm_cases import USUAL, model_of, survey
from scipy import integrate, stats

import kronfit as kf
from kronfit.kernels.parameter import Between, Decay, Parameter, Positive
from kronfit.spacetime.estimation import approximation
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.estimation.priors import Prior
from kronfit.spacetime.solvers import iterative, markov

DATA, ZEROS = survey(), survey(Intercept=0.0, range=0.5)
NEW = DATA[:40].assign(x=DATA.x[:40] + 0.03, time=DATA.time[:40] % 3 + 10)


@pytest.fixture(scope="module")
def fit():
    return kf.glmm(USUAL, DATA, "poisson")


def estimates(fit):
    return pd.concat([fit.coef, fit.params.set_index("parameter")])[["estimate", "se"]]


def test_exact_solvers_agree():
    data = survey("gaussian", missing=0, dispersion=0.3)
    fits = [
        kf.glmm(USUAL + " + iid(site)", data, solver=s) for s in ("spectral", "markov", "dense")
    ]
    for other in fits[1:]:
        assert other.loglik == pytest.approx(fits[0].loglik, abs=1e-7)
        np.testing.assert_allclose(other.coef, fits[0].coef, rtol=1e-4)
    with pytest.raises(kf.InputError, match="spectral solver needs"):
        kf.glmm(USUAL, data[1:], solver="spectral")


@pytest.mark.parametrize("single", [False, True])
def test_the_iterative_fit_is_close_and_reproducible(fit, single, monkeypatch, tmp_path):
    monkeypatch.setattr(iterative, "SINGLE_FROM", 0 if single else 10**9)
    first, again = (kf.glmm(USUAL, DATA, "poisson", solver="iterative") for _ in range(2))
    assert first.loglik == again.loglik
    exact, found = estimates(fit), estimates(first)
    assert ((found.estimate - exact.estimate) / exact.se).abs().max() < 0.25
    np.testing.assert_allclose(found.se, exact.se, rtol=0.05)
    assert first.loglik == pytest.approx(fit.loglik, abs=0.05)  # from one exact pass at the end
    first.save(tmp_path / "fit")
    np.testing.assert_allclose(
        kf.load(tmp_path / "fit").predict(NEW), first.predict(NEW), rtol=1e-3
    )


def test_iterative_answers_stay_right_when_the_counts_are_large(monkeypatch):
    monkeypatch.setattr(iterative, "SINGLE_FROM", 0)
    data = survey(sites=16, times=8, Intercept=6.0)
    rough, exact = (kf.glmm(USUAL, data, "poisson", solver=s) for s in ("iterative", "markov"))
    found, expected = rough.predict(data, "link"), exact.predict(data, "link")
    assert ((found.estimate - expected.estimate) / expected.se).abs().max() < 0.05
    np.testing.assert_allclose(found.se, expected.se, rtol=0.2)
    np.testing.assert_allclose(
        rough.draws(data, 400, scale="link").std(axis=0), expected.se, rtol=0.2
    )
    np.testing.assert_allclose(rough.total(by="time"), exact.total(by="time"), rtol=0.02)
    np.testing.assert_allclose(estimates(rough).se, estimates(exact).se, rtol=0.05)


def test_the_iterative_solver_reports_its_error():
    formula = USUAL + " + iid(site):ar1(time)"
    rough, exact = (
        kf.glmm(formula, DATA, "poisson", solver=s, fixed={"iid(site):ar1(time).rho": 0.5})
        for s in ("iterative", "auto")
    )
    assert abs(rough.loglik - exact.loglik) < 4 * rough.loglik_error < 4
    assert "Monte Carlo error" in rough.summary()


@pytest.mark.parametrize(
    ("sites", "times", "family", "missing", "solver"),
    [
        (60, 30, "poisson", 0.2, "markov"),
        (300, 40, "gaussian", 0, "spectral"),
        (400, 10, "poisson", 0.9, "dense"),
        (1500, 100, "poisson", 0.2, "iterative"),
    ],
)
def test_the_choice_of_solver(sites, times, family, missing, solver):
    own = {"dispersion": 1.0} if family == "gaussian" else {}
    assert (
        model_of(USUAL, survey(family, sites, times, missing=missing, **own), family).solver.name
        == solver
    )


def test_knots(tmp_path):
    data = survey(sites=1200, times=8, missing=7 / 8, range=0.4, Intercept=1.5)
    knotted = kf.glmm(USUAL.replace("y)", "y, knots=200)"), data, "poisson")
    assert "200 knots" in knotted.summary()
    exact = estimates(kf.glmm(USUAL, data, "poisson"))
    finer = kf.glmm(USUAL.replace("y)", "y, knots=600)"), data, "poisson")
    errors = [((estimates(k).estimate - exact.estimate) / exact.se).abs() for k in (knotted, finer)]
    assert errors[0].max() < 0.5
    assert errors[1].max() < 0.2
    assert knotted.check()
    few = kf.glmm(USUAL.replace("y)", "y, knots=6)"), data, "poisson")
    assert "More knots would change the answer" in " ".join(few.summary().split())

    ray = pd.DataFrame({"x": [0.99, 1.05, 1.15, 30], "y": 0.5, "time": 3})
    field = knotted.predict(ray.assign(z=0), term=0, conditional=True)
    assert (field.estimate[:3].abs() > 1e-3).all()
    assert (np.diff(field.se) > 0).all()
    assert field.se[3] ** 2 == pytest.approx(knotted.params.estimate[0])
    knotted.save(tmp_path / "fit")
    np.testing.assert_allclose(
        kf.load(tmp_path / "fit").predict(NEW), knotted.predict(NEW), rtol=1e-6
    )


def test_standard_errors_invert_the_hessian(fit):
    objective, x = Laplace(fit.model, reml=False), fit.optimum.x
    slopes = [
        objective.evaluate(x + h, None, 1e-14).gradient
        - objective.evaluate(x - h, None, 1e-14).gradient
        for h in 1e-4 * np.eye(len(x))
    ]
    spread = fit.optimum.root
    np.testing.assert_allclose(
        spread.T @ np.array(slopes) @ spread / -2e-4, np.eye(len(x)), atol=0.01
    )
    assert objective.evaluate(x, None, 1e-14).value == pytest.approx(fit.loglik, abs=1e-5)
    assert fit.aic == pytest.approx(10 - 2 * fit.loglik)


@pytest.mark.parametrize("reml", [False, True])
def test_the_gradient_finding_fails_away_from_the_peak(reml):
    fit = kf.glmm(USUAL, DATA, "poisson", reml=reml)
    moved = replace(fit.optimum, x=fit.optimum.x + 0.5 * fit.optimum.root[:, -1])
    assert fit.check()
    (finding,) = kf.Fit(fit.model, moved).check().failures
    assert finding.name == "gradient"
    assert "0.5 standard errors" in finding.message


def test_reml_gives_the_analysis_of_variance_estimates():
    data = survey("gaussian", missing=0, dispersion=0.3)
    within = data.groupby("site").r.var().mean()
    between = data.groupby("site").r.mean().var() - within / 12
    found = kf.glmm("r ~ (1 | site)", data, reml=True)
    np.testing.assert_allclose(found.params.estimate, [between, within], rtol=1e-4)
    assert found.coef.se.item() == pytest.approx(math.sqrt((between + within / 12) / 30), rel=1e-3)


def test_fixed_parameters_and_warm_starts(fit):
    held = kf.glmm(USUAL.replace("time)", "time, rho=0.5)"), DATA, "poisson")
    assert held.loglik == pytest.approx(kf.glmm(USUAL, DATA, "poisson", fixed={"rho": 0.5}).loglik)
    assert held.n_parameters == 4
    assert held.params.iloc[2].estimate == 0.5
    assert np.isnan(held.params.iloc[2].se)
    warm = kf.glmm(USUAL, DATA, "poisson", start=fit)
    assert warm.loglik == pytest.approx(fit.loglik, abs=1e-5)
    assert len(warm.trace) == 1 < len(fit.trace)
    far = kf.glmm(USUAL, DATA, "poisson", method=fit.method, start={"variance": 1e-9, "range": 2.0})
    assert far.loglik == pytest.approx(fit.loglik, abs=1e-4)


def test_profile_intervals(fit):
    for name, row in fit.profile("z", "range").iterrows():
        for end in (row.lower, row.upper):
            drop = fit.loglik - kf.glmm(USUAL, DATA, "poisson", fixed={name: end}).loglik
            assert 2 * drop == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.01)
    grouped = kf.glmm(USUAL + " + iid(g)", DATA.assign(g=DATA.index % 5), "poisson")
    assert grouped.profile("iid(g).variance").lower.item() == 0


@pytest.mark.parametrize(
    ("parameter", "threshold", "above"),
    [
        (Parameter("variance", Positive(), 1, 0, 9), 2.0, True),
        (Parameter("range", Positive(), 1, 0, 9), 0.3, False),
        (Parameter("rho", Decay(), 0.5, 0, 1), 0.6, True),
        (Parameter("rho", Between(-1, 1), 0.5, -1, 1), 0.6, True),
    ],
)
def test_a_prior_has_the_stated_tail(parameter, threshold, above):
    prior, edge = Prior.read(parameter, (threshold, 0.05), 2), parameter.scale.working(threshold)
    tail = integrate.quad(
        lambda x: math.exp(prior.log_density(x)), *((edge, 25) if above else (-25, edge))
    )[0]
    assert tail * (2 if parameter.low < 0 else 1) == pytest.approx(0.05, rel=1e-4)


def test_priors_keep_a_variance_off_its_boundary():
    data = pd.concat([DATA.assign(g=0), DATA.assign(g=1)])
    found = kf.glmm(USUAL + " + iid(g)", data, "poisson", priors={"variance": (4, 0.05)})
    assert found.check()
    assert found.params.estimate.iloc[-1] > 1e-4
    fixed = dict(
        zip(
            zip(found.params.term, found.params.parameter, strict=True),
            found.params.estimate,
            strict=True,
        )
    )
    assert found.loglik == pytest.approx(
        kf.glmm(found.formula, data, "poisson", fixed=fixed).loglik, abs=1e-4
    )


def test_contrasts(fit):
    found = fit.contrast({"sum": {"Intercept": 1, "z": 2}, "slope": {"z": 1}})
    assert found.se["sum"] ** 2 == pytest.approx(np.array([1, 2]) @ fit.vcov @ np.array([1, 2]))
    np.testing.assert_allclose(found.loc["slope"][:4], fit.coef.loc["z"])
    with pytest.raises(kf.InputError, match="no coefficient depth"):
        fit.contrast({"depth": 1})


def test_covariance_is_labelled_and_in_the_order_typed(fit):
    cov, (variance, scale, rho) = fit.covariance("exponential(x,y):ar1(time)"), fit.params.estimate
    a, b = np.array(list(cov.labels["x, y"])[:2])
    assert cov.dense()[0, 12 + 2] == pytest.approx(
        variance * np.exp(-np.linalg.norm(a - b) / scale) * rho**2
    )


def test_fitted_counts_add_up(fit):
    assert fit.fitted.sum() == pytest.approx(DATA.r.sum(), rel=2e-3)
    assert fit.fitted.index.equals(DATA.index)


def test_terms_add_up_to_the_linear_predictor():
    found = kf.glmm(USUAL + " + rw1(time)", DATA, "poisson", fixed={"rw1(time).variance": 0.1})
    parts = sum(found.predict(NEW, term=term).estimate for term in found.terms)
    fixed = found.coef.estimate["Intercept"] + found.coef.estimate["z"] * NEW.z
    np.testing.assert_allclose(parts + fixed, found.predict(NEW, "link").estimate)


def hurdle():
    data = ZEROS.assign(r=ZEROS.r * np.random.default_rng(0).lognormal(0, 0.3, len(DATA)), area=2.0)
    return kf.glmm(USUAL + " + offset(log(area))", data, "delta_lognormal")


@pytest.mark.parametrize("kind", ["poisson", "hurdle"])
def test_totals_intervals_and_exceedance_agree_with_draws(fit, kind):
    fit, new = fit if kind == "poisson" else hurdle(), NEW.assign(area=3.0)
    means, totals = fit.draws(new, 4000), fit.total(new, "time", weights="area")
    sums = pd.DataFrame(3 * means.T).groupby(new.time.to_numpy()).sum()
    np.testing.assert_allclose(
        totals.estimate, (3 * fit.predict(new).estimate).groupby(new.time).sum()
    )
    np.testing.assert_allclose(totals.estimate, sums.mean(axis=1), rtol=0.06)
    np.testing.assert_allclose(
        totals[["lower", "upper"]], sums.quantile([0.025, 0.975], axis=1).T, rtol=0.2
    )
    observed = fit.simulate(new, 4000, conditional=True)
    found = fit.predict(new, interval="observation", level=0.8, exceed=3)
    np.testing.assert_allclose(found.exceedance, (observed > 3).mean(axis=0), atol=0.04)
    assert ((observed >= found.lower.to_numpy()) & (observed <= found.upper.to_numpy())).mean(
        axis=0
    ).min() > 0.76


def test_exceedance_of_the_mean(fit):
    upper = fit.predict(NEW[:1]).upper.item()
    assert fit.predict(NEW[:1], exceed=upper).exceedance.item() == pytest.approx(0.025)
    assert fit.predict(NEW[:1], "link", exceed=math.log(upper)).exceedance.item() == pytest.approx(
        0.025
    )


def test_a_hurdle_is_two_fits():
    found = hurdle()
    presence = kf.glmm(USUAL.replace("r ~", "I(r > 0) ~"), ZEROS, "binomial")
    assert found.parts.presence.loglik == pytest.approx(presence.loglik)
    assert found.parts.positive.n_obs == (ZEROS.r > 0).sum()
    own = kf.glmm(["r ~ z", "r ~ iid(site)"], DATA, "delta_gamma")
    assert list(own.coef.index) == [
        ("presence", "Intercept"),
        ("presence", "z"),
        ("positive", "Intercept"),
    ]
    with pytest.raises(kf.InputError, match="parts"):
        own.predict(DATA, "link")


def test_simulation_has_the_stated_covariance():
    data = pd.DataFrame({"x": [0, 2, 0], "y": 0.0, "time": [1, 3, 2], "z": [0, 1, 2]})
    params = {"Intercept": 1, "z": 2, "variance": 2.25, "range": 3, "rho": 0.6, "dispersion": 0.5}
    draws = kf.simulate(USUAL, data, params=params, n=40_000)
    np.testing.assert_allclose(draws.mean(axis=0), [1, 3, 5], atol=0.04)
    np.testing.assert_allclose(np.cov(draws.T)[0], [2.75, 0.4159, 1.35], atol=0.05)
    with pytest.raises(kf.InputError, match=r"needs a value for: z; .*rho"):
        kf.simulate(USUAL, data, params={k: v for k, v in params.items() if k not in ("z", "rho")})


class Fading(kf.kernels.Stationary):
    name = "fading"
    bounds = {"scale": (0, math.inf)}  # noqa: RUF012

    def parameters(self, points):
        return [Parameter("scale", Positive(), 0.2, 1e-4, 1e3)]

    def evaluate(self, distance, values):
        return np.exp(-distance / values["scale"])


def test_a_kernel_of_the_users_own(fit, tmp_path):
    found = kf.glmm(USUAL.replace("exponential", "mine"), DATA, "poisson", objects={"mine": Fading})
    np.testing.assert_allclose(estimates(found), estimates(fit), rtol=2e-3)
    found.save(tmp_path / "fit")
    with pytest.raises(kf.InputError, match="kernel of your own"):
        kf.load(tmp_path / "fit")
    assert kf.load(tmp_path / "fit", objects={"mine": Fading}).loglik == found.loglik


def test_a_fit_can_be_sent_to_a_worker(fit):
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).predict(NEW), fit.predict(NEW))


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "quick"},
        {"fixed": {"rho": 2}},
        {"fixed": {"depth": 1}},
        {"fixed": {"variance": "1"}},
        {"fixed": [1]},
        {"priors": {"rho": 0.5}},
        {"priors": {"range": (1, 5)}},
        {"start": 3},
        {"trials": "site"},
        {"rng": "seed"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(kf.InputError):
        kf.glmm(USUAL, DATA, "poisson", **options)


@pytest.mark.parametrize("intercept", [0.0, 9.0])
def test_single_precision_changes_no_answer(intercept, monkeypatch):
    """Large counts lose too many digits in it, and must fall back to double precision."""
    data = survey(Intercept=intercept)
    double = kf.glmm(USUAL, data, "poisson")
    monkeypatch.setattr(markov, "SINGLE_FROM", 1)
    monkeypatch.setattr(approximation, "COSTLY", 0)
    single = kf.glmm(USUAL, data, "poisson")
    assert single.loglik == pytest.approx(double.loglik, abs=1e-5)
    np.testing.assert_allclose(estimates(single), estimates(double), rtol=5e-3, atol=1e-4)
