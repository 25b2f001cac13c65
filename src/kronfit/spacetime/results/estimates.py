"""The estimates of one model, as tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.linalg import matrix_rank
from scipy.special import ndtr, ndtri

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.labelled import Effects
from kronfit.limits import require_memory
from kronfit.linalg.blas import threads_for
from kronfit.linalg.kronecker import Kronecker
from kronfit.spacetime.estimation.approximation import Evaluation, Guess
from kronfit.spacetime.estimation.estimate import estimate
from kronfit.spacetime.estimation.model import Model, build_model
from kronfit.spacetime.estimation.optimum import Optimum, approximation
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.posterior.latent import Latent


def z_value(level: float) -> float:
    return float(ndtri(0.5 + number("level", level, 0.0, 1.0) / 2))


def interval_table(estimate: Array, se: Array, level: float, index: Any) -> pd.DataFrame:
    z = z_value(level)
    ends = {"lower": estimate - z * se, "upper": estimate + z * se}
    return pd.DataFrame({"estimate": estimate, "se": se} | ends, index)


class Estimates:
    """`part` names the half of a hurdle model that this is, if any."""

    def __init__(self, model: Model, optimum: Optimum, part: str | None = None) -> None:
        self.model, self.optimum, self.part = model, optimum, part
        self.design, self.rows, self.family = model.design, model.rows, model.family
        self.formula, self.reml = model.design.formula, model.options.reml
        self.solver, self.beta = model.solver.name, model.coefficients.beta(optimum.x)
        self.theta = model.parameters.natural(optimum.x)
        self.family_values = model.parameters.family_values(self.theta)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "latent"}

    @cached_property
    def latent(self) -> Latent:
        return Latent(self.model, self.optimum)

    @cached_property
    def at_estimates(self) -> Evaluation:
        """The objective, evaluated afresh."""
        model, point = self.model, self.latent.point
        if not self.reml:
            return point
        with threads_for(model.solver.order):
            return approximation(model, self.optimum.method, True).evaluate(
                self.optimum.x[model.p :], self.optimum.guess, 1e-5
            )

    @property
    def coefficient_root(self) -> Array:
        return self.model.coefficients.jacobian @ self.optimum.root[: self.model.p]

    @cached_property
    def vcov(self) -> pd.DataFrame:
        """The covariance of the coefficients. It allows for the other parameters' uncertainty."""
        names, finite = list(self.design.columns), np.isfinite(self.coef["estimate"].to_numpy())
        root = np.where(finite[:, None], self.coefficient_root, np.nan)
        return pd.DataFrame(root @ root.T, names, names)

    @cached_property
    def coef(self) -> pd.DataFrame:
        """One row for each column of the design, with 95% Wald intervals."""
        return self._combinations(np.eye(len(self.beta)), 0.95, list(self.design.columns))

    def _combinations(self, matrix: Array, level: float, index: Any) -> pd.DataFrame:
        """Those that separation makes infinite, or that the rows leave unknown, have no error."""
        limit, se = (
            self.model.limits.of(matrix),
            np.linalg.norm(matrix @ self.coefficient_root, axis=1),
        )
        se[(se == 0) | (limit != 0)] = np.nan
        return interval_table(matrix @ self.beta + limit, se, level, index)

    @property
    def n_estimated(self) -> int:
        """Infinite coefficients count too."""
        limits = self.model.limits
        infinite = (
            0 if limits.pinned is None else matrix_rank(self.rows.X[limits.pinned] @ limits.null)
        )
        return len(self.optimum.x) + int(infinite)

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
        effects = [isinstance(a.kernel, Effects) for a in axes]  # whose labels are their columns
        given = zip(self.rows.terms[k].points, effects, strict=True)
        points = [np.eye(p.shape[1]) if varying else p for p, varying in given]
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
        table = self._combinations(matrix, level, weights.index)
        return table.assign(pvalue=2 * ndtr(-np.abs(table["estimate"] / table["se"])))

    def refit(self, rows: Rows | None = None, *, errors: bool = True, **changes: Any) -> Self:
        """The same model on other coded rows or with other `Options`, by this fit's method."""
        kept: dict[str, Any] = {"knots": self.model.knots, "method": self.optimum.method}
        if rows is not None and rows.terms is not self.rows.terms:
            kept["conditioning"] = None
        options = replace(self.model.options, **kept | changes)
        model = build_model(self.design, self.rows if rows is None else rows, self.family, options)
        return self.of(model, self, errors, self.part)

    @classmethod
    def of(
        cls, model: Model, start: Any = None, errors: bool = True, part: str | None = None
    ) -> Self:
        """Fit from earlier estimates or named values, if any, with standard `errors` or none."""
        return cls(*estimate(model, partial(_warm_start, start=start), errors), part)


def _warm_start(
    model: Model, start: Estimates | Mapping[str, float] | None
) -> tuple[Array, Guess] | None:
    """The x, and if the response is the same the eta, that an earlier fit or named values give."""
    if start is None:
        return None
    parameters = model.parameters
    theta = [p.start for p in parameters]
    if not isinstance(start, Estimates):
        for key, value in start.items():
            theta[parameters.find_one(key)] = number(f"start[{key!r}]", value)
    elif start.family.link == model.family.link:
        known = {start.model.parameters.name(k): value for k, value in enumerate(start.theta)}
        theta = [known.get(parameters.name(k), value) for k, value in enumerate(theta)]
        if start.family.name == model.family.name and start.design.columns == model.design.columns:
            same = np.array_equal(start.model.response.y, model.response.y)
            return model.working(theta, start.beta), start.optimum.guess if same else Guess()
    return model.working(theta), Guess()
