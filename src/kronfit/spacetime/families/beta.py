"""Proportions strictly between 0 and 1, with shapes phi mean and phi (1 - mean).

phi is `dispersion`: a precision, so larger values mean less noise.
"""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Parameter
from kronfit.spacetime.families.base import Response, Sensitivities, Sensitivity, Slopes, Values
from kronfit.spacetime.families.linked import LinkedFamily, dispersion
from kronfit.spacetime.families.special import (
    Triple,
    digamma_excess,
    gamma_slopes,
    log_logistic_pair,
    logistic_pair,
    stirling_error,
)


class Shapes:
    """The chain rule for a log density f(log a) + g(log b), with a = phi p and b = phi q.

    `f` and `g` hold three derivatives each, and t is the logit of p.
    """

    def __init__(self, p: Array, q: Array, f: Triple, g: Triple) -> None:
        self.p, self.q, self.f, self.g = p, q, f, g

    def _score_and_weight(self, order: int) -> tuple[Array, Array]:
        """Order 1 gives their derivatives in log phi."""
        p, q = self.p, self.q
        (f1, f2), (g1, g2) = self.f[order : order + 2], self.g[order : order + 2]
        return q * f1 - p * g1, p * q * (f1 + g1) - q * q * f2 - p * p * g2

    def slopes(self) -> Slopes:
        p, q, (f1, f2, f3), (g1, g2, g3) = self.p, self.q, self.f, self.g
        mixed = p * q * (3 * (q * f2 - p * g2) + (q - p) * (f1 + g1))
        return Slopes(*self._score_and_weight(0), mixed - q * q * q * f3 + p * p * p * g3)

    def sensitivity(self, phi: float, rest: Array) -> Sensitivity:
        """`rest` is the derivative in phi of whatever f and g leave out."""
        score, weight = self._score_and_weight(1)
        return Sensitivity((self.f[0] + self.g[0]) / phi + rest, score / phi, weight / phi)


class Beta(LinkedFamily):
    name = "beta"
    links = ("logit", "probit", "cloglog")

    def check(self, response: Response) -> list[tuple[Array, str]]:
        outside = (response.y <= 0) | (response.y >= 1)
        return [(outside, "proportions must lie strictly between 0 and 1")]

    def _near(self, response: Response) -> Array:
        return 0.95 * response.y + 0.05 * np.mean(response.y)

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        mean = self._inside(eta)
        error = float(np.mean((response.y - mean) ** 2))
        start = max(float(np.mean(mean * (1 - mean))) / error - 1, 0.5) if error else 1.0
        return [dispersion(start, start)]

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        # Stirling's formula takes out the terms of size phi log(phi), which cancel.
        y, phi = response.y, values["dispersion"]
        log_p, log_q = log_logistic_pair(t)
        a, b = phi * np.exp(log_p), phi * np.exp(log_q)
        divergence = a * (log_p - np.log(y)) + b * (log_q - np.log1p(-y))
        return (log_p + log_q) / 2 - divergence - stirling_error(a) - stirling_error(b)

    def log_constant(self, response: Response, values: Values) -> Array:
        y, phi = response.y, values["dispersion"]
        return np.log(phi / (2 * np.pi)) / 2 + stirling_error(phi) - np.log(y) - np.log1p(-y)

    def _shapes(self, response: Response, t: Array, values: Values) -> Shapes:
        y, phi = response.y, values["dispersion"]
        p, q = logistic_pair(t)
        f = gamma_slopes(phi * p, np.log(y) + np.log(phi))
        return Shapes(p, q, f, gamma_slopes(phi * q, np.log1p(-y) + np.log(phi)))

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        return self._shapes(response, t, values).slopes()

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        # The expectation, with x² trigamma(x) replaced by x + (1 + x) / (1 + 2 x): within 3%.
        p, q = logistic_pair(t)
        a, b = values["dispersion"] * p, values["dispersion"] * q
        return q * q * (a + (1 + a) / (1 + 2 * a)) + p * p * (b + (1 + b) / (1 + 2 * b))

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        phi = values["dispersion"]
        return {
            "dispersion": self._shapes(response, t, values).sensitivity(phi, digamma_excess(phi))
        }

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        phi = values["dispersion"]
        return special.betainc(phi * mean, phi * (1 - mean), response.y)

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        phi = values["dispersion"]
        # A small shape can round a draw to 0 or 1, which the family could not then be fitted to.
        return np.clip(rng.beta(phi * mean, phi * (1 - mean)), 1e-300, 1 - 1e-16)
