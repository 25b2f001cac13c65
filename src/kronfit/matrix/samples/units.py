"""Standard units for each level of each axis, which do not depend on the units given."""

from itertools import combinations

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import outer

_EVEN = 1.5


def balance(variances: Array) -> list[Array]:
    """Multipliers for each axis that even out the margins of the cells' variances.

    Evening out alone is not enough: where a block of cells is zero, it leaves the opposite block
    as large or as small as its units made it. A fit to the logarithms has no such memory.
    """
    logs = _additive_fit(variances)
    plain = [np.ones(m) for m in variances.shape]
    if sum(np.abs(part).max() for part in logs) > 680:
        return _evened(variances, plain)[0]
    weights, even = _evened(variances, [np.exp(-part / 2) for part in logs])
    if even:
        return weights
    others, even = _evened(variances, plain)
    return others if even else weights


def _additive_fit(variances: Array) -> list[Array]:
    """The least-squares effects of the levels on the logarithms of the variances that are not 0."""
    shape, seen = variances.shape, variances > 0
    logs = np.log(variances, out=np.zeros(shape), where=seen)
    sums = [unfold.margin(logs, k) for k in range(len(shape))]
    if seen.all():
        shared = sums[0].sum() / logs.size * (1 - 1 / len(shape))
        return [total * (len(total) / logs.size) - shared for total in sums]
    ends = np.cumsum([0, *shape])
    normal = np.diag(np.concatenate([unfold.margin(seen, k) + 1e-9 for k in range(len(shape))]))
    for a, b in combinations(range(len(shape)), 2):
        others = tuple(k for k in range(len(shape)) if k not in (a, b))
        normal[ends[a] : ends[a + 1], ends[b] : ends[b + 1]] = seen.sum(axis=others)
    normal.flat[:: len(normal) + 1] *= 1 + 1e-10
    effects = scipy.linalg.cho_solve(scipy.linalg.cho_factor(normal), np.concatenate(sums))
    return np.split(effects, ends[1:-1])


def _evened(variances: Array, weights: list[Array]) -> tuple[list[Array], bool]:
    work = (np.sqrt(variances) * outer(weights)) ** 2
    for _ in range(20):
        worst = 1.0
        for k, m in enumerate(work.shape):
            level = unfold.margin(work, k) * (m / work.size)
            varies = level > 0
            level[~varies] = 1.0
            weights[k] = weights[k] / np.sqrt(level)
            work /= level.reshape(-1, *[1] * (work.ndim - k - 1))
            worst = max(worst, level[varies].max(initial=0) / level[varies].min(initial=np.inf))
        if worst < _EVEN:
            return weights, True
    return weights, False
