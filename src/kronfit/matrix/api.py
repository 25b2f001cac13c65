"""`mle` and `diagnose`: check the request, choose the path, and assemble the result."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, inf, nan, prod
from typing import Any

import numpy as np

from kronfit.arguments import number, one_of, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import ConvergenceError, InputError
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul, threads_for
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.existence.judge import judge
from kronfit.matrix.general import fitting as general
from kronfit.matrix.general.cross_validation import choose_weight
from kronfit.matrix.general.factors import structure_for, with_lags
from kronfit.matrix.general.fitting import Control, Problem
from kronfit.matrix.general.likelihood import check_matrix_t
from kronfit.matrix.results.diagnosis import Diagnosis, explain
from kronfit.matrix.results.estimate import Estimate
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
    mean: "free", "zero", `Regression(X)`, `Groups(labels)` or `ConstantAlong(*axes)`.
    structure: for each axis, or as {axis: name}: "unstructured", "identity", "diagonal", "cs"
        or "ar1". Axes count as in Y, so that 1 is the rows.
    shrinkage: the weight in (0, 1] of a diagonal target, or "cv" to cross-validate it.
    df: the degrees of freedom of a matrix t, or "estimate".
    nonunique: "any" returns one maximiser where there are many.
    method: "flipflop" runs plain sweeps, after the verdict, and keeps their trace.
    tol: the Frobenius norm, of the whitened covariances minus I, at which to stop.
    """
    one_of("nonunique", nonunique, ("raise", "any"))
    one_of("method", method, ("auto", "flipflop"))
    tol = number("tol", tol, 0, 1)
    limit = None if max_iter is None else whole_number("max_iter", max_iter)
    weight, freedom = _weight(shrinkage), _freedom(df)
    samples, generator = read_samples(Y, sample, axes, value), generator_from(rng)
    names = structure_for(structure, samples.axes)
    if timed := [k for k, name in enumerate(names) if name == "ar1"]:
        samples = replace(samples, axes=with_lags(samples.axes, timed))
    if freedom != inf:
        check_matrix_t(samples.axes.shape)
    with threads_for(max(samples.axes.shape)):
        data = Problem(samples, design_for(mean, samples), names)
        plain = {*names} == {"unstructured"} and weight == 0 and freedom == inf
        if not plain or data.design.tied or (residuals := data.residuals) is None:
            if method != "auto":
                raise InputError(
                    "Plain flip-flop is for complete normal samples, unstructured factors, no "
                    "shrinkage, and a mean that is free in each cell. "
                    f"Leave out {option('method')}."
                )
            return _fit_general(data, freedom, weight, Control(tol, limit, generator))
        found = judge(residuals, tol, limit if method == "auto" else None, generator)
        accepted = [Verdict.UNIQUE] + [Verdict.NONUNIQUE] * (nonunique == "any")
        if found.verdict not in accepted or found.descent is None:
            raise MLEError(explain(found, data))
        descent = found.descent if method == "auto" else _flip_flop(residuals, tol, limit)
        roots = [np.ones((1, 1))] * len(names)
        for j, k in enumerate(residuals.kept):
            roots[k] = descent.white.roots[j] / residuals.scales[j][:, None]
        fit = _assemble(data, found.verdict, roots, _trace(residuals, descent), data.coefficients)
        return replace(fit, dimension=found.dimension)


def diagnose(
    Y: Any,
    *,
    mean: Any = "free",
    structure: Any = None,
    sample: str | None = None,
    axes: Sequence[str] | None = None,
    value: str | None = None,
    rng: Seed = 0,
) -> Diagnosis:
    """Whether the MLE for these samples exists and is unique, with the evidence. See `mle`."""
    try:
        fit = mle(read_samples(Y, sample, axes, value), mean=mean, structure=structure, rng=rng)
    except MLEError as error:
        return error.diagnosis
    return Diagnosis(fit.verdict, None, fit.dimension, fit.loglik, (), ())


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


def _fit_general(
    data: Problem, df: float | None, weight: float | None, control: Control
) -> Estimate:
    if data.observed is not None and df != inf:
        advice = f"Drop those with NaN, or leave out {option('df')}."
        raise InputError(f"The matrix t needs complete samples. {advice}")
    if (found := general.proved_unbounded(data, weight != 0, control.rng)) is not None:
        raise MLEError(explain(found, data))
    weight, cv = choose_weight(data, df or 10.0, control.rng) if weight is None else (weight, None)
    state = general.fit(data, df, weight, control)
    if state.failure:
        raise MLEError(explain(general.evidence_of_failure(data, state), data))
    model, point = state.model, state.point
    verdict = Verdict.PENALISED if weight else Verdict.LOCAL
    roots = [factor.root for factor in point.factors]
    coefficients = model.coefficients + (0.0 if point.shift is None else point.shift)
    fit = _assemble(data, verdict, roots, np.array(state.trace), coefficients)
    if model.df < inf and not weight:
        fit = replace(fit, inflation=tuple(state.inflation(control.rng)))
    if df is None and model.df == inf:
        note = "The tails are no heavier than normal, so df is infinite."
        fit = replace(fit, notes=(note, *fit.notes))
    if data.observed is not None:
        n_missing = int(data.samples.values.size - data.observed.counts.sum())
        fit = replace(fit, observed=tuple(data.observed.shares), n_missing=n_missing)
    return replace(
        fit,
        scale=exp(point.log_scale) * fit.scale,
        rho=tuple(factor.rho for factor in point.factors),
        df=model.df,
        df_estimated=df is None,
        df_variance=state.df_variance,
        scale_slope=state.scale_slope,
        shrinkage=weight,
        cv=cv,
    )


def _assemble(
    data: Problem, verdict: Verdict, roots: Sequence[Array], trace: Array, coefficients: Array
) -> Estimate:
    """The normal estimate with these Cholesky factors, each rescaled to a mean variance of 1."""
    design, axes, notes = data.design, data.samples.axes, []
    sizes = [unfold.norm(root) / len(root) ** 0.5 for root in roots]
    roots = tuple(root / size for root, size in zip(roots, sizes, strict=True))
    if design.expand is not None:
        coefficients = matmul(design.expand, coefficients)
    elif not design.rank:
        coefficients = np.zeros((1, prod(axes.shape)))
    for k, root in enumerate(roots):
        if root.diagonal().min() < 1e-4 and len(levels := general.nearly_dependent(root, 1e11)):
            notes.append(f"There is very nearly a linear dependence among {axes.spell(k, levels)}.")
    cells = prod(m for k, m in enumerate(axes.shape) if k not in design.tied)
    return Estimate(
        axes=axes,
        n=data.samples.n,
        verdict=verdict,
        loglik=float(trace[-1, 0]),
        roots=roots,
        scale=prod(sizes) ** 2,
        structure=data.structure,
        mean_model=design.kind,
        coefficients=coefficients,
        terms=design.terms,
        mean_parameters=design.rank * cells,
        trace=trace,
        rho=(nan,) * len(roots),
        inflation=(1.0,) * (len(roots) + 1),
        notes=tuple(notes),
    )
