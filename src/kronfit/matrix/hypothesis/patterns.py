"""The structures that a test can put on one factor, each fitted to a whole batch at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels import AR1, CompoundSymmetric

_GRID = np.linspace(-1, 1, 33)


@dataclass(frozen=True)
class Pattern:
    """A family of factors, closed under scaling. `times` places the levels of an AR(1) one."""

    kind: str
    times: tuple[float, ...] = ()

    def on(self, window: slice) -> "Pattern":
        return Pattern(self.kind, self.times[window])

    @cached_property
    def _signed(self) -> bool:
        """Whether the AR(1) kernel allows a negative rho at these times."""
        return AR1().parameters(np.sort(self.times)[:, None])[0].low < 0

    def closest(self, scatter: Array) -> Array:
        """The most likely "cs" or "ar1" covariance for each of a stack of sample covariances."""
        if self.kind == "ar1":
            return _autoregressive(scatter, np.array(self.times), self._signed)
        size, trace = scatter.shape[-1], np.einsum("bii->b", scatter)[:, None, None]
        rho: Any = (scatter.sum(axis=(1, 2), keepdims=True) / trace - 1) / (size - 1)
        return trace / size * CompoundSymmetric().evaluate(np.eye(size, dtype=bool), {"rho": rho})


IDENTITY, DIAGONAL, UNSTRUCTURED = map(Pattern, ("identity", "diagonal", "unstructured"))


def _autoregressive(scatter: Array, times: Array, signed: bool) -> Array:
    """Search rho on ever finer grids. The likelihood needs three sums for each distinct gap."""
    order = np.argsort(times)
    before, after = order[:-1], order[1:]
    steps = np.diff(times[order])
    unit = 1.0 if signed else steps.min()
    gaps, which, counts = np.unique(steps / unit, return_inverse=True, return_counts=True)
    member = np.eye(len(gaps))[which]
    late, cross, early = (
        (scatter[:, i, j] @ member)[:, None]
        for i, j in ((after, after), (after, before), (before, before))
    )
    first = scatter[:, order[0], order[0], None]
    rows = np.arange(len(scatter))
    centre, radius = np.zeros(len(scatter)), 14.0
    while radius > 1e-6:
        grid = centre[:, None] + radius * _GRID
        rho = np.tanh(np.clip(grid, -14, 14))
        rho = rho if signed else np.abs(rho)
        decay = rho[..., None] if gaps[-1] == 1 else rho[..., None] ** gaps
        fresh = 1 - decay**2
        total = first + ((late - decay * (2 * cross - decay * early)) / fresh).sum(axis=2)
        best = np.argmin(len(times) * np.log(total) + (np.log(fresh) * counts).sum(axis=2), axis=1)
        centre, radius = grid[rows, best], radius / 16
    lags = np.abs(np.subtract.outer(times, times)) / unit
    lags = np.round(lags) if signed else lags
    return (total[rows, best] / len(times))[:, None, None] * rho[rows, best, None, None] ** lags
