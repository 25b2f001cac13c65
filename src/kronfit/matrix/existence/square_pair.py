"""The closed form for two square samples, on which flip-flop is very slow.

If Y1^-1 Y2 = V L V^-1, the samples split along V, and V V* is a maximising column precision. This
is the canonical form of a matrix pencil, as Drton, Kuriki and Hoff (2021) use it.
"""

from math import cos, sin

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.matrix.samples.residuals import Residuals


def _rotated(pairs: Array) -> tuple[Array, Array]:
    """Any rotation of a pair has the same fit, and almost any makes the first invertible."""
    a, b = np.moveaxis(pairs, -3, 0)
    return cos(1) * a + sin(1) * b, cos(1) * b - sin(1) * a


def is_regular(residuals: Residuals) -> bool:
    """Whether these are a square pair with an invertible combination, and so bounded."""
    if residuals.count != 2 or residuals.dims != residuals.dims[:1] * 2:
        return False
    sizes = scipy.linalg.svdvals(_rotated(residuals.gathered())[0])
    noise = residuals.rounding * (1 + residuals.offsets.max()) ** 0.5
    return bool(sizes[-1] > 100 * noise * sizes[0])


def precision_root(pair: Array) -> Array:
    """A real root of V V*. It is singular, or nearly so, if there is no maximum."""
    vectors = scipy.linalg.eig(pair[1], pair[0])[1]
    return np.hstack([vectors.real, vectors.imag])


def maxima(pairs: Array) -> tuple[Array, Array]:
    """For a stack of pairs: the fitted log-determinant per cell, and the whitened diagonals."""
    first, second = _rotated(pairs)
    size, values = pairs.shape[-1], np.linalg.eigvals(np.linalg.solve(first, second))
    norms = 1 + np.abs(values) ** 2
    logdet = 2 * np.linalg.slogdet(first).logabsdet / size + np.log(norms / (2 * size)).mean(axis=1)
    blocks = np.stack([np.ones_like(values), values], axis=1) / np.sqrt(norms)[:, None]
    return logdet, np.concatenate([blocks.real, blocks.imag], axis=2)
