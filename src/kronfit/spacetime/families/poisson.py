"""The Poisson distribution, and what all families of counts share."""

import numpy as np
from scipy import special

from kronfit.arrays import Array, Rng
from kronfit.spacetime.families.base import Response, Slopes, Values
from kronfit.spacetime.families.linked import LinkedFamily


def not_a_count(x: Array) -> Array:
    return (x < 0) | (x != np.round(x))


def draw_poisson(mean: Array, rng: Rng) -> Array:
    """Counts as floats. NumPy refuses a mean near 1e19; past 1e18 the noise is under 1e-9 of it."""
    return np.where(mean > 1e18, mean, rng.poisson(np.minimum(mean, 1e18)))


class Counts(LinkedFamily):
    """A family for counts with no upper limit. Its log constant at a count of 0 is 0."""

    links = ("log", "identity", "sqrt")
    discrete = True

    def check(self, response: Response) -> list[tuple[Array, str]]:
        return [(not_a_count(response.y), "counts must be whole numbers, 0 or more")]

    def _near(self, response: Response) -> Array:
        return response.y + 0.25


class Poisson(Counts):
    name = "poisson"

    def _kernel(self, response: Response, t: Array, values: Values) -> Array:
        return response.y * t - np.exp(t)

    def log_constant(self, response: Response, values: Values) -> Array:
        return -special.gammaln(response.y + 1)

    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes:
        mean = np.exp(t)
        return Slopes(response.y - mean, mean, mean.copy())

    def _information(self, response: Response, t: Array, values: Values) -> Array:
        return np.exp(t)

    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        return special.gammaincc(response.y + 1, mean)

    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        return draw_poisson(mean, rng)
