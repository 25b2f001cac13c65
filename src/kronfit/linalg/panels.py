"""A symmetric matrix held as U + U', where U is upper triangular and cut into panels of rows.

A panel stays in the processor's cache while it is worked on, and ends where its rows' nonzeros do.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul

HEIGHT = 48
Span = tuple[slice, slice]


def panel_spans(ends: Array) -> list[Span]:
    """The rows and columns of each panel, if row i is zero from column `ends[i]` on."""
    rows = [slice(start, min(start + HEIGHT, len(ends))) for start in range(0, len(ends), HEIGHT)]
    return [(own, slice(own.start, int(ends[own].max()))) for own in rows]


@cache
def _halves(height: int) -> Array:
    return np.triu(np.ones((height, height))) - np.eye(height) / 2


def upper_part(panel: Array) -> Array:
    """U's part of a panel of the symmetric matrix, which is overwritten."""
    panel[:, : len(panel)] *= _halves(len(panel))
    return panel


@dataclass(frozen=True)
class Panels:
    spans: list[Span]
    parts: list[Array]

    def diagonal(self) -> Array:
        return 2 * np.concatenate([part.diagonal() for part in self.parts])

    def times(self, block: Array) -> Array:
        """The matrix times each row of `block`."""
        result = np.zeros_like(block)
        for (rows, columns), part in zip(self.spans, self.parts, strict=True):
            result[:, rows] += matmul(block[:, columns], part.T)
            result[:, columns] += matmul(block[:, rows], part)
        return result

    def add_to(self, upper: Array, scale: float) -> None:
        """Add a multiple of U."""
        for span, part in zip(self.spans, self.parts, strict=True):
            upper[span] += np.multiply(part, scale, dtype=upper.dtype)

    def product_diagonal(self, upper: Array) -> Array:
        """The diagonal of its product with the symmetric matrix that has this upper triangle."""
        result = np.zeros(len(upper))
        for (rows, columns), part in zip(self.spans, self.parts, strict=True):
            product = upper[rows, columns] * part
            result[rows] += matmul(np.ones((1, part.shape[1])), product.T)[0]
            result[columns] += matmul(np.ones((1, len(part))), product)[0]
        return result
