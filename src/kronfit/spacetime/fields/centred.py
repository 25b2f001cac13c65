"""A term with a centred walk, as one with a Markov walk, plus one small term and less another."""

from kronfit.spacetime.fields.grid import Dimension, Grid


def markov_parts(grid: Grid) -> list[Grid]:
    """The three terms, which share the grid's parameters; or none, if no axis is centred."""
    centred = [d for d in grid.dimensions if d.factor.kernel.markov_parts()]
    if not centred:
        return []
    axis, parts = max(centred, key=lambda d: d.factor.size), []
    for kernel in axis.factor.kernel.markov_parts():
        own = Dimension.of(kernel, axis.factor.points, {}, axis.index, {}, axis.source)
        dimensions = [own if d is axis else d for d in grid.dimensions]
        parts.append(Grid(dimensions, grid.multiplier, grid.slot, axis.source))
    return parts
