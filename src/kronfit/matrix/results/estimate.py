"""A fitted Kronecker covariance, and what can be done with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kronfit.arguments import number, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul
from kronfit.linalg.kronecker import Kronecker
from kronfit.linalg.masked import in_memory
from kronfit.matrix.existence.span import restricted
from kronfit.matrix.general import missing
from kronfit.matrix.general.likelihood import Density
from kronfit.matrix.general.robust import OUTLIER_LEVEL
from kronfit.matrix.results.figures import every_figure, figure
from kronfit.matrix.results.record import EstimateRecord
from kronfit.matrix.samples.chunked import Axes, Samples, numeric
from kronfit.matrix.samples.means import covariate_rows
from kronfit.matrix.samples.residuals import check_magnitudes
from kronfit.matrix.samples.source import read_samples
from kronfit.text import plain

if TYPE_CHECKING:
    import pandas as pd


class Imputation(NamedTuple):
    """The samples with conditional means in their gaps, and the variances: 0 where observed."""

    values: Any
    variances: Any


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(EstimateRecord):
    """Cov(Y[i].ravel()) = variance * kron(*factors), where each factor has mean diagonal 1.

    The methods that take samples also take `at=`, the groups or covariates of those samples if
    the mean has any, and `sample=` and `value=` for a long table.
    """

    @cached_property
    def factors(self) -> tuple[Any, ...]:
        matrices = tuple(unfold.gram(np.ascontiguousarray(root), 0) for root in self.roots)
        if self.axes.container is None:
            return matrices
        from kronfit.matrix.samples.labelled import square

        return tuple(square(self.axes, k, matrix) for k, matrix in enumerate(matrices))

    @cached_property
    def mean(self) -> Any:
        """The mean of a sample; for groups or a regression, one such array for each of `terms`."""
        return self._like_mean(self.coefficients)

    @cached_property
    def mean_se(self) -> Any:
        """The standard error of each entry of `mean`."""
        if not self.corrected:
            raise InputError("This estimate was saved without errors for its mean. Fit it again.")
        variances = np.where(np.isnan(self.coefficients), np.nan, figure(self, "mean"))
        return self._like_mean(np.sqrt(variances))

    @cached_property
    def covariance(self) -> Kronecker:
        if self.variance == inf:
            raise InputError(f"With df = {self.df:.3g} there is no covariance. Use `scale`.")
        factors = dict(zip(self.names, map(np.asarray, self.factors), strict=True))
        pairs = zip(self.names, self.labels, strict=True)
        labels = {name: list(x) for name, x in pairs if x is not None and len({*x}) == len(x)}
        return Kronecker(factors, self.variance, labels)

    @cached_property
    def params(self) -> "pd.DataFrame":
        return self.intervals()

    def intervals(self, level: float = 0.95) -> "pd.DataFrame":
        """The overall variance, each level's relative variance, the kernels' parameters and df."""
        from kronfit.matrix.results.intervals import parameters

        return parameters(self, level)

    def correlations(
        self, axis: int | str, level: float = 0.95, *, partial: bool = False
    ) -> "pd.DataFrame":
        """One row for each pair of levels: first, second, estimate, se, lower, upper.

        A `partial` correlation is that of two levels given all the others.
        """
        from kronfit.matrix.results.intervals import correlations

        return correlations(self, self.axes.find(axis), level, partial)

    def graph(self, axis: int | str) -> "pd.DataFrame":
        """For a sparse axis, one row for each edge: first, second, partial_correlation."""
        from kronfit.matrix.results.intervals import graph

        return graph(self, self.axes.find(axis))

    def contrast(
        self,
        weights: Mapping[Any, float] | None = None,
        level: float = 0.95,
        *,
        simulations: int = 999,
        rng: Seed = 0,
    ) -> "pd.DataFrame":
        """A weighted sum of the mean's `terms`, or a free mean itself, with a row for each cell.

        `lower`, `upper` and `pvalue` are for one cell, and `p_adjusted` allows for all of them.
        """
        from kronfit.matrix.results.contrast import contrast

        return contrast(self, weights, level, simulations, rng)

    def outliers(self, level: float = OUTLIER_LEVEL) -> "pd.DataFrame":
        """For a robust fit, a row for each sample: distance, pvalue, and whether below `level`."""
        import pandas as pd

        if self.screening is None:
            raise InputError("Outliers hide each other in an ordinary fit. Fit with robust=True.")
        table = pd.DataFrame(self.screening, self.sample_labels, ["distance", "pvalue"])
        flagged = table["pvalue"] < number("level", level, 0, 1)
        return table.assign(outlier=flagged).rename_axis("sample")

    def contributions(self, Y: Any, **how: Any) -> Any:
        """Each cell's share of its sample's squared distance: its Shapley value. A gap has 0."""
        samples, residuals, _ = self._residuals(Y, **how)
        kept, shares = self._kept(residuals), np.zeros((samples.n, *self.shape))
        seen, z = ~np.isnan(kept), self._normal.terms(kept).whitened
        gradient = unfold.each_along([a.T for a in self._normal.whiteners], z)
        levels = (self.kept.get(k, np.arange(m)) for k, m in enumerate(self.shape))
        shares[np.ix_(np.arange(samples.n), *levels)] = gradient * (kept * seen).reshape(z.shape)
        return self._per_cell(samples, shares)

    def sample(self, n: int = 1, *, at: Any = None, rng: Seed = 0) -> Any:
        """n draws from the fitted law."""
        n, generator = whole_number("n", n), generator_from(rng)
        require_memory(32 * n * prod(self.shape), f"Drawing {n:,} samples", "Draw fewer at a time.")
        z = generator.standard_normal((n, *self.rank))
        if self.df < inf:  # the row precision is Wishart, drawn by Bartlett's factor
            m = self.rank[0]
            factor = np.tril(generator.standard_normal((n, m, m)), -1)
            squares = generator.chisquare(self.df + m - 1 - np.arange(m), (n, m))
            factor[:, np.arange(m), np.arange(m)] = np.sqrt(squares)
            z = np.linalg.solve(factor.mT, z) * self.df**0.5
        draws = unfold.each_along(self.roots, z).reshape(n, -1) * self.scale**0.5
        draws += self._means(n, at)
        return self._labelled(draws.reshape(n, *self.shape), ("sample", np.arange(n)))

    def whiten(self, Y: Any, **how: Any) -> Any:
        """The residuals times the inverse Cholesky factor of each axis, at variance 1."""
        samples, residuals, _ = self._residuals(Y, **how)
        if np.isnan(residuals := self._kept(residuals)).any():
            raise InputError("Y has missing entries. Fill them first, as with `impute`.")
        return self._per_cell(samples, self._normal.terms(residuals).whitened, self.kept)

    def mahalanobis(self, Y: Any, **how: Any) -> Any:
        """Each sample's distance from its mean (not squared), over the entries that it has."""
        samples, residuals, _ = self._residuals(Y, **how)
        z = self._normal.terms(self._kept(residuals)).whitened.reshape(samples.n, -1)
        return self._per_sample(samples, np.sqrt(unfold.row_squares(z)))

    def logpdf(self, Y: Any, **how: Any) -> Any:
        """Each sample's log density, over the entries that it has."""
        samples, residuals, _ = self._residuals(Y, **how)
        law = Density.of(self.square_roots, self.scale, self.df)
        return self._per_sample(samples, law.terms(self._kept(residuals)).logpdf)

    def impute(self, Y: Any, **how: Any) -> Imputation:
        """The conditional means and variances of the missing entries, given the estimate."""
        if self.df < inf or self.kept:
            raise InputError("Missing entries can be imputed under a normal law of full rank only.")
        samples, residuals, means = self._residuals(Y, **how)
        given = samples.values.reshape(residuals.shape)
        _, variances, _ = missing.complete(residuals, self._normal.whiteners)
        values = np.where(np.isnan(given), residuals + means, given)
        variances = np.where(np.isnan(values), np.nan, variances * np.isnan(given))
        return Imputation(self._per_cell(samples, values), self._per_cell(samples, variances))

    def summary(self) -> str:
        from kronfit.matrix.results.summary import summary

        return summary(self, self.params)

    @staticmethod
    def comparison(names: Sequence[Any], fits: Sequence[Any]) -> "pd.DataFrame":
        """What `kf.compare` gives for estimates."""
        from kronfit.matrix.results.comparison import comparison

        return comparison(names, fits)

    def without_samples(self) -> "Estimate":
        """The estimate with all its standard errors worked out, and no hold on the samples."""
        return replace(self, figures=every_figure(self), fitted=None)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out samples that were too many to copy."""
        return vars(self.without_samples() if self.fitted and self.fitted.borrowed else self)

    def __repr__(self) -> str:
        shape = " x ".join(map(str, self.shape))
        return f"<Estimate {shape}, n = {self.n}, {self.verdict}, loglik {self.loglik:.6g}>"

    def to_dict(self) -> dict[str, Any]:
        """The results as JSON values; what is infinite or unknown is None."""
        names = "n", "loglik", "aic", "bic", "n_parameters", "variance", "scale", "df", "shrinkage"
        counts = "dimension", "n_missing", "residual", "mean_model", "errors"
        lists = "shape", "rank", "names", "structure", "notes", "labels", "steps", "terms"
        shape = self.shape if self.terms is None else (-1, *self.shape)
        return {
            "verdict": str(self.verdict),
            **{name: plain(getattr(self, name)) for name in (*names, *counts, *lists)},
            "mean": plain(self.coefficients.reshape(shape)),
            "factors": [np.asarray(factor).tolist() for factor in self.factors],
            "params": plain(self.params.to_dict("records")),
        }

    def save(self, path: str | PathLike[str]) -> None:
        from kronfit.io.archive import save

        save(self, path)

    def plot(self, kind: str | None = None, **options: Any) -> Any:
        """Heat maps of the factors or, with "thresholds", the chart of sample sizes."""
        from kronfit.plots import plot

        return plot(self, kind, **options)

    @cached_property
    def _normal(self) -> Density:
        """The normal law with the fitted covariance, or the scale matrix if there is none."""
        return Density.of(self.square_roots, self.variance if self.variance < inf else self.scale)

    def _kept(self, residuals: Array) -> Array:
        """Flat residuals, on the levels that the likelihood is of."""
        cells = residuals.reshape(-1, *self.shape)
        return restricted(cells, self.kept).reshape(len(cells), -1)

    def _like_mean(self, flat: Array) -> Any:
        if self.terms is None:
            return self._labelled(flat.reshape(self.shape))
        lead = "group" if self.mean_model == "groups" else "term"
        return self._labelled(flat.reshape(-1, *self.shape), (lead, self.terms))

    def _means(self, n: int, at: Any) -> Array:
        """The flat mean of each of n samples, or the one that they share."""
        if self.terms is None:
            if at is not None:
                raise InputError("This mean has no groups or covariates, so leave out `at`.")
            return self.coefficients
        if at is None:
            raise InputError(f"The mean depends on the {self.mean_model}: give them as `at=`.")
        if self.mean_model == "groups":
            from kronfit.matrix.samples.labelled import coded_groups, positions_in

            codes, groups = coded_groups(at, "`at`")
            places = positions_in(self.terms, groups, "The groups", self.axes.in_utc)
            means = self.coefficients[places[codes]]
        else:
            names = [str(term) for term in self.terms]
            intercept = names[0] == "(Intercept)"
            if {*names[intercept:]} <= {*getattr(at, "columns", ())}:
                at = np.column_stack([at[name] for name in names[intercept:]])
            X = covariate_rows(np.atleast_1d(in_memory(numeric(at, "The covariates"))))
            if X.shape[1] + intercept != len(names):
                raise InputError(f"`at` needs one column for each of {names[intercept:]}.")
            means = matmul(
                np.column_stack([np.ones((len(X), int(intercept))), X]), self.coefficients
            )
        if len(means) not in (1, n):
            raise InputError(f"`at` describes {len(means)} samples, and there are {n}.")
        return means

    def _residuals(
        self, Y: Any, at: Any = None, sample: str | None = None, value: str | None = None
    ) -> tuple[Samples, Array, Array]:
        named = self.axes.container is not None and (hasattr(Y, "dims") or value is not None)
        if value is not None and not named:
            raise InputError("This fit has no labels to match a table by. Pass an array.")
        samples = read_samples(Y, sample, self.names if named else None, value)
        require_memory(48 * samples.values.size, "The result", "Pass the samples in parts.")
        check_magnitudes(samples)
        if named:
            from kronfit.matrix.samples.labelled import aligned

            samples = aligned(samples, self.axes)
        if samples.axes.shape != self.shape:
            raise InputError(f"The fit is for samples of {self.shape}; got {samples.axes.shape}.")
        if named and self.terms is not None and samples.column is not None:
            if self.mean_model == "groups" and isinstance(at, str):
                at = samples.column(at)
            elif self.mean_model == "regression" and at is None:
                at = np.column_stack([samples.column(t) for t in self.terms if t != "(Intercept)"])
        samples = Samples(in_memory(samples.values, float), samples.axes, index=samples.index)
        means = self._means(samples.n, at)
        return samples, samples.values.reshape(samples.n, -1) - means, means

    def _labelled(
        self, values: Array, lead: tuple[str, Array] | None = None, axes: Axes | None = None
    ) -> Any:
        if self.axes.container is None:
            return values
        from kronfit.matrix.samples.labelled import cells

        return cells(axes or self.axes, values, lead)

    def _per_cell(
        self, samples: Samples, values: Array, kept: Mapping[int, Array] | None = None
    ) -> Any:
        axes = self.axes.take(kept or {})
        values = values.reshape(-1, *axes.shape)
        return values if samples.index is None else self._labelled(values, samples.index, axes)

    def _per_sample(self, samples: Samples, values: Array) -> Any:
        if samples.index is None:
            return values
        import pandas as pd

        return pd.Series(values, pd.Index(samples.index[1], name=samples.index[0]))
