"""The labels of an ar1 axis as times, read as a GLMM reads them, and counted in whole steps."""

import re
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.numbers import Unreadable
from kronfit.data.times import has_weeks, in_steps, is_workable, learn_clock, usual_gap
from kronfit.errors import InputError
from kronfit.matrix.samples.chunked import Axes, Lags
from kronfit.text import listed

_MOST_STEPS = 30  # in the usual gap; a finer common step is only the precision of the labels


def read_lags(axes: Axes, k: int) -> Lags:
    levels, name = pd.Index(axes.levels(k)), axes.names[k]
    if levels.is_unique and not (levels.hasnans or levels.isin([np.inf, -np.inf]).any()):
        times, unit = _times(axes, k)
        if np.isfinite(times).all() and len(np.unique(times)) == len(times):
            step = _step(times)
            words = unit if step == 1 else f"{step:.6g} {unit}s"
            return Lags(in_steps(times, times.min(), step), words)
    raise InputError(f"ar1 needs distinct, finite values of {name!r}.")


def _step(times: Array) -> float:
    """The longest step that makes all gaps whole, so that rho may be negative in any unit."""
    gap = usual_gap(times)
    for parts in range(1, _MOST_STEPS + 1):
        if not (in_steps(times, times.min(), gap / parts) % 1).any():
            return gap / parts
    return 1.0 if is_workable(gap) else gap


def _times(axes: Axes, k: int) -> tuple[Array, str]:
    labels, name = axes.levels(k), axes.names[k]
    levels, numbers = pd.Index(labels), _counted(labels)
    agree = numbers is not None and (np.diff(numbers) > 0).all()
    try:
        clock = learn_clock(levels, name, categories=None if agree else axes.categories.get(k))
    except InputError as error:
        if levels.dtype.kind in "iuf" or all(str(label).isdecimal() for label in labels):
            raise InputError(
                f"{name!r} holds times packed into numbers, such as {listed(levels[-1:])}, whose "
                "differences are not lags. Write them as 2020-03-31 14:30, 2020-03, 2020Q1 or "
                "2020-W13, or as the time since the first of them."
            ) from None
        if numbers is not None:
            return numbers, "step"
        if axes.container == "xarray" and labels.dtype.kind == "U":
            return np.arange(len(labels), dtype=float), "level"
        fault = ""
        if isinstance(error, Unreadable):
            fault = f", of which {listed(levels[error.bad][:1])} is {error.fault}"
        raise InputError(
            f"ar1 needs the order of {name!r}, whose values are text{fault}. "
            "Give that column as numbers, dates or an ordered categorical."
        ) from None
    weeks = "ISO " * (clock.unit == "week" and has_weeks(levels))
    return clock.read(levels), weeks + (clock.unit or "unit")


def _counted(labels: Any) -> Array | None:
    """The numbers in labels such as 2h, 4h, 24h, which differ in one whole number only."""
    found = [re.fullmatch(r"([^0-9.-]*)([0-9]{1,15})([^0-9]*)", str(label)) for label in labels]
    matches = [match for match in found if match]
    if len(matches) < len(labels) or len({match.group(1, 3) for match in matches}) > 1:
        return None
    return np.array([float(match[2]) for match in matches])


def version1_lags(labels: Array) -> Lags:
    """The lags of a fit saved in format 1, which holds only the labels. Never change these."""
    if labels.dtype.kind in "fiu":
        return Lags(labels.astype(float) - float(labels.min()), "unit")
    if labels.dtype.kind not in "Mm":
        numbers = _counted(labels)
        if numbers is None:
            return Lags(np.arange(len(labels), dtype=float), "level")
        return Lags(numbers - numbers.min(), "step")
    for shift in (0, 1) if labels.dtype.kind == "M" else ():  # one day of each month, or the last
        days = (labels + np.timedelta64(shift, "D")).astype("M8[D]")
        months = days.astype("M8[M]")
        if np.ptp(days - months) == np.timedelta64(0, "D") and len({*months}) == len(days):
            labels = months
            break
    ticks = (labels - labels.min()).astype(np.int64)
    common, tick = max(int(np.gcd.reduce(ticks)), 1), np.datetime_data(labels.dtype)[0]
    unit = f"{common} month{'s' * (common > 1)}" if tick == "M" else str(pd.Timedelta(common, tick))
    return Lags((ticks // common).astype(float), unit.removesuffix(" 00:00:00"))
