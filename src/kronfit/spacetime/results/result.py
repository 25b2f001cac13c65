"""What every result of `kronfit.glmm` can do, whether it has one linear predictor or two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from kronfit.arguments import one_of, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import NotEstimableError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.formula.groups import read_grouping
from kronfit.spacetime.posterior.scores import Forecast
from kronfit.spacetime.results.check import Checks
from kronfit.spacetime.results.estimates import Estimates
from kronfit.spacetime.results.predict import Predictor
from kronfit.spacetime.results.residuals import residuals
from kronfit.spacetime.results.summary import Text

T = TypeVar("T")


class Result(ABC):
    """The response is a product of independent factors. The first sees every row, and a second
    only those above zero. Wherever `new` is None, the rows are the fitted ones."""

    reml: bool
    solver: str

    @property
    @abstractmethod
    def _factors(self) -> Sequence[Estimates]: ...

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
    def check(self) -> Checks:
        """Whether the fit can be trusted: true if so, and printable with advice if not."""

    @abstractmethod
    def summary(self) -> Text: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The results as plain values."""

    def __repr__(self) -> str:
        return str(self.summary())

    def _figures(self) -> dict[str, Any]:
        names = "reml", "solver", "n_obs", "loglik", "loglik_error", "aic"
        return {"family": self.family_name} | {name: getattr(self, name) for name in names}

    def each(self, measure: Callable[[Any], T]) -> list[T]:
        """A measure of each of the result's fits."""
        return [measure(fit) for fit in self._factors]

    @property
    def primary(self) -> Any:
        """The fit that sees every row."""
        return self._factors[0]

    @cached_property
    def data(self) -> pd.DataFrame:
        """The fitted rows of the columns that the model uses."""
        frames = [fit.design.frame.iloc[fit.design.kept] for fit in self._factors]
        return pd.DataFrame({name: f[name].array for f in frames for name in f}, frames[0].index)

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
        return sum(len(fit.optimum.x) for fit in self._factors)

    @property
    def aic(self) -> float:
        return 2 * (self.n_parameters - self.loglik)

    def _at(self, new: Any) -> Predictor:
        first, *others = self._factors
        if new is None:
            rows = [first.rows, *(fit.design.rows(self.data) for fit in others)]
            return Predictor(self._factors, rows, first.design.frame.index[first.rows.kept])
        rows = [fit.design.rows(new) for fit in self._factors]
        return Predictor(self._factors, rows, first.design.select(new).index)

    @cached_property
    def fitted(self) -> pd.Series:
        """The posterior mean of the response at each fitted row, under the data's index."""
        at = self._at(None)
        return pd.Series(at.expected(at.moments())[0], at.index, name="fitted")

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
        return self._at(new).table(scale, interval, level, exceed, term, conditional, rng)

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
        at = self._at(new)
        return at.totals(read_grouping(self.primary.design, new, len(at.index), by, weights), level)

    def draws(
        self, new: Any = None, n: int = 1000, *, scale: str = "response", rng: Seed = 0
    ) -> Array:
        """Joint posterior draws of the mean response, or of eta, with shape (n, rows)."""
        one_of("scale", scale, ("response", "link"))
        return self._at(new).draws(whole_number("n", n), scale, generator_from(rng))

    def simulate(
        self, new: Any = None, n: int = 1, *, conditional: bool = False, rng: Seed = 0
    ) -> Array:
        """New responses with shape (n, rows): from new fields, or `conditional` on the data."""
        return self._at(new).simulate(whole_number("n", n), conditional, generator_from(rng))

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
        return fit.design, replace(rows, kept=fit.design.kept)

    def forecast(self, training: Array, held: Array) -> tuple[Array, list[Forecast]]:
        """Refit to the rows in the mask `training`, and predict the fitted rows `held`."""
        masks = [training, training[self.observed > 0]][: len(self._factors)]
        if not all(mask.any() for mask in masks):
            raise NotEstimableError("No rows are left.")
        pairs = zip(self._factors, masks, strict=True)
        refits = [fit.refit(fit.rows.take(np.flatnonzero(mask))) for fit, mask in pairs]
        at = Predictor(refits, [rows.take(held) for rows in self._at(None).rows], pd.Index(held))
        return at.forecast(at.moments())

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, with the columns of data that it used, for `kronfit.load`."""
        from kronfit.io.archive import save

        save(self, path)

    def plot(self, *args: Any, **options: Any) -> Any:
        """A matplotlib figure: see `kronfit.plots.plot`."""
        from kronfit.plots import plot

        return plot(self, *args, **options)
