"""The one place that chooses a solver, by predicted time and memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import memory_budget, require_memory
from kronfit.spacetime.fields.centred import markov_parts, sparse_parts
from kronfit.spacetime.fields.extension import AnyGrid
from kronfit.spacetime.fields.grid import Grid, distinct_cells
from kronfit.spacetime.fields.knots import spatial_axis
from kronfit.spacetime.fields.neighbours import SummedGrid
from kronfit.spacetime.solvers.augmented import Augmented, NoField
from kronfit.spacetime.solvers.axes import SparseAxis
from kronfit.spacetime.solvers.base import Cost, Solver, seconds
from kronfit.spacetime.solvers.blocks import MOST_EFFECTS, BlockDiagonal
from kronfit.spacetime.solvers.dense import Dense, ordered_cells
from kronfit.spacetime.solvers.iterative import Iterative
from kronfit.spacetime.solvers.markov import Markov
from kronfit.spacetime.solvers.remainder import WithRemainder
from kronfit.spacetime.solvers.sparse import Sparse, SparsePlan
from kronfit.spacetime.solvers.sparse_iterative import SparseIterative
from kronfit.spacetime.solvers.spectral import Spectral, product_scales
from kronfit.text import option

SOLVERS = (
    "auto",
    "spectral",
    "markov",
    "blocks",
    "lowrank",
    "sparse",
    "dense",
    "iterative",
    "sparse-iterative",
)
AFFORDABLE = 10.0  # predicted seconds for one evaluation; a fit takes 15 to 25
USUAL_PARAMETERS = 10  # beyond these, a fit takes more evaluations, and each takes longer
#: Scattered terms are conditioned on neighbours where exact takes more than so many seconds, and so
#: many times as long.
EXACT_UNTIL, EXACT_WITHIN = 2.0, 2.0
#: Their cells, beyond which no factorisation is planned: in the end, and before.
MOST_FACTORED = 10_000, 5000
MOST_COLUMNS = 5000
SMALL = 100  # cells, up to which a term beside those is best solved for exactly

_NEEDS = {
    "spectral": "a Gaussian response with the same number of rows in every cell of the grid",
    "sparse": "a largest term on coordinates, or one whose factors are all areal, Markov or iid",
    "sparse-iterative": "a largest term on coordinates, with no knots",
    "blocks": "terms that all have iid() of the same groups, with few effects in each",
    "lowrank": "a smooth, beside terms of a few thousand cells at most",
    "dense": "a model without knots",
}


class Candidate(NamedTuple):
    name: str
    cost: Cost
    build: Callable[[], Solver]

    @property
    def exact(self) -> bool:
        return not self.name.endswith("iterative")


class Job(NamedTuple):
    """`weights` are the rows' weights up to a constant, if that holds throughout the fit.
    `summed` stands in for those of the grids that are conditioned on neighbours, which may be
    `provisional`, so that only speed counts."""

    grids: Sequence[Grid]
    weights: Array | None
    columns: int
    seed: int
    parameters: int = 0
    summed: SummedGrid | None = None
    provisional: bool = False

    def candidates(self, wanted: str = "auto") -> list[Candidate]:
        """The ways to solve the model, those that fit in memory first, then the fastest."""
        found = list(self._sparse(wanted)) if self.summed else self._on_kernels(wanted)
        return sorted(found, key=lambda o: (o.cost.memory > memory_budget(), o.cost.seconds))

    def _on_kernels(self, wanted: str) -> list[Candidate]:
        grids, rows = self.grids, self.grids[0].rows
        found = [
            Candidate(
                "iterative",
                Iterative.cost(grids, self.columns),
                partial(Iterative, grids, self.seed),
            ),
            *self._structured(),
            *self._uncentred(),
            *self._low_rank(),
        ]
        # Finding the distinct cells takes a sort, which is not worth it where they are many.
        hopeless = rows > 1e5 and max(g.size for g in grids) > 1e5
        if not any(grid.approximate for grid in grids):
            first, cell = (np.arange(rows),) * 2 if hopeless else ordered_cells(grids)
            cost = Dense.cost(grids, first, self.columns)
            found.append(Candidate("dense", cost, partial(Dense, grids, first, cell)))
        # Planning for the sparse solver takes time, so it must have something to gain.
        planning = seconds(calls=6e3 + 4 * sum(grid.size for grid in grids))
        quickest = min((o.cost.seconds for o in found if o.exact), default=np.inf)
        if wanted == "sparse" or (wanted == "auto" and quickest > planning):
            found += self._sparse(wanted)
        return found

    def _low_rank(self) -> Iterator[Candidate]:
        """Every term as further columns."""
        width = sum(grid.size for grid in self.grids)
        if width <= MOST_COLUMNS and not all(grid.direct for grid in self.grids):
            rows = self.grids[0].rows
            time = seconds(width**2 * (6.0 * rows + 10 * width), 10.0 * rows * width, 300)
            cost = Cost(time, 48.0 * width * (rows + width))
            yield Candidate("lowrank", cost, partial(Augmented, NoField(), self.grids))

    def _uncentred(self) -> Iterator[Candidate]:
        """The same with the centred walks made Markov, but for those that are small terms."""
        largest, added, taken = max(grid.size for grid in self.grids), list[Grid](), list[Grid]()
        for grid in self.grids:
            parts = markov_parts(grid)
            if parts and (grid.size == largest or parts[0].section > 1):
                added, taken = [*added, *parts[:2]], [*taken, parts[2]]
            else:
                added.append(grid)
        if taken:
            yield from self._replace(grids=added)._structured(taken)

    def _sparse(self, wanted: str) -> Iterator[Candidate]:
        summed = self.summed
        parts = [sparse_parts(g) for g in self.grids if not (summed and g in summed.grids)]
        added, taken = ([grid for own in parts for grid in own[side]] for side in (0, 1))
        suited = [grid for grid in added if all(map(SparseAxis.suits, grid.dimensions))]
        if summed:
            groups = [g for g in suited if all(d.factor.kernel.independent for d in g.dimensions)]
            main: list[AnyGrid] = [summed, *(grid for grid in groups if grid.size > SMALL)]
            small = [grid for grid in added if grid not in main]
            yield self._candidate(SparseIterative, (main, self.seed), main, small, taken)
            cheap = sum(grid.size for grid in small if grid in suited) <= 3 * SMALL
            large = summed.size > MOST_FACTORED[self.provisional]
            if wanted == SparseIterative.name or (wanted == "auto" and large and cheap):
                return
        if summed or max(added, key=lambda grid: grid.size) in suited:
            main, small = (
                [summed, *suited] if summed else [*suited],
                [g for g in added if g not in suited],
            )
            yield self._candidate(Sparse, (SparsePlan(main),), main, small, taken)

    def _candidate(
        self,
        kind: Any,
        arguments: tuple[Any, ...],
        main: Sequence[AnyGrid],
        added: Sequence[Grid],
        taken: Sequence[Grid],
    ) -> Candidate:
        """A solver of that `kind` for the `main` terms, with the others on top."""
        build, width = partial(kind, *arguments), sum(grid.size for grid in (*added, *taken))
        cost = kind.cost(*arguments, self.columns + width)
        if not width:
            return Candidate(kind.name, cost, build)
        extra = Augmented.cost(main, width, kind is Markov)
        cost = Cost(cost.seconds + extra.seconds, cost.memory + extra.memory)
        return Candidate(kind.name, cost, lambda: Augmented(build(), added, taken))

    def _structured(self, taken: Sequence[Grid] = ()) -> Iterator[Candidate]:
        largest = max(self.grids, key=lambda grid: grid.size)
        others = [grid for grid in self.grids if grid is not largest]
        candidate = partial(self._candidate, taken=taken)
        if (scales := product_scales(largest, self.weights)) is not None:
            yield candidate(Spectral, (largest, scales), [largest], others)
        for axis in largest.dimensions:
            if axis.factor.chain is None:
                continue
            main = largest.led_by(axis.source)
            partners = {grid: led for grid in others if (led := _aligned(grid, main))}
            separable = [grid for grid, led in partners.items() if led.section > 1]
            for stacked in dict.fromkeys([(), tuple(separable), tuple(partners)]):
                states = [main, *(partners[grid] for grid in stacked)]
                rest = [grid for grid in others if grid not in stacked]
                yield candidate(Markov, (states,), states, rest)
                effects = sum(grid.section for grid in states)
                apart = all(grid.dimensions[0].factor.kernel.independent for grid in states)
                if apart and 1 < effects <= MOST_EFFECTS:
                    yield candidate(BlockDiagonal, (states,), states, rest)


def _aligned(grid: Grid, main: Grid) -> Grid | None:
    """The grid, led by the same times as `main`, if it has a Markov axis on those."""
    time = main.dimensions[0]
    for d in grid.dimensions:
        same = np.array_equal(d.factor.points, time.factor.points)
        if same and d.factor.chain is not None and np.array_equal(d.index, time.index):
            return grid.led_by(d.source)
    return None


def _best(job: Job, candidates: list[Candidate]) -> Candidate:
    """Exact wherever exact is affordable, or not much slower."""
    fastest = candidates[0]
    exact = next((o for o in candidates if o.exact), fastest)
    affordable = AFFORDABLE / max(job.parameters / USUAL_PARAMETERS, 1.0) ** 2
    fits = exact.cost.memory <= memory_budget()
    return (
        exact
        if fits and exact.cost.seconds <= max(affordable, 2 * fastest.cost.seconds)
        else fastest
    )


def choose(job: Job, wanted: str) -> tuple[Solver, Cost]:
    if wanted not in SOLVERS:
        raise InputError(f"There is no solver {wanted!r}. Use one of: {', '.join(SOLVERS)}.")
    if not job.grids:
        return NoField(), Cost(0.0, 0.0)
    candidates, advice = job.candidates(wanted), f"Use {option('solver', 'auto')}."
    chosen = (
        _best(job, candidates)
        if wanted == "auto"
        else next((o for o in candidates if o.name == wanted), None)
    )
    if chosen is None:
        raise InputError(f"The {wanted} solver needs {_NEEDS[wanted]}. {advice}")
    sizes = " and ".join(" x ".join(f"{n:,}" for n in g.shape if n > 1) or "1" for g in job.grids)
    require_memory(
        chosen.cost.memory,
        f"With {job.grids[0].rows:,} rows on {sizes} cells, the {chosen.name} solver",
        advice * (wanted != "auto")
        or "Use fewer distinct sites or times (round them), or fewer terms.",
    )
    solver, approximate = chosen.build(), any(grid.approximate for grid in job.grids)
    return WithRemainder(solver, job.grids) if approximate else solver, chosen.cost


def scattered(grids: Sequence[Grid]) -> list[Grid]:
    """The terms that could be conditioned on neighbours, if there are any of some size."""
    found = [
        grid
        for grid in grids
        if grid.direct and (axis := spatial_axis(grid)) and axis.factor.chain is None
    ]
    usable = found and not any(grid.approximate for grid in grids)
    return found if usable and max(grid.size for grid in found) > SMALL else []


def needs_neighbours(job: Job, wanted: str) -> bool:
    if not (summed := scattered(job.grids)):
        return False
    if wanted != "auto":
        return wanted == SparseIterative.name or (
            wanted == "sparse" and not any(job._sparse(wanted))
        )
    if job.grids[0].rows < 2000:
        return False
    cost, cells = (
        _best(job, job.candidates("dense")).cost,
        len(distinct_cells(summed, summed[0].rows)[0]),
    )
    return cost.memory > memory_budget() or cost.seconds > max(
        EXACT_UNTIL, EXACT_WITHIN * seconds(calls=130 * cells)
    )


def exact_logdet(job: Job) -> Callable[[Array, Array], float] | None:
    """For the iterative solver's last word: one Markov pass, if that costs a few of its steps."""
    if len(job.grids) > 1 or job.summed or not job.grids[0].direct:
        return None
    one_pass = Markov.cost(job.grids, 0).seconds / 5
    if one_pass > 4 * Iterative.cost(job.grids, job.columns).seconds:
        return None
    return Markov(job.grids).logdet if 80 * job.grids[0].section ** 2 < memory_budget() else None
