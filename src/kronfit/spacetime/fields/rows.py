"""The arrays that a data frame becomes. Nothing below the design step sees anything else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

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

    def silenced(self, rows: int) -> "TermRows":
        """So many rows, to which the term adds nothing."""
        index = (np.zeros(rows, int),) * len(self.index)
        return TermRows(tuple(points[:1] for points in self.points), index, np.zeros(rows))


@dataclass(frozen=True, eq=False)
class Rows:
    """`kept` gives each row's position in the user's table. New data may have no `y`.

    `others` has the design matrices for the family's parameters, by name.
    """

    X: Array
    offset: Array
    terms: tuple[TermRows, ...]
    kept: Array
    y: Array | None = None
    trials: Array | None = None
    weights: Array | None = None
    others: Mapping[str, Array] = field(default_factory=dict)

    def take(self, rows: Array) -> "Rows":
        """Some of the rows. The terms keep all their points."""

        def pick(values: Array | None) -> Any:
            return None if values is None else values[rows]

        terms = tuple(
            TermRows(term.points, tuple(map(pick, term.index)), pick(term.multiplier))
            for term in self.terms
        )
        kept, y, trials, weights = map(pick, (self.kept, self.y, self.trials, self.weights))
        others = {name: matrix[rows] for name, matrix in self.others.items()}
        return Rows(self.X[rows], self.offset[rows], terms, kept, y, trials, weights, others)
