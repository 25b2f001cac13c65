"""Every family and link, from one table: densities, derivatives, distribution function, sampler."""

import pickle
from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy import integrate, special, stats

from kronfit.errors import InputError
from kronfit.spacetime.families import FAMILIES, Response, get_family
from kronfit.spacetime.families.links import LINKS


class Inflated:
    def __init__(self, counts, zero):
        self.counts, self.zero = counts, zero

    def logpmf(self, y):
        return np.log(self.zero * (y == 0) + (1 - self.zero) * self.counts.pmf(y))

    def cdf(self, y):
        return self.zero * (y >= 0) + (1 - self.zero) * self.counts.cdf(y)

    def mean(self):
        return (1 - self.zero) * self.counts.mean()

    def var(self):
        return (1 - self.zero) * (self.counts.var() + self.counts.mean() ** 2) - self.mean() ** 2


class Truncated:
    def __init__(self, counts):
        self.counts, self.above = counts, counts.sf(0)

    def logpmf(self, y):
        return self.counts.logpmf(y) - np.log(self.above)

    def cdf(self, y):
        return 1 - self.counts.sf(np.maximum(y, 0)) / self.above

    def mean(self):
        return self.counts.mean() / self.above

    def var(self):
        return (self.counts.var() + self.counts.mean() ** 2) / self.above - self.mean() ** 2


class Compound:
    """The Tweedie law as a plain Poisson mixture of gammas."""

    def __init__(self, mean, phi, p, terms=400):
        self.rate = mean ** (2 - p) / (phi * (2 - p))
        j = np.arange(1, terms)[:, None]
        self.log_mass = stats.poisson.logpmf(j, self.rate)
        self.gamma = stats.gamma(j * (2 - p) / (p - 1), scale=phi * (p - 1) * mean ** (p - 1))

    def logpdf(self, y):
        terms = self.log_mass + self.gamma.logpdf(np.where(y > 0, y, 1))
        return np.where(y > 0, special.logsumexp(terms, axis=0), -self.rate)

    def cdf(self, y):
        return np.exp(-self.rate) + (np.exp(self.log_mass) * self.gamma.cdf(y)).sum(axis=0)

    def mean(self):
        return (np.exp(self.log_mass) * self.gamma.mean()).sum(axis=0)

    def var(self):
        square = self.gamma.var() + self.gamma.mean() ** 2
        return (np.exp(self.log_mass) * square).sum(axis=0) - self.mean() ** 2


def nbinom(mean, k):
    return stats.nbinom(k, k / (k + mean))


# name: (parameters, the law given the inverse link of eta and the trials)
TABLE = {
    "gaussian": ({"dispersion": 0.7}, lambda m, n: stats.norm(m, np.sqrt(0.7))),
    "student": ({"dispersion": 0.7, "df": 4.5}, lambda m, n: stats.t(4.5, m, np.sqrt(0.7))),
    "poisson": ({}, lambda m, n: stats.poisson(m)),
    "nbinom2": ({"dispersion": 1.7}, lambda m, n: nbinom(m, 1.7)),
    "nbinom1": ({"dispersion": 1.7}, lambda m, n: nbinom(m, m / 1.7)),
    "zipoisson": ({"zero": 0.3}, lambda m, n: Inflated(stats.poisson(m), 0.3)),
    "zinbinom2": ({"dispersion": 9.0, "zero": 0.3}, lambda m, n: Inflated(nbinom(m, 9.0), 0.3)),
    "zinbinom1": ({"dispersion": 0.4, "zero": 0.3}, lambda m, n: Inflated(nbinom(m, m / 0.4), 0.3)),
    "truncated_poisson": ({}, lambda m, n: Truncated(stats.poisson(m))),
    "truncated_nbinom2": ({"dispersion": 1.7}, lambda m, n: Truncated(nbinom(m, 1.7))),
    "binomial": ({}, lambda m, n: stats.binom(n, m)),
    "betabinomial": ({"dispersion": 5.0}, lambda m, n: stats.betabinom(n, 5 * m, 5 * (1 - m))),
    "beta": ({"dispersion": 12.0}, lambda m, n: stats.beta(12 * m, 12 * (1 - m))),
    "gamma": ({"dispersion": 0.4}, lambda m, n: stats.gamma(2.5, scale=m / 2.5)),
    "lognormal": ({"dispersion": 0.36}, lambda m, n: stats.lognorm(0.6, scale=m * np.exp(-0.18))),
    "tweedie": ({"dispersion": 1.8, "power": 1.4}, lambda m, n: Compound(m, 1.8, 1.4)),
}


def links_of(name):
    family = get_family(name)
    return ("log",) if "truncated" in name else getattr(family, "counts", family).links


class Case:
    def __init__(self, name, link, rows=60):
        self.family = get_family(name, link)
        self.values, law = TABLE[name]
        self.rng = rng = np.random.default_rng(1)
        share = links_of(name)[0] == "logit"
        mean = rng.uniform(0.1, 0.9, rows) if share else np.exp(rng.uniform(-1, 3, rows))
        self.eta = LINKS[link].eta(mean)
        self.trials = rng.integers(1, 30, rows).astype(float) if self.family.uses_trials else None
        self.y = self.family.sample(self.eta, self.values, self.trials, rng)
        self.response = Response(self.y, self.trials)
        self.law = law(mean, None if self.trials is None else self.trials.astype(int))

    def curve(self, eta, values):
        """The log density, the score and the weight."""
        slopes = self.family.slopes(self.response, eta, values)
        return np.array([self.family.log_density(self.response, eta, values), *slopes[:2]])


@pytest.fixture(params=[(n, link) for n in TABLE for link in links_of(n)], ids="-".join)
def case(request):
    return Case(*request.param)


def derivative(f, h):
    return (8 * (f(h) - f(-h)) - (f(2 * h) - f(-2 * h))) / (12 * h)


def close(actual, desired, tolerance=1e-6):
    np.testing.assert_allclose(actual, desired, rtol=tolerance, atol=tolerance)


def test_the_table_covers_every_family():
    assert set(TABLE) == set(FAMILIES)
    assert [get_family(name).name for name in FAMILIES] == list(FAMILIES)


def test_density_and_moments(case):
    family, law = case.family, case.law
    expected = law.logpmf(case.y) if family.discrete else law.logpdf(case.y)
    close(family.log_density(case.response, case.eta, case.values), expected, 1e-11)
    close(family.mean(case.eta, case.values) * case.response.size, law.mean(), 1e-10)


def test_each_row_may_have_its_own_parameters(case):
    family, response, eta, odd = case.family, case.response, case.eta, np.arange(60) % 2 == 1
    other = {
        name: value * (1 if name in ("power", "df") else 1.7) for name, value in case.values.items()
    }
    mixed = {k: v if v == other[k] else np.where(odd, other[k], v) for k, v in case.values.items()}

    def everything(values):
        sensitivities = family.sensitivities(response, eta, values).values()
        averages = (
            f(eta, 0 * eta + 1e-4, values) for f in (family.expected, family.expected_slope)
        )
        parts = (
            case.curve(eta, values),
            *sensitivities,
            family.cdf(response, eta, values),
            *averages,
        )
        return np.vstack([*parts, family.information(response, eta, values)])

    close(everything(mixed), np.where(odd, everything(other), everything(case.values)), 1e-10)
    assert family.sample(np.tile(eta, (3, 1)), mixed, case.trials, case.rng).shape == (3, 60)


def test_distribution_function(case):
    lower, upper = case.family.cdf(case.response, case.eta, case.values)
    close(upper, case.law.cdf(case.y), 1e-11)
    if case.family.discrete:
        close(lower, case.law.cdf(case.y - 1), 1e-11)
    else:
        close(lower, np.where(case.y == 0, 0, upper), 1e-15)


def test_derivatives_in_eta(case):
    family, eta, values = case.family, case.eta, case.values
    score, weight, weight_slope = family.slopes(case.response, eta, values)
    close([score, -weight, weight_slope], derivative(lambda h: case.curve(eta + h, values), 2e-5))
    assert family.quadratic == (np.ptp(weight) == 0)


def test_derivatives_in_the_parameters(case):
    found = case.family.sensitivities(case.response, case.eta, case.values)
    assert list(found) == list(case.values)
    for name, value in case.values.items():

        def moved(h, name=name, value=value):
            return case.curve(case.eta, {**case.values, name: value + h})

        close(found[name], derivative(moved, 1e-4))


def test_sampler_follows_the_distribution_function(case):
    eta = np.tile(case.eta, (60, 1))
    response = Response(case.family.sample(eta, case.values, case.trials, case.rng), case.trials)
    lower, upper = case.family.cdf(response, eta, case.values)
    uniform = lower + (upper - lower) * case.rng.random(eta.shape)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3


def test_information_is_positive_and_near_the_mean_weight(case):
    eta = np.tile(case.eta, (400, 1))
    response = Response(case.family.sample(eta, case.values, case.trials, case.rng), case.trials)
    information = case.family.information(response, eta, case.values)
    weight = case.family.slopes(response, eta, case.values).weight
    assert np.all(information > 0)
    assert 0.6 < np.median(information.mean(axis=0) / weight.mean(axis=0)) < 1.7


def test_starts_and_bounds_are_usable(case):
    family, response = case.family, case.response
    assert not any(mask.any() for mask, _ in family.check(response))
    for eta in (case.eta, family.initial(response)):
        parameters = family.parameters(response, eta)
        assert [p.name for p in parameters] == list(case.values)
        starts = {p.name: p.start for p in parameters}
        assert np.isfinite(case.curve(eta, starts)).all()
        for p in parameters:
            assert p.low < p.start < p.high
            for bound in (p.low, p.high):
                values = {**starts, p.name: bound}
                assert np.isfinite(p.scale.working(bound))
                assert np.isfinite(case.curve(eta, values)).all()
                assert np.isfinite(family.sensitivities(response, eta, values)[p.name]).all()


def test_a_family_survives_the_trip_to_a_worker(case):
    copy = pickle.loads(pickle.dumps(case.family))
    assert (copy.name, copy.link) == (case.family.name, case.family.link)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize(
    ("name", "power"),
    [("gaussian", 2), ("student", 2), ("gamma", 0), ("lognormal", 0), ("tweedie", 0.5)],
)
def test_starts_follow_the_unit_of_the_response(name, power, unit):
    case = Case(name, "log")
    plain = case.family.parameters(case.response, case.eta)[0]
    scaled = case.family.parameters(Response(case.y * unit), case.eta + np.log(unit))[0]
    assert scaled.start == pytest.approx(plain.start * unit**power, rel=1e-9)
    assert scaled.low < 1e-7 * scaled.start and scaled.high > 1e7 * scaled.start
    close(
        case.family.initial(Response(case.y * unit)) - np.log(unit),
        case.family.initial(case.response),
    )


@pytest.mark.parametrize(
    ("name", "parameter", "limit", "small"),
    [
        ("nbinom2", "dispersion", "poisson", False),
        ("nbinom1", "dispersion", "poisson", True),
        ("betabinomial", "dispersion", "binomial", False),
        ("student", "df", "gaussian", False),
        ("zipoisson", "zero", "poisson", True),
    ],
)
def test_the_approach_to_a_limiting_family_is_not_lost_in_rounding(name, parameter, limit, small):
    """The gap to the limit is c x to first order, where x is the parameter or its reciprocal."""
    case = Case(limit, links_of(limit)[0])
    target = case.curve(case.eta, case.values)
    case.family = get_family(name)
    gaps = []
    for x in (1e-7, 1e-8):
        values = {**case.values, parameter: x if small else 1 / x}
        gaps.append((case.curve(case.eta, values) - target) / x)
        found = np.array(case.family.sensitivities(case.response, case.eta, values)[parameter])
        close(found if small else -found / x**2, gaps[-1], 1e-3)
    close(*gaps, 1e-3)


@pytest.mark.parametrize("k", [1e-6, 0.3, 7.9, 8.1, 1e3, 1e7, 1e12])
def test_nbinom2_against_fifty_digits(k):
    y, mean = 37, 21.5
    with localcontext(prec=50):
        a, m = Decimal(k), Decimal(mean)
        exact = sum(((a + j) / (j + 1)).ln() for j in range(y))
        exact += y * (m / (a + m)).ln() + a * (a / (a + m)).ln()
        slope = sum(1 / (a + j) for j in range(y)) + (a / (a + m)).ln() + (m - y) / (a + m)
    arguments = Response(np.array([float(y)])), np.log([mean]), {"dispersion": k}
    family = get_family("nbinom2")
    close(family.log_density(*arguments), float(exact), 1e-13)
    close(k * family.sensitivities(*arguments)["dispersion"].log_density, k * float(slope), 1e-13)


@pytest.mark.parametrize("power", [1.01, 1.05, 1.3, 1.5, 1.8, 1.99])
@pytest.mark.parametrize("phi", [0.02, 0.5, 30.0])
def test_tweedie_over_its_range(power, phi):
    family, values = get_family("tweedie"), {"dispersion": phi, "power": power}
    y = np.array([0, 1e-9, 1e-3, 0.04, 0.3, 1.0, 1.7, 3.1, 9.0, 40.0])
    mean = np.maximum(y, 0.1) * 1.05
    law, arguments = Compound(mean, phi, power, terms=7000), (Response(y), np.log(mean))
    close(family.log_density(*arguments, values), law.logpdf(y), 1e-9)
    close(family.cdf(*arguments, values)[1], law.cdf(y), 1e-9)
    for name, found in family.sensitivities(*arguments, values).items():

        def moved(h, name=name):
            return family.log_density(*arguments, {**values, name: values[name] + h})

        close(
            found.log_density, derivative(moved, 2e-5 * (phi if name == "dispersion" else 1)), 1e-4
        )


@pytest.mark.parametrize("power", [1.01, 1.5, 1.99])
def test_the_tweedie_series_meets_its_expansion(power):
    from kronfit.spacetime.families.tweedie_series import log_series

    alpha = (2 - power) / (power - 1)
    edge = np.log(1e5 / min(alpha, 1))
    below, above = log_series(edge + np.array([-1e-11, 1e-11]), alpha).T
    close(below, above, 1e-7)
    assert below[0] == pytest.approx(above[0], abs=1e-9)


@pytest.mark.parametrize("power", [1.01, 1.5, 1.999])
@pytest.mark.parametrize("phi", [1e-12, 1e-5, 1e12])
def test_tweedie_is_finite_at_extreme_parameters(power, phi):
    y = np.geomspace(1e-12, 1e12, 300)
    arguments = Response(y), np.log(y), {"dispersion": phi, "power": power}
    assert np.isfinite(get_family("tweedie").log_density(*arguments)).all()
    upper = get_family("tweedie").cdf(*arguments)[1]
    assert np.all((upper > 0.45) & (upper <= 1))


@pytest.mark.parametrize("phi", [0.3, 20.0, 3000.0, 1e5])
def test_betabinomial_distribution_function_with_many_trials(phi):
    y, n, p = np.arange(1001.0), 1000, 0.3
    response = Response(y, np.full(y.shape, float(n)))
    eta = np.full(y.shape, special.logit(p))
    upper = get_family("betabinomial").cdf(response, eta, {"dispersion": phi})[1]
    close(upper, np.cumsum(stats.betabinom.pmf(y, n, phi * p, phi * (1 - p))), 1e-8)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_binary_outcomes_far_in_the_tails(link):
    eta, family = np.array([-30.0, -8.0, 3.0, 6.0]), get_family("binomial", link)
    law = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}[link]

    def logcdf(x):  # older SciPy rounds the Gumbel's to 0 in the upper tail
        return np.where(x > 0, np.log1p(-law.sf(np.abs(x))), law.logcdf(x))

    for y, exact in ((1.0, logcdf), (0.0, law.logsf)):
        response = Response(np.full(4, y))
        np.testing.assert_allclose(family.log_density(response, eta, {}), exact(eta), rtol=1e-10)
        score, weight, _ = family.slopes(response, eta, {})
        close(score, derivative(lambda h, exact=exact: exact(eta + h), 1e-3))
        assert np.all(weight >= 0)


@pytest.mark.parametrize("link", ["identity", "log", "sqrt", "logit", "probit", "cloglog"])
@pytest.mark.parametrize("sd", [0.0, 0.1, 0.49, 0.51, 0.99, 1.01, 3.0, 40.0])
def test_mean_over_a_normal_predictor(link, sd):
    sd = min(sd, 3.0) if link == "log" else sd
    centre, inverse = np.array([-12.0, -2.0, 0.3, 1.0, 5.0]), LINKS[link]
    z = np.linspace(-12, 12, 48001)
    exact = integrate.trapezoid(inverse.mean(centre[:, None] + sd * z) * stats.norm.pdf(z), z)
    variance = np.full(5, sd**2)
    np.testing.assert_allclose(inverse.expected(centre, variance), exact, rtol=1e-7, atol=1e-12)
    slope = derivative(lambda h: inverse.expected(centre + h, variance), 1e-3)
    close(inverse.expected_slope(centre, variance), slope)


def test_mean_over_a_normal_predictor_by_family(case):
    family, eta, values = case.family, case.eta, case.values
    variance = (0.01 * eta) ** 2
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    exact = family.mean(eta[:, None] * (1 + 0.01 * nodes), values) @ weights / weights.sum()
    close(family.expected(eta, variance, values), exact)
    slope = derivative(lambda h: family.expected(eta + h, variance, values), 2e-5)
    close(family.expected_slope(eta, variance, values), slope)


@pytest.mark.parametrize(
    ("name", "link", "eta"),
    [
        ("poisson", "identity", -1.0),
        ("zinbinom1", "sqrt", -1.0),
        ("gamma", "inverse", -1.0),
        ("gaussian", "inverse", -1.0),
        ("binomial", "log", 0.5),
    ],
)
def test_outside_the_domain_of_the_link(name, link, eta):
    case = Case(name, link)
    outside = np.full(case.y.shape, eta)
    with np.errstate(all="ignore"):
        assert not np.isfinite(case.family.log_kernel(case.response, outside, case.values)).any()
    assert not np.isnan(case.family.sample(outside, case.values, case.trials, case.rng)).any()


@pytest.mark.parametrize(
    ("name", "link", "y", "trials", "directions"),
    [
        ("binomial", None, [0, 1], None, [-1, 1]),
        ("betabinomial", "probit", [0, 1, 3], [3, 3, 3], [-1, 0, 1]),
        ("binomial", "log", [0, 1], None, [-1, 1]),
        ("zipoisson", None, [0, 1], None, [-1, 0]),
        ("poisson", "identity", [0, 1], None, [-1, 0]),
        ("tweedie", "inverse", [0, 1], None, [1, 0]),
        ("gaussian", None, [-1, 0, 1], None, [0, 0, 0]),
        ("gaussian", "log", [-1, 0, 1], None, [-1, -1, 0]),
    ],
)
def test_separated(name, link, y, trials, directions):
    response = Response(np.array(y, float), trials and np.array(trials, float))
    assert get_family(name, link).separated(response).tolist() == directions


@pytest.mark.parametrize(
    ("name", "y", "trials", "bad"),
    [
        ("poisson", [0, 2, -1, 1.5], None, [2, 3]),
        ("zinbinom2", [0, 2, -1, 1.5], None, [2, 3]),
        ("binomial", [0, 1, 2, 0.5], None, [2, 3]),
        ("binomial", [0, 4, 2, 1], [0, 3, 2.5, 1], [1, 2]),
        ("betabinomial", [0, 1], None, [0, 1]),
        ("beta", [0, 0.5, 1], None, [0, 2]),
        ("gamma", [0, 1, -1], None, [0, 2]),
        ("lognormal", [0, 1], None, [0]),
        ("tweedie", [0, 1, -1], None, [2]),
    ],
)
def test_rules(name, y, trials, bad):
    response = Response(np.array(y, float), trials and np.array(trials, float))
    masks = [mask for mask, _ in get_family(name).check(response)]
    assert np.flatnonzero(np.any(masks, axis=0)).tolist() == bad


def test_unknown_names_list_the_known_ones():
    with pytest.raises(InputError, match=r"nbinom2.*delta_gamma"):
        get_family("negbin")
    with pytest.raises(InputError, match="log, identity, sqrt"):
        get_family("poisson", "logit")


@pytest.mark.parametrize("alpha", [0.002, 0.3, 1.0, 90.0])
def test_the_tweedie_series_of_a_row_does_not_depend_on_the_other_rows(alpha):
    from kronfit.spacetime.families.tweedie_series import log_series

    log_m = np.linspace(-25, 11, 6000)
    few, many = log_series(log_m[::100], alpha), log_series(log_m, alpha)[:, ::100]
    np.testing.assert_allclose(few, many, rtol=1e-9, atol=1e-10)
