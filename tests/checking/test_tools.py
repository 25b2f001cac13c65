"""Residuals, cross-validation, comparison and the separability check, on small simulated data."""

import copy
import json
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

import kronfit as kf
from kronfit.spacetime.assessment.folds import make_folds
from kronfit.spacetime.assessment.interaction import interaction_scores
from kronfit.spacetime.assessment.separability import add_separable_term
from kronfit.spacetime.families import Response

FIELD = "exponential(east, north):ar1(year)"


def survey(sites=14, times=8, fields=((0.7, 0.3, 0.6),), seed=0):
    """Shuffled rows of an incomplete grid, under an index that is not their position."""
    rng = np.random.default_rng(seed)
    places, lag = rng.random((sites, 2)), np.abs(np.subtract.outer(*[np.arange(times)] * 2))
    eta = sum(
        np.linalg.cholesky(variance * rho**lag)
        @ rng.normal(size=(times, sites))
        @ np.linalg.cholesky(np.exp(-cdist(places, places) / reach)).T
        for variance, reach, rho in fields
    ).ravel()
    n, site = len(eta), np.tile(np.arange(sites), times)
    data = pd.DataFrame({"site": site, "year": 2001 + np.arange(n) // sites})
    data[["east", "north"]] = places[site]
    data["x"], data["effort"] = rng.normal(size=n), rng.uniform(0.2, 5, n)
    eta = eta + 0.5 * data["x"]
    data["real"] = rng.normal(eta, 0.4)
    data["count"] = rng.poisson(data["effort"] * np.exp(eta))
    data["n"] = rng.integers(1, 9, n)
    data["hits"] = rng.binomial(data["n"], stats.logistic.cdf(eta))
    data["catch"] = (rng.logistic(size=n) < 0.5 + eta) * rng.gamma(3, np.exp(eta) / 3)
    data["catch"] *= data["effort"]
    return data.sample(frac=0.9, random_state=seed).rename(index="r{}".format)


@pytest.fixture(scope="module")
def data():
    return survey()


@pytest.fixture(scope="module")
def counts(data):
    return kf.glmm(f"count ~ x + offset(log(effort)) + {FIELD}", data, "poisson")


@pytest.fixture(scope="module")
def hurdle(data):
    holed = data.assign(catch=data["catch"].mask(np.arange(len(data)) % 17 == 3))
    return kf.glmm(f"catch ~ x + offset(log(effort)) + {FIELD}", holed, "delta_gamma")


@pytest.mark.parametrize(
    ("left", "options"),
    [
        ("real ~", {}),
        ("count ~ offset(log(effort)) +", {"family": "poisson"}),
        ("hits ~", {"family": "binomial", "trials": "n"}),
        ("catch ~ offset(log(effort)) +", {"family": "delta_gamma"}),
    ],
)
def test_residuals_are_uniform_under_the_true_model(left, options):
    data = survey(40, 40)
    fit = kf.glmm(f"{left} x + {FIELD}", data, **options)
    uniform = fit.residuals(scale="uniform")
    assert uniform.index.equals(data.index)
    assert stats.kstest(uniform, "uniform").pvalue > 0.01
    assert fit.residuals().std() == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(stats.norm.cdf(fit.residuals()), uniform)
    assert not fit.residuals(rng=1).equals(fit.residuals())
    if not options:  # the reason for the draw
        at_mode = fit.family.cdf(Response(fit.rows.y), fit.optimum.eta, fit.family_values)[1]
        assert stats.kstest(at_mode, "uniform").pvalue < 1e-6


def test_residuals_show_a_wrong_family():
    data = survey(20, 20)
    data["count"] = np.random.default_rng(1).negative_binomial(1, 0.1, len(data))
    fit = kf.glmm("count ~ x + (1 | site)", data, "poisson")
    assert stats.kstest(fit.residuals(), "norm").pvalue < 1e-6


def test_residuals_do_not_share_noise_with_data_from_the_same_seed():
    data, params = survey(30, 20), {"Intercept": 0, "variance": 1, "range": 0.3, "rho": 0.5}
    data["y"] = kf.simulate(f"y ~ {FIELD}", data, params=params | {"dispersion": 1})[0]
    assert kf.glmm(f"y ~ {FIELD}", data).residuals().std() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("by", ["row", "site", "block", "time"])
def test_a_fold_equals_a_fit_to_the_other_rows(data, counts, by):
    rows = kf.cross_validate(counts, by, folds=3).rows
    held = rows[rows["fold"] == rows["fold"].max()]
    alone = kf.glmm(counts.formula, data.drop(held.index), "poisson")
    np.testing.assert_allclose(
        held["estimate"], alone.predict(data.loc[held.index])["estimate"], rtol=2e-3
    )
    assert held["observed"].tolist() == data.loc[held.index, "count"].tolist()


def test_gaussian_scores_equal_those_of_a_fit_by_hand(data):
    formula = f"real ~ x + {FIELD}"
    result = kf.cross_validate(kf.glmm(formula, data), "time", folds=2, horizon=3, level=0.8)
    assert result.folds.index.tolist() == [2007, 2008]
    for year, held in result.rows.groupby("fold"):
        assert held.index.equals(data.index[data["year"] == year])
        alone = kf.glmm(formula, data[data["year"] <= year - 3])
        law = alone.predict(data.loc[held.index], interval="observation")
        exact = stats.norm.logpdf(held["observed"], law["estimate"], law["se"])
        np.testing.assert_allclose(held["log_score"], exact, atol=5e-3)
        np.testing.assert_allclose(held["estimate"], law["estimate"], atol=2e-3)
    errors = result.rows["observed"] - result.rows["estimate"]
    assert result.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert json.loads(json.dumps(result.to_dict()))["folds"][0]["fold"] == "2007"
    assert "80% intervals" in repr(result)


def test_hurdle_folds_follow_the_users_rows(data, hurdle):
    result = kf.cross_validate(hurdle, data["site"] % 2)
    rows = result.rows
    assert len(rows) == hurdle.n_obs < len(data)
    assert rows["fold"].tolist() == (data.loc[rows.index, "site"] % 2).tolist()
    np.testing.assert_array_equal(rows["observed"], data.loc[rows.index, "catch"])
    held, rest = (data.loc[rows.index[rows["fold"] == k]] for k in (0, 1))
    alone = kf.glmm(hurdle.parts.positive.formula, rest, "delta_gamma", start=hurdle)
    ratio = rows.loc[held.index, "estimate"] / alone.predict(held)["estimate"]
    np.testing.assert_allclose(ratio, 1, atol=5e-3)
    assert 0.85 < result.coverage <= 1


def test_the_true_model_forecasts_better_and_covers():
    data = survey(25, 12)
    true, poor = (
        kf.cross_validate(kf.glmm(f"hits ~ x + {term}", data, "binomial", trials="n"))
        for term in (FIELD, "(1 | site)")
    )
    assert true.log_score > poor.log_score and true.crps < poor.crps and true.rmse < poor.rmse
    assert true.rows["estimate"].mean() == pytest.approx(data["hits"].mean(), rel=0.03)
    assert true.coverage == pytest.approx(0.95, abs=0.035)


def test_sites_stay_whole_and_blocks_are_compact(data, counts):
    spread = {}
    for by in ("site", "block"):
        plan = make_folds(counts.design, counts.rows, by, 4, None, 1, np.random.default_rng(0))
        sites = data.assign(fold=plan.code).drop_duplicates(["site", "fold"])
        assert sorted(sites["fold"].value_counts()) == [3, 3, 4, 4]
        spread[by] = sites.groupby("fold")[["east", "north"]].var().sum().sum()
    assert spread["block"] < spread["site"] / 2


def test_blocks_on_a_graph_are_runs_of_neighbours(data):
    order = np.random.default_rng(0).permutation(14)
    edges = pd.DataFrame({"a": [*order[:12], order[13]], "b": [*order[1:13], order[13]]})
    fit = kf.glmm("real ~ leroux(site):ar1(year)", data, neighbours=edges)
    rows = kf.cross_validate(fit, "block", folds=3).rows
    along = rows["fold"].groupby(data["site"]).first()[order[:13]]
    assert np.count_nonzero(np.diff(along)) == 2


@pytest.mark.parametrize(
    ("term", "options", "message"),
    [
        (FIELD, {"by": "year"}, "fold label"),
        (FIELD, {"by": [1, 2]}, "one fold label for each"),
        (FIELD, {"folds": 1}, "at least 2"),
        (FIELD, {"by": "site", "folds": 15}, "there are 14"),
        (FIELD, {"by": "time", "folds": 7}, "there are 8"),
        (FIELD, {"by": "site", "axis": "depth"}, "east, north"),
        (FIELD, {"level": 95}, "level"),
        ("(1 | site)", {"by": "time"}, "axis="),
        ("(1 | site) + (1 | n)", {"by": "site"}, "axis="),
        ("(1 | site)", {"by": "block"}, "coordinates or a graph"),
        ("C(year) + iid(site):ar1(year)", {"by": "time"}, "without fold 2004.*random term"),
    ],
)
def test_folds_that_cannot_be_made(data, term, options, message):
    with pytest.raises(kf.InputError, match=message):
        kf.cross_validate(kf.glmm(f"real ~ {term}", data), **options)


def test_axes_are_found_from_the_formula(data):
    dated = data.assign(day=pd.to_datetime(data["year"].astype(str)))
    for term, last in (
        ("exponential(east, north):iid(year)", 2008),
        ("iid(site):ar1(day)", dated["day"].max()),
    ):
        fit = kf.glmm(f"real ~ {term}", dated)
        assert kf.cross_validate(fit, "time", folds=1).folds.index.tolist() == [last]
        rows = kf.cross_validate(fit, "site", folds=2).rows
        assert rows["fold"].groupby(data["site"]).nunique().max() == 1


def test_a_dask_cluster_gives_the_same_answers(counts):
    distributed = pytest.importorskip("distributed")

    def answers():
        return kf.cross_validate(counts, folds=3).rows, kf.check_separability(counts, simulations=5)

    rows, test = answers()
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        far_rows, far_test = answers()
    pd.testing.assert_frame_equal(far_rows, rows, rtol=1e-9)
    np.testing.assert_allclose(far_test.details["simulated"], test.details["simulated"], rtol=1e-9)


def test_threads_give_the_same_answers(counts):
    alone = kf.check_separability(counts, simulations=12)
    with joblib.parallel_config(backend="threading"):
        shared = kf.check_separability(counts, simulations=12, workers=3)
    np.testing.assert_allclose(shared.details["simulated"], alone.details["simulated"], rtol=1e-9)


def test_compare_ranks_by_aic_whatever_the_order_of_rows(data, counts, hurdle):
    shuffled = data.sample(frac=1, random_state=1).reset_index(drop=True)
    plain = kf.glmm("count ~ x", shuffled, "nbinom2")
    rescaled = kf.glmm("count ~ x", data.assign(x=data["x"] * 10), "poisson")
    table = kf.compare(plain=plain, field=counts)
    assert table.index.tolist() == ["field", "plain"]
    assert table["delta_aic"].tolist() == [0, plain.aic - counts.aic]
    assert not table["tied"].any()
    assert kf.compare([rescaled, counts]).index.tolist() == [1, 0]
    tweedie = kf.glmm("catch ~ x", hurdle.parts.positive.design.frame, "tweedie")
    assert set(kf.compare(hurdle, tweedie)["family"]) == {"delta_gamma", "tweedie"}


def test_compare_allows_for_monte_carlo_error(counts):
    def noisy(change, error):
        fit = copy.copy(counts)
        fit.optimum = replace(counts.optimum, loglik=counts.loglik + change, error=error)
        return fit

    table = kf.compare({"a": noisy(0, 3), "b": noisy(-9, 4), "c": noisy(-11, 4)})
    assert table["delta_error"].tolist() == [0, 10, 10]
    assert table["tied"].tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"data": slice(1, None)}, "101 and 100 rows"),
        ({"formula": "effort ~ x"}, {"formula": "log(effort) ~ x"}, "lognormal"),
        ({}, {"weights": "n"}, "weights"),
        ({"formula": "count ~ x"}, {"formula": "count ~ x", "family": "poisson"}, "densities"),
        ({"formula": "catch ~ x"}, {"formula": "catch ~ x", "family": "tweedie"}, "densities"),
        ({}, {"reml": True}, "only one"),
        (
            {"reml": True},
            {"formula": "real ~ I(2 * x) + (1 | site)", "reml": True},
            "fixed effects",
        ),
        ({}, {"priors": {"variance": (1, 0.1)}}, "priors"),
    ],
)
def test_compare_refuses(data, first, second, message):
    def fit(formula="real ~ x + (1 | site)", **options):
        return kf.glmm(formula, data.iloc[options.pop("data", slice(None))], **options)

    with pytest.raises(kf.InputError, match=message):
        kf.compare(fit(**first), fit(**second))


def test_compare_tells_other_rows_with_the_same_values(data):
    zeros = data.index[data["count"] == 0]
    with pytest.raises(kf.InputError, match="different rows"):
        kf.compare([kf.glmm("count ~ x", data.drop(zeros[k]), "poisson") for k in (0, 1)])


def test_reml_fits_with_the_same_fixed_effects_compare(data):
    formulas = "real ~ x + n + (1 | site)", f"real ~ n + x + {FIELD}"
    assert len(kf.compare([kf.glmm(formula, data, reml=True) for formula in formulas])) == 2


def test_separability_is_rejected_for_two_unlike_fields():
    data = survey(30, 30, [(0.5, 1.0, 0.05), (0.5, 0.1, 0.95)])
    fit = kf.glmm(f"real ~ x + {FIELD}", data)
    result = kf.check_separability(fit, simulations=19)
    assert result.pvalue == 0.05 and result.details["scores"][0] < 0
    assert interaction_scores(fit, 0)[0] < -3
    two = add_separable_term(fit)
    assert kf.compare(one=fit, two=two).index[0] == "two"
    rhos = two.params.query("parameter == 'rho'")["estimate"]
    assert rhos.min() < 0.3 and rhos.max() > 0.85


def test_separability_is_kept_for_one_field_in_any_order_or_unit(data, counts):
    result = kf.check_separability(counts, simulations=19)
    assert result.pvalue > 0.1 and not result.notes
    json.dumps(result.to_dict())

    formula = "count ~ x + offset(log(effort)) + ar1(year):exponential(east, north)"
    metres = data.assign(east=1e3 * data["east"], north=1e3 * data["north"]).sort_index()
    other = interaction_scores(kf.glmm(formula, metres, "poisson"), 0)
    np.testing.assert_allclose(other, interaction_scores(counts, 0), atol=5e-3)


def test_the_ratio_is_that_of_the_two_term_fit(data):
    formula = f"real ~ x + {FIELD[:-1]}, name=main) + (1 | n)"
    fit = kf.glmm(formula, data, fixed={"rho": 0.3, "x": 0.5})
    two = add_separable_term(fit, "main")
    assert two.terms == ["main", "iid(n)", "second"]
    assert two.n_parameters == fit.n_parameters + 3
    result = kf.check_separability(fit, method="sum", simulations=2)
    assert result.statistic == pytest.approx(2 * (two.loglik - fit.loglik), abs=0.02)


def test_a_hurdle_is_tested_in_both_parts(hurdle):
    assert len(kf.check_separability(hurdle, simulations=4).details["scores"]) == 8
    two = add_separable_term(hurdle)
    assert [part.model.n for part in two.parts] == [part.model.n for part in hurdle.parts]
    assert len(kf.compare(hurdle, two)) == 2 and two.loglik > hurdle.loglik - 0.01


def test_three_factors(data):
    both = pd.concat([survey(seed=0).assign(species=k) for k in "ab"])
    both["real"] += np.random.default_rng(5).normal(0, 0.5, len(both))
    result = kf.check_separability(kf.glmm(f"real ~ {FIELD}:cs(species)", both), simulations=4)
    assert np.isfinite(result.details["simulated"]).all()


@pytest.mark.parametrize(
    ("term", "options", "message"),
    [
        ("(1 | site)", {}, "two or more factors"),
        ("iid(site):ar1(year)", {}, "no interaction"),
        (f"{FIELD} + iid(site):ar1(year)", {}, "term="),
        (FIELD, {"weights": "n", "fixed": {"dispersion": 0.5}}, "weights"),
    ],
)
def test_separability_refuses(data, term, options, message):
    with pytest.raises(kf.InputError, match=message):
        kf.check_separability(kf.glmm(f"real ~ {term}", data, **options))


@pytest.mark.parametrize("tool", ["cross_validate", "check_separability"])
def test_only_fits_are_taken(data, tool):
    with pytest.raises(kf.InputError, match="DataFrame"):
        getattr(kf, tool)(data)
