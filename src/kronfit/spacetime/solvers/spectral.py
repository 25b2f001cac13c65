"""Exact by eigenvectors, where the weights of the cells are a product over the axes.

That covers Gaussian data on a complete grid, and any family on a single Markov axis. It is the
Kronecker method of Saatçi (2011), but a Markov axis stays tridiagonal and is not decomposed.
"""

from collections.abc import Sequence

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import outer
from kronfit.spacetime.fields.grid import Grid
from kronfit.spacetime.fields.targets import Target, blocks, prior_variance
from kronfit.spacetime.solvers.base import PLAIN, Cost, Posterior, Solver, Stopping, Sweep, seconds
from kronfit.spacetime.solvers.modes import Modes, margins


def product_scales(grid: Grid, weights: Array | None) -> list[Array] | None:
    """The section's scales, if the cells' weights will always be a product.

    `weights` are the rows' weights up to a constant, or None if they change during the fit.
    """
    if grid.section == 1:
        return [np.ones(1)] * (len(grid.shape) - 1)
    if weights is None or not grid.direct or grid.size > grid.rows:
        return None
    cells = grid.projection.squared.scatter(weights[None]).reshape(grid.shape)
    parts = margins(cells)
    if cells.min() <= 0 or np.abs(outer(parts) / cells - 1).max() > 1e-12:
        return None
    return [np.sqrt(part) for part in parts[1:]]


class Spectral(Solver):
    name = "spectral"

    def __init__(self, grid: Grid, scales: Sequence[Array]) -> None:
        self.grids, self.scales, self.order = [grid], scales, max(grid.shape[1:], default=1)

    @staticmethod
    def cost(grid: Grid, scales: Sequence[Array], columns: float) -> Cost:
        sizes = np.array(grid.shape[1:], dtype=float)
        flops = 16 * (sizes**3).sum() + 4 * (columns + 2) * grid.size * sizes.sum()
        time = seconds(flops, (40 + 20 * columns) * grid.size + 100 * (sizes**2).sum(), 500)
        return Cost(time, 8 * (9 * (sizes**2).sum() + 16 * grid.size))

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        grid = self.grids[0]
        by_time = (
            grid.projection.squared.scatter(weights[None]).reshape(grid.times, -1).mean(axis=1)
        )
        return SpectralPosterior(Modes(grid.at(theta), by_time, self.scales), weights)


class SpectralPosterior(Posterior):
    def __init__(self, modes: Modes, weights: Array) -> None:
        self.fields, self.weights, self._modes = [modes.field], weights, modes
        self._projection = modes.field.grid.projection

    def logdet(self) -> float:
        return self._modes.logdet

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        result = np.empty_like(block)
        for part in blocks(len(block), self._projection.size):
            whitened = self._modes.whiten(self._projection.scatter(block[part]))
            result[part] = self._projection.gather(self._modes.colour(whitened))
        return result

    def sweep(self, parameters: int) -> Sweep:
        gradient = np.zeros(parameters)
        self._modes.add_gradient(gradient)
        return Sweep(self._projection.squared.gather(self._modes.variances()[None])[0], gradient)

    def variance_at(self, targets: Sequence[Target]) -> Array:
        prior, posterior = self._modes.read(targets[0])
        return prior_variance(self.fields[0], targets[0]) - prior + posterior
