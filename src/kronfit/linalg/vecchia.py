"""A joint normal law as a product of conditionals on a few earlier neighbours (Vecchia 1988)."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree

from kronfit.arrays import Array
from kronfit.linalg.cores import workers_for

JITTER = 1e-8  # of the variance, without which neighbours under a smooth kernel are collinear
NOISE = 1e-4  # of the variance: detail finer than this plays no part in choosing neighbours


def nearest(among: Array, points: Array, count: int) -> Array:
    """For each point, its nearest `among` the others; -1 where there are too few."""
    tree = KDTree(among, balanced_tree=False)
    found = tree.query(points, count, workers=workers_for(len(points) / 8))[1]
    return np.where(found < len(among), found, -1).reshape(len(points), count)


def earlier_neighbours(points: Array, count: int, first: int = 0) -> Array:
    """For each point from `first` on, about its nearest among those before it, or -1."""
    found, start = [np.zeros((0, count), int)], first
    while start < len(points):
        stop = min(max(start * 5 // 4, 4 * count), len(points))
        wanted = count * 5 // 4 + 2 if start >= 4 * count else max(stop, count)
        near = nearest(points[:stop], points[start:stop], wanted)
        near[near >= np.arange(start, stop)[:, None]] = -1
        found, start = [*found, _first_present(near, count)], stop
    return np.vstack(found)


def _first_present(lists: Array, count: int) -> Array:
    return np.take_along_axis(lists, np.argsort(lists < 0, axis=1, stable=True)[:, :count], 1)


def merged(rankings: Sequence[Array], count: int) -> Array:
    """For each row, the first `count` distinct entries when the rankings take turns."""
    lists = np.stack(rankings, axis=2).reshape(len(rankings[0]), -1)
    order = np.argsort(lists, axis=1, stable=True)
    ascending = np.take_along_axis(lists, order, 1)
    ascending[:, 1:][ascending[:, 1:] == ascending[:, :-1]] = -1
    np.put_along_axis(lists, order, ascending, 1)
    return _first_present(lists, count)


def most_informative(
    covariance: Callable[[Array, Array], Array],
    variances: Array,
    own: Array,
    candidates: Array,
    count: int,
) -> Array:
    """For each of `own`, `count` of its candidates. Each in turn is the one that most reduces its
    conditional variance, which a Cholesky factorisation with that pivot keeps track of."""
    every, unused = np.arange(len(own)), candidates >= 0
    chosen, factor = np.empty((len(own), count), int), np.empty((len(own), count, unused.shape[1]))
    left = variances[candidates] * (1 + NOISE) + 1e-12 * variances.mean()
    shared, least = covariance(own[:, None], candidates) * unused, left * NOISE / 2
    for step in range(count):
        best = np.where(unused, shared * shared / left, -1.0).argmax(axis=1)
        pivot, scale = candidates[every, best], 1 / np.sqrt(left[every, best])[:, None]
        chosen[:, step], unused[every, best] = np.where(unused[every, best], pivot, -1), False
        column = covariance(pivot[:, None], candidates)
        column -= (factor[every, None, :step, best] @ factor[:, :step])[:, 0]
        factor[:, step] = column = column * (scale * unused)
        shared -= column * (shared[every, best, None] * scale)
        left = np.maximum(left - column * column, least)
    return chosen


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
