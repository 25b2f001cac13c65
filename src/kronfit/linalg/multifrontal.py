"""The Cholesky factorisation of a sparse matrix by dense fronts, with entries of its inverse by
Takahashi's recursion (Rue and Held 2005, chapter 2). A front holds only its upper triangle."""

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, product_for
from kronfit.linalg.fronts import Front, Fronts, Places
from kronfit.linalg.symmetric import invert_triangle, mirror, symmetric_times
from kronfit.linalg.unlocked import call

SOLVED_AT_ONCE = 1 << 22  # entries of the inverse's columns


class SparseCholesky:
    """Of the matrix with these `values` at `places`, which name each pair once."""

    def __init__(self, plan: Fronts, places: Places, values: Array) -> None:
        self._plan, self.logdet = plan, 0.0
        #: For each front [A B; B' C], the rows [A^-1, -A^-1 B].
        self._rows: list[Array] = []
        open_fronts: dict[int, Array] = {}

        def opened(k: int) -> Array:
            if k not in open_fronts:  # a spare column of zeros serves `_extend`
                open_fronts[k] = np.zeros((plan.fronts[k].width, plan.fronts[k].width + 1))
            return open_fronts[k]

        for k, (front, (which, i, j)) in enumerate(zip(plan.fronts, places.by_front, strict=True)):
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
        call("lauum", dtype, b"L", s, top)
        top[...] = mirror(top)
        self._rows.append(matrix[:s, :-1].copy())

    def solve(self, b: Array) -> Array:
        """With one vector in each column."""
        x, steps = b[self._plan.order], list(zip(self._plan.fronts, self._rows, strict=True))
        for front, rows in steps:
            moved = product_for(front.width)(rows.T, x[front.own])
            x[front.own] = moved[: front.size]
            if len(front.boundary):
                x[front.boundary] += moved[front.size :]
        for front, rows in reversed(steps):
            if len(front.boundary):
                known = np.zeros((front.width, x.shape[1]))  # so that `rows` is not copied
                known[front.size :] = x[front.boundary]
                x[front.own] += product_for(front.width)(rows, known)
        return x[self._plan.rank]

    def inverse_at(self, places: Places) -> Array:
        """Entries outside every front cost a solve for each of their columns."""
        fronts, found = self._plan.fronts, np.empty(places.size)
        path: list[tuple[int, Array]] = []
        for k in reversed(range(len(fronts))):
            front, rows, (which, i, j) = fronts[k], self._rows[k], places.by_front[k]
            while path and path[-1][0] != front.parent:
                path.pop()
            s, inverse = front.size, rows
            if len(front.boundary):
                later = path[-1][1].take(front.in_parent, axis=0).take(front.in_parent, axis=1)
                across = symmetric_times(later.T, rows[:, s:])
                is_leaf = k == 0 or fronts[k - 1].parent != k
                inverse = np.empty((s if is_leaf else front.width, front.width))
                inverse[:s, :s], inverse[:s, s:] = (
                    rows[:, :s] + matmul(across, rows[:, s:].T),
                    across,
                )
                if not is_leaf:
                    inverse[s:, s:] = later
            path.append((k, inverse))
            found[which] = inverse[i, j]
        first, second = self._plan.order[places.pairs]
        columns, column = np.unique(second, return_inverse=True)
        step = max(SOLVED_AT_ONCE // len(self._plan.order), 1)
        for start in range(0, len(columns), step):
            some, own = columns[start : start + step], column // step == start // step
            unit = np.zeros((len(self._plan.order), len(some)))
            unit[some, range(len(some))] = 1.0
            found[places.outside[own]] = self.solve(unit)[first[own], column[own] - start]
        return found


def _extend(parent: Array, front: Front, matrix: Array) -> None:
    """Add what a front leaves to its parent. Gathering columns is quicker than scattering them."""
    source = np.full(parent.shape[1], front.width)
    source[front.in_parent] = np.arange(front.size, front.width)
    for start in range(0, len(front.boundary), 128):  # in strips, which stay in the cache
        rows, strip = front.in_parent[start : start + 128], matrix[front.size + start :][:128]
        parent[rows, rows[0] :] += strip.take(source[rows[0] :], axis=1)
