"""The Laplace approximation to the log-likelihood, with its gradient.

With f the random part of eta, a = K^-1 f (the score, at the mode) and W' = dW/deta:

    L = loglik(eta) - a'f / 2 - logdet(I + K W) / 2
    s = -diag(V) W' / 2,  u = s - W V s
    dL/dtheta = (a / 2 + u)' dK a - (d logdet/dtheta at fixed W) / 2,  dL/dbeta = X'(a + u)

The weights are factorised once, at a predicted mode, and chord steps find the mode itself. They
are factorised again only if that prediction was further off than the caller can use.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.linalg.blas import inner, matmul
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.families.base import Slopes
from kronfit.spacetime.solvers.augmented import LowRank
from kronfit.spacetime.solvers.base import Need, Posterior

SETTLED = 1e-5  # the mismatch of weights, in units of log-likelihood, that a final answer may have


class NoMode(ConvergenceError, ArithmeticError):
    """At these parameters the search found no maximum in the random effects."""

    def __init__(self, message: str = "The random effects have no mode at these values.") -> None:
        super().__init__(message)


@dataclass
class Mode:
    """`posterior` has the weights at `anchor`. `mismatch` bounds the error that this leaves."""

    eta: Array
    anchor: Array
    random: Array
    dual: Array
    slopes: Slopes
    posterior: Posterior
    mismatch: float


@dataclass
class Point:
    """`value` includes `log_prior`. `tangent` is the derivative of the mode's eta in x."""

    x: Array
    value: float
    gradient: Array
    eta: Array
    anchor: Array
    mismatch: float
    #: V s, the first-order shift from the mode to the mean, and the u with K u equal to it.
    skew: Array
    u: Array
    log_prior: float = 0.0
    error: float = 0.0
    #: The squared shift from the mode to the mean, in posterior standard deviations, for each
    #: effective parameter. It is near 0 where the posterior is close to normal.
    strain: float = 0.0
    information: Array = field(init=False)
    tangent: Array = field(init=False)
    #: The weights and log-determinant of the random terms alone.
    main_logdet: tuple[Array, float] = field(init=False)
    #: Under REML: the coefficients, their derivative in x, and their covariance given x.
    coefficients: tuple[Array, Array, Array] = field(init=False)


class Conditional:
    """The model at one x. Under REML, x has no coefficients: they are part of f."""

    def __init__(self, model: Model, x: Array, reml: bool = False) -> None:
        self.model, self.x, self.reml = model, x, reml and model.p > 0
        self.theta = model.natural(x)
        self.values = model.family_values(self.theta)
        self.fixed = model.offset
        if not reml:
            self.fixed = self.fixed + matmul(x[None, : model.p], model.basis)[0]

    def weighted(self, values: Array) -> Array:
        return values if self.model.rows.weights is None else values * self.model.weights

    def slopes(self, eta: Array) -> Slopes:
        slopes = self.model.family.slopes(self.model.response, eta, self.values)
        return Slopes(*map(self.weighted, slopes))

    def information(self, eta: Array) -> Array:
        return self.weighted(self.model.family.information(self.model.response, eta, self.values))

    def merit(self, f: Array, a: Array) -> float:
        kernel = self.model.family.log_kernel(self.model.response, self.fixed + f, self.values)
        value = float(self.weighted(kernel).sum()) - 0.5 * inner(a, f)
        return value if math.isfinite(value) else -math.inf

    def condition(self, weights: Array) -> Posterior:
        if not np.isfinite(weights).all():
            raise np.linalg.LinAlgError("the weights are not finite")
        posterior = self.model.solver.condition(self.theta, weights)
        return LowRank(posterior, self.model.basis) if self.reml else posterior

    def mode(self, eta: Array | None, tolerance: float, anchor: Array | None = None) -> Mode:
        """The mode, from the guess `eta`, with weights that match it to `tolerance`."""
        model = self.model
        if model.family.quadratic:
            slopes = self.slopes(self.fixed)
            posterior = self.condition(slopes.weight)
            f = posterior.solve(slopes.score[None], Need("mode", 1e-9))[0]
            slopes = Slopes(slopes.score - slopes.weight * f, *slopes[1:])
            eta = self.fixed + f
            return Mode(eta, eta, f, slopes.score, slopes, posterior, 0.0)
        steer = eta is None
        search = _Search(self, self.fixed + model.guess if eta is None else eta)
        for _ in range(100):
            at = search.eta if anchor is None else anchor
            weights = (search.slopes if anchor is None else self.slopes(anchor)).weight
            steer = steer and bool((weights <= 0).any())
            try:
                posterior = self.condition(self.information(at) if steer else weights)
                done = search.run(posterior, tolerance, 1 if anchor is not None else 25)
            except np.linalg.LinAlgError as error:
                if steer or anchor is not None or (weights >= 0).all():
                    raise NoMode from error
                steer = True
                continue
            if anchor is not None or (done and search.mismatch <= tolerance and not steer):
                assert search.a is not None
                return Mode(
                    search.eta, at, search.f, search.a, search.slopes, posterior, search.mismatch
                )
            steer = search.stuck and not steer
            del posterior  # before the next one is made
        raise NoMode


class _Search:
    """Newton steps with a fixed factorisation. `a` is unknown until the first is taken."""

    def __init__(self, problem: Conditional, eta: Array) -> None:
        self.problem, self.mismatch, self.stuck = problem, math.inf, False
        self._move(eta - problem.fixed, None)
        if not np.isfinite(self.slopes.score).all():
            self._move(np.zeros_like(eta), np.zeros_like(eta))

    def _move(self, f: Array, a: Array | None) -> None:
        self.f, self.a, self.eta = f, a, self.problem.fixed + f
        self.slopes = self.problem.slopes(self.eta)

    def run(self, posterior: Posterior, tolerance: float, steps: int) -> bool:
        """Whether the mode was reached. It stops early where a new factorisation would pay."""
        model, weights = self.problem.model, posterior.weights
        scale, last = np.abs(weights) + 0.25 / model.unit**2, math.inf
        self.stuck, self.mismatch = False, math.inf
        for _ in range(steps):
            rhs = weights * self.f + self.slopes.score
            f = posterior.solve(rhs[None], Need("mode", 1e-9, 1e-2 if steps > 1 else 1e-4))[0]
            a, change = rhs - weights * f, f - self.f
            size = inner(change * scale, change)
            if not np.abs(change).max() < 0.1 * model.unit and steps > 1:
                if model.solver.exact:
                    f, a, whole = self._backtrack(f, a)
                else:
                    f, whole = self._shorten(change, weights)
                self.stuck = not whole
            self._move(f, a)
            drift = (self.slopes.weight - weights) / scale
            self.mismatch = 0.1 * inner(drift, drift)
            finest = 1e-9 if model.solver.exact else 1e-6 + 1e-9 * model.n
            final = self.mismatch < 10 * SETTLED
            if size <= (finest if final else max(finest, 0.05 * min(self.mismatch, tolerance))):
                return True
            if self.stuck or size > 0.4 * last:
                return size < 1e3 * finest
            if self.mismatch > tolerance and (
                size < 1e-3 * self.mismatch or not model.solver.exact
            ):
                break
            last = size
        return False

    def _backtrack(self, f: Array, a: Array) -> tuple[Array, Array, bool]:
        problem = self.problem
        f0, a0 = (np.zeros_like(f),) * 2 if self.a is None else (self.f, self.a)
        before = problem.merit(f0, a0)
        for length in 0.5 ** np.arange(40):
            trial = f0 + length * (f - f0), a0 + length * (a - a0)
            if problem.merit(*trial) >= before - 1e-9 * abs(before):
                return *trial, length == 1
        return f0, a0, False

    def _shorten(self, change: Array, weights: Array) -> tuple[Array, bool]:
        """The same by a lower bound on the gain that needs no `a`, which a rough solve blurs."""
        none = np.zeros_like(change)
        before = self.problem.merit(self.f, none)
        slope = inner(self.slopes.score - np.abs(weights) * change, change)
        for length in 0.5 ** np.arange(40):
            if self.problem.merit(self.f + length * change, none) >= before + length * slope:
                break
        return self.f + length * change, length == 1


class Laplace:
    """The objective of the outer search."""

    def __init__(self, model: Model, reml: bool) -> None:
        self.model, self.reml = model, reml
        self.p = 0 if reml else model.p

    def evaluate(self, x: Array, near: Point | Array | None, tolerance: float) -> Point:
        """The value, gradient and approximate curvature. `near` is a point, or a guess of eta."""
        if isinstance(near, Point):
            limit = 3 * self.model.unit
            near = near.eta + np.clip(self._shift(x, near), -limit, limit)
        problem = Conditional(self.model, x, self.reml)
        return self._point(problem, tolerance, near, None)

    def gradient_beside(self, x: Array, near: Point) -> Array:
        """The gradient a tiny step from `near`, with the same errors, so that they cancel."""
        shift = self._shift(x, near)
        problem = Conditional(self.model, x, self.reml)
        return self._point(problem, math.inf, near.eta + shift, near.anchor + shift).gradient

    def _shift(self, x: Array, near: Point) -> Array:
        return matmul((x - near.x)[None], near.tangent)[0]

    def _point(
        self, problem: Conditional, tolerance: float, eta: Array | None, anchor: Array | None
    ) -> Point:
        try:
            with np.errstate(all="ignore"):
                point = self.assess(problem, problem.mode(eta, tolerance, anchor), anchor is None)
        except np.linalg.LinAlgError as error:
            raise NoMode from error
        if not (math.isfinite(point.value) and np.isfinite(point.gradient).all()):
            raise NoMode
        return point

    def assess(
        self, problem: Conditional, mode: Mode, curvature: bool, precise: bool = False
    ) -> Point:
        """`precise` asks for tangents that are good enough to predict from."""
        model, posterior, a = self.model, mode.posterior, mode.dual
        family, weights, slopes = model.family, posterior.weights, model.slopes(problem.x)
        variances, by_logdet = posterior.sweep(len(model.parameters))
        # Each row of `direct` is a free parameter's effect on eta while `a` stays as it is.
        direct = posterior.derivatives(a)
        sensitivities = family.sensitivities(model.response, mode.eta, problem.values)
        own = {model.family_slots[name]: part for name, part in sensitivities.items()}
        count = len(problem.x) if curvature else 0
        block = np.empty((count + (not family.quadratic), model.n))
        if curvature:
            np.multiply(model.basis[: self.p], -weights, out=block[: self.p])
            for row, slot, slope in zip(block[self.p :], model.free, slopes, strict=False):
                row[:] = (
                    problem.weighted(own[slot].score) if slot in own else -weights * direct[slot]
                )
                row *= slope
        if not family.quadratic:
            block[-1] = -0.5 * variances * mode.slopes.weight_slope
        # The last row enters the gradient. The others only steer, unless the family is quadratic.
        accuracy = np.full(len(block), 1e-6 if family.quadratic else 2e-4)
        accuracy[-1:] = 1e-5 if curvature and not family.quadratic else 1e-6
        need = Need("slopes", 1e-11 if precise else accuracy)
        moves = posterior.solve(block, need) if len(block) else block
        skew = np.zeros(model.n) if family.quadratic else moves[-1]
        u = skew if family.quadratic else block[-1] - weights * skew

        by_theta, by_row = -0.5 * by_logdet, {}
        for slot, part in own.items():
            rows = problem.weighted(
                part.log_density - 0.5 * variances * part.weight + skew * part.score
            )
            by_theta[slot], by_row[slot] = rows.sum(), inner(rows, rows)
        pull = 0.5 * a + u
        for slot, row in direct.items():
            by_theta[slot] += inner(pull, row)
        by_beta = matmul((a + u)[None], model.basis[: self.p].T)[0]
        gradient = np.r_[by_beta, by_theta[model.free] * slopes]

        constant = problem.weighted(family.log_constant(model.response, problem.values)).sum()
        logdet = posterior.logdet() + inner(variances, mode.slopes.weight - weights)
        value = problem.merit(mode.random, a) + constant - 0.5 * logdet
        value += inner(skew, mode.slopes.score - a)
        if problem.reml:  # the flat prior is on the user's coefficients
            scales = np.abs(model.coefficient_map[model.estimated].diagonal())
            value += 0.5 * model.p * math.log(2 * math.pi) + np.log(scales).sum()
        point = Point(
            problem.x, float(value), gradient, mode.eta, mode.anchor, mode.mismatch, skew, u
        )
        random_terms = (
            posterior.base if problem.reml and isinstance(posterior, LowRank) else posterior
        )
        point.main_logdet = weights, random_terms.logdet()
        if not family.quadratic:
            point.strain = inner(block[-1], skew) / max(inner(np.abs(weights), variances), 1.0)
        point.error = 0.5 * posterior.logdet_error()
        if curvature:
            self._add_curvature(point, problem, mode, block[:count], moves[:count], direct, by_row)
        for slot, prior in model.priors.items():
            j = self.p + model.free.index(slot)
            density, slope, bend = prior.expand(float(point.x[j]))
            point.value, point.log_prior = point.value + density, point.log_prior + density
            point.gradient[j] += slope
            if curvature:
                point.information[j, j] += bend
        return point

    def _add_curvature(
        self,
        point: Point,
        problem: Conditional,
        mode: Mode,
        forces: Array,
        moves: Array,
        direct: dict[int, Array],
        by_row: dict[int, float],
    ) -> None:
        """The average information y' G y (halved for theta), where y is a direct effect on eta.

        A family's parameter acts like the shift of eta that would change the score as much.
        """
        model, p, slopes = self.model, self.p, self.model.slopes(point.x)
        if isinstance(mode.posterior, LowRank) and problem.reml:
            flat, rhs = mode.posterior, mode.posterior.weights * mode.random + mode.dual
            point.coefficients = (
                flat.coefficients(rhs[None])[0],
                flat.coefficients(forces),
                flat.half.T @ flat.half,
            )
        information, least = -matmul(moves, forces.T), np.zeros(len(moves))
        for j, slot in enumerate([None] * p + model.free):
            if slot is None or slot in direct:
                effect = model.basis[j] if slot is None else slopes[j - p] * direct[slot]
                moves[j] += effect
            else:
                effect = -forces[j] / np.maximum(problem.information(mode.eta), 1e-300)
                least[j] = 0.0 if model.family.quadratic else by_row[slot] * slopes[j - p] ** 2
            information[j] -= matmul(effect[None], forces.T)[0]
        information = (information + information.T) / 2
        information[p:] /= 2
        information[p:, :p] = information[:p, p:] = 0.0
        np.fill_diagonal(information, np.maximum(information.diagonal(), least))
        point.information, point.tangent = information, moves
