"""Castling (Derksen, Makam and Walter 2022): an exact reduction of samples near the threshold.

Let the rows of [K_1 ... K_n] span the null space of [Y_1 ... Y_n]. The column precision that
maximises the likelihood of Y is the column covariance that does so for K, and K has fewer rows
when m1 > n m2 / 2. They apply this to shapes; we apply it to the data, for a fit or a witness.
"""

from math import prod
from typing import NamedTuple

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul, routine
from kronfit.matrix.existence import square_pair
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.existence.witness import Witness, witness_for
from kronfit.matrix.samples.residuals import Residuals
from kronfit.matrix.samples.whitened import HELD_ENTRIES, Whitened
from kronfit.matrix.theory.thresholds import castlings

_STORED_ENTRIES = 1 << 25
_CLEAN = 1e-8  # the noise up to which whitened samples are worth castling
_CONVERGED = 1e-6  # the residual that the reduced fit must get below
_SINGULAR = 1e-7  # the reciprocal condition number at which a short cut is refused


class Stage(NamedTuple):
    """Samples of shape (m1, n, m2) with m1 >= m2; `turned` if that took a transposition."""

    samples: Array
    turned: bool


def _stage_count(dims: tuple[int, ...], n: int) -> int:
    """The stages of the reduction, or 0 if holding them all would take too much memory."""
    stored = [size * vectors for _, size, vectors in castlings(dims, n, (0, 1)) if size < vectors]
    return 0 if sum(stored) > _STORED_ENTRIES else len(stored) + 1


def null_spaces(tall: Array) -> tuple[Array, Array]:
    """One castling of each of a stack of matrices Y', by QR: the null space of Y, and diag(R)."""
    count, vectors, size = tall.shape
    if count > 1:
        basis, upper = np.linalg.qr(tall, mode="complete")
        return basis[..., size:], upper.diagonal(0, 1, 2)
    # For one matrix LAPACK can form just those columns of Q, which is faster.
    packed, scalars, _ = routine("geqrt")(min(size, 16), tall[0])
    null = np.eye(vectors, vectors - size, -size, order="F")
    return routine("gemqrt")(packed, scalars, null, overwrite_c=1)[0][None], packed.diagonal()[None]


def _upright(samples: Array) -> Stage:
    turned = samples.shape[0] < samples.shape[2]
    return Stage(np.ascontiguousarray(samples.T if turned else samples), turned)


def _castle(samples: Array) -> list[Stage]:
    """Every stage of the reduction of samples of shape (n, m1, m2)."""
    stages = [_upright(samples.transpose(1, 0, 2))]
    for _ in range(1, _stage_count(samples.shape[1:], len(samples))):
        long, n, short = stages[-1].samples.shape
        (null,), _ = null_spaces(stages[-1].samples.reshape(1, long, -1).mT)
        stages.append(_upright(null.T.reshape(-1, n, short)))
    return stages


def _row_root(samples: Array, precision_root: Array) -> Array:
    """The Cholesky factor of sum Y P P' Y', without forming that product."""
    long, _, short = samples.shape
    stacked = matmul(samples.reshape(-1, short), precision_root).reshape(long, -1).T
    root = np.triu(routine("geqrt")(min(long, 16), stacked, overwrite_a=1)[0][:long]).T
    return root / (unfold.norm(root) or 1.0)


def _precision_root(white: Whitened, tolerance: float) -> Array | None:
    """P with P P' the maximising precision of the shorter axis, from a fit at the last stage."""
    stages = _castle(white.samples())
    easy = Descent(Whitened.holding(stages[-1].samples.transpose(1, 0, 2), white.rounding))
    easy.sweep_while_fast(tolerance)
    for _ in range(30):
        if easy.white.noise > _CLEAN:
            return None
        if easy.residual <= tolerance or easy.stalled:
            break
        easy.newton_step(tolerance)
    root = easy.white.whiteners[1].T
    for stage in stages[:0:-1]:
        # Only the last stage can be unturned, and then the stage above needs its column covariance.
        root = _row_root(stage.samples, root) if stage.turned else scipy.linalg.inv(root).T
    return root if easy.residual < _CONVERGED else None


def short_cut(white: Whitened, count: int, tolerance: float) -> Array | None:
    """The whitener of the shorter axis that castling or a closed form gives, if it is sound."""
    dims = white.dims
    if len(dims) != 2 or white.entries != count * prod(dims) or not white.noise < _CLEAN:
        return None
    root: Array | None
    if dims[0] == dims[1] and count == 2:
        # Rounding splits a pencil's repeated eigenvalue, and its eigenvectors then nearly coincide.
        root, least = square_pair.precision_root(white.samples()), 1e3 * white.noise**0.5
    elif _stage_count(dims, count) > 1 and white.entries <= HELD_ENTRIES // 8:
        root, least = _precision_root(white, tolerance / 100), _SINGULAR
    else:
        return None
    if root is None or not np.isfinite(root).all():
        return None
    lower = scipy.linalg.rq(root, mode="economic")[0].T
    sizes = scipy.linalg.svdvals(lower)
    return lower * np.sign(lower.diagonal())[:, None] if sizes[-1] > least * sizes[0] else None


def witness_of_shape(residuals: Residuals) -> Witness | None:
    """An oversized zero block, for matrices of a shape that is always unbounded.

    The last stage has more rows than its samples have columns together. If K vanishes on a
    block (W, U), then Y has a null vector within the complement of U for each direction of W.
    """
    if not _stage_count(residuals.dims, residuals.count):
        return None
    descent = Descent(Whitened.of(residuals))
    descent.evaluate()
    descent.flip_flop()
    white = Whitened.of(residuals) if descent.white.noise > _CLEAN / 10 else descent.white
    stages = _castle(white.samples()[-residuals.count :])
    _, n, short = stages[-1].samples.shape
    columns: Array = np.eye(short)
    dependencies = 0
    for stage in stages[::-1]:
        long, _, short = stage.samples.shape
        images = matmul(stage.samples.reshape(-1, short), columns).reshape(long, -1)
        rank = n * columns.shape[1] - dependencies
        rows = scipy.linalg.svd(images, full_matrices=images.shape[1] < long)[0][:, rank:]
        block = (columns, rows) if stage.turned else (rows, columns)
        columns = scipy.linalg.qr(block[1])[0][:, block[1].shape[1] :]
        dependencies = block[0].shape[1]
    return witness_for(residuals, {k: matmul(white.whiteners[k].T, block[k]) for k in (0, 1)})
