"""Square roots of a factor's matrix, on its own points followed by new ones, for joint draws."""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.kernels.base import Chain, Kernel, Values
from kronfit.limits import require_memory
from kronfit.linalg.blas import matmul
from kronfit.linalg.recursion import recur
from kronfit.linalg.substitution import substitute
from kronfit.linalg.vecchia import conditionals, earlier_neighbours

NEIGHBOURS = 40
#: It applies a root along an axis.
Colour = Callable[[Array, int], Array]


def markov_root(chain: Chain, order: Array) -> Colour:
    """The chain runs through the points in this order."""
    link, sd = chain.transition[:, None], np.sqrt(np.maximum(chain.innovation, 0))[:, None]

    def colour(x: Array, axis: int) -> Array:
        series = recur(link, sd * x.reshape(math.prod(x.shape[:axis]), len(order), -1))
        return series[:, np.argsort(order)].reshape(x.shape)

    return colour


def neighbour_root(
    kernel: Kernel, values: Values, own: Array, loadings: Array, new: Array
) -> Colour:
    """`own` is a root on the factor's points, which `loadings` continues to the `new` ones.

    What that leaves of each new point is drawn given its nearest earlier ones, in a random order.
    """
    order, rank = np.random.default_rng(0).permutation(len(new)), own.shape[1]
    points, near = new[order], earlier_neighbours(new[order], NEIGHBOURS)
    require_memory(100.0 * near.size, f"A joint draw at {len(new):,} points", "Use fewer sites.")
    weights, left = np.empty(near.shape), np.empty(len(new))
    members = np.c_[near, np.arange(len(new))]
    for part in np.array_split(np.arange(len(new)), len(new) // 32 + 1):
        places, known = points[members[part]].transpose(2, 0, 1), loadings[order[members[part]]]
        blocks = kernel.evaluate(kernel.displaced(places[..., None] - places[:, :, None]), values)
        weights[part], left[part] = conditionals(blocks - known @ known.mT, near[part] >= 0, 1.0)
    entries = weights[near >= 0], (np.nonzero(near >= 0)[0], near[near >= 0])
    lower = sparse.csr_array(entries, shape=(len(new),) * 2)

    def colour(x: Array, axis: int) -> Array:
        x = np.moveaxis(x, axis, 0)
        z = x.reshape(len(x), -1)
        result = np.vstack([matmul(own, z[:rank]), matmul(loadings, z[:rank])])
        shocks = z[rank:] * np.sqrt(left)[:, None]
        result[len(own) + order] += substitute(lower, shocks)
        return np.ascontiguousarray(np.moveaxis(result.reshape(-1, *x.shape[1:]), 0, axis))

    return colour
