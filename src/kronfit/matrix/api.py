"""`mle` and `diagnose`: check the request, choose the path, and assemble the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from kronfit.arguments import number, one_of, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import ConvergenceError, InputError
from kronfit.linalg.blas import threads_for
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.existence.judge import judge
from kronfit.matrix.existence.span import find_span, within
from kronfit.matrix.general import fitting as general
from kronfit.matrix.general.cross_validation import choose_weight
from kronfit.matrix.general.fitting import Control, Problem
from kronfit.matrix.general.graphs import fit_sparse, penalties_for
from kronfit.matrix.general.likelihood import check_matrix_t
from kronfit.matrix.general.robust import screen, without_outliers
from kronfit.matrix.general.structures import models_for
from kronfit.matrix.results.assembly import Assembly
from kronfit.matrix.results.diagnosis import Diagnosis, explain
from kronfit.matrix.results.estimate import Estimate
from kronfit.matrix.results.figures import figure
from kronfit.matrix.results.sandwich import SANDWICH_FROM
from kronfit.matrix.samples.means import design_for
from kronfit.matrix.samples.residuals import Residuals
from kronfit.matrix.samples.source import read_samples
from kronfit.matrix.samples.whitened import Whitened
from kronfit.matrix.theory.verdict import MLEError, Verdict
from kronfit.text import option

TOLERANCE = 1e-8
SWEEPS = 10_000


def mle(
    Y: Any,
    *,
    mean: Any = "free",
    structure: Any = None,
    shrinkage: float | str | None = None,
    df: float | str | None = None,
    rank: str = "full",
    robust: bool = False,
    sparse: Mapping[int | str, float | str] | None = None,
    errors: str = "auto",
    nonunique: str = "raise",
    method: str = "auto",
    tol: float = TOLERANCE,
    max_iter: int | None = None,
    sample: str | None = None,
    axes: Sequence[str] | None = None,
    value: str | None = None,
    rng: Seed = 0,
) -> Estimate:
    """The maximum-likelihood Kronecker covariance of samples Y, of shape (n, m1, m2, ...).

    Raises `MLEError` unless the estimate is certified unique or, for the models that have no such
    theory, is a strict local maximum.

    Y: an array (in memory, memory-mapped or Dask), a DataArray, or a long table whose columns
        `sample`, `axes` and `value` name. NaN or a mask marks a missing entry.
    mean: "free", "zero", "additive", `Regression(X)`, `Groups(labels)` or `ConstantAlong(*axes)`.
    structure: for each axis, or as {axis: entry}: "unstructured", "identity", "diagonal", "cs",
        "ar1", "toeplitz", a kernel, a matrix known up to scale, or a `Structure`. Axes count as in
        Y, so that 1 is the rows.
    shrinkage: the weight in (0, 1] of a diagonal target, or "cv" to cross-validate it.
    df: the degrees of freedom of a matrix t, or "estimate".
    rank: "auto" fits within the span that the residuals have along each unstructured axis.
    robust: whether to find outlying samples, and fit the rest.
    sparse: by axis, the penalty of a graphical lasso on its precision, or "ebic" to choose it.
    errors: "sandwich" or "model". "auto" is the sandwich from 8 residual degrees of freedom.
    nonunique: "any" returns one maximiser where there are many.
    method: "flipflop" runs plain sweeps, after the verdict, and keeps their trace.
    tol: the Frobenius norm, of the whitened covariances minus I, at which to stop.
    """
    one_of("nonunique", nonunique, ("raise", "any"))
    one_of("method", method, ("auto", "flipflop"))
    one_of("rank", rank, ("full", "auto"))
    one_of("errors", errors, ("auto", "sandwich", "model"))
    if not isinstance(robust, bool | np.bool_):
        raise InputError(f"robust must be True or False; got {robust!r}.")
    tol = number("tol", tol, 0, 1)
    limit = None if max_iter is None else whole_number("max_iter", max_iter)
    weight, freedom = _weight(shrinkage), _freedom(df)
    samples, generator = read_samples(Y, sample, axes, value), generator_from(rng)
    models, timed = models_for(structure, samples.axes)
    samples, control = replace(samples, axes=timed), Control(tol, limit, generator)
    names, design = tuple(model.name for model in models), design_for(mean, samples)
    penalties = penalties_for(sparse, samples.axes, names)
    if freedom != inf:
        check_matrix_t(samples.axes.shape)
    with threads_for(max(samples.axes.shape)):
        screened: dict[str, Any] = {}
        if robust:
            screening = screen(samples, design, generator)
            screened = {"screening": screening, "sample_labels": samples.index and samples.index[1]}
            samples, design = without_outliers(samples, design, screening)
        span, fixed = None, {*design.tied, *penalties}
        if rank == "auto":
            free = [k for k, name in enumerate(names) if name == "unstructured" and k not in fixed]
            span = find_span(samples, design, free)
        data = Problem(samples if span is None else within(samples, span), design, models)
        assembly = Assembly(data, samples, span)
        plain = {*names} == {"unstructured"} and weight == 0 and freedom == inf and not fixed
        try:
            if plain and data.residuals is not None:
                fit = _fit_unstructured(assembly, data.residuals, nonunique, method, control)
            elif method == "auto":
                fit = _fit_general(assembly, freedom, weight, penalties, control)
            else:
                raise InputError(
                    "Plain flip-flop is for complete normal samples, unstructured factors, no "
                    f"penalty, and a mean that is free in each cell. Leave out {option('method')}."
                )
        except _NoEstimate as failure:
            raise MLEError(explain(failure.args[0], data, rank == "auto")) from None
    fit = replace(fit, errors=_kind_of_errors(errors, fit), **screened)
    if samples.remote:  # the cluster may be gone by the time that the summary is asked for
        figure(fit, "overall")
    return fit


def diagnose(
    Y: Any,
    *,
    mean: Any = "free",
    structure: Any = None,
    rank: str = "full",
    sample: str | None = None,
    axes: Sequence[str] | None = None,
    value: str | None = None,
    rng: Seed = 0,
) -> Diagnosis:
    """Whether the MLE for these samples exists and is unique, with the evidence. See `mle`."""
    samples = read_samples(Y, sample, axes, value)
    try:
        fit = mle(samples, mean=mean, structure=structure, rank=rank, errors="model", rng=rng)
    except MLEError as error:
        return error.diagnosis
    return Diagnosis(fit.verdict, None, fit.dimension, fit.loglik, (), ())


class _NoEstimate(Exception):
    """Carries the evidence of a failed fit to where it is put in the user's terms."""


def _kind_of_errors(asked: str, fit: Estimate) -> str:
    if fit.verdict not in (Verdict.UNIQUE, Verdict.LOCAL) or fit.residual_df <= 0:
        return "none"
    enough = min(fit.residual_df + 1e-9, fit.n - 1) >= SANDWICH_FROM
    if asked == "sandwich" and not enough:
        raise InputError(
            f"Sandwich errors need {SANDWICH_FROM + 1} samples and {SANDWICH_FROM} residual "
            f"degrees of freedom. Use {option('errors', 'model')}."
        )
    return "sandwich" if enough and asked != "model" else "model"


def _weight(shrinkage: Any) -> float | None:
    if isinstance(shrinkage, str) and shrinkage == "cv":
        return None
    if shrinkage is None or (isinstance(shrinkage, int | float) and shrinkage in (0, 1)):
        return float(shrinkage or 0)
    return number('shrinkage, unless it is "cv",', shrinkage, 0, 1)


def _freedom(df: Any) -> float | None:
    if isinstance(df, str) and df == "estimate":
        return None
    if df is None or (isinstance(df, float) and df == inf):
        return inf
    return number('df, unless it is "estimate",', df, 0, 1e7)


def _trace(residuals: Residuals, descent: Descent) -> Array:
    trace = np.array(descent.trace)
    trace[:, 0] = residuals.loglik(trace[:, 0])
    return trace


def _flip_flop(residuals: Residuals, tolerance: float, limit: int | None) -> Descent:
    descent = Descent(Whitened.of(residuals))
    for _ in range(limit or SWEEPS):
        descent.evaluate()
        if descent.residual <= tolerance and descent.exact:
            return descent
        descent.flip_flop()
    raise ConvergenceError(
        f"Flip-flop still had a residual of {descent.residual:.1e} after {len(descent.trace)} "
        f"sweeps. It is slow near the threshold: use {option('method', 'auto')}, or raise "
        f"{option('max_iter')}.",
        _trace(residuals, descent),
    )


def _fit_unstructured(
    assembly: Assembly, residuals: Residuals, nonunique: str, method: str, control: Control
) -> Estimate:
    tol, limit, rng = control
    found = judge(residuals, tol, limit if method == "auto" else None, rng)
    accepted = [Verdict.UNIQUE] + [Verdict.NONUNIQUE] * (nonunique == "any")
    if found.verdict not in accepted or found.descent is None:
        raise _NoEstimate(found)
    descent = found.descent if method == "auto" else _flip_flop(residuals, tol, limit)
    roots = [np.ones((1, 1))] * len(residuals.samples.axes.shape)
    for j, k in enumerate(residuals.kept):
        roots[k] = descent.white.roots[j] / residuals.scales[j][:, None]
    verdict, dimension, trace = found.verdict, found.dimension, _trace(residuals, descent)
    del found, descent  # their working copy of the samples makes room for the estimate's
    fit = assembly.normal(verdict, roots, trace, residuals.coefficients)
    return replace(fit, dimension=dimension)


def _fit_general(
    assembly: Assembly,
    df: float | None,
    weight: float | None,
    penalties: dict[int, float | None],
    control: Control,
) -> Estimate:
    data = assembly.data
    if penalties and df is None:
        raise InputError(f"With {option('sparse')}, give {option('df')} a number.")
    if (found := general.proved_unbounded(data, weight != 0, control.rng, penalties)) is not None:
        raise _NoEstimate(found)
    weight, cv = choose_weight(data, df or 10.0, control.rng) if weight is None else (weight, None)
    graphs: dict[str, Any] = {}
    if penalties:
        state, chosen, edges = fit_sparse(data, df or inf, weight, penalties)
        graphs = {"penalties": chosen, "edges": edges}
    else:
        state = general.fit(data, df, weight, control)
    if state.failure:
        raise _NoEstimate(general.evidence_of_failure(data, state))
    verdict = Verdict.PENALISED if weight or penalties else Verdict.LOCAL
    if verdict is Verdict.LOCAL and (found := general.dependence_at_rounding(data, state)):
        raise _NoEstimate(found)
    fit = assembly.general(verdict, state)
    if fit.df < inf and verdict is Verdict.LOCAL:
        fit = replace(fit, inflation=tuple(state.inflation(control.rng)))
    if df is None and fit.df == inf:
        note = "The tails are no heavier than normal, so df is infinite."
        fit = replace(fit, notes=(note, *fit.notes))
    return replace(fit, df_estimated=df is None, cv=cv, **graphs)
