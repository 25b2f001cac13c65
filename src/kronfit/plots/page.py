"""What the report says about a fit."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from kronfit.errors import InputError, TooLargeError
from kronfit.matrix.results.estimate import Estimate
from kronfit.plots.areas import NoMatch
from kronfit.plots.correlations import correlated_axis
from kronfit.plots.kinds import draw, kinds_for, warning_once
from kronfit.plots.layout import Layout, NothingToDraw
from kronfit.plots.markup import Markup, document, picture, table, tag
from kronfit.plots.rows import read_rows, usual_rate
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.original import Transformation
from kronfit.spacetime.results.result import Result
from kronfit.spacetime.results.summary import how_fitted
from kronfit.text import label_text, option

LONGEST_TABLE = 40  # a longer one is folded away
MOST_PAIRS = 3  # more correlations than this are drawn too
MOST_LEVELS = 3  # of a third axis, such as species, whose fields are drawn
_CAPTIONS = {
    "field": "The term's posterior mode on the link scale. Intervals, where drawn, are 95%.",
    "effect": "The mean response along each predictor, with the others at their medians or "
    "commonest levels, and without random effects or offsets. Ticks along the axis are the data.",
    "map": "Predictions include every random term.",
    "total": "The sum of the predictions over the grid, with its uncertainty as a whole.",
    "correlations": "The estimated correlations between the term's levels.",
    "series": "The band is for the mean, so single observations often lie outside it.",
    "residuals": "If the model holds, these residuals are independent and standard normal.",
    "variogram": "Runs of dots outside their band suggest that the covariance does not fit. The "
    "bands come from simulating the fitted model, and hold for one dot at a time.",
    "factors": "The covariance is the overall variance times the Kronecker product of the factors.",
    "thresholds": "Each panel varies one axis and keeps the others. Structured or penalised "
    "factors need fewer samples than this, and missing entries can need more.",
}


class Extras(NamedTuple):
    """What a fit does not keep: see `kronfit.plots.report`."""

    new: Any
    weights: str | float | None
    areas: Any
    names: Any
    label: str | None


def page(fit: Any, extras: Extras) -> str:
    given = [name for name, value in extras._asdict().items() if value is not None]
    if isinstance(fit, Estimate):
        if given:
            raise InputError(f"{option(given[0])} applies to the report of a GLMM only.")
        return document("Kronecker covariance", _estimate(fit))
    if not isinstance(fit, Result):
        raise InputError(f"A report needs the result of glmm() or mle(), not {type(fit).__name__}.")
    if "weights" in given and "new" not in given:
        raise InputError(f"{option('weights')} is for the total over a grid: add {option('new')}.")
    with warning_once():
        return document(f"GLMM for {fit.primary.design.response}", _glmm(fit, extras))


def _glmm(fit: Result, extras: Extras) -> Iterator[Markup]:
    predictions = list(_predictions(fit, extras))  # first, so that a fault in the extras shows soon
    for finding in fit.check().failures:
        yield tag("p", tag("strong", f"Check {finding.name}: "), finding.message, class_="warning")
    if fit.primary.part:
        yield tag("p", f"A hurdle model: log-likelihood {fit.loglik:.3f}, AIC {fit.aic:.1f}.")
        yield from (tag("p", f.message) for f in fit.check() if f.name == "calibration")
    for part in fit.each(lambda own: own):
        yield from _tables(part)
        yield from _section("h3", "Random terms", _terms(part, extras))
    yield from _section("h2", "Effects", _figure(fit, "effect"))
    yield from _section("h2", "Predictions", predictions)
    yield tag("h2", "Fitted values and residuals")
    named = {} if extras.names is None else {"names": extras.names, "label": extras.label}
    yield from _figure(fit, "series", **named)
    yield from _figure(fit, "residuals")
    yield tag("details", tag("summary", "The summary as text"), tag("pre", fit.summary()))


def _section(level: str, heading: str, content: Iterable[Markup]) -> list[Markup]:
    pieces = list(content)
    return [tag(level, heading), *pieces] if pieces else []


def _tables(fit: Fit) -> Iterator[Markup]:
    yield tag("h2", f"The {fit.part} part" if fit.part else "Model")
    yield tag("code", fit.formula)
    for name, text in fit.design.formulas.items():
        yield tag("code", f"{'logit' if name == 'zero' else 'log'}({name}) ~ {text.lstrip('~ ')}")
    error = f" (Monte Carlo error {fit.loglik_error:.2g})" if fit.loglik_error else ""
    summed = fit.model.job.summed
    facts = {
        "family": f"{fit.family.name}, {fit.family.link} link",
        "method": how_fitted(fit),
        "rows": f"{fit.n_obs:,}",
        "solver": fit.solver
        + "".join(f"; {len(k):,} knots" for k in fit.model.knots.values() if k is not None)
        + (f"; each cell given {summed.count} neighbours" if summed else ""),
        "log-likelihood": f"{fit.loglik:.3f}{error}",
        "AIC": f"{fit.aic:.1f}",
    }
    yield table(list(facts), [list(facts.values())])
    yield from (tag("p", note) for note in fit.design.notes)
    yield from _titled("Coefficients, with 95% intervals", fit.coefficients())
    if fit.family.link in ("log", "logit") and fit.design.intercept:
        kind = "Odds ratios" if fit.family.link == "logit" else "Ratios of means or rates"
        ratios = fit.coefficients(ratios=True)[["estimate", "lower", "upper"]]
        own = ratios.iloc[1 : len(fit.design.owners)]  # without the intercept and kernels' columns
        yield from _titled(f"{kind}, with 95% intervals", own)
    yield from _titled("Wald tests of the terms", fit.anova())
    yield from _titled("Parameters, with 95% intervals", fit.params, index=False)
    if fit.params["se"].isna().any() or fit.coef["se"].isna().any():
        yield tag("p", "A value that is held fixed, at a boundary or undetermined has no interval.")
    for k, label in enumerate(fit.terms):
        if correlated_axis(fit, k) is not None:
            pairs = fit.correlations(k)
            yield from _titled(f"Correlations in {label}, with 95% intervals", pairs)
            if len(pairs) > MOST_PAIRS:
                yield from _figure(fit, "correlations", term=k)
    yield tag("h3", "Checks")
    findings = [(f.name, "fine" if f.ok else "FAILS", f.message) for f in fit.check()]
    yield table(["check", "result", "detail"], findings)


def _titled(heading: str, frame: pd.DataFrame, index: bool = True) -> Iterator[Markup]:
    if not len(frame):
        return
    labels = frame.index.to_frame().map(label_text).to_numpy()[:, : frame.index.nlevels * index]
    header = [name or "" for name in frame.index.names] * index
    rows = [(*own, *row) for own, row in zip(labels, frame.itertuples(False), strict=True)]
    whole = table([*header, *frame.columns], rows)
    yield tag("h3", heading)
    folded = tag("details", tag("summary", f"{len(rows):,} rows"), whole)
    yield folded if len(rows) > LONGEST_TABLE else whole


def _terms(fit: Fit, extras: Extras) -> Iterator[Markup]:
    """Smooths are among the effects."""
    for k in (k for k, term in enumerate(fit.design.terms) if not term.smooth):
        layout = Layout.of(fit, k)
        views: list[dict[str, Any]] = [{}]
        if layout.others and None not in (layout.time, layout.space):
            axis = layout.axis(layout.others[0])
            views = [{axis.name: label} for label in axis.labels[:MOST_LEVELS]]
            if len(axis.labels) > MOST_LEVELS:
                yield tag("p", f"The first {MOST_LEVELS} of {len(axis.labels)} {axis.name}:")
        for at in views:
            yield from _field(fit, layout, at, extras)
    yield from _figure(fit, "variogram")


def _field(fit: Fit, layout: Layout, at: dict[str, Any], extras: Extras) -> list[Markup]:
    if extras.areas is not None and layout.is_labelled:
        with suppress(NoMatch):  # the term is over other groups
            drawn = {"areas": extras.areas, "label": extras.label}
            return _figure(fit, "field", term=layout.k, at=at, **drawn)
    return _figure(fit, "field", term=layout.k, at=at)


def _predictions(fit: Result, extras: Extras) -> Iterator[Markup]:
    if extras.new is None and extras.areas is None:
        return
    rows, last = read_rows(fit, extras.new), fit.named_part(None)
    linear = Transformation.of(last.design.parsed.response).linear
    offsets = set(fit.needs()) - set(fit.needs(offset=False))
    common = {"new": extras.new, "scale": None if linear else "original"}
    common["offset"] = offsets <= set(rows)
    views: list[dict[str, Any]] = [{"show": "mean"}, {"show": "se"}]
    if extras.areas is not None and usual_rate(fit) is not None:
        views = [{"show": show, "offset": False} for show in ("risk", "exceedance")]
    for view in views:
        drawn = {"areas": extras.areas, "label": extras.label}
        yield from _figure(fit, "map", True, **common | view | drawn)
    if extras.new is not None:
        yield from _figure(fit, "total", True, weights=extras.weights, **common)


def _estimate(fit: Estimate) -> Iterator[Markup]:
    yield tag("pre", fit.summary())
    for kind in kinds_for(fit):
        yield tag("h2", kind.capitalize())
        yield from _figure(fit, kind)
    variances = table(list(fit.params.columns), fit.params.itertuples(index=False))
    yield tag("details", tag("summary", "All variances, with 95% intervals"), variances)


def _figure(fit: Any, kind: str, asked: bool = False, **options: Any) -> list[Markup]:
    """If it was `asked` for, the page says why it is left out."""
    figure = Figure()
    try:
        draw(figure, fit, kind, **options)
    except (NothingToDraw, TooLargeError) as error:
        told = asked or isinstance(error, TooLargeError)
        return [tag("p", f"A {kind} plot is left out. {error}")] * told
    return [picture(figure, _CAPTIONS[kind])]
