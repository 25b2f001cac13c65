"""What a result of `kronfit.glmm` says of the response at any rows."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arguments import number, one_of, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import FitWarning, InputError
from kronfit.spacetime.formula.design import Selection
from kronfit.spacetime.formula.groups import read_grouping
from kronfit.spacetime.results.distribution import area_table, mean_table
from kronfit.spacetime.results.effects import plan_effect
from kronfit.spacetime.results.estimates import Estimates
from kronfit.spacetime.results.findings import Checks
from kronfit.spacetime.results.original import Transformation
from kronfit.spacetime.results.predict import linear_table, response_table
from kronfit.spacetime.results.predictor import Predictor
from kronfit.spacetime.results.totals import total_table
from kronfit.text import option

SCALES = "response", "original", "link"


class Predicting(ABC):
    """The response is a product of independent factors. The first sees every row, and a second
    only those above zero. Wherever `new` is None, the rows are the fitted ones."""

    @property
    @abstractmethod
    def _factors(self) -> Sequence[Estimates]: ...

    @abstractmethod
    def check(self) -> Checks:
        """Whether the fit can be trusted: true if so, and printable with advice if not."""

    @property
    def primary(self) -> Any:
        """The fit that sees every row."""
        return self._factors[0]

    @cached_property
    def data(self) -> pd.DataFrame:
        """The fitted rows of the columns that the model uses."""
        first, *others = self._factors
        frames = [first.design.frame.iloc[first.rows.kept]]
        frames += [fit.design.frame.iloc[fit.design.kept] for fit in others]
        return pd.DataFrame({name: f[name].array for f in frames for name in f}, frames[0].index)

    def _selections(
        self, offset: bool = True, random: Any = True, term: Any = None
    ) -> list[Selection]:
        """What each fit's part of a prediction includes."""
        if term is not None:
            if random is not True:
                raise InputError(f"Give {option('term')} or {option('random')}, not both.")
            return [Selection([self._only("terms").term_number(term)], False)]
        if isinstance(random, bool | np.bool_):
            if random:
                return [Selection(None, True, offset)] * len(self._factors)
            random = []
        kept: list[list[int]] = [
            [k for k, own in enumerate(fit.design.terms) if own.smooth] for fit in self._factors
        ]
        for name in random if isinstance(random, list | tuple | set) else [random]:
            failures = []
            for own, fit in zip(kept, self._factors, strict=True):
                try:
                    own.append(fit.term_number(name))
                except InputError as error:  # a hurdle's other part may have it
                    failures.append(error)
            if len(failures) == len(kept):
                raise failures[-1]
        return [Selection(sorted(set(own)), True, offset) for own in kept]

    def _only(self, what: str) -> Estimates:
        if len(self._factors) > 1:
            raise InputError(f"Each part of a hurdle model has {what} of its own. Use fit.parts.")
        return self._factors[0]

    def needs(self, *, offset: bool = True, random: Any = True, term: Any = None) -> list[str]:
        """The columns that `predict` needs with these options."""
        pairs = zip(self._factors, self._selections(offset, random, term), strict=True)
        return list(dict.fromkeys(name for fit, own in pairs for name in fit.design.needs(own)))

    def _at(self, new: Any, scale: str | None = None, **options: Any) -> Predictor:
        chosen, first = self._selections(**options), self._factors[0]
        index = self.data.index if new is None else first.design.select(new, chosen[0]).index
        rows = [
            fit.design.rows(self.data if new is None else new, own)
            if new is not None or fit is not first or own.terms is not None
            else fit.rows
            if own.offset
            else replace(fit.rows, offset=0 * fit.rows.offset)
            for fit, own in zip(self._factors, chosen, strict=True)
        ]
        return Predictor(
            self._factors, rows, index, self._transformation if scale == "original" else None
        )

    @property
    def _transformation(self) -> Transformation:
        response = self._factors[-1].design.parsed.response
        assert response is not None
        return Transformation.of(response)

    def _scale(self, scale: str | None, allowed: Sequence[str], ambiguous: str | None) -> str:
        """It must be given if the response is transformed and the request is `ambiguous`."""
        if scale is None and ambiguous and not self._transformation.linear:
            message = (
                f"The response is {self._transformation.text}, so say which scale {ambiguous} on: "
                f"{option('scale', 'original')} for the data's own units, or "
                f"{option('scale', 'response')} for the transformed ones."
            )
            if self.primary.design.version > 1:
                raise InputError(message)
            warnings.warn(f"{message} This old fit takes the second.", FitWarning, stacklevel=3)
        one_of("scale", "response" if scale is None else scale, allowed)
        return scale or "response"

    def _show_doubts(self, at: Predictor) -> None:
        """A range that is poorly known leaves predictions alone, and separation most of them."""
        spared = ("range",) if at.limits.any() else ("range", "separation")
        for finding in self.check().failures:
            if not finding.name.endswith(spared):
                warnings.warn(f"CHECK {finding.name}: {finding.message}", FitWarning, stacklevel=3)

    @cached_property
    def fitted(self) -> pd.Series:
        """The posterior mean of the response at each fitted row, under the data's index."""
        at = self._at(None)
        return pd.Series(at.expected(at.moments(errors=False))[0], at.index, name="fitted")

    def predict(
        self,
        new: Any = None,
        scale: str | None = None,
        *,
        interval: str = "mean",
        level: float = 0.95,
        exceed: float | None = None,
        term: str | int | None = None,
        conditional: bool = False,
        offset: bool = True,
        random: Any = True,
        rng: Seed = 0,
    ) -> pd.DataFrame:
        """One row for each row of `new`, in order: estimate, se, lower, upper.

        The estimate is the posterior mean of the "response" (the default), or of its "original"
        values if it is transformed; or, on the "link" scale, the centre of eta's posterior.
        `interval="observation"` describes a new observation, not its mean. `exceed` adds the
        probability of being above that value. `term` gives one random term's contribution, on the
        link scale. `conditional` takes the estimates as known. `offset=False` gives rates.
        `random=False` leaves out every random term but the smooths, and a list keeps those too.
        """
        one_of("interval", interval, ("mean", "observation"))
        threshold = None if exceed is None else number("exceed", exceed)
        ambiguous = None if exceed is None or term is not None else "the threshold is"
        scale = self._scale(scale, SCALES, ambiguous)
        linear, observed = scale == "link" or term is not None, interval == "observation"
        if linear and (observed or scale == "original"):
            raise InputError(
                "An observation, or original units, exist only for the whole response."
            )
        if linear:
            self._only("a link scale and terms")
        at = self._at(new, scale, offset=offset, random=random, term=term)
        of_mean = not (linear or observed) and self.primary.design.version > 1
        moments = at.moments(
            not conditional, "mean" if of_mean else "eta" if term is None else "part"
        )
        self._show_doubts(at)
        if linear:
            return linear_table(at, moments[0], level, threshold, term is None)
        return response_table(at, moments, observed, level, threshold, generator_from(rng))

    def total(
        self,
        new: Any = None,
        by: str | Sequence[str] | None = None,
        *,
        weights: str | float | None = None,
        level: float = 0.95,
        scale: str | None = None,
        offset: bool = True,
        random: Any = True,
        mean_of: str | Sequence[str] | None = None,
        rng: Seed = 0,
    ) -> pd.DataFrame:
        """The sum of the expected response over the rows of each group, such as an index by year.

        `weights` is a column or a number, such as each cell's area. The estimate is the posterior
        mean, so it needs no further bias correction. Groups become the index. `uninformed` is the
        share that comes from rows which the data hardly inform.

        With `mean_of`, it is instead the mean of those columns, weighted by each row's part of the
        total: for coordinates, the centre of gravity. Its errors come from draws.
        """
        scale = self._scale(scale, SCALES[:2], "the total is")
        at, design = self._at(new, scale, offset=offset, random=random), self.primary.design
        grouping = read_grouping(design, new, at.rows[0].kept, by, weights)
        self._show_doubts(at)
        if mean_of is None:
            return total_table(at, grouping, level)
        names = [mean_of] if isinstance(mean_of, str) else list(mean_of)
        columns = {
            name: read_grouping(design, new, at.rows[0].kept, None, name).amounts for name in names
        }
        table = mean_table(at, grouping, columns, level, generator_from(rng))
        return table.droplevel(-1) if by is None else table

    def effective_area(
        self,
        new: Any = None,
        by: str | Sequence[str] | None = None,
        *,
        weights: str | float | None = None,
        level: float = 0.95,
        scale: str | None = None,
        offset: bool = True,
        rng: Seed = 0,
    ) -> pd.DataFrame:
        """The area that would hold each group's total at the density that the average individual
        meets. `weights` are the cells' areas."""
        at = self._at(new, self._scale(scale, SCALES[:2], "the density is"), offset=offset)
        grouping = read_grouping(self.primary.design, new, at.rows[0].kept, by, weights)
        self._show_doubts(at)
        return area_table(at, grouping, level, generator_from(rng))

    def effect(
        self,
        name: str,
        *,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
        values: Any = None,
        scale: str | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The mean response along one predictor: its `values`, then estimate, se, lower, upper.

        The other predictors are `at` the given values, or at their medians or commonest levels.
        Offsets and random terms are left out, but for smooths and terms along this predictor alone.
        `by` gives a curve for each level of a column. If `name` is a smooth, such as "s(depth)",
        the table is of its own contribution, on the link scale.
        """
        plan = plan_effect(self._factors, self.data, name, by, at, values)
        if not plan.smooths:
            table = self.predict(plan.rows, scale, level=level, offset=False, random=plan.terms)
            return pd.concat([plan.rows[plan.shown], table], axis=1)
        one_of("For a smooth, scale", scale or "link", ["link"])
        fit = self._only("smooths")
        rows = fit.design.rows(plan.rows, Selection(plan.smooths, False))
        predictor = Predictor([fit], [rows], plan.rows.index)
        table = linear_table(predictor, predictor.moments(of="part")[0], level, None, False)
        return pd.concat([plan.rows[plan.shown], table], axis=1)

    def draws(
        self,
        new: Any = None,
        n: int = 1000,
        *,
        scale: str = "response",
        offset: bool = True,
        random: Any = True,
        rng: Seed = 0,
    ) -> Array:
        """Joint posterior draws of the mean response, or of eta, with shape (n, rows)."""
        if scale == "link":
            self._only("a link scale")
        at = self._at(new, self._scale(scale, SCALES, None), offset=offset, random=random)
        self._show_doubts(at)
        return at.draws(whole_number("n", n), scale, generator_from(rng))

    def simulate(
        self, new: Any = None, n: int = 1, *, conditional: bool = False, rng: Seed = 0
    ) -> Array:
        """New responses with shape (n, rows): from new fields, or `conditional` on the data."""
        return self._at(new).simulate(whole_number("n", n), conditional, generator_from(rng))
