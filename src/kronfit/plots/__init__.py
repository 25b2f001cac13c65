"""Figures and the HTML report. They need the extra `plot`, which is loaded on first use."""

from typing import TYPE_CHECKING, Any

from kronfit.errors import MissingExtraError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["plot", "report"]


def plot(fit: Any, kind: str | None = None, **options: Any) -> "Figure":
    """Draw a fit in a new pyplot figure.

    A GLMM has the kinds "field" (the default), "series", "residuals" and "variogram". An MLE has
    "factors" (the default) and "thresholds", which also takes the result of `kronfit.plan`.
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


def report(fit: Any) -> str:
    """One HTML page for a fit of either kind, with its figures inside and no scripts or links."""
    _require_matplotlib("The report")
    from kronfit.plots.page import page

    return page(fit)


def _require_matplotlib(purpose: str) -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise MissingExtraError.naming("plot", purpose) from error
