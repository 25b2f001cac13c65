"""Dates on a calendar: their zone, their unit, and months as equal steps."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from kronfit.arrays import Array
from kronfit.data.dates import WEEK, WEEKS, is_dated, period_start, read_dates, unpacked
from kronfit.data.numbers import Unreadable, matching
from kronfit.errors import InputError
from kronfit.text import label_text, listed

SECONDS = {"week": 604800, "day": 86400, "hour": 3600, "minute": 60, "second": 1}
_MONTHS = {"year": 12, "quarter": 3, "month": 1}
UNITS = (*_MONTHS, *SECONDS)
_DAY = np.timedelta64(1, "D")
_MONTH = np.timedelta64(1, "M")
_PACKED_MONTH = re.compile(r"(1[89]|2[01])\d\d(0[1-9]|1[0-2])")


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


@dataclass(frozen=True)
class Written:
    """How the fitted labels wrote their dates: the weeks, the order of fields, the century."""

    weeks: str = "iso"
    order: str | None = None
    year: int | None = None

    @staticmethod
    def is_packed(numbers: Array) -> bool:
        """Whether distinct numbers are dates such as 20200131, or months from 202012 to 202101."""
        if not len(numbers) or not 1.8e5 < numbers.min() <= numbers.max() < 2.2e13:
            return False
        texts = [label_text(number) for number in numbers.tolist()]
        # Week 12 is not followed by the next year's week 1.
        turns = np.isin(numbers[numbers % 100 == 12] + 89, numbers).any()
        return bool(unpacked(texts) or (turns and matching(_PACKED_MONTH, texts).all()))

    def dates(self, levels: pd.Index) -> tuple[Any, "Written"]:
        """The labels as dates, and what they show. None if they are not laid out as dates."""
        if levels.dtype.kind == "M" or levels.inferred_type in ("period", "date", "datetime"):
            dates, order = as_dates(levels), None
        else:
            texts = [period_start(label_text(x).strip(), self.weeks) for x in levels.tolist()]
            if (no_week := matching(WEEK, texts)).any():
                other = next(name for name in WEEKS if name != self.weeks)
                advice = f'For {WEEKS[other]}, add weeks="{other}" to the kernel.'
                raise Unreadable(
                    no_week, f"not among that year's {self.weeks.upper()} weeks", advice
                )
            if matching(_PACKED_MONTH, texts).all():
                texts = [f"{text[:4]}-{text[4:]}" for text in texts]
            if not is_dated(texts := unpacked(texts) or texts):
                return None, self
            dates, order, _ = read_dates(texts, usual=self.order, year=self.year)
        return dates, replace(self, order=order, year=(dates.min().year + dates.max().year) // 2)


def calendar_clock(levels: pd.Index, unit: str | None, written: Written) -> Any:
    """The clock for labels that are dates, or None if they are not."""
    if all(hasattr(level, "calendar") for level in levels):
        return _model_calendar(sorted(levels), unit)
    dates, written = written.dates(levels)
    if dates is None:
        return None
    # Midnights are whole days apart across a change to summer time, and hours are not.
    local = dates.tz_localize(None)
    on_wall = dates.tz is None or (local - local.normalize()).nunique() == 1
    moments = np.unique(_moments(dates, dates.tz, on_wall))
    day, drift = _day_of_month(moments)
    if unit is None and day is not None:
        unit = _monthly_unit(np.rint(_months(moments, day, drift)))
    unit = unit or even_unit(moments)
    return _Calendar(unit, moments[0], dates.tz, on_wall, day or 0.0, drift, written)


@dataclass(frozen=True)
class _Calendar:
    """Time since `origin`. Months are equal steps, from `day` (within `drift` days) of each."""

    unit: str
    origin: np.datetime64
    zone: Any
    on_wall: bool
    day: float
    drift: float
    written: Written

    def read(self, levels: pd.Index) -> Array:
        if (dates := self.written.dates(levels)[0]) is None:
            return np.full(len(levels), np.nan)
        moments = _moments(dates, self.zone, self.on_wall)
        if self.unit in SECONDS:
            return (moments - self.origin) / np.timedelta64(SECONDS[self.unit], "s")
        months = _months(np.append(moments, self.origin), self.day, self.drift)
        return (months[:-1] - months[-1]) / _MONTHS[self.unit]


@dataclass(frozen=True)
class _ModelCalendar:
    """Time since `origin`, a cftime date in a climate model's calendar, such as 360_day."""

    unit: str
    origin: Any

    def read(self, levels: pd.Index) -> Array:
        return np.array([self._place(level) for level in levels.tolist()], dtype=float)

    def _place(self, label: Any) -> float:
        origin = self.origin
        with suppress(ValueError, TypeError):
            if isinstance(label, str | date):
                fields = [*map(int, re.findall(r"\d+", re.sub("[+.].*", "", str(label)))), 0, 0, 0]
                names = ("year", "month", "day", "hour", "minute", "second")
                label = origin.replace(**dict(zip(names, fields, strict=False)))
            seconds = (label - origin).total_seconds()  # fails for another calendar
            if self.unit in SECONDS:
                return seconds / SECONDS[self.unit]
            days = label.day - origin.day
            part = 0 if abs(days) <= 3 else days / label.daysinmonth
            months = 12 * (label.year - origin.year) + label.month - origin.month
            return (months + part) / _MONTHS[self.unit]
        return np.nan


def _model_calendar(dates: list[Any], unit: str | None) -> _ModelCalendar:
    months = _ModelCalendar("month", dates[0]).read(pd.Index(dates))
    if unit is None and len(dates) > 1 and not (months % 1).any() and np.diff(months).all():
        unit = _monthly_unit(months)
    since = pd.to_timedelta([day - dates[0] for day in dates]).to_numpy()
    return _ModelCalendar(unit or even_unit(since), dates[0])


def _monthly_unit(months: Array) -> str:
    return next(name for name, size in _MONTHS.items() if not (np.diff(months) % size).any())


def _moments(dates: Any, zone: Any, on_wall: bool) -> Array:
    """Dates without a zone: on the wall clock of the fitted data's zone, or else in UTC."""
    if zone is not None and dates.tz is not None:
        dates = dates.tz_convert(zone if on_wall else "UTC")
    elif zone is not None and not on_wall:
        dates = dates.tz_localize(zone, ambiguous="NaT", nonexistent="NaT").tz_convert("UTC")
    return dates.tz_localize(None).to_numpy().astype("datetime64[us]")


def even_unit(moments: Array) -> str:
    """Weeks if all gaps are whole weeks, or else the largest unit within the typical gap."""
    gaps = np.diff(np.unique(moments)) / np.timedelta64(1, "s")
    if not len(gaps):
        return "day"
    if not (gaps % SECONDS["week"]).any():
        return "week"
    typical = np.median(gaps)
    return next((u for u in ("day", "hour", "minute") if SECONDS[u] <= typical), "second")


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
