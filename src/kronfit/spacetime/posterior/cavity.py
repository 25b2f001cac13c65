"""eta at each fitted row given all the other rows, with no refit (Vehtari et al. 2016).

Dividing a row's normal stand-in out of its posterior leaves the cavity. The coefficients are
refitted in that too, and only the covariance and family parameters stay. For Gaussian data it is
exact.
"""

import numpy as np

from kronfit.linalg.blas import threads_for
from kronfit.spacetime.posterior.latent import Latent, Moments
from kronfit.spacetime.solvers.augmented import LowRank

MOST_INFLATION = 100.0  # of the variance, for a row that has a coefficient all but to itself


def leave_one_out(latent: Latent) -> Moments:
    model, point, weights = latent.model, latent.point, latent.posterior.weights
    given = variance = np.maximum(latent.variances, 0.0)
    if model.p:
        with threads_for(model.solver.order):
            variance = given + LowRank(latent.posterior, model.coefficients.columns).added_variances
    # 1 - W v is the share of the precision that the other rows give. The prior alone gives v / K.
    least = (
        1e-15
        if model.solver.exact
        else given / (latent.prior_variances(model.rows).sum(0) + 1e-300)
    )
    others = np.maximum(1 - weights * given, least)
    with_beta = np.maximum(1 - weights * variance, others / MOST_INFLATION)
    own = point.a + point.u + weights * point.shift  # the row's score, and its own skew
    mean = point.eta + (point.shift - variance * own) / with_beta
    return latent.at_limits(model.rows, Moments(mean, mean, given / others, variance / with_beta))
