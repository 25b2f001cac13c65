"""The one gateway to BLAS and LAPACK.

The wheels of NumPy and SciPy each carry a thread pool, and alternating between the two is many
times slower than staying with one. Heavy work therefore goes through SciPy's, from here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack
from threadpoolctl import ThreadpoolController

from kronfit.arrays import Array

THREADED_FROM = 400  # the order of matrix from which a second thread pays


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
    """Use one thread while the matrices are too small to gain from more."""
    if order >= THREADED_FROM:
        yield
    else:
        with _pools().limit(limits=1):
            yield


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for matrices, in C order, with no copy of an operand in either order."""
    if not (a.size and b.size):
        return np.zeros((a.shape[0], b.shape[1]), a.dtype)
    flip_a, flip_b = not a.flags.c_contiguous, not b.flags.c_contiguous
    gemm = routine("gemm", np.result_type(a, b))
    return gemm(1.0, b if flip_b else b.T, a if flip_a else a.T, trans_a=flip_b, trans_b=flip_a).T
