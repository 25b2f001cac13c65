"""An estimate from the end of a fit."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, inf, nan, prod

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul
from kronfit.matrix.existence.span import Span
from kronfit.matrix.general.ascent import Ascent
from kronfit.matrix.general.fitting import Problem, nearly_dependent
from kronfit.matrix.general.parametric import ParametricFactor
from kronfit.matrix.results.estimate import Estimate
from kronfit.matrix.results.fitted_samples import FittedSamples
from kronfit.matrix.samples.chunked import Samples
from kronfit.matrix.theory.verdict import Verdict


class Assembly:
    """`data` is what was fitted: the `samples` themselves, or their part within a `span`."""

    def __init__(self, data: Problem, samples: Samples, span: Span | None) -> None:
        self.data, self.samples, self.span = data, samples, span

    def normal(
        self, verdict: Verdict, roots: Sequence[Array], trace: Array, coefficients: Array
    ) -> Estimate:
        """The estimate with these Cholesky factors, each rescaled to a mean variance of 1."""
        design, axes, notes = self.data.design, self.data.samples.axes, []
        for k, root in enumerate(roots):
            small = root.diagonal().min() < 1e-4 * unfold.norm(root) / len(root) ** 0.5
            if small and len(levels := nearly_dependent(root, 1e11)):
                notes.append(
                    f"There is very nearly a linear dependence among {axes.spell(k, levels)}."
                )
        if (span := self.span) is not None:
            roots = list(map(matmul, span.loadings, roots))
            coefficients = self._widened(coefficients) + span.offsets
        sizes = [unfold.norm(root) / len(root) ** 0.5 for root in roots]
        terms, undetermined = self._terms(coefficients)
        if undetermined:
            notes.append(
                f"The mean is NaN in {np.isnan(terms).any(axis=0).sum():,} of the cells, where "
                "too few entries are observed to determine it."
            )
        return Estimate(
            axes=self.samples.axes,
            n=self.samples.n,
            verdict=verdict,
            loglik=float(trace[-1, 0]),
            roots=tuple(root / size for root, size in zip(roots, sizes, strict=True)),
            scale=prod(sizes) ** 2,
            structure=self.data.structure,
            mean_model=design.kind,
            coefficients=terms,
            terms=design.terms,
            mean_parameters=design.parameter_count(axes.shape) - undetermined,
            trace=trace,
            inflation=(1.0,) * (len(roots) + 1),
            notes=tuple(notes),
            kept={} if span is None else span.kept,
            fitted=FittedSamples.of(self.samples, design, coefficients),
        )

    def general(self, verdict: Verdict, state: Ascent) -> Estimate:
        model, point, axes = state.model, state.point, self.samples.axes
        coefficients = model.coefficients + (0.0 if point.shift is None else point.shift)
        roots = [factor.root for factor in point.factors]
        fit = self.normal(verdict, roots, np.array(state.trace), coefficients)
        kernels = {
            k: f.undamped() for k, f in enumerate(point.factors) if isinstance(f, ParametricFactor)
        }
        notes = [
            f"The {own.name} of {axes.names[k]!r} is at its bound, so it has no standard error."
            for k, kernel in kernels.items()
            for own in kernel.estimates
            if own.held
        ]
        if (observed := self.data.observed) is not None:
            n_missing = int(self.data.samples.values.size - observed.counts.sum())
            shares = [*observed.shares]
            for k, levels in fit.kept.items():
                shares[k] = np.full((axes.shape[k],) * 2, observed.shares[k].mean())
                shares[k][np.ix_(levels, levels)] = observed.shares[k]
            fit = replace(fit, observed=tuple(shares), n_missing=n_missing)
            if model.df < inf:
                notes.append("With gaps, the log-likelihood of the matrix t is approximate.")
        return replace(
            fit,
            scale=exp(point.log_scale) * fit.scale,
            df=model.df,
            df_variance=state.df_variance,
            scale_slope=state.scale_slope,
            shrinkage=model.weight,
            kernels=kernels,
            factor_parameters={k: kernel.estimates for k, kernel in kernels.items()},
            notes=(*fit.notes, *notes),
        )

    def _widened(self, flat: Array) -> Array:
        """Flat arrays on the levels that were fitted, extended to all."""
        if self.span is None:
            return flat
        if not len(flat):
            return np.zeros((0, prod(self.samples.axes.shape)))
        cells = flat.reshape(-1, *self.data.samples.axes.shape)
        return unfold.each_along(self.span.loadings, cells).reshape(len(flat), -1)

    def _terms(self, coefficients: Array) -> tuple[Array, int]:
        """The coefficients of the user's terms, and how many on the basis are undetermined."""
        design, observed = self.data.design, self.data.observed
        if not design.rank:
            count = 1 if design.terms is None else len(design.terms)
            return np.zeros((count, coefficients.shape[1])), 0
        expand = np.eye(1) if design.expand is None else design.expand
        terms = coefficients.copy() if design.expand is None else matmul(expand, coefficients)
        if observed is None or observed.unseen is None:
            return terms, 0
        cells, projections = observed.unseen
        free = np.einsum("tr,crs,ts->tc", expand, projections, expand)
        unknown = np.zeros((len(terms), observed.counts.size))
        unknown[:, cells] = free > 1e-10 * unfold.row_squares(expand)[:, None]
        terms[self._widened(unknown) != 0] = nan
        return terms, round(float(np.einsum("crr->", projections)))
