"""Rows to predict at, and their prior covariance with a field."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels.factor import Factor
from kronfit.linalg.blas import CACHED, along, matmul
from kronfit.linalg.cores import in_parallel, workers_for
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.fields.rows import TermRows

BLOCK = 1 << 22  # the entries of a temporary array


def blocks(count: int, width: float) -> Iterator[slice]:
    """Slices of range(count), such that an array of this width on each is a block at most."""
    step = max(int(BLOCK / max(width, 1)), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def grouped(code: Array, count: int) -> list[Array]:
    """The positions at which `code` is 0, those at which it is 1, and so on."""
    ends = np.cumsum(np.bincount(code, minlength=count))
    return np.split(np.argsort(code, kind="stable"), ends[:-1])


def ascending_rows(matrix: Array, rows: Array) -> Array:
    """Those rows, with no copy if they are adjacent."""
    adjacent = len(rows) and rows[-1] - rows[0] < len(rows)
    return matrix[rows[0] : rows[-1] + 1] if adjacent else matrix[rows]


def in_chunks(function: Callable[[Array], Array], points: Array, width: int) -> Array:
    """A row for each point, a few at a time so that temporaries stay in the cache."""
    matrix = np.empty((len(points), width))

    def fill(part: slice) -> None:
        matrix[part] = function(points[part])

    parts = list(blocks(len(points), width * BLOCK / CACHED))
    in_parallel(fill, parts, workers_for(len(parts) * 8))
    return matrix


def row_kronecker(parts: Sequence[Array], rows: int) -> Array:
    """Row by row, the Kronecker product of the parts' rows."""
    if not parts:
        return np.ones((rows, 1))
    return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(rows, -1), parts)


@dataclass(frozen=True)
class Target:
    """Like `TermRows`, with the axes in a grid's order and a multiplier for every row."""

    points: tuple[Array, ...]
    index: tuple[Array, ...]
    multiplier: Array
    #: The target that this is part of, and along each axis the points that it keeps of that.
    _whole: tuple["Target", list[Array]] | None = None
    _crosses: dict[Factor, Array] = dataclasses.field(default_factory=dict)

    @classmethod
    def on(cls, grid: Grid, rows: TermRows) -> "Target":
        n = len(rows.index[0])
        axes = [
            (d.factor.points, np.zeros(n, int))
            if d.source is None
            else (rows.points[d.source], rows.index[d.source])
            for d in grid.dimensions
        ]
        points, index = zip(*axes, strict=True)
        return cls(points, index, np.ones(n) if rows.multiplier is None else rows.multiplier)

    def __len__(self) -> int:
        return len(self.multiplier)

    def take(self, rows: Array | slice) -> "Target":
        """These rows, with only the points that they use."""
        used = [np.unique(index[rows], return_inverse=True) for index in self.index]
        points = tuple(p[kept] for p, (kept, _) in zip(self.points, used, strict=True))
        whole = self, [kept for kept, _ in used]
        return Target(points, tuple(index for _, index in used), self.multiplier[rows], whole)

    def cross(self, field: Field, axis: int) -> Array:
        """The covariances of this target's points with the field's own, along one axis."""
        factor = field.factors[axis]
        if factor not in self._crosses:
            if self._whole and factor in self._whole[0]._crosses:
                return ascending_rows(self._whole[0]._crosses[factor], self._whole[1][axis])
            self._crosses[factor] = in_chunks(factor.cross, self.points[axis], factor.size)
        return self._crosses[factor]

    def extend(self, field: Field, axis: int, cells: Array) -> Array:
        """`cross` applied along that axis of each vector."""
        factor = field.factors[axis]
        if (known := factor.quickly_located(self.points[axis])) is not None:
            return factor.apply(cells, axis + 1).take(known, axis + 1)
        return along(self.cross(field, axis), cells, axis + 1)

    def product(self, parts: Sequence[Array], first: int = 0) -> Array:
        """For each row, the product over the axes from `first` on of a value given per point."""
        picked = (part[index] for part, index in zip(parts, self.index[first:], strict=True))
        return reduce(np.multiply, picked, np.ones(len(self)))

    def section(self, parts: Sequence[Array], rows: Array | slice) -> Array:
        """For these rows, the Kronecker product of vectors given per point of the section."""
        picked = [part[index[rows]] for part, index in zip(parts, self.index[1:], strict=True)]
        return row_kronecker(picked, len(self.multiplier[rows]))


def prior_variance(field: Field, target: Target) -> Array:
    parts = [f.variance(p) for f, p in zip(field.factors, target.points, strict=True)]
    return field.variance * target.multiplier**2 * target.product(parts)


def cross_matrix(field: Field, target: Target, rows: Array | slice) -> Array:
    """The covariances of the target's rows with these fitted rows."""
    grid = field.grid
    scale = np.ones(grid.rows) if grid.multiplier is None else grid.multiplier
    matrix = np.outer(field.variance * target.multiplier, scale[rows])
    for axis, (d, index) in enumerate(zip(grid.dimensions, target.index, strict=True)):
        if d.source is not None:
            matrix *= d.at_rows(target.cross(field, axis), rows).take(index, axis=0)
    return matrix


def cross_grid(field: Field, target: Target) -> Array:
    """The covariances of the target's rows with every cell."""
    parts = [target.cross(field, axis)[index] for axis, index in enumerate(target.index)]
    return row_kronecker([field.variance * target.multiplier[:, None], *parts], len(target))


def cross_rows(field: Field, target: Target, rows: Array) -> Array:
    """K* v for each vector v on the data's rows, where K* is the target's covariance with those."""
    grid, result = field.grid, np.empty((len(rows), len(target)))
    if grid.scattered:
        for part in blocks(len(target), grid.rows):
            result[:, part] = matmul(rows, cross_matrix(field, target.take(part), slice(None)).T)
        return result
    for part in blocks(len(rows), grid.size):
        result[part] = cross_cells(field, target, field.scatter(rows[part]))
    return result


def cross_cells(field: Field, target: Target, cells: Array) -> Array:
    """The same for vectors on the grid."""
    shape, count = tuple(map(len, target.points)), len(cells)
    result = np.empty((count, len(target)))
    widest = math.prod(map(max, shape, field.grid.shape))
    if math.prod(shape) <= 20 * len(target) and widest <= 20 * max(BLOCK, field.grid.size):
        flat = np.ravel_multi_index(target.index, shape)
        for part in blocks(count, widest):
            x = cells[part]
            for axis in np.argsort(np.divide(shape, field.grid.shape)).tolist():
                x = target.extend(field, axis, x)
            result[part] = x.reshape(len(x), -1).take(flat, axis=1)
    else:
        crosses = [target.cross(field, axis) for axis in range(1, len(shape))]
        for part in blocks(count, shape[0] * field.grid.section):
            x = target.extend(field, 0, cells[part])
            x = x.reshape(len(x), shape[0], -1)
            if len(target) < 8 * shape[0]:
                for rows in blocks(len(target), x[:, 0].size):
                    section, own = target.section(crosses, rows), x[:, target.index[0][rows]]
                    result[part, rows] = np.einsum("kns,ns->kn", own, section)
                continue
            for t, members in enumerate(grouped(target.index[0], shape[0])):
                for rows in blocks(len(members), field.grid.section):
                    section = target.section(crosses, members[rows])
                    result[part, members[rows]] = matmul(x[:, t], section.T)
    return result * (field.variance * target.multiplier)


def split(terms: Sequence[tuple[Grid, Target]], n: int) -> Iterator[Array]:
    """Sets of the n rows, each with few enough distinct points to hold their covariances."""
    pending = [np.arange(n)]
    while pending:
        rows = pending.pop()
        load, key = len(rows) / (BLOCK / 16), rows
        for grid, target in terms:
            for axis, index in enumerate(target.index):
                width = grid.shape[axis] if axis else max(grid.times, grid.section)
                room = np.clip(width**2 / 2, BLOCK / 2, 4 * BLOCK)  # each set repeats some work
                own = np.count_nonzero(np.bincount(index[rows])) * width / room
                if own > load:
                    load, key = own, index[rows]
        if load <= 1 or len(rows) == 1:
            yield rows
        else:
            pending += np.array_split(rows[np.argsort(key, kind="stable")], 2)
