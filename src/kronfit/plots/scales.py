"""A colour scale for each kind of quantity. One scale serves all the panels of a figure."""

from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from kronfit.arrays import Array
from kronfit.plots.canvas import DIVERGING, colour_bar

SEQUENTIAL = "viridis"
SKEWED = 20.0  # positive values that span this factor are coloured by their logarithms
DEEPEST = 1e3  # and by at most this factor, so that empty places do not take up the scale
CHANCES = (0, 0.05, 0.2, 0.8, 0.95, 1)
RATIOS = ((1.02, 1.05), (1.05, 1.1), (1.1, 1.25), (1.25, 1.5), (1.5, 2), (2, 4), (3, 10), (10, 100))


class Colours(NamedTuple):
    cmap: Any
    norm: Normalize
    ticks: Any = None
    extend: Literal["neither", "min", "max", "both"] = "neither"

    @property
    def style(self) -> dict[str, Any]:
        return {"cmap": self.cmap, "norm": self.norm}

    def explain(self, figure: Figure, beside: Any, label: str) -> None:
        mapping = ScalarMappable(**self.style)
        colour_bar(figure, beside, mapping, label, ticks=self.ticks, extend=self.extend)


def about_zero(values: Array) -> Colours:
    top = float(np.abs(_finite(values)).max()) or 1.0
    return Colours(DIVERGING, Normalize(-top, top))


def from_zero(values: Array) -> Colours:
    return Colours(SEQUENTIAL, Normalize(0, float(_finite(values).max()) or 1.0))


def amounts(values: Array, may_be_logged: bool) -> Colours:
    values = _finite(values)
    low, high = np.quantile(values, [0.02, 0.995])
    if not (may_be_logged and values.min() >= 0 and high > SKEWED * low):
        return Colours(SEQUENTIAL, Normalize(values.min(), values.max()))
    low = max(low, high / DEEPEST)
    ticks = LogLocator(subs=(1,) if high > 300 * low else (1, 3)).tick_values(low, high)
    # Unless it is clipped, zero has no logarithm and is left blank.
    norm = LogNorm(low, high, clip=True)
    return Colours(SEQUENTIAL, norm, [tick for tick in ticks if low <= tick <= high], "both")


def ratios(values: Array, centre: float) -> Colours:
    """Half and twice the `centre` are equally far from white."""
    sizes = np.abs(np.log(np.maximum(_finite(values) / centre, 1e-300)))
    top = float(np.exp(np.clip(np.quantile(sizes, 0.995), np.log(1.05), np.log(100))))
    inner, outer = next(pair for pair in reversed(RATIOS) if pair[1] <= top * (1 + 1e-9))
    ticks = centre * np.array([1 / outer, 1 / inner, 1, inner, outer])
    norm = LogNorm(centre / top, centre * top, clip=True)
    rounded = [float(f"{tick:.{3 if top < 1.5 else 2}g}") for tick in ticks]
    return Colours(DIVERGING, norm, rounded, "both" if sizes.max() > np.log(top) else "neither")


def chances() -> Colours:
    """In classes, since 0.8 and 0.95 are the usual grounds for calling an area high."""
    cmap = colormaps[DIVERGING].resampled(len(CHANCES) + 1)
    classes = ListedColormap(cmap(np.arange(1, len(CHANCES))))
    return Colours(classes, BoundaryNorm(CHANCES, classes.N, clip=True), CHANCES)


def _finite(values: Array) -> Array:
    finite = values[np.isfinite(values)]
    return finite if len(finite) else np.ones(1)
