"""`kronfit glmm` and `kronfit predict`."""

from typing import Annotated, Any, Literal

from cyclopts import Parameter

from kronfit.cli import options
from kronfit.cli.fits import load_glmm
from kronfit.cli.options import FILES, Files, Flag, Json, Out, Save, Seed, given, split
from kronfit.cli.printing import show, show_table, stopping_at_once, tell
from kronfit.errors import InputError


def glmm(
    data: str,
    formula: str,
    /,
    *,
    family: str = "gaussian",
    positive: str | None = None,
    link: str | None = None,
    trials: str | None = None,
    weights: str | None = None,
    dispersion: str | None = None,
    zero: str | None = None,
    neighbours: Annotated[str | None, Parameter(alias="--neighbors")] = None,
    graph: list[str] | None = None,
    matrix: list[str] | None = None,
    method: Literal["auto", "laplace", "ep"] = "auto",
    reml: Flag = False,
    solver: str = "auto",
    start: str | None = None,
    fixed: list[str] | None = None,
    prior: list[str] | None = None,
    missing: Literal["raise", "drop"] = "raise",
    seed: Seed = 0,
    save: Save = None,
    json: Json = False,
    files: Files = FILES,
) -> None:
    """Fit a space-time GLMM.

    Parameters
    ----------
    data
        A CSV, TSV, Excel or Parquet file.
    formula
        In quotes, such as "cases ~ offset(log(expected)) + leroux(area):ar1(year)".
    family
        gaussian, student, poisson, nbinom2, nbinom1, zipoisson, zinbinom2, zinbinom1, binomial,
        betabinomial, beta, gamma, lognormal, tweedie, truncated_poisson, truncated_nbinom2,
        delta_gamma, delta_lognormal, delta_poisson or delta_nbinom2.
    positive
        For a delta family, another formula for the positive values.
    link
        A link other than the family's usual one.
    trials
        The column with the number of trials.
    weights
        The column of weights.
    dispersion
        A formula for the log of the dispersion, such as "~ gear".
    zero
        A formula for the logit of the zero inflation, such as "~ depth".
    neighbours
        The graph of the areas: a table of pairs, a labelled 0/1 matrix or a .gal, .gwt, .adj
        or .graph file.
    graph
        A further graph for the formula to refer to, as NAME=FILE. Repeat for more.
    matrix
        A labelled correlation matrix for the formula to refer to, as NAME=FILE. Repeat for more.
    method
        Laplace's approximation, expectation propagation, or the first where it is as good.
    reml
        Estimate the covariance by restricted maximum likelihood.
    solver
        auto, spectral, markov, blocks, lowrank, sparse, dense, iterative or sparse-iterative.
    start
        A saved fit to start from.
    fixed
        Hold a parameter or a coefficient at a value, as in rho=0.8. Repeat for more.
    prior
        A penalised-complexity prior, as NAME=THRESHOLD,PROBABILITY: range=10,0.05. Repeat for more.
    missing
        With drop, leave out rows with an empty predictor.
    """
    from kronfit.data.readings import Reading
    from kronfit.spacetime.api import glmm as fit_glmm
    from kronfit.spacetime.formula.expansion import columns_used

    formulas = [formula] if positive is None else [formula, positive]
    others = [text if "~" in text else f"~ {text}" for text in filter(None, (dispersion, zero))]
    uses = columns_used(*formulas, *others)
    uses |= {name: Reading("number") for name in (trials, weights) if name is not None}
    graphs = options.assignments(graph, "--graph", "rivers=edges.csv")
    matrices = options.assignments(matrix, "--matrix", "kin=matrix.csv")
    held = options.assignments(fixed, "--fixed", "dispersion=2")
    priors = options.assignments(prior, "--prior", "range=10,0.05")
    options.check_outputs([data, neighbours, start, *graphs.values(), *matrices.values()], save)
    table = files.table(data, list(uses)).read(uses)
    objects = {name: files.neighbours(path) for name, path in graphs.items()}
    objects |= {name: files.array(path, main=False) for name, path in matrices.items()}
    model = given(
        link=link,
        trials=trials,
        weights=weights,
        dispersion=dispersion,
        zero=zero,
        neighbours=None if neighbours is None else files.neighbours(neighbours),
        objects=objects or None,
        start=None if start is None else load_glmm(start, "--start"),
        fixed={name: options.number(text, "--fixed") for name, text in held.items()} or None,
        priors={
            name: [options.number(part, "--prior") for part in split(text)]
            for name, text in priors.items()
        },
    )
    with stopping_at_once():
        fit = fit_glmm(
            formula if positive is None else formulas,
            table,
            family,
            method=method,
            reml=reml,
            solver=solver,
            missing=missing,
            rng=seed,
            **model,
        )
    if save is not None:
        fit.save(save)
        tell(f"Saved the fit to {save}.")
    show(fit, as_json=json)


def predict(
    fit: str,
    new: str | None = None,
    /,
    *,
    scale: Literal["response", "original", "link"] | None = None,
    interval: Literal["mean", "observation"] | None = None,
    level: float = 0.95,
    exceed: float | None = None,
    term: str | None = None,
    no_offset: Flag = False,
    no_random: Flag = False,
    random: list[str] | None = None,
    total: Flag = False,
    by: str | None = None,
    weights: str | None = None,
    mean_of: str | None = None,
    area: Flag = False,
    seed: Seed = 0,
    out: Out = None,
    json: Json = False,
    files: Files = FILES,
) -> None:
    """Predict from a saved GLMM, at any sites and times.

    Parameters
    ----------
    fit
        A fit saved by kronfit glmm --save.
    new
        A table with the predictors, sites and times. By default, the fitted rows.
    scale
        The scale of the predictions (response). original undoes a transformation such as log(y).
    interval
        An interval for the mean, or for a new observation (mean).
    level
        The coverage of the intervals.
    exceed
        Add the probability of exceeding this value.
    term
        Give only this random term's contribution: its label, or its number from 0.
    no_offset
        Leave the offset out, which gives rates or relative risks.
    no_random
        Leave out every random term but the smooths. The table then needs no sites or times.
    random
        The same, but keep this term: its label, or its number from 0. Repeat for more.
    total
        Add the predictions up, with an interval for the sum.
    by
        Give a total for each value of these columns, as in year.
    weights
        In totals, weigh each row by this column, such as the area of a cell.
    mean_of
        In place of totals, the density-weighted means of these columns, such as X,Y.
    area
        In place of totals, the effective area that is occupied.
    """
    summed = total or area or by is not None or weights is not None or mean_of is not None
    details = given(interval=interval, exceed=exceed, term=term and options.axis(term))
    if area and (mean_of or no_random or random):
        raise InputError("--mean-of, --random and --no-random do not apply to --area.")
    if summed and details:
        raise InputError("--interval, --exceed and --term do not apply to totals.")
    options.check_outputs([fit, new], out=out)
    model = load_glmm(fit, "Prediction")
    keys, common = split(by), {"scale": scale, "offset": not no_offset, "level": level}
    kept = list(map(options.axis, random)) if random else not no_random
    needs = model.needs(offset=not no_offset, random=kept, term=details.get("term"))
    numbers, sums = (
        [*filter(None, [weights]), *split(mean_of)],
        given(by=keys or None, weights=weights),
    )
    table, source = (
        (None, None) if new is None else new_rows(model, files, new, keys, numbers, needs)
    )
    with stopping_at_once():
        if area:
            result = model.effective_area(table, rng=seed, **common, **sums)
        elif summed:
            result = model.total(
                table, random=kept, mean_of=split(mean_of) or None, rng=seed, **common, **sums
            )
        else:
            result = model.predict(table, rng=seed, random=kept, **common, **details)
    if summed:
        return show_table(result.reset_index(drop=not (by or mean_of)), out, json, "totals")
    typed = json or (out or "").lower().endswith((".xlsx", ".parquet"))
    rows, copied = (model.data, []) if new is None else _whole(source, table, typed)
    show_table(_beside(rows, result, copied), out, json, "predictions", copied)


def new_rows(
    model: Any, files: Files, path: str, keys: list[str], numbers: list[str], needs: list[str]
) -> tuple[Any, Any]:
    """The columns that the prediction uses, read as they were in the fit; and the file."""
    from kronfit.data.readings import Reading
    from kronfit.io.tables import fitted_readings

    fitted = fitted_readings(model)
    uses = dict.fromkeys(keys, Reading("label"))
    uses |= {name: fitted[name] for name in needs}
    uses |= {name: fitted.get(name, Reading("number")) for name in numbers}
    source = files.table(path, list(uses))
    for name in model.named_part(None).design.optional():
        if source.matches(name):
            uses[name] = fitted[name]
    return source.read(uses).frame, source


def _whole(source: Any, used: Any, typed: bool) -> tuple[dict[str, Any], list[str]]:
    """Every column of the file under its own name, and the names of those that were only copied."""
    from kronfit.data.readings import Reading
    from kronfit.io.cells import Cells

    read = {source.find(name): used[name].array for name in used}
    columns, copied = {}, []
    for j, name in enumerate(source.distinct_names()):
        columns[name] = read.get(j, source.columns[j])
        if isinstance(columns[name], Cells):
            columns[name] = source.column(j, Reading()).copied(typed)
            copied.append(name)
    return columns, copied


def _beside(columns: Any, predictions: Any, copied: list[str]) -> Any:
    """The new rows, then their predictions. A column in the way is renamed, never lost."""
    import pandas as pd

    result = pd.DataFrame(columns)
    for name in predictions:
        other = name
        while other in result:
            other += "_input"
        copied += [other] * (name in copied)
        result = result.rename(columns={name: other})
        result[name] = predictions[name].to_numpy()
    return result
