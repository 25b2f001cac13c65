"""A sum of scattered terms, with each cell conditioned on a few earlier ones (Vecchia 1988).

The cells are the distinct values that the sum takes at the data's rows, in a random order. With B
the coefficients of their regressions and D the variances that those leave, the prior covariance is
K = (I - B)^-1 D (I - B)^-T, whose inverse is sparse. The neighbours stay fixed during a search.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, transposed
from kronfit.linalg.substitution import LowerPattern, Triangle
from kronfit.linalg.vecchia import earlier_neighbours, merged, staged_order
from kronfit.spacetime.fields.cliques import Cliques, Linearised, Regressions
from kronfit.spacetime.fields.grid import Field, Grid, Projection, distinct_cells
from kronfit.spacetime.fields.summed import SumCovariance
from kronfit.spacetime.fields.targets import Target

POOL = 3.5  # candidates for each neighbour


def at_rows(grid: Grid, rows: Array) -> Target:
    """Some of the fitted rows."""
    points, index = zip(*((d.factor.points, d.index[rows]) for d in grid.dimensions), strict=True)
    return Target(
        points, index, np.ones(len(rows)) if grid.multiplier is None else grid.multiplier[rows]
    )


def candidates(embeddings: Sequence[Array], count: int, search: Any) -> Array:
    """The nearest in all the embeddings together. `search` gives so many in one of them."""
    each = count if len(embeddings) == 1 else (count * 3 + 4) // 5
    return merged([search(points, each) for points in embeddings], count)


def choose_neighbours(grids: Sequence[Grid], theta: Array, count: int) -> Array:
    """A line for each cell, in order: a data row of each of its neighbours, or -1, and last one of
    its own. They are the most informative at these parameters."""
    fields, rows = [grid.at(theta) for grid in grids], distinct_cells(grids, grids[0].rows)[0]
    rows = rows[
        staged_order(SumCovariance(fields, [at_rows(g, rows) for g in grids]).embeddings()[0])
    ]
    covariance, own = SumCovariance(fields, [at_rows(g, rows) for g in grids]), np.arange(len(rows))
    count = max(min(count, len(rows) - 1), 1)
    near = candidates(covariance.embeddings(), int(POOL * count), earlier_neighbours)
    return np.r_[rows, -1].astype(np.int32)[np.c_[covariance.informative(own, near, count), own]]


class SummedGrid:
    """It stands in for `grids` where a solver takes a term. `choose_neighbours` gives `lines`."""

    def __init__(self, grids: Sequence[Grid], lines: Array, theta: Array) -> None:
        self.grids, self.lines, self.rows = grids, lines, grids[0].rows
        self.size, self.count = len(lines), lines.shape[1] - 1
        self.slots = list(dict.fromkeys(slot for grid in grids for slot in grid.slots))
        self.scale_slots, self.shape_slots = list[int](), self.slots
        cell = distinct_cells(grids, self.rows)[1]
        own = cell[lines[:, -1]]
        place = np.r_[np.argsort(own)[cell], -1].astype(np.int32)
        self.neighbours = place[lines[:, :-1]]
        in_order = (self.neighbours < np.arange(self.size)[:, None]).all()
        if not (in_order and np.array_equal(np.sort(own), np.arange(cell.max() + 1))):
            raise ValueError("the neighbours are not those of these rows")
        self.projection = Projection(place[None, :-1].astype(int), None, self.size)
        self.cells, self.pattern = (
            [at_rows(g, lines[:, -1]) for g in grids],
            LowerPattern(self.neighbours),
        )
        self._last = SummedField(self, [grid.at(theta) for grid in grids])
        places = self._last.covariance.embeddings()[0]
        self.cliques = Cliques(self.neighbours, np.arange(self.size), places)

    def at(self, theta: Array) -> "SummedField":
        """The same object as last time if none of its parameters moved."""
        last = self._last
        if not np.array_equal(theta[self.slots], last.theta[self.slots]):
            self._last = last = SummedField(self, [grid.at(theta) for grid in self.grids])
        return last


class SummedField:
    """The sum of `fields`. If `base` is given, it is a tiny step from that."""

    def __init__(
        self, grid: SummedGrid, fields: Sequence[Field], base: "SummedField | None" = None
    ) -> None:
        self.grid, self.fields, self._base = grid, fields, base
        self._triangle: Triangle | None = None
        self.theta = np.zeros(max(grid.slots) + 1)
        for field in fields:
            self.theta[field.grid.slot] = field.variance
            for axis, factor in enumerate(field.factors):
                for name, slot in field.slots(axis).items():
                    self.theta[slot] = factor.values[name]

    def nudged(self, theta: Array) -> "SummedField":
        return SummedField(self.grid, [field.at(theta) for field in self.fields], self)

    def stepped(self, slopes: Linearised) -> Regressions:
        """Regressions at these parameters, from those at the base's."""
        steps = self.theta - self.base.theta
        return slopes.moved({slot: steps[slot] for slot in np.flatnonzero(steps).tolist()})

    @cached_property
    def covariance(self) -> SumCovariance:
        return SumCovariance(self.fields, self.grid.cells)

    @cached_property
    def slopes(self) -> Linearised:
        return self.grid.cliques.regress(self.covariance)

    @property
    def regressions(self) -> Regressions:
        return self.stepped(self.base.slopes)

    @property
    def triangle(self) -> Triangle:
        """A nudged field does not keep it, since there is one for each parameter."""
        found = self._triangle or Triangle(self.grid.pattern, self.regressions.coefficients)
        self._triangle = found if self._base is None else None
        return found

    @property
    def base(self) -> "SummedField":
        return self._base or self

    def scatter(self, rows: Array) -> Array:
        return self.grid.projection.scatter(rows)

    def spread(self, cells: Array) -> Array:
        """(I - B)^-T times each vector, as a column."""
        return self.triangle.solve_transposed(transposed(cells))

    def colour(self, shocks: Array) -> Array:
        """(I - B)^-1 times each column, which may be overwritten."""
        return self.triangle.solve(shocks)

    def times(self, cells: Array) -> Array:
        """K times each vector, as a column."""
        triangle, left = self.triangle, self.regressions.left[:, None]
        return triangle.solve(left * triangle.solve_transposed(transposed(cells)))

    def derivatives(self, cells: Array) -> dict[int, Array]:
        """dK times each vector, by slot."""
        t, left, matrix = (
            self.spread(cells),
            self.regressions.left[:, None],
            self.grid.pattern.matrix,
        )
        f, slopes = self.colour(left * t), self.slopes.by_slot
        forward, back = [], []
        for coefficients, by_left in slopes.values():
            forward.append((moved := matrix(coefficients)) @ f + by_left[:, None] * t)
            back.append(moved.T @ t)
        shocks = np.hstack(forward) + left * self.spread(np.hstack(back).T)
        return dict(
            zip(slopes, np.split(transposed(self.colour(shocks)), len(slopes)), strict=True)
        )

    def quadratics(self, cells: Array) -> dict[int, float]:
        """The sum of b' dK b over the vectors b, by slot."""
        t, matrix = self.spread(cells), self.grid.pattern.matrix
        f, squares = self.colour(self.regressions.left[:, None] * t), np.einsum("ik,ik->i", t, t)
        slopes = self.slopes.by_slot.items()
        return {k: 2 * inner(t, matrix(b) @ f) + inner(d, squares) for k, (b, d) in slopes}
