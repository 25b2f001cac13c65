"""Proofs, from a nearly converged fit, that the maximum exists and that it is or is not unique.

A small residual alone proves nothing: it also tends to 0 when no maximum is attained. For
matrices, call a subspace U of the shorter axis *tight* if the samples map it into a subspace
that fills the same share of the longer axis. A bounded likelihood has a unique maximum exactly
when no proper subspace is tight. docs/existence.md has the arguments.
"""

from collections.abc import Sequence
from math import gcd, prod

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg.blas import along, eigh, matmul, routine
from kronfit.matrix.existence.descent import Descent, conjugate_gradients
from kronfit.matrix.samples import unfold
from kronfit.matrix.samples.source import Parts
from kronfit.matrix.samples.whitened import place

RISK = 1e-9  # the chance, over our own random numbers, that the curvature test passes wrongly
_FLAT = 1e-9
_MOST_DIMENSIONS = 300


def slack(descent: Descent, noise: float) -> float:
    """What rounding of the data can hide. A zero block filled with noise counts by its square."""
    return 10 * max(descent.frame.dims) * noise**2 + 1e-15


def is_bounded(descent: Descent, hidden: float) -> bool:
    """For matrices: a subspace that the samples shrink keeps the residual above gcd / m."""
    dims = descent.frame.dims
    if len(dims) != 2 or not descent.exact:
        return False
    # Some unbounded data sit exactly on the bound, so keep well clear of it.
    return min(dims) ** 0.5 * descent.residual / 2 + hidden < 0.8 * gcd(*dims) / max(dims)


def spreads_everywhere(descent: Descent, hidden: float) -> bool:
    """For matrices with a bounded likelihood: prove that no subspace is tight.

    A tight subspace splits each whitened sample Z into two blocks, up to the residual. An
    isolated eigenvector of Z'Z then lies in one block, and so do its images under all samples,
    back and forth. If those images have weight in every direction, there is no such split.
    """
    frame, short, long = descent.frame, descent.moving[0], descent.longest
    unit = frame.fibres[long]
    (square,) = frame.add_up(_first_square, short, combine=_first)
    m = len(square)
    values, vectors = scipy.linalg.eigh(square / unit, subset_by_index=(max(m - 5, 0), m - 1))
    gaps = np.diff(values)
    isolation = np.minimum(gaps, np.append(gaps[1:], np.inf))
    best = int(np.argmax(isolation))
    if not isolation[best] > 1e-8 * values[-1]:
        return False
    (error,) = descent.errors
    leak = max(frame.dims) * (unfold.norm(matmul(error, error)) ** 0.5 + hidden)
    blur = (2 * values[-1]) ** 0.5 / isolation[best]
    factor, source, target = vectors[:, best + 1 : best + 2], short, long
    for steps in range(1, 13):
        needed = 2 * leak * (blur + steps) ** 2 + 1e-11
        if needed > 0.5:
            return False
        weight = frame.add_up(images, factor, source, target)[0] / frame.fibres[source]
        m = len(weight)
        if unfold.cholesky(unfold.plus_identity(weight.copy(order="F"), -needed / m)) is not None:
            return True
        root, order, rank, _ = routine("pstrf")(weight, lower=1, tol=1e-12 / m)
        if not rank:
            return False
        source, target = target, source
        # Fewer columns give less weight everywhere, so the proof stands, and they cost less.
        rank = min(rank, 8 + int(10 * frame.dims[target] / frame.n))
        factor = np.empty((m, rank))
        factor[order - 1] = np.tril(root[:, :rank])
    return False


def _first(a: Parts, b: Parts) -> Parts:
    return a if a[0].any() else b


def _first_square(z: Array, short: int) -> Parts:
    return (unfold.gram(np.ascontiguousarray(z[:, 0]), short),)


def images(z: Array, factor: Array, source: int, target: int) -> Parts:
    return (unfold.half_gram(along(factor.T, z, place(source, z)), place(target, z)),)


def curves_everywhere(descent: Descent, hidden: float, rng: np.random.Generator) -> bool:
    """For any number of axes: show that the Hessian outweighs the gradient in all directions.

    Along a geodesic the curvature decays no faster than the spread of the direction allows, so
    above `floor` the objective turns upwards on every ray. Conjugate gradients cannot remove the
    part of a random vector that lies along an eigenvalue below the floor, and that part is
    smaller than RISK only with that probability.
    """
    dims = descent.frame.dims
    slope = unfold.norm(descent.pack(descent.errors)) + hidden
    floor = slope * (2 * sum(dims)) ** 0.5 * (2 + len(dims) ** 0.5) + 1e-13
    found = conjugate_gradients(
        descent.hessian, descent.random_tangent(rng), RISK / 10, _patience(dims), floor
    )
    return found.residual < RISK * found.survival


def _patience(dims: Sequence[int]) -> int:
    return 300 + 40 * max(dims)


def free_direction(descent: Descent, tolerance: float, rng: np.random.Generator) -> Array | None:
    """A random direction of no curvature, if moving along it leaves the data as they are.

    It has a part along every flat direction, so then all are exact symmetries, the objective
    curves upwards across them, and there is a whole set of maximisers.
    """
    x = descent.random_tangent(rng)
    size = unfold.norm(x)
    for _ in range(2):
        x = (
            x
            - conjugate_gradients(
                descent.hessian,
                descent.hessian(x),
                1e-14 * size,
                _patience(descent.frame.dims),
                _FLAT,
            ).x
        )
        length = unfold.norm(x)
        if length < 1e-6:
            return None
        if descent.disturbance(x) <= tolerance * max(length, 1.0):
            return x / length
    return None


def dimension_of_maximisers(
    descent: Descent, count: int, first: Array, tolerance: float, rng: np.random.Generator
) -> int | None:
    """The dimension of the space of free directions, of which `first` is a random one."""
    dims = descent.frame.dims
    if max(dims) ** 2 == count * prod(dims):  # a square unfolding: the other factors are free
        return sum(dims[k] * (dims[k] + 1) // 2 - 1 for k in descent.moving)
    if len(dims) == 2:
        return _count_by_blocks(descent, first, tolerance, rng)
    found = first[None]
    while len(found) <= _MOST_DIMENSIONS:
        if (x := free_direction(descent, tolerance, rng)) is None:
            return None
        for _ in range(2):
            x = x - (found @ x) @ found
        if unfold.norm(x) < 1e-6 + 1e3 * tolerance:
            return len(found)
        found = np.vstack([found, x / unfold.norm(x)])
    return None


def _count_by_blocks(
    descent: Descent, first: Array, tolerance: float, rng: np.random.Generator
) -> int | None:
    """The eigenspaces of one free direction are the blocks of the samples. Each has a free scale,
    and two equivalent blocks can also mix, in 1, 2 or 4 ways (real, complex or quaternion)."""
    (matrix,) = descent.unpack(first)
    values, basis = eigh(matrix)
    blur = max(1e-7, 100 * tolerance)
    starts = np.r_[0, np.flatnonzero(np.diff(values) > blur) + 1]
    pairs = np.triu_indices(len(starts), 1)
    others: list[Array] = []
    for _ in range(6):
        if (x := free_direction(descent, tolerance, rng)) is None:
            return None
        others.append(matmul(basis.T, matmul(descent.unpack(x)[0], basis)))
        stack = np.array(others)
        products = stack[:, None] * stack[None]
        sums = np.add.reduceat(np.add.reduceat(products, starts, axis=2), starts, axis=3)
        spectra = np.linalg.eigvalsh(sums[:, :, pairs[0], pairs[1]].transpose(2, 0, 1))
        ranks = (spectra > 100 * blur**2 + 1e-13 * spectra[:, -1:]).sum(axis=1)
        if ranks.max(initial=0) < len(others):
            return len(starts) - 1 + int(ranks.sum())
    return None
