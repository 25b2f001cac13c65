"""Samples whose verdict is known by construction, and plain oracles for the fits."""

from functools import reduce

import numpy as np
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal


def conditioned(rng, m, condition):
    left, right = (np.linalg.qr(rng.standard_normal((m, m)))[0] for _ in range(2))
    return left * np.geomspace(1, condition, m) @ right


def transformed(Y, matrices):
    for k, matrix in enumerate(matrices, 1):
        Y = np.moveaxis(np.tensordot(matrix, Y, (1, k)), 0, k)
    return Y


def disguised(rng, Y, condition=10.0):
    return transformed(Y, [conditioned(rng, m, condition) for m in Y.shape[1:]])


def correlated(seed, *size):
    rng = np.random.default_rng(seed)
    return disguised(rng, rng.standard_normal(size), 4.0)


def direct_sum(*blocks):
    return np.array([block_diag(*parts) for parts in zip(*blocks, strict=True)])


def with_verdict(rng, verdict, n, ratio, sizes):
    """Two blocks of shape size * ratio; n must be enough for each to have a unique MLE."""
    a, b = (rng.standard_normal((n, ratio[0] * size, ratio[1] * size)) for size in sizes)
    Y, (m1, m2) = direct_sum(a, b), a.shape[1:]
    if verdict != "nonunique":
        Y[:, :m1, m2:] = rng.standard_normal(Y[:, :m1, m2:].shape)
    if verdict == "unbounded":
        Y[:, m1 - 1, :m2] = 0
    if verdict == "unique":
        Y[:, m1:, :m2] = rng.standard_normal(Y[:, m1:, :m2].shape)
    return Y


def dense(fit):
    return fit.variance * reduce(np.kron, map(np.asarray, fit.factors))


def dense_loglik(Y, mean, covariance):
    """Missing entries are integrated out by leaving out their rows and columns."""
    total = 0.0
    for row in (Y - mean).reshape(len(Y), -1):
        seen = ~np.isnan(row)
        if seen.any():
            total += multivariate_normal.logpdf(row[seen], cov=covariance[np.ix_(seen, seen)])
    return total


def drawn(rng, n, *factors, df=None):
    """Samples with the covariance kron(*factors): normal, or multivariate t."""
    Y = transformed(rng.standard_normal((n, *map(len, factors))), map(np.linalg.cholesky, factors))
    return Y if df is None else (Y.T / np.sqrt(rng.chisquare(df, n) / (df - 2))).T
