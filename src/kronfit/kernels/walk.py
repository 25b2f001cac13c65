"""The random walk in continuous time."""

from copy import copy
from typing import Any, Self

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.base import Chain, Kernel, Values
from kronfit.kernels.centring import Centring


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
