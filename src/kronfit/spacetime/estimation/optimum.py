"""One search of a model's likelihood, from one start."""

from dataclasses import dataclass, replace

import numpy as np

from kronfit.arrays import Array
from kronfit.progress import Progress
from kronfit.spacetime.estimation import failures
from kronfit.spacetime.estimation.approximation import Approximation, Evaluation
from kronfit.spacetime.estimation.laplace import Laplace
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.search.maximum import Maximum, maximise
from kronfit.spacetime.search.objective import Bounds, Stalled, Step, Undefined
from kronfit.spacetime.search.quadratic import covariance_root, dependent
from kronfit.spacetime.solvers.choose import choose, exact_logdet

COLD, WARM = 30.0, 0.1  # the first evaluation's slack, without and with a guess of eta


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


class _Guarded(Laplace):
    """Keeps the search from where the approximation has peaks that the likelihood lacks."""

    strayed = 0

    def evaluate(
        self, x: Array, near: Evaluation | Array | None, tolerance: float, rough: bool = False
    ) -> Evaluation:
        point, held = super().evaluate(x, near, tolerance, rough), self.model.parameters.held
        if not isinstance(near, Evaluation) or all(grid.slot in held for grid in self.model.grids):
            return point
        if point.value > near.value and point.skewness > max(1.0, near.skewness):
            self.strayed += 1  # one step may overshoot; a search that keeps on is lost
            if self.strayed > 5:
                raise Stalled(failures.RUNAWAY, near.x)
            raise Undefined
        return point


def search(model: Model, x: Array, eta: Array | None, errors: bool, report: Progress) -> Optimum:
    """From x, with a guess of eta there. Without `errors` there are no standard errors."""
    if not model.solver.exact:  # it remembers its last solves, which a reloaded fit could not
        model = replace(model, solver=choose(model.job, model.solver.name))
    objective, trace = _Guarded(model, model.options.reml), list[Step]()
    bounds = _bounds(objective)
    try:
        point = _first_point(objective, x[model.p - objective.p :], eta, bounds)
        found = maximise(objective, point, bounds, errors, trace, report)
    except Stalled as stalled:
        raise failures.no_convergence(model, stalled, trace) from None
    return _optimum(model, found, trace)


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
    objective: Approximation, x: Array, eta: Array | None, bounds: Bounds
) -> Evaluation:
    p, parameters = objective.p, objective.model.parameters
    for rough in (True, False):
        try:
            point = objective.evaluate(x, eta, COLD if eta is None else WARM, rough)
            break
        except Undefined:
            if not (rough and objective.model.solver.can_be_rough):
                raise Stalled("the random effects have no mode at the starting values", x) from None
    # Confounded parameters have linearly dependent effects on the covariance. A start near a
    # boundary can look like that too, so only the default one is judged.
    if np.array_equal(x[p:], bounds.centre[p:]) and len(tied := dependent(point.curvature[p:, p:])):
        raise failures.confounded([parameters.name(parameters.free[j]) for j in tied])
    return point


def _optimum(model: Model, found: Maximum[Evaluation], trace: list[Step]) -> Optimum:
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
    return Optimum(x, loglik, log_prior, error, root, undetermined, gain, eta, trace)
