"""Predictions, totals, draws and simulations at some rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from kronfit.arguments import number
from kronfit.arrays import Array, Rng, Seed, generator_from
from kronfit.errors import InputError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.formula.groups import Grouping
from kronfit.spacetime.posterior.draws import posterior_draws, prior_eta
from kronfit.spacetime.posterior.latent import Moments
from kronfit.spacetime.posterior.scores import Forecast
from kronfit.spacetime.posterior.totals import sum_variances
from kronfit.spacetime.results.estimates import Estimates, interval_table, z_value

QUANTILE_DRAWS = 4000


@dataclass(frozen=True)
class Predictor:
    """The product of the responses of independent `fits`, at the same rows as each codes them."""

    fits: Sequence[Estimates]
    rows: Sequence[Rows]
    index: pd.Index

    @property
    def trials(self) -> Array | None:
        column, trials = self.fits[0].design.trials, self.rows[0].trials
        if column is not None and trials is None:
            raise InputError(f"The new data need the column of trials, {column!r}, in every row.")
        return trials

    def moments(self, term: int | None = None) -> list[Moments]:
        return [f.latent.moments(rows, term) for f, rows in zip(self.fits, self.rows, strict=True)]

    def forecast(self, moments: Sequence[Moments]) -> tuple[Array, list[Forecast]]:
        """The mean of a new observation, and the predictive law of each factor."""
        pairs, trials = zip(self.fits, moments, strict=True), self.trials
        laws = [Forecast(f.family, f.family_values, m.mean, m.variance, trials) for f, m in pairs]
        return self.expected(moments)[0] * (1 if trials is None else trials), laws

    def expected(self, moments: Sequence[Moments]) -> tuple[Array, list[Array]]:
        """The posterior mean of the response, and its slope in each part's eta."""
        pairs = list(zip(self.fits, moments, strict=True))
        with np.errstate(over="ignore", invalid="ignore"):
            means = [f.family.expected(m.mean, m.latent, f.family_values) for f, m in pairs]
            slopes = [
                f.family.expected_slope(m.mean, m.latent, f.family_values)
                * np.prod([*means[:k], *means[k + 1 :]], axis=0)
                for k, (f, m) in enumerate(pairs)
            ]
            return np.prod(means, axis=0), slopes

    def table(
        self,
        scale: str,
        interval: str,
        level: float,
        exceed: float | None,
        term: str | int | None,
        conditional: bool,
        rng: Seed,
    ) -> pd.DataFrame:
        z, linear = z_value(level), scale == "link" or term is not None
        threshold = None if exceed is None else number("exceed", exceed)
        if linear and interval == "observation":
            raise InputError("An observation exists only on the response scale, for all terms.")
        only = self._only("a link scale and terms") if linear else self.fits[0]
        moments, index = self.moments(None if term is None else only.term_number(term)), self.index
        if conditional:
            moments = [m._replace(variance=m.latent) for m in moments]
        mode, se = moments[0].mode, np.sqrt(moments[0].variance)
        if linear:
            table = interval_table(mode, se, level, index)
            return (
                table if threshold is None else table.assign(exceedance=_above(mode, se, threshold))
            )

        estimate, slopes = self.expected(moments)
        sd = np.sqrt(sum(s**2 * m.variance for s, m in zip(slopes, moments, strict=True)))
        family, values = only.family, only.family_values
        if interval == "observation" and family.name == "gaussian" and family.quadratic:
            sd = np.sqrt(sd**2 + values["dispersion"])
            ends, above = (
                [mode - z * sd, mode + z * sd],
                _above(mode, sd, threshold or 0),
            )
        elif interval == "mean" and len(moments) == 1:
            with np.errstate(over="ignore"):
                ends = list(
                    np.sort([family.mean(mode + s * z * se, values) for s in (-1, 1)], axis=0)
                )
            above = _mean_above(only, mode, se, threshold) if threshold is not None else mode
        else:
            trials = self.trials if interval == "observation" else None
            estimate = estimate * (1 if trials is None else trials)
            tails = [(1 - level) / 2, (1 + level) / 2]
            sd, *ends, above = self._simulated(
                moments, interval, trials, tails, threshold or 0, rng
            )
        table = pd.DataFrame(
            {"estimate": estimate, "se": sd, "lower": ends[0], "upper": ends[1]}, index
        )
        return table if threshold is None else table.assign(exceedance=above)

    def _only(self, what: str) -> Estimates:
        if len(self.fits) > 1:
            raise InputError(f"Each part of a hurdle model has {what} of its own. Use fit.parts.")
        return self.fits[0]

    def _respond(self, etas: Sequence[Array], trials: Array | None, rng: Any) -> Array:
        """The mean response at these values of eta or, given a generator, a draw of it."""
        with np.errstate(over="ignore"):
            parts = [
                fit.family.mean(eta, fit.family_values)
                if rng is None
                else fit.family.sample(eta, fit.family_values, trials, rng)
                for fit, eta in zip(self.fits, etas, strict=True)
            ]
        return np.prod(parts, axis=0)

    def _simulated(
        self,
        moments: Sequence[Moments],
        interval: str,
        trials: Array | None,
        tails: list[float],
        threshold: float,
        rng: Seed,
    ) -> Array:
        """The standard deviation, two quantiles and the exceedance, from stratified draws."""
        generator, observed = generator_from(rng), interval == "observation"
        strata = ndtri((np.arange(QUANTILE_DRAWS) + 0.5) / QUANTILE_DRAWS)
        normals = [generator.permutation(strata)[:, None] for _ in moments]
        result = np.empty((4, len(moments[0].mode)))
        for part in blocks(result.shape[1], 4 * QUANTILE_DRAWS):
            etas = [
                m.mean[part] + np.sqrt(m.variance[part]) * z
                for m, z in zip(moments, normals, strict=True)
            ]
            y = self._respond(
                etas, None if trials is None else trials[part], generator if observed else None
            )
            y = np.ascontiguousarray(y.T)
            ends = np.quantile(y, tails, axis=1, method="inverted_cdf")
            result[:, part] = y.std(axis=1), *ends, (y > threshold).mean(axis=1)
        return result

    def totals(self, grouping: Grouping, level: float) -> pd.DataFrame:
        (group, index, amounts), z = grouping, z_value(level)
        if self.trials is not None:
            amounts = amounts * self.trials
        mean, slopes = self.expected(self.moments())
        estimate = np.bincount(group, amounts * mean)
        parts = zip(self.fits, self.rows, slopes, strict=True)
        se = np.sqrt(sum(sum_variances(f.latent, r, group, amounts * s) for f, r, s in parts))
        result = interval_table(estimate, se, level, index)
        if self.fits[-1].family.link == "log" and (amounts >= 0).all():
            sd = np.divide(se, estimate, out=np.zeros_like(se), where=estimate > 0)
            result["lower"], result["upper"] = (
                estimate * np.exp(s * z * sd - sd**2 / 2) for s in (-1, 1)
            )
        return result

    def draws(self, count: int, scale: str, rng: Rng) -> Array:
        if scale == "link":
            return posterior_draws(self._only("a link scale").latent, self.rows[0], count, rng)
        return self._respond(self._etas(count, True, rng), None, None)

    def simulate(self, count: int, conditional: bool, rng: Rng) -> Array:
        return self._respond(self._etas(count, conditional, rng), self.trials, rng)

    def _etas(self, count: int, conditional: bool, rng: Rng) -> list[Array]:
        return [
            posterior_draws(fit.latent, rows, count, rng)
            if conditional
            else prior_eta(
                fit.model.grids, fit.beta, fit.theta, rows, count, rng, rows is not fit.rows
            )
            for fit, rows in zip(self.fits, self.rows, strict=True)
        ]


def _above(mode: Array, se: Array, threshold: Any) -> Array:
    return ndtr((mode - threshold) / np.maximum(se, 1e-100))


def _mean_above(fit: Estimates, mode: Array, se: Array, threshold: float) -> Array:
    """The mean is monotone in eta, so bisect for the eta at which it passes the threshold."""
    sign = -1.0 if fit.family.link == "inverse" else 1.0
    low, high = np.full((2, len(mode)), [[-9.0], [9.0]])
    for _ in range(45):
        middle = (low + high) / 2
        with np.errstate(over="ignore"):
            above = fit.family.mean(mode + sign * se * middle, fit.family_values) > threshold
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return ndtr(-high)
