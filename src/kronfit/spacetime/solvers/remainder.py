"""The variance that knots lose, given back to each row as independent noise d.

The solver beneath sees the weights W / (1 + d W), and G is the same for both.
"""

from collections.abc import Sequence

import numpy as np

from kronfit.arrays import Array
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.solvers.base import PLAIN, Posterior, Solver, Stopping, Sweep, Wrapped


def lost_variance(field: Field) -> dict[int, Array]:
    """The derivatives of d by slot. The one in the variance, times the variance, is d."""
    grid = field.grid
    total = np.ones(grid.rows) if grid.multiplier is None else grid.multiplier**2
    slopes: dict[int, Array] = {}
    for factor, d in zip(field.factors, grid.dimensions, strict=True):
        if d.loadings is None and factor.kernel.stationary:
            continue
        part = d.diagonal(factor.matrix)
        own = {slot: d.diagonal(factor.derivative(name)) for name, slot in d.slots.items()}
        if factor.approximate:
            part = np.maximum(1 - part, 0.0)
            own = {slot: -slope * (part > 0) for slot, slope in own.items()}
        slopes = {k: v * part for k, v in slopes.items()} | {k: v * total for k, v in own.items()}
        total = total * part
    return {slot: field.variance * slope for slot, slope in slopes.items()} | {grid.slot: total}


class WithRemainder(Solver):
    def __init__(self, main: Solver, grids: Sequence[Grid]) -> None:
        self.main, self.grids, self.can_be_rough = main, grids, main.can_be_rough
        self.name, self.exact, self.order = main.name, main.exact, main.order

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        knotted = [grid for grid in self.grids if grid.approximate]
        slopes = {k: v for grid in knotted for k, v in lost_variance(grid.at(theta)).items()}
        noise = np.sum([theta[grid.slot] * slopes[grid.slot] for grid in knotted], axis=0)
        if (noise * weights <= -1).any():
            raise np.linalg.LinAlgError("the posterior precision is not positive definite")
        base = self.main.condition(theta, weights / (1 + noise * weights), rough)
        return RemainderPosterior(base, weights, noise, slopes)


class RemainderPosterior(Wrapped):
    def __init__(
        self, base: Posterior, weights: Array, noise: Array, slopes: dict[int, Array]
    ) -> None:
        super().__init__(base, weights, float(np.log1p(noise * weights).sum()))
        self._noise, self._slopes, self._kept = noise, slopes, 1 / (1 + noise * weights)

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        return self._kept * (self._noise * block + self.base.solve(self._kept * block, stopping))

    def sweep(self, parameters: int) -> Sweep:
        variances, gradient = self.base.sweep(parameters)
        diagonal = self.base.weights * (1 - self.base.weights * variances)
        for slot, slope in self._slopes.items():
            gradient[slot] += (diagonal * slope).sum()
        return Sweep(self._kept * (self._noise + self._kept * variances), gradient)

    def derivatives(self, vector: Array) -> dict[int, Array]:
        slopes = self.base.derivatives(vector)
        return {k: slope + self._slopes.get(k, 0.0) * vector for k, slope in slopes.items()}

    def quadratics(self, block: Array, parameters: int) -> Array:
        sums, squares = self.base.quadratics(block, parameters), (block**2).sum(axis=0)
        for slot, slope in self._slopes.items():
            sums[slot] += (squares * slope).sum()
        return sums
