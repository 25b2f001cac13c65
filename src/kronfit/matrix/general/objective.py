"""The objective for every model without a theory of its own: structured factors or means, missing
entries, the matrix t, and the penalty. Its score is that of the E step, by Fisher's identity."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import exp, inf, log, prod
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul
from kronfit.matrix.general.factors import IdentityFactor
from kronfit.matrix.general.likelihood import Density
from kronfit.matrix.general.observed import Unseen
from kronfit.matrix.samples.chunked import Samples, Sums
from kronfit.matrix.samples.means import MeanDesign
from kronfit.matrix.samples.residuals import tie


@dataclass(frozen=True)
class Iterate:
    """`shift` is the change in the coefficients of the mean, or None where those are exact."""

    factors: tuple[IdentityFactor, ...]
    log_scale: float
    shift: Array | None

    @cached_property
    def whiteners(self) -> list[Array]:
        first, *others = (factor.whitener for factor in self.factors)
        return [first * exp(-self.log_scale / 2), *others]

    @cached_property
    def blocks(self) -> list[slice]:
        """Where each factor, then the scale, then the mean, lies in a tangent vector."""
        sizes = [*(f.size for f in self.factors), 1, 0 if self.shift is None else self.shift.size]
        ends = np.cumsum([0, *sizes])
        return [slice(a, b) for a, b in pairwise(ends)]

    @cached_property
    def noise(self) -> float:
        """The relative rounding error of a whitened entry."""
        growth = prod(
            float((unfold.row_squares(f.root) * unfold.row_squares(f.whitener.T)).mean())
            for f in self.factors
        )
        return 2e-16 * growth**0.5

    def step_size(self, step: Array) -> float:
        parts = [step[block] for block in self.blocks]
        sizes = (f.step_size(part) for f, part in zip(self.factors, parts, strict=False))
        return max(*sizes, unfold.norm(parts[-2]), unfold.norm(parts[-1]))


class Value(NamedTuple):
    """`objective` is -2 log-likelihood per entry, with the penalty; `score` points downhill."""

    objective: float
    score: Array
    loglik: float
    covariances: list[Array]


@dataclass(frozen=True)
class GeneralModel:
    """`target` has each axis's variances in the diagonal matrix that `weight` shrinks to.

    `unseen` has the parts of the mean that no observed entry bears on.
    """

    samples: Samples
    design: MeanDesign
    coefficients: Array
    df: float = inf
    weight: float = 0.0
    target: Sequence[Array] = ()
    unseen: Unseen | None = None

    def at(self, point: Iterate) -> Value:
        samples, shape, law = (
            self.samples,
            self.samples.axes.shape,
            Density(point.whiteners, self.df),
        )
        loglik, gradient, *sums = samples.add_up(
            _sums, self.design, self.coefficients, point.shift, law
        )
        entries, data = samples.n * prod(shape), 1 - self.weight
        objective = -2 * data * loglik / entries
        covariances = [total * (data * len(total) / entries) for total in sums]
        if self.weight:
            halves = [a * np.sqrt(t) for a, t in zip(point.whiteners, self.target, strict=True)]
            parts = [matmul(half, half.T) for half in halves]
            level = self.weight * prod(part.trace() / len(part) for part in parts)
            objective += level + self.weight * point.log_scale
            for covariance, part in zip(covariances, parts, strict=True):
                covariance += part * (level * len(part) / part.trace())
        level = covariances[0].trace() / shape[0]
        score = self._tangent(point, covariances, level - 1, gradient * (data / samples.n))
        return Value(objective, score, float(loglik), covariances)

    def _tangent(
        self, point: Iterate, covariances: Sequence[Array], scale: float, gradient: Array
    ) -> Array:
        parts = [f.score(c) for f, c in zip(point.factors, covariances, strict=True)]
        parts.append(np.array([scale]))
        if point.shift is not None:
            parts.append(gradient.ravel() * (2 / point.shift.shape[1]) ** 0.5)
        return self.allowed(point, np.concatenate(parts))

    def allowed(self, point: Iterate, vector: Array) -> Array:
        """Project, in place, on the moves that a tied mean can make."""
        if self.design.tied:
            constants = [a.sum(axis=1) for a in point.whiteners]
            averages = [np.outer(c, c) / (c @ c) for c in constants]
            mean = vector[point.blocks[-1]].reshape(self.samples.axes.shape)
            mean[...] = self.design.project(mean, averages)
        return vector

    def pinned(self, point: Iterate, vector: Array) -> Array | float:
        """A curvature to add along the unseen parts of the mean, where the likelihood has none."""
        if self.unseen is None:
            return 0.0
        (cells, projections), shape = self.unseen, (-1, *self.samples.axes.shape)
        units = [a / np.sqrt(unfold.row_squares(a.T)) for a in point.whiteners]
        mean = unfold.each_along([a.T for a in units], vector[point.blocks[-1]].reshape(shape))
        mean = mean.reshape(len(mean), -1)
        part, result = np.zeros_like(mean), np.zeros_like(vector)
        part[:, cells] = np.einsum("crs,sc->rc", projections, mean[:, cells])
        result[point.blocks[-1]] = unfold.each_along(units, part.reshape(shape)).ravel()
        return result

    def random_tangent(self, point: Iterate, rng: np.random.Generator) -> Array:
        shape = self.samples.axes.shape
        squares = [rng.standard_normal((m, m)) * m**0.5 for m in shape]
        gradient = rng.standard_normal(self.coefficients.shape) * (prod(shape) / 2) ** 0.5
        return self._tangent(point, squares, rng.standard_normal(), gradient)

    def moved(self, point: Iterate, step: Array) -> Iterate:
        *parts, scale, mean = (step[block] for block in point.blocks)
        factors = tuple(f.moved(part) for f, part in zip(point.factors, parts, strict=True))
        shift, shape = point.shift, self.samples.axes.shape
        if shift is not None:
            change = unfold.each_along([f.root for f in point.factors], mean.reshape(-1, *shape))
            change *= (prod(shape) / 2) ** 0.5 * exp(point.log_scale / 2)
            shift = shift + tie(change.reshape(shift.shape), shape, self.design)
        return Iterate(factors, point.log_scale + float(scale[0]), shift)

    def refitted(self, point: Iterate, k: int) -> Iterate:
        """One conditional maximisation, over factor k and the scale."""
        covariance, old = self.at(point).covariances[k], point.factors[k]
        new = old.refitted(covariance)
        change = matmul(new.whitener, old.root)
        level = float((matmul(change, covariance) * change).sum()) / len(change)
        factors = (*point.factors[:k], new, *point.factors[k + 1 :])
        return replace(point, factors=factors, log_scale=point.log_scale + log(level))


def _sums(
    chunk: Array,
    start: int,
    design: MeanDesign,
    coefficients: Array,
    shift: Array | None,
    law: Density,
) -> Sums:
    residuals = design.subtract(chunk, start, coefficients)
    if shift is not None:  # apart from the coefficients, or a large mean would round it away
        residuals = design.subtract(residuals, start, shift)
    logpdf, z, gradient, scatters = law.terms(residuals)
    sums = [
        unfold.gram(z, k) if gradient is z else unfold.cross(gradient, z, k)
        for k in range(1, z.ndim)
    ]
    if scatters is not None:
        sums = [a + b for a, b in zip(sums, scatters, strict=True)]
    towards = 0.0 if shift is None else design.collect(gradient.reshape(len(z), -1), start)
    return logpdf.sum(), towards, *sums
