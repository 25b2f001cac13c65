"""A fitted GLMM."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg.blas import threads_for
from kronfit.linalg.kronecker import Kronecker
from kronfit.spacetime.estimation.model import Model, Options
from kronfit.spacetime.estimation.restarts import maximise
from kronfit.spacetime.families import Family
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.posterior.latent import Latent
from kronfit.spacetime.results.check import Checks, check
from kronfit.spacetime.results.predict import Answers, interval_table, z_value
from kronfit.spacetime.results.profile import profile
from kronfit.spacetime.results.summary import Text, summarise
from kronfit.spacetime.search.scoring import Optimum


class Result(Answers):
    """What a single fit and a hurdle fit have in common."""

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood (restricted, under REML), with all its constants."""
        return sum(fit.optimum.loglik for fit in self._parts)

    @property
    def loglik_error(self) -> float:
        """The Monte Carlo standard error of `loglik`: 0 unless the iterative solver gave it."""
        return float(np.linalg.norm([fit.optimum.error for fit in self._parts]))

    @property
    def n_obs(self) -> int:
        return self._parts[0].model.n

    @property
    def n_parameters(self) -> int:
        return sum(len(fit.optimum.x) for fit in self._parts)

    @property
    def aic(self) -> float:
        return 2 * (self.n_parameters - self.loglik)

    @abstractmethod
    def summary(self) -> Text: ...

    def __repr__(self) -> str:
        return str(self.summary())

    def to_state(self) -> dict[str, Any]:
        from kronfit.spacetime.results.state import to_state

        return to_state(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any], objects: Any = None) -> "Result":
        from kronfit.spacetime.results.state import from_state

        return from_state(state, objects)

    def residuals(self, **options: Any) -> Any:
        """Quantile residuals: see `kronfit.spacetime.results.residuals.residuals`."""
        from kronfit.spacetime.results.residuals import residuals

        return residuals(self, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, with the columns of data that it used, for `kronfit.load`."""
        from kronfit.io.archive import save

        save(self, path)

    def plot(self, *args: Any, **options: Any) -> Any:
        """A matplotlib figure: see `kronfit.plots.plot`."""
        from kronfit.plots import plot

        return plot(self, *args, **options)


class Fit(Result):
    """The result of `kronfit.glmm`. `part` names the half of a hurdle model that it is, if any."""

    def __init__(self, model: Model, optimum: Optimum, part: str | None = None) -> None:
        self.model, self.optimum, self.part = model, optimum, part
        self.design, self.rows, self.family = model.design, model.rows, model.family
        self.formula, self.reml, self.solver = (
            model.design.formula,
            model.options.reml,
            model.solver.name,
        )
        self.beta, self.theta = model.coefficients(optimum.x), model.natural(optimum.x)
        self.family_values = model.family_values(self.theta)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "latent"}

    @property
    def _parts(self) -> Sequence["Fit"]:
        return (self,)

    @cached_property
    def latent(self) -> Latent:
        return Latent(self.model, self.optimum)

    @property
    def _coefficient_spread(self) -> Array:
        return self.model.coefficient_map @ self.optimum.spread[: self.model.p]

    @cached_property
    def vcov(self) -> pd.DataFrame:
        """The covariance of the coefficients. It allows for the other parameters' uncertainty."""
        spread, names = self._coefficient_spread, list(self.design.columns)
        return pd.DataFrame(spread @ spread.T, names, names)

    @cached_property
    def coef(self) -> pd.DataFrame:
        """One row for each column of the design, with 95% Wald intervals."""
        se = np.linalg.norm(self._coefficient_spread, axis=1)
        return interval_table(
            self.beta, np.where(se > 0, se, np.nan), 0.95, list(self.design.columns)
        )

    @cached_property
    def params(self) -> pd.DataFrame:
        """The covariance and family parameters. Intervals are Wald on the working scale.

        A parameter that is held fixed, at a boundary or not determined has no standard error.
        """
        model, optimum = self.model, self.optimum
        errors = np.full((len(model.parameters), 3), np.nan)
        for j, slot in enumerate(model.free, model.p):
            scale, x, se = (
                model.parameters[slot].scale,
                optimum.x[j],
                np.linalg.norm(optimum.spread[j]),
            )
            if se > 0 and not optimum.undetermined[j]:
                reach = z_value(0.95) * se
                errors[slot] = (
                    se * scale.slope(x),
                    scale.natural(x - reach),
                    scale.natural(x + reach),
                )
        names = {"term": model.owners, "parameter": [p.name for p in model.parameters]}
        numbers = dict(zip(("se", "lower", "upper"), errors.T, strict=True))
        return pd.DataFrame(names | {"estimate": self.theta} | numbers)

    @property
    def terms(self) -> list[str]:
        """The labels of the random terms."""
        return [term.label for term in self.design.terms]

    @property
    def trace(self) -> pd.DataFrame:
        """The objective at each step of the search, and the rise that was expected from there."""
        return pd.DataFrame(self.optimum.trace, columns=["value", "expected_gain"])

    def term_number(self, term: str | int | None) -> int:
        """The position of the term with this label or number. The only term needs neither."""
        labels = ["".join(label.split()) for label in self.terms]
        if term is None and len(labels) == 1:
            return 0
        if isinstance(term, Integral) and -len(labels) <= term < len(labels):
            return int(term) % len(labels)
        if (text := "".join(str(term).split())) not in labels:
            raise InputError(
                f"There is no term {term!r}. The terms are: {'; '.join(self.terms) or 'none'}."
            )
        return labels.index(text)

    def covariance(self, term: str | int | None = None) -> Kronecker:
        """A term's fitted covariance on the data's sites and times, with its axes as typed."""
        k = self.term_number(term)
        field, axes = self.model.grids[k].at(self.theta), self.design.terms[k].axes
        own = {d.source: f for d, f in zip(field.grid.dimensions, field.factors, strict=True)}
        points = self.rows.terms[k].points
        require_memory(
            16.0 * sum(len(p) ** 2 for p in points),
            f"The covariance of {self.terms[k]}",
            "Use fit.params.",
        )
        factors = {a.name: own[j].covariance(points[j], points[j]) for j, a in enumerate(axes)}
        return Kronecker(factors, field.variance, {a.name: a.labels for a in axes})

    def contrast(self, weights: Any, *, level: float = 0.95) -> pd.DataFrame:
        """Linear combinations of the coefficients, with a two-sided Wald test of zero.

        `weights` is {coefficient: weight}, a dict of those by name, or a table or matrix with a
        row for each contrast.
        """
        names = list(self.design.columns)
        try:
            if isinstance(weights, Mapping):
                nested = all(isinstance(row, Mapping) for row in weights.values())
                weights = pd.DataFrame(weights if nested else {"contrast": weights}).T.fillna(0.0)
            elif not isinstance(weights, pd.DataFrame):
                weights = pd.DataFrame(np.atleast_2d(weights), columns=names)
            matrix = weights.reindex(columns=names, fill_value=0.0).to_numpy(float)
        except (TypeError, ValueError):
            raise InputError(
                f"A contrast needs a number for each of: {', '.join(names)}."
            ) from None
        if unknown := [str(name) for name in weights.columns if name not in names]:
            raise InputError(
                f"There is no coefficient {', '.join(unknown)}. There are: {', '.join(names)}."
            )
        se = np.linalg.norm(matrix @ self._coefficient_spread, axis=1)
        table = interval_table(
            matrix @ self.beta, np.where(se > 0, se, np.nan), level, weights.index
        )
        return table.assign(pvalue=2 * ndtr(-np.abs(table["estimate"] / table["se"])))

    def profile(self, *names: Any, level: float = 0.95) -> pd.DataFrame:
        """Profile-likelihood intervals for these coefficients or parameters (default: `params`)."""
        return profile(self, names, level)

    def refit(self, rows: Rows | None = None, *, errors: bool = True, **changes: Any) -> "Fit":
        """The same model on other coded rows or with other `Options`, started from this fit."""
        options = replace(replace(self.model.options, knots=self.model.knots), **changes)
        rows = self.rows if rows is None else rows
        return fit_rows(self.design, rows, self.family, options, self, errors, self.part)

    @cached_property
    def _checks(self) -> Checks:
        return check(self)

    def check(self) -> Checks:
        """Whether the fit can be trusted: true if so, and printable with advice if not."""
        return self._checks

    def summary(self) -> Text:
        return summarise(self)

    def to_dict(self) -> dict[str, Any]:
        """The results as plain values."""
        names = "formula", "reml", "solver", "n_obs", "loglik", "loglik_error", "aic"
        return {name: getattr(self, name) for name in names} | {
            "family": self.family.name,
            "link": self.family.link,
            "coef": self.coef.to_dict("index"),
            "params": self.params.to_dict("records"),
            "check": [finding._asdict() for finding in self.check()],
            "notes": list(self.design.notes),
        }


def fit_rows(
    design: Design,
    rows: Rows,
    family: Family,
    options: Options,
    start: Fit | Mapping[str, float] | None = None,
    errors: bool = True,
    part: str | None = None,
) -> Fit:
    """Fit rows that are already coded. Without `errors` there are no standard errors."""
    with threads_for(rows.X.size**0.5 / 4):
        model = Model(design, rows, family, options)
    warm = None if start is None else _warm_start(model, start)
    return Fit(model, maximise(model, warm, errors), part)


def _warm_start(model: Model, start: Fit | Mapping[str, float]) -> tuple[Array, Array | None]:
    """The x, and if the response is the same the eta, that an earlier fit or named values give."""
    theta = [p.start for p in model.parameters]
    if not isinstance(start, Fit):
        for key, value in start.items():
            theta[model.find_one(key)] = number(f"start[{key!r}]", value)
        return model.working(theta), None
    if start.family.link == model.family.link:
        known = {start.model.name(slot): value for slot, value in enumerate(start.theta)}
        theta = [known.get(model.name(slot), value) for slot, value in enumerate(theta)]
        if start.family.name == model.family.name and start.design.columns == model.design.columns:
            same = np.array_equal(start.model.response.y, model.response.y)
            return model.working(theta, start.beta), start.optimum.eta if same else None
    return model.working(theta), None
