"""A whitening for rows that say much, and for terms that can stand in for each other."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import along, inner
from kronfit.linalg.recursion import recur
from kronfit.spacetime.fields.grid import Field, Grid, Projection
from kronfit.spacetime.solvers.modes import Modes
from kronfit.spacetime.solvers.precision import Series, times_precision
from kronfit.spacetime.solvers.whitening import Whitening


class PriorPrecision:
    """The inverse of one term's prior covariance."""

    def __init__(self, modes: Modes) -> None:
        self._modes, self.diagonal = modes, modes.precision_diagonal()
        self._factors: dict[Any, list[Array]] = {}

    def times(self, x: Array) -> Array:
        """For vectors as (k, times, section)."""
        field = self._modes.field
        if not self._factors:
            self._factors[np.dtype(float)] = self._modes.section_precisions()
        if x.dtype not in self._factors:
            self._factors[x.dtype] = [m.astype(x.dtype) for m in self._factors[np.dtype(float)]]
        y = times_precision(field.chain, x * (1 / field.variance)).reshape(-1, *field.grid.shape)
        for axis, matrix in enumerate(self._factors[x.dtype], 2):
            y = along(matrix, y, axis)
        return y.reshape(x.shape)


class Spread(NamedTuple):
    """The map from one term's cells to the (times, section) of another, where it may be constant
    along either. `shape` has a 1 there."""

    projection: Projection
    shape: tuple[int, int]

    def gather(self, cells: Array) -> Array:
        return self.projection.gather(cells).reshape(-1, *self.shape)

    def scatter(self, x: Array) -> Array:
        sums = x.sum(axis=tuple(j for j, size in enumerate(self.shape, 1) if size == 1))
        return self.projection.scatter(sums.reshape(len(x), -1)).astype(x.dtype, copy=False)


class Adapted(Whitening):
    """For rows that say much, where product weights are far off. It works with the inverse of the
    covariance of the `main` term, the largest, and so needs that to be well conditioned.

    Each site's series is rescaled by the ratio of two Cholesky factors: of its own precision given
    the other sites, under W and under D. And the main term is measured from its mean under D given
    the `shifted` terms, which is partial centring (Papaspiliopoulos, Roberts and Sköld 2007).
    """

    lowest = 0.2

    def __init__(
        self,
        modes: Sequence[Modes],
        weights: Array,
        dtype: Any,
        main: int,
        inverse: PriorPrecision,
        shifted: dict[int, Spread],
    ) -> None:
        super().__init__(modes, weights, dtype)
        self._main, self._inverse, self._shifted = main, inverse, shifted
        fitted, chain = self._fitted[main], modes[main].field.chain
        actual = np.maximum(self.projections[main].lumped(weights), 0.0).reshape(fitted.shape)
        under_d, under_w = (Series(chain, (w / inverse.diagonal).T) for w in (fitted, actual))
        ratio = np.sqrt(under_d.pivots / under_w.pivots)
        self.logdet -= 2 * float(np.log(ratio).sum())
        self._narrowing = under_w.bands[0] / under_d.bands[0]
        steps = under_d.links, ratio, under_w.links
        self._steps = {np.dtype(t): [part.astype(t) for part in steps] for t in (float, dtype)}
        self._actual = {}  # A'W A, if it is diagonal on the main term's cells
        if len(shifted) == len(modes) - 1:
            cells = self.projections[main].squared.scatter(weights[None]).reshape(fitted.shape)
            self._actual = {np.dtype(t): cells.astype(t) for t in (float, dtype)}
        self._fitted[main] = np.zeros((1, 1))

    def _shift(self, cells: Sequence[Array]) -> Array | float:
        """V D y, where y is the sum of the shifted terms."""
        if not self._shifted:
            return 0.0
        return self.modes[self._main].smoothed(self._spread(cells))

    def _spread(self, cells: Sequence[Array]) -> Array:
        return reduce(np.add, (p.gather(cells[k]) for k, p in self._shifted.items()))

    def _weigh(self, cells: Sequence[Array]) -> list[Array]:
        if not self._actual:
            return super()._weigh(cells)
        x = cells[self._main]
        weighted = (x + self._spread(cells) if self._shifted else x) * self._actual[x.dtype]
        return [
            self._shifted[k].scatter(weighted).reshape(own.shape) - (fitted * own).astype(x.dtype)
            if k != self._main
            else weighted
            for k, (own, fitted) in enumerate(zip(cells, self._fitted, strict=True))
        ]

    def colour(self, z: Array) -> list[Array]:
        cells, (before, ratio, after) = super().colour(z), self._steps[z.dtype]
        x = cells[self._main]
        x[:, :-1] -= before[1:] * x[:, 1:]
        x *= ratio
        cells[self._main] = recur(after, x, backward=True)
        if self._shifted:
            cells[self._main] -= self._shift(cells)
        return cells

    def whiten(self, cells: Sequence[Array]) -> Array:
        cells = [own.reshape(len(own), -1) for own in cells]
        x = cells[self._main]
        before, ratio, after = self._steps[x.dtype]
        if self._shifted:
            constant = all(spread.shape[0] == 1 for spread in self._shifted.values())
            back = self.modes[self._main].smoothed_back(x, constant)
            for k, projection in self._shifted.items():
                cells[k] -= projection.scatter(back)
        cells[self._main] = x = recur(after, x.reshape(-1, *ratio.shape))
        x *= ratio
        x[:, 1:] -= before[1:] * x[:, :-1]
        return super().whiten(cells)

    def uncolour(self, cells: Sequence[Array]) -> Array:
        x, cells = cells[self._main] + self._shift(cells), list(cells)
        before, ratio, after = self._steps[x.dtype]
        x[:, :-1] -= after[1:] * x[:, 1:]
        cells[self._main] = recur(before, x / ratio, backward=True)
        return super().uncolour(cells)

    def duals(self, z: Array) -> list[Array]:
        duals, x = super().duals(z), self.colour(z.astype(float))[self._main]
        duals[self._main] = self._inverse.times(x).reshape(duals[self._main].shape)
        return duals

    def apply(self, z: Array) -> Array:
        cells = self.colour(z)
        weighted = self._weigh(cells)
        weighted[self._main] += self._inverse.times(cells[self._main])
        result = self.whiten(weighted)
        for k, ((_, own), (_, total)) in enumerate(
            zip(self.split(z), self.split(result), strict=True)
        ):
            if k != self._main:
                total += own
        return result

    def mean_excess(self) -> None:
        return None

    def _on_rows(self, squares: Sequence[Array]) -> Array:
        scales = dict.fromkeys(self._shifted, 0.0) | {self._main: self._narrowing}
        return super()._on_rows([scales.get(k, 1.0) * own for k, own in enumerate(squares)])

    def control(self, z: Array, coloured: Sequence[Array]) -> Array:
        return super().control(z, super().colour(z))

    def gradient_pairs(self, z: Array, solved: Array) -> Iterator[tuple[Field, Array, Array]]:
        parts = zip(self.split(z), self.duals(solved), self.duals(z), strict=True)
        for k, ((m, own), left, right) in enumerate(parts):
            if k == self._main:
                yield m.field, -(plain := m.dual(own)), plain
            yield m.field, left if k == self._main else left - right, right


def on_cells_of(main: Grid, other: Grid) -> Spread | None:
    """The map from the other term's cells to those of `main`, if each of these has only one."""
    if (
        not (main.direct and other.direct)
        or main.multiplier is not None
        or other.multiplier is not None
    ):
        return None
    index = np.zeros([1] * len(main.shape), np.intp)
    for d in (d for d in other.dimensions if d.source is not None):
        for axis, own in enumerate(main.dimensions):
            point = np.zeros(own.factor.size, np.intp)
            point[own.index] = d.index
            if np.array_equal(point[own.index], d.index):
                index = index * d.factor.size + point.reshape(-1, *[1] * (index.ndim - 1 - axis))
                break
        else:
            return None
    if index[0].size > 1:
        index = np.broadcast_to(index, (len(index), *main.shape[1:]))
    return Spread(Projection(index.reshape(1, -1), None, other.size), (len(index), index[0].size))


def unexplained_share(main: Modes, spread: Spread) -> float:
    """Of the weight on another term's cells, what the main term typically leaves to it."""
    noise = np.random.default_rng(0).standard_normal((1, spread.projection.size))
    weights, y = main.weights(), spread.gather(noise)
    explained = main.whiten(weights * y)
    return max(1 - inner(explained, explained) / (weights * y * y).sum(), 1e-12)
