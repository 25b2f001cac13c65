"""A field on knots, for surveys that visit new sites every time.

It is the modified predictive process of Finley et al. (2009): the variance that the knots lose is
given back to each row as independent noise (see `solvers.remainder`). Unlike there, a site is a
weighted mean of its nearest knots alone, with weights that depend on no parameter.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kronfit.arrays import Array
from kronfit.kernels.base import Kernel, Values
from kronfit.kernels.factor import Factor
from kronfit.limits import require_memory
from kronfit.linalg.blas import along
from kronfit.spacetime.fields.grid import Dimension, Grid

NEAREST = 6


def spatial_axis(grid: Grid) -> Dimension | None:
    """The axis that could take knots: the largest one of coordinates."""
    axes = [d for d in grid.dimensions if d.factor.kernel.practical_range(d.factor.values)]
    return max(axes, key=lambda d: d.factor.size, default=None)


def place_knots(sites: Array, count: int) -> Array:
    """Spread knots evenly: each starts at the site farthest from the others, then moves to the
    centre of the sites nearest to it."""
    require_memory(80.0 * count**2, f"A field on {count:,} knots", "Use fewer knots.")
    chosen, distance = [0], np.full(len(sites), np.inf)
    while len(chosen) < count:
        np.minimum(distance, ((sites - sites[chosen[-1]]) ** 2).sum(axis=1), out=distance)
        chosen.append(int(distance.argmax()))
    knots = sites[chosen]
    for _ in range(3):
        owner = KDTree(knots).query(sites)[1]
        members = np.bincount(owner, minlength=count)
        sums = np.column_stack([np.bincount(owner, column, count) for column in sites.T])
        knots = np.where(members[:, None] > 0, sums / np.maximum(members, 1)[:, None], knots)
    return np.unique(knots, axis=0)


def shares_of(knots: Array, sites: Array) -> tuple[Array, Array, Array]:
    """For each site: its nearest knots, their weights, and the distance to the first.

    The weights are those of ordinary kriging under a linear variogram. They are near the best for
    any range that the knots resolve, and depend on no parameter.
    """
    k = min(NEAREST, len(knots))
    distance, index = map(np.asarray, KDTree(knots).query(sites, k=list(range(1, k + 1))))
    near, unit = knots[index], distance[:, -1:]
    system = np.ones((len(sites), k + 1, k + 1))
    system[:, :k, :k] = np.linalg.norm(near[:, :, None] - near[:, None], axis=3) / unit[:, None]
    system[:, k, k] = 0.0
    rhs = np.column_stack([distance / unit, np.ones(len(sites))])
    return index, np.linalg.solve(system, rhs[..., None])[:, :k, 0], distance[:, 0]


class KnotFactor(Factor):
    """Beyond the area that the knots cover, a site is kriged from them by the kernel itself, so
    that its mean fades with distance and its variance returns to the prior's."""

    approximate, chain = True, None

    def __init__(self, kernel: Kernel, points: Array, values: Values, cover: float = 0.0) -> None:
        """`cover` is the farthest that a site may be from a knot to count as inside."""
        super().__init__(kernel, points, values)
        self._shared["cover"] = cover

    def loadings(self, points: Array) -> tuple[sparse.csr_array, Array]:
        """The weights of the points inside, and a mask of those outside."""
        index, shares, distance = shares_of(self.points, points)
        outside = distance > self._shared["cover"]
        shares[outside] = 0.0
        starts = np.arange(len(points) + 1) * index.shape[1]
        shape = len(points), self.size
        return sparse.csr_array((shares.ravel(), index.ravel(), starts), shape=shape), outside

    def cross(self, points: Array) -> Array:
        shares, outside = self.loadings(points)
        cross = shares @ self.matrix
        cross[outside] = super().covariance(points[outside], self.points)
        return cross

    def covariance(self, a: Array, b: Array) -> Array:
        (shares_a, out_a), (shares_b, out_b) = self.loadings(a), self.loadings(b)
        matrix = shares_a @ self.cross(b).T
        matrix[out_a] = (shares_b @ self.cross(a[out_a]).T).T
        matrix[np.ix_(out_a, out_b)] = super().covariance(a[out_a], b[out_b])
        same = Factor(self.kernel, b, self.values).locate(a)
        matrix[same >= 0, same[same >= 0]] = 1.0
        return matrix

    def sampler(self, points: Array) -> tuple[Array, int, Callable[[Array, int], Array]]:
        shares, outside = self.loadings(points)
        plain = Factor(self.kernel, self.points, self.values)
        far, rank, colour = plain.sampler(points[outside])
        known, inside = self.size + len(far), shares[~outside].toarray()
        lost = 1 - np.einsum("ij,ij->i", shares[~outside] @ self.matrix, inside)
        position = np.empty(len(points), int)
        position[outside], position[~outside] = far, known + np.arange(len(inside))

        def extended(x: Array, axis: int) -> Array:
            x = np.moveaxis(x, axis, -1)
            exact = colour(np.ascontiguousarray(x[..., :rank]), x.ndim - 1)
            near = along(inside, exact[..., : self.size], -1)
            near += x[..., rank:] * np.sqrt(np.maximum(lost, 0.0))
            return np.moveaxis(np.concatenate([exact, near], axis=-1), -1, axis)

        return position, rank + len(inside), extended


def on_knots(grid: Grid, axis: Dimension, knots: Array) -> Grid:
    sites = axis.factor.points
    cover = 1.01 * np.max(KDTree(knots).query(sites)[0])
    factor = KnotFactor(axis.factor.kernel, knots, axis.factor.values, cover)
    moved = replace(axis, factor=factor, loadings=factor.loadings(sites)[0])
    dimensions = [moved if d is axis else d for d in grid.dimensions]
    return Grid(dimensions, grid.multiplier, grid.slot)
