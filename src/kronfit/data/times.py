"""Times as numbers. The fitted labels settle the origin and the unit, for new data too.

Everything here works on distinct labels in a pandas index, whatever container they came from.
"""

import re
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.calendars import SECONDS, UNITS, Written, as_dates, calendar_clock, even_unit
from kronfit.data.dates import WEEK, WEEKS, is_dated
from kronfit.data.labels import find_labels
from kronfit.data.numbers import Unreadable
from kronfit.errors import InputError
from kronfit.text import label_text, listed

_SPAN = re.compile(r"([0-9]{4}) ?[-/_\N{EN DASH}] ?([0-9]{4}|[0-9]{2})")
_NUMBERED = re.compile(r"([^\W\d_]+[ _.]?)([0-9]{1,15})")
_YEAR_FIRST = re.compile(r"[0-9]{4}[-/_ qw].*|[a-z]{3,9}[-_ ][0-9]{4}", re.I)
# For the last field of a packed time: the number at which its digits carry, and its own lengths.
_CARRIES = [(100, (12, 24, 28, 29, 30, 31, 52, 53, 60)), (1000, (365, 366))]
# Fields of a packed time: their digits, least and greatest values, and rough lengths in days.
_FIELDS = {
    "Y": (4, 1600, 2400, 365.25),
    "y": (2, 0, 99, 365.25),
    "m": (2, 1, 12, 365.25 / 12),
    "d": (2, 1, 31, 1),
    "j": (3, 1, 366, 1),
    "H": (2, 0, 23, 1 / 24),
    "M": (2, 0, 59, 1 / 1440),
    "S": (2, 0, 59, 1 / 86400),
}
_DATE_LAYOUTS = ("Ymd", "ymd", "dmY", "mdY", "dmy", "mdy", "mY", "Ymd.H", "Ymd.HM")
# Round numbers and decimal years fit these too, so they count only if they give even steps.
_STEP_LAYOUTS = ("HMS", "H.M", "Y.j")


class Clock(Protocol):
    """Turns distinct labels into times, with NaN for a label that it cannot place."""

    @property
    def unit(self) -> str | None: ...

    def read(self, levels: pd.Index) -> Array: ...


def learn_clock(
    levels: pd.Index,
    name: str,
    *,
    unit: Any = None,
    weeks: Any = None,
    categories: pd.Index | None = None,
    numbered: bool = True,
    packed: bool = True,
) -> Clock:
    """The clock for the distinct labels of the column or axis `name`.

    `categories` are those of an ordered Categorical. With `numbered`, "S1" and "S2" are steps, and
    with `packed`, 20200131 is a date. Raises `Unreadable` for a few labels unlike the rest.
    """
    if unit is not None and unit not in UNITS:
        raise InputError(f"unit= must be one of {listed(UNITS)}, not {unit!r}.")
    if weeks is not None and weeks not in tuple(WEEKS):
        raise InputError(f'weeks= must be "iso" or "cdc", not {weeks!r}.')
    if weeks is not None and not has_weeks(levels):
        raise InputError(f"weeks= is for labels such as 2020-W13, and {name!r} holds none.")
    clock = None
    try:
        clock = _evident_clock(levels, name, unit, Written(weeks or "iso"), packed)
    except InputError:
        if categories is None:
            raise
    if isinstance(clock, _Numbered) and not numbered:
        clock = None
    if categories is not None:
        # The user's order outranks a reading of text such as 03/04, and any that contradicts it.
        texts = [level for level in levels.tolist() if isinstance(level, str)]
        doubtful = is_dated(texts) and not all(map(_YEAR_FIRST.fullmatch, texts))
        if clock is None or doubtful or (np.diff(clock.read(levels)) <= 0).any():
            clock = _Ordered(categories)
    if clock is None:
        raise InputError(
            f"Column {name!r} is used as a time or a coordinate, but its labels "
            f"{listed(levels, 4)} have no evident order or spacing. Use numbers, dates such as "
            "2020-03-31, or an ordered Categorical, whose levels are equal steps."
        )
    if unit is not None and unit != clock.unit:
        raise InputError(f"unit={unit!r} does not apply to {name!r}, which does not hold dates.")
    return clock


def _evident_clock(
    levels: pd.Index, name: str, unit: str | None, written: Written, packed: bool
) -> Clock | None:
    if levels.inferred_type.startswith("timedelta"):
        return _Durations(unit or even_unit(as_dates(levels).to_numpy()))
    if levels.dtype.kind != "M":
        numbers = as_numbers(levels)
        if not np.isnan(numbers).any():
            if packed and Written.is_packed(numbers):
                return calendar_clock(levels, unit, written)
            if packed:
                check_not_packed(np.unique(numbers), name)
            return _Numbers()
        if 2 * np.isnan(numbers).sum() < len(levels):
            raise Unreadable(np.isnan(numbers), "not a number like the others")
        width = _year_span(levels[0])[1]
        if not np.isnan(_Spans(width).read(levels)).any() and len(levels) > 1:
            return _Spans(width)
        if found := _NUMBERED.fullmatch(str(levels[0]).strip().casefold()):
            numbered = _Numbered(found[1])
            if not np.isnan(numbered.read(levels)).any():
                return numbered
    return calendar_clock(levels, unit, written)


def has_weeks(levels: pd.Index) -> bool:
    return any(isinstance(level, str) and WEEK.fullmatch(level.strip()) for level in levels[:5])


def are_seasons(texts: list[str]) -> bool:
    """Whether the texts are spans such as 2007-08, and not months."""
    return all(_year_span(text)[1] == 1 for text in texts)


def as_numbers(levels: pd.Index) -> Array:
    """Labels as floats, with NaN for those that are not numbers."""
    if levels.dtype.kind in "iufb":
        return levels.to_numpy(dtype=float, na_value=np.nan)
    real = [None if isinstance(level, complex) else level for level in levels.tolist()]
    numbers = pd.to_numeric(pd.Series(real, dtype=object), errors="coerce")
    return numbers.to_numpy(dtype=float, na_value=np.nan)


def usual_gap(times: Array) -> float:
    """The median gap between distinct times, as a gap that occurs and without rounding noise."""
    gaps = np.sort(np.diff(np.unique(times)))
    if not len(gaps):
        return 1.0
    alike = np.isclose(gaps, gaps[(len(gaps) - 1) // 2], rtol=1e-3, atol=0)
    return float(f"{gaps[alike].mean():.9g}")


def is_workable(gap: float) -> bool:
    """Whether a correlation over one unit of time can stand for one over this gap, unrounded."""
    return 0.01 <= gap <= 1e6


def in_steps(times: Array, origin: float, step: float) -> Array:
    """Steps since `origin`. Those that are whole but for rounding are made whole."""
    steps = (times - origin) / step
    return np.where(np.abs(steps - np.rint(steps)) < 1e-3, np.rint(steps), steps)


@dataclass(frozen=True)
class _Numbers:
    unit = None

    def read(self, levels: pd.Index) -> Array:
        return as_numbers(levels)


@dataclass(frozen=True)
class _Ordered:
    """Categories count as equal steps, including those that no row has."""

    categories: pd.Index
    unit = "step"

    def read(self, levels: pd.Index) -> Array:
        found = find_labels(levels, self.categories)
        return np.where(found < 0, np.nan, found)


@dataclass(frozen=True)
class _Numbered:
    """Labels such as "wave 2" and "wave 10"."""

    prefix: str
    unit = "step"

    def read(self, levels: pd.Index) -> Array:
        found = (_NUMBERED.fullmatch(str(level).strip().casefold()) for level in levels)
        return np.array([float(m[2]) if m and m[1] == self.prefix else np.nan for m in found])


@dataclass(frozen=True)
class _Spans:
    """Labels such as "2007-2008" or "2007/08", all of one width, by their first year."""

    width: float
    unit = "year"

    def read(self, levels: pd.Index) -> Array:
        first, width = np.array([_year_span(level) for level in levels]).reshape(-1, 2).T
        return np.where(width == self.width, first, np.nan)


def _year_span(label: Any) -> tuple[float, float]:
    """The first year, and the years to the last. "2007-09" is a month, not a span."""
    found = _SPAN.fullmatch(label.strip()) if isinstance(label, str) else None
    if found:
        first, last = int(found[1]), int(found[2])
        if len(found[2]) == 4 and last >= first:
            return first, last - first
        if last == (first + 1) % 100:
            return first, 1
    return np.nan, np.nan


@dataclass(frozen=True)
class _Durations:
    unit: str

    def read(self, levels: pd.Index) -> Array:
        if not levels.inferred_type.startswith("timedelta") or self.unit not in SECONDS:
            return np.full(len(levels), np.nan)
        return as_dates(levels).to_numpy() / np.timedelta64(SECONDS[self.unit], "s")


def check_not_packed(values: Array, name: str) -> None:
    """Refuse ascending numbers such as 202052 and 202101, which are one step apart and not 49."""
    if len(values) > 1 and (_year_and_part(values) or _carries(values) or _has_fields(values)):
        raise InputError(
            f"Column {name!r} holds times packed into numbers, such as {label_text(values[-1])}, "
            "whose differences are not lags. Write them as 2020-03-31 14:30, 2020-03, 2020Q1 or "
            f"2020-W13, or if they are plain numbers, write I({name})."
        )


def _year_and_part(values: Array) -> bool:
    """A year and a week, month or quarter, as in 202052, 2020.12 or 20204, over several years."""
    for scale, base, most in (
        (1, 100, 53),
        (100, 100, 12),
        (1, 10, 4),
        (10, 10, 4),
        (100, 100, 53),
    ):
        digits = np.round(values * scale, 6)
        year, part = np.divmod(digits, base)
        fits = (digits % 1 == 0) & (year >= 1800) & (year < 2200) & (part >= 1) & (part <= most)
        # Decimal years have two places too, but not a run of 0.01, 0.02, 0.03.
        run = (scale, base) == (1, 100) or (np.diff(digits) == 1).mean() >= 0.5
        if fits.all() and run and np.ptp(year) > 0 and np.ptp(part) > 0:
            return True
    return False


def _has_fields(values: Array) -> bool:
    """Whether all are times in one layout, such as 31122020, with other lags than the numbers'."""
    for layout in (*_DATE_LAYOUTS, *_STEP_LAYOUTS) if len(values) >= 6 else ():
        if (days := _in_layout(values, layout)) is None or (layout == "HMS" and values[-1] < 1e4):
            continue
        gaps = np.diff(days)
        rates, even = gaps / np.diff(values), np.isclose(gaps, np.median(gaps)).mean() >= 0.9
        if rates.max() > 1.2 * rates.min() and (even or layout in _DATE_LAYOUTS):
            return True
    return False


def _in_layout(values: Array, layout: str) -> Array | None:
    """Roughly the days that the numbers stand for, or None if some field is out of range."""
    places = sum(_FIELDS[field][0] for field in layout.partition(".")[2])
    rest, days = np.round(values * 10**places, 3), np.zeros(len(values))
    for size, least, most, length in map(_FIELDS.__getitem__, layout.replace(".", "")[::-1]):
        rest, part = np.divmod(rest, 10**size)
        if ((part < least) | (part > most) | (part % 1 != 0)).any():
            return None
        days += part * length
    return None if rest.any() else days


def _carries(values: Array) -> bool:
    """Whether the last digits count minutes, hours, days or months, as in 955, 1000, 1005."""
    if len(values) < 6 or (values % 1).any() or values[0] < 0:
        return False
    step, gaps = usual_gap(values), np.diff(values)
    if step >= 5 and values[0] >= 2000 and values[-1] <= 2100:
        return False  # the years of a projection, such as 2040, 2050, 2100
    for base, lengths in _CARRIES:
        high, low = np.divmod(values, base)
        jumps = gaps[np.diff(high) == 1]
        fitting = [base - length + step for length in lengths if step < length >= low.max()]
        if len(jumps) and np.isin(jumps, fitting).mean() >= 0.5:
            return True
    return False
