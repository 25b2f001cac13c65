"""Every solver, kernel and family against dense algebra, from one table of models."""

from functools import partial

import numpy as np
import pytest
from glmm_cases import Oracle, fit_at, model_of, new_rows, prior_covariance, somewhere, table
from hypothesis import given, settings
from hypothesis import strategies as st

import kronfit as kf
from kronfit.kernels import KERNELS, factor
from kronfit.linalg import fronts
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.families import FAMILIES
from kronfit.spacetime.fields import cliques, kriging, summed
from kronfit.spacetime.posterior.sums import sum_errors
from kronfit.spacetime.solvers import choose

SPACE_TIME = "exponential(x, y):ar1(time)"
TERMS = [
    SPACE_TIME,
    "ar1(time):matern(x, y, nu=1.5)",
    "matern(x, y, nu=0.8, anisotropic=True):rw1(time)",
    "gaussian(x, y):exponential(time)",
    "exponential(x, y):periodic(time, period=4.5)",
    "exponential(x, y):matern(time, nu=2.5)",
    "leroux(site):ar1(time)",
    "icar(site):iid(time)",
    "bym2(site):cs(time)",
    "known(site, matrix='own'):ar1(time)",
    "iid(site):ar1(time)",
    "exponential(x, y):ar1(time):unstructured(kind)",
    "z:exponential(x, y):ar1(time)",
    "ar1(time)",
    "exponential(x, y)",
    f"{SPACE_TIME} + exponential(x, y) + rw1(time) + z:iid(g)",
    f"{SPACE_TIME} + iid(site):iid(time) + cs(kind)",
    f"leroux(site):rw1(time) + z:{SPACE_TIME}",
]
KNOTTED = [
    "exponential(x, y, knots=9):ar1(time)",
    "z:matern(x, y, knots=8):rw1(time):unstructured(kind) + exponential(x, y, knots=5)",
]
CASES = [(terms, "poisson", solver) for terms in TERMS for solver in ("markov", "dense")]
CASES += [(terms, "gaussian", "spectral") for terms in TERMS if not terms.startswith("z:")][:-1]
CASES += [("ar1(time)", "student", "spectral"), ("iid(site) + ar1(time)", "poisson", "spectral")]
CASES += [(TERMS[-3], name, solver) for name in FAMILIES for solver in ("markov", "dense")]
CASES += [
    (terms, "poisson", "sparse") for terms in ("leroux(site)", "z:rw1(time):leroux(site) + iid(g)")
]
CASES += [("leroux(site):ar1(time)", "student", "sparse")]
WALKS = ["rw1(time)", "icar(site):rw1(time) + bym2(site) + rw1(time)", "iid(site):rw1(time)"]
WALKS += [f"{SPACE_TIME} + icar(site):rw1(time)", "exponential(x, y):rw1(time, anchored=True)"]
CASES += [(terms, "poisson", solver) for terms in WALKS for solver in ("markov", "dense")]
CASES += [("rw1(time)", "poisson", "spectral")]
SPARSE = [
    *WALKS[:3],
    "iid(site) + iid(g) + z:iid(kind)",
    "icar(site):iid(time)",
    "z:bym2(site):ar1(time)",
]
SPARSE += [
    "iid(site):ar1(time):iid(kind) + exponential(x, y)",
    "bym2(site, mix=1) + exponential(time)",
]
CASES += [(terms, "poisson", "sparse") for terms in SPARSE]
MAPPED = ["hats(z):ar1(time)", f"{SPACE_TIME} + z:hats(time):iid(kind)"]
CASES += [(terms, "poisson", solver) for terms in MAPPED for solver in ("markov", "dense")]
CASES += [(TERMS[-1], "student", "markov")]
CASES += [(terms, "nbinom2", "markov") for terms in KNOTTED]
SLOPES = ["(1 + z | site)", "(z + w || site) + iid(g)", "(0 + kind | site) + s(z, k=5)"]
CASES += [
    (terms, "poisson", solver) for terms in SLOPES for solver in ("blocks", "sparse", "dense")
]
CASES += [("(1 + z | site) + (1 + w | g)", "nbinom2", solver) for solver in ("sparse", "markov")]
CASES += [("iid(site):unstructured(kind)", "student", "blocks")]
SMOOTHS = ["s(w) + s(x, y, k=6) + iid(g)", "s(w, k=4, by=kind) + s(time, period=7, k=4, by=z)"]
CASES += [(terms, "poisson", solver) for terms in SMOOTHS for solver in ("lowrank", "dense")]
OTHERS = [
    f"{SPACE_TIME} + s(w)",
    "icar(site):rw2(time) + rw2(time)",
    "leroux(site):factors(kind, rank=1):ar1(time)",
]
OTHERS += [
    'matern(x, y, range="r", variance="v") + matern(x, y, range="r", variance="v"):iid(time)'
]
CASES += [(terms, "poisson", solver) for terms in OTHERS for solver in ("markov", "dense")]
CASES += [(terms, "poisson", "sparse") for terms in OTHERS[1:3]]
CASES += [(terms, "poisson", "neighbours") for terms in OTHERS[::3]]
SCATTERED = [*TERMS[1:5], *TERMS[11:13], *TERMS[14:17], f"{SPACE_TIME} + icar(site):rw1(time)"]
SCATTERED += [f"matern(x, y) + z:{SPACE_TIME} + matern(x, y):iid(time):cs(kind)"]
CASES += [(terms, "poisson", "neighbours") for terms in SCATTERED]
CASES += [(TERMS[-3], family, "neighbours") for family in ("gaussian", "student")]


@pytest.fixture(autouse=True)
def every_cell_a_neighbour(request, monkeypatch):
    """Conditioning is then exact, so that it too can be held to the oracle."""
    if "neighbours" in request.node.name:
        monkeypatch.setattr(choose, "SMALL", 0)
        monkeypatch.setattr(summed, "TABULATED", 3)
        monkeypatch.setattr(cliques, "ENTRIES", 100_000)
        monkeypatch.setattr("kronfit.spacetime.estimation.model.FIRST_NEIGHBOURS", 150)
        for name in ("WHOLE", "RESIDUAL"):
            monkeypatch.setattr(kriging, name, 200)


def build(terms, family, solver, **options):
    data = table(family, complete=solver == "spectral", sites=16 if "knots" in terms else 7)
    solver = solver.replace("neighbours", "sparse")
    weights = None if solver == "spectral" else "w"
    return data, model_of(f"r ~ z + {terms}", data, family, weights, solver=solver, **options)


def slope(function, x, h=1e-5):
    return np.array(
        [(function(x + step) - function(x - step)) / (2 * h) for step in h * np.eye(len(x))]
    )


def coded_new(data, model):
    new = new_rows(
        data,
        labels_known=any(k in model.design.formula for k in ("leroux", "icar", "bym", "known")),
    )
    return model.design.rows(new.iloc[:7] if "knots" in model.design.formula else new)


def test_the_table_has_every_kernel():
    assert all(any(f"{name}(" in terms for terms, *_ in CASES) for name in KERNELS)


@pytest.mark.parametrize(("terms", "family", "solver"), CASES)
def test_value_gradient_and_posterior(terms, family, solver, monkeypatch):
    if solver == "sparse":  # several fronts, and no dense matrix, as on a large map
        monkeypatch.setattr(fronts, "LEAF", 3)
        monkeypatch.setattr(factor, "LONG", 1)
    data, model = build(terms, family, solver)
    x, objective = somewhere(model), Laplace(model, reml=False)
    point, oracle = objective.evaluate(x, None, 1e-14), Oracle(model, x)
    assert model.solver.name == solver or (solver == "neighbours" and model.job.summed)
    assert point.value == pytest.approx(oracle.value, abs=2e-5 if model.job.summed else 1e-7)
    # A cell that its neighbours determine costs the value eight digits, so the step is longer.
    step, error = (1e-3, 2e-4) if model.job.summed else (1e-5, 2e-5)
    numeric = slope(lambda at: objective.evaluate(at, point, 1e-14).value, x, step)
    np.testing.assert_allclose(point.gradient, numeric, atol=error, rtol=1e-5)

    new, direction = coded_new(data, model), np.random.default_rng(1).normal(size=len(x))
    mode, covariance = oracle.posterior(new)
    ahead, behind = (Oracle(model, x + h * direction).posterior(new)[0] for h in (1e-4, -1e-4))
    effect, latent = (ahead - behind) / 2e-4, fit_at(model, x, direction[:, None]).latent
    found = latent.moments(new)
    np.testing.assert_allclose(found.mode, mode, atol=1e-5)
    given = latent.moments(new, errors=False).variance
    np.testing.assert_allclose(given, covariance.diagonal(), atol=1e-5, rtol=1e-4)
    if smooths := [
        g.slot for g, t in zip(model.grids, model.design.terms, strict=True) if t.smooth
    ]:
        oracle.theta[smooths], K = 0.0, partial(prior_covariance, model, oracle.theta)
        oracle.G = np.linalg.solve(
            np.eye(model.n) + oracle.W[:, None] * K(model.rows, model.rows), np.diag(oracle.W)
        )
    np.testing.assert_allclose(
        found.latent, oracle.posterior(new)[1].diagonal(), atol=1e-5, rtol=1e-4
    )
    np.testing.assert_allclose(found.variance - given, effect**2, atol=1e-4, rtol=1e-3)

    if "knots" not in terms:  # there the oracle gives each row an unresolved part of its own
        group, amounts = np.arange(len(mode)) % 3, np.linspace(-1, 2, len(mode))
        sums = (group == np.arange(3)[:, None]) * amounts
        expected = np.diag(sums @ covariance @ sums.T) + (sums @ effect) ** 2
        found = sum_errors(latent, new, group, amounts)
        np.testing.assert_allclose(found.linear + found.effects[:, 0] ** 2, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("terms", "family", "solver"),
    [
        (TERMS[0], "poisson", "markov"),
        (TERMS[-3], "nbinom2", "markov"),
        (TERMS[-3], "gaussian", "spectral"),
        (TERMS[-1], "student", "dense"),
        (KNOTTED[1], "poisson", "markov"),
        (TERMS[-3], "poisson", "neighbours"),
    ],
)
def test_reml_is_a_flat_prior_on_the_coefficients(terms, family, solver):
    _, model = build(terms, family, solver)
    x, objective, flat = somewhere(model), Laplace(model, reml=True), 1e5
    point = objective.evaluate(x[2:], None, 1e-14)
    assert point.value == pytest.approx(
        Oracle(model, x, flat).value + np.log(2 * np.pi * flat), abs=1e-4
    )
    numeric = slope(lambda at: objective.evaluate(at, point, 1e-14).value, x[2:])
    np.testing.assert_allclose(point.gradient, numeric, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("terms", "family", "solver"),
    [(t, "poisson", "iterative") for t in (*TERMS[:5], TERMS[7], *TERMS[11:], *KNOTTED, *MAPPED)]
    + [(TERMS[0], "student", solver) for solver in ("iterative", "neighbours-iterative")]
    + [(terms, "poisson", "neighbours-iterative") for terms in SCATTERED[4:]],
)
def test_the_iterative_solvers_are_within_their_monte_carlo_error(terms, family, solver):
    data, model = build(terms, family, solver)
    x = somewhere(model)
    point = Laplace(model, reml=False).evaluate(x, None, 1e-6)
    exact = Laplace(build(terms, family, "markov")[1], reml=False).evaluate(x, None, 1e-14)
    assert abs(point.value - exact.value) < 4 * point.error + 1e-4
    assert point.error < (1.2 if model.job.summed else 0.5)  # that has a quarter of the probes
    np.testing.assert_allclose(point.eta, exact.eta, atol=1e-3)
    assert np.abs(point.gradient - exact.gradient).max() < 0.6
    new = coded_new(data, model)
    mode, covariance = Oracle(model, x).posterior(new)
    found = fit_at(model, x).latent.moments(new)
    np.testing.assert_allclose(found.mode, mode, atol=2e-3)
    np.testing.assert_allclose(np.sqrt(found.latent), np.sqrt(covariance.diagonal()), rtol=0.15)


@pytest.mark.parametrize(
    ("terms", "family", "solver"),
    [
        (TERMS[2], "poisson", "markov"),
        (TERMS[-3], "gaussian", "spectral"),
        (TERMS[-1], "student", "dense"),
        (TERMS[7], "poisson", "iterative"),
        (KNOTTED[0], "poisson", "markov"),
        (TERMS[-3], "poisson", "neighbours"),
        (MAPPED[0], "poisson", "markov"),
        ("exponential(z):matern(w):ar1(time)", "poisson", "dense"),
    ],
)
@pytest.mark.parametrize("long", [2, 1000])
def test_draws_have_the_posterior_covariance(terms, family, solver, long, monkeypatch):
    from kronfit.spacetime.posterior.draws import posterior_draws

    monkeypatch.setattr(factor, "LONG", long)
    data, model = build(terms, family, solver)
    x, new = somewhere(model), coded_new(data, model)
    latent, (mode, covariance) = fit_at(model, x).latent, Oracle(model, x).posterior(new)
    moments = latent.moments(new)
    np.testing.assert_allclose(moments.mode, mode, atol=2e-3)
    draws, sd = (
        posterior_draws(latent, new, 3000, np.random.default_rng(0)),
        np.sqrt(covariance.diagonal() + 1e-9),
    )
    assert np.abs((draws.mean(axis=0) - moments.mean) / sd).max() < 0.08
    error = (np.cov(draws.T) - covariance) / np.outer(sd, sd)
    assert np.abs(error.diagonal() if "knots" in terms else error).max() < 0.1


@pytest.mark.parametrize("terms", ["leroux(site):ar1(time)", "bym2(site) + icar(site):rw1(time)"])
def test_a_map_with_islands_is_solved_in_small_fronts(terms, monkeypatch):
    monkeypatch.setattr(fronts, "LEAF", 8)
    area = np.random.default_rng(0).permutation(60).reshape(12, 5)
    sides = (area[1:], area[:-1]), (area[:, 1:], area[:, :-1]), (area[1:, 1:], area[:-1, :-1])
    edges = [pair for a, b in sides for pair in zip(a.flat, b.flat, strict=True)]
    data, formula = table(sites=63, times=(1, 2, 4)), f"r ~ z + {terms}"
    graph = [*edges, (60, 61), (62, 62)]
    fits = [
        kf.glmm(formula, data, "poisson", neighbours=graph, solver=s) for s in ("sparse", "markov")
    ]
    assert fits[0].model.solver.order < 50
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-6)
    np.testing.assert_allclose(fits[0].predict(), fits[1].predict(), rtol=1e-3)


@given(st.integers(0, 10**6), st.sampled_from(["markov", "dense"]), st.sampled_from([0, -1]))
@settings(max_examples=120)
def test_negative_weights_are_accepted_exactly_when_the_precision_is_positive(seed, solver, terms):
    """Large weights at later times can make up for negative ones at earlier times."""
    model = model_of(f"r ~ {TERMS[terms]}", table(sites=3), solver=solver, fixed={"rho": 0.97})
    rng, theta = np.random.default_rng(seed), model.parameters.natural(somewhere(model))
    K = prior_covariance(model, theta, model.rows, model.rows)
    late = model.design.frame.time.to_numpy() > 1
    weights = np.where(late, rng.uniform(0, 30, model.n), rng.uniform(-3, 0, model.n)) / K.max()
    weights[late] *= rng.uniform() ** 3
    values = np.linalg.eigvals(np.eye(model.n) + K * weights).real
    if values.min() > 0:
        found = model.solver.condition(theta, weights)
        assert found.logdet() == pytest.approx(np.log(values).sum(), abs=1e-6)
    else:
        with pytest.raises(np.linalg.LinAlgError):
            model.solver.condition(theta, weights)


@given(
    st.integers(0, 10**6),
    st.integers(2, 6),
    st.lists(st.integers(0, 30), min_size=2, max_size=6, unique=True).map(sorted),
    st.floats(-12, 8),
    st.sampled_from(["markov", "dense"]),
)
def test_any_pattern_and_any_size_of_weight(seed, sites, times, log_weight, solver):
    data = table("gaussian", seed=seed, sites=sites, times=times)
    data["w"] *= np.exp(log_weight * (data.index % 2))
    fixed = {"range": 0.4, "rho": 0.8}
    model = model_of(f"r ~ z + {SPACE_TIME}", data, "gaussian", "w", solver=solver, fixed=fixed)
    x = somewhere(model, seed)
    value = Laplace(model, reml=False).evaluate(x, None, 0.0).value
    assert value == pytest.approx(Oracle(model, x).value, rel=1e-7, abs=1e-6)


@pytest.mark.parametrize("solver", ["dense", "markov", "sparse", "blocks"])
def test_a_dispersion_of_next_to_nothing_loses_no_digits(solver):
    data = table("gaussian").drop_duplicates(["site", "time"])
    model = model_of("r ~ z + iid(site):ar1(time) + iid(site)", data, "gaussian", solver=solver)
    x, objective = somewhere(model), Laplace(model, False)
    limit, least = (objective.evaluate(np.r_[x[:-1], own], None, 0.0) for own in (-13.0, -18.0))
    assert least.value == pytest.approx(limit.value, abs=2e-3)
    np.testing.assert_allclose(least.gradient, limit.gradient, atol=5e-3)
