"""The variance of weighted sums of eta over groups of rows, with no matrix on the rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, threads_for
from kronfit.spacetime.fields.grid import Field
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import (
    Target,
    blocks,
    cross_matrix,
    cross_rows,
    grouped,
    in_chunks,
)
from kronfit.spacetime.posterior.latent import STEP, Latent
from kronfit.spacetime.solvers.base import Stopping

PAIRS = 1024
PIVOTS, MOST_PIVOTS = 8, 400  # for each group, and for all unless they are more
UNINFORMED = 0.5  # the share of its prior variance that is kept if the data hardly inform it
STRAIGHT = 0.02  # a variance, on the scale on which the link bends, that adds nothing more


class SumErrors(NamedTuple):
    """By group: the variance given the estimates, what the link's curvature adds to that, and
    what each independent unit error of the estimates does to the sum, and to the logarithm of its
    variance."""

    linear: Array
    curved: Array
    effects: Array
    elasticities: Array


class Curvature(NamedTuple):
    """By row: the link's second derivative over its first, and the variance of eta."""

    bend: Array
    variance: Array


def sum_errors(
    latent: Latent, rows: Rows, group: Array, amounts: Array, curvature: Curvature | None = None
) -> SumErrors:
    """Of the sums of amounts times eta over the groups 0, 1, ... With no `curvature` they are sums
    of eta's centre, and otherwise of its mean."""
    count, found = int(group.max()) + 1, []
    pivots = int(np.clip(MOST_PIVOTS // count, 1, PIVOTS))
    with threads_for(latent.model.solver.order):
        for part in blocks(count, pivots * latent.model.n):
            own = np.flatnonzero((group >= part.start) & (group < part.stop))
            some = rows.take(own), group[own] - part.start, amounts[own]
            bent = curvature and Curvature(*(values[own] for values in curvature))
            found.append(_some_sums(latent, *some, bent, pivots))
    return SumErrors(*map(np.concatenate, zip(*found, strict=True)))


def _some_sums(
    latent: Latent,
    rows: Rows,
    group: Array,
    amounts: Array,
    curvature: Curvature | None,
    pivots: int,
) -> SumErrors:
    """In one pass over the rows, so that each of their covariances with the data is found once."""
    count, posterior, whole = int(group.max()) + 1, latent.errors[1], latent.targets(rows)
    cross, curved, effects = np.zeros((count, latent.model.n)), np.zeros(count), []
    samples = {} if curvature is None else _pivots(latent, whole, group, amounts, curvature, pivots)
    for block in latent.blocks(rows, of_mean=curvature is not None):
        effects.append(_summing(group[block.rows], amounts[block.rows], count) @ block.effects.T)
        for k, members in enumerate(grouped(group[block.rows], count)):
            if not len(members):
                continue
            own, targets = block.rows[members], [t.take(members) for t in block.targets]
            for field, target in zip(posterior.fields, targets, strict=True):
                cross[k] += _with_fitted(field, target, amounts[own])
            if curvature and k in samples:
                curved[k] += samples[k].curved(latent, targets, own, amounts, curvature)
    pairs, weighted = zip(posterior.fields, whole, strict=True), cross * posterior.weights
    priors = np.reshape([_prior(*pair, group, amounts, count) for pair in pairs], (-1, count))
    # Nearly all of the prior variance may cancel, so every digit counts.
    solved = posterior.solve(weighted, Stopping(accuracy=1e-13))
    linear = np.maximum(priors.sum(axis=0) - (weighted * (cross - solved)).sum(axis=1), 0.0)
    kept = linear / np.maximum(priors.sum(axis=0), 1e-300)
    elasticities = _elasticities(latent, whole, group, amounts, kept * (curvature is not None))
    return SumErrors(linear, np.maximum(curved, 0.0), np.sum(effects, axis=0), elasticities)


def _elasticities(
    latent: Latent, whole: list[Target], group: Array, amounts: Array, kept: Array
) -> Array:
    """A sum that has `kept` most of its prior variance, as a far forecast does, is as uncertain in
    its variance as the prior is: through the ranges and correlations too."""
    slopes, rows = np.zeros((len(kept), len(latent.x))), np.flatnonzero(kept[group] > UNINFORMED)
    total, at = np.full(len(kept), 1e-300), latent.model.parameters.positions
    for field, target, nudged in zip(latent.fields, whole, latent.nudged, strict=True):
        if len(rows):
            own = target.take(rows), group[rows], amounts[rows], len(kept)
            total += (prior := _prior(field, *own))
            slopes[:, at([field.grid.slot])] += prior[:, None]
            for j, moved in nudged:
                slopes[:, j] += (_prior(moved, *own) - prior) / STEP
    return matmul(slopes * (kept**2 / total)[:, None], latent.root)


class Pivots(NamedTuple):
    """A sample of a group's rows, with their weights, and G times their prior covariances.

    With c = bend_i bend_j cov(eta_i, eta_j), the curvature adds the sum over pairs of amount_i
    amount_j (exp(c) - 1 - c) / (bend_i bend_j), exactly so under the log link. The sum over j is
    whole, and that over i is from a systematic sample in proportion to the diagonal terms.
    """

    rows: Array
    weights: Array
    targets: list[Target]
    explained: Array

    def curved(
        self, latent: Latent, targets: list[Target], rows: Array, amounts: Array, of: Curvature
    ) -> float:
        """The part of that sum in which j is one of `rows`."""
        c = np.zeros((len(self.rows), len(rows)))
        for field, own, other in zip(latent.fields, self.targets, targets, strict=True):
            prior = field.variance * np.outer(own.multiplier, other.multiplier)
            for j, factor in enumerate(field.factors):
                matrix = factor.covariance(own.points[j][own.index[j]], other.points[j])
                prior *= matrix.take(other.index[j], axis=1)
            c += prior - cross_rows(field, other, self.explained)
        c = np.where(self.rows[:, None] == rows, of.variance[rows], c)
        c *= np.outer(of.bend[self.rows], of.bend[rows])
        return float(self.weights @ _excess(c) @ _over(amounts[rows], of.bend[rows]))


def _pivots(
    latent: Latent, whole: list[Target], group: Array, amounts: Array, of: Curvature, pivots: int
) -> dict[int, Pivots]:
    """For the groups in which the link's curvature matters."""
    scaled, spread, samples = _over(amounts, of.bend), of.bend**2 * of.variance, {}
    size = np.abs(scaled) * _excess(spread)
    order = np.lexsort([group, *(index for target in whole for index in target.index)])
    for k, members in enumerate(order[own] for own in grouped(group[order], group.max() + 1)):
        if not (size[members].any() and spread[members].max() > STRAIGHT):
            continue
        chosen, share = members, 1.0
        if len(members) > pivots:
            ends = np.cumsum(size[members])
            chosen = members[np.searchsorted(ends, (np.arange(pivots) + 0.5) / pivots * ends[-1])]
            share = ends[-1] / pivots / size[chosen]
        samples[k] = chosen, share * scaled[chosen], [target.take(chosen) for target in whole]
    if not samples:
        return {}
    every, weights = np.concatenate([own[0] for own in samples.values()]), latent.posterior.weights
    pairs = zip(latent.fields, whole, strict=True)
    weighted = weights * sum(cross_matrix(f, t.take(every), slice(None)) for f, t in pairs)
    explained = weighted - weights * latent.posterior.solve(weighted)
    parts = np.split(explained, np.cumsum([len(own[0]) for own in samples.values()])[:-1])
    return {k: Pivots(*own, part) for (k, own), part in zip(samples.items(), parts, strict=True)}


def _over(amounts: Array, bend: Array) -> Array:
    return np.divide(amounts, bend, out=np.zeros_like(bend), where=bend != 0)


def _excess(c: Array) -> Array:
    return np.expm1(np.minimum(c, 300.0)) - c


def _summing(code: Array, amounts: Array, count: int) -> sparse.csr_array:
    return sparse.csr_array((amounts, (code, np.arange(len(code)))), shape=(count, len(code)))


def _with_fitted(field: Field, target: Target, amounts: Array) -> Array:
    """The covariance of one sum with the field at each fitted row."""
    grid = field.grid
    if grid.scattered:
        parts, every = blocks(len(target), grid.rows), slice(None)
        return np.sum([amounts[p] @ cross_matrix(field, target.take(p), every) for p in parts], 0)
    weights, sizes = amounts * target.multiplier, [len(points) for points in target.points]
    crosses = [target.cross(field, axis) for axis in range(len(sizes))]
    if len(sizes) == 2:
        (times, sites), shape = target.index, (sizes[0], sizes[1])
        by_time: Any = sparse.csr_array((weights, (times, sites)), shape=shape) @ crosses[1]
    else:
        by_time = sum(
            _summing(target.index[0][part], weights[part], sizes[0])
            @ target.section(crosses[1:], part)
            for part in blocks(len(target), grid.section)
        )
    return field.variance * grid.projection.gather(matmul(crosses[0].T, by_time)[None])[0]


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
            left = slices[a]
            gram = _gram(field, wide, target.points[wide], left, left if a == b else slices[b])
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
    same, factor = a is b, field.factors[axis]
    gram, a, b = np.zeros((a.shape[0], b.shape[0])), a[:, left], b[:, right]
    rows = a.toarray() if a.nnz * 30 > a.shape[0] * len(left) else a.tocsc()
    for part in blocks(len(right), max(len(left), PAIRS) * (2 if same else 1)):
        start = part.start * same  # a symmetric matrix needs only its lower triangle
        columns = partial(factor.covariance, b=points[right[part]])
        covariance = in_chunks(columns, points[left[start:]], part.stop - part.start)
        covariance[: same * (part.stop - part.start)] /= 2
        own = rows[:, start:]
        half = matmul(own, covariance) if isinstance(own, np.ndarray) else own @ covariance
        gram += matmul(half, b[:, part].toarray().T)
    return gram + gram.T if same else gram
