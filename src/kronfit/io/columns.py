"""A column of text as numbers, dates, truth values or labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.io import dates, numbers
from kronfit.io.files import note
from kronfit.io.grid import mask, tidy, trimmed
from kronfit.text import option, quoted

MISSING = (
    *("NA", "N/A", "n/a", "N/a", "#N/A", "#NA", "<NA>", "n.a.", "N.A."),
    *("NaN", "nan", "NAN", "NaT", "NULL", "null", "Null", "\\N", "."),
)
# These may be true labels, so they mean "missing" only among numbers or dates.
MISSING_NUMBER = (
    *("na", "Na", "None", "none", "NONE", "missing", "Missing", "MISSING"),
    *("-", "--", "\u2013", "\u2014", "?", "..", "...", ":"),
)
_SAMPLE = 1000
# How a CSV file keeps text from a spreadsheet: '=A1, as `write_table` does, or ="007".
_GUARD = re.compile(r"""^'(?=[-=+@])|^="(\w*)"$""")


@dataclass(frozen=True)
class Rules:
    """The user's options, and what is known of the file as a whole.

    `columns` are all of the file's, whose numbers can settle the decimal mark. With `cells`, they
    come from a workbook, which hands over its own numbers with a point.
    """

    decimal: str | None = None
    dates: str | None = None
    na: Sequence[str] | None = None
    case: str | None = None
    delimiter: str = ","
    cells: bool = False
    columns: Sequence[Any] = ()

    def blanked(self, texts: Any, numeric: bool) -> Any:
        """The texts, trimmed, with null for a missing value."""
        usual = (*MISSING, *MISSING_NUMBER) if numeric else MISSING
        spellings = pa.array(["", *(usual if self.na is None else self.na)])
        texts = trimmed(texts)
        absent = pc.is_in(texts, spellings)
        return pc.if_else(absent, None, texts) if pc.any(absent).as_py() else texts

    @cached_property
    def shown(self) -> str:
        """The decimal marks that some column cannot be read without."""
        found = {numbers.marks(self.blanked(column[:_SAMPLE], True)) for column in self.columns}
        return "".join(sorted(found & {".", ","}))


class Column:
    """`place` words where a row is, such as "line 12 of data.csv"."""

    def __init__(self, name: str, texts: Any, place: Callable[[int], str], rules: Rules) -> None:
        self.name, self.raw, self.place, self.rules = name, texts, place, rules
        self.texts = rules.blanked(texts, numeric=True)
        self.present = mask(pc.is_valid(self.texts))

    def values(self) -> Any:
        """The typed values. Raises `InputError` if some cannot be read, or are ambiguous."""
        if not self.present.any():
            return self.labels() if self._has_labels() else np.full(len(self.texts), np.nan)
        if self._has_stated_format():
            return self._dates()
        floats = numbers.plain_floats(self.texts)
        if floats is not None and self._point_is_decimal():
            return self._numbers(floats)
        if self._mostly(dates.PATTERN):
            return self._dates()
        if self._mostly(numbers.ATTEMPT):
            return self._numbers(self.floats())
        if self._mostly("(?i)^(true|false)$"):
            return self._truths()
        return self.labels()

    def floats(self) -> Array:
        """The values of a column known to hold numbers."""
        floats = numbers.plain_floats(self.texts)
        if floats is not None and self._point_is_decimal():
            return floats
        return numbers.to_floats(self.texts, self._decimal_mark())

    def codes(self) -> Any:
        """The values of a column known to hold labels, where "2A" may stand beside "21"."""
        if not numbers.matches(self._sample, "[eE]").any() and not self._has_labels():
            try:
                values = self.values()
            except InputError:
                return self.labels()
            # The labels 1.1 and 1.10 are two labels.
            if pd.Series(values).nunique() == pc.count_distinct(self.texts).as_py():
                return values
        return self.labels()

    def labels(self) -> Any:
        distinct, index = _encoded(self.rules.blanked(self.raw, numeric=False))
        spellings = [tidy(text) for text in distinct]
        if self.rules.case != "keep":
            counts = np.bincount(index[index >= 0], minlength=len(distinct))
            spellings = self._one_case(spellings, counts)
        if self.rules.na is None and spellings and all(map(_is_country_code, spellings)):
            absent = mask(pc.equal(trimmed(self.raw), "NA"))
            if absent.any():
                note(
                    f"'NA' in column {quoted(self.name)} ({self.place(int(absent.argmax()))}) is "
                    f"read as missing. If it is a code, pass {option('na', [])}."
                )
        spellings = [_GUARD.sub(r"\1", text) for text in spellings]
        return pd.Series([*spellings, None]).array.take(index)

    def _has_labels(self) -> bool:
        return self.rules.blanked(self.raw, numeric=False).null_count < self.texts.null_count

    @cached_property
    def _sample(self) -> Any:
        rows = np.flatnonzero(self.present)
        return self.texts.take(rows[:: max(1, len(rows) // _SAMPLE)])

    def _mostly(self, pattern: str) -> bool:
        return bool(len(self._sample) and numbers.matches(self._sample, pattern).mean() >= 0.5)

    def _has_stated_format(self) -> bool:
        rule = self.rules.dates
        if rule is None or rule in dates.ORDERS:
            return False
        return bool(dates.readings(self._sample.to_pylist(), rule)[0].dates.isna().mean() < 0.5)

    def _at(self, rows: Array) -> str:
        row = int(rows.argmax())
        return f"{quoted(self.texts[row].as_py())} on {self.place(row)}"

    def _refuse(self, bad: Array, kind: str, advice: str = "") -> InputError:
        more = f" ({bad.sum():,} values are not)" if bad.sum() > 1 else ""
        first = bad[0] and not more and not numbers.matches(self.texts[:1], r"\pN|^#").any()
        units = " If that line holds units, delete it." if first else ""
        return InputError(
            f"In column {quoted(self.name)}, {self._at(bad)} is not {kind}{more}.{units} "
            f"Correct it, or leave the cell empty if the value is missing. {advice}".strip()
        )

    def _point_is_decimal(self) -> bool:
        """Whether 1.234 can be taken as it stands, as a program would have meant it."""
        rules = self.rules
        if rules.cells or not pc.any(pc.match_substring(self.texts, ".")).as_py():
            return True
        if rules.decimal is not None:
            return rules.decimal == "."
        if numbers.marks(self._sample) == ".":
            return True
        # 987 beside 1.234, and never 1.23, is how thousands look.
        bare = numbers.matches(self._sample, r"^[1-9]\d\d$").any()
        doubtful = rules.delimiter == ";" or (bare and rules.delimiter != ",")
        return not doubtful and rules.shown != ","

    def _decimal_mark(self) -> str:
        texts, rules = self.texts, self.rules
        bad = {
            mark: self.present & ~numbers.readable(texts, mark) for mark in rules.decimal or ".,"
        }
        fits = [mark for mark in bad if not bad[mark].any()]
        if not fits:
            raise self._refuse(
                min(bad.values(), key=np.sum),
                "a number" + (f" with the decimal mark {rules.decimal!r}" if rules.decimal else ""),
                "If the column holds labels, use C(column) in the formula, or list it in labels=.",
            )
        marked = numbers.matches(texts, "[.,]") if len(fits) == 2 else np.zeros(1, dtype=bool)
        if not marked.any():
            return fits[0]
        # Other columns may show that a mark sets off decimals. That it sets off thousands, they
        # show only if the delimiter agrees.
        shown = rules.shown if len(rules.shown) == 1 and not rules.cells else ""
        usual = {",": ".", ";": ","}.get(rules.delimiter, shown)
        if shown and (shown == usual or not numbers.matches(texts, f"[{usual}]").any()):
            return shown
        raise InputError(
            f"In column {quoted(self.name)}, {self._at(marked)} is ambiguous: the mark may set "
            f"off decimals or thousands. Give the decimal mark: {option('decimal', '.')} or "
            f"{option('decimal', ',')}."
        )

    def _numbers(self, floats: Array) -> Any:
        known = floats[self.present]
        if not (np.isfinite(known) & (known == np.rint(known))).all():
            return floats
        if self._are_codes(known):
            return self.labels()
        if np.abs(known).max() >= 2**53:
            return floats
        if known.min() > 1e4 and known.max() < 1e8:
            index, distinct = pd.factorize(floats)
            if (found := dates.from_numbers(distinct.astype(np.int64), self.name)) is not None:
                note(f"Column {quoted(self.name)} is read as dates, such as {found[0].date()}.")
                return _spread(found, index)
        return floats.astype(np.int64) if self.present.all() else floats

    def _are_codes(self, known: Array) -> bool:
        """Digits that a number would not keep: leading zeros, or more than a float holds."""
        if np.abs(known).max() >= 2**53:
            return bool(mask(pc.ascii_is_decimal(self.texts))[self.present].all())
        padded = self.texts.filter(pc.starts_with(self.texts, "0"))
        return bool(numbers.matches(padded, r"^0\d+$").any())

    def _truths(self) -> Any:
        true = numbers.matches(self.texts, "(?i)^true$")
        bad = self.present & ~true & ~numbers.matches(self.texts, "(?i)^false$")
        if bad.any():
            raise self._refuse(bad, "true or false")
        return true if self.present.all() else pd.arrays.BooleanArray(true, ~self.present)

    def _dates(self) -> Any:
        distinct, index = _encoded(self.texts)
        if dates.are_seasons(distinct):
            return self.labels()
        if self.rules.cells and self.rules.dates is None and dates.are_half_converted(distinct):
            raise InputError(
                f"Column {quoted(self.name)} mixes date cells with dates as text, and every date "
                "cell could have its day and month swapped, as happens when a spreadsheet opens "
                "a file from another country. Use the original file; or if the cells are right, "
                f"give the order of the text, as in {option('dates', 'dmy')}."
            )
        first, *others = dates.readings([tidy(text) for text in distinct], self.rules.dates)
        bad = self.present & first.dates.isna()[index]
        if bad.any():
            advice = f"For another layout, give its format, as in {option('dates', '%b-%y')}."
            raise self._refuse(bad, "a date that can be read like the others", advice)
        if others:
            differs = self.present & (first.dates != others[0].dates)[index]
            choices = " or ".join(
                f"{option('dates', reading.order)} for "
                f"{reading.dates[index[differs.argmax()]]:%d %B %Y}"
                for reading in (first, *others)
            )
            raise InputError(
                f"In column {quoted(self.name)}, {self._at(differs)} is ambiguous, and no other "
                f"date there settles the order. Give {choices}."
            )
        if first.short_years:
            note(
                f"The two-digit years in column {quoted(self.name)} are read as "
                f"{first.dates.min().year} to {first.dates.max().year}."
            )
        return _spread(first.dates, index)

    def _one_case(self, spellings: list[str], counts: Array) -> list[str]:
        """Give labels that differ only in case, width or a full stop their commonest spelling."""
        keys = [normalize("NFKC", text).casefold().removesuffix(".") for text in spellings]
        if len(set(keys)) == len(set(spellings)):
            return spellings
        groups: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for key, text, count in zip(keys, spellings, counts.tolist(), strict=True):
            groups[key][text] += count
        ranked = {key: sorted(group, key=lambda s: (-group[s], s)) for key, group in groups.items()}
        mixed = [key for key in ranked if len(ranked[key]) > 1]
        for key in mixed:
            usual, rare = ranked[key][:2]
            # Treatments A and a, or genotypes AaBb and aabb, may well be different things.
            terse = len(key) == 1 or re.fullmatch(r"(?:([a-z])\1)+", key)
            if self.rules.case is None and terse and groups[key][rare] > 1:
                raise InputError(
                    f"Column {quoted(self.name)} holds both {quoted(usual)} and {quoted(rare)}. "
                    f"Give {option('case', 'ignore')} if they are one label, or "
                    f"{option('case', 'keep')} if they are two."
                )
        usual, rare = ranked[mixed[0]][:2]
        note(
            f"In column {quoted(self.name)}, spellings of one label are merged, "
            f"such as {quoted(rare)} with {quoted(usual)}. To keep them apart, give "
            f"{option('case', 'keep')}."
        )
        return [ranked[key][0] for key in keys]


def _is_country_code(text: str) -> bool:
    return len(text) == 2 and text.isalpha() and text.isupper()


def _encoded(texts: Any) -> tuple[list[str], Array]:
    """The distinct texts, and each row's position among them, or -1."""
    distinct = pc.unique(texts).drop_null()
    return distinct.to_pylist(), np.asarray(pc.index_in(texts, distinct).fill_null(-1))


def _spread(distinct: pd.DatetimeIndex, index: Array) -> Any:
    return distinct.as_unit("us").array.take(index, allow_fill=True)
