"""The report: one HTML page that needs no other file. All text goes through `_tag`."""

import base64
import html
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from kronfit import __version__
from kronfit.errors import InputError, TooLargeError
from kronfit.matrix.results.estimate import Estimate
from kronfit.plots.kinds import draw, kinds_for
from kronfit.plots.layout import NothingToDraw
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.result import Result
from kronfit.spacetime.results.summary import how_fitted

_DPI = 130
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; } h2 { font-size: 1.25rem; margin-top: 2.2rem; }
h2 { border-bottom: 1px solid #ccc; } h3 { font-size: 1.05rem; margin-bottom: .3rem; }
pre { font-size: .82rem; background: #f5f5f5; padding: .7rem; overflow-x: auto; }
code { display: block; background: #f5f5f5; padding: .7rem; overflow-wrap: anywhere; }
.table { overflow-x: auto; margin: .8rem 0; }
table { border-collapse: collapse; font-size: .92rem; }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #e4e4e4; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.warning { background: #fff1e6; border-left: 4px solid #d55e00; padding: .5rem .8rem; }
figure { margin: 1.5rem 0; break-inside: avoid; } img { max-width: 100%; height: auto; }
figcaption, footer { color: #555; font-size: .88rem; } footer { margin-top: 3rem; }
"""
_CAPTIONS = {
    "field": "The term's posterior mode on the link scale. Intervals, where drawn, are 95%.",
    "series": "The band is for the mean, so single observations often lie outside it.",
    "residuals": "If the model holds, these residuals are independent and standard normal.",
    "variogram": "Runs of dots outside their band suggest that the covariance does not fit. The "
    "bands come from simulating the fitted model, and hold for one dot at a time.",
    "factors": "The covariance is the overall variance times the Kronecker product of the factors.",
    "thresholds": "Each panel varies one axis and keeps the others. Structured or penalised "
    "factors need fewer samples than this, and missing entries can need more.",
}


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: str, **attributes: str) -> _Markup:
    inside = "".join(c if isinstance(c, _Markup) else html.escape(c) for c in children)
    extras = "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    return _Markup(f"<{name}{extras}>" + ("" if name == "img" else f"{inside}</{name}>"))


def page(fit: Any) -> str:
    if isinstance(fit, Estimate):
        heading, body = "Kronecker covariance", _estimate(fit)
    elif isinstance(fit, Result):
        heading, body = f"GLMM for {fit.primary.design.response}", _glmm(fit)
    else:
        raise InputError(f"A report needs the result of glmm() or mle(), not {type(fit).__name__}.")
    content = [_tag("h1", heading), *body, _tag("footer", f"Made by kronfit {__version__}.")]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<meta http-equiv="Content-Security-Policy" '
            "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">",
            _tag("title", heading),
            f"<style>{_STYLE}</style>\n</head>\n<body>",
            *content,
            "</body>\n</html>\n",
        ]
    )


def _glmm(fit: Result) -> Iterator[_Markup]:
    for finding in fit.check().failures:
        yield _tag(
            "p", _tag("strong", f"Check {finding.name}: "), finding.message, class_="warning"
        )
    if fit.primary.part:
        yield _tag("p", f"A hurdle model: log-likelihood {fit.loglik:.3f}, AIC {fit.aic:.1f}.")
        yield from (_tag("p", f.message) for f in fit.check() if f.name == "calibration")
    for section in fit.each(_part):
        yield from section
    yield _tag("h2", "Fitted values and residuals")
    yield from _figure(fit, "series")
    yield from _figure(fit, "residuals")
    yield _tag("details", _tag("summary", "The summary as text"), _tag("pre", fit.summary()))


def _part(fit: Fit) -> Iterator[_Markup]:
    yield _tag("h2", f"The {fit.part} part" if fit.part else "Model")
    yield _tag("code", fit.formula)
    error = f" (Monte Carlo error {fit.loglik_error:.2g})" if fit.loglik_error else ""
    facts = {
        "family": f"{fit.family.name}, {fit.family.link} link",
        "method": how_fitted(fit),
        "rows": f"{fit.n_obs:,}",
        "solver": fit.solver
        + "".join(f"; {len(k):,} knots" for k in fit.model.knots.values() if k is not None),
        "log-likelihood": f"{fit.loglik:.3f}{error}",
        "AIC": f"{fit.aic:.1f}",
    }
    yield _table(list(facts), [list(facts.values())])
    yield from (_tag("p", note) for note in fit.design.notes)
    yield _tag("h3", "Coefficients, with 95% intervals")
    yield _table(["", *fit.coef.columns], fit.coef.itertuples())
    if len(fit.params):
        yield _tag("h3", "Parameters, with 95% intervals")
        yield _table(list(fit.params.columns), fit.params.itertuples(index=False))
    if fit.params["se"].isna().any() or fit.coef["se"].isna().any():
        yield _tag(
            "p", "A value that is held fixed, at a boundary or undetermined has no interval."
        )
    yield _tag("h3", "Checks")
    findings = [(f.name, "fine" if f.ok else "FAILS", f.message) for f in fit.check()]
    yield _table(["check", "result", "detail"], findings)
    if fit.terms:
        yield _tag("h3", "Random terms")
    for k in range(len(fit.terms)):
        yield from _figure(fit, "field", term=k)
    yield from _figure(fit, "variogram")


def _estimate(fit: Estimate) -> Iterator[_Markup]:
    yield _tag("pre", fit.summary())
    for kind in kinds_for(fit):
        yield _tag("h2", kind.capitalize())
        yield from _figure(fit, kind)
    table = _table(list(fit.params.columns), fit.params.itertuples(index=False))
    yield _tag("details", _tag("summary", "All variances, with 95% intervals"), table)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> _Markup:
    def cell(name: str, value: Any, like: Any) -> _Markup:
        if not isinstance(like, float):
            return _tag(name, str(value))
        text = value if name == "th" else "" if math.isnan(value) else f"{value:.5g}"
        return _tag(name, text, class_="number")

    body = list(rows)
    likes = body[0] if body else header
    lines = [_tag("tr", *(cell("th", *pair) for pair in zip(header, likes, strict=True)))]
    lines += [_tag("tr", *(cell("td", value, value) for value in row)) for row in body]
    return _tag("div", _tag("table", *lines), class_="table")


def _figure(fit: Any, kind: str, **options: Any) -> Iterator[_Markup]:
    if kind not in kinds_for(fit):
        return
    figure, stream = Figure(), io.BytesIO()
    try:
        draw(figure, fit, kind, **options)
    except NothingToDraw:
        return
    except TooLargeError as error:
        yield _tag("p", f"The {kind} plot is left out. {error}")
        return
    figure.savefig(stream, format="png", dpi=_DPI, metadata={"Software": None})
    source = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
    width = f"{95 * figure.get_figwidth():.0f}"
    image = _tag("img", src=source, alt=figure.get_suptitle(), width=width)
    yield _tag("figure", image, _tag("figcaption", _CAPTIONS[kind]))
