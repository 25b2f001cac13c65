"""The negative binomial with variance mean + mean² / k, where k is `dispersion`."""

from typing import Any

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Parameter, Positive
from kronfit.spacetime.families.base import Response, Sensitivities, Sensitivity, Slopes, Values
from kronfit.spacetime.families.linked import SPAN
from kronfit.spacetime.families.poisson import Counts, draw_poisson
from kronfit.spacetime.families.special import beta_above, log_rising, log_rising_slope


class NegativeBinomial2(Counts):
    name = "nbinom2"

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        y, mean = response.y, self._inside(eta)
        size = max(1.0, float(np.mean(y)))
        excess = float(np.sum((y - mean) ** 2 - mean) / np.sum(mean * mean))
        start = 1 / min(max(excess, 0.05 / size), 10.0)
        return [Parameter("dispersion", Positive(), start, 1 / SPAN, SPAN * size)]

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        k = values["dispersion"]
        return response.y * t - (response.y + k) * np.log1p(np.exp(t) / k)

    def log_constant(self, response: Response, values: Values) -> Array:
        counts, index = _distinct(response.y, values["dispersion"])
        return (log_rising(values["dispersion"], counts) - special.gammaln(counts + 1))[index]

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        k, mean = values["dispersion"], np.exp(t)
        q = k / (k + mean)
        weight = (1 + response.y / k) * (mean * q) * q
        return Slopes((response.y - mean) * q, weight, weight * (2 * q - 1))

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        return 1 / (np.exp(-t) + 1 / values["dispersion"])

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        y, k, mean = response.y, values["dispersion"], np.exp(t)
        counts, index = _distinct(y, k)
        p, q = mean / (k + mean), k / (k + mean)
        log_density = log_rising_slope(k, counts)[index] + (1 + y / k) * p - np.log1p(mean / k)
        weight = p * q * (2 * p + y / k * (p - q))
        return {"dispersion": Sensitivity(log_density, (y - mean) * p * q / k, weight)}

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        k = values["dispersion"]
        return beta_above(response.y + 1, k, mean / (k + mean))

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        k = values["dispersion"]
        return draw_poisson(rng.gamma(k, mean / k), rng)


def _distinct(y: Array, k: Any) -> tuple[Array, Any]:
    """The counts for which a function of y and k must be found, and each row's."""
    return (y, ...) if np.ndim(k) else np.unique(y, return_inverse=True)
