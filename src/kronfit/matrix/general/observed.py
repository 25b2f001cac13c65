"""Least squares for the mean, on the entries that are observed."""

from math import prod
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul
from kronfit.matrix.samples.chunked import Samples, Sums
from kronfit.matrix.samples.means import MeanDesign


class Unseen(NamedTuple):
    """The cells whose mean is not determined, each with the projection on its free coefficients."""

    cells: Array
    projections: Array


class ObservedMoments(NamedTuple):
    """Least squares on the observed entries alone.

    `shares` has, for each axis and each pair of its levels, the share of fibres that have both.
    """

    coefficients: Array
    variances: Array
    counts: Array
    shares: list[Array]
    unseen: Unseen | None


def observed_moments(samples: Samples, design: MeanDesign) -> ObservedMoments:
    shape, r = samples.axes.shape, design.rank
    size = prod(shape)
    require_memory(24 * r * r * size, "This mean, with missing entries,", "Use a simpler mean.")
    counts, products, *pairs = samples.add_up(_observed, design, shape)
    if not counts.any():
        raise InputError("Every entry of Y is missing.")
    coefficients, unseen = np.zeros((r, size)), None
    if design.tied:
        coefficients = _tied_least_squares(samples, design, counts.reshape(shape))
    elif r:
        values, vectors = np.linalg.eigh(products.reshape(size, r, r))
        flat = values < 1e-12 * samples.n
        inverses = vectors / np.where(flat, np.inf, values)[:, None] @ vectors.mT
        if len(cells := np.flatnonzero(flat.any(axis=1))):
            unseen = Unseen(cells, (vectors * flat[:, None])[cells] @ vectors[cells].mT)
        for _ in range(2):  # the second round removes the rounding of the first
            sums = samples.add_up(_observed_sums, design, coefficients)[0]
            coefficients = coefficients + np.einsum("crs,sc->rc", inverses, sums)
    variances = samples.add_up(_observed_sums, design, coefficients)[1] / np.maximum(counts, 1)
    variances[variances <= (4 * samples.rounding) ** 2 * (coefficients**2).sum(axis=0)] = 0.0
    shares = [pair * (m / (samples.n * size)) for pair, m in zip(pairs, shape, strict=True)]
    variances, counts = variances.reshape(shape), counts.reshape(shape)
    return ObservedMoments(coefficients, variances, counts, shares, unseen)


def _tied_least_squares(samples: Samples, design: MeanDesign, counts: Array) -> Array:
    """By backfitting, which for a constant mean is exact in one round."""
    coefficients = np.zeros(counts.shape)
    effects = [axes for weight, axes in design.ties if weight > 0]
    for axes in effects * 2 * len(effects):
        totals = np.broadcast_to(counts.sum(axes, keepdims=True), counts.shape)
        if not totals.all():
            raise InputError(
                "The mean cannot be estimated from the entries observed, as in "
                f"{samples.axes.spell_cell(int(np.argmin(totals)))}. Drop the empty levels."
            )
        sums = samples.add_up(_observed_sums, design, coefficients.reshape(1, -1))[0]
        coefficients += sums.reshape(counts.shape).sum(axes, keepdims=True) / totals
    return coefficients.reshape(1, -1)


def _observed(chunk: Array, start: int, design: MeanDesign, shape: tuple[int, ...]) -> Sums:
    seen, rows = (~np.isnan(chunk)).astype(float), design.rows(start, len(chunk))
    squares = (rows[:, :, None] * rows[:, None, :]).reshape(len(rows), design.rank**2)
    grid = seen.reshape(-1, *shape)
    pairs = (unfold.gram(grid, k + 1) for k in range(len(shape)))
    return seen.sum(axis=0), matmul(seen.T, squares), *pairs


def _observed_sums(chunk: Array, start: int, design: MeanDesign, coefficients: Array) -> Sums:
    residuals = np.nan_to_num(design.subtract(chunk, start, coefficients), copy=False)
    return design.collect(residuals, start), np.einsum("ip,ip->p", residuals, residuals)
