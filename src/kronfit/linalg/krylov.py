"""Conjugate gradients (Hestenes and Stiefel 1952), and the Lanczos matrices that come with it.

One recurrence serves a single vector and a block of them, one a row. The rows share products with
the matrix but not their search directions, so this is not the block method of that name.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal

from kronfit.arrays import Array
from kronfit.errors import ConvergenceError
from kronfit.linalg.blas import inner, routine

Operator = Callable[[Array], Array]
Visit = Callable[[int, Array], None] | None  # sees each step's number and residual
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


def _dots(a: Array, b: Array) -> Any:
    if a.ndim == 1:
        return np.float64(inner(a, b))
    if a.shape[1] < LONG:
        return np.einsum("ij,ij->i", a, b).astype(float)
    return np.array([inner(*rows) for rows in zip(a, b, strict=True)])


def _add(total: Array, scales: Array, x: Array) -> None:
    """total += scales x, row by row."""
    if x.ndim == 1:
        routine("axpy", x.dtype)(x, total, a=scales)
    elif x.shape[1] < LONG:
        total += scales.astype(x.dtype)[:, None] * x
    else:
        for row, scale, own in zip(total, scales, x, strict=True):
            routine("axpy", x.dtype)(own, row, a=scale)


def _unless_solved(values: Any, active: Any) -> Any:
    """Infinite in the rows that are solved, so that dividing by it leaves those as they are."""
    return np.where(active, values, np.inf) if active.ndim else values


def iterate(
    apply: Operator, rhs: Array, goal: Any, limit: int, floor: float = 0.0, visit: Visit = None
) -> Run:
    """At most `limit` steps towards A x = b, until each squared residual norm is down to `goal`.

    It stops early, and without an error, at a direction whose curvature is `floor` or less.
    """
    x, residual, direction = np.zeros_like(rhs, order="C"), rhs.copy(), rhs.copy()
    norms = [_dots(rhs, rhs)]
    lengths: list[Array] = []
    while len(lengths) < limit and np.count_nonzero(active := norms[-1] > goal):
        if visit:
            visit(len(lengths), residual)
        image = apply(direction)
        curvature = _unless_solved(_dots(direction, image), active)
        least = floor and floor * _dots(direction, direction)
        if np.count_nonzero(curvature > least) < active.size:
            break
        lengths.append(norms[-1] / curvature)
        _add(residual, -lengths[-1], image)
        _add(x, lengths[-1], direction)
        norms.append(_dots(residual, residual))
        beta = norms[-1] / _unless_solved(norms[-2], active)
        direction *= beta.astype(x.dtype)[:, None] if active.ndim else beta
        direction += residual
    return Run(x, np.reshape(lengths, (-1, *rhs.shape[:-1])), np.array(norms))


def conjugate_gradients(
    apply: Operator, rhs: Array, tolerance: float | Array, visit: Visit = None
) -> Run:
    """Solve A x = b for each row b, until its residual has fallen by the factor `tolerance`."""
    goal = tolerance**2 * _dots(rhs, rhs)
    run = iterate(apply, rhs, goal, MAX_STEPS, visit=visit)
    if not (run.residuals[-1] > goal).any():
        return run
    if len(run.lengths) == MAX_STEPS:
        raise ConvergenceError(f"Conjugate gradients did not converge in {MAX_STEPS} steps.")
    raise np.linalg.LinAlgError("the matrix is not positive definite")


def eigenvalues_exceed(apply: Operator, floor: float, b: Array, risk: float, limit: int) -> bool:
    """Whether all eigenvalues exceed `floor`; wrongly true with a chance below `risk`.

    `b` is standard normal. The residual is p(A) b for a polynomial p that is at least p(floor)
    below the floor, so a residual under risk p(floor) leaves b almost no part down there.
    """
    run = iterate(apply, b, (risk / 10) ** 2, limit, floor)
    p = direction = 1.0
    for alpha, beta in zip(run.lengths, run.residuals[1:] / run.residuals[:-1], strict=True):
        p = max(p - alpha * floor * direction, 0.0)
        direction = p + beta * direction
    return bool(run.residuals[-1] ** 0.5 < risk * p)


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
