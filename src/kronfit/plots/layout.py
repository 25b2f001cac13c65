"""Which axis of a random term is time and which is space, for drawing it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.plots.timeline import Timeline
from kronfit.spacetime.formula.axes import Axis, Coordinates, Levels, Times
from kronfit.spacetime.formula.bases import Covariates, Smoothed
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.formula.expansion import factors_of, names_in
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.result import Result


class NothingToDraw(InputError):
    """The model lacks what this kind of figure shows. The report leaves such figures out."""


@dataclass(frozen=True)
class Layout:
    """`time`, `space` and `others` are positions among the axes of the fit's term number `k`."""

    fit: Fit
    k: int
    time: int | None
    space: int | None
    others: tuple[int, ...]

    @classmethod
    def of(cls, fit: Fit, term: str | int | None = None, held: Collection[str] = ()) -> "Layout":
        """For this term, or else the one that says most about space and time.

        Labelled axes with the names in `held` are neither time nor space.
        """
        if term is None:
            if not fit.terms:
                raise NothingToDraw("This model has no random term to draw.")
            term = max((cls.of(fit, k) for k in range(len(fit.terms))), key=cls._interest).k
        k = fit.term_number(term)
        every = dict(enumerate(fit.design.terms[k].axes))
        axes = {j: axis for j, axis in every.items() if not isinstance(axis, Covariates)}
        free = {j: a for j, a in axes.items() if not (isinstance(a, Levels) and a.name in held)}
        axes = free or axes
        spatial = any(map(_spacelike, axes.values()))
        ranks = {j: _timelike(fit.design, axis, spatial) for j, axis in axes.items()}
        time = max((j for j in axes if ranks[j]), key=ranks.__getitem__, default=None)
        rest = [j for j in every if time is None or every[j].columns != axes[time].columns]
        sizes = [len(points) for points in fit.rows.terms[k].points]
        places = [j for j in rest if j in axes]
        space = max(places, key=lambda j: (_spacelike(axes[j]), sizes[j]), default=None)
        return cls(fit, k, time, space, tuple(j for j in rest if j != space))

    def _interest(self) -> tuple[bool, int, bool, bool]:
        term, timed = self.fit.design.terms[self.k], self.time is not None
        return not term.smooth, timed + (self.space is not None), timed, not term.slopes

    @property
    def title(self) -> str:
        return self.fit.terms[self.k] + part_note(self.fit)

    def axis(self, j: int) -> Axis:
        return self.fit.design.terms[self.k].axes[j]

    def points(self, j: int) -> Array:
        return self.fit.rows.terms[self.k].points[j]

    def index(self, j: int) -> Array:
        return self.fit.rows.terms[self.k].index[j]

    @property
    def timeline(self) -> Timeline | None:
        if self.time is None:
            return None
        return Timeline.along(self.fit.design, self.axis(self.time).columns[0])

    def times(self) -> tuple[Array, Array]:
        """The fitted times in ascending order, in the unit of the term's lags, and each row's."""
        line = self.timeline
        assert self.time is not None and line is not None
        if isinstance(self.axis(self.time), Levels):
            return line.locate(self.fit.design.frame.iloc[self.fit.rows.kept])
        return self.points(self.time)[:, 0], self.index(self.time)

    @property
    def is_map(self) -> bool:
        return self.space is not None and _is_plane(self.axis(self.space))

    @property
    def is_labelled(self) -> bool:
        """Whether its places are areas or groups."""
        return self.space is not None and isinstance(self.axis(self.space), Levels)

    def sites(self) -> pd.DataFrame:
        """For a map, each site's two columns: across, then up."""
        assert self.space is not None
        first = np.zeros(len(self.points(self.space)), dtype=int)
        first[self.index(self.space)] = self.fit.rows.kept
        return self.fit.design.frame.iloc[first][_across_and_up(self.axis(self.space))]


def part_note(fit: Result) -> str:
    """For a title, which half of a hurdle model this is."""
    part = getattr(fit, "part", None)
    return f", {part} part" if part else ""


def layouts(fit: Result) -> list[Layout]:
    """Of all terms of all parts, from the one that says most about space and time."""
    found = fit.each(lambda own: [Layout.of(own, k) for k in range(len(own.terms))])
    return sorted((one for own in found for one in own), key=Layout._interest, reverse=True)


def timeline_of(fit: Result, *, any_line: bool = False) -> Timeline | None:
    """The model's time, from a random term or else from a fixed one, as in C(year).

    With `any_line`, a random term's only coordinate stands in where there is no time.
    """
    timed = [(own, line) for own in layouts(fit) if (line := own.timeline)]
    for own, line in timed:
        if Timeline.evident(line.design, line.column, own.space is not None):
            return line
    for design in fit.each(lambda own: own.design):
        for name in names_in(factors_of(design.parsed.fixed)):
            if name in design.inputs and (fixed := Timeline.evident(design, name)):
                return fixed
    lines = [line for own, line in timed if not isinstance(own.axis(own.time or 0), Smoothed)]
    return lines[0] if any_line and lines else None


def plane_of(fit: Result) -> tuple[list[str], bool] | None:
    """The model's coordinates, across and then up, and whether they are degrees."""
    axes = [own.axis(own.space or 0) for own in layouts(fit) if own.is_map]
    return (_across_and_up(axes[0]), axes[0].geographic) if axes else None


def _across_and_up(axis: Axis) -> list[str]:
    return [axis.columns[j] for j in getattr(axis, "degrees", None) or (0, 1)]


def _is_plane(axis: Axis) -> bool:
    return isinstance(axis, Coordinates) and len(axis.columns) == len(axis.call.args) == 2


def _timelike(design: Design, axis: Axis, beside_space: bool) -> int:
    """0 if the axis cannot be drawn as time. A single coordinate can, if nothing else is."""
    if not len(axis.call.args) == len(axis.columns) == 1 or axis.kernel.domain == "areas":
        return 0
    evident = Timeline.evident(design, axis.columns[0], beside_space) is not None
    if isinstance(axis, Levels):
        return 2 * evident
    return 1 + 2 * evident + (axis.kernel.domain == "time") + isinstance(axis, Times)


def _spacelike(axis: Axis) -> bool:
    return axis.kernel.domain in ("coordinates", "areas")
