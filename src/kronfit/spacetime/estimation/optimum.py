"""One search of a model's likelihood, from one start."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.progress import Progress
from kronfit.spacetime.estimation import failures
from kronfit.spacetime.estimation.approximation import Approximation, Evaluation, Guess
from kronfit.spacetime.estimation.automatic import (
    BROKEN,
    SKEWED,
    LaplaceInDoubt,
    Provisional,
    Vetting,
)
from kronfit.spacetime.estimation.ep import ExpectationPropagation
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.ridge import Ridge, RunsAway
from kronfit.spacetime.search.maximum import Maximum, maximise
from kronfit.spacetime.search.objective import Bounds, Stalled, Step, Undefined
from kronfit.spacetime.search.quadratic import Peak, covariance_root, dependent, examine, refined
from kronfit.spacetime.solvers.choose import choose, exact_logdet

COLD, WARM = 30.0, 0.1  # the first evaluation's slack, without and with a close guess of eta
# Below this gain a search has levelled out, and may yet rise by this many times the gain.
LEVELLED, HOPE = 0.03, 10.0
HIGHER = 1e-3  # than another peak, to be worth changing for
SAME_PEAK = 0.5  # standard errors, of at most 1, within which a search has come back to a peak
NEARLY = 4.0  # the gain that a search which has nearly arrived may have left
CARRIED, CARRYING_STEPS = 0.02, 6  # the gain left to a step on another model's curvature


@dataclass(frozen=True)
class Optimum:
    """`x` always includes the coefficients, and has the covariance root root'.

    `undetermined` marks the parameters that are at a boundary or on a ridge, which have no standard
    error. `gain` is the rise that was left at the last point evaluated, and `error` the Monte Carlo
    error of `loglik`.
    """

    x: Array
    loglik: float
    log_prior: float
    error: float
    root: Array
    undetermined: Array
    gain: float
    eta: Array
    trace: list[Step]
    method: str = "laplace"
    #: Under expectation propagation, each row's weight and slope at `eta`.
    sites: Array | None = None
    #: Whether Laplace's estimates were found to be as good as those of expectation propagation.
    vetted: bool = False
    #: The most that the last rise in the neighbours moved an estimate, in standard errors.
    neighbour_move: float = 0.0

    @property
    def value(self) -> float:
        return self.loglik + self.log_prior

    @property
    def errors(self) -> Array:
        """The standard error of each coordinate of x."""
        return np.linalg.norm(self.root, axis=1)

    @property
    def guess(self) -> Guess:
        weights, slopes = (None, None) if self.sites is None else self.sites
        return Guess(self.eta, weights, slopes)


def approximation(model: Model, method: str, reml: bool) -> Approximation:
    kinds = {"ep": ExpectationPropagation, "auto": Provisional}
    return (Laplace if model.exact else kinds.get(method, Laplace))(model, reml)


def search(
    model: Model, method: str, x: Array, guess: Guess, errors: bool, report: Progress
) -> Optimum:
    """Without `errors` there are no standard errors."""
    if not model.solver.exact:  # it remembers its last solves, which a reloaded fit could not
        model = replace(model, solver=choose(model.job, model.solver.name)[0])
    start, fresh = x[model.p * model.options.reml :], guess.weights is None
    if method != "auto" or model.exact:
        return _run(model, "laplace" if method == "auto" else method, start, guess, errors, report)
    try:
        if fresh:
            return _run(model, "auto", start, guess, errors, report)
    except LaplaceInDoubt as doubt:
        if doubt.point is not None:
            with suppress(ConvergenceError):
                return _run(model, "ep", doubt.point.x, doubt.point, errors, report)
    except (ConvergenceError, Undefined):
        pass
    try:
        return _run(model, "ep", start, guess, errors, report)
    except ConvergenceError:
        if model.family.regular:
            raise
        with suppress(ConvergenceError):  # the `laplace` finding will say that it is in doubt
            return _run(model, "laplace", start, guess, errors, report)
        raise


class _Arrived(Exception):
    pass


def approach(model: Model, x: Array, guess: Guess, report: Progress) -> Optimum:
    """A point near the peak, by Laplace's method for as long as that is safe."""
    wanted, reml, trace = model.options.method, model.options.reml, list[Step]()
    method = "ep" if wanted == "ep" or guess.weights is not None else "laplace"
    point, start = cast(Any, guess), x[model.p * reml :]

    def watch(step: Step, at: Evaluation) -> None:
        nonlocal point
        if wanted == "auto" and method == "laplace" and at.skewness > SKEWED:
            raise LaplaceInDoubt(None)
        point = at
        trace.append(step)
        if step.expected_gain < NEARLY:
            raise _Arrived

    with suppress(_Arrived):
        with suppress(LaplaceInDoubt):
            return _run(model, method, start, guess, False, report, watch)
        method = "ep"
        return _run(model, method, point.x if trace else start, point, False, report, watch)
    peak = Peak(np.zeros_like(point.curvature), np.zeros(len(point.x), bool), None)
    return _optimum(model, method, Maximum(point, 0 * point.x, peak), trace)


def carried_over(model: Model, other: Optimum) -> Optimum:
    """The peak by Newton steps from that of an `other` model, whose covariance it keeps."""
    objective = approximation(model, other.method, model.options.reml)
    own, bounds, trace = slice(model.p - objective.p, None), _bounds(objective), [*other.trace]
    x, near = other.x[own], cast(Any, other.guess)
    peak = Peak(other.root[own] @ other.root[own].T, other.undetermined[own], None)
    with suppress(Undefined):
        for _ in range(CARRYING_STEPS):
            near = objective.evaluate(x, near, max(CARRIED / 10, objective.settled))
            step = np.clip(x + peak.covariance @ near.gradient, bounds.low, bounds.high) - x
            trace.append(Step(near.value, float(step @ near.gradient) / 2))
            if trace[-1].expected_gain < max(CARRIED, objective.settings.newton_gain):
                found = _optimum(model, other.method, Maximum(near, step, peak), trace)
                return replace(found, vetted=other.vetted)
            x = x + step
    raise ConvergenceError("The estimates did not settle.")


class _NoHigher(Exception):
    pass


def higher_peak(model: Model, best: Optimum, x: Array, report: Progress) -> Optimum | None:
    """A peak above `best` by its method, from x. The search ends once there is no hope of one.

    It also ends on the way back to `best`; and on the way to a false peak of Laplace's method,
    sooner if none will be vetted.
    """
    own = slice(model.p - len(x), None)
    reach = SAME_PEAK * np.where(best.undetermined, 1.0, np.minimum(best.errors, 1.0))[own]

    def watch(step: Step, point: Evaluation) -> None:
        hope = step.value + HOPE * step.expected_gain
        hopeless = step.expected_gain < LEVELLED and hope < best.value + HIGHER
        back = step.value < best.value and (np.abs(point.x[own] - best.x[own]) < reach).all()
        if hopeless or back or point.skewness > (BROKEN if best.vetted else SKEWED):
            raise _NoHigher

    with suppress(ConvergenceError, _NoHigher):
        start, guess = x[model.p * model.options.reml :], best.guess._replace(distant=True)
        other = _run(model, best.method, start, guess, False, report, watch)
        return other if other.value > best.value + HIGHER else None
    return None


def _run(
    model: Model,
    method: str,
    x: Array,
    near: Guess | Evaluation,
    errors: bool,
    report: Progress,
    watch: Callable[[Step, Evaluation], None] | None = None,
) -> Optimum:
    """Under "auto" it is Laplace's method, for as long as that is as good as the other.

    A search ends early where a variance runs away, if a fit with a prior or a further search will
    take its place.
    """
    objective, trace = approximation(model, method, model.options.reml), list[Step]()
    bounds, vetting = _bounds(objective), Vetting(model, objective.settings)
    ridge = Ridge(model) if (errors or watch) and model.options.method != "laplace" else None
    watch = vetting.watch if method == "auto" else watch

    def follow(step: Step, point: Evaluation) -> None:
        if watch:
            watch(step, point)
        if ridge:
            ridge.watch(step, point)

    try:
        found = maximise(
            objective,
            _first_point(objective, x, near, bounds),  # unnamed, so that the search can free it
            bounds,
            errors,
            trace,
            report,
            follow,
        )
    except RunsAway as away:
        point, loose = away.point, np.zeros(len(x), bool)
        loose[away.at] = True
        peak = examine(refined(point.curvature), objective.p, loose, objective.settings)
        return _optimum(model, objective.name, Maximum(point, 0 * x, peak), trace)
    except Stalled as stalled:
        raise failures.no_convergence(model, method, stalled, trace) from None
    if method != "auto":
        return _optimum(model, method, found, trace)
    vetting.confirm(found.point, found.peak.covariance)
    return replace(_optimum(model, "laplace", found, trace), vetted=True)


def _bounds(objective: Approximation) -> Bounds:
    parameters = objective.model.parameters
    ends = {"low": -np.inf, "high": np.inf, "start": 0.0}
    return Bounds(
        *(
            np.r_[[b] * objective.p, parameters.working([getattr(q, end) for q in parameters])]
            for end, b in ends.items()
        )
    )


def _first_point(
    objective: Approximation, x: Array, guess: Guess | Evaluation, bounds: Bounds
) -> Evaluation:
    if isinstance(guess, Evaluation) and guess.sites is not None and guess.x is x:
        return guess  # which vetted Laplace's method
    p, parameters = objective.p, objective.model.parameters
    cold = guess.eta is None or (isinstance(guess, Guess) and guess.distant)
    for rough in (True, False):
        try:
            point = objective.evaluate(x, guess, COLD if cold else WARM, rough)
            break
        except Undefined:
            if not (rough and objective.model.solver.can_be_rough):
                raise Stalled("the random effects have no mode at the starting values", x) from None
    # Confounded parameters have linearly dependent effects on the covariance. A start near a
    # boundary can look like that too, so only the default one is judged.
    if np.array_equal(x[p:], bounds.centre[p:]) and len(tied := dependent(point.curvature[p:, p:])):
        slots = [parameters.free[j] for j in tied]
        raise failures.Confounded("; ".join(map(parameters.name, slots)), slots)
    return point


def _optimum(model: Model, method: str, found: Maximum[Evaluation], trace: list[Step]) -> Optimum:
    """The last step is taken on the quadratic model, whose error is of the third order."""
    point, step, (covariance, undetermined, _) = found.point, found.step, found.peak
    x, gain = point.x + step, float(step @ point.gradient) / 2
    if point.coefficients is not None:
        b, slopes, given = point.coefficients
        x, through = np.r_[b + step @ slopes, x], np.vstack([slopes.T, np.eye(len(x))])
        covariance = through @ covariance @ through.T
        covariance[: model.p, : model.p] += given
        undetermined = np.r_[np.zeros(model.p, bool), undetermined]
    log_prior, error = model.parameters.log_prior(x)[0], point.error
    loglik, eta = point.value + gain - log_prior, point.eta + step @ point.tangent
    if not model.solver.exact and (logdet := exact_logdet(model.job)):
        exact = logdet(model.parameters.natural(point.x), point.weights)
        loglik, error = loglik + (point.logdet - exact) / 2, 0.0
    root = covariance_root(covariance)
    sites = None
    if point.sites is not None:
        sites = np.array([point.sites.weights, point.a - point.weights * (eta - point.eta)])
    return Optimum(x, loglik, log_prior, error, root, undetermined, gain, eta, trace, method, sites)
