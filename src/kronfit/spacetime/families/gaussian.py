"""The normal distribution: `dispersion` is the residual variance."""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Parameter
from kronfit.spacetime.families.base import Response, Sensitivities, Slopes, Values
from kronfit.spacetime.families.linked import LinkedFamily, dispersion, scaled_out


class Unbounded(LinkedFamily):
    """A family for any real response."""

    links = ("identity", "log", "inverse")

    def check(self, response: Response) -> list[tuple[Array, str]]:
        return []

    def _near(self, response: Response) -> Array:
        if self.link == "identity":
            return response.y.astype(float)
        return np.maximum(response.y, 0.1 * (float(np.mean(np.abs(response.y))) or 1.0))

    def _mean_square(self, response: Response, eta: Array) -> float:
        """The mean squared residual, or failing that any positive number in the same units."""
        y = response.y
        return float(np.mean((y - self._inside(eta)) ** 2) or np.var(y) or np.mean(y * y) or 1.0)


class GaussianFamily(Unbounded):
    name = "gaussian"

    @property
    def quadratic(self) -> bool:
        return self.link == "identity"

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        size = self._mean_square(response, eta)
        return [dispersion(size, size)]

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        return (response.y - t) ** 2 * (-0.5 / values["dispersion"])

    def log_constant(self, response: Response, values: Values) -> Array:
        return np.full(response.y.shape, -0.5 * np.log(2 * np.pi * values["dispersion"]))

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        weight = self._information(response, t, values)
        return Slopes((response.y - t) * weight, weight, np.zeros(t.shape))

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        return np.full(t.shape, 1 / values["dispersion"])

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        phi = values["dispersion"]
        kernel, slopes = self._kernel(response, t, values), self._slopes(response, t, values)
        return {"dispersion": scaled_out(kernel, slopes, -0.5 / phi, phi)}

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        return special.ndtr((response.y - mean) / np.sqrt(values["dispersion"]))

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        return rng.normal(mean, np.sqrt(values["dispersion"]))
