"""Maximising the likelihood of complete samples with unstructured factors.

The usual method is the flip-flop of Dutilleul (1999), which is slow near the sample-size threshold.
We profile out the longest axis, by whitening it after each move, and move the others by flip-flop
sweeps only while those are fast, and then by Newton steps along geodesics. A tangent vector holds
a symmetric matrix X for each of them, packed so that its squared length is sum tr(X^2) / m.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from operator import iadd, isub

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg import krylov, unfold
from kronfit.linalg.blas import along, inner, matmul, routine
from kronfit.linalg.symmetric import mirror
from kronfit.matrix.samples.chunked import Sums
from kronfit.matrix.samples.whitened import Whitened, place

_SINGLE_FROM = 1 << 18  # entries from which sweeps in single precision repay the copy
_MEMORY = 3
_LONGEST_STEP = 2.0


class Descent:
    """`errors` are the whitened covariances minus I, and `residual` their Frobenius norm."""

    def __init__(self, white: Whitened) -> None:
        self.white = white
        self.longest = white.dims.index(max(white.dims))
        self.moving = [k for k in range(len(white.dims)) if k != self.longest]
        self._sizes = [white.dims[k] for k in self.moving]
        self._ends = [0, *accumulate(m * m for m in self._sizes)]
        # For normal data the Hessian's eigenvalues centre on 1 - sum(m^2) / (n p), not on 1.
        parameter_share = sum(m * m for m in white.dims) / (white.fibres[0] * white.dims[0])
        self._step_factor = 1 / (1 - min(parameter_share, 0.4))
        self._history: list[tuple[Array, Array]] = []
        self._grams: list[Array] = []
        self.errors: list[Array] = []
        self.residual = self.objective = np.inf
        #: Whether the longest axis is white to rounding.
        self.exact = False
        self.last_step = self._next_step = 0.0
        #: Whether rounding left the last Newton step nothing to gain.
        self.stalled = False
        self.trace: list[tuple[float, float]] = []

    def pack(self, matrices: Sequence[Array]) -> Array:
        parts = [x.ravel() * len(x) ** -0.5 for x in matrices]
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0), *parts])

    def unpack(self, vector: Array) -> list[Array]:
        spans = zip(self._sizes, self._ends, self._ends[1:], strict=False)
        return [vector[a:b].reshape(m, m) * m**0.5 for m, a, b in spans]

    def random_tangent(self, rng: np.random.Generator) -> Array:
        """A standard normal vector among the symmetric matrices of trace zero."""
        draws = [rng.standard_normal((m, m)) * (m**0.5 / 2) for m in self._sizes]
        return self.pack([unfold.plus_identity(x + x.T, -2 * x.trace() / len(x)) for x in draws])

    def evaluate(self) -> None:
        white = self.white
        white.whiten(self.longest, *white.half_grams([self.longest]))
        self.exact = not white.inexact
        self._grams = [mirror(g).T for g in white.half_grams(self.moving)]
        self.errors = [unfold.plus_identity(g.copy(), -1.0) for g in self._grams]
        self.residual = sum(inner(e, e) for e in self.errors) ** 0.5
        self.objective = white.objective()
        self.trace.append((self.objective, self.residual))

    def flip_flop(self) -> None:
        """Whiten each moving axis in turn. With `evaluate`, this is one plain sweep."""
        for j, k in enumerate(self.moving):
            self.white.whiten(k, self.white.half_grams([k])[0] if j else self._grams[0])
        self._history.clear()

    def _extrapolate(self) -> None:
        """Anderson acceleration (Walker and Ni 2011), but in coordinates that move with the fit.

        It is used only for steps near I, where successive coordinates nearly agree.
        """
        squares = [matmul(e, e) for e in self.errors]
        if not squares or max(map(unfold.norm, squares)) > 0.2:
            self.flip_flop()
            return
        now = step = self._step_factor * self.pack(
            [e - 0.5 * s for e, s in zip(self.errors, squares, strict=True)]
        )
        if self._history:
            errors, steps = (np.array(part) for part in zip(*self._history, strict=True))
            changes = errors - np.vstack([errors[1:], now])
            products = matmul(changes, changes.T)
            products.flat[:: len(products) + 1] *= 1 + 1e-5
            _, weights, failed = routine("posv")(products, matmul(changes, now[:, None]))
            if not failed:
                mixed = now + matmul(weights.T.astype(now.dtype), steps - changes)[0]
                step = mixed if unfold.norm(mixed) < 3 * unfold.norm(now) else now
        self._history = [*self._history[1 - _MEMORY :], (now, step)]
        for k, x in zip(self.moving, self.unpack(step), strict=True):
            self.white.whiten(k, unfold.exponential(x))

    def sweep_while_fast(self, tolerance: float) -> None:
        self.evaluate()
        for count in range(60):
            before = self.residual
            if before <= tolerance and self.exact:
                return
            self._extrapolate()
            self.evaluate()
            if count >= 1 and not self.residual < 0.5 * before:
                return

    def warm_up(self) -> None:
        """Take the first sweeps in single precision, at twice the speed. Only the start is kept."""
        if self.white.entries < _SINGLE_FROM or not self.moving:
            return
        (chunks,) = self.white.add_up(lambda z: ([z.astype(np.float32)],))
        single = Descent(Whitened(chunks, self.white.dims, self.white.n, self.white.rounding))
        floor, before = 2e-6 * max(self._sizes), np.inf
        for count in range(20):
            single.evaluate()
            if not (single.exact and np.isfinite(single.residual)):
                return
            single._extrapolate()
            if single.white.inexact:
                return
            rate, before = single.residual / before, single.residual
            if count >= 1 and (rate > 0.5 or rate * single.residual < floor):
                break
        for k in self.moving:
            self.white.transform(k, single.white.whiteners[k].astype(float))

    def hessian(self, vector: Array) -> Array:
        """The Hessian of the profile objective times a tangent vector. Its eigenvalues are near 1
        for ample data, and near 0 along directions that the data do not determine."""
        white, moving, longest = self.white, self.moving, self.longest
        steps = dict(zip(moving, self.unpack(vector), strict=True))
        axes = [longest, *moving] if len(steps) > 1 else [longest]
        response, *direct = white.add_up(_cross_products, steps, axes)
        undone = white.add_up(_cross_products, {longest: response / white.fibres[longest]}, moving)
        if len(steps) == 1:  # the direct term then needs no pass over the data
            direct = [matmul(steps[moving[0]], self._grams[0]) * white.fibres[moving[0]]]
        halves = zip(moving, map(isub, direct, undone), strict=True)
        return self.pack([(h + h.T) * (0.5 / white.fibres[k]) for k, h in halves])

    def disturbance(self, vector: Array) -> float:
        """How much a tangent vector changes the data, less what the longest axis can undo.

        This is the square root of the Hessian's quadratic form, without the loss of digits.
        """
        white, longest = self.white, self.longest
        steps = dict(zip(self.moving, self.unpack(vector), strict=True))
        steps[longest] = -white.add_up(_cross_products, steps, [longest])[0] / white.fibres[longest]
        (total,) = white.add_up(lambda z: (unfold.norm(_change(z, steps)) ** 2,))
        return (total / (white.fibres[0] * white.dims[0])) ** 0.5

    def newton_step(self, tolerance: float) -> None:
        """One damped Newton step, solved inexactly by conjugate gradients, with backtracking."""
        errors = [unfold.plus_identity(e.copy(), -e.trace() / len(e)) for e in self.errors]
        gradient = self.pack(errors)
        size = unfold.norm(gradient)
        self.stalled = True
        if not size:
            return
        # The floor keeps rounding from driving a walk along the set of maximisers.
        damping = 0.05 * size + 1e-11
        accuracy = min(0.3, max(size**0.5, 0.3 * tolerance / self.residual))
        limit = 30 + 10 * max(self.white.dims)
        goal = (accuracy * size) ** 2
        run = krylov.iterate(lambda v: self.hessian(v) + damping * v, gradient, goal, limit)
        steps = self.unpack(run.solution)
        self.last_step = max(map(unfold.norm, steps))
        if self.last_step > _LONGEST_STEP:
            self.last_step = max(map(unfold.spectral_norm, steps))
        length = _LONGEST_STEP / max(self.last_step, _LONGEST_STEP)
        objective, residual = self.objective, self.residual
        flat = 1e-14 * max(abs(objective), 10.0) + (0 if self.white.entries else self.white.noise)
        taken: list[Array | None] = [None] * len(steps)
        for fraction in (1.0, 0.4, 0.1, 0.01, 0.0):
            for j, (k, step) in enumerate(zip(self.moving, steps, strict=True)):
                target, done = unfold.exponential(fraction * length * step), taken[j]
                if done is None:
                    taken[j] = self.white.whiten(k, target)
                else:
                    again = self.white.whiten(k, matmul(matmul(done, target), done.T))
                    taken[j] = unfold.lower_product(again, done)
            self.evaluate()
            gain = objective - self.objective
            if fraction and (gain > flat or (gain > -flat and self.residual < 0.9 * residual)):
                self.stalled, self._next_step = False, self.last_step * self.residual / residual
                return
            self.trace.pop()

    def has_converged(self, tolerance: float) -> bool:
        """A small residual is not enough: the steps, too, must be dying away."""
        return self.exact and self.residual <= tolerance and self._next_step <= 100 * tolerance

    def jump(self, whitener: Array) -> None:
        """For matrices: apply a lower triangular whitener to the shorter axis."""
        self.white.transform(self.moving[0], whitener)
        self.evaluate()
        if not self.exact:
            self.evaluate()


def _change(z: Array, steps: dict[int, Array]) -> Array:
    """The first-order change of the whitened data under a step along each of some axes."""
    return reduce(iadd, (along(step, z, place(k, z)) for k, step in steps.items()))


def _cross_products(z: Array, steps: dict[int, Array], axes: Sequence[int]) -> Sums:
    change = _change(z, steps)
    return tuple(unfold.cross(change, z, place(k, z)) for k in axes)
