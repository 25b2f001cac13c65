"""How well a predictive distribution foretold each held-out value (Gneiting and Raftery 2007)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from kronfit.arrays import Array, Rng
from kronfit.spacetime.families.base import Family, Response, Values, values_at
from kronfit.spacetime.families.quadrature import panels

DRAWS = 399
_CHUNK = 1024


@dataclass(frozen=True)
class Forecast:
    """For each row, a response from `family` whose eta is normal."""

    family: Family
    values: Values
    centre: Array
    variance: Array
    trials: Array | None = None

    def take(self, rows: Array | slice) -> "Forecast":
        trials = None if self.trials is None else self.trials[rows]
        values = values_at(self.values, rows)
        return Forecast(self.family, values, self.centre[rows], self.variance[rows], trials)

    def sample(self, count: int, rng: Rng) -> Array:
        noise = rng.standard_normal((count, self.centre.size))
        eta = self.centre + np.sqrt(self.variance) * noise
        return self.family.sample(eta, self.values, self.trials, rng)

    def log_density(self, y: Array) -> Array:
        """The log of the integral over eta, by Gauss-Legendre panels.

        The integrand can be far narrower than the normal factor (a large count), or have two peaks
        (Student's t), so the panels crowd around the peak of each factor and of their product.
        """
        response, sd = Response(y, self.trials), np.sqrt(self.variance) + 1e-100
        if self.family.quadratic:
            at = self.family.slopes(response, self.centre, self.values)
            wider = 1 + at.weight * self.variance
            gained = at.score**2 * self.variance / wider - np.log(wider)
            return self.family.log_density(response, self.centre, self.values) + gained / 2

        def likelihood(z: Array) -> Array:
            eta = np.clip(self.centre + sd * z, *sorted(self.family.edges))
            kernel = self.family.log_kernel(response, eta, self.values)
            return np.where(np.isnan(kernel), -np.inf, kernel)

        def curvature(z: Array) -> Array:
            information = self.family.information(response, self.centre + sd * z, self.values)
            return 1 + np.nan_to_num(information * sd * sd)

        with np.errstate(all="ignore"):
            near = np.clip((self.family.initial(response) - self.centre) / sd, -1e6, 1e6)
            mode = np.where(likelihood(near) - near**2 / 2 > likelihood(0 * near), near, 0.0)
            height, share = likelihood(mode) - mode**2 / 2, np.ones(y.shape)
            for _ in range(30):
                score = self.family.slopes(response, self.centre + sd * mode, self.values).score
                trial = mode + share * (score * sd - mode) / curvature(mode)
                gain = likelihood(trial) - trial**2 / 2 - height
                mode, height = np.where(gain > 0, [trial, height + gain], [mode, height])
                share = np.where(gain > 0, np.minimum(2 * share, 1.0), share / 4)
                if not np.any(np.abs(gain) > 1e-4):
                    break
            peaks = [(0 * mode, np.ones(y.shape)), (near, curvature(near)), (mode, curvature(mode))]
            z, log_weights = panels([(place, c**-0.5) for place, c in peaks])
            total = (
                logsumexp(likelihood(z) - z * z / 2 + log_weights, axis=0) - np.log(2 * np.pi) / 2
            )
        return total + self.family.log_constant(response, self.values)


def score_rows(parts: Sequence[Forecast], y: Array, level: float, rng: Rng) -> dict[str, Array]:
    """`log_score`, `crps` and `covered`. Two parts are those of a hurdle model."""
    chunks = [slice(first, first + _CHUNK) for first in range(0, len(y), _CHUNK)]
    scored = [_score([part.take(c) for part in parts], y[c], level, rng) for c in chunks]
    joined = {name: np.concatenate([chunk[name] for chunk in scored]) for name in scored[0]}
    return {"log_score": log_scores(parts, y)} | joined


def log_scores(parts: Sequence[Forecast], y: Array) -> Array:
    first, *amounts = parts
    scores = np.zeros(len(y))
    for chunk in (np.arange(k, min(k + _CHUNK, len(y))) for k in range(0, len(y), _CHUNK)):
        scores[chunk] = first.take(chunk).log_density(1.0 * (y[chunk] > 0) if amounts else y[chunk])
        if amounts and len(present := chunk[y[chunk] > 0]):
            scores[present] += amounts[0].take(present).log_density(y[present])
    return scores


def _score(parts: Sequence[Forecast], y: Array, level: float, rng: Rng) -> dict[str, Array]:
    errors = np.sort(np.prod([part.sample(DRAWS, rng) for part in parts], axis=0), axis=0) - y
    # E|X - y| - E|X - X'| / 2, with the second term unbiased, from the order statistics.
    gini = (2 * np.arange(DRAWS) - (DRAWS - 1)) / (DRAWS * (DRAWS - 1))
    crps = np.abs(errors).mean(axis=0) - np.einsum("d,dr->r", gini, errors)
    # y's rank among the draws is uniform over its ties. Counting the part of that stretch inside
    # the interval gives `level` on average for counts too, where whole intervals cover more.
    low = np.sum(errors < 0, axis=0) / (DRAWS + 1)
    high = (np.sum(errors <= 0, axis=0) + 1) / (DRAWS + 1)
    inside = np.minimum(high, (1 + level) / 2) - np.maximum(low, (1 - level) / 2)
    return {
        "crps": crps,
        "covered": np.maximum(inside, 0.0) / (high - low),
    }
