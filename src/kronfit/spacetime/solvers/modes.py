"""One field under weights that are a product over its axes.

Rotating the section by its eigenvectors leaves an independent series for each mode j. With Q the
time axis's tridiagonal precision and d its weights, that series has the posterior covariance
lambda_j H_j^-1, where H_j = Q + lambda_j diag(d) is tridiagonal too.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import along, inner, matmul, outer
from kronfit.linalg.recursion import recur
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.fields.targets import Target, blocks
from kronfit.spacetime.solvers.precision import Bridge, Series, add_time_gradient, times_precision


def margins(cells: Array) -> list[Array]:
    """The product closest to these weights: their mean by time, then profiles of mean 1."""
    axes = range(cells.ndim)
    means = [cells.mean(axis=tuple(a for a in axes if a != axis)) for axis in axes]
    return [means[0], *(mean / (mean.mean() or 1.0) for mean in means[1:])]


class Modes:
    """V = R R', where `colour` applies R and `whiten` its transpose.

    `scales` are the square roots of the section's profiles. Eigenvalues below `floor` times the
    largest are raised to that, for the callers that divide by them.
    """

    def __init__(
        self, field: Field, by_time: Array, scales: Sequence[Array], floor: float = 0.0
    ) -> None:
        self.field, self.by_time, self.scales = field, by_time, scales
        spectra = [f.modes(scale) for f, scale in zip(field.factors[1:], scales, strict=True)]
        self._spectra = [np.maximum(values, floor * values[-1]) for values, _ in spectra]
        self._vectors = {np.dtype(float): [vectors for _, vectors in spectra]}
        self._scale = outer(scales).ravel()
        self.values = field.variance * outer(self._spectra).ravel()
        self._factors = Series(field.chain, np.outer(self.values, by_time))
        self._pivots, self._links = self._factors.pivots, self._factors.links
        self.logdet = float(np.log(self._pivots * field.chain.innovation[:, None]).sum())
        self._cast: dict[Any, tuple[Array, Array]] = {}

    def _steps(self, dtype: Any) -> tuple[Array, Array]:
        if dtype not in self._cast:
            gain = np.sqrt(self.values / self._pivots)
            self._cast[dtype] = (
                self._links.astype(dtype, copy=False),
                gain.astype(dtype, copy=False),
            )
        return self._cast[dtype]

    def rotate(self, x: Array, to_modes: bool) -> Array:
        """The orthogonal change of basis in the section. Blocks are (k, times, section)."""
        if x.dtype not in self._vectors:
            self._vectors[x.dtype] = [v.astype(x.dtype) for v in self._vectors[np.dtype(float)]]
        y = x.reshape(len(x), -1, *self.field.grid.shape[1:])
        for axis, vectors in enumerate(self._vectors[x.dtype], 2):
            y = along(vectors.T if to_modes else vectors, y, axis)
        return y.reshape(len(x), -1, len(self.values))

    def whiten(self, cells: Array) -> Array:
        links, gain = self._steps(cells.dtype)
        x = cells.reshape(len(cells), *gain.shape) * (1 / self._scale).astype(cells.dtype)
        x = recur(links, self.rotate(x, True))
        x *= gain
        return x

    def _series(self, z: Array) -> Array:
        links, gain = self._steps(z.dtype)
        return recur(links, z.reshape(len(z), *gain.shape) * gain, backward=True)

    def colour(self, z: Array) -> Array:
        x = self.rotate(self._series(z), False)
        x *= (1 / self._scale).astype(z.dtype)
        return x

    @cached_property
    def _steady(self) -> dict[Any, Array]:
        """Each mode's posterior mean over time, if it is observed to be 1 throughout."""
        links, gain = self._steps(np.dtype(float))
        mean = self._series(recur(links, self.by_time[None, :, None] + 0 * gain) * gain)
        return {np.dtype(t): mean.astype(t) for t in (float, np.float32)}

    def smoothed(self, y: Array) -> Array:
        """V D y. A y that is constant in time may have a single time, which halves the work."""
        scale = self._scale.astype(y.dtype)
        if y.shape[1] > 1:
            return self.colour(self.whiten(y * self.weights().astype(y.dtype)))
        x = self.rotate(self._steady[y.dtype] * self.rotate(y * scale, True), False)
        return np.divide(x, scale, out=x)

    def smoothed_back(self, x: Array, constant: bool) -> Array:
        """The transpose, for a y that is `constant` in time or not."""
        scale = self._scale.astype(x.dtype)
        if not constant:
            return self.colour(self.whiten(x)) * self.weights().astype(x.dtype)
        modes = self.rotate(x.reshape(len(x), -1, len(scale)) / scale, True)
        modes *= self._steady[x.dtype]
        return self.rotate(modes.sum(axis=1), False) * scale

    def dual(self, z: Array) -> Array:
        """K^-1 R z, on the grid."""
        x = times_precision(self.field.chain, self._series(z.astype(float))) / self.values
        return (self.rotate(x, False) * self._scale).reshape(len(z), *self.field.grid.shape)

    def uncolour(self, cells: Array) -> Array:
        """R^-1 times the vectors."""
        links, gain = self._steps(cells.dtype)
        x = self.rotate(cells * self._scale, True)
        x[:, :-1] -= links[1:] * x[:, 1:]
        return x / gain

    def weights(self) -> Array:
        """The product weights, on (times, section)."""
        return np.outer(self.by_time, self._scale**2)

    def section_precisions(self) -> list[Array]:
        """The inverse of each of the section's factors."""
        parts = zip(self._vectors[np.dtype(float)], self._spectra, self.scales, strict=True)
        halves = [vectors * scale[:, None] / np.sqrt(values) for vectors, values, scale in parts]
        return [matmul(half, half.T) for half in halves]

    def precision_diagonal(self) -> Array:
        """That of the inverse of the section's covariance."""
        parts = zip(self._vectors[np.dtype(float)], self._spectra, strict=True)
        diagonals = [(vectors**2 / values).sum(axis=1) for vectors, values in parts]
        return outer(diagonals).ravel() * self._scale**2 / self.field.variance

    def variances(self) -> Array:
        """diag(V), on (times, section)."""
        x = (self._factors.bands[0] * self.values).reshape(self.field.grid.shape)
        for axis, vectors in enumerate(self._vectors[np.dtype(float)], 1):
            x = along(vectors**2, x, axis)
        return x.reshape(len(x), -1) / self._scale**2

    def add_gradient(self, gradient: Array) -> None:
        field = self.field
        by_value = np.einsum("t,tj->j", self.by_time, self._factors.bands[0])
        gradient[field.grid.slot] += inner(by_value, self.values) / field.variance
        for j, vectors in enumerate(self._vectors[np.dtype(float)]):
            if slots := field.slots(j + 1):
                others = outer(
                    [np.ones(len(s)) if i == j else s for i, s in enumerate(self._spectra)]
                )
                share = np.moveaxis(by_value.reshape(others.shape) * others, j, 0)
                share = field.variance * share.reshape(len(vectors), -1).sum(axis=1)
                basis = vectors * self.scales[j][:, None]
                by_matrix = matmul(basis * share, basis.T)
                for name, slot in slots.items():
                    gradient[slot] += inner(by_matrix, field.factors[j + 1].derivative(name))
        add_time_gradient(field, gradient, *(band.sum(axis=1) for band in self._factors.bands))

    def read(self, target: Target) -> tuple[Array, Array]:
        """The prior and posterior variance of the part of each new row that the grid determines."""
        field, bridge = self.field, Bridge.to(self.field.factors[0], target.points[0])
        series = bridge.variances(*self._factors.bands)
        loadings = []
        for j, vectors in enumerate(self._vectors[np.dtype(float)]):
            values = self._spectra[j]
            inverse = np.divide(1, values, np.zeros(len(values)), where=values > 1e-14 * values[-1])
            cross = target.cross(field, j + 1)
            loadings.append(matmul(cross * self.scales[j], vectors) ** 2 * inverse)
        prior = target.product([bridge.explained, *(part.sum(axis=1) for part in loadings)])
        shape = tuple(map(len, target.points))
        if np.prod(shape, dtype=float) <= 20 * len(target):
            x = series.reshape(-1, *field.grid.shape[1:])
            for axis, loading in enumerate(loadings, 1):
                x = along(loading, x, axis)
            posterior = x[target.index]
        else:
            posterior = np.concatenate(
                [
                    np.einsum("nj,nj->n", series[target.index[0][p]], target.section(loadings, p))
                    for p in blocks(len(target), len(self.values))
                ]
            )
        scale = field.variance * target.multiplier**2
        return scale * prior, scale * posterior
