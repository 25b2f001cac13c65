"""One named factor of a Kronecker product: its labels, and its factorisations, made once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.linalg.blas import eigh, routine
from kronfit.linalg.masked import in_memory
from kronfit.linalg.symmetric import cholesky_or_none
from kronfit.text import listed

EPS = float(np.finfo(float).eps)
TOLERANCE = 1e-8  # for symmetry, the unit diagonal and negative eigenvalues, on correlations


class SingularError(InputError):
    """A factor has no inverse."""


@dataclass(frozen=True)
class FactorCheck:
    """What `Kronecker.check` found for one factor. `rank` is None unless it is symmetric."""

    axis: str
    size: int
    symmetric: bool
    unit_diagonal: bool
    positive_semidefinite: bool
    rank: int | None

    def __str__(self) -> str:
        findings = [
            f"{self.size} x {self.size}",
            "symmetric" if self.symmetric else "NOT symmetric",
            "unit diagonal" if self.unit_diagonal else "diagonal not 1",
        ]
        if not self.positive_semidefinite:
            findings.append("NOT positive semidefinite")
        elif self.rank == self.size:
            findings.append("positive definite")
        else:
            findings.append(f"positive semidefinite, singular (rank {self.rank})")
        return f"{self.axis}: {', '.join(findings)}"


class NamedFactor:
    """A square matrix. Rank and sign are judged on its correlations, so units do not matter."""

    def __init__(self, name: str, matrix: Any, labels: Iterable[Any] | None = None) -> None:
        self.name = name
        self.matrix = real_array(
            matrix.toarray() if hasattr(matrix, "toarray") else matrix, f"The factor {name!r}"
        ).copy()
        shape = self.matrix.shape
        if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
            raise InputError(f"The factor {name!r} must be a square matrix; its shape is {shape}.")
        self.size = shape[0]
        self._rounding = (self.size + 50) * EPS  # the relative error of a computed eigenvalue
        self.labels = None if labels is None else _keys(labels)
        if hasattr(matrix, "columns"):
            self._take_labels(matrix)
        if self.labels is not None and not len(self.labels) == len(set(self.labels)) == self.size:
            raise InputError(
                f"The axis {name!r} needs {self.size} distinct labels, and has "
                f"{len(self.labels)}, of which {len(set(self.labels))} are distinct."
            )
        self.matrix.flags.writeable = False

    def _take_labels(self, frame: Any) -> None:
        unnamed = tuple(range(self.size))
        columns, rows = _keys(frame.columns), _keys(getattr(frame, "index", unnamed))
        if (order := column_order(rows, columns)) is not None:
            self.matrix = self.matrix[:, order]
        elif rows == unnamed:
            rows = columns
        elif columns not in (unnamed, rows):
            raise InputError(f"The rows and columns of the factor {self.name!r} differ in labels.")
        if rows != unnamed:
            if self.labels not in (None, rows):
                raise InputError(
                    f"The factor {self.name!r} carries labels, and labels= gives others, or "
                    "another order. Give them in one place."
                )
            self.labels = rows

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {label: i for i, label in enumerate(self.labels or range(self.size))}

    def positions(self, keys: Iterable[Any]) -> Array:
        """Where these labels lie. An axis with no labels has the labels 0, 1, 2 and so on."""
        wanted = _keys(keys)
        found = np.array([self._places.get(key, -1) for key in wanted], dtype=np.intp)
        if (found < 0).any():
            unknown = list(dict.fromkeys(wanted[i] for i in np.flatnonzero(found < 0)))
            raise InputError(
                f"The axis {self.name!r} has no {listed(unknown, 5)}. "
                f"It has {listed(self._places, 5)}."
            )
        return found

    @cached_property
    def _scale(self) -> Array:
        deviation = np.sqrt(np.abs(np.diag(self.matrix)))
        return np.where(deviation > 0, deviation, deviation.max() or 1.0)

    def _correlation(self) -> Array:
        return self.matrix / self._scale[:, None] / self._scale

    @cached_property
    def symmetric(self) -> bool:
        scaled = self._correlation()
        return bool(np.abs(scaled - scaled.T).max() <= TOLERANCE)

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        """The eigenpairs of the correlations, with values that are rounding error set to 0."""
        values, vectors = eigh(self._correlation())
        top = np.abs(values).max()
        values[(values > -TOLERANCE * top) & (values <= self._rounding * top)] = 0.0
        return values, vectors

    def check(self) -> FactorCheck:
        unit = bool(np.abs(np.diag(self.matrix) - 1).max() <= TOLERANCE)
        if not self.symmetric:
            return FactorCheck(self.name, self.size, False, unit, False, None)
        values = self._spectrum[0]
        rank = int(np.count_nonzero(values))
        return FactorCheck(self.name, self.size, True, unit, bool(values[0] >= 0), rank)

    def _require_symmetric(self) -> None:
        if not self.symmetric:
            raise InputError(
                f"The factor {self.name!r} is not symmetric, so it is not a covariance. "
                "Was only one triangle filled in? See check()."
            )

    @cached_property
    def _cholesky(self) -> Array | None:
        self._require_symmetric()
        scaled = self._correlation()
        if (lower := cholesky_or_none(scaled)) is not None:
            # The estimate of the condition number is cheap; only a doubtful one needs eigenvalues.
            rcond, _ = routine("pocon")(lower, np.abs(scaled).sum(axis=0).max(), uplo="L")
            if rcond > 100 * self._rounding or self._spectrum[0][0] > 0:
                return self._scale[:, None] * lower
        if (lowest := self._spectrum[0][0]) < 0:
            raise InputError(
                f"The factor {self.name!r} is not positive semidefinite (its correlations have "
                f"the eigenvalue {lowest:.3g}), so it is not a covariance. Correlations that were "
                "rounded, or estimated pair by pair, often do this."
            )
        return None

    def cholesky(self) -> Array:
        if self._cholesky is None:
            raise SingularError(
                f"The factor {self.name!r} is singular, so the covariance has no inverse, Cholesky "
                "factor or density. Two of its levels may coincide, or be perfectly correlated. "
                "Drop one with select(), or add a nugget to the diagonal. Products and samples "
                "still work."
            )
        return self._cholesky

    @cached_property
    def root(self) -> Array:
        """A square matrix R with R R' equal to the factor, which may be singular."""
        if self._cholesky is not None:
            return self._cholesky
        values, vectors = self._spectrum
        return self._scale[:, None] * vectors * np.sqrt(values)

    @cached_property
    def eigenvalues(self) -> Array:
        self._require_symmetric()
        return linalg.eigvalsh(self.matrix, check_finite=False)

    def solve(self, block: Array) -> Array:
        return linalg.cho_solve((self.cholesky(), True), block, check_finite=False)

    def whiten(self, block: Array) -> Array:
        return linalg.solve_triangular(self.cholesky(), block, lower=True, check_finite=False)

    def logdet(self) -> float:
        return 2 * float(np.log(np.diag(self.cholesky())).sum())

    def inverse(self) -> "NamedFactor":
        inverse = self.solve(np.eye(self.size))
        return NamedFactor(self.name, (inverse + inverse.T) / 2, self.labels)

    def transpose(self) -> "NamedFactor":
        return type(self)(self.name, self.matrix.T, self.labels)


class TriangularFactor(NamedFactor):
    """A Cholesky factor, its transpose or its inverse: triangular, with a positive diagonal."""

    def solve(self, block: Array) -> Array:
        lower = not np.triu(self.matrix, 1).any()
        return linalg.solve_triangular(self.matrix, block, lower=lower, check_finite=False)

    def logdet(self) -> float:
        return float(np.log(np.diag(self.matrix)).sum())

    def inverse(self) -> NamedFactor:
        return TriangularFactor(self.name, self.solve(np.eye(self.size)), self.labels)


def column_order(rows: Sequence[Any], columns: Sequence[Any]) -> list[int] | None:
    """The order that puts a table's columns as its rows, if they have the same distinct labels."""
    # A table read from a file has text for its header, even where its row labels are numbers.
    place = {str(label): i for i, label in enumerate(columns)}
    same = len(place) == len(columns) == len(rows) and set(place) == set(map(str, rows))
    return [place[str(label)] for label in rows] if same else None


def real_array(values: Any, what: str) -> Array:
    """`values` as finite floats."""
    try:
        array = in_memory(values)
        if array.dtype.kind == "c":
            raise TypeError("they are complex")
        array = array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must hold real numbers: {error}.") from None
    if not np.isfinite(array).all():
        where = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{what} has a missing or infinite value at position {where}.")
    return array


def _keys(values: Iterable[Any]) -> tuple[Any, ...]:
    """Labels as hashable Python values; a row of coordinates becomes a tuple."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"Expected a list of labels, and got {values!r}.")
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        values = values.astype("datetime64[us]")  # finer units would turn into integers
    if isinstance(values, np.ndarray):
        values = values.tolist()
    return tuple(_keys(v) if isinstance(v, list | np.ndarray) else v for v in values)
