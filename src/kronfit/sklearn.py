"""Scikit-learn estimators on the Kronecker MLE: a covariance, and two discriminant classifiers.

X is an array of shape (n, m1, m2, ...), or has one flat sample a row and `shape=` says how to
fold it, which lets transformers come earlier in a pipeline. NaN or a mask marks a missing entry.
"""

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax

from kronfit.arrays import Array
from kronfit.errors import InputError, MissingExtraError
from kronfit.linalg.masked import in_memory, masked_as_nan
from kronfit.matrix.api import mle
from kronfit.matrix.results.estimate import Estimate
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
        tags.input_tags.allow_nan = self.df is None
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

    def _fit(self, Y: Array, mean: Any = "free") -> Estimate:
        return mle(Y, mean=mean, structure=self.structure, shrinkage=self.shrinkage, df=self.df)


@dataclass(eq=False, repr=False, kw_only=True)
class KroneckerCovariance(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Base):
    """`kf.mle` as an estimator. `score` is the mean log density, and `transform` whitens."""

    assume_centered: bool = False

    def fit(self, X: Any, y: Any = None) -> Self:
        X = self._validated(X, ensure_min_samples=2 - bool(self.assume_centered))
        self.estimate_ = self._fit(self._folded(X), "zero" if self.assume_centered else "free")
        self.location_ = self.estimate_.mean.ravel()
        self._n_features_out = self.location_.size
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
        if np.isnan(Y).any():
            Y = self.estimate_.impute(Y).values
        return self.estimate_.whiten(Y).reshape(len(Y), -1)


@dataclass(eq=False, repr=False, kw_only=True)
class _Discriminant(ClassifierMixin, _Base):
    priors: Any = None

    def fit(self, X: Any, y: Any) -> Self:
        if np.ma.is_masked(y) or (isinstance(y, list) and any(k is np.ma.masked for k in y)):
            raise InputError("y has masked labels. Leave those samples out.")
        X, y = self._validated(X, y=y, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = np.bincount(codes) if self.priors is None else in_memory(self.priors, float)
        if weights.shape != self.classes_.shape or not ((weights > 0) & (weights < np.inf)).all():
            raise InputError(f"priors needs {len(self.classes_)} positive numbers, one a class.")
        self.priors_ = weights / weights.sum()
        self._fit_classes(self._folded(X), codes)
        return self

    def _fit_classes(self, Y: Array, codes: Array) -> None:
        raise NotImplementedError

    def _logpdf(self, Y: Array, code: int) -> Array:
        raise NotImplementedError

    def predict_log_proba(self, X: Any) -> Array:
        Y = self._new(X)
        densities = np.column_stack([self._logpdf(Y, code) for code in range(len(self.classes_))])
        return log_softmax(densities + np.log(self.priors_), axis=1)

    def predict_proba(self, X: Any) -> Array:
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Any) -> Array:
        """The log odds of the second of two classes; otherwise each class's log probability."""
        scores = self.predict_log_proba(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> Array:
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]


class KroneckerLDA(_Discriminant):
    """Linear discriminant analysis: a mean for each class, and one Kronecker covariance."""

    def _fit_classes(self, Y: Array, codes: Array) -> None:
        self.estimate_ = self._fit(Y, Groups(codes))
        self.means_ = self.estimate_.mean

    def _logpdf(self, Y: Array, code: int) -> Array:
        return self.estimate_.logpdf(Y, at=code)


class KroneckerQDA(_Discriminant):
    """Quadratic discriminant analysis: a mean and a Kronecker covariance for each class."""

    def _fit_classes(self, Y: Array, codes: Array) -> None:
        estimates = []
        for code, label in enumerate(self.classes_):
            try:
                estimates.append(self._fit(Y[codes == code]))
            except MLEError as error:
                error.add_note(f"This is the fit to class {label}.")
                raise
        self.estimates_ = estimates
        self.means_ = np.array([estimate.mean for estimate in estimates])

    def _logpdf(self, Y: Array, code: int) -> Array:
        return self.estimates_[code].logpdf(Y)
