"""Core shrinkage: between the sample covariance and the Kronecker MLE, by empirical Bayes.

After Hoff, McCormack and Zhang (2023), "Core shrinkage covariance estimation for matrix-variate
data".
"""

from dataclasses import dataclass
from math import log
from typing import Any

import numpy as np
import scipy.linalg
from scipy.optimize import minimize_scalar
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from scipy.special import betaln, expit

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.matrix.api import mle
from kronfit.matrix.general.likelihood import Density
from kronfit.matrix.results.estimate import Estimate
from kronfit.matrix.samples.means import design_for
from kronfit.matrix.samples.residuals import residuals_of
from kronfit.matrix.samples.source import read_samples


@dataclass(frozen=True, eq=False)
class CoreShrinkage:
    """The estimate (1 - weight) S + weight K, for the sample covariance S and its Kronecker MLE K.

    S is `spread.T @ spread`, and like K it has the divisor n. `spectrum` has the eigenvalues of S
    whitened by K; they are all 1 if S is separable.
    """

    weight: float
    kronecker: Estimate
    spectrum: Array
    sample_root: Array

    @property
    def covariance(self) -> LinearOperator:
        sample = aslinearoperator(self.sample_root.T) @ aslinearoperator(self.sample_root)
        return (1 - self.weight) * sample + self.weight * self.kronecker.covariance

    def dense(self) -> Array:
        size = self.sample_root.shape[1]
        require_memory(32 * size**2, "The full matrix", "Use the operator `covariance`.")
        sample = unfold.gram(self.sample_root, 1)
        return (1 - self.weight) * sample + self.weight * self.kronecker.covariance.dense()


def core_shrinkage(
    Y: Any, *, mean: Any = "free", dof: float | None = None, **columns: Any
) -> CoreShrinkage:
    """Shrink the sample covariance towards the Kronecker MLE, which must exist and be unique.

    `dof` is the degrees of freedom of the sample covariance: by default n less the mean's rank.
    """
    samples = read_samples(Y, **columns)
    design = design_for(mean, samples)
    if design.tied:
        raise InputError("Core shrinkage needs a mean that is zero, or free in each cell.")
    residuals = residuals_of(samples, design, "core shrinkage")
    count = residuals.count if dof is None else number("dof", dof, 0, np.inf)
    fit, size = mle(samples, mean=design), residuals.size
    sample_root = residuals.gathered(standard=False).reshape(-1, size) / samples.n**0.5
    if len(sample_root) > size:
        sample_root = scipy.linalg.qr(sample_root, mode="raw")[1]
    whitened = unfold.each_along(
        Density.of(fit.roots, fit.scale).whiteners, sample_root.reshape(-1, *fit.shape)
    )
    spectrum = np.zeros(size)
    spectrum[: len(sample_root)] = scipy.linalg.svdvals(whitened.reshape(-1, size)) ** 2
    return CoreShrinkage(_best_weight(spectrum, count), fit, spectrum, sample_root)


def _best_weight(spectrum: Array, n: float) -> float:
    """The weight at which an inverse Wishart prior about K makes the data most likely."""
    p = len(spectrum)

    def loss(odds: float) -> float:
        """Minus the log marginal likelihood, at odds = log(w / (1 - w)), less constants."""
        ratio = np.exp(-odds)
        nu = p + 1 + n / ratio
        gammas = -betaln((nu - np.arange(p)) / 2, n / 2).sum()
        return (nu + n) / 2 * np.log1p(ratio * spectrum).sum() - gammas - p * n / 2 * log(ratio)

    grid = np.linspace(-14, 10, 49)
    i = int(np.argmin([loss(x) for x in grid]))
    if i == len(grid) - 1:
        return 1.0
    bounds = (grid[i] - 0.5, grid[i] + 0.5)
    return float(expit(minimize_scalar(loss, bounds=bounds).x))
