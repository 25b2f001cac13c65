"""Which of a model's columns is time, and where its values lie along an axis."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.calendars import UNITS
from kronfit.data.table import Table
from kronfit.data.times import Clock, learn_clock
from kronfit.errors import InputError
from kronfit.plots.canvas import evenly_spaced, label_ticks, short
from kronfit.spacetime.formula.axes import Times
from kronfit.spacetime.formula.design import Design
from kronfit.text import option

# "survey_year" is a time, and "soak_time" and "day_length" are not.
_TIME_NAME = re.compile(
    r"t|time|day|hour|period|season|(.*[\W_]|f)?(year|yr|date|month|week|quarter)([\W_]?f\w*)?"
)
YEARS = 1800, 2200
MOST_MAPS, SOME_MAPS = 12, 8  # by default every time is mapped, or else some


@dataclass(frozen=True)
class Timeline:
    """With no `clock`, the column holds numbers."""

    design: Design
    column: str
    clock: Clock | None = None

    @classmethod
    def along(cls, design: Design, column: str) -> "Timeline | None":
        """For one of the model's columns, if its values have an order."""
        for axis in (axis for term in design.terms for axis in term.axes):
            if isinstance(axis, Times) and axis.columns == (column,):
                return cls(design, column, axis.clock)
        table = Table(design.frame[[column]].iloc[design.kept])
        if table.kind(column) == "number":
            return cls(design, column)
        dtype = table.dtype(column)
        order = dtype.categories if getattr(dtype, "ordered", False) else None
        with suppress(InputError):
            clock = learn_clock(table.labels(column).levels, column, categories=order)
            return cls(design, column, clock)
        return None

    @classmethod
    def evident(cls, design: Design, column: str, beside_space: bool = False) -> "Timeline | None":
        """The same, if a kernel, its name or its values show the column to be a time.

        Numbers such as 2004 may be codes, so they count only as a factor `beside_space`.
        """
        line = cls.along(design, column)
        axes = [a for term in design.terms for a in term.axes if a.columns == (column,)]
        if line is None or any(axis.kernel.domain == "time" for axis in axes):
            return line
        words = re.sub("(?<=[a-z])(?=[A-Z])", "_", column).lower()
        named = bool(_TIME_NAME.fullmatch(words))
        if line.clock is not None and (named or line.clock.unit in UNITS):
            return line
        values = line.locate(line.fitted)[0]
        whole = not (values % 1).any()
        years = beside_space and YEARS[0] <= values[0] and values[-1] <= YEARS[1]
        return line if (named and (whole or axes)) or (years and whole) else None

    @property
    def fitted(self) -> pd.DataFrame:
        return self.design.frame[[self.column]].iloc[self.design.kept]

    def locate(self, frame: pd.DataFrame) -> tuple[Array, Array]:
        """The distinct times of some rows in ascending order, and each row's."""
        column, design = self.column, self.design
        table = Table(design.as_fitted(frame[[column]]), new=True, readings=design.readings)
        table.require(~table.empty(column), f"Column {column!r} is empty")
        if self.clock is None:
            return np.unique(table.numbers(column), return_inverse=True)
        labels = table.labels(column)
        with table.reading(column):
            times = self.clock.read(labels.levels)
        if not np.isfinite(times).all():
            table.refuse_labels(column, ~np.isfinite(times), "not a time like the fitted ones")
        return np.unique(times[labels.codes], return_inverse=True)

    def distinct(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A row for each time, in order."""
        first = np.unique(self.locate(frame)[1], return_index=True)[1]
        return frame[[self.column]].iloc[first]

    def chosen(self, frame: pd.DataFrame, wanted: Any, most: int | None) -> pd.DataFrame:
        """The `wanted` times, or at `most` so many of the frame's; None is for maps."""
        if wanted is not None:
            values = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
            if not values or pd.isna(values).any():
                raise InputError(
                    f"{option('times')} must hold at least one time, and no empty value."
                )
            return pd.DataFrame({self.column: values})
        every = self.distinct(frame)
        most = most or (MOST_MAPS if len(every) <= MOST_MAPS else SOME_MAPS)
        return every.iloc[evenly_spaced(len(every), most)]

    def mark(self, panel: Any, frame: pd.DataFrame) -> None:
        """Label the horizontal axis in the user's own values, which are those of these rows."""
        times = self.locate(frame)[0]
        if self.clock is not None:
            label_ticks(panel.xaxis, self.distinct(frame)[self.column], 5, times)
        else:
            panel.locator_params(axis="x", integer=not (times % 1).any(), nbins=6)
            panel.ticklabel_format(axis="x", useOffset=False)

    def caption(self, time: Any) -> str:
        return f"{short(self.column)} = {short(time)}"
