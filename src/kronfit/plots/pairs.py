"""Pairs of rows at a given lag in time, without forming all pairs."""

import numpy as np

from kronfit.arrays import Array, Rng


class Pairs:
    """Rows pair up only within a group. `times` are distinct and ascending; `when` indexes them."""

    def __init__(self, groups: Array, times: Array, when: Array) -> None:
        keys = groups.astype(np.int64) * len(times) + when
        self.order = np.argsort(keys, kind="stable")
        self.keys, self.times, self.when = keys[self.order], times, when[self.order]

    def within(self, low: float, high: float, most: int, rng: Rng) -> tuple[Array, Array]:
        """Each pair with low <= lag < high once, or a uniform sample if there are over `most`."""
        base = self.keys - self.when
        first, end = (
            np.searchsorted(
                self.keys, base + np.searchsorted(self.times, self.times + lag)[self.when]
            )
            for lag in (low, high)
        )
        first = np.maximum(first, np.arange(1, len(first) + 1))
        ends = np.cumsum(np.maximum(end - first, 0))
        total = int(ends[-1])
        picks = np.arange(total) if total <= most else np.sort(rng.integers(total, size=most))
        left = np.searchsorted(ends, picks, side="right")
        return self.order[left], self.order[end[left] - (ends[left] - picks)]
