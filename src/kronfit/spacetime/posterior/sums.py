"""The variance of weighted sums of eta over groups of rows, with no matrix on the rows."""

from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul, threads_for
from kronfit.linalg.cores import in_parallel
from kronfit.spacetime.fields.extension import AnyTarget, Covariances, extend, summing
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import (
    blocks,
    grouped,
)
from kronfit.spacetime.posterior.latent import STEP, Latent, RowBlock
from kronfit.spacetime.solvers.base import Stopping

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
            targets = [target.take(own) for target in latent.targets(rows)]
            some = rows.take(own), targets, group[own] - part.start, amounts[own]
            bent = curvature and Curvature(*(values[own] for values in curvature))
            found.append(_some_sums(latent, *some, bent, pivots))
    return SumErrors(*map(np.concatenate, zip(*found, strict=True)))


def _some_sums(
    latent: Latent,
    rows: Rows,
    whole: list[AnyTarget],
    group: Array,
    amounts: Array,
    curvature: Curvature | None,
    pivots: int,
) -> SumErrors:
    """In one pass over the rows, so that each of their covariances with the data is found once."""
    count, posterior = int(group.max()) + 1, latent.errors[1]
    samples = {}
    if curvature is not None:
        samples = _pivots(latent, rows, whole, group, amounts, curvature, pivots)

    def shares(block: RowBlock) -> tuple[Array, ...]:
        sums, curved = (group[block.rows], amounts[block.rows], count), np.zeros(count)
        cross = np.zeros((count, latent.model.n))
        for field, target in zip(posterior.fields, block.targets, strict=True):
            cross += extend(field, target).with_fitted(*sums)
        for k, members in enumerate(grouped(group[block.rows], count)):
            if curvature and k in samples and len(members):
                targets = [target.take(members) for target in block.targets]
                own = block.rows[members], block.by_smooths[:, members]
                curved[k] = samples[k].curved(targets, *own, amounts, curvature)
        return cross, curved, summing(*sums) @ block.effects.T

    cross, curved, effects = reduce(
        lambda total, own: tuple(map(np.add, total, own)),
        latent.by_block(shares, rows, whole, of_mean=curvature is not None),
    )
    terms = [extend(*pair) for pair in zip(posterior.fields, whole, strict=True)]
    weighted, workers = cross * posterior.weights, latent.workers(len(terms))
    priors = in_parallel(lambda term: term.sum_variances(group, amounts, count), terms, workers)
    prior = np.reshape(priors, (-1, count)).sum(axis=0)
    # Nearly all of the prior variance may cancel, so every digit counts.
    solved = posterior.solve(weighted, Stopping(accuracy=1e-13))
    linear = np.maximum(prior - (weighted * (cross - solved)).sum(axis=1), 0.0)
    kept = linear / np.maximum(prior, 1e-300)
    elasticities = _elasticities(latent, whole, group, amounts, kept * (curvature is not None))
    return SumErrors(linear, np.maximum(curved, 0.0), effects, elasticities)


def _elasticities(
    latent: Latent, whole: list[AnyTarget], group: Array, amounts: Array, kept: Array
) -> Array:
    """A sum that has `kept` most of its prior variance, as a far forecast does, is as uncertain in
    its variance as the prior is: through the ranges and correlations too."""
    slopes, rows = np.zeros((len(kept), len(latent.x))), np.flatnonzero(kept[group] > UNINFORMED)
    total, at = np.full(len(kept), 1e-300), latent.model.parameters.positions
    for field, target, nudged in zip(latent.fields, whole, latent.nudged, strict=True):
        if len(rows):
            some, sums = target.take(rows), (group[rows], amounts[rows], len(kept))
            total += (prior := extend(field, some).sum_variances(*sums))
            slopes[:, at(field.grid.scale_slots)] += prior[:, None]
            for j, moved in nudged:
                slopes[:, j] += (extend(moved, some).sum_variances(*sums) - prior) / STEP
    return matmul(slopes * (kept**2 / total)[:, None], latent.root)


class Pivots(NamedTuple):
    """A sample of a group's rows, with their weights, and their place among all the pivots.

    With c = bend_i bend_j cov(eta_i, eta_j), the curvature adds the sum over pairs of amount_i
    amount_j (exp(c) - 1 - c) / (bend_i bend_j), exactly so under the log link. The sum over j is
    whole, and that over i is from a systematic sample in proportion to the diagonal terms.
    """

    rows: Array
    weights: Array
    place: slice
    #: Each term's part of their posterior covariances.
    terms: list[Covariances]
    by_smooths: Array

    def curved(
        self,
        targets: list[AnyTarget],
        rows: Array,
        by_smooths: Array,
        amounts: Array,
        of: Curvature,
    ) -> float:
        """The part of that sum in which j is one of `rows`."""
        c = sum(term(self.place, rows, own) for term, own in zip(self.terms, targets, strict=True))
        c = c - matmul(self.by_smooths[:, self.place].T, by_smooths)
        c = np.where(self.rows[:, None] == rows, of.variance[rows], c)
        c *= np.outer(of.bend[self.rows], of.bend[rows])
        return float(self.weights @ _excess(c) @ _over(amounts[rows], of.bend[rows]))


def _pivots(
    latent: Latent,
    rows: Rows,
    whole: list[AnyTarget],
    group: Array,
    amounts: Array,
    of: Curvature,
    pivots: int,
) -> dict[int, Pivots]:
    """For the groups in which the link's curvature matters."""
    scaled, spread, samples = _over(amounts, of.bend), of.bend**2 * of.variance, {}
    size = np.abs(scaled) * _excess(spread)
    order = np.lexsort([group, *(i for t in latent.on_grids(rows) for i in t.index)])
    for k, members in enumerate(order[own] for own in grouped(group[order], group.max() + 1)):
        if not (size[members].any() and spread[members].max() > STRAIGHT):
            continue
        chosen, share = members, 1.0
        if len(members) > pivots:
            ends = np.cumsum(size[members])
            chosen = members[np.searchsorted(ends, (np.arange(pivots) + 0.5) / pivots * ends[-1])]
            share = ends[-1] / pivots / size[chosen]
        samples[k] = chosen, share * scaled[chosen]
    if not samples:
        return {}
    every, weights = np.concatenate([own[0] for own in samples.values()]), latent.posterior.weights
    terms = [extend(*pair) for pair in zip(latent.fields, whole, strict=True)]
    weighted = weights * sum(term.columns(every) for term in terms)
    explained = weighted - weights * latent.posterior.solve(weighted)
    covariances = [term.covariances(every, explained) for term in terms]
    by_smooths = np.empty((len(latent.smooths.vectors), len(every)))
    if len(by_smooths):
        for block in latent.blocks(rows.take(every), [t.take(every) for t in whole], errors=False):
            by_smooths[:, block.rows] = block.by_smooths
    spans = pairwise(np.cumsum([0, *(len(own[0]) for own in samples.values())]))
    places = zip(samples.items(), spans, strict=True)
    return {k: Pivots(*own, slice(*span), covariances, by_smooths) for (k, own), span in places}


def _over(amounts: Array, bend: Array) -> Array:
    return np.divide(amounts, bend, out=np.zeros_like(bend), where=bend != 0)


def _excess(c: Array) -> Array:
    return np.expm1(np.minimum(c, 300.0)) - c
