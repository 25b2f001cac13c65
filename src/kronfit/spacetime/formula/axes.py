"""The axes of a random term: how the columns that a kernel names become its points."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.calendars import UNITS
from kronfit.data.dates import WEEKS
from kronfit.data.labels import find_labels, lookalikes
from kronfit.data.table import DataNote
from kronfit.data.times import (
    check_not_packed,
    has_weeks,
    in_steps,
    is_workable,
    learn_clock,
    usual_gap,
)
from kronfit.errors import InputError
from kronfit.kernels import Kernel
from kronfit.spacetime.formula.expansion import names_in
from kronfit.spacetime.formula.expressions import Evaluator
from kronfit.spacetime.formula.syntax import Node
from kronfit.text import listed

EARTH_RADIUS = 6371.0088  # the mean radius, in km
FAR = 10  # new sites this many times the fitted extent away are in other units

_LONGITUDE = {"lon", "long", "lng", "longitude", "lons", "longitudes", "londd", "longdd", "xlong"}
_LATITUDE = {"lat", "latitude", "lats", "latitudes", "latdd", "xlat"}
_USUAL_UNITS = {7: "day", 12: "month", 24: "hour", 52: "week", 365: "day", 366: "day"}


class Axis(ABC):
    """One factor of a term. `labels` names the points of the fitted rows, in their order."""

    unit: str | None = None
    geographic = False
    _steps: tuple[float, float] | None = None
    _bound: Kernel | None = None

    def __init__(self, call: Node, kernel: Kernel, evaluator: Evaluator) -> None:
        self.call = call
        self.kernel = kernel
        self.name = ", ".join(a.value if a.kind == "name" else a.text for a in call.args)
        self.columns = tuple(name for name in names_in(call.args) if name in evaluator.table)

    @property
    @abstractmethod
    def labels(self) -> pd.Index: ...

    @abstractmethod
    def locate(self, evaluator: Evaluator) -> tuple[Array, Array]:
        """The distinct points of some rows in ascending order, and each row's point."""

    def note(self) -> str | None:
        return None

    def unpenalised(self, points: Array) -> Mapping[str, Array]:
        """The kernel's columns for the fixed effects. The first points must be the fitted ones."""
        self._bound = self._bound or self.kernel.bind(points)
        return self._bound.unpenalised(points)

    def _lagged(self, times: Array, evaluator: Evaluator) -> Array:
        """The times, counted in steps if their own unit is too large or too small for rho."""
        kernel = self.kernel
        free = kernel.domain == "time" and "rho" in kernel.bounds and "rho" not in kernel.fixed
        if free and not evaluator.table.new and evaluator.learnt.version > 1:
            gap = usual_gap(times)
            if not is_workable(gap):
                self._steps, self._own_unit, self.unit = (times.min(), gap), self.unit, "step"
        return times if self._steps is None else in_steps(times, *self._steps)

    def _lag_note(self) -> str:
        if self._steps is not None:
            unit = f" {self._own_unit}s" if self._own_unit else ""
            return f"Lags in {self.name} are counted in steps of {self._steps[1]:g}{unit}."
        what = "Lags" if self.kernel.domain == "time" or self.unit else "Distances"
        return f"{what} in {self.name} are counted in {self.unit or 'its own unit'}s."


class Coordinates(Axis):
    """Numbers in one or more columns. Longitude and latitude become points in space, in km."""

    _values: Array

    def __init__(self, call: Node, kernel: Kernel, evaluator: Evaluator, geographic: Any) -> None:
        super().__init__(call, kernel, evaluator)
        self.degrees = _find_degrees(call, geographic)
        if self.degrees:
            self.geographic, self.unit = True, "km"

    @cached_property
    def labels(self) -> pd.Index:
        if self._values.shape[1] > 1:
            names = [a.value if a.kind == "name" else a.text for a in self.call.args]
            return pd.MultiIndex.from_arrays(self._values.T, names=names)
        values = self._values[:, 0]
        whole = not (values % 1).any() and np.abs(values).max() < 2**53
        return pd.Index(values.astype(np.int64) if whole else values, name=self.name)

    def locate(self, evaluator: Evaluator) -> tuple[Array, Array]:
        columns = [evaluator.column(arg) for arg in self.call.args]
        values, index = distinct_rows(columns)
        points = values
        if self.degrees:
            for j, limit in zip(self.degrees, (360, 90), strict=True):
                if (outside := np.abs(values[:, j]) > limit).any():
                    raise InputError(
                        f"{self.call.args[j].text} is read as degrees, but is beyond {limit} in "
                        f"{evaluator.table.name_rows(outside[index])}. Correct it, or for plane "
                        f"coordinates write {self.call.value}({self.name}, geographic=False)."
                    )
            points = _on_sphere(*values.T[list(self.degrees)])
        elif self.kernel.domain == "time":
            if evaluator.is_column(self.call.args[0]) and evaluator.learnt.version > 1:
                fitted = self._values[:, 0] if evaluator.table.new else values[:0, 0]
                check_not_packed(np.union1d(values, fitted), self.name)
            points = self._lagged(values, evaluator)
        points, first, index = ascending(points, index)
        if not evaluator.table.new:
            self._values, self._box = values[first], (points.min(axis=0), points.max(axis=0))
        elif len(columns) > 1:
            self._check_near(points, index, columns)
        return points, index

    def _check_near(self, points: Array, index: Array, columns: list[Array]) -> None:
        """Sites in other units would all be predicted as if nothing were known of the field."""
        extent = np.hypot.reduce(self._box[1] - self._box[0])
        beyond = np.hypot.reduce(points - np.clip(points, *self._box), axis=1)
        if extent > 0 and 2 * (beyond > FAR * extent)[index].sum() > len(index):
            spans = (
                f"{arg.text} runs from {new.min():.6g} to {new.max():.6g}, and in the fit from "
                f"{old.min():.6g} to {old.max():.6g}"
                for arg, new, old in zip(self.call.args, columns, self._values.T, strict=True)
            )
            raise InputError(
                f"Most new sites lie more than {FAR} times the width of the fitted region away "
                f"from it: {'; '.join(spans)}. Check their units, their projection and their order."
            )

    def note(self) -> str | None:
        names = [arg.text for arg in self.call.args]
        if self.degrees:
            lon, lat = (names[j] for j in self.degrees)
            return f"{lon} and {lat} are longitude and latitude; distances are chordal, in km."
        if len(names) == 1:
            return self._lag_note()
        both = listed(names, quotes=False, last=" and ")
        note = f"{both} are plane coordinates, in their own units."
        size = np.sort(np.abs(self._values).max(axis=0))
        if len(names) == 2 and size[0] <= 90 and size[1] <= 360:
            note += " If they are degrees, put longitude first and add geographic=True."
        return note


class Times(Axis):
    """Dates or ordered labels in one column."""

    _labels: pd.Index

    def __init__(
        self, call: Node, kernel: Kernel, evaluator: Evaluator, unit: Any, weeks: Any
    ) -> None:
        super().__init__(call, kernel, evaluator)
        table, column, is_time = evaluator.table, self.columns[0], kernel.domain == "time"
        dtype, levels = table.dtype(column), table.labels(column).levels
        with table.reading(column):
            self.clock = learn_clock(
                levels,
                column,
                unit=unit,
                weeks=weeks,
                categories=dtype.categories if getattr(dtype, "ordered", False) else None,
                numbered=is_time,
                packed=evaluator.learnt.version > 1,
            )
        self.weeks = (weeks or "iso") if has_weeks(levels) else None
        self.unit = self.clock.unit
        period = getattr(kernel, "period", None)
        usual = period and unit is None and _USUAL_UNITS.get(int(period))
        if usual and self.unit in UNITS and self.unit != usual:
            raise InputError(
                f"{call.text}: the period looks like a number of {usual}s, but {self.name} is "
                f'counted in {self.unit}s. Add unit="{usual}" or unit="{self.unit}".'
            )

    @property
    def labels(self) -> pd.Index:
        return self._labels

    def locate(self, evaluator: Evaluator) -> tuple[Array, Array]:
        table, column = evaluator.table, self.columns[0]
        labels = table.labels(column)
        with table.reading(column):
            times = self.clock.read(labels.levels) if len(table) else np.empty(0)
        if not (good := np.isfinite(times)).all():
            like = f", such as {listed(self._labels[:1])}" if table.new else ""
            table.refuse_labels(column, ~good, f"not a time on the scale of the others{like}")
        points, first, index = ascending(self._lagged(times, evaluator)[:, None], labels.codes)
        if not table.new:
            self._labels = labels.levels[first].rename(self.name)
        return points, index

    def note(self) -> str | None:
        if self.weeks is None:
            return self._lag_note()
        other = ' For the CDC\'s, add weeks="cdc".' * (self.weeks == "iso")
        return f"{self._lag_note()} Its labels are {WEEKS[self.weeks]}.{other}"


class Levels(Axis):
    """Labels, coded 0, 1, ... Those of a graph or a matrix are all points, with data or not."""

    def __init__(
        self,
        call: Node,
        kernel: Kernel,
        evaluator: Evaluator,
        given: pd.Index | None = None,
        source: str = "",
    ) -> None:
        super().__init__(call, kernel, evaluator)
        self.source = source
        self._labels = evaluator.labels(call.args[0]).levels if given is None else given
        self._idle = self._labels[:0]

    @cached_property
    def labels(self) -> pd.Index:
        return self._labels.rename(self.name)

    def locate(self, evaluator: Evaluator) -> tuple[Array, Array]:
        labels = evaluator.labels(self.call.args[0])
        count = len(self._labels)
        if not (evaluator.table.new or self.source):
            return np.arange(count, dtype=float)[:, None], labels.codes
        codes = find_labels(labels.levels, self._labels)
        if (unseen := codes < 0).any():
            if not self.kernel.exchangeable:
                rows = evaluator.table.name_rows(unseen[labels.codes])
                raise self._unknown(labels.levels[unseen], rows)
            codes[unseen] = count + np.arange(unseen.sum())
            warnings.warn(
                f"{unseen[labels.codes].sum():,} of {len(labels.codes):,} rows are in groups of "
                f"{self.name} that the fit has not seen: {listed(labels.levels[unseen], 5)}. "
                "They are predicted as new groups.",
                DataNote,
                stacklevel=1,
            )
        if self.source:
            if not evaluator.table.new:
                self._check_spelling(codes)
            return np.arange(count, dtype=float)[:, None], codes[labels.codes]
        points, _, index = ascending(codes[:, None].astype(float), labels.codes)
        return points, index

    def note(self) -> str | None:
        if self.kernel.domain != "areas" or self._idle.empty:
            return None
        count = f"{len(self._idle):,} of the {len(self._labels):,} areas in {self.source}"
        return f"There are no data for {count}: {listed(self._idle)}."

    def _check_spelling(self, used: Array) -> None:
        """A second spelling of an area would silently be another area, with no data."""
        idle = np.bincount(used, minlength=len(self._labels)) == 0
        self._idle = self._labels[idle]
        if idle.any() and ((alike := lookalikes(self._labels)) & idle).any():
            raise InputError(
                f"Some labels in {self.source} differ only in case, spaces or leading zeros: "
                f"{listed(self._labels[alike])}. Spell each one way."
            )

    def _unknown(self, labels: pd.Index, rows: str) -> InputError:
        advice = {
            "areas": "Check the spelling. To add an area with no neighbours, pair it with itself.",
            "matrix": "Check the spelling, or add a row and a column to the matrix.",
        }.get(self.kernel.domain, f"{self.call.value} has no covariance for a new level.")
        return InputError(
            f"{self.name} has labels that are not in {self.source or 'the fitted data'}: "
            f"{listed(labels, 20)}, in {rows}. {advice}"
        )


def _find_degrees(call: Node, geographic: Any) -> tuple[int, int] | None:
    """The positions of longitude and latitude among the arguments, if they are geographic."""
    if geographic not in (None, True, False):
        raise InputError(f"{call.text}: geographic= must be True or False.")
    words = [_words(arg.value) if arg.kind == "name" else set() for arg in call.args]
    lon = [j for j, found in enumerate(words) if found & _LONGITUDE and not found & _LATITUDE]
    lat = [j for j, found in enumerate(words) if found & _LATITUDE and not found & _LONGITUDE]
    projected = any(found & {"km", "m", "utm", "scaled", "std"} for found in words)
    if not (bool(lon and lat and not projected) if geographic is None else geographic):
        return None
    if len(call.args) != 2:
        raise InputError(
            f"{call.text}: geographic coordinates are exactly two columns, longitude and "
            "latitude. Put any other in a factor of its own, or pass geographic=False."
        )
    return (1, 0) if lat == [0] or lon == [1] else (0, 1)


def _words(name: str) -> set[str]:
    """The words of names such as decimalLongitude, LAT_DD and "Longitude (deg)"."""
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _on_sphere(lon: Array, lat: Array) -> Array:
    lon, lat = np.radians((lon + 180) % 360 - 180), np.radians(lat)
    ring = EARTH_RADIUS * np.cos(lat)
    return np.column_stack([ring * np.cos(lon), ring * np.sin(lon), EARTH_RADIUS * np.sin(lat)])


def distinct_rows(columns: Sequence[Array]) -> tuple[Array, Array]:
    """The distinct rows, in no order, and each row's number. Hashing avoids sorting all rows."""
    index, values = pd.factorize(columns[0])
    rows = values[:, None]
    for column in columns[1:]:
        codes, values = pd.factorize(column)
        index *= len(values)
        index += codes
        index, pairs = pd.factorize(index)
        earlier, last = np.divmod(pairs, max(len(values), 1))
        rows = np.column_stack([rows[earlier], values[last]])
    return rows, index


def ascending(points: Array, index: Array) -> tuple[Array, Array, Array]:
    """Sort points and merge equal ones. Gives them, where each was, and the index renumbered."""
    order = np.lexsort(points.T[::-1])
    fresh = np.ones(len(points), dtype=bool)
    fresh[1:] = (points[order[1:]] != points[order[:-1]]).any(axis=1)
    rank = np.empty(len(points), dtype=np.intp)
    rank[order] = np.cumsum(fresh) - 1
    return points[order[fresh]], order[fresh], rank[index]
