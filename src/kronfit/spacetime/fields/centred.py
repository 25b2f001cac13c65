"""A term that sums to zero, as one that does not, plus one small term and less another."""

from collections.abc import Sequence

from kronfit.kernels.base import Kernel
from kronfit.spacetime.fields.grid import Dimension, Grid


def markov_parts(grid: Grid) -> list[Grid]:
    """The three terms of a centred walk; or none, if no axis has one."""
    centred = [d for d in grid.dimensions if d.factor.kernel.markov_parts()]
    if not centred:
        return []
    axis = max(centred, key=lambda d: d.factor.size)
    return _with_each(grid, axis, axis.factor.kernel.markov_parts(), axis.source)


def sparse_parts(grid: Grid) -> tuple[list[Grid], list[Grid]]:
    """The terms to add and to take away, so that the largest axis has a sparse precision."""
    axis = max(grid.dimensions, key=lambda d: (d.factor.kernel.domain == "areas", d.factor.size))
    added, taken = axis.factor.kernel.sparse_parts()
    return _with_each(grid, axis, added) or [grid], _with_each(grid, axis, taken)


def _with_each(
    grid: Grid, axis: Dimension, kernels: Sequence[Kernel], lead: int | None = None
) -> list[Grid]:
    """The grid with each of the kernels along that axis. They share its parameters."""
    parts, place = [], (axis.index, axis.slots, axis.source)
    for kernel in kernels:
        own = Dimension.of(kernel, axis.factor.points, axis.factor.values, *place)
        dimensions = [own if d is axis else d for d in grid.dimensions]
        parts.append(Grid(dimensions, grid.multiplier, grid.slot, lead))
    return parts
