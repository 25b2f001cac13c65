"""First-order linear recursions, which are the solves with a bidiagonal matrix."""

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import routine

WIDE = 200  # from this many series, a Python loop over the steps beats LAPACK


def recur(link: Array, x: Array, backward: bool = False) -> Array:
    """y[t] = x[t] + link[t] y[t - 1] along the middle axis of `x`, which may be overwritten.

    `link` has one row a step, the first of them zero, and one column or one for each series.
    Backward is the transpose: y[t] = x[t] + link[t + 1] y[t + 1].
    """
    count, steps, width = x.shape
    if count * width >= WIDE or steps < 4:
        rows = x.transpose(1, 0, 2)
        for t in range(steps - 1, 0, -1) if backward else range(1, steps):
            source, target = (rows[t], rows[t - 1]) if backward else (rows[t - 1], rows[t])
            target += link[t] * source
        return x
    band = np.zeros((link.size, 2), x.dtype)
    band[:-1, 1] = -link.T.ravel()[1:]
    series = np.ascontiguousarray(x.transpose(0, 2, 1)).reshape(-1, link.size)
    solved, _ = routine("tbtrs", x.dtype)(band.T, series.T, "L", "T" if backward else "N", "U", 1)
    return np.ascontiguousarray(solved.T.reshape(count, width, steps).transpose(0, 2, 1))
