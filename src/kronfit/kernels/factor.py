"""A kernel at given points and parameter values: one factor of a Kronecker product."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse.linalg import splu

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.base import Chain, Kernel, Values
from kronfit.kernels.sampling import Colour, markov_root, neighbour_root
from kronfit.limits import require_memory
from kronfit.linalg.blas import along, eigh, matmul
from kronfit.linalg.recursion import recur
from kronfit.linalg.symmetric import cholesky_or_none, root

LONG = 128  # from this size a Markov factor is applied by recursion, and its matrix is not formed
LARGE = 1000  # and from this size, a factor with a sparse precision by solves with that
MOST_JOINT = 3000  # new points, beyond which a joint draw conditions each on its neighbours
LANDMARKS = 500


class Bracket(NamedTuple):
    """For new points on a Markov factor: the last own point at or before each (-1 if none), the
    covariances with that point and the next, and the new point's variance."""

    left: Array
    with_left: Array
    with_right: Array
    variance: Array


class Factor:
    """Everything is computed on first use. `at` hands on whatever the values do not affect."""

    #: Whether the points stand in for finer ones, whose variance they do not wholly carry.
    approximate = False

    def __init__(self, kernel: Kernel, points: Array, values: Values) -> None:
        self.kernel, self.points, self.values = kernel, points, values
        self.size = len(points)
        self._shared: dict[str, Any] = {}
        self._derivatives: dict[str, Array] = {}
        self._precisions: dict[str | None, Any] = {}
        self._modes: tuple[Array, Array, Array] | None = None

    def at(self, values: Values) -> Self:
        if values == self.values:
            return self
        moved = type(self)(self.kernel, self.points, values)
        moved._shared = self._shared
        return moved

    def _once(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    @property
    def geometry(self) -> Any:
        return self._once("geometry", lambda: self.kernel.geometry(self.points, self.points))

    @property
    def trusted(self) -> bool:
        """Whether the kernel is known to be a covariance. A user's own is tested in `matrix`."""
        return type(self.kernel).__module__.startswith("kronfit.")

    @property
    def pairwise(self) -> bool:
        """Whether the variance is 1, and the difference of two points gives their correlation."""
        return self.kernel.stationary and self.kernel.displaced(self.points[:1].T) is not None

    @cached_property
    def matrix(self) -> Array:
        matrix = self.kernel.evaluate(self.geometry, self.values)
        if not self.trusted:
            self._require_covariance(matrix)
        return matrix

    def _require_covariance(self, matrix: Array) -> None:
        slack = 1e-8 * np.abs(matrix).max()
        symmetric = np.abs(matrix - matrix.T).max() <= slack
        if not symmetric or cholesky_or_none(matrix + slack * np.eye(self.size)) is None:
            at = ", ".join(f"{name} = {value:.4g}" for name, value in self.values.items())
            raise InputError(
                f"The kernel {self.kernel.name} is not positive semidefinite on these points"
                f"{f' at {at}' * bool(at)}, so it is not a covariance. Correct its formula, or "
                "narrow its parameters to where it is one."
            )

    def derivative(self, name: str) -> Array:
        if name not in self._derivatives:
            slope = self.kernel.derivative(self.geometry, self.values, name, self.matrix)
            self._derivatives[name] = slope
        return self._derivatives[name]

    @cached_property
    def chain(self) -> Chain | None:
        return self.kernel.chain(self.points, self.values)

    def chain_derivative(self, name: str) -> Chain:
        return self.kernel.chain_derivative(self.points, self.values, name)

    def precision(self, name: str | None = None) -> Any:
        if name not in self._precisions:
            self._precisions[name] = self.kernel.precision(self.values, name)
        return self._precisions[name]

    @cached_property
    def precision_lu(self) -> Any:
        return None if self.precision() is None else symmetric_lu(self.precision())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "precision_lu"}

    @property
    def formed(self) -> bool:
        """Whether `apply` goes by the matrix."""
        small = self.size < LONG or (self.size < LARGE and "matrix" in vars(self))
        solved = not small and self.precision_lu is not None
        return not solved and (self.size < LONG or self.chain is None)

    def apply(self, x: Array, axis: int, name: str | None = None) -> Array:
        """The matrix, or its derivative in the parameter `name`, applied along `axis`."""
        if self.formed:
            return along(self.derivative(name) if name else self.matrix, x, axis)
        if self.chain is None:
            moved = np.moveaxis(x, axis, 0)
            y = self.precision_lu.solve(moved.reshape(self.size, -1))
            y = -self.precision_lu.solve(self.precision(name) @ y) if name else y
            return np.ascontiguousarray(np.moveaxis(y.reshape(moved.shape), 0, axis))
        # K = D^-1 diag(innovation) D^-T, where D is bidiagonal.
        link, innovation = (part[:, None] for part in self.chain)
        back = recur(link, x.reshape(math.prod(x.shape[:axis]), self.size, -1).copy(), True)
        result = recur(link, innovation * back)
        if name:
            d_link, d_innovation = (part[:, None] for part in self.chain_derivative(name))
            source = innovation * recur(link, np.roll(d_link * back, -1, axis=1), True)
            source += d_innovation * back + d_link * np.roll(result, 1, axis=1)
            result = recur(link, source)
        return result.reshape(x.shape)

    def modes(self, scale: Array) -> tuple[Array, Array]:
        """The eigenvalues and eigenvectors of diag(scale) K diag(scale)."""
        if self._modes is None or not np.array_equal(scale, self._modes[0]):
            values, vectors = eigh(self.matrix * scale * scale[:, None])
            self._modes = scale, np.maximum(values, 0.0), vectors
        return self._modes[1:]

    # New points.

    def locate(self, points: Array) -> Array:
        """Each point's position among this factor's own, or -1."""
        if points is self.points:
            return np.arange(self.size)
        own = self._once("positions", lambda: {p: i for i, p in enumerate(_keys(self.points))})
        position, likely = np.full(len(points), -1), np.isin(points[:, 0], self.points[:, 0])
        position[likely] = [own.get(p, -1) for p in _keys(points[likely])]
        return position

    def covariance(self, a: Array, b: Array) -> Array:
        return self.kernel.evaluate(self.kernel.geometry(a, b), self.values)

    def cross(self, points: Array) -> Array:
        """The covariances of new points with this factor's own."""
        return self.covariance(points, self.points)

    def variance(self, points: Array) -> Array:
        return self.kernel.diagonal(points, self.values)

    def quickly_located(self, points: Array) -> Array | None:
        """Their positions, if all are this factor's own and `apply` is quicker than `cross`."""
        quick = 4 * len(points) > self.size or (
            self.size >= LARGE and self.precision_lu is not None
        )
        return known if quick and (known := self.locate(points)).min() >= 0 else None

    def interpolate(self, points: Array, cross: Callable[[], Array]) -> tuple[Array, Array]:
        """The kriging weights of new points, and the variance that they account for."""
        position = self.locate(points)
        known = np.flatnonzero(position >= 0)
        weights, explained = np.zeros((len(points), self.size)), np.empty(len(points))
        if len(known) < len(points):
            whitener, matrix = self._whitener(), cross()
            for start in range(0, len(points), 1024):
                part = slice(start, start + 1024)
                whitened = matmul(matrix[part], whitener)
                weights[part] = matmul(whitened, whitener.T)
                explained[part] = np.einsum("ij,ij->i", whitened, whitened)
            weights[known] = 0.0
        weights[known, position[known]] = 1.0
        explained[known] = self.variance(points)[known]
        return weights, explained

    def bracket(self, points: Array) -> Bracket:
        left = np.searchsorted(self.points[:, 0], points[:, 0], side="right") - 1
        sides = np.zeros((2, len(points)))
        for side, neighbour in zip(sides, (left, left + 1), strict=True):
            exists = np.flatnonzero((neighbour >= 0) & (neighbour < self.size))
            for start in range(0, len(exists), 32):
                part = exists[start : start + 32]
                side[part] = self.covariance(points[part], self.points[neighbour[part]]).diagonal()
        return Bracket(left, sides[0], sides[1], self.variance(points))

    def sampler(self, points: Array) -> tuple[Array, int, Colour]:
        """A square root on this factor's own points followed by those of `points` that are new.

        Returns the position of each of `points`, the root's columns, and its action on an axis.
        """
        if parts := self.kernel.markov_parts():
            position, rank, walk = Factor(parts[0], self.points, self.values).sampler(points)

            def centred(x: Array, axis: int) -> Array:
                x = walk(x, axis)
                return x - x.take(range(self.size), axis).mean(axis, keepdims=True)

            return position, rank, centred
        position = self.locate(points)
        new = points[position < 0]
        position[position < 0] = self.size + np.arange(len(new))
        joint = np.concatenate([self.points, new])
        order = np.argsort(joint[:, 0], kind="stable")
        chain = self.kernel.chain(joint[order], self.values) if len(joint) >= LONG else None
        if chain is not None:
            return position, len(joint), markov_root(chain, order)
        if len(new) > MOST_JOINT and self.pairwise:
            return position, *self._by_neighbours(new)
        what = f"A joint draw at {len(joint):,} distinct points"
        require_memory(40.0 * len(joint) ** 2, what, "Draw at fewer sites.")
        cross = self.cross(new) if len(new) else np.zeros((0, self.size))
        corner = self.covariance(new, new) if len(new) else np.zeros((0, 0))
        lower = root(np.block([[self.matrix, cross.T], [cross, corner]]))
        return position, lower.shape[1], lambda x, axis: along(lower, x, axis)

    def _by_neighbours(self, new: Array) -> tuple[int, Colour]:
        """Exact given its own points and some of the new ones, which leave only local detail."""
        spread = new[np.random.default_rng(0).permutation(len(new))[:LANDMARKS]]
        base = Factor(self.kernel, np.vstack([self.points, spread]), self.values)
        require_memory(8.0 * len(new) * base.size, f"A draw at {len(new):,} points", "Use fewer.")
        whitener = base._whitener()
        loadings = np.empty((len(new), whitener.shape[1]))
        for start in range(0, len(new), 256):
            loadings[start : start + 256] = matmul(base.cross(new[start : start + 256]), whitener)
        own = matmul(base.matrix[: self.size], whitener)
        return own.shape[1] + len(new), neighbour_root(self.kernel, self.values, own, loadings, new)

    def _whitener(self) -> Array:
        """W with W'K W = I, over the directions in which K is more than rounding."""
        values, vectors = self.modes(np.ones(self.size))
        kept = values > 1e-13 * values[-1]
        return vectors[:, kept] / np.sqrt(values[kept])


def symmetric_lu(matrix: Any) -> Any:
    """Of a sparse symmetric matrix, with its pivots on the diagonal. A map's supernodes are small,
    and merging them as if it were unsymmetric takes far longer."""
    options = {"SymmetricMode": True}
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0.0, relax=1, panel_size=2, options=options)


def _keys(points: Array) -> list[tuple[float, ...]]:
    return list(map(tuple, points.tolist()))
