"""Rules for integrals of a likelihood against a normal density."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from kronfit.arrays import Array

_BREAKS = np.array([-81, -27, -12, -6.5, -4, -2.5, -1.2, 0, 1.2, 2.5, 4, 6.5, 12, 27, 81])
_LEGENDRE = np.polynomial.legendre.leggauss(4)


@cache
def hermite(count: int) -> tuple[Array, Array]:
    """Gauss-Hermite nodes, and their weights under the standard normal law."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


def normal_average(
    function: Callable[[Array], Array], centre: Array, variance: Array | float
) -> Array:
    """The mean of a smooth function of a normal variable."""
    sd = np.sqrt(variance)
    return np.asarray(sum(w * function(centre + sd * z) for z, w in zip(*hermite(24), strict=True)))


def panels(peaks: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Nodes and log weights, as (nodes, integrals), for integrands with features on several scales.

    They are Gauss-Legendre panels that crowd around each peak, given by its place and width.
    """
    edges = np.sort(np.vstack([place + _BREAKS[:, None] * width for place, width in peaks]), axis=0)
    half, (nodes, weights) = np.diff(edges, axis=0) / 2, _LEGENDRE
    places = np.vstack([edges[:-1] + half * (1 + node) for node in nodes])
    return places, np.log(np.vstack([weight * half for weight in weights]) + 1e-300)
