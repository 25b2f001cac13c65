"""A fitted GLMM with one linear predictor."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.spacetime.results.check import check
from kronfit.spacetime.results.estimates import Estimates
from kronfit.spacetime.results.findings import Checks
from kronfit.spacetime.results.parameters import correlations, parameter_table
from kronfit.spacetime.results.profile import profile
from kronfit.spacetime.results.result import Result
from kronfit.spacetime.results.summary import Text, summarise


class Fit(Estimates, Result):
    """The result of `kronfit.glmm`."""

    @property
    def _factors(self) -> Sequence["Fit"]:
        return (self,)

    @property
    def family_name(self) -> str:
        return self.family.name

    @property
    def observed(self) -> Array:
        return self.model.response.y

    def named_part(self, name: str | None) -> "Fit":
        if name is not None:
            raise InputError("part= applies to hurdle models only.")
        return self

    def transformed(self, change: Callable[["Fit"], "Fit"]) -> "Fit":
        return change(self)

    def _table(self, make: Callable[[Any], pd.DataFrame]) -> pd.DataFrame:
        return make(self)

    def profile(self, *names: Any, level: float = 0.95) -> pd.DataFrame:
        """Profile-likelihood intervals for these coefficients or parameters (default: `params`)."""
        return profile(self, names, level)

    def correlations(self, term: str | int | None = None, *, level: float = 0.95) -> pd.DataFrame:
        """For each pair of a term's labelled levels: estimate, se, lower, upper."""
        return correlations(self, self.term_number(term), level)

    @cached_property
    def params(self) -> pd.DataFrame:
        """The covariance and family parameters. Intervals are Wald on the working scale.

        A parameter that is held fixed, at a boundary or not determined has no standard error.
        """
        return parameter_table(self)

    @cached_property
    def _checks(self) -> Checks:
        own = [] if self.part else self._calibration()
        return Checks([*check(self), *own])

    def check(self) -> Checks:
        return self._checks

    def summary(self) -> Text:
        return summarise(self, self.params, self.check())

    def to_dict(self) -> dict[str, Any]:
        return self._figures() | {
            "formula": self.formula,
            "link": self.family.link,
            "coef": self.coef.to_dict("index"),
            "params": self.params.to_dict("records"),
            "check": [finding._asdict() for finding in self.check()],
            "notes": list(self.design.notes),
        }
