"""The Cholesky factorisation of a sparse matrix by dense fronts, with entries of its inverse by
Takahashi's recursion (Rue and Held 2005, chapter 2). A front holds only its upper triangle."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import CACHED, matmul, product_for
from kronfit.linalg.fronts import Front, Fronts
from kronfit.linalg.symmetric import SMALL, invert_triangle, mirror, symmetric_times
from kronfit.linalg.unlocked import call

SOLVED_AT_ONCE = 1 << 22  # entries of the inverse's columns
MOST_SOLVES = 200


class SparseCholesky:
    """Of the matrix with these `values` at the plan's entries."""

    def __init__(self, plan: Fronts, values: Array) -> None:
        self._plan, self._values, self.logdet = plan, values, 0.0
        #: For each front [A B; B' C] where A = L L', the rows [L^-T, -A^-1 B]. A solve by A^-1
        #: itself would lose twice as many digits.
        self._rows: list[Array] = []
        open_fronts: dict[int, Array] = {}

        def opened(k: int) -> Array:
            if k not in open_fronts:  # a spare column of zeros serves `_extend`
                open_fronts[k] = np.zeros((plan.fronts[k].width, plan.fronts[k].width + 1))
            return open_fronts[k]

        for k, (front, (which, i, j)) in enumerate(zip(plan.fronts, plan.places, strict=True)):
            matrix = opened(k)
            matrix[i, j] += values[which]
            self._eliminate(front, open_fronts.pop(k))
            if len(front.boundary):
                _extend(opened(front.parent), front, matrix)

    def _eliminate(self, front: Front, matrix: Array) -> None:
        s, b, lower, dtype = front.size, len(front.boundary), matrix[:, :-1].T, matrix.dtype
        top, side, rest = lower[:s, :s], lower[s:, :s], lower[s:, s:]
        if call("potrf", dtype, b"L", s, top):
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        self.logdet += 2 * float(np.log(top.diagonal()).sum())
        top[...] = invert_triangle(top)
        if b:
            call("trmm", dtype, b"R", b"L", b"T", b"N", b, s, 1.0, top, side)
            call("syrk", dtype, b"L", b"N", b, s, -1.0, side, 1.0, rest)
            call("trmm", dtype, b"R", b"L", b"N", b"N", b, s, -1.0, top, side)
        self._rows.append(matrix[:s, :-1].copy())

    def solve(self, b: Array) -> Array:
        """With one vector in each column."""
        x, steps = b[self._plan.order], list(zip(self._plan.fronts, self._rows, strict=True))
        # One product for all the fronts, since alternating between two BLAS pools is slow.
        dot = product_for(max(front.width for front, _ in steps))
        for front, rows in steps:
            moved = dot(rows.T, x[front.own])
            x[front.own] = moved[: front.size]
            if len(front.boundary):
                x[front.boundary] += moved[front.size :]
        for front, rows in reversed(steps):
            x[front.own] = dot(rows, np.concatenate([x[front.own], x[front.boundary]]))
        return x[self._plan.rank]

    def _inverses(self, whole: bool) -> Iterator[tuple[int, Array]]:
        """The inverse on each front, from the last. Unless `whole`, a leaf has only its rows."""
        fronts, path = self._plan.fronts, list[tuple[int, Array]]()
        for k in reversed(range(len(fronts))):
            front, rows = fronts[k], self._rows[k]
            while path and path[-1][0] != front.parent:
                path.pop()
            s = front.size
            inverse = own = _times_transpose(rows[:, :s])
            if len(front.boundary):
                later = path[-1][1].take(front.in_parent, axis=0).take(front.in_parent, axis=1)
                across = symmetric_times(later.T, rows[:, s:])
                short = not whole and (k == 0 or fronts[k - 1].parent != k)
                inverse = np.empty((s if short else front.width, front.width))
                inverse[:s, :s] = own + matmul(across, rows[:, s:].T)
                inverse[:s, s:] = across
                if not short:
                    inverse[s:, s:] = later
            path.append((k, inverse))
            yield k, inverse

    def inverse_at_entries(self) -> Array:
        """Where the matrix was given."""
        found = np.empty(len(self._values))
        for k, inverse in self._inverses(False):
            which, i, j = self._plan.places[k]
            found[which] = inverse[i, j]
        return found

    def forms(self, vectors: sparse.csr_array) -> Array:
        """v' H^-1 v for each row v.

        The inverse is known only on the fronts. So a row that no front holds takes a solve; or, if
        there are many, the matrix is factorised again with zeros that link each row's entries.
        """
        plan, found = self._plan, np.zeros(vectors.shape[0])
        vectors.sum_duplicates()  # now, since other operations would reorder the entries
        vectors.eliminate_zeros()
        front, position = plan.holders(vectors)
        counts, outside = np.diff(vectors.indptr), np.flatnonzero(front < 0)
        if len(outside) > MOST_SOLVES:
            reach = abs(vectors).sign()
            wider = Fronts(*plan.entries, len(plan.order), reach.T @ reach)
            if wider.flops < len(outside) * plan.solve_flops:
                return SparseCholesky(wider, self._values).forms(vectors)
        for some in np.array_split(outside, len(outside) * len(plan.order) // SOLVED_AT_ONCE + 1):
            if len(some):
                columns = vectors[some].T.toarray("C")
                found[some] = np.einsum("ik,ik->k", columns, self.solve(columns))
        order = np.argsort(front, stable=True)
        ends = np.searchsorted(front[order], np.arange(len(plan.fronts) + 1))
        for k, inverse in self._inverses(True) if len(outside) < len(found) else ():
            held = order[ends[k] : ends[k + 1]]
            rank = np.arange(counts[held].max(initial=0))
            for some in np.array_split(held, len(held) * len(rank) ** 2 // CACHED + 1):
                at = np.minimum(vectors.indptr[some, None] + rank, vectors.nnz - 1)
                present = rank < counts[some, None]
                v, where = vectors.data[at] * present, position[at] * present
                first, second = where[:, :, None], where[:, None]
                upper = np.minimum(first, second) * (inverse.shape[1] - 1) + first + second
                found[some] = np.vecdot((inverse.take(upper) @ v[..., None])[..., 0], v)
        return found


def _times_transpose(upper: Array) -> Array:
    """U U' for an upper triangle. A small one is quicker as a plain product."""
    if len(upper) <= SMALL:
        return matmul(upper, upper.T)
    call("lauum", upper.dtype, b"L", len(upper), lower := upper.copy().T)
    return mirror(lower).T


def _extend(parent: Array, front: Front, matrix: Array) -> None:
    """Add what a front leaves to its parent. Gathering columns is quicker than scattering them."""
    source = np.full(parent.shape[1], front.width)
    source[front.in_parent] = np.arange(front.size, front.width)
    for start in range(0, len(front.boundary), 128):  # in strips, which stay in the cache
        rows, strip = front.in_parent[start : start + 128], matrix[front.size + start :][:128]
        parent[rows, rows[0] :] += strip.take(source[rows[0] :], axis=1)
