"""Conjugate gradients and stochastic Lanczos quadrature: any model, at any size.

Each term is whitened by its exact posterior under the closest product weights D (see `modes`).
That leaves M = I + R' (A' W A - D) R, whose spectrum is narrow. Every estimate is the exact value
under D plus a Monte Carlo correction in M - I, from probes that stay fixed during the fit.
The log-determinant is that of Ubaru, Chen and Saad (2017).
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner
from kronfit.linalg.krylov import conjugate_gradients, inverse_root
from kronfit.spacetime.fields.grid import Grid
from kronfit.spacetime.fields.targets import Target, blocks, cross_cells, prior_variance
from kronfit.spacetime.solvers.base import PLAIN, Cost, Posterior, Solver, Stopping, Sweep, seconds
from kronfit.spacetime.solvers.modes import Modes, margins
from kronfit.spacetime.solvers.spectral import Spectral

SINGLE_FROM = 20_000  # cells, from which the Krylov steps run in single precision
DRAWS = 64  # for the variances of predictions


def probe_count(cells: int) -> int:
    """In standard errors the estimates' noise does not depend on size, so take what is cheap."""
    return int(np.clip(4e6 / cells, 16, 128))


class Iterative(Solver):
    name, exact = "iterative", False

    def __init__(self, grids: Sequence[Grid], seed: int) -> None:
        self.grids, self.seed = grids, seed
        self.size = sum(grid.size for grid in grids)
        self.order = max(
            int(np.sqrt(self.size)), *(max(grid.shape[1:], default=1) for grid in grids)
        )
        self.dtype = np.float32 if self.size >= SINGLE_FROM else np.float64
        self.solutions: dict[str, list[Array]] = {}
        self._scales: dict[tuple[int, int], Array] = {}
        # The number of probes in a full evaluation, and in a rough one.
        full = probe_count(self.size)
        self.probes = full, int(np.clip(2e5 / self.size, 2, full))
        self.can_be_rough = self.probes[1] < full

    @staticmethod
    def cost(grids: Sequence[Grid], columns: int) -> Cost:
        cells = sum(grid.size for grid in grids)
        steps = (5 if len(grids) == 1 else 25) * (probe_count(cells) / 2 + columns)
        parts = [Spectral.cost(grid, (), steps) for grid in grids]
        memory = sum(part.memory for part in parts) + 8 * cells * (20 + 3 * columns) + 4e8
        return Cost(sum(part.seconds for part in parts) + seconds(calls=2e4), memory)

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        modes = []
        for k, grid in enumerate(self.grids):
            cells = grid.projection.lumped(weights).reshape(grid.shape)
            by_time, *profiles = margins(np.maximum(cells, 0.0))
            scales = [self._scale((k, j), profile) for j, profile in enumerate(profiles)]
            modes.append(Modes(grid.at(theta), by_time, scales, floor=1e-12))
        return IterativePosterior(self, modes, weights, rough and self.can_be_rough)

    def _scale(self, key: tuple[int, int], profile: Array) -> Array:
        """The last scale while it is close, so that its eigenvectors stay of use."""
        scale, last = np.sqrt(np.maximum(profile, 1e-2)), self._scales.get(key)
        if last is None or np.sqrt(np.mean(np.log(scale / last) ** 2)) > 0.05:
            self._scales[key] = scale
        return self._scales[key]


class IterativePosterior(Posterior):
    def __init__(
        self, solver: Iterative, modes: Sequence[Modes], weights: Array, rough: bool
    ) -> None:
        self._solver, self._modes, self.weights = solver, modes, weights
        self.fields = [m.field for m in modes]
        self.rough, self._count = rough, solver.probes[rough]
        self._ends = np.cumsum([grid.size for grid in solver.grids])[:-1]
        self._projections = [grid.projection for grid in solver.grids]
        self._fitted = [m.weights() for m in modes]
        self._excess: dict[Any, Array] = {}
        if len(modes) == 1 and len(self._projections[0].index) == 1:
            cells = self._projections[0].squared.scatter(weights[None])
            excess = cells.reshape(self._fitted[0].shape) - self._fitted[0]
            self._excess = {np.dtype(t): excess.astype(t) for t in (float, solver.dtype)}

    def _colour(self, z: Array) -> list[Array]:
        parts = np.split(z, self._ends, axis=1)
        return [m.colour(part) for m, part in zip(self._modes, parts, strict=True)]

    def _whiten(self, cells: Sequence[Array]) -> Array:
        return _join([m.whiten(part) for m, part in zip(self._modes, cells, strict=True)])

    def _rows(self, cells: Sequence[Array]) -> Array:
        return np.sum([p.gather(x) for p, x in zip(self._projections, cells, strict=True)], axis=0)

    def _weigh(self, cells: Sequence[Array]) -> list[Array]:
        """(A' W A - D) times the vectors."""
        if self._excess:
            return [cells[0] * self._excess[cells[0].dtype]]
        rows = self._rows(cells) * self.weights
        return [
            (p.scatter(rows).reshape(x.shape) - fitted * x).astype(x.dtype)
            for p, fitted, x in zip(self._projections, self._fitted, cells, strict=True)
        ]

    def _apply(self, z: Array) -> Array:
        result = self._whiten(self._weigh(self._colour(z)))
        result += z
        return result

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        solver, result = self._solver, np.empty_like(block)
        signal = sum(m.values.max() * m.by_time.sum() for m in self._modes)
        safe = np.clip(0.03 / (1 + signal), 1e-12, 1e-5)
        accuracy = np.where(stopping.accuracy, stopping.accuracy, safe)
        for part in blocks(len(block), solver.size):
            key = f"{stopping.key} {len(block)} {part.start}"
            rhs = self._whiten([p.scatter(block[part]) for p in self._projections])
            goal = np.broadcast_to(accuracy, len(block))[part] * _norms(rhs)
            z, residual = np.zeros_like(rhs), rhs
            if stopping.key and key in solver.solutions:
                pairs = zip(self._modes, solver.solutions.pop(key), strict=True)
                z = _join([m.uncolour(x) for m, x in pairs])
                residual = rhs - self._apply(z)
                worse = _norms(residual) > _norms(rhs)
                z[worse], residual[worse] = 0.0, rhs[worse]
            goal = np.maximum(goal, stopping.reduction * _norms(residual))
            floor = 1e-5 if solver.dtype == np.float32 else 1e-12
            for _ in range(10):  # refinement, since the steps may be in single precision
                size = np.maximum(_norms(residual), 1e-300)
                unit, wanted = (residual / size[:, None]).astype(solver.dtype), goal / size
                run = conjugate_gradients(self._apply, unit, np.maximum(wanted, floor))
                z += run.solution * size[:, None]
                if ((wanted >= floor) | (goal == 0)).all():
                    break
                residual = rhs - self._apply(z)
            cells = self._colour(z)
            if stopping.key:
                solver.solutions[key] = cells
            result[part] = self._rows(cells)
        return result

    def _probes(self, count: int, stream: int) -> Iterator[Array]:
        """Signs on the cells, turned to the modes, so that they do not depend on the basis."""
        rng = np.random.default_rng([self._solver.seed, stream])
        for part in blocks(count, self._solver.size):
            parts = []
            for m in self._modes:
                signs = rng.integers(
                    2, size=(part.stop - part.start, m.field.grid.size), dtype="i1"
                )
                parts.append(m.rotate((2 * signs - 1).astype(self._solver.dtype), True))
            yield _join(parts)

    @cached_property
    def _probed(self) -> tuple[Array, Array, dict[int, float]]:
        """log det M from each probe, and the corrections to diag(V) and to the gradient."""
        count = self._count
        logdets, variances = [], np.zeros(len(self.weights))
        gradient = {slot: 0.0 for field in self.fields for slot in field.grid.slots}
        for z in self._probes(count, 0):
            run = conjugate_gradients(self._apply, z, 2e-3 * self._lowest)
            # z' (M - I) z has a known mean where M - I is diagonal on the cells; see `logdet`.
            logdets.append([run.quadrature(np.log), run.quadrature(lambda x: x - 1)])
            excess, coloured = run.solution - z, self._colour(z)
            plain = self._rows(coloured)
            variances += np.einsum("kn,kn->n", self._rows(self._colour(excess)), plain) / count
            if not self._excess:  # under D a row's several cells are not independent
                variances += np.einsum("kn,kn->n", plain, plain) / count
                for p, x in zip(self._projections, coloured, strict=True):
                    variances -= p.squared.gather(np.einsum("kts,kts->ts", x, x)[None])[0] / count
            parts = zip(*(np.split(x, self._ends, axis=1) for x in (excess, z)), strict=True)
            for m, (left, right) in zip(self._modes, parts, strict=True):
                left = m.dual(left)
                for slot, slope in m.field.derivatives(m.dual(right)).items():
                    gradient[slot] -= inner(left, slope) / count
        return np.concatenate(logdets, axis=1), variances, gradient

    @cached_property
    def _variances(self) -> list[Array]:
        return [m.variances() for m in self._modes]

    @cached_property
    def _lowest(self) -> float:
        """Roughly M's least eigenvalue: that of a missing cell which D takes as observed."""
        leverage = max((d * v).max() for d, v in zip(self._fitted, self._variances, strict=True))
        return float(np.clip(2 * (1 - leverage), 1e-3, 1.0))

    @cached_property
    def _logdets(self) -> Array:
        logs, traces = self._probed[0]
        if self._excess:
            known = inner(self._variances[0], self._excess[np.dtype(float)])
            logs = logs - 0.5 * (traces - known)
        return logs + sum(m.logdet for m in self._modes)

    def logdet(self) -> float:
        return float(self._logdets.mean())

    def logdet_error(self) -> float:
        return float(self._logdets.std(ddof=1) / np.sqrt(len(self._logdets)))

    def sweep(self, parameters: int) -> Sweep:
        _, variances, corrections = self._probed
        gradient = np.zeros(parameters)
        gradient[list(corrections)] = list(corrections.values())
        for m, p, own in zip(self._modes, self._projections, self._variances, strict=True):
            m.add_gradient(gradient)
            variances = variances + p.squared.gather(own[None])[0]
        return Sweep(variances, gradient)

    def variance_at(self, targets: Sequence[Target]) -> Array:
        """The variance under D, times the ratio that paired draws under W and under D show."""
        unexplained, approximate, actual, plain = np.zeros((4, len(targets[0])))
        for m, target in zip(self._modes, targets, strict=True):
            prior, posterior = m.read(target)
            unexplained += prior_variance(m.field, target) - prior
            approximate += posterior
        for z, draws in self._draws:
            for total, block in ((plain, z), (actual, draws)):
                parts = zip(self._modes, targets, np.split(block, self._ends, axis=1), strict=True)
                values = np.sum([cross_cells(m.field, t, m.dual(x)) for m, t, x in parts], axis=0)
                total += np.einsum("kn,kn->n", values, values)
        return unexplained + approximate * actual / np.maximum(plain, 1e-300)

    @cached_property
    def _draws(self) -> list[tuple[Array, Array]]:
        count = max(DRAWS, 2 * probe_count(self._solver.size))
        return [
            (z, inverse_root(self._apply, z, 1e-2 * self._lowest**0.5))
            for z in self._probes(count, 1)
        ]


def _norms(block: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", block, block))


def _join(parts: Sequence[Array]) -> Array:
    flat = [part.reshape(len(part), -1) for part in parts]
    return flat[0] if len(flat) == 1 else np.hstack(flat)
