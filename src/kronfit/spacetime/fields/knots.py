"""A field on knots, for surveys that visit new sites every time.

Each site is a weighted mean of its nearest knots. The variance that this loses is given back to
the row as independent noise (see `solvers.unresolved`), so the marginal variance stays right.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kronfit.arrays import Array
from kronfit.kernels.base import Chain
from kronfit.kernels.factor import Factor
from kronfit.kernels.radial import Radial
from kronfit.linalg.blas import along
from kronfit.spacetime.fields.grid import Dimension, Grid

NEAREST = 6


def spatial_axis(grid: Grid) -> Dimension | None:
    """The axis that could take knots: the largest one of coordinates."""
    axes = [d for d in grid.dimensions if isinstance(d.factor.kernel, Radial)]
    return max(axes, key=lambda d: d.factor.size, default=None)


def place_knots(sites: Array, count: int) -> Array:
    """Spread knots evenly: each starts at the site farthest from the others, then moves to the
    centre of the sites nearest to it."""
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

    @property
    def chain(self) -> Chain | None:
        return None

    def _parts(self, points: Array) -> tuple[sparse.csr_array, Array]:
        index, shares, distance = shares_of(self.points, points)
        outside = distance > self._shared["reach"]
        shares[outside] = 0.0
        starts = np.arange(len(points) + 1) * index.shape[1]
        shape = len(points), self.size
        return sparse.csr_array((shares.ravel(), index.ravel(), starts), shape=shape), outside

    def cross(self, points: Array) -> Array:
        shares, outside = self._parts(points)
        cross = shares @ self.matrix
        cross[outside] = super().covariance(points[outside], self.points)
        return cross

    def covariance(self, a: Array, b: Array) -> Array:
        (shares_a, out_a), (shares_b, out_b) = self._parts(a), self._parts(b)
        matrix = shares_a @ self.cross(b).T
        matrix[out_a] = (shares_b @ self.cross(a[out_a]).T).T
        matrix[np.ix_(out_a, out_b)] = super().covariance(a[out_a], b[out_b])
        same = Factor(self.kernel, b, self.values).locate(a)
        matrix[same >= 0, same[same >= 0]] = 1.0
        return matrix

    def sampler(self, points: Array) -> tuple[Array, int, Callable[[Array, int], Array]]:
        shares, outside = self._parts(points)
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
    index, shares, distance = shares_of(knots, axis.factor.points)
    factor = KnotFactor(axis.factor.kernel, knots, axis.factor.values)
    factor._shared["reach"] = 1.01 * distance.max()
    rows = axis.index
    moved = replace(axis, factor=factor, index=index[rows].T.copy(), shares=shares[rows].T.copy())
    dimensions = [moved if d is axis else d for d in grid.dimensions]
    return Grid(dimensions, grid.multiplier, grid.slot)
