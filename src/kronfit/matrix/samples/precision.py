"""The precision to which the data were recorded, as their digits show it."""

import numpy as np

from kronfit.arrays import Array

_FEWEST, _MOST = 12, 1000  # entries that are examined
_DIGITS = 12  # beyond these, rounding cannot be told from that of the arithmetic


def rounding_variances(entries: Array, stored: float, squares: Array) -> Array | None:
    """The variance that rounding adds to cells with these mean squares; None if there is none.

    `entries` are some of the data, stored with the relative error `stored`. They may have been cut
    to a number of decimals, to significant digits, or to single precision. A step h adds h^2 / 12
    (Sheppard 1897).
    """
    entries = entries.ravel()[:: max(1, entries.size // _MOST) | 1]
    sizes = np.abs(entries[np.isfinite(entries) & (entries != 0)])
    if len(sizes) < _FEWEST:
        return None
    single = sizes.max() < 1e38 and (sizes.astype(np.float32) == sizes).all()
    stored = max(stored, 6e-8 * single)
    if not single and _digits(sizes[:_FEWEST], stored) is None:
        return None
    variances = squares * (stored**2 / 3)
    if (digits := _digits(sizes, stored)) is None:
        return variances if single else None
    step = 10.0 ** (np.floor(np.log10(sizes)) + 1 - digits).min()
    # The step of the last significant digit is between a tenth of this share and all of it.
    relative = 0.6 * 10.0 ** (1 - digits.max())
    return np.maximum(variances, np.maximum(step**2, relative**2 * squares) / 12)


def _digits(sizes: Array, stored: float) -> Array | None:
    """The significant digits of each positive number, if all have few."""
    most = min(_DIGITS, int(-np.log10(stored)) - 1)
    shifted = (sizes / 10.0 ** np.floor(np.log10(sizes)))[:, None] * 10.0 ** np.arange(most)
    whole = np.abs(shifted - np.round(shifted)) <= 2 * stored * shifted
    return whole.argmax(axis=1) + 1 if whole[:, -1].all() else None
