"""What the rows of each time say about the Markov solver's state: Omega = A' W A."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import eigh, matmul, product_for
from kronfit.linalg.symmetric import cholesky, invert, invert_factored, invert_indefinite
from kronfit.linalg.unlocked import call
from kronfit.spacetime.fields.grid import Grid, Projection
from kronfit.spacetime.fields.targets import grouped
from kronfit.spacetime.solvers.base import filtered_diagonal, noise_of


def stacked_projection(grids: Sequence[Grid]) -> Projection:
    """The projection from (time, state), where the state lists the grids' sections in turn."""
    if len(grids) == 1:
        return grids[0].projection
    starts = np.cumsum([0, *(grid.section for grid in grids)])
    index, weight = [], []
    for grid, start in zip(grids, starts, strict=False):
        time, place = np.divmod(grid.projection.index, grid.section)
        index.append(time * starts[-1] + start + place)
        own = grid.projection.weight
        weight.append(np.ones(time.shape) if own is None else own)
    size = grids[0].times * int(starts[-1])
    return Projection(np.concatenate(index), np.concatenate(weight), size)


class Observations(ABC):
    """Square matrices are symmetric and in Fortran order unless said otherwise."""

    #: After all the updates, the number of negative eigenvalues of K^-1 + W.
    negative = 0

    @abstractmethod
    def update(self, t: int, predicted: Array, out: Array, record: bool) -> None:
        """Write (predicted^-1 + Omega)^-1 to `out`. Only if `record` does it count in `logdet`."""

    @abstractmethod
    def logdet(self) -> float:
        """log det(I + K W), after all the updates."""

    @abstractmethod
    def weigh(self, t: int, block: Array) -> Array:
        """Omega block."""

    @abstractmethod
    def smooth(self, t: int, filtered: Array, later: Array | None, record: bool) -> Array:
        """This time's block of G, from what later times pass back, which may be overwritten.

        Only if `record` does it set this time's `variances`.
        """

    @abstractmethod
    def variances(self) -> Array:
        """diag(V) by row, once every time has been smoothed."""


class Uncoupled(Observations):
    """Each row sees one state, so an update is one inverse: F = N - N (P + N)^-1 N."""

    def __init__(self, projection: Projection, weights: Array, times: int, prior: Array) -> None:
        self._squared, self._product = projection.squared, product_for(len(prior))
        self._weights = self._squared.scatter(weights[None]).reshape(times, -1).astype(prior.dtype)
        self._noise = noise_of(self._weights, float(prior.diagonal().max()))
        self._columns = list(self._weights[..., None])
        self._signed = list(self._noise.min(axis=1) < 0)
        self._positive = noise_of(np.maximum(self._weights, 0), float(prior.diagonal().max()))
        self._variances = np.empty(self._noise.shape)
        self._pivots = np.ones(self._noise.shape)
        self._signed_logdet = 0.0
        self._stride = self._noise.shape[1] + 1

    def logdet(self) -> float:
        return self._signed_logdet + float(np.log(self._pivots**2 / self._positive).sum())

    def update(self, t: int, predicted: Array, out: Array, record: bool) -> None:
        noise, diagonal = self._positive[t], out.T.reshape(-1)[:: self._stride]
        out[...] = predicted
        diagonal += noise
        if self.negative:  # an earlier time left the state's covariance indefinite
            inverse = self._invert_signed(out, -1)
        else:
            lower = cholesky(out)
            if record:
                self._pivots[t] = diagonal
            inverse = invert_factored(lower)
        # Off the diagonal the product keeps its relative accuracy however large the noise is.
        times_prior = np.einsum("ij,ij->j", inverse, predicted)
        variances = filtered_diagonal(noise, inverse.diagonal(), times_prior)
        inverse *= noise
        np.multiply(inverse, -noise[:, None], out=out)
        diagonal[:] = variances
        if self._signed[t]:
            self._take_back(np.flatnonzero(self._noise[t] < 0), self._noise[t], out)

    def _take_back(self, cells: Array, noise: Array, out: Array) -> None:
        """Cells of negative weight, which counted as missing so far, raise the covariance."""
        scaled = out.T[cells] / np.sqrt(-noise[cells, None])
        system = scaled.take(cells, axis=1) / -np.sqrt(-noise[cells])
        system.reshape(-1)[:: len(cells) + 1] += 1
        try:
            inverse, logdet = invert(system.copy("F"))
            self._signed_logdet += logdet
        except np.linalg.LinAlgError:  # later times may yet make up for it
            inverse = self._invert_signed(system, 1)
        out += matmul(matmul(inverse, scaled).T, scaled).T

    def _invert_signed(self, matrix: Array, sign: int) -> Array:
        inverse, logdet, found = invert_indefinite(matrix)
        self._signed_logdet += logdet
        self.negative += sign * found
        return inverse.astype(matrix.dtype, copy=False)

    def weigh(self, t: int, block: Array) -> Array:
        return block * self._columns[t]

    def smooth(self, t: int, filtered: Array, later: Array | None, record: bool) -> Array:
        """W - W F W + (I - W F) M (I - F W), where M is `later`."""
        weights, variances = self._weights[t], filtered.diagonal()
        if later is None:
            later = filtered * -weights
            later *= weights[:, None]
            later.T.reshape(-1)[:: self._stride] += weights
        else:
            product = self._product(filtered.T, later.T).T
            variances = variances - np.einsum("ij,ij->j", product, filtered)
            product *= weights
            later -= product
            later.T.reshape(-1)[:: self._stride] += weights  # U = M (I - F W) + W
            product = self._product(later.T, filtered.T).T
            product *= weights[:, None]
            later -= product  # (I - W F) U
        if record:
            self._variances[t] = variances
        return later

    def variances(self) -> Array:
        return self._squared.gather(self._variances[None])[0]


class Coupled(Observations):
    """A row sees several states: those of stacked terms, or the knots around it."""

    def __init__(self, projection: Projection, weights: Array, times: int) -> None:
        self._states = n = projection.size // times
        self._projection, self._signed = projection, bool((weights < 0).any())
        omega = sparse.csr_array(projection.matrix.T @ (projection.matrix * weights[:, None]))
        parts = [omega[t * n : (t + 1) * n, t * n : (t + 1) * n] for t in range(times)]
        self._omega = [part.toarray() for part in parts] if n <= 150 else parts
        self._rows = grouped(projection.index[0] // n, times)
        self._variances, self._logdets = np.empty(len(weights)), np.empty(times)

    def logdet(self) -> float:
        return float(self._logdets.sum())

    def update(self, t: int, predicted: Array, out: Array, record: bool) -> None:
        system = self._omega[t] @ predicted.T
        system.reshape(-1)[:: self._states + 1] += 1
        n, lu, solved = self._states, np.asfortranarray(system.T), predicted.copy("F")
        if call("gesv", lu.dtype, n, n, lu, np.empty(n, np.int64), solved):
            raise np.linalg.LinAlgError("the posterior precision is singular")
        if record:
            self._logdets[t] = np.log(np.abs(lu.diagonal())).sum()
        np.add(solved, solved.T, out=out)
        out *= 0.5
        if self._signed:
            self.negative += _negatives(out) - _negatives(predicted)

    def weigh(self, t: int, block: Array) -> Array:
        return self._omega[t] @ block

    def smooth(self, t: int, filtered: Array, later: Array | None, record: bool) -> Array:
        omega, rows = self._omega[t], self._rows[t]
        later = np.zeros_like(filtered) if later is None else later
        gain = matmul(filtered, later)
        smoothed = filtered.T - matmul(gain, filtered)
        assert self._projection.weight is not None
        state, weight = self._projection.index[:, rows] % self._states, self._projection.weight
        if record:
            pairs, own = smoothed[state[:, None], state], weight[:, rows]
            self._variances[rows] = np.einsum("ain,an,in->n", pairs, own, own)
        half = omega @ (gain + 0.5 * self.weigh(t, smoothed.T).T - 0.5 * np.eye(self._states))
        later -= half.T
        later -= half
        return later

    def variances(self) -> Array:
        return self._variances


def _negatives(matrix: Array) -> int:
    values = eigh(matrix)[0]
    return int((values < -1e-11 * np.abs(values).max()).sum())
