"""A whitening for a sum of scattered terms, beside any others that have a sparse precision.

The sum's cells are eliminated from the last. A cell whose data have the precision w keeps the share
s = 1 / (1 + w d) of its regression, and hands the precision w s on to its neighbours. If that is
lumped onto their diagonal, the posterior has the prior's own form: x = s B x + z / sqrt(1 / d + w).
The other terms are scaled by their diagonal.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import transposed
from kronfit.linalg.cores import in_parallel, workers_for
from kronfit.linalg.levels import Triangle
from kronfit.spacetime.fields.grid import Projection
from kronfit.spacetime.fields.neighbours import SummedField
from kronfit.spacetime.solvers.whitening import join

WIDTH = 16  # vectors in one sparse product; more would overflow the cache


class Coloured(NamedTuple):
    """With a vector in each column: x on all nodes, its shocks, and B x on the sum's cells."""

    x: Array
    shocks: Array
    predicted: Array


class Operands(NamedTuple):
    """What a product with M needs, in one precision. Vectors are columns."""

    triangle: Triangle
    shrink: Array
    sd: Array
    left: Array
    others: Any
    data: Any


class Lumped:
    """`others` is the precision of the other terms' nodes, and `data` is A'W A on all nodes."""

    def __init__(
        self, field: SummedField, others: Any, projections: list[Projection], data: Any
    ) -> None:
        self._field, self.projections, n = field, projections, field.grid.size
        (b, left), diagonal = field.regressions, np.maximum(data.diagonal(), 0.0)
        # (b'x)^2 is replaced by a sum of squares that is the same wherever x is constant.
        sizes = np.maximum(b, 0.0)
        sizes *= (b.sum(axis=1) ** 2 / np.maximum(sizes.sum(axis=1), 1e-100))[:, None]
        weight, passed = diagonal[:n].copy(), np.zeros(n)
        for span, strip in Triangle(field.grid.schedule, sizes).up:
            weight[span] += strip @ passed
            passed[span] = weight[span] / (1 + weight[span] * left[span])
        shrink = 1 / (1 + weight * left)
        variances = np.r_[left * shrink, 1 / (others.diagonal() + diagonal[n:])]
        self.logdet = -float(np.log(shrink).sum() + np.log(variances[n:]).sum())
        columns = shrink[:, None], np.sqrt(variances)[:, None], left[:, None]
        self._parts = {np.dtype(float): Operands(field.triangle, *columns, others, data)}
        self._ends = np.cumsum([p.size for p in projections])[:-1]

    def parts(self, dtype: Any) -> Operands:
        if dtype not in self._parts:
            b, (_, *rest) = self._field.regressions.coefficients, self._parts[np.dtype(float)]
            triangle = Triangle(self._field.grid.schedule, b.astype(dtype))
            self._parts[dtype] = Operands(triangle, *(own.astype(dtype) for own in rest))
        return self._parts[dtype]

    def coloured(self, z: Array) -> Coloured:
        own = self.parts(z.dtype)
        shocks = transposed(z, z.dtype)
        shocks *= own.sd
        x = shocks.copy()
        return Coloured(x, shocks, own.triangle.solve(x[: len(own.left)], own.shrink))

    def _apply(self, z: Array) -> Array:
        own, (x, shocks, predicted) = self.parts(z.dtype), self.coloured(z)
        n, result = len(predicted), own.data @ x
        # Q x = (I - B)' u, whose product with B' is made within the next solve (Eisenstat 1981).
        predicted *= own.shrink - 1
        u = np.add(predicted, shocks[:n], out=predicted)
        u /= own.left
        result[:n] += u
        result[n:] += own.others @ x[n:]
        own.triangle.solve_transposed(result[:n], own.shrink, u)
        result *= own.sd
        return transposed(result, z.dtype)

    def apply(self, z: Array) -> Array:
        self.parts(z.dtype)
        workers = workers_for(z.shape[1] / 300)
        groups = max(-(-len(z) // WIDTH), min(workers, len(z) // 4))
        return np.vstack(in_parallel(self._apply, np.array_split(z, groups), workers))

    def colour(self, z: Array) -> list[Array]:
        return np.split(transposed(self.coloured(z).x), self._ends, axis=1)

    def uncolour(self, cells: Sequence[Array]) -> Array:
        own, x = self.parts(np.dtype(float)), transposed(join(cells))
        b, n = self._field.grid.schedule.matrix(self._field.regressions.coefficients), len(own.left)
        x[:n] -= own.shrink * (b @ x[:n])
        return transposed(x / own.sd)

    def whiten(self, cells: Sequence[Array]) -> Array:
        own, x = self.parts(np.dtype(float)), transposed(join(cells))
        own.triangle.solve_transposed(x[: len(own.left)], own.shrink)
        return transposed(x * own.sd)

    def rows(self, cells: Sequence[Array]) -> Array:
        return reduce(np.add, (p.gather(x) for p, x in zip(self.projections, cells, strict=True)))
