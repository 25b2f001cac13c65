"""What can be asked of a fit about rows of data: predictions, totals, draws and simulations.

A model has one part, or two whose responses multiply: the presence and the amount of a hurdle.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from kronfit.arguments import number, one_of, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import InputError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.formula.groups import read_grouping
from kronfit.spacetime.posterior.draws import posterior_draws, prior_eta
from kronfit.spacetime.posterior.latent import Moments
from kronfit.spacetime.posterior.totals import sum_variances

if TYPE_CHECKING:
    from kronfit.spacetime.results.fit import Fit

QUANTILE_DRAWS = 4000


def z_value(level: float) -> float:
    return float(ndtri(0.5 + number("level", level, 0.0, 1.0) / 2))


def interval_table(estimate: Array, se: Array, level: float, index: Any) -> pd.DataFrame:
    z = z_value(level)
    columns = {
        "estimate": estimate,
        "se": se,
        "lower": estimate - z * se,
        "upper": estimate + z * se,
    }
    return pd.DataFrame(columns, index=index)


class Answers(ABC):
    """Wherever `new` is None, the rows are the fitted ones."""

    @property
    @abstractmethod
    def _parts(self) -> Sequence["Fit"]: ...

    def _rows(self, new: Any) -> tuple[list[Rows], pd.Index]:
        first = self._parts[0]
        if new is not None:
            return [fit.design.rows(new) for fit in self._parts], first.design.select(new).index
        others = [f.design.rows(f.design.frame.iloc[f.design.kept]) for f in self._parts[1:]]
        return [first.rows, *others], first.design.frame.index[first.rows.kept]

    def _trials(self, rows: Rows) -> Array | None:
        column = self._parts[0].design.trials
        if column is not None and rows.trials is None:
            raise InputError(f"The new data need the column of trials, {column!r}, in every row.")
        return rows.trials

    def _expected(self, moments: Sequence[Moments]) -> tuple[Array, list[Array]]:
        """The posterior mean of the response, and its slope in each part's eta."""
        pairs = list(zip(self._parts, moments, strict=True))
        with np.errstate(over="ignore", invalid="ignore"):
            means = [f.family.expected(m.mean, m.latent, f.family_values) for f, m in pairs]
            slopes = [
                f.family.expected_slope(m.mean, m.latent, f.family_values)
                * np.prod([*means[:k], *means[k + 1 :]], axis=0)
                for k, (f, m) in enumerate(pairs)
            ]
            return np.prod(means, axis=0), slopes

    @cached_property
    def fitted(self) -> pd.Series:
        """The posterior mean of the response at each fitted row, under the data's index."""
        rows, index = self._rows(None)
        moments = [fit.latent.moments(r) for fit, r in zip(self._parts, rows, strict=True)]
        return pd.Series(self._expected(moments)[0], index, name="fitted")

    def predict(
        self,
        new: Any = None,
        scale: str = "response",
        *,
        interval: str = "mean",
        level: float = 0.95,
        exceed: float | None = None,
        term: str | int | None = None,
        conditional: bool = False,
        rng: Seed = 0,
    ) -> pd.DataFrame:
        """One row for each row of `new`, in order: estimate, se, lower, upper.

        On the link scale the estimate is the posterior mode, and on the response scale the
        posterior mean. `interval="observation"` describes a new observation, not its mean.
        `exceed` adds the probability of being above that value. `term` gives one random term's
        contribution, on the link scale. `conditional` takes the estimates as known.
        """
        one_of("scale", scale, ("response", "link"))
        one_of("interval", interval, ("mean", "observation"))
        z, linear = z_value(level), scale == "link" or term is not None
        threshold = None if exceed is None else number("exceed", exceed)
        if linear and interval == "observation":
            raise InputError("An observation exists only on the response scale, for all terms.")
        only = self._only("a link scale and terms") if linear else self._parts[0]
        rows, index = self._rows(new)
        k = None if term is None else only.term_number(term)
        moments = [fit.latent.moments(r, k) for fit, r in zip(self._parts, rows, strict=True)]
        if conditional:
            moments = [m._replace(variance=m.latent) for m in moments]
        mode, se = moments[0].mode, np.sqrt(moments[0].variance)
        if linear:
            table = interval_table(mode, se, level, index)
            return (
                table if threshold is None else table.assign(exceedance=_above(mode, se, threshold))
            )

        estimate, slopes = self._expected(moments)
        spread = np.sqrt(sum(s**2 * m.variance for s, m in zip(slopes, moments, strict=True)))
        family, values = only.family, only.family_values
        if interval == "observation" and family.name == "gaussian" and family.quadratic:
            spread = np.sqrt(spread**2 + values["dispersion"])
            ends, above = (
                [mode - z * spread, mode + z * spread],
                _above(mode, spread, threshold or 0),
            )
        elif interval == "mean" and len(moments) == 1:
            with np.errstate(over="ignore"):
                ends = list(
                    np.sort([family.mean(mode + s * z * se, values) for s in (-1, 1)], axis=0)
                )
            above = _mean_above(only, mode, se, threshold) if threshold is not None else mode
        else:
            trials = self._trials(rows[0]) if interval == "observation" else None
            estimate = estimate * (1 if trials is None else trials)
            tails = [(1 - level) / 2, (1 + level) / 2]
            spread, *ends, above = self._simulated(
                moments, interval, trials, tails, threshold or 0, rng
            )
        table = pd.DataFrame(
            {"estimate": estimate, "se": spread, "lower": ends[0], "upper": ends[1]}, index
        )
        return table if threshold is None else table.assign(exceedance=above)

    def _only(self, what: str) -> "Fit":
        if len(self._parts) > 1:
            raise InputError(f"Each part of a hurdle model has {what} of its own. Use fit.parts.")
        return self._parts[0]

    def _respond(self, etas: Sequence[Array], trials: Array | None, rng: Any) -> Array:
        """The mean response at these values of eta or, given a generator, a draw of it."""
        with np.errstate(over="ignore"):
            parts = [
                fit.family.mean(eta, fit.family_values)
                if rng is None
                else fit.family.sample(eta, fit.family_values, trials, rng)
                for fit, eta in zip(self._parts, etas, strict=True)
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

    def total(
        self,
        new: Any = None,
        by: str | Sequence[str] | None = None,
        *,
        weights: str | float | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The sum of the expected response over the rows of each group, such as an index by year.

        `weights` is a column or a number, such as each cell's area. The estimate is the posterior
        mean, so it needs no further bias correction. Groups become the index.
        """
        z, (rows, _) = z_value(level), self._rows(new)
        design, count = self._parts[0].design, len(rows[0].offset)
        group, index, amounts = read_grouping(design, new, count, by, weights)
        if (trials := self._trials(rows[0])) is not None:
            amounts = amounts * trials

        mean, slopes = self._expected(
            [f.latent.moments(r) for f, r in zip(self._parts, rows, strict=True)]
        )
        estimate = np.bincount(group, amounts * mean)
        parts = zip(self._parts, rows, slopes, strict=True)
        se = np.sqrt(sum(sum_variances(f.latent, r, group, amounts * s) for f, r, s in parts))
        result = interval_table(estimate, se, level, index)
        if self._parts[-1].family.link == "log" and (amounts >= 0).all():
            spread = np.divide(se, estimate, out=np.zeros_like(se), where=estimate > 0)
            result["lower"], result["upper"] = (
                estimate * np.exp(s * z * spread - spread**2 / 2) for s in (-1, 1)
            )
        return result

    def draws(
        self, new: Any = None, n: int = 1000, *, scale: str = "response", rng: Seed = 0
    ) -> Array:
        """Joint posterior draws of the mean response, or of eta, with shape (n, rows)."""
        one_of("scale", scale, ("response", "link"))
        if scale == "link":
            self._only("a link scale")
        generator, pairs = (
            generator_from(rng),
            zip(self._parts, self._rows(new)[0], strict=True),
        )
        etas = [
            posterior_draws(fit.latent, rows, whole_number("n", n), generator)
            for fit, rows in pairs
        ]
        return etas[0] if scale == "link" else self._respond(etas, None, None)

    def simulate(
        self, new: Any = None, n: int = 1, *, conditional: bool = False, rng: Seed = 0
    ) -> Array:
        """New responses with shape (n, rows): from new fields, or `conditional` on the data."""
        generator, etas, count = generator_from(rng), [], whole_number("n", n)
        all_rows = self._rows(new)[0]
        for fit, rows in zip(self._parts, all_rows, strict=True):
            if conditional:
                etas.append(posterior_draws(fit.latent, rows, count, generator))
            else:
                etas.append(prior_eta(fit.model, fit.beta, fit.theta, rows, count, generator))
        return self._respond(etas, self._trials(all_rows[0]), generator)


def _above(mode: Array, se: Array, threshold: Any) -> Array:
    return ndtr((mode - threshold) / np.maximum(se, 1e-100))


def _mean_above(fit: "Fit", mode: Array, se: Array, threshold: float) -> Array:
    """The mean is monotone in eta, so bisect for the eta at which it passes the threshold."""
    sign = -1.0 if fit.family.link == "inverse" else 1.0
    low, high = np.full((2, len(mode)), [[-9.0], [9.0]])
    for _ in range(45):
        middle = (low + high) / 2
        with np.errstate(over="ignore"):
            above = fit.family.mean(mode + sign * se * middle, fit.family_values) > threshold
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return ndtr(-high)
