"""The gamma distribution with variance phi mean², where phi is `dispersion` (1 / shape)."""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Parameter
from kronfit.spacetime.families.base import Response, Sensitivities, Slopes, Values
from kronfit.spacetime.families.linked import LinkedFamily, dispersion, scaled_out
from kronfit.spacetime.families.special import digamma_excess, stirling_error


class Amounts(LinkedFamily):
    """A family for a response above 0."""

    links = ("log", "inverse", "identity", "sqrt")

    def check(self, response: Response) -> list[tuple[Array, str]]:
        rule = f"values must be above 0; for data with zeros use delta_{self.name} or tweedie"
        return [(response.y <= 0, rule)]

    def _near(self, response: Response) -> Array:
        return response.y

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        return np.full(t.shape, 1 / values["dispersion"])


class Gamma(Amounts):
    name = "gamma"

    def _near(self, response: Response) -> Array:
        # With a small shape some values are astronomically small, and say little about the mean.
        return response.y + 0.1 * np.median(response.y)

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        t = np.log(self._inside(eta))
        deviance = -2 * float(np.mean(self._kernel(response, t, {"dispersion": 1.0}))) or 1.0
        return [dispersion(deviance * (6 + deviance) / (6 + 2 * deviance), min(deviance, 1.0))]

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        r = np.log(response.y) - t
        return (r - np.expm1(r)) / values["dispersion"]

    def log_constant(self, response: Response, values: Values) -> Array:
        phi = values["dispersion"]
        return -np.log(2 * np.pi * phi) / 2 - stirling_error(1 / phi) - np.log(response.y)

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        shape = 1 / values["dispersion"]
        weight = response.y * np.exp(-t) * shape
        return Slopes(weight - shape, weight, -weight)

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        phi = values["dispersion"]
        kernel, slopes = self._kernel(response, t, values), self._slopes(response, t, values)
        return {"dispersion": scaled_out(kernel, slopes, digamma_excess(1 / phi) / phi**2, phi)}

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        shape = 1 / values["dispersion"]
        return special.gammainc(shape, shape * response.y / mean)

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        phi = values["dispersion"]
        return np.maximum(rng.gamma(1 / phi, mean * phi), 1e-300)
