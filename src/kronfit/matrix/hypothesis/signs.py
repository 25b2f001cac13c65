"""The spatial-sign test of separability, which holds its level for heavy tails.

Each sample is whitened and scaled to unit length, by Tyler's (1987) estimator with a Kronecker
form. For any elliptical law these signs have one distribution, so it can be simulated. The
statistic is the larger of two scores, each near standard normal:

- for a departure in any direction, the products of pairs of samples, as in the sphericity test of
  Chen, Zhang and Zhong (2010), less the part that the factors take up;
- for added noise or a second smooth product, the interaction of the factors' eigenvalues in the
  variances of the principal components. Only a positive one counts, because eigenvalues that
  differ by chance give a negative one. This score and the combination are our own.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations

import numpy as np
import scipy.linalg
from scipy.special import polygamma

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import along, eigh
from kronfit.matrix.hypothesis.batch_fit import fit
from kronfit.matrix.hypothesis.montecarlo import Simulation
from kronfit.matrix.hypothesis.patterns import DIAGONAL, UNSTRUCTURED
from kronfit.matrix.hypothesis.replicates import Replicates
from kronfit.matrix.hypothesis.subsets import Shape
from kronfit.matrix.samples.chunked import Samples
from kronfit.matrix.samples.means import Regression
from kronfit.matrix.samples.residuals import residuals_of
from kronfit.matrix.theory.thresholds import sample_size

_SIMULATED = 200  # samples, from which the null law no longer changes
_BLOCK, _BLOCK_ENTRIES = 50, 1 << 22  # the samples whose pairs give the variance, at a time
_STEPS, _SWEEPS = 300, 6
# Taken off the second score, which then uses, and so can waste, only a small part of the level.
_HANDICAP = 0.9


def signs_from(shape: Shape) -> int:
    """The residual degrees of freedom from which each sample can have a scale of its own."""
    return max(2 * sample_size(shape, "zero").unique, 8)


def _tyler(samples: Array, sweeps: int) -> tuple[Array, list[Array], Array]:
    """The signs, the Cholesky factors that give them, and each sample's squared scale."""
    z, roots, scales = samples, [np.eye(m) for m in samples.shape[1:]], np.ones(len(samples))
    for _ in range(sweeps):
        sizes = unfold.row_squares(z.reshape(len(z), -1)) / z[0].size + 1e-300
        z, scales, change = (z.T / np.sqrt(sizes)).T, scales * sizes, 0.0
        for k, m in enumerate(z.shape[1:]):
            gram = unfold.gram(z, k + 1) * (m / z.size)
            root = scipy.linalg.cholesky(unfold.plus_identity(gram, 1e-14), lower=True)
            z, roots[k] = along(unfold.lower_inverse(root), z, k + 1), roots[k] @ root
            change = max(change, unfold.norm(root - np.eye(m)))
        if change < 1e-9:
            break
    return z, roots, scales


def independent(data: Replicates) -> Array:
    """`dof` samples of mean zero. The mean is fitted by weighted least squares.

    Ordinary least squares would put a share of each large sample into all the others.
    """
    values = data.standardise(data.residuals)
    if not data.design.rank:
        return values[values.reshape(data.n, -1).any(axis=1)]
    flat, X, weights = values.reshape(data.n, -1), data.basis, np.ones((data.n, 1))
    for _ in range(3):
        basis = scipy.linalg.orth(X * weights)
        residuals = flat - basis @ (basis.T @ (flat * weights)) / weights
        scales = _tyler(residuals.reshape(values.shape), _SWEEPS)[2]
        scales /= np.maximum(1 - unfold.row_squares(basis), 0.01)  # the mean follows each in part
        logs = np.log(scales / np.median(scales) + 1e-2 / flat.shape[1])
        # Normal samples differ in size by chance alone, and they should keep equal weights.
        real = max(1 - polygamma(1, flat.shape[1] / 2) / (logs.var() + 1e-300), 0.0)
        weights = (np.exp(real * logs) + 4 / flat.shape[1])[:, None] ** -0.5
    weighted = Samples((flat * weights).reshape(values.shape), data.axes)
    design = Regression(X * weights, intercept=False).design(None)
    return residuals_of(weighted, design, "a test").gathered(False).reshape(-1, *data.shape)


def observe(samples: Array) -> tuple[float, list[Array]]:
    """The statistic, and for each axis the trends along its components that it looks for."""
    z, roots, _ = _tyler(samples, _STEPS)
    trends = []
    for k, root in enumerate(roots):
        standard = root / np.sqrt(unfold.row_squares(root))[:, None]
        values, vectors = eigh(standard.T @ standard)
        z, values = along(vectors.T, z, k + 1), np.maximum(values, 1e-16 * values[-1])
        trend = np.column_stack([np.log(values), values])
        trends.append(trend - trend.mean(axis=0))
    return float(statistic(z[None], trends)[0]), trends


def statistic(z: Array, trends: Sequence[Array]) -> Array:
    """For a batch of data sets of signs."""
    return np.maximum(_any_direction(z), _along_trends(z, trends) - _HANDICAP)


def _any_direction(z: Array) -> Array:
    count, n, *shape = z.shape
    cells = math.prod(shape)
    step = max(2, min(_BLOCK, _BLOCK_ENTRIES // max(shape) ** 2))

    def products(x: Array) -> Array:
        rows = x.reshape(*x.shape[:2], -1)
        return rows @ rows.mT

    def squares(x: Array) -> Array:
        return (x.reshape(count, -1) ** 2).sum(axis=1)

    own, spread, pairs = np.zeros(count), np.zeros(count), 0
    margins = [np.zeros((count, m, m)) for m in shape]
    for block in np.array_split(z, max(n // step, 1), axis=1):
        gram = products(block)
        sizes = gram.diagonal(0, 1, 2)
        kernel = gram**2 + (len(shape) - 1) / cells * sizes[:, None] * sizes[:, :, None]
        for k, m in enumerate(shape):
            rows = np.moveaxis(block, k + 2, 2).reshape(count, block.shape[1], m, -1)
            grams = rows @ rows.mT
            kernel -= products(grams) * (m / cells)
            margins[k] += grams.sum(axis=1)
        diagonal = kernel.diagonal(0, 1, 2)
        own, spread = own + diagonal.sum(axis=1), spread + squares(kernel) - squares(diagonal)
        pairs += block.shape[1] * (block.shape[1] - 1)
    flat = z.reshape(count, n, cells)
    total = squares(products(flat if n < cells else flat.mT))
    total += (len(shape) - 1) / cells * squares(flat) ** 2
    total -= sum(squares(margin) * (m / cells) for margin, m in zip(margins, shape, strict=True))
    return (total - own) / np.sqrt(2 * spread * n * (n - 1) / pairs)


def _along_trends(z: Array, trends: Sequence[Array]) -> Array:
    squares, scores = z**2, np.zeros((*z.shape[:2], 2))
    for j, k in combinations(range(len(trends)), 2):
        table = squares.sum(axis=tuple(i + 2 for i in range(len(trends)) if i not in (j, k)))
        scores += (table @ trends[k] * trends[j]).sum(axis=2)
    return (scores.sum(axis=1) / np.sqrt((scores**2).sum(axis=1) + 1e-300)).max(axis=1)


def simulated_samples(dof: int, shape: Shape) -> int:
    return min(dof, max(_SIMULATED, 4 * signs_from(shape)))


def null_law(dof: int, trends: Sequence[Array], simulation: Simulation) -> Array:
    shape = tuple(len(trend) for trend in trends)
    n = simulated_samples(dof, shape)

    def draw(count: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((count, 1, n, *shape))

    return simulation.run(partial(_of_white_noise, trends), draw, n * math.prod(shape))


def _of_white_noise(trends: Sequence[Array], batch: Array) -> Array:
    """Tyler's estimator is the MLE of one tensor, with a diagonal factor along the samples."""
    structures = [DIAGONAL, *[UNSTRUCTURED] * len(trends)]
    fitted = fit(batch, structures, 1e-2 / batch.shape[2], castle=False, steps=_STEPS)
    return statistic(fitted.white()[:, 0], trends)
