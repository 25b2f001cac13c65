"""How well a predictive distribution foretold each held-out value (Gneiting and Raftery 2007)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from kronfit.arrays import Array, Rng
from kronfit.spacetime.families.base import Family, Response, Values

DRAWS = 399
_CHUNK = 1024
_BREAKS = np.array([-81, -27, -12, -6.5, -4, -2.5, -1.2, 0, 1.2, 2.5, 4, 6.5, 12, 27, 81])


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
        return Forecast(self.family, self.values, self.centre[rows], self.variance[rows], trials)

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

        def likelihood(z: Array) -> Array:
            kernel = self.family.log_kernel(response, self.centre + sd * z, self.values)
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
            edges = np.sort(
                np.vstack([z + _BREAKS[:, None] / np.sqrt(c) for z, c in peaks]), axis=0
            )
            half = np.diff(edges, axis=0) / 2
            terms = []
            for node, weight in zip(*np.polynomial.legendre.leggauss(4), strict=True):
                z = edges[:-1] + half * (1 + node)
                terms.append(likelihood(z) - z * z / 2 + np.log(weight * half))
            total = logsumexp(np.vstack(terms), axis=0) - np.log(2 * np.pi) / 2
        return total + self.family.log_constant(response, self.values)


def score_rows(parts: Sequence[Forecast], y: Array, level: float, rng: Rng) -> dict[str, Array]:
    """`log_score`, `crps` and `covered`. Two parts are those of a hurdle model."""
    chunks = [slice(first, first + _CHUNK) for first in range(0, len(y), _CHUNK)]
    scored = [_score([part.take(c) for part in parts], y[c], level, rng) for c in chunks]
    return {name: np.concatenate([chunk[name] for chunk in scored]) for name in scored[0]}


def _score(parts: Sequence[Forecast], y: Array, level: float, rng: Rng) -> dict[str, Array]:
    if len(parts) == 1:
        log_score = parts[0].log_density(y)
    else:
        log_score = parts[0].log_density((y > 0).astype(float))
        if (present := y > 0).any():
            log_score[present] += parts[1].take(present).log_density(y[present])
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
        "log_score": log_score,
        "crps": crps,
        "covered": np.maximum(inside, 0.0) / (high - low),
    }
