"""Maximising a `Model` by limited-memory BFGS from Fisher scoring, and checking the curvature.

A scoring step is to first order an EM step, so this is EM with quasi-Newton acceleration. Each
point has its own whitened coordinates, but those of near points nearly agree.
"""

from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner
from kronfit.matrix.existence.descent import conjugate_gradients
from kronfit.matrix.general.model import Model, Point, Value
from kronfit.matrix.samples import unfold
from kronfit.progress import progress

ITERATIONS = 2000
_MEMORY = 10
_STALLED = 1e-6  # below this, a residual that will not fall is rounding
_RUNAWAY = 40.0  # a change of a log standard deviation that no real maximum needs


@dataclass
class Ascent:
    """`failure` says why the point is not a maximum; it is empty if it is one."""

    model: Model
    point: Point
    value: Value
    failure: str = ""
    trace: list[tuple[float, float]] = field(default_factory=list)

    @property
    def residual(self) -> float:
        return unfold.norm(self.value.score) * max(self.model.samples.axes.shape) ** 0.5

    @property
    def probe(self) -> float:
        return max(1e-6, 10 * self.model.noise(self.point) ** 0.5)

    def hessian(self, vector: Array) -> Array:
        size = self.probe / unfold.norm(vector)
        nearby = self.model.at(self.model.moved(self.point, size * vector))
        return self.model.allowed(self.point, (self.value.score - nearby.score) / size)

    def is_strict_maximum(self, rng: np.random.Generator) -> bool:
        """Conjugate gradients cannot solve for a random vector if any direction is flat."""
        floor = 10 * self.probe + 10 * self.residual
        vector = self.model.random_tangent(self.point, rng)
        found = conjugate_gradients(self.hessian, vector, 1e-6, 1000, floor)
        return found.residual < 1e-5 * found.survival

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


def _line_search(state: Ascent, step: Array) -> tuple[Array, Point, Value] | None:
    model, before = state.model, state.value
    step = step * (2.0 / max(state.point.reach(step), 2.0))
    flat = 1e-14 * max(abs(before.objective), 10.0) + 10 * model.noise(state.point)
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
                return step, point, value
        step = 0.3 * step
    return None


def ascend(model: Model, point: Point, tolerance: float, limit: int | None = None) -> Ascent:
    state = Ascent(model, point, model.at(point))
    memory: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    first = [factor.root.diagonal() for factor in point.factors]
    limit, recentred = limit or ITERATIONS, False
    with progress("Fitting the Kronecker MLE") as report:
        for iteration in range(limit + 1):
            state.trace.append((state.value.loglik, state.residual))
            report.advance(note=f"residual {state.residual:.1e}")
            noise, factors = model.noise(state.point), state.point.factors
            drift = max(
                np.abs(np.log(f.root.diagonal() / d)).max()
                for f, d in zip(factors, first, strict=True)
            )
            edge = any(getattr(factor, "at_boundary", False) for factor in factors)
            if noise > 1e-6 or drift > _RUNAWAY or edge:
                state.failure = "The likelihood kept rising as a factor became singular."
                break
            if state.residual <= max(tolerance, 100 * noise):
                break
            if iteration == limit:
                state.failure = f"The fit was still moving after {limit} iterations."
                break
            found = _line_search(state, _direction(state.value.score, memory))
            if found is None and memory:
                memory.clear()
                found = _line_search(state, state.value.score)
            if found is None and not recentred and state.point.shift is not None:
                # An outlier can put the first mean so far off that subtracting it costs digits.
                shift, recentred = state.point.shift, True
                state.model = replace(model, coefficients=model.coefficients + shift)
                state.point = replace(state.point, shift=np.zeros_like(shift))
                state.value = state.model.at(state.point)
                continue
            if found is None:
                if state.residual > _STALLED:
                    state.failure = f"The fit stalled with a residual of {state.residual:.1e}."
                break
            step, state.point, value = found
            change, state.value = state.value.score - value.score, value
            if (product := inner(step, change)) > 1e-10 * inner(step, step):
                memory.append((step, change, product))
    return state
