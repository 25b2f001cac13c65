"""`kronfit mle`."""

from typing import Any, Literal

from kronfit.cli import matrix_options, options
from kronfit.cli.matrix_options import Covariates, Groups
from kronfit.cli.options import (
    FILES,
    SAMPLES,
    Files,
    Flag,
    Json,
    SampleOptions,
    Save,
    Seed,
    given,
    split,
)
from kronfit.cli.printing import show, show_json, show_table, stopping_at_once, tell
from kronfit.errors import InputError


def mle(
    data: str,
    /,
    *,
    mean: Literal["free", "zero", "additive"] = "free",
    groups: Groups = None,
    covariates: Covariates = None,
    constant_along: str | None = None,
    structure: list[str] | None = None,
    coordinates: list[str] | None = None,
    shrinkage: str | None = None,
    df: str | None = None,
    rank: Literal["full", "auto"] = "full",
    robust: Flag = False,
    sparse: list[str] | None = None,
    errors: Literal["auto", "sandwich", "model"] = "auto",
    nonunique: Literal["raise", "any"] = "raise",
    method: Literal["auto", "flipflop"] = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    diagnose: Flag = False,
    seed: Seed = 0,
    save: Save = None,
    table: Literal["partial", "graph", "mean", "outliers", "contributions"] | None = None,
    contrast: str | None = None,
    out: str | None = None,
    json: Json = False,
    samples: SampleOptions = SAMPLES,
    files: Files = FILES,
) -> None:
    """Estimate the Kronecker covariance of matrix- or tensor-valued samples.

    Parameters
    ----------
    data
        An array with the samples along its first axis (.npy, .npz, .nc), or a long table.
    mean
        One mean for each entry, none, or a sum of effects of the rows and the columns.
    constant_along
        A mean that is constant along these axes, as in 2 or time.
    structure
        For each axis, as in cs,ar1; or for some, as in time=ar1. An entry is unstructured,
        identity, diagonal, toeplitz, a file that holds a matrix, or a kernel: cs, ar1, exponential,
        matern(nu=2.5), leroux(neighbours.csv), ... Add +nugget to a kernel or a matrix.
    coordinates
        For a kernel, as in channel=positions.csv: a table with the column channel and numbers.
    shrinkage
        A weight between 0 and 1 for the penalised estimate, or cv to choose it.
    df
        Degrees of freedom of a matrix t, or estimate.
    rank
        With auto, fit within the span that the data have.
    robust
        Find outlying samples, and fit the rest.
    sparse
        A graph on an axis, as in channel=ebic; or with its penalty, as in channel=0.1.
    errors
        The kind of standard errors.
    nonunique
        With any, return one maximiser where there are many.
    method
        flipflop is the plain iteration.
    tol
        The residual at which to stop.
    max_iter
        The most iterations to take.
    diagnose
        Only say whether the MLE exists and is unique, and why.
    table
        Give this table, in place of the variances and correlations.
    contrast
        Give this contrast of the groups or covariates for each cell, as in a=1,b=-1.
    out
        Write the variances and correlations, or the other table, here: .csv, .tsv, .xlsx or
        .parquet.
    """
    from kronfit.matrix import api
    from kronfit.matrix.theory.verdict import MLEError

    if diagnose and (save or out or shrinkage or df or robust or sparse or table or contrast):
        raise InputError("--diagnose fits nothing: give it only the mean, --structure and --rank.")
    if table and contrast:
        raise InputError("Give one of --table and --contrast.")
    if (table == "outliers" and not robust) or (table == "graph" and not sparse):
        raise InputError("--table outliers needs --robust, and --table graph needs --sparse.")
    inputs = [data, groups, covariates, *matrix_options.named_files(structure, coordinates)]
    options.check_outputs(inputs, save, out)
    terms = options.assignments(split(contrast), "--contrast", "a=1,b=-1")
    weights = {name: options.number(text, "--contrast") for name, text in terms.items()}
    Y, chosen = matrix_options.read(data, samples, files, mean, groups, covariates, constant_along)
    model = given(mean=chosen, rank=rank, rng=seed)
    model["structure"] = matrix_options.structure(structure, coordinates, Y.axes, files)
    if diagnose:
        with stopping_at_once():
            show(api.diagnose(Y, **model), as_json=json)
        return
    graphs = options.assignments(split(",".join(sparse or ())), "--sparse", "channel=ebic")
    model |= given(
        shrinkage=shrinkage and options.number(shrinkage, "--shrinkage", ("cv",)),
        df=df and options.number(df, "--df", ("estimate",)),
        sparse={
            options.axis(k): options.number(x, "--sparse", ("ebic",)) for k, x in graphs.items()
        },
        tol=tol,
        max_iter=max_iter,
    )
    try:
        with stopping_at_once():
            estimate = api.mle(
                Y, robust=robust, errors=errors, nonunique=nonunique, method=method, **model
            )
    except MLEError as error:
        if json:
            show_json(error.diagnosis.to_dict())
        raise
    if save is not None:
        estimate.save(save)
        tell(f"Saved the fit to {save}.")
    name = "contrast" if weights else table or "params"
    if out is not None or name != "params":
        rows = (
            estimate.contrast(weights, rng=seed) if weights else _table(name, estimate, Y, chosen)
        )
        show_table(rows, out, json and out is None, name)
    if out is not None or name == "params":
        show(estimate, as_json=json)


def _table(name: str, fit: Any, samples: Any, mean: Any) -> Any:
    import numpy as np
    import pandas as pd

    from kronfit.matrix.samples.labelled import cell_table

    def by_axis(tables: dict[int, Any]) -> Any:
        parts = [table.assign(axis=fit.names[k]) for k, table in tables.items()]
        whole = pd.concat([part.astype({"first": str, "second": str}) for part in parts])
        return whole[["axis", *whole.columns[:-1]]]

    def by_cell(lead: str, labels: Any, **columns: Any) -> Any:
        cells = cell_table(fit.axes)
        if labels is not None:
            cells = pd.DataFrame({lead + "_" * (lead in cells): labels}).merge(cells, how="cross")
        return cells.assign(**{key: np.ravel(values) for key, values in columns.items()})

    if name == "outliers":
        return fit.outliers().reset_index()
    if name == "mean":
        return by_cell("term", fit.terms, estimate=fit.mean, se=fit.mean_se)
    if name == "contributions":
        at = None if fit.terms is None else mean.values(samples)
        shares = fit.contributions(samples.values, at=at)
        lead, labels = samples.index or ("sample", np.arange(samples.n))
        return by_cell(lead, labels, contribution=shares)
    if name == "graph":
        return by_axis({k: fit.graph(k + 1) for k in sorted(fit.edges)})
    if name == "partial":
        whole = [k for k in range(len(fit.shape)) if k not in fit.kept] or [0]
        return by_axis({k: fit.correlations(k + 1, partial=True) for k in whole})
    tables = [fit.params]
    for k in (k for k, kind in enumerate(fit.structure) if kind == "unstructured"):
        pairs = fit.correlations(k + 1)
        names = [f"cor[{a}, {b}]" for a, b in zip(pairs["first"], pairs["second"], strict=True)]
        tables.append(pairs.assign(term=fit.names[k], parameter=names)[fit.params.columns])
    return pd.concat([table for table in tables if len(table)])
