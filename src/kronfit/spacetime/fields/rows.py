"""The arrays that a data frame becomes. Nothing below the design step sees anything else."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True, eq=False)
class Rows:
    """`kept` gives each row's position in the user's table. New data may have no `y`."""

    X: Array
    offset: Array
    terms: tuple[TermRows, ...]
    kept: Array
    y: Array | None = None
    trials: Array | None = None
    weights: Array | None = None

    def take(self, rows: Array) -> "Rows":
        """Some of the rows. The terms keep all their points."""

        def pick(values: Array | None) -> Any:
            return None if values is None else values[rows]

        terms = tuple(
            TermRows(term.points, tuple(map(pick, term.index)), pick(term.multiplier))
            for term in self.terms
        )
        rest = map(pick, (self.kept, self.y, self.trials, self.weights))
        return Rows(self.X[rows], self.offset[rows], terms, *rest)
