"""A normal approximation to the posterior of f, as an objective for the search.

With K the prior covariance of f, W the approximation's weights, V = (K^-1 + W)^-1, a = K^-1 f at
its centre, and s the derivative of the log-likelihood in that centre, the gradient is

    dL/dtheta = (a / 2 + u)' dK a - (d logdet(I + K W) / dtheta at fixed W) / 2
    dL/dbeta = X'(a + u),  where u = s - W V s

as in Rasmussen and Williams (2006, section 5.5), but by solves alone: K is never inverted.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.linalg import eigh

from kronfit.arrays import Array
from kronfit.limits import memory_budget
from kronfit.linalg.blas import inner, matmul, weighted_gram
from kronfit.linalg.cores import shared_matmul, workers_for
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.mode import SETTLED
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.search import objective
from kronfit.spacetime.search.objective import Gradient, Point, Undefined
from kronfit.spacetime.search.quadratic import refined
from kronfit.spacetime.solvers.augmented import LowRank
from kronfit.spacetime.solvers.base import Posterior, Stopping, Sweep

SLOW = 5e-3  # the predicted seconds of an evaluation from which threads take several at once
SHARED_MEMORY = 4e9  # the most predicted bytes that those may take together
COSTLY = 3e7  # the work of a pass from which differences are tried in single precision
#: The bound on the error of the coefficients' curvature, as a share of it, past which a direction
#: is differenced; and the most directions that are. The error is usually a tenth of its bound.
DOUBTFUL, MOST_DOUBTFUL = 0.08, 3
#: From so many coefficients, a rough evaluation keeps their tangents over a path this short.
MANY, SHORT = 32, 0.5
REACH = 5.0  # the longest shift of a row's eta, in units, that a family's parameter is likened to
ROUNDING = 1e-6  # what a rough evaluation may do to the value, for each row


class Guess(NamedTuple):
    """Where to start: eta, and perhaps normal stand-ins for the likelihoods, of slope a there.

    Stand-ins from Laplace's method come with the posterior `variances` that they gave.
    """

    eta: Array | None = None
    weights: Array | None = None
    a: Array | None = None
    variances: Array | None = None
    #: Whether it is from a peak elsewhere, so that the search has far to go.
    distant: bool = False


class SiteState(NamedTuple):
    """What expectation propagation hands on: by row, the weights that it would use next and the
    slopes of their logarithms in eta; and the number of nodes of its quadrature."""

    weights: Array
    growth: Array
    nodes: int
    #: The slopes of those logarithms in the family's parameters, by their places in x.
    by_family: dict[int, Array]
    #: By site: the cavity's precision, and the slope of the log-likelihood in it.
    cavity: tuple[Array, Array]
    #: Where rows share a site, each row's own expected weight.
    expected_weights: Array | None


class Normal(NamedTuple):
    """The approximation at one x, with the centre f and the log-likelihood `value`.

    `by_family` has, for each of the family's parameters, its effect on each row's part of the
    value and on its score. `by_centre` is s, and `residual` what the centre's equation has left;
    both are None where the value is stationary in the centre.
    """

    f: Array
    a: Array
    posterior: Posterior
    sweep: Sweep
    value: float
    slack: float
    by_family: dict[int, tuple[Array, Array]]
    anchor: Array | None = None
    by_centre: Array | None = None
    residual: Array | None = None
    sites: SiteState | None = None
    #: Takes means under each row's tilted law, which unlike the normal one has the right shape.
    average: Callable[..., Array] | None = None


@dataclass(frozen=True)
class Evaluation(Point):
    """`value` includes `log_prior`. `tangent` is the derivative in x of `eta`, the centre."""

    log_prior: float
    eta: Array
    a: Array
    #: For Laplace's method the eta of the weights; for expectation propagation its sites.
    anchor: Array | None
    sites: SiteState | None
    tangent: Array
    weights: Array
    variances: Array
    #: log det(I + K W) of the random terms alone.
    logdet: float
    #: V s, the first-order shift from the centre to the mean, and the u with K u equal to it.
    shift: Array
    u: Array
    #: That shift, squared, in posterior standard deviations, for each effective parameter. It is
    #: near 0 where the posterior is close to normal.
    skewness: float
    #: Under REML: the coefficients, their derivative in x, and their covariance given x.
    coefficients: tuple[Array, Array, Array] | None
    #: How far x has moved since the coefficients' tangents and curvature were computed.
    drift: float = 0.0


class Approximation(ABC):
    """A subclass finds the `Normal`. Priors are added here, so a maximum is a posterior mode."""

    name: ClassVar[str]

    def __init__(self, model: Model, reml: bool) -> None:
        self.model, self.reml, solver = model, reml, model.solver
        self.settings = objective.EXACT if solver.exact else objective.NOISY
        self.p = 0 if reml else model.p
        self.settled = SETTLED if solver.exact else max(1e-4, 1e-7 * model.n)
        #: Single precision is too coarse for the flat prior of REML.
        self._may_be_rough = solver.can_be_rough and not (solver.exact and reml)
        self.costly = self._may_be_rough and solver.order**2 * model.n > COSTLY
        self.workers = 1
        if solver.exact and model.cost.seconds > SLOW:  # the iterative one remembers its solves
            room = int(min(memory_budget() / 2, SHARED_MEMORY) / model.cost.memory)
            self.workers = max(min(workers_for(solver.order), room), 1)

    @abstractmethod
    def approximate(self, problem: Conditional, guess: Guess, tolerance: float) -> Normal:
        """With a slack within `tolerance`."""

    def _guess(self, x: Array, near: Evaluation, shift: Array) -> Guess:
        """The start that `near` gives at x, where eta is expected to move by `shift`."""
        return Guess(near.eta + shift)

    @abstractmethod
    def _beside(self, problem: Conditional, near: Evaluation, shift: Array) -> Normal:
        """A tiny step from `near`, where eta moves by `shift`."""

    def evaluate(
        self, x: Array, near: Evaluation | Guess | None, tolerance: float, rough: bool = False
    ) -> Evaluation:
        kept, drift = None, 0.0
        if isinstance(near, Evaluation):
            limit = 3 * self.model.unit
            drift = near.drift + float(np.linalg.norm(x - near.x))
            kept = near if self.p >= MANY and drift < SHORT else None
            near = self._guess(x, near, np.clip(_shift(x, near), -limit, limit))
        problem = Conditional(self.model, x, self.reml, rough and self._may_be_rough)
        with defined():
            normal = self.approximate(problem, near or Guess(), tolerance)
            if kept is None or not normal.posterior.rough:
                return self.assess(problem, normal, len(x))
            point, own = self.assess(problem, normal, len(x) - self.p), slice(self.p)
        point.curvature[own, own] = kept.curvature[own, own]
        return replace(point, tangent=np.vstack([kept.tangent[own], point.tangent]), drift=drift)

    @abstractmethod
    def _own_curvature(self, problem: Conditional, point: Evaluation) -> tuple[Array, Array]:
        """What each row's moving weight adds to X'G X through its own variance, and dW / deta."""

    def gradient_beside(self, x: Array, near: Evaluation, rough: bool) -> Gradient:
        if rough == near.rough and near.sites is None and np.array_equal(x, near.x):
            return Gradient(near.gradient)
        problem = Conditional(self.model, x, self.reml, rough and self._may_be_rough, beside=True)
        with defined():
            normal = self._beside(problem, near, _shift(x, near))
            gradient = self.assess(problem, normal, 0).gradient
        return Gradient(gradient, *(normal.sites.cavity if normal.sites else ()))

    def coefficient_curvature(self, point: Evaluation) -> tuple[Array, Array]:
        """It leaves out what each row's weight does to the variances of the others.

        With y = (dW / deta) (deta / db) that is the sum over i != j of y_i y_j V_ij^2 / 2, and it
        is bounded since V W V <= V.
        """
        p, v, weights = self.p, point.variances, point.weights
        block, tangent = point.curvature[:p, :p], point.tangent[:p]
        if self.model.family.quadratic or not p:
            return block, np.zeros((0, p))
        problem = Conditional(self.model, point.x)
        with defined():
            own, slope = self._own_curvature(problem, point)
            size = np.maximum(np.abs(weights), problem.information(point.eta)) + 1e-300
            bound = weighted_gram(tangent, slope**2 / size * np.abs(v * (1 - weights * v)) / 2)
            block = refined(block + own)
            shares, directions = eigh(np.nan_to_num(bound), block)
        return block, directions.T[shares > DOUBTFUL][-MOST_DOUBTFUL:]

    def assess(
        self, problem: Conditional, normal: Normal, tangents: int, precise: bool = False
    ) -> Evaluation:
        """With `tangents` and curvature for so many of the last coordinates: all, the parameters
        or none. If `precise`, they are good enough to predict from."""
        model, parameters, posterior, a = (
            self.model,
            self.model.parameters,
            normal.posterior,
            normal.a,
        )
        p, columns = self.p * (tangents == len(problem.x)), model.coefficients.columns[: self.p]
        weights = posterior.weights
        slopes, skewed = parameters.slopes(problem.x), normal.by_centre is not None
        # What each covariance parameter does to eta while `a` stays as it is.
        direct = parameters.merged(posterior.derivatives(a))
        # Each row of `forces` is what one coordinate of x does to the score, but the last is s.
        forces = np.empty((tangents + skewed, model.n))
        if tangents:
            np.multiply(columns[:p], -weights, out=forces[:p])
            for row, slot, slope in zip(forces[p:], parameters.free, slopes, strict=False):
                row[:] = -weights * direct[slot] if slot in direct else normal.by_family[slot][1]
                row *= slope
        # s enters the gradient, and the coefficients' rows their errors. The others only steer.
        accuracy = np.full(len(forces), 2e-4)
        accuracy[: p * (not posterior.rough)] = 0.0
        if skewed:
            forces[-1], accuracy[-1] = normal.by_centre, 1e-5 if tangents else 1e-6
        stopping = Stopping("slopes", 1e-11 if precise else accuracy)
        moves = posterior.solve(forces, stopping) if len(forces) else forces
        shift = moves[-1] if skewed else np.zeros(model.n)
        u = forces[-1] - weights * shift if skewed else shift

        by_theta, scores = -0.5 * normal.sweep.gradient, {}
        for slot, leader in parameters.leaders.items():
            by_theta[leader] += by_theta[slot]
        for slot, (by_value, by_score) in normal.by_family.items():
            scores[slot] = by_value + shift * by_score
            by_theta[slot] = scores[slot].sum()
        for slot, row in direct.items():
            by_theta[slot] += inner(0.5 * a + u, row)
        gradient = np.r_[matmul((a + u)[None], columns.T)[0], by_theta[parameters.free] * slopes]
        value, skewness = normal.value, 0.0
        if normal.residual is not None:
            value += inner(shift, normal.residual)
            effective = inner(np.abs(weights), normal.sweep.variances)
            skewness = inner(forces[-1], shift) / max(effective, 1.0)
        logdet, coefficients, eta = posterior.logdet(), None, problem.fixed + normal.f
        forces, moves = forces[:tangents], moves[:tangents]
        if problem.reml and isinstance(posterior, LowRank):  # the flat prior is on the user's beta
            scales = np.abs(model.coefficients.jacobian[model.coefficients.estimated].diagonal())
            value += 0.5 * model.p * math.log(2 * math.pi) + np.log(scales).sum()
            found = posterior.coefficients(np.vstack([weights * normal.f + a, forces]))
            coefficients = found[0], found[1:], posterior.half.T @ posterior.half
            logdet = posterior.base.logdet()
        curvature = np.zeros((len(gradient),) * 2)
        if tangents:
            own = slice(-tangents, None)
            curvature[own, own] = self._information(problem, eta, forces, moves, direct, scores)
        log_prior, by_prior, bend = parameters.log_prior(problem.x)
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            raise Undefined
        return Evaluation(
            *(problem.x, float(value + log_prior), gradient + by_prior, curvature + np.diag(bend)),
            slack=normal.slack + posterior.rough * ROUNDING * model.n,
            error=0.5 * posterior.logdet_error(),
            rough=posterior.rough,
            log_prior=log_prior,
            eta=eta,
            a=a,
            anchor=normal.anchor,
            sites=normal.sites,
            tangent=moves,
            weights=weights,
            variances=normal.sweep.variances,
            logdet=logdet,
            shift=shift,
            u=u,
            skewness=skewness,
            coefficients=coefficients,
        )

    def _information(
        self,
        problem: Conditional,
        eta: Array,
        forces: Array,
        moves: Array,
        direct: dict[int, Array],
        scores: dict[int, Array],
    ) -> Array:
        """The average information y'(W - W V W) y, halved for theta, where y is a direct effect
        on eta (Gilmour, Thompson and Cullis 1995). Adding y makes each of `moves` a tangent.

        A family's parameter acts like the shift of eta that would change the score as much. Its
        information is at least the sum of the squares of its `scores` by row. The shift is bounded,
        since a tilted law can feel the parameter where its centre has no information.
        """
        model, slopes = self.model, self.model.parameters.slopes(problem.x)
        p = len(moves) - len(slopes)
        reach = np.inf if model.family.quadratic else REACH * model.unit
        effects = np.empty_like(moves[p:])
        for j, slot in enumerate(model.parameters.free):
            if slot in direct:
                moves[p + j] += slopes[j] * direct[slot]
                effects[j] = moves[p + j]
            else:
                shift = forces[p + j] / np.maximum(problem.information(eta), 1e-300)
                np.subtract(moves[p + j], np.clip(shift, -reach, reach), out=effects[j])
        moves[:p] += model.coefficients.columns[:p]
        information = np.zeros((len(moves),) * 2)
        information[:p, :p] = -shared_matmul(moves[:p], forces[:p].T)
        information[p:, p:] = matmul(effects, forces[p:].T) / -2
        information = (information + information.T) / 2
        parameters = model.parameters
        groups = [[k] for k in parameters.constant.values()] + [
            v.slots for v in parameters.varying.values()
        ]
        for slots in () if model.family.quadratic else groups:
            if at := parameters.positions(slots):
                own = np.array([scores[parameters.free[j]] * slopes[j] for j in at])
                values, vectors = np.linalg.eigh(matmul(own, own.T) - information[np.ix_(at, at)])
                information[np.ix_(at, at)] += vectors * np.maximum(values, 0.0) @ vectors.T
        return information


def _shift(x: Array, near: Evaluation) -> Array:
    if np.array_equal(x, near.x):  # which needs no tangents
        return np.zeros_like(near.eta)
    return matmul((x - near.x)[None], near.tangent)[0]


@contextmanager
def defined() -> Iterator[None]:
    """Within this, a posterior precision that is not positive definite raises `Undefined`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except np.linalg.LinAlgError as error:
        raise Undefined from error
