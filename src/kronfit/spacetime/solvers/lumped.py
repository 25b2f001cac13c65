"""A whitening for a sum of scattered terms, beside any grouping terms.

The sum's cells are eliminated from the last. A cell whose data have the precision w keeps the share
s = 1 / (1 + w d) of its regression, and hands the precision w s on to its neighbours. If that is
lumped onto their diagonal, the posterior has the prior's own form: x = s B x + z / sqrt(1 / d + w).
The groups are scaled by their diagonal.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import transposed
from kronfit.linalg.cores import in_parallel, workers_for
from kronfit.linalg.substitution import Triangle
from kronfit.linalg.vecchia import stages
from kronfit.spacetime.fields.grid import Projection
from kronfit.spacetime.fields.neighbours import SummedField
from kronfit.spacetime.solvers.whitening import join

WIDTH = 16  # vectors in one sparse product; more would overflow the cache
FIRST_STAGE, ROUNDS = 30, 4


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
    others: Array
    data: Any


class Lumped:
    """`others` are the groups' prior precisions, and `data` is A'W A on all nodes."""

    def __init__(
        self, field: SummedField, others: Array, projections: list[Projection], data: Any
    ) -> None:
        self._field, self.projections, n = field, projections, field.grid.size
        left, diagonal = field.regressions.left, np.maximum(data.diagonal(), 0.0)
        shrink = 1 / (1 + _lumped_weights(field, diagonal[:n]) * left)
        variances = np.r_[left * shrink, 1 / (others + diagonal[n:])]
        self.logdet = -float(np.log(shrink).sum() + np.log(variances[n:] * others).sum())
        self._operands: dict[Any, Operands] = {}
        self._given = (
            shrink[:, None],
            np.sqrt(variances)[:, None],
            left[:, None],
            others[:, None],
            data,
        )
        self._ends = np.cumsum([p.size for p in projections])[:-1]
        #: Of the shocks.
        self.variances = variances

    def parts(self, dtype: Any) -> Operands:
        if dtype not in self._operands:
            b, *rest = (
                own.astype(dtype, copy=False)
                for own in (self._field.regressions.coefficients, *self._given)
            )
            self._operands[dtype] = Operands(Triangle(self._field.grid.pattern, b, rest[0]), *rest)
        return self._operands[dtype]

    def coloured(self, z: Array) -> Coloured:
        own = self.parts(z.dtype)
        shocks = transposed(z, z.dtype)
        shocks *= own.sd
        x, n = shocks.copy(), len(own.left)
        x[:n] = own.triangle.solve(x[:n])
        return Coloured(x, shocks, (x[:n] - shocks[:n]) / own.shrink)

    def _apply(self, z: Array) -> Array:
        own, (x, shocks, predicted) = self.parts(z.dtype), self.coloured(z)
        n, result = len(predicted), own.data @ x
        # Q x = (I - B)' u, whose product with B' is made within the next solve (Eisenstat 1981).
        predicted *= own.shrink - 1
        u = np.add(predicted, shocks[:n], out=predicted)
        u /= own.left
        result[n:] += own.others * x[n:]
        _unwind(own, result[:n], u)
        result *= own.sd
        return transposed(result, z.dtype)

    def apply(self, z: Array) -> Array:
        self.parts(z.dtype)
        workers = workers_for(z.shape[1] / 50)
        groups = max(-(-len(z) // WIDTH), min(workers, len(z) // 4))
        return np.vstack(in_parallel(self._apply, np.array_split(z, groups), workers))

    def colour(self, z: Array) -> list[Array]:
        return np.split(transposed(self.coloured(z).x), self._ends, axis=1)

    def uncolour(self, cells: Sequence[Array]) -> Array:
        own, x = self.parts(np.dtype(float)), transposed(join(cells))
        b, n = self._field.grid.pattern.matrix(self._field.regressions.coefficients), len(own.left)
        x[:n] -= own.shrink * (b @ x[:n])
        return transposed(x / own.sd)

    def whiten(self, cells: Sequence[Array]) -> Array:
        own, x = self.parts(np.dtype(float)), transposed(join(cells))
        _unwind(own, x[: len(own.left)], np.zeros((1, 1)))
        return transposed(x * own.sd)

    def rows(self, cells: Sequence[Array]) -> Array:
        return reduce(np.add, (p.gather(x) for p, x in zip(self.projections, cells, strict=True)))


def _unwind(own: Operands, r: Array, u: Array) -> None:
    """Overwrite r with (I - B'S)^-1 (r + (I - B)' u)."""
    r += u
    r *= own.shrink
    r -= u
    np.add(own.triangle.solve_transposed(r), u, out=r)
    r /= own.shrink


def _lumped_weights(field: SummedField, own: Array) -> Array:
    """Each cell's own precision, and what later cells hand on to it.

    (b'x)^2 is replaced by a sum of squares that is the same wherever x is constant. Most of it goes
    to earlier stages, so a few rounds settle each stage.
    """
    (b, left), n = field.regressions, len(own)
    sizes = np.maximum(b, 0.0, dtype=np.float32)
    sizes *= (b.sum(axis=1) ** 2 / np.maximum(sizes.sum(axis=1), 1e-30))[:, None]
    matrix, weight, passed = (
        field.grid.pattern.matrix(sizes, True),
        own[::-1].copy(),
        np.zeros(n, "f"),
    )
    for start, stop in stages(n, FIRST_STAGE)[::-1]:
        part = slice(n - stop, n - start)
        strip, given = matrix[part], weight[part].copy()
        for _ in range(ROUNDS if start else 4 * ROUNDS):
            weight[part] = given + strip @ passed
            passed[part] = weight[part] / (1 + weight[part] * left[::-1][part])
    return weight[::-1]
