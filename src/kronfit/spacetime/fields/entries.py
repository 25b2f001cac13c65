"""A term's covariance between some of the fitted rows, entry by entry."""

from functools import reduce
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels.factor import Factor
from kronfit.linalg.panels import Panels, Span, panel_spans, upper_part
from kronfit.spacetime.fields.grid import Field, Grid


def correlated_until(grid: Grid, rows: Array) -> Array:
    """For each of the rows, the position from which all the others are independent of it."""
    ends = np.full(len(rows), len(rows))
    for d in grid.dimensions:
        if d.factor.kernel.independent and d.loadings is None:
            last = np.zeros(d.factor.size, int)
            np.maximum.at(last, d.index[rows], np.arange(len(rows)))
            ends = np.minimum(ends, last[d.index[rows]] + 1)
    return ends


class Entries:
    """A factor's own matrix is formed only if that is smaller than the entries that are needed."""

    def __init__(self, grid: Grid, rows: Array) -> None:
        self._grid, self._rows = grid, rows
        self._spans = panel_spans(correlated_until(grid, rows))
        self._geometry: dict[tuple[int, int], Any] = {}
        self._count = sum((r.stop - r.start) * (c.stop - c.start) for r, c in self._spans)
        self._last: tuple[tuple[Factor, ...], dict[int, Panels]] = (), {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_geometry": {}, "_last": ((), {})}

    def at(self, field: Field) -> dict[int, Panels]:
        """At a variance of 1: the covariance under the variance's slot, and its derivatives."""
        last = self._last
        if last[0] != field.factors:
            panels = [self._panel(field, span) for span in self._spans]
            found = {k: Panels(self._spans, [own[k] for own in panels]) for k in self._grid.slots}
            last = self._last = field.factors, found
        return last[1]

    def _panel(self, field: Field, span: Span) -> dict[int, Array]:
        grid, (left, right) = self._grid, (self._rows[own] for own in span)
        axes = [j for j, d in enumerate(grid.dimensions) if d.source is not None]
        matrices, slopes = zip(*(self._axis(field, j, span) for j in axes), strict=True)
        if grid.multiplier is not None:
            matrices = (*matrices, np.outer(grid.multiplier[left], grid.multiplier[right]))
        found = {
            slot: reduce(np.multiply, (*matrices[:j], slope, *matrices[j + 1 :]))
            for j, own in enumerate(slopes)
            for slot, slope in own.items()
        }
        found[grid.slot] = reduce(np.multiply, matrices)
        return {slot: upper_part(np.require(m, float, ["C", "O"])) for slot, m in found.items()}

    def _axis(self, field: Field, axis: int, span: Span) -> tuple[Array, dict[int, Array]]:
        """One factor's entries, and their derivatives by slot."""
        d, factor = self._grid.dimensions[axis], field.factors[axis]
        left, right = (self._rows[own] for own in span)
        if d.loadings is not None or not factor.trusted or factor.size**2 <= self._count:

            def picked(matrix: Array) -> Array:
                return d.at_rows(d.at_rows(matrix.T, left).T, right)

            slopes = {slot: picked(factor.derivative(name)) for name, slot in d.slots.items()}
            return picked(factor.matrix), slopes
        kernel, key = factor.kernel, (axis, span[0].start)
        if key not in self._geometry:
            points = (factor.points[d.index[own]] for own in (left, right))
            self._geometry[key] = kernel.geometry(*points)
        geometry = self._geometry[key]
        matrix = kernel.evaluate(geometry, factor.values)
        return matrix, {
            slot: kernel.derivative(geometry, factor.values, name, matrix)
            for name, slot in d.slots.items()
        }
