"""Successes out of a number of trials, or 0/1 outcomes."""

from typing import ClassVar

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.spacetime.families.base import Response, Slopes, Values
from kronfit.spacetime.families.linked import LinkedFamily
from kronfit.spacetime.families.poisson import not_a_count
from kronfit.spacetime.families.special import beta_above, log_logistic_pair, logistic_pair


class Binomial(LinkedFamily):
    name = "binomial"
    links: ClassVar[tuple[str, ...]] = ("logit", "probit", "cloglog", "log")
    uses_trials = True
    discrete = True

    def check(self, response: Response) -> list[tuple[Array, str]]:
        y, trials = response.y, response.trials
        if trials is None:
            rule = "the response must be 0 or 1; for counts of successes, name a column of trials"
            return [((y != 0) & (y != 1), rule)]
        return [
            (
                not_a_count(y),
                "successes must be whole numbers, 0 or more (counts, not proportions)",
            ),
            (not_a_count(trials), "trials must be whole numbers, 0 or more"),
            (y > trials, "there cannot be more successes than trials"),
        ]

    def _near(self, response: Response) -> Array:
        return (response.y + 0.5) / (response.size + 1)

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        log_p, log_q = log_logistic_pair(t)
        return response.y * log_p + (response.size - response.y) * log_q

    def log_constant(self, response: Response, values: Values) -> Array:
        y, n = response.y, response.trials
        if n is None:
            return np.zeros(y.shape)
        return special.gammaln(n + 1) - special.gammaln(y + 1) - special.gammaln(n - y + 1)

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        y, n = response.y, response.size
        p, q = logistic_pair(t)
        weight = n * p * q
        return Slopes(y * q - (n - y) * p, weight, weight * (q - p))

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        p, q = logistic_pair(t)
        return response.size * p * q

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        y, n = response.y, response.size
        return np.where(y < n, beta_above(y + 1, np.maximum(n - y, 1), mean), 1.0)

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        return rng.binomial(1 if trials is None else trials.astype(np.int64), mean)
