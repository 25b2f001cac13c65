"""A joint normal law as a product of conditionals on a few earlier neighbours (Vecchia 1988)."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from kronfit.arrays import Array
from kronfit.linalg.cores import workers_for

JITTER = 1e-8  # of the variance, without which neighbours under a smooth kernel are collinear
MERGED_AT_ONCE, SORTED_FROM = 4096, 2000
NOISE = 5e-4  # of the variance: detail finer than this plays no part in choosing neighbours


def nearest(among: Array, points: Array, count: int) -> Array:
    """For each point, its nearest `among` the others; -1 where there are too few."""
    tree = KDTree(among, balanced_tree=False)
    found = tree.query(points, count, workers=workers_for(len(points) / 8))[1]
    return np.where(found < len(among), found, -1).astype(np.int32).reshape(len(points), count)


def stages(size: int, first: int) -> list[tuple[int, int]]:
    """Spans that cover range(size). Each is a quarter as long as all those before it, but for the
    first, which has at least `first`."""
    ends = [size]
    while ends[-1] * 4 // 5 >= first:
        ends.append(ends[-1] * 4 // 5)
    return list(pairwise([0, *ends[::-1]])) * (size > 0)


def staged_order(places: Array) -> Array:
    """Points at random, but within each stage by their place, so that what is near in space is near
    in memory too."""
    order, rank = (
        np.random.default_rng(0).permutation(len(places)),
        np.argsort(KDTree(places).indices),
    )
    for start, stop in stages(len(places), SORTED_FROM)[1:]:
        order[start:stop] = order[start:stop][np.argsort(rank[order[start:stop]])]
    return order


def earlier_neighbours(points: Array, count: int) -> Array:
    """For each point, about its nearest among those before it, or -1."""
    found = [np.zeros((0, count), np.int32)]
    for start, stop in stages(len(points), 4 * count):
        wanted = count * 5 // 4 + 2 if start >= 4 * count else max(stop, count)
        near = nearest(points[:stop], points[start:stop], wanted)
        near[near >= np.arange(start, stop)[:, None]] = -1
        found.append(_first_present(near, count))
    return np.vstack(found)


def _first_present(lists: Array, count: int) -> Array:
    return np.take_along_axis(lists, np.argsort(lists < 0, axis=1, stable=True)[:, :count], 1)


def merged(rankings: Sequence[Array], count: int) -> Array:
    """For each row, the first `count` distinct entries when the rankings take turns."""
    if len(rankings[0]) > MERGED_AT_ONCE:
        halves = zip(*(np.array_split(own, 2) for own in rankings), strict=True)
        return np.vstack([merged(half, count) for half in halves])
    lists = np.stack(rankings, axis=2).reshape(len(rankings[0]), -1)
    order = np.argsort(lists, axis=1, stable=True)
    ascending = np.take_along_axis(lists, order, 1)
    ascending[:, 1:][ascending[:, 1:] == ascending[:, :-1]] = -1
    np.put_along_axis(lists, order, ascending, 1)
    return _first_present(lists, count)


def most_informative(
    column: Callable[[Array], Array], variances: Array, present: Array, count: int
) -> Array:
    """Each row has some candidates, and last the variable to be predicted. Returns the positions of
    `count` that are `present`, or -1. Each in turn most reduces the conditional variance, which a
    Cholesky factorisation with that pivot keeps track of.

    `column` gives each row's covariances with its variable at the given position.
    """
    (rows, width), unused = present.shape, present.astype(np.float32)
    every, unused[:, -1] = np.arange(rows), 0.0
    chosen, factor = np.empty((rows, count), int), np.empty((rows, count, width), np.float32)
    left = (variances * (1 + NOISE) + 1e-12).astype(np.float32)
    shared, least = column(np.full(rows, width - 1)), left * (NOISE / 2)
    for step in range(count):
        best = ((shared * shared / left + 1e-30) * unused).argmax(axis=1)
        scale = 1 / np.sqrt(left[every, best])[:, None]
        chosen[:, step], unused[every, best] = np.where(unused[every, best], best, -1), 0.0
        own = column(best) - (factor[every, None, :step, best] @ factor[:, :step])[:, 0]
        own *= scale * unused
        bound = np.sqrt(left)  # which rounding in the covariances could otherwise pass
        factor[:, step] = np.minimum(np.maximum(own, -bound, out=own), bound, out=own)
        shared -= own * (shared[every, best, None] * scale).clip(-bound[:, -1:], bound[:, -1:])
        left = np.maximum(left - own * own, least)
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
