"""The response at some rows: its expectation, draws and simulations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array, Rng
from kronfit.errors import InputError
from kronfit.linalg.blas import THREADED_FROM
from kronfit.linalg.cores import Outcome
from kronfit.spacetime.estimation.parts import by_part
from kronfit.spacetime.families import Family
from kronfit.spacetime.families.base import Values, values_at
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.posterior.draws import posterior_draws, prior_eta
from kronfit.spacetime.posterior.latent import Moments
from kronfit.spacetime.posterior.scores import Forecast
from kronfit.spacetime.results.estimates import Estimates
from kronfit.spacetime.results.original import OriginalScale, Transformation


@dataclass(frozen=True)
class Predictor:
    """The product of the responses of independent `fits`, at the same rows as each codes them.

    `undone` is a transformation of the response to be undone.
    """

    fits: Sequence[Estimates]
    rows: Sequence[Rows]
    index: pd.Index
    undone: Transformation | None = None

    @cached_property
    def laws(self) -> list[Family | OriginalScale]:
        *first, last = (fit.family for fit in self.fits)
        if self.undone is None or not self.undone.steps:
            return [*first, last]
        if first and self.undone.undo(np.zeros(1))[0]:
            raise InputError(f"{self.undone.text} cannot be undone, since it moves the zeros.")
        return [*first, OriginalScale(last, self.undone)]

    @cached_property
    def values(self) -> list[Values]:
        """For each fit, its family's parameters at these rows."""
        pairs = zip(self.fits, self.rows, strict=True)
        return [fit.model.parameters.family_values(fit.theta, rows) for fit, rows in pairs]

    @cached_property
    def limits(self) -> Array:
        """For each fit and row: 0, or an infinite eta, or NaN where the data leave it unknown."""
        return np.array([f.model.limits.of(r.X) for f, r in zip(self.fits, self.rows, strict=True)])

    @cached_property
    def certain(self) -> Array:
        """The rows whose mean is at an end of its range, by a coefficient that is infinite."""
        absent = (self.limits[:-1] == -np.inf).any(axis=0)
        counted = len(self.fits) > 1 and self.fits[-1].family.discrete  # which is then 1 if present
        return absent | (np.isinf(self.limits[-1]) & (not counted))

    def known(self, values: Array) -> Array:
        """Values by row, with NaN where a coefficient is unknown, and exact zeros at that limit."""
        if not self.limits.any():
            return values
        values = np.where(self.certain & (np.abs(values) < 1e-60), 0.0, values)
        return np.where(np.isnan(self.limits).any(axis=0) & ~self.certain, np.nan, values)

    @property
    def trials(self) -> Array | None:
        column, trials = self.fits[0].design.trials, self.rows[0].trials
        if column is not None and trials is None:
            raise InputError(f"The new data need the column of trials, {column!r}, in every row.")
        return trials

    def moments(self, errors: bool = True, of: Any = "eta") -> list[Moments]:
        return self.by_part(lambda k: self.fits[k].latent.moments(self.rows[k], errors, of))

    def by_part(self, task: Callable[[int], Outcome]) -> list[Outcome]:
        models = [fit.model for fit in self.fits]
        if any(m.solver.can_be_shared and m.solver.order >= THREADED_FROM for m in models):
            return [task(k) for k in range(len(models))]  # such a part can use every core
        return by_part(task, models)

    def forecast(self, moments: Sequence[Moments]) -> tuple[Array, list[Forecast]]:
        """The mean of a new observation, and the predictive law of each factor."""
        parts, trials = zip(self.fits, self.values, moments, strict=True), self.trials
        laws = [Forecast(f.family, values, m.mean, m.variance, trials) for f, values, m in parts]
        return self.expected(moments)[0] * (1 if trials is None else trials), laws

    def expected(self, moments: Sequence[Moments]) -> tuple[Array, list[Array]]:
        """The posterior mean of the response; and for each factor, the product of the others."""
        with np.errstate(over="ignore", invalid="ignore"):
            means = [
                law.expected(m.mean, m.latent, values)
                for law, values, m in zip(self.laws, self.values, moments, strict=True)
            ]
            others = [np.prod(means[:k] + means[k + 1 :], axis=0) for k in range(len(means))]
            return self.known(np.prod(means, axis=0)), others

    def respond(
        self,
        etas: Sequence[Array],
        trials: Array | None,
        rng: Rng | None,
        rows: slice = slice(None),
    ) -> Array:
        """The mean response at these values of eta or, given a generator, a draw of it."""
        with np.errstate(over="ignore"):
            factors = [
                law.mean(eta, values_at(values, rows))
                if rng is None
                else law.sample(eta, values_at(values, rows), trials, rng)
                for law, values, eta in zip(self.laws, self.values, etas, strict=True)
            ]
        return np.prod(factors, axis=0)

    def draws(self, count: int, scale: str | None, rng: Rng) -> Array:
        if scale == "link":
            return self._etas(count, True, rng)[0] + self.limits[0]
        return self.known(self.respond(self._etas(count, True, rng), None, None))

    def simulate(self, count: int, conditional: bool, rng: Rng) -> Array:
        return self.known(self.respond(self._etas(count, conditional, rng), self.trials, rng))

    def _etas(self, count: int, conditional: bool, rng: Rng) -> list[Array]:
        etas = []
        for fit, rows, limit in zip(self.fits, self.rows, self.limits, strict=True):
            if conditional:
                eta = posterior_draws(fit.latent, rows, count, rng)
            else:
                job, new = fit.model.job, rows is not fit.rows
                eta = prior_eta(job, fit.beta, fit.theta, rows, count, rng, new)
            eta[:, np.isinf(limit)] = fit.family.edge(limit[np.isinf(limit)])
            etas.append(eta)
        return etas
