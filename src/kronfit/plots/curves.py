"""An estimate with its interval along an axis: a curve in a band, or points with bars."""

from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.plots.canvas import legend, palette

ENDS = ["estimate", "lower", "upper"]
MOST_BANDS = 8  # more would hide each other


def draw_curves(
    panel: Any, x: Array, values: Array, levels: pd.Series | None, *, joined: bool, dots: bool
) -> list[tuple[Any, Any]]:
    """`values` has the columns `ENDS`. There is a curve for each of the `levels`, if any.

    Gives each level with its colour.
    """
    codes, labels = (np.zeros(len(x), int), [None]) if levels is None else pd.factorize(levels)
    colours, lines = palette(len(labels)), []
    for code, colour in enumerate(colours):
        own = np.flatnonzero(codes == code)
        own = own[np.argsort(x[own], kind="stable")]
        across, (estimate, lower, upper) = x[own], values[own].T
        if not joined or len(own) == 1:
            across = across + 0.6 * ((code + 0.5) / len(labels) - 0.5) * (not joined)
            panel.vlines(across, lower, upper, color=colour, linewidth=1.2)
        elif len(labels) <= MOST_BANDS:
            alpha = 0.22 if len(labels) < 3 else 0.13
            panel.fill_between(across, lower, upper, color=colour, alpha=alpha, linewidth=0)
        style = "o" * (dots or len(own) == 1) + "-" * joined
        lines += panel.plot(across, estimate, style, color=colour, linewidth=1.4, markersize=4)
    if levels is not None:
        legend(panel, lines, labels, str(levels.name))
    return list(zip(labels, colours, strict=True))
