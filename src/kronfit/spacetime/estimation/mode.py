"""The posterior mode of the random part of eta, by Newton's method.

The weights are factorised once, at a predicted mode, and chord steps (Kelley 1995, chapter 5) find
the mode itself. They are factorised again only if that prediction was too far off.
"""

import math
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.families.base import Slopes
from kronfit.spacetime.search.objective import Undefined
from kronfit.spacetime.solvers.base import Posterior, Stopping

SETTLED = 1e-5  # the error in the log-likelihood that stale weights may leave in a final answer
MAX_FACTORISATIONS, MAX_CHORD_STEPS, MAX_SETBACKS = 100, 25, 3
_HALVINGS = 0.5 ** np.arange(40)


class Mode(NamedTuple):
    """f, and a = K^-1 f. `posterior` has the weights at the eta `anchor`, and `slack` bounds the
    error that this leaves."""

    f: Array
    a: Array
    slopes: Slopes
    anchor: Array
    posterior: Posterior
    slack: float


def find_mode(
    problem: Conditional, eta: Array | None, tolerance: float, patient: bool = True
) -> Mode:
    """From the guess `eta`. Where Newton's steps fail, Fisher scoring takes over for a while.

    A likelihood that is not log-concave can make that very slow. Unless `patient`, it then returns
    the point that it has reached, with an infinite slack.
    """
    model = problem.model
    if model.family.quadratic:
        slopes = problem.slopes(problem.fixed)
        posterior = problem.condition(slopes.weight)
        f = posterior.solve(slopes.score[None], Stopping("mode", 1e-9))[0]
        slopes = Slopes(slopes.score - slopes.weight * f, *slopes[1:])
        return Mode(f, slopes.score, slopes, problem.fixed + f, posterior, 0.0)
    scoring, setbacks = eta is None, 0
    chord = _Chord(problem, problem.fixed + model.guess if eta is None else eta)
    for _ in range(MAX_FACTORISATIONS):
        anchor, weights = chord.eta, chord.slopes.weight
        scoring = scoring and bool((weights <= 0).any())
        try:
            posterior = problem.condition(problem.information(anchor) if scoring else weights)
            done = chord.run(posterior, tolerance, MAX_CHORD_STEPS)
        except np.linalg.LinAlgError:
            if scoring or (weights >= 0).all():
                raise
            scoring = True
            continue
        if done and chord.slack <= tolerance and not scoring:
            return chord.mode(anchor, posterior)
        setbacks += scoring and bool((weights < 0).any())
        if setbacks > MAX_SETBACKS and not patient:
            return chord.mode(anchor, posterior)._replace(slack=math.inf)
        scoring = chord.shortened and not scoring
        del posterior  # before the next one is made
    raise Undefined


def shifted_mode(problem: Conditional, eta: Array, anchor: Array) -> Mode:
    """One step from a mode that is predicted to first order, with the weights at `anchor`."""
    if problem.model.family.quadratic:
        return find_mode(problem, eta, 0.0)
    chord, posterior = _Chord(problem, eta), problem.condition(problem.slopes(anchor).weight)
    chord.run(posterior, math.inf, 1)
    return chord.mode(anchor, posterior)


def chord_step(
    problem: Conditional,
    posterior: Posterior,
    f: Array,
    a: Array | None,
    score: Array,
    stopping: Stopping,
) -> tuple[Array, Array]:
    """The mode, and its a, if each likelihood were normal with this score at f.

    In single precision it solves for the change from a pair with f = K a, so that rounding errors
    shrink as the steps do. Beside a known mode, the score is near enough to serve as that `a`.
    """
    single = posterior.rough and problem.model.solver.exact
    if single and a is None and problem.beside:
        a, paired = score, posterior.times_prior(score)
        f, score = paired, score - posterior.weights * (paired - f)
    if single and a is not None:
        moved = f + posterior.solve((score - a)[None])[0]
    else:
        moved = posterior.solve((posterior.weights * f + score)[None], stopping)[0]
    return moved, score - posterior.weights * (moved - f)


def weight_error(problem: Conditional, found: Array, factorised: Array) -> float:
    """About the most that stale weights do to the log-likelihood, which is of the second order."""
    drift = (found - factorised) / (np.abs(factorised) + 0.25 / problem.model.unit**2)
    return 0.1 * inner(drift, drift)


class _Chord:
    """Newton steps with a fixed factorisation. `a` is unknown until the first is taken."""

    def __init__(self, problem: Conditional, eta: Array) -> None:
        self.problem, self.slack, self.shortened = problem, math.inf, False
        self._move(eta - problem.fixed, None)
        if not np.isfinite(self.slopes.score).all():
            self._move(np.zeros_like(eta), np.zeros_like(eta))

    def _move(self, f: Array, a: Array | None) -> None:
        self.f, self.a, self.eta = f, a, self.problem.fixed + f
        self.slopes = self.problem.slopes(self.eta)

    def mode(self, anchor: Array, posterior: Posterior) -> Mode:
        assert self.a is not None
        return Mode(self.f, self.a, self.slopes, anchor, posterior, self.slack)

    def run(self, posterior: Posterior, tolerance: float, steps: int) -> bool:
        """Whether the mode was reached. It stops early where a new factorisation would pay."""
        model, weights, exact = (
            self.problem.model,
            posterior.weights,
            self.problem.model.solver.exact,
        )
        scale, last = np.abs(weights) + 0.25 / model.unit**2, math.inf
        finest = 1e-9 if exact else 1e-6 + 1e-9 * model.n
        self.shortened, self.slack = False, math.inf
        for _ in range(steps):
            stopping = Stopping("mode", 1e-9, 1e-2 if steps > 1 else 1e-4)
            f, a = chord_step(self.problem, posterior, self.f, self.a, self.slopes.score, stopping)
            change = f - self.f
            size = inner(change * scale, change)
            if not np.abs(change).max() < 0.1 * model.unit and steps > 1:
                if exact:
                    f, a, self.shortened = self._backtrack(f, a)
                else:
                    f, self.shortened = self._shorten(change, weights)
            self._move(f, a)
            self.slack = weight_error(self.problem, self.slopes.weight, weights)
            final = self.slack < 10 * SETTLED
            if size <= (finest if final else max(finest, 0.05 * min(self.slack, tolerance))):
                return True
            if self.shortened or size > 0.4 * last:
                return size < 1e3 * finest
            if self.slack > tolerance and (size < 1e-3 * self.slack or not exact):
                break
            last = size
        return False

    def _backtrack(self, f: Array, a: Array) -> tuple[Array, Array, bool]:
        f0, a0 = (np.zeros_like(f),) * 2 if self.a is None else (self.f, self.a)
        before = self.problem.log_joint(f0, a0)
        for share in _HALVINGS:
            trial = f0 + share * (f - f0), a0 + share * (a - a0)
            if self.problem.log_joint(*trial) >= before - 1e-9 * abs(before):
                return *trial, share < 1
        return f0, a0, True

    def _shorten(self, change: Array, weights: Array) -> tuple[Array, bool]:
        """The same by a lower bound on the gain, since an inexact solve gives a poor `a`."""
        none = np.zeros_like(change)
        before = self.problem.log_joint(self.f, none)
        slope = inner(self.slopes.score - np.abs(weights) * change, change)
        for share in _HALVINGS:
            if self.problem.log_joint(self.f + share * change, none) >= before + share * slope:
                break
        return self.f + share * change, share < 1
