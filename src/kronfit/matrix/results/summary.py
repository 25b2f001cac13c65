"""An estimate as text, with the table of its parameters."""

from math import inf, prod
from typing import Any

import numpy as np

from kronfit.linalg.blas import matmul
from kronfit.matrix.general.factors import KERNELS
from kronfit.matrix.results.record import EstimateRecord

_LEVELS_SHOWN = 12
_MEANS = {"constant": "constant along some axes", "groups": "one for each group"}


def summary(fit: EstimateRecord, table: Any) -> str:
    law = "matrix normal" if len(fit.shape) == 2 else "tensor normal"
    if fit.df < inf:
        law = f"matrix t, df {fit.df:.4g}{' (estimated)' * fit.df_estimated}"
    verdict = f"{fit.verdict} ({fit.verdict.meaning})"
    if fit.dimension:
        verdict += f"; this is one of a set of dimension {fit.dimension}"
    facts = {
        "verdict": verdict,
        "samples": f"{fit.n:,} of {' x '.join(map(str, fit.shape))}",
        "mean": _MEANS.get(fit.mean_model, fit.mean_model),
        "log-likelihood": f"{fit.loglik:.4f}",
    }
    if fit.n_missing:
        share = fit.n_missing / (fit.n * prod(fit.shape))
        facts["missing entries"] = f"{fit.n_missing:,} ({share:.1%})"
    if fit.shrinkage:
        facts["shrinkage"] = f"{fit.shrinkage:g}{' (by cross-validation)' * (fit.cv is not None)}"
    else:
        facts["AIC, BIC"] = f"{fit.aic:.2f}, {fit.bic:.2f} ({fit.n_parameters:,} parameters)"
    facts["residual"] = f"{fit.residual:.1e} after {len(fit.trace)} iterations"
    lines = [f"Kronecker covariance, {law}", *(f"  {k:<17}{v}" for k, v in facts.items()), ""]
    lines += [_describe(fit, k) for k in range(len(fit.shape))]
    shown = table[table.groupby("term").term.transform("size") <= _LEVELS_SHOWN]
    if table.se.isna().all():
        shown = shown[["term", "parameter", "estimate"]]
    lines += ["", shown.to_string(index=False, float_format="{:.5g}".format)]
    if len(shown) < len(table):
        lines.append("The variances along longer axes are in `params`.")
    return "\n".join([*lines, *(f"Note: {note}" for note in fit.notes)])


def _describe(fit: EstimateRecord, k: int) -> str:
    name, m = fit.structure[k], fit.shape[k]
    text = f"  {fit.names[k]} ({m}): {name}"
    if name in KERNELS:
        per = f" per {fit.steps[k]}" if name == "ar1" else ""
        return f"{text}, rho {fit.rho[k]:.4g}{per}"
    if name == "identity" or m == 1:
        return text
    factor = matmul(fit.roots[k], fit.roots[k].T)
    sizes = np.sqrt(factor.diagonal())
    text += f", relative variances {sizes.min() ** 2:.3g} to {sizes.max() ** 2:.3g}"
    if name == "unstructured":
        pairs = (factor / sizes / sizes[:, None])[np.triu_indices(m, 1)]
        text += f", correlations {pairs.min():.2f} to {pairs.max():.2f}"
    return text
