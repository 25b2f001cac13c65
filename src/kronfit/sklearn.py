"""Scikit-learn estimators on the Kronecker MLE: a covariance, and two discriminant classifiers.

X is an array of shape (n, m1, m2, ...), or has one flat sample a row and `shape=` says how to
fold it, which lets transformers come earlier in a pipeline. NaN or a mask marks a missing entry.
"""

from dataclasses import KW_ONLY, dataclass
from math import exp, inf, log, prod
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from kronfit.arrays import Array
from kronfit.errors import InputError, MissingExtraError
from kronfit.linalg import unfold
from kronfit.linalg.masked import in_memory, masked_as_nan
from kronfit.matrix.api import TOLERANCE, mle
from kronfit.matrix.general.likelihood import Density
from kronfit.matrix.results.estimate import Estimate
from kronfit.matrix.samples.chunked import Axes
from kronfit.matrix.samples.means import Groups
from kronfit.matrix.theory.thresholds import checked_shape
from kronfit.matrix.theory.verdict import MLEError

try:
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        TransformerMixin,
    )
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise MissingExtraError.naming("sklearn", "kronfit.sklearn") from error

_CHECKS = {"allow_nd": True, "ensure_all_finite": "allow-nan", "dtype": [np.float64, np.float32]}
#: The weights of shrinkage that a classifier tries, and the one for classes too small to split.
_WEIGHTS, _UNTUNED = (0.9, 0.5, 0.2, 0.05, 0.01, 1e-3, 1e-5), 0.2
_FOLDS, _FOLD_TOLERANCE = 5, 1e-2


# Scikit-learn reads the parameters from the signature of __init__, and brings its own repr.
@dataclass(eq=False, repr=False)
class _Base(BaseEstimator):
    shape: tuple[int, ...] | None = None
    _: KW_ONLY
    structure: Any = None
    shrinkage: float | str | None = None
    df: float | str | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags

    def _folded(self, X: Array) -> Array:
        if self.shape is None:
            return X if X.ndim > 2 else X[:, :, None]
        shape = checked_shape(self.shape)
        if X.shape[1:] not in (shape, (prod(shape),)):
            raise InputError(f"shape is {shape}, and a sample of X has shape {X.shape[1:]}.")
        return X.reshape(-1, *shape)

    def _validated(self, X: Any, **how: Any) -> Any:
        return validate_data(self, masked_as_nan(X), **how, **_CHECKS)

    def _new(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._folded(self._validated(X, reset=False))

    def _fit(self, Y: Array, mean: Any, **options: Any) -> Estimate:
        return mle(Y, mean=mean, structure=self.structure, df=self.df, **options)


def _whitened(estimate: Estimate, Y: Array, **how: Any) -> Array:
    """One flat sample a row. A missing entry is first given its conditional mean."""
    if np.isnan(Y).any():
        Y = estimate.impute(Y, **how).values
    return estimate.whiten(Y, **how).reshape(len(Y), -1)


@dataclass(eq=False, repr=False, kw_only=True)
class KroneckerCovariance(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Base):
    """`kf.mle` as an estimator. `score` is the mean log density, and `transform` whitens."""

    assume_centered: bool = False
    rank: str = "full"
    robust: bool = False

    def fit(self, X: Any, y: Any = None) -> Self:
        X = self._validated(X, ensure_min_samples=2 - bool(self.assume_centered))
        options = {"shrinkage": self.shrinkage, "rank": self.rank, "robust": self.robust}
        fit = self._fit(self._folded(X), "zero" if self.assume_centered else "free", **options)
        self.estimate_ = fit.without_samples()
        self.location_ = self.estimate_.mean.ravel()
        self._n_features_out = prod(fit.rank)
        return self

    @property
    def covariance_(self) -> Array:
        """The full matrix; `estimate_.covariance` is the same without forming it."""
        return self.estimate_.covariance.dense()

    @property
    def precision_(self) -> Array:
        return self.estimate_.covariance.inverse().dense()

    def score_samples(self, X: Any) -> Array:
        Y = self._new(X)
        return self.estimate_.logpdf(Y)

    def score(self, X: Any, y: Any = None) -> float:
        return float(self.score_samples(X).mean())

    def mahalanobis(self, X: Any) -> Array:
        """Squared distances, as in scikit-learn's own covariance estimators."""
        Y = self._new(X)
        return self.estimate_.mahalanobis(Y) ** 2

    def transform(self, X: Any) -> Array:
        """Whitened samples, one a row. A missing entry is first given its conditional mean."""
        Y = self._new(X)
        return _whitened(self.estimate_, Y)


class _Calibration(NamedTuple):
    loss: float
    temperature: float


def _calibrated(scores: Array, codes: Array, priors: Array) -> _Calibration:
    """The divisor of held-out log odds that has the least log loss (Guo et al. 2017).

    The targets are softened as by Platt (1999), so that classes with no errors leave it above 0.
    """
    counts, classes = np.bincount(codes), len(priors)
    targets = (np.eye(classes)[codes] * counts + 2 / classes) / (counts[codes, None] + 2)
    targets *= (priors / counts)[codes, None]

    def loss(log_temperature: float) -> float:
        return -float((targets * log_softmax(scores / exp(log_temperature), axis=1)).sum())

    best = minimize_scalar(loss, bounds=(-1.0, log(np.ptp(scores, axis=1).max() + 1) + 5))
    return _Calibration(float(best.fun), exp(best.x))


@dataclass(eq=False, repr=False, kw_only=True)
class _Discriminant(ClassifierMixin, _Base):
    """With `shrinkage="auto"`, the weight is the one of least log loss in cross-validation.

    With `calibrate`, the log odds are divided by the temperature that suits held-out samples.
    """

    shrinkage: float | str | None = "auto"
    priors: Any = None
    calibrate: bool = True

    def fit(self, X: Any, y: Any) -> Self:
        if np.ma.is_masked(y) or (isinstance(y, list) and any(k is np.ma.masked for k in y)):
            raise InputError("y has masked labels. Leave those samples out.")
        X, y = self._validated(X, y=y, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = np.bincount(codes) if self.priors is None else in_memory(self.priors, float)
        if weights.shape != self.classes_.shape or not ((weights > 0) & (weights < np.inf)).all():
            raise InputError(f"priors needs {len(self.classes_)} positive numbers, one a class.")
        self.priors_, Y = weights / weights.sum(), self._folded(X)
        seen = (codes == np.arange(len(weights))[:, None]) @ ~np.isnan(Y.reshape(len(Y), -1))
        if not seen.all():  # its density would be of fewer cells than the other classes' are
            code, cell = np.argwhere(~seen)[0]
            place = Axes.plain(Y.shape[1:]).spell_cell(cell)
            raise InputError(f"No sample of class {self.classes_[code]} has {place}.")
        tuned, shrinkage, best = self.shrinkage == "auto", self.shrinkage, None
        if tuned or self.calibrate:
            tried = [(self._held_out(Y, codes, w), w) for w in (_WEIGHTS if tuned else [shrinkage])]
            usable = [(found, weight) for found, weight in tried if found is not None]
            if usable:
                best, shrinkage = min(usable, key=lambda pair: pair[0].loss)
            elif tuned:
                shrinkage = _UNTUNED
        estimates = self._fit_classes(Y, codes, shrinkage, TOLERANCE)
        self.shrinkage_ = shrinkage
        self.temperature_ = best.temperature if self.calibrate and best is not None else 1.0
        self._estimates = [estimate.without_samples() for estimate in estimates]
        self._publish()
        return self

    def _held_out(self, Y: Array, codes: Array, shrinkage: Any) -> _Calibration | None:
        """None if the samples are too few to fit without some of them."""
        counts = np.bincount(codes)
        if len(counts) < 2 or counts.min() < 3:
            return None
        folds, densities = np.empty(len(Y), int), np.empty((len(Y), len(counts)))
        folds[np.argsort(codes, kind="stable")] = np.arange(len(Y)) % _FOLDS
        for out in (folds == fold for fold in range(_FOLDS)):
            try:
                estimates = self._fit_classes(Y[~out], codes[~out], shrinkage, _FOLD_TOLERANCE)
            except (MLEError, InputError):  # the fit to all the samples reports a real fault
                return None
            unknown = sum(np.isnan(e.coefficients).sum(axis=0) for e in estimates)
            held = np.where(np.reshape(unknown, Y.shape[1:]), np.nan, Y[out])
            densities[out] = self._densities(estimates, held)
        return _calibrated(densities + np.log(self.priors_), codes, self.priors_)

    def _fit_classes(self, Y: Array, codes: Array, shrinkage: Any, tol: float) -> list[Estimate]:
        raise NotImplementedError

    def _densities(self, estimates: list[Estimate], Y: Array) -> Array:
        raise NotImplementedError

    def _publish(self) -> None:
        raise NotImplementedError

    def predict_log_proba(self, X: Any) -> Array:
        Y = self._new(X)
        densities = self._densities(self._estimates, Y)
        return log_softmax((densities + np.log(self.priors_)) / self.temperature_, axis=1)

    def predict_proba(self, X: Any) -> Array:
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Any) -> Array:
        """The log odds of the second of two classes; otherwise each class's log probability."""
        scores = self.predict_log_proba(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> Array:
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]


class KroneckerLDA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Discriminant):
    """Linear discriminant analysis: a mean for each class, and one Kronecker covariance.

    For a normal law, `X @ coef_.T + intercept_` on flat samples gives the log odds: of the second
    of two classes, or of each class up to a constant. `transform` gives Fisher's discriminants.
    """

    def _fit_classes(self, Y: Array, codes: Array, shrinkage: Any, tol: float) -> list[Estimate]:
        return [self._fit(Y, Groups(codes), shrinkage=shrinkage, tol=tol)]

    def _densities(self, estimates: list[Estimate], Y: Array) -> Array:
        return np.column_stack([estimates[0].logpdf(Y, at=k) for k in range(len(self.classes_))])

    def _publish(self) -> None:
        (fit,) = self._estimates
        self.estimate_, self.means_ = fit, fit.mean
        white = _whitened(fit, fit.mean, at=0)
        self._centre = self.priors_ @ white
        white -= self._centre
        self._n_features_out = min(len(white) - 1, white.shape[1])
        spread = np.sqrt(self.priors_)[:, None] * white
        directions = scipy.linalg.svd(spread, full_matrices=False)[2][: self._n_features_out].T
        self._directions = directions * np.where(white[-1] @ directions < 0, -1, 1)
        for stale in ("coef_", "intercept_"):
            self.__dict__.pop(stale, None)
        if fit.df == inf:  # under the matrix t the boundaries are not linear
            back = [a.T for a in Density.of(fit.roots, fit.scale).whiteners]
            slopes = unfold.each_along(back, white.reshape(fit.mean.shape)).reshape(white.shape)
            levels = -slopes @ (self.priors_ @ fit.coefficients) - unfold.row_squares(white) / 2
            table = np.column_stack([slopes, levels + np.log(self.priors_)]) / self.temperature_
            table = np.diff(table, axis=0) if len(table) == 2 else table
            self.coef_, self.intercept_ = table[:, :-1], table[:, -1]

    def transform(self, X: Any) -> Array:
        """One column fewer than there are classes, each of variance 1 within a class."""
        Y = self._new(X)
        if np.isnan(Y).any():  # fill the gaps as for the likeliest class
            Y = self.estimate_.impute(Y, at=self.predict_log_proba(X).argmax(axis=1)).values
        return (_whitened(self.estimate_, Y, at=0) - self._centre) @ self._directions


class KroneckerQDA(_Discriminant):
    """Quadratic discriminant analysis: a mean and a Kronecker covariance for each class."""

    def _fit_classes(self, Y: Array, codes: Array, shrinkage: Any, tol: float) -> list[Estimate]:
        estimates = []
        for code, label in enumerate(self.classes_):
            try:
                estimates.append(self._fit(Y[codes == code], "free", shrinkage=shrinkage, tol=tol))
            except MLEError as error:
                error.add_note(f"This is the fit to class {label}.")
                raise
        return estimates

    def _densities(self, estimates: list[Estimate], Y: Array) -> Array:
        return np.column_stack([estimate.logpdf(Y) for estimate in estimates])

    def _publish(self) -> None:
        self.estimates_ = self._estimates
        self.means_ = np.array([estimate.mean for estimate in self._estimates])
