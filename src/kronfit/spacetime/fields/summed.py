"""The covariance of a sum of terms between any pairs of cells, and which cells are near which."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels.factor import Factor
from kronfit.kernels.radial import extent
from kronfit.limits import require_memory
from kronfit.linalg.blas import CACHED
from kronfit.linalg.cores import in_parallel, workers_for
from kronfit.linalg.vecchia import most_informative
from kronfit.spacetime.fields.grid import Field, distinct
from kronfit.spacetime.fields.targets import Target

TABULATED = 400  # points, up to which a factor's entries are looked up in its matrix
#: Neighbours are sought with a term's other axes scaled by each of these against its widest, since
#: a cell depends on the times around it even where its own time has nearer sites.
SHRUNK = 0.0, 0.2, 1.0
DROPPED = 13  # binary digits of a squared distance in single precision, which leaves ten
APART = 1e6  # the distance between labels, in units of a correlation's half-life


class CellAxis(NamedTuple):
    """One factor, with each cell's point on it, and those points' coordinates one in each row."""

    factor: Factor
    slots: dict[str, int]
    point: Array
    coordinates: Array
    extent: float

    @property
    def tabulated(self) -> bool:
        return self.factor.size <= TABULATED or not self.factor.pairwise


class SumCovariance:
    """Each of the `tables` has a target for each field. Their rows, one table after another, are
    the cells."""

    def __init__(self, fields: Sequence[Field], *tables: Sequence[Target]) -> None:
        self.size, self._terms = sum(len(table[0]) for table in tables), []
        self.slots = list(dict.fromkeys(slot for field in fields for slot in field.grid.slots))
        self._coordinates: list[Array] = []
        for field, *targets in zip(fields, *tables, strict=True):
            real = [j for j, d in enumerate(field.grid.dimensions) if d.source is not None]
            multiplier = np.concatenate([target.multiplier for target in targets])
            axes = [self._axis(field, j, targets) for j in real]
            self._terms.append((field, axes, None if (multiplier == 1).all() else multiplier))

    def _axis(self, field: Field, j: int, targets: Sequence[Target]) -> CellAxis:
        factor, starts = field.factors[j], np.cumsum([0, *(len(t.points[j]) for t in targets)])
        index = np.concatenate([t.index[j] + s for t, s in zip(targets, starts, strict=False)])
        if len(targets) > 1 or targets[0].points[j] is not factor.points:
            factor = Factor(factor.kernel, np.vstack([t.points[j] for t in targets]), factor.values)
        own = np.ascontiguousarray(factor.points[index].T)
        self._coordinates.append(
            next((c for c in self._coordinates if np.array_equal(c, own)), own)
        )
        axis = CellAxis(factor, field.slots(j), index, self._coordinates[-1], extent(own.T) or 1.0)
        if axis.tabulated:
            what = f"{factor.kernel.name} on {factor.size:,} points"
            require_memory(24.0 * factor.size**2, what, "Use fewer.")
        elif not factor.trusted:  # which tests it
            _ = Factor(
                factor.kernel, factor.points[:: factor.size // TABULATED], factor.values
            ).matrix
        return axis

    def __call__(self, i: Array, j: Array) -> Array:
        """Between the cells i and j, which are broadcast together."""
        return self.between(i, j, False)[0]

    def between(self, i: Array, j: Array, slopes: bool = True) -> tuple[Array, dict[int, Array]]:
        """With its derivatives by slot."""
        steps: dict[int, Array] = {}
        total: Any = 0.0
        by_slot: dict[int, Array] = {}
        for field, axes, multiplier in self._terms:
            parts, moved = zip(*(_entries(axis, i, j, steps, slopes) for axis in axes), strict=True)
            if multiplier is not None:
                parts = (*parts, multiplier[i] * multiplier[j])
            unit = reduce(np.multiply, parts)
            total = total + field.variance * unit
            found = [(field.grid.slot, unit)] * slopes + [
                (slot, reduce(np.multiply, (*parts[:k], *parts[k + 1 :]), field.variance * slope))
                for k, own in enumerate(moved)
                for slot, slope in own.items()
            ]
            for slot, slope in found:
                by_slot[slot] = by_slot[slot] + slope if slot in by_slot else slope
        return total, by_slot

    def informative(self, own: Array, candidates: Array, count: int) -> Array:
        """For each of the cells `own`, the `most_informative` of its candidates."""
        unit, lists = float(self.variances.mean()) or 1.0, np.c_[candidates, own.astype(np.int32)]

        def choose(cells: Array) -> Array:
            cells = cells.astype(np.intp)
            column = _RoughColumns(self._terms, self._tables, cells, unit)
            best = most_informative(column, self.variances[cells] / unit, cells >= 0, count)
            return np.where(best >= 0, np.take_along_axis(cells, best, 1), -1)

        parts = np.array_split(lists, lists.size // CACHED + 1)
        return np.vstack(in_parallel(choose, parts, workers_for(len(own) / 8)))

    @cached_property
    def _tables(self) -> dict[Factor, Array]:
        """In single precision: each small factor's matrix, and each isotropic one's correlation by
        the leading bits of the squared distance, in units of its extent."""
        tables = {}
        for axis in (axis for _, axes, _ in self._terms for axis in axes):
            factor, kernel = axis.factor, axis.factor.kernel
            if axis.tabulated:
                tables[factor] = factor.matrix
            elif kernel.domain == "coordinates" and not getattr(kernel, "anisotropic", False):
                bits = (np.arange(1 << (30 - DROPPED), dtype=np.int32) * 2 + 1) << (DROPPED - 1)
                lags = np.sqrt(bits.view(np.float32).clip(1e-20), dtype=float) * axis.extent
                tables[factor] = kernel.evaluate(kernel.displaced(lags[None]), factor.values)
        return {f: (t * (np.abs(t) > 1e-8)).astype(np.float32) for f, t in tables.items()}

    @cached_property
    def variances(self) -> Array:
        return self(*[np.arange(self.size)] * 2)

    def distinct(self) -> tuple[Array, Array]:
        """The first of each set of cells that are one variable, and each cell's set."""
        columns: list[Array] = []
        for _, axes, multiplier in self._terms:
            own = [row for axis in axes for row in axis.coordinates]
            columns += own if multiplier is None else [multiplier, *(own * (multiplier != 0))]
        return distinct((np.unique(own, return_inverse=True)[1] for own in columns), self.size)

    def embeddings(self, first: int = 0) -> list[Array]:
        """Coordinates in which a cell's nearest are likely to inform it, for the terms that the
        cells from `first` on have."""
        found: dict[tuple[Any, ...], Array] = {}
        for _, axes, multiplier in self._terms:
            if multiplier is None or multiplier[first:].any():
                found |= dict(_embeddings(axes))
        return list(found.values()) or [self._coordinates[0].T]


class _RoughColumns:
    """Covariances within each row of `cells`, in multiples of `unit`, to about three digits."""

    def __init__(self, terms: Any, tables: dict[Factor, Array], cells: Array, unit: float) -> None:
        self._terms, self._tables, self._cells, self._unit = terms, tables, cells, unit
        self._every, self._places = np.arange(len(cells)), dict[int, Array]()
        for axis in (axis for _, axes, _ in terms for axis in axes if axis.factor in tables):
            if axis.tabulated:
                self._places[id(axis)] = axis.point[cells]
            elif id(axis.coordinates) not in self._places:
                steps = axis.coordinates[:, cells] - axis.coordinates[:, cells[:, -1:]]
                self._places[id(axis.coordinates)] = (steps / axis.extent).astype(np.float32, "C")

    def __call__(self, position: Array) -> Array:
        bits: dict[int, Array] = {}
        pivot, total = self._cells[self._every, position, None], np.zeros(self._cells.shape, "f")
        for field, axes, multiplier in self._terms:
            product: Any = field.variance / self._unit
            for axis in axes:
                if (table := self._tables.get(axis.factor)) is None:
                    product = product * _entries(axis, pivot, self._cells, {}, False)[0]
                    continue
                if axis.tabulated:
                    own = self._places[id(axis)]
                    at = own + own[self._every, position, None] * axis.factor.size
                elif (at := bits.get(key := id(axis.coordinates))) is None:
                    steps = self._places[key] - self._places[key][:, self._every, position, None]
                    squares = np.square(steps, out=steps).sum(axis=0)
                    at = bits[key] = (squares.view(np.int32) >> DROPPED).astype(np.intp)
                product = product * table.take(at, mode="clip")
            total += (
                product
                if multiplier is None
                else product * multiplier[pivot] * multiplier[self._cells]
            )
        return total


def _entries(
    axis: CellAxis, i: Array, j: Array, steps: dict[int, Array], slopes: bool
) -> tuple[Array, dict[int, Array]]:
    """`steps` keeps the differences of coordinates for other terms."""
    factor, named = axis.factor, axis.slots.items() if slopes else ()
    if axis.tabulated:
        at = axis.point[i] * factor.size + axis.point[j]
        return factor.matrix.take(at), {slot: factor.derivative(n).take(at) for n, slot in named}
    own, kernel = axis.coordinates, factor.kernel
    if id(own) not in steps:
        steps[id(own)] = own.take(i, axis=1) - own.take(j, axis=1)
    geometry = kernel.displaced(steps[id(own)])
    entries = kernel.evaluate(geometry, factor.values)
    return entries, {k: kernel.derivative(geometry, factor.values, n, entries) for n, k in named}


def _embeddings(axes: Sequence[CellAxis]) -> Iterator[tuple[tuple[Any, ...], Array]]:
    """Each with a key that is the same for two terms if they agree on it."""
    widest, *others = sorted(axes, key=lambda axis: (-len(axis.coordinates), -np.ptp(axis.point)))
    main, rest = _scaled(widest), [_scaled(axis) for axis in others]
    yield (id(widest.coordinates), getattr(widest.factor.kernel, "anisotropic", False)), main
    for share in SHRUNK[1:] if others else ():
        if share == 1 or max(np.ptp(own) for own in rest) < APART:
            key = share, *(id(axis.coordinates) for axis in axes)
            yield key, np.hstack([main, *(share * own for own in rest)])


def _scaled(axis: CellAxis) -> Array:
    """The cells' points, stretched so that the correlation halves over a distance of 1."""
    factor, points = axis.factor, axis.coordinates.T
    kernel, size = factor.kernel, axis.extent
    if kernel.domain not in ("coordinates", "time") or kernel.independent:
        return points * APART
    if not factor.pairwise:
        return points * (3 / size)
    unit = np.eye(points.shape[1])
    lags = np.geomspace(1e-7 * size, 1e3 * size, 300)
    if kernel.domain == "time" and (gaps := np.diff(np.unique(factor.points))).size:
        lags = np.ceil(lags / gaps.min()) * gaps.min()  # a negative correlation needs whole steps
    steps = np.moveaxis(unit[:, None] + unit, 2, 0)[..., None] * lags / (1 + unit[..., None])
    decay = -np.log2(np.abs(kernel.evaluate(kernel.displaced(steps), factor.values)) + 1e-3)
    # The metric's quadratic form along each coordinate, and along the sum of each two.
    at = np.where(decay.max(axis=2) >= 1, (decay >= 1).argmax(axis=2), -1)
    form = (np.take_along_axis(decay, at[..., None], 2)[..., 0].clip(1e-3) / lags[at]) ** 2
    along = form.diagonal()
    across = (form - along - along[:, None]) / 2
    limit = 0.99 * np.sqrt(np.outer(along, along)) / max(len(unit) - 1, 1)
    return points @ np.linalg.cholesky(np.where(unit, form, across.clip(-limit, limit)))
