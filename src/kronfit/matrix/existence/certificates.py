"""Proofs, from a nearly converged fit, that the maximum exists and is unique.

For matrices, a subspace of the shorter axis is *tight* if the samples map it into one that fills
the same share of the longer axis. A bounded likelihood has a unique maximum exactly when no proper
subspace is tight (King 1994; Amendola, Kohn, Reichenbach and Seigal 2021). The numerical tests of
that are our own. A small residual is not one: it also tends to 0 when no maximum is attained.
"""

from math import gcd

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg import krylov, unfold
from kronfit.linalg.blas import along, matmul, routine
from kronfit.linalg.symmetric import cholesky_or_none
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.samples.chunked import Sums
from kronfit.matrix.samples.whitened import place

RISK = 1e-9  # the chance, over our own random numbers, that the curvature test passes wrongly
_PRECISE_ENOUGH = 1e-12  # a residual this small counts as converged, whatever was asked for


def slack(descent: Descent) -> float:
    """What rounding of the data can hide. A zero block filled with noise counts by its square."""
    return 10 * max(descent.white.dims) * descent.white.noise**2 + 1e-15


def is_bounded(descent: Descent) -> bool:
    """For matrices: a subspace that the samples shrink keeps the residual above gcd / m."""
    dims = descent.white.dims
    if len(dims) != 2 or not descent.exact:
        return False
    # Some unbounded data sit exactly on the bound, so keep well clear of it.
    return min(dims) ** 0.5 * descent.residual / 2 + slack(descent) < 0.8 * gcd(*dims) / max(dims)


def spreads_everywhere(descent: Descent, rounding: float) -> bool:
    """For matrices with a bounded likelihood: prove that no subspace is tight.

    A tight subspace splits each whitened sample Z into two blocks, up to the residual. An
    isolated eigenvector of Z'Z then lies in one block, and so do its images under all samples,
    back and forth. If those images have weight in every direction, there is no such split.
    """
    white, short, long = descent.white, descent.moving[0], descent.longest
    unit = white.fibres[long]
    (square,) = white.add_up(  # Z'Z for the first sample that is not zero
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
    off_block = max(white.dims) * (unfold.norm(matmul(error, error)) ** 0.5 + rounding)
    sensitivity = (2 * values[-1]) ** 0.5 / isolation[best]
    factor, source, target = vectors[:, best + 1 : best + 2], short, long
    for steps in range(1, 13):
        needed = 2 * off_block * (sensitivity + steps) ** 2 + 1e-11
        if needed > 0.5:
            return False
        weight = white.add_up(images, factor, source, target)[0] / white.fibres[source]
        m = len(weight)
        if cholesky_or_none(unfold.plus_identity(weight.copy(order="F"), -needed / m)) is not None:
            return True
        root, order, rank, _ = routine("pstrf")(weight, lower=1, tol=1e-12 / m)
        if not rank:
            return False
        source, target = target, source
        # Fewer columns give less weight everywhere, so the proof stands, and they cost less.
        rank = min(rank, 8 + int(10 * white.dims[target] / white.n))
        factor = np.empty((m, rank))
        factor[order - 1] = np.tril(root[:, :rank])
    return False


def images(z: Array, factor: Array, source: int, target: int) -> Sums:
    return (unfold.half_gram(along(factor.T, z, place(source, z)), place(target, z)),)


def curves_everywhere(descent: Descent, rounding: float, rng: np.random.Generator) -> bool:
    """For any number of axes: show that the Hessian outweighs the gradient in all directions.

    Along a geodesic the curvature decays no faster than the direction's eigenvalues allow, so
    above `floor` the objective turns upwards on every ray.
    """
    dims = descent.white.dims
    slope = unfold.norm(descent.pack(descent.errors)) + rounding
    floor = slope * (2 * sum(dims)) ** 0.5 * (2 + len(dims) ** 0.5) + 1e-13
    probe = descent.random_tangent(rng)
    return krylov.eigenvalues_exceed(descent.hessian, floor, probe, RISK, step_limit(descent))


def step_limit(descent: Descent) -> int:
    """For conjugate gradients on the Hessian, where a proof depends on their convergence."""
    return 300 + 40 * max(descent.white.dims)


def is_unique(descent: Descent, bounded: bool, tolerance: float, rng: np.random.Generator) -> bool:
    """Whether the fit is at a unique maximum, by the cheapest certificate that applies."""
    noise = descent.white.noise
    if not (descent.exact and descent.residual <= max(tolerance, 100 * noise, _PRECISE_ENOUGH)):
        return False
    if not descent.moving or (bounded and gcd(*descent.white.dims) == 1):
        return True  # one axis, or coprime lengths: no subspace can be tight
    rounding = slack(descent)
    if bounded and spreads_everywhere(descent, rounding):
        return True
    return curves_everywhere(descent, rounding, rng)
