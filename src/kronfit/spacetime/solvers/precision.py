"""The tridiagonal precision of a Markov axis, for the solvers that work with precisions.

Bands are the entries (t, t) and (t, t - 1) of a posterior covariance along that axis.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels.base import Chain
from kronfit.kernels.factor import Factor
from kronfit.linalg.blas import routine
from kronfit.linalg.recursion import recur
from kronfit.spacetime.fields.grid import Field


def tridiagonal(chain: Chain) -> tuple[Array, Array]:
    """The precision's own bands."""
    phi, q = chain
    return 1 / q + np.r_[phi[1:] ** 2 / q[1:], 0.0], -phi / q


class Series:
    """The factors of Q + diag(weights) for many series at once, where Q is the chain's precision.

    `weights` is (series, times). `pivots` and `links` are (times, series).
    """

    def __init__(self, chain: Chain, weights: Array) -> None:
        now, across = tridiagonal(chain)
        diagonal, below = now + weights, np.tile(across, len(weights))
        # The series, laid end to end, are one tridiagonal matrix. A spare entry keeps it nonempty.
        pivots, links, info = routine("pttrf")(np.r_[diagonal.ravel(), 1.0], np.roll(below, -1))
        if info:
            raise np.linalg.LinAlgError("the posterior precision is not positive definite")
        self.pivots = np.ascontiguousarray(pivots[:-1].reshape(diagonal.shape).T)
        self.links = np.ascontiguousarray(-np.roll(links, 1).reshape(diagonal.shape).T)

    @cached_property
    def bands(self) -> tuple[Array, Array]:
        """Of each inverse."""
        diagonal = recur(self.links**2, 1 / self.pivots[None], backward=True)[0]
        return diagonal, self.links * diagonal


def times_precision(chain: Chain, x: Array) -> Array:
    """Q x along the middle axis of x, which is overwritten."""
    phi, q = (part[:, None].astype(x.dtype) for part in chain)
    x[:, 1:] -= phi[1:] * x[:, :-1]
    x /= q
    x[:, :-1] -= phi[1:] * x[:, 1:]
    return x


def add_time_gradient(field: Field, gradient: Array, now: Array, across: Array) -> None:
    """From the bands, summed over the section's series when each is scaled to the unit prior."""
    phi, q = field.chain
    before = np.r_[0.0, now[:-1]]
    shocks = now - 2 * phi * across + phi**2 * before
    by_innovation = (field.grid.section - shocks / q) / q
    field.add_chain_gradient(gradient, 2 * (phi * before - across) / q, by_innovation)


class Bridge(NamedTuple):
    """New times as weighted sums of the two fitted times around each, and the prior variance that
    those sums account for."""

    left: Array
    right: Array
    on_left: Array
    on_right: Array
    explained: Array

    @classmethod
    def to(cls, time: Factor, points: Array) -> "Bridge":
        assert time.chain is not None
        left, with_left, with_right, _ = time.bracket(points)
        phi, q = (np.r_[part, 1.0][left + 1] for part in time.chain)
        on_right = np.where(left + 1 < time.size, (with_right - phi * with_left) / q, 0.0)
        back = with_left / time.variance(time.points)[left]
        right, explained = np.minimum(left + 1, time.size - 1), back * with_left + on_right**2 * q
        return cls(left, right, back - phi * on_right, on_right, explained)

    def variances(self, now: Array, across: Array) -> Array:
        """The sums' posterior variances, for bands with one column a series."""
        a, b = self.on_left[:, None], self.on_right[:, None]
        return a * a * now[self.left] + b * (b * now[self.right] + 2 * a * across[self.right])
