import numpy as np
import pytest
from scipy import special, stats

from kronfit.spacetime.families import Response, get_family
from kronfit.spacetime.posterior.scores import Forecast, score_rows

CASES = [
    ("gaussian", {"dispersion": 0.01}, [-9, 0.3, 1, 30]),
    ("student", {"dispersion": 0.01, "df": 3}, [-9, -2, 0.3, 1, 4.5, 30]),
    ("poisson", {}, [0, 1, 7, 400, 50000]),
    ("nbinom2", {"dispersion": 0.5}, [0, 1, 7, 50000]),
    ("nbinom1", {"dispersion": 3}, [0, 1, 7, 400]),
    ("zipoisson", {"zero": 0.01}, [0, 1, 7, 400]),
    ("binomial", {}, [0, 1, 250, 500]),
    ("betabinomial", {"dispersion": 4}, [0, 1, 250, 500]),
    ("beta", {"dispersion": 30}, [1e-6, 0.4, 0.999]),
    ("gamma", {"dispersion": 2}, [1e-9, 0.4, 900]),
    ("tweedie", {"dispersion": 2, "power": 1.5}, [0, 1e-3, 4, 900]),
]


@pytest.mark.parametrize("sd", [0.0, 0.05, 1.0, 4.0])
@pytest.mark.parametrize(("name", "values", "y"), CASES, ids=[case[0] for case in CASES])
def test_log_score_against_a_fine_grid(name, values, y, sd):
    family, y = get_family(name), np.array(y, float)
    trials = np.full(y.shape, 500.0) if family.uses_trials else None
    forecast = Forecast(family, values, np.ones(y.shape), np.full(y.shape, sd**2), trials)
    reach = 250 if sd < 1 else 35 / sd
    z, step = np.linspace(-reach, reach, 20001, retstep=True)
    terms = family.log_density(Response(y, trials), 1 + sd * z[:, None], values)
    exact = special.logsumexp(terms + stats.norm.logpdf(z)[:, None], axis=0) + np.log(step)
    np.testing.assert_allclose(forecast.log_density(y), exact, atol=1e-3)


def test_gaussian_scores_have_closed_forms():
    rng, n = np.random.default_rng(0), 3000
    centre = rng.normal(size=n)
    y = centre + 2 * rng.normal(size=n)
    forecast = Forecast(get_family("gaussian"), {"dispersion": 1.0}, centre, np.full(n, 3.0))
    found = score_rows([forecast], y, 0.9, rng)
    z = (y - centre) / 2
    crps = 2 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    np.testing.assert_allclose(found["log_score"], stats.norm.logpdf(y, centre, 2), atol=1e-5)
    assert found["crps"].mean() == pytest.approx(crps.mean(), rel=3e-3)
    assert found["covered"].mean() == pytest.approx(np.mean(np.abs(z) < 1.645), abs=0.005)


@pytest.mark.parametrize("names", [["binomial"], ["poisson"], ["binomial", "gamma"]])
def test_a_true_forecast_covers_at_its_level_even_for_small_counts(names):
    rng, n = np.random.default_rng(1), 4000
    parts = [
        Forecast(get_family(name), {"dispersion": 0.5}, rng.normal(size=n), np.full(n, 0.4))
        for name in names
    ]
    y = np.prod([part.sample(1, rng)[0] for part in parts], axis=0)
    found = score_rows(parts, y, 0.8, rng)
    assert found["covered"].mean() == pytest.approx(0.8, abs=0.02)
