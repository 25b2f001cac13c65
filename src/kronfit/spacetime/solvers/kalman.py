"""One pass of the Kalman filter along a route, and the smoothers that follow from it.

Where two legs meet, the middle time's predicted precision is the sum of theirs less the prior's,
which both have counted.
"""

from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, product_for, routine
from kronfit.linalg.cores import in_parallel
from kronfit.linalg.symmetric import invert
from kronfit.spacetime.solvers.observations import Observations
from kronfit.spacetime.solvers.route import Route
from kronfit.spacetime.solvers.segments import Segment, segments

#: The most that a state's variance may be inflated by the others, as in a regression, for the legs
#: to be joined in single precision, and to be joined at all.
INFLATION_IN_SINGLE, MOST_INFLATION = 300.0, 1e6


class CannotJoin(Exception):
    """The covariances at the middle time are too near to singular."""


class Kalman:
    """Holds the filtered covariances F[t], or if it is not to `keep` them only the last.

    `prior` is the covariance of one time's states, which a step's innovation multiplies.
    """

    def __init__(
        self, route: Route, prior: Array, seen: Observations, workers: int, keep: bool = True
    ) -> None:
        self.route, self.prior, self.seen, self._workers = route, prior, seen, workers
        store = np.empty((route.times if keep else 1, *prior.shape), prior.dtype)
        self.filtered = [store[t % len(store)].T for t in range(route.times)]
        self._precisions: dict[int, Array] = {}
        self._joining: Any = float
        self.logdet = 0.0
        if route.arrivals:
            logdet, inflation = self._arrive(step := route.arrivals[-1])
            self._joining = prior.dtype if inflation < INFLATION_IN_SINGLE else float
            self._precisions[step] = self._precisions[step].astype(self._joining)
            self.logdet = -logdet
        self._parts = [(k, own) for k, leg in enumerate(route.legs) for own in self._cut(leg)]
        self.logdet += sum(in_parallel(lambda part: self._filter(*part), self._parts, workers))
        if route.middle is not None:
            first, second, both = (self._precisions[step] for step in route.arrivals)
            predicted, logdet = _inverted(first + second - both)
            self.logdet += logdet
            seen.update(route.middle, predicted, self.filtered[route.middle], True)
        self.logdet += seen.logdet()

    def _cut(self, leg: range) -> list[Segment]:
        if (workers := self._workers // len(self.route.legs)) <= 1:
            return [Segment(0, 0, len(leg))]
        slowest = np.abs([chain.transition for chain in self.route.chains]).max(axis=0)[leg]
        return segments(slowest, 1e-6 if self.prior.dtype == np.float32 else 1e-12, workers)

    def _predict(self, step: int, last: Array, out: Array) -> None:
        np.multiply(self.prior, self.route.innovation[step], out=out, dtype=out.dtype)
        if self.route.source[step] is not None:
            _accumulate(out, self.route.carry(step), last.astype(out.dtype, copy=False))

    def _filter(self, leg: int, segment: Segment) -> float:
        """Returns the log-determinant of its prediction of the middle time, if it makes one."""
        predicted, spare = (np.empty_like(self.prior, order="F") for _ in range(2))
        last, times = self.prior, self.route.legs[leg]
        for k in range(segment.begin, segment.stop):
            self._predict(t := times[k], last, predicted)
            last = self.filtered[t] if k >= segment.first else spare
            self.seen.update(t, predicted, last, k >= segment.first)
        arrived = self.route.arrivals and segment.stop == len(times)
        return self._arrive(self.route.arrivals[leg])[0] if arrived else 0.0

    def _arrive(self, step: int) -> tuple[float, float]:
        """Keep the precision of a prediction. Returns its log-determinant and largest inflation."""
        predicted = np.empty(self.prior.shape, self._joining, "F")
        self._predict(step, self.filtered[self.route.source[step] or 0], predicted)
        variances = predicted.diagonal().copy()
        self._precisions[step], logdet = _inverted(predicted)
        inflation = (variances * self._precisions[step].diagonal()).max()
        if not inflation < MOST_INFLATION:
            raise CannotJoin
        return logdet, inflation

    @cached_property
    def _steps(self) -> list[list[tuple[int, Any, Array]]]:
        return [
            [(t, self.route.link(t), self.filtered[t].T) for t in leg] for leg in self.route.legs
        ]

    def solve(self, b: Array, x: Array) -> None:
        """x = V b, both as (times, states, vectors)."""
        weigh, dot = self.seen.weigh, product_for(len(self.prior))
        legs = [[(*step, b[step[0]], x[step[0]]) for step in leg] for leg in self._steps]
        for steps in legs:
            carried = np.zeros_like(b[0])
            for t, phi, filtered, b_t, x_t in steps:
                carried = phi * carried
                carried = np.add(carried, dot(filtered, b_t - weigh(t, carried)), x_t)
        for steps, carried in zip(legs, self._meet(b, x), strict=True):
            for t, phi, filtered, b_t, x_t in reversed(steps):
                x_t += dot(filtered, carried)
                carried += b_t - weigh(t, x_t)
                carried *= phi

    def _meet(self, b: Array, x: Array) -> list[Array]:
        """Set the middle time's mean from the legs' filtered ones. Returns what each takes back."""
        if (middle := self.route.middle) is None:
            return [np.zeros_like(b[0])]
        ends = [
            (self.route.link(step), self._precisions[step].T, x[leg[-1]])
            for step, leg in zip(self.route.arrivals, self.route.legs, strict=False)
        ]
        pull = sum(matmul(precision, phi * mean) for phi, precision, mean in ends)
        x[middle] = matmul(self.filtered[middle].T, (b[middle] + pull).astype(b.dtype))
        return [
            (phi * matmul(precision, x[middle] - phi * mean)).astype(b.dtype)
            for phi, precision, mean in ends
        ]

    def _at_middle(self, step: int) -> Array:
        """An arrival's block of G: Q - Q V Q, for its precision Q."""
        assert self.route.middle is not None
        precision = self._precisions[step].T
        product = matmul(precision, self.filtered[self.route.middle].T.astype(self._joining))
        return (precision - matmul(product, precision)).astype(self.prior.dtype, copy=False).T

    def backward(self, leg: int, segment: Segment) -> Iterator[tuple[int, Array]]:
        """Each step's diagonal block of G on the states, last first. It is then overwritten."""
        later, route = None, self.route
        if route.arrivals and not segment.begin:
            yield (step := route.arrivals[leg]), (later := self._at_middle(step))
            later *= route.carry(step)
        for k in range(segment.begin, segment.stop):
            t, own = route.legs[leg][-1 - k], k >= segment.first
            later = self.seen.smooth(t, self.filtered[t], later, own)
            if own:
                yield t, later
            later *= route.carry(t)

    def _prior_at_middle(self) -> Iterator[tuple[int, Array]]:
        if (middle := self.route.middle) is not None:
            self.seen.smooth(middle, self.filtered[middle], None, True)
            yield (step := self.route.arrivals[-1]), -self._at_middle(step)

    def gradients(self, spans: list[slice]) -> tuple[Array, Array, Array]:
        """Of the log-determinant: in the prior, and for the term in each span of the states, in the
        route's transitions and innovations. It also sets the rows' variances."""
        route, numbered = self.route, list(enumerate(spans))
        by_transition, by_innovation = np.zeros((2, len(spans), len(route.source)))
        transitions = [chain.transition.tolist() for chain in route.chains]

        def smooth(blocks: Iterator[tuple[int, Array]]) -> Array:
            by_prior = np.zeros_like(self.prior)
            for t, block in blocks:
                _accumulate(by_prior, route.innovation[t], block)
                earlier = None if (source := route.source[t]) is None else self.filtered[source]
                for k, own in numbered:
                    by_innovation[k, t] = _inner(block[own, own], self.prior[own, own])
                    if earlier is None:
                        continue
                    for j, other in numbered:
                        shared = _inner(block[own, other], earlier[own, other])
                        by_transition[k, t] += 2 * transitions[j][t] * shared
            return by_prior

        passes = [self.backward(*part) for part in self._parts]
        passes += [self._prior_at_middle()] * bool(route.arrivals)
        by_prior = reduce(np.add, in_parallel(smooth, passes, self._workers))
        return by_prior, by_transition, by_innovation


def _inverted(matrix: Array) -> tuple[Array, float]:
    try:
        return invert(matrix)
    except np.linalg.LinAlgError:
        raise CannotJoin from None


def _accumulate(total: Array, scale: Any, x: Array) -> None:
    if isinstance(scale, float):
        routine("axpy", x.dtype)(x.T.reshape(-1), total.T.reshape(-1), x.size, scale)
    else:
        total += scale * x


def _inner(a: Array, b: Array) -> float:
    return routine("dot", a.dtype)(a.ravel("F"), b.ravel("F"))
