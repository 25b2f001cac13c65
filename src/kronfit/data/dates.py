"""Dates written as text. The order of day and month is decided for a column, never guessed."""

import re
from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from kronfit.data.numbers import Unreadable, matching
from kronfit.text import option

ORDERS = ("dmy", "mdy", "ymd")
WEEKS = {"iso": "ISO weeks, from Monday", "cdc": "the CDC's (MMWR) weeks, from Sunday"}
LAST_SHORT_YEAR = 2049
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:k]: n for n, name in enumerate(_NAMES.split(), 1) for k in (3, 4, 9)}
_WORD = rf"(?:{'|'.join(sorted(_MONTHS, key=len, reverse=True))})\.?"
_DAY, _YEAR = r"\d{1,2}(?:st|nd|rd|th)?", r"(?:1[6-9]|2[01])\d\d"
_DATE = (
    rf"\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d{{1,4}}|{_YEAR}[-/m]\d{{1,2}}|\d{{1,2}}[-/]{_YEAR}"
    rf"|(?:\d{{4}}|{_DAY}\.?)[-/ ]?{_WORD},?[-/ ]?\d{{1,4}}"
    rf"|{_WORD}[-/_ ]?(?:{_DAY},?[-/ ])?\d{{2,4}}|\d{{4}}[-/ ]?{_WORD}"
)
_CLOCK = r"(?:,? |t)(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([ap]m)?"
STAMP = re.compile(rf"({_DATE})(?:{_CLOCK}(?: ?(z|utc|gmt|[-+]\d\d:?(?:\d\d)?))?)?", re.I | re.A)
_ISO = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d(:[\d:.]+)?)?)?", re.A)
WEEK = re.compile(r"(\d{4})[-_ ]?w(\d{1,2})", re.I | re.A)
_QUARTER = re.compile(r"(\d{4})[-_ ]?q([1-4])", re.I | re.A)
_PACKED = {7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


class Dates(NamedTuple):
    """`order` is given only if the texts depend on it, and `short` marks two-digit years."""

    values: pd.DatetimeIndex
    order: str | None = None
    short: bool = False


def read_dates(
    texts: Sequence[str], rule: str | None = None, usual: str | None = None, year: int | None = None
) -> Dates:
    """Dates for distinct texts. `rule` is an order of the fields, or a `strptime` format.

    `usual` and `year` come from a fit. They give the order where the texts leave it open, and
    the century.
    """
    if usual and "%" in usual and not rule and not _formatted(texts, usual).values.hasnans:
        rule = usual
    if rule is not None and rule not in ORDERS:
        best = [_formatted(texts, rule)]
    elif all(map(_ISO.fullmatch, texts)):
        best = [Dates(pd.to_datetime(list(texts), format="ISO8601", errors="coerce"))]
    else:
        stamps = [STAMP.fullmatch(text.lower()) for text in texts]
        every = [_in_order(stamps, order, year) for order in ([rule] if rule else ORDERS)]
        fewest = min(found.values.isna().sum() for found in every)
        best = [found for found in every if found.values.isna().sum() == fewest]
        best = [found for found in best if found.order == usual] or best
        # Nearly any dd/mm/yy can be read as yy/mm/dd, which scatters the dates over thirty years.
        spans = [found.values.max() - found.values.min() for found in best]
        if len(best) > 1 and best[-1].order == "ymd" and spans[-1] > spans[0]:
            best.pop()
    first, *others = best
    if first.values.hasnans:
        advice = f"For another layout, give its format, as in {option('dates', '%b-%y')}."
        raise Unreadable(first.values.isna(), "not a date that can be read like the others", advice)
    if rivals := [found for found in others if not found.values.equals(first.values)]:
        at = int(np.argmax(first.values != rivals[0].values))
        choices = (f"{option('dates', d.order)} for {d.values[at]:%d %B %Y}" for d in best)
        raise Unreadable(
            np.arange(len(texts)) == at,
            "ambiguous, and no other date there settles the order",
            f"Read the file with {' or '.join(choices)}.",
        )
    return first._replace(values=first.values.as_unit("us"), order=None if others else first.order)


def _formatted(texts: Sequence[str], layout: str) -> Dates:
    utc = "%z" in layout.lower()
    return Dates(pd.to_datetime(list(texts), format=layout, errors="coerce", utc=utc), layout)


def _in_order(stamps: list[re.Match[str] | None], order: str, near: int | None) -> Dates:
    fields = [stamp and _fields(stamp[1], order) for stamp in stamps]
    full = _full_years({int(parts[0]) for parts in fields if parts and len(parts[0]) == 2}, near)
    zones = {stamp[5] for stamp in stamps if stamp and stamp[5]}
    texts: list[str | None] = []
    for stamp, parts in zip(stamps, fields, strict=True):
        # A time without a zone cannot be placed among times that have one.
        if not (stamp and parts and len(parts[0]) in (2, 4)) or (zones and not stamp[5]):
            texts.append(None)
            continue
        year, month, day, hour = map(int, (*parts, stamp[2] or 0))
        hour = hour % 12 + 12 * (stamp[4] == "pm") if stamp[4] else hour
        clock = f"{hour:02}{(stamp[3] or ':00').replace(',', '.')}"
        zone = "Z" if stamp[5] in ("z", "utc", "gmt") else stamp[5] or ""
        texts.append(f"{full.get(year, year):04}-{month:02}-{day:02}T{clock}{zone}")
    values = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=len(zones) > 1)
    return Dates(values, order, bool(full))


def _fields(text: str, order: str) -> tuple[str, str, str] | None:
    """Year, month and day. A month's name or a year of four digits overrules `order`."""
    numbers = re.findall(r"\d+", text)
    if word := re.search(_WORD, text):
        month = str(_MONTHS[word[0].rstrip(".")])
        if len(numbers) == 1:  # Jan-24 is also how spreadsheets show 24 January
            return (numbers[0], month, "1") if len(numbers[0]) == 4 else None
        year, day = numbers if len(numbers[0]) == 4 else numbers[::-1]
        return year, month, day
    if len(numbers) == 2:
        return max(numbers, key=len), min(numbers, key=len), "1"
    order = "ymd" if len(numbers[0]) == 4 else order
    year, month, day = (numbers[order.index(field)] for field in "ymd")
    return (year, month, day) if len(day) <= 2 else None


def _full_years(years: set[int], near: int | None) -> dict[int, int]:
    """Two-digit years within 50 of `near`, or else in the shortest run that ends by 2049."""
    if near is not None or not years:
        end = (near or 0) + 50
    else:
        last = min(years, key=lambda end: max((end - year) % 100 for year in years))
        end = LAST_SHORT_YEAR - (LAST_SHORT_YEAR - last) % 100
    return {year: end - (end - year) % 100 for year in years}


def is_dated(texts: Sequence[str]) -> bool:
    """Whether most of the texts are laid out as dates."""
    some = texts[:: len(texts) // 500 + 1]
    return bool(some) and matching(STAMP, some).mean() >= 0.5


def unpacked(texts: Sequence[str]) -> list[str] | None:
    """Dates packed into digits, from 2020031 to 20200131235959, as ISO text."""
    size = len(texts[0]) if texts else 0
    if size not in _PACKED or not all(
        len(text) == size and text.isdecimal() and "18" <= text[:2] <= "21" for text in texts
    ):
        return None
    found = pd.to_datetime(list(texts), format=_PACKED[size], errors="coerce")
    exact = not found.hasnans and found.strftime(_PACKED[size]).tolist() == list(texts)
    return found.astype(str).tolist() if exact else None


def period_start(text: str, weeks: str = "iso") -> str:
    """The first day of a quarter or a week, such as 2020Q1 or 2020-W13. Other text is unchanged."""
    if found := _QUARTER.fullmatch(text):
        return f"{found[1]}-{3 * int(found[2]) - 2:02}-01"
    if (found := WEEK.fullmatch(text)) and 1 < int(found[1]) < 9998:
        # In both systems a week belongs to the year of its fourth day, so week 1 holds 4 January.
        fourth = date(int(found[1]), 1, 4)
        back = (fourth.weekday() + (weeks == "cdc")) % 7
        start = fourth + timedelta(days=7 * (int(found[2]) - 1) - back)
        if (start + timedelta(days=3)).year == fourth.year:
            return start.isoformat()
    return text
