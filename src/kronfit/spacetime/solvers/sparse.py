"""Exact for many areas and few times, where the areal kernel has a sparse precision.

Cut the map into strips, each of which touches only the next. The posterior precision is then block
tridiagonal, with a block for each strip at all times, and the work is linear in the strips. The
entries of the inverse come from Takahashi's recursion (Rue and Held 2005, chapter 2).
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

from kronfit.arrays import Array
from kronfit.kernels.factor import LARGE, Factor
from kronfit.linalg.blas import matmul
from kronfit.linalg.symmetric import invert
from kronfit.spacetime.fields.grid import Field, Grid
from kronfit.spacetime.fields.targets import Target
from kronfit.spacetime.solvers.base import PLAIN, Cost, Posterior, Solver, Stopping, Sweep, seconds
from kronfit.spacetime.solvers.precision import Bridge, add_time_gradient, tridiagonal

SMALLEST_BLOCK, SPARSE_FROM = 64, 200
Cut = tuple[list[Array], list[Array]]


def strips_of(grid: Grid) -> list[Array] | None:
    """The areas of each strip, if the section is one factor with a sparse precision."""
    factor = grid.dimensions[-1].factor
    if len(grid.shape) != 2 or (precision := factor.precision()) is None:
        return None
    links = (abs(precision) + sum(abs(factor.precision(name)) for name in factor.values)).tocsr()
    least = -(-SMALLEST_BLOCK // grid.times)
    choices = [_strips(links, order, least) for order in _orders(links)]
    return min(choices, key=lambda strips: sum(len(strip) ** 3 for strip in strips))


def _orders(links: Any) -> Iterator[Array]:
    """Sweeps across the map: from a corner, and from two of its sides, which is often narrower."""
    order = csgraph.reverse_cuthill_mckee(links, symmetric_mode=True)[::-1]
    yield order
    if len(order) < LARGE:
        return

    def steps(sources: Any) -> Array:
        return csgraph.dijkstra(links, indices=sources, unweighted=True, min_only=True)

    def farthest(distances: Array) -> int:
        return int(np.where(np.isfinite(distances), distances, -1).argmax())

    component = csgraph.connected_components(links)[1]
    first = farthest(steps(np.argmax(component == np.bincount(component).argmax())))
    opposite = farthest(steps(first))
    corner = farthest(steps(first) + steps(opposite))
    before = csgraph.breadth_first_order(links, corner)[1]
    for end in (first, opposite):
        side = [end]
        while side[-1] != corner:
            side.append(before[side[-1]])
        yield order[np.argsort(steps(side)[order], kind="stable")]


def _strips(links: Any, order: Array, least: int) -> list[Array]:
    links, ends = links[order][:, order], [0]
    last_link = np.maximum.accumulate(np.maximum.reduceat(links.indices, links.indptr[:-1])) + 1
    while ends[-1] < len(order):
        ends.append(
            min(max(ends[-1] + least, last_link[ends[-1] - 1] if ends[-1] else 0), len(order))
        )
    return [order[start:end] for start, end in pairwise(ends)]


class Sparse(Solver):
    name = "sparse"

    def __init__(self, grid: Grid, strips: Sequence[Array]) -> None:
        self.grids, self.strips = [grid], strips
        self.order = grid.times * max(map(len, strips))

    @staticmethod
    def cost(grid: Grid, strips: Sequence[Array], columns: int) -> Cost:
        sizes = np.array([len(strip) * grid.times for strip in strips], dtype=float)
        entries = float((sizes**2).sum())
        time = seconds(
            5 * (sizes**3).sum() + 4 * columns * entries, 15 * entries, 1500 + 150 * len(sizes)
        )
        return Cost(time, 8 * (entries + 8 * sizes.max() ** 2 + 4 * columns * grid.size))

    def condition(self, theta: Array, weights: Array, rough: bool = False) -> Posterior:
        return SparsePosterior(self.grids[0].at(theta), self.strips, weights)


def _cut(matrix: Any, strips: Sequence[Array]) -> Cut:
    """The dense blocks within each strip, and those of each strip with the one before."""
    sizes, entries = np.array([len(strip) for strip in strips]), matrix.tocoo()
    starts, before = np.cumsum(sizes) - sizes, np.r_[0, sizes[:-1]]
    row, column = np.argsort(np.concatenate(strips))[np.array(entries.coords)]
    k = np.repeat(np.arange(len(sizes)), sizes)[row]
    row, column, widths = row - starts[k], column - starts[k] + before[k], before + sizes
    ends, kept = np.cumsum(sizes * widths), column < widths[k]
    place = ends[k] + (row - sizes[k]) * widths[k] + column
    flat = np.bincount(place[kept], entries.data[kept], ends[-1])
    blocks = [own.reshape(h, -1) for own, h in zip(np.split(flat, ends[:-1]), sizes, strict=True)]
    pairs = list(zip(blocks, before, strict=True))
    return [block[:, b:] for block, b in pairs], [block[:, :b] for block, b in pairs[1:]]


def _link(space: Array, time: Array) -> Any:
    """Their Kronecker product, which is sparse unless that would cost more than it saves."""
    if len(space) * len(time) > SPARSE_FROM:
        return sparse.kron(space, sparse.coo_array(time), "csr")
    return (space[:, None, :, None] * time[:, None]).reshape(len(space) * len(time), -1)


class _Elimination:
    """Of space (x) time + diag(weights), with vectors as (k, areas, times)."""

    def __init__(self, cut: Cut, strips: Sequence[Array], time: Array, weights: Array) -> None:
        self._strips, self._time, self.logdet = strips, time, 0.0
        within, between = cut
        self._links = [_link(link, time) for link in between]
        self._inverses: list[Array] = []
        for k, strip in enumerate(strips):
            size, (i, j) = len(strip) * len(time), np.nonzero(within[k])
            block = np.zeros((size, size))
            if k:
                link = self._links[k - 1]
                block = -link @ (link @ self._inverses[-1]).T
            block.reshape(len(strip), len(time), len(strip), -1)[i, :, j] += (
                within[k][i, j, None, None] * time
            )
            block.reshape(-1)[:: size + 1] += weights[strip].ravel()
            inverse, logdet = invert(block.T)
            self._inverses.append(inverse.T)
            self.logdet += logdet

    def solve(self, b: Array) -> Array:
        parts: list[Array] = []
        for k, strip in enumerate(self._strips):
            rhs = b[:, strip].reshape(len(b), -1)
            if k:
                rhs = rhs - parts[-1] @ self._links[k - 1].T
            parts.append(matmul(rhs, self._inverses[k]))
        x = np.empty_like(b)
        for k in reversed(range(len(parts))):
            if k < len(self._links):
                parts[k] -= matmul(parts[k + 1] @ self._links[k], self._inverses[k])
            x[:, self._strips[k]] = parts[k].reshape(len(b), -1, b.shape[2])
        return x

    def _blocks(self) -> Iterator[tuple[int, Array, Array | None]]:
        """Last strip first: the inverse's block within it, and minus its block with the next."""
        within = self._inverses[-1]
        yield len(self._links), within, None
        for k in reversed(range(len(self._links))):
            gain = (self._links[k] @ self._inverses[k]).T
            across = matmul(gain, within)
            within = matmul(across, gain.T)
            within += self._inverses[k]
            yield k, within, across

    def select(self, cuts: Sequence[Cut]) -> tuple[Array, Array]:
        """The inverse's bands for each area, and their sums weighted by each sparse matrix."""
        times = len(self._time)
        bands = np.zeros((2, times, sum(map(len, self._strips))))
        sums = np.zeros((len(cuts), 2, times))

        def bands_of(block: Array) -> Array:
            x = block.reshape(len(block) // times, times, -1, times)
            beside = np.zeros((len(x), x.shape[2], times))
            beside[..., 1:] = (x.diagonal(1, 1, 3) + x.diagonal(-1, 1, 3)) / 2
            return np.stack([x.diagonal(0, 1, 3), beside])

        for k, within, across in self._blocks():
            own = bands_of(within)
            bands[:, :, self._strips[k]] = own.diagonal(0, 1, 2)
            sums += np.einsum("mij,bijt->mbt", [cut[0][k] for cut in cuts], own)
            if across is not None:
                sums -= 2 * np.einsum(
                    "mji,bijt->mbt", [cut[1][k] for cut in cuts], bands_of(across)
                )
        return bands, sums


def _logdet_with_slopes(factor: Factor) -> tuple[float, list[float]]:
    """Of the precision, in each parameter. It is analytic, so a complex step is exact."""
    precision = factor.precision()
    moved = [precision + 1e-30j * factor.precision(name) for name in factor.values] or [precision]
    logs = [np.log(splu(m.tocsc(), "MMD_AT_PLUS_A", 0.0).U.diagonal()).sum() for m in moved]
    return float(logs[0].real), [1e30 * log.imag for log in logs[: len(factor.values)]]


class SparsePosterior(Posterior):
    def __init__(self, field: Field, strips: Sequence[Array], weights: Array) -> None:
        self.fields, self.weights, self._strips = [field], weights, strips
        self._projection, (times, areas) = field.grid.projection, field.grid.shape
        now, across = tridiagonal(field.chain)
        self._time = np.array([now, 2 * across]) / field.variance
        time = (np.diag(now) + np.diag(across[1:], 1) + np.diag(across[1:], -1)) / field.variance
        cells = self._projection.squared.scatter(weights[None])
        self._cut = _cut(field.factors[1].precision(), strips)
        self._prior_logdet, self._prior_slopes = _logdet_with_slopes(field.factors[1])
        self._posterior = _Elimination(self._cut, strips, time, cells.reshape(times, areas).T)

    def logdet(self) -> float:
        field = self.fields[0]
        times, areas = field.grid.shape
        in_time = float(np.log(field.variance * field.chain.innovation).sum())
        return self._posterior.logdet - times * self._prior_logdet + areas * in_time

    def solve(self, block: Array, stopping: Stopping = PLAIN) -> Array:
        x = self._posterior.solve(self.fields[0].scatter(block).transpose(0, 2, 1))
        return self._projection.gather(x.transpose(0, 2, 1))

    @cached_property
    def _selected(self) -> tuple[Array, Array]:
        field = self.fields[0]
        cuts = [self._cut]
        cuts += [_cut(field.factors[1].precision(name), self._strips) for name in field.slots(1)]
        return self._posterior.select(cuts)

    def sweep(self, parameters: int) -> Sweep:
        field, gradient = self.fields[0], np.zeros(parameters)
        (bands, sums), prior = self._selected, np.r_[field.grid.section, self._prior_slopes]
        traces = (sums * self._time).sum(axis=(1, 2)) - field.grid.times * prior
        gradient[field.grid.slot] = -traces[0] / field.variance
        gradient[list(field.slots(1).values())] = traces[1:]
        add_time_gradient(field, gradient, *sums[0] / field.variance)
        return Sweep(self._projection.squared.gather(bands[:1])[0], gradient)

    def variance_at(self, targets: Sequence[Target]) -> Array:
        field, target = self.fields[0], targets[0]
        bands, none = self._selected[0], np.zeros((field.grid.section, 1))
        prior = _Elimination(self._cut, self._strips, np.ones((1, 1)), none).select([self._cut])[0]
        bridge, areas = (
            Bridge.to(field, target.points[0]),
            field.factors[1].locate(target.points[1]),
        )
        left = field.factors[0].variance(target.points[0]) - bridge.explained
        variances = bridge.variances(*bands[:, :, areas])
        variances += field.variance * np.outer(left, prior[0, 0, areas])
        return target.multiplier**2 * variances[target.index]
