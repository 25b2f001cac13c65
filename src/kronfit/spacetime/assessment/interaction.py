"""A score statistic for interaction between the axes of a separable term.

On the eigenvectors of its factors, a separable field has independent components whose log
variances add: log lambda_i + log mu_j. Any other covariance with the same eigenvectors has an
interaction, as when broad patterns last longer than local ones. The scores here are those for
adding products of low-order polynomials in log lambda and log mu, once what the fitted parameters
could explain is removed. Their weights assume equally informative cells; that affects only the
power, because the bootstrap gives their null law.
"""

from functools import reduce

import numpy as np
from scipy.optimize import brentq

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul
from kronfit.spacetime.assessment.folds import is_time
from kronfit.spacetime.results.fit import Fit

DEGREES = ((1, 1), (1, 2), (2, 1), (2, 2))
IMPORTANCE = np.array([1 / (i * j) for i, j in DEGREES])  # most departures are smooth
_OWN = ((0, 0), (1, 0), (0, 1))  # about what the variance and each kernel's parameter can do


def interaction_scores(fit: Fit, term: int) -> Array:
    """One score for each of `DEGREES`, between time (or the last axis) and the other axes.

    The scores are roughly uncorrelated. The first is positive if the broader patterns are the more
    persistent ones, beyond what the fit allows.
    """
    axes, rows = fit.design.terms[term].axes, fit.rows.terms[term]
    covariance = fit.covariance(term)
    shape = tuple(len(points) for points in rows.points)
    score = fit.latent.a * (1.0 if rows.multiplier is None else rows.multiplier)
    cells = np.bincount(np.ravel_multi_index(rows.index, shape), score, int(np.prod(shape)))

    spectra = []
    for factor in covariance.factors.values():  # each turn moves the first axis to the end
        values, vectors = np.linalg.eigh(np.asarray(factor))
        cells = matmul(cells.reshape(len(values), -1).T, vectors)
        spectra.append(np.maximum(values, 1e-10 * values[-1]))
    time = max(range(len(axes)), key=lambda j: (is_time(axes[j]), j))
    squares = np.moveaxis(cells.reshape(shape), time, -1).ravel() ** 2 * covariance.variance
    mu = spectra.pop(time)
    lam = reduce(np.kron, spectra)
    signal = np.outer(lam, mu).ravel()

    total = signal + _noise(signal, squares)
    share, excess = signal / total, squares * total - 1
    weights = (share**2).reshape(len(lam), len(mu))
    u, v = _centred(np.log(lam), weights.sum(axis=1)), _centred(np.log(mu), weights.sum(axis=0))

    basis: list[Array] = []
    for i, j in (*_OWN, *DEGREES):
        basis.append(_unit(share * np.outer(u**i, v**j).ravel(), basis))
    return np.array([np.sum(b * excess) for b in basis[-len(DEGREES) :]]) / np.sqrt(2)


def _noise(signal: Array, squares: Array) -> float:
    """The variance n at which the scores' variances, 1 / (signal + n), add up to what is seen."""

    def gap(log_noise: float) -> float:
        return float(np.sum(1 / (signal + np.exp(log_noise))) - squares.sum())

    high = np.log(2 * len(signal) / max(squares.sum(), 1e-100))
    return 0.0 if gap(high - 40) <= 0 else float(np.exp(brentq(gap, high - 40, high, xtol=1e-8)))


def _centred(x: Array, weights: Array) -> Array:
    x = x - np.average(x, weights=weights)
    return x / (np.abs(x).max() or 1.0)


def _unit(x: Array, basis: list[Array]) -> Array:
    """What the orthonormal `basis` leaves of x, at unit length; or 0 if it leaves nothing."""
    before = np.sqrt(np.sum(x * x))
    for b in basis:
        x = x - np.sum(b * x) * b
    after = np.sqrt(np.sum(x * x))
    return x / after if after > 1e-7 * before else np.zeros_like(x)
