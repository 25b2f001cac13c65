"""Conjugate gradients on a block of vectors, and the Lanczos matrices that come with it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh_tridiagonal

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.linalg.blas import inner, routine

Operator = Callable[[Array], Array]
MAX_STEPS = 3000
LONG = 5000  # from this length, one BLAS call a vector beats one NumPy call for the block


@dataclass(frozen=True)
class Run:
    """The solutions, one a row, and each step's length and squared residual norms."""

    solution: Array
    lengths: Array
    residuals: Array

    def spectra(self) -> Iterator[tuple[Array, Array]]:
        """The eigenvalues and eigenvectors of each row's Lanczos matrix."""
        for alpha, norms in zip(self.lengths.T, self.residuals.T, strict=True):
            alpha = alpha[alpha > 0]
            beta = norms[1 : len(alpha)] / norms[: len(alpha) - 1]
            diagonal = 1 / alpha + np.r_[0.0, beta / alpha[:-1]]
            yield eigh_tridiagonal(diagonal, np.sqrt(beta) / alpha[:-1])

    def quadrature(self, function: Operator) -> Array:
        """b' function(A) b for each row b."""
        sums = [vectors[0] ** 2 @ function(values) for values, vectors in self.spectra()]
        return self.residuals[0] * sums


def _dots(a: Array, b: Array) -> Array:
    if a.shape[1] < LONG:
        return np.einsum("ij,ij->i", a, b).astype(float)
    return np.array([inner(*rows) for rows in zip(a, b, strict=True)])


def _add(total: Array, scales: Array, x: Array) -> None:
    """total += scales x, row by row."""
    if x.shape[1] < LONG:
        total += scales.astype(x.dtype)[:, None] * x
    else:
        for row, scale, own in zip(total, scales, x, strict=True):
            routine("axpy", x.dtype)(own, row, a=scale)


def conjugate_gradients(
    apply: Operator,
    rhs: Array,
    tolerance: float | Array,
    visit: Callable[[int, Array], None] | None = None,
) -> Run:
    """Solve A x = b for each row b, until its residual has fallen by the factor `tolerance`."""
    x, residual, direction = np.zeros_like(rhs, order="C"), rhs.copy(), rhs.copy()
    norms = [_dots(rhs, rhs)]
    goal = tolerance**2 * norms[0]
    lengths: list[Array] = []
    while (active := norms[-1] > goal).any():
        if len(lengths) == MAX_STEPS:
            raise ConvergenceError(f"Conjugate gradients did not converge in {MAX_STEPS} steps.")
        if visit:
            visit(len(lengths), residual)
        image = apply(direction)
        curvature = np.where(active, _dots(direction, image), 1.0)
        if not (curvature > 0).all():
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        lengths.append(active * norms[-1] / curvature)
        _add(residual, -lengths[-1], image)
        _add(x, lengths[-1], direction)
        norms.append(_dots(residual, residual))
        direction *= (active * norms[-1] / np.where(active, norms[-2], 1)).astype(x.dtype)[:, None]
        direction += residual
    return Run(x, np.reshape(lengths, (-1, len(rhs))), np.array(norms))


def inverse_root(apply: Operator, rhs: Array, tolerance: float) -> Array:
    """A^(-1/2) b for each row b. A second pass rebuilds the Lanczos vectors, to save memory."""
    run = conjugate_gradients(apply, rhs, tolerance)
    weights = np.zeros_like(run.lengths)
    for row, (values, vectors) in enumerate(run.spectra()):
        steps = np.arange(len(values))
        scale = (-1.0) ** steps * np.sqrt(run.residuals[0, row] / run.residuals[steps, row])
        weights[steps, row] = scale * (vectors @ (vectors[0] / np.sqrt(values)))
    result = np.zeros_like(rhs, order="C")
    conjugate_gradients(apply, rhs, tolerance, lambda step, r: _add(result, weights[step], r))
    return result
