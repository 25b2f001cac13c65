"""Tables of estimates with standard errors and intervals.

Intervals are formed on the log scale for variances, on Fisher's z scale for correlations, and on
its working scale for a kernel's parameter.
"""

from math import exp, inf, nan

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from kronfit.arguments import number
from kronfit.errors import InputError
from kronfit.matrix.general.parametric import FactorParameter
from kronfit.matrix.general.structures import FREE_VARIANCES
from kronfit.matrix.results.figures import figure
from kronfit.matrix.results.information import bias, correlations_of, factor_matrix
from kronfit.matrix.results.record import EstimateRecord


def _quantile(fit: EstimateRecord, level: float) -> float:
    share, dof = (1 + number("level", level, 0, 1)) / 2, figure(fit, "dof")[0]
    return float(stdtrit(dof, share) if dof < inf else ndtri(share))


def _around(value: float, log_se: float, z: float) -> tuple[float, float]:
    width = exp(min(z * log_se, 700.0))
    return value / width, value * width


def overall_variance(fit: EstimateRecord) -> tuple[str, float, float]:
    """The name, the estimate and the standard error of its logarithm."""
    name, value, slope = "variance", fit.variance, fit.scale_slope
    if fit.df <= 2:
        name, value = "scale", fit.scale
    elif fit.df < inf:
        slope -= 2 / (fit.df - 2)
    return name, value, float(figure(fit, "overall")[0] + slope**2 * fit.df_variance) ** 0.5


def unbiased_variance(fit: EstimateRecord, level: float) -> tuple[float, float, float]:
    """The overall variance less its bias, with an interval."""
    _, value, log_se = overall_variance(fit)
    value /= bias(fit)
    return value, *_around(value, log_se, _quantile(fit, level))


def parameters(fit: EstimateRecord, level: float) -> pd.DataFrame:
    z = _quantile(fit, level)

    def positive(term: str, name: str, value: float, log_se: float) -> tuple[object, ...]:
        return term, name, value, value * log_se, *_around(value, log_se, z)

    name, value, log_se = overall_variance(fit)
    _, lower, upper = unbiased_variance(fit, level)
    if fit.corrected:  # with many cells the bias is far larger than the standard error
        lower, upper = min(lower, value), max(upper, value)
    rows: list[tuple[object, ...]] = [("overall", name, value, value * log_se, lower, upper)]
    if fit.df_variance:
        log_se = nan if fit.errors == "none" else fit.df_variance**0.5
        rows.append(positive("overall", "df", fit.df, log_se))
    for k, term in enumerate(fit.names):
        if k in fit.factor_parameters:
            errors = np.sqrt(figure(fit, f"parameters_{k}"))
            for own, se in zip(fit.factor_parameters[k], errors, strict=True):
                rows.append((term, own.name, own.value, se, *_ends(own, z * se)))
        elif fit.structure[k] in FREE_VARIANCES and fit.shape[k] > 1:
            values, errors = factor_matrix(fit, k).diagonal(), np.sqrt(figure(fit, f"levels_{k}"))
            for label, value, log_se in zip(fit.axes.levels(k), values, errors, strict=True):
                rows.append(positive(term, f"variance[{label}]", value, log_se))
    return pd.DataFrame(rows, columns=["term", "parameter", "estimate", "se", "lower", "upper"])


def _ends(parameter: FactorParameter, half_width: float) -> list[float]:
    if np.isnan(half_width):
        return [nan, nan]
    scale = parameter.scale
    x = scale.working(parameter.value)
    return [scale.natural(x + sign * half_width / scale.slope(x)) for sign in (-1, 1)]


def correlations(fit: EstimateRecord, k: int, level: float, partial: bool) -> pd.DataFrame:
    if partial and k in fit.kept:
        raise InputError(
            f"The {fit.names[k]} axis has rank {fit.rank[k]} of {fit.shape[k]}, so a level can be "
            "known exactly from the others, and partial correlations are undefined."
        )
    z, (i, j) = _quantile(fit, level), np.triu_indices(fit.shape[k], 1)
    r = correlations_of(factor_matrix(fit, k, partial))[0][i, j] * (-1 if partial else 1) + 0.0
    r = np.clip(r, -1 + 1e-16, 1 - 1e-16)
    if partial and k in fit.edges:
        r[~fit.edges[k][i, j]] = 0.0
    se = np.zeros(len(r))
    if fit.structure[k] not in ("identity", "diagonal"):
        se = np.sqrt(figure(fit, f"{'partial' if partial else 'pairs'}_{k}")[i, j])
    lower, upper = (np.tanh(np.arctanh(r) + sign * z * se / (1 - r**2)) for sign in (-1, 1))
    levels = fit.axes.levels(k)
    return pd.DataFrame(
        {"first": levels[i], "second": levels[j], "estimate": r, "se": se}
        | {"lower": np.minimum(lower, r), "upper": np.maximum(upper, r)}
    )


def graph(fit: EstimateRecord, k: int) -> pd.DataFrame:
    if k not in fit.edges:
        key = fit.axes.key(k)
        raise InputError(
            f"The {fit.names[k]} axis was not fitted as a graph. Fit with "
            f'sparse={{{key!r}: "ebic"}}, or see correlations({key!r}, partial=True).'
        )
    table = correlations(fit, k, 0.95, True)[fit.edges[k][np.triu_indices(fit.shape[k], 1)]]
    table = table[["first", "second", "estimate"]].reset_index(drop=True)
    return table.rename(columns={"estimate": "partial_correlation"})
