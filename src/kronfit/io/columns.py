"""A column of a file as numbers, dates, truth values or labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from kronfit.data.dates import STAMP, read_dates, unpacked
from kronfit.data.labels import fold, tidy
from kronfit.data.numbers import NUMBER_LIKE, Unreadable, matching, read_numbers
from kronfit.data.readings import Reading
from kronfit.data.table import TRUTH
from kronfit.data.times import are_seasons
from kronfit.errors import InputError
from kronfit.io.files import note
from kronfit.io.grid import Cells
from kronfit.io.rules import MISSING, MISSING_NUMBER, SAMPLE, Rules
from kronfit.io.workbook import MERGED
from kronfit.text import option, quoted

# How a CSV file keeps text from a spreadsheet: '=A1, as `write_table` does, or ="007".
_GUARD = re.compile(r"""^'(?=\s*[-=+@])|^="(\w*)"$""")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_PRINTED = re.compile(rf"({_INTEGER.pattern}|-0)(\.0|\.[0-9]{{0,20}}[1-9])?(e[-+][0-9][0-9])?")
_CODE = re.compile(r"0[0-9]+|[0-9]{17,}")


class Column:
    """`place` words where a row is. `reading` gains what the column shows of how it is written."""

    def __init__(
        self, name: str, cells: Cells, place: Callable[[int], str], rules: Rules, reading: Reading
    ) -> None:
        self.name, self.place, self.rules = name, place, rules
        self.reading = reading if rules.na is None else replace(reading, na=rules.na)
        self._fitted_text = any(isinstance(label, str) for label in reading.labels[:1])
        self.index, codes = pd.factorize(cells.codes)
        self.all: list[str] = cells.texts[codes].tolist()
        self.merged = [] if rules.delimiter else [text[:1] == MERGED for text in self.all]
        if any(self.merged):
            self.all = [text.removeprefix(MERGED) for text in self.all]
        self._leave_out(MISSING + MISSING_NUMBER)

    def _leave_out(self, usual: Sequence[str]) -> None:
        """Set `texts`, the distinct values that are not missing, and their mask `present`."""
        spellings = usual if self.reading.na is None else self.reading.na
        missing = {"", *(text for text in spellings if text not in self.reading.labels)}
        self.present = ~np.fromiter(map(missing.__contains__, self.all), bool, len(self.all))
        self.texts = list(compress(self.all, self.present))

    def _spread(self, values: Any) -> Any:
        """One value a row, from one for each of `texts`."""
        at = np.where(self.present, np.cumsum(self.present) - 1, -1)[self.index]
        return pd.api.extensions.take(values, at, allow_fill=True)

    def read(self) -> Any:
        """The values. Raises `InputError` if some cannot be read, or are ambiguous."""
        kind = self.reading.kind
        if kind == "label":
            return self.labels()
        try:
            values = self._numbers() if kind == "number" else self._evident()
        except Unreadable as error:
            if kind == "axis":
                return self.labels()
            raise self._located(error) from None
        if kind == "axis" and pd.Series(values).nunique() < len(set(self.texts)):
            return self.labels()
        return values

    def copied(self, typed: bool) -> Any:
        """The text as it stands or, if `typed`, the numbers or dates that print as that text."""
        self._leave_out(MISSING)
        if typed and self.texts and not self.rules.typed:
            with suppress(Unreadable):
                if all(map(_INTEGER.fullmatch, self.texts)):
                    return self._spread(pd.array(list(map(int, self.texts)), dtype="Int64"))
                if all(map(_PRINTED.fullmatch, self.texts)):
                    return self._spread(read_numbers(self.texts, ".")[0])
                if all(re.fullmatch(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?", t) for t in self.texts):
                    return self._spread(read_dates(self.texts).values.array)
                if set(self.texts) <= {"True", "False"}:
                    return self._truths()
        texts = [_GUARD.sub(r"\1", t) if t[:1] in "'=" else t for t in self.all]
        return np.array([text or None for text in texts], dtype=object)[self.index]

    def _evident(self) -> Any:
        rows = self.index[self.present[self.index]]
        sample = [self.all[k] for k in rows[:: len(rows) // SAMPLE + 1]]
        if not sample:
            self._leave_out(MISSING)
            return self.labels() if self.texts else np.full(len(self.index), np.nan)
        layout = self.rules.dates or self.reading.order or ""
        if (
            "%" in layout
            and pd.to_datetime(sample, format=layout, errors="coerce", utc=True).notna().mean()
            > 0.5
        ):
            return self._dates(self.texts)
        if matching(STAMP, sample).mean() >= 0.5:
            seasons = self.reading.kind != "date" and are_seasons(self.texts)
            return self.labels() if seasons else self._dates(self.texts)
        if (
            matching(NUMBER_LIKE, sample) | np.isin(sample, ("inf", "-inf", "Inf", "-Inf"))
        ).mean() >= 0.5:
            values = None if self.rules.typed else self._dates_in_digits()
            return (
                values
                if values is not None
                else self.labels()
                if self._are_codes()
                else self._numbers()
            )
        return self._truths() if matching(TRUTH, sample).mean() >= 0.5 else self.labels()

    def _are_codes(self) -> bool:
        """Whether numbers would lose something, as of 007, of 35E4, or of 1.1 beside 1.10."""
        texts = self.texts
        if self.rules.typed or all(re.fullmatch(r"\d\dE\d", text) for text in texts):
            return True
        if all(map(str.isdecimal, texts)):
            return any(_CODE.fullmatch(text) or int(text) >= 2**53 for text in texts)
        outline = all(re.fullmatch(r"\d+\.[1-9]\d?", text) for text in texts)
        return outline and not set(texts).isdisjoint(text + "0" for text in texts)

    def _numbers(self) -> Any:
        rules, reading = self.rules, self.reading
        settle = partial(rules.decimal_mark, self.texts, reading)
        try:
            plain = not rules.delimiter and "," not in "".join(self.texts) and not rules.typed
            values, mark = read_numbers(self.texts, "." if plain else rules.decimal, settle)
        except Unreadable as error:
            error.fault = "not a number" if plain else error.fault
            first = self.texts[error.bad.argmax()]
            error.advice = error.advice or (
                f"Correct it, or if it marks a missing value, give {option('na', [first])}. If the "
                f"column holds labels, write C({self.name}) in the formula, or list it in labels=."
            )
            raise
        if mark := mark or (rules.shown if len(rules.shown) == 1 else None):
            self.reading = replace(reading, decimal=mark, delimiter=rules.delimiter)
        if any(self.merged) and not reading.shared and reading.kind != "axis":
            note(
                f"In column {quoted(self.name)}, a number merged over several rows counts once, "
                f"in the first. If it is a label, write C({self.name}), or list it in labels=."
            )
            values = np.where(np.array(self.merged)[self.present], np.nan, values)
        whole = (np.abs(values) < 2**53).all() and (values == np.rint(values)).all()
        return self._spread(values.astype(np.int64) if whole else values)

    def _truths(self) -> Any:
        if not (known := matching(TRUTH, self.texts)).all():
            raise Unreadable(~known, "not true or false", "Correct it, or leave the cell empty.")
        truths = np.array([text.lower() == "true" for text in self.texts])
        return self._spread(truths if self.present.all() else pd.array(truths, dtype="boolean"))

    def _dates_in_digits(self) -> Any:
        """Dates such as 20240131, or the serial numbers that a spreadsheet gave monthly dates."""
        texts, expected = self.texts, self.reading.kind == "date"
        if not all(map(str.isdecimal, texts)) or not (expected or len(texts) > 2):
            return None
        if (expected or len(texts[0]) == 8) and (dates := unpacked(texts)):
            return self._dates(dates)
        if (expected or re.search("dat[eu]|month", self.name, re.I)) and all(
            len(t) == 5 and "1" < t < "6" for t in texts
        ):
            days = pd.to_datetime(list(map(int, texts)), unit="D", origin="1899-12-30")
            if expected or days.day.nunique() == 1 or days.is_month_end.all():
                note(f"Column {quoted(self.name)} is read as dates, such as {days[0].date()}.")
                return self._dates(days.astype(str).tolist())
        return None

    def _dates(self, texts: list[str]) -> Any:
        rule, fitted = self.rules.dates, self.reading
        # A spreadsheet from another country converts only texts whose day could be a month.
        days = [found[1] for text in texts if (found := re.match(r"\d{4}-\d\d-(\d\d)", text))]
        left = np.array([re.match(r"\d\d?[-/.]\d\d?[-/.]", text) is not None for text in texts])
        if not (rule or self.rules.delimiter) and left.any() and max(days, default="31") <= "12":
            raise Unreadable(
                left,
                "text among date cells that may all have their day and month swapped",
                f"Use the original file, or if they are right, give the order of the text, as "
                f"in {option('dates', 'dmy')}.",
            )
        rule = rule if texts is self.texts else None
        dates, order, short = read_dates(list(map(tidy, texts)), rule, fitted.order, fitted.year)
        if short:
            note(
                f"The two-digit years in column {quoted(self.name)} are read as "
                f"{dates.min().year} to {dates.max().year}."
            )
        self.reading = replace(fitted, order=order)
        return self._spread(dates.array)

    def labels(self) -> Any:
        """The exact text, or the whole numbers or truth values that print as that text."""
        self._leave_out(MISSING)
        texts = [_GUARD.sub(r"\1", tidy(text)) for text in self.texts]
        if self.reading.kind and texts and not (self.rules.typed or self._fitted_text):
            # pandas writes whole numbers as 7.0 in a column that has an empty cell.
            if all(map(_INTEGER.fullmatch, whole := [text.removesuffix(".0") for text in texts])):
                return self._spread(np.array(whole, dtype=np.int64))
            if all(map(TRUTH.fullmatch, self.texts)):
                return self._truths()
        # New rows are matched with the fitted labels, whose spellings are settled.
        if self.rules.case != "keep" and not len(self.reading.labels):
            texts = self._one_case(texts)
        codes = texts and all(re.fullmatch("[A-Z]{2}", text) for text in texts)
        if codes and "NA" in self.all and "NA" not in texts and self.reading.na is None:
            note(
                f"'NA' in column {quoted(self.name)} is read as missing. If it is a code, pass "
                f"{option('na', [])}."
            )
        labels = pd.Index([*texts, ""]).values[:-1]
        return self._spread(self._in_own_order(labels) if self.reading.kind == "label" else labels)

    def _in_own_order(self, labels: Any) -> Any:
        """Labels that are decimals or dates sort as such, however they are written."""
        texts = sorted(set(labels))
        with suppress(Unreadable):
            if texts and all(map(STAMP.fullmatch, texts)):
                keys = read_dates(texts, self.rules.dates).values
            else:
                keys = (
                    np.zeros(0)
                    if all(map(str.isdecimal, texts))
                    else read_numbers(texts, None, str)[0]
                )
            if (np.diff(order := np.argsort(keys, kind="stable")) < 0).any():
                return pd.Categorical(labels, [texts[k] for k in order])
        return labels

    def _one_case(self, texts: list[str]) -> list[str]:
        """Give labels that differ only in case, width or a full stop their commonest spelling."""
        keys = [fold(text).removesuffix(".") for text in texts]
        if len(set(keys)) == len(set(texts)):
            return texts
        groups: dict[str, Counter[str]] = defaultdict(Counter)
        for key, text, count in sorted(
            zip(keys, texts, np.bincount(self.index)[self.present], strict=True)
        ):
            groups[key][text] += count
        mixed = {key: group.most_common(2) for key, group in groups.items() if len(group) > 1}
        for key, ((usual, _), (rare, count)) in mixed.items():
            # Treatments A and a, or genotypes AaBb and aabb, may well be different things.
            if self.rules.case is None and count > 1 and re.fullmatch(r".|(?:([a-z])\1)+", key):
                raise InputError(
                    f"Column {quoted(self.name)} holds both {quoted(usual)} and {quoted(rare)}. "
                    f"Give {option('case', 'ignore')} if they are one label, or "
                    f"{option('case', 'keep')} if they are two."
                )
        note(
            f"In column {quoted(self.name)}, spellings of one label are merged, such as "
            f"{quoted(rare)} with {quoted(usual)}. To keep them apart, give "
            f"{option('case', 'keep')}."
        )
        return [groups[key].most_common(1)[0][0] for key in keys]

    def _located(self, error: Unreadable) -> InputError:
        bad = np.isin(self.index, np.flatnonzero(self.present)[error.bad])
        row = int(bad.argmax())
        text = self.all[self.index[row]]
        count = int(bad.sum())
        more = f" ({count:,} values are not)" if count > 1 and error.fault[:3] == "not" else ""
        units = " If that line holds units, delete it." * (
            not (row or more or re.search(r"\d|^#", text))
        )
        return InputError(
            f"In column {quoted(self.name)}, {quoted(text)} on {self.place(row)} is "
            f"{error.fault}{more}.{units} {error.advice}"
        )
