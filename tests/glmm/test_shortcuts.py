"""Each path that only larger jobs take, against the plain one or a dense oracle."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from glmm_cases import (
    USUAL,
    Oracle,
    fit_at,
    model_of,
    prior_covariance,
    somewhere,
    survey,
    table,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import kronfit as kf
from kronfit.kernels import factor
from kronfit.linalg import panels
from kronfit.spacetime.estimation import approximation, optimum, parts, restarts
from kronfit.spacetime.estimation.approximation import Guess
from kronfit.spacetime.estimation.ep import ExpectationPropagation
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.fields import targets
from kronfit.spacetime.posterior import sums
from kronfit.spacetime.posterior.draws import posterior_draws
from kronfit.spacetime.results import lattice, predict
from kronfit.spacetime.search.climb import TrustRegion, climb
from kronfit.spacetime.search.objective import EXACT, Bounds, Point
from kronfit.spacetime.solvers import dense, explained, iterative, markov, states
from kronfit.spacetime.solvers.modes import Modes
from kronfit.spacetime.solvers.segments import segments

FIELD = "exponential(x, y):ar1(time)"
SURVEYS = [
    "matern(x, y, nu=1) + matern(x, y, nu=1):iid(time)",
    "matern(x, y, nu=0.7, anisotropic=True):iid(time)",
    f"z:{FIELD} + exponential(x, y):cs(kind) + iid(g) + rw1(time)",
    "hats(z):iid(time) + gaussian(x, y)",
]


def tows(family="poisson"):
    """A new site for nearly every row."""
    data = table(family, sites=9)
    data.loc[10:, ["x", "y"]] = np.random.default_rng(3).random((len(data) - 10, 2))
    return data


def yearly_grid(data, model, sites=11):
    places = data.sample(sites, random_state=0).drop(columns="time").assign(x=lambda d: d.x + 0.03)
    new = places.merge(pd.DataFrame({"time": [1, 2, 4, 6, 10, 11]}), how="cross")
    return model.design.rows(new.sample(frac=0.9, random_state=1))


@pytest.mark.parametrize("family", ["poisson", "student"])
@pytest.mark.parametrize("terms", SURVEYS)
def test_panels_blocks_and_repeated_grids(terms, family, monkeypatch):
    monkeypatch.setattr(panels, "HEIGHT", 7)
    monkeypatch.setattr(dense, "SMALLEST_BLOCK", 30)
    monkeypatch.setattr(targets, "BLOCK", 1500)
    used, pieces = [], explained._pieces
    monkeypatch.setattr(explained, "_pieces", lambda *a: used.append(pieces(*a)) or used[-1])
    data = tows(family)
    model = model_of(f"r ~ z + {terms}", data, family, "w", solver="dense")
    assert (len(model.solver.blocks) > 1) == (terms == SURVEYS[1])
    x, objective = somewhere(model), Laplace(model, reml=False)
    point, oracle = objective.evaluate(x, None, 1e-14), Oracle(model, x)
    assert point.value == pytest.approx(oracle.value, abs=1e-7)
    step = 1e-5 * np.random.default_rng(0).normal(size=len(x))
    rise = Oracle(model, x + step).value - Oracle(model, x - step).value
    assert 2 * step @ point.gradient == pytest.approx(rise, rel=1e-4)

    new, latent = yearly_grid(data, model), fit_at(model, x).latent
    mode, covariance = oracle.posterior(new)
    found = latent.moments(new)
    np.testing.assert_allclose(found.mode, mode, atol=1e-6)
    np.testing.assert_allclose(found.latent, covariance.diagonal(), rtol=1e-4)
    assert any(used) or terms == SURVEYS[3]

    monkeypatch.setattr(sums, "PIVOTS", 1000)
    monkeypatch.setattr(sums, "STRAIGHT", 0.0)
    group, amounts = np.arange(len(mode)) % 3, np.linspace(0.5, 2, len(mode))
    summing = (group == np.arange(3)[:, None]) * amounts
    errors = sums.sum_errors(
        latent, new, group, amounts, sums.Curvature(1 + 0 * mode, found.latent)
    )
    np.testing.assert_allclose(errors.linear, np.diag(summing @ covariance @ summing.T), rtol=1e-4)
    whole = np.diag(summing @ np.expm1(covariance) @ summing.T)
    np.testing.assert_allclose(errors.linear + errors.curved, whole, rtol=1e-4)


@pytest.mark.parametrize(
    ("terms", "solver"), [(FIELD, "dense"), (FIELD, "markov"), (f"{FIELD} + iid(site)", "markov")]
)
def test_single_precision_is_near_double(terms, solver):
    model = model_of(f"r ~ z + {terms}", survey(sites=60, times=8), solver=solver)
    x, objective = somewhere(model), Laplace(model, reml=False)
    rough, exact = (objective.evaluate(x, None, 1e-5, own) for own in (True, False))
    assert rough.rough and not exact.rough
    assert rough.value == pytest.approx(exact.value, abs=5e-3)
    np.testing.assert_allclose(rough.gradient, exact.gradient, atol=5e-3)


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=80), st.integers(2, 6), st.floats(0.01, 0.9))
def test_segments_cover_each_step_once_and_forget_their_starts(links, workers, tolerance):
    transition = np.r_[0.0, links]
    found = segments(transition, tolerance, workers)
    assert len(found) <= workers
    assert [t for s in found for t in range(s.first, s.stop)] == list(range(len(transition)))
    for begin, first, _ in found[1:]:
        assert np.prod(transition[begin + 1 : first + 1] ** 2) <= tolerance * (1 + 1e-9)
        assert np.prod(transition[::-1][begin:first] ** 2) <= tolerance * (1 + 1e-9)


def give_cores(monkeypatch, count):
    monkeypatch.setattr(markov, "PARALLEL_FROM", 0)
    monkeypatch.setattr(markov, "BOTH_ENDS_FROM", 3)
    monkeypatch.setattr(markov, "spare_workers", lambda order: count)


def kalman_of(posterior):
    return getattr(posterior, "base", posterior)._kalman


@pytest.mark.parametrize(
    "terms",
    [
        FIELD,
        "matern(x, y, nu=1):iid(time)",
        "exponential(x, y):rw1(time, anchored=True)",
        "iid(site):rw1(time) + iid(g)",
        f"z:{FIELD} + iid(site):rw1(time, anchored=True)",
        f"{FIELD} + exponential(x, y) + iid(time)",
    ],
)
def test_filters_from_both_ends_match_the_oracle(terms, monkeypatch):
    give_cores(monkeypatch, 2)
    monkeypatch.setattr(states, "FEWEST_COLUMNS", 3)
    monkeypatch.setattr(states, "PART", 1)
    data = table("poisson")
    model = model_of(f"r ~ z + {terms}", data, "poisson", "w", solver="markov")
    x = somewhere(model)
    point, oracle = Laplace(model, reml=False).evaluate(x, None, 1e-14), Oracle(model, x)
    assert point.value == pytest.approx(oracle.value, abs=1e-7)
    for step in 1e-5 * np.eye(len(x)):
        rise = Oracle(model, x + step).value - Oracle(model, x - step).value
        assert step @ point.gradient / 1e-5 == pytest.approx(rise / 2e-5, rel=1e-4, abs=1e-4)
    new, latent = yearly_grid(data, model), fit_at(model, x).latent
    assert len(kalman_of(latent.posterior).route.legs) == 2
    (mode, covariance), found = oracle.posterior(new), latent.moments(new)
    np.testing.assert_allclose(found.mode, mode, atol=1e-6)
    np.testing.assert_allclose(found.latent, covariance.diagonal(), rtol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "rough", "legs", "error"),
    [
        ("exponential(x, y, range=0.2)", True, 2, 2e-3),
        ("matern(x, y, nu=1.5, range=0.3)", True, 2, 2e-3),
        ("matern(x, y, nu=1.5, range=0.3)", False, 2, 1e-7),
        ("gaussian(x, y, range=0.6)", False, 1, 1e-7),
    ],
)
def test_the_ends_are_joined_only_as_accurately_as_needed(kernel, rough, legs, error, monkeypatch):
    model = model_of(f"r ~ z + {kernel}:ar1(time)", survey(sites=60, times=9), solver="markov")
    theta, b = model.parameters.natural(somewhere(model)), np.cos(np.arange(model.n))[None]
    exact = model.solver.condition(theta, model.weights)
    give_cores(monkeypatch, 2)
    found = markov.Markov(model.solver.grids).condition(theta, model.weights, rough)
    assert (len(kalman_of(found).route.legs), found.rough) == (legs, rough)
    assert found.logdet() == pytest.approx(exact.logdet(), abs=error)
    np.testing.assert_allclose(found.solve(b), exact.solve(b), atol=error / 50)
    for own, wanted in zip(found.sweep(len(theta)), exact.sweep(len(theta)), strict=True):
        np.testing.assert_allclose(own, wanted, atol=error)


@pytest.mark.parametrize("method", [Laplace, ExpectationPropagation])
@pytest.mark.parametrize(
    ("knots", "solver"), [("", "markov"), ("", "dense"), (", knots=70", "markov")]
)
def test_differences_in_single_precision_keep_their_digits(method, knots, solver):
    data = survey(sites=80, times=6, Intercept=2.5)
    model = model_of(f"r ~ z + exponential(x, y{knots}):ar1(time) + iid(time)", data, solver=solver)
    objective = method(model, reml=False)
    point = objective.evaluate(somewhere(model), None, 1e-8)
    rough, exact = (objective.gradient_beside(point.x + 4e-3, point, own) for own in (True, False))
    error = np.abs(rough.by_x - exact.by_x) / point.curvature.diagonal() ** 0.5
    assert error.max() < 5e-5


@pytest.mark.parametrize("terms", [FIELD, f"{FIELD} + iid(site):iid(time) + iid(site)"])
def test_further_cores_give_the_same_fit(terms, monkeypatch):
    data = survey(sites=17, times=60, rho=0.3)
    model = {"formula": f"r ~ z + {terms}", "data": data, "family": "poisson", "solver": "markov"}
    alone = kf.glmm(**model, fixed={"rho": 0.3}, method="laplace")
    give_cores(monkeypatch, 4)
    monkeypatch.setattr(approximation, "SLOW", 0)
    monkeypatch.setattr(approximation, "workers_for", lambda order: 3)
    shared = kf.glmm(**model, fixed={"rho": 0.3}, method="laplace")
    assert len(kalman_of(shared.latent.posterior)._parts) == 4
    assert shared.loglik == pytest.approx(alone.loglik, abs=1e-7)
    np.testing.assert_allclose(shared.coef, alone.coef, rtol=1e-4)
    np.testing.assert_allclose(shared.predict(data[:40]), alone.predict(data[:40]), rtol=1e-3)


def test_a_hurdles_parts_side_by_side_give_the_same_answers(monkeypatch):
    data = survey(sites=17, times=8, rho=0.3)

    def answers():
        fit = kf.glmm(f"r ~ z + {FIELD}", data, "delta_poisson")
        return fit.coef, fit.predict(data[:40]), fit.total(data, by="time")

    alone = answers()
    monkeypatch.setattr(parts, "workers_for", lambda order: 2)
    for ours, theirs in zip(answers(), alone, strict=True):
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-6)


def test_blocks_of_new_rows_on_two_threads_and_two_terms_in_one_piece(monkeypatch):
    used, pieces = [], explained._pieces
    monkeypatch.setattr(explained, "_pieces", lambda *a: used.append(pieces(*a)) or used[-1])
    data, terms = tows("poisson"), f"{FIELD} + exponential(x, y) + matern(x, y)"
    model = model_of(f"r ~ z + {terms}", data, "poisson", solver="dense")
    x, new = somewhere(model), yearly_grid(data, model, sites=40)
    latent, n = fit_at(model, x).latent, len(new.offset)

    def answers():
        found = latent.moments(new)
        bend = sums.Curvature(np.ones(n), found.latent)
        return *found, *sums.sum_errors(latent, new, np.arange(n) % 3, np.ones(n), bend)

    alone = answers()
    assert any(len(piece.terms) == 2 for own in used for piece in own or ())
    np.testing.assert_allclose(alone[2], Oracle(model, x).posterior(new)[1].diagonal(), rtol=1e-4)
    monkeypatch.setattr(targets, "BLOCK", 1500)
    monkeypatch.setattr("kronfit.spacetime.posterior.latent.workers_for", lambda order: 2)
    assert latent.workers(len(list(latent.blocks(new, latent.targets(new))))) == 2
    for ours, theirs in zip(answers(), alone, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)


def test_propagation_recovers_from_the_sites_of_a_dispersion_of_zero():
    model = model_of(f"r ~ z + {FIELD}", table("gamma"), "gamma")
    method, x = ExpectationPropagation(model, False), somewhere(model)
    fresh = method.evaluate(x, None, 1e-8)
    stale = Guess(np.log(model.response.y), np.full(model.n, 1e8), np.zeros(model.n))
    assert method.evaluate(x, stale, 1e-8).value == pytest.approx(fresh.value, abs=1e-6)


def test_a_long_series_with_a_small_term(monkeypatch):
    monkeypatch.setattr(factor, "LONG", 2)
    data = table("gaussian", complete=True, sites=3)
    model = model_of(f"r ~ z + {FIELD} + iid(g)", data, "gaussian", solver="spectral")
    x, step = somewhere(model), 1e-5 * np.eye(len(somewhere(model)))
    slopes = [(Oracle(model, x + h).value - Oracle(model, x - h).value) / 2e-5 for h in step]
    np.testing.assert_allclose(
        Laplace(model, False).evaluate(x, None, 0).gradient, slopes, atol=1e-5
    )


def errors_by_differences(fit, step=0.01):
    objective = optimum.approximation(fit.model, fit.method, False)
    x, free = fit.optimum.x, ~fit.optimum.undetermined
    point = objective.evaluate(x, fit.optimum.guess, 1e-9)
    behind, ahead = (
        np.array(
            [objective.evaluate(x + h, point, 1e-11).gradient for h in sign * np.eye(len(x))[free]]
        )
        for sign in (-step, step)
    )
    curvature = (behind - ahead)[:, free] / (2 * step)
    return np.sqrt(np.linalg.inv((curvature + curvature.T) / 2).diagonal())


@pytest.mark.parametrize(
    ("family", "params", "terms", "method"),
    [
        ("poisson", {"Intercept": -1.0, "variance": 2.0}, FIELD, "laplace"),
        ("student", {"dispersion": 0.5, "df": 4}, FIELD, "laplace"),
        ("binomial", {"Intercept": 0.0, "variance": 4.0}, FIELD, "ep"),
        ("tweedie", {"dispersion": 1, "power": 1.5}, FIELD, "ep"),
        ("tweedie", {"dispersion": 1, "power": 1.5}, "iid(site)", "ep"),
    ],
)
def test_many_coefficients_need_few_differences(family, params, terms, method, monkeypatch):
    calls, beside = [], approximation.Approximation.gradient_beside
    counted = lambda *arguments: calls.append(1) or beside(*arguments)  # noqa: E731
    monkeypatch.setattr(approximation.Approximation, "gradient_beside", counted)
    fit = kf.glmm(
        f"r ~ z + C(time) + {terms}", survey(family, 40, 10, **params), family, method=method
    )
    calls.clear()
    fit = fit.refit()
    assert len(calls) <= len(fit.params) + 4
    found = fit.optimum.errors[~fit.optimum.undetermined]
    np.testing.assert_allclose(found, errors_by_differences(fit), rtol=0.015)


def test_the_positive_part_of_a_hurdle_carries_only_its_own_sites():
    data = survey("tweedie", dispersion=1, power=1.5)
    data.loc[data.site < 12, "r"] = 0.0
    fit, above = kf.glmm(USUAL, data, "delta_gamma"), data[data.r > 0]
    assert [part.model.grids[0].section for part in fit.parts] == [30, above.site.nunique()]
    alone = kf.glmm(USUAL, above, "gamma")
    np.testing.assert_allclose(fit.parts.positive.predict(data), alone.predict(data), rtol=5e-3)


@pytest.mark.parametrize(
    ("family", "params"),
    [
        ("poisson", {"Intercept": 3.0}),
        ("zipoisson", {"zero": 0.3}),
        ("student", {"dispersion": 0.5, "df": 6}),
        ("tweedie", {"dispersion": 2, "power": 1.4}),
        ("delta_gamma", {"dispersion": 2, "power": 1.4}),
        ("binomial", {"Intercept": 0.0}),
    ],
)
def test_observations_from_the_lattice_match_many_draws(family, params, monkeypatch):
    data = survey("tweedie" if "delta" in family else family, **params).assign(n=1)
    fit = kf.glmm(USUAL, data, family, trials="n" if family == "binomial" else None)
    rng = np.random.default_rng(0)
    new = data.sample(2500, replace=True, random_state=0).assign(z=rng.normal(size=2500))
    new["n"], asked = (
        rng.choice([0, 40], 2500),
        {"interval": "observation", "exceed": 2, "level": 0.8},
    )
    used, summarise = [], lattice.Lattice.summarise
    monkeypatch.setattr(lattice.Lattice, "summarise", lambda *a: used.append(1) or summarise(*a))
    found = fit.predict(new, **asked)[:30]
    monkeypatch.setattr(predict, "QUANTILE_DRAWS", 60_000)
    wanted = fit.predict(new[:30], **asked)
    assert used == [1]
    np.testing.assert_allclose(found.se, wanted.se, rtol=0.08)
    np.testing.assert_allclose(found.exceedance, wanted.exceedance, atol=0.025)
    for end in ("lower", "upper"):
        assert (
            abs(found[end] - wanted[end]) <= 0.1 * wanted.se + fit.primary.family.discrete
        ).all()
        assert abs((found[end] - wanted[end]).mean()) < 0.04 * wanted.se.mean()


def test_the_interval_of_a_hurdles_mean_matches_plain_draws():
    data = survey("tweedie", dispersion=2, power=1.4)
    fit, rng = kf.glmm(USUAL, data, "delta_gamma"), np.random.default_rng(0)
    first, second = (part.latent.moments(part.design.rows(data[:20])) for part in fit.parts)
    etas = [m.mean + m.variance**0.5 * rng.normal(size=(100_000, 1)) for m in (first, second)]
    wanted = np.quantile(stats.logistic.cdf(etas[0]) * np.exp(etas[1]), [0.025, 0.975], axis=0)
    np.testing.assert_allclose(fit.predict(data[:20])[["lower", "upper"]], wanted.T, rtol=0.04)


@pytest.mark.parametrize(
    "kernel", ["exponential(x, y)", "matern(x, y, nu=2.5, anisotropic=True)", "gaussian(x, y)"]
)
def test_draws_by_neighbours_have_the_posterior_covariance(kernel, monkeypatch):
    monkeypatch.setattr(factor, "MOST_JOINT", 10)
    monkeypatch.setattr(factor, "LANDMARKS", 150)
    data = table(sites=12)
    model = model_of(f"r ~ z + {kernel}:ar1(time)", data)
    x, places = somewhere(model), np.random.default_rng(0).random((600, 2))
    new = model.design.rows(pd.DataFrame(places, columns=["x", "y"]).assign(time=4, z=0))
    field = model.grids[0].at(model.parameters.natural(x))
    position, rank, colour = field.factors[1].sampler(new.terms[0].points[0])
    lower = colour(np.eye(rank), 1)[:, position[new.terms[0].index[0]]]
    prior = prior_covariance(model, model.parameters.natural(x), new, new) / field.variance
    assert np.abs(lower.T @ lower - prior).max() < 0.02
    draws = posterior_draws(fit_at(model, x).latent, new, 3000, np.random.default_rng(1))
    covariance = Oracle(model, x).posterior(new)[1]
    assert draws.sum(axis=1).var() == pytest.approx(covariance.sum(), rel=0.08)
    np.testing.assert_allclose(draws.var(axis=0), covariance.diagonal(), rtol=0.12)


@pytest.mark.parametrize(
    ("terms", "intercept", "staggered"),
    [
        (FIELD, 5.0, True),
        (f"{FIELD} + iid(site) + ar1(time)", 1.0, False),
        (f"{FIELD} + exponential(x, y) + iid(k)", 4.0, True),
    ],
)
def test_awkward_rows_keep_the_iterative_solver_quick(terms, intercept, staggered, monkeypatch):
    data = survey(sites=25, times=30, Intercept=intercept).assign(k=lambda d: d.index % 4)
    data = data[(data.time - data.site).between(-8, 12)] if staggered else data
    steps, solve = [], iterative.conjugate_gradients
    monkeypatch.setattr(
        iterative, "conjugate_gradients", lambda *a: steps.append(run := solve(*a)) or run
    )
    models = [model_of(f"r ~ z + {terms}", data, solver=s) for s in ("iterative", "markov")]
    x = somewhere(models[0])
    found, exact = (Laplace(model, reml=False).evaluate(x, None, 1e-6) for model in models)
    adapted = sum(run.lengths.size for run in steps)
    assert abs(found.value - exact.value) < 4 * found.error
    assert np.abs((found.gradient - exact.gradient) / exact.curvature.diagonal() ** 0.5).max() < 0.3
    assert np.median(np.abs(found.variances / exact.variances - 1)) < 0.05
    new = models[0].design.rows(data[:50].assign(time=data.time[:50] + 1))
    found, exact = (fit_at(model, x).latent.moments(new) for model in models)
    np.testing.assert_allclose(found.mode, exact.mode, atol=2e-3)
    np.testing.assert_allclose(found.latent**0.5, exact.latent**0.5, rtol=0.2)
    steps.clear()
    monkeypatch.setattr(iterative, "ILL_CONDITIONED", np.inf)
    Laplace(model_of(f"r ~ z + {terms}", data, solver="iterative"), False).evaluate(x, None, 1e-6)
    assert sum(run.lengths.size for run in steps) > 3 * adapted


def test_a_far_forecast_allows_for_the_range_being_an_estimate():
    data = survey(sites=40, times=6)
    free, far = kf.glmm(USUAL, data, "poisson"), data.drop_duplicates("site").assign(time=60)
    rows, group = free.design.rows(far), np.zeros(len(far), int)
    curvature = sums.Curvature(0.0 * group, 0.0 * group)
    found = sums.sum_errors(free.latent, rows, group, 1.0 + group, curvature).elasticities[0]
    x, theta = free.optimum.x, free.model.parameters.natural
    logs = [
        np.log(
            [prior_covariance(free.model, theta(x + h * e), rows, rows).sum() for h in (1e-4, 0)]
        )
        for e in free.optimum.root.T
    ]
    np.testing.assert_allclose(found, -np.diff(logs)[:, 0] / 1e-4, atol=1e-3)


@pytest.mark.parametrize("terms", [FIELD, f"{FIELD} + iid(site)"])
def test_probes_shared_between_cores_give_the_same_evaluation(terms, monkeypatch):
    def evaluated():
        model = model_of(f"r ~ z + {terms}", table("poisson"), "poisson", solver="iterative")
        return Laplace(model, False).evaluate(somewhere(model), None, 1e-4)

    alone = evaluated()
    monkeypatch.setattr(iterative, "workers_for", lambda order: 3)
    shared = evaluated()
    for name in ("value", "error", "gradient", "variances"):
        np.testing.assert_allclose(getattr(shared, name), getattr(alone, name), rtol=1e-7)


def test_the_block_diagonal_solver_takes_no_vectors():
    model = model_of("r ~ z + (1 + z | site)", table("poisson"), "poisson", solver="blocks")
    posterior = model.solver.condition(model.parameters.natural(somewhere(model)), model.weights)
    assert posterior.solve(np.zeros((0, model.n))).shape == (0, model.n)


def test_a_restart_ends_once_it_has_come_back(monkeypatch):
    fit = kf.glmm(f"r ~ z + {FIELD}", survey(sites=17, times=8, rho=0.3), "poisson")
    start = fit.optimum.x + np.r_[np.zeros(fit.model.p), -1.5, 1.5, 1.0]

    def steps():
        report = Mock()
        assert optimum.higher_peak(fit.model, fit.optimum, start, report) is None
        return report.advance.call_count

    early = steps()
    monkeypatch.setattr(optimum, "SAME_PEAK", 0.0)
    assert 1 < early < steps()


def test_a_coordinate_that_swings_to_and_fro_is_reined_in():
    region = TrustRegion(EXACT, 0, np.full(3, EXACT.radius), np.zeros(3))
    for sign in (1, -1, 1):
        region = region.after(np.array([sign, 1, 0.01 * sign]) * region.radius, 1.0)
    np.testing.assert_allclose(region.radius / EXACT.radius, [1 / 4, 4, 1])


def test_no_restarts_are_spent_on_a_fit_that_is_to_be_made_again(monkeypatch):
    restarted, higher = [], restarts.higher_peak
    monkeypatch.setattr(restarts, "higher_peak", lambda *a: restarted.append(a) or higher(*a))
    data = survey(sites=17, times=8, rho=0.3).assign(r=lambda d: (d.x > 0.5) * 1)
    fit = kf.glmm(f"r ~ z + {FIELD}", data, "binomial")
    assert fit.model.options.restrained and restarted
    assert all(model.options.restrained for model, *_ in restarted)


def test_smoothing_a_constant_takes_a_short_way_to_the_same_answer():
    model, rng = model_of(f"r ~ z + {FIELD}", table("poisson")), np.random.default_rng(0)
    field = model.grids[0].at(model.parameters.natural(somewhere(model)))
    times, sites = field.grid.shape
    modes = Modes(field, rng.uniform(0.2, 2, times), [rng.uniform(0.5, 2, sites)])
    weights = np.diag(modes.weights().ravel())
    smoother = np.linalg.solve(np.linalg.inv(field.covariance()) + weights, weights)
    y, x = rng.normal(size=(3, 1, sites)), rng.normal(size=(3, times * sites))
    wanted = np.tile(y[:, 0], times) @ smoother.T
    np.testing.assert_allclose(modes.smoothed(y).reshape(3, -1), wanted, atol=1e-9)
    wanted = (x @ smoother).reshape(3, times, sites).sum(axis=1)
    np.testing.assert_allclose(modes.smoothed_back(x, True)[:, 0], wanted, atol=1e-9)


def test_a_climb_that_gives_up_on_a_flat_ridge_ends_on_an_accurate_point():
    def evaluate(x, near, tolerance, rough):
        return Point(x, 0.003 * x[0], np.array([0.003]), np.array([[0.0015]]), tolerance, 0, rough)

    def record(step, point):
        steps.append(step)
        assert len(steps) < 40

    rules, steps = replace(EXACT, longest_secant=0.0, radius=1.0, slight_gain=0.01), []
    ridge = Mock(settings=rules, p=0, settled=1e-5, evaluate=evaluate)
    bounds = Bounds(np.array([-1e3]), np.array([1e3]), np.zeros(1))
    point, _ = climb(ridge, evaluate(np.zeros(1), None, 0.1, True), bounds, None, record)
    assert not point.rough and point.slack <= ridge.settled


@pytest.mark.parametrize("method", ["laplace", "ep"])
def test_keeping_many_coefficients_tangents_gives_the_same_fit(monkeypatch, method):
    def fit():
        drifts.clear()
        return kf.glmm(f"r ~ z + C(time) + {FIELD}", data, "poisson", method=method, **solver)

    def evaluate(*arguments):
        drifts.append((point := plain(*arguments)).drift)
        return point

    data, solver = survey(sites=60, times=35, rho=0.5), {"solver": "markov"}
    drifts, plain = [], approximation.Approximation.evaluate
    monkeypatch.setattr(approximation.Approximation, "evaluate", evaluate)
    quick = fit()
    assert 0 < max(drifts) < approximation.SHORT
    monkeypatch.setattr(approximation, "MANY", 1000)
    fresh = fit()
    assert not any(drifts)
    np.testing.assert_allclose(quick.coef.estimate, fresh.coef.estimate, atol=1e-3)
    np.testing.assert_allclose(quick.coef.se, fresh.coef.se, rtol=5e-3)


def test_truncated_counts_with_large_group_effects_start_near_their_mean():
    rng, g = np.random.default_rng(0), np.repeat(range(100), 10)
    mean = np.exp(1 + rng.normal(size=100))[g]
    data = pd.DataFrame({"g": g, "r": rng.negative_binomial(3, 3 / (3 + mean))}).query("r > 0")
    model = model_of("r ~ iid(g)", data, "truncated_nbinom2")
    assert abs(model.coefficients.origin[0] - 1) < 0.8 and model.parameters[-1].start > 1
