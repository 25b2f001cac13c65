"""The samples with their mean removed exactly and their units divided out."""

from collections.abc import Callable
from functools import cached_property
from math import log, pi, prod
from typing import Any

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul, outer, routine
from kronfit.linalg.masked import in_memory
from kronfit.linalg.symmetric import cholesky_or_none
from kronfit.matrix.samples.chunked import Combine, Samples, Sums, add
from kronfit.matrix.samples.means import MeanDesign
from kronfit.matrix.samples.precision import rounding_variances
from kronfit.matrix.samples.units import balance
from kronfit.matrix.theory.thresholds import sample_size, zero_mean_verdict

LARGEST = 1e140  # squares, and their ratios to the smallest, must stay within a double
_SCATTER_UP_TO = 1024


class Residuals:
    """What complete samples say about the covariance.

    Plain centring leaves n samples of rank n - r plus rounding, and whitening can blow that
    rounding up into a dimension that is not there. A Householder rotation leaves n - r instead.
    Axes of length 1 are left out: `dims` has the others, and `kept` their positions.
    """

    def __init__(
        self, samples: Samples, design: MeanDesign, coefficients: Array, rounding: float = 0.0
    ) -> None:
        self.samples, self.design, self.coefficients = samples, design, coefficients
        shape = samples.axes.shape
        self.kept = tuple(k for k, m in enumerate(shape) if m > 1) or (0,)
        self.dims = tuple(shape[k] for k in self.kept)
        self.size = prod(shape)
        self.rounding = rounding or samples.rounding
        lost = 0 if design.tied else design.rank
        self.count = samples.n - lost
        self.generic_verdict = zero_mean_verdict(self.dims, self.count)
        self._rotated = _rotated(samples, design, coefficients, lost)

    def _pass(
        self, function: Callable[..., Sums], scale: Array | None, combine: Combine = add
    ) -> Sums:
        """Combine `function(z, start)` over flat chunks z of the residuals, times `scale`."""
        design, coefficients, lost = self.design, self._rotated, self.samples.n - self.count

        def task(chunk: Array, start: int) -> Sums:  # without `self`, which holds the samples
            skip = max(lost - start, 0)  # the mean uses up the first samples
            z = design.subtract(chunk[skip:], start + skip, coefficients)
            if scale is not None:
                z *= scale
            return function(z, start)

        return self.samples.add_up(task, combine=combine)

    @cached_property
    def _moments(self) -> tuple[Array, Array | None]:
        """The variance of each cell and, where it replaces the samples cheaply, their scatter."""
        large = self.samples.remote or self.count * self.size > 1 << 25
        most = _SCATTER_UP_TO if large else min(10 * sum(self.dims), _SCATTER_UP_TO)
        whole = self.size <= most and self.count >= 2 * self.size
        with np.errstate(all="ignore"):
            (sums,) = self._pass(lambda z, _: _squares(_filled(z), whole), None)
            variances = (sums.diagonal() if whole else sums) / self.samples.n
            if not (variances.min() > LARGEST**-2 and (variances + self._level).max() < LARGEST**2):
                check_magnitudes(self.samples)
        variances[variances <= (4 * self.rounding) ** 2 * self._level] = 0.0
        return variances.reshape(self.dims), sums if whole else None

    @property
    def variances(self) -> Array:
        """Of each cell; exactly 0 where nothing but the rounding of the mean is left."""
        return self._moments[0]

    @cached_property
    def _level(self) -> Array:
        return np.einsum("rp,rp->p", self.coefficients, self.coefficients)

    @cached_property
    def scales(self) -> list[Array]:
        """For each axis, the multipliers that bring the variances near 1."""
        return balance(self.variances)

    @cached_property
    def _scale(self) -> Array:
        return (outer(self.scales) * (self.variances > 0)).ravel()

    @cached_property
    def offsets(self) -> Array:
        """The squared mean of each cell in standard units: its rounding stays in the residuals."""
        return (self._level * self._scale**2).reshape(self.dims)

    @cached_property
    def recording(self) -> Array | None:
        """In standard units, the variance that rounding each cell to its digits has added."""
        samples, squares = self.samples, self.variances.ravel() + self._level
        head = _head(samples, min(samples.n, 2 + 500 // self.size))
        found = rounding_variances(head, samples.rounding, squares)
        return None if found is None else (found * self._scale * self._scale).reshape(self.dims)

    def loglik(self, logdet: Any) -> Any:
        """The profile log-likelihood, from the log-determinant per cell in standard units."""
        units = -2 * sum(float(np.log(scale).mean()) for scale in self.scales)
        return -self.samples.n * self.size / 2 * (log(2 * pi) + 1 + logdet + units)

    def add_up(self, function: Callable[..., Sums], *args: Any, combine: Combine = add) -> Sums:
        """Combine `function(z, *args)` over standardised chunks z of shape (samples, *dims)."""
        shape = (-1, *self.dims)
        return self._pass(
            lambda z, _: function(_filled(z).reshape(shape), *args), self._scale, combine
        )

    def condensed(self) -> Array | None:
        """As many samples as cells with the same scatter, if that loses no accuracy."""
        if (scatter := self._moments[1]) is None:
            return None
        scatter = scatter * self._scale
        scatter *= self._scale[:, None]
        if (root := cholesky_or_none(scatter)) is None:
            return None
        half = np.abs(scatter, out=scatter)  # only the lower triangle is filled
        size = (half.sum(axis=0) + half.sum(axis=1) - half.diagonal()).max()
        if routine("pocon")(root, size, uplo="L")[0] < 1e-7:
            return None
        return root.T.reshape(-1, *self.dims)

    def gathered(self, standard: bool = True) -> Array:
        """All the residual samples in one array, in standard units or in the user's."""
        require_memory(16 * self.count * self.size, "Holding the samples", "Use fewer samples.")
        (parts,) = self._pass(lambda z, _: ([z],), self._scale if standard else None)
        return np.concatenate(parts).reshape(-1, *self.dims)

    def sketch(self, rng: np.random.Generator) -> Array:
        """A few random combinations, which vanish on a block only if all samples do."""
        count, seed = sample_size(self.dims, "zero").unique + 8, int(rng.integers(2**63))
        if self.count <= count:
            return self.gathered()

        def mix(z: Array, start: int) -> Sums:
            weights = np.random.default_rng([seed, start]).standard_normal((count, len(z)))
            return (matmul(weights, z),)

        (mixed,) = self._pass(mix, self._scale)
        return mixed.reshape(-1, *self.dims) / np.sqrt(self.count)


def _filled(z: Array) -> Array:
    """A chunk that the mean has used up becomes one sample of zeros, which adds nothing."""
    return z if len(z) else np.zeros((1, z.shape[1]))


def _squares(z: Array, whole: bool) -> Sums:
    with np.errstate(all="ignore"):
        return (unfold.half_gram(z, 1) if whole else np.einsum("ip,ip->p", z, z),)


def _sums(chunk: Array, start: int, design: MeanDesign, coefficients: Array) -> Sums:
    with np.errstate(all="ignore"):
        if not design.rank:
            return coefficients, chunk.sum()
        total = design.collect(design.subtract(chunk, start, coefficients), start)
        return total, total.sum()


def _extremes(chunk: Array, start: int) -> Sums:
    sizes = np.abs(chunk)
    wrong = np.argwhere((sizes > LARGEST) | ((sizes > 0) & (sizes < 1 / LARGEST)))[:1]
    return ([(start + i, cell, chunk[i, cell]) for i, cell in wrong],)


def check_magnitudes(samples: Samples) -> None:
    """Refuse an entry that is infinite, or whose square a double cannot hold."""
    (wrong,) = samples.add_up(_extremes)
    if wrong:
        i, cell, entry = wrong[0]
        advice = f"Sizes from {1 / LARGEST:g} to {LARGEST:g} can be used: change the units."
        if np.isinf(entry):
            advice = "Correct it, or set it to NaN to treat it as missing."
        raise InputError(f"{_place(samples, i, cell)} is {entry:g}. {advice}")


def _place(samples: Samples, i: int, cell: int) -> str:
    place = f"Y[{', '.join(map(str, (i, *np.unravel_index(cell, samples.axes.shape))))}]"
    if not samples.axes.container:
        return place
    sample = f"{samples.index[0]} {samples.index[1][i]}, " if samples.index else ""
    return f"{place} ({sample}{samples.axes.spell_cell(cell)})"


def _first_gap(chunk: Array, start: int) -> Sums:
    return ([(start + i, cell) for i, cell in np.argwhere(np.isnan(chunk))[:1]],)


def _sizes(chunk: Array, start: int) -> Sums:
    sizes = np.abs(np.nan_to_num(chunk))
    logs = np.log(sizes, out=np.zeros(sizes.shape), where=sizes > 0)
    return logs.sum(axis=0), np.count_nonzero(sizes, axis=0), sizes.max(axis=0)


def swamping(samples: Samples) -> str:
    """A sentence on an entry so large that the other samples are lost in its rounding, if any."""
    logs, counts, largest = samples.add_up(
        _sizes, combine=lambda a, b: (a[0] + b[0], a[1] + b[1], np.maximum(a[2], b[2]))
    )
    excess = np.log(np.where(counts > 0, largest, 1.0)) - logs / np.maximum(counts, 1)
    cell = int(np.argmax(excess))
    if excess[cell] < np.log(1e8):
        return ""
    return (
        f"An entry of size {largest[cell]:.3g} at {samples.axes.spell_cell(cell)} swamps the other "
        "samples. If it is a fill value, set it to NaN."
    )


def _head(samples: Samples, count: int) -> Array:
    return in_memory(samples.values[:count]).astype(float).reshape(count, prod(samples.axes.shape))


def least_squares(samples: Samples, design: MeanDesign) -> Array | None:
    """The coefficients of the mean on the design's basis, or None if entries are missing."""
    constant = design.basis is None
    # Starting from the first sample, or refining once, makes the mean of a constant exact.
    coefficients = np.zeros((design.rank, prod(samples.axes.shape)))
    if constant and design.rank:
        coefficients = _head(samples, 1)
    for _ in range(1 if constant else 2):
        with np.errstate(all="ignore"):
            total, check = samples.add_up(_sums, design, coefficients)
        if not np.isfinite(check):
            check_magnitudes(samples)
            return None
        coefficients = coefficients + total / samples.n
    return tie(coefficients, samples.axes.shape, design)


def tie(coefficients: Array, shape: tuple[int, ...], design: MeanDesign) -> Array:
    """The least-squares projection of the cells' means on a design that ties them together."""
    if not design.tied:
        return coefficients
    cells, total = coefficients.reshape(shape), np.zeros(shape)
    for weight, axes in design.ties:
        total += weight * cells.mean(axis=axes, keepdims=True)
    return total.reshape(1, -1)


def gap_counts(samples: Samples) -> Array:
    """The number of missing entries in each sample."""
    return np.concatenate(samples.add_up(lambda chunk, _: ([np.isnan(chunk).sum(axis=1)],))[0])


def complete_part(samples: Samples, design: MeanDesign) -> Residuals | None:
    """The residuals of the samples without gaps, if those can determine the whole mean."""
    rows = np.flatnonzero(gap_counts(samples) == 0)
    if len(rows) <= design.rank or (part := design.take(rows, samples.n)).rank < design.rank:
        return None
    return residuals_of(samples.take(rows), part, "this")


def _rotated(samples: Samples, design: MeanDesign, coefficients: Array, lost: int) -> Array:
    """The coefficients whose residuals, from sample `lost` on, have the scatter of all n."""
    if not lost:
        return coefficients
    root_n = np.sqrt(samples.n)
    first = design.subtract(_head(samples, lost), 0, coefficients)
    if design.basis is None:
        return coefficients + first / (1 + root_n)
    u, s, vt = scipy.linalg.svd(design.rows(0, lost) / root_n)
    return coefficients + matmul(vt.T / (1 + s) @ u.T, first) / root_n


def residuals_of(samples: Samples, design: MeanDesign, purpose: str) -> Residuals:
    coefficients = least_squares(samples, design)
    if coefficients is None:
        raise _incomplete(samples, purpose)
    return Residuals(samples, design, coefficients)


def _incomplete(samples: Samples, purpose: str) -> InputError:
    first = _place(samples, *samples.add_up(_first_gap)[0][0])
    return InputError(
        f"Y has missing entries, and {purpose} needs complete samples. The first is {first}."
    )
