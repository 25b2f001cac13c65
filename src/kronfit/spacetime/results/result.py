"""What every result of `kronfit.glmm` can do, whether it has one linear predictor or two."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from kronfit.arguments import one_of
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import NotEstimableError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.posterior.cavity import leave_one_out, needs_draws
from kronfit.spacetime.posterior.latent import Moments
from kronfit.spacetime.posterior.scores import Forecast
from kronfit.spacetime.results.findings import Finding
from kronfit.spacetime.results.loo import LeaveOneOut
from kronfit.spacetime.results.predicting import Predicting
from kronfit.spacetime.results.predictor import Predictor
from kronfit.spacetime.results.residuals import residuals
from kronfit.spacetime.results.summary import Text
from kronfit.spacetime.results.wald import anova_table, coefficient_table

T = TypeVar("T")
MOST_ROWS_DRAWN = 30_000


class Result(Predicting):
    """Its predictions, with its figures, tests and diagnostics."""

    reml: bool
    solver: str

    @property
    @abstractmethod
    def family_name(self) -> str: ...

    @property
    @abstractmethod
    def observed(self) -> Array:
        """The response at every fitted row."""

    @abstractmethod
    def named_part(self, name: str | None) -> Any:
        """The fit that `part=` asks for: by default, that of the amounts."""

    @abstractmethod
    def transformed(self, change: Callable[[Any], Any]) -> "Result":
        """The result with each of its fits changed."""

    @abstractmethod
    def summary(self) -> Text: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The results as plain values."""

    def __repr__(self) -> str:
        return str(self.summary())

    def _figures(self) -> dict[str, Any]:
        names = "method", "reml", "solver", "n_obs", "loglik", "loglik_error", "aic"
        return {"family": self.family_name} | {name: getattr(self, name) for name in names}

    def each(self, measure: Callable[[Any], T]) -> list[T]:
        """A measure of each of the result's fits."""
        return [measure(fit) for fit in self._factors]

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood (restricted, under REML), with all its constants."""
        return sum(fit.optimum.loglik for fit in self._factors)

    @property
    def loglik_error(self) -> float:
        """The Monte Carlo standard error of `loglik`: 0 unless the iterative solver gave it."""
        return float(np.linalg.norm([fit.optimum.error for fit in self._factors]))

    @property
    def n_obs(self) -> int:
        return len(self.observed)

    @property
    def n_parameters(self) -> int:
        return sum(fit.n_estimated for fit in self._factors)

    @property
    def aic(self) -> float:
        return 2 * (self.n_parameters - self.loglik)

    @property
    def method(self) -> str:
        """How the random terms were integrated out: "laplace" or "ep", or both for a hurdle."""
        return ", ".join(dict.fromkeys(fit.optimum.method for fit in self._factors))

    @abstractmethod
    def _table(self, make: Callable[[Any], pd.DataFrame]) -> pd.DataFrame:
        """A table of each of the result's fits, stacked."""

    def coefficients(self, *, level: float = 0.95, ratios: bool = False) -> pd.DataFrame:
        """`coef` with each coefficient's Wald test of zero: z and pvalue.

        With `ratios`, they are rate ratios under the log link, and odds ratios under the logit.
        """
        return self._table(partial(coefficient_table, level=level, ratios=ratios))

    def anova(self) -> pd.DataFrame:
        """A Wald test of each fixed term, given all that do not contain it, and of each smooth.

        A smooth's `edf` are its effective degrees of freedom: 1 for a straight line.
        """
        return self._table(anova_table)

    def loo(self) -> LeaveOneOut:
        """Each fitted row as the others predict it, with no refit: elpd, se, calibration, rows."""
        return self._loo

    def _calibration(self) -> list[Finding]:
        """The finding, unless it would take many solves of a very large model."""
        if self.n_obs > MOST_ROWS_DRAWN and any(needs_draws(fit.latent) for fit in self._factors):
            return []
        return [self.loo().finding(self.family_name)]

    @cached_property
    def _loo(self) -> LeaveOneOut:
        at, y = self._at(None), self.observed
        moments = [leave_one_out(self.primary.latent)]
        for fit, rows in zip(self._factors[1:], at.rows[1:], strict=True):
            both = np.empty((4, len(y)))
            both[:, y > 0] = leave_one_out(fit.latent)
            both[:, y == 0] = fit.latent.moments(rows.take(np.flatnonzero(y == 0)))
            moments.append(Moments(*both))
        return LeaveOneOut(y, *at.forecast(moments), self.primary.model.weights, at.index)

    def residuals(self, *, scale: str = "normal", rng: Seed = 0) -> pd.Series:
        """A quantile residual for each fitted row, under the data's index.

        Under the true model they are independent and standard normal, or on `scale="uniform"`
        uniform. They are random: another `rng` gives another set, as valid. Do not average sets.
        """
        one_of("scale", scale, ("normal", "uniform"))
        values = residuals(self._factors, scale, generator_from(rng))
        return pd.Series(values, self.data.index, name="residual")

    def located(self) -> tuple[Design, Rows]:
        """A design with random terms, if there is one, and every fitted row as it codes them."""
        pairs = list(zip(self._factors, self._at(None).rows, strict=True))
        fit, rows = max(reversed(pairs), key=lambda pair: bool(pair[0].terms))
        return fit.design, rows if fit is self.primary else replace(rows, kept=fit.design.kept)

    def forecast(self, training: Array, held: Array) -> tuple[Array, list[Forecast]]:
        """Refit to the rows in the mask `training`, and predict the fitted rows `held`."""
        masks = [training, training[self.observed > 0]][: len(self._factors)]
        if not all(mask.any() for mask in masks):
            raise NotEstimableError("No rows are left.")
        pairs = zip(self._factors, masks, strict=True)
        refits = [
            fit.refit(
                fit.rows.take(np.flatnonzero(mask)),
                method="auto" if fit.optimum.vetted else fit.optimum.method,
            )
            for fit, mask in pairs
        ]
        at = Predictor(refits, [rows.take(held) for rows in self._at(None).rows], pd.Index(held))
        if np.isnan(at.known(np.ones(len(held)))).any():
            raise NotEstimableError("These rows cannot tell all the coefficients apart.")
        return at.forecast(at.moments())

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, with the columns of data that it used, for `kronfit.load`."""
        from kronfit.io.archive import save

        save(self, path)

    def plot(self, *args: Any, **options: Any) -> Any:
        """A matplotlib figure: see `kronfit.plots.plot`."""
        from kronfit.plots import plot

        return plot(self, *args, **options)
