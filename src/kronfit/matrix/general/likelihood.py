"""The log density of samples under the tensor normal and matrix t laws, and its derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, log, pi, prod
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.linalg import unfold
from kronfit.linalg.blas import along
from kronfit.linalg.masked import in_memory
from kronfit.linalg.symmetric import cholesky_or_none
from kronfit.matrix.existence.witness import dependence, stacked, triangle
from kronfit.matrix.general import missing
from kronfit.matrix.samples.chunked import Sums, numeric
from kronfit.matrix.samples.means import MeanDesign, design_for
from kronfit.matrix.samples.residuals import check_magnitudes, residuals_of
from kronfit.matrix.samples.source import read_samples


class DensityTerms(NamedTuple):
    """For each sample its log density; and `gradient`, that of its negative in `whitened`.

    `scatters` is what missing entries add to the products of the two along each axis.
    """

    logpdf: Array
    whitened: Array
    gradient: Array
    scatters: list[Array] | None


@dataclass(frozen=True)
class Density:
    """A zero-mean law whose scale matrix has the inverse Cholesky factor kron(*whiteners).

    With finite `df` it is the matrix t of Gupta and Nagar (1999), whose density is proportional to
    det(I + Z Z' / df) ** -((df + m1 + m2 - 1) / 2) for a whitened sample Z.
    """

    whiteners: Sequence[Array]
    df: float = inf

    @classmethod
    def of(cls, roots: Sequence[Array], scale: float, df: float = inf) -> "Density":
        first, *others = (unfold.lower_inverse(root) for root in roots)
        return cls([first / scale**0.5, *others], df)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(a) for a in self.whiteners)

    @property
    def logdet(self) -> float:
        return -2 * prod(self.shape) * sum(np.log(a.diagonal()).mean() for a in self.whiteners)

    def terms(self, residuals: Array) -> DensityTerms:
        """For flat residuals, whose missing entries are filled in place."""
        size = residuals.shape[1]
        constant, scatters = np.full(len(residuals), self.logdet), None
        if (gaps := np.isnan(residuals).sum(axis=1)).any():
            if self.df < inf:
                return self._t_with_gaps(residuals, gaps > 0)
            logdets, _, scatters = missing.complete(residuals, self.whiteners)
            constant += logdets
        z = unfold.each_along(self.whiteners, residuals.reshape(-1, *self.shape))
        if self.df < inf:
            logpdf, gradient = _matrix_t(z, self.df)
            return DensityTerms(logpdf - constant / 2, z, gradient, None)
        squares = unfold.row_squares(z.reshape(-1, size))
        return DensityTerms(-((size - gaps) * log(2 * pi) + constant + squares) / 2, z, z, scatters)

    def _t_with_gaps(self, residuals: Array, touched: Array) -> DensityTerms:
        """For samples with gaps the log density has no closed form, and this approximates it."""
        part = residuals[touched]
        bounds, weighted, scatters = missing.complete_t(part, self.whiteners, self.df)
        residuals[touched] = part
        logpdf, z, gradient, _ = self.terms(residuals)
        logpdf[touched] = bounds + _t_constant(self.shape, self.df) - self.logdet / 2
        gradient[touched] = weighted
        return DensityTerms(logpdf, z, gradient, scatters)

    def filled(self, residuals: Array, rng: np.random.Generator) -> Array:
        """Flat residuals with a draw in each gap from its normal law given the rest.

        Each sample's draw has that sample's own scale, so that heavy tails stay heavy.
        """
        gaps, residuals = np.isnan(residuals), residuals.copy()
        if not gaps.any():
            return residuals
        z = Density(self.whiteners).terms(residuals).whitened.reshape(gaps.shape)
        scales = np.sqrt((unfold.row_squares(z) + 1) / ((~gaps).sum(axis=1) + 1))
        roots = [unfold.lower_inverse(a) for a in self.whiteners]
        draws = unfold.each_along(roots, rng.standard_normal((len(z), *self.shape)))
        draws = draws.reshape(gaps.shape)
        expected = np.where(gaps, np.nan, draws)
        missing.complete(expected, self.whiteners)
        return residuals + scales[:, None] * (draws - expected)


def _t_constant(shape: Sequence[int], df: float) -> float:
    short, long = sorted(shape)
    power, steps = df + long + short - 1, np.arange(short)
    constant = (gammaln((power - steps) / 2) - gammaln((power - long - steps) / 2)).sum()
    return constant - long * short / 2 * log(pi * df)


def _matrix_t(z: Array, df: float) -> tuple[Array, Array]:
    if z.shape[1] < z.shape[2]:
        logpdf, gradient = _matrix_t(z.mT, df)
        return logpdf, np.ascontiguousarray(gradient.mT)
    n, long, short = z.shape
    power = df + long + short - 1
    # A QR factorisation of [Z; I] stays accurate where a gross outlier would ruin I + Z'Z.
    identity = np.broadcast_to(np.eye(short), (n, short, short))
    q, r = np.linalg.qr(np.concatenate([z / df**0.5, identity], axis=1))
    logpdf = _t_constant(z.shape[1:], df) - power * np.log(np.abs(r.diagonal(0, 1, 2))).sum(axis=1)
    return logpdf, q[:, :long] @ q[:, long:].mT * (power / df**0.5)


def checked_roots(factors: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    if not isinstance(factors, Sequence) or len(factors) != len(shape):
        raise InputError(f"Give a list of {len(shape)} factors, one for each axis.")
    roots: list[Array | None] = []
    for k, (factor, m) in enumerate(zip(factors, shape, strict=True), 1):
        if factor is None:
            roots.append(None)
            continue
        matrix = in_memory(numeric(factor, f"Factor {k}"), float)
        if matrix.shape != (m, m) or not np.isfinite(matrix).all():
            raise InputError(f"Factor {k} must be a finite {m} x {m} matrix.")
        roots.append(cholesky_or_none(matrix))
        sizes = np.sqrt(np.abs(matrix.diagonal()))
        if roots[-1] is None or (np.abs(matrix - matrix.T) > 1e-8 * np.outer(sizes, sizes)).any():
            raise InputError(f"Factor {k} must be symmetric and positive definite.")
    return roots


def check_matrix_t(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise InputError(f"The matrix t is a law for matrices, and a sample has shape {shape}.")


def log_likelihood(
    Y: Any,
    factors: Sequence[Any],
    variance: float = 1.0,
    *,
    mean: Any = "free",
    df: float | None = None,
    **columns: Any,
) -> float:
    """The log-likelihood, with all constants, of Cov(Y[i].ravel()) = variance * kron(*factors).

    `mean` is an array that broadcasts against one sample or, for complete normal samples, "zero",
    "free", a `Regression` or a `Groups`, which is then at its maximum. NaN entries are integrated
    out. With `df` the law is the matrix t, and `variance` is its scale.
    """
    samples = read_samples(Y, **columns)
    shape = samples.axes.shape
    roots = checked_roots(factors, shape)
    if any(root is None for root in roots):
        raise InputError("A factor is None. To maximise over it, use profile_log_likelihood.")
    if df is not None:
        check_matrix_t(shape)
    freedom = inf if df is None or df == inf else number("df", df, 0, inf)
    law = Density.of(roots, number("variance", variance, 0, inf), freedom)
    check_magnitudes(samples)
    if isinstance(mean, str) and mean == "zero":
        mean = 0.0
    if isinstance(mean, str) or hasattr(mean, "design"):
        design = design_for(mean, samples)
        if design.tied or freedom < inf:
            raise InputError("For this model, give the mean as an array.")
        known = residuals_of(samples, design, "a mean that is not given as an array").coefficients
    else:
        design, given = MeanDesign("free", 1), in_memory(numeric(mean, "mean"), float)
        try:
            known = np.broadcast_to(given, shape).reshape(1, -1)
        except ValueError:
            raise InputError(f"mean has shape {given.shape}, and a sample has {shape}.") from None
        if not np.isfinite(known).all():
            raise InputError("mean must be finite.")

    def total(chunk: Array, start: int) -> Sums:
        return (law.terms(design.subtract(chunk, start, known)).logpdf.sum(),)

    return float(samples.add_up(total)[0])


def profile_log_likelihood(
    Y: Any, factors: Sequence[Any], *, mean: Any = "free", **columns: Any
) -> float:
    """The normal log-likelihood, maximised over the mean, the variance and the factor left None.

    It is infinite if the residuals are linearly dependent along that axis.
    """
    samples = read_samples(Y, **columns)
    shape, design = samples.axes.shape, design_for(mean, samples)
    roots = checked_roots(factors, shape)
    free = [k for k, root in enumerate(roots) if root is None]
    if len(free) != 1 or design.tied:
        raise InputError("Leave exactly one factor None, and use a mean that is free in each cell.")
    (k,) = free
    residuals = residuals_of(samples, design, "the profile log-likelihood")
    if not residuals.variances.any():
        return inf
    if k in residuals.kept and dependence(residuals, residuals.kept.index(k))[0] is not None:
        return inf
    roots[k] = np.eye(shape[k])
    law, entries = Density.of(roots, 1.0), samples.n * residuals.size
    coefficients = residuals.coefficients

    def whitened_triangle(chunk: Array, start: int) -> Sums:
        z = design.subtract(chunk, start, coefficients).reshape(-1, *shape)
        for j, whitener in enumerate(law.whiteners):
            z = z if j == k else along(whitener, z, j + 1)
        return triangle(z, k)

    (root,) = samples.add_up(whitened_triangle, combine=stacked)
    level = 2 * float(np.log(np.abs(root.diagonal())).mean()) - log(entries / shape[k])
    return -entries / 2 * (log(2 * pi) + 1 + level + law.logdet / residuals.size)
