"""Factors with a few named parameters: a kernel, with or without a nugget, or a Toeplitz matrix."""

from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels import Between, Parameter
from kronfit.kernels.parameter import Scale
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import eigh, matmul
from kronfit.linalg.symmetric import cholesky
from kronfit.matrix.general.factors import DiagonalFactor, IdentityFactor, UnstructuredFactor
from kronfit.matrix.general.structures import WITH_RHO, FactorModel

_NUGGET = Parameter("nugget", Between(), 0.2, 1e-7, 1 - 1e-7)
_INERT = 1e-5  # a parameter that moves the factor less than this has in effect reached its bound


class FactorParameter(NamedTuple):
    """An estimate, and the scale of its interval. One that is `held` ended on its bound."""

    name: str
    value: float
    scale: Scale
    held: bool = False


class ParametricFactor(IdentityFactor):
    """A subclass gives the `matrix`, and its `slopes`: a flat row for each parameter that moves."""

    slopes: Any
    estimates: tuple[FactorParameter, ...]
    #: The least eigenvalue of the scaled information that a step trusts.
    floor = 1e-14

    def __init__(self, matrix: Array) -> None:
        self.matrix, root = matrix, cholesky(matrix.copy("F"))
        super().__init__(root)
        self._whitener = unfold.lower_inverse(root)

    @cached_property
    def information(self) -> Array:
        """The inner products of the whitened slopes, at a fixed determinant, over the length."""
        m, a = len(self.root), self._whitener
        turned = unfold.each_along([a, a], self.slopes.reshape(-1, m, m)).reshape(-1, m * m)
        turned[:, :: m + 1] -= turned[:, :: m + 1].mean(axis=1, keepdims=True)
        return matmul(turned, turned.T) / m

    @cached_property
    def rates(self) -> Array:
        """The change of each parameter for a unit step in each coordinate."""
        if not self.size:
            return np.zeros((0, 0))
        sizes = np.sqrt(self.information.diagonal()) + 1e-150
        values, vectors = eigh(self.information / sizes / sizes[:, None])
        return matmul(vectors / np.sqrt(np.maximum(values, self.floor)), vectors.T) / sizes[:, None]

    def undamped(self) -> Self:
        """The factor with coordinates in which the information is exactly the identity."""
        other = copy(self)
        other.floor = ParametricFactor.floor
        vars(other).pop("rates", None)
        return other

    def scores(self, covariances: Array) -> Array:
        """`score` for each of a stack of whitened covariances."""
        m, a = len(self.root), self._whitener.T
        level = np.einsum("iaa->i", covariances)[:, None, None] / m
        weights = unfold.each_along([a, a], covariances - level * np.eye(m))
        return (self.slopes @ weights.reshape(-1, m * m).T).T @ self.rates / m

    def score(self, covariance: Array) -> Array:
        return self.scores(covariance[None])[0] if self.size else np.zeros(0)

    def changes(self, steps: Array) -> Array:
        """The first-order change of `root @ root.T` for each step, one a row."""
        m, a = len(self.root), self._whitener
        changes = (self.slopes.T @ (self.rates @ steps.T)).T
        growth = changes @ matmul(a.T, a).ravel() / m
        size = (self.root[0, 0] * a[0, 0]) ** 2
        return size * (changes.reshape(-1, m, m) - growth[:, None, None] * self.matrix)


class KernelFactor(ParametricFactor):
    """A kernel at `working`, the values of its free parameters on their unbounded scales."""

    # A weak correlation and a nugget can nearly stand in for each other. Full steps along that
    # curved ridge would all be cut short, so they are damped (Marquardt 1963).
    floor = 0.01

    def __init__(self, model: FactorModel, values: list[float] | None = None) -> None:
        assert model.kernel is not None and model.points is not None
        self.model, self._kernel = model, model.kernel
        own = self._kernel.parameters(np.unique(model.points, axis=0))
        self._free = [p for p in own if p.name not in self._kernel.fixed] + [_NUGGET] * model.nugget
        self._geometry = self._kernel.geometry(model.points, model.points)
        starts = [p.start for p in self._free] if values is None else values
        table = [
            [p.scale.working(x) for x in (p.low, start, p.high)]
            for p, start in zip(self._free, starts, strict=True)
        ]
        self._low, working, self._high = np.reshape(table, (-1, 3)).T
        self._start = working
        self._place(working, np.zeros(len(working), bool))

    def _place(self, working: Array, held: Array) -> None:
        self.working, self._held = np.clip(working, self._low, self._high), held
        self._reached = ~held & ((working <= self._low) | (working >= self._high))
        self.size = int((~held).sum())
        # At a bound of these two the factor is singular. Other kernels may rest there.
        self.at_boundary = bool(self._reached.any()) and self.model.name in WITH_RHO
        self.estimates = tuple(
            FactorParameter(p.name, p.scale.natural(float(x)), p.scale, bool(rests))
            for p, x, rests in zip(self._free, self.working, held, strict=True)
        )
        self._values = self._kernel.fixed | {e.name: e.value for e in self.estimates}
        self._nugget = self._values.pop("nugget") if self.model.nugget else 0.0
        self._signal = self._kernel.evaluate(self._geometry, self._values)
        super().__init__(self._with_nugget(self._signal, self._nugget))

    def _at(self, working: Array, held: Array) -> Self:
        other = copy(self)
        for cached in ("whitener", "information", "rates", "slopes"):
            vars(other).pop(cached, None)
        other._place(working, held)
        return other

    @staticmethod
    def _with_nugget(matrix: Array, share: float) -> Array:
        return unfold.plus_identity((1 - share) * matrix, share * matrix.diagonal().mean())

    @cached_property
    def slopes(self) -> Array:
        def slope(name: str) -> Array:
            if name not in self._values:
                return self._with_nugget(self._signal, 1.0) - self._signal
            own = self._kernel.derivative(self._geometry, self._values, name, self._signal)
            return self._with_nugget(own, self._nugget)

        found = [slope(e.name) for e in self.estimates if not e.held]
        return np.reshape(found, (self.size, self.matrix.size))

    def _shifts(self, step: Array) -> Array:
        shifts = np.zeros(len(self.working))
        shifts[~self._held] = self.rates @ step
        return shifts / [p.scale.slope(x) for p, x in zip(self._free, self.working, strict=True)]

    def moved(self, step: Array) -> Self:
        return self._at(self.working + self._shifts(step), self._held) if self.size else self

    def step_size(self, step: Array) -> float:
        return float(np.abs(self._shifts(step)).max(initial=0))

    def _speeds(self) -> Array:
        """How far the whitened factor moves for a unit of each working value; inf where held."""
        speeds = np.full(len(self.working), np.inf)
        speeds[~self._held] = np.sqrt(self.information.diagonal()) if self.size else []
        return speeds * [p.scale.slope(x) for p, x in zip(self._free, self.working, strict=True)]

    def resting(self) -> Self:
        if self.model.name in WITH_RHO:
            return self
        rests = self._reached | (self._speeds() < _INERT)
        if not rests.any():
            return self
        # One that is only inert goes the rest of the way, if that changes as little.
        bounds = np.where(self.working < self._start, self._low, self._high)
        with suppress(np.linalg.LinAlgError):
            other = self._at(np.where(rests, bounds, self.working), self._held | rests)
            if np.abs(matmul(self.whitener, other.root - self.root)).max() < 100 * _INERT:
                return other
        return self._at(self.working, self._held | rests)

    def released(self, covariance: Array) -> Self:
        """Each held parameter is tried at the nearest value at which it has an effect."""
        for j in np.flatnonzero(self._held):
            own = np.arange(len(self.working)) == j
            inwards = np.sign(self._start[j] - self.working[j])
            for shift in np.arange(0.01, abs(self._start[j] - self.working[j]), 0.25):
                try:
                    free = self._at(self.working + inwards * shift * own, ~own)
                except np.linalg.LinAlgError:
                    continue
                if free._speeds()[j] > 10 * _INERT:
                    change = matmul(free.whitener, self.root)
                    if inwards * free.score(matmul(matmul(change, covariance), change.T))[0] > 1e-6:
                        return self._at(free.working, self._held & ~own)
                    break
        return self


class ToeplitzFactor(ParametricFactor):
    """One variance, and a free correlation at each lag between the `times`, in whole steps."""

    def __init__(self, times: Array) -> None:
        if (times % 1).any() or len(np.unique(times)) < len(times):
            raise InputError("toeplitz needs distinct levels that are whole steps apart.")
        require_memory(200 * np.ptp(times) ** 2, "A Toeplitz factor", "Use ar1, or a kernel.")
        self._times = (times - times.min()).astype(int)
        lags = np.abs(np.subtract.outer(self._times, self._times)).ravel()
        distinct, which = np.unique(lags, return_inverse=True)
        self._lags, self.size = distinct[1:], len(distinct) - 1
        self.slopes = sparse.csr_array((np.ones(len(lags)), (which, np.arange(len(lags)))))[1:]
        self._place(np.zeros(self.size))

    def _place(self, correlations: Array) -> None:
        m, self._correlations = len(self._times), correlations
        super().__init__(unfold.plus_identity((self.slopes.T @ correlations).reshape(m, m)))

    @property
    def estimates(self) -> tuple[FactorParameter, ...]:  # type: ignore[override]
        pairs = zip(self._lags, self._correlations.tolist(), strict=True)
        return tuple(FactorParameter(f"rho[{lag}]", x, Between(-1.0, 1.0)) for lag, x in pairs)

    @cached_property
    def information(self) -> Array:
        """tr(P T_a P T_b), for the precision P, is a sum of four of its autocorrelations."""
        m, lags, size = len(self.root), self._lags, 2 * self._times.max() + 2
        precision, grid = matmul(self._whitener.T, self._whitener), np.zeros((size, size))
        grid[np.ix_(self._times, self._times)] = precision
        shifted = np.fft.irfft2(np.abs(np.fft.rfft2(grid)) ** 2)
        products = 2 * (shifted[np.ix_(lags, lags)] + shifted[np.ix_(lags, -lags)])
        traces = self.slopes @ precision.ravel()
        return (products - np.outer(traces, traces) / m) / m

    def moved(self, step: Array) -> Self:
        other = copy(self)
        for cached in ("whitener", "information", "rates"):
            vars(other).pop(cached, None)
        other._place(self._correlations + self.rates @ step)
        return other


def first_factor(model: FactorModel, axis: str, deviations: Array) -> IdentityFactor:
    """A starting point, given the standard deviations of the levels."""
    if model.points is None:
        if model.name == "identity":
            return IdentityFactor(np.eye(len(deviations)))
        kind = DiagonalFactor if model.name == "diagonal" else UnstructuredFactor
        return kind(np.diag(deviations))
    if model.kernel is None:
        return ToeplitzFactor(model.points[:, 0])
    try:
        factor = KernelFactor(model)
        if unfold.norm(factor.root) * unfold.norm(factor.whitener) < 1e7:
            return factor
    except np.linalg.LinAlgError:
        pass
    raise InputError(f"{model.name} is singular on the levels of {axis!r}. Give it a nugget.")
