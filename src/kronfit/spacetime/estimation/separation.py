"""Rows that some coefficients fit perfectly, by growing without bound (Albert and Anderson 1984).

A level with only zeros is the usual case. In the limit those rows say nothing more, and the other
rows are fitted as they stand (Geyer 2009). Only rows that a fit of the fixed effects has all but
reached go into the linear program that finds them (Konis 2007), so ordinary data never need it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import qr, solve_triangular

from kronfit.arrays import Array

SINGULAR = 1e-12  # a column's part, relative to its size, that counts as nothing
_ROUNDING = 1e-7


@dataclass(frozen=True)
class Limits:
    """The columns of `null` are changes of beta that move no row but those `pinned` at a limit.
    One combination of them, `direction`, takes all those rows there."""

    null: Array
    direction: Array
    pinned: Array | None = None

    def of(self, X: Array) -> Array:
        """For each row: 0 if X beta is finite, its limit if not, or NaN if it is unknown."""
        if not self.null.size:
            return np.zeros(len(X))
        moves = _cleaned(X, np.c_[self.direction, self.null])
        limit = np.where(moves[:, 0] == 0, np.nan, np.copysign(np.inf, moves[:, 0]))
        return np.where(moves.any(axis=1), limit, 0.0)


def _cleaned(X: Array, changes: Array) -> Array:
    moves = X @ changes
    return moves * (np.abs(moves) > _ROUNDING * (np.abs(X) @ np.abs(changes)))


def null_space(X: Array, free: list[int]) -> tuple[list[int], Array]:
    """A largest independent set of the `free` columns, and the dependences of the others."""
    scale = np.abs(X[:, free]).max(axis=0, initial=0.0)
    scale[scale == 0] = 1.0
    padded = np.vstack([X[:, free] / scale, np.zeros((1, len(free)))])
    r, order = qr(padded, mode="r", pivoting=True, check_finite=False)
    rank = int((np.abs(r.diagonal()) > SINGULAR * len(padded) ** 0.5).sum())
    tied = -solve_triangular(r[:rank, :rank], r[:rank, rank:])
    null, ranked = np.zeros((X.shape[1], len(free) - rank)), np.array(free, int)[order]
    tied[np.abs(tied) < _ROUNDING] = 0.0
    null[ranked] = np.vstack([tied, np.eye(len(free) - rank)]) / scale[order, None]
    return sorted(ranked[:rank].tolist()), null


def find_separation(X: Array, free: list[int], towards: Array) -> tuple[Array, Array] | None:
    """The direction and a mask of the rows. `towards` is the way that a row may go for ever."""
    suspects = towards != 0
    null = null_space(X[~suspects], free)[1] if suspects.any() else np.zeros((0, 0))
    if not null.size:
        return None
    from scipy.optimize import linprog  # slow to load, and seldom needed

    moves = _cleaned(X[suspects], null) * towards[suspects, None]
    scale = np.maximum(np.abs(moves).max(axis=0), 1e-300)
    distinct, which = np.unique(moves / scale, axis=0, return_inverse=True)
    # The most rows that can be moved by 1 or more, with none moved backwards.
    count, width = distinct.shape
    constraints: Any = sparse.hstack([sparse.csr_array(-distinct), sparse.eye_array(count)])
    bounds: Any = [(None, None)] * width + [(0, 1)] * count
    cost = np.r_[np.zeros(width), -np.ones(count)]
    found = linprog(cost, constraints, np.zeros(count), bounds=bounds).x
    if found is None or not (found[width:] > 0.5).any():
        return None
    pinned = suspects.copy()
    pinned[suspects] = found[width:][which.ravel()] > 0.5
    return _cleaned(null, (found[:width] / scale)[:, None])[:, 0], pinned
