"""Sampling variances from the spread between the samples (Huber 1967; White 1982).

Each sample's influence is its score over the information. Leaving that sample out would move the
estimate by its influence over one less its leverage, as in the jackknife. The information is the
expected one, less the share that the other factors use up: the observed one follows each sample
so closely that it makes the errors too small. Gaps are filled by a draw, and allowed for after.
"""

from collections.abc import Callable
from math import inf, nan, prod
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import along, matmul
from kronfit.matrix.existence.span import restricted
from kronfit.matrix.general.likelihood import Density
from kronfit.matrix.general.structures import FREE_VARIANCES
from kronfit.matrix.results import information
from kronfit.matrix.results.record import EstimateRecord
from kronfit.matrix.samples.chunked import Sums

SANDWICH_FROM = 8  # residual degrees of freedom
#: Above this leverage, a sample's own residual says too little about its variance.
MOST_LEVERAGE = 0.2


class _Scores(NamedTuple):
    """Whitened samples `z` and their gradients `g`. `sizes` is the mean product of the two."""

    z: Array
    g: Array
    sizes: Array
    weights: Array

    def mapped(self, matrix: Array | None, k: int) -> tuple[Array, Array]:
        """`z` and `g`, times `matrix` along axis k, each as (sample, level, all else)."""

        def turned(x: Array) -> Array:
            x = np.moveaxis(x if matrix is None else along(matrix, x, k + 1), k + 1, 1)
            return x.reshape(*x.shape[:2], -1)

        z = turned(self.z)
        return z, z if self.g is self.z else turned(self.g)


def _products(z: Array, g: Array, part: slice) -> Array:
    products = z[part] @ g[part].mT / z.shape[2]
    return products if g is z else (products + products.mT) / 2


def _add_up(fit: EstimateRecord, function: Callable[..., Sums]) -> Sums:
    """Add `function(scores, start, gaps)` over chunks of the fitted samples."""
    assert fit.fitted is not None
    design, coefficients = fit.fitted.design, fit.fitted.coefficients
    law, kept = Density.of(fit.square_roots, fit.scale, fit.df), dict(fit.kept)
    shape, n = fit.shape, fit.n

    def task(chunk: Array, start: int) -> Sums:  # without `fit`, which holds the samples
        residuals = design.subtract(chunk, start, coefficients).reshape(-1, *shape)
        flat = restricted(residuals, kept).reshape(len(chunk), -1)
        _, z, g, _ = law.terms(law.filled(flat, np.random.default_rng(start)))
        sizes = np.einsum("ip,ip->i", z.reshape(flat.shape), g.reshape(flat.shape)) / flat.shape[1]
        scores = _Scores(z, g, sizes, 1 / np.maximum(1 - sizes / n, 0.1))
        return function(scores, start, np.isnan(chunk))

    return fit.fitted.samples.add_up(task)


def _divisor(fit: EstimateRecord) -> float:
    return fit.n**2 * fit.residual_df / (fit.n - 1)


def _gain(fit: EstimateRecord, k: int) -> float:
    """The influence on factor k, for a unit of score."""
    return fit.inflation[k] / information.share_left(fit, k)


def variances(fit: EstimateRecord) -> dict[str, Array]:
    """For the scale, the variances of the levels and the kernels; and their degrees of freedom."""
    free = [k for k, name in enumerate(fit.structure) if name in FREE_VARIANCES]
    roots, kernels = fit.roots, dict(fit.kernels)
    gains = [_gain(fit, k) for k in range(len(roots))]
    growths = {k: information.growth(fit, k) for k in kernels}
    diagonals = {k: unfold.row_squares(roots[k]) for k in free}

    def squares(scores: _Scores, *_: object) -> Sums:
        sizes, weights, sums = scores.sizes, scores.weights[:, None], []
        overall = sizes - 1
        for k in free:
            z, g = scores.mapped(roots[k], k)
            own = np.einsum("iao,iao->ia", z, g) / z.shape[2]
            level = own.mean(axis=1)
            overall = overall + gains[k] * (level - sizes)
            relative = own / np.where(diagonals[k] > 0, diagonals[k], nan) - level[:, None]
            sums.append(((gains[k] * weights * relative) ** 2).sum(axis=0))
        for k, kernel in kernels.items():
            z, g = scores.mapped(None, k)
            parts = information.batches(len(z), z.shape[1])
            steps = gains[k] * np.concatenate([kernel.scores(_products(z, g, p)) for p in parts])
            overall = overall + steps @ growths[k]
            sums.append(matmul((weights * steps).T, weights * steps))
        return ((scores.weights * overall) ** 2).sum(), (sizes**2).sum(), (sizes**4).sum(), *sums

    overall, second, fourth, *sums = _add_up(fit, squares)
    divisor, seen = _divisor(fit), fit.entries / (fit.n * prod(fit.rank))
    # The matrix t has its tails in the model, and its scale is tied to df.
    overall = overall / (divisor * seen) if fit.df == inf else information.overall(fit)
    # A few large samples rule the sums, and so leave fewer degrees of freedom (Satterthwaite 1946).
    dof = min(max(second**2 / fourth - 1, SANDWICH_FROM / 2), fit.residual_df)
    found = {"overall": np.array([overall]), "dof": np.array([dof])}
    for k, total in zip([*free, *kernels], sums, strict=True):
        if k in kernels:
            found[f"kernel_{k}"] = total / (divisor * information.mean_share_seen(fit, k))
        else:
            found[f"levels_{k}"] = total / (divisor * information.shares_seen(fit, k).diagonal())
    return found


def pairs(fit: EstimateRecord, k: int, partial: bool) -> Array:
    """The variance of each correlation, or partial correlation, of an unstructured factor."""
    root = unfold.lower_inverse(fit.roots[k]).T if partial else fit.roots[k]
    matrix = matmul(root, root.T)

    def squares(scores: _Scores, *_: object) -> Sums:
        z, g = scores.mapped(root, k)
        total = np.zeros(matrix.shape)
        for part in information.batches(len(z), len(matrix)):
            changes = _products(z, g, part) * scores.weights[part, None, None]
            total += information.correlation_squares(changes, matrix)
        return (total,)

    gain = _gain(fit, k)
    if partial:  # these scores are residuals of each level on all the others, which overfit
        spare = 1 - fit.rank[k] ** 2 / (fit.residual_df * prod(fit.rank))
        gain /= spare**0.5 if spare > 0 else nan
    return _add_up(fit, squares)[0] * gain**2 / (_divisor(fit) * information.shares_seen(fit, k))


def mean(fit: EstimateRecord) -> Array:
    """The variance of each coefficient of the mean, one flat row a term.

    This is the HC2 estimator of MacKinnon and White (1985), where the errors are the sandwich's.
    """
    assert fit.fitted is not None
    design, n, roots, scale = fit.fitted.design, fit.n, fit.roots, fit.scale
    if not design.rank:
        return np.zeros(fit.coefficients.shape)
    expand = np.eye(1) if design.expand is None else design.expand
    averages = [np.outer(c, c) for c in information.mean_directions(fit)]
    own_variances, pooled = fit.errors == "sandwich", bool(design.tied)

    def squares(scores: _Scores, start: int, gaps: Array) -> Sums:
        rows = design.rows(start, len(gaps))
        leverage, weights = unfold.row_squares(rows) / n, (expand @ rows.T / n) ** 2
        own = (leverage <= MOST_LEVERAGE) & own_variances
        errors = unfold.each_along(roots, design.project(scores.g, averages)).reshape(gaps.shape)
        seen = 1.0 - gaps * (not pooled)
        errors = scale * errors**2 * seen
        return (
            matmul(weights * own / np.maximum(1 - leverage, 0.5), errors),
            matmul(weights * ~own, seen),
            matmul(weights, seen),
            weights.sum(axis=1, keepdims=True),
            errors.sum(axis=0),
            seen.sum(axis=0),
            np.vdot(scores.g, scores.g),
        )

    own, borrowed, observed, whole, errors, counts, steepness = _add_up(fit, squares)
    # The information on a mean is the mean square of the gradient: 1 for normal data.
    steepness = steepness / (n * prod(fit.rank)) if fit.df < inf else 1.0
    if own_variances:
        typical = errors / np.where(counts > design.rank, counts - design.rank, nan)
    else:
        typical = information.cell_variances(fit, design.ties) * steepness
    total = (own + np.where(borrowed > 0, borrowed * typical, 0.0)) / steepness**2
    total *= (whole / np.where(observed > 0, observed, nan)) ** 2
    return total * (n * prod(fit.rank) / fit.entries if pooled else 1.0)
