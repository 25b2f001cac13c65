"""The residuals as seen through the current estimate: whitened along every axis."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from math import prod
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.limits import memory_budget
from kronfit.linalg import unfold
from kronfit.linalg.blas import outer
from kronfit.linalg.symmetric import cholesky_or_none
from kronfit.matrix.samples.chunked import Combine, Samples, Sums, add
from kronfit.matrix.samples.residuals import Residuals

HELD_ENTRIES = 1 << 25
_ILL_CONDITIONED = 300.0


def place(k: int, z: Array) -> int:
    """Where axis k lies in a chunk. Samples come last but one, so that both ends are contiguous."""
    return k if k < z.ndim - 2 else z.ndim - 1


def laid_out(samples: Array) -> Array:
    d = samples.ndim - 1
    return np.array(samples.transpose(*range(1, d), 0, d), order="C")


def _worth_holding(samples: Samples) -> bool:
    """Whether a working copy keeps the peak memory modest, or within three times the data."""
    values = samples.values
    if samples.remote:
        return False
    if values.dtype.itemsize < 8:
        return values.size <= HELD_ENTRIES // 16
    return values.size <= HELD_ENTRIES or (
        not samples.mapped and 6 * values.nbytes < memory_budget()
    )


class Whitened:
    """The samples times a lower triangular whitener along each axis.

    Samples that are held in memory stay whitened, and a pass applies only what has changed. A
    stream is whitened afresh at each pass. Nothing else tells the two apart.
    """

    def __init__(
        self,
        source: list[Array] | Residuals,
        dims: tuple[int, ...],
        n: int,
        rounding: float,
        offsets: Array | None = None,
    ) -> None:
        self.source, self.dims, self.n = source, dims, n
        self.rounding, self.offsets = rounding, offsets
        self.dtype: Any = source[0].dtype if isinstance(source, list) else np.dtype(float)
        #: The entries held in memory: none for a stream.
        self.entries = sum(z.size for z in source) if isinstance(source, list) else 0
        self.fibres = [n * prod(dims) / m for m in dims]
        self._whiteners: list[Array | None] = [None] * len(dims)
        self._pending: list[Array | None] = [None] * len(dims)
        #: Whether the last whitening was so strong that it needs doing again to be exact.
        self.inexact = False

    @classmethod
    def of(cls, residuals: Residuals) -> "Whitened":
        source: list[Array] | Residuals = residuals
        if (condensed := residuals.condensed()) is not None:
            source = [laid_out(condensed)]
        elif _worth_holding(residuals.samples):
            (source,) = residuals.add_up(lambda z: ([laid_out(z)],))
        n = residuals.samples.n
        return cls(source, residuals.dims, n, residuals.rounding, residuals.offsets)

    @classmethod
    def holding(cls, samples: Array, rounding: float, offsets: Array | None = None) -> "Whitened":
        return cls([laid_out(samples)], samples.shape[1:], len(samples), rounding, offsets)

    @property
    def whiteners(self) -> list[Array]:
        pairs = zip(self._whiteners, self.dims, strict=True)
        return [np.eye(m, dtype=self.dtype) if a is None else a for a, m in pairs]

    @cached_property
    def roots(self) -> list[Array]:
        """The Cholesky factors of the current covariance factors."""
        return [unfold.lower_inverse(a) for a in self.whiteners]

    def samples(self) -> Array:
        """The whitened samples, samples first."""
        (chunks,) = self.add_up(lambda z: ([np.moveaxis(z, -2, 0)],))
        return np.concatenate(chunks)

    def add_up(self, function: Callable[..., Sums], *args: Any, combine: Combine = add) -> Sums:
        """Combine `function(z, *args)` over whitened chunks z; `place` finds their axes."""
        if isinstance(self.source, Residuals):
            whiteners = self._whiteners
            return self.source.add_up(
                lambda z: function(_whitened(laid_out(z), whiteners), *args), combine=combine
            )
        chunks, pending = self.source, self._pending
        self._pending = [None] * len(self.dims)

        def visit(i: int) -> Sums:
            chunks[i] = _whitened(chunks[i], pending)
            return function(chunks[i], *args)

        return visit(0) if len(chunks) == 1 else reduce(combine, map(visit, range(len(chunks))))

    def half_grams(self, axes: Sequence[int]) -> list[Array]:
        """Lower triangles of the sample covariance along each axis; I at a maximum."""
        sums = self.add_up(lambda z: tuple(unfold.half_gram(z, place(k, z)) for k in axes))
        for k, total in zip(axes, sums, strict=True):
            total /= self.fibres[k]
        return list(sums)

    def transform(self, k: int, lower: Array) -> None:
        total, pending = self._whiteners[k], self._pending[k]
        self._whiteners[k] = lower if total is None else unfold.lower_product(lower, total)
        if self.entries:
            self._pending[k] = lower if pending is None else unfold.lower_product(lower, pending)
        for stale in ("roots", "noise"):
            vars(self).pop(stale, None)

    def whiten(self, k: int, covariance: Array) -> Array:
        """Divide out `covariance` along axis k, and return the matrix that does so."""
        root = cholesky_or_none(covariance)
        singular = root is None
        shift = 4 * np.finfo(self.dtype).eps * (covariance.trace() or 1.0)
        while root is None:  # singular to rounding: the verdict will say so
            root = cholesky_or_none(unfold.plus_identity(covariance.copy(), shift))
            shift *= 10
        inverse = unfold.lower_inverse(root)
        condition = unfold.norm(root) * unfold.norm(inverse)
        self.inexact = singular or condition > _ILL_CONDITIONED * len(root)
        self.transform(k, inverse)
        return inverse

    def objective(self) -> float:
        """The log-determinant of the covariance, per cell."""
        return -2 * sum(
            float(np.log(a.diagonal()).sum()) / len(a) for a in self._whiteners if a is not None
        )

    @cached_property
    def noise(self) -> float:
        """How large the rounding of the original entries has become, relative to the data."""
        precisions = [unfold.row_squares(a.T) / len(a) for a in self.whiteners]
        growth = prod(
            float(unfold.row_squares(root).max() * precision.sum())
            for root, precision in zip(self.roots, precisions, strict=True)
        )
        if self.offsets is not None:
            growth += float((self.offsets * outer(precisions)).sum())
        return self.rounding * growth**0.5


def _whitened(z: Array, whiteners: Sequence[Array | None]) -> Array:
    for k, lower in enumerate(whiteners):
        if lower is not None:
            z = unfold.lower_along(lower, z, place(k, z))
    return z
