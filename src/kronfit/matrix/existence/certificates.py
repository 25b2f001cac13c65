"""Proofs, from a nearly converged fit, that the maximum exists and that it is or is not unique.

A small residual alone proves nothing: it also tends to 0 when no maximum is attained. For
matrices, call a subspace U of the shorter axis *tight* if the samples map it into a subspace
that fills the same share of the longer axis. A bounded likelihood has a unique maximum exactly
when no proper subspace is tight. docs/existence.md has the arguments.
"""

from math import gcd

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg import krylov, unfold
from kronfit.linalg.blas import along, matmul, routine
from kronfit.linalg.symmetric import cholesky_or_none
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.samples.chunked import Parts
from kronfit.matrix.samples.whitened import place

RISK = 1e-9  # the chance, over our own random numbers, that the curvature test passes wrongly
_PRECISE_ENOUGH = 1e-12  # a residual this small counts as converged, whatever was asked for


def slack(descent: Descent) -> float:
    """What rounding of the data can hide. A zero block filled with noise counts by its square."""
    return 10 * max(descent.frame.dims) * descent.frame.noise**2 + 1e-15


def is_bounded(descent: Descent) -> bool:
    """For matrices: a subspace that the samples shrink keeps the residual above gcd / m."""
    dims = descent.frame.dims
    if len(dims) != 2 or not descent.exact:
        return False
    # Some unbounded data sit exactly on the bound, so keep well clear of it.
    return min(dims) ** 0.5 * descent.residual / 2 + slack(descent) < 0.8 * gcd(*dims) / max(dims)


def spreads_everywhere(descent: Descent, hidden: float) -> bool:
    """For matrices with a bounded likelihood: prove that no subspace is tight.

    A tight subspace splits each whitened sample Z into two blocks, up to the residual. An
    isolated eigenvector of Z'Z then lies in one block, and so do its images under all samples,
    back and forth. If those images have weight in every direction, there is no such split.
    """
    frame, short, long = descent.frame, descent.moving[0], descent.longest
    unit = frame.fibres[long]
    (square,) = frame.add_up(  # Z'Z for the first sample that is not zero
        lambda z: (unfold.gram(np.ascontiguousarray(z[:, 0]), short),),
        combine=lambda a, b: a if a[0].any() else b,
    )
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
        if cholesky_or_none(unfold.plus_identity(weight.copy(order="F"), -needed / m)) is not None:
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
    probe = descent.random_tangent(rng)
    return krylov.eigenvalues_exceed(descent.hessian, floor, probe, RISK, step_limit(descent))


def step_limit(descent: Descent) -> int:
    """For conjugate gradients on the Hessian, where a proof depends on their convergence."""
    return 300 + 40 * max(descent.frame.dims)


def is_unique(descent: Descent, bounded: bool, tolerance: float, rng: np.random.Generator) -> bool:
    """Whether the fit is at a unique maximum, by the cheapest certificate that applies."""
    noise = descent.frame.noise
    if not (descent.exact and descent.residual <= max(tolerance, 100 * noise, _PRECISE_ENOUGH)):
        return False
    if not descent.moving or (bounded and gcd(*descent.frame.dims) == 1):
        return True  # one axis, or coprime lengths: no subspace can be tight
    hidden = slack(descent)
    if bounded and spreads_everywhere(descent, hidden):
        return True
    return curves_everywhere(descent, hidden, rng)
