"""The posterior of eta at any rows, given a fit's estimates and their covariance.

Their uncertainty enters by the delta method, as in Kass and Steffey (1989).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, threads_for
from kronfit.spacetime.estimation.approximation import defined
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.estimation.mode import SETTLED
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.optimum import Optimum
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import Target, cross_rows, split
from kronfit.spacetime.solvers.base import Stopping

STEP = 1e-6  # of a working parameter, to differentiate covariances with new rows


class Moments(NamedTuple):
    """By row. `mean` is the mode plus the first-order correction for the posterior's skew.
    `latent` is the variance given the estimates, and `variance` adds their uncertainty."""

    mode: Array
    mean: Array
    latent: Array
    variance: Array


class RowBlock(NamedTuple):
    """Some rows. `effects` is what each independent unit error of the estimates does to eta."""

    rows: Array
    targets: list[Target]
    mode: Array
    mean: Array
    effects: Array


class Latent:
    def __init__(self, model: Model, optimum: Optimum) -> None:
        self.model, self.x, self._root = model, optimum.x, optimum.root
        problem, method = Conditional(model, optimum.x), Laplace(model, reml=False)
        tolerance = SETTLED * (1e-3 if model.solver.exact else 1 + 1e-2 * model.n)
        with threads_for(model.solver.order), defined():
            normal = method.approximate(problem, optimum.eta, tolerance)
            weights = normal.posterior.weights
            if not model.solver.exact:  # K a must give back the centre
                rhs = weights * normal.f + normal.a
                rhs = rhs if normal.residual is None else rhs + normal.residual
                solved = normal.posterior.solve(rhs[None], Stopping("mode"))[0]
                normal = normal._replace(a=rhs - weights * solved)
            point = method.assess(problem, normal, len(self.x), precise=True)
        self.theta, self.values, self.a = problem.theta, problem.values, normal.a
        self.posterior, self.fields = normal.posterior, normal.posterior.fields
        self.point = replace(point, tangent=np.zeros(0))
        # The prediction is K* a, so these vectors give it, its skew and its derivatives in x.
        duals, slopes = -weights * point.tangent, model.parameters.slopes(self.x)
        for slot, (_, by_score) in normal.by_family.items():
            for j in model.parameters.positions([slot]):
                duals[j] += slopes[j] * by_score
        self._vectors = np.vstack([self.a, point.u, matmul(self._root.T, duals)])

    @cached_property
    def _nudged(self) -> list[list[tuple[int, Field]]]:
        """For each field, its kernels' uncertain parameters, and the field with each one moved."""
        parameters, steps = self.model.parameters, STEP * np.eye(len(self.x))
        return [
            [
                (j, field.at(parameters.natural(self.x + steps[j])))
                for j in parameters.positions(field.grid.slots[1:])
                if self._root[j].any()
            ]
            for field in self.fields
        ]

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

    def blocks(self, rows: Rows, term: int | None = None) -> Iterator[RowBlock]:
        model, whole = self.model, self.targets(rows, term)
        beta, by_error = (
            model.coefficients.beta(self.x),
            model.coefficients.jacobian @ self._root[: model.p],
        )
        for part in split([f.grid for f in self.fields], whole, len(rows.offset)):
            targets = [target.take(part) for target in whole]
            sums = np.zeros((len(self._vectors), len(part)))
            for field, target, nudged in zip(self.fields, targets, self._nudged, strict=True):
                own = cross_rows(field, target, self._vectors)
                sums += own
                for j in model.parameters.positions([field.grid.slot]):  # the log of a variance
                    sums[2:] += np.outer(self._root[j], own[0])
                for j, moved in nudged:
                    change = cross_rows(moved, target, self._vectors[:1])[0] - own[0]
                    sums[2:] += np.outer(self._root[j], change / STEP)
            if term is None:
                X = rows.X[part]
                sums[0] += rows.offset[part] + matmul(beta[None], X.T)[0]
                sums[2:] += matmul(by_error.T, X.T)
            yield RowBlock(part, targets, sums[0], sums[0] + sums[1], sums[2:])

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
