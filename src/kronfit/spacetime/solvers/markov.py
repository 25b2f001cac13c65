"""A Kalman filter and smoother along a Markov axis: exact for any weights, in O(T S^3).

Several terms that share the axis stack their sections into one state. The gradient comes from
the smoother's backward pass (Koopman and Shephard 1992), whatever the number of parameters.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, product_for, routine, transposed
from kronfit.linalg.cores import in_parallel, workers_for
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
from kronfit.spacetime.solvers.observations import (
    Coupled,
    Observations,
    Uncoupled,
    stacked_projection,
)
from kronfit.spacetime.solvers.segments import Segment, segments
from kronfit.spacetime.solvers.states import OnStates

PARALLEL_FROM = 1e8  # times by states cubed, from which a pass pays for starting threads
COLUMNS_PER_THREAD = 8
SINGLE_FROM = 56  # states, from which rough steps gain from single precision


class Markov(Solver):
    name = "markov"

    def __init__(self, grids: Sequence[Grid]) -> None:
        self.grids, self.projection = grids, stacked_projection(grids)
        self.order = sum(grid.section for grid in grids)
        self.can_be_rough = len(self.projection.index) == 1 and self.order >= SINGLE_FROM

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
        return MarkovPosterior(self, fields, weights, float, keep=1).logdet()


def _accumulate(total: Array, scale: Any, x: Array) -> None:
    if isinstance(scale, float):
        routine("axpy", x.dtype)(x.T.reshape(-1), total.T.reshape(-1), x.size, scale)
    else:
        total += scale * x


def _inner(a: Array, b: Array) -> float:
    return routine("dot", a.dtype)(a.ravel("F"), b.ravel("F"))


class MarkovPosterior(Posterior):
    """Holds the filtered covariances F[t], from which every other quantity follows."""

    def __init__(
        self,
        solver: Markov,
        fields: Sequence[Field],
        weights: Array,
        dtype: Any,
        keep: int | None = None,
    ) -> None:
        self.fields, self.weights, self.projection = fields, weights, solver.projection
        self.dtype, self.rough = dtype, dtype is np.float32
        self._times, self._states = times, states = fields[0].grid.times, solver.order
        sizes = [field.grid.section for field in fields]
        ends = np.cumsum(sizes).tolist()
        self._spans = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
        sections = [field.covariance(1) for field in fields]
        self._prior = (sections[0] if len(fields) == 1 else block_diag(*sections)).T.astype(
            dtype, copy=False
        )
        # By time: a float for one term, and a value for each state for several.
        self._transition, self._innovation = (
            parts[0].tolist() if len(fields) == 1 else np.repeat(np.transpose(parts), sizes, axis=1)
            for parts in zip(*(field.chain for field in fields), strict=True)
        )
        self._seen: Observations = (
            Uncoupled(self.projection, weights, times, self._prior)
            if len(self.projection.index) == 1
            else Coupled(self.projection, weights, times)
        )
        store = np.empty((keep or times, states, states), dtype)
        self._filtered = [store[t % len(store)].T for t in range(times)]
        self._segments = [Segment(0, 0, times)]
        self._workers = workers_for(states) if times * states**3 > PARALLEL_FROM else 1
        if self._workers > 1 and keep is None and weights.min() >= 0:
            slowest = np.abs([field.chain.transition for field in fields]).max(axis=0)
            self._segments = segments(slowest, 1e-6 if self.rough else 1e-12, self._workers)
        in_parallel(self._filter, self._segments, self._workers)
        if self._seen.negative or not np.isfinite(self.logdet()):
            raise np.linalg.LinAlgError("the posterior precision is not positive definite")

    def _filter(self, segment: Segment) -> None:
        predicted, spare = (np.empty_like(self._prior, order="F") for _ in range(2))
        last = self._prior
        for t in range(segment.begin, segment.stop):
            np.multiply(self._prior, self._innovation[t], out=predicted)
            if t:
                _accumulate(predicted, self._carry(t), last)
            last = self._filtered[t] if t >= segment.first else spare
            self._seen.update(t, predicted, last, t >= segment.first)

    def _carry(self, t: int) -> Any:
        phi = self._transition[t]
        return phi * phi if isinstance(phi, float) else np.outer(phi, phi).T

    def logdet(self) -> float:
        return self._seen.logdet()

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        if len(block) < COLUMNS_PER_THREAD:
            b = self.projection.scatter(block).T.astype(self.dtype, "C")
            return self.projection.gather(self.solve_states(b).T.astype(float, "C"))
        matrix = self.projection.matrix.astype(self.dtype, copy=False)
        return transposed(matrix @ self.solve_states(matrix.T @ transposed(block, self.dtype)))

    def solve_states(self, b: Array) -> Array:
        """The same on the states at all times, with one vector in each column."""
        x, width = np.empty_like(b), b.shape[1]
        count = max(min(self._workers, width // COLUMNS_PER_THREAD), 1)
        parts = [slice(width * k // count, width * (k + 1) // count) for k in range(count)]
        by_time = [own.reshape(self._times, self._states, width) for own in (b, x)]
        in_parallel(lambda part: self._solve(*(own[..., part] for own in by_time)), parts, count)
        return x

    def _solve(self, b: Array, x: Array) -> None:
        weigh, dot = self._seen.weigh, product_for(self._states)
        links = (phi if isinstance(phi, float) else phi[:, None] for phi in self._transition)
        steps = list(zip(range(self._times), links, self._filtered, b, x, strict=True))
        carried = np.zeros_like(b[0])
        for t, phi, filtered, b_t, x_t in steps:
            carried = phi * carried
            carried = np.add(carried, dot(filtered.T, b_t - weigh(t, carried)), x_t)
        carried = np.zeros_like(b[0])
        for t, phi, filtered, b_t, x_t in reversed(steps):
            x_t += dot(filtered.T, carried)
            carried += b_t - weigh(t, x_t)
            carried *= phi

    def unexplained(self, columns: Columns) -> Unexplained:
        return OnStates(self, self.projection, self.solve_states, self.dtype, columns)

    def _backward(self, segment: Segment) -> Iterator[tuple[int, Array]]:
        """Each time's diagonal block of G on the states, last first. It is then overwritten."""
        later = None
        for step in range(segment.begin, segment.stop):
            t, own = self._times - 1 - step, step >= segment.first
            later = self._seen.smooth(t, self._filtered[t], later, own)
            if own:
                yield t, later
            later *= self._carry(t)

    def sweep(self, parameters: int) -> Sweep:
        by_transition, by_innovation = np.zeros((2, len(self.fields), self._times))
        transitions = [field.chain.transition.tolist() for field in self.fields]
        spans = list(enumerate(self._spans))

        def smooth(segment: Segment) -> Array:
            by_prior = np.zeros_like(self._prior)
            for t, block in self._backward(segment):
                _accumulate(by_prior, self._innovation[t], block)
                for k, own in spans:
                    by_innovation[k, t] = _inner(block[own, own], self._prior[own, own])
                    for j, other in spans if t else ():
                        shared = _inner(block[own, other], self._filtered[t - 1][own, other])
                        by_transition[k, t] += 2 * transitions[j][t] * shared
            return by_prior

        by_prior = reduce(np.add, in_parallel(smooth, self._segments, self._workers))
        gradient = np.zeros(parameters)
        for (k, own), field in zip(spans, self.fields, strict=True):
            field.add_markov_gradient(
                gradient, by_prior[own, own], by_transition[k], by_innovation[k]
            )
        return Sweep(self._seen.variances(), gradient)

    def variance_at(self, targets: Sequence[Target]) -> Array:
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
                    y += matmul(c * back, self._filtered[t - 1]) * back
                variance[rows] += np.einsum("ij,ij->i", c, y)
                if block is not None:
                    y *= ahead
                    variance[rows] -= np.einsum("ij,ij->i", matmul(y, block), y)

        settle(self._times, None)
        for t, block in self._backward(Segment(0, 0, self._times)):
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
