"""The variance of weighted sums of eta over groups of rows, with no matrix on the rows."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import along, matmul, threads_for
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import Target, blocks, cross_matrix, cross_rows, grouped
from kronfit.spacetime.posterior.latent import Latent
from kronfit.spacetime.solvers.base import Posterior, Stopping

PAIRS = 1024
PIVOTS, MOST_PIVOTS = 8, 400  # for each group, and for all unless they are more
STRAIGHT = 0.02  # a variance, on the scale on which the link bends, that adds nothing more


def error_effects(latent: Latent, rows: Rows, group: Array, amounts: Array, of_mean: bool) -> Array:
    """For each group 0, 1, ..., what each unit error of the estimates does to its sum."""
    count = int(group.max()) + 1
    with threads_for(latent.model.solver.order):
        parts = latent.blocks(rows, of_mean=of_mean)
        return np.sum(
            [_summing(group[b.rows], amounts[b.rows], count) @ b.effects.T for b in parts], 0
        )


def linear_variances(latent: Latent, rows: Rows, group: Array, amounts: Array) -> Array:
    """For each group, the variance of the sum of amounts times eta, given the estimates."""
    count, posterior = int(group.max()) + 1, latent.errors[1]
    members, weights, variance = grouped(group, count), posterior.weights, np.zeros(count)
    with threads_for(latent.model.solver.order):
        pairs = list(zip(posterior.fields, latent.targets(rows), strict=True))
        for field, target in pairs:
            variance += _prior(field, target, group, amounts, count)
        for part in blocks(count if pairs else 0, len(weights)):
            cross = np.array(
                [
                    sum(_with_fitted(f, t.take(m), amounts[m]) for f, t in pairs)
                    for m in members[part]
                ]
            )
            weighted = cross * weights
            # Nearly all of the prior variance may cancel, so every digit counts.
            solved = posterior.solve(weighted, Stopping(accuracy=1e-13))
            variance[part] -= (weighted * (cross - solved)).sum(axis=1)
    return np.maximum(variance, 0.0)


def curved_variances(
    latent: Latent, rows: Rows, group: Array, amounts: Array, bend: Array, variance: Array
) -> Array:
    """What the link's curvature adds: `bend` is its second derivative over its first, by row.

    With c = bend_i bend_j cov(eta_i, eta_j), it is the sum over pairs of amount_i amount_j
    (exp(c) - 1 - c) / (bend_i bend_j), exactly so under the log link. The sum over j is whole, and
    that over i is from a systematic sample in proportion to the diagonal terms.
    """
    count, posterior = int(group.max()) + 1, latent.posterior
    scaled = np.divide(amounts, bend, out=np.zeros_like(bend), where=bend != 0)
    size, result = np.abs(scaled) * _excess(bend**2 * variance), np.zeros(count)
    pairs = list(zip(posterior.fields, latent.targets(rows), strict=True))
    order = np.lexsort([group, *(index for _, target in pairs for index in target.index)])
    pivots = int(np.clip(MOST_PIVOTS // count, 1, PIVOTS))
    with threads_for(latent.model.solver.order):
        for k, members in enumerate(order[own] for own in grouped(group[order], count)):
            if not (size[members].any() and (bend**2 * variance)[members].max() > STRAIGHT):
                continue
            ends = np.cumsum(size[members])
            picked = np.searchsorted(ends, (np.arange(pivots) + 0.5) / pivots * ends[-1])
            share = ends[-1] / pivots / size[members[picked]]
            if len(members) <= pivots:
                picked, share = np.arange(len(members)), np.ones(len(members))
            chosen = members[picked]
            c = _covariances(posterior, [(f, t.take(members)) for f, t in pairs], picked)
            c[range(len(picked)), picked] = variance[chosen]
            result[k] = (
                (share * scaled[chosen])
                @ _excess(c * np.outer(bend[chosen], bend[members]))
                @ scaled[members]
            )
    return np.maximum(result, 0.0)


def _excess(c: Array) -> Array:
    return np.expm1(np.minimum(c, 300.0)) - c


def _covariances(
    posterior: Posterior, pairs: Sequence[tuple[Field, Target]], picked: Array
) -> Array:
    """The posterior covariances of some of the targets' rows with all of them."""
    weighted = posterior.weights * sum(
        cross_matrix(f, t.take(picked), slice(None)) for f, t in pairs
    )
    explained, total = weighted - posterior.weights * posterior.solve(weighted), 0.0
    for field, target in pairs:
        prior = field.variance * np.outer(target.multiplier[picked], target.multiplier)
        for factor, points, index in zip(field.factors, target.points, target.index, strict=True):
            prior *= factor.covariance(points[index[picked]], points).take(index, axis=1)
        total += prior - cross_rows(field, target, explained)
    return np.asarray(total)


def _summing(code: Array, amounts: Array, count: int) -> sparse.csr_array:
    return sparse.csr_array((amounts, (code, np.arange(len(code)))), shape=(count, len(code)))


def _with_fitted(field: Field, target: Target, amounts: Array) -> Array:
    """The covariance of one sum with the field at each fitted row."""
    grid = field.grid
    if grid.scattered:
        parts, every = blocks(len(target), grid.rows), slice(None)
        return np.sum([amounts[p] @ cross_matrix(field, target.take(p), every) for p in parts], 0)
    cells = np.zeros((1, grid.times, grid.section))
    for part in blocks(len(target), max(grid.times, grid.section)):
        some = target.take(part)
        times, *crosses = (f.cross(p) for f, p in zip(field.factors, some.points, strict=True))
        by_time = _summing(some.index[0], amounts[part] * some.multiplier, len(times))
        cells += along(times.T, by_time @ some.section(crosses, slice(None)), 0)
    return field.variance * grid.projection.gather(cells)[0]


def _prior(field: Field, target: Target, group: Array, amounts: Array, count: int) -> Array:
    """The prior variance of each sum.

    A slice is a group's rows at one point of every axis but the widest. Along that axis the
    slices' covariances are products of matrices, and the other axes only scale them.
    """
    wide = int(np.argmax([len(points) for points in target.points]))
    others = [j for j in range(len(target.points)) if j != wide]
    code = group
    for j in others:
        code = np.unique(code * len(target.points[j]) + target.index[j], return_inverse=True)[1]
    _, first, code = np.unique(code, return_index=True, return_inverse=True)
    slices = sparse.csr_array((amounts * target.multiplier, (code, target.index[wide])))
    owner, variance = group[first], np.zeros(count)
    chunks = [slice(start, start + PAIRS) for start in range(0, len(first), PAIRS)]
    for k, a in enumerate(chunks):
        for b in (c for c in chunks[k:] if owner[c][0] <= owner[a][-1]):
            gram = _gram(field, wide, target.points[wide], slices[a], slices[b])
            for j in others:
                points = target.points[j][target.index[j][first]]
                gram *= field.factors[j].covariance(points[a], points[b])
            within = (gram * (owner[a, None] == owner[b])).sum(axis=1)
            variance += np.bincount(owner[a], within, count) * (1 if a == b else 2)
    return field.variance * variance


def _gram(
    field: Field, axis: int, points: Array, a: sparse.csr_array, b: sparse.csr_array
) -> Array:
    """a K b', where K is one factor's matrix on the points."""
    left, right = np.unique(a.indices), np.unique(b.indices)
    gram, a = np.zeros((a.shape[0], b.shape[0])), a[:, left]
    rows = a.toarray() if a.nnz * 30 > a.shape[0] * len(left) else None
    for part in blocks(len(right), max(len(left), PAIRS)):
        covariance = field.factors[axis].covariance(points[left], points[right[part]])
        half = a @ covariance if rows is None else matmul(rows, covariance)
        gram += matmul(half, b[:, right[part]].toarray().T)
    return gram
