"""Changes of variable x = R z under which the posterior precision of the terms is near I.

It is M = R'(K^-1 + A'W A) R. Vectors z are flat, and x is a list with one array for each term.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.solvers.modes import Modes


class Whitening:
    """Each term by its exact posterior under product weights D: M = I + R'(A'W A - D) R."""

    def __init__(self, modes: Sequence[Modes], weights: Array, dtype: Any) -> None:
        self.modes, self._weights = modes, weights
        self.projections = [m.field.grid.projection for m in modes]
        self.logdet = sum(m.logdet for m in modes)
        self._ends = np.cumsum([p.size for p in self.projections])[:-1]
        self._fitted = [m.weights() for m in modes]
        #: A'W A - D in both precisions, if it is diagonal.
        self._excess: dict[Any, Array] = {}
        if len(modes) == 1 and len(self.projections[0].index) == 1:
            cells = self.projections[0].squared.scatter(weights[None])
            excess = cells.reshape(self._fitted[0].shape) - self._fitted[0]
            self._excess = {np.dtype(t): excess.astype(t) for t in (float, dtype)}

    def split(self, z: Array) -> Iterator[tuple[Modes, Array]]:
        return zip(self.modes, np.split(z, self._ends, axis=1), strict=True)

    def colour(self, z: Array) -> list[Array]:
        return [m.colour(part) for m, part in self.split(z)]

    def whiten(self, cells: Sequence[Array]) -> Array:
        """R' times the vectors, which it may overwrite."""
        return join([m.whiten(part) for m, part in zip(self.modes, cells, strict=True)])

    def uncolour(self, cells: Sequence[Array]) -> Array:
        return join([m.uncolour(part) for m, part in zip(self.modes, cells, strict=True)])

    def duals(self, z: Array) -> list[Array]:
        """K^-1 R z."""
        return [m.dual(part) for m, part in self.split(z)]

    def rows(self, cells: Sequence[Array]) -> Array:
        return reduce(np.add, (p.gather(x) for p, x in zip(self.projections, cells, strict=True)))

    def _weigh(self, cells: Sequence[Array]) -> list[Array]:
        """(A'W A - D) times the vectors."""
        if self._excess:
            return [cells[0] * self._excess[cells[0].dtype]]
        rows = self.rows(cells) * self._weights
        return [
            (p.scatter(rows).reshape(x.shape) - fitted * x).astype(x.dtype, copy=False)
            for p, fitted, x in zip(self.projections, self._fitted, cells, strict=True)
        ]

    def apply(self, z: Array) -> Array:
        """M z."""
        result = self.whiten(self._weigh(self.colour(z)))
        result += z
        return result

    @cached_property
    def _variances(self) -> list[Array]:
        return [m.variances() for m in self.modes]

    @cached_property
    def lowest(self) -> float:
        """Roughly M's least eigenvalue: that of a missing cell which D takes as observed."""
        leverage = max((d * v).max() for d, v in zip(self._fitted, self._variances, strict=True))
        return float(np.clip(2 * (1 - leverage), 1e-3, 1.0))

    def mean_excess(self) -> float | None:
        """The trace of M - I, if it is known."""
        return inner(self._variances[0], self._excess[np.dtype(float)]) if self._excess else None

    def _on_rows(self, squares: Sequence[Array]) -> Array:
        """From each term's variances under D, a stand-in for those of the rows."""
        pairs = zip(self.projections, squares, strict=True)
        return np.sum([p.squared.gather(own[None])[0] for p, own in pairs], axis=0)

    def control(self, z: Array, coloured: Sequence[Array]) -> Array:
        """Summed over the probes: a variable near the squares of the rows of R z, less its mean."""
        pairs = zip(coloured, self._variances, strict=True)
        return self._on_rows([np.einsum("kts,kts->ts", x, x) - len(z) * v for x, v in pairs])

    def gradient_pairs(self, z: Array, solved: Array) -> Iterator[tuple[Field, Array, Array]]:
        """Vectors whose forms in dK add up to what D misses of the trace of K^-1 V K^-1 dK."""
        fields = (m.field for m in self.modes)
        return zip(fields, self.duals(solved - z), self.duals(z), strict=True)


def join(parts: Sequence[Array]) -> Array:
    flat = [part.reshape(len(part), -1) for part in parts]
    return flat[0] if len(flat) == 1 else np.hstack(flat)
