"""Missing entries: their conditional law given the rest.

This is the E step of Dempster, Laird and Rubin (1977). It feeds a score, in place of an M step.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import e, log, pi

import numpy as np
from scipy import sparse
from scipy.special import digamma

from kronfit.arrays import Array
from kronfit.errors import TooLargeError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul, outer
from kronfit.linalg.cores import in_parallel, workers_for
from kronfit.linalg.symmetric import invert

MOST_MISSING = 10_000  # scattered in one sample; the work grows with the cube of this number
MOST_MISSING_T = 300  # under the matrix t, which repeats that work many times
_BATCH_ENTRIES = 1 << 20
_MANY = 40  # gaps in a sample, from which it is quicker to take the samples one by one
_LARGE = 1000  # gaps in a sample, from which the memory matters
_T_ROUNDS, _T_TOLERANCE = 2000, 1e-13


def complete(residuals: Array, whiteners: Sequence[Array]) -> tuple[Array, Array, list[Array]]:
    """The E step: replace each NaN of the flat `residuals` by its conditional mean.

    Returns each sample's log-determinant of the precision of its missing entries, each entry's
    conditional variance, and what those add to the whitened sum of squares along each axis.
    """
    gaps = np.isnan(residuals)
    residuals[gaps] = 0.0
    # With unit diagonals, the solves below do not depend on units.
    sizes = [np.sqrt(unfold.row_squares(a.T)) for a in whiteners]
    units = [a / size for a, size in zip(whiteners, sizes, strict=True)]
    precisions, scale = [matmul(a.T, a) for a in units], outer(sizes).ravel()
    logdets, variances = np.zeros(len(gaps)), np.zeros(gaps.shape)

    def fill(some: Array) -> list[Array]:
        step = _Conditioning(precisions)
        gradient = (residuals[some] * scale).reshape(-1, *step.shape)
        gradient = unfold.each_along(precisions, gradient).reshape(len(some), len(scale))
        for members, cells in _batches(gaps[some]):
            rows, solve = some[members], step.few if cells.shape[1] < _MANY else step.many
            means, diagonals, logdet = solve(cells, gradient[members[:, None], cells])
            residuals[rows[:, None], cells] = -means / scale[cells]
            variances[rows[:, None], cells] = diagonals / scale[cells] ** 2
            logdets[rows] = logdet + 2 * np.log(scale[cells]).sum(axis=1)
        return step.sums

    counts = gaps.sum(axis=1)
    touched, order = np.flatnonzero(counts), counts.max(initial=0)
    # Larger matrices take too much memory to be inverted side by side.
    workers = max(min(workers_for(order), len(touched)), 1) if order <= _LARGE else 1
    sums = zip(*in_parallel(fill, np.array_split(touched, workers), workers), strict=True)
    totals = zip(units, (reduce(np.add, own) for own in sums), strict=True)
    scatters = [matmul(matmul(a, total), a.T) for a, total in totals]
    return logdets, variances, scatters


class _Conditioning:
    """Solves with the block of a Kronecker precision on some cells, one set of cells a sample.

    Each method gives the solutions, the diagonals of the inverses and the log-determinants. It
    adds each inverse, weighted by the precisions of the other axes, to `sums` along each axis.
    """

    def __init__(self, precisions: list[Array]) -> None:
        self.precisions, self.shape = precisions, tuple(map(len, precisions))
        self.sums = [np.zeros((m, m)) for m in self.shape]
        self._inverses: dict[tuple[int, bytes], tuple[Array, float]] = {}

    def few(self, cells: Array, right: Array) -> tuple[Array, Array, Array]:
        """All the samples at once."""
        patterns, which, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
        which, index = which.ravel(), np.unravel_index(patterns, self.shape)
        pairs = [i[:, :, None] * m + i[:, None, :] for i, m in zip(index, self.shape, strict=True)]
        blocks = [p.ravel()[pair] for p, pair in zip(self.precisions, pairs, strict=True)]
        inverses, logdets = _inverted(reduce(np.multiply, blocks))
        for k, m in enumerate(self.shape):
            weights = reduce(np.multiply, blocks[:k] + blocks[k + 1 :], inverses)
            weights = weights * counts[:, None, None]
            self.sums[k] += np.bincount(pairs[k].ravel(), weights.ravel(), m * m).reshape(m, m)
        solutions = np.einsum("sij,sj->si", inverses[which], right)
        return solutions, inverses.diagonal(0, 1, 2)[which], logdets[which]

    def many(self, cells: Array, right: Array) -> tuple[Array, Array, Array]:
        """One pattern at a time."""
        solutions, diagonals, logdets = np.empty_like(right), np.empty_like(right), right[:, 0] * 0
        alike: dict[bytes, list[int]] = {}
        for i, pattern in enumerate(cells):
            alike.setdefault(pattern.tobytes(), []).append(i)
        for rows in alike.values():
            index = np.unravel_index(cells[rows[0]], self.shape)
            levels = [np.unique(i) for i in index]
            if np.prod([len(own) for own in levels]) == cells.shape[1]:
                found = self._grid(levels, right[rows])
            else:
                found = self._scattered(index, right[rows])
            solutions[rows], diagonals[rows], logdets[rows] = found
        return solutions, diagonals, logdets

    def _grid(self, levels: list[Array], right: Array) -> tuple[Array, Array, float]:
        """Where the gaps fill a grid, as whole rows do, their precision is a Kronecker product."""
        inverses, total = [], 0.0
        for k, own in enumerate(levels):
            block = np.ix_(own, own) if len(own) < self.shape[k] else ...
            if (key := (k, own.tobytes())) not in self._inverses:
                self._inverses[key] = invert(self.precisions[k][block].copy("F"))
            (inverse, logdet), repeats = self._inverses[key], right.shape[1] // len(own)
            self.sums[k][block] += (repeats * len(right)) * inverse.T
            inverses.append(inverse)
            total += repeats * logdet
        solutions = unfold.each_along(inverses, right.reshape(-1, *map(len, levels)))
        diagonal = outer([inverse.diagonal() for inverse in inverses]).ravel()
        return solutions.reshape(right.shape), diagonal, total

    def _scattered(self, index: Sequence[Array], right: Array) -> tuple[Array, Array, float]:
        count = right.shape[1]
        _require_at_most(count, MOST_MISSING)
        blocks = [p.take(i, 1).take(i, 0) for p, i in zip(self.precisions, index, strict=True)]
        inverse, logdet = invert(reduce(np.multiply, blocks).T)
        for k, m in enumerate(self.shape):
            adding = sparse.csc_array((np.ones(count), index[k], np.arange(count + 1)), (m, count))
            weights = reduce(np.multiply, blocks[:k] + blocks[k + 1 :], inverse.T)
            self.sums[k] += len(right) * np.asarray(adding @ (adding @ weights).T)
        return matmul(right, inverse.T), inverse.diagonal(), logdet


def complete_t(
    residuals: Array, whiteners: Sequence[Array], df: float
) -> tuple[Array, Array, list[Array]]:
    """The variational E step (Beal 2003) for matrix t samples that all have gaps, filled in place.

    A matrix t sample is normal given a Wishart precision along its shorter axis. Taking that and
    the gaps as independent, given the rest, bounds the log density from below. We add the
    expected slack of that bound, which depends only on df and would otherwise bias it upwards.
    Returns each log density less its constants, each gradient, and what the gaps add to the sums.
    """
    grid = residuals.reshape(-1, *map(len, whiteners))
    if turned := grid.shape[1] > grid.shape[2]:
        grid, whiteners = grid.mT, whiteners[::-1]
    (a, b), (n, short, long), gaps = whiteners, grid.shape, np.isnan(grid)
    _require_at_most(int(gaps.sum(axis=(1, 2)).max()), MOST_MISSING_T)
    grid[gaps] = 0.0
    bounds, gradients, power = np.empty(n), np.empty(grid.shape), df + short + long - 1
    sums = [np.zeros((short, short)), np.zeros((long, long))]
    for members, cells in _batches(gaps.reshape(n, -1), short * long):
        rows, columns = np.divmod(cells, long)
        # A missing entry y adds y u v' to its whitened sample.
        u, v, known = a.T[rows], b.T[columns], a @ grid[members] @ b.T
        across, along_v = v @ v.mT, v @ known.mT
        weights = np.tile(np.eye(short), (len(members), 1, 1))
        for _ in range(_T_ROUNDS):
            weighted = u @ weights
            down = weighted @ u.mT
            covariances = np.linalg.inv(down * across)
            means = -covariances @ (weighted * along_v).sum(axis=2, keepdims=True)
            z, spread = known + (u * means).mT @ v, u.mT @ (covariances * across) @ u
            squares = np.eye(short) + (z @ z.mT + spread) / df
            weights, before = np.linalg.inv(squares) * (power / df), weights
            if np.abs(weights - before).max() < _T_TOLERANCE * power / df:
                break
        grid[members[:, None], rows, columns] = means[..., 0]
        entropy = cells.shape[1] * log(2 * pi * e) + np.linalg.slogdet(covariances).logabsdet
        bounds[members] = (entropy - power * np.linalg.slogdet(squares).logabsdet) / 2
        gradients[members] = weights @ z
        sums[0] += (weights @ spread).sum(axis=0)
        sums[1] += (v.mT @ (covariances * down) @ v).sum(axis=0)
    # This is for a lone gap. Other gaps in its column leave less of the sample to be coupled with.
    counts = gaps.sum(axis=1)
    slack = digamma(power / 2) - digamma((power - short + (counts - 1) / 2) / 2)
    bounds += (counts * slack).sum(axis=1) / 2
    return (bounds, gradients.mT, sums[::-1]) if turned else (bounds, gradients, sums)


def _require_at_most(count: int, most: int) -> None:
    if count > most:
        raise TooLargeError(
            f"A sample has {count:,} missing entries, and at most {most:,} can be handled. "
            "Drop that sample, or the rows that are mostly empty."
        )
    if count > _LARGE:
        require_memory(80 * count**2, f"A sample with {count:,} missing entries", "Drop it.")


def _batches(gaps: Array, besides: int = 0) -> Iterator[tuple[Array, Array]]:
    """Samples with equally many gaps, and the cells of those gaps."""
    counts = gaps.sum(axis=1)
    for count in np.unique(counts):
        members = np.flatnonzero(counts == count)
        held = count**2 + besides if besides or count < _MANY else count
        step = max(1, _BATCH_ENTRIES // held)
        for i in range(0, len(members), step):
            batch = members[i : i + step]
            yield batch, np.nonzero(gaps[batch])[1].reshape(-1, count)


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """Inverses and log-determinants of a stack of positive definite matrices."""
    roots = np.linalg.cholesky(matrices)
    return np.linalg.inv(matrices), 2 * np.log(roots.diagonal(0, 1, 2)).sum(axis=1)
