"""Further columns on top of the Markov solver, worked on its states and not on the data's rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, matmul, summed_gram, transposed
from kronfit.linalg.recursion import recur
from kronfit.spacetime.fields.grid import Field, Projection
from kronfit.spacetime.solvers.base import Columns, Posterior, Sweep, Unexplained


class OnStates(Unexplained):
    """J = Z - A x, where A is the `projection`, and `solve` gives x from A'W Z.

    Here each vector is a column, so that a row of the data or a state is contiguous.
    """

    def __init__(
        self,
        base: Posterior,
        projection: Projection,
        solve: Callable[[Array], Array],
        dtype: Any,
        columns: Columns,
    ) -> None:
        self._fields, self._projection, self._dtype = base.fields, projection, dtype
        self._columns, self._map = (m.astype(dtype) for m in (columns.matrix, projection.matrix))
        self._weights = base.weights.astype(dtype)[:, None]
        weighted = self._columns.copy()
        weighted.data *= np.repeat(self._weights, np.diff(weighted.indptr))
        self._x = solve((self._map.T @ weighted).toarray("C"))
        self.information = (weighted.T @ self._on_rows(self._x)).astype(float)

    def _on_rows(self, x: Array, block: Array | None = None) -> Array:
        """J times the columns of `block`, or J itself, given x times the same."""
        moved = self._columns.toarray() if block is None else self._columns @ block
        moved -= self._map @ x
        return moved

    def project(self, block: Array) -> Array:
        states = self._projection.scatter(block).astype(self._dtype, copy=False)
        return block @ self._columns - matmul(states, self._x)

    def expand(self, block: Array) -> Array:
        block = block.astype(self._dtype, copy=False)
        return transposed(self._on_rows(matmul(self._x, block.T), block.T))

    def sweep(self, block: Array, parameters: int) -> Sweep:
        block = block.T.astype(self._dtype, "C")
        x, gradient, start = matmul(self._x, block), np.zeros(parameters), 0
        moved = self._on_rows(x, block)
        squares = np.einsum("ij,ij->i", moved, moved).astype(float)
        moved *= self._weights
        shape = self._fields[0].grid.times, -1, block.shape[1]
        x, b = x.reshape(shape), (self._map.T @ moved).reshape(shape)
        for field in self._fields:
            own = slice(start, start := start + field.grid.section)
            _add_quadratics(field, b[:, own], x[:, own], gradient)
        return Sweep(squares, gradient)


def _add_quadratics(field: Field, b: Array, x: Array, gradient: Array) -> None:
    """b' dK b, given x = K b. Both are (times, section, vectors), and b is overwritten.

    With r[t] = b[t] + transition[t + 1] r[t + 1], it is the sum of r[t]' d(innovation K) r[t] and
    of 2 d(transition) r[t]' x[t - 1], where K is now the section's covariance.
    """
    (phi, q), times = field.chain, len(b)
    r = recur(phi[:, None].astype(b.dtype), b.reshape(1, times, -1), backward=True)[0]
    flat = x.reshape(times, -1)
    now, before = np.array([*map(inner, r, flat)]), np.array([0.0, *map(inner, r[1:], flat)])
    by_section = summed_gram(r.reshape(b.shape), q)
    field.add_markov_gradient(gradient, by_section, 2 * before, (now - phi * before) / q)
