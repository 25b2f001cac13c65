"""A joint normal law as a product of conditionals on a few earlier neighbours (Vecchia 1988)."""

import numpy as np
from scipy.spatial import KDTree

from kronfit.arrays import Array

JITTER = 1e-8  # of the variance, without which neighbours under a smooth kernel are collinear


def earlier_neighbours(points: Array, count: int) -> Array:
    """For each point, about its nearest among those before it; -1 where there are too few."""
    found, start = np.full((len(points), count), -1), 0
    while start < len(points):
        stop = min(max(start * 5 // 4, 4 * count), len(points))
        own, wanted = np.arange(start, stop), min(2 * count if start else stop, stop)
        near = np.reshape(KDTree(points[:stop]).query(points[own], wanted)[1], (len(own), -1))
        near[near >= own[:, None]] = -1
        best = np.argsort(near < 0, axis=1, kind="stable")[:, :count]
        found[own, : best.shape[1]], start = np.take_along_axis(near, best, axis=1), stop
    return found


def conditionals(
    covariances: Array, present: Array, variance: Array | float
) -> tuple[Array, Array]:
    """The regression of the last variable of each matrix on the others that are `present`: its
    coefficients, and the variance that is left. The matrices are overwritten."""
    among, across = covariances[:, :-1, :-1], covariances[:, :-1, -1] * present
    if not present.all():
        among *= present[:, :, None] & present[:, None]
    np.einsum("kii->ki", among)[...] += np.reshape(variance, (-1, 1)) * np.where(present, JITTER, 1)
    coefficients = np.linalg.solve(among, across[..., None])[..., 0]
    return coefficients, np.maximum(covariances[:, -1, -1] - np.vecdot(coefficients, across), 0.0)
