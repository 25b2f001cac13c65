"""Products along one axis of an array, through its unfoldings, and small helpers for factors."""

from collections.abc import Sequence

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import along, eigh, inner, matmul, routine
from kronfit.linalg.symmetric import invert_triangle, mirror


def unfolded(z: Array, axis: int) -> Array:
    """The matrix with one row for each level of `axis`; a view for the first and the last."""
    m = z.shape[axis]
    if axis == z.ndim - 1:
        return z.reshape(-1, m).T
    return (np.moveaxis(z, axis, 0) if axis else z).reshape(m, -1)


def half_gram(z: Array, axis: int) -> Array:
    """The lower triangle of the sum of squares and products along `axis`."""
    rows, syrk = unfolded(z, axis), routine("syrk", z.dtype)
    if rows.flags.f_contiguous:
        return syrk(1.0, rows, lower=1)
    return syrk(1.0, rows.T, trans=1, lower=1)


def gram(z: Array, axis: int) -> Array:
    return mirror(half_gram(z, axis)).T


def cross(a: Array, b: Array, axis: int) -> Array:
    return matmul(unfolded(a, axis), unfolded(b, axis).T)


def lower_along(lower: Array, z: Array, axis: int) -> Array:
    """`along` for a lower triangular matrix. It may overwrite `z`."""
    m, trmm = len(lower), routine("trmm", z.dtype)
    if axis == z.ndim - 1:
        return trmm(1.0, lower, z.reshape(-1, m).T, lower=1, overwrite_b=1).T.reshape(z.shape)
    if axis == 0:
        done = trmm(1.0, lower, z.reshape(m, -1).T, side=1, lower=1, trans_a=1, overwrite_b=1)
        return done.T.reshape(z.shape)
    return along(lower, z, axis)


def each_along(matrices: Sequence[Array], z: Array) -> Array:
    """One matrix applied along each of the last axes of `z`."""
    for k, matrix in enumerate(matrices, z.ndim - len(matrices)):
        z = along(matrix, z, k)
    return z


def lower_product(a: Array, b: Array) -> Array:
    return routine("trmm", a.dtype)(1.0, a, b, lower=1)


def lower_inverse(lower: Array) -> Array:
    return invert_triangle(lower.copy("F"))


def row_squares(matrix: Array) -> Array:
    return np.einsum("ij,ij->i", matrix, matrix)


def norm(x: Array) -> float:
    return inner(x, x) ** 0.5


def margin(cells: Array, k: int) -> Array:
    """The sums over all axes but the k-th."""
    return cells.sum(axis=tuple(j for j in range(cells.ndim) if j != k))


def plus_identity(matrix: Array, weight: float = 1.0) -> Array:
    """Add a multiple of the identity in place."""
    matrix.flat[:: len(matrix) + 1] += weight
    return matrix


def exponential(step: Array) -> Array:
    """exp of a symmetric matrix; to second order only when it is small, which is much cheaper."""
    square = matmul(step, step)
    if norm(square) < 0.5:
        return plus_identity(0.5 * square + step)
    values, vectors = eigh(step)
    return matmul(vectors * np.exp(values), vectors.T)


def spectral_norm(matrix: Array) -> float:
    return float(np.abs(routine("syevd")(matrix.T, compute_v=0, lower=1)[0]).max())
