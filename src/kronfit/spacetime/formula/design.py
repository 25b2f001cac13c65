"""How a model turns a table into arrays. This is the last step that sees a data frame."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.frames import as_frame
from kronfit.data.readings import Reading
from kronfit.data.table import Table, name_rows
from kronfit.errors import InputError
from kronfit.spacetime.fields.rows import Rows, TermRows
from kronfit.spacetime.formula.axes import Axis
from kronfit.spacetime.formula.expansion import (
    Formula,
    factors_of,
    names_in,
)
from kronfit.spacetime.formula.expressions import CONSTANTS, Evaluator, Learnt
from kronfit.spacetime.formula.fixed import FixedEffects, adds_to
from kronfit.spacetime.formula.terms import Term


class Selection(NamedTuple):
    """What a prediction includes: the random `terms` at these positions, or all for None; the
    `fixed` effects; and the `offset`."""

    terms: Collection[int] | None = None
    fixed: bool = True
    offset: bool = True


WHOLE = Selection()


@dataclass(frozen=True, eq=False)
class Design:
    """How a model reads data.

    `frame` holds every row of the columns used, and `objects` the graphs and matrices used, with
    the default graph under "neighbours". Building a design from those two gives this one again.
    `kept` gives the fitted rows' positions in `frame`, and `inputs` the columns to predict from.
    `readings` say how each column was read, and new rows are read in the same way.
    """

    formula: str
    response: str
    intercept: bool
    terms: tuple[Term, ...]
    trials: str | None
    weights: str | None
    missing: str
    frame: pd.DataFrame = field(repr=False)
    objects: dict[str, Any] = field(repr=False)
    kept: Array = field(repr=False)
    inputs: tuple[str, ...]
    notes: list[str]
    readings: dict[str, Reading] = field(repr=False)
    parsed: Formula = field(repr=False)
    _fixed: FixedEffects = field(repr=False)
    _learnt: Learnt = field(repr=False)
    #: The formulas for the family's parameters, by name: as typed, and as columns.
    formulas: Mapping[str, str]
    others: Mapping[str, FixedEffects] = field(repr=False)
    #: The columns that kernels add, each with its term's position.
    unpenalised: dict[str, int] = field(repr=False, default_factory=dict)
    _examples: list[TermRows] = field(repr=False, default_factory=list)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns of X: the fixed terms', then those that kernels add."""
        return (*self._fixed.columns, *self.unpenalised)

    @property
    def owners(self) -> list[int]:
        """For each of the fixed terms' columns, its term from 1, or 0 for the intercept."""
        return self._fixed.owners

    @property
    def version(self) -> int:
        """The version of the saved format whose meaning the formula has."""
        return self._learnt.version

    def _chosen(self, chosen: Selection) -> Collection[int]:
        return range(len(self.terms)) if chosen.terms is None else chosen.terms

    def needs(self, chosen: Selection = WHOLE) -> list[str]:
        """The columns that new data must have. A mean needs none of the dispersion's."""
        parsed, nodes = self.parsed, [n for k in self._chosen(chosen) for n in self.terms[k].nodes]
        if chosen.fixed:
            nodes += factors_of(parsed.fixed) + list(parsed.offsets * chosen.offset)
            nodes += parsed.others["zero"].factors if "zero" in parsed.others else []
        used = names_in(nodes)
        return [name for name in self.inputs if name in used]

    def optional(self) -> list[str]:
        """The columns that are read if new data have them."""
        others = [name for own in self.parsed.others.values() for name in own.predictor_names]
        return [
            *filter(None, (self.trials, self.weights)),
            *(n for n in self.inputs if n in others),
        ]

    def select(
        self, new: Any, chosen: Selection = WHOLE, *, response: bool = False
    ) -> pd.DataFrame:
        """The columns of new data that the model reads, with the types that they had in the fit."""
        names, needed = self.parsed.response_names if response else [], self.needs(chosen)
        needed += [name for name in names if name in self.frame or name not in CONSTANTS]
        return self.as_fitted(as_frame(new, needed, self.optional(), "new data"))

    def as_fitted(self, new: pd.DataFrame) -> pd.DataFrame:
        table = Table(new, new=True, readings=self.readings)
        typed = [n for n, r in table.readings.items() if r.kind == "logical" or r.like is not None]
        return pd.DataFrame(
            {n: table.as_fitted(n) if n in typed else new[n].array for n in new}, new.index
        )

    def rows(self, new: Any, chosen: Selection = WHOLE, *, response: bool = False) -> Rows:
        """Every row of new data, coded as the fitted rows were. An empty response is NaN.

        Trials, weights and the dispersion's columns are given if they are there, with no empty
        value. What is not `chosen` is zero.
        """
        table = Table(self.select(new, chosen, response=response), new=True, readings=self.readings)
        for name in self.needs(chosen):
            table.require(~table.empty(name), f"Column {name!r} is empty")
        return self.coded(Evaluator(table, self._learnt), response, chosen)

    def locate(self, axis: Axis, new: pd.DataFrame) -> tuple[Array, Array]:
        """The distinct points of `new` on one axis, and each row's. It needs no other column."""
        table = Table(self.as_fitted(new), new=True, readings=self.readings)
        return axis.locate(Evaluator(table, self._learnt))

    def fail(self, mask: Array, rule: str, column: str | None = None) -> NoReturn:
        """Raise an error for the fitted rows in `mask`, which break `rule` in `column`."""
        name = column or self.response
        positions = self.kept[mask]
        example = ""
        if name in self.frame and len(positions):
            example = f" The first has {self.frame[name].iloc[positions[0]]}."
        raise InputError(
            f"{name!r} is not valid in {name_rows(self.frame.index, positions)}: "
            f"{rule.rstrip('.')}.{example}"
        )

    def coded(self, evaluator: Evaluator, response: bool, chosen: Selection = WHOLE) -> Rows:
        table = evaluator.table
        offset = np.zeros(len(table))
        for node in self.parsed.offsets if chosen.offset and chosen.fixed else ():
            values = evaluator.unchecked(node.args[0])
            if values.ndim > 1:
                raise InputError(f"{node.text} gives several columns, and an offset is one.")
            with np.errstate(all="ignore"):
                offset += values
            table.require(np.isfinite(offset), f"{node.text} is infinite or undefined")
        X = (
            self._fixed.matrix(evaluator)
            if chosen.fixed
            else np.zeros((len(table), len(self.owners)))
        )
        terms = tuple(
            term.rows(evaluator)
            if k in self._chosen(chosen)
            else self._examples[k].silenced(len(table))
            for k, term in enumerate(self.terms)
        )
        if not table.new:
            self._examples[:] = [rows.silenced(0) for rows in terms]
        X = self._with_unpenalised(X, terms, chosen, table.new)
        return Rows(
            X=X,
            offset=offset,
            terms=terms,
            kept=table.kept,
            y=self._observed(evaluator) if response else None,
            trials=_amounts(table, self.trials),
            weights=_amounts(table, self.weights),
            others={
                name: own.matrix(evaluator)
                for name, own in self.others.items()
                if all(
                    column in table and not table.empty(column).any()
                    for column in self.parsed.others[name].predictor_names
                    if column in self.inputs
                )
            },
        )

    def _with_unpenalised(
        self, X: Array, terms: Sequence[TermRows], chosen: Selection, new: bool
    ) -> Array:
        """A column that the others already span, as in x + s(x), is left out."""
        added = [
            (k, *own) for k in self._chosen(chosen) for own in self.terms[k].unpenalised(terms[k])
        ]
        if new:
            given = {name: values for _, name, values in added}
            columns = [given.get(name, np.zeros(len(X))) for name in self.unpenalised]
            return np.vstack([X.T, *columns]).T if columns else X
        for name, count in Counter(name for _, name, _ in added).items():
            if count > 1:
                raise InputError(f"Two kernels add the column {name}. Give a term a name=.")
        for k, name, values in added:
            if adds_to(X, values):
                X, self.unpenalised[name] = np.vstack([X.T, values]).T, k
        return X

    def _observed(self, evaluator: Evaluator) -> Array:
        node, table = self.parsed.response, evaluator.table
        if node is None:
            raise InputError("The formula has no response. Name one on the left of the ~.")
        if evaluator.is_column(node) and table.kind(node.value) in ("text", "category"):
            levels = table.labels(node.value).levels
            if len(levels) == 2 and levels.inferred_type == "string":
                raise InputError(
                    f"The response {node.text} holds text. To count one label as 1 and the other "
                    f'as 0, write I({node.text} == "{levels[1]}") on the left of the ~.'
                )
        y = evaluator.unchecked(node)
        if y.ndim > 1:
            raise InputError(f"The response {node.text} gives several columns, and must give one.")
        bad = ~np.isfinite(y)
        if bad.any() and (bad := bad & ~no_response(self.parsed, table)).any():
            raise InputError(
                f"The response {node.text} is infinite or undefined in {table.name_rows(bad)}. "
                "Correct the data, or use another transformation or family."
            )
        return y


def no_response(parsed: Formula, table: Table) -> Array:
    empty = np.zeros(len(table), dtype=bool)
    for name in parsed.response_names:
        if name in table:
            empty |= table.empty(name)
    return empty


def _amounts(table: Table, name: str | None) -> Array | None:
    """Trials or weights."""
    if name is None or name not in table or table.empty(name).any():
        return None
    values = table.numbers(name)
    if (bad := ~np.isfinite(values) | (values < 0)).any():
        raise InputError(
            f"Column {name!r} is negative or infinite in {table.name_rows(bad)}. "
            "Trials and weights must be finite, and zero or more."
        )
    return values
