"""A contrast of the mean in each cell, with p-values adjusted over all the cells.

The estimates are those of least squares on the entries observed, and their errors allow each
sample its own variance. The adjustment is by the largest |t| among the cells (Westfall and Young
1993), in data resampled from the residuals of the null model (Freedman and Lane 1983).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from kronfit.arguments import number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg.blas import matmul
from kronfit.linalg.factor import real_array
from kronfit.linalg.masked import in_memory
from kronfit.matrix.results.record import EstimateRecord
from kronfit.matrix.results.sandwich import MOST_LEVERAGE
from kronfit.matrix.samples.labelled import cell_table, coded_groups, positions_in
from kronfit.progress import progress
from kronfit.results import check_simulations


class _CellRegressions:
    """Least squares on the design X in each cell. `seen` has one column if no entry is missing."""

    def __init__(self, X: Array, seen: Array, contrast: Array) -> None:
        self.X, self.seen = X, seen
        products = np.einsum("ir,is,ic->crs", X, X, seen, optimize=True)
        self.inverses = np.linalg.pinv(products, 1e-11, hermitian=True)
        solved = self.inverses @ contrast
        misses = np.abs(np.einsum("crs,cs->cr", products, solved) - contrast).max(axis=1)
        leverage = np.einsum("ir,crs,is->ic", X, self.inverses, X, optimize=True) * seen
        spare = seen.sum(axis=0) - leverage.sum(axis=0)
        spare[(spare < 0.5) | (misses > 1e-6 * np.abs(contrast).max())] = np.nan
        #: Each sample's weight in the estimate.
        self.weights = matmul(X, solved.T) * seen
        self.estimable = misses <= 1e-6 * np.abs(contrast).max()
        # The variance is a weighted sum of squared residuals: a sample's own, or else all of them.
        squares, own = self.weights**2, leverage <= MOST_LEVERAGE
        left = np.maximum(1 - leverage, 0)
        self._loads = squares * own / np.maximum(left, 0.5) + (squares * ~own).sum(axis=0) / spare
        #: After Satterthwaite (1946).
        self.dof = squares.sum(axis=0) ** 2 / (self._loads**2 * left * seen).sum(axis=0)

    def fit(self, y: Array) -> tuple[Array, Array, Array]:
        """The estimates, their variances and the residuals, for y that is 0 where it is missing."""
        sums = matmul(self.X.T, y)
        if len(self.inverses) == 1:
            residuals = y - matmul(self.X @ self.inverses[0], sums)
            estimates = matmul(self.weights.T, y)[0]
            return estimates, matmul(self._loads.T, residuals**2)[0], residuals
        residuals = y - matmul(self.X, np.einsum("crs,sc->rc", self.inverses, sums)) * self.seen
        return (self.weights * y).sum(axis=0), (self._loads * residuals**2).sum(axis=0), residuals


def contrast(
    fit: EstimateRecord, weights: Any, level: float, simulations: int, rng: Seed
) -> pd.DataFrame:
    share, count = (1 + number("level", level, 0, 1)) / 2, check_simulations(simulations)
    if fit.mean_model not in ("free", "groups", "regression"):
        raise InputError("A contrast needs a mean that is free in each cell, or has terms.")
    if fit.fitted is None:
        raise InputError("A contrast needs the samples, which this estimate lacks. Fit again.")
    design, values = fit.fitted.design, fit.fitted.samples.values
    require_memory(80 * values.size, "A contrast", "Use fewer cells.")
    X, y = design.rows(0, fit.n), in_memory(values, float).reshape(fit.n, -1)
    vector = _on_basis(fit, weights)
    seen = ~np.isnan(y) if np.isnan(y).any() else np.ones((fit.n, 1), bool)
    model, y = _CellRegressions(X, seen.astype(float), vector), np.nan_to_num(y)
    estimate, variance, residuals = model.fit(y)
    estimate = np.where(model.estimable, estimate, np.nan)
    # Where the residuals are only the rounding of the data, a cell does not vary.
    varies = np.abs(residuals).max(axis=0) > 1e-13 * np.abs(y).max(axis=0)
    se = np.sqrt(variance) * varies
    usable = se > 0
    t = np.abs(estimate) / np.where(usable, se, np.nan)
    # The direction of the contrast is all that the null model leaves out of the design.
    left_out = model.weights * np.nan_to_num(estimate) / _or_one((model.weights**2).sum(axis=0))
    largest = _largest_t(model, (residuals + left_out) * usable, count, generator_from(rng))
    adjusted = (1 + count - np.searchsorted(np.sort(largest), t * (1 - 1e-10))) / (1 + count)
    pvalue, width = 2 * stdtr(model.dof, -t), stdtrit(model.dof, share) * se
    return cell_table(fit.axes).assign(
        estimate=estimate,
        se=se,
        lower=estimate - width,
        upper=estimate + width,
        pvalue=pvalue,
        p_adjusted=np.maximum(adjusted, pvalue),
    )


def _or_one(values: Array) -> Array:
    return np.where(values > 0, values, 1.0)


def _largest_t(model: _CellRegressions, null: Array, count: int, rng: np.random.Generator) -> Array:
    """Whole samples are permuted, or given random signs where a permutation would not do.

    That is where they have gaps, or where adding a constant to all would change the contrast.
    """
    weights, largest = model.weights, np.empty(count)
    permute = weights.shape[1] == 1 and abs(weights.sum()) < 1e-8 * np.abs(weights).sum()
    with progress("Resampling", count) as report:
        for i in range(count):
            y = rng.permutation(null) if permute else null * rng.choice([-1, 1], (len(null), 1))
            estimate, variance, _ = model.fit(y)
            largest[i] = (estimate**2 / np.where(variance > 0, variance, np.inf)).max() ** 0.5
            report.advance()
    return largest


def _on_basis(fit: EstimateRecord, weights: Any) -> Array:
    """The contrast of the user's terms, as one of the coefficients on the design's basis."""
    assert fit.fitted is not None
    if fit.terms is None:
        if weights is not None:
            raise InputError("This mean has no groups or covariates, so leave out the weights.")
        return np.ones(1)
    if not isinstance(weights, Mapping) or not weights:
        example = dict(zip(np.asarray(fit.terms).tolist(), (1, -1), strict=False))
        raise InputError(f"Give a weight for each term of the contrast, as in {example}.")
    codes, names = coded_groups(list(weights), "The contrast")
    places = positions_in(fit.terms, names, "The terms of the contrast", fit.axes.in_utc)
    vector, expand = np.zeros(len(fit.terms)), fit.fitted.design.expand
    np.add.at(vector, places[codes], real_array(list(weights.values()), "The contrast"))
    if not vector.any():
        raise InputError("The weights of the contrast are all zero.")
    assert expand is not None
    if expand.shape[1] < len(expand):
        raise InputError("The terms of the mean are collinear. Drop those that repeat others.")
    return vector @ expand
