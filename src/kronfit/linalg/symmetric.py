"""Inverses and square roots of symmetric matrices."""

from functools import lru_cache
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import UNLOCKED_FROM, matmul, routine
from kronfit.linalg.cores import in_worker
from kronfit.linalg.unlocked import call, in_columns

SMALL = 100  # up to this order, the calls cost more than the arithmetic
#: Up to this order, one slow call beats several that each queue for the interpreter's lock.
WHOLE_IN_WORKER = 180


def _writable(matrix: Array, overwrite: bool = True) -> Array:
    if matrix.shape != (len(matrix),) * 2:
        raise ValueError("the matrix must be square")
    if overwrite and in_columns(matrix) and matrix.flags.writeable:
        return matrix
    return np.array(matrix, np.float32 if matrix.dtype == np.float32 else float, order="F")


@lru_cache(32)
def _identity(order: int, dtype: Any) -> Array:
    return np.eye(order, dtype=dtype, order="F")


def _inverse_transposed(lower: Array) -> Array:
    """Of a small triangle. Solving for it takes about half as long as TRTRI."""
    return routine("trsm", lower.dtype)(1.0, lower, _identity(len(lower), lower.dtype), 1, 1, 1)


def invert_triangle(lower: Array) -> Array:
    """The inverse of a lower triangle, which may be overwritten.

    Halving puts most of the work into TRMM, which is quicker still.
    """
    lower = _writable(lower)
    _invert_in_place(lower)
    return lower


def _invert_in_place(lower: Array) -> None:
    if not lower.size:
        return
    if SMALL < len(lower) <= WHOLE_IN_WORKER and in_worker.get():
        call("trtri", lower.dtype, b"L", b"N", len(lower), lower)
        return
    if len(lower) <= SMALL:
        lower[...] = _inverse_transposed(lower).T
        return
    half = (len(lower) + 15) // 32 * 16
    top, corner, bottom = lower[:half, :half], lower[half:, :half], lower[half:, half:]
    for side, sign, part in ((b"R", -1.0, top), (b"L", 1.0, bottom)):
        _invert_in_place(part)
        call("trmm", lower.dtype, side, b"L", b"N", b"N", *corner.shape, sign, part, corner)


def cholesky_or_none(matrix: Array, overwrite: bool = False) -> Array | None:
    """The lower Cholesky factor, from the lower triangle, if the matrix is positive definite."""
    if (n := len(matrix)) <= SMALL:
        lower, failed = routine("potrf", matrix.dtype)(matrix, 1, 1, overwrite)
    else:
        lower = _writable(matrix, overwrite and matrix.flags.f_contiguous)
        failed = call("potrf", lower.dtype, b"L", n, lower)
        call("laset", lower.dtype, b"U", n - 1, n - 1, 0.0, 0.0, lower[:, 1:])
    return None if failed else lower


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor. A matrix in Fortran order is overwritten."""
    if (lower := cholesky_or_none(matrix, overwrite=True)) is None:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return lower


def signed_cholesky(matrix: Array, positive: int) -> Array:
    """L, where the matrix is L S L' and S is diagonal: so many times 1, and then -1."""
    if positive == len(matrix):
        return cholesky(matrix)
    first, rest, lower = slice(positive), slice(positive, None), np.zeros(matrix.shape, order="F")
    if positive:
        lower[first, first] = top = cholesky(matrix[first, first])
        lower[rest, first] = matmul(matrix[rest, first], invert_triangle(top).T)
    lower[rest, rest] = cholesky(matmul(lower[rest], lower[rest].T) - matrix[rest, rest])
    return lower


def half_inverse(lower: Array) -> Array:
    """The lower triangle of a matrix's inverse, from its Cholesky factor, which is overwritten."""
    lower = invert_triangle(lower)
    if len(lower) <= SMALL:
        return routine("lauum", lower.dtype)(lower, 1, 1)[0]
    call("lauum", lower.dtype, b"L", len(lower), lower)
    return lower


def invert_factored(lower: Array) -> Array:
    """The whole of that inverse."""
    if 0 < len(lower) <= SMALL:
        half = _inverse_transposed(lower)
        return routine("gemm", half.dtype)(1.0, half, half, 0.0, None, 0, 1)
    return mirror(half_inverse(lower))


def symmetric_times(lower: Array, block: Array) -> Array:
    """A symmetric matrix, from its lower triangle in Fortran order, times each row of `block`."""
    if len(block) <= 3:
        return np.array([routine("symv", lower.dtype)(1.0, lower, row, lower=1) for row in block])
    if block.size * len(lower) < UNLOCKED_FROM or not (
        in_columns(lower) and in_columns(block.T) and lower.dtype == block.dtype
    ):
        return routine("symm", lower.dtype)(1.0, lower, block.T, lower=1).T
    product = np.empty(block.shape, block.dtype)
    call("symm", block.dtype, b"L", b"L", *product.T.shape, 1.0, lower, block.T, 0.0, product.T)
    return product


def invert(matrix: Array) -> tuple[Array, float]:
    """The inverse and log-determinant of a positive definite matrix, which may be overwritten."""
    lower = cholesky(matrix)
    logdet = 2 * float(np.log(lower.diagonal()).sum())
    return invert_factored(lower), logdet


def invert_indefinite(matrix: Array) -> tuple[Array, float, int]:
    """The inverse, log |determinant| and number of negative eigenvalues."""
    scale = 1 / np.sqrt(np.abs(matrix).max(axis=0))
    scaled = matrix * scale * scale[:, None]
    factor, pivots, info = routine("sytrf")(scaled, lower=1, lwork=64 * len(scale))
    if info:
        raise np.linalg.LinAlgError("the matrix is singular")
    # Bunch-Kaufman pivots are 1 x 1, or 2 x 2 with one eigenvalue of each sign.
    diagonal, pairs = factor.diagonal(), np.flatnonzero(pivots < 0)[::2]
    blocks = diagonal[pairs] * diagonal[pairs + 1] - factor[pairs + 1, pairs] ** 2
    determinants = np.r_[diagonal[pivots > 0], blocks]
    logdet = float(np.log(np.abs(determinants)).sum() - 2 * np.log(scale).sum())
    inverse = routine("gesv")(scaled, np.diag(scale))[2] * scale[:, None]
    return np.asfortranarray((inverse + inverse.T) / 2), logdet, int((determinants < 0).sum())


def root(matrix: Array) -> Array:
    """R with R R' equal to a positive semidefinite matrix, and as many columns as its rank."""
    # Pivoting breaks ties by rounding, so draws from the root would differ between machines.
    lower, info = routine("potrf")(matrix, 1, 1)
    if not info and (lower.diagonal() ** 2 > 1e-10 * matrix.diagonal()).all():
        return lower
    factor, pivots, rank, _ = routine("pstrf")(matrix, lower=1)
    return np.tril(factor[:, :rank])[np.argsort(pivots)]


def mirror(lower: Array) -> Array:
    """The symmetric matrix with this lower triangle; the upper must be zero. It may overwrite."""
    n = len(lower)
    if n <= 256:
        full = np.add(lower, lower.T, order="F")
        full.T.reshape(-1)[:: n + 1] *= 0.5
        return full
    for start in range(0, n, 128):  # in strips, which stay in the cache
        strip, below = slice(start, start + 128), slice(start + 128, n)
        lower[strip, strip] = mirror(lower[strip, strip])
        lower[strip, below] = lower[below, strip].T
    return lower
