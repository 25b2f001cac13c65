"""Finding outlying samples by the matrix minimum covariance determinant.

Mayrhofer, Radojicic and Filzmoser define it: the half of the samples whose Kronecker MLE has the
least determinant. It is sought by the concentration steps of Rousseeuw and Van Driessen (1999).
We depart from them in the cut-off. A sample is nearer to a fit that it took part in, and real
samples vary more than chi-square allows. So every distance is from a fit to other samples, and is
judged against the median and the spread of those distances.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import polygamma, stdtr

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import along, matmul, outer
from kronfit.linalg.masked import in_memory
from kronfit.linalg.symmetric import cholesky
from kronfit.matrix.general import missing
from kronfit.matrix.samples.chunked import Samples
from kronfit.matrix.samples.means import MeanDesign
from kronfit.matrix.samples.residuals import check_magnitudes
from kronfit.matrix.samples.units import balance
from kronfit.matrix.theory.thresholds import sample_size
from kronfit.progress import progress

OUTLIER_LEVEL = 0.01
FEWEST = 10  # residual degrees of freedom
_STARTS, _FINALISTS, _SEARCHED = 60, 5, 500  # the last is the most samples that all starts see
_FOLDS, _REWEIGHTINGS, _STEPS = 10, 3, 30
# The weight of the diagonal, where half of the samples are plenty for an MLE and where they are not
_LITTLE_RIDGE, _RIDGE = 1e-10, 0.1


class _Fit(NamedTuple):
    logdet: float
    whiteners: list[Array]
    #: Of every sample, squared and for each of its observed entries.
    distances: Array


@dataclass(frozen=True)
class _Search:
    """Standardised flat `values`, with a row of the mean's `design` and a stratum for each."""

    values: Array
    design: Array
    strata: Array
    shape: tuple[int, ...]
    ridge: float

    def fit(self, rows: Array, sweeps: int, start: _Fit | None = None) -> _Fit:
        """A few sweeps of flip-flop on these samples. Gaps take their conditional means."""
        whiteners = [np.eye(m) for m in self.shape] if start is None else [*start.whiteners]
        gaps = np.isnan(self.values)
        filled = np.where(gaps, 0.0, self.values)
        solver = scipy.linalg.pinv(self.design[rows]) if self.design.size else None
        for _ in range(1 + 2 * gaps.any()):
            mean = 0.0 if solver is None else matmul(self.design, matmul(solver, filled[rows]))
            residuals = self.values - mean
            if gaps.any():
                missing.complete(residuals, whiteners)
                filled = residuals + mean
        part = residuals[rows].reshape(-1, *self.shape)
        for k in [*range(len(self.shape))] * sweeps:
            z = part
            for j, whitener in enumerate(whiteners):
                z = z if j == k else along(whitener, z, j + 1)
            covariance = unfold.gram(z, k + 1) * (self.shape[k] / z.size)
            floor = self.ridge * (covariance.diagonal() + np.median(covariance.diagonal()))
            covariance[np.diag_indices(self.shape[k])] += floor + 1e-100
            whiteners[k] = unfold.lower_inverse(cholesky(covariance))
        z = unfold.each_along(whiteners, residuals.reshape(-1, *self.shape)).reshape(gaps.shape)
        logdet = -2 * sum(float(np.log(a.diagonal()).mean()) for a in whiteners)
        return _Fit(logdet, whiteners, unfold.row_squares(z) / np.maximum((~gaps).sum(axis=1), 1))

    def least(self, keys: Array, share: float) -> Array:
        """In each stratum, this share of the samples with the least keys, and at least two."""
        chosen = []
        for stratum in np.unique(self.strata):
            members = np.flatnonzero(self.strata == stratum)
            chosen.append(members[np.argsort(keys[members])[: max(ceil(share * len(members)), 2)]])
        return np.sort(np.concatenate(chosen))

    def concentrate(self, fit: _Fit, share: float, steps: int) -> _Fit:
        rows = None
        for _ in range(steps):
            rows, before = self.least(fit.distances, share), rows
            fit = self.fit(rows, 2, fit)
            if np.array_equal(rows, before):
                break
        return fit


def screen(samples: Samples, design: MeanDesign, rng: np.random.Generator) -> Array:
    """Each sample's distance and p-value, in two columns."""
    n, shape = samples.n, samples.axes.shape
    if n - design.rank < FEWEST:
        raise InputError(f"A robust fit with this mean needs {FEWEST + design.rank} samples.")
    require_memory(64 * samples.values.size, "A robust fit", "Use fewer samples.")
    check_magnitudes(samples)
    X, least = design.rows(0, n), sample_size(shape, design.rank).unique
    strata = X.argmax(axis=1) if design.kind == "groups" else np.zeros(n, int)
    half = min((n + least) // 2, ceil(0.75 * n))
    ridge = _LITTLE_RIDGE if half >= 2 * least else _RIDGE
    values = _standardised(in_memory(samples.values, float).reshape(n, -1), X, shape)
    search = _Search(values, X, strata, shape, ridge)
    fit = _least_determinant(search, half / n, min(least + 1, half), rng)
    good, counts = search.least(fit.distances, half / n), (~np.isnan(values)).sum(axis=1)
    folds = np.empty(n, int)
    folds[np.lexsort((rng.random(n), strata))] = np.arange(n) % _FOLDS
    for _ in range(_REWEIGHTINGS):
        fit, distances = search.fit(good, 4, fit), np.empty(n)
        for fold in range(_FOLDS):
            others = good[folds[good] != fold]
            # The only good sample of a group has no others to be measured against.
            others = np.union1d(others, good[~np.isin(strata[good], strata[others])])
            distances[folds == fold] = search.fit(others, 3, fit).distances[folds == fold]
        pvalues = _pvalues(distances, counts)
        good = np.union1d(np.flatnonzero(pvalues >= OUTLIER_LEVEL), search.least(distances, 0))
    return np.column_stack([np.sqrt(distances * counts), pvalues])


def without_outliers(
    samples: Samples, design: MeanDesign, screening: Array
) -> tuple[Samples, MeanDesign]:
    good = np.flatnonzero(screening[:, 1] >= OUTLIER_LEVEL)
    if (smaller := design.take(good, samples.n)).rank < design.rank:
        raise InputError(
            "Every sample of some group, or with some value of a covariate, is an outlier, so its "
            "mean cannot be estimated. Drop those samples, or merge the small groups."
        )
    return samples.take(good), smaller


def _standardised(values: Array, X: Array, shape: tuple[int, ...]) -> Array:
    """In units that no outlier can set: those of the median absolute deviations."""
    masked = np.ma.masked_invalid(values)
    centre = np.ma.median(masked, axis=0).filled(0.0)
    spread = np.ma.median(abs(masked - centre), axis=0).filled(0.0)
    has_constant = X.size and np.allclose(X @ X.mean(axis=0), 1)
    return (values - centre * bool(has_constant)) * outer(
        balance(spread.reshape(shape) ** 2)
    ).ravel()


def _least_determinant(search: _Search, share: float, size: int, rng: np.random.Generator) -> _Fit:
    """Two steps from each of many small subsets, and then the best few to the end."""
    n = len(search.values)
    rows = search.least(rng.random(n), min(max(_SEARCHED, 10 * size) / n, 1))
    part = _Search(
        search.values[rows], search.design[rows], search.strata[rows], search.shape, search.ridge
    )
    subsets = [part.least(np.nansum(part.values**2, axis=1), share)]
    subsets += [part.least(rng.random(len(rows)), size / len(rows)) for _ in range(_STARTS)]
    best: list[_Fit] = []
    with progress("Seeking outliers", len(subsets)) as report:
        for subset in subsets:
            found = part.concentrate(part.fit(subset, 2), share, 2)
            best = sorted([*best, found], key=lambda fit: fit.logdet)[:_FINALISTS]
            report.advance()
    starts = (search.fit(rows[part.least(fit.distances, share)], 2, fit) for fit in best)
    return min((search.concentrate(s, share, _STEPS) for s in starts), key=lambda fit: fit.logdet)


def _pvalues(distances: Array, counts: Array) -> Array:
    """On the log scale, where differences in size between real samples are nearly normal."""
    logs, good = np.log(distances + 1e-300), counts > 0
    chance = np.sqrt(polygamma(1, np.maximum(counts, 1) / 2))  # the spread of log chi-square
    for _ in range(_STEPS):
        centre = np.median(logs[good])
        spread = np.maximum(1.4826 * np.median(np.abs(logs[good] - centre)), chance)
        # A median absolute deviation has the precision of a variance from 37% as many values.
        pvalues = stdtr(0.37 * good.sum(), (centre - logs) / spread)
        good = (pvalues >= OUTLIER_LEVEL) & (counts > 0)
    return pvalues
