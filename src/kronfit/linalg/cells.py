"""The covariance of a list of cells of a grid: an operator, but no longer a Kronecker product."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from kronfit.arrays import Array, Seed
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg.blas import matmul
from kronfit.linalg.kronecker import Kronecker

BLOCK = 2**21  # numbers held at once in a product
GATHER_COST = 50  # of looking up one entry of a factor, in multiplications by BLAS


class CellCovariance(LinearOperator):
    """Rows and columns of a `Kronecker`, picked by `positions` along each axis, with repeats."""

    def __init__(self, whole: Kronecker, positions: Sequence[Array]) -> None:
        lengths = dict(zip(whole.axes, map(len, positions), strict=True))
        if len(set(lengths.values())) > 1 or not len(positions[0]):
            raise InputError(f"Each axis needs one label for each cell; the lengths are {lengths}.")
        factors, self._positions = {}, []
        for (name, matrix), position in zip(whole.factors.items(), positions, strict=True):
            used, inverse = np.unique(position, return_inverse=True)
            factors[name] = matrix[np.ix_(used, used)]
            self._positions.append(inverse)
        self._grid = Kronecker(factors, whole.variance)  # only the levels that occur
        super().__init__(np.dtype(float), (len(positions[0]),) * 2)  # type: ignore[call-arg]

    def __repr__(self) -> str:
        return f"<Covariance of {self.shape[0]:,} cells of {' x '.join(self._grid.axes)}>"

    def _rows(self, rows: slice) -> Array:
        block = np.full((len(self._positions[0][rows]), self.shape[0]), self._grid.variance)
        for matrix, position in zip(self._grid.factors.values(), self._positions, strict=True):
            block *= matrix[np.ix_(position[rows], position)]
        return block

    def _matmat(self, block: Array) -> Array:
        if np.iscomplexobj(block):
            return self._matmat(block.real) + 1j * self._matmat(block.imag)
        block = np.asarray(block, dtype=float)
        (count, width), grid = block.shape, self._grid
        result = np.empty((count, width))
        # Scattered cells fill so little of the grid that it is cheaper to form rows as needed.
        by_rows = count**2 * (GATHER_COST * len(grid.axes) + width)
        if by_rows < grid.shape[0] * sum(grid.sizes) * width:
            step = max(1, BLOCK // count)
            for start in range(0, count, step):
                rows = slice(start, start + step)
                result[rows] = matmul(self._rows(rows), block)
            return result
        require_memory(24.0 * grid.shape[0], f"A product over {grid!r}", "Use fewer levels.")
        flat = self._flat()
        scatter = sparse.csc_array(
            (np.ones(count), flat, np.arange(count + 1)), shape=(grid.shape[0], count)
        )
        step = max(1, BLOCK // grid.shape[0])
        for start in range(0, width, step):
            columns = slice(start, start + step)
            result[:, columns] = grid.matmat(scatter @ block[:, columns])[flat]
        return result

    def _flat(self) -> Array:
        return np.ravel_multi_index(tuple(self._positions), self._grid.sizes)

    def _adjoint(self) -> "CellCovariance":
        return CellCovariance(self._grid._adjoint(), self._positions)

    _transpose = _adjoint

    def diagonal(self) -> Array:
        """The variance of each cell."""
        pairs = zip(self._grid.factors.values(), self._positions, strict=True)
        return self._grid.variance * np.prod([matrix[at, at] for matrix, at in pairs], axis=0)

    def dense(self) -> Array:
        """The full matrix over the listed cells."""
        size = self.shape[0]
        require_memory(16.0 * size**2, f"A dense {size:,} x {size:,} matrix", "Use @ instead.")
        return self._rows(slice(None))

    def sample(self, size: int | None = None, *, rng: Seed = 0) -> Array:
        """Zero-mean normal draws, as `Kronecker.sample`. A repeated cell repeats its value."""
        return self._grid.sample(size, rng=rng)[..., self._flat()]
