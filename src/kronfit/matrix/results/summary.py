"""An estimate as text, with the table of its parameters."""

from math import inf, prod
from typing import Any

import numpy as np

from kronfit.matrix.general.robust import OUTLIER_LEVEL
from kronfit.matrix.results.information import correlations_of, factor_matrix
from kronfit.matrix.results.intervals import unbiased_variance
from kronfit.matrix.results.record import EstimateRecord

_LEVELS_SHOWN, _PARAMETERS_SHOWN = 12, 4
_MEANS = {"constant": "constant along some axes", "groups": "one for each group"}
_ERRORS = {
    "sandwich": "sandwich: from the spread between samples, so they allow for misfit",
    "model": "model-based: they assume that the fitted law is right",
    "none": "none for this kind of fit",
}


def summary(fit: EstimateRecord, table: Any) -> str:
    law = "matrix normal" if len(fit.shape) == 2 else "tensor normal"
    if fit.df < inf:
        law = f"matrix t, df {fit.df:.4g}{' (estimated)' * fit.df_estimated}"
    lines = [f"Kronecker covariance, {law}", *(f"  {k:<17}{v}" for k, v in _facts(fit).items()), ""]
    lines += [_describe(fit, k) for k in range(len(fit.shape))]
    shown = table[table.groupby("term").term.transform("size") <= _LEVELS_SHOWN]
    if table.se.isna().all():
        shown = shown[["term", "parameter", "estimate"]]
    lines += ["", shown.to_string(index=False, float_format="{:.5g}".format)]
    if len(shown) < len(table):
        lines.append("The rows for longer axes are in `params`.")
    notes, (unbiased, lower, upper) = [*fit.notes], unbiased_variance(fit, 0.95)
    if lower > table.estimate[0] or upper < table.estimate[0]:
        notes.append(
            f"The MLE of the {table.parameter[0]} is biased at this n. Corrected, it is "
            f"{unbiased:.5g}, with the interval {lower:.5g} to {upper:.5g}."
        )
    return "\n".join([*lines, *(f"Note: {note}" for note in notes)])


def _facts(fit: EstimateRecord) -> dict[str, str]:
    verdict = f"{fit.verdict} ({fit.verdict.meaning})"
    if fit.dimension:
        verdict += f"; this is one of a set of dimension {fit.dimension}"
    facts = {"verdict": verdict, "samples": f"{fit.n:,} of {' x '.join(map(str, fit.shape))}"}
    if fit.screening is not None:
        facts["outliers"] = (
            f"{len(fit.screening) - fit.n:,} more were left out, at p < {OUTLIER_LEVEL:g}"
        )
    facts["mean"] = _MEANS.get(fit.mean_model, fit.mean_model)
    facts["log-likelihood"] = f"{fit.loglik:.4f}"
    if fit.n_missing:
        share = fit.n_missing / (fit.n * prod(fit.rank))
        facts["missing entries"] = f"{fit.n_missing:,} ({share:.1%})"
    if fit.shrinkage:
        facts["shrinkage"] = f"{fit.shrinkage:g}{' (by cross-validation)' * (fit.cv is not None)}"
    if not np.isnan(fit.aic):
        facts["AIC, BIC"] = f"{fit.aic:.2f}, {fit.bic:.2f} ({fit.n_parameters:,} parameters)"
    facts["standard errors"] = _ERRORS[fit.errors]
    return facts | {"residual": f"{fit.residual:.1e} after {len(fit.trace)} iterations"}


def _describe(fit: EstimateRecord, k: int) -> str:
    name, m = fit.structure[k], fit.shape[k]
    text = f"  {fit.names[k]} ({m}): {name}"
    if k in fit.factor_parameters:
        own, step = fit.factor_parameters[k], fit.steps[k]
        text += "".join(f", {p.name} {p.value:.4g}" for p in own[:_PARAMETERS_SHOWN])
        text += ", ..." * (len(own) > _PARAMETERS_SHOWN)
        return text + (f" per {step}" if name == "ar1" else f"; a lag of 1: {step}") * bool(step)
    if name == "identity" or m == 1:
        return text
    if k in fit.kept:
        text += f" of rank {fit.rank[k]}"
    if k in fit.edges:
        text += f", {fit.edges[k].sum() // 2:,} edges at the penalty {fit.penalties[k]:.3g}"
    factor = factor_matrix(fit, k)
    text += f", relative variances {factor.diagonal().min():.3g} to {factor.diagonal().max():.3g}"
    pairs = correlations_of(factor)[0][np.triu_indices(m, 1)]
    if name == "unstructured" and np.isfinite(pairs).any():
        text += f", correlations {np.nanmin(pairs):.2f} to {np.nanmax(pairs):.2f}"
    return text
