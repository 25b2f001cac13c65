"""The posterior of eta at any rows, given a fit's estimates and their covariance."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, threads_for
from kronfit.spacetime.estimation.laplace import SETTLED, Conditional, Laplace
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import Target, cross_rows, split
from kronfit.spacetime.search.scoring import Optimum
from kronfit.spacetime.solvers.base import Need

STEP = 1e-6  # of a working parameter, to differentiate covariances with new rows


class Moments(NamedTuple):
    """By row. `mean` is the mode plus the first-order correction for the posterior's skew.
    `latent` is the variance given the estimates, and `variance` adds their uncertainty."""

    mode: Array
    mean: Array
    latent: Array
    variance: Array


class Block(NamedTuple):
    """Some rows. `effects` is what each independent unit error of the estimates does to eta."""

    rows: Array
    targets: list[Target]
    mode: Array
    mean: Array
    effects: Array


class Latent:
    def __init__(self, model: Model, optimum: Optimum) -> None:
        self.model, self.x, self._spread = model, optimum.x, optimum.spread
        problem = Conditional(model, optimum.x)
        with threads_for(model.solver.order), np.errstate(all="ignore"):
            self.mode = problem.mode(
                optimum.eta, SETTLED * (1e-3 if model.solver.exact else 1 + 1e-2 * model.n)
            )
            if not model.solver.exact:  # K a must give back the mode
                weights = self.mode.posterior.weights
                rhs = weights * self.mode.random + self.mode.slopes.score
                self.mode.dual = (
                    rhs - weights * self.mode.posterior.solve(rhs[None], Need("mode"))[0]
                )
            self.point = Laplace(model, reml=False).assess(problem, self.mode, True, precise=True)
        self.theta, self.values, self.posterior = problem.theta, problem.values, self.mode.posterior
        self.fields = self.posterior.fields
        self._slopes = model.slopes(optimum.x)
        # The prediction is K* a, so these vectors give it, its skew and its derivatives in x.
        duals = -self.posterior.weights * self.point.tangent
        own = model.family.sensitivities(model.response, self.mode.eta, self.values)
        for name, slot in model.family_slots.items():
            if slot in model.free:
                j = model.free.index(slot)
                duals[model.p + j] += self._slopes[j] * problem.weighted(own[name].score)
        self._vectors = np.vstack([self.mode.dual, self.point.u, matmul(self._spread.T, duals)])
        self.point.tangent = np.zeros(0)

    @cached_property
    def _nudged(self) -> list[list[tuple[int, Field]]]:
        """For each field, its kernels' uncertain parameters, and the field with each one moved."""
        model, nudged = self.model, []
        for field in self.fields:
            uncertain = [
                j
                for j, slot in enumerate(model.free, model.p)
                if slot in field.grid.slots[1:] and self._spread[j].any()
            ]
            steps = STEP * np.eye(len(self.x))
            nudged.append([(j, field.at(model.natural(self.x + steps[j]))) for j in uncertain])
        return nudged

    def targets(self, rows: Rows, term: int | None = None) -> list[Target]:
        """In the order of `fields`. With `term`, the other terms count for nothing."""
        slots, targets = [grid.slot for grid in self.model.grids], []
        for field in self.fields:
            k = slots.index(field.grid.slot)
            target = Target.on(field.grid, rows.terms[k])
            if term not in (None, k):
                target = replace(target, multiplier=np.zeros(len(target)))
            targets.append(target)
        return targets

    def blocks(self, rows: Rows, term: int | None = None) -> Iterator[Block]:
        model, whole = self.model, self.targets(rows, term)
        beta, by_error = model.coefficients(self.x), model.coefficient_map @ self._spread[: model.p]
        for part in split([f.grid for f in self.fields], whole, len(rows.offset)):
            targets = [target.take(part) for target in whole]
            sums = np.zeros((len(self._vectors), len(part)))
            for field, target, nudged in zip(self.fields, targets, self._nudged, strict=True):
                own = cross_rows(field, target, self._vectors)
                sums += own
                if field.grid.slot in model.free:  # a variance, whose working scale is its log
                    j = model.p + model.free.index(field.grid.slot)
                    sums[2:] += np.outer(self._spread[j], own[0])
                for j, moved in nudged:
                    change = cross_rows(moved, target, self._vectors[:1])[0] - own[0]
                    sums[2:] += np.outer(self._spread[j], change / STEP)
            if term is None:
                X = rows.X[part]
                sums[0] += rows.offset[part] + matmul(beta[None], X.T)[0]
                sums[2:] += matmul(by_error.T, X.T)
            yield Block(part, targets, sums[0], sums[0] + sums[1], sums[2:])

    def moments(self, rows: Rows, term: int | None = None) -> Moments:
        """Of eta, or of the one term's contribution to it."""
        result = np.empty((4, len(rows.offset)))
        with threads_for(self.model.solver.order):
            for block in self.blocks(rows, term) if len(rows.offset) else ():
                latent = np.maximum(self.posterior.variance_at(block.targets), 0.0)
                latent = np.broadcast_to(latent, block.mode.shape)
                total = latent + np.einsum("kn,kn->n", block.effects, block.effects)
                result[:, block.rows] = block.mode, block.mean, latent, total
        return Moments(*result)

    def krige(self, targets: Sequence[Target], vectors: Array) -> Array:
        """K* v for each vector, summed over the terms."""
        pairs = zip(self.fields, targets, strict=True)
        return np.sum([cross_rows(field, target, vectors) for field, target in pairs], axis=0)
