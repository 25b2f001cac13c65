"""The one gateway to BLAS and LAPACK.

The wheels of NumPy and SciPy each carry a thread pool, and alternating between the two is many
times slower than staying with one. Heavy work therefore goes through SciPy's, from here.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, reduce
from threading import Lock
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack
from threadpoolctl import ThreadpoolController

from kronfit.arrays import Array
from kronfit.linalg.unlocked import call, in_columns

THREADED_FROM = 400  # the order of matrix from which a second thread pays
CACHED = 1 << 16  # the entries of an array that stays in the processor's cache
UNLOCKED_FROM = 1_500_000  # the multiplications from which a call should let other threads run
_choosing, _allowed = Lock(), ContextVar("kronfit_threads", default=0)


@cache
def routine(name: str, dtype: Any = np.float64) -> Any:
    """SciPy's wrapper of a BLAS or LAPACK routine, such as `routine("syrk", a.dtype)`."""
    full = ("s" if np.dtype(dtype) == np.float32 else "d") + name
    return getattr(blas, full, None) or getattr(lapack, full)


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def threads_for(order: float) -> Iterator[None]:
    """Use one thread while the matrices are too small to gain from more.

    The others are then spare for `in_parallel`, unless the order is 0. A pool may belong to the
    whole process. One that is on one thread already is therefore left alone: a fit in another
    thread may have put it there, and would be undone by restoring that 1.
    """
    with ExitStack() as stack:
        if order < THREADED_FROM:
            with _choosing:
                stack.callback(_allowed.reset, _allowed.set(allowed_threads() if order else 1))
                pools = _pools().lib_controllers
                if wide := [pool.filepath for pool in pools if pool.num_threads != 1]:
                    stack.enter_context(_pools().select(filepath=wide).limit(limits=1))
        yield


def on_one_thread() -> bool:
    """Whether `threads_for` is holding the BLAS to one."""
    return bool(_allowed.get())


def allowed_threads() -> int:
    """As many as the BLAS was given, so that one setting governs both."""
    return _allowed.get() or min((pool.num_threads for pool in _pools().lib_controllers), default=1)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for matrices, in C order, with no copy of an operand in either order."""
    if not (a.size and b.size):
        return np.zeros((a.shape[0], b.shape[1]), a.dtype)
    if a.size * b.shape[1] >= UNLOCKED_FROM and min(len(a), b.shape[1]) > 1 and a.dtype == b.dtype:
        flip_a, flip_b = not in_columns(a.T), not in_columns(b.T)
        left, right = b if flip_b else b.T, a if flip_a else a.T
        if in_columns(left) and in_columns(right) and a.shape[1] == len(b):
            product = np.empty((len(a), b.shape[1]), a.dtype)
            shape = b"T" if flip_b else b"N", b"T" if flip_a else b"N", b.shape[1], *a.shape
            call("gemm", a.dtype, *shape, 1.0, left, right, 0.0, product.T)
            return product
    flip_a, flip_b = not a.flags.c_contiguous, not b.flags.c_contiguous
    if len(a) == 1:
        gemv = routine("gemv", np.result_type(a, b))
        return gemv(1.0, b if flip_b else b.T, a[0], trans=flip_b)[None]
    if b.shape[1] == 1:
        return matmul(b.T, a.T).T
    gemm = routine("gemm", np.result_type(a, b))
    return gemm(1.0, b if flip_b else b.T, a if flip_a else a.T, trans_a=flip_b, trans_b=flip_a).T


def transposed(matrix: Array, dtype: Any = float) -> Array:
    """A transposed copy in C order, made in strips that stay in the cache."""
    result, step = (
        np.empty(matrix.shape[::-1], dtype),
        max(CACHED // 4 // (matrix.shape[1] or 1), 32),
    )
    for start in range(0, len(matrix), step):
        result[:, start : start + step] = matrix[start : start + step].T
    return result


def weighted_gram(rows: Array, weights: Array) -> Array:
    """rows diag(weights) rows'."""
    if len(rows) < 32 or not weights.min(initial=0.0) >= 0:
        return matmul(rows * weights, rows.T)
    return summed_gram((rows * np.sqrt(weights))[None], np.ones(1))


def summed_gram(blocks: Array, weights: Array) -> Array:
    """The sum of weight B B' over the matrices B of `blocks`."""
    blocks, (order, width) = np.ascontiguousarray(blocks), blocks.shape[1:]
    upper = np.zeros((order, order), blocks.dtype, "F")
    for block, weight in zip(blocks, weights.tolist(), strict=True):
        if block.size * order < UNLOCKED_FROM or width == 1:
            routine("syrk", block.dtype)(weight, block.T, 1.0, upper, 1, 0, 1)
        else:
            call("syrk", block.dtype, b"U", b"T", order, width, weight, block.T, 1.0, upper)
    return upper + np.triu(upper, 1).T


def product_for(order: int) -> Callable[[Array, Array], Array]:
    """The matrix product for a hot loop: NumPy's has less overhead while one thread runs."""
    return matmul if order >= THREADED_FROM else np.dot


def along(matrix: Array, x: Array, axis: int) -> Array:
    """`matrix` applied to every vector of `x` that runs along `axis`, in C order."""
    axis %= x.ndim
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    shape = (*x.shape[:axis], len(matrix), *x.shape[axis + 1 :])
    if after == 1:
        return matmul(x.reshape(before, x.shape[axis]), matrix.T).reshape(shape)
    blocks = x.reshape(before, x.shape[axis], after)
    if before == 1:
        return matmul(matrix, blocks[0]).reshape(shape)
    if after >= 32 and matrix.size * after >= 1 << 15:
        return np.stack([matmul(matrix, block) for block in blocks]).reshape(shape)
    turned = along(matrix, np.ascontiguousarray(blocks.transpose(0, 2, 1)), 2)
    return np.ascontiguousarray(turned.transpose(0, 2, 1)).reshape(shape)


def inner(a: Array, b: Array) -> float:
    """The sum of the elementwise product."""
    if not a.size:
        return 0.0
    order: Any = "F" if a.flags.f_contiguous and b.flags.f_contiguous else "C"
    return float(routine("dot", np.result_type(a, b))(a.ravel(order), b.ravel(order)))


def outer(vectors: Sequence[Array]) -> Array:
    """The array with one axis for each vector, whose entries are the products of theirs."""
    return reduce(np.multiply.outer, vectors, np.ones(()))


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, in ascending order, and eigenvectors of a symmetric matrix."""
    values, vectors, info = routine("syevd", matrix.dtype)(matrix.T, lower=1)
    if info:
        raise np.linalg.LinAlgError("the eigenvalues did not converge")
    return values, vectors
