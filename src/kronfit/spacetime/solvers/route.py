"""The order in which a filter visits the times.

A Gaussian Markov chain is Markov backwards too. So two cores can filter from its two ends, and meet
at a time in the middle, as in the two-filter smoother (Fraser and Potter 1969).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels.base import Chain
from kronfit.linalg.recursion import recur


class Route:
    """Step t predicts time t from the time `source[t]`, by the `chains` of the stacked terms.

    Without a `middle` there is one leg, from the first time to the last. With one there are two,
    and that time is predicted by three `arrivals`: from each leg, and from nothing.
    """

    def __init__(self, chains: Sequence[Chain], sizes: Sequence[int], middle: int | None) -> None:
        self._forward, self.middle, times = chains, middle, len(chains[0].transition)
        self.chains, self.legs, self.arrivals = chains, [range(times)], list[int]()
        self.times = times
        self.source: list[int | None] = [None, *range(times - 1)]
        if middle is not None:
            self.chains = [_folded(chain, middle) for chain in chains]
            self.legs = [range(middle), range(times - 1, middle, -1)]
            self.source[middle + 1 :] = [*range(middle + 2, times), None, middle + 1, None]
            self.arrivals = [middle, times, times + 1]
        # By step: a float for one term, and a value for each state for several.
        self.transition, self.innovation = (
            parts[0].tolist() if len(sizes) == 1 else np.repeat(np.transpose(parts), sizes, axis=1)
            for parts in zip(*self.chains, strict=True)
        )

    def carry(self, step: int) -> Any:
        """What the step multiplies a covariance by."""
        phi = self.transition[step]
        return phi * phi if isinstance(phi, float) else np.outer(phi, phi).T

    def link(self, step: int) -> Any:
        """What it multiplies columns of means by."""
        phi = self.transition[step]
        return phi if isinstance(phi, float) else phi[:, None]

    def unfolded(self, term: int, gradient: Chain) -> Chain:
        """From a gradient in one of the `chains`, that in the term's own."""
        if self.middle is None:
            return gradient
        (phi, q), after = self._forward[term], slice(self.middle + 1, None)
        v, times = _variances(self._forward[term]), len(phi)
        ratio = v[self.middle : -1] / v[after]
        by_link, by_noise = (
            np.r_[own[times], own[self.middle + 1 : times - 1]] for own in gradient
        )
        by_log_ratio = (by_link * phi[after] + by_noise * q[after]) * ratio
        by_v = np.zeros(times)
        by_v[[self.middle, -1]] = gradient.innovation[[times + 1, times - 1]]
        by_v[self.middle : -1] += by_log_ratio / v[self.middle : -1]
        by_v[after] -= by_log_ratio / v[after]
        by_v = recur(phi[:, None] ** 2, by_v[None, :, None], backward=True).ravel()
        by_phi, by_q = (
            np.r_[own[: self.middle + 1], later * ratio]
            for own, later in zip(gradient, (by_link, by_noise), strict=True)
        )
        return Chain(by_phi + 2 * phi * np.r_[0.0, v[:-1]] * by_v, by_q + by_v)


def _variances(chain: Chain) -> Array:
    return recur(chain.transition[:, None] ** 2, chain.innovation[None, :, None].copy()).ravel()


def _folded(chain: Chain, middle: int) -> Chain:
    """Backwards, a step's transition and innovation are both scaled by the ratio of variances."""
    v, before = _variances(chain), slice(middle + 1)
    phi, q = (own[middle + 1 :] * v[middle:-1] / v[middle + 1 :] for own in chain)
    return Chain(
        np.r_[chain.transition[before], phi[1:], 0.0, phi[0], 0.0],
        np.r_[chain.innovation[before], q[1:], v[-1], q[0], v[middle]],
    )
