"""Sampling variances under the model, from the information at the estimate.

In whitened coordinates the factors and the scale are orthogonal, and a factor is known as well as
a covariance matrix from as many vectors as there are fibres along its axis. The parameters of the
other factors use up a share of those, as the coefficients of a regression use up observations.
"""

from math import nan, prod

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul, outer
from kronfit.matrix.general.structures import FREE_VARIANCES
from kronfit.matrix.results.record import EstimateRecord

_BATCH_ENTRIES = 1 << 17
_LEAST_LEFT = 0.05  # of the information; at the threshold itself an expansion has no meaning


def batches(count: int, m: int) -> list[slice]:
    """Few enough m x m matrices at a time to stay in the cache."""
    step = max(1, _BATCH_ENTRIES // m**2)
    return [slice(i, i + step) for i in range(0, count, step)]


def share_left(fit: EstimateRecord, k: int) -> float:
    """The share of the information on factor k that estimating the other factors leaves."""
    if not fit.corrected:
        return 1.0
    others = sum(fit.parameter_counts) - fit.parameter_counts[k]
    spare = fit.entries - fit.mean_parameters
    return 1 - 2 * others / spare if spare > 2 * others else nan


def bias(fit: EstimateRecord) -> float:
    """The expected ratio of the overall variance to the truth, to second order.

    The divisor n lowers it. The errors of two factors, each fitted to the other's, raise it.
    """
    if (spare := fit.entries - fit.mean_parameters) <= 0:
        return nan
    used = 2 * np.array(fit.parameter_counts) * fit.corrected / spare
    pairs = (used.sum() ** 2 - used @ used) / 2
    return spare / fit.entries * (1 + pairs / max(1 - used.sum(), _LEAST_LEFT))


def shares_seen(fit: EstimateRecord, k: int) -> Array:
    """For each pair of levels, the share of the fibres that have both; NaN if none has."""
    shares = np.ones((fit.shape[k],) * 2) if fit.observed is None else fit.observed[k]
    return np.where(shares > 0, shares, nan)


def mean_share_seen(fit: EstimateRecord, k: int) -> float:
    pairs = shares_seen(fit, k)[~np.eye(fit.shape[k], dtype=bool)]
    return float(np.nan_to_num(pairs).mean()) or nan


def fibres(fit: EstimateRecord, k: int) -> float:
    """The effective number of vectors behind factor k, if none had gaps."""
    count = fit.residual_df * prod(fit.rank) / (fit.rank[k] * fit.inflation[k])
    return count * share_left(fit, k)


def correlations_of(matrix: Array) -> tuple[Array, Array]:
    """The correlations, and the standard deviations. A level with no variance has NaN."""
    sizes = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), nan))
    return matrix / sizes / sizes[:, None], sizes


def correlation_squares(changes: Array, matrix: Array) -> Array:
    """The sum of the squared changes in the correlations, for a stack of changes in `matrix`."""
    correlations, sizes = correlations_of(matrix)
    changes = changes / np.outer(sizes, sizes)
    halves = changes.diagonal(0, 1, 2) / 2
    changes -= correlations * (halves[:, None] + halves[:, :, None])
    return np.einsum("iab,iab->ab", changes, changes)


def factor_matrix(fit: EstimateRecord, k: int, inverse: bool = False) -> Array:
    root = unfold.lower_inverse(fit.roots[k]).T if inverse else fit.roots[k]
    return matmul(root, root.T)


def overall(fit: EstimateRecord) -> float:
    """The variance of the logarithm of the scale."""
    total = 2 * fit.inflation[-1] / (fit.entries - fit.mean_parameters)
    for k, m in enumerate(fit.shape):
        if k in fit.kernels:
            total += float(growth(fit, k) @ kernel_covariance(fit, k) @ growth(fit, k))
        elif fit.structure[k] in FREE_VARIANCES:
            counts = fibres(fit, k) * shares_seen(fit, k).diagonal()
            total += max(_joint(fit, k).sum() / m**2 - 2 / (fit.rank[k] * counts.mean()), 0.0)
    return total


def _joint(fit: EstimateRecord, k: int) -> Array:
    """The covariance of the estimated variances of the levels, before they are normalised."""
    counts = np.sqrt(fibres(fit, k) * shares_seen(fit, k).diagonal())
    return 2 * factor_matrix(fit, k) ** 2 / np.outer(counts, counts)


def levels(fit: EstimateRecord, k: int) -> Array:
    """The variance of the logarithm of each diagonal entry, whose mean is held at 1."""
    m, joint = fit.shape[k], _joint(fit, k)
    diagonal = correlations_of(factor_matrix(fit, k))[1] ** 2
    own = joint.diagonal() / diagonal**2 - 2 * joint.sum(axis=1) / (m * diagonal)
    return np.maximum(own + joint.sum() / m**2, 0)


def pairs(fit: EstimateRecord, k: int, partial: bool) -> Array:
    """The variance of each correlation of an unstructured factor (Fisher 1921, 1924)."""
    counts = fibres(fit, k) * shares_seen(fit, k) - (fit.rank[k] if partial else 2)
    r = correlations_of(factor_matrix(fit, k, partial))[0]
    return (1 - r**2) ** 2 / np.where(counts > 0, counts, nan)


def kernel_covariance(fit: EstimateRecord, k: int) -> Array:
    """The covariance of a parametric factor's coordinates."""
    count = fibres(fit, k) * mean_share_seen(fit, k)
    return np.eye(fit.kernels[k].size) * (2 / (count * fit.shape[k]))


def growth(fit: EstimateRecord, k: int) -> Array:
    """The change in the logarithm of a parametric factor's trace, along each coordinate."""
    kernel = fit.kernels[k]
    root = kernel.root / unfold.norm(kernel.root)
    return kernel.score(matmul(root.T, root) * len(root))


def kernel_pairs(fit: EstimateRecord, k: int, covariance: Array, partial: bool) -> Array:
    """The variance of each correlation, given the covariance of the factor's coordinates."""
    kernel, m = fit.kernels[k], fit.shape[k]
    if not np.isfinite(covariance).all():
        return np.full((m, m), nan)
    values, vectors = np.linalg.eigh(covariance)
    steps, total = (vectors * np.sqrt(np.maximum(values, 0))).T, np.zeros((m, m))
    matrix = unfold.gram(kernel.whitener, 1) if partial else unfold.gram(kernel.root, 0)
    for part in batches(len(steps), m):
        changes = kernel.changes(steps[part])
        changes = unfold.each_along([matrix, matrix], changes) if partial else changes
        total += correlation_squares(changes, matrix)
    return total


def mean_directions(fit: EstimateRecord) -> list[Array]:
    """Along each axis, the unit vector that a constant becomes when it is whitened."""
    constants = [unfold.lower_inverse(root).sum(axis=1) for root in fit.square_roots]
    return [c / unfold.norm(c) for c in constants]


def cell_variances(fit: EstimateRecord, ties: list[tuple[int, tuple[int, ...]]]) -> Array:
    """The variance that one sample's error gives each cell's mean, flat."""
    whole = [unfold.row_squares(root) for root in fit.roots]
    shared = [(root @ c) ** 2 for root, c in zip(fit.roots, mean_directions(fit), strict=True)]
    parts = (
        weight * outer([shared[k] if k in axes else own for k, own in enumerate(whole)])
        for weight, axes in ties
    )
    return np.ravel(sum(parts)) * (fit.scale * fit.n / fit.residual_df)
