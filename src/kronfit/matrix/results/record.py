"""The numbers that a fit keeps. Intervals, the summary and the saved state are made from them."""

from dataclasses import dataclass
from math import inf, log, nan

from kronfit.arrays import Array
from kronfit.matrix.general.factors import parameter_count
from kronfit.matrix.samples.chunked import Axes
from kronfit.matrix.theory.verdict import Verdict


@dataclass(frozen=True, eq=False, repr=False)
class EstimateRecord:
    axes: Axes
    n: int
    verdict: Verdict
    loglik: float
    #: Lower Cholesky factors of `factors`, and the multiplier of the scale matrix.
    roots: tuple[Array, ...]
    scale: float
    structure: tuple[str, ...]
    #: "zero", "free", "constant", "groups" or "regression", with one flat row for each term.
    mean_model: str
    coefficients: Array
    terms: Array | None
    mean_parameters: int
    #: The log-likelihood and the whitened residual after each iteration.
    trace: Array
    rho: tuple[float, ...]
    inflation: tuple[float, ...]
    df: float = inf
    df_estimated: bool = False
    df_variance: float = 0.0
    scale_slope: float = 0.0
    shrinkage: float = 0.0
    #: Each weight that cross-validation tried, and its held-out log-likelihood.
    cv: Array | None = None
    dimension: int | None = None
    n_missing: int = 0
    observed: tuple[Array, ...] | None = None
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.axes.shape

    @property
    def names(self) -> tuple[str, ...]:
        return self.axes.names

    @property
    def labels(self) -> tuple[Array | None, ...]:
        return self.axes.labels

    @property
    def steps(self) -> tuple[str | None, ...]:
        """For each ar1 axis, the lag at which the correlation is rho, such as "6 hours"."""
        lags = self.axes.lags
        return tuple(lags[k].step if k in lags else None for k in range(len(self.shape)))

    @property
    def residual(self) -> float:
        """How far the whitened covariances are from what they are at a maximum."""
        return float(self.trace[-1, 1])

    @property
    def variance(self) -> float:
        if self.df == inf:
            return self.scale
        return self.scale * self.df / (self.df - 2) if self.df > 2 else inf

    @property
    def n_parameters(self) -> int:
        factors = sum(map(parameter_count, self.structure, self.shape))
        return self.mean_parameters + factors + 1 + self.df_estimated

    @property
    def aic(self) -> float:
        """NaN for a penalised fit, whose parameters cannot be counted."""
        return nan if self.shrinkage else 2 * self.n_parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        return self.aic + (log(self.n) - 2) * self.n_parameters
