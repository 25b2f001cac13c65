"""A recursion along a Markov axis, cut into segments for several cores.

A Kalman filter forgets how it started, at least as fast as the prior's squared correlations fall
(Anderson and Moore 1979, chapter 4). So a segment can start afresh some steps early, and is then
right to within rounding from its own first step.
"""

import math
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array

WORTHWHILE = 0.85  # of the whole recursion: the most that the longest segment may take


class Segment(NamedTuple):
    """The steps from `begin` up to `first` only warm it up. Its own end before `stop`."""

    begin: int
    first: int
    stop: int


def segments(transition: Array, tolerance: float, workers: int) -> list[Segment]:
    """They take equal numbers of steps, and serve for a backward recursion too, counted from the
    end."""
    steps = len(transition)
    forgotten = np.cumsum(-2 * np.log(np.clip(np.abs(transition), 1e-30, 1.0)))
    ends = np.searchsorted(forgotten, forgotten - math.log(tolerance))
    warm_up = int((ends - np.arange(steps)).max())
    own = math.ceil((steps - warm_up) / workers)
    if warm_up + own > WORTHWHILE * steps:
        return [Segment(0, 0, steps)]
    return [
        Segment(begin, begin + warm_up * (begin > 0), min(begin + warm_up + own, steps))
        for begin in range(0, steps - warm_up, own)
    ]
