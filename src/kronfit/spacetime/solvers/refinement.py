"""Solves by conjugate gradients, in whitened variables, for both iterative solvers."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.krylov import conjugate_gradients
from kronfit.spacetime.fields.grid import Projection
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.solvers.base import PLAIN, Posterior, Solver, Stopping


class Whitener(Protocol):
    """A change of variable x = R z under which the posterior precision, M, is near I."""

    projections: list[Projection]

    def colour(self, z: Array) -> list[Array]: ...
    def uncolour(self, cells: Sequence[Array]) -> Array: ...
    def whiten(self, cells: Sequence[Array]) -> Array: ...
    def rows(self, cells: Sequence[Array]) -> Array: ...
    def apply(self, z: Array) -> Array: ...


class KrylovSolver(Solver):
    """`probes` are their number in a full evaluation, and in a rough one. The Krylov steps may run
    in `single` precision."""

    exact = False

    def __init__(self, size: int, seed: int, probes: tuple[int, int], single: bool) -> None:
        self.size, self.seed, self.probes = size, seed, probes
        self.dtype: Any = np.float32 if single else np.float64
        self.solutions: dict[str, list[Array]] = {}
        self.can_be_rough = probes[1] < probes[0]


class KrylovPosterior(Posterior):
    _solver: KrylovSolver
    _white: Whitener
    #: The log-determinant by each probe.
    _logdets: Any

    @abstractmethod
    def _signal(self) -> float:
        """A bound on the eigenvalues of K W."""

    def logdet(self) -> float:
        return float(self._logdets.mean())

    def logdet_error(self) -> float:
        return float(self._logdets.std(ddof=1) / np.sqrt(len(self._logdets)))

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        solver, result, signal = self._solver, np.empty_like(block), self._signal()
        safe = np.clip(0.03 / (1 + signal), 1e-12, 1e-5)
        accuracy = np.where(stopping.accuracy, stopping.accuracy, safe)
        for part in blocks(len(block), solver.size):
            key = f"{stopping.key} {len(block)} {part.start}"
            rhs = self._white.whiten([p.scatter(block[part]) for p in self._white.projections])
            goal = np.broadcast_to(accuracy, len(block))[part] * _norms(rhs)
            z, residual = np.zeros_like(rhs), rhs
            if stopping.key and key in solver.solutions:
                z = self._white.uncolour(solver.solutions.pop(key))
                residual = rhs - self._white.apply(z)
                worse = _norms(residual) > _norms(rhs)
                z[worse], residual[worse] = 0.0, rhs[worse]
            goal = np.maximum(goal, stopping.reduction * _norms(residual))
            floor = 1e-5 if solver.dtype == np.float32 else 1e-12
            for _ in range(10):  # refinement, since the steps may be in single precision
                size = np.maximum(_norms(residual), 1e-300)
                unit, wanted = (residual / size[:, None]).astype(solver.dtype), goal / size
                run = conjugate_gradients(self._white.apply, unit, np.maximum(wanted, floor))
                z += run.solution * size[:, None]
                if ((wanted >= floor) | (goal == 0)).all():
                    break
                residual = rhs - self._white.apply(z)
            cells = self._white.colour(z)
            if stopping.key:
                solver.solutions[key] = cells
            result[part] = self._white.rows(cells)
        return result


def _norms(block: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", block, block))
