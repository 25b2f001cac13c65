"""From a formula and a table to arrays. This is the last step that sees a data frame."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.frames import as_frame
from kronfit.data.readings import FileData, Reading
from kronfit.data.table import Table, UnusableRows, learn_reading, name_rows
from kronfit.errors import InputError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.axes import Axis
from kronfit.spacetime.formula.expansion import Formula, check_bars, names_in, read_formula
from kronfit.spacetime.formula.expressions import CONSTANTS, Evaluator, Learnt
from kronfit.spacetime.formula.fixed import FixedEffects, check_rank
from kronfit.spacetime.formula.terms import Objects, Term, read_term

__all__ = ["Axis", "Design", "Term", "build_design"]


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

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns of X."""
        return self._fixed.columns

    @property
    def version(self) -> int:
        """The version of the saved format whose meaning the formula has."""
        return self._learnt.version

    def needs(self, *, offset: bool = True) -> list[str]:
        """The columns that new data must have."""
        used = self.inputs if offset else names_in(self.parsed.factors)
        return [name for name in self.inputs if name in used]

    def select(self, new: Any, *, response: bool = False, offset: bool = True) -> pd.DataFrame:
        """The columns of new data that the model reads, with the types that they had in the fit."""
        names = self.parsed.response_names if response else []
        needed = self.needs(offset=offset)
        needed += [name for name in names if name in self.frame or name not in CONSTANTS]
        extra = [name for name in (self.trials, self.weights) if name is not None]
        return self.as_fitted(as_frame(new, needed, extra, "new data"))

    def as_fitted(self, new: pd.DataFrame) -> pd.DataFrame:
        table = Table(new, new=True, readings=self.readings)
        typed = [n for n, r in table.readings.items() if r.kind == "logical" or r.like is not None]
        return pd.DataFrame(
            {n: table.as_fitted(n) if n in typed else new[n].array for n in new}, new.index
        )

    def rows(self, new: Any, *, response: bool = False, offset: bool = True) -> Rows:
        """Every row of new data, coded as the fitted rows were. An empty response is NaN.

        Trials and weights are given if their column is there, and has no empty value. Without
        `offset`, the offsets are zero.
        """
        frame = self.select(new, response=response, offset=offset)
        table = Table(frame, new=True, readings=self.readings)
        for name in self.needs(offset=offset):
            table.require(~table.empty(name), f"Column {name!r} is empty")
        return self._rows(Evaluator(table, self._learnt), response, offset)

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

    def _rows(self, evaluator: Evaluator, response: bool, with_offset: bool = True) -> Rows:
        table = evaluator.table
        offset = np.zeros(len(table))
        for node in self.parsed.offsets if with_offset else ():
            values = evaluator.unchecked(node.args[0])
            if values.ndim > 1:
                raise InputError(f"{node.text} gives several columns, and an offset is one.")
            with np.errstate(all="ignore"):
                offset += values
            table.require(np.isfinite(offset), f"{node.text} is infinite or undefined")
        return Rows(
            X=self._fixed.matrix(evaluator),
            offset=offset,
            terms=tuple(term.rows(evaluator) for term in self.terms),
            kept=table.kept,
            y=self._observed(evaluator) if response else None,
            trials=_amounts(table, self.trials),
            weights=_amounts(table, self.weights),
        )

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
        if bad.any() and (bad := bad & ~_no_response(self.parsed, table)).any():
            raise InputError(
                f"The response {node.text} is infinite or undefined in {table.name_rows(bad)}. "
                "Correct the data, or use another transformation or family."
            )
        return y


def build_design(
    formula: str,
    data: Any,
    *,
    trials: str | None = None,
    weights: str | None = None,
    neighbours: Any = None,
    objects: Any = None,
    missing: str = "raise",
    require_response: bool = True,
    version: int = 2,
) -> tuple[Design, Rows]:
    """Read a formula and its data. Without `require_response`, the left side is ignored."""
    if missing not in ("raise", "drop"):
        raise InputError(f'missing= must be "raise" or "drop", not {missing!r}.')
    for option, name in (("trials", trials), ("weights", weights)):
        if name is not None and not isinstance(name, str):
            raise InputError(f"{option}= must name a column, not be a {type(name).__name__}.")
    named = Objects(objects, neighbours)
    parsed = read_formula(formula, named.kernels)
    if require_response and not parsed.response_names:
        raise InputError("The formula has no response. Name a column on the left of the ~.")
    if version > 1:
        check_bars(parsed, named.kernels)
    names = [*(parsed.response_names if require_response else []), *parsed.predictor_names]
    extra = [name for name in (trials, weights) if name is not None]
    needed = [name for name in names if name not in CONSTANTS]
    written = data.readings if isinstance(data, FileData) else {}
    table = Table(as_frame(data, needed + extra, names), readings=written)
    inputs = tuple(name for name in parsed.predictor_names if name in table)

    left_out: Counter[str] = Counter()

    def leave_out(mask: Array, reason: str) -> None:
        left_out[reason] += int(mask.sum())
        table.leave_out(mask)

    if require_response:
        leave_out(_no_response(parsed, table), "an empty response")
    if weights is not None:
        leave_out(table.numbers(weights) == 0, "a weight of zero")
    faults = set()
    while True:  # leaving rows out changes levels, knots and scales, so each time start again
        if not len(table):
            raise InputError(" ".join(["The data have no rows to fit.", *_counted(left_out)]))
        try:
            for name in (*inputs, *extra):
                table.require(~table.empty(name), f"Column {name!r} is empty")
            evaluator = Evaluator(table, Learnt(version))
            design = Design(
                formula=formula,
                response=parsed.response.text if parsed.response else "",
                intercept=parsed.intercept,
                terms=tuple(read_term(term, named, evaluator) for term in parsed.random),
                trials=trials,
                weights=weights,
                missing=missing,
                frame=table.frame,
                objects=named.used,
                kept=table.kept,
                inputs=inputs,
                notes=_counted(left_out),
                readings={},
                parsed=parsed,
                _fixed=FixedEffects(parsed, evaluator),
                _learnt=evaluator.learnt,
            )
            rows = design._rows(evaluator, require_response)
            break
        except UnusableRows as error:
            if missing == "raise":
                raise InputError(*error.args) from None
            if error.fault in faults:
                raise InputError(
                    f"{error.fault} in further rows each time some are left out, because it "
                    "depends on all the rows. Change the expression."
                ) from None
            faults.add(error.fault)
            leave_out(error.mask, "an empty or infinite value")
    _check_labels(design.terms)
    if require_response:
        check_rank(rows.X, design.columns)
    design.readings.update(_readings(table, parsed.uses(named.kernels)))
    design.notes.extend(_reading_notes(design))
    return design, rows


def _no_response(parsed: Formula, table: Table) -> Array:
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


def _check_labels(terms: tuple[Term, ...]) -> None:
    for label, count in Counter(term.label for term in terms).items():
        if count > 1:
            raise InputError(f"Two random terms are called {label}. Give each its own name=.")


def _counted(left_out: Counter[str]) -> list[str]:
    return [
        f"{count:,} row{'s' * (count > 1)} with {reason} {'were' if count > 1 else 'was'} left out."
        for reason, count in left_out.items()
        if count
    ]


def _readings(table: Table, uses: Mapping[str, Reading]) -> dict[str, Reading]:
    found = {name: uses.get(name, Reading()) for name in table.frame}
    return {
        name: replace(learn_reading(table, name, use.kind == "label"), shared=use.shared)
        for name, use in found.items()
    }


def _reading_notes(design: Design) -> list[str]:
    """How columns were read, where that is not plain from the formula."""
    notes = [axis.note() for term in design.terms for axis in term.axes]
    notes += design._fixed.notes
    notes += [
        f"As a number, {name} is in days; dates count from 1970-01-01"
        + (f", in {zone}." if (zone := getattr(design.readings[name].like, "tz", None)) else ".")
        for name, is_date in design._learnt.dates.items()
        if is_date
    ]
    notes += [
        f"{name} is the column of that name, not the constant."
        for name in design.inputs
        if name in CONSTANTS
    ]
    return list(dict.fromkeys(filter(None, notes)))
