"""Large-sample standard errors and intervals, from the information at the estimate.

In whitened coordinates the factors and the scale are orthogonal, and a factor is known as well as
a covariance matrix from as many vectors as there are fibres along its axis.
"""

from math import exp, inf, nan, prod

import numpy as np
import pandas as pd
from scipy.special import ndtri

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.linalg.blas import inner, matmul
from kronfit.matrix.general.factors import FREE_VARIANCES, KERNELS, KernelFactor, positions
from kronfit.matrix.results.record import EstimateRecord
from kronfit.matrix.theory.verdict import Verdict


class _Axis:
    """`fibres` is the effective number behind each entry of the factor, or NaN if unknown."""

    def __init__(self, fit: EstimateRecord, k: int) -> None:
        m, self.root, self.structure = fit.shape[k], fit.roots[k], fit.structure[k]
        self.factor = matmul(self.root, self.root.T)
        shares = np.ones((m, m)) if fit.observed is None else fit.observed[k]
        self.fibres = _entries(fit) / (m * fit.inflation[k]) * np.where(shares > 0, shares, nan)
        self.kernel = None
        if (name := self.structure) in KERNELS:
            start = KernelFactor(name, positions(fit.axes, k, name))
            self.kernel = KernelFactor(
                name, start.points, start.parameter.scale.working(fit.rho[k])
            )

    @property
    def rho_se(self) -> float:
        assert self.kernel is not None
        m = len(self.factor)
        pairs = self.fibres[~np.eye(m, dtype=bool)]
        count = np.nan_to_num(pairs).mean() or nan
        return (2 / (count * m)) ** 0.5 / self.kernel.speed

    def level_variances(self) -> Array:
        """The variance of the logarithm of each diagonal entry, whose mean is held at 1."""
        m, diagonal, counts = len(self.factor), self.factor.diagonal(), self.fibres.diagonal()
        joint = self._joint()
        return np.maximum(
            2 / counts - 2 * joint.sum(axis=1) / (m * diagonal) + joint.sum() / m**2, 0
        )

    def _joint(self) -> Array:
        """The covariance of the estimated variances of the levels, before they are normalised."""
        factor = (
            self.factor if self.structure == "unstructured" else np.diag(self.factor.diagonal())
        )
        counts = np.sqrt(self.fibres.diagonal())
        return 2 * factor**2 / np.outer(counts, counts)

    def size_variance(self) -> float:
        """What this factor adds to the variance of the logarithm of the overall variance."""
        m, root = len(self.factor), self.root
        if self.kernel is not None:
            return (inner(matmul(root.T, root), self.kernel.direction) / m * self.rho_se) ** 2
        if self.structure not in FREE_VARIANCES:
            return 0.0
        return max(self._joint().sum() / m**2 - 2 / (m * self.fibres.diagonal().mean()), 0.0)


def _freedom(fit: EstimateRecord) -> float:
    """The residual degrees of freedom of one cell, per share of its entries that is observed."""
    return fit.n - fit.mean_parameters / (prod(fit.shape) * _seen(fit))


def _seen(fit: EstimateRecord) -> float:
    return 1 - fit.n_missing / (fit.n * prod(fit.shape))


def _entries(fit: EstimateRecord) -> float:
    sound = fit.verdict in (Verdict.UNIQUE, Verdict.LOCAL) and _freedom(fit) > 0
    return _freedom(fit) * prod(fit.shape) if sound else nan


def _quantile(level: float) -> float:
    return float(ndtri((1 + number("level", level, 0, 1)) / 2))


def parameters(fit: EstimateRecord, level: float) -> pd.DataFrame:
    z = _quantile(level)
    rows: list[tuple[object, ...]] = []

    def positive(term: str, name: str, value: float, log_se: float, bias: float = 1.0) -> None:
        width = exp(min(z * log_se, 700.0))
        rows.append((term, name, value, value * log_se, value * bias / width, value * bias * width))

    axes = [_Axis(fit, k) for k in range(len(fit.shape))]
    log_variance = 2 * fit.inflation[-1] / (_entries(fit) * _seen(fit))
    log_variance += sum(axis.size_variance() for axis in axes)
    name, value, slope = "variance", fit.variance, fit.scale_slope
    if fit.df <= 2:
        name, value = "scale", fit.scale
    elif fit.df < inf:
        slope -= 2 / (fit.df - 2)
    # The MLE divides by n; with many cells that bias is far larger than the standard error.
    bias = fit.n / _freedom(fit) if _freedom(fit) > 0 else nan
    positive("overall", name, value, (log_variance + slope**2 * fit.df_variance) ** 0.5, bias)
    if fit.df_variance:
        positive("overall", "df", fit.df, fit.df_variance**0.5 if _entries(fit) > 0 else nan)
    for k, axis in enumerate(axes):
        if axis.kernel is not None:
            scale, x, se = axis.kernel.parameter.scale, axis.kernel.working, axis.rho_se
            ends = [scale.natural(x + sign * z * se / scale.slope(x)) for sign in (-1, 1)]
            rows.append((fit.names[k], "rho", fit.rho[k], se, *ends))
        elif axis.structure in FREE_VARIANCES and fit.shape[k] > 1:
            parts = zip(
                fit.axes.levels(k), axis.factor.diagonal(), axis.level_variances(), strict=True
            )
            for label, value, variance in parts:
                positive(fit.names[k], f"variance[{label}]", value, variance**0.5)
    return pd.DataFrame(rows, columns=["term", "parameter", "estimate", "se", "lower", "upper"])


def correlations(fit: EstimateRecord, k: int, level: float) -> pd.DataFrame:
    axis, z = _Axis(fit, k), _quantile(level)
    sizes = np.sqrt(axis.factor.diagonal())
    i, j = np.triu_indices(len(sizes), 1)
    r = np.clip(axis.factor[i, j] / (sizes[i] * sizes[j]), -1 + 1e-16, 1 - 1e-16)
    if axis.kernel is not None:
        se = np.abs(axis.kernel.slope[i, j]) * axis.rho_se
    elif axis.structure == "unstructured":
        se = (1 - r**2) / np.sqrt(np.where(axis.fibres[i, j] > 2, axis.fibres[i, j] - 2, nan))
    else:
        se = np.zeros(len(r))
    lower, upper = (np.tanh(np.arctanh(r) + sign * z * se / (1 - r**2)) for sign in (-1, 1))
    levels = fit.axes.levels(k)
    return pd.DataFrame(
        {"first": levels[i], "second": levels[j], "estimate": r, "se": se}
        | {"lower": lower, "upper": upper}
    )
