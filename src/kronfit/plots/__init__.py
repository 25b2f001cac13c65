"""Figures and the HTML report. They need the extra `plot`, which is loaded on first use."""

from typing import TYPE_CHECKING, Any

from kronfit.errors import MissingExtraError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["plot", "report"]


def plot(fit: Any, kind: str | None = None, **options: Any) -> "Figure":
    """Draw a fit in a new pyplot figure.

    A GLMM has the kinds "field" (the default), "effect", "total", "map", "series", "correlations",
    "residuals" and "variogram". An MLE has "factors" (the default) and "thresholds", which also
    takes the result of `kronfit.plan`.
    """
    _require_matplotlib("Plotting")
    from matplotlib import pyplot

    from kronfit.plots.kinds import draw

    figure = pyplot.figure()
    try:
        draw(figure, fit, kind, **options)
    except BaseException:
        pyplot.close(figure)
        raise
    return figure


def detached(fit: Any, kind: str | None = None, **options: Any) -> "Figure":
    """The same figure outside pyplot, which so needs no display and no closing."""
    _require_matplotlib("Plotting")
    from matplotlib.figure import Figure

    from kronfit.plots.kinds import draw

    figure = Figure()
    draw(figure, fit, kind, **options)
    return figure


def report(
    fit: Any,
    *,
    new: Any = None,
    weights: str | float | None = None,
    areas: Any = None,
    names: Any = None,
    label: str | None = None,
) -> str:
    """One HTML page for a fit of either kind, with its figures inside and no scripts or links.

    For a GLMM, a grid `new` adds maps and the total through time, with `weights` for its cells.
    `areas` are polygons to draw on, and `names` is a table of the stations' names. `label` is the
    column of either that holds the labels.
    """
    _require_matplotlib("The report")
    from kronfit.plots.page import Extras, page

    return page(fit, Extras(new, weights, areas, names, label))


def _require_matplotlib(purpose: str) -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise MissingExtraError.naming("plot", purpose) from error
