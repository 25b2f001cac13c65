"""Smooths, slopes, second-order walks, shared parameters, common factors and family formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
from glmm_cases import EDGES, table
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate

import kronfit as kf
from kronfit.spacetime.estimation.ep import ExpectationPropagation
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.formula.expansion import columns_used

pytestmark = pytest.mark.filterwarnings("ignore::kronfit.FitWarning")


def plots(n=600, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"x": rng.uniform(0, 6, n), "z": rng.normal(size=n), "g": np.arange(n) % 30}
    )
    data["gear"], data["year"] = rng.choice(["net", "trap"], n), rng.integers(2000, 2012, n)
    u = rng.multivariate_normal([0, 0], [[0.3, 0.1], [0.1, 0.15]], 30)[data.g]
    data["eta"] = 1 + np.sin(data.x) + u[:, 0] + u[:, 1] * data.z
    k = np.where(data.gear == "net", 1.0, 6.0)
    data["count"] = rng.poisson(rng.gamma(k, np.exp(data.eta) / k))
    data["sparse"] = data["count"] * (rng.logistic(size=n) > data.z - 1)
    return data.assign(y=data.eta + rng.normal(size=n) / np.sqrt(k))


DATA = plots()


def estimate(fit, name):
    return fit.params.set_index("parameter").loc[name]


def test_a_smooth_is_the_penalised_regression_that_it_describes():
    fit = kf.glmm("y ~ s(x, k=12)", DATA)
    kernel, (variance, noise) = fit.design.terms[0].axes[0].kernel, fit.params.estimate
    basis = np.c_[np.ones(len(DATA)), DATA.x, kernel.loadings(DATA[["x"]].to_numpy())]
    hat = basis @ np.linalg.solve(
        basis.T @ basis + np.diag([0, 0, *[noise / variance] * 10]), basis.T
    )
    np.testing.assert_allclose(fit.fitted, hat @ DATA.y, atol=1e-4)
    assert fit.anova().edf.iloc[0] == pytest.approx(np.trace(hat) - 1, rel=1e-5)
    own = fit.predict(DATA[["x"]], term="s(x, k=12)").estimate
    assert own.mean() == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(own + fit.coef.estimate["Intercept"], fit.fitted, atol=1e-8)


@pytest.mark.parametrize("period", [None, 6.0])
def test_each_basis_function_has_the_same_roughness(period):
    kernel = kf.kernels.s(k=9, period=period).bind(np.unique(DATA[["x"]], axis=0))
    x = np.linspace(0, 6, 6001)
    second = np.diff(kernel.loadings(x[:, None]), 2, axis=0)
    penalty = second.T @ second
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(len(penalty)), atol=2e-3)


def test_smooths_continue_straight_or_round_the_cycle():
    far = pd.DataFrame({"x": [7.0, 8.0, 9.0, 1.0]})
    straight = kf.glmm("y ~ s(x)", DATA).predict(far).estimate
    assert np.diff(straight[:3], 2)[0] == pytest.approx(0, abs=1e-7)
    cyclic = kf.glmm("y ~ s(x, period=6)", DATA).predict(far)
    np.testing.assert_allclose(cyclic.iloc[0], cyclic.iloc[3], rtol=1e-8)


@settings(max_examples=15)
@given(st.floats(-6, 6), st.floats(-1e3, 1e3))
def test_units_change_no_smooth_and_no_slope(power, shift):
    moved = DATA.assign(x=(DATA.x + shift) * 10**power, z=(DATA.z + shift / 10) * 10**power)
    fits = [kf.glmm("y ~ z + s(x) + (z | g)", d, dispersion="~ x") for d in (DATA, moved)]
    assert fits[1].loglik == pytest.approx(fits[0].loglik, abs=2e-3)
    np.testing.assert_allclose(fits[1].predict().se, fits[0].predict().se, rtol=0.02)


def test_a_smooth_by_group_is_a_smooth_in_each():
    fit = kf.glmm("y ~ gear + s(x, by=gear)", DATA, dispersion="~ gear")
    alone = [kf.glmm("y ~ s(x)", own) for _, own in DATA.groupby("gear")]
    assert fit.terms == ["s(x, by=gear)[net]", "s(x, by=gear)[trap]"]
    assert fit.loglik == pytest.approx(sum(own.loglik for own in alone), abs=1e-4)
    with pytest.raises(kf.InputError, match="'line'"):
        fit.predict(DATA.assign(gear="line"), term=0)


def test_a_straight_smooth_passes_its_checks():
    fit = kf.glmm(
        "y ~ s(z)",
        DATA.assign(y=DATA.z + np.tile([1, -1], 300))
        .sort_values("z")
        .assign(y=lambda d: d.z + np.tile([1, -1], 300)),
    )
    assert fit.check() and fit.anova().edf.iloc[0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("method", ["laplace", "ep"])
def test_a_curve_that_falls_into_zeros_gives_sound_totals(method):
    rng = np.random.default_rng(0)
    data = DATA.assign(x=rng.gamma(3, 0.6, len(DATA)))
    data["mean"] = np.exp(3 - 2.5 * (data.x - 1.2) ** 2 + rng.normal(0, 0.5, 30)[data.g])
    fit = kf.glmm(
        "n ~ s(x) + (1 | g)", data.assign(n=rng.poisson(data["mean"])), "poisson", method=method
    )
    assert fit.predict(scale="link").se.max() > 6
    total = fit.total(data.assign(x=data.x * (1 + (data.x > 4)))).iloc[0]
    assert total.lower < data["mean"].sum() < total.upper < 1.1 * total.lower
    assert fit.loo().calibration == pytest.approx(1, abs=0.03)


def test_a_hurdles_positive_part_answers_for_its_own_rows():
    part = kf.glmm("sparse ~ z + (1 | g)", DATA, "delta_poisson").parts.positive
    present = DATA[DATA["sparse"] > 0]
    assert part.residuals().index.equals(present.index)
    pd.testing.assert_frame_equal(part.predict(), part.predict(present))
    pd.testing.assert_frame_equal(part.total(by="g"), part.total(present, "g"))


def test_the_spellings_of_slopes():
    loglik = {
        terms: kf.glmm(f"y ~ z + {terms}", DATA).loglik
        for terms in (
            "(z | g)",
            "(1 + z | g)",
            "(z || g)",
            "(1 | g) + (0 + z | g)",
            "iid(g) + z:iid(g)",
        )
    }
    first, second, *independent = loglik.values()
    assert first == pytest.approx(second) and first > independent[0] + 0.5
    np.testing.assert_allclose(independent, independent[0], atol=1e-5)
    assert list(columns_used("y ~ s(x, by=gear) + (z | g)")) == ["y", "x", "gear", "g", "z"]


def test_slopes_are_reported_as_variances_and_correlations():
    fit = kf.glmm("y ~ z + s(x) + (1 + z | g)", DATA)
    for name, truth in {
        "variance[Intercept]": 0.3,
        "variance[z]": 0.15,
        "cor[Intercept, z]": 0.47,
    }.items():
        assert estimate(fit, name).lower < truth < estimate(fit, name).upper
    matrix = fit.covariance(1)
    assert matrix.variance * matrix.factors["effect"][1, 1] == pytest.approx(
        estimate(fit, "variance[z]").estimate
    )
    assert list(fit.correlations(1).index) == [("Intercept", "z")]


def test_rw2_is_the_intrinsic_second_order_walk():
    times = 5.0 * np.arange(9)
    steps = np.diff(np.eye(9), 2, axis=0)
    np.testing.assert_allclose(
        kf.kernels.rw2().matrix(times), np.linalg.pinv(steps.T @ steps), atol=1e-9
    )
    fits = [kf.glmm("y ~ s(x) + rw2(year)", d) for d in (DATA, DATA.assign(year=-DATA.year))]
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-6)
    assert fits[0].predict(
        pd.DataFrame({"year": range(2000, 2012)}), term=1
    ).estimate.sum() == pytest.approx(0, abs=1e-8)
    ahead = fits[0].predict(pd.DataFrame({"year": range(2010, 2015)}), term=1)
    np.testing.assert_allclose(np.diff(ahead.estimate, 2), 0, atol=1e-8)
    assert (np.diff(ahead.se) > 0).all()


def test_a_shared_parameter_is_one_parameter():
    data = table("gaussian", sites=25, complete=True)
    terms = "r ~ z + exponential(x, y, range={0}) + exponential(x, y, range={0}):iid(time)"
    data["r"] += kf.simulate(
        terms.format('"a"').replace("z + ", "0 + "),
        data,
        params={
            "a": 0.4,
            "dispersion": 1e-6,
            'exponential(x, y, range="a").variance': 1,
            'exponential(x, y, range="a"):iid(time).variance': 3,
        },
    )[0]
    fit = kf.glmm(terms.format('"a"'), data)
    ranges = fit.params.query("parameter == 'range'")
    assert fit.n_parameters == 6 and ranges.estimate.nunique() == ranges.se.nunique() == 1
    best = ranges.estimate.iloc[0]
    held = [kf.glmm(terms.format(best * k), data).loglik for k in (0.9, 1, 1.1)]
    assert held[1] == pytest.approx(fit.loglik, abs=1e-5) and held[1] > max(held[::2])
    assert kf.glmm(fit.formula, data, fixed={"a": 1.1 * best}).loglik == pytest.approx(
        held[2], abs=1e-5
    )
    assert fit.profile("a").lower.iloc[0] < best


@pytest.mark.parametrize("kernel", ["bym2", "leroux"])
def test_the_prior_on_mix_has_its_stated_probability(kernel):
    fit = kf.glmm(
        f"r ~ {kernel}(site)", table(), "poisson", neighbours=EDGES, priors={"mix": (0.4, 0.7)}
    )
    (prior,) = fit.model.parameters.priors.values()
    below = integrate.quad(lambda x: np.exp(prior.log_density(x)), -25, np.log(0.4 / 0.6))[0]
    assert below == pytest.approx(0.7, abs=1e-5)
    assert np.isfinite(estimate(fit, "mix").se)


def test_common_factors_recover_the_correlations():
    rng = np.random.default_rng(1)
    loadings = rng.normal(size=(8, 2))
    truth = loadings @ loadings.T + np.eye(8) / 2
    data = pd.DataFrame(
        {"plot": np.repeat(range(150), 16), "species": np.tile(list("abcdefgh"), 300)}
    )
    field = np.tile(rng.multivariate_normal(np.zeros(8), truth, 150), 2).ravel()
    fit = kf.glmm(
        "y ~ 0 + species + iid(plot):factors(species, rank=2)",
        data.assign(y=field + rng.normal(size=2400)),
    )
    found, sd = fit.correlations(), np.sqrt(truth.diagonal())
    errors = (found.estimate - (truth / sd / sd[:, None])[np.triu_indices(8, 1)]) / found.se
    assert np.abs(errors).max() < 3.5 and 0.5 < errors.std() < 1.5
    assert {"loading[b, 2]", "sd[h]"} < set(
        fit.params.parameter
    ) and fit.n_parameters == 8 + 15 + 8 + 1


MODELS = [
    ("count ~ s(x) + (z | g)", "nbinom2", {"dispersion": "~ gear + z"}),
    ("sparse ~ s(x, by=gear) + (1 | g)", "zinbinom2", {"zero": "0 + gear + z"}),
    ("sparse ~ s(x) + rw2(year) + (1 | g)", "delta_nbinom2", {"dispersion": "~ gear"}),
    ("y ~ s(x, z, k=8) + (1 | g)", "gaussian", {"dispersion": "~ 0 + gear", "reml": True}),
]


@pytest.mark.parametrize("method", [Laplace, ExpectationPropagation])
@pytest.mark.parametrize(("formula", "family", "options"), MODELS[:3])
def test_gradients_with_a_formula_for_the_family(formula, family, options, method):
    fit = kf.glmm(formula, DATA[:200], family, method="laplace", **options).named_part(None)
    objective, rng = method(fit.model, False), np.random.default_rng(0)
    x = fit.model.working([p.start for p in fit.model.parameters]) + rng.normal(
        0, 0.1, len(fit.optimum.x)
    )
    point = objective.evaluate(x, None, 1e-11)
    values = [
        [objective.evaluate(x + s * h, point, 1e-11).value for h in 1e-3 * np.eye(len(x))]
        for s in (1, -1)
    ]
    np.testing.assert_allclose(point.gradient, np.subtract(*values) / 2e-3, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize(("formula", "family", "options"), MODELS)
def test_everything_works_and_survives_saving(formula, family, options, tmp_path):
    fit = kf.glmm(formula, DATA, family, **options)
    fit.save(tmp_path / "fit")
    for other in (kf.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(other.predict(DATA[:20]), fit.predict(DATA[:20]), rtol=1e-4)
        pd.testing.assert_frame_equal(other.params, fit.params, rtol=1e-5)
    y, band = fit.observed, fit.predict(interval="observation")
    assert 0.93 < np.mean((band.lower <= y) & (y <= band.upper)) < 0.995
    assert abs(fit.residuals().std() - 1) < 0.1
    assert fit.total().estimate.iloc[0] == pytest.approx(
        fit.draws(n=200).sum(axis=1).mean(), rel=0.05
    )
    scores = kf.cross_validate(fit, folds=3).rows["log_score"]
    assert scores.sum() == pytest.approx(fit.loo().elpd, rel=0.06)
    assert max(map(len, fit.summary().splitlines())) <= 100


def test_a_familys_coefficients_are_recovered():
    fit = kf.glmm(
        "sparse ~ s(x) + (z | g)", plots(3000), "zinbinom2", dispersion="~ gear", zero="~ z"
    )
    truth = {
        "dispersion[Intercept]": 0,
        "dispersion[gear[T.trap]]": np.log(6),
        "zero[Intercept]": -1,
        "zero[z]": 1,
    }
    for name, value in truth.items():
        assert abs(estimate(fit, name).estimate - value) < 3 * estimate(fit, name).se < 1
    without = DATA.drop(columns="gear")
    np.testing.assert_allclose(fit.predict(without), fit.predict(DATA))
    with pytest.raises(kf.InputError, match="columns of the formula for the dispersion"):
        fit.predict(without, interval="observation")


def test_the_mean_allows_for_the_error_of_the_zero_inflation():
    fit = kf.glmm("sparse ~ 1", DATA.assign(sparse=DATA["sparse"].clip(0, 3)), "zipoisson")
    mean = fit.predict(DATA[:1]).iloc[0]
    rate, zero = np.exp(fit.coef.estimate.iloc[0]), fit.params.estimate.iloc[0]
    assert mean.se == pytest.approx(
        np.sqrt(mean.estimate * (1 + zero * rate) / len(DATA)), rel=0.01
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ s(year, k=20)", {}, r"s\(year, k=20\): k must be from 3 up to .* 12"),
        ("y ~ s(x, z, year)", {}, "one or two variables"),
        ("y ~ s(x, k=1e6)", {}, "limit is 500"),
        ("y ~ s(x, I(2*x))", {}, "lie on a line"),
        ("y ~ s(x, bs='cr')", {}, "wrong keyword"),
        ("y ~ s(gear)", {}, "gear"),
        ("y ~ s(x, by=C(eta))", {}, r"iid\(C\(eta\)\)"),
        ("y ~ (z + I(2*z) | g)", {}, "collinear"),
        ("y ~ rw2(I(year > 2005))", {}, "three or more times"),
        ("y ~ iid(g):factors(gear)", {}, "too few for 2 common factors"),
        ('y ~ exponential(x, range="a") + ar1(year, rho="a")', {}, "not alike"),
        ('y ~ exponential(x, range="10")', {}, "without quotes"),
        ("y ~ z", {"zero": "~ z"}, "gaussian family has no zero"),
        ("y ~ z", {"dispersion": "~ (1 | g)"}, "fixed effects alone"),
        ("y ~ z", {"dispersion": "~ vessel"}, "no column 'vessel'"),
        ("y ~ z", {"dispersion": 2.0}, "must be a formula"),
        ("count ~ z", {"family": "delta_poisson", "zero": "~ z"}, "pair of formulas"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(kf.KronfitError, match=message):
        kf.glmm(formula, DATA, **options)
