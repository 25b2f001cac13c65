"""The rows at which a predictor's effect is shown."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype

from kronfit.errors import InputError
from kronfit.spacetime.formula.axes import Levels
from kronfit.spacetime.formula.design import Selection
from kronfit.spacetime.formula.expansion import is_call, names_in
from kronfit.spacetime.formula.expressions import CATEGORICAL
from kronfit.spacetime.formula.terms import Term
from kronfit.spacetime.results.estimates import Estimates
from kronfit.text import listed

POINTS, POINTS_EACH = 100, 40  # along one variable, and along each of a surface's two
MOST_CURVES = 50


class EffectPlan(NamedTuple):
    """`shown` are the columns that vary. It is of the `smooths` alone if there are any, and
    otherwise of the mean with the random `terms`."""

    rows: pd.DataFrame
    shown: list[str]
    smooths: list[int]
    terms: list[str]


def plan_effect(
    fits: Sequence[Estimates], data: pd.DataFrame, name: Any, by: str | None, at: Any, values: Any
) -> EffectPlan:
    inputs = list(dict.fromkeys(column for fit in fits for column in fit.design.inputs))
    terms = [(k, term) for fit in fits for k, term in enumerate(fit.design.terms)]
    smooths = (
        [] if name in inputs else [(k, t) for k, t in terms if t.smooth and is_called(t, name)]
    )
    if not smooths and name not in inputs:
        known = dict.fromkeys([*inputs, *(term.label for _, term in terms if term.smooth)])
        raise InputError(
            f"The model has no predictor or smooth {name!r}. It has {listed(list(known), 30)}."
        )
    along = [c for axis in smooths[0][1].axes for c in axis.columns] if smooths else [name]
    if not isinstance(at := {} if at is None else at, Mapping):
        raise InputError('at= must be a dict, such as {"year": 2010}.')
    if unknown := [
        key for key in [*at, *[by] * (by is not None)] if key not in inputs or key in along
    ]:
        raise InputError(f"{unknown[0]!r} is not another of the predictors: {listed(inputs, 30)}.")
    if by is None:  # a smooth by a category has a curve for each level
        own = smooths or [(k, t) for k, t in terms if name in names_in(a.call for a in t.axes)]
        levels = [c for _, t in own if t.level for c in names_in([t.level.node]) if c not in at]
        by = next(iter(levels), None)

    rows = pd.DataFrame(index=[0])
    if by is not None:
        rows = _distinct(data[by]).to_frame()
        if len(rows) > MOST_CURVES:
            raise InputError(f"{by} has {len(rows):,} values, and by= takes {MOST_CURVES} at most.")
    if values is not None and len(along) > 1:
        raise InputError("values= applies to one variable. For a surface, use predict(term=).")
    for column in along:
        given = (
            _along(data[column], is_category(fits, data, column), len(along))
            if values is None
            else values
        )
        rows = rows.merge(pd.Series(given, name=column).to_frame(), how="cross")
    shown, slopes = list(rows), {c for _, t in smooths for c in names_in(t.slopes)}
    for column in (column for column in inputs if column not in shown):
        typical = (
            1.0 if column in slopes else _typical(data[column], is_category(fits, data, column))
        )
        rows[column] = at.get(column, typical)
    kept = [t.label for _, t in terms if {*names_in(t.nodes)} & {*inputs} <= {*shown}]
    if not smooths and not kept and not any(name in _systematic(fit) for fit in fits):
        raise InputError(
            f"{name} enters the mean only through an offset, or through terms with other columns. "
            "Use predict() on rows of your own."
        )
    return EffectPlan(rows, shown, [k for k, _ in smooths], kept)


def _systematic(fit: Estimates) -> list[str]:
    smooths = [k for k, term in enumerate(fit.design.terms) if term.smooth]
    return fit.design.needs(Selection(smooths, True, False))


def is_called(term: Term, name: Any) -> bool:
    """By its label, or by its call with or without the keywords."""
    call = term.axes[0].call
    names = term.label, call.key, f"s({', '.join(arg.key for arg in call.args)})"
    return "".join(str(name).split()) in ["".join(own.split()) for own in names]


def is_category(fits: Sequence[Estimates], data: pd.DataFrame, name: str) -> bool:
    column = data[name]
    if is_bool_dtype(column) or not (is_numeric_dtype(column) or is_datetime64_any_dtype(column)):
        return True
    calls = [n for fit in fits for own in fit.design.parsed.factors for n in own.walk()]
    axes = [
        a.call for fit in fits for t in fit.design.terms for a in t.axes if isinstance(a, Levels)
    ]
    return name in names_in([*(n for n in calls if is_call(n, CATEGORICAL)), *axes])


def _distinct(column: pd.Series) -> pd.Series:
    return column.drop_duplicates().sort_values(key=_sortable).reset_index(drop=True)


def _sortable(column: pd.Series) -> pd.Series:
    return column.astype(str) if column.dtype == object else column


def _along(column: pd.Series, category: bool, variables: int) -> Any:
    """Whole numbers stay whole, since a walk or a lag may exist only at those."""
    count, distinct = POINTS if variables == 1 else POINTS_EACH, _distinct(column)
    if category or len(distinct) <= 2:
        return distinct
    if is_datetime64_any_dtype(column):
        return distinct.iloc[np.unique(np.linspace(0, len(distinct) - 1, count).astype(int))].array
    values = np.linspace(column.min(), column.max(), count)
    return values if (column % 1).any() else np.unique(values.round()).astype(np.int64)


def _typical(column: pd.Series, category: bool) -> Any:
    if category:
        distinct = _distinct(column)
        return distinct.iloc[column.value_counts().reindex(distinct).to_numpy().argmax()]
    return column.sort_values().iloc[(len(column) - 1) // 2]
