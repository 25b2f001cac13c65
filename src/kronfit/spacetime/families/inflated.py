"""Zero inflation: with probability `zero` the count is 0, and otherwise it follows a family."""

import numpy as np

from kronfit.arrays import Array, Rng
from kronfit.kernels.parameter import Between, Parameter
from kronfit.spacetime.families.base import (
    Family,
    Response,
    Sensitivities,
    Sensitivity,
    Slopes,
    Values,
)
from kronfit.spacetime.families.linked import SPAN
from kronfit.spacetime.families.poisson import Counts
from kronfit.spacetime.families.special import log_logistic_pair, logistic_pair


class ZeroInflated(Family):
    """eta describes the counts; the mean response is 1 - `zero` times theirs."""

    discrete = shapes_mean = True

    def __init__(self, counts: Counts) -> None:
        self.counts, self.name, self.link = counts, f"zi{counts.name}", counts.link
        self.edges = counts.edges

    def check(self, response: Response) -> list[tuple[Array, str]]:
        return self.counts.check(response)

    def initial(self, response: Response) -> Array:
        return self.counts.initial(response)

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        start = max(float(np.mean(response.y == 0)) / 3, 0.01)
        zero = Parameter("zero", Between(), start, 1 / SPAN, 1 - 1 / SPAN)
        return [*self.counts.parameters(response, eta), zero]

    def _log_odds(self, response: Response, eta: Array, values: Values) -> Array:
        """For a 0, the log odds that it came from the counts."""
        zero = values["zero"]
        return self.counts.log_kernel(response, eta, values) + np.log((1 - zero) / zero)

    def _shares(self, response: Response, eta: Array, values: Values) -> tuple[Array, Array]:
        """The probabilities, given y, that a row came from the counts and that it did not."""
        zeros = Response(np.zeros_like(response.y))
        counted, extra = logistic_pair(self._log_odds(zeros, eta, values))
        return np.where(response.y > 0, 1.0, counted), np.where(response.y > 0, 0.0, extra)

    def log_kernel(self, response: Response, eta: Array, values: Values) -> Array:
        log_odds = self._log_odds(response, eta, values)
        both = -log_logistic_pair(log_odds)[1]
        return np.where(response.y > 0, log_odds, both) + np.log(values["zero"])

    def log_constant(self, response: Response, values: Values) -> Array:
        return self.counts.log_constant(response, values)

    def slopes(self, response: Response, eta: Array, values: Values) -> Slopes:
        s, w, w1 = self.counts.slopes(response, eta, values)
        r, extra = self._shares(response, eta, values)
        r1 = r * extra * s
        return Slopes(r * s, r * w - r1 * s, r * w1 + r1 * (3 * w - (extra - r) * s * s))

    def information(self, response: Response, eta: Array, values: Values) -> Array:
        # The EM weight, kept off 0 where a zero is all but certain to be an extra one.
        r, _ = self._shares(response, eta, values)
        return np.maximum(r, 1e-8) * self.counts.information(response, eta, values)

    def sensitivities(self, response: Response, eta: Array, values: Values) -> Sensitivities:
        zero = values["zero"]
        s, w, _ = self.counts.slopes(response, eta, values)
        r, extra = self._shares(response, eta, values)
        # The derivatives of the score and the weight in the log odds.
        score, weight = r * extra * s, r * extra * (w - (extra - r) * s * s)
        out = {
            name: Sensitivity(r * dl, score * dl + r * ds, weight * dl + r * dw - 2 * score * ds)
            for name, (dl, ds, dw) in self.counts.sensitivities(response, eta, values).items()
        }
        slope = -1 / (zero * (1 - zero))
        out["zero"] = Sensitivity(extra / zero - r / (1 - zero), score * slope, weight * slope)
        return out

    def mean(self, eta: Array, values: Values) -> Array:
        return (1 - values["zero"]) * self.counts.mean(eta, values)

    def expected(self, eta_mean: Array, eta_variance: Array, values: Values) -> Array:
        return (1 - values["zero"]) * self.counts.expected(eta_mean, eta_variance, values)

    def expected_slope(self, eta_mean: Array, eta_variance: Array, values: Values) -> Array:
        return (1 - values["zero"]) * self.counts.expected_slope(eta_mean, eta_variance, values)

    def separated(self, response: Response) -> Array:
        return self.counts.separated(response)

    def cdf(self, response: Response, eta: Array, values: Values) -> tuple[Array, Array]:
        zero = values["zero"]
        lower, upper = self.counts.cdf(response, eta, values)
        return zero * (response.y > 0) + (1 - zero) * lower, zero + (1 - zero) * upper

    def sample(self, eta: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        counts = self.counts.sample(eta, values, trials, rng)
        return np.where(rng.random(counts.shape) < values["zero"], 0.0, counts)
