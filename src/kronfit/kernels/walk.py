"""Random walks of the first and second order, in continuous time."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.errors import InputError, NotEstimableError
from kronfit.kernels.base import Chain, Kernel, Values
from kronfit.kernels.centring import Centring

LONGEST_SPARSE = 40  # times, beyond which a second-order walk's sparse form loses too many digits


class RW1(Kernel):
    """A walk with variance 1 per unit of time, less its mean over the fitted times.

    That is the intrinsic model with its sum-to-zero constraint (Rue and Held 2005, chapter 3). An
    `anchored` walk is instead 0 one unit before the first time, and walks backwards before that.
    """

    name = "rw1"
    domain = "time"
    times: Array | None = None
    anchor = 0.0

    def __init__(self, anchored: bool = False, **fixed: float) -> None:
        if not isinstance(anchored, bool):
            raise InputError(f"anchored must be True or False, not {anchored!r}.")
        super().__init__(**fixed)
        self.anchored = anchored

    def in_version(self, version: int) -> Kernel:
        return RW1(anchored=True) if version == 1 else self

    def bind(self, points: Array) -> Self:
        bound = copy(self)
        if bound.times is None:
            bound.times = np.sort(points[:, 0])
            gap = np.ptp(points) / (len(points) - 1) if len(points) > 1 else 1.0
            bound.anchor = float(points.min() - (1.0 if self.anchored else gap))
        return bound

    def _centring(self, t: Array) -> Array:
        """h, such that centring adds h(s) + h(t) to the covariance. Times count from the anchor."""
        if self.anchored:
            return np.zeros_like(t)
        assert self.times is not None
        own = self.times - self.anchor
        before = np.r_[0.0, np.cumsum(own)]

        def with_mean(t: Array) -> Array:
            rank = np.searchsorted(own, t)
            return (before[rank] + (len(own) - rank) * np.maximum(t, 0.0)) / len(own)

        return with_mean(own).mean() / 2 - with_mean(t)

    def geometry(self, a: Array, b: Array) -> Any:
        return a[:, :1] - self.anchor, b[:, 0] - self.anchor

    def evaluate(self, geometry: Any, values: Values) -> Array:
        s, t = geometry
        walk = np.where(s * t > 0, np.minimum(np.abs(s), np.abs(t)), 0.0)
        return walk + self._centring(s) + self._centring(t)

    def diagonal(self, points: Array, values: Values) -> Array:
        t = points[:, 0] - self.anchor
        return np.abs(t) + 2 * self._centring(t)

    def chain(self, points: Array, values: Values) -> Chain | None:
        if not self.anchored:
            return None
        t = points[:, 0] - self.anchor
        shared = np.r_[0.0, self.evaluate((t[1:], t[:-1]), values)]
        phi = shared / np.r_[1.0, np.maximum(np.abs(t[:-1]), 1e-300)]
        return Chain(phi, np.abs(t) - phi * shared)

    def markov_parts(self) -> list[Kernel]:
        if self.anchored:
            return []
        walk = copy(self)
        walk.anchored = True
        return [walk, Centring(1, self._shifted), Centring(-1, self._shifted)]

    def _shifted(self, points: Array, sign: int) -> Array:
        assert self.times is not None
        size = (self.times[-1] - self.anchor) / 4
        return (self._centring(points - self.anchor) + sign * size) / np.sqrt(2 * size)

    def sparse_basis(self, points: Array) -> tuple[Any, Any] | None:
        """Differences of adjacent times span the series that sum to zero over these times."""
        if self.anchored or len(points) < 2:
            return None
        shape = len(points), len(points) - 1
        basis = sparse.eye_array(*shape) - sparse.eye_array(*shape, k=-1)
        steps = basis.T @ basis
        return basis, steps @ sparse.diags_array(1 / np.diff(points[:, 0])) @ steps

    def describe(self, values: Values) -> list[str]:
        return ["0 one unit before the first time" if self.anchored else "sums to zero over time"]


class RW2(Kernel):
    """A walk whose second differences over the usual gap have variance 1, less its straight line
    through the fitted times. The line's slope is a fixed effect.

    At whole numbers of gaps, (h^3 - h) / 12 is the generalised covariance of the second-order walk
    of Rue and Held (2005, section 3.4). It is valid at any other lag h too.
    """

    name = "rw2"
    domain = "time"
    middle: float
    gap: float
    _among: Array
    times: Array | None = None

    def bind(self, points: Array) -> Self:
        if self.times is not None:
            return self
        if len(points) < 3:
            raise NotEstimableError("rw2 needs three or more times. Use rw1.")
        bound, times = copy(self), np.sort(points[:, 0])
        bound.middle, bound.gap = times.mean(), float(np.median(np.diff(times)))
        bound.times = (times - bound.middle) / bound.gap
        bound._among = bound._with_line(bound.times).T @ bound._line(bound.times)
        return bound

    def _line(self, t: Array) -> Array:
        """A constant and a slope, which are orthonormal over the fitted times."""
        assert self.times is not None
        return np.c_[np.full(len(t), len(self.times) ** -0.5), t / np.linalg.norm(self.times)]

    def _with_line(self, t: Array) -> Array:
        assert self.times is not None
        return _generalised(t[:, None] - self.times) @ self._line(self.times)

    def geometry(self, a: Array, b: Array) -> Any:
        return (a[:, 0] - self.middle) / self.gap, (b[:, 0] - self.middle) / self.gap

    def evaluate(self, geometry: Any, values: Values) -> Array:
        s, t = geometry
        left, right = self._line(s), self._line(t)
        removed = left @ (self._with_line(t) - right @ self._among).T + self._with_line(s) @ right.T
        return _generalised(s[:, None] - t) - removed

    def unpenalised(self, points: Array) -> Mapping[str, Array]:
        return {"slope": points[:, 0] - self.middle}

    def sparse_basis(self, points: Array) -> tuple[Any, Any] | None:
        """Second differences span the series that have no straight part."""
        if len(points) > LONGEST_SPARSE:
            return None
        t = self.geometry(points, points)[0]
        steps = np.diff(np.diff(np.eye(len(t)), axis=0) / np.diff(t)[:, None], axis=0)
        gram = steps @ steps.T
        precision = gram @ np.linalg.solve(steps @ _generalised(t[:, None] - t) @ steps.T, gram)
        return steps.T, np.where(np.abs(precision) > 1e-9, precision, 0.0)

    def describe(self, values: Values) -> list[str]:
        return [
            f"sums to zero over time; the variance is of second differences at lag {self.gap:g}"
        ]


def _generalised(lag: Array) -> Array:
    return np.abs(lag) * (lag * lag - 1) / 12
