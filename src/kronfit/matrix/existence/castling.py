"""Castling: an exact reduction of matrix samples near the threshold, and the closed forms.

Let the rows of [K_1 ... K_n] span the null space of [Y_1 ... Y_n]. The column precision that
maximises the likelihood of Y is the column covariance that does so for K, and K has fewer rows
when m1 > n m2 / 2. Repeating this, longer axis first, ends in a problem that is easy.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, routine
from kronfit.matrix.samples import unfold

_STORED_ENTRIES = 1 << 25


class Level(NamedTuple):
    """Samples of shape (m1, n, m2) with m1 >= m2; `turned` if that took a transposition."""

    samples: Array
    turned: bool


def shapes(m1: int, m2: int, n: int) -> list[tuple[int, int]]:
    """The shape at each level, or nothing if holding them all would take too much memory."""
    found = [(max(m1, m2), min(m1, m2))]
    stored = 0
    while n * found[-1][1] < 2 * found[-1][0] < 2 * n * found[-1][1]:
        long, short = found[-1]
        stored += n * long * short
        if stored > _STORED_ENTRIES:
            return []
        found.append((max(n * short - long, short), min(n * short - long, short)))
    return found


def _upright(samples: Array) -> Level:
    turned = samples.shape[0] < samples.shape[2]
    return Level(np.ascontiguousarray(samples.T if turned else samples), turned)


def castle(samples: Array) -> list[Level]:
    """Every level of the reduction of samples of shape (n, m1, m2)."""
    n, m1, m2 = samples.shape
    levels = [_upright(samples.transpose(1, 0, 2))]
    for _ in shapes(m1, m2, n)[1:]:
        long, _, short = levels[-1].samples.shape
        stacked = levels[-1].samples.reshape(long, -1).T
        packed, scalars, _ = routine("geqrt")(min(long, 16), stacked)
        null = np.eye(n * short, n * short - long, -long, order="F")
        null = routine("gemqrt")(packed, scalars, null, overwrite_c=1)[0]
        levels.append(_upright(null.T.reshape(-1, n, short)))
    return levels


def _row_root(samples: Array, precision_root: Array) -> Array:
    """The Cholesky factor of sum Y P P' Y', without forming that product."""
    long, _, short = samples.shape
    stacked = matmul(samples.reshape(-1, short), precision_root).reshape(long, -1).T
    root = np.triu(routine("geqrt")(min(long, 16), stacked, overwrite_a=1)[0][:long]).T
    return root / (unfold.norm(root) or 1.0)


def lift_precision(levels: list[Level], root: Array) -> Array:
    """From P with P P' the column precision at the last level, the same for the first."""
    for level in levels[:0:-1]:
        # Only the last level can be unturned, and then the level above needs its column covariance.
        root = _row_root(level.samples, root) if level.turned else scipy.linalg.inv(root).T
    return root


def square_pair_precision(samples: Array) -> Array:
    """For two square samples: a root of one maximising column precision, from the eigenvectors of
    the pencil. It is singular, or nearly so, if there is no maximum."""
    vectors = scipy.linalg.eig(samples[:, 1], samples[:, 0])[1]
    return np.hstack([vectors.real, vectors.imag])


def zero_block(levels: list[Level]) -> tuple[Array, Array]:
    """Bases (rows, columns) of an oversized zero block, for a shape that is always unbounded.

    The last level has more rows than its samples have columns together. If K vanishes on a
    block (W, U), then Y has a null vector within the complement of U for each direction of W.
    """
    _, n, short = levels[-1].samples.shape
    columns: Array = np.eye(short)
    dependencies = 0
    for level in levels[::-1]:
        long, _, short = level.samples.shape
        images = matmul(level.samples.reshape(-1, short), columns).reshape(long, -1)
        rank = n * columns.shape[1] - dependencies
        rows = scipy.linalg.svd(images, full_matrices=images.shape[1] < long)[0][:, rank:]
        block = (columns, rows) if level.turned else (rows, columns)
        columns = scipy.linalg.qr(block[1])[0][:, block[1].shape[1] :]
        dependencies = block[0].shape[1]
    return block
