"""The arrays that a data frame becomes. Nothing below the design step sees anything else."""

from dataclasses import dataclass

from kronfit.arrays import Array


@dataclass(frozen=True)
class TermRows:
    """Where each row falls in one random term.

    For factor j, `points[j]` holds distinct points, one a row, as floats in ascending order, and
    `index[j]` gives each data row's point. Labels are coded 0, 1, ...
    """

    points: tuple[Array, ...]
    index: tuple[Array, ...]
    multiplier: Array | None = None


@dataclass(frozen=True)
class Rows:
    """`kept` gives each row's position in the user's table. New data may have no `y`."""

    X: Array
    offset: Array
    terms: tuple[TermRows, ...]
    kept: Array
    y: Array | None = None
    trials: Array | None = None
    weights: Array | None = None
