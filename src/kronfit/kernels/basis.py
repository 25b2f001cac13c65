"""A factor whose prior lives on nodes, which any point reads through the kernel's loadings."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.kernels.factor import Factor
from kronfit.linalg.blas import along
from kronfit.linalg.symmetric import root


class BasisFactor(Factor):
    """With K on the nodes and loadings A, the covariance of points is A K A'."""

    chain = None

    def precision(self, name: str | None = None) -> Any:
        return None

    def loadings(self, points: Array) -> sparse.csr_array:
        return sparse.csr_array(self.kernel.loadings(points))

    def locate(self, points: Array) -> Array:
        return np.full(len(points), -1)

    def cross(self, points: Array) -> Array:
        return self.loadings(points) @ self.matrix

    def covariance(self, a: Array, b: Array) -> Array:
        return self.loadings(a) @ self.cross(b).T

    def variance(self, points: Array) -> Array:
        loadings = self.loadings(points)
        return np.asarray((loadings * (loadings @ self.matrix)).sum(axis=1))

    def interpolate(self, points: Array, cross: Callable[[], Array]) -> tuple[Array, Array]:
        return self.loadings(points).toarray(), self.variance(points)

    def sampler(self, points: Array) -> tuple[Array, int, Callable[[Array, int], Array]]:
        lower = root(self.matrix)
        both = np.vstack([lower, self.loadings(points) @ lower]) if len(points) else lower
        return self.size + np.arange(len(points)), both.shape[1], lambda x, j: along(both, x, j)
