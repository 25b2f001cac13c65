"""The verdict for complete samples with unstructured factors: fit, and prove what the fit shows."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from math import gcd, log, pi, prod
from typing import Any

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg.blas import along, matmul
from kronfit.matrix.existence import castling, certificates
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.existence.subspaces import COARSEST, Corner, Search
from kronfit.matrix.existence.witness import Witness, completed, dependence, witness_for
from kronfit.matrix.samples.means import Design
from kronfit.matrix.samples.residuals import Residuals, swamping
from kronfit.matrix.samples.source import Axes, Samples
from kronfit.matrix.samples.whitened import HELD_ENTRIES, Frame
from kronfit.matrix.theory.thresholds import sample_size, zero_mean_verdict
from kronfit.matrix.theory.verdict import Verdict
from kronfit.progress import progress

NEWTON_STEPS = 150
_FINEST = 1e-14
_LOST = 1e-2  # the noise at which the whitened data no longer mean anything


@dataclass
class Finding:
    """`close` maps an axis to levels that are nearly dependent; `by_shape` means for any data."""

    verdict: Verdict
    witness: Witness | None = None
    dimension: int | None = None
    descent: Descent | None = None
    by_shape: bool = False
    close: dict[int, Array] = field(default_factory=dict)
    reason: str = ""


def loglik_of(residuals: Residuals, objective: Any) -> Any:
    """The log-likelihood, in the user's units, at a frame whose longest axis is whitened."""
    units = -2 * sum(float(np.log(scale).mean()) for scale in residuals.scales)
    return -residuals.samples.n * residuals.size / 2 * (log(2 * pi) + 1 + objective + units)


def find_dependence(residuals: Residuals, axes: list[int]) -> Finding:
    """Unbounded if the residuals are linearly dependent along one of these axes of `dims`."""
    found = Finding(Verdict.UNDECIDED)
    for k in sorted(axes, key=lambda k: residuals.dims[k]):
        witness, close = dependence(residuals, k)
        if len(close):
            found.close[residuals.kept[k]] = close
        if witness is not None:
            found.verdict, found.witness = Verdict.UNBOUNDED, witness
            found.by_shape = residuals.count * residuals.size < residuals.dims[k] ** 2
            break
    return found


def judge(
    residuals: Residuals, tolerance: float, steps: int | None, rng: np.random.Generator
) -> Finding:
    if zero_mean_verdict(residuals.dims, residuals.count) is Verdict.UNBOUNDED:
        return Finding(Verdict.UNBOUNDED, _witness_of_shape(residuals, rng), by_shape=True)
    return trusted(
        _Inquiry(residuals, rng).run(tolerance, steps or NEWTON_STEPS), residuals.samples
    )


def trusted(found: Finding, samples: Samples) -> Finding:
    """A pattern that holds to rounding says nothing if one entry's rounding hides the rest."""
    if found.verdict is Verdict.UNIQUE or found.by_shape or not (reason := swamping(samples)):
        return found
    return Finding(Verdict.UNDECIDED, reason=reason)


def _witness_of_shape(residuals: Residuals, rng: np.random.Generator) -> Witness | None:
    dims, count, shape = residuals.dims, residuals.count, residuals.samples.axes.shape
    if not count:
        return completed({0: np.eye(shape[0])}, shape, 0.0)
    if max(dims) ** 2 > count * prod(dims):
        return dependence(residuals, dims.index(max(dims)))[0]
    if len(dims) > 2:
        return _witness_in_slices(residuals, rng)
    if not castling.shapes(dims[0], dims[1], count):
        return None
    frame = Frame.of(residuals)
    descent = Descent(frame)
    descent.evaluate()
    descent.flip_flop()
    if frame.noise() > 1e-9:
        frame = Frame.of(residuals)
    block = castling.zero_block(castling.castle(frame.samples()[-count:]))
    return witness_for(residuals, {k: matmul(frame.whiteners[k].T, block[k]) for k in (0, 1)})


def _witness_in_slices(residuals: Residuals, rng: np.random.Generator) -> Witness | None:
    """A tensor's likelihood is unbounded if that of its slices along some two axes is."""
    samples = _sketch(residuals, rng)
    for a, b in combinations(range(len(residuals.dims)), 2):
        shape = (residuals.dims[a], residuals.dims[b])
        slices = np.moveaxis(samples, (a + 1, b + 1), (-2, -1)).reshape(-1, *shape)
        part = Residuals(
            Samples(slices, Axes.plain(shape)), Design("zero", 0), np.zeros((0, prod(shape)))
        )
        part.rounding = residuals.rounding * (1 + float(residuals.offsets.mean())) ** 0.5
        found = judge(part, 1e-8, None, rng)
        if found.verdict is Verdict.UNBOUNDED and found.witness is not None:
            witness = witness_for(residuals, {a: found.witness.rows, b: found.witness.columns})
            if witness.error <= min(10 * found.witness.error + 1e-13, COARSEST):
                return witness
    return None


def _sketch(residuals: Residuals, rng: np.random.Generator) -> Array:
    enough = sample_size(residuals.dims, "zero").unique + 8
    return residuals.sketch(enough, int(rng.integers(2**63)))


class _Inquiry:
    def __init__(self, residuals: Residuals, rng: np.random.Generator) -> None:
        self.residuals, self.rng = residuals, rng
        self.matrices = len(residuals.dims) == 2
        self.descent = Descent(Frame.of(residuals))
        self.never_unique = zero_mean_verdict(residuals.dims, residuals.count) is Verdict.NONUNIQUE
        self.bounded = False

    @cached_property
    def search(self) -> Search:
        residuals = self.residuals
        return Search(_sketch(residuals, self.rng), residuals.rounding, residuals.offsets)

    @cached_property
    def dependence(self) -> Finding:
        return find_dependence(self.residuals, list(range(len(self.residuals.dims))))

    def run(self, tolerance: float, steps: int) -> Finding:
        descent = self.descent
        descent.warm_up()
        descent.sweep_while_fast(tolerance)
        start = descent.frame.noise()
        if start > 1e6 * self.residuals.rounding and self.dependence.witness is not None:
            return self.dependence
        if descent.residual > tolerance and start < 1e-8:
            self._take_short_cut(tolerance)
        watch, aim, moving, error = 20 * start, tolerance, True, 0.0
        with progress("Fitting the Kronecker MLE") as report:
            for step in range(steps + 1):
                descent = self.descent
                noise = descent.frame.noise()
                if not noise < _LOST:
                    break
                hidden = certificates.slack(descent, noise)
                self.bounded = self.bounded or certificates.is_bounded(descent, hidden)
                reached = descent.residual <= aim and error <= 100 * aim
                if not moving or (reached and descent.exact):
                    if self._is_unique(hidden) and descent.residual <= max(
                        tolerance, 100 * noise, 1e-12
                    ):
                        return Finding(Verdict.UNIQUE, dimension=0, descent=descent)
                    if not moving or aim <= _FINEST:
                        break
                    aim = _FINEST
                runaway = descent.residual < 1e-3 and descent.last_step > 0.3
                if noise > watch and (runaway or not self.bounded):
                    watch = 5 * noise
                    if (found := self._explain_drift()) is not None:
                        return found
                if step == steps:
                    return self._conclude(start, f"The fit was still moving after {steps} steps.")
                before = descent.residual
                moving = descent.newton_step(aim)
                error = descent.last_step * descent.residual / before if before else 0.0
                report.advance(note=f"residual {descent.residual:.1e}")
        return self._conclude(start, "")

    def _take_short_cut(self, tolerance: float) -> None:
        """Jump to the maximiser that castling or a closed form gives, if there is a sound one."""
        frame, count = self.descent.frame, self.residuals.count
        if not self.matrices or frame.entries != count * self.residuals.size:
            return
        m1, m2 = frame.dims
        pair = m1 == m2 and count == 2
        chain = castling.shapes(m1, m2, count)
        if not pair and (len(chain) < 2 or frame.entries > HELD_ENTRIES // 8):
            return
        levels = castling.castle(frame.samples())
        if pair:
            root = castling.square_pair_precision(levels[0].samples)
        else:
            easy = Descent(Frame.holding(levels[-1].samples.transpose(1, 0, 2), frame.rounding))
            if not _converges(easy, tolerance / 100):
                return
            root = castling.lift_precision(levels, easy.frame.whiteners[1].T)
        if not np.isfinite(root).all():
            return
        lower = scipy.linalg.rq(root, mode="economic")[0].T
        sizes = scipy.linalg.svdvals(lower)
        # Rounding splits a pencil's repeated eigenvalue, and its eigenvectors then nearly coincide.
        least = 1e3 * frame.noise() ** 0.5 if pair else 1e-7
        if sizes[-1] > least * sizes[0]:
            frame.transform(self.descent.moving[0], lower * np.sign(lower.diagonal())[:, None])
            self.descent.evaluate()
            if not self.descent.exact:
                self.descent.evaluate()

    def _is_unique(self, hidden: float) -> bool:
        descent = self.descent
        if self.never_unique or not descent.exact:
            return False
        if not descent.moving:
            return True
        if self.bounded and (
            gcd(*descent.frame.dims) == 1 or certificates.spreads_everywhere(descent, hidden)
        ):
            return True
        return certificates.curves_everywhere(descent, hidden, self.rng)

    def _explain_drift(self) -> Finding | None:
        if not self.bounded and self.dependence.witness is not None:
            return self.dependence
        if not self.matrices:
            return None
        if self.bounded:
            return self._confirmed(Verdict.NOT_ATTAINED, self.search.one_sided(self.descent))
        return self._confirmed(Verdict.UNBOUNDED, self.search.shrunk(self.descent))

    def _confirmed(self, verdict: Verdict, corner: Corner | None) -> Finding | None:
        """The search may have seen only a sketch, so its block is measured on all the samples."""
        if corner is None:
            return None
        witness = witness_for(self.residuals, dict(enumerate(self.search.bases(corner))))
        return Finding(verdict, witness) if witness.error <= 10 * self.search.tolerance else None

    def _conclude(self, start: float, reason: str) -> Finding:
        noise = self.descent.frame.noise()
        # Drift shrinks the block that stands in the way of a maximum, and rounding grows with it,
        # so after a long drift only a split at the level of the first noise counts.
        settled = noise < 0.03 * start**0.5
        found = (self._many_maximisers(10 * noise) if settled else None) or self._explain_drift()
        if found is None and not settled and noise < (_LOST if self.never_unique else COARSEST):
            found = self._many_maximisers(10 * start + (1e-10 if self.never_unique else 1e-11))
        if found is None and len(self.residuals.dims) > 2:
            witness = _witness_in_slices(self.residuals, self.rng)
            found = None if witness is None else Finding(Verdict.UNBOUNDED, witness)
        if found is not None:
            return found
        if not reason:
            reason = "The data are too near a degenerate case for their precision to tell."
            if len(self.residuals.dims) > 2:
                reason = "The fit found no certified maximum, nor a proof that there is none."
        close = self.dependence.close
        return Finding(Verdict.UNDECIDED, descent=self.descent, close=close, reason=reason)

    def _many_maximisers(self, tolerance: float) -> Finding | None:
        descent, tolerance = self.descent, max(tolerance, 3e-12)
        converged = descent.exact and descent.residual < 10 * tolerance
        if not (converged and descent.moving and tolerance < COARSEST):
            return None
        if (free := certificates.free_direction(descent, tolerance, self.rng)) is None:
            return None
        count = self.residuals.count
        dimension = certificates.dimension_of_maximisers(descent, count, free, tolerance, self.rng)
        witness = self._split_by(free) if self.matrices else None
        return Finding(Verdict.NONUNIQUE, witness, dimension, descent, self.never_unique)

    def _split_by(self, free: Array) -> Witness:
        """The tight block that a free direction shows, cut where its eigenvalues are widest."""
        descent, frame = self.descent, self.descent.frame
        (short,), long = descent.moving, descent.longest
        values, vectors = scipy.linalg.eigh(descent.unpack(free)[0])
        k = int(np.argmax(np.diff(values))) + 1
        (reach,) = frame.add_up(certificates.images, vectors[:, :k], short, long)
        w = frame.dims[long] * (frame.dims[short] - k) // frame.dims[short]
        bases = {short: vectors[:, :k], long: scipy.linalg.eigh(reach)[1][:, :w]}
        return witness_for(
            self.residuals, {j: along(frame.whiteners[j].T, bases[j], 0) for j in (0, 1)}
        )


def _converges(descent: Descent, tolerance: float) -> bool:
    descent.sweep_while_fast(tolerance)
    for _ in range(30):
        if descent.frame.noise() > 1e-8:
            return False
        if descent.residual <= tolerance or not descent.newton_step(tolerance):
            break
    return descent.residual < 1e-6
