"""A costly function of one positive variable, tabulated once as a cubic Hermite spline.

The knots are the floats with few binary digits. They crowd towards 0, where a correlation may not
be smooth, and a value's interval is read off its leading bits with no search.
"""

from collections.abc import Callable

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import CACHED

LOWEST, HIGHEST = 2.0**-17, 2.0**8
_DROPPED = 52 - 9  # binary digits: 512 intervals to each doubling leave an error near 1e-13


def _interval(x: Array) -> Array:
    return x.view(np.int64) >> _DROPPED


_FIRST, _LAST = _interval(np.array([LOWEST, HIGHEST])).tolist()
KNOTS = (np.arange(_FIRST, _LAST + 1) << _DROPPED).view(float)


class Spline:
    """Through `values` and `slopes` at the `KNOTS`. Below those, `exact` is called instead."""

    def __init__(self, values: Array, slopes: Array, exact: Callable[[Array], Array]) -> None:
        x, width, slope = KNOTS[:-1], np.diff(KNOTS), slopes[:-1]
        secant = np.diff(values) / width
        cubic = (slope + slopes[1:] - 2 * secant) / width**2
        square = (secant - slope) / width - cubic * width
        # In powers of the variable itself, which saves finding its distance from the knot.
        self._coefficients = (
            cubic,
            square - 3 * cubic * x,
            slope + x * (3 * cubic * x - 2 * square),
            values[:-1] - x * (slope + x * (cubic * x - square)),
        )
        self._exact = exact

    def __call__(self, x: Array) -> Array:
        """For x from 0 up to `HIGHEST`."""
        flat, (cubic, *lower) = np.ravel(x), self._coefficients
        result = np.empty(flat.size)
        for start in range(0, flat.size, CACHED):
            own, total = (whole[start : start + CACHED] for whole in (flat, result))
            interval = _interval(own)
            interval -= _FIRST
            cubic.take(interval, out=total, mode="clip")
            for coefficient in lower:
                total *= own
                total += coefficient.take(interval, mode="clip")
            if interval.min() < 0:
                below = np.flatnonzero(interval < 0)
                total[below] = self._exact(own[below])
        return result.reshape(x.shape)
