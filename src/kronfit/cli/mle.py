"""`kronfit mle`."""

from typing import Any, Literal

from kronfit.cli import options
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
    mean: Literal["free", "zero"] = "free",
    groups: str | None = None,
    covariates: str | None = None,
    constant_along: str | None = None,
    structure: str | None = None,
    shrinkage: str | None = None,
    df: str | None = None,
    nonunique: Literal["raise", "any"] = "raise",
    method: Literal["auto", "flipflop"] = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    diagnose: Flag = False,
    seed: Seed = 0,
    save: Save = None,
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
        One mean for each entry, or none.
    groups
        One mean a group. An NPY file with a label for each sample, or a column of the long table.
    covariates
        A regression mean. An NPY file with a row for each sample, or columns of the long table.
        An intercept is added.
    constant_along
        A mean that is constant along these axes, as in 2 or time.
    structure
        unstructured, identity, diagonal, cs or ar1 for each axis, as in cs,ar1; or for some, as
        in time=ar1.
    shrinkage
        A weight between 0 and 1 for the penalised estimate, or cv to choose it.
    df
        Degrees of freedom of a matrix t, or estimate.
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
    out
        Write the variances and correlations here: .csv, .tsv, .xlsx or .parquet.
    """
    from kronfit.matrix import api
    from kronfit.matrix.theory.verdict import MLEError

    if diagnose and (save or out or shrinkage or df):
        raise InputError("--diagnose fits nothing: leave out --save, --out, --shrinkage and --df.")
    if sum(map(bool, (mean == "zero", groups, covariates, constant_along))) > 1:
        raise InputError("Give one of --mean zero, --groups, --covariates and --constant-along.")
    options.check_outputs([data, groups, covariates], save, out)
    Y, model = samples.read(data, files, _names(groups), _names(covariates))
    model |= given(structure=_structure(structure), rng=seed)
    model["mean"] = _mean(groups, covariates, constant_along) or mean
    if diagnose:
        with stopping_at_once():
            show(api.diagnose(Y, **model), as_json=json)
        return
    model |= given(
        shrinkage=shrinkage and options.number(shrinkage, "--shrinkage", ("cv",)),
        df=df and options.number(df, "--df", ("estimate",)),
        tol=tol,
        max_iter=max_iter,
    )
    try:
        with stopping_at_once():
            estimate = api.mle(Y, nonunique=nonunique, method=method, **model)
    except MLEError as error:
        if json:
            show_json(error.diagnosis.to_dict())
        raise
    if save is not None:
        estimate.save(save)
        tell(f"Saved the fit to {save}.")
    if out is not None:
        show_table(estimate.params, out, False, "params")
    show(estimate, as_json=json)


def _structure(text: str | None) -> Any:
    if text is None or "=" not in text:
        return split(text) or None
    named = options.assignments(split(text), "--structure", "time=ar1")
    return {options.axis(name): entry for name, entry in named.items()}


def _names(source: str | None) -> list[str]:
    """The columns or coordinates that an option names, unless it names a file."""
    return [] if source is None or source.lower().endswith(".npy") else split(source)


def _mean(groups: str | None, covariates: str | None, along: str | None) -> Any:
    from kronfit.io.arrays import read_array, read_labels
    from kronfit.matrix.samples import means

    if groups:
        return means.Groups(groups if _names(groups) else read_labels(groups))
    if covariates:
        return means.Regression(_names(covariates) or read_array(covariates))
    return means.ConstantAlong(*map(options.axis, split(along))) if along else None
