"""Profile-likelihood intervals, by refitting with one parameter held (Bates and Watts 1988)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kronfit.errors import ConvergenceError, InputError
from kronfit.kernels.parameter import Parameter, Real
from kronfit.progress import progress
from kronfit.spacetime.results.estimates import Estimates, z_value
from kronfit.spacetime.solvers.sparse import Sparse
from kronfit.spacetime.solvers.sparse_iterative import SparseIterative


def profile(fit: Estimates, names: Sequence[Any], level: float) -> pd.DataFrame:
    if fit.solver == SparseIterative.name:
        fit = fit.refit(solver=Sparse.name)
    model, z, found = fit.model, z_value(level), {}
    if not model.solver.exact:
        raise InputError("A profile needs an exact solver: Monte Carlo error would blur its ends.")
    names = names or [model.parameters.name(slot) for slot in model.parameters.free]
    with progress("Profiling", len(names)) as report:
        for key in names:
            line = _Profile(fit, key)
            found[line.name] = line.estimate, line.end(-z), line.end(z)
            report.advance()
    return pd.DataFrame.from_dict(found, "index", columns=["estimate", "lower", "upper"])


class _Profile:
    def __init__(self, fit: Estimates, key: Any) -> None:
        model, self.fit, self.prior = fit.model, fit, None
        if key in fit.design.columns:
            if fit.reml:
                raise InputError("REML has no likelihood for coefficients. Fit with reml=False.")
            self.name, (self.estimate, self.se) = key, fit.coef.loc[key, ["estimate", "se"]]
            if not math.isfinite(self.estimate):
                raise InputError(f"{key} has no finite estimate, so it has no profile.")
            self.parameter = Parameter(key, Real(), self.estimate, -math.inf, math.inf)
            held = key in model.options.fixed
        else:
            slot = model.parameters.find_one(key)
            self.name, self.estimate, self.parameter = (
                model.parameters.name(slot),
                fit.theta[slot],
                model.parameters[slot],
            )
            self.prior, held = model.parameters.priors.get(slot), slot in model.parameters.held
            if not held:
                se = fit.optimum.errors[model.parameters.position[slot]]
                self.se = min(se, 1.0) or 1.0
        if held:
            raise InputError(f"{self.name} is held fixed, so it has no profile.")

    def end(self, z: float) -> float:
        """Where the root of twice the drop in the objective reaches |z|, on that side."""
        scale, sign = self.parameter.scale, math.copysign(1.0, z)
        centre = scale.working(self.estimate)
        limit = abs(scale.working(self.parameter.high if z > 0 else self.parameter.low) - centre)
        top = self.fit.optimum.loglik + self.fit.optimum.log_prior
        (inside, low), (outside, high) = (0.0, 0.0), (math.inf, math.inf)
        distance, last = min(abs(z) * self.se, limit), self.fit
        for _ in range(60):
            x = centre + sign * distance
            fixed = {**self.fit.model.options.fixed, self.name: scale.natural(x)}
            last = last.refit(errors=False, fixed=fixed)
            value = (
                last.optimum.loglik
                + last.optimum.log_prior
                + (self.prior.log_density(x) if self.prior else 0)
            )
            root = math.sqrt(2 * max(top - value, 0.0))
            if abs(root - abs(z)) < 1e-3 or outside - inside < 1e-6 * self.se:
                return scale.natural(x)
            if root > abs(z):
                outside, high = distance, root
            elif distance >= limit:
                return _edge(scale.natural(sign * math.inf))
            else:
                inside, low = distance, root
            if math.isinf(outside):
                distance = min(distance * min(abs(z) / max(root, 1e-9), 2.0), limit)
            else:
                distance = inside + (outside - inside) * float(
                    np.clip((abs(z) - low) / (high - low), 0.05, 0.95)
                )
        raise ConvergenceError(f"The profile of {self.name} did not settle.")


def _edge(value: float) -> float:
    return math.inf if value > 1e300 else value
