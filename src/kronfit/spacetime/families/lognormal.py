"""log y ~ N(log(mean) - phi / 2, phi), where phi is `dispersion`.

Under the log link, eta is therefore the log of the mean of y, not the mean of log y.
"""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Parameter
from kronfit.spacetime.families.base import Response, Sensitivities, Sensitivity, Slopes, Values
from kronfit.spacetime.families.gamma import Amounts
from kronfit.spacetime.families.linked import dispersion


class Lognormal(Amounts):
    name = "lognormal"

    @property
    def quadratic(self) -> bool:
        return self.link == "log"

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        size = float(np.var(np.log(response.y) - np.log(self._inside(eta)))) or 1.0
        return [dispersion(size, size)]

    def _residual(self, response: Response, t: Array, values: Values) -> Array:
        return np.log(response.y) + values["dispersion"] / 2 - t

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        return self._residual(response, t, values) ** 2 * (-0.5 / values["dispersion"])

    def log_constant(self, response: Response, values: Values) -> Array:
        return -np.log(2 * np.pi * values["dispersion"]) / 2 - np.log(response.y)

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        weight = self._information(response, t, values)
        return Slopes(self._residual(response, t, values) * weight, weight, np.zeros(t.shape))

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        score, weight, _ = self._slopes(response, t, values)
        log_density = (score * score - score - weight) / 2
        return {"dispersion": Sensitivity(log_density, (0.5 - score) * weight, -weight * weight)}

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        residual = self._residual(response, np.log(mean), values)
        return special.ndtr(residual / np.sqrt(values["dispersion"]))

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        phi = values["dispersion"]
        return rng.lognormal(np.log(mean) - phi / 2, np.sqrt(phi))
