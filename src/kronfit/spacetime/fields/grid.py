"""A random term as the solvers see it: a prior and a map.

The prior is a Kronecker covariance on a grid of cells, and the map a sparse matrix to the rows.
Blocks of vectors have one vector a row: (k, rows) on the data, and (k, *grid.shape) on a grid.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.kernels import IID
from kronfit.kernels.base import Chain, Kernel, Values
from kronfit.kernels.basis import BasisFactor
from kronfit.kernels.factor import Factor
from kronfit.linalg.blas import along, inner, matmul
from kronfit.linalg.recursion import recur


@dataclass(frozen=True)
class Projection:
    """The sparse matrix A from cells to rows. `index` and `weight` are (entries a row, rows)."""

    index: Array
    weight: Array | None
    size: int

    def gather(self, cells: Array) -> Array:
        picked = cells.reshape(len(cells), self.size).take(self.index, axis=1)
        if self.weight is not None:
            picked = picked * self.weight
        return picked[:, 0] if len(self.index) == 1 else picked.sum(axis=1)

    def scatter(self, rows: Array) -> Array:
        if self._source is not None:
            cells = rows.take(self._source, axis=1)
            return cells if self._scale is None else np.multiply(cells, self._scale, out=cells)
        cells, index = np.empty((len(rows), self.size)), self.index.ravel()
        for out, row in zip(cells, rows, strict=True):
            amounts = row if self.weight is None else (row * self.weight).ravel()
            out[:] = np.bincount(index, amounts, self.size)
        return cells

    @cached_property
    def _source(self) -> Array | None:
        """Each cell's row, where no cell has two, so that scattering is a copy."""
        rows = np.arange(self.index.shape[1])
        if len(self.index) > 1 or not len(rows) <= self.size <= 2 * len(rows):
            return None
        source = np.zeros(self.size, np.intp)
        source[self.index[0]] = rows
        return source if np.array_equal(source[self.index[0]], rows) else None

    @cached_property
    def _scale(self) -> Array | None:
        if self.weight is None and self.size == self.index.size:
            return None
        return np.bincount(
            self.index[0], None if self.weight is None else self.weight[0], self.size
        ).astype(float)

    @cached_property
    def squared(self) -> "Projection":
        return self if self.weight is None else replace(self, weight=self.weight**2)

    def lumped(self, weights: Array) -> Array:
        """The row sums of A' W A: a diagonal to stand in for it."""
        return self.scatter(weights[None] * (1 if self.weight is None else self.weight.sum(0)))

    @cached_property
    def matrix(self) -> sparse.csr_array:
        rows = np.broadcast_to(np.arange(self.index.shape[1]), self.index.shape)
        weight = np.ones(self.index.shape) if self.weight is None else self.weight
        entries = weight.ravel(), (rows.ravel(), self.index.ravel())
        return sparse.csr_array(entries, shape=(self.index.shape[1], self.size))


def projection_of(
    entries: Sequence[tuple[Array, Array | None]], shape: Sequence[int], multiplier: Array | None
) -> Projection:
    """From what each row reads along each axis, as in `Dimension.entries`."""
    rows = entries[0][0].shape[1]
    index, weight = np.zeros((1, rows), np.int64), None if multiplier is None else multiplier[None]
    for (own, loadings), size in zip(entries, shape, strict=True):
        index = (index[:, None] * size + own).reshape(-1, rows)
        if loadings is not None:
            weight = loadings if weight is None else weight[:, None] * loadings
            weight = weight.reshape(index.shape)
    return Projection(index, weight, math.prod(shape))


@dataclass(frozen=True)
class Dimension:
    """One axis of a grid, with each row's point on it.

    `slots` places the kernel's parameters in the model's vector. `source` is the factor's position
    in the formula's term, and None for the axis of length 1 that leads a term with no Markov axis.
    If the factor is not on the data's own points, `loadings` takes it to those.
    """

    factor: Factor
    index: Array
    slots: dict[str, int]
    source: int | None
    loadings: sparse.csr_array | None = None

    @classmethod
    def of(cls, kernel: Kernel, points: Array, values: Values, *place: Any) -> "Dimension":
        """`place` is the index, the slots and the source."""
        if kernel.nodes is None:
            return cls(Factor(kernel, points, values), *place)
        factor = BasisFactor(kernel, kernel.nodes, values)
        return replace(cls(factor, *place), loadings=factor.loadings(points))

    @cached_property
    def entries(self) -> tuple[Array, Array | None]:
        """The factor's points that each row reads, and their weights, as (entries a row, rows)."""
        if (matrix := self.loadings) is None:
            return self.index[None], None
        counts = np.diff(matrix.indptr)[self.index]
        rank = np.arange(max(counts.max(), 1))[:, None]
        at = np.where(rank < counts, matrix.indptr[self.index] + rank, -1)
        return np.r_[matrix.indices, 0][at], np.r_[matrix.data, 0.0][at]

    def diagonal(self, matrix: Array) -> Array:
        """The variance at each row, given a covariance of the factor's points."""
        index, weight = self.entries
        products = 1.0 if weight is None else weight[:, None] * weight
        return (matrix[index[:, None], index] * products).sum(axis=(0, 1))

    def at_rows(self, matrix: Array, rows: Array | slice) -> Array:
        """Columns for the factor's points, turned into columns for these rows."""
        if self.loadings is None:
            if matrix.flags.f_contiguous:  # `take` would first copy it
                return matrix.T.take(self.index[rows], axis=0).T
            return matrix.take(self.index[rows], axis=1)
        return (self.loadings[self.index[rows]] @ matrix.T).T


class Grid:
    """The first axis is Markov, and is called time whatever it measures; the rest form a section.

    By default the longest Markov axis leads.
    """

    def __init__(
        self,
        dimensions: Sequence[Dimension],
        multiplier: Array | None,
        slot: int,
        lead: int | None = None,
    ) -> None:
        given = [d for d in dimensions if d.source is not None]
        chains = [d for d in given if d.factor.chain is not None and lead in (None, d.source)]
        self.rows = len(given[0].index)
        unit = Dimension(
            Factor(IID(), np.zeros((1, 1)), {}), np.zeros(self.rows, np.int8), {}, None
        )
        first = max(chains, key=lambda d: d.factor.size, default=unit)
        self.dimensions = (first, *(d for d in given if d is not first))
        self.multiplier, self.slot = multiplier, slot
        self.shape = tuple(d.factor.size for d in self.dimensions)
        self.size = math.prod(self.shape)
        self.times, self.section = self.shape[0], math.prod(self.shape[1:])
        self.slots = [slot, *(s for d in self.dimensions for s in d.slots.values())]
        #: Those that multiply the whole covariance, and the others.
        self.scale_slots, self.shape_slots = self.slots[:1], self.slots[1:]
        #: Whether each row reads one cell, at its own points.
        self.direct = all(d.loadings is None for d in self.dimensions)
        #: Whether the cells stand in for a finer field, so that each row has a remainder too.
        self.approximate = any(d.factor.approximate for d in self.dimensions)
        #: Whether so few cells are seen that working row by row is cheaper than using the grid.
        self.scattered = self.size > 50 * self.rows and self.direct
        self._last = Field(self, math.nan, tuple(d.factor for d in self.dimensions))

    def led_by(self, source: int | None) -> "Grid":
        if source == self.dimensions[0].source:
            return self
        return Grid(self.dimensions, self.multiplier, self.slot, source)

    @cached_property
    def reads(self) -> int:
        """The most cells that one row reads."""
        own = [d.loadings for d in self.dimensions if d.loadings is not None]
        return math.prod(int(np.diff(loadings.indptr).max()) for loadings in own)

    @cached_property
    def projection(self) -> Projection:
        return projection_of([d.entries for d in self.dimensions], self.shape, self.multiplier)

    def at(self, theta: Array) -> "Field":
        """The field at these parameters: the same object as last time if none of its own moved."""
        self._last = field = self._last.at(theta)
        return field


@dataclass(frozen=True, eq=False)
class Field:
    """A grid with its covariance: `variance` times the Kronecker product of `factors`."""

    grid: Grid
    variance: float
    factors: tuple[Factor, ...]

    def at(self, theta: Array) -> "Field":
        """At other parameters. What they leave unchanged is shared, with all that it has cached."""
        factors = tuple(
            factor.at({name: float(theta[slot]) for name, slot in self.slots(axis).items()})
            for axis, factor in enumerate(self.factors)
        )
        variance = float(theta[self.grid.slot])
        same = factors == self.factors and variance == self.variance
        return self if same else Field(self.grid, variance, factors)

    nudged = at

    @property
    def chain(self) -> Chain:
        chain = self.factors[0].chain
        assert chain is not None
        return chain

    def slots(self, axis: int) -> dict[str, int]:
        return self.grid.dimensions[axis].slots

    def scatter(self, rows: Array) -> Array:
        return self.grid.projection.scatter(rows).reshape(-1, *self.grid.shape)

    def derivatives(self, cells: Array) -> dict[int, Array]:
        """dK times each vector, for each of the term's parameters, by slot."""
        slopes: dict[int, Array] = {}
        for axis in np.argsort(self.grid.shape)[::-1].tolist():  # the largest is applied least
            factor = self.factors[axis]
            if self.grid.dimensions[axis].source is None:
                continue
            slopes = {slot: factor.apply(x, axis + 1) for slot, x in slopes.items()}
            for name, slot in self.slots(axis).items():
                slopes[slot] = factor.apply(cells, axis + 1, name)
            cells = factor.apply(cells, axis + 1)
        for slope in slopes.values():
            slope *= self.variance
        return slopes | {self.grid.slot: cells}

    def quadratics(self, cells: Array) -> dict[int, float]:
        """The sum of b' dK b over the vectors b, by slot."""
        if self.grid.times > self.grid.section and not self.factors[0].formed:
            return self._markov_quadratics(cells)
        return self.forms(cells, cells)

    def forms(self, others: Array, cells: Array) -> dict[int, float]:
        """The sum of a' dK b over the pairs of vectors, by slot.

        For each axis with parameters, the vectors' Gram matrix along it serves all of them.
        """
        others = others.reshape(cells.shape)
        real = [j for j, d in enumerate(self.grid.dimensions) if d.source is not None]
        axes = [j for j in real if self.slots(j)] or [max(real, key=self.grid.shape.__getitem__)]
        if any(self.grid.shape[j] ** 2 > cells.size or not self.factors[j].formed for j in axes):
            return {slot: inner(others, slope) for slot, slope in self.derivatives(cells).items()}
        sums = {}
        for axis in axes:
            x, factor = cells, self.factors[axis]
            for j in (j for j in real if j != axis):
                x = self.factors[j].apply(x, j + 1)
            left, right = (
                np.moveaxis(y, axis + 1, -1).reshape(-1, factor.size) for y in (others, x)
            )
            gram = matmul(left.T, right)
            sums[self.grid.slot] = inner(gram, factor.matrix)
            for name, slot in self.slots(axis).items():
                sums[slot] = self.variance * inner(gram, factor.derivative(name))
        return sums

    def _markov_quadratics(self, cells: Array) -> dict[int, float]:
        """With r[t] = b[t] + transition[t + 1] r[t + 1], b'K b is a sum of forms in each r[t]."""
        (phi, q), section = (part[:, None] for part in self.chain), self.grid.section
        r = recur(phi, cells.reshape(len(cells), -1, section).copy(), backward=True)
        shocks = along(self.covariance(1), r, 2)
        by_innovation = np.einsum("kts,kts->t", r, shocks)
        before = np.einsum("kts,kts->t", r[:, 1:], recur(phi, q * shocks)[:, :-1])
        gram = matmul(r.reshape(-1, section).T, (q * r).reshape(-1, section))
        sums = np.zeros(max(self.grid.slots) + 1)
        self.add_markov_gradient(sums, gram, np.r_[0.0, 2 * before], by_innovation)
        return {slot: sums[slot] for slot in self.grid.slots}

    def matrices(self, first: int = 0) -> Iterator[tuple[int, Array]]:
        """The derivatives, by slot, of the covariance of the axes from `first` on.

        The one in the variance comes first; times the variance, it is the covariance itself.
        """
        axes = [
            j for j, d in enumerate(self.grid.dimensions) if j >= first and d.source is not None
        ]
        parts = {j: self.factors[j].matrix for j in axes}
        yield self.grid.slot, reduce(np.kron, parts.values()) if parts else np.ones((1, 1))
        for j in axes:
            for name, slot in self.slots(j).items():
                moved = parts | {j: self.variance * self.factors[j].derivative(name)}
                yield slot, reduce(np.kron, moved.values())

    def covariance(self, first: int = 0) -> Array:
        return self.variance * next(self.matrices(first))[1]

    def add_markov_gradient(
        self, gradient: Array, section: Array, transition: Array, innovation: Array
    ) -> None:
        """From a gradient in the section's covariance, which is symmetric, and in the chain."""
        self.add_chain_gradient(gradient, transition, innovation)
        for slot, slope in self.matrices(1):
            gradient[slot] += inner(slope, section.T if section.flags.f_contiguous else section)

    def add_chain_gradient(self, gradient: Array, transition: Array, innovation: Array) -> None:
        """Turn a gradient in the Markov form into one in the time kernel's parameters."""
        for name, slot in self.slots(0).items():
            slope = self.factors[0].chain_derivative(name)
            gradient[slot] += (transition * slope.transition + innovation * slope.innovation).sum()


def distinct_cells(
    grids: Sequence[Grid], rows: int, columns: Iterable[Array] = ()
) -> tuple[Array, Array]:
    """One row of each set that shares its random part and `columns`, and each row's set."""
    keys = [d.index for grid in grids for d in grid.dimensions[::-1]]
    numbers = [*columns, *(grid.multiplier for grid in grids if grid.multiplier is not None)]
    return distinct([*keys, *(np.unique(own, return_inverse=True)[1] for own in numbers)], rows)


def distinct(keys: Iterable[Array], rows: int) -> tuple[Array, Array]:
    """The first row of each set that has the same whole numbers in `keys`, and each row's set."""
    code = np.zeros(rows, np.int64)
    for key in keys:
        code = code * (int(key.max()) + 1) + key
        if code.max() > 1 << 30:
            code = np.unique(code, return_inverse=True)[1]
    _, first, cell = np.unique(code, return_index=True, return_inverse=True)
    return first, cell
