"""Some rows of a frame, read as numbers or labels, with errors that name columns and rows."""

import re
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from kronfit.arrays import Array
from kronfit.data.frames import UNREADABLE
from kronfit.data.labels import Labels, code_labels
from kronfit.errors import InputError
from kronfit.text import listed, option

_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_DATES = {"datetime64", "datetime", "date", "period", "timedelta64", "timedelta"}
_NUMBER_LIKE = re.compile(r"\s*[-+\N{MINUS SIGN}]?[.,]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?\s*")


class UnusableRows(InputError):
    """Rows that `missing="drop"` leaves out. `mask` is over the rows of the table."""

    mask: Array
    fault: str


class Table:
    """The rows of `frame` at the positions `kept`. `new` marks data to predict for."""

    def __init__(self, frame: pd.DataFrame, *, new: bool = False) -> None:
        self.frame = frame
        self.new = new
        self.kept = np.arange(len(frame))
        self._columns = {name: frame[name] for name in frame.columns}
        self._labels: dict[str, Labels] = {}

    def __len__(self) -> int:
        return len(self.kept)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def leave_out(self, mask: Array) -> None:
        if mask.any():
            self.kept = self.kept[~mask]
            self._labels = {name: labels.take(~mask) for name, labels in self._labels.items()}

    def column(self, name: str) -> pd.Series:
        column = self._columns[name]
        return column if len(self) == len(column) else column.iloc[self.kept]

    def dtype(self, name: str) -> Any:
        return self._columns[name].dtype

    def kind(self, name: str) -> str:
        """One of "number", "date", "category" and "text"."""
        dtype = self.dtype(name)
        if isinstance(dtype, pd.CategoricalDtype):
            return "category"
        if dtype.kind in "iufb":
            return "number"
        if dtype.kind == "c":
            raise InputError(f"Column {name!r} holds complex numbers, and must hold real ones.")
        found = infer_dtype(self.labels(name).levels)
        return "number" if found in _NUMBERS else "date" if found in _DATES else "text"

    def labels(self, name: str) -> Labels:
        if name not in self._labels:
            try:
                self._labels[name] = code_labels(self.column(name))
            except (TypeError, ValueError, NotImplementedError) as error:
                raise InputError(
                    f"Column {name!r} must hold one number, date or label in each row: {error}."
                ) from error
        return self._labels[name]

    def empty(self, name: str) -> Array:
        if self.dtype(name).kind in "iufbcmM":
            return np.asarray(pd.isna(self.column(name).array))
        return self.labels(name).codes < 0

    def numbers(self, name: str) -> Array:
        """The column as floats, with NaN where it is empty. Dates are days since 1970."""
        if self.dtype(name).kind in "iufb":
            return self.column(name).to_numpy(dtype=float, na_value=np.nan)
        labels = self.labels(name)
        if self.kind(name) == "date":
            values = in_days(labels.levels)
        else:
            self.check_readable(name)
            values = as_numbers(labels.levels)
            if np.isnan(values).any():
                self.refuse_labels(name, np.isnan(values), "must hold numbers")
        return np.append(values, np.nan)[labels.codes]

    def check_readable(self, name: str) -> None:
        """Raise the file reader's complaint about a column that it had to leave as text."""
        fault = self.frame.attrs.get(UNREADABLE, {}).get(name)
        if fault and self.kind(name) == "text":
            raise InputError(fault)

    def check_category(self, name: str) -> None:
        """Refuse text that was probably meant as numbers, before it becomes a category."""
        self.check_readable(name)
        labels = self.labels(name)
        texts = [str(level) for level in labels.levels.tolist()]
        numeric = np.array([bool(_NUMBER_LIKE.fullmatch(text)) for text in texts], dtype=bool)
        advice = f"If it is a category, write C({name})."
        if numeric.all() and not all(text.strip().isdecimal() for text in texts):
            raise InputError(
                f"Column {name!r} holds numbers as text, such as {listed(texts, 3)}. "
                f"Convert it to numbers. {advice}"
            )
        if not numeric.all() and max(numeric.mean(), numeric[labels.codes].mean()) > 0.5:
            self.refuse_labels(name, ~numeric, "holds mostly numbers", advice)

    def refuse_labels(self, name: str, bad: Array, rule: str, advice: str = "") -> NoReturn:
        """Raise an error for the levels of a column in the mask `bad`."""
        labels = self.labels(name)
        rows = self.name_rows(np.append(bad, False)[labels.codes])
        raise InputError(
            f"Column {name!r} {rule}, but has {listed(labels.levels[bad], 5)} in {rows}. "
            f"Correct such values, or make them empty. {advice}".strip()
        )

    def require(self, good: Array, fault: str) -> None:
        """Raise `UnusableRows` unless all rows are good. `fault` says what the others are."""
        if not good.all():
            drop = option("missing", "drop")
            advice = f"Correct the data, or pass {drop} to leave such rows out."
            advice = "Every row of new data needs a value." if self.new else advice
            error = UnusableRows(f"{fault} in {self.name_rows(~good)}. {advice}")
            error.mask, error.fault = ~good, fault
            raise error

    def name_rows(self, mask: Array) -> str:
        return name_rows(self.frame.index, self.kept[mask])


def name_rows(index: pd.Index, positions: Array) -> str:
    """Such as "rows 3, 8", or "lines 3, 8" where the index holds the line numbers of a file."""
    noun = "line" if index.name == "line" else "row"
    return f"{noun}{'s' if len(positions) > 1 else ''} {listed(index[positions])}"


def as_numbers(levels: pd.Index) -> Array:
    """Labels as floats, with NaN for those that are not numbers."""
    real = [None if isinstance(level, complex) else level for level in levels.tolist()]
    numbers = pd.to_numeric(pd.Series(real, dtype=object), errors="coerce")
    return numbers.to_numpy(dtype=float, na_value=np.nan)


def as_dates(levels: pd.Index) -> Any:
    """Dates, periods or durations of any type, as a DatetimeIndex or TimedeltaIndex."""
    found = infer_dtype(levels)
    try:
        if found == "period":
            return pd.PeriodIndex(levels).to_timestamp()
        if found.startswith("timedelta"):
            return pd.TimedeltaIndex(levels)
        return pd.DatetimeIndex(levels)
    except (ValueError, TypeError) as error:
        raise InputError(f"The dates {listed(levels, 3)} cannot be used: {error}") from error


def in_days(levels: pd.Index) -> Array:
    """Durations in days, and dates in days since 1970 on their own clock."""
    dates = as_dates(levels)
    if isinstance(dates, pd.DatetimeIndex):
        return (dates.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    return dates.to_numpy() / np.timedelta64(1, "D")
