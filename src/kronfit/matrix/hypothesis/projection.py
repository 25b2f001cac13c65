"""The studentised projection test of separability, which needs no MLE.

It is that of Aston, Pigoli and Tavakoli (2017), "Tests for separability in nonparametric
covariance operators of random surfaces", extended to more than two axes. In the eigenbases of the
marginal covariances, the shares of the variance form a table, and under separability that table
is the product of its margins.

The chi-square form uses the published directions. The bootstrap uses balanced ones, because the
published ones make it reject most true nulls when one factor is near the identity.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from numbers import Integral

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError, TooLargeError
from kronfit.matrix.hypothesis.batch_fit import triangle
from kronfit.matrix.hypothesis.montecarlo import Simulation
from kronfit.matrix.hypothesis.subsets import NoTestError, Shape
from kronfit.matrix.theory.thresholds import by
from kronfit.text import option

MAX_AXES = 4
MAX_PROJECTIONS = 1024
COMPONENTS = 2
RANK_TOLERANCE = 1e-12  # the share of the variance that must lie outside the leading components


def checked_components(components: int | Sequence[int] | None, shape: Shape) -> Shape:
    """How many leading eigenvectors to use on each axis."""
    if len(shape) > MAX_AXES:
        raise TooLargeError(
            f"The projection test takes {MAX_AXES} axes; use {option('method', 'core')}."
        )
    if components is None:
        return tuple(min(COMPONENTS, m - 1) for m in shape)
    counts = tuple(components) if isinstance(components, Sequence) else (components,) * len(shape)
    if len(counts) != len(shape) or not all(
        isinstance(count, Integral) and 1 <= count < m
        for count, m in zip(counts, shape, strict=True)
    ):
        raise InputError(
            f"components must be a whole number, or one for each axis, from 1 to one less than "
            f"the lengths {by(shape)}; got {components!r}."
        )
    if math.prod(counts) > MAX_PROJECTIONS:
        raise TooLargeError(f"{by(counts)} components are more than {MAX_PROJECTIONS} in all.")
    return counts


def contrast(batch: Array, components: Shape, balanced: bool = True) -> tuple[Array, Array]:
    """The table less the product of its margins, and n times its covariance for normal data."""
    count, rotated, margins = len(batch), batch, []
    for axis in range(2, batch.ndim):
        values, vectors = np.linalg.eigh(_gram(rotated, axis))
        total = values.sum(axis=1, keepdims=True)
        margins.append(np.maximum(values[:, ::-1], 0) / total)
        rotated = _project(rotated, vectors[..., ::-1], axis)
    if balanced:
        directions = _balanced_directions(rotated, margins, components)
    else:
        sizes = zip(batch.shape[2:], components, strict=True)
        directions = [np.broadcast_to(np.eye(*size), (count, *size)) for size in sizes]

    # To first order the difference is the table's interactions: the terms that are centred on
    # two axes or more. `maps` has, for each axis, the quadratic forms of its level and its rest.
    scores, leads, maps, lacking = rotated, [], [], np.zeros(count, bool)
    for axis, (margin, direction) in enumerate(zip(margins, directions, strict=True), start=2):
        scores = _project(scores, direction, axis)
        loads = direction.mT * np.sqrt(margin)[:, None]
        leads.append((loads**2).sum(axis=2, keepdims=True))
        level = leads[-1] * (margin[..., None] * np.eye(margin.shape[1])).reshape(count, 1, -1)
        maps.append((level, (loads[..., None] * loads[:, :, None]).reshape(level.shape) - level))
        lacking |= margin[:, loads.shape[1] :].sum(axis=1) < RANK_TOLERANCE
    difference = (scores**2).sum(axis=1).reshape(count, -1) / total - reduce(_kron, leads)[..., 0]
    difference[lacking] = np.nan
    terms = [term for term in product((0, 1), repeat=len(maps)) if sum(term) >= 2]
    covariance = sum(
        reduce(_kron, [m[i] @ m[j].mT for m, i, j in zip(maps, left, right, strict=True)])
        for left, right in product(terms, repeat=2)
    )
    return difference, 2 * np.asarray(covariance)


def _balanced_directions(rotated: Array, margins: list[Array], components: Shape) -> list[Array]:
    """Leading eigenvectors of each axis, with the other axes' components given equal weight.

    A plain margin is ruled by the other axis's leading components. Where its own eigenvalues are
    close, its leading vectors are then just those on which these components came out large, and
    the contrast is biased at every n. With these weights the noise of the margin is uncorrelated
    with that of the contrast. Under separability they leave the true eigenvectors as they are.
    """
    weighted, scales = rotated, []
    for axis, (margin, keep) in enumerate(zip(margins, components, strict=True), start=2):
        typical, rest = margin + RANK_TOLERANCE**2, margin[:, keep:] + RANK_TOLERANCE**2
        typical[:, keep:] = ((rest**2).sum(axis=1) / rest.sum(axis=1))[:, None]
        scales.append(np.sqrt(typical))
        others = [k for k in range(1, rotated.ndim) if k != axis]
        weighted = weighted / np.expand_dims(scales[-1], others)
    grams = [_gram(weighted, k) * s[:, None] * s[..., None] for k, s in enumerate(scales, start=2)]
    return [
        np.linalg.eigh(np.nan_to_num(gram))[1][..., : -keep - 1 : -1]
        for gram, keep in zip(grams, components, strict=True)
    ]


def _gram(batch: Array, axis: int) -> Array:
    fibres = np.moveaxis(batch, axis, -1).reshape(len(batch), -1, batch.shape[axis])
    return fibres.mT @ fibres


def _project(batch: Array, vectors: Array, axis: int) -> Array:
    turned = np.moveaxis(batch, axis, -1)
    scores = turned.reshape(len(batch), -1, turned.shape[-1]) @ np.ascontiguousarray(vectors)
    return np.moveaxis(scores.reshape(*turned.shape[:-1], -1), -1, axis)


def _kron(a: Array, b: Array) -> Array:
    return np.einsum("bij,bkl->bikjl", a, b).reshape(len(a), a.shape[1] * b.shape[1], -1)


def statistic(
    batch: Array, components: Shape, centre: Array | float = 0.0, balanced: bool = True
) -> Array:
    """The studentised distance of the contrast from `centre`; NaN where a margin lacks rank."""
    with np.errstate(all="ignore"):
        difference, covariance = contrast(batch, components, balanced)
        scale = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
        score = (difference - centre) / scale
        values, vectors = np.linalg.eigh(
            np.nan_to_num(covariance / scale[:, None] / scale[..., None])
        )
        values[values < 1e-14] = np.nan
        return batch.shape[1] * ((score[:, None] @ vectors)[:, 0] ** 2 / values).sum(axis=1)


def thin(residuals: Array, components: Shape) -> Array:
    """Coordinates in the span of the samples along each long axis. No statistic here changes."""
    for axis, keep in enumerate(components, start=1):
        turned = np.moveaxis(residuals, axis, 0)
        if keep < turned[0].size < len(turned):
            spanned = triangle(turned.reshape(len(turned), -1)).reshape(-1, *turned.shape[1:])
            residuals = np.moveaxis(spanned, 0, axis)
    return residuals


def observe(residuals: Array, components: Shape, balanced: bool = True) -> float:
    value = float(statistic(residuals[None], components, balanced=balanced)[0])
    if math.isnan(value):
        raise NoTestError(
            f"The leading {by(components)} components hold all the variance along an axis, so the "
            "projection test has nothing to compare them with. Use fewer components, or "
            f"{option('method', 'core')}."
        )
    return value


def bootstrap(residuals: Array, basis: Array, components: Shape, simulation: Simulation) -> Array:
    """The statistic of resampled residuals, centred on that of the data.

    `basis` holds orthonormal columns that span the design of the mean.
    """
    centre = contrast(residuals[None], components)[0]
    forms = sum(keep * m * m for keep, m in zip(components, residuals.shape[1:], strict=True))

    def resample(count: int, rng: np.random.Generator) -> Array:
        batch = residuals[rng.integers(len(residuals), size=(count, len(residuals)))]
        flat = batch.reshape(*batch.shape[:2], -1)
        return (flat - basis @ (basis.T @ flat)).reshape(batch.shape)

    centred = partial(statistic, components=components, centre=centre)
    return simulation.run(centred, resample, residuals.size + math.prod(components) ** 2 + forms)
