"""The tilted laws of expectation propagation: a normal cavity times a site's exact likelihood.

A site is a distinct cell: all the rows that share their random part. With one grouping term each
cavity is then the prior, and the method is adaptive Gauss-Hermite quadrature (Liu and Pierce 1994).
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import matmul
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.fields.grid import distinct_cells
from kronfit.spacetime.fields.targets import BLOCK, blocks

CACHED = 1 << 16  # the entries of an array that stays in the processor's cache
FEWEST_NODES, NODES_PER_SD, MOST_NODES = 7, 10, 64
IRREGULAR_NODES = 32  # where the likelihood may have a kink or a second peak


class Sites:
    """`first` is one row of each site, and `cell` each row's site, or None if all are apart."""

    def __init__(self, model: Model, reml: bool) -> None:
        self.first: Array | slice = slice(None)
        self.cell: Array | None = None
        if not any(grid.approximate for grid in model.grids):  # or each row has its own remainder
            columns = model.rows.X[:, model.coefficients.estimated].T if reml else ()
            first, cell = distinct_cells(model.grids, model.n, columns)
            if len(first) < model.n:
                self.first, self.cell = first, cell

    def total(self, rows: Array) -> Array:
        """Sums over each site's rows, along the last axis."""
        if self.cell is None:
            return rows
        if rows.ndim == 1:
            return np.bincount(self.cell, rows)
        return np.array([np.bincount(self.cell, one) for one in rows])

    def on_rows(self, values: Array) -> Array:
        return values if self.cell is None else values.take(self.cell, axis=-1)

    def shares(self, problem: Conditional, eta: Array) -> Array | float:
        """Each row's part of its site, by its information."""
        if self.cell is None:
            return 1.0
        information = np.nan_to_num(problem.information(problem.inside(eta))) + 1e-200
        return information / self.on_rows(self.total(information))


def node_count(model: Model, sd: Array) -> int:
    """Enough for an error near 1e-5 in the widest site. The likelihood bends on a scale of 1."""
    if not model.family.regular:
        return IRREGULAR_NODES
    return int(min(FEWEST_NODES + NODES_PER_SD * sd.max(), MOST_NODES))


@cache
def _rule(count: int) -> tuple[Array, Array, Array]:
    """Nodes z, log weights for an integral in dz / sqrt(2 pi), and the powers of z from 0 to 3."""
    z, weights = np.polynomial.hermite_e.hermegauss(count)
    return z, np.log(weights / weights.sum()) + z * z / 2, z ** np.arange(4)[:, None]


class Tilted(NamedTuple):
    """By site: the log of the integral, the mean less the nodes' centre f, the variance and the
    third cumulant. `mass` is each node's share, for the nodes f + sd z."""

    log_integral: Array
    shift: Array
    variance: Array
    third: Array
    mass: Array
    f: Array
    sd: Array

    def average(self, problem: Conditional, sites: Sites, derivatives: bool) -> Array:
        """By row, the tilted means of the score and of the sensitivities of density and score."""
        z, total = _rule(len(self.mass))[0], 0.0
        for part in blocks(len(z), 16 * problem.model.n):
            eta = problem.fixed + sites.on_rows(self.f + z[part, None] * self.sd)
            inside, mass = problem.inside(eta), sites.on_rows(self.mass[part])
            found = [problem.slopes(inside).score * (inside == eta) if derivatives else 0 * mass]
            for own in problem.sensitivities(inside).values():
                found += [own.log_density, own.score * (inside == eta)]
            total += np.array([np.where(mass > 1e-30, mass * x, 0.0).sum(axis=0) for x in found])
        return np.asarray(total)


def tilt(
    problem: Conditional,
    sites: Sites,
    f: Array,
    slope: Array,
    precision: Array,
    sd: Array,
    count: int,
) -> Tilted:
    """The cavity is exp(-slope d - precision d^2 / 2), where d is the distance from f."""
    z, log_weights, powers = _rule(count)
    logs = matmul(powers[1:3].T, np.array([-slope * sd, -0.5 * precision * sd * sd]))
    logs += log_weights[:, None]
    centre, width = problem.fixed + sites.on_rows(f), sites.on_rows(sd)
    for part in blocks(count, problem.model.n * BLOCK / CACHED):
        logs[part] += sites.total(
            problem.log_kernel(problem.inside(centre + z[part, None] * width))
        )
    top = logs.max(axis=0)
    logs -= top
    mass = np.exp(logs, out=logs)
    moments = matmul(powers, mass)
    mass /= moments[0]
    mean, second, third = moments[1:] / moments[0]
    # Far from their law the nodes see only its flank, and would make it seem narrow.
    variance = np.maximum(second - mean * mean, 0.1)
    third = third - mean * (3 * second - 2 * mean * mean)
    log_integral = top + np.log(moments[0] * sd)
    return Tilted(log_integral, mean * sd, variance * sd * sd, third * sd**3, mass, f, sd)
