"""Student's t about the mean: `dispersion` is the squared scale, and `df` is estimated."""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Parameter, Positive
from kronfit.spacetime.families.base import Response, Sensitivities, Sensitivity, Slopes, Values
from kronfit.spacetime.families.gaussian import Unbounded
from kronfit.spacetime.families.linked import SPAN, dispersion
from kronfit.spacetime.families.special import log_rising, log_rising_slope


class Student(Unbounded):
    name = "student"

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        # The median keeps one wild value from setting the scale and its bounds.
        typical = 2 * float(np.median((response.y - self._inside(eta)) ** 2))
        size = typical or self._mean_square(response, eta)
        return [dispersion(size, size), Parameter("df", Positive(), 8.0, 0.1, SPAN)]

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        df = values["df"]
        return -(df + 1) / 2 * np.log1p((response.y - t) ** 2 / (df * values["dispersion"]))

    def log_constant(self, response: Response, values: Values) -> Array:
        normal = -0.5 * np.log(2 * np.pi * values["dispersion"])
        return np.full(response.y.shape, normal + log_rising(values["df"] / 2, 0.5))

    def _parts(self, response: Response, t: Array, values: Values) -> tuple[Array, Array, Array]:
        """The residual r, h = (df + 1) / d and u = r² / d, where d = df dispersion + r²."""
        r = response.y - t
        inverse = 1 / (values["df"] * values["dispersion"] + r * r)
        return r, (values["df"] + 1) * inverse, r * r * inverse

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        r, h, u = self._parts(response, t, values)
        return Slopes(h * r, h * (1 - 2 * u), h * h * r * (6 - 8 * u) / (values["df"] + 1))

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        # The EM weight: unlike the expected one, it gives full-length steps far from the data.
        return self._parts(response, t, values)[1]

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        phi, df = values["dispersion"], values["df"]
        r, h, u = self._parts(response, t, values)
        # Derivatives in log(df dispersion), then those through the factor df + 1.
        kernel, score, weight = (df + 1) * u / 2, -h * r * (1 - u), -h * (1 - u) * (1 - 4 * u)
        direct = self._kernel(response, t, values) / (df + 1) + log_rising_slope(df / 2, 0.5) / 2
        return {
            "dispersion": Sensitivity((kernel - 0.5) / phi, score / phi, weight / phi),
            "df": Sensitivity(
                kernel / df + direct,
                score / df + h * r / (df + 1),
                weight / df + h * (1 - 2 * u) / (df + 1),
            ),
        }

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        return special.stdtr(values["df"], (response.y - mean) / np.sqrt(values["dispersion"]))

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        return mean + np.sqrt(values["dispersion"]) * rng.standard_t(values["df"], mean.shape)
