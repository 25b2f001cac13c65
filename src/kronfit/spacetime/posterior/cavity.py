"""eta at each fitted row given all the other rows, with no refit (Vehtari et al. 2016).

Dividing a row's normal stand-in out of its posterior leaves the cavity. The coefficients are
refitted in that too, and only the covariance and family parameters stay. For Gaussian data it is
exact.
"""

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import threads_for
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.posterior.draws import PosteriorSampler
from kronfit.spacetime.posterior.latent import Latent, Moments
from kronfit.spacetime.solvers.augmented import LowRank
from kronfit.spacetime.solvers.base import Columns

MOST_INFLATION = 100.0  # of the variance, for a row that has a coefficient all but to itself
SWAMPED, DRAWS = 0.3, 100  # below this share, Monte Carlo error in v would swamp 1 - W v


def needs_draws(latent: Latent) -> bool:
    swamped = 1 - latent.posterior.weights * latent.variances < SWAMPED
    return not latent.model.solver.exact and bool(swamped.any())


def _drawn_shares(latent: Latent) -> Array:
    """W (1 - W v) is also the variance of a, over data drawn from the normal approximation."""
    model, weights, rng = latent.model, latent.posterior.weights, np.random.default_rng(0)
    with threads_for(model.solver.order):
        sampler = PosteriorSampler(model, latent.theta, latent.posterior)
        parts = blocks(DRAWS, sampler.prior.size)
        squares = sum((sampler.draw(part.stop - part.start, rng)[2] ** 2).sum(0) for part in parts)
    return squares / (DRAWS - 2) / np.maximum(weights, 1e-300)


def leave_one_out(latent: Latent) -> Moments:
    model, point, weights = latent.model, latent.point, latent.posterior.weights
    given = variance = np.maximum(latent.variances, 0.0)
    if model.p:
        with threads_for(model.solver.order):
            columns = Columns(model.coefficients.columns)
            variance = given + LowRank(latent.posterior, columns).added_variances
    # 1 - W v is the share of the precision that the other rows give.
    others = 1 - weights * given
    if needs_draws(latent):
        others = np.where(others < SWAMPED, _drawn_shares(latent), others)
    others = np.maximum(others, 1e-15)
    with_beta = np.maximum(others - weights * (variance - given), others / MOST_INFLATION)
    own = point.a + point.u + weights * point.shift  # the row's score, and its own skew
    mean = point.eta + (point.shift - variance * own) / with_beta
    averaged = np.maximum(given - latent.smooths.variances, 0.0)
    averaged /= others + weights * latent.smooths.variances
    return latent.at_limits(model.rows, Moments(mean, mean, averaged, variance / with_beta))
