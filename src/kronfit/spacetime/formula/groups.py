"""The columns that say how rows add up to totals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.data.frames import as_frame
from kronfit.data.table import Table
from kronfit.errors import InputError
from kronfit.spacetime.formula.design import Design


class Grouping(NamedTuple):
    """Row i adds `amounts[i]` times its value to the total called `index[group[i]]`."""

    group: Array
    index: pd.Index
    amounts: Array


def read_grouping(
    design: Design, new: Any, kept: Array, by: str | Sequence[str] | None, weights: Any
) -> Grouping:
    """From the rows of `new` or, if that is None, from the fitted rows that are `kept`."""
    if not (count := len(kept)):
        raise InputError("The new data have no rows to add up.")
    names = [by] if isinstance(by, str) else list(by or [])
    amounts, group, index = np.ones(count), np.zeros(count, int), pd.Index(["total"])
    if weights is not None and not isinstance(weights, str):
        amounts *= number("weights", weights)
    if needed := [*names, *([weights] if isinstance(weights, str) else [])]:
        frame = (
            _fitted(design, needed).iloc[kept]
            if new is None
            else as_frame(new, needed, [], "new data")
        )
        table = Table(design.as_fitted(frame), new=True, readings=design.readings)
        for name in needed:
            table.require(~table.empty(name), f"Column {name!r} is empty")
        if isinstance(weights, str):
            amounts = table.numbers(weights)
            table.require(np.isfinite(amounts), f"Column {weights!r} is infinite")
        if names:
            grouped = table.frame.groupby(names, observed=True)
            group, index = grouped.ngroup().to_numpy(), grouped.size().index
    return Grouping(group, index, amounts)


def _fitted(design: Design, needed: list[str]) -> pd.DataFrame:
    try:
        return as_frame(design.frame, needed, [], "fitted data")
    except InputError as error:
        raise InputError(
            f"{error} A fit keeps only the columns that its model uses. To use another, give the "
            "whole table as the new data."
        ) from None
