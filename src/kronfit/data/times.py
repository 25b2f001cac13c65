"""Times as numbers. The fitted values settle the origin and the unit, for new data too."""

import re
from dataclasses import dataclass
from datetime import date
from typing import Any, Protocol

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.labels import find_labels
from kronfit.data.table import Table, as_dates, as_numbers
from kronfit.errors import InputError
from kronfit.text import label_text, listed

_SECONDS = {"week": 604800, "day": 86400, "hour": 3600, "minute": 60, "second": 1}
_MONTHS = {"year": 12, "quarter": 3, "month": 1}
UNITS = (*_MONTHS, *_SECONDS)

_SPAN = re.compile(r"([0-9]{4}) ?[-/_\N{EN DASH}] ?([0-9]{4}|[0-9]{2})")
_ISO = re.compile(r"[0-9]{4}[-/][0-9]{2}(?:[-/][0-9]{2}(?:[T ][0-9:.]+ ?(?:Z|[-+][0-9:]+)?)?)?")
_QUARTER = re.compile(r"([0-9]{4})[-_ ]?q([1-4])", re.IGNORECASE)
_WEEK = re.compile(r"([0-9]{4})[-_ ]?w([0-9]{1,2})", re.IGNORECASE)
_NAMED_MONTH = re.compile(r"([a-z]{3,9})[-_ ]([0-9]{4})", re.IGNORECASE)
_NUMBERED = re.compile(r"([^\W\d_]+[ _.]?)([0-9]{1,15})")
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_DAY = np.timedelta64(1, "D")
_MONTH = np.timedelta64(1, "M")


class Clock(Protocol):
    """Turns distinct labels into times, with NaN for a label that it cannot place."""

    @property
    def unit(self) -> str | None: ...

    def read(self, levels: pd.Index) -> Array: ...


def learn_clock(table: Table, name: str, unit: Any, surely_time: bool) -> Clock:
    """The clock for a column of dates or labels. "S1", "S2" are steps only if `surely_time`."""
    table.check_readable(name)
    levels = table.labels(name).levels
    if unit is not None and unit not in UNITS:
        raise InputError(f"unit= must be one of {listed(UNITS)}, not {unit!r}.")
    clock = _evident_clock(levels, unit)
    if isinstance(clock, _Numbered) and not surely_time:
        clock = None
    dtype = table.dtype(name)
    stated = isinstance(dtype, pd.CategoricalDtype) and dtype.ordered
    if stated and (clock is None or (np.diff(clock.read(levels)) <= 0).any()):
        clock = _Ordered(dtype.categories)
    if clock is None:
        raise _no_order(table, name)
    if unit is not None and unit != clock.unit:
        raise InputError(f"unit={unit!r} does not apply to {name!r}, which does not hold dates.")
    return clock


def _evident_clock(levels: pd.Index, unit: str | None) -> Clock | None:
    if levels.dtype.kind not in "mM":
        if not np.isnan(as_numbers(levels)).any():
            return _Numbers()
        width = _year_span(levels[0])[1]
        if not np.isnan(_Spans(width).read(levels)).any() and len(levels) > 1:
            return _Spans(width)
        if found := _NUMBERED.fullmatch(str(levels[0]).strip().casefold()):
            numbered = _Numbered(found[1])
            if not np.isnan(numbered.read(levels)).any():
                return numbered
    dates = _dates(levels)
    if dates.hasnans:
        return None
    if isinstance(dates, pd.TimedeltaIndex):
        return _Durations(unit or _even_unit(dates.to_numpy()))
    # Midnights are whole days apart across a change to summer time, and hours are not.
    local = dates.tz_localize(None)
    on_wall = dates.tz is None or (local - local.normalize()).nunique() == 1
    moments = np.unique(_moments(dates, dates.tz, on_wall))
    day, drift = _day_of_month(moments)
    if unit is None and day is not None:
        steps = np.diff(np.rint(_months(moments, day, drift)))
        unit = next(name for name, size in _MONTHS.items() if not (steps % size).any())
    return _Calendar(unit or _even_unit(moments), moments[0], dates.tz, on_wall, day or 0.0, drift)


def _no_order(table: Table, name: str) -> InputError:
    levels = table.labels(name).levels
    for kind, bad in (("numbers", np.isnan(as_numbers(levels))), ("dates", _dates(levels).isna())):
        if 2 * bad.sum() < len(levels):
            table.refuse_labels(name, bad, f"holds mostly {kind}")
    return InputError(
        f"Column {name!r} is used as a time or a coordinate, but its labels {listed(levels, 4)} "
        "have no evident order or spacing. Use numbers, dates written year first (2020-03-31) or "
        "parsed with pandas.to_datetime, or an ordered Categorical, whose levels are equal steps."
    )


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
        if levels.dtype.kind != "m" or self.unit not in _SECONDS:
            return np.full(len(levels), np.nan)
        return levels.to_numpy() / np.timedelta64(_SECONDS[self.unit], "s")


@dataclass(frozen=True)
class _Calendar:
    """Time since `origin`. Months are equal steps, from `day` (within `drift` days) of each."""

    unit: str
    origin: np.datetime64
    zone: Any
    on_wall: bool
    day: float
    drift: float

    def read(self, levels: pd.Index) -> Array:
        dates = _dates(levels)
        if isinstance(dates, pd.TimedeltaIndex):
            return np.full(len(levels), np.nan)
        moments = _moments(dates, self.zone, self.on_wall)
        if self.unit in _SECONDS:
            return (moments - self.origin) / np.timedelta64(_SECONDS[self.unit], "s")
        months = _months(np.append(moments, self.origin), self.day, self.drift)
        return (months[:-1] - months[-1]) / _MONTHS[self.unit]


def _dates(levels: pd.Index) -> Any:
    """Dates for the labels, with NaT for those that are not dates in a form beyond doubt."""
    if levels.dtype.kind in "mM" or levels.inferred_type in ("period", "date", "datetime"):
        return as_dates(levels)
    texts = [_iso(label_text(level).strip()) for level in levels.tolist()]
    zoned = any(text and re.search(r"[T ].*[-+Z]", text) for text in texts)
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=zoned)
    return pd.DatetimeIndex(dates)


def _iso(text: str) -> str | None:
    if _ISO.fullmatch(text):
        return text.replace("/", "-")
    if found := _QUARTER.fullmatch(text):
        return f"{found[1]}-{3 * int(found[2]) - 2:02}"
    if found := _NAMED_MONTH.fullmatch(text):
        for number, month in enumerate(_MONTH_NAMES.split(), 1):
            if month.startswith(found[1].lower()):
                return f"{found[2]}-{number:02}"
    if found := _WEEK.fullmatch(text):
        try:
            return date.fromisocalendar(int(found[1]), int(found[2]), 1).isoformat()
        except ValueError:
            return None
    return None


def _moments(dates: Any, zone: Any, on_wall: bool) -> Array:
    """Dates without a zone: on the wall clock of the fitted data's zone, or else in UTC."""
    if zone is not None and dates.tz is not None:
        dates = dates.tz_convert(zone if on_wall else "UTC")
    elif zone is not None and not on_wall:
        dates = dates.tz_localize(zone, ambiguous="NaT", nonexistent="NaT").tz_convert("UTC")
    return dates.tz_localize(None).to_numpy().astype("datetime64[us]")


def _even_unit(moments: Array) -> str:
    """Weeks if all gaps are whole weeks, or else the largest unit within the typical gap."""
    gaps = np.diff(np.unique(moments)) / np.timedelta64(1, "s")
    if not len(gaps):
        return "day"
    if not (gaps % _SECONDS["week"]).any():
        return "week"
    typical = np.median(gaps)
    return next((u for u in ("day", "hour", "minute") if _SECONDS[u] <= typical), "second")


def _day_of_month(moments: Array) -> tuple[float | None, float]:
    """For monthly dates, the days into the month at which they fall, and how far they stray.

    Month ends do not stray: a day past the end of a month means its last. Mid-months and
    first or last working days stray by up to three days, but never at a constant interval.
    """
    months = moments.astype("datetime64[M]")
    if len(moments) < 2 or len(np.unique(months)) < len(moments):
        return None, 0.0
    days = (moments - months) / _DAY
    if (np.abs(days - _anchor(months, days.max())) < 1e-6).all():
        at_ends = ((moments + _DAY).astype("datetime64[M]") > months).all()
        return (30 + days.max() % 1 if at_ends else days.max()), 0.0
    if len(moments) >= 6 and np.ptp(np.diff(moments)) > 0 * _DAY:
        for day in (float(np.median(days)), 30.0):
            if np.abs(days - _anchor(months, day)).max() <= 3:
                return day, 3.0
    return None, 0.0


def _anchor(months: Array, day: float) -> Array:
    length = ((months + _MONTH).astype("datetime64[D]") - months) / _DAY
    return np.minimum(day, length - 1 + day % 1)


def _months(moments: Array, day: float, drift: float) -> Array:
    """Months since 1970, whole at each month's anchor and linear in between."""
    own = moments[~np.isnat(moments)].astype("datetime64[M]")
    months = np.unique(np.concatenate([own - _MONTH, own, own + _MONTH]))
    zero = np.datetime64(0, "D")
    anchors = (months.astype("datetime64[D]") - zero) / _DAY + _anchor(months, day)
    days, count = (moments - zero) / _DAY, months.astype(np.int64).astype(float)
    exact = np.interp(days, anchors, count)
    stray = np.abs(days - np.interp(np.rint(exact), count, anchors))
    return np.where(stray <= drift + 1e-6, np.rint(exact), exact)


def check_not_packed(values: Array, name: str) -> None:
    """Refuse numbers such as 202012 and 202101, which are one step apart and not 89."""
    if len(values) < 6 or (values % 1).any() or np.diff(values).max() < 48:
        return
    high, low = np.divmod(values, 100)
    by_year = (high >= 1800) & (high < 2200) & (low >= 1) & (low <= 53)
    by_month = (high >= 180000) & (high < 220000) & (high % 100 <= 12) & (low >= 1) & (low <= 31)
    if by_year.all() or by_month.all():
        raise InputError(
            f"Column {name!r} holds dates packed into numbers, such as {values[0]:.0f}, whose "
            "differences are not lags. Write them as 2020-03-31, 2020-03 or 2020-W13, or if they "
            f"are plain numbers, write I({name})."
        )
