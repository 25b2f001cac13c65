"""Simulating a statistic in seeded batches, and comparing data with the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, stdtr

from kronfit.arrays import Array, Seed
from kronfit.errors import ConvergenceError
from kronfit.limits import require_memory
from kronfit.matrix.hypothesis.batch_fit import triangle
from kronfit.matrix.hypothesis.subsets import Blocks, Shape
from kronfit.matrix.theory.thresholds import by
from kronfit.parallel import seeded_map
from kronfit.results import TestResult, check_simulations, monte_carlo_pvalue

JOB = 2**20  # numbers drawn at once, for one task of a worker
BATCH = 2**17  # numbers fitted at once, so that they stay in cache
SIMULATIONS = 999
_COSTLY = 2e7  # multiplications in one sweep over one simulated data set

Draw = Callable[[int, np.random.Generator], Array]


def accuracy_for(simulations: int) -> float:
    """The error allowed in a simulated statistic, in standard deviations of its null law.

    It is a tenth or less of the Monte Carlo error of the law's 95% point.
    """
    return 0.15 / math.sqrt(max(simulations, 999))


def is_costly(samples: int, shape: Shape) -> bool:
    """Whether the usual number of simulations would take more than some seconds."""
    return samples * math.prod(shape) * sum(shape) > _COSTLY


def smoothed(observed: float, law: Array) -> dict[str, Any]:
    """A result's figures from a few draws of a law that is nearly a multiple of chi-square.

    Cube roots of those are normal (Wilson and Hilferty 1931), so a further one follows Student's t.
    """
    roots, count = np.cbrt(law), len(law)
    t = (np.cbrt(observed) - roots.mean()) / (roots.std(ddof=1) * math.sqrt(1 + 1 / count))
    t = float(np.clip(t, -1e6, 1e6))
    error = math.exp(-t * t / 2) * math.sqrt((1 + t * t / 2) / (2 * math.pi * count))
    pvalue = max(float(stdtr(count - 1, -t)), 1 / (SIMULATIONS + 1))
    return {"statistic": observed, "pvalue": pvalue, "mc_error": error, "simulations": count}


class Simulation(NamedTuple):
    """How many data sets to draw, from which seed, and on how many workers."""

    size: int
    rng: Seed
    workers: int | None = 1

    def run(self, statistic: Callable[[Array], Array], draw: Draw, numbers: int) -> Array:
        """`statistic` of each data set from `draw`, which holds about so many `numbers`."""
        require_memory(64.0 * numbers, "One simulated data set", "Test a subset of the levels.")
        step = max(1, JOB // numbers)
        jobs = [min(step, self.size - start) for start in range(0, self.size, step)]

        def job(count: int, rng: np.random.Generator) -> Array:
            data = draw(count, rng)
            pieces = np.array_split(data, min(count, -(-data.size // BATCH)))
            return np.concatenate([statistic(piece) for piece in pieces])

        return np.concatenate(seeded_map(job, jobs, rng=self.rng, workers=self.workers))


def draw_white(dof: int, shape: Shape, count: int, rng: np.random.Generator) -> Array:
    """Data sets whose sums of squares and products are those of `dof` standard normal samples.

    Past one sample a cell, the rows of the Bartlett factor stand in, so the cost stops growing.
    """
    cells = math.prod(shape)
    if dof <= cells:
        # Drawn in the order in which the engine stores them.
        return np.moveaxis(rng.standard_normal((count, *shape[:-1], dof, shape[-1])), -2, 1)
    factor, at = np.zeros((count, cells, cells)), np.arange(cells)
    for row in range(cells - 1):
        factor[:, row, row + 1 :] = rng.standard_normal((count, cells - row - 1))
    factor[:, at, at] = np.sqrt(rng.chisquare(dof - at, (count, cells)))
    return factor.reshape(count, cells, *shape)


def compress(samples: Array) -> Array:
    """At most one sample a cell, with the same sums of squares and products."""
    cells = samples[0].size
    if len(samples) <= cells:
        return samples
    return triangle(samples.reshape(-1, cells)).reshape(cells, *samples.shape[1:])


@dataclass(frozen=True)
class MonteCarloTest:
    """A statistic of the sums of squares and products, on each group of `blocks`.

    `statistic(batch, accuracy)` takes data sets of the shape of one group.
    """

    statistic: Callable[..., Array]
    blocks: Blocks
    dof: int

    def of_groups(self, batch: Array, accuracy: float) -> Array:
        """The statistics of whole data sets, one column a group."""
        groups = self.blocks.stack(batch)
        flat = groups.reshape(-1, *groups.shape[2:])
        return self.statistic(flat, accuracy).reshape(-1, len(batch)).T

    def observe(self, samples: Array) -> float:
        """The largest statistic of the groups, to full precision."""
        values = self.of_groups(compress(samples)[None], 0.0)
        if np.isnan(values).any():
            raise ConvergenceError(
                f"The likelihood of the {by(self.blocks.block)} samples has no maximum that could "
                "be found, so the statistic is undefined. The data are probably close to "
                "degenerate: see kf.diagnose."
            )
        return float(values.max())

    def null_law(self, simulation: Simulation, draw: Draw | None = None) -> Array:
        """Draws of one group's statistic: enough that Bonferroni's p-value can be as small."""
        shape = self.blocks.group_shape
        cells = math.prod(shape)
        rows = self.dof if draw else min(self.dof, cells)
        statistic = partial(self.statistic, accuracy=accuracy_for(simulation.size))
        size = (check_simulations(simulation.size) + 1) * len(self.blocks.groups) - 1
        draw = draw or partial(draw_white, self.dof, shape)
        return simulation._replace(size=size).run(statistic, draw, rows * cells)

    def pvalue(self, observed: float, law: Array) -> tuple[float, float]:
        pvalue, error = monte_carlo_pvalue(observed, law)
        groups = len(self.blocks.groups)
        return min(1.0, groups * pvalue), groups * error

    def result(
        self, observed: float, law: Array, notes: tuple[str, ...], **rest: Any
    ) -> TestResult:
        pvalue, error = self.pvalue(observed, law)
        notes += self.blocks.notes()
        if failed := int(np.isnan(law).sum()):
            notes += (f"{failed} simulated fits did not converge, and count against rejection.",)
        if not self.blocks.whole:
            subsets = len(self.blocks.every())
            rest["details"] = {"subset_shape": self.blocks.block, "subsets": subsets}
        return TestResult(
            observed, pvalue, mc_error=error, simulations=len(law), notes=notes, **rest
        )


def chi_square(observed: float, df: int, title: str, **words: Any) -> TestResult:
    """The large-sample alternative to simulation."""
    method = f"{title}, chi-square approximation"
    return TestResult(observed, float(chdtrc(df, observed)), method, df=df, **words)
