"""First-order linear recursions, which are the solves with a bidiagonal matrix."""

import math

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import routine

WIDE = 200  # from this many series, a Python loop over the steps beats LAPACK
LONG, LARGE = 256, 30_000  # the steps and entries from which a loop over blocks of steps does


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
    if steps >= LONG and width > 1 and x.size >= LARGE:
        if backward:
            _in_blocks(np.roll(link[::-1], 1, axis=0), x[:, ::-1])
        else:
            _in_blocks(link, x)
        return x
    band = np.zeros((link.size, 2), x.dtype)
    band[:-1, 1] = -link.T.ravel()[1:]
    series = np.ascontiguousarray(x.transpose(0, 2, 1)).reshape(-1, link.size)
    solved, _ = routine("tbtrs", x.dtype)(band.T, series.T, "L", "T" if backward else "N", "U", 1)
    return np.ascontiguousarray(solved.T.reshape(count, width, steps).transpose(0, 2, 1))


def _in_blocks(link: Array, x: Array) -> None:
    """All blocks of steps side by side, once to find how each ends from a start of zero, and again
    from its true start (Wang 1981)."""
    count, steps, width = x.shape
    length = math.isqrt(steps) // 2
    whole = steps - steps % length
    by_block = x[:, :whole].reshape(count, -1, length, width).transpose(2, 0, 1, 3)
    links = link[:whole].reshape(-1, length, link.shape[1]).transpose(1, 0, 2)
    y, links = by_block.copy(), np.broadcast_to(links, by_block[:, 0].shape).astype(x.dtype, "C")
    ends = y[0].copy()
    for k in range(1, length):
        ends *= links[k]
        ends += y[k]
    y[0, :, 1:] += links[0, 1:] * recur(links.prod(axis=0), ends)[:, :-1]
    for k in range(1, length):
        y[k] += links[k] * y[k - 1]
    by_block[...] = y
    for t in range(whole, steps):
        x[:, t] += link[t] * x[:, t - 1]
