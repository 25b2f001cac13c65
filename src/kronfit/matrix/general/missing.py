"""Missing entries: their conditional law given the rest, and least squares on what is observed.

This is the E step of Dempster, Laird and Rubin (1977). It feeds a score, in place of an M step.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError, TooLargeError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul, outer
from kronfit.linalg.symmetric import invert
from kronfit.matrix.samples.chunked import Samples, Sums
from kronfit.matrix.samples.means import MeanDesign

MOST_MISSING = 10_000  # in one sample; the work grows with the cube of this number
_BATCH_ENTRIES = 1 << 20


def complete(residuals: Array, whiteners: Sequence[Array]) -> tuple[Array, Array, list[Array]]:
    """The E step: replace each NaN of the flat `residuals` by its conditional mean.

    Returns each sample's log-determinant of the precision of its missing entries, each entry's
    conditional variance, and what those add to the whitened sum of squares along each axis.
    """
    shape = tuple(len(a) for a in whiteners)
    gaps = np.isnan(residuals)
    residuals[gaps] = 0.0
    # With unit diagonals, the solves below do not depend on units.
    sizes = [np.sqrt(unfold.row_squares(a.T)) for a in whiteners]
    units = [a / size for a, size in zip(whiteners, sizes, strict=True)]
    precisions, scale = [matmul(a.T, a) for a in units], outer(sizes).ravel()
    touched = np.flatnonzero(gaps.any(axis=1))
    gradient = unfold.each_along(precisions, (residuals[touched] * scale).reshape(-1, *shape))
    gradient = gradient.reshape(len(touched), len(scale))
    logdets, variances = np.zeros(len(gaps)), np.zeros(gaps.shape)
    sums = [np.zeros(m * m) for m in shape]
    for members, cells in _batches(gaps[touched]):
        patterns, which, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
        which, rows = which.ravel(), touched[members]
        index = np.unravel_index(patterns, shape)
        pairs = [i[:, :, None] * m + i[:, None, :] for i, m in zip(index, shape, strict=True)]
        blocks = [p.ravel()[pair] for p, pair in zip(precisions, pairs, strict=True)]
        inverses, logdet = _inverted(reduce(np.multiply, blocks))
        means = np.einsum("sij,sj->si", inverses[which], gradient[members[:, None], cells])
        residuals[rows[:, None], cells] = -means / scale[cells]
        variances[rows[:, None], cells] = inverses.diagonal(0, 1, 2)[which] / scale[cells] ** 2
        logdets[rows] = logdet[which] + 2 * np.log(scale[cells]).sum(axis=1)
        inverses *= counts[:, None, None]
        for k, m in enumerate(shape):
            weights = reduce(np.multiply, blocks[:k] + blocks[k + 1 :], inverses)
            sums[k] += np.bincount(pairs[k].ravel(), weights.ravel(), m * m)
    scatters = [
        matmul(matmul(a, total.reshape(a.shape)), a.T) for a, total in zip(units, sums, strict=True)
    ]
    return logdets, variances, scatters


def _batches(gaps: Array) -> Iterator[tuple[Array, Array]]:
    """Samples with equally many gaps, and the cells of those gaps."""
    counts = gaps.sum(axis=1)
    if (most := int(counts.max(initial=0))) > MOST_MISSING:
        raise TooLargeError(
            f"A sample has {most:,} missing entries, and at most {MOST_MISSING:,} can be handled. "
            "Drop that sample, or the rows that are mostly empty."
        )
    require_memory(80 * most**2, f"A sample with {most:,} missing entries", "Drop that sample.")
    for count in np.unique(counts):
        members, step = np.flatnonzero(counts == count), max(1, _BATCH_ENTRIES // count**2)
        for i in range(0, len(members), step):
            batch = members[i : i + step]
            yield batch, np.nonzero(gaps[batch])[1].reshape(-1, count)


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """Inverses and log-determinants of a stack of positive definite matrices."""
    if matrices.shape[1] < 24:
        roots = np.linalg.cholesky(matrices)
        return np.linalg.inv(matrices), 2 * np.log(roots.diagonal(0, 1, 2)).sum(axis=1)
    inverses, logdets = np.empty_like(matrices), np.empty(len(matrices))
    for i, matrix in enumerate(matrices):
        inverses[i], logdets[i] = invert(matrix.T.copy("F"))
    return inverses, logdets


class ObservedMoments(NamedTuple):
    """Least squares on the observed entries alone.

    `shares` has, for each axis and each pair of its levels, the share of fibres that have both.
    """

    coefficients: Array
    variances: Array
    counts: Array
    shares: list[Array]


def observed_moments(samples: Samples, design: MeanDesign) -> ObservedMoments:
    shape, r = samples.axes.shape, design.rank
    size = prod(shape)
    require_memory(24 * r * r * size, "This mean, with missing entries,", "Use a simpler mean.")
    counts, products, *pairs = samples.add_up(_observed, design, shape)
    if not counts.any():
        raise InputError("Every entry of Y is missing.")
    products = products.reshape(size, r, r)

    def pooled(cells: Array) -> Array:
        grid = cells.reshape(*shape, -1)
        totals = grid.sum(design.tied, keepdims=True)
        return np.broadcast_to(totals, grid.shape).reshape(cells.shape)

    coefficients = np.zeros((r, size))
    if r:
        products = pooled(products)
        empty = np.flatnonzero(np.linalg.eigvalsh(products)[:, 0] < 1e-12 * samples.n)
        if len(empty):
            raise InputError(
                f"The mean of {len(empty)} cell(s) cannot be estimated from the entries observed; "
                f"the first is {samples.axes.spell_cell(int(empty[0]))}. Drop those levels, or "
                'use a mean that cells share, such as "zero" or kf.ConstantAlong(axis).'
            )
        for _ in range(2):  # the second round removes the rounding of the first
            sums = pooled(samples.add_up(_observed_sums, design, coefficients)[0].T)
            coefficients = coefficients + np.linalg.solve(products, sums[:, :, None])[:, :, 0].T
    variances = samples.add_up(_observed_sums, design, coefficients)[1] / np.maximum(counts, 1)
    variances[variances <= (4 * samples.rounding) ** 2 * (coefficients**2).sum(axis=0)] = 0.0
    shares = [pair * (m / (samples.n * size)) for pair, m in zip(pairs, shape, strict=True)]
    return ObservedMoments(coefficients, variances.reshape(shape), counts.reshape(shape), shares)


def _observed(chunk: Array, start: int, design: MeanDesign, shape: tuple[int, ...]) -> Sums:
    seen, rows = (~np.isnan(chunk)).astype(float), design.rows(start, len(chunk))
    squares = (rows[:, :, None] * rows[:, None, :]).reshape(len(rows), design.rank**2)
    grid = seen.reshape(-1, *shape)
    pairs = (unfold.gram(grid, k + 1) for k in range(len(shape)))
    return seen.sum(axis=0), matmul(seen.T, squares), *pairs


def _observed_sums(chunk: Array, start: int, design: MeanDesign, coefficients: Array) -> Sums:
    residuals = np.nan_to_num(design.subtract(chunk, start, coefficients), copy=False)
    return design.collect(residuals, start), np.einsum("ip,ip->p", residuals, residuals)
