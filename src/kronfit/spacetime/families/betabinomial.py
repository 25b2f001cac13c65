"""Successes whose probability is beta distributed, with precision phi = `dispersion`."""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Parameter, Positive
from kronfit.spacetime.families.base import Response, Sensitivities, Slopes, Values
from kronfit.spacetime.families.beta import Shapes
from kronfit.spacetime.families.binomial import Binomial
from kronfit.spacetime.families.linked import SPAN
from kronfit.spacetime.families.special import (
    log_logistic_pair,
    log_rising,
    log_rising_slope,
    logistic_pair,
    rising_slopes,
)

_LONGEST_SUM = 100


class BetaBinomial(Binomial):
    name = "betabinomial"
    links = ("logit", "probit", "cloglog")

    def check(self, response: Response) -> list[tuple[Array, str]]:
        single = np.full(response.y.shape, not np.any(response.size > 1))
        rule = "the dispersion needs rows with 2 or more trials; for 0/1 data use binomial"
        return [*super().check(response), (single, rule)]

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        y, n, p = response.y, response.size, self._inside(eta)
        size = max(1.0, float(np.max(n)))
        binomial = n * p * (1 - p)
        excess = np.sum((y - n * p) ** 2 - binomial) / (np.sum(binomial * (n - 1)) or 1.0)
        correlation = min(max(float(excess), 0.1 / size), 0.5)
        return [Parameter("dispersion", Positive(), 1 / correlation - 1, 1 / SPAN, SPAN * size)]

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        y, n, phi = response.y, response.size, values["dispersion"]
        p, q = logistic_pair(np.clip(t, -500.0, 500.0))
        rising = log_rising(phi * p, y) + log_rising(phi * q, n - y)
        return super()._kernel(response, t, values) + rising

    def log_constant(self, response: Response, values: Values) -> Array:
        rising = log_rising(values["dispersion"], response.size)
        return super().log_constant(response, values) - rising

    def _shapes(self, response: Response, t: Array, values: Values) -> Shapes:
        y, n, phi = response.y, response.size, values["dispersion"]
        p, q = logistic_pair(t)
        return Shapes(p, q, rising_slopes(phi * p, y), rising_slopes(phi * q, n - y))

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        return self._shapes(response, t, values).slopes()

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        # The quasi-likelihood weight.
        n, phi = response.size, values["dispersion"]
        p, q = logistic_pair(t)
        quasi = n * p * q * (phi + 1) / (phi + n)
        # Where one shape is below 1, the information is near the chance of a rare outcome.
        return np.maximum(quasi, np.minimum(p * q * (phi * np.log1p(n / phi)), 0.5))

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        n, phi = response.size, values["dispersion"]
        rest = -log_rising_slope(phi, n) - n / phi
        return {"dispersion": self._shapes(response, t, values).sensitivity(phi, rest)}

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        phi = values["dispersion"]
        y, n, a, b = np.broadcast_arrays(response.y, response.size, phi * mean, phi * (1 - mean))
        out = np.empty(y.shape)
        low = (y < _LONGEST_SUM) & (y < n)
        high = ~low & (n - y <= _LONGEST_SUM)
        middle = ~low & ~high
        out[low] = _summed(y[low], n[low], a[low], b[low])
        out[high] = 1 - _summed((n - y - 1)[high], n[high], b[high], a[high])
        out[middle] = _beta_below(a[middle], b[middle], y[middle] + 1, (n - y)[middle])
        return np.clip(out, 0.0, 1.0)

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        phi = values["dispersion"]
        return super()._sample(rng.beta(phi * mean, phi * (1 - mean)), values, trials, rng)


def _summed(y: Array, n: Array, a: Array, b: Array) -> Array:
    """P(Y <= y) for y < n, term by term."""
    log_mass = log_rising(b, n) - log_rising(a + b, n) - n * np.log1p(a / b)
    total = np.zeros(y.shape)
    for j in range(int(y.max(initial=-1)) + 1):
        total += np.exp(np.where(j <= y, log_mass, -np.inf))
        left = np.maximum(n - j, 1)
        log_mass = log_mass + np.log(left / (j + 1) * (a + j) / (b + (left - 1)))
    return total


def _beta_below(a: Array, b: Array, c: Array, d: Array) -> Array:
    """P(Beta(a, b) < Beta(c, d)), by the trapezoid rule over the logit of the narrower one.

    Y <= y exactly when the probability of success is below the (y + 1)th of n uniform values.
    """
    swap = 1 / a + 1 / b < 1 / c + 1 / d
    a, b, c, d = np.where(swap, [d, c, b, a], [a, b, c, d])
    centre, sd = np.log(c / d), np.sqrt(1 / c + 1 / d)
    peak_p, peak_q = log_logistic_pair(centre)
    total, mass = np.zeros(a.shape), np.zeros(a.shape)
    for z in np.arange(-9, 9.1, 0.6):
        log_p, log_q = log_logistic_pair(centre + sd * z)
        weight = np.exp(c * (log_p - peak_p) + d * (log_q - peak_q))
        total += weight * special.betainc(a, b, np.exp(log_p))
        mass += weight
    return total / mass
