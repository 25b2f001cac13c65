"""The series in the Tweedie density, at a bounded cost a row for any parameters.

It is that of Dunn and Smyth (2005), who sum every term that matters for each row.
A positive Tweedie value is a sum of j gamma variables of shape alpha, with j Poisson. Let m be
the mean of j when the mean of y equals y. Stirling's formula, with error c, turns the sum over j
into

    g(m, alpha) = log sum_j exp(-(1 + alpha) B(j, m) - c(j) - c(alpha j)),
    B(j, m) = j log(j / m) - j + m,

whose terms peak near j = m, with a width of sqrt(m / (1 + alpha)). Rows of similar m share one
short table of terms. Across a wide peak every k-th term is enough (the trapezoid rule converges
geometrically), and for a very wide one the first term of the expansion in 1 / m is.
"""

import numpy as np

from kronfit.arrays import Array
from kronfit.spacetime.families.special import digamma_excess, stirling_error

_DROP = 40.0  # Terms below exp(-40) of the largest are left out.
_GROUP_WIDTH = 3.0  # In sqrt((1 + alpha) m), on which scale every peak has width 1/2.
_EXPANSION_FROM = 1e5
_CHUNK = 2048


def log_series(log_m: Array, alpha: float) -> Array:
    """Three rows: g, and its derivatives in log m and in alpha."""
    kappa = 1 + alpha
    out = np.full((3, log_m.size), np.nan)
    wide = log_m > np.log(_EXPANSION_FROM / min(alpha, 1.0))
    inverse = np.exp(-log_m[wide])
    correction = (1 / (24 * kappa) + 1 / 12 + 1 / (12 * alpha)) * inverse
    out[0, wide] = (log_m[wide] + np.log(2 * np.pi / kappa)) / 2 - correction
    out[1, wide] = 0.5 + correction
    out[2, wide] = (1 / (24 * kappa**2) + 1 / (12 * alpha**2)) * inverse - 0.5 / kappa

    rows = np.flatnonzero(~wide & np.isfinite(log_m))
    width = _GROUP_WIDTH * np.clip(np.sqrt(_CHUNK / (rows.size + 1)), 1, 4)  # few rows, few tables
    group = (np.sqrt(kappa) * np.exp(log_m[rows] / 2) / width).astype(np.int32)
    order = np.argsort(group, kind="stable")
    for members in np.split(rows[order], np.flatnonzero(np.diff(group[order])) + 1):
        for first in range(0, members.size, _CHUNK):
            chunk = members[first : first + _CHUNK]
            out[:, chunk] = _sum_terms(log_m[chunk], alpha)
    return out


def window(low: Array, high: Array, kappa: float) -> tuple[Array, Array]:
    """The first and last j that matter to exp(-kappa B(j, m)), for m from `low` to `high`."""
    first = np.floor(np.maximum(np.sqrt(low) - np.sqrt(_DROP / kappa), 0.0) ** 2)
    return first, np.ceil((np.sqrt(high) + np.sqrt(_DROP / 2 / kappa)) ** 2) + 1


def stride(first: Array, kappa: float) -> Array:
    """A step over j, from `first` on, that loses nothing to double precision."""
    return np.maximum(np.floor(np.sqrt(first / kappa) / 1.5), 1.0)


def _sum_terms(log_m: Array, alpha: float) -> tuple[Array, Array, Array]:
    kappa, m = 1 + alpha, np.exp(log_m)
    centre = max(float(m.mean()), 1.0)
    first, last = window(m.min(), m.max(), kappa)
    step = float(stride(first, kappa))
    j = np.arange(max(float(first), 1.0), float(last) + step, step)

    # B(j, m) = B(j, centre) - (j - centre) shift + B(centre, m), and no part is large.
    offset, shift = j - centre, log_m - np.log(centre)
    of_j = j * np.log1p(offset / centre) - offset
    of_m = centre * (np.expm1(shift) - shift)
    terms = np.multiply.outer(kappa * offset, shift)
    terms -= (kappa * of_j + stirling_error(j) + stirling_error(alpha * j))[:, None]
    peak = terms.max(axis=0)
    terms -= peak
    np.exp(np.maximum(terms, -100.0, out=terms), out=terms)

    total = terms.sum(axis=0)
    by_alpha = of_j + j * digamma_excess(alpha * j) + 0.5 / alpha
    mean_offset = np.einsum("j,jr->r", offset, terms) / total
    mean_by_alpha = np.einsum("j,jr->r", by_alpha, terms) / total
    return (
        peak + np.log(total * step) - kappa * of_m,
        kappa * (mean_offset - centre * np.expm1(shift)),
        mean_offset * shift - of_m - mean_by_alpha,
    )
