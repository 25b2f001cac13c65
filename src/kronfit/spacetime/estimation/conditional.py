"""The model given its parameters, where only the random part f of eta is unknown."""

import math
from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.families.base import Response, RowValues, Sensitivity, Slopes, Values
from kronfit.spacetime.solvers.augmented import LowRank
from kronfit.spacetime.solvers.base import Columns, Posterior

ROUGH_TRIES = 8  # factorisations, after which rounding may be what keeps an iteration from settling
NUDGE = 1e-6  # of a working parameter


class Conditional:
    """Under REML, x has no coefficients: they are part of f, with a flat prior (Harville 1974).

    `rough` lets the solver trade accuracy for time. `beside` says that x is a tiny step from a
    point that has been evaluated. Densities are times the rows' weights.
    """

    def __init__(
        self, model: Model, x: Array, reml: bool = False, rough: bool = False, beside: bool = False
    ) -> None:
        self.model, self.x, self.reml, self.rough = model, x, reml and model.p > 0, rough
        self._tries, self.beside = 0, beside
        self.theta = model.parameters.natural(x)
        self.values = model.parameters.family_values(self.theta)
        self.fixed = model.coefficients.offset if reml else model.coefficients.eta(x)
        self._pinned = pinned = model.limits.pinned
        if pinned is not None:
            self._limit = model.family.edge(model.family.separated(model.response))

    def _at(self, eta: Array) -> tuple[Response, Array, Values]:
        """The family's arguments. Rows that are fitted perfectly stay at their limit."""
        if self._pinned is not None:
            eta = np.where(self._pinned, self._limit, eta)
        return self.model.response, eta, self.values

    def _weighted(self, values: Array) -> Array:
        return values if self.model.rows.weights is None else values * self.model.weights

    def _in_eta(self, values: Array) -> Array:
        """A derivative in eta, which is zero at a limit."""
        return self._weighted(values if self._pinned is None else np.where(self._pinned, 0, values))

    def _of_density(self, values: Array) -> Array:
        """At its limit a row has probability 1, unless the family gives it a density."""
        return self._in_eta(values) if self.model.family.has_zeros else self._weighted(values)

    def inside(self, eta: Array) -> Array:
        """Beyond the domain of a link such as the identity, the mean stops at its edge."""
        return np.clip(eta, *sorted(self.model.family.edges))

    def log_kernel(self, eta: Array) -> Array:
        return self._of_density(self.model.family.log_kernel(*self._at(eta)))

    @cached_property
    def log_constants(self) -> Array:
        return self._weighted(self.model.family.log_constant(self.model.response, self.values))

    def nudged(self) -> Iterator[tuple[str, Any, "Conditional"]]:
        """For each of the family's parameters that is free: a tiny step, and the model there."""
        parameters = self.model.parameters
        for name, value in self.values.items():
            if name in parameters.varying:
                step = NUDGE * parameters.varying[name].rate(value)
            elif (slot := parameters.constant[name]) in parameters.position:
                step = NUDGE * parameters[slot].scale.slope(self.x[parameters.position[slot]])
            else:
                continue
            moved = copy(self)
            moved.values = RowValues({**self.values, name: value + step})
            vars(moved).pop("log_constants", None)
            yield name, step, moved

    def by_slot(self, found: Mapping[str, Sensitivity]) -> dict[int, Sensitivity]:
        """From derivatives in each row's value of the family's parameters, those in the slots."""
        return {
            slot: Sensitivity(*(part * slope for part in own)) if np.ndim(slope) else own
            for name, own in found.items()
            for slot, slope in self.model.parameters.family_slopes(self.theta, name).items()
            if slot in self.model.parameters.position
        }

    def slopes(self, eta: Array) -> Slopes:
        return Slopes(*map(self._in_eta, self.model.family.slopes(*self._at(eta))))

    def information(self, eta: Array) -> Array:
        return self._in_eta(self.model.family.information(*self._at(eta)))

    def sensitivities(self, eta: Array) -> dict[int, Sensitivity]:
        """For each of the family's parameters, by slot."""
        found = self.model.family.sensitivities(*self._at(eta))
        return self.by_slot(
            {
                name: Sensitivity(self._of_density(own[0]), *map(self._in_eta, own[1:]))
                for name, own in found.items()
            }
        )

    def log_joint(self, f: Array, a: Array) -> float:
        """The log density of the data and f, less what does not depend on f. a is K^-1 f."""
        value = float(self.log_kernel(self.fixed + f).sum()) - 0.5 * inner(a, f)
        return value if math.isfinite(value) else -math.inf

    def condition(self, weights: Array) -> Posterior:
        if not np.isfinite(weights).all():
            raise np.linalg.LinAlgError("the weights are not finite")
        self._tries += 1
        rough = self.rough and (self._tries <= ROUGH_TRIES or not self.model.solver.exact)
        posterior = self.model.solver.condition(self.theta, weights, rough)
        return (
            LowRank(posterior, Columns(self.model.coefficients.columns)) if self.reml else posterior
        )
