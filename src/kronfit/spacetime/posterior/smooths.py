"""The coefficients of smooths, which a mean response takes as estimates, like the fixed effects.

The mean averages over the random terms, and so grows as exp(v / 2) under the log link. Where a
curve falls away into zeros, or runs past the data, its variance is huge and its posterior far from
normal. So v is the variance given the smooths, and their own uncertainty only widens the intervals.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import eigh, matmul
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.fields.targets import cross_grid
from kronfit.spacetime.solvers.base import Posterior


def columns_of(model: Model, k: int, theta: Array) -> Array:
    """Z for term k, one column in each row, such that its coefficients are standard normal."""
    grid = model.grids[k]
    return grid.projection.matrix.T.toarray("C") * np.sqrt(theta[grid.slot])


class Smooths:
    """An effect is what an independent unit error of the coefficients does to eta.

    At new rows the effects are those of the basis there, less K* times the `vectors`.
    """

    def __init__(self, model: Model, theta: Array, posterior: Posterior) -> None:
        own = [k for k, term in enumerate(model.design.terms) if term.smooth]
        self._slots = [model.grids[k].slot for k in own]
        Z = np.vstack([np.zeros((0, model.n)), *(columns_of(model, k, theta) for k in own)])
        self._whitener, self._left = np.zeros((0, 0)), Z
        if own:
            left = Z - posterior.solve(Z * posterior.weights)
            variances, directions = eigh(np.eye(len(Z)) - matmul(left * posterior.weights, Z.T))
            self._whitener = directions.T / np.sqrt(np.maximum(variances, 1e-14))[:, None]
            self._left = matmul(self._whitener, left)
        self._basis, self.vectors = matmul(self._whitener, Z), self._left * posterior.weights

    @property
    def variances(self) -> Array:
        """What they add at the fitted rows."""
        return np.einsum("kn,kn->n", self._left, self._left)

    def moves(self, dual: Array) -> Array:
        """The errors that go with a change of K `dual` in eta."""
        return self._basis @ dual

    def basis(self, fields: Sequence[Any], targets: Sequence[Any]) -> Array | float:
        pairs = {f.grid.slots[0]: (f, t) for f, t in zip(fields, targets, strict=True)}
        parts = [cross_grid(*pairs[k]) / np.sqrt(pairs[k][0].variance) for k in self._slots]
        return matmul(self._whitener, np.hstack(parts).T) if parts else 0.0
