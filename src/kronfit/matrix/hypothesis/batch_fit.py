"""Flip-flop (Dutilleul 1999) on a whole batch of data sets at once, for the value of the maximum.

A batch has shape (data sets, samples, m1, m2, ...), and a zero mean. `logdet` is the fitted
covariance's log-determinant per cell, so twice a log-likelihood ratio is samples x cells x a
difference of two. We castle first, and extrapolate the last steps to their limit. Matrices are
small and many, so this uses NumPy's stacked products, on the one thread that `seeded_map` allows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from kronfit.arrays import Array
from kronfit.matrix.existence import square_pair
from kronfit.matrix.existence.castling import null_spaces
from kronfit.matrix.general.structures import WITH_RHO
from kronfit.matrix.hypothesis.patterns import UNSTRUCTURED, Pattern
from kronfit.matrix.theory.thresholds import castlings

MAX_STEPS = 20_000
SMALL = 16  # up to this length of axis, NumPy's overhead matters more than the arithmetic
ROUNDING = 2e-15  # of one step's change in `logdet`


@dataclass(frozen=True)
class BatchFit:
    """`logdet` is NaN where no maximum was found.

    `last_logdet` is that of the last iterate, and `white()` the data whitened by it. If `reduced`,
    those are smaller, equivalent data. The Gram matrix of the full whitened data then departs from
    a multiple of the identity by `contraction` times as much as theirs.
    """

    logdet: Array
    last_logdet: Array
    white: Callable[[], Array]
    contraction: float = 1.0
    reduced: bool = False
    roots: tuple[Array | None, ...] = ()  # Cholesky factors of the "cs" and "ar1" factors


def castling_axes(structures: Sequence[Pattern]) -> list[int]:
    """Castling inverts the other axes' factors, which would not leave an AR(1) factor AR(1)."""
    if any(structure.kind == "ar1" for structure in structures):
        return []
    return [axis for axis, structure in enumerate(structures) if structure == UNSTRUCTURED]


def fit(
    batch: Array,
    structures: Sequence[Pattern],
    tolerance: float,
    *,
    resume: int | None = None,
    steps: int = MAX_STEPS,
    castle: bool = True,
) -> BatchFit:
    """Fit one structure on each axis. `tolerance` bounds the error of `logdet`; 0 is rounding.

    `resume` names an axis to begin with, when the data are already white on all the others.
    Without `castle` the whitened data keep their shape.
    """
    with np.errstate(all="ignore"):
        if not castle:
            return _flip_flop(batch, structures, tolerance, resume, steps)
        count, samples, *shape = batch.shape
        for axis, size, vectors in castlings(shape, samples, castling_axes(structures)):
            if size > vectors:
                missing = np.full(count, np.nan)
                return BatchFit(missing, missing, lambda: batch, 0.0, reduced=True)
            gram, smaller = _castle(batch, axis + 2, vectors)
            offset, weight = gram / size - math.log(vectors), (vectors - size) / size
            if not weight:
                return BatchFit(offset, offset, lambda: batch, 0.0, reduced=True)
            inner = fit(smaller, structures, tolerance, steps=steps)
            logdet = offset + weight * (inner.logdet + math.log(vectors))
            return BatchFit(logdet, logdet, inner.white, weight * inner.contraction, reduced=True)
        free = [(m, s) for m, s in zip(shape, structures, strict=True) if m > 1]
        if samples == 2 and len(free) == 2 and set(free) == {(free[0][0], UNSTRUCTURED)}:
            logdet, white = square_pair.maxima(batch.reshape(count, 2, free[0][0], -1))
            return BatchFit(logdet, logdet, lambda: white, reduced=True)
        return _flip_flop(batch, structures, tolerance, resume, steps)


def drop_in_logdet(
    batch: Array, axis: int, null: Pattern, alternative: Pattern, tolerance: float
) -> Array:
    """`logdet` with `null` on `axis`, less that with `alternative`. Other axes are free."""
    narrow, wide = (one_structured(batch.ndim - 2, axis, s) for s in (null, alternative))
    first = fit(batch, narrow, tolerance)
    if first.reduced:
        return np.maximum(first.logdet - fit(batch, wide, tolerance).logdet, 0)
    second = fit(first.white(), wide, tolerance, resume=axis)
    return np.maximum(first.logdet - first.last_logdet - second.logdet, 0)


def one_structured(axes: int, axis: int, structure: Pattern) -> list[Pattern]:
    return [structure if k == axis else UNSTRUCTURED for k in range(axes)]


def _castle(batch: Array, axis: int, vectors: int) -> tuple[Array, Array]:
    """The log-determinant of the Gram matrix along `axis`, and a basis of what it leaves out."""
    turned = np.moveaxis(batch, axis, -1)
    size = turned.shape[-1]
    tall = turned.reshape(len(batch), vectors, size)
    if size == vectors:
        return 2 * np.linalg.slogdet(tall).logabsdet, batch
    null, pivots = null_spaces(tall)
    logdet = 2 * np.log(np.abs(pivots)).sum(axis=1)
    return logdet, np.moveaxis(null.reshape(*turned.shape[:-1], -1), -1, axis)


def _flip_flop(
    batch: Array, structures: Sequence[Pattern], tolerance: float, resume: int | None, steps: int
) -> BatchFit:
    count, shape = len(batch), batch.shape[2:]
    axes = [k for k, s in enumerate(structures) if shape[k] > 1 and s.kind != "identity"]
    if not axes:
        logdet = np.log(np.mean(batch.reshape(count, -1) ** 2, axis=1))
        return BatchFit(logdet, logdet, lambda: (batch.T * np.exp(-logdet / 2)).T)
    axes.sort(key=lambda k: k != resume if resume is not None else structures[k] != UNSTRUCTURED)
    state = _State.start(batch, structures)
    finished: list[tuple[_State, Array]] = []
    # With two axes every step shrinks the fall by the same ratio; with more, every sweep does.
    # The latter holds only roughly, hence the margin.
    span, tolerance = (len(axes), tolerance / 10) if len(axes) > 2 else (1, tolerance)
    warm_up = 0 if resume is not None else len(axes) - 1
    falls: list[Array] = []
    for step, axis in enumerate(cycle(axes), start=1):
        fall = state.advance(axis, structures[axis], precise=not tolerance)
        falls = [*falls[1 - 2 * span :], fall]
        if len(axes) == 1:
            finished.append((state, state.logdet))
            break
        if step < warm_up + 2 * span:
            continue
        # The falls shrink geometrically, which gives the sum of those to come.
        older, newer = sum(falls[:span]), sum(falls[span:])
        flat = newer <= ROUNDING * span
        rest = np.where(flat, 0, np.where(newer < older, newer**2 / (older - newer), np.inf))
        done = (rest <= tolerance) | ~np.isfinite(state.logdet)
        if step >= steps:
            # Near an unattained maximum the falls shrink as 1 / step^2.
            near = newer * step * batch[0].size < 0.1
            rest = np.where(done, rest, np.where(near, newer * step, np.nan))
        if step >= steps or done.all():
            finished.append((state, state.logdet - rest))
            break
        if 2 * done.sum() >= len(done):
            finished.append((state.subset(done), (state.logdet - rest)[done]))
            state, falls = state.subset(~done), [fall[~done] for fall in falls]
    return _assemble(finished)


@dataclass
class _State:
    """The data sets still being fitted. The samples' axis is next to last, where it is cheapest."""

    index: Array
    logdet: Array
    data: Array
    roots: list[Array | None]
    pending: tuple[int, Array] | None = None  # a whitening step that is not yet applied

    @classmethod
    def start(cls, batch: Array, structures: Sequence[Pattern]) -> "_State":
        count = len(batch)
        roots = [
            np.tile(np.eye(size), (count, 1, 1)) if structure.kind in WITH_RHO else None
            for size, structure in zip(batch.shape[2:], structures, strict=True)
        ]
        data = np.ascontiguousarray(np.moveaxis(batch, 1, -2))
        return cls(np.arange(count), np.zeros(count), data, roots)

    def subset(self, keep: Array) -> "_State":
        roots = [None if root is None else root[keep] for root in self.roots]
        pending = self.pending and (self.pending[0], self.pending[1][keep])
        return _State(self.index[keep], self.logdet[keep], self.data[keep], roots, pending)

    def _fibres(self, axis: int) -> Array:
        """A view of shape (data sets, blocks, size, vectors in a block)."""
        count, *shape = self.data.shape
        if axis == len(shape) - 2:
            return self.data.reshape(count, 1, -1, shape[-1]).mT
        return self.data.reshape(count, math.prod(shape[:axis]), shape[axis], -1)

    def whiten(self) -> Array:
        if self.pending is not None:
            (axis, root), self.pending = self.pending, None
            fibres, last = self._fibres(axis), axis == self.data.ndim - 3
            if root.ndim == 2 and root.shape[1] > SMALL:
                white = fibres / root[:, None, :, None]
                white = white.mT if last else white
            else:
                # Along a short axis even a diagonal matrix is applied faster as a product.
                diagonal = root.ndim == 2
                inverse = np.eye(root.shape[1]) / root[:, None] if diagonal else _invert_lower(root)
                inverse = inverse[:, None]
                white = fibres.mT @ np.ascontiguousarray(inverse.mT) if last else inverse @ fibres
            self.data = white.reshape(self.data.shape)
        return self.data

    def advance(self, axis: int, structure: Pattern, precise: bool) -> Array:
        """Fit one factor given the others, and return the fall in `logdet`."""
        self.whiten()
        fibres = self._fibres(axis)
        vectors = fibres.shape[1] * fibres.shape[3]
        if structure.kind == "diagonal":
            if fibres.shape[2] > SMALL:
                squares = np.einsum("bkiv,bkiv->bi", fibres, fibres)
            else:
                squares = np.einsum("bkii->bi", fibres @ fibres.mT)
            root = pivots = np.sqrt(squares / vectors)
        else:
            root = _root(fibres, precise) / math.sqrt(vectors)
            if (old := self.roots[axis]) is not None:
                whole = old @ root
                self.roots[axis] = new = _cholesky_or_nan(structure.closest(whole @ whole.mT))
                root = _invert_lower(old) @ new
            pivots = np.abs(np.diagonal(root, axis1=1, axis2=2))
        fall = -2 * np.log(pivots).mean(axis=1)
        self.logdet, self.pending = self.logdet - fall, (axis, root)
        return fall


def _assemble(finished: list[tuple[_State, Array]]) -> BatchFit:
    states, logdets = zip(*finished, strict=True)
    order = np.argsort(np.concatenate([state.index for state in states]))

    def join(parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else np.concatenate(parts)[order]

    roots = zip(*(state.roots for state in states), strict=True)
    return BatchFit(
        np.where(np.isfinite(logdet := join(logdets)), logdet, np.nan),
        join([state.logdet for state in states]),
        lambda: np.moveaxis(join([state.whiten() for state in states]), -2, 1),
        roots=tuple(None if parts[0] is None else join(parts) for parts in roots),
    )


def _root(fibres: Array, precise: bool) -> Array:
    """A lower triangular square root of each Gram matrix. QR keeps twice the digits."""
    count, blocks, size, width = fibres.shape
    if not precise or blocks * width < size:
        gram = fibres @ fibres.mT
        gram = gram[:, 0] if blocks == 1 else gram.sum(axis=1)
        try:
            return np.linalg.cholesky(gram)
        except np.linalg.LinAlgError:
            pass
    tall = fibres.mT.reshape(count, -1, size)
    if tall.shape[1] < size:
        tall = np.concatenate([tall, np.zeros((count, size - tall.shape[1], size))], axis=1)
    return triangle(tall).mT


def triangle(tall: Array) -> Array:
    """The R of a QR factorisation, of one matrix or of a stack."""
    return np.asarray(np.linalg.qr(tall, mode="r"))


def _cholesky_or_nan(stack: Array) -> Array:
    """NaN for the matrices that are not positive definite, where NumPy refuses the whole stack."""
    try:
        return np.linalg.cholesky(stack)
    except np.linalg.LinAlgError:
        if len(stack) == 1:
            return np.full_like(stack, np.nan)
        return np.concatenate([_cholesky_or_nan(part) for part in np.array_split(stack, 2)])


def _invert_lower(lower: Array) -> Array:
    """Invert triangular matrices by halves. NumPy's general inverse is several times slower."""
    size = lower.shape[-1]
    if size > SMALL:
        half = size // 2
        inverse = np.zeros(lower.shape)
        top = inverse[:, :half, :half] = _invert_lower(lower[:, :half, :half])
        bottom = inverse[:, half:, half:] = _invert_lower(lower[:, half:, half:])
        inverse[:, half:, :half] = -bottom @ lower[:, half:, :half] @ top
        return inverse
    # Substitution, with the batch as the fastest axis.
    entries = np.ascontiguousarray(lower.transpose(1, 2, 0))
    inverse, at = np.zeros_like(entries), np.arange(size)
    inverse[at, at] = 1 / entries[at, at]
    entries = entries * -inverse[at, at][:, None]
    for i in range(1, size):
        np.einsum("kb,kjb->jb", entries[i, :i], inverse[:i, :i], out=inverse[i, :i])
    return np.ascontiguousarray(inverse.transpose(2, 0, 1))
