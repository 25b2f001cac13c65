"""Which figures each kind of fit has."""

import inspect
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from kronfit.arguments import one_of
from kronfit.errors import InputError
from kronfit.matrix.plain_iteration import FlipFlop
from kronfit.matrix.results.estimate import Estimate
from kronfit.matrix.theory.plan import Plan
from kronfit.plots.canvas import keep_text_plain
from kronfit.plots.field import field
from kronfit.plots.matrix import factors, thresholds, trace
from kronfit.plots.residuals import residuals
from kronfit.plots.series import series
from kronfit.plots.variogram import variogram
from kronfit.spacetime.results.result import Result


def kinds_for(fit: Any) -> dict[str, Callable[..., None]]:
    """The drawing functions by name, with the default first."""
    if isinstance(fit, Result):
        if not fit.primary.terms:
            return {"residuals": residuals}
        return {"field": field, "series": series, "residuals": residuals, "variogram": variogram}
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
        raise InputError(
            f"The {kind} plot has no option {unknown[0]}. It has: {', '.join(known) or 'none'}."
        )
    figure.set_layout_engine("constrained")
    kinds[kind](figure, fit, **options)
    keep_text_plain(figure)
