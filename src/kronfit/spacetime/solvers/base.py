"""What a solver must provide.

Everything is stated on the data's rows. K is the prior covariance of the random part of eta, W
the diagonal matrix of weights, V = (K^-1 + W)^-1 and G = W - W V W. K is never inverted.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul
from kronfit.spacetime.fields.targets import blocks

MAX_SIGNAL = 300  # the ratio of signal to noise past which single precision loses too many digits


class Sweep(NamedTuple):
    """diag(V), and the gradient of the log-determinant in the parameters at fixed weights."""

    variances: Array
    gradient: Array


class Stopping(NamedTuple):
    """When an iterative solve may stop. The exact solvers ignore it.

    It starts from the last answer to the same `key`. It stops when each residual is `accuracy`
    times its right-hand side, or `reduction` times what it was at the start. An accuracy of 0
    lets K (b - W x) stand for x, although that magnifies the error by the signal-to-noise ratio.
    """

    key: str | None = None
    accuracy: float | Array = 0.0
    reduction: float = 0.0


PLAIN = Stopping()


class Columns:
    """Z, from a sparse matrix with a row for each row of the data, or from dense vectors."""

    def __init__(self, given: Array | sparse.csr_array) -> None:
        self._given, self._cast = given, dict[Any, tuple[Any, Any]]()

    @cached_property
    def dense(self) -> Array:
        """One column in each row."""
        return self._given if isinstance(self._given, np.ndarray) else self._given.T.toarray("C")

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return (
            sparse.csr_array(self._given.T) if isinstance(self._given, np.ndarray) else self._given
        )

    def cast(self, dtype: Any) -> tuple[Any, Any]:
        """`matrix` and its transpose. They are kept, since making them outweighs a product."""
        if dtype not in self._cast:
            self._cast[dtype] = (matrix := self.matrix.astype(dtype, copy=False)), matrix.T
        return self._cast[dtype]

    def project(self, block: Array) -> Array:
        """Z'b for each vector b."""
        if isinstance(self._given, np.ndarray):
            return matmul(block, self._given.T)
        transposed = self._given.T
        return np.array([transposed @ vector for vector in block])


class Posterior(ABC):
    """The factorisation for one set of parameters and weights.

    Any step may raise `np.linalg.LinAlgError` to say that K^-1 + W is not positive definite.
    """

    #: Each is a `Field`, or for the sparse solvers perhaps a `SummedField`.
    fields: Sequence[Any]
    weights: Array
    #: Whether accuracy was traded for time, by single precision or by fewer probes.
    rough = False

    @abstractmethod
    def logdet(self) -> float:
        """log det(I + K W)."""

    def logdet_error(self) -> float:
        """The Monte Carlo standard error of `logdet`."""
        return 0.0

    @abstractmethod
    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        """V b for each vector b."""

    @abstractmethod
    def sweep(self, parameters: int) -> Sweep: ...

    @abstractmethod
    def variance_at(self, targets: Sequence[Any]) -> Array:
        """The posterior variance of the sum of `fields` at new rows."""

    def times_prior(self, vector: Array) -> Array:
        """K times the vector, in double precision."""
        slopes = self.derivatives(vector)
        return np.sum([field.variance * slopes[field.grid.slot] for field in self.fields], axis=0)

    def derivatives(self, vector: Array) -> dict[int, Array]:
        """dK times the vector for each parameter, by slot."""
        return with_derivatives({}, self.fields, vector)

    def quadratics(self, block: Array, parameters: int) -> Array:
        """The sum of b' dK b over the vectors b, for each parameter."""
        sums = np.zeros(parameters)
        for field in self.fields:
            for part in blocks(len(block), field.grid.size):
                for slot, value in field.quadratics(field.scatter(block[part])).items():
                    sums[slot] += value
        return sums

    def unexplained(self, columns: Columns) -> "Unexplained":
        return OnRows(self, columns)


def with_derivatives(
    found: dict[int, Array], fields: Sequence[Any], vector: Array
) -> dict[int, Array]:
    """Add these fields' dK times the vector to what was `found`, by slot."""
    for field in fields:
        for slot, slope in field.derivatives(field.scatter(vector[None])).items():
            own = field.grid.projection.gather(slope)[0]
            found[slot] = found[slot] + own if slot in found else own
    return found


class Unexplained(ABC):
    """J = Z - V W Z: what the posterior leaves unexplained of further columns Z."""

    #: Z'W J.
    information: Array

    @abstractmethod
    def project(self, block: Array) -> Array:
        """J'b for each vector b."""

    @abstractmethod
    def expand(self, block: Array) -> Array:
        """J c for each vector c."""

    @abstractmethod
    def sweep(self, block: Array, parameters: int) -> Sweep:
        """Sums over the vectors c: of the squares of J c, and of b' dK b where b is W J c."""


class OnRows(Unexplained):
    def __init__(self, base: Posterior, columns: Columns) -> None:
        self._base, dense = base, columns.dense
        self._moved = dense - base.solve(dense * base.weights, Stopping("columns", 1e-9))
        self.information = columns.project(self._moved * base.weights)

    def project(self, block: Array) -> Array:
        return matmul(block, self._moved.T)

    def expand(self, block: Array) -> Array:
        return matmul(block, self._moved)

    def sweep(self, block: Array, parameters: int) -> Sweep:
        moved = self.expand(block)
        squares = np.einsum("ij,ij->j", moved, moved)
        moved *= self._base.weights
        return Sweep(squares, self._base.quadratics(moved, parameters))


class Wrapped(Posterior):
    """A posterior that adds to another, `base`, and by default passes the work on to it."""

    def __init__(self, base: Posterior, weights: Array, logdet: float = 0.0) -> None:
        self.base, self.weights, self.fields, self.rough = base, weights, base.fields, base.rough
        self._logdet = logdet

    def logdet(self) -> float:
        return self.base.logdet() + self._logdet

    def logdet_error(self) -> float:
        return self.base.logdet_error()

    def derivatives(self, vector: Array) -> dict[int, Array]:
        return self.base.derivatives(vector)

    def quadratics(self, block: Array, parameters: int) -> Array:
        return self.base.quadratics(block, parameters)

    def variance_at(self, targets: Sequence[Any]) -> Array:
        return self.base.variance_at(targets)


class Solver(ABC):
    """`grids` are the terms, in the order in which posteriors hold their fields."""

    name: str
    grids: Sequence[Any]
    exact = True
    can_be_rough = False
    #: The order of the matrices that take the time, which decides whether threads help.
    order: int = 0
    #: Whether it can keep two cores busy without the BLAS's threads.
    from_both_ends = False
    #: Whether several threads may predict from one posterior at once.
    can_be_shared = False

    @abstractmethod
    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        """`rough` allows a larger error, if that saves time."""


def noise_of(weights: Array, variance: float) -> Array:
    """1 / weight. A cell with no weight gets a noise so large that it changes no digit."""
    floor = (1e-8 if weights.dtype == np.float32 else 1e-20) / variance
    return 1 / np.where(np.abs(weights) < floor, floor, weights)


def filtered_diagonal(noise: Array, inverse: Array, times_prior: Array) -> Array:
    """diag(N - N G N) for G = (P + N)^-1, from diag(G) or, if that would cancel, from diag(G P)."""
    share = noise * inverse
    return noise * np.where(np.abs(share) < 0.5, 1 - share, times_prior)


class Cost(NamedTuple):
    """The predicted seconds of one evaluation with its gradient, and the peak bytes."""

    seconds: float
    memory: float


def seconds(flops: float = 0, entries: float = 0, calls: float = 0) -> float:
    """The time of matrix arithmetic, of passes over array entries, and of calls from Python."""
    return flops / 6e10 + entries * 1e-9 + calls * 1e-6
