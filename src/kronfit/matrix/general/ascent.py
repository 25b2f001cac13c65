"""Maximising an objective by limited-memory BFGS (Nocedal 1980), and checking the curvature.

It starts from Fisher scoring, which to first order is an EM step. Unlike the usual method, each
iterate has its own whitened coordinates; those of near iterates are treated as the same.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import inner
from kronfit.linalg.krylov import eigenvalues_exceed
from kronfit.matrix.general.objective import GeneralModel, Iterate, Value
from kronfit.progress import progress

ITERATIONS = 2000
_MEMORY = 10
_RELEASES = 3  # times that parameters may leave the bounds on which they rested
_STALLED = 1e-6  # below this, a residual that will not fall is rounding
_RUNAWAY = 40.0  # a change of a log standard deviation that no real maximum needs


@dataclass(frozen=True)
class Ascent:
    """`failure` says why the point is not a maximum; it is empty if it is one.

    `df_variance` and `scale_slope` say how uncertain log df is, and how log scale follows it.
    """

    model: GeneralModel
    point: Iterate
    value: Value
    failure: str = ""
    trace: Sequence[tuple[float, float]] = ()
    df_variance: float = 0.0
    scale_slope: float = 0.0

    @property
    def residual(self) -> float:
        return unfold.norm(self.value.score) * max(self.model.samples.axes.shape) ** 0.5

    @property
    def probe(self) -> float:
        return max(1e-6, 10 * self.point.noise**0.5)

    def failed(self, reason: str) -> "Ascent":
        return replace(self, failure=reason)

    def hessian(self, vector: Array) -> Array:
        size = self.probe / unfold.norm(vector)
        nearby = self.model.at(self.model.moved(self.point, size * vector))
        change = self.model.allowed(self.point, (self.value.score - nearby.score) / size)
        return change + self.model.pinned(self.point, vector)

    def is_strict_maximum(self, rng: np.random.Generator) -> bool:
        """Conjugate gradients cannot solve for a random vector if any direction is flat."""
        floor = 10 * self.probe + 10 * self.residual
        vector = self.model.random_tangent(self.point, rng)
        try:
            return eigenvalues_exceed(self.hessian, floor, vector, 1e-5, 1000)
        except np.linalg.LinAlgError:  # even the probe's step made a factor singular
            return False

    def inflation(self, rng: np.random.Generator) -> list[float]:
        """For each factor and the scale, the variance of its estimate over that for normal data."""
        found = []
        for block in self.point.blocks[:-1]:
            vector = np.zeros_like(self.value.score)
            vector[block] = self.model.random_tangent(self.point, rng)[block]
            square = inner(vector, vector)
            found.append(square / inner(vector, self.hessian(vector)) if square else 1.0)
        return found


def _direction(score: Array, memory: deque[tuple[Array, Array, float]]) -> Array:
    step, weights = score.copy(), []
    for s, y, product in reversed(memory):
        weights.append(inner(s, step) / product)
        step -= weights[-1] * y
    if memory:
        step *= memory[-1][2] / inner(memory[-1][1], memory[-1][1])
    for (s, y, product), weight in zip(memory, reversed(weights), strict=True):
        step += (weight - inner(y, step) / product) * s
    return step


def _line_search(state: Ascent, step: Array) -> tuple[Array, Ascent] | None:
    model, before = state.model, state.value
    step = step * (2.0 / max(state.point.step_size(step), 2.0))
    flat = 1e-14 * max(abs(before.objective), 10.0) + 10 * state.point.noise
    for _ in range(12):
        slope = inner(step, before.score)
        try:
            point = model.moved(state.point, step)
            value = model.at(point)
        except np.linalg.LinAlgError:
            pass
        else:
            gain = before.objective - value.objective
            # Once the objective is flat to rounding, the slope at the far end has to judge.
            if gain > 1e-4 * slope + flat or (
                gain > -flat and inner(step, value.score) > -0.8 * slope
            ):
                return step, replace(state, point=point, value=value)
        step = 0.3 * step
    return None


def _is_singular(point: Iterate, first: Iterate) -> bool:
    pairs = zip(point.factors, first.factors, strict=True)
    drift = max(np.abs(np.log(a.root.diagonal() / b.root.diagonal())).max() for a, b in pairs)
    return point.noise > 1e-6 or drift > _RUNAWAY or any(f.at_boundary for f in point.factors)


def ascend(
    model: GeneralModel, point: Iterate, tolerance: float, limit: int | None = None
) -> Ascent:
    trace: list[tuple[float, float]] = []
    state = Ascent(model, point, model.at(point), trace=trace)
    memory: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    limit, releases = limit or ITERATIONS, _RELEASES
    with progress("Fitting the Kronecker MLE") as report:
        while True:
            factors = tuple(factor.resting() for factor in state.point.factors)
            if releases and state.residual <= max(tolerance, _STALLED):
                pairs = zip(factors, state.value.covariances, strict=True)
                freed = tuple(factor.released(covariance) for factor, covariance in pairs)
                releases, factors = releases - (freed != factors), freed
            if factors != state.point.factors:
                here = replace(state.point, factors=factors)
                state = replace(state, point=here, value=state.model.at(here))
                memory.clear()
            trace.append((state.value.loglik, residual := state.residual))
            report.advance(note=f"residual {residual:.1e}")
            if _is_singular(state.point, point):
                return state.failed("The likelihood kept rising as a factor became singular.")
            if residual <= max(tolerance, 100 * state.point.noise):
                return state
            if len(trace) > limit:
                return state.failed(f"The fit was still moving after {limit} iterations.")
            found = _line_search(state, _direction(state.value.score, memory))
            if found is None and memory:
                memory.clear()
                found = _line_search(state, state.value.score)
            if found is not None:
                step, after = found
                change, state = state.value.score - after.value.score, after
                if (product := inner(step, change)) > 1e-10 * inner(step, step):
                    memory.append((step, change, product))
            elif state.model is model and (shift := state.point.shift) is not None:
                # An outlier can put the first mean so far off that subtracting it costs digits.
                centred = replace(model, coefficients=model.coefficients + shift)
                here = replace(state.point, shift=np.zeros_like(shift))
                state = Ascent(centred, here, centred.at(here), trace=trace)
            elif residual > _STALLED:
                return state.failed(f"The fit stalled with a residual of {residual:.1e}.")
            else:
                return state
