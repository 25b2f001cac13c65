"""Proof that the maximum is not unique, and the dimension of the set of maximisers.

At a maximum, the null space of the Hessian is tangent to that set. A *free direction* is a vector
of it along which the whitened data do not change at all.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg import krylov, unfold
from kronfit.linalg.blas import eigh, matmul
from kronfit.matrix.existence.certificates import images, step_limit
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.existence.witness import Evidence, Witness, witness_for
from kronfit.matrix.existence.zero_blocks import COARSEST
from kronfit.matrix.samples.residuals import Residuals
from kronfit.matrix.theory.verdict import Verdict

_FINEST = 3e-12  # a direction is never required to be more nearly free than this
_FLAT = 1e-9  # a curvature that counts as none
_MOST_DIMENSIONS = 300


def many_maximisers(
    residuals: Residuals, descent: Descent, tolerance: float, rng: np.random.Generator
) -> Evidence | None:
    """The verdict "nonunique", if the fit has converged and has a free direction."""
    tolerance = max(tolerance, _FINEST)
    converged = descent.exact and descent.residual < 10 * tolerance
    if not (converged and descent.moving and tolerance < COARSEST):
        return None
    directions = _free_directions(descent, tolerance, rng)
    if (first := next(directions, None)) is None:
        return None
    dims, witness = residuals.dims, None
    dimension: int | None
    if max(dims) ** 2 == residuals.count * residuals.size:  # the other factors are all free
        dimension = sum(dims[k] * (dims[k] + 1) // 2 - 1 for k in descent.moving)
    elif len(dims) == 2:
        dimension = _count_by_blocks(descent, first, directions, tolerance)
    else:
        dimension = _count_by_span(first, directions, tolerance)
    if len(dims) == 2:
        witness = _tight_block(residuals, descent, first)
    by_shape = residuals.generic_verdict is Verdict.NONUNIQUE
    return Evidence(Verdict.NONUNIQUE, witness, dimension, descent, by_shape)


def _free_directions(
    descent: Descent, tolerance: float, rng: np.random.Generator
) -> Iterator[Array]:
    """Random unit vectors of no curvature, for as long as each leaves the data as they are.

    Each has a part along every flat direction, so then all are exact symmetries, the objective
    curves upwards across them, and there is a whole set of maximisers.
    """
    hessian, limit = descent.hessian, step_limit(descent)
    while True:
        x = descent.random_tangent(rng)
        goal = (1e-14 * unfold.norm(x)) ** 2
        for _ in range(2):
            x = x - krylov.iterate(hessian, hessian(x), goal, limit, _FLAT).solution
            if (length := unfold.norm(x)) < 1e-6:
                return
            if descent.disturbance(x) <= tolerance * max(length, 1.0):
                yield x / length
                break
        else:
            return


def _count_by_span(first: Array, directions: Iterator[Array], tolerance: float) -> int | None:
    """Gram-Schmidt on free directions, until one adds nothing."""
    found = first[None]
    for x in islice(directions, _MOST_DIMENSIONS):
        for _ in range(2):
            x = x - (found @ x) @ found
        if unfold.norm(x) < 1e-6 + 1e3 * tolerance:
            return len(found)
        found = np.vstack([found, x / unfold.norm(x)])
    return None


def _count_by_blocks(
    descent: Descent, first: Array, directions: Iterator[Array], tolerance: float
) -> int | None:
    """The eigenspaces of one free direction are the blocks of the samples. Each has a free scale,
    and two equivalent blocks can also mix, in 1, 2 or 4 ways (real, complex or quaternion)."""
    (matrix,) = descent.unpack(first)
    values, basis = eigh(matrix)
    resolution = max(1e-7, 100 * tolerance)
    starts = np.r_[0, np.flatnonzero(np.diff(values) > resolution) + 1]
    pairs = np.triu_indices(len(starts), 1)
    others: list[Array] = []
    for x in islice(directions, 6):
        others.append(matmul(basis.T, matmul(descent.unpack(x)[0], basis)))
        stack = np.array(others)
        products = stack[:, None] * stack[None]
        sums = np.add.reduceat(np.add.reduceat(products, starts, axis=2), starts, axis=3)
        spectra = np.linalg.eigvalsh(sums[:, :, pairs[0], pairs[1]].transpose(2, 0, 1))
        ranks = (spectra > 100 * resolution**2 + 1e-13 * spectra[:, -1:]).sum(axis=1)
        if ranks.max(initial=0) < len(others):
            return len(starts) - 1 + int(ranks.sum())
    return None


def _tight_block(residuals: Residuals, descent: Descent, free: Array) -> Witness:
    """The zero block that a free direction shows, cut at the widest gap in its eigenvalues."""
    white, (short,), long = descent.white, descent.moving, descent.longest
    values, vectors = scipy.linalg.eigh(descent.unpack(free)[0])
    k = int(np.argmax(np.diff(values))) + 1
    (gram,) = white.add_up(images, vectors[:, :k], short, long)
    w = white.dims[long] * (white.dims[short] - k) // white.dims[short]
    bases = {short: vectors[:, :k], long: scipy.linalg.eigh(gram)[1][:, :w]}
    return witness_for(residuals, {j: matmul(white.whiteners[j].T, bases[j]) for j in (0, 1)})
