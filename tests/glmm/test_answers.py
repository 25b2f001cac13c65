"""Answers that are easy to get wrong: infinite coefficients, scales, totals and leave-one-out."""

import math
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from glmm_cases import USUAL, Oracle, survey
from scipy import special, stats

import kronfit as kf
from kronfit.kernels import Parameter, Positive
from kronfit.spacetime.estimation import estimate, neighbours, ridge
from kronfit.spacetime.search.objective import Step

DATA = survey().assign(k=lambda d: np.array(list("abc"))[d.site % 3], size=10)


def failing(fit):
    return [finding.name for finding in fit.check().failures]


def test_a_walk_sums_to_zero_and_is_the_same_backwards():
    areas, years = [(k, k + 1) for k in range(29)], [(t, t + 1) for t in range(11)]
    model = "r ~ z + icar(site) + {0} + icar(site):{0}".format
    options = {"neighbours": areas, "objects": {"years": years}, "method": "laplace"}
    wanted = kf.glmm(model('icar(time, graph="years")'), DATA, "poisson", **options)
    for data in (DATA.assign(time=-DATA.time), DATA):
        fit = kf.glmm(model("rw1(time)"), data, "poisson", solver="markov", **options)
        assert fit.loglik == pytest.approx(wanted.loglik, abs=1e-4)
    series = pd.DataFrame({"site": 3, "time": range(12), "z": 0})
    assert fit.predict(series, term=2).estimate.sum() == pytest.approx(0, abs=1e-8)


def test_a_long_walk_needs_no_matrix():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"t": np.arange(30_000), "r": np.cumsum(rng.normal(0, 0.1, 30_000))})
    fit = kf.glmm("r ~ rw1(t)", data.assign(r=data.r + rng.normal(size=len(data))))
    assert fit.solver == "spectral"
    np.testing.assert_allclose(fit.params.estimate, [0.01, 1], rtol=0.15)
    assert fit.coef.estimate.item() == pytest.approx(data.r.mean(), abs=0.03)
    assert np.abs(fit.simulate(n=3).mean(axis=1) - data.r.mean()).max() < 0.05


@pytest.mark.parametrize("level", ["a", "c"])
@pytest.mark.parametrize(
    ("family", "link", "value"),
    [("binomial", link, v) for link in ("logit", "probit", "cloglog") for v in (0, 10)]
    + [("binomial", "log", 10), ("nbinom2", "log", 0), ("zipoisson", "log", 0)]
    + [("poisson", "identity", 0), ("poisson", "sqrt", 0), ("tweedie", "inverse", 0)],
)
def test_a_level_at_its_limit_leaves_the_rest_as_it_is(level, family, link, value):
    rng = np.random.default_rng(0)
    usual = rng.binomial(10, special.expit(-0.4 + rng.normal(0, 0.3, 12)[DATA.time]))
    usual = usual * rng.gamma(5, 0.2, len(usual)) if family == "tweedie" else usual
    data = DATA.assign(r=np.where(DATA.k == level, value, usual))
    options = {
        "link": link,
        "trials": "size" if family == "binomial" else None,
        "method": "laplace",
    }
    rest = data[data.k != level]
    fit, without = (kf.glmm("r ~ k + (1 | time)", d, family, **options) for d in (data, rest))
    sign = (1 if value else -1) * (-1 if link == "inverse" else 1)
    assert fit.coef.estimate["Intercept" if level == "a" else "k[T.c]"] == sign * math.inf
    assert "separation" in failing(fit)
    assert fit.loglik == pytest.approx(without.loglik, abs=1e-4)
    assert fit.n_parameters == without.n_parameters + 1
    np.testing.assert_allclose(fit.predict(rest), without.predict(rest), rtol=0.01)
    with pytest.warns(kf.FitWarning, match="separation|boundary"):
        limit = fit.predict(data[data.k == level])
    np.testing.assert_allclose(limit.estimate, value / 10, atol=1e-12)
    assert limit.se.isna().all()
    assert (fit.simulate(n=2)[:, data.k == level] == value).all()
    assert np.isfinite(fit.residuals()).all() and np.isfinite(fit.loo().elpd)


@pytest.mark.parametrize("always", [True, False])
def test_an_index_with_a_year_of_no_zeros_or_only_zeros(always, tmp_path):
    rng, formula = np.random.default_rng(0), "mass ~ 0 + C(time) + exponential(x, y)"
    data = survey(times=5, missing=0, Intercept=0.0, rho=0.99)
    caught = np.where(data.time == 2, always, data.r > 0)
    data["mass"] = caught * rng.gamma(3, (1 + data.r) / 3)
    kf.glmm(formula, data, "delta_gamma").save(tmp_path / "fit")
    fit = kf.load(tmp_path / "fit")
    index = fit.total(data, by="time")
    if always:
        nearly = kf.glmm(formula, data, "delta_gamma", fixed={"presence.C(time)[2]": 25})
        np.testing.assert_allclose(index, nearly.total(data, by="time"), rtol=0.01, atol=1e-6)
    else:
        assert index.estimate[2] == index.lower[2] == 0 and np.isnan(index.upper[2])
        assert np.isnan(fit.coef.estimate["positive", "C(time)[2]"])
        others = kf.glmm(formula, data[data.time != 2], "delta_gamma").total(by="time")
        np.testing.assert_allclose(index.drop(2), others, rtol=0.01, atol=1e-6)
        assert not fit.draws(data[data.time == 2], 5).any()


def test_an_unstructured_term_absorbs_the_residual_variance():
    data = survey("gaussian", 60, 4, missing=0, dispersion=0.3)
    fit = kf.glmm("r ~ 0 + C(time) + unstructured(time):iid(site)", data)
    wide = data.pivot(index="site", columns="time", values="r")
    law = stats.multivariate_normal(wide.mean(), wide.cov(ddof=0))
    assert fit.loglik == pytest.approx(law.logpdf(wide).sum(), abs=1e-3)
    assert "none apart from the random terms" in fit.summary()
    found = fit.correlations()
    np.testing.assert_allclose(
        found.estimate, wide.corr().to_numpy()[np.triu_indices(4, 1)], atol=1e-3
    )
    np.testing.assert_allclose(found.se, (1 - found.estimate**2) / 60**0.5, rtol=0.02)
    shown = fit.params.set_index("parameter").loc["cor[1, 3]"]
    np.testing.assert_allclose(shown[found.columns].astype(float), found.loc[(1, 3)])
    with pytest.raises(kf.InputError, match="no correlation between labelled"):
        kf.glmm(USUAL, DATA, "poisson").correlations()


@pytest.mark.parametrize(
    ("response", "undo"),
    [
        ("log(v)", np.exp),
        ("sqrt(v)", np.square),
        ("log10(v + 1)", lambda y: 10**y - 1),
        ("I(2 * v^0.25 - 1)", lambda y: ((y + 1) / 2) ** 4),
        ("I(-log(v / 3))", lambda y: 3 * np.exp(-y)),
    ],
)
def test_the_original_scale_agrees_with_simulation(response, undo):
    data = survey("gaussian", Intercept=3.0, z=0.2, variance=0.15, dispersion=0.1)
    data["v"], new = np.exp(data.r), data[:20].assign(time=12)
    fit = kf.glmm(USUAL.replace("r ~", f"{response} ~"), data)
    values = undo(fit.simulate(new, 20_000, conditional=True))
    found = fit.predict(new, "original", interval="observation", exceed=25)
    np.testing.assert_allclose(found.estimate, values.mean(0), rtol=0.03)
    np.testing.assert_allclose(found.se, values.std(0), rtol=0.06)
    np.testing.assert_allclose(
        found[["lower", "upper"]].T, np.quantile(values, [0.025, 0.975], 0), rtol=0.1
    )
    np.testing.assert_allclose(found.exceedance, (values > 25).mean(0), atol=0.015)
    sums, total = fit.draws(new, 4000, scale="original").sum(1), fit.total(new, scale="original")
    np.testing.assert_allclose(total.iloc[0, :2], [sums.mean(), sums.std()], rtol=0.06)
    for ambiguous in (lambda: fit.total(new), lambda: fit.predict(new, exceed=25)):
        with pytest.raises(kf.InputError, match='scale="original"'):
            ambiguous()
    assert fit.total(new, scale="response").estimate.item() == pytest.approx(
        fit.predict(new).estimate.sum()
    )


def test_a_response_that_cannot_be_undone_is_refused():
    fit = kf.glmm("I(1 / (r + 1)) ~ z", DATA)
    with pytest.raises(kf.InputError, match="cannot be undone"):
        fit.predict(scale="original")
    assert kf.glmm("I(r > 0) ~ z", DATA, "binomial").total().estimate.item() == pytest.approx(
        (DATA.r > 0).sum()
    )


def test_rates_need_no_offset():
    fit = kf.glmm(USUAL + " + offset(log(area))", DATA.assign(area=1 + DATA.site % 4), "poisson")
    unit = DATA.assign(area=1)
    for rows in (DATA, None):
        pd.testing.assert_frame_equal(fit.predict(rows, offset=False), fit.predict(unit))
    pd.testing.assert_frame_equal(fit.total(DATA, offset=False), fit.total(unit))
    with pytest.raises(kf.InputError, match=r"offset\(log"):
        kf.glmm(USUAL + " + offset(days)", DATA.assign(days=10 * DATA.site), "poisson")


@pytest.mark.parametrize(
    ("family", "variance"), [("poisson", 1.0), ("poisson", 2.5), ("binomial", 2.5)]
)
def test_the_interval_of_a_total_holds_in_a_far_forecast(family, variance):
    held = {"Intercept": -2.0, "z": 0.5, "variance": variance, "range": 0.05, "rho": 0.7}
    fit, far = (
        kf.glmm(USUAL, survey(family, **held), family, fixed=held),
        DATA[:150].assign(time=lambda d: 99 + d.time),
    )
    sums, total = fit.draws(far, 20_000).sum(1), fit.total(far).iloc[0]
    assert 0.94 < ((sums > total.lower) & (sums < total.upper)).mean() < 0.98
    assert total.uninformed == 1
    pd.testing.assert_frame_equal(fit.total(far[::-1]), fit.total(far))


def test_the_uninformed_share_of_a_total():
    fit = kf.glmm(USUAL, survey(Intercept=3.0), "poisson")
    both = pd.concat([DATA, DATA.assign(time=DATA.time + 99)], ignore_index=True)
    parts = fit.predict(both).estimate.groupby(both.time > 50).sum()
    assert fit.total(both).uninformed.item() == pytest.approx(parts[True] / parts.sum())


def test_a_variance_at_zero_gives_no_interval_of_zero_width():
    data = survey("gaussian", dispersion=0.3)
    fit = kf.glmm("r ~ z + iid(g)", pd.concat([data.assign(g=0), data.assign(g=1)]))
    new = pd.DataFrame({"z": 0, "g": [0, 7]})
    upper = fit.profile("iid(g).variance", level=0.683).upper.item()
    assert fit.predict(new, term=0).se[1] ** 2 == pytest.approx(upper, rel=0.7)
    exact = kf.glmm(USUAL, survey("gaussian", dispersion=1e-9, seed=2))
    assert exact.params.estimate.iloc[-1] < 1e-5
    se = exact.predict().se
    assert se.min() > 0.03
    np.testing.assert_allclose(exact.draws(n=2000).std(0), se, rtol=0.1)
    assert exact.total(by="time").se.min() > 0.1


def test_leave_one_out_is_exact_for_gaussian_data():
    data = survey("gaussian", 8, 6, dispersion=0.3)
    fit = kf.glmm(USUAL, data)
    held = dict(zip(fit.params.parameter, fit.params.estimate, strict=True))
    oracle, found = Oracle(fit.model, fit.optimum.x, flat=1e6), fit.loo()
    mean, sd = data.r - oracle.a / oracle.G.diagonal(), oracle.G.diagonal() ** -0.5
    np.testing.assert_allclose(found.rows.log_score, stats.norm.logpdf(data.r, mean, sd), atol=1e-3)
    refit = kf.glmm(USUAL, data[1:], fixed=held).predict(data[:1])
    assert found.rows.estimate[0] == pytest.approx(refit.estimate.item(), abs=1e-3)
    assert found.se == pytest.approx(found.rows.log_score.std(ddof=0) * len(data) ** 0.5)


@pytest.mark.parametrize(
    ("formula", "family", "method"),
    [
        (USUAL, "poisson", "laplace"),
        (USUAL, "poisson", "ep"),
        ("r ~ z + (1 | site)", "poisson", "ep"),
        ("r ~ z", "poisson", "auto"),
        ("r ~ z + (1 | site)", "delta_lognormal", "ep"),
    ],
)
def test_leave_one_out_agrees_with_refits(formula, family, method):
    data = survey(sites=12, times=8, Intercept=0.5, variance=0.6)
    first = kf.glmm(formula, data, family, method=method).params
    names = [".".join(key) for key in zip(first.term, first.parameter, strict=True)]
    parts = [f"{key[0]}." if isinstance(key, tuple) else "" for key in first.index]
    held = dict(zip(map(str.__add__, parts, names), first.estimate, strict=True))
    fit = kf.glmm(formula, data, family, method=method, fixed=held)
    refits, found = kf.cross_validate(fit, np.arange(len(data))).rows, fit.loo()
    assert abs(found.elpd - refits.log_score.sum()) < 0.015 * len(data)
    assert np.abs(found.rows.estimate / refits.estimate - 1).mean() < 0.02
    assert found.calibration == pytest.approx(refits.estimate.sum() / data.r.sum(), rel=0.02)


def test_overprediction_is_found_and_shown():
    """Empty patches make a normal field too variable, and its lognormal mean far too large."""
    data, rng = survey(sites=50, times=16), np.random.default_rng(0)
    data["r"] = rng.poisson(20, len(data)) * (rng.random(len(data)) < 0.5)
    fit = kf.glmm("r ~ iid(site):iid(time)", data, "poisson")
    assert fit.loo().calibration > 2
    for answer in (fit.predict, fit.total, lambda: fit.draws(n=2)):
        with pytest.warns(kf.FitWarning, match="calibration"):
            answer()


def test_advice_leaves_out_a_prior_that_is_there():
    data = survey(sites=12, range=0.001, Intercept=2.0)

    def advice(**options):
        fit = kf.glmm(USUAL, data.assign(x=data.site, y=0), "poisson", **options)
        return " ".join(finding.message for finding in fit.check().failures)

    assert "poorly identified" in (given := advice(priors={"range": (0.05, 0.5)}))
    assert "prior" not in given


class Tent(kf.kernels.Stationary):
    """Positive semidefinite on a line, but not in the plane."""

    name = "tent"
    bounds = {"scale": (0, math.inf)}  # noqa: RUF012

    def parameters(self, points):
        return [Parameter("scale", Positive(), 0.3, 0.29, 0.31)]

    def evaluate(self, distance, values):
        return np.maximum(1 - distance / values["scale"], 0)


def test_a_kernel_that_is_no_covariance_is_refused():
    data = pd.MultiIndex.from_product(
        [np.arange(12) * 0.3 / 2**0.5] * 2, names=["x", "y"]
    ).to_frame(index=False)
    data["r"] = np.random.default_rng(0).normal(size=len(data))
    with pytest.raises(kf.InputError, match="tent is not positive semidefinite"):
        kf.glmm("r ~ mine(x, y)", data, objects={"mine": Tent})
    assert np.isfinite(kf.glmm("r ~ mine(x)", data, objects={"mine": Tent}).loglik)


def test_a_second_peak_is_found():
    """A weak field may be broad or local, and persist or alternate."""
    for seed in range(6):
        data = survey("gaussian", 12, 8, seed, variance=0.15, rho=-0.7, dispersion=1.0)
        starts = [{"rho": rho, "range": size} for rho in (-0.9, 0.9) for size in (0.02, 2.0)]
        assert (
            kf.glmm(USUAL, data).loglik
            > max(kf.glmm(USUAL, data, start=s).loglik for s in starts) - 0.05
        )


def presences_that_look_like_noise():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"t": range(300), "z": rng.normal(size=300)})
    data["r"] = (data.z + rng.uniform(-1, 1, size=300) > 0) * 1
    return {"formula": "r ~ z + ar1(t)", "data": data, "family": "binomial", "fixed": {"rho": 0.1}}


def test_a_variance_that_binary_data_cannot_tell_from_noise_is_restrained(tmp_path):
    model = presences_that_look_like_noise()
    free, guided = kf.glmm(**model), kf.glmm(**model, priors={"variance": (4, 0.05)})
    assert guided.params.estimate[0] < 2 and not failing(guided)
    assert free.params.estimate[0] == pytest.approx(guided.params.estimate[0], rel=0.02)
    assert failing(free) == ["curvature"] and "5% of being above 4" in str(free.check())
    free.save(tmp_path / "fit.kfit")
    assert kf.load(tmp_path / "fit.kfit").summary() == free.summary()
    assert len(kf.compare(free, kf.glmm("r ~ z", model["data"], "binomial"))) == 2
    loose = kf.glmm(**model, priors={"variance": (100, 0.5)})
    assert loose.params.estimate[0] > 10 and loose.loglik < free.loglik + 2


def test_under_reml_a_variance_whose_likelihood_rises_for_ever_is_restrained():
    model = presences_that_look_like_noise() | {"reml": True}
    free, guided = kf.glmm(**model), kf.glmm(**model, priors={"variance": (4, 0.05)})
    assert free.model.options.restrained
    np.testing.assert_allclose(free.coef, guided.coef, rtol=0.02)


def test_a_search_ends_early_on_the_ridge_for_the_same_answer(monkeypatch):
    def fit():
        reached, watch = [], ridge.Ridge.watch
        with monkeypatch.context() as patch:
            patch.setattr(ridge.Ridge, "watch", lambda *a: reached.append(a) or watch(*a))
            return kf.glmm(**presences_that_look_like_noise()).coef, len(reached)

    early, fewer = fit()
    monkeypatch.setattr(ridge, "SLIGHT", -np.inf)
    late, more = fit()
    assert fewer < more - 10
    np.testing.assert_allclose(early, late)


def test_a_step_across_a_sharp_peak_is_not_taken_for_a_ridge():
    model = kf.glmm(**presences_that_look_like_noise(), method="laplace").model
    below, above = (Mock(x=np.r_[0.0, 0.0, x], value=-2.0) for x in (2.0, 2.6))
    watcher = ridge.Ridge(model)
    for point in (below, above):
        watcher.watch(Step(point.value, 2.0), point)
    with pytest.raises(ridge.RunsAway):
        watcher.watch(Step(above.value, 0.01), above)


def test_a_variance_that_ran_away_is_no_answer_if_the_fit_with_a_prior_fails(monkeypatch):
    def optimum_of(model, *rest):
        if model.options.restrained:
            raise kf.ConvergenceError("with a prior")
        return neighbours.optimum_of(model, *rest)

    monkeypatch.setattr(estimate, "optimum_of", optimum_of)
    with pytest.raises(kf.ConvergenceError, match="with a prior"):
        kf.glmm(**presences_that_look_like_noise())


def test_restraint_does_not_depend_on_a_covariates_unit():
    data = presences_that_look_like_noise()["data"]
    fits = [
        kf.glmm("r ~ z + u:ar1(t, rho=0.1)", data.assign(u=unit), "binomial") for unit in (1e-3, 50)
    ]
    assert all(fit.model.options.restrained for fit in fits)
    np.testing.assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-3)
