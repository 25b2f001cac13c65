"""The negative binomial with variance mean (1 + phi), where phi is `dispersion`."""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Parameter, Positive
from kronfit.spacetime.families.base import Response, Sensitivities, Sensitivity, Slopes, Values
from kronfit.spacetime.families.linked import SPAN
from kronfit.spacetime.families.poisson import Counts, draw_poisson
from kronfit.spacetime.families.special import beta_above, log_rising, rising_slopes


class NegativeBinomial1(Counts):
    """With shape a = mean / phi, the log density is lgamma(a + y) - lgamma(a) - lgamma(y + 1)
    + y log(phi) - (a + y) log(1 + phi)."""

    name = "nbinom1"

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        y, mean = response.y, self._inside(eta)
        size = max(1.0, float(np.max(y)))
        start = min(max(float(np.sum((y - mean) ** 2) / np.sum(mean)) - 1, 0.1), size)
        return [Parameter("dispersion", Positive(), start, 1 / SPAN, SPAN * size)]

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        phi = values["dispersion"]
        a, y = np.broadcast_arrays(_shape(t, phi), response.y)
        kernel, counted = y * t - a * np.log1p(phi), y > 0
        kernel[counted] += log_rising(a[counted], y[counted])
        return kernel

    def log_constant(self, response: Response, values: Values) -> Array:
        return -special.gammaln(response.y + 1) - response.y * np.log1p(values["dispersion"])

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        phi = values["dispersion"]
        a, y = np.broadcast_arrays(_shape(t, phi), response.y)
        rising, counted, rate = np.zeros((3, *a.shape)), y > 0, a * np.log1p(phi)
        for own, part in zip(rising, rising_slopes(a[counted], y[counted]), strict=True):
            own[counted] = part
        first, second, third = rising
        return Slopes(first - rate, rate - second, rate - third)

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        # The curvature of the concave part of the log density, which is also near the expectation.
        phi = values["dispersion"]
        return _shape(t, phi) * np.log1p(phi)

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        phi = values["dispersion"]
        score, weight, weight_slope = self._slopes(response, t, values)
        shrunk = np.exp(t) / (1 + phi)
        return {
            "dispersion": Sensitivity(
                (response.y / (1 + phi) - shrunk - score) / phi,
                (weight - shrunk) / phi,
                (shrunk - weight_slope) / phi,
            )
        }

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        phi = values["dispersion"]
        return beta_above(response.y + 1, mean / phi, phi / (1 + phi))

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        phi = values["dispersion"]
        return draw_poisson(rng.gamma(mean / phi, phi), rng)


def _shape(t: Array, phi: float) -> Array:
    return np.exp(np.maximum(t, -500.0)) / phi
