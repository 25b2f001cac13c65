"""A covariance that is a Kronecker product of named factors, and that of some of its cells."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from kronfit.arguments import whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg.blas import along, matmul
from kronfit.linalg.factor import (
    FactorCheck,
    NamedFactor,
    SingularError,
    TriangularFactor,
    real_array,
)

BLOCK = 2**21  # numbers held at once in a product over cells
GATHER_COST = 50  # of looking up one entry of a factor, in multiplications by BLAS


@dataclass(frozen=True, repr=False)
class KroneckerCheck:
    """One report for each factor, by axis. True when the product is a valid covariance."""

    factors: dict[str, FactorCheck]

    @property
    def ok(self) -> bool:
        return all(report.positive_semidefinite for report in self.factors.values())

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, axis: str) -> FactorCheck:
        return self.factors[axis]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.factors.values()))


class Kronecker(LinearOperator):
    """`variance` times the Kronecker product of `factors`, as a SciPy `LinearOperator`.

    The first axis varies slowest: this is the covariance of `x.ravel()` for an array `x` whose
    axes are in the order of `factors`. `labels` names the levels of any axis, and a factor that is
    a data frame brings its own. Each factor is factorised on first need, once.
    """

    def __init__(
        self,
        factors: Mapping[str, Any],
        variance: float = 1.0,
        labels: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        if not isinstance(factors, Mapping) or not factors:
            raise InputError(
                'Give factors by name, slowest first: Kronecker({"time": R_T, "site": R_S}).'
            )
        scale = real_array(variance, "The variance")
        if scale.ndim or scale < 0:
            raise InputError(f"The variance must be one number, 0 or more; got {variance!r}.")
        labels = labels or {}
        self.variance = float(scale)
        self._factors = {
            name: matrix
            if isinstance(matrix, NamedFactor)
            else NamedFactor(name, matrix, labels.get(name))
            for name, matrix in factors.items()
        }
        self._require_axes(labels)
        self.axes = tuple(self._factors)
        self.sizes = tuple(factor.size for factor in self._factors.values())
        super().__init__(np.dtype(float), (math.prod(self.sizes),) * 2)  # type: ignore[call-arg]

    @property
    def factors(self) -> dict[str, Array]:
        """The factors, by axis, read-only."""
        return {name: factor.matrix for name, factor in self._factors.items()}

    @property
    def labels(self) -> dict[str, tuple[Any, ...]]:
        """The labels of the axes that have them."""
        return {name: f.labels for name, f in self._factors.items() if f.labels is not None}

    def __repr__(self) -> str:
        axes = " x ".join(f"{name} ({f.size})" for name, f in self._factors.items())
        return f"<Kronecker {axes}, variance {self.variance:.6g}>"

    def check(self) -> KroneckerCheck:
        """Each factor's size, symmetry, unit diagonal, positive semidefiniteness and rank."""
        return KroneckerCheck({name: factor.check() for name, factor in self._factors.items()})

    def dense(self) -> Array:
        """The full matrix. No other method forms it."""
        size = self.shape[0]
        require_memory(
            8.0 * size**2, f"A dense {size:,} x {size:,} matrix", "Use @, solve() or block()."
        )
        return reduce(np.kron, self.factors.values(), np.full((1, 1), self.variance))

    def _matmat(self, block: Array) -> Array:
        if np.iscomplexobj(block):
            return self._matmat(block.real) + 1j * self._matmat(block.imag)
        grid = np.asarray(block, dtype=float).reshape(*self.sizes, block.shape[1])
        for axis, matrix in enumerate(self.factors.values()):
            grid = along(matrix, grid, axis)
        return self.variance * grid.reshape(block.shape)

    def _adjoint(self) -> "Kronecker":
        return self._map(lambda factor: factor.transpose(), self.variance)

    _transpose = _adjoint

    def solve(self, b: ArrayLike) -> Array:
        """The solution of `self @ x = b`, for a vector or for each column of a matrix."""
        block = real_array(b, "The right-hand side")
        if block.ndim not in (1, 2) or len(block) != self.shape[0]:
            raise self._wrong_length("a vector, or the columns of a matrix,", block)
        self._require_variance()
        solved = self._sweep([f.solve for f in self._factors.values()], block)
        return solved.T.reshape(block.shape) / self.variance

    def _sweep(self, steps: Iterable[Callable[[Array], Array]], block: Array) -> Array:
        """Apply one step along each axis of each column. The results come back as rows."""
        for step, size in zip(steps, self.sizes, strict=True):
            block = step(block.reshape(size, -1)).T
        return block.reshape(-1, self.shape[0])

    def logdet(self) -> float:
        """The logarithm of the determinant."""
        self._require_variance()
        per_cell = sum(factor.logdet() / factor.size for factor in self._factors.values())
        return self.shape[0] * (math.log(self.variance) + per_cell)

    def inverse(self) -> "Kronecker":
        """The precision matrix, which is again a Kronecker product."""
        self._require_variance()
        return self._map(lambda factor: factor.inverse(), 1 / self.variance)

    def cholesky(self) -> "Kronecker":
        """The lower triangular L with L L' equal to this matrix. `L.solve` whitens."""
        self._require_variance()
        return self._map(
            lambda f: TriangularFactor(f.name, f.cholesky(), f.labels), math.sqrt(self.variance)
        )

    def eigenvalues(self) -> Array:
        """All eigenvalues, in ascending order."""
        return np.sort(self._outer([factor.eigenvalues for factor in self._factors.values()]))

    def diagonal(self) -> Array:
        """The variance of each cell."""
        return self._outer([np.diag(matrix) for matrix in self.factors.values()])

    def _outer(self, vectors: list[Array]) -> Array:
        size = self.shape[0]
        require_memory(16.0 * size, f"A vector of {size:,} cells", "Work with each factor.")
        return reduce(np.kron, vectors, np.full(1, self.variance))

    def sample(self, size: int | None = None, *, rng: Seed = 0) -> Array:
        """Zero-mean normal draws: one vector, or `size` of them as rows.

        The default seed gives the same draws at every call. Pass a generator for new ones.
        """
        count, cells = 1 if size is None else whole_number("size", size, 0), self.shape[0]
        require_memory(24.0 * count * cells, f"{count:,} draws of {cells:,} cells", "Draw fewer.")
        grid = generator_from(rng).standard_normal((count, *self.sizes))
        for axis, factor in enumerate(self._factors.values(), start=1):
            grid = along(factor.root, grid, axis)
        draws = math.sqrt(self.variance) * grid.reshape(count, cells)
        return draws[0] if size is None else draws

    def logpdf(self, x: ArrayLike, mean: ArrayLike = 0.0) -> float | Array:
        """The normal log density of a vector, or of each row of a matrix."""
        rows, centre = real_array(x, "x"), real_array(mean, "The mean")
        if rows.ndim not in (1, 2) or rows.shape[-1] != self.shape[0]:
            raise self._wrong_length("a vector, or the rows of a matrix,", rows)
        if centre.shape not in ((), rows.shape[-1:], rows.shape):
            raise self._wrong_length("a mean that is one number, or a vector", centre)
        constant = self.logdet() + self.shape[0] * math.log(2 * math.pi)
        white = self._sweep([f.whiten for f in self._factors.values()], (rows - centre).T)
        density = -(constant + np.einsum("ij,ij->i", white, white) / self.variance) / 2
        return float(density[0]) if rows.ndim == 1 else density

    def entry(self, row: Mapping[str, Any], column: Mapping[str, Any]) -> float:
        """The covariance of two cells, each given as {axis: label}."""
        for cell in (row, column):
            self._require_axes(cell, every=True)
        return self.variance * math.prod(self._at(a, row[a], column[a]) for a in self.axes)

    def _at(self, axis: str, row: Any, column: Any) -> float:
        factor = self._factors[axis]
        return float(factor.matrix[tuple(factor.positions([row, column]))])

    def block(self, axis: str, row: Any, column: Any) -> "Kronecker":
        """The covariance between two levels of `axis`, as a product over the other axes."""
        self._require_axes([axis])
        rest = {name: factor for name, factor in self._factors.items() if name != axis}
        if not rest:
            raise InputError(f"{axis!r} is the only axis, so a block is one number. Use entry().")
        weight = self._at(axis, row, column)
        if weight < 0:
            first = next(iter(rest.values()))
            rest[first.name] = NamedFactor(first.name, -first.matrix, first.labels)
        return Kronecker(rest, self.variance * abs(weight))

    def select(self, levels: Mapping[str, Iterable[Any]]) -> "Kronecker":
        """The covariance of a smaller grid, given as {axis: labels}. Other axes stay whole."""
        self._require_axes(levels)
        factors = dict(self._factors)
        for name, wanted in levels.items():
            whole = factors[name]
            keep = whole.positions(wanted)
            labels = [whole.labels[i] for i in keep] if whole.labels else keep
            factors[name] = NamedFactor(name, whole.matrix[np.ix_(keep, keep)], labels)
        return Kronecker(factors, self.variance)

    def reorder(self, *axes: str) -> "Kronecker":
        """The same covariance with the axes in this order, slowest first."""
        self._require_axes(axes, every=True)
        return Kronecker({name: self._factors[name] for name in axes}, self.variance)

    def permutation(self, *axes: str) -> Array:
        """The indices `p` such that `x[p]` is the vector `x` in the order of `reorder(*axes)`."""
        self._require_axes(axes, every=True)
        grid = np.arange(self.shape[0]).reshape(self.sizes)
        return grid.transpose([self.axes.index(name) for name in axes]).ravel()

    def cells(self, table: Any) -> "CellCovariance":
        """The covariance of a list of cells, in the order given, repeats included.

        `table` is a data frame or a mapping, with a column of labels for each axis.
        """
        columns = getattr(table, "columns", table)
        self._require_axes([name for name in self.axes if name in columns], every=True)
        positions = [factor.positions(table[name]) for name, factor in self._factors.items()]
        return CellCovariance(self, positions)

    def _map(self, change: Callable[[NamedFactor], NamedFactor], variance: float) -> "Kronecker":
        return Kronecker({name: change(f) for name, f in self._factors.items()}, variance)

    def _require_axes(self, names: Iterable[str], every: bool = False) -> None:
        given, known = list(names), list(self._factors)
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"There is no axis {unknown[0]!r}. The axes are {known}.")
        if every and not len(given) == len(set(given)) == len(known):
            raise InputError(f"Name each of the axes {known} once; got {given}.")

    def _require_variance(self) -> None:
        if not self.variance:
            raise SingularError("The variance is 0, so the covariance has no inverse or density.")

    def _wrong_length(self, expected: str, got: Array) -> InputError:
        return InputError(
            f"Expected {expected} of length {self.shape[0]:,} for {self!r}, and got shape "
            f"{got.shape}. An array with those axes, in that order, needs ravel()."
        )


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
