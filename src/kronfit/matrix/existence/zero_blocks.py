"""Finding a block on which all matrix samples vanish, once a fit drifts towards infinity.

The drift suggests the block, and Gauss-Newton steps then make it vanish to rounding or fail.
With w of m1 rows and k of m2 columns, a block with w/m1 + k/m2 > 1 makes the likelihood
unbounded. At equality it is tight: if the opposite corner cannot be made to vanish as well, then
no maximum is attained.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import LinearOperator, lsqr

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import along, eigh, matmul
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.existence.witness import Evidence, Witness, find_dependence, witness_for
from kronfit.matrix.samples.residuals import Residuals
from kronfit.matrix.samples.whitened import Whitened
from kronfit.matrix.theory.verdict import Verdict

COARSEST = 1e-4  # a block is never called zero on a looser tolerance than this
_DENSE_UP_TO = 300
_TRIED = 3


class ZeroBlock(NamedTuple):
    """Orthogonal bases, of which the first w and k columns bound the block."""

    rows: Array
    columns: Array
    w: int
    k: int

    def parts(self, samples: Array) -> tuple[Array, Array, Array, Array]:
        """The block, its neighbours to the right and below, and the opposite corner."""
        turned, w, k = unfold.each_along([self.rows.T, self.columns.T], samples), self.w, self.k
        return turned[:, :w, :k], turned[:, :w, k:], turned[:, w:, :k], turned[:, w:, k:]


class Obstructions:
    """What can keep a fit from a maximum. Each search is set up only when it is first needed."""

    def __init__(self, residuals: Residuals, rng: np.random.Generator) -> None:
        self.residuals, self._rng = residuals, rng

    @cached_property
    def dependence(self) -> Evidence:
        return find_dependence(self.residuals, range(len(self.residuals.dims)))

    @cached_property
    def _search(self) -> "BlockSearch":
        return BlockSearch(self.residuals, self._rng)

    def find(self, descent: Descent, bounded: bool) -> Evidence | None:
        """Why the fit drifts: the likelihood is unbounded or, if `bounded`, has no maximum."""
        if not bounded and self.dependence.witness is not None:
            return self.dependence
        if len(self.residuals.dims) != 2:
            return None
        witness = self._search.witness(descent, tight=bounded)
        verdict = Verdict.NOT_ATTAINED if bounded else Verdict.UNBOUNDED
        return None if witness is None else Evidence(verdict, witness)


class BlockSearch:
    """Works on a few sweeps' whitening of the samples, where rounding has not yet grown."""

    def __init__(self, residuals: Residuals, rng: np.random.Generator) -> None:
        self._residuals = residuals
        self._white = Whitened.holding(residuals.sketch(rng), residuals.rounding, residuals.offsets)
        descent = Descent(self._white)
        descent.evaluate()
        for _ in range(2):
            descent.flip_flop()
            descent.evaluate()
        self._samples = self._white.samples()
        self._size = unfold.norm(self._samples)
        self.noise = self._white.noise
        self.tolerance = max(1e-13, 4 * self.noise)

    def witness(self, descent: Descent, tight: bool) -> Witness | None:
        """An oversized block, or a `tight` one whose opposite corner cannot be removed."""
        blocks = self._zero_blocks(descent, tight)
        if (corner := next(filter(self._is_one_sided, blocks) if tight else blocks, None)) is None:
            return None
        bases = corner.rows[:, : corner.w], corner.columns[:, : corner.k]
        # The search may have seen only a sketch, so its block is measured on all the samples.
        unwhitened = {k: matmul(a.T, bases[k]) for k, a in enumerate(self._white.whiteners)}
        witness = witness_for(self._residuals, unwhitened)
        return witness if witness.error <= 10 * self.tolerance else None

    def _zero_blocks(self, descent: Descent, tight: bool) -> Iterator[ZeroBlock]:
        if self.tolerance > COARSEST:
            return
        m1, m2 = self._white.dims
        ks = np.arange(1, m2 + 1)
        ws = m1 * (m2 - ks) // m2 + (not tight)
        keep = (ws >= 1) & (m1 * ks % m2 == 0) if tight else ws <= m1
        ks, ws = ks[keep], ws[keep]
        ranked = []
        for rows, columns in self._candidate_bases(descent):
            squares = (unfold.each_along([rows.T, columns.T], self._samples) ** 2).mean(axis=0)
            means = squares.cumsum(axis=0).cumsum(axis=1)[ws - 1, ks - 1] / (ws * ks)
            for j in np.argsort(means)[:_TRIED]:
                ranked.append((means[j], ZeroBlock(rows, columns, int(ws[j]), int(ks[j]))))
        ranked.sort(key=lambda pair: pair[0])
        for mean_square, corner in ranked[: _TRIED + tight]:
            if mean_square < 0.05 and (refined := self._refined(corner)) is not None:
                yield refined

    def _candidate_bases(self, descent: Descent) -> Iterator[list[Array]]:
        """Bases that lead with the directions which the fit inflates: so far, and at present."""
        pairs = zip(descent.white.whiteners, self._white.roots, strict=True)
        drifts = [matmul(whitener, root).T for whitener, root in pairs]
        yield [scipy.linalg.svd(drift, lapack_driver="gesvd")[0] for drift in drifts]
        (short,), (error,) = descent.moving, descent.errors
        whitened = unfold.each_along([drift.T for drift in drifts], self._samples)
        response = unfold.cross(along(error, whitened, short + 1), whitened, descent.longest + 1)
        present = {short: eigh(error)[1], descent.longest: eigh(-response)[1]}
        yield [scipy.linalg.qr(matmul(drifts[k], present[k]))[0] for k in (0, 1)]

    def _refined(self, corner: ZeroBlock) -> ZeroBlock | None:
        errors: list[float] = []
        best = corner
        for _ in range(80):
            block, right, below, _ = corner.parts(self._samples)
            error = unfold.norm(block) / self._size
            if error < min(errors, default=np.inf):
                best = corner
            errors.append(error)
            back = 1 if error <= self.tolerance else 4
            if error < 1e-17 or (len(errors) > back and error > 0.6 * errors[-1 - back]):
                break
            x, y, _ = _sylvester(block, right, below, 0.1 * unfold.norm(block), 1e-4)
            rows, columns = _tilted(corner.rows, -y.T), _tilted(corner.columns, x)
            corner = corner._replace(rows=rows, columns=columns)
        return best if min(errors) <= self.tolerance else None

    def _is_one_sided(self, corner: ZeroBlock) -> bool:
        block, right, below, opposite = corner.parts(self._samples)
        # Where the block has more entries than its bases have freedom, what is left in it measures
        # the rounding; otherwise only the bound does, which is generous.
        (_, w, k), (_, m1, m2) = block.shape, self._samples.shape
        measured = block.size > w * (m1 - w) + k * (m2 - k) + 2
        rounding = max(unfold.norm(block), self.noise * self._size / (1000 if measured else 2))
        # A change of basis larger than this damping allows could be an effect of rounding.
        damping = 5 * (rounding * unfold.norm(opposite) / self._samples.shape[1]) ** 0.5
        x, y, left = _sylvester(opposite, below, right, damping, 1e-13)
        change = damping * (unfold.norm(x) ** 2 + unfold.norm(y) ** 2) ** 0.5
        return left > 100 * self.tolerance * self._size and change < 0.5 * left


def _tilted(basis: Array, slope: Array) -> Array:
    rest, first = slope.shape
    turn = np.block([[np.eye(first), -slope.T], [slope, np.eye(rest)]])
    return scipy.linalg.qr(matmul(basis, turn))[0]


def _sylvester(
    c: Array, a: Array, b: Array, damping: float, accuracy: float
) -> tuple[Array, Array, float]:
    """Damped least squares for c_i + a_i x - y b_i = 0, and the norm of what is left.

    That norm is NaN if the iteration did not converge.
    """
    x_shape, y_shape = (a.shape[2], c.shape[2]), (c.shape[1], b.shape[1])
    cut = x_shape[0] * x_shape[1]
    unknowns = cut + y_shape[0] * y_shape[1]

    def forward(v: Array) -> Array:
        lead = (*v.shape[:-1], 1)
        x, y = v[..., :cut].reshape(lead + x_shape), v[..., cut:].reshape(lead + y_shape)
        return (a @ x - y @ b).reshape(*v.shape[:-1], c.size)

    def backward(r: Array) -> Array:
        r = r.reshape(c.shape)
        return np.r_[(a.mT @ r).sum(axis=0).ravel(), -(r @ b.mT).sum(axis=0).ravel()]

    converged = True
    if not unknowns:
        v = np.zeros(0)
    elif unknowns <= _DENSE_UP_TO:
        system = np.vstack([forward(np.eye(unknowns)).T, damping * np.eye(unknowns)])
        v = scipy.linalg.lstsq(
            system, np.r_[-c.ravel(), np.zeros(unknowns)], lapack_driver="gelsy"
        )[0]
    else:
        operator = LinearOperator((c.size, unknowns), forward, backward, dtype=float)
        limit = 400 if accuracy > 1e-8 else 5000
        v, stop, *_ = lsqr(operator, -c.ravel(), damping, accuracy, accuracy, 0, limit)
        converged = stop != 7
    left = unfold.norm(c.ravel() + forward(v)) if converged else np.nan
    return v[:cut].reshape(x_shape), v[cut:].reshape(y_shape), left
