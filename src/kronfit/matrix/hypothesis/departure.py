"""How far a sample covariance is from a Kronecker product, in the Frobenius norm.

This is the expansion of Van Loan and Pitsianis (1993), found from products with the samples.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from kronfit.arrays import Array
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import along, eigh, inner, matmul
from kronfit.matrix.hypothesis.batch_fit import triangle
from kronfit.matrix.hypothesis.montecarlo import compress

TERMS = 5
DENSE_UP_TO = 6  # the length of an axis whose operator is formed in full


@dataclass(frozen=True)
class Departure:
    """Shares of the sample covariance's sum of squares.

    `share` is that of the nearest Kronecker product. For matrices, `spectrum` holds that of each
    leading term in the best expansion as a sum of products, so it begins with `share`. For
    tensors it has one row for each axis, which splits that axis from all the others.
    """

    share: float
    spectrum: Array

    def to_dict(self) -> dict[str, Any]:
        return {"share": self.share, "spectrum": self.spectrum.tolist()}

    def __str__(self) -> str:
        text = f"The nearest Kronecker product explains {self.share:.1%} of the sample covariance"
        if self.spectrum.ndim == 1:
            text += "; further terms add " + ", ".join(f"{s:.1%}" for s in self.spectrum[1:])
        return text + ". Sampling noise counts as unexplained."


def measure(samples: Array, terms: int = TERMS) -> Departure:
    """For zero-mean samples. The covariance itself is never formed."""
    samples = compress(samples / np.abs(samples).max())
    rows = samples.reshape(len(samples), -1)
    gram = matmul(rows, rows.T)
    total, shape = inner(gram, gram), samples.shape[1:]
    if len(shape) == 2:
        spectrum = _spectrum(samples, int(np.argmin(shape)), terms) / total
        return Departure(min(float(spectrum[0]), 1.0), spectrum)
    spectra = [_spectrum(samples, axis, terms) / total for axis in range(len(shape))]
    padded = np.array([np.pad(row, (0, terms - len(row))) for row in spectra])
    return Departure(min(_nearest(samples) / total, 1.0), padded)


def _spectrum(samples: Array, axis: int, terms: int) -> Array:
    """The squared singular values of the map X -> sum of Y' X Y, with Y unfolded along `axis`."""
    count, size = len(samples), samples.shape[axis + 1]
    tall = np.moveaxis(samples, axis + 1, 0).reshape(size * count, -1)
    if tall.shape[1] > len(tall):
        tall = np.ascontiguousarray(triangle(tall.T).T)  # only tall tall' matters
    require_memory(8.0 * tall.shape[1] ** 2, "The size of the departure", "Use fewer levels.")
    wide = tall.reshape(size, -1)

    def apply(flat: Array) -> Array:
        middle = matmul(tall.T, matmul(flat.reshape(size, size), wide).reshape(tall.shape))
        return matmul(matmul(tall, middle).reshape(wide.shape), wide.T).ravel()

    cells = size * size
    if size <= DENSE_UP_TO or 2 * terms >= cells:
        values = eigh(np.array([apply(unit) for unit in np.eye(cells)]))[0]
    else:
        operator = LinearOperator((cells, cells), matvec=apply, dtype=float)
        start = np.random.default_rng(0).standard_normal(cells)
        values = eigsh(operator, terms, which="LA", v0=start, tol=1e-4, return_eigenvectors=False)
    return np.maximum(np.sort(values)[::-1][:terms], 0)


def _nearest(samples: Array) -> float:
    """The sum of squares of the nearest product of all the axes, by alternating least squares."""
    factors = [np.eye(size) / math.sqrt(size) for size in samples.shape[1:]]
    previous = 0.0
    for _ in range(500):
        for axis in range(len(factors)):
            weighted = samples
            for other, factor in enumerate(factors):
                weighted = weighted if other == axis else along(factor, weighted, other + 1)
            best = unfold.cross(weighted, samples, axis + 1)
            squares = inner(best, best)
            factors[axis] = best / math.sqrt(squares)
        if squares - previous <= 1e-12 * squares:
            break
        previous = squares
    return squares
