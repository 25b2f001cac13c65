"""The law of a new observation at many rows, from simulations at far fewer.

It depends on a row only through the mean and the standard deviation of eta, and the trials. So its
quantile function is simulated on a lattice of those two, and interpolated. Counts are first spread
evenly up to the next whole number, which makes their quantiles continuous (Machado and Santos
Silva 2005), and a mass at zero is interpolated apart.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array, Rng
from kronfit.spacetime.families import Family
from kronfit.spacetime.families.linked import UNITLESS
from kronfit.spacetime.fields.targets import grouped

SPACING = 0.1  # of the lattice, in sizeable changes of eta
CELLS_AT_ONCE = 400
_CORNERS = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]])
#: From a mean, a standard deviation and the trials for each node, its draws as a column.
Simulator = Callable[[Array, Array, Array | None], Array]


class Lattice(NamedTuple):
    """`cells` are the lower corners that are in use: the trials, if they are `counted`, and then
    two whole numbers of steps."""

    family: Family
    counted: bool
    step: float
    cells: Array
    cell: Array
    #: Each row's weight on each corner of its cell.
    weights: Array

    @classmethod
    def of(
        cls, family: Family, unit: float, mean: Array, sd: Array, trials: Array | None
    ) -> "Lattice | None":
        """None if it would save nothing, or if the quantiles may not be smooth in eta."""
        location = family.link == "identity" and np.isinf(family.edges).all()
        if not (location or family.link in UNITLESS) or not np.isfinite(mean + sd).all():
            return None
        step = SPACING * (unit if location else 1.0)
        (m, s), (across, up) = np.divmod(np.array([mean, sd]) / step, 1)
        keys = np.c_[0 * m if trials is None else trials, m, s]
        cells, cell = np.unique(keys, axis=0, return_inverse=True)
        if 2 * len(np.unique(np.concatenate(cells[:, None] + _CORNERS), axis=0)) > len(mean):
            return None
        weights = np.array([a * b for a in (1 - across, across) for b in (1 - up, up)])
        return cls(family, trials is not None, step, cells, cell.ravel(), weights)

    def summarise(
        self,
        simulate: Simulator,
        present: Array,
        tails: Sequence[float],
        threshold: float,
        rng: Rng,
    ) -> Array:
        """The standard deviation, the quantiles and the exceedance of the response times an
        independent 0 or 1, which is 1 with the probability `present`."""
        result, batch = np.empty((len(tails) + 2, len(self.cell))), self.cell // CELLS_AT_ONCE
        for k, rows in enumerate(grouped(batch, batch.max() + 1)):
            corners = self.cells[k * CELLS_AT_ONCE : (k + 1) * CELLS_AT_ONCE, None] + _CORNERS
            nodes, node = np.unique(np.concatenate(corners), axis=0, return_inverse=True)
            trials = nodes[:, 0] if self.counted else None
            draws = simulate(nodes[:, 1] * self.step, nodes[:, 2] * self.step, trials).T
            node = node.reshape(-1, 4)[self.cell[rows] % CELLS_AT_ONCE].T
            law = _Interpolated(self.family, draws, node, self.weights[:, rows], present[rows], rng)
            result[:, rows] = law.sd, *map(law.quantile, tails), law.above(threshold)
        return result


class _Interpolated:
    def __init__(
        self, family: Family, draws: Array, node: Array, weights: Array, present: Array, rng: Rng
    ) -> None:
        self._node, self._weights, self._discrete = node, weights, family.discrete
        self._positive = bool(draws.min() >= 0) and family.link in UNITLESS
        mean, variance = (self._between(m[node]) for m in (draws.mean(axis=1), draws.var(axis=1)))
        self.sd = np.sqrt(present * (variance + (1 - present) * mean**2))
        self._sorted = np.sort(draws + rng.random(draws.shape) if family.discrete else draws)
        self._zeros = np.count_nonzero(self._sorted == 0, axis=1)[node]
        self._nonzero = present * (1 - np.einsum("cn,cn->n", weights, self._zeros) / draws.shape[1])

    def _between(self, corners: Array) -> Array:
        """Positive values grow about as fast as exp(eta), so their logarithms are interpolated."""
        plain = np.einsum("cn,cn->n", self._weights, corners)
        if not self._positive:
            return plain
        logs = np.einsum("cn,cn->n", self._weights, np.log(np.maximum(corners, 1e-300)))
        return np.where(corners.min(axis=0) > 0, np.exp(logs), plain)

    def quantile(self, level: Array | float) -> Array:
        count, share = self._sorted.shape[1], 1 - (1 - level) / np.maximum(self._nonzero, 1e-300)
        ranks = self._zeros + np.maximum(share, 0) * (count - self._zeros)
        value = self._between(self._sorted[self._node, np.minimum(ranks.astype(int), count - 1)])
        return np.where(share > 0, np.floor(value) if self._discrete else value, 0.0)

    def above(self, threshold: float) -> Array:
        """By bisection on the level."""
        level = np.full(self._node.shape[1], 0.5)
        for step in 0.5 ** np.arange(2, 15):
            level += np.where(self.quantile(level) > threshold, -step, step)
        return np.round((1 - level) * 4096) / 4096
