"""`kronfit.glmm` and `kronfit.simulate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kronfit.arguments import number, one_of, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.data.readings import FileData
from kronfit.errors import InputError, NotEstimableError
from kronfit.spacetime.estimation.model import METHODS, Options, build_model
from kronfit.spacetime.estimation.parameters import Parameters, key_text
from kronfit.spacetime.estimation.parts import by_part
from kronfit.spacetime.families import HURDLES, Family, Response, get_family
from kronfit.spacetime.families.linked import UNITLESS
from kronfit.spacetime.fields.neighbours import SummedGrid, choose_neighbours
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.build import build_design
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.posterior.draws import prior_eta
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.hurdle import HurdleFit, Parts, rows_of, without_offsets
from kronfit.spacetime.solvers.choose import Job, scattered
from kronfit.text import option

WIDEST_OFFSET = 30.0  # beyond this, exposures would differ by a factor of ten trillion
#: Beyond so many scattered sites, each is simulated given so many earlier ones.
MOST_SITES_EXACT, SIMULATED_NEIGHBOURS = 8000, 48


def glmm(
    formula: str | Sequence[str],
    data: Any,
    family: str = "gaussian",
    *,
    link: str | None = None,
    trials: str | None = None,
    weights: str | None = None,
    dispersion: str | None = None,
    zero: str | None = None,
    neighbours: Any = None,
    objects: Mapping[str, Any] | None = None,
    missing: str = "raise",
    method: str = "auto",
    reml: bool = False,
    solver: str = "auto",
    start: Fit | HurdleFit | Mapping[Any, float] | None = None,
    fixed: Mapping[Any, float] | None = None,
    priors: Mapping[Any, tuple[float, float]] | None = None,
    rng: Seed = 0,
) -> Fit | HurdleFit:
    """Fit a GLMM by maximum likelihood. Returns a `Fit`.

    `method` integrates the random terms out by the "laplace" approximation, as TMB does, or by
    expectation propagation, "ep". The default keeps Laplace's where the two agree.

    The "delta_" families return a `HurdleFit`, and take one formula or a pair: for presence, and
    for the positive values. `dispersion` and `zero` are formulas for the log of the dispersion and
    for the logit of the zero inflation, such as "~ gear".

    `fixed`, `priors` and a dict for `start` name a parameter as "rho", as "term.rho" or as
    (term, "rho"). `fixed` may name coefficients too. A prior is (threshold, probability):
    P(variance > threshold), P(range < threshold), P(|rho| > threshold) or P(mix < threshold). `rng`
    seeds the iterative solvers; the others are not random.
    """
    one_of("method", method, METHODS)
    seed = int(generator_from(rng).integers(2**31))
    options = Options(
        bool(reml), solver, _named("fixed", fixed), _named("priors", priors), {}, seed, method
    )
    reading: dict[str, Any] = {"trials": trials, "weights": weights, "missing": missing}
    reading |= {"neighbours": neighbours, "objects": objects}
    formulas = {"dispersion": dispersion, "zero": zero}
    reading["formulas"] = {name: text for name, text in formulas.items() if text is not None}
    if not (start is None or isinstance(start, Fit | HurdleFit | Mapping)):
        raise InputError("start= must be an earlier fit, or a dict of parameter values.")
    if isinstance(family, str) and family.lower() in HURDLES:
        return _hurdle(
            formula, data, get_family(HURDLES[family.lower()], link), reading, options, start
        )
    chosen = get_family(family, link)
    if not isinstance(formula, str):
        raise InputError("The formula must be text. Only a hurdle model takes a pair of them.")
    design, rows = build_design(formula, data, **reading)
    _check_response(design, rows, chosen, options)
    warm = _named("start", start) if isinstance(start, Mapping) else start
    model = build_model(design, rows, chosen, options)
    return Fit.of(model, None if isinstance(warm, HurdleFit) else warm)


def _named(option: str, values: Any) -> dict[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise InputError(f"{option}= must be a dict, with parameters' names as its keys.")
    return {
        key_text(key): np.asarray(value, object).tolist() for key, value in (values or {}).items()
    }


def _check_trials(design: Design, family: Family) -> None:
    if design.trials is not None and not family.uses_trials:
        raise InputError(
            f"The {family.name} family takes no trials. Use binomial, or drop {option('trials')}."
        )


def _check_response(design: Design, rows: Rows, family: Family, options: Options) -> None:
    assert rows.y is not None
    _check_trials(design, family)
    for mask, rule in family.check(Response(rows.y, rows.trials)):
        if mask.any():
            design.fail(np.isin(design.kept, rows.kept[mask]), rule)
    if family.link in UNITLESS and np.ptp(rows.offset) > WIDEST_OFFSET:
        raise InputError(
            f"The offset runs from {rows.offset.min():.4g} to {rows.offset.max():.4g}, and is on "
            f"the {family.link} scale. For an exposure such as time, write offset(log(column))."
        )
    if np.ptp(rows.y) == 0 and not family.discrete and "dispersion" not in options.fixed:
        raise NotEstimableError(
            f"{design.response} is {rows.y[0]:g} in every row, so no variance can be estimated."
        )


def _hurdle(
    formula: Any, data: Any, positive: Family, reading: dict[str, Any], options: Options, start: Any
) -> HurdleFit:
    pair = isinstance(formula, list | tuple) and len(formula) == 2
    if "zero" in reading["formulas"]:
        raise InputError(
            f"A hurdle model has no {option('zero')}. Give a pair of formulas: the first is for "
            "presence."
        )
    built = [build_design(formula[1] if pair else formula, data, **reading)]
    design, plain = built[0][0], formula[0] if pair else without_offsets(formula)
    if pair or plain != formula or reading["formulas"]:
        same = data if pair else FileData(design.frame.iloc[design.kept], design.readings)
        built.insert(0, build_design(plain, same, **{**reading, "formulas": {}}))
    else:
        built.insert(0, built[0])
    if not np.array_equal(np.asarray(built[0][1].y), np.asarray(built[1][1].y)):
        raise InputError("The two formulas of a hurdle model must have the same response and rows.")
    _check_trials(built[0][0], positive)
    models, starts = [], []
    for k, (part, family) in enumerate(
        zip(Parts._fields, (get_family("binomial"), positive), strict=True)
    ):
        design, rows = built[k][0], rows_of(part, *built[k])
        own = replace(
            options, fixed=_for_part(part, options.fixed), priors=_for_part(part, options.priors)
        )
        _check_response(design, rows, family, own)
        warm: Any = start.parts[k] if isinstance(start, HurdleFit) else None
        if isinstance(start, Mapping):
            warm = _for_part(part, _named("start", start))
        models.append(build_model(design, rows, family, own))
        starts.append(warm)
    fits = by_part(lambda k: Fit.of(models[k], starts[k], part=Parts._fields[k]), models)
    return HurdleFit(*fits)


def _for_part(part: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """A name that starts "presence." or "positive." is for that part; any other is for both."""
    other = next(name for name in Parts._fields if name != part)
    return {
        key.removeprefix(f"{part}."): value
        for key, value in values.items()
        if not key.startswith(f"{other}.")
        and (not key.startswith("dispersion") or part == "positive")
    }


def simulate(
    formula: str,
    data: Any,
    family: str = "gaussian",
    *,
    params: Mapping[Any, float],
    n: int = 1,
    link: str | None = None,
    trials: str | None = None,
    neighbours: Any = None,
    objects: Mapping[str, Any] | None = None,
    rng: Seed = 0,
) -> Array:
    """Responses at the rows of `data` from stated parameters, with shape (n, rows).

    `params` gives every coefficient, and every parameter that the formula does not fix.
    """
    chosen, given = get_family(family, link), _named("params", params)
    design, rows = build_design(
        formula, data, trials=trials, neighbours=neighbours, objects=objects, require_response=False
    )
    _check_trials(design, chosen)
    example = Response(np.array([1.0, 2.0]), np.full(2, 3.0) if chosen.uses_trials else None)
    with np.errstate(all="ignore"):
        own = chosen.parameters(example, np.full(2, 0.5))
    model = Parameters(design, rows, chosen, own, 1.0, given, {})
    if absent := [c for c in design.columns if c not in given] + list(map(model.name, model.free)):
        raise InputError(f"params= needs a value for: {'; '.join(absent)}.")
    beta = np.array([number(name, given[name]) for name in design.columns])
    theta, generator = model.natural(np.zeros(0)), generator_from(rng)
    job, summed = Job(model.grids, None, 0, 0), scattered(model.grids)
    if any(max(grid.shape[1:]) > MOST_SITES_EXACT for grid in summed):
        lines = choose_neighbours(summed, theta, SIMULATED_NEIGHBOURS)
        job = job._replace(summed=SummedGrid(summed, lines, theta))
    eta = prior_eta(job, beta, theta, rows, whole_number("n", n), generator)
    return chosen.sample(eta, model.family_values(theta), rows.trials, generator)
