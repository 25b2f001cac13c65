"""The evidence for a verdict. For a negative one it is a block on which all residuals vanish."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.linalg import unfold
from kronfit.linalg.blas import along, inner, outer
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.samples.chunked import Axes, Samples, Sums
from kronfit.matrix.samples.means import design_for
from kronfit.matrix.samples.residuals import Residuals, residuals_of, swamping
from kronfit.matrix.samples.source import read_samples
from kronfit.matrix.theory.verdict import Verdict
from kronfit.text import plain

NEARLY_ZERO = 1e-6  # a singular value, relative to the largest
#: Rounding that makes up more than this share of the variance is taken for discrete data.
FINE_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False)
class Witness:
    """Orthonormal bases with `rows.T @ R @ columns = 0` for every residual matrix R.

    In a tensor, R is any slice that spans the two `axes`, which count as in Y. `error` is the
    size of that block relative to the standardised residuals.
    """

    axes: tuple[int, int]
    rows: Array
    columns: Array
    error: float

    @property
    def excess(self) -> int:
        """w m2 + k m1 - m1 m2 for a block of w x k: unbounded if positive, tight if zero."""
        (m1, w), (m2, k) = self.rows.shape, self.columns.shape
        return w * m2 + k * m1 - m1 * m2

    @property
    def involved(self) -> tuple[Array, Array]:
        """The indices, along each of the two axes, that take part."""
        return np.flatnonzero(self.rows.any(axis=1)), np.flatnonzero(self.columns.any(axis=1))

    def verify(self, Y: Any, mean: Any = "free", **columns: Any) -> float:
        """The size of the block in these data, relative to the terms that cancel in it."""
        samples = read_samples(Y, **columns)
        shape = samples.axes.shape
        bases = dict(zip(self.axes, (self.rows, self.columns), strict=True))
        if any(k > len(shape) or shape[k - 1] != len(basis) for k, basis in bases.items()):
            raise InputError(f"The witness does not belong to samples of shape {shape}.")
        design = design_for(mean, samples)
        coefficients = residuals_of(samples, design, "verifying a witness").coefficients

        def squares(chunk: Array, start: int) -> Sums:
            block = design.subtract(chunk, start, coefficients).reshape(-1, *shape)
            terms = np.abs(chunk).reshape(block.shape)
            for k, basis in bases.items():
                block, terms = along(basis.T, block, k), along(np.abs(basis.T), terms, k)
            return inner(block, block), inner(terms, terms)

        block, terms = samples.add_up(squares)
        return (block / terms) ** 0.5 if block else 0.0

    def to_dict(self) -> dict[str, Any]:
        names = "axes", "rows", "columns", "involved", "error"
        return plain({name: getattr(self, name) for name in names})

    def dependent_axis(self) -> tuple[int, Array] | None:
        """If the block spans one axis fully: the other (from 0), and its vanishing combinations."""
        pairs = [(self.axes[0], self.rows, self.columns), (self.axes[1], self.columns, self.rows)]
        full = [(k - 1, own) for k, own, other in pairs if other.shape[0] == other.shape[1]]
        return full[0] if full else None

    def describe(self, axes: Axes) -> str:
        if (dependent := self.dependent_axis()) is not None:
            k, basis = dependent
            indices = np.flatnonzero(basis.any(axis=1))
            if len(indices) == basis.shape[1]:
                return f"There is no variation about the mean in {axes.spell(k, indices)}."
            if len(indices) < len(basis) or len(indices) <= 3:
                return f"There is a linear dependence among {axes.spell(k, indices)}."
            return (
                f"The residuals span only {len(basis) - basis.shape[1]} of the {len(basis)} "
                f"dimensions of the {axes.names[k]} axis."
            )
        sides = []
        for k, basis, indices in zip(
            self.axes, (self.rows, self.columns), self.involved, strict=True
        ):
            m, size = basis.shape
            source = (
                axes.spell(k - 1, indices) if len(indices) < m else f"the {axes.names[k - 1]} axis"
            )
            lead = "a combination" if size == 1 else f"{size} combinations"
            sides.append(source if len(indices) == size else f"{lead} of {source}")
        return f"Every residual is zero on the block of {sides[0]} by {sides[1]}."


@dataclass(frozen=True)
class Evidence:
    """`close` maps an axis to levels that are nearly dependent; `by_shape` means for any data."""

    verdict: Verdict
    witness: Witness | None = None
    dimension: int | None = None
    descent: Descent | None = None
    by_shape: bool = False
    close: dict[int, Array] = field(default_factory=dict)
    reason: str = ""

    def unless_swamped(self, samples: Samples) -> "Evidence":
        """A pattern that holds to rounding says nothing if one entry's rounding hides the rest."""
        if self.verdict is Verdict.UNIQUE or self.by_shape or not (reason := swamping(samples)):
            return self
        return Evidence(Verdict.UNDECIDED, reason=reason)


def orthonormal(basis: Array) -> Array:
    """The same span. Sorting and pivoting keep each row accurate, however small, and 0 at 0."""
    sizes = np.abs(basis).max(axis=1)
    order = np.argsort(-sizes)[: np.count_nonzero(sizes)]
    if len(order) <= basis.shape[1]:
        return np.eye(len(basis))[:, np.sort(order)]
    result = np.zeros(basis.shape)
    result[order] = scipy.linalg.qr(basis[order], mode="economic", pivoting=True)[0]
    return result


def _block_size(residuals: Residuals, bases: dict[int, Array]) -> float:
    """The norm of the block, relative to that of the standardised residuals."""

    def squares(z: Array) -> Sums:
        block = z
        for k, basis in bases.items():
            block = along(basis.T, block, k + 1)
        return inner(block, block), inner(z, z)

    block, total = residuals.add_up(squares)
    return (block / total) ** 0.5 if block else 0.0


def witness_for(residuals: Residuals, bases: dict[int, Array]) -> Witness:
    """A witness from bases in standard units, on one or two of the axes of `residuals.dims`."""
    bases = {k: orthonormal(basis) for k, basis in bases.items()}
    error = _block_size(residuals, bases)
    for cut in (1e-3, 1e-6, 1e-9):  # drop the rows that only rounding has drawn in
        masks = {k: unfold.row_squares(basis) > cut**2 for k, basis in bases.items()}
        if all(mask.all() for mask in masks.values()):
            break
        trial = {k: orthonormal(basis * masks[k][:, None]) for k, basis in bases.items()}
        if (trial_error := _block_size(residuals, trial)) <= 4 * error + 1e-15:
            bases, error = trial, trial_error
            break
    found = {
        residuals.kept[k]: orthonormal(basis * residuals.scales[k][:, None])
        for k, basis in bases.items()
    }
    return completed(found, residuals.samples.axes.shape, error)


def completed(bases: dict[int, Array], shape: Sequence[int], error: float) -> Witness:
    """A witness from bases in the user's units. A lone basis is paired with a whole other axis."""
    if len(bases) == 1:
        other = int(0 in bases)
        bases = {**bases, other: np.eye(shape[other])}
    a, b = sorted(bases)
    return Witness((a + 1, b + 1), bases[a], bases[b], error)


def triangle(z: Array, k: int) -> Sums:
    return (scipy.linalg.qr(unfold.unfolded(z, k + 1).T, mode="raw")[1],)


def stacked(a: Sums, b: Sums) -> Sums:
    return (scipy.linalg.qr(np.vstack([a[0], b[0]]), mode="raw")[1],)


class Spectrum(NamedTuple):
    """The singular values along an axis, relative to the first, and their vectors, one a row.

    `rounded` marks those that are no larger than the rounding of the data's digits makes them.
    """

    values: Array
    vectors: Array
    rounded: Array


def spectrum(residuals: Residuals, k: int) -> Spectrum:
    (root,) = residuals.add_up(triangle, k, combine=stacked)
    m = residuals.dims[k]
    spare = residuals.count * residuals.size // m - m
    _, values, vectors = scipy.linalg.svd(root)
    values, rounded = np.pad(values, (0, m - len(values))), np.zeros(m, bool)
    if spare > 1 and residuals.recording is not None:
        errors = unfold.margin(residuals.recording, k) * (m / residuals.size)
        noise, last = vectors**2 @ errors, np.arange(m, 0, -1)
        # The largest singular value of noise in the last j directions (Davidson and Szarek 2001).
        sizes = values / (np.sqrt(spare + last) + np.sqrt(last) + 3)

        def trailing(bounds: Array) -> Array:
            return np.logical_and.accumulate(((sizes <= bounds) & (noise <= FINE_ROUNDING))[::-1])

        # Levels that were on one grid before a common value was taken off are all rounded alike.
        # That worst case is allowed for only below a clear gap in the spectrum.
        below_gap = np.cumsum(values <= 0.1 * np.r_[0.0, values[:-1]])
        alike = trailing(np.abs(vectors) @ np.sqrt(errors))[::-1]
        outside = below_gap[~alike].max(initial=0)
        rounded = trailing(np.sqrt(noise))[::-1] | (alike & (below_gap > outside))
    return Spectrum(values / (values[0] or 1.0), vectors, rounded)


def dependence(residuals: Residuals, k: int) -> tuple[Witness | None, Array]:
    """Combinations along axis k that vanish to rounding, and the levels that come close to it."""
    m = residuals.dims[k]
    fibres = residuals.count * residuals.size // m
    if fibres < m:  # any fibres + 1 levels are dependent, and one such combination is proof enough
        (root,) = residuals.add_up(triangle, k, combine=stacked)
        basis = np.zeros((m, 1))
        basis[: fibres + 1] = scipy.linalg.qr(root[:, : fibres + 1].T, pivoting=True)[0][:, -1:]
        return witness_for(residuals, {k: basis}), np.zeros(0, int)
    values, vectors, rounded = spectrum(residuals, k)
    offsets = unfold.margin(residuals.offsets, k) * (m / residuals.size)
    stored = 2 * residuals.rounding if residuals.rounding > 1e-15 else 3e-16
    noise = stored * np.sqrt(4 + vectors**2 @ offsets) + 2e-15 * m**0.5
    zero = values <= np.minimum(noise, 1e-4)
    # A spectrum that slides into the noise without a gap may only be ill-conditioned.
    zero &= np.cumsum(zero & (values <= 0.01 * np.r_[1.0, values[:-1]])) > 0
    zero |= rounded
    close = np.flatnonzero((np.abs(vectors[~zero & (values < NEARLY_ZERO)]) > 1e-3).any(axis=0))
    return (witness_for(residuals, {k: vectors[zero].T}) if zero.any() else None), close


def magnifies_rounding(residuals: Residuals, whiteners: Sequence[Array]) -> bool:
    """Whether whitening, in standard units, could let the digits' rounding fill a direction."""
    if residuals.recording is None:
        return False
    precisions = [unfold.row_squares(a.T) / len(a) for a in whiteners]
    share = float((residuals.recording * outer(precisions)).sum())
    # If the levels are rounded alike, a whitened level has this many times an axis's total noise.
    lone = (np.abs(a).sum(axis=1).max() ** 2 / inner(a, a) for a in whiteners)
    return share * max(len(a) * max(x, 1) for a, x in zip(whiteners, lone, strict=True)) > 0.01


def find_dependence(residuals: Residuals, axes: Iterable[int]) -> Evidence:
    """Unbounded if the residuals are linearly dependent along one of these axes of `dims`."""
    close = {}
    for k in sorted(axes, key=lambda k: residuals.dims[k]):
        witness, levels = dependence(residuals, k)
        if len(levels):
            close[residuals.kept[k]] = levels
        if witness is not None:
            by_shape = residuals.count * residuals.size < residuals.dims[k] ** 2
            return Evidence(Verdict.UNBOUNDED, witness, by_shape=by_shape, close=close)
    return Evidence(Verdict.UNDECIDED, close=close)
