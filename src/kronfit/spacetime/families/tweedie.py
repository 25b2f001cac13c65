"""Amounts with exact zeros: variance phi mean^p, where phi is `dispersion` and 1 < p < 2."""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Between, Parameter
from kronfit.spacetime.families.base import Response, Sensitivities, Sensitivity, Slopes, Values
from kronfit.spacetime.families.linked import SPAN, LinkedFamily, dispersion, scaled_out
from kronfit.spacetime.families.poisson import draw_poisson
from kronfit.spacetime.families.special import stirling_error
from kronfit.spacetime.families.tweedie_series import log_series, stride, window


class Tweedie(LinkedFamily):
    name = "tweedie"
    has_zeros = True
    links = ("log", "inverse", "identity", "sqrt")

    def check(self, response: Response) -> list[tuple[Array, str]]:
        return [(response.y < 0, "values must be 0 or more")]

    def _near(self, response: Response) -> Array:
        return response.y + 0.1 * (float(np.mean(response.y)) or 1.0)

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        y, root = response.y, np.sqrt(self._inside(eta))
        size = np.sqrt(float(np.mean(y)) or 1.0)
        deviance = float(np.mean(4 * (np.sqrt(y) - root) ** 2 / root)) or size
        # The unit of phi is that of y to the 2 - p, so its bounds must leave room for p to move.
        return [
            dispersion(deviance, deviance, SPAN * max(size, 1 / size)),
            Parameter("power", Between(1.0, 2.0), 1.5, 1.01, 1.999),
        ]

    def _parts(self, response: Response, t: Array, values: Values) -> tuple[Array, Array]:
        """y mean^(1 - p) / phi and mean^(2 - p) / phi."""
        p, phi = values["power"], values["dispersion"]
        return response.y * np.exp((1 - p) * t) / phi, np.exp((2 - p) * t) / phi

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        a, b = self._parts(response, t, values)
        return a / (1 - values["power"]) - b / (2 - values["power"])

    def _constant(self, response: Response, values: Values) -> Array:
        """Three rows: the log constant, and its derivatives in phi and in p."""
        p, phi = values["power"], values["dispersion"]
        alpha = (2 - p) / (p - 1)
        positive = response.y > 0
        log_y, phi = np.log(response.y[positive]), phi[positive] if np.ndim(phi) else phi
        log_m = (2 - p) * log_y - np.log(phi * (2 - p))
        g, by_log_m, by_alpha = log_series(log_m, alpha)
        m = np.exp(log_m)
        by_log_m = by_log_m + (1 + alpha) * m
        by_alpha = by_alpha + m + 0.5 / alpha
        out = np.zeros((3, *response.y.shape))
        out[0][positive] = g + (1 + alpha) * m + np.log(np.sqrt(alpha) / (2 * np.pi)) - log_y
        out[1][positive] = -by_log_m / phi
        out[2][positive] = by_log_m * (1 / (2 - p) - log_y) - by_alpha / (p - 1) ** 2
        return out

    def log_constant(self, response: Response, values: Values) -> Array:
        return self._constant(response, values)[0]

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        a, b = self._parts(response, t, values)
        u, v = values["power"] - 1, 2 - values["power"]
        return Slopes(a - b, u * a + v * b, v * v * b - u * u * a)

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        return np.exp((2 - values["power"]) * t) / values["dispersion"]

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        a, b = self._parts(response, t, values)
        u, v = values["power"] - 1, 2 - values["power"]
        kernel, slopes = -a / u - b / v, self._slopes(response, t, values)
        _, by_phi, by_power = self._constant(response, values)
        return {
            "dispersion": scaled_out(kernel, slopes, by_phi, values["dispersion"]),
            "power": Sensitivity(
                by_power - t * kernel + a / u**2 - b / v**2,
                -t * slopes.score,
                slopes.score - t * slopes.weight,
            ),
        }

    def cdf(self, response: Response, eta: Array, values: Values) -> tuple[Array, Array]:
        _, upper = super().cdf(response, eta, values)
        return np.where(response.y > 0, upper, 0.0), upper

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        rate, alpha, scale = _compound(mean, values)
        rate, x = np.broadcast_arrays(rate, response.y / scale)
        # Past 1e12 summands the skewness is negligible, and j is no longer exact as a float.
        many = rate > 1e12
        out = np.array(special.ndtr((x - alpha * rate) / np.sqrt(alpha * (1 + alpha) * rate)))
        out[~many] = np.exp(-rate[~many])
        summed = ~many & (x > 0)
        out[summed] += _gamma_mixture(x[summed], rate[summed], alpha)
        return np.minimum(out, 1.0)

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        rate, alpha, scale = _compound(mean, values)
        return rng.gamma(alpha * draw_poisson(rate, rng), scale)


def _compound(mean: Array, values: Values) -> tuple[Array, float, Array]:
    """The mean number of summands, and the shape and scale of each."""
    p, phi = values["power"], values["dispersion"]
    return mean ** (2 - p) / (phi * (2 - p)), (2 - p) / (p - 1), phi * (p - 1) * mean ** (p - 1)


def _gamma_mixture(x: Array, rate: Array, alpha: float) -> Array:
    """The sum over j >= 1 of Poisson(j; rate) P(Gamma(alpha j) <= x)."""
    first, last = window(rate, rate, 1.0)
    j, step = np.maximum(first, 1.0), stride(first, 1 + alpha)
    total, rows = np.zeros(x.shape), np.arange(x.size)
    while rows.size:
        at, mean = j[rows], rate[rows]
        log_mass = at - mean - at * np.log1p((at - mean) / mean) - stirling_error(at)
        term = np.exp(log_mass) / np.sqrt(2 * np.pi * at) * special.gammainc(alpha * at, x[rows])
        total[rows] += term
        j[rows] += step[rows]
        rows = rows[(j[rows] <= last[rows]) & ((at < mean) | (term > 1e-17 * total[rows]))]
    return total * step
