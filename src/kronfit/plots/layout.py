"""Which axis of a random term is time and which is space, for drawing it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.plots.canvas import label_ticks
from kronfit.spacetime.formula.axes import Axis, Coordinates, Times
from kronfit.spacetime.results.fit import Fit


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
    def of(cls, fit: Fit, term: str | int | None = None) -> "Layout":
        """For this term, or else the one that says most about space and time."""
        if term is None:
            if not fit.terms:
                raise NothingToDraw("This model has no random term to draw.")
            return max((cls.of(fit, k) for k in range(len(fit.terms))), key=cls._interest)
        k = fit.term_number(term)
        axes = dict(enumerate(fit.design.terms[k].axes))
        lines = [j for j, axis in axes.items() if _is_line(axis)]
        time = max(lines, key=lambda j: _timelike(axes[j]), default=None)
        rest = [j for j in axes if time is None or axes[j].columns != axes[time].columns]
        sizes = [len(points) for points in fit.rows.terms[k].points]
        space = max(rest, key=lambda j: (_spacelike(axes[j]), sizes[j]), default=None)
        return cls(fit, k, time, space, tuple(j for j in rest if j != space))

    def _interest(self) -> tuple[int, bool, bool]:
        plain = not self.fit.design.terms[self.k].slopes
        return (self.time is not None) + (self.space is not None), self.time is not None, plain

    @property
    def title(self) -> str:
        return self.fit.terms[self.k] + (f", {self.fit.part} part" if self.fit.part else "")

    def axis(self, j: int) -> Axis:
        return self.fit.design.terms[self.k].axes[j]

    def points(self, j: int) -> Array:
        return self.fit.rows.terms[self.k].points[j]

    def index(self, j: int) -> Array:
        return self.fit.rows.terms[self.k].index[j]

    @property
    def is_map(self) -> bool:
        if self.space is None:
            return False
        axis = self.axis(self.space)
        return isinstance(axis, Coordinates) and len(axis.columns) == len(axis.call.args) == 2

    def sites(self) -> pd.DataFrame:
        """For a map, each site's two columns: across, then up."""
        assert self.space is not None
        axis = self.axis(self.space)
        first = np.zeros(len(self.points(self.space)), dtype=int)
        first[self.index(self.space)] = self.fit.rows.kept
        order = getattr(axis, "degrees", None) or (0, 1)
        sites = self.fit.design.frame.iloc[first][[axis.columns[j] for j in order]].astype(float)
        across = sites.iloc[:, 0].to_numpy()
        if axis.geographic and np.ptp(across % 360) < np.ptp(across) - 1e-6:
            sites.iloc[:, 0] = across % 360  # keep the two sides of the date line together
        return sites

    def shape_map(self, panel: Any, sites: pd.DataFrame) -> None:
        """Give both directions of a map the same scale."""
        assert self.space is not None
        latitude = np.radians(sites.iloc[:, 1].mean()) if self.axis(self.space).geographic else 0.0
        panel.set_aspect(1 / max(np.cos(latitude), 0.1))
        panel.locator_params(nbins=4)

    def mark_time(self, panel: Any, labels: Any = None, at: Array | None = None) -> None:
        """Label the time axis in the user's own values."""
        assert self.time is not None
        axis = self.axis(self.time)
        if isinstance(axis, Times):
            own = axis.labels, self.points(self.time)[:, 0]
            labels, at = own if labels is None else (labels, at)
            label_ticks(panel.xaxis, labels, 5, at)
        else:
            whole = not (self.points(self.time) % 1).any()
            panel.locator_params(axis="x", integer=whole, nbins=6)
            panel.ticklabel_format(axis="x", useOffset=False)


def _is_line(axis: Axis) -> bool:
    return isinstance(axis, Coordinates | Times) and len(axis.call.args) == len(axis.columns) == 1


def _timelike(axis: Axis) -> int:
    return (axis.kernel.domain == "time") + isinstance(axis, Times)


def _spacelike(axis: Axis) -> bool:
    return axis.kernel.domain in ("coordinates", "areas")
