"""Penalised smooths, as a few basis functions with independent coefficients (Wood 2017, 5.8).

The basis is that of thin plate regression splines (Wood 2003), or for a cycle the sines and cosines
that diagonalise the same penalty. What the penalty leaves alone joins the fixed effects.
"""

import math
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cdist

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError, TooLargeError
from kronfit.kernels.base import Kernel, Values
from kronfit.linalg.blas import eigh, matmul

USUAL_SIZES, MAX_SIZE = (10, 30), 500  # of the basis: in one variable and in two, and at most
FEWEST_CENTRES, CENTRES_EACH = 200, 4  # of the radial functions: in all, and for each in the basis


class Smooth(Kernel):
    """`k` counts the constant, which is left out. The term's variance is the mean square of the
    curve's departure from a straight line or plane, so that it is 0 for the smoothest fit."""

    name = "s"
    _middle: Array
    _unit: float
    _names: list[str]
    _centred: bool
    _harmonics: int
    _centres: Array
    _map: Array
    _projection: Array

    def __init__(self, k: float | None = None, period: float | None = None) -> None:
        super().__init__()
        if k is not None and (number("k of s", k, 2, math.inf) % 1):
            raise InputError(f"k of s must be a whole number, not {k:g}.")
        if k is not None and k > MAX_SIZE:
            raise TooLargeError(f"k of s is {k:g}, and the limit is {MAX_SIZE}.")
        self.k = None if k is None else int(k)
        self.period = None if period is None else number("period of s", period, 0.0, math.inf)

    def bind(self, points: Array) -> Self:
        return self if self.nodes is not None else self.on(points, np.ones(len(points)))

    def on(self, points: Array, counts: Array, names: Any = "xy", centred: bool = True) -> Self:
        """With its basis, for these distinct points, which have so many rows each."""
        bound, (points, counts) = copy(self), (own[counts > 0] for own in (points, counts))
        if points.shape[1] > (1 if self.period else 2):
            raise InputError("A smooth takes one or two variables, and a cyclic one takes one.")
        distinct = len(np.unique(points % self.period)) if self.period else len(points)
        size = self.k or min(USUAL_SIZES[points.shape[1] - 1], distinct)
        if not max(size, least := points.shape[1] + 2) <= distinct or size < least:
            raise InputError(
                f"k must be from {least} up to the number of distinct values, {distinct}."
            )
        shares = counts / counts.sum()
        bound._middle = shares @ points
        bound._unit = float(np.sqrt(shares @ ((points - bound._middle) ** 2).sum(axis=1)))
        bound._names, bound._centred, bound._harmonics = list(names), centred, (size - 1) // 2
        bound._centres = points[
            np.linspace(0, len(points) - 1, _centres(size, len(points))).astype(int)
        ]
        bound._map = np.eye(2 * bound._harmonics) if self.period else bound._thin_plate(size)
        plain, basis = bound._plain(points), bound._penalised(points)
        root = np.sqrt(shares)[:, None]
        bound._projection = np.linalg.lstsq(root * plain, root * basis)[0]
        scale = np.sqrt(shares @ ((basis - plain @ bound._projection) ** 2).sum(axis=1))
        bound._map, bound._projection = bound._map / scale, bound._projection / scale
        bound.nodes = np.arange(basis.shape[1], dtype=float)[:, None]
        return bound

    def _plain(self, points: Array) -> Array:
        """The functions that have no penalty."""
        slopes = [] if self.period else [(points - self._middle) / self._unit]
        return np.hstack([np.ones((len(points), 1)), *slopes])

    def _radial(self, points: Array) -> Array:
        squares = cdist(points / self._unit, self._centres / self._unit, "sqeuclidean")
        return squares * (np.sqrt(squares) if points.shape[1] == 1 else np.log(squares + 1e-300))

    def _thin_plate(self, size: int) -> Array:
        """From independent coefficients to those of the radial functions."""
        plain = self._plain(self._centres)
        if np.linalg.matrix_rank(plain) < plain.shape[1]:
            raise InputError("The points lie on a line. Smooth along one of the two variables.")
        values, vectors = eigh(self._radial(self._centres))
        leading = np.argsort(-np.abs(values))[:size]
        values, vectors = values[leading], vectors[:, leading]
        free = np.linalg.qr(vectors.T @ plain, "complete")[0][:, plain.shape[1] :]
        roughness, modes = eigh(free.T * values @ free)
        kept = roughness > 1e-13 * roughness[-1]
        return vectors @ free @ modes[:, kept] / np.sqrt(roughness[kept])

    def _penalised(self, points: Array) -> Array:
        if self.period:
            order = np.arange(1, self._harmonics + 1)
            angles = 2 * np.pi / self.period * points * order
            return np.hstack([np.sin(angles) / order**2, np.cos(angles) / order**2]) @ self._map
        parts = np.array_split(points, len(points) // 512 + 1)
        return np.vstack([matmul(self._radial(part), self._map) for part in parts])

    def loadings(self, points: Array) -> Array:
        return self._penalised(points) - matmul(self._plain(points), self._projection)

    def unpenalised(self, points: Array) -> Mapping[str, Array]:
        constant = {} if self._centred else {"mean": np.ones(len(points))}
        slopes = () if self.period else (points - self._middle).T
        return constant | dict(zip(self._names, slopes, strict=False))

    def evaluate(self, geometry: Any, values: Values) -> Array:
        return (geometry == 0).astype(float)

    def matrix(self, coordinates: Any, other: Any = None) -> Array:
        a = np.reshape(coordinates, (len(coordinates), -1)).astype(float)
        bound = self.bind(np.unique(a, axis=0))
        b = a if other is None else np.reshape(other, (len(other), -1)).astype(float)
        return bound.loadings(a) @ bound.loadings(b).T


def _centres(size: int, points: int) -> int:
    return min(max(FEWEST_CENTRES, CENTRES_EACH * size), points)
