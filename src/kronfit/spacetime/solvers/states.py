"""Further columns on top of the Markov solver, worked on its states and not on the data's rows."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels.base import Chain
from kronfit.linalg.blas import inner, matmul, summed_gram, transposed
from kronfit.linalg.cores import in_parallel
from kronfit.linalg.recursion import recur
from kronfit.spacetime.solvers.base import Columns, Posterior, Sweep, Unexplained

FEWEST_COLUMNS, PART = 96, 1 << 20  # a part has at least so many columns, or else entries
COLUMNS_PER_THREAD = 8


def column_parts(width: int, states: int, workers: int) -> list[slice]:
    """Narrow enough that their arrays are reused, and as many for each worker."""
    workers = max(min(workers, width // COLUMNS_PER_THREAD), 1)
    count = workers * max(round(width / max(FEWEST_COLUMNS, PART / states) / workers), 1)
    return [slice(width * k // count, width * (k + 1) // count) for k in range(count)]


class OnStates(Unexplained):
    """J = Z - A x, where A is the `projection`, and `solve` gives x from A'W Z.

    Here each vector is a column, so that a row of the data or a state is contiguous.
    """

    def __init__(
        self,
        base: Posterior,
        projection: Columns,
        solve: Callable[[Array], Array],
        dtype: Any,
        columns: Columns,
        workers: int,
    ) -> None:
        self._fields, self._dtype, self._workers = base.fields, dtype, workers
        self._columns, self._to_columns = columns.cast(dtype)
        self._map, self._to_states = projection.cast(dtype)
        self._weights, width = base.weights.astype(dtype)[:, None], self._columns.shape[1]
        self._x = np.empty((self._map.shape[1], width), dtype)

        def information(part: slice) -> Array:
            moved = self._columns @ np.eye(width, part.stop - part.start, -part.start, dtype)
            self._x[:, part] = x = solve(self._to_states @ (moved * self._weights))
            moved -= self._map @ x
            moved *= self._weights
            return self._to_columns @ moved

        parts = column_parts(width, len(self._x), workers)
        self.information = np.hstack(in_parallel(information, parts, workers), dtype=float)

    def _on_rows(self, block: Array) -> tuple[Array, Array]:
        """x c and J c, as columns, for each vector c. Zeros at the end of them all cost nothing."""
        used = 1 + np.flatnonzero(block.any(axis=0)).max(initial=0)
        block = block.T.astype(self._dtype, "C")
        x, moved = matmul(self._x[:, :used], block[:used]), self._columns @ block
        moved -= self._map @ x
        return x, moved

    def project(self, block: Array) -> Array:
        columns = transposed(block, self._dtype)
        return (self._to_columns @ columns).T - matmul((self._to_states @ columns).T, self._x)

    def expand(self, block: Array) -> Array:
        return transposed(self._on_rows(block)[1])

    def sweep(self, block: Array, parameters: int) -> Sweep:
        parts = [block[part] for part in column_parts(len(block), len(self._x), self._workers)]
        found = zip(*in_parallel(self._sums, parts, self._workers), strict=True)
        (squares, *sums), gradient = (reduce(np.add, own) for own in found), np.zeros(parameters)
        for k, field in enumerate(self._fields):
            field.add_markov_gradient(gradient, *sums[3 * k : 3 * k + 3])
        return Sweep(squares, gradient)

    def _sums(self, block: Array) -> list[Array]:
        """The squares on the rows, and then each field's `_quadratics`."""
        (x, moved), start = self._on_rows(block), 0
        sums = [np.einsum("ij,ij->i", moved, moved).astype(float)]
        moved *= self._weights
        shape = self._fields[0].grid.times, -1, len(block)
        x, b = x.reshape(shape), (self._to_states @ moved).reshape(shape)
        for field in self._fields:
            own = slice(start, start := start + field.grid.section)
            sums += _quadratics(field.chain, b[:, own], x[:, own])
        return sums


def _quadratics(chain: Chain, b: Array, x: Array) -> tuple[Array, Array, Array]:
    """The gradient of b'K b in the section's covariance, the transitions and the innovations, given
    x = K b. Both are (times, section, vectors), and b is overwritten.

    With r[t] = b[t] + transition[t + 1] r[t + 1], b' dK b is the sum of r[t]' d(innovation K) r[t]
    and of 2 d(transition) r[t]' x[t - 1], where K is now the section's covariance.
    """
    (phi, q), times = chain, len(b)
    r = recur(phi[:, None].astype(b.dtype), b.reshape(1, times, -1), backward=True)[0]
    flat = x.reshape(times, -1)
    now, before = np.array([*map(inner, r, flat)]), np.array([0.0, *map(inner, r[1:], flat)])
    return summed_gram(r.reshape(b.shape), q), 2 * before, (now - phi * before) / q
