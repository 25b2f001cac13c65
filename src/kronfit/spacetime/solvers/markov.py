"""A Kalman filter and smoother along a Markov axis: exact for any weights, in O(T S^3).

Several terms that share the axis stack their sections into one state. The gradient comes from
the smoother's backward pass (Koopman and Shephard 1992), whatever the number of parameters.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from kronfit.arrays import Array
from kronfit.kernels.base import Chain
from kronfit.limits import memory_budget
from kronfit.linalg.blas import matmul, transposed
from kronfit.linalg.cores import in_parallel, spare_workers
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.fields.targets import Target, blocks, grouped, prior_variance
from kronfit.spacetime.solvers.base import (
    MAX_SIGNAL,
    PLAIN,
    Columns,
    Cost,
    Posterior,
    Solver,
    Stopping,
    Sweep,
    Unexplained,
    seconds,
)
from kronfit.spacetime.solvers.kalman import CannotJoin, Kalman
from kronfit.spacetime.solvers.observations import (
    Coupled,
    Uncoupled,
    stacked_projection,
)
from kronfit.spacetime.solvers.route import Route
from kronfit.spacetime.solvers.segments import Segment
from kronfit.spacetime.solvers.states import COLUMNS_PER_THREAD, OnStates, column_parts

PARALLEL_FROM = 1e8  # times by states cubed, from which a pass pays for starting threads
BOTH_ENDS_FROM = 12  # times, from which two cores gain more than joining their passes costs
SINGLE_FROM = 56  # states, from which rough steps gain from single precision


class Markov(Solver):
    name = "markov"

    def __init__(self, grids: Sequence[Grid]) -> None:
        self.grids, self.projection = grids, stacked_projection(grids)
        self.map = Columns(self.projection.matrix)
        self.order = sum(grid.section for grid in grids)
        self.can_be_rough = len(self.projection.index) == 1 and self.order >= SINGLE_FROM
        #: Predicting then takes another pass, for which there must be room.
        self.from_both_ends = (
            grids[0].times >= BOTH_ENDS_FROM and 4 * self.cost(grids, 0).memory < memory_budget()
        )

    @staticmethod
    def cost(grids: Sequence[Grid], columns: int) -> Cost:
        times, states = grids[0].times, float(sum(grid.section for grid in grids))
        coupled = len(grids) > 1 or not grids[0].direct
        flops = ((8 if coupled else 5) * states + 6 * columns) * states**2
        entries = (40 if coupled else 8) * states**2 + 20 * columns * states
        time = times * seconds(flops, entries, 400 if coupled else 70)
        pairs = grids[0].rows * sum(grid.reads for grid in grids) ** 2 * coupled
        return Cost(
            time + seconds(entries=4.0 * pairs),
            16.0 * pairs + 8 * ((times + 10) * states**2 + 4 * columns * times * states),
        )

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        fields = [grid.at(theta) for grid in self.grids]
        signal = fields[0].variance * weights.sum() / self.projection.size
        single = rough and self.can_be_rough and signal < MAX_SIGNAL
        return MarkovPosterior(self, fields, weights, np.float32 if single else float)

    def logdet(self, theta: Array, weights: Array) -> float:
        """log det(I + K W) alone, in memory that does not grow with the number of times."""
        fields = [grid.at(theta) for grid in self.grids]
        return MarkovPosterior(self, fields, weights, float, keep=False).logdet()


class MarkovPosterior(Posterior):
    def __init__(
        self,
        solver: Markov,
        fields: Sequence[Field],
        weights: Array,
        dtype: Any,
        keep: bool = True,
    ) -> None:
        self.fields, self.weights, self.projection = fields, weights, solver.projection
        self.dtype, self.rough, self._map = dtype, dtype is np.float32, solver.map
        self._times, self._states = times, states = fields[0].grid.times, solver.order
        sections = [field.covariance(1) for field in fields]
        self._prior = (sections[0] if len(fields) == 1 else block_diag(*sections)).T.astype(
            dtype, copy=False
        )
        self._workers = spare_workers(states) if times * states**3 > PARALLEL_FROM else 1
        self._passes = self._workers if keep and weights.min() >= 0 else 1
        kalman = None
        if self._passes > 1 and solver.from_both_ends:
            with suppress(CannotJoin):
                kalman = self._filter(times // 2)
        self._kalman = kalman or self._filter(None, keep)
        if self._kalman.seen.negative or not np.isfinite(self.logdet()):
            raise np.linalg.LinAlgError("the posterior precision is not positive definite")

    def _filter(self, middle: int | None, keep: bool = True) -> Kalman:
        seen = (
            Uncoupled(self.projection, self.weights, self._times, self._prior)
            if len(self.projection.index) == 1
            else Coupled(self.projection, self.weights, self._times)
        )
        chains, sizes = zip(*((f.chain, f.grid.section) for f in self.fields), strict=True)
        return Kalman(Route(chains, sizes, middle), self._prior, seen, self._passes, keep)

    def logdet(self) -> float:
        return self._kalman.logdet

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        if len(block) < COLUMNS_PER_THREAD:
            b = self.projection.scatter(block).T.astype(self.dtype, "C")
            return self.projection.gather(self._solve(b).T.astype(float, "C"))
        (matrix, to_states), result = self._map.cast(self.dtype), np.empty(block.shape)

        def fill(part: slice) -> None:
            b = to_states @ transposed(block[part], self.dtype)
            result[part] = transposed(matrix @ self._solve(b))

        in_parallel(fill, column_parts(len(block), matrix.shape[1], self._workers), self._workers)
        return result

    def _solve(self, b: Array) -> Array:
        """The same on the states at all times, with one vector in each column."""
        x = np.empty_like(b)
        self._kalman.solve(*(own.reshape(self._times, self._states, b.shape[1]) for own in (b, x)))
        return x

    def unexplained(self, columns: Columns) -> Unexplained:
        return OnStates(self, self._map, self._solve, self.dtype, columns, self._workers)

    def sweep(self, parameters: int) -> Sweep:
        kalman, gradient = self._kalman, np.zeros(parameters)
        ends = accumulate((field.grid.section for field in self.fields), initial=0)
        spans = [slice(*pair) for pair in pairwise(ends)]
        by_prior, *by_chain = kalman.gradients(spans)
        for k, (own, field) in enumerate(zip(spans, self.fields, strict=True)):
            by_own = kalman.route.unfolded(k, Chain(*(part[k] for part in by_chain)))
            field.add_markov_gradient(gradient, by_prior[own, own], *by_own)
        return Sweep(kalman.seen.variances(), gradient)

    def variance_at(self, targets: Sequence[Target]) -> Array:
        if (kalman := self._kalman).route.middle is not None:  # new rows are filtered forward
            kalman = self._kalman = self._filter(None)
        reads = [_Reading(*pair) for pair in zip(self.fields, targets, strict=True)]
        variance = np.sum([read.unexplained for read in reads], axis=0)
        groups = grouped(reads[0].left + 1, self._times + 1)
        first = int(reads[0].left.min()) + 1

        def settle(t: int, block: Array | None) -> None:
            """The rows from time t - 1 up to time t: filter forward to them, then smooth."""
            for part in blocks(len(groups[t]), 8 * self._states):
                rows = groups[t][part]
                parts = [read.vectors(rows) for read in reads]
                c, back, fresh, ahead = (
                    np.hstack(p) if len(p) > 1 else p[0] for p in zip(*parts, strict=True)
                )
                y = matmul(c * fresh, self._prior) if fresh.any() else np.zeros_like(c)
                if t:
                    y += matmul(c * back, kalman.filtered[t - 1]) * back
                variance[rows] += np.einsum("ij,ij->i", c, y)
                if block is not None:
                    y *= ahead
                    variance[rows] -= np.einsum("ij,ij->i", matmul(y, block), y)

        settle(self._times, None)
        for t, block in kalman.backward(0, Segment(0, 0, self._times)):
            settle(t, block)
            if t <= first:
                break
        return variance


class _Reading:
    """How a target's rows read one term's state: by kriging in space, between two times."""

    def __init__(self, field: Field, target: Target) -> None:
        time, self._target = field.factors[0], target
        bracket = time.bracket(target.points[0])
        back = bracket.with_left / time.variance(time.points)[bracket.left]
        fresh = bracket.variance - back * bracket.with_left
        ahead = bracket.with_right / np.maximum(bracket.variance, 1e-300)
        self._steps, self.left = np.array([back, fresh, ahead]), bracket.left[target.index[0]]
        kriged = [
            factor.interpolate(target.points[axis], partial(target.cross, field, axis))
            for axis, factor in enumerate(field.factors[1:], 1)
        ]
        self._weights = [weights for weights, _ in kriged]
        explained = target.product([bracket.variance, *(part for _, part in kriged)])
        self.unexplained = prior_variance(field, target)
        self.unexplained -= field.variance * target.multiplier**2 * explained

    def vectors(self, rows: Array) -> list[Array]:
        c = self._target.section(self._weights, rows) * self._target.multiplier[rows, None]
        steps = self._steps[:, self._target.index[0][rows], None]
        return [c, *(np.broadcast_to(step, c.shape) for step in steps)]
