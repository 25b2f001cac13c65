"""The posterior of eta at any rows, given a fit's estimates and their covariance.

Their uncertainty enters by the delta method, as in Kass and Steffey (1989).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kronfit.arrays import Array
from kronfit.limits import memory_budget
from kronfit.linalg.blas import matmul, threads_for
from kronfit.linalg.cores import Outcome, in_parallel, workers_for
from kronfit.spacetime.estimation.approximation import defined
from kronfit.spacetime.estimation.boundary import off_zero
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.mode import SETTLED
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.optimum import Optimum, approximation
from kronfit.spacetime.families.base import Values
from kronfit.spacetime.fields.extension import AnyField, AnyTarget, extend
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.fields.kriging import NeighbourTarget
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import BLOCK, Target, prior_variance, split
from kronfit.spacetime.posterior.shape import fitted_row, shape_shifts
from kronfit.spacetime.posterior.smooths import Smooths
from kronfit.spacetime.search.objective import Undefined
from kronfit.spacetime.solvers.base import Posterior, Stopping

STEP = 1e-6  # of a working parameter, to differentiate covariances with new rows
LARGE = 3000  # rows, from which conditioning on neighbours leaves far more error than rounding
BLOCK_BYTES = 250.0 * BLOCK  # ample room for the work on one block of rows
WIDEST = 1.0  # the largest squared error of a log variance that is allowed for


class Moments(NamedTuple):
    """By row. `mode` is the normal approximation's centre. Under Laplace's method, `mean` adds
    the first-order correction for skew. `latent` is the variance given the estimates and the
    smooths, and `variance` adds their uncertainty."""

    mode: Array
    mean: Array
    latent: Array
    variance: Array


class RowBlock(NamedTuple):
    """Some rows. `effects` is what each independent unit error of the estimates does to eta, and
    `by_smooths` the same for the smooths' coefficients."""

    rows: Array
    targets: list[AnyTarget]
    mode: Array
    mean: Array
    effects: Array
    by_smooths: Array


class Latent:
    def __init__(self, model: Model, optimum: Optimum) -> None:
        self.model, self.x, self.root = model, optimum.x, optimum.root
        self._optimum = optimum
        #: The neighbours of new rows, for as long as those rows are in use.
        self._neighbours = WeakKeyDictionary[Rows, NeighbourTarget]()
        problem, method = Conditional(model, optimum.x), approximation(model, optimum.method, False)
        finest = model.solver.exact and not (model.job.summed and model.n > LARGE)
        tolerance = SETTLED * (1e-3 if finest else 1 + 1e-2 * model.n)
        with threads_for(model.solver.order), defined():
            normal = method.approximate(problem, optimum.guess, tolerance)
            weights = normal.posterior.weights
            if not model.solver.exact:  # K a must give back the centre
                rhs = weights * normal.f + normal.a
                rhs = rhs if normal.residual is None else rhs + normal.residual
                solved = normal.posterior.solve(rhs[None], Stopping("mode"))[0]
                normal = normal._replace(a=rhs - weights * solved)
            point = method.assess(problem, normal, len(self.x), precise=True)
            self.smooths = Smooths(model, problem.theta, normal.posterior)
            self._problem, self._shifts = problem, None
            if normal.average and not any(grid.approximate for grid in model.grids):
                variances = np.maximum(normal.sweep.variances, 0.0)
                self._shifts = shape_shifts(problem, point.eta, variances, normal.average)
        self.theta, self.values, self.a = problem.theta, problem.values, normal.a
        self.posterior, self.fields = normal.posterior, normal.posterior.fields
        self.variances = normal.sweep.variances
        self.point = replace(point, tangent=np.zeros(0))
        # The prediction is K* a, so these vectors give it, its skew and its derivatives in x.
        duals, slopes = -weights * point.tangent, model.parameters.slopes(self.x)
        for slot, (_, by_score) in normal.by_family.items():
            for j in model.parameters.positions([slot]):
                duals[j] += slopes[j] * by_score
        self._vectors = np.vstack([self.a, point.u, matmul(self.root.T, duals)])
        #: The slope of each row's expected score in its posterior variance.
        self._by_variance = np.zeros(model.n)
        if normal.sites is not None:
            self._by_variance = -0.5 * normal.sites.growth * normal.sites.weights
        elif normal.by_centre is not None:
            self._by_variance = normal.by_centre / np.maximum(self.variances, 1e-300)

    @cached_property
    def _mean_vectors(self) -> Array:
        """The same for the mean, which also moves because the rows' variances do."""
        model, vectors = self.model, self._vectors.copy()
        slopes = (
            {}
            if model.exact
            else self.variance_slopes(self.variances, self.prior_variances(model.rows))
        )
        if slopes:
            forces = self._by_variance * np.array(list(slopes.values()))
            duals = forces - self.posterior.weights * self.posterior.solve(forces)
            vectors[2:] += matmul(self.root[list(slopes)].T, duals)
        return vectors

    def prior_variances(self, rows: Rows) -> Array:
        """Of each term at each row."""
        pairs = zip(self.model.grids, rows.terms, strict=True)
        parts = [prior_variance(grid.at(self.theta), Target.on(grid, own)) for grid, own in pairs]
        return np.reshape(parts, (-1, len(rows.offset)))

    def variance_slopes(self, variance: Array, prior: Array) -> dict[int, Array]:
        """The slopes of rows' posterior variances in the terms' log variances, by place in x.

        v^2 K_k / K^2 is exact for a row that is independent of the others or far from all data. It
        is too low in between, but only where v is small.
        """
        left = (variance / np.maximum(prior.sum(axis=0), 1e-300)) ** 2
        parameters, pairs = self.model.parameters, zip(self.model.grids, prior, strict=True)
        slopes = parameters.merged({grid.slot: left * own for grid, own in pairs})
        return {
            parameters.position[k]: own for k, own in slopes.items() if k in parameters.position
        }

    def family_changes(self, rows: Rows, function: Callable[[Values], Array]) -> dict[int, Array]:
        """The derivatives of a function of the family's parameters, by place in x."""
        parameters, steps = self.model.parameters, STEP * np.eye(len(self.x))
        here = function(parameters.family_values(self.theta, rows))
        return {
            j: (
                function(parameters.family_values(parameters.natural(self.x + steps[j]), rows))
                - here
            )
            / STEP
            for j in parameters.positions(parameters.family_slots)
        }

    def _family_effects(self, rows: Rows, eta: Array) -> Array | float:
        """What the errors of the family's parameters do to the mean, as changes of eta."""
        family, values = self.model.family, self.model.parameters.family_values(self.theta, rows)
        with np.errstate(all="ignore"):
            slope = family.expected_slope(eta, 0 * eta, values)
            changes = self.family_changes(rows, partial(family.mean, eta)).items()
            shifts = {
                j: np.divide(own, slope, 0 * eta, where=slope > 1e-8 * np.abs(own))
                for j, own in changes
            }
        return sum(np.outer(self.root[j], np.nan_to_num(own)) for j, own in shifts.items())

    @cached_property
    def errors(self) -> tuple[Array, Posterior]:
        """theta, and the posterior there, for the errors of predictions: see `off_zero`."""
        model, optimum = self.model, self._optimum
        method = approximation(model, optimum.method, False)
        with threads_for(model.solver.order), suppress(Undefined), defined():
            if (
                model.design.version > 1
                and (x := off_zero(method, optimum, self.point.value)) is not None
            ):
                problem = Conditional(model, x)
                return problem.theta, method.approximate(problem, optimum.guess, 1e-2).posterior
        return self.theta, self.posterior

    def at_limits(self, rows: Rows, moments: Moments) -> Moments:
        """With a finite stand-in, and no variance, where eta is infinite."""
        limit = self.model.limits.of(rows.X)
        if not np.isinf(limit).any():
            return moments
        edge = self.model.family.edge(limit)
        return Moments(*np.where(np.isinf(limit), [edge, edge, 0 * edge, 0 * edge], moments))

    @cached_property
    def nudged(self) -> list[list[tuple[int, AnyField]]]:
        """For each field, its kernels' uncertain parameters, and the field with each one moved."""
        parameters, steps = self.model.parameters, STEP * np.eye(len(self.x))
        return [
            [
                (j, field.nudged(parameters.natural(self.x + steps[j])))
                for j in parameters.positions(field.grid.shape_slots)
                if self.root[j].any()
            ]
            for field in self.fields
        ]

    def on_grids(self, rows: Rows) -> list[Target]:
        """A target for each of the model's terms."""
        return [Target.on(*pair) for pair in zip(self.model.grids, rows.terms, strict=True)]

    def targets(self, rows: Rows) -> list[AnyTarget]:
        """In the order of `fields`."""
        slots = [grid.slot for grid in self.model.grids]

        def on(field: AnyField) -> Any:
            if isinstance(field, Field):
                return Target.on(field.grid, rows.terms[slots.index(field.grid.slot)])
            if rows not in self._neighbours:
                self._neighbours[rows] = NeighbourTarget(field, list(map(on, field.fields)))
            return self._neighbours[rows]

        return list(map(on, self.fields))

    def workers(self, tasks: int) -> int:
        """Threads for so many tasks. Where those are too few, the BLAS is left to use the cores."""
        solver = self.model.solver
        workers = workers_for(solver.order) if solver.can_be_shared else 1
        return workers if workers <= min(tasks, memory_budget() / BLOCK_BYTES) else 1

    def blocks(
        self, rows: Rows, whole: Sequence[AnyTarget], errors: bool = True
    ) -> Iterator[RowBlock]:
        return self.by_block(lambda block: block, rows, whole, errors=errors)

    def by_block(
        self,
        task: Callable[[RowBlock], Outcome],
        rows: Rows,
        whole: Sequence[AnyTarget],
        of_mean: bool = False,
        errors: bool = True,
    ) -> Iterator[Outcome]:
        """`task` of each block of the rows, whose targets are `whole`, perhaps side by side.

        The effects are on the centre or, `of_mean`, on the mean, if that differs. Without `errors`
        there are none.
        """
        vectors, root = self._vectors[:2], self.root[:, :0]
        if errors:
            vectors = self._mean_vectors if of_mean or self.point.sites else self._vectors
            root = self.root
        model, end = self.model, len(vectors)
        vectors, skew = np.vstack([vectors, self.smooths.vectors]), self.smooths.moves(self.point.u)
        beta, by_error = (
            model.coefficients.beta(self.x),
            model.coefficients.jacobian @ root[: model.p],
        )
        pairs = zip(self.fields, whole, strict=True)
        crossed = [(f.grid, t) for f, t in pairs if isinstance(f, Field) and isinstance(t, Target)]

        def run(part: Array) -> Outcome:
            targets = [target.take(part) for target in whole]
            sums = np.zeros((len(vectors), len(part)))
            for field, target, nudged in zip(self.fields, targets, self.nudged, strict=True):
                own = extend(field, target).cross(vectors)
                sums += own
                for j in model.parameters.positions(
                    field.grid.scale_slots
                ):  # the log of a variance
                    sums[2:end] += np.outer(root[j], own[0])
                for j, moved in nudged if errors else ():
                    change = extend(moved, target).cross(vectors[:1])[0] - own[0]
                    sums[2:end] += np.outer(root[j], change / STEP)
            X = rows.X[part]
            sums[0] += rows.offset[part] + matmul(beta[None], X.T)[0]
            sums[2:end] += matmul(by_error.T, X.T)
            by_smooths = self.smooths.basis(self.fields, targets) - sums[end:]
            mean = sums[0] + sums[1] - skew @ by_smooths
            return task(RowBlock(part, targets, sums[0], mean, sums[2:end], by_smooths))

        parts = list(split(crossed, len(rows.offset)))
        workers = self.workers(len(parts))
        for start in range(0, len(parts), workers):
            yield from in_parallel(run, parts[start : start + workers], workers)

    def moments(
        self, rows: Rows, errors: bool = True, of: Literal["eta", "part", "mean"] = "eta"
    ) -> Moments:
        """`of` eta; of a part of it; or of the eta that would give the mean response if the
        family's parameters were known. Without `errors` the estimates are exact."""
        result = np.empty((4, len(rows.offset)))
        if not len(rows.offset):
            return Moments(*result)
        wider = self.errors[1] if errors else self.posterior

        def of_block(block: RowBlock) -> tuple[Array, Moments]:
            if of == "mean" and errors and self.model.family.shapes_mean:
                block.effects[...] += self._family_effects(rows.take(block.rows), block.mode)
            latent = np.maximum(self.posterior.variance_at(block.targets), 0.0)
            latent = np.broadcast_to(latent, block.mode.shape)
            total = np.einsum("kn,kn->n", block.effects, block.effects)
            total += (
                latent
                if wider is self.posterior
                else np.maximum(wider.variance_at(block.targets), latent)
            )
            given = np.maximum(latent - (block.by_smooths**2).sum(axis=0), 0.0)
            return block.rows, Moments(block.mode, block.mean, given, total)

        with threads_for(self.model.solver.order):
            for part, found in self.by_block(of_block, rows, self.targets(rows), errors=errors):
                result[:, part] = found
        if of == "part":
            return Moments(*result)
        if self._shifts is not None:
            result[1] += np.r_[self._shifts, 0.0][fitted_row(self._problem, rows)]
        if self.point.sites and errors:
            result[3] += result[2] * (self.widening(result[2], self.prior_variances(rows)) - 1)
        return self.at_limits(rows, Moments(*result))

    def widening(self, variance: Array, prior: Array) -> Array:
        """The factor on each row's variance that allows for that variance being an estimate.

        With an error of s in its logarithm, 95% intervals need it about exp(s^2) times as large to
        keep their level (Barndorff-Nielsen and Cox 1996).
        """
        slopes = self.variance_slopes(variance, prior)
        root = self.root[list(slopes)]
        elasticity = np.reshape(list(slopes.values()), (-1, len(variance))) / (variance + 1e-300)
        return np.exp(
            np.minimum(np.einsum("jn,jk,kn->n", elasticity, root @ root.T, elasticity), WIDEST)
        )

    def krige(self, targets: Sequence[AnyTarget], vectors: Array) -> Array:
        """K* v for each vector, summed over the terms."""
        pairs = zip(self.errors[1].fields, targets, strict=True)
        return np.sum([extend(*pair).cross(vectors) for pair in pairs], axis=0)
