"""Solves with I - B for a sparse and strictly lower triangular B. Vectors are columns.

SciPy's compiled product y += B x takes the rows in order, so that with y and x the same array it is
a forward substitution. That is several times faster than SciPy's own for blocks of vectors, and
lets other threads run. It is not a public interface, so it is tried once before it is trusted.
"""

from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from kronfit.arrays import Array


def _in_place(matrix: Any, x: Array) -> None:
    compiled = import_module("scipy.sparse._sparsetools")
    arrays = matrix.indptr, matrix.indices, matrix.data, x.ravel(), x.ravel()
    if x.shape[1] == 1:
        compiled.csr_matvec(*matrix.shape, *arrays)
    else:
        compiled.csr_matvecs(*matrix.shape, x.shape[1], *arrays)


@cache
def _substitutes() -> bool:
    with suppress(ImportError, AttributeError, TypeError, ValueError):
        blocks = np.ones((70, 1)), np.ones((70, 16))
        for x in blocks:
            _in_place(sparse.eye_array(70, k=-1, format="csr"), x)
        return all((x[-1] == 70).all() for x in blocks)
    return False


def substitute(matrix: sparse.csr_array, x: Array) -> Array:
    """(I - matrix)^-1 x. It may overwrite x."""
    x = np.ascontiguousarray(x, matrix.dtype)
    if not _substitutes():
        return spsolve_triangular(-matrix, x, unit_diagonal=True).astype(x.dtype)
    _in_place(matrix, x)
    return x


class LowerPattern:
    """Where B has entries: row i in the columns `neighbours[i]`, but for those that are -1."""

    def __init__(self, neighbours: Array) -> None:
        size, present = len(neighbours), neighbours >= 0
        starts = np.r_[0, np.cumsum(present.sum(axis=1))].astype(np.int32)
        entries = np.flatnonzero(present).astype(np.int32), neighbours[present].astype(np.int32)
        lower = sparse.csr_array((*entries, starts), shape=(size, size))
        upper = lower.T.tocsr()
        turned = (
            upper.data[::-1].copy(),
            size - 1 - upper.indices[::-1],
            upper.nnz - upper.indptr[::-1],
        )
        #: Each entry's position in an array that is shaped like `neighbours`.
        self._positions = lower, sparse.csr_array(turned, shape=(size, size))

    def matrix(self, values: Array, turned: bool = False) -> sparse.csr_array:
        """B; or, `turned`, B' with the variables reversed, which is lower triangular too."""
        own = self._positions[turned]
        return sparse.csr_array((values.take(own.data), own.indices, own.indptr), shape=own.shape)


class Triangle:
    """I - S B and I - S B', where B has these `values`, and S is the diagonal `shrink`."""

    def __init__(self, pattern: LowerPattern, values: Array, shrink: Array | None = None) -> None:
        self._down, self._up = pattern.matrix(values), pattern.matrix(values, True)
        if shrink is not None:
            for matrix, own in ((self._down, shrink), (self._up, shrink[::-1])):
                matrix.data *= np.repeat(own.ravel(), np.diff(matrix.indptr))

    def solve(self, x: Array) -> Array:
        """It may overwrite x."""
        return substitute(self._down, x)

    def solve_transposed(self, x: Array) -> Array:
        return substitute(self._up, x[::-1].copy())[::-1]
