"""A model's covariance and family parameters: their names, scales, starts and priors.

theta holds every covariance and family parameter on its natural scale, and a slot is a position
in it. The search's vector x ends with the free part of theta on its working scale.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError, NotEstimableError
from kronfit.kernels.base import Kernel
from kronfit.kernels.parameter import Parameter, Positive, Real
from kronfit.spacetime.estimation.priors import RESTRAINT, Prior
from kronfit.spacetime.estimation.varying import Varying
from kronfit.spacetime.families import Family
from kronfit.spacetime.families.base import RowValues
from kronfit.spacetime.fields.grid import Dimension, Grid
from kronfit.spacetime.fields.rows import Rows, TermRows
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.formula.terms import Term
from kronfit.text import option


def key_text(key: Any) -> str:
    """A parameter's name as one string: (term, name) becomes "term.name"."""
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)


def axis_key(term: Term, j: int) -> str:
    return f"{term.label}[{j}]"


def _needs_only_its_own(kernel: Kernel) -> bool:
    """Whether points with no rows, such as the sites of a hurdle's zeros, can be left out."""
    return kernel.independent or (kernel.stationary and kernel.domain != "labels")


class Parameters(Sequence[Parameter]):
    """By slot, with the `grids` whose covariances they set.

    The terms share `variance` at the start. `own` are the family's parameters.
    """

    def __init__(
        self,
        design: Design,
        rows: Rows,
        family: Family,
        own: Sequence[Parameter],
        variance: float,
        fixed: Mapping[str, float],
        priors: Mapping[str, Any],
        alternating: Collection[str] = (),
        restrained: Collection[str] = (),
    ) -> None:
        self._design, self._alternating = design, alternating
        self._all: list[Parameter] = []
        self.owners: list[str] = []
        self.held: dict[int, float] = {}
        self._dimensions: dict[int, Dimension] = {}
        #: By their shared name, the slots that are one parameter; and for each but the first, that.
        self._tied: dict[str, list[int]] = {}
        self.leaders: dict[int, int] = {}
        share = variance / max(len(design.terms), 1)
        self.grids = [
            self._grid(*pair, share) for pair in zip(design.terms, rows.terms, strict=True)
        ]
        self._add_family(family, own, rows.others)
        self._hold(fixed)
        for slot, value in list(self.held.items()):
            self.held |= dict.fromkeys(self.sharing(slot), value)
        self.free = [k for k in range(len(self)) if k not in self.held and k not in self.leaders]
        #: Each free parameter's place in x. It counts from the end, as REML has no coefficients.
        self.position = {slot: j - len(self.free) for j, slot in enumerate(self.free)}
        self.position |= {
            k: self.position[own] for k, own in self.leaders.items() if own in self.free
        }
        #: By its slot, what a term's variance is multiplied by in a typical row.
        self.sizes = {grid.slot: share / self[grid.slot].start for grid in self.grids}
        threshold, chance = RESTRAINT
        automatic = {
            key: (threshold / self.sizes[self.find_one(key)], chance) for key in restrained
        }
        self.priors = self._read_priors({**automatic, **priors})

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, slot: Any) -> Any:
        return self._all[slot]

    def _add(self, owner: str, parameter: Parameter) -> int:
        self._all.append(parameter)
        self.owners.append(owner)
        return len(self._all) - 1

    def _add_family(
        self, family: Family, own: Sequence[Parameter], others: Mapping[str, Array]
    ) -> None:
        first, add = len(self), partial(self._add, family.name)
        #: Those of the family's parameters that have a formula, and the slots of the others.
        self.varying: dict[str, Varying] = {}
        self.constant: dict[str, int] = {}
        for p in own:
            if p.name in others:
                names = self._design.others[p.name].columns
                self.varying[p.name] = Varying(p, names, others[p.name], add)
            else:
                self.constant[p.name] = add(p)
        if absent := [name for name in others if name not in self.varying]:
            raise InputError(
                f"The {family.name} family has no {absent[0]}, so drop {option(absent[0])}."
            )
        self.family_slots, self._others = list(range(first, len(self))), others

    def _tie(self, name: str | None, slot: int) -> None:
        if name is not None and (slots := self._tied.setdefault(name, [])):
            first, own = self[slots[0]], self[slot]
            if first.name.split("[")[0] != own.name.split("[")[0] or first.scale != own.scale:
                raise InputError(
                    f'"{name}" names both {self.name(slots[0])} and {self.name(slot)}, which are '
                    "not alike. Give them different names."
                )
            self.leaders[slot] = slots[0]
        if name is not None:
            self._tied[name].append(slot)

    def sharing(self, slot: int) -> list[int]:
        """The slots that are the same parameter as this one, itself included."""
        return next((slots for slots in self._tied.values() if slot in slots), [slot])

    def merged(self, by_slot: Mapping[int, Any]) -> dict[int, Any]:
        """Derivatives by slot, with those of a shared parameter added up under its first."""
        found = {slot: value for slot, value in by_slot.items() if slot not in self.leaders}
        for slot in set(self.leaders) & set(by_slot):
            found[self.leaders[slot]] = found[self.leaders[slot]] + by_slot[slot]
        return found

    def _grid(self, term: Term, rows: TermRows, variance: float) -> Grid:
        slot = self._add(term.label, Parameter("variance", Positive(), 1.0, 0.0, 0.0))
        if rows.multiplier is not None:
            if not rows.multiplier.any():
                raise NotEstimableError(f"The covariate of {term.label} is zero in every row.")
            variance /= np.mean(rows.multiplier**2)
        kernels = [
            a.kernel.in_version(self._design.version).bind(points)
            for a, points in zip(term.axes, rows.points, strict=True)
        ]
        for j, axis in enumerate(term.axes):
            if axis_key(term, j) in self._alternating:
                kernels[j] = kernels[j].alternating(rows.points[j]) or axis.kernel
        names = [name for kernel in kernels for name in kernel.bounds]
        dimensions = []
        for j, (axis, kernel, points) in enumerate(
            zip(term.axes, kernels, rows.points, strict=True)
        ):
            slots, values = {}, {}
            for p in kernel.parameters(points):
                p = _times(p, variance**0.5) if kernel.scaled else p
                name = p.name if names.count(p.name) == 1 else f"{p.name}[{axis.name}]"
                own = self._apart(replace(p, name=name), len(term.axes), points)
                slots[p.name] = self._add(term.label, own)
                values[p.name] = kernel.fixed.get(p.name, own.start)
                self._tie(term.ties.get((j, p.name)), slots[p.name])
                if p.name in kernel.fixed:
                    self.held[slots[p.name]] = values[p.name]
            index = rows.index[j]
            if _needs_only_its_own(kernel) and self._design.version > 1:
                used = np.bincount(index, minlength=len(points)) > 0
                points, index = (
                    (points, index) if used.all() else (points[used], np.cumsum(used)[index] - 1)
                )
            dimensions.append(Dimension.of(kernel, points, values, index, slots, j))
            self._dimensions |= dict.fromkeys(slots.values(), dimensions[-1])
            if not kernel.stationary and kernel.domain != "areas":
                if not (size := np.mean(dimensions[-1].factor.variance(points))) > 0:
                    raise NotEstimableError(
                        f"{term.label} needs two or more values of {axis.name}."
                    )
                variance /= 1.0 if kernel.scaled else size
        self._all[slot] = replace(
            self._all[slot], start=variance, low=1e-10 * variance, high=1e8 * variance
        )
        self._tie(term.ties.get((None, "variance")), slot)
        if term.variance is not None or any(kernel.scaled for kernel in kernels):
            self.held[slot] = 1.0 if term.variance is None else term.variance
        return Grid(dimensions, rows.multiplier, slot)

    def _apart(self, parameter: Parameter, axes: int, points: Array) -> Parameter:
        """Two terms with one kernel on the same points would have equal gradients from equal
        starts, and so could never differ. The later one starts at a shorter scale."""
        sizes = {term.label: len(term.axes) for term in self._design.terms}
        twins = sum(
            self._all[slot].name == parameter.name
            and sizes[self.owners[slot]] == axes
            and np.array_equal(d.factor.points, points)
            for slot, d in self._dimensions.items()
        )
        start = parameter.scale.natural(parameter.scale.working(parameter.start) - 1.2 * twins)
        return replace(parameter, start=max(start, parameter.low)) if twins else parameter

    def name(self, slot: int) -> str:
        return f"{self.owners[slot]}.{self._all[slot].name}"

    def find(self, key: Any) -> list[int]:
        """The slots called `key`: a parameter's name, "term.name" or (term, name)."""
        text = key_text(key)
        slots = [k for k, p in enumerate(self._all) if text in (p.name, self.name(k))]
        if not (slots := self._tied.get(text, slots)):
            known = [*self._design.columns, *map(self.name, range(len(self._all)))]
            raise InputError(f"The model has no parameter {key!r}. It has: {'; '.join(known)}.")
        return slots

    def find_one(self, key: Any) -> int:
        slots = self.find(key)
        if not set(slots) <= set(self.sharing(slots[0])):
            raise InputError(f"{key!r} may be {' or '.join(repr(self.name(k)) for k in slots)}.")
        return slots[0]

    def _hold(self, fixed: Mapping[str, float]) -> None:
        for key, value in fixed.items():
            if key in self._design.columns:
                continue
            slot = self.find_one(key)
            if d := self._dimensions.get(slot):
                name = next(name for name, own in d.slots.items() if own == slot)
                self.held[slot] = d.factor.kernel.checked(name, value)
                if value < 0 <= self._all[slot].low:
                    raise InputError(f"On these data {self.name(slot)} cannot be negative.")
            else:
                scale = self._all[slot].scale
                self.held[slot] = number(
                    self.name(slot), value, scale.natural(-np.inf), scale.natural(np.inf)
                )

    def _read_priors(self, given_by_name: Mapping[str, Any]) -> dict[int, Prior]:
        priors = {}
        for key, given in given_by_name.items():
            for slot in {self.leaders.get(k, k) for k in self.find(key)} - set(self.held):
                dimension = 1
                if (d := self._dimensions.get(slot)) and d.source is not None:
                    term = next(t for t in self._design.terms if t.label == self.owners[slot])
                    dimension = d.factor.points.shape[1] - term.axes[d.source].geographic
                own = self._all[slot]
                priors[slot] = Prior.read(
                    replace(own, name=own.name.split("[")[0]),
                    given,
                    dimension,
                    d and d.factor.kernel,
                )
        return priors

    def positions(self, slots: Iterable[int]) -> list[int]:
        """The places in x of those of these slots that are free."""
        return list(dict.fromkeys(self.position[slot] for slot in slots if slot in self.position))

    def working(self, theta: Any) -> Array:
        """The free parameters' working values, moved within their bounds."""
        free = [(self[slot], theta[slot]) for slot in self.free]
        return np.array([p.scale.working(min(max(value, p.low), p.high)) for p, value in free])

    def log_prior(self, x: Array) -> tuple[float, Array, Array]:
        """The log density, its gradient, and the diagonal of its curvature."""
        parts = np.zeros((3, len(x)))
        for slot, prior in self.priors.items():
            parts[:, self.position[slot]] = prior.expand(float(x[self.position[slot]]))
        return float(parts[0].sum()), parts[1], parts[2]

    def natural(self, x: Array) -> Array:
        theta = np.empty(len(self._all))
        theta[list(self.held)] = list(self.held.values())
        theta[self.free] = [p.scale.natural(v) for p, v in self._pairs(x)]
        theta[list(self.leaders)] = theta[list(self.leaders.values())]
        return theta

    def starting(self) -> Array:
        return self.natural(self.working([p.start for p in self]))

    def slopes(self, x: Array) -> Array:
        """The derivative of each free parameter in its working value."""
        return np.array([p.scale.slope(value) for p, value in self._pairs(x)])

    def _pairs(self, x: Array) -> list[tuple[Parameter, float]]:
        working = x[len(x) - len(self.free) :].tolist()
        return [(self._all[k], v) for k, v in zip(self.free, working, strict=True)]

    def family_values(self, theta: Array, rows: Rows | None = None) -> RowValues:
        """At the fitted rows, or at others. One that those have no columns for is left out."""
        others = self._others if rows is None else rows.others
        values = RowValues({name: float(theta[slot]) for name, slot in self.constant.items()})
        values.update({name: self.varying[name].values(theta, Z) for name, Z in others.items()})
        return values

    def family_slopes(self, theta: Array, name: str) -> Mapping[int, Any]:
        """The derivatives of one of `family_values`, by slot."""
        if name in self.constant:
            return {self.constant[name]: 1.0}
        return self.varying[name].slopes(theta, self._others[name])


def _times(p: Parameter, size: float) -> Parameter:
    scale = Real(size) if isinstance(p.scale, Real) else p.scale
    return Parameter(p.name, scale, p.start * size, p.low * size, p.high * size)


def refuse_single_levels(parameters: Parameters, terms: Sequence[Term]) -> None:
    for term, grid in zip(terms, parameters.grids, strict=True):
        for d in grid.dimensions:
            loose = [k for k in d.slots.values() if k in parameters.free]
            if grid.size == 1 and grid.slot in parameters.free and grid.multiplier is None:
                loose.insert(0, grid.slot)
            if d.source is not None and loose and np.ptp(d.index) == 0:
                raise NotEstimableError(
                    f"The {parameters[loose[0]].name} of {term.label} cannot be "
                    f"estimated: the rows have only one value of {term.axes[d.source].name}. "
                    "Leave that factor out, or hold the parameter fixed."
                )
