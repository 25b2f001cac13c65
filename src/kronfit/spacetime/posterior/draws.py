"""Joint draws of eta, from the prior and from the posterior.

A posterior draw is a prior draw less its own kriged estimate (Matheron's rule: Wilson et al.
2020), so it costs one solve, and no covariance of the rows is formed.
"""

import math

import numpy as np

from kronfit.arrays import Array, Rng
from kronfit.limits import require_memory
from kronfit.linalg.blas import matmul, threads_for, transposed
from kronfit.linalg.krylov import inverse_root
from kronfit.linalg.symmetric import root
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.fields.kriging import NeighbourTarget
from kronfit.spacetime.fields.neighbours import SummedField
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import Target, blocks
from kronfit.spacetime.posterior.latent import Latent, Moments
from kronfit.spacetime.solvers.base import Posterior
from kronfit.spacetime.solvers.choose import Job
from kronfit.spacetime.solvers.remainder import lost_variance


class FieldSampler:
    """Draws of one field at the fitted rows and, jointly, at a target's."""

    def __init__(self, field: Field, target: Target | None) -> None:
        grid = field.grid
        if target is None:
            none = np.zeros(0, int)
            target = Target(
                tuple(f.points[none] for f in field.factors), (none,) * len(grid.shape), np.zeros(0)
            )
        self._field, self._target = field, target
        roots = [f.sampler(points) for f, points in zip(field.factors, target.points, strict=True)]
        positions, self._ranks, self._colours = zip(*roots, strict=True)
        self._index = [p[index] for p, index in zip(positions, target.index, strict=True)]
        self.size = math.prod(n + len(p) for n, p in zip(grid.shape, target.points, strict=True))
        self._root: Array | None = None
        rows = grid.rows + len(target)
        if grid.direct and self.size > 50 * rows and rows**2 < 100 * self.size:
            require_memory(40.0 * rows**2, f"A joint draw at {rows:,} scattered rows", "Use fewer.")
            covariance, self.size = np.ones((rows, rows)), rows
            for j, (rank, colour) in enumerate(zip(self._ranks, self._colours, strict=True)):
                lower = colour(np.eye(rank), 1)[:, np.r_[grid.dimensions[j].index, self._index[j]]]
                covariance *= matmul(lower.T, lower)
            self._root = root(covariance)
        require_memory(
            32.0 * self.size, f"A draw on {self.size:,} cells", "Use fewer sites or times."
        )

    def draw(self, count: int, rng: Rng) -> tuple[Array, Array]:
        field, grid = self._field, self._field.grid
        if self._root is not None:
            x = matmul(rng.standard_normal((count, self._root.shape[1])), self._root.T)
            own, new = x[:, : grid.rows], x[:, grid.rows :]
            own = own if grid.multiplier is None else own * grid.multiplier
        else:
            x = rng.standard_normal((count, *self._ranks))
            for axis, colour in enumerate(self._colours, 1):
                x = colour(x, axis)
            own = grid.projection.gather(x[tuple(map(slice, (count, *grid.shape)))])
            new = x[(slice(None), *self._index)]
        if grid.approximate:
            own += np.sqrt(lost_variance(field)[grid.slot]) * rng.standard_normal(own.shape)
        scale = math.sqrt(field.variance)
        return scale * own, scale * self._target.multiplier * new


class SummedSampler:
    """The same for a sum of terms that is conditioned on neighbours."""

    def __init__(self, field: SummedField, target: NeighbourTarget | None) -> None:
        self._field = field
        self._new = target and (target.weights(field)[0], target.residual(field))
        self.size = field.grid.size + (len(target) if target else 0)

    def draw(self, count: int, rng: Rng) -> tuple[Array, Array]:
        field, new = self._field, np.zeros((count, 0))
        sd = np.sqrt(field.regressions.left)[:, None]
        cells = field.colour(sd * rng.standard_normal((len(sd), count)))
        if self._new:
            weights, residual = self._new
            new = (weights @ cells + residual.colour(rng.standard_normal((residual.size, count)))).T
        return field.grid.projection.gather(transposed(cells)), new


class PriorSampler:
    """The sum of the terms at `rows` fitted rows, and at `new` ones if there are any."""

    def __init__(self, job: Job, theta: Array, rows: int, new: Rows | None) -> None:
        self._rows, self._new = rows, 1 if new is None else len(new.offset)
        self._aimed, summed = new is not None, job.summed
        targets = {g: Target.on(g, new.terms[k]) if new else None for k, g in enumerate(job.grids)}
        self._parts: list[FieldSampler | SummedSampler] = []
        if summed:
            field, own = summed.at(theta), [t for g in summed.grids if (t := targets.pop(g))]
            self._parts.append(SummedSampler(field, NeighbourTarget(field, own) if own else None))
        self._parts += [FieldSampler(grid.at(theta), target) for grid, target in targets.items()]
        self.size = rows + self._new + sum(part.size for part in self._parts)

    def draw(self, count: int, rng: Rng) -> tuple[Array, Array]:
        own, new = np.zeros((count, self._rows)), np.zeros((count, self._new))
        for part in self._parts:
            drawn = part.draw(count, rng)
            own += drawn[0]
            if self._aimed:
                new += drawn[1]
        return own, new


class PosteriorSampler:
    """Negative weights -N^2 cannot be drawn as noise. With V from the others alone, they add the
    covariance V N (I - N V N)^-1 N V, whose root comes from Lanczos's method."""

    def __init__(
        self, model: Model, theta: Array, posterior: Posterior, new: Rows | None = None
    ) -> None:
        self.prior = PriorSampler(model.job, theta, model.n, new)
        self._posterior, weights = posterior, posterior.weights
        self._negative = np.sqrt(np.maximum(-weights, 0.0))
        if self._negative.any():
            self._posterior = model.solver.condition(theta, np.maximum(weights, 0.0))

    def draw(self, count: int, rng: Rng) -> tuple[Array, Array, Array]:
        """Errors at the fitted rows; and at the targets, a prior draw and the v of its K* v."""
        weights, solve, negative = self._posterior.weights, self._posterior.solve, self._negative
        own, new = self.prior.draw(count, rng)
        noise = rng.standard_normal(own.shape)
        rhs = weights * own + np.sqrt(weights) * noise
        if negative.any():
            noise *= negative > 0
            rhs += negative * inverse_root(
                lambda x: x - negative * solve(negative * x), noise, 0.01
            )
        estimate = solve(rhs)
        return own - estimate, new, rhs - weights * estimate


def posterior_draws(latent: Latent, rows: Rows, count: int, rng: Rng) -> Array:
    """(count, rows) draws of eta, with the uncertainty of the estimates."""
    n = len(rows.offset)
    needed = 8.0 * count * (2 * n + latent.model.n)
    require_memory(needed, f"{count:,} draws at {n:,} rows", "Ask for fewer draws.")
    draws = np.zeros((count, n))
    if not n:
        return draws
    with threads_for(latent.model.solver.order):
        sampler = PosteriorSampler(latent.model, *latent.errors, rows)
        errors, vectors = (
            rng.standard_normal((count, len(latent.x))),
            np.empty((count, latent.model.n)),
        )
        for part in blocks(count, sampler.prior.size):
            _, draws[part], vectors[part] = sampler.draw(part.stop - part.start, rng)
        del sampler
        for block in latent.blocks(rows, latent.targets(rows)):
            moved = matmul(errors[:, : len(block.effects)], block.effects)
            moved += block.mean
            draws[:, block.rows] += moved - latent.krige(block.targets, vectors)
    return draws


def fitted_draw(latent: Latent, rng: Rng) -> Array:
    """One draw of eta at the fitted rows, given the estimates."""
    with threads_for(latent.model.solver.order):
        error = PosteriorSampler(latent.model, latent.theta, latent.posterior).draw(1, rng)[0][0]
    eta = latent.point.eta + latent.point.shift + error
    return latent.at_limits(latent.model.rows, Moments(eta, eta, eta, eta)).mean


def prior_eta(
    job: Job,
    beta: Array,
    theta: Array,
    rows: Rows,
    count: int,
    rng: Rng,
    new: bool = False,
) -> Array:
    """Draws of eta, one a row, with fresh values of every term: at fitted or `new` rows."""
    n, grids = len(rows.offset), job.grids
    require_memory(24.0 * count * n, f"{count:,} draws at {n:,} rows", "Ask for fewer draws.")
    eta = np.tile(rows.offset + matmul(beta[None], rows.X.T), (count, 1))
    if grids and n:
        with threads_for(max(size for grid in grids for size in grid.shape)):
            sampler = PriorSampler(job, theta, grids[0].rows, rows if new else None)
            for part in blocks(count, sampler.size):
                eta[part] += sampler.draw(part.stop - part.start, rng)[new]
    return eta
