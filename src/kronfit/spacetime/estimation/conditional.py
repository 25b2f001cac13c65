"""The model given its parameters, where only the random part f of eta is unknown."""

import math

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.families.base import Sensitivity, Slopes
from kronfit.spacetime.solvers.augmented import LowRank
from kronfit.spacetime.solvers.base import Posterior


class Conditional:
    """Under REML, x has no coefficients: they are part of f, with a flat prior (Harville 1974).

    `rough` lets the solver trade accuracy for time. Densities are times the rows' weights.
    """

    def __init__(self, model: Model, x: Array, reml: bool = False, rough: bool = False) -> None:
        self.model, self.x, self.reml, self.rough = model, x, reml and model.p > 0, rough
        self.theta = model.parameters.natural(x)
        self.values = model.parameters.family_values(self.theta)
        self.fixed = model.coefficients.offset if reml else model.coefficients.eta(x)

    def _weighted(self, values: Array) -> Array:
        return values if self.model.rows.weights is None else values * self.model.weights

    def log_kernel(self, eta: Array) -> Array:
        return self._weighted(self.model.family.log_kernel(self.model.response, eta, self.values))

    def log_constant(self) -> float:
        return self._weighted(
            self.model.family.log_constant(self.model.response, self.values)
        ).sum()

    def slopes(self, eta: Array) -> Slopes:
        slopes = self.model.family.slopes(self.model.response, eta, self.values)
        return Slopes(*map(self._weighted, slopes))

    def information(self, eta: Array) -> Array:
        return self._weighted(self.model.family.information(self.model.response, eta, self.values))

    def sensitivities(self, eta: Array) -> dict[int, Sensitivity]:
        """For each of the family's parameters, by slot."""
        slots = self.model.parameters.family_slots
        found = self.model.family.sensitivities(self.model.response, eta, self.values)
        return {slots[name]: Sensitivity(*map(self._weighted, own)) for name, own in found.items()}

    def log_joint(self, f: Array, a: Array) -> float:
        """The log density of the data and f, less what does not depend on f. a is K^-1 f."""
        value = float(self.log_kernel(self.fixed + f).sum()) - 0.5 * inner(a, f)
        return value if math.isfinite(value) else -math.inf

    def condition(self, weights: Array) -> Posterior:
        if not np.isfinite(weights).all():
            raise np.linalg.LinAlgError("the weights are not finite")
        posterior = self.model.solver.condition(self.theta, weights, self.rough)
        return LowRank(posterior, self.model.coefficients.columns) if self.reml else posterior
