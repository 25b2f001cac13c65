"""The studentised projection test of separability, which needs no MLE.

It is that of Aston, Pigoli and Tavakoli (2017), "Tests for separability in nonparametric
covariance operators of random surfaces", extended to more than two axes. In the eigenbases of the
marginal covariances, the shares of the variance form a table, and under separability that table
is the product of its margins.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from numbers import Integral

import numpy as np

from kronfit.arrays import Array, Seed
from kronfit.errors import InputError, TooLargeError
from kronfit.matrix.hypothesis.montecarlo import simulate
from kronfit.matrix.hypothesis.subsets import NoTestError, Shape, by

MAX_AXES = 4
MAX_PROJECTIONS = 1024
COMPONENTS = 2
RANK_TOLERANCE = 1e-12  # the share of the variance that must lie outside the leading components


def checked_components(components: int | Sequence[int] | None, shape: Shape) -> Shape:
    """How many leading eigenvectors to use on each axis."""
    if len(shape) > MAX_AXES:
        raise TooLargeError(f"The projection test takes {MAX_AXES} axes; use method='core'.")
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


def contrast(batch: Array, components: Shape) -> tuple[Array, Array]:
    """The table less the product of its margins, and n times its covariance for normal data."""
    count, scores, margins = len(batch), batch, []
    for axis, keep in enumerate(components, start=2):
        fibres = np.moveaxis(batch, axis, -1).reshape(count, -1, batch.shape[axis])
        values, vectors = np.linalg.eigh(fibres.mT @ fibres)
        total = values.sum(axis=1, keepdims=True)
        margins.append(values[:, ::-1] / total)
        turned = np.moveaxis(scores, axis, -1)
        leading = np.ascontiguousarray(vectors[:, :, : -keep - 1 : -1])
        scores = turned.reshape(count, -1, turned.shape[-1]) @ leading
        scores = np.moveaxis(scores.reshape(*turned.shape[:-1], keep), -1, axis)
    table = (scores**2).sum(axis=1).reshape(count, -1) / total
    leads = [margin[:, :keep, None] for margin, keep in zip(margins, components, strict=True)]
    difference = table - reduce(_kron, leads)[..., 0]

    # To first order the difference is the table's interactions: the terms that are centred on
    # two axes or more. The table's entries are uncorrelated, with variance 2 share^2.
    maps = []
    for margin, lead in zip(margins, leads, strict=True):
        level = lead * margin[:, None]
        maps.append((level, lead * np.eye(*level.shape[1:]) - level))
        difference[margin[:, lead.shape[1] :].sum(axis=1) < RANK_TOLERANCE] = np.nan
    terms = [term for term in product((0, 1), repeat=len(maps)) if sum(term) >= 2]
    covariance = sum(
        reduce(_kron, [m[i] @ m[j].mT for m, i, j in zip(maps, left, right, strict=True)])
        for left, right in product(terms, repeat=2)
    )
    return difference, 2 * np.asarray(covariance)


def _kron(a: Array, b: Array) -> Array:
    return np.einsum("bij,bkl->bikjl", a, b).reshape(len(a), a.shape[1] * b.shape[1], -1)


def statistic(batch: Array, components: Shape, centre: Array | float = 0.0) -> Array:
    """The studentised distance of the contrast from `centre`; NaN where a margin lacks rank."""
    with np.errstate(all="ignore"):
        difference, covariance = contrast(batch, components)
        scale = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
        score = (difference - centre) / scale
        values, vectors = np.linalg.eigh(
            np.nan_to_num(covariance / scale[:, None] / scale[..., None])
        )
        values[values < 1e-14] = np.nan
        return batch.shape[1] * ((score[:, None] @ vectors)[:, 0] ** 2 / values).sum(axis=1)


def observe(residuals: Array, components: Shape) -> float:
    value = float(statistic(residuals[None], components)[0])
    if math.isnan(value):
        raise NoTestError(
            f"The leading {by(components)} components hold all the variance along an axis, so the "
            "projection test has nothing to compare them with. Use fewer components, or "
            "method='core'."
        )
    return value


def bootstrap(
    residuals: Array,
    basis: Array,
    components: Shape,
    simulations: int,
    rng: Seed,
    workers: int | None,
) -> Array:
    """The statistic of resampled residuals, centred on that of the data.

    `basis` holds orthonormal columns that span the design of the mean.
    """
    centre = contrast(residuals[None], components)[0]
    return simulate(
        partial(statistic, components=components, centre=centre),
        partial(_resample, residuals, basis),
        residuals.size + math.prod(components) ** 2,
        simulations,
        rng,
        workers,
    )


def _resample(residuals: Array, basis: Array, count: int, rng: np.random.Generator) -> Array:
    return remove_mean(residuals[rng.integers(len(residuals), size=(count, len(residuals)))], basis)


def remove_mean(batch: Array, basis: Array) -> Array:
    """The residuals of each data set from the orthonormal columns of `basis`."""
    flat = batch.reshape(*batch.shape[:2], -1)
    return (flat - basis @ (basis.T @ flat)).reshape(batch.shape)
