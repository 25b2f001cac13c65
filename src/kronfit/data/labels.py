"""Coding labels as integers, and finding one list of labels in another."""

import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.dates import is_dated, read_dates, unpacked
from kronfit.data.numbers import Unreadable
from kronfit.errors import InputError
from kronfit.text import label_text, listed, quoted

_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b\u2063"))
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. ]\d{3})+")


@dataclass(frozen=True)
class Labels:
    """Row i has the label `levels[codes[i]]`. Each level occurs; an empty row has the code -1."""

    codes: Array
    levels: pd.Index

    def take(self, rows: Array) -> "Labels":
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        return Labels(codes, self.levels).keeping(used)

    def keeping(self, keep: Array) -> "Labels":
        """The same rows, with the levels outside the mask made empty."""
        if keep.all():
            return self
        recode = np.append(np.where(keep, np.cumsum(keep) - 1, -1), -1)
        return Labels(recode[self.codes], self.levels[keep])


def plain_column(values: Any) -> Any:
    """A column as pandas can hold it: in this machine's byte order, and empty where masked."""
    dtype = getattr(values, "dtype", None)
    if isinstance(values, list | tuple) or (isinstance(dtype, np.dtype) and dtype.kind == "O"):
        masked = type(np.ma.masked) in set(map(type, values))
        if masked or dtype is None:
            values = pd.Series([None if value is np.ma.masked else value for value in values])
    if not isinstance(dtype, np.dtype):
        return values
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if np.ma.isMaskedArray(values) and values.ndim == 1:
        column = pd.Series(values.data, dtype="boolean" if dtype.kind == "b" else None)
        return column.mask(np.ma.getmaskarray(values))
    return values


def code_labels(values: Any) -> Labels:
    """Levels are sorted, or in the order of their categories. Blank text is empty."""
    codes, found = pd.factorize(plain_column(values), sort=True)
    if isinstance(found.dtype, pd.CategoricalDtype):
        found = found.astype(found.dtype.categories.dtype)
    labels = Labels(codes, pd.Index(found, tupleize_cols=False))
    if labels.levels.dtype.kind not in "OU":
        return labels
    blank = [isinstance(level, str) and not level.strip() for level in labels.levels.tolist()]
    return labels.keeping(~np.array(blank, dtype=bool))


def tidy(text: str) -> str:
    """Text without stray or invisible spaces, and with accents in one form."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def fold(text: str) -> str:
    """Tidy text in one letter case and width."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def find_labels(wanted: pd.Index, known: pd.Index) -> Array:
    """The position in `known` of each label, or -1.

    Files lose types, zeros, case and spaces. So a label with no exact match takes the one that
    differs only in how it is stored, provided that there is just one: "01001" finds 1001, and
    "2020-01" finds that month. Two texts are never compared as decimals: "1.10" is not "1.1".
    """
    if getattr(wanted, "tz", None) and getattr(known, "tz", None):
        # Python finds the repeated hour at the end of summer time only within one zone.
        wanted = wanted.tz_convert(known.tz)
    exact = {label: i for i, label in enumerate(known.tolist())}
    labels = wanted.tolist()
    found = np.array([exact.get(label, -1) for label in labels], dtype=np.intp)
    if (found >= 0).all():
        return found
    places: dict[tuple[str, Any], list[int]] = defaultdict(list)
    single = "float32" in (wanted.dtype.name, known.dtype.name)
    known_days, order = _moments(known, [])
    for i, (label, day) in enumerate(zip(known.tolist(), known_days, strict=True)):
        for key in _keys(label, day, single, offered=True):
            places[key].append(i)
    dated = any(day is not None for day in known_days)
    days = _moments(wanted, known_days, order)[0] if dated else [None] * len(labels)
    for i in np.flatnonzero(found < 0).tolist():
        keys = _keys(labels[i], days[i], single, offered=False)
        matches = next((places[key] for key in keys if key in places), [])
        if grouped := isinstance(labels[i], str) and _GROUPED.fullmatch(tidy(labels[i])):
            whole = re.sub(r"\D", "", labels[i])
            matches = sorted({*matches, *places.get(("number", whole), ())})
        if len(matches) == 1:
            found[i] = matches[0]
        elif matches and grouped:
            raise InputError(
                f"The label {quoted(labels[i])} may be {listed(known[matches], last=' or ')}. "
                "Write it as it was in the fit."
            )
        elif matches and not isinstance(labels[i], str):
            raise InputError(
                f"The label {label_text(labels[i])} may be {listed(known[matches], last=' or ')}. "
                "Give that column as text: read_table does so for the columns in labels=."
            )
    return found


def lookalikes(labels: pd.Index) -> Array:
    """A mask of the labels that differ from another only in type, zeros, case or spaces."""
    return pd.Index([_spelling(label) for label in labels.tolist()]).duplicated(keep=False)


def _spelling(label: Any) -> str:
    text = label.decode(errors="replace") if isinstance(label, bytes) else label_text(label)
    text = re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", fold(text).removesuffix("."))
    if re.fullmatch(r"\d(\.\d+)?e\+[01]\d", text):  # R writes 100000 as 1e+05
        text = f"{Decimal(text):f}"
    return re.sub(r"^(-?)0*(\d+)(\.0)?$", r"\1\2", text)


def _keys(label: Any, day: Any, single: bool, offered: bool) -> list[tuple[str, Any]]:
    """What a known label is `offered` under, or a wanted one sought by, the most telling first.

    Numbers are compared in `single` precision, or else to the 15 digits that a spreadsheet keeps.
    """
    spelling, is_text = _spelling(label), isinstance(label, str)
    keys = [("spelling", spelling), *([] if day is None else [("date", day)])]
    with suppress(ValueError):
        if (is_text or isinstance(label, Real | Decimal)) and abs(value := float(spelling)) < 1e15:
            number = np.float32(value) if single else f"{value:.15g}"
            if offered:
                return [("text" if is_text else "number", number), *keys]
            return [("number", number), *[("text", number)] * (not is_text), *keys]
    return keys


def _moments(
    labels: pd.Index, known: list[Any], order: str | None = None
) -> tuple[list[Any], str | None]:
    """The date that each label stands for, or None, and the order of its fields.

    The `known` dates lend their century, their zone and their `order`.
    """
    items = [x.to_timestamp() if isinstance(x, pd.Period) else x for x in labels.tolist()]
    texts = [label_text(item).strip() for item in items]
    fitted = sorted((day for day in known if day is not None), key=lambda day: day.year)
    year = (fitted[0].year + fitted[-1].year) // 2 if fitted else None
    days: Any = [None] * len(items)
    if all(isinstance(item, date) for item in items):
        days = [pd.Timestamp(item) for item in items]
    elif is_dated(texts := unpacked(texts) or texts):
        try:
            found = read_dates(texts, usual=order, year=year)
        except Unreadable as error:
            if fitted and error.fault.startswith("ambiguous"):
                value = quoted(texts[error.bad.argmax()])
                raise InputError(f"The label {value} is {error.fault}. {error.advice}") from None
        else:
            days = days if found.short and not fitted else found.values.tolist()
            order = found.order
    zone = fitted[0].tz if fitted else None
    return [
        day.tz_localize(zone, "NaT", "NaT")
        if fitted and day and bool(day.tz) != bool(zone)
        else day
        for day in days
    ], order
