"""Some rows of a frame, read as numbers or labels, with errors that name columns and rows."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from kronfit.arrays import Array
from kronfit.data.calendars import Written, as_dates, in_days
from kronfit.data.dates import is_dated, read_dates
from kronfit.data.labels import Labels, code_labels
from kronfit.data.numbers import NUMBER_LIKE, Unreadable, matching, read_numbers
from kronfit.data.readings import Reading
from kronfit.data.times import are_seasons, as_numbers
from kronfit.errors import InputError
from kronfit.text import label_text, listed, option

_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_DATES = {"datetime64", "datetime", "date", "period", "timedelta64", "timedelta"}
TRUTH = re.compile("true|false", re.I)


class DataNote(UserWarning):
    """Something about the rows that changes what the answer means."""


class UnusableRows(InputError):
    """Rows that `missing="drop"` leaves out. `mask` is over the rows of the table."""

    mask: Array
    fault: str


class Table:
    """The rows of `frame` at the positions `kept`. `new` marks data to predict for.

    `readings` say how the fit read each column. Those of fitted rows are added as they are learnt.
    """

    def __init__(
        self, frame: pd.DataFrame, *, new: bool = False, readings: Mapping[str, Reading] = {}
    ) -> None:
        self.frame = frame
        self.new = new
        self.readings = {name: readings.get(name, Reading()) for name in frame.columns}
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

    def is_logical(self, name: str) -> bool:
        kind = self.dtype(name).kind
        if kind == "O" and self.kind(name) == "number":
            return infer_dtype(self.labels(name).levels) == "boolean"
        return kind == "b"

    def numbers(self, name: str) -> Array:
        """The column as floats, with NaN where it is empty. Dates are days since 1970."""
        if self.dtype(name).kind in "iufb":
            return self.column(name).to_numpy(dtype=float, na_value=np.nan)
        labels, reading = self.labels(name), self.readings[name]
        if self.kind(name) == "date":
            values = in_days(labels.levels)
        elif self.kind(name) == "number":
            values = as_numbers(labels.levels)
        else:
            with self.reading(name):
                values, mark = read_numbers(
                    self._texts(name), None, lambda seen: seen if seen == reading.decimal else None
                )
            self.readings[name] = replace(reading, decimal=mark or reading.decimal)
        return np.append(values, np.nan)[labels.codes]

    def _texts(self, name: str) -> list[str]:
        levels = self.labels(name).levels.tolist()
        return [str(int(x)) if isinstance(x, bool) else label_text(x).strip() for x in levels]

    def as_fitted(self, name: str) -> Any:
        """A column of new rows, with text read as the type that it had in the fit."""
        reading, kind, own = self.readings[name], self.kind(name), self.column(name).array
        if reading.kind == "logical" and kind in ("text", "category"):
            texts = self._texts(name)
            if {text.lower() for text in texts} <= {"true", "false", "t", "f"}:
                truths = pd.array([text[0] in "Tt" for text in texts], dtype="boolean")
                return truths.take(self.labels(name).codes, allow_fill=True)
        if reading.like is None or not len(levels := self.labels(name).levels):
            return own
        with self.reading(name):
            dates = _dates_like(levels, reading)
        return own if dates is None else dates.array.take(self.labels(name).codes, allow_fill=True)

    def check_category(self, name: str) -> None:
        """Refuse text that was probably meant as something else, before it becomes a category."""
        texts, codes = self._texts(name), self.labels(name).codes
        advice = f"If it is a category, write C({name})."
        numeric, truths = matching(NUMBER_LIKE, texts), matching(TRUTH, texts)
        with self.reading(name, advice):
            if is_dated(texts) and not are_seasons(texts):
                read_dates(texts)
            elif max(numeric.mean(), numeric[codes].mean()) > 0.5:
                if not all(text.isdecimal() for text in texts):
                    read_numbers(texts)
                    raise InputError(
                        f"Column {name!r} holds numbers as text, such as {listed(texts, 3)}. "
                        f"Convert it to numbers, or write I({name}). {advice}"
                    )
            elif truths[codes].mean() >= 0.5 and not truths.all():
                raise Unreadable(~truths, "not true or false")

    @contextmanager
    def reading(self, name: str, advice: str = "") -> Iterator[None]:
        """Name the column and the rows of any of its levels that turn out to be unreadable."""
        try:
            yield
        except Unreadable as error:
            cure = error.advice or "Correct such values, or make them empty."
            self.refuse_labels(name, error.bad, error.fault, f"{cure} {advice}")

    def refuse_labels(self, name: str, bad: Array, fault: str, advice: str = "") -> NoReturn:
        """Raise an error for the levels of a column in the mask `bad`, which are `fault`."""
        labels = self.labels(name)
        rows = self.name_rows(np.append(bad, False)[labels.codes])
        raise InputError(
            f"Column {name!r} has {listed(labels.levels[bad], 5)} in {rows}, which is {fault}. "
            f"{advice}".strip()
        ) from None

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
    noun, names = "line" if index.name == "line" else "row", index[positions].unique()
    return f"{noun}{'s' if len(names) > 1 else ''} {listed(names)}"


def _dates_like(levels: pd.Index, reading: Reading) -> Any:
    """The levels as dates of the fitted type and zone, or None if they are not dates."""
    like, found = reading.like, infer_dtype(levels)
    if found in _DATES and found.startswith("timedelta") != isinstance(like, pd.Timedelta):
        kind = "duration" if isinstance(like, pd.Timedelta) else "date"
        raise Unreadable(np.ones(len(levels), bool), f"not a {kind} like the fitted {like}")
    if isinstance(like, pd.Timedelta):
        if levels.inferred_type != "string" or not np.isnan(as_numbers(levels)).all():
            return None
        durations = pd.to_timedelta(levels, errors="coerce")
        if durations.hasnans:
            raise Unreadable(durations.isna(), f"not a duration like {like}")
        return durations
    if isinstance(like, pd.Period) and found not in _DATES:
        # pandas writes a year as 2020, and a week as its first and last days.
        texts = [re.sub(r"(?<=-\d\d)/.*", "", label_text(level)) for level in levels.tolist()]
        if all(re.fullmatch(r"\d{4}(Q[1-4]|(-\d\d){0,2})", text) for text in texts):
            with suppress(ValueError):
                return pd.PeriodIndex(texts, freq=like.freq)
    dates = Written(order=reading.order, year=reading.year).dates(levels)[0]
    if dates is not None and isinstance(like, pd.Period):
        return dates.tz_localize(None).to_period(like.freq)
    if dates is not None and dates.tz is not None and like.tz is not None:
        return dates.tz_convert(like.tz)
    return dates


def learn_reading(table: Table, name: str, is_label: bool) -> Reading:
    """How a fitted column was read. With `is_label`, the model uses it only as labels."""
    reading, kind = table.readings[name], table.kind(name)
    if table.is_logical(name):
        return replace(reading, kind="logical")
    if kind == "number":
        return replace(reading, kind="label" if is_label else "number")
    levels = table.labels(name).levels
    with suppress(InputError):  # dates that pandas cannot hold are labels like any other
        if infer_dtype(levels) in _DATES:
            dates = as_dates(levels).as_unit("us")
            middle = dates.min() + (dates.max() - dates.min()) / 2
            if isinstance(levels[0], pd.Period):
                middle = middle.to_period(levels[0].freq)
            return replace(
                reading, kind="date" if isinstance(middle, pd.Timestamp) else "label", like=middle
            )
    return replace(reading, kind="label", labels=levels)
