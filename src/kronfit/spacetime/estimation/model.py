"""A GLMM as arrays, ready to be evaluated at any x: the coefficients, then the free parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import NotEstimableError
from kronfit.linalg.blas import threads_for
from kronfit.spacetime.estimation.coefficients import Coefficients
from kronfit.spacetime.estimation.parameters import Parameters, refuse_single_levels
from kronfit.spacetime.estimation.separation import Limits, find_separation, null_space
from kronfit.spacetime.estimation.start import Start, find_start
from kronfit.spacetime.families import Family, Response
from kronfit.spacetime.fields.grid import Grid
from kronfit.spacetime.fields.knots import on_knots, place_knots, spatial_axis
from kronfit.spacetime.fields.neighbours import SummedGrid, choose_neighbours
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.solvers.base import Cost, Solver
from kronfit.spacetime.solvers.choose import Job, choose, needs_neighbours, scattered

METHODS = "auto", "laplace", "ep"
FIRST_NEIGHBOURS = 12


@dataclass(frozen=True)
class Options:
    """`fixed` and `priors` go by the names that `Parameters.find` takes. `knots` maps a term's
    label to its knots, or to None for none; other terms follow the formula."""

    reml: bool = False
    solver: str = "auto"
    fixed: Mapping[str, float] = field(default_factory=dict)
    priors: Mapping[str, Any] = field(default_factory=dict)
    knots: Mapping[str, Array | None] = field(default_factory=dict)
    seed: int = 0
    method: str = "auto"
    #: The axes, by `axis_key`, whose correlation changes sign at each step.
    alternating: Sequence[str] = ()
    #: The variances, by name, that the data cannot bound, and that have the prior `RESTRAINT`.
    restrained: Sequence[str] = ()
    #: The neighbours that scattered terms are conditioned on, once they are settled.
    conditioning: Array | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """`unit` is the size of a sizeable change in eta, and `guess` a start for its random part."""

    design: Design
    rows: Rows
    family: Family
    options: Options
    response: Response
    weights: Array
    coefficients: Coefficients
    limits: Limits
    parameters: Parameters
    knots: Mapping[str, Array | None]
    job: Job
    solver: Solver
    cost: Cost
    unit: float
    guess: Array | float

    @property
    def n(self) -> int:
        return len(self.weights)

    @property
    def p(self) -> int:
        return len(self.coefficients.columns)

    @property
    def exact(self) -> bool:
        """Whether the likelihood needs no approximation."""
        return self.family.quadratic or not self.grids

    @property
    def grids(self) -> Sequence[Grid]:
        return self.job.grids

    def working(self, theta: Any, beta: Array | None = None) -> Array:
        """The x of these values, moved within their bounds. beta defaults to its start."""
        own = self.coefficients
        b = np.zeros(self.p) if beta is None else own.working(beta - own.origin)
        return np.r_[b, self.parameters.working(theta)]


def build_model(
    design: Design, rows: Rows, family: Family, options: Options, solver: str | None = None
) -> Model:
    """`solver` repeats an earlier automatic choice."""
    assert rows.y is not None
    response = Response(rows.y, rows.trials)
    weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
    with threads_for(rows.X.size**0.5 / 4), np.errstate(all="ignore"):
        coefficients, limits, start = _fixed_effects(design, rows, family, weights, options)
    parameters = Parameters(
        design,
        rows,
        family,
        start.parameters,
        start.variance,
        options.fixed,
        options.priors,
        options.alternating,
        options.restrained,
    )
    refuse_single_levels(parameters, design.terms)
    columns = len(coefficients.columns) + len(parameters.free) + 4
    job = Job(
        parameters.grids,
        weights if family.quadratic and not rows.others else None,
        columns,
        options.seed,
        len(parameters.free),
    )
    knots, job = _with_knots(design, job, options)
    job = _with_neighbours(design, job, options, parameters, solver or options.solver)
    parts = coefficients, limits, parameters, knots, job, *choose(job, solver or options.solver)
    unit = start.variance**0.5
    return Model(design, rows, family, options, response, weights, *parts, unit, start.guess)


def _fixed_effects(
    design: Design, rows: Rows, family: Family, weights: Array, options: Options
) -> tuple[Coefficients, Limits, Start]:
    """The coefficients that these rows can estimate, centred on a fit of them alone."""
    names, fixed, y = design.columns, options.fixed, np.asarray(rows.y)
    given = np.array([number(f"fixed[{name!r}]", fixed.get(name, 0.0)) for name in names])
    free = [j for j, name in enumerate(names) if name not in fixed]

    def fitted(used: Array | None) -> tuple[Coefficients, Array, Start]:
        some = slice(None) if used is None else used
        estimated, null = free, np.zeros((len(names), 0))
        if len(weights[some]) < len(design.kept):  # the design's rank holds only for all its rows
            estimated, null = null_space(rows.X[some], free)
        plain = Coefficients.of(rows, given, estimated, used)
        own = replace(plain, columns=plain.columns[:, some], offset=plain.offset[some])
        response = Response(y[some], None if rows.trials is None else rows.trials[some])
        start = find_start(family, response, own, weights[some], bool(design.terms))
        return plain.centred(start.coefficients, start.variance**0.5), null, start

    coefficients, null, start = fitted(None)
    found = find_separation(rows.X, coefficients.estimated, start.towards)
    if found is None or design.version == 1:
        return coefficients, Limits(null, 0 * given), start
    direction, pinned = found
    if pinned.all():
        raise NotEstimableError(
            f"The coefficients of {', '.join(np.array(names)[direction != 0])} cannot be "
            f"estimated (separation): they foretell {design.response} exactly in every row, so "
            "nothing is left to fit. Drop those predictors."
        )
    coefficients, null, start = fitted(~pinned)
    guess = np.zeros(len(pinned))
    guess[~pinned] = start.guess
    return coefficients, Limits(null, direction, pinned), replace(start, guess=guess)


def _with_knots(design: Design, job: Job, options: Options) -> tuple[dict[str, Array | None], Job]:
    """Each spatial term's knots, if it has any, and the job with those terms moved onto them."""
    placed, terms, grids = dict(options.knots), design.terms, list(job.grids)
    for k, term in enumerate(terms):
        if (axis := spatial_axis(grids[k])) is None:
            continue
        count = term.knots
        if isinstance(count, int) and count < axis.factor.size and term.label not in placed:
            placed[term.label] = place_knots(axis.factor.points, count)
        if (knots := placed.setdefault(term.label, None)) is not None:
            grids[k] = on_knots(grids[k], axis, knots)
    return placed, job._replace(grids=grids)


def _with_neighbours(
    design: Design, job: Job, options: Options, parameters: Parameters, solver: str
) -> Job:
    """`knots=None` in the formula asks for no approximation."""
    lines, theta = options.conditioning, parameters.starting()
    if lines is None:
        refused = solver == "auto" and any(term.knots is None for term in design.terms)
        if refused or not needs_neighbours(job, solver):
            return job
        lines = choose_neighbours(scattered(job.grids), theta, FIRST_NEIGHBOURS)
    summed = SummedGrid(scattered(job.grids), lines, theta)
    return job._replace(summed=summed, provisional=options.conditioning is None)
