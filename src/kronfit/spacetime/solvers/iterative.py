"""Conjugate gradients and stochastic Lanczos quadrature: any model, at any size.

The terms are whitened, so that their posterior precision M has a narrow spectrum. Every estimate is
the exact value under the closest product weights D (see `modes`) plus a Monte Carlo correction,
from probes that stay fixed during the fit.
The log-determinant is that of Ubaru, Chen and Saad (2017).
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.cores import in_parallel, workers_for
from kronfit.linalg.krylov import conjugate_gradients, inverse_root
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.fields.targets import Target, blocks, cross_cells, prior_variance
from kronfit.spacetime.solvers.adapted import (
    Adapted,
    PriorPrecision,
    on_cells_of,
    unexplained_share,
)
from kronfit.spacetime.solvers.base import Cost, Posterior, Sweep, seconds
from kronfit.spacetime.solvers.modes import Modes, margins
from kronfit.spacetime.solvers.refinement import KrylovPosterior, KrylovSolver
from kronfit.spacetime.solvers.spectral import Spectral
from kronfit.spacetime.solvers.whitening import Whitening, join

SINGLE_FROM = 20_000  # cells, from which the Krylov steps run in single precision
#: A cell's weight over its prior precision given all the others: above the first it pays to adapt
#: the whitening, and below the second that would lose too many digits.
STRONG, ILL_CONDITIONED = 0.15, 1e-3
DRAWS = 64  # for the variances of predictions


def probe_count(cells: int) -> int:
    """In standard errors the estimates' noise does not depend on size, so take what is cheap."""
    return int(np.clip(4e6 / cells, 16, 128))


class Iterative(KrylovSolver):
    name = "iterative"
    grids: Sequence[Grid]

    def __init__(self, grids: Sequence[Grid], seed: int) -> None:
        self.grids, full = grids, probe_count(size := sum(grid.size for grid in grids))
        super().__init__(size, seed, (full, int(np.clip(2e5 / size, 2, full))), size >= SINGLE_FROM)
        self.order = max(
            int(np.sqrt(self.size)), *(max(grid.shape[1:], default=1) for grid in grids)
        )
        self._scales: dict[tuple[int, int], Array] = {}
        self._main = main = int(np.argmax([grid.size for grid in grids]))
        maps = {k: on_cells_of(grids[main], grid) for k, grid in enumerate(grids) if k != main}
        self._maps = {k: found for k, found in maps.items() if found is not None}
        self._strong: bool | None = None  # decided once, so that the Monte Carlo error is smooth

    @staticmethod
    def cost(grids: Sequence[Grid], columns: int) -> Cost:
        cells = sum(grid.size for grid in grids)
        steps = (5 if len(grids) == 1 else 25) * (probe_count(cells) / 2 + columns)
        parts = [Spectral.cost(grid, (), steps) for grid in grids]
        memory = sum(part.memory for part in parts) + 8 * cells * (20 + 3 * columns) + 4e8
        return Cost(sum(part.seconds for part in parts) + seconds(calls=2e4), memory)

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        cells = [np.maximum(g.projection.lumped(weights), 0.0).reshape(g.shape) for g in self.grids]
        main = self._modes(self._main, theta, cells[self._main])
        inverse, grid = PriorPrecision(main), self.grids[self._main]
        precision = inverse.diagonal.mean() / main.field.chain.innovation.mean()
        strength = cells[self._main].mean() / precision
        if self._strong is None:
            self._strong = bool(strength > STRONG)
        adapted = grid.direct and strength > ILL_CONDITIONED and (self._strong or self._maps)
        for k, spread in self._maps.items() if adapted else ():
            cells[k] *= unexplained_share(main, spread)
        modes = [
            main if k == self._main else self._modes(k, theta, own) for k, own in enumerate(cells)
        ]
        whitening = (
            Adapted(modes, weights, self.dtype, self._main, inverse, self._maps)
            if adapted
            else Whitening(modes, weights, self.dtype)
        )
        return IterativePosterior(self, whitening, weights, rough and self.can_be_rough)

    def _modes(self, k: int, theta: Array, weights: Array) -> Modes:
        by_time, *profiles = margins(weights)
        scales = [self._scale((k, j), profile) for j, profile in enumerate(profiles)]
        return Modes(self.grids[k].at(theta), by_time, scales, floor=1e-12)

    def _scale(self, key: tuple[int, int], profile: Array) -> Array:
        """The last scale while it is close, so that its eigenvectors stay of use."""
        scale, last = np.sqrt(np.maximum(profile, 1e-2)), self._scales.get(key)
        if last is None or np.sqrt(np.mean(np.log(scale / last) ** 2)) > 0.05:
            self._scales[key] = scale
        return self._scales[key]


class IterativePosterior(KrylovPosterior):
    fields: Sequence[Field]
    _white: Whitening

    def __init__(
        self, solver: Iterative, whitening: Whitening, weights: Array, rough: bool
    ) -> None:
        self._solver, self._white, self._modes = solver, whitening, whitening.modes
        self.fields, self.weights = [m.field for m in self._modes], weights
        self.rough, self._count = rough, solver.probes[rough]

    def _signal(self) -> float:
        return sum(m.values.max() * m.by_time.sum() for m in self._modes)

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
            yield join(parts)

    @cached_property
    def _probed(self) -> tuple[Array, Array, dict[int, float]]:
        """log det M from each probe, and the corrections to diag(V) and to the gradient."""
        workers, logdets = workers_for(self._solver.order), []
        variances = np.zeros(len(self.weights))
        gradient = {slot: 0.0 for field in self.fields for slot in field.grid.slots}
        for z in self._probes(self._count, 0):
            shares = np.array_split(z, min(workers, len(z)))
            for by_probe, products, forms in in_parallel(self._probe, shares, workers):
                logdets.append(by_probe)
                variances += products / self._count
                for slot, form in forms:
                    gradient[slot] -= form / self._count
        return np.concatenate(logdets, axis=1), variances, gradient

    def _probe(self, z: Array) -> tuple[list[Array], Array, list[tuple[int, float]]]:
        """What some of the probes add to each of those."""
        white = self._white
        run, coloured = conjugate_gradients(white.apply, z, 2e-3 * white.lowest), white.colour(z)
        pair = white.rows(white.colour(run.solution)), white.rows(coloured)
        products = np.einsum("kn,kn->n", *pair, dtype=float) - white.control(z, coloured)
        forms = [
            form
            for field, left, right in white.gradient_pairs(z, run.solution)
            for form in field.forms(left, right.reshape(-1, *field.grid.shape)).items()
        ]
        return [run.quadrature(np.log), run.quadrature(lambda x: x - 1)], products, forms

    @cached_property
    def _logdets(self) -> Array:
        logs, traces = self._probed[0]
        if (known := self._white.mean_excess()) is not None:  # z'(M - I) z is a control variate
            logs = logs - 0.5 * (traces - known)
        return logs + self._white.logdet

    def sweep(self, parameters: int) -> Sweep:
        _, variances, corrections = self._probed
        gradient = np.zeros(parameters)
        gradient[list(corrections)] = list(corrections.values())
        for m in self._modes:
            m.add_gradient(gradient)
        return Sweep(variances, gradient)

    def variance_at(self, targets: Sequence[Target]) -> Array:
        """The variance under D, times the ratio that paired draws under W and under D show."""
        unexplained, approximate, actual, plain = np.zeros((4, len(targets[0])))
        for m, target in zip(self._modes, targets, strict=True):
            prior, posterior = m.read(target)
            unexplained += prior_variance(m.field, target) - prior
            approximate += posterior
        for z, draws in self._draws:
            under_d = [m.dual(part) for m, part in self._white.split(z)]
            for total, duals in ((plain, under_d), (actual, self._white.duals(draws))):
                parts = zip(self.fields, targets, duals, strict=True)
                values = np.sum([cross_cells(*own) for own in parts], axis=0)
                total += np.einsum("kn,kn->n", values, values)
        return unexplained + approximate * actual / np.maximum(plain, 1e-300)

    @cached_property
    def _draws(self) -> list[tuple[Array, Array]]:
        count = max(DRAWS, 2 * probe_count(self._solver.size))
        return [
            (z, inverse_root(self._white.apply, z, 1e-2 * self._white.lowest**0.5))
            for z in self._probes(count, 1)
        ]
