"""The tilted laws of expectation propagation: a normal cavity times a site's exact likelihood.

A site is a distinct cell: all the rows that share their random part. With one grouping term each
cavity is then the prior, and the method is adaptive Gauss-Hermite quadrature (Liu and Pierce 1994).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import CACHED, matmul
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.families.base import Sensitivity
from kronfit.spacetime.families.quadrature import hermite, panels
from kronfit.spacetime.fields.grid import distinct_cells
from kronfit.spacetime.fields.targets import BLOCK, blocks

FEWEST_NODES, NODES_PER_SD = 7, 10
IRREGULAR_NODES = 32  # where the likelihood may have a kink or a second peak
WIDE = 4.5  # the sd, in widths of the likelihood's bend, past which it falls between the nodes
SHARP = 2.0  # the same, where the likelihood is irregular
FARTHEST = 81.0  # in sds
Measure = Callable[[Array, Array], list[Array]]
PANELS = 0  # in place of a count of nodes: a rule that resolves both scales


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


def _bend(problem: Conditional, sites: Sites) -> tuple[Array, Array]:
    """The f near which each site's likelihood peaks or turns, and the width of that bend."""
    model = problem.model
    near = model.family.initial(model.response)
    width = (model.family.information(model.response, near, problem.values) + 1e-300) ** -0.5
    width = np.minimum(width, 1.0) if model.family.regular else width
    return (near - problem.fixed)[sites.first], width[sites.first]


def node_count(problem: Conditional, sites: Sites, sd: Array, coarse: bool) -> int:
    """Enough for an error near 1e-5 in the widest site, unless `coarse` will do."""
    if problem.model.family.regular:
        count = int(FEWEST_NODES + NODES_PER_SD * min(sd.max(), WIDE))
        return count if sd.max() < WIDE * (1 + coarse) else PANELS
    return IRREGULAR_NODES if (sd / _bend(problem, sites)[1]).max() < SHARP else PANELS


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
    z: Array
    #: For blocks of the nodes, the log kernel of each row, if the family has parameters.
    kernels: list[tuple[slice, Array]]

    def average(self, problem: Conditional, sites: Sites, measure: Measure) -> Array:
        """By row, the means of what `measure` gives for eta, inside its domain and as it is."""
        total = 0.0
        for part in blocks(len(self.z), 16 * problem.model.n):
            eta = problem.fixed + sites.on_rows(self.f + self.z[part] * self.sd)
            mass, found = sites.on_rows(self.mass[part]), measure(problem.inside(eta), eta)
            total += np.array([np.where(mass > 1e-30, mass * x, 0.0).sum(axis=0) for x in found])
        return np.asarray(total)

    def by_family(self, problem: Conditional, sites: Sites) -> dict[int, Sensitivity]:
        """For each of the family's free parameters, its mean effects on each row.

        That on the log density is a difference, which costs far less at every node than derivatives
        do. By Stein's identity, the others follow from its regressions on polynomials in f.
        """
        linear, found = (self.z * self.sd - self.shift) / self.variance, {}
        square = (1 + linear * self.third / self.variance) / self.variance - linear * linear
        for name, step, moved in problem.nudged():
            sums = np.zeros((3, problem.model.n))
            for part, kernel in self.kernels:
                eta = problem.fixed + sites.on_rows(self.f + self.z[part] * self.sd)
                mass, change = sites.on_rows(self.mass[part]), moved.log_kernel(problem.inside(eta))
                change = np.where(mass > 1e-30, mass * (change - kernel), 0.0)
                sums[0] += change.sum(axis=0)
                for total, polynomial in zip(sums[1:], (linear, square), strict=True):
                    total += np.einsum("kn,kn->n", change, sites.on_rows(polynomial[part]))
            sums[0] += moved.log_constants - problem.log_constants
            found[name] = Sensitivity(*sums / step)
        return problem.by_slot(found)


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
    if count == PANELS:
        place, width = _bend(problem, sites)
        z, log_weights = panels([(0 * f, np.ones(len(f))), ((place - f) / sd, width / sd)])
        log_weights = np.where(np.abs(z) < FARTHEST, log_weights - np.log(2 * np.pi) / 2, -np.inf)
    else:
        z, weights = (column[:, None] for column in hermite(count))
        log_weights = np.log(weights) + z * z / 2
    logs = z * (-0.5 * precision * sd * sd)
    logs -= slope * sd
    logs *= z
    logs += log_weights
    kernels = []
    for part in blocks(len(z), problem.model.n * BLOCK / CACHED):
        eta = problem.fixed + sites.on_rows(f + z[part] * sd)
        kernel = problem.log_kernel(problem.inside(eta))
        logs[part] += sites.total(kernel)
        kernels += [(part, kernel)] * bool(problem.values)
    top = logs.max(axis=0)
    logs -= top
    mass = np.exp(np.maximum(logs, -200.0, out=logs), out=logs)
    if count == PANELS:
        moments = np.array(
            [np.einsum("kn,kn->n", mass, power) for power in (z**0, z, z * z, z * z * z)]
        )
    else:
        moments = matmul(z.T ** np.arange(4)[:, None], mass)
    mass /= moments[0]
    mean, second, third = moments[1:] / moments[0]
    # Far from their law the nodes see only its flank, and would make it seem narrow.
    variance = np.maximum(second - mean * mean, 0.1)
    third = third - mean * (3 * second - 2 * mean * mean)
    log_integral = top + np.log(moments[0] * sd)
    cumulants = mean * sd, variance * sd * sd, third * sd**3
    return Tilted(log_integral, *cumulants, mass, f, sd, z, kernels)
