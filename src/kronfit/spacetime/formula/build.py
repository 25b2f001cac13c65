"""From a formula and the data to be fitted, a `Design` and its rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kronfit.arrays import Array
from kronfit.data.frames import as_frame
from kronfit.data.readings import FileData, Reading
from kronfit.data.table import Table, UnusableRows, learn_reading
from kronfit.errors import InputError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.design import Design, no_response
from kronfit.spacetime.formula.expansion import (
    check_bars,
    read_formula,
    read_other,
)
from kronfit.spacetime.formula.expressions import CONSTANTS, Evaluator, Learnt
from kronfit.spacetime.formula.fixed import FixedEffects, check_rank
from kronfit.spacetime.formula.terms import Objects, read_terms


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
    formulas: Mapping[str, str] | None = None,
) -> tuple[Design, Rows]:
    """Read a formula and its data. Without `require_response`, the left side is ignored.

    `formulas` are for the family's parameters, by name.
    """
    if missing not in ("raise", "drop"):
        raise InputError(f'missing= must be "raise" or "drop", not {missing!r}.')
    for option, name in (("trials", trials), ("weights", weights)):
        if name is not None and not isinstance(name, str):
            raise InputError(f"{option}= must name a column, not be a {type(name).__name__}.")
    named = Objects(objects, neighbours)
    parsed = read_formula(formula, named.kernels)
    formulas = formulas or {}
    others = {name: read_other(name, text, named.kernels) for name, text in formulas.items()}
    parsed = replace(parsed, others=others)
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
        leave_out(no_response(parsed, table), "an empty response")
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
                terms=tuple(own for t in parsed.random for own in read_terms(t, named, evaluator)),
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
                formulas=formulas,
                others={name: FixedEffects(own, evaluator) for name, own in others.items()},
            )
            rows = design.coded(evaluator, require_response)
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
    _check_names(design)
    if require_response:
        check_rank(rows.X, design.columns)
    for name, matrix in rows.others.items():
        check_rank(matrix, tuple(f"{name}[{column}]" for column in design.others[name].columns))
    design.readings.update(_readings(table, parsed.uses(named.kernels)))
    design.notes.extend(_reading_notes(design))
    return design, rows


def _check_names(design: Design) -> None:
    for label, count in Counter(term.label for term in design.terms).items():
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
