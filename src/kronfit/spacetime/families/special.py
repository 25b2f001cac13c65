"""Differences of log-gamma functions that stay accurate when the arguments are huge.

A negative binomial near its Poisson limit needs lgamma(k + y) - lgamma(k) at k = 1e7 and beyond,
where subtracting the two values leaves only rounding. Everything here is therefore built on
what remains of each function once its leading terms are removed.
"""

import numpy as np
from scipy import special

from kronfit.arrays import Array

Triple = tuple[Array, Array, Array]

_SHIFT = 8
_BERNOULLI = np.array([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6])
_ORDER = 2.0 * np.arange(1, 8)


def _series(x: Array, coefficients: Array) -> Array:
    square = 1 / x / x
    total = coefficients[-1] * square
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= square
    return total + coefficients[0]


def stirling_error(x: Array | float) -> Array:
    """lgamma(x) - (x - 1/2) log x + x - log(2 pi) / 2."""
    x = np.asarray(x, float)
    out, near = np.empty(x.shape), x < _SHIFT
    small, large = x[near], x[~near]
    out[near] = (
        special.gammaln(small) - (small - 0.5) * np.log(small) + small - np.log(2 * np.pi) / 2
    )
    out[~near] = _series(large, _BERNOULLI / _ORDER / (_ORDER - 1)) / large
    return out


def digamma_excess(x: Array | float) -> Array:
    """digamma(x) - log x."""
    small, large = np.minimum(x, _SHIFT), np.maximum(x, _SHIFT)
    series = -(0.5 + _series(large, _BERNOULLI / _ORDER) / large) / large
    return np.where(small < _SHIFT, special.digamma(small) - np.log(small), series)


def log_rising(a: Array | float, y: Array | float) -> Array:
    """lgamma(a + y) - lgamma(a) - y log a, which tends to 0 as a grows."""
    return (a + y - 0.5) * np.log1p(y / a) - y + (stirling_error(a + y) - stirling_error(a))


def log_rising_slope(a: Array | float, y: Array | float) -> Array:
    """The derivative of `log_rising` in a."""
    return np.log1p(y / a) - y / a + (digamma_excess(a + y) - digamma_excess(a))


def _power_sums(x: Array, a: Array) -> Triple:
    """For k = 1, 2, 3, the sum over j >= 0 of (a / (x + j))^k, less its integral from j = 8."""
    far = x + _SHIFT
    p = a / far
    first = p * (0.5 + _series(far, _BERNOULLI / _ORDER) / far)
    second = p * p * (0.5 + _series(far, _BERNOULLI) / far)
    third = p * p * p * (0.5 + _series(far, _BERNOULLI * (_ORDER + 1) / 2) / far)
    for j in range(_SHIFT):
        p = a / (x + j)
        square = p * p
        first += p
        second += square
        third += square * p
    return first, second, third


def _in_log(first: Array, second: Array, third: Array) -> Triple:
    return first, first - second, first - 3 * second + 2 * third


def rising_slopes(a: Array, y: Array) -> Triple:
    """Three derivatives of lgamma(a + y) - lgamma(a) in log a."""
    near, far = _power_sums(a, a), _power_sums(a + y, a)
    p, q = a / (a + _SHIFT), a / (a + y + _SHIFT)
    return _in_log(
        near[0] - far[0] + a * np.log1p(y / (a + _SHIFT)),
        near[1] - far[1] + y * p * q,
        near[2] - far[2] + y * p * q * (p + q) / 2,
    )


def gamma_slopes(a: Array, level: Array) -> Triple:
    """Three derivatives of a level - lgamma(a) in log a."""
    first, second, third = _power_sums(a, a)
    p = a / (a + _SHIFT)
    return _in_log(first + a * (level - np.log(a + _SHIFT)), second + a * p, third + a * p * p / 2)


def logistic_pair(t: Array) -> tuple[Array, Array]:
    """p = expit(t) and 1 - p, each to full relative accuracy."""
    odds = np.exp(np.clip(t, -700.0, 700.0))
    q = 1 / (1 + odds)
    return odds * q, q


def log_logistic_pair(t: Array) -> tuple[Array, Array]:
    """The logarithms of `logistic_pair`."""
    shared = np.log1p(np.exp(-np.abs(t)))
    return np.minimum(t, 0.0) - shared, -np.maximum(t, 0.0) - shared


def beta_above(a: Array | float, b: Array | float, x: Array | float) -> Array:
    """P(Beta(a, b) > x). SciPy's `betaincc` is many times slower, so only the far tail uses it."""
    a, b, x = np.broadcast_arrays(a, b, x)
    out = 1 - special.betainc(a, b, x)
    tail = out < 1e-6
    out[tail] = special.betaincc(a[tail], b[tail], x[tail])
    return out
