"""Interactions in which some combinations of levels, or cells, have no rows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from kronfit.arrays import Array

# One column of X is a product: for each factor's key, a level's code or a column of its values.
Recipe = tuple[tuple[str, int], ...]


class Crossing:
    """The cells of some categories. `filled` and `empty` hold one row of codes for each cell."""

    def __init__(self, sizes: Mapping[str, int], codes: Mapping[str, Array]) -> None:
        self.keys, self._shape = tuple(sizes), tuple(sizes.values())
        self._seen = np.bincount(self._numbers(codes), minlength=math.prod(self._shape)) > 0
        self.filled = np.argwhere(self._seen.reshape(self._shape))
        self.empty = np.argwhere(~self._seen.reshape(self._shape))

    def _numbers(self, codes: Mapping[str, Array]) -> Array:
        return np.asarray(np.ravel_multi_index([codes[key] for key in self.keys], self._shape))

    def hold(self, codes: Mapping[str, Array]) -> Array:
        """Which of some rows are in a filled cell."""
        return self._seen[self._numbers(codes)]


def aliased(
    cells: Crossing,
    terms: Sequence[tuple[str, ...]],
    columns: Sequence[tuple[int, Recipe]],
    categories: set[str],
) -> set[int]:
    """The columns of interactions that repeat earlier columns because some cells are empty.

    The cells are those of the last of `terms`, and each column comes with its term's position.
    Only the pattern of cells is used, never a covariate's values, and a main effect is never
    left out. So true collinearity remains, and is refused later.
    """
    own, codes = set(cells.keys), dict(zip(cells.keys, cells.filled.T, strict=True))
    covariates = set(terms[-1]) - categories
    # Each column of a spline basis has its own set of coefficients.
    spans: dict[Recipe, _Span] = defaultdict(lambda: _Span(len(cells.filled)))
    lost, outer = set(), set()
    for j, (number, recipe) in enumerate(columns):
        if number >= len(terms) or set(terms[number]) - categories != covariates:
            continue
        keys = set(terms[number]) & categories
        slope = tuple(sorted(pick for pick in recipe if pick[0] in covariates))
        if keys <= own:
            column = np.ones(len(cells.filled))
            for key, code in recipe:
                column *= codes[key] == code if key in own else 1
            if not spans[slope].add(column) and len(keys) > 1:
                lost.add(j)
        elif (number, slope) not in outer:  # a term with other categories spans those it shares
            outer.add((number, slope))
            shared = cells.filled[:, [key in keys for key in cells.keys]]
            for cell in np.unique(shared, axis=0):
                spans[slope].add((shared == cell).all(axis=1).astype(float))
    return lost


class _Span:
    """An orthonormal basis that grows by Gram-Schmidt."""

    def __init__(self, size: int) -> None:
        self.basis, self.rank = np.zeros((size, size)), 0

    def add(self, column: Array) -> bool:
        """Whether a column of zeros and ones lay outside the span."""
        if not column.any():
            return False
        basis = self.basis[: self.rank]
        for _ in range(2):  # the second pass removes the rounding of the first
            column = column - (basis @ column) @ basis
        if (length := np.linalg.norm(column)) < 1e-8:
            return False
        self.basis[self.rank] = column / length
        self.rank += 1
        return True
