"""Counts given that they are above zero: the second part of a hurdle model (Mullahy 1986).

With p the chance of a zero, the log density gains -log(1 - p). Its derivatives follow from those
of the counts' own log density at 0, and from the odds r = p / (1 - p).
"""

from dataclasses import replace

import numpy as np

from kronfit.arrays import Array, Rng
from kronfit.errors import InputError
from kronfit.kernels.parameter import Parameter
from kronfit.spacetime.families.base import (
    Family,
    Response,
    Sensitivities,
    Sensitivity,
    Slopes,
    Values,
)
from kronfit.spacetime.families.poisson import Counts
from kronfit.spacetime.families.quadrature import normal_average

_ZERO = Response(np.zeros(1))
LEAST_START = 2.0  # of the negative binomial's dispersion


class Truncated(Family):
    """eta is the log of the mean that the counts would have with their zeros."""

    discrete = shapes_mean = True

    def __init__(self, counts: Counts) -> None:
        if counts.link != "log":
            raise InputError(f"A hurdle for counts has only the log link, not {counts.link!r}.")
        self.counts, self.name, self.link = counts, f"truncated_{counts.name}", counts.link
        self.edges = counts.edges

    def check(self, response: Response) -> list[tuple[Array, str]]:
        rule = f"counts must be above 0; for data with zeros use delta_{self.counts.name}"
        return [*self.counts.check(response), (response.y < 1, rule)]

    def initial(self, response: Response) -> Array:
        return np.log(np.maximum(response.y - 0.5, 0.5))

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        """A small dispersion trades off against a low mean, and moments would only confirm it."""
        own = self.counts.parameters(response, eta)
        return [replace(p, start=max(p.start, LEAST_START)) for p in own]

    def _log_zero(self, eta: Array, values: Values) -> Array:
        return np.minimum(self.counts.log_kernel(_ZERO, eta, values), -1e-300)

    def _odds(self, eta: Array, values: Values) -> Array:
        return 1 / np.expm1(np.minimum(-self._log_zero(eta, values), 700.0))

    def log_kernel(self, response: Response, eta: Array, values: Values) -> Array:
        above = np.log(-np.expm1(self._log_zero(eta, values)))
        return self.counts.log_kernel(response, eta, values) - above

    def log_constant(self, response: Response, values: Values) -> Array:
        return self.counts.log_constant(response, values)

    def slopes(self, response: Response, eta: Array, values: Values) -> Slopes:
        (s, w, w1), r = self.counts.slopes(_ZERO, eta, values), self._odds(eta, values)
        score, weight, weight_slope = self.counts.slopes(response, eta, values)
        t = r * s
        third = (t + s) * (t * (2 * t + s) - 3 * r * w) - r * w1
        return Slopes(score + t, weight - t * (t + s) + r * w, weight_slope - third)

    def information(self, response: Response, eta: Array, values: Values) -> Array:
        return self.counts.information(response, eta, values)

    def sensitivities(self, response: Response, eta: Array, values: Values) -> Sensitivities:
        (s, w, _), r = self.counts.slopes(_ZERO, eta, values), self._odds(eta, values)
        found, t = self.counts.sensitivities(response, eta, values), r * s
        for name, (dl, ds, dw) in self.counts.sensitivities(_ZERO, eta, values).items():
            dt = r * ((t + s) * dl + ds)
            weight = r * (w * (1 + r) * dl + dw) - dt * (2 * t + s) - t * ds
            found[name] = Sensitivity(*map(np.add, found[name], (r * dl, dt, weight)))
        return found

    def _excess(self, eta: Array, values: Values) -> Array:
        """What the mean has over that of the counts."""
        eta = np.clip(eta, *self.edges)
        return np.exp(eta) * self._odds(eta, values)

    def mean(self, eta: Array, values: Values) -> Array:
        return np.exp(eta) + self._excess(eta, values)

    def expected(self, eta_mean: Array, eta_variance: Array, values: Values) -> Array:
        excess = normal_average(lambda eta: self._excess(eta, values), eta_mean, eta_variance)
        return self.counts.expected(eta_mean, eta_variance, values) + excess

    def expected_slope(self, eta_mean: Array, eta_variance: Array, values: Values) -> Array:
        above, below = (self.expected(eta_mean + h, eta_variance, values) for h in (1e-4, -1e-4))
        return (above - below) / 2e-4

    def separated(self, response: Response) -> Array:
        return -1.0 * (response.y <= 1)

    def cdf(self, response: Response, eta: Array, values: Values) -> tuple[Array, Array]:
        eta = np.maximum(eta, -20.0)  # below which the differences would be all rounding
        log_zero = self._log_zero(eta, values)
        lower, upper = (
            np.clip((own - np.exp(log_zero)) / -np.expm1(log_zero), 0.0, 1.0)
            for own in self.counts.cdf(response, eta, values)
        )
        return lower * (response.y > 1), upper

    def sample(self, eta: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        """Either count is a compound Poisson process at time 1. This draws the time of its first
        jump, given that there is one; the jump; and the process for the time that is left."""
        eta = np.clip(eta, *self.edges)
        log_zero, jump = self._log_zero(eta, values), np.ones(eta.shape)
        left = np.maximum(
            1 - np.log1p(rng.random(eta.shape) * np.expm1(log_zero)) / log_zero, 1e-16
        )
        if self.counts.name == "nbinom2":
            k = values["dispersion"]
            jump = rng.logseries(np.minimum(1 / (1 + k * np.exp(-eta)), 1 - 1e-15)).astype(float)
            values = {"dispersion": k * left}
        return jump + self.counts.sample(eta + np.log(left), values, trials, rng)
