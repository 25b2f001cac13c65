"""Dates written as text. The order of day and month is decided for a column, never guessed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd

from kronfit.arrays import Array

ORDERS = ("dmy", "mdy", "ymd")
LAST_SHORT_YEAR = 2049
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_WORD = rf"(?:{'|'.join(sorted(_MONTHS, key=len, reverse=True))})\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = "|".join(
    [
        r"\d{1,4}[-/.] ?\d{1,2}[-/.] ?\d{1,4}",
        r"(?:1[6-9]|2[01])\d\d[-/m]\d{1,2}|\d{1,2}[-/](?:1[6-9]|2[01])\d\d",
        rf"(?:\d{{4}}|{_DAY}\.?)[-/ ]?{_WORD},?[-/ ]?\d{{1,4}}",
        rf"{_WORD}[-/ ]?(?:{_DAY},?[-/ ])?\d{{2,4}}|\d{{4}}[-/ ]?{_WORD}",
    ]
)
_CLOCK = r"(?:,? |t)(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([ap]m)?"
_ZONE = r" ?(z|utc|gmt|[-+]\d\d:?(?:\d\d)?)"
PATTERN = rf"(?i)^({_DATE})(?:{_CLOCK}(?:{_ZONE})?)?$"
STAMP = re.compile(PATTERN)


@dataclass(frozen=True)
class Reading:
    """The dates under one order of the fields, with NaT where a text is no date."""

    order: str
    dates: pd.DatetimeIndex
    short_years: bool = False


def readings(texts: Sequence[str], rule: str | None) -> list[Reading]:
    """The different ways to read the most texts. `rule` is an order or a `strptime` format."""
    if rule is not None and rule not in ORDERS:
        return [Reading(rule, pd.to_datetime(list(texts), format=rule, errors="coerce"))]
    if all(re.fullmatch(r"\d{4}-\d\d-\d\d([ T][\d:.]{5,})?", text) for text in texts):
        return [Reading("ymd", pd.to_datetime(list(texts), format="ISO8601", errors="coerce"))]
    stamps = [STAMP.match(text.lower()) for text in texts]
    every = [_read(stamps, order) for order in ([rule] if rule else ORDERS)]
    fewest = min(reading.dates.isna().sum() for reading in every)
    best: list[Reading] = []
    for reading in every:
        if reading.dates.isna().sum() == fewest and not any(
            reading.dates.equals(earlier.dates) for earlier in best
        ):
            best.append(reading)
    # Nearly any dd/mm/yy can be read as yy/mm/dd, which scatters the dates over thirty years.
    if len(best) > 1 and best[-1].order == "ymd" and _span(best[-1]) > _span(best[0]):
        best.pop()
    return best


def _span(reading: Reading) -> pd.Timedelta:
    return reading.dates.max() - reading.dates.min()


def _read(stamps: list[re.Match[str] | None], order: str) -> Reading:
    fields = [_fields(stamp[1], order) if stamp else None for stamp in stamps]
    short = _full_years({int(f[0]) for f in fields if f and len(f[0]) == 2})
    dates: list[str | None] = []
    for stamp, parts in zip(stamps, fields, strict=True):
        dates.append(None)
        if stamp and parts and len(parts[0]) in (2, 4):
            year, month, day = map(int, parts)
            dates[-1] = _iso(short.get(year, year), month, day, stamp)
    zoned = any(stamp and stamp[7] for stamp in stamps)
    if zoned:
        # A time without a zone cannot be placed among times that have one.
        dates = [date if s and s[7] else None for date, s in zip(dates, stamps, strict=True)]
    parsed = pd.to_datetime(dates, format="ISO8601", errors="coerce", utc=zoned)
    if len({stamp[7] for stamp in stamps if stamp}) == 1 and zoned:
        parsed = pd.to_datetime(dates, format="ISO8601", errors="coerce")
    return Reading(order, parsed, bool(short))


def _fields(date: str, order: str) -> tuple[str, str, str] | None:
    """Year, month and day. A month's name or a year of four digits overrules `order`."""
    numbers = re.findall(r"\d+", date)
    if word := re.search(_WORD, date):
        month = _MONTHS[word[0].rstrip(".")]
        if len(numbers) == 1:
            # Jan-24 is also how spreadsheets show 24 January.
            return (numbers[0], str(month), "1") if len(numbers[0]) == 4 else None
        year, day = numbers if len(numbers[0]) == 4 else numbers[::-1]
        return year, str(month), day
    if len(numbers) == 2:
        year, number = sorted(numbers, key=len, reverse=True)
        return year, number, "1"
    order = "ymd" if len(numbers[0]) == 4 else order
    if order == "ymd" and len(numbers[2]) > 2:
        return None
    return numbers[order.index("y")], numbers[order.index("m")], numbers[order.index("d")]


def _full_years(years: set[int]) -> dict[int, int]:
    """Centuries that put two-digit years in the shortest run, ending by `LAST_SHORT_YEAR`."""
    if not years:
        return {}
    last = min(years, key=lambda end: max((end - year) % 100 for year in years))
    end = LAST_SHORT_YEAR - (LAST_SHORT_YEAR - last) % 100
    return {year: end - (last - year) % 100 for year in years}


def _iso(year: int, month: int, day: int, stamp: re.Match[str]) -> str | None:
    hour, minute, second = (int(stamp[k] or 0) for k in (2, 3, 4))
    if stamp[6]:
        hour = hour % 12 + 12 * (stamp[6] == "pm")
    try:
        moment = datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None
    zone = "Z" if stamp[7] in ("z", "utc", "gmt") else stamp[7] or ""
    return f"{moment.isoformat()}.{(stamp[5] or '0')[:6]}{zone}"


def are_seasons(texts: Sequence[str]) -> bool:
    """Whether the texts are spans such as 2007-08, and not months."""
    spans = [re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", text) for text in texts]
    return all(span and (int(span[1]) + 1) % 100 == int(span[2]) for span in spans)


def are_half_converted(texts: Sequence[str]) -> bool:
    """Whether a spreadsheet made dates of just those texts in which the day could be a month."""
    days = [found[1] for text in texts if (found := re.match(r"\d{4}-\d\d-(\d\d)", text))]
    left = any(re.match(r"\d\d?[-/.]\d\d?[-/.]", text) for text in texts)
    return left and bool(days) and max(map(int, days)) <= 12


def from_numbers(numbers: Array, name: str) -> pd.DatetimeIndex | None:
    """The dates, if a column's distinct whole numbers can hardly be anything else."""
    low, high = numbers.min(), numbers.max()
    if len(numbers) < 3:
        return None
    if high < 60_000 and re.search("dat[eu]|month", name, re.I):
        # A spreadsheet's serial numbers count days, which is wrong only for monthly or yearly data.
        days = pd.to_datetime(numbers, unit="D", origin="1899-12-30")
        return days if days.day.nunique() == 1 or days.is_month_end.all() else None
    if 1800_01_01 <= low <= high <= 2100_12_31:
        layout = "%Y%m%d"
    elif 1800_01 <= low <= high <= 2100_12 and np.isin([1, 2, 11, 12], numbers % 100).all():
        layout = "%Y%m"
    else:
        return None
    dates = pd.to_datetime(numbers.astype(str), format=layout, errors="coerce")
    return None if dates.hasnans else dates
