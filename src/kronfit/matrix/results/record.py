"""The numbers that a fit keeps. Intervals, the summary and the saved state are made from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf, log, nan, prod

from kronfit.arrays import Array
from kronfit.matrix.general.parametric import FactorParameter, ParametricFactor
from kronfit.matrix.general.structures import parameter_count
from kronfit.matrix.results.fitted_samples import FittedSamples
from kronfit.matrix.samples.chunked import Axes
from kronfit.matrix.theory.verdict import Verdict


@dataclass(frozen=True, eq=False, repr=False)
class EstimateRecord:
    axes: Axes
    n: int
    verdict: Verdict
    loglik: float
    #: Lower Cholesky factors of `factors`, and the multiplier of the scale matrix. On an axis of
    #: reduced rank the root has a column for each level that is `kept`, and is triangular in those.
    roots: tuple[Array, ...]
    scale: float
    structure: tuple[str, ...]
    #: "zero", "free", "constant", "additive", "groups" or "regression", with one flat row for each
    #: term. A coefficient that the observed entries do not determine is NaN.
    mean_model: str
    coefficients: Array
    terms: Array | None
    mean_parameters: int
    #: The log-likelihood and the whitened residual after each iteration.
    trace: Array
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
    #: These are by axis, counted from 0, and hold only the axes to which they apply.
    kept: Mapping[int, Array] = field(default_factory=dict)
    factor_parameters: Mapping[int, tuple[FactorParameter, ...]] = field(default_factory=dict)
    penalties: Mapping[int, float] = field(default_factory=dict)
    edges: Mapping[int, Array] = field(default_factory=dict)
    #: For a robust fit: every sample's distance and p-value, and the samples' labels.
    screening: Array | None = None
    sample_labels: Array | None = None
    #: The kind of standard errors: "sandwich", "model" or "none".
    errors: str = "model"
    #: False for estimates saved before errors and BIC allowed for the lengths of the other axes.
    corrected: bool = True
    #: Figures that take a pass over the samples or need the `kernels`. Each is worked out when it
    #: is first needed. A saved estimate has them all, and neither the samples nor the kernels.
    figures: dict[str, Array] = field(default_factory=dict)
    fitted: FittedSamples | None = None
    kernels: Mapping[int, ParametricFactor] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.axes.shape

    @property
    def rank(self) -> tuple[int, ...]:
        return tuple(root.shape[1] for root in self.roots)

    @property
    def square_roots(self) -> list[Array]:
        """The Cholesky factors on the levels that are kept."""
        return [root[self.kept.get(k, slice(None))] for k, root in enumerate(self.roots)]

    @property
    def names(self) -> tuple[str, ...]:
        return self.axes.names

    @property
    def labels(self) -> tuple[Array | None, ...]:
        return self.axes.labels

    @property
    def steps(self) -> tuple[str | None, ...]:
        """For each axis read as times, the lag that counts as 1, such as "6 hours"."""
        lags = self.axes.lags
        return tuple(lags[k].step if k in lags else None for k in range(len(self.shape)))

    @property
    def rho(self) -> tuple[float, ...]:
        own = (self.factor_parameters.get(k, ()) for k in range(len(self.shape)))
        return tuple(next((p.value for p in axis if p.name == "rho"), nan) for axis in own)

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
    def entries(self) -> int:
        """The number that the likelihood is of."""
        return self.n * prod(self.rank) - self.n_missing

    @property
    def residual_df(self) -> float:
        """The residual degrees of freedom of one cell, per share of it that is observed."""
        return self.n * (1 - self.mean_parameters / self.entries)

    @property
    def parameter_counts(self) -> list[int]:
        """Of each factor."""
        return [
            len(self.factor_parameters[k]) if k in self.factor_parameters else parameter_count(s, m)
            for k, (s, m) in enumerate(zip(self.structure, self.rank, strict=True))
        ]

    @property
    def n_parameters(self) -> int:
        return self.mean_parameters + sum(self.parameter_counts) + 1 + self.df_estimated

    @property
    def aic(self) -> float:
        """NaN for a penalised fit, whose parameters cannot be counted, and for a robust one."""
        if self.verdict is Verdict.PENALISED or self.screening is not None:
            return nan
        return 2 * self.n_parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        """Each parameter costs the log of the number of observations that inform it (Pauler 1998).

        A free factor sees every vector along its axis, and a kernel and the scale every entry.
        """
        if not self.corrected:
            return self.aic + (log(self.n) - 2) * self.n_parameters
        cells = max(self.mean_parameters, 1) if self.terms is None else prod(self.rank)
        parts = [(self.mean_parameters, cells), (1, 1), (self.df_estimated, prod(self.rank))]
        for k, count in enumerate(self.parameter_counts):
            few = k in self.factor_parameters and self.structure[k] != "toeplitz"
            parts.append((count, 1 if few else self.rank[k]))
        return self.aic + sum(count * (log(self.entries / share) - 2) for count, share in parts)
