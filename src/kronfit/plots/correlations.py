"""The correlations between the levels of a term, such as species, as a heat map."""

import numpy as np
from matplotlib.figure import Figure

from kronfit.plots.canvas import BLANK, label_ticks, panels, short, title
from kronfit.plots.layout import NothingToDraw, part_note
from kronfit.plots.scales import about_zero
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.result import Result

MOST_WRITTEN = 10  # with more levels, the cells have no room for their numbers


def correlated_axis(fit: Fit, k: int) -> int | None:
    """The position of the term's first axis whose labelled levels have estimated correlations."""
    own = fit.model.grids[k].dimensions
    return next((d.source for d in own if d.factor.kernel.domain == "labels" and d.slots), None)


def correlations(
    figure: Figure, fit: Result, *, term: str | int | None = None, part: str | None = None
) -> None:
    model = fit.named_part(part)
    tried = range(len(model.terms)) if term is None else [model.term_number(term)]
    k, j = next(((k, j) for k in tried if (j := correlated_axis(model, k)) is not None), (0, None))
    if j is None:
        raise NothingToDraw(
            "There are no correlations between labelled levels to draw, as unstructured(), "
            "factors(), cs() and (1 + x | g) have."
        )
    axis = model.design.terms[k].axes[j]
    count, (first, second) = len(axis.labels), np.triu_indices(len(axis.labels), 1)
    matrix = np.full((count, count), np.nan)
    matrix[first, second] = matrix[second, first] = model.correlations(k)["estimate"][: len(first)]
    side = float(np.clip(0.2 * count + 2.4, 3.2, 8.5))
    (panel,) = panels(figure, 1, 1, (side + 0.4, side))
    colours = about_zero(np.ones(1))
    panel.imshow(matrix, **colours.style)
    panel.set_facecolor(BLANK)
    for (row, column), value in np.ndenumerate(matrix if count <= MOST_WRITTEN else matrix[:0]):
        if row != column:
            ink = "white" if abs(value) > 0.6 else "black"
            panel.text(column, row, f"{value:.2f}", ha="center", va="center", c=ink, size=8)
    for ticks in (panel.xaxis, panel.yaxis):
        label_ticks(ticks, axis.labels, 50)
    panel.set_xlabel(short(axis.name), fontsize=9)
    colours.explain(figure, panel, "correlation")
    title(figure, model.terms[k] + part_note(model))
