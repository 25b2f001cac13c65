"""Which figures each kind of fit has."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib.figure import Figure

from kronfit.arguments import one_of
from kronfit.errors import InputError
from kronfit.matrix.plain_iteration import FlipFlop
from kronfit.matrix.results.estimate import Estimate
from kronfit.matrix.theory.plan import Plan
from kronfit.plots.canvas import keep_text_plain
from kronfit.plots.correlations import correlations
from kronfit.plots.effect import effect
from kronfit.plots.field import field
from kronfit.plots.matrix import factors, thresholds, trace
from kronfit.plots.prediction import prediction
from kronfit.plots.residuals import residuals
from kronfit.plots.series import series
from kronfit.plots.total import total
from kronfit.plots.variogram import variogram
from kronfit.spacetime.results.result import Result
from kronfit.text import option

GLMM: dict[str, Callable[..., None]] = {
    "field": field,
    "series": series,
    "effect": effect,
    "total": total,
    "map": prediction,
    "correlations": correlations,
    "residuals": residuals,
    "variogram": variogram,
}


def kinds_for(fit: Any) -> dict[str, Callable[..., None]]:
    """The drawing functions by name, with the default first."""
    if isinstance(fit, Result):
        terms = [term for own in fit.each(lambda own: own.design.terms) for term in own]
        default = (
            "field" if not all(t.smooth for t in terms) else "effect" if terms else "residuals"
        )
        return {default: GLMM[default]} | GLMM
    if isinstance(fit, Estimate):
        return {"factors": factors, "thresholds": thresholds}
    if isinstance(fit, FlipFlop):
        return {"trace": trace}
    if isinstance(fit, Plan):
        return {"thresholds": thresholds}
    raise InputError(f"Give the result of glmm() or mle(), not a {type(fit).__name__}.")


def draw(figure: Figure, fit: Any, kind: str | None, **options: Any) -> None:
    kinds = kinds_for(fit)
    kind = next(iter(kinds)) if kind is None else kind
    one_of("For this fit, the kind of plot", kind, kinds)
    known = list(inspect.signature(kinds[kind]).parameters)[2:]
    if unknown := [name for name in options if name not in known]:
        wrong, *right = (option(name).removesuffix("=") for name in (unknown[0], *known))
        raise InputError(
            f"The {kind} plot has no option {wrong}. It has: {', '.join(right) or 'none'}."
        )
    figure.set_layout_engine("constrained")
    with warning_once():
        kinds[kind](figure, fit, **options)
    keep_text_plain(figure)


@contextmanager
def warning_once() -> Iterator[None]:
    """Each panel makes its own predictions, and each would repeat the doubts about the fit."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for message, category in dict.fromkeys((str(own.message), own.category) for own in caught):
        warnings.warn(message, category, stacklevel=6)
