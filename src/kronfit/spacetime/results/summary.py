"""A fit in words and tables."""

import math
import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd
from scipy.special import chdtrc

from kronfit.spacetime.estimation.estimate import ABSORBED
from kronfit.spacetime.formula.bases import Covariates
from kronfit.spacetime.results.estimates import Estimates
from kronfit.spacetime.results.findings import Checks
from kronfit.spacetime.results.wald import coefficient_table, smooth_test
from kronfit.text import listed

METHODS = {"laplace": ", Laplace approximation", "ep": ", expectation propagation (EP)"}
HEADER = ("estimate", "se", "lower", "upper", "pvalue")
WIDTH, LONGEST_NAME = 100, 38


class Text(str):
    """A string that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def how_fitted(fit: Estimates) -> str:
    model = fit.model
    method = "REML" if fit.reml else "maximum likelihood"
    method += " with priors" * bool(model.parameters.priors)
    if not model.exact:
        method += METHODS[fit.optimum.method] + ", as good here as EP" * fit.optimum.vetted
    return method


def summarise(fit: Estimates, params: pd.DataFrame, checks: Checks) -> Text:
    model, loglik, noise = fit.model, fit.optimum.loglik, fit.optimum.error
    summed = model.job.summed
    error = f" (Monte Carlo error {noise:.2g})" if noise else ""
    lines = [
        textwrap.fill(fit.formula, WIDTH, subsequent_indent="  ", break_on_hyphens=False),
        filled(f"Family {fit.family.name}, {fit.family.link} link; {how_fitted(fit)}"),
        f"{model.n:,} rows; solver {fit.solver}"
        + (f", with each cell given {summed.count} neighbours" if summed else ""),
        f"Log-likelihood {loglik:.3f}{error}; AIC {2 * (fit.n_estimated - loglik):.1f}",
    ]
    names = [*fit.design.columns, *params["parameter"], "Coefficients"]
    width, tests = min(max(map(len, names)), LONGEST_NAME) + 2, coefficient_table(fit, 0.95, False)
    lines += ["", "Coefficients".ljust(width) + "".join(f"{name:>12}" for name in HEADER)]
    lines += [
        _row(str(name), [*values, p], width, "fixed" if math.isfinite(values[0]) else "see below")
        for name, *values, _, p in tests.itertuples()
    ]
    owner = None
    for slot, (_, term, name, *values) in enumerate(params.itertuples()):
        if term != owner:
            lines += ["", filled(owner := term)]
            lines += [filled(f"  ({phrase})") for phrase in _described(fit, term)]
        why_not = "fixed" if slot in model.parameters.held else "see below"
        if (
            why_not != "fixed"
            and term in fit.terms
            and fit.design.terms[fit.terms.index(term)].smooth
        ):
            why_not = "as smooth as can be"
        if (
            why_not == "fixed"
            and name == "dispersion"
            and values[0] <= 2 * ABSORBED * model.parameters[slot].start
        ):
            why_not = "none apart from the random terms"
        lines.append(_row(name, values, width, why_not))
    notes = ["Intervals are 95%.", *fit.design.notes]
    return Text("\n".join([*lines, "", *wrapped(notes, checks)]))


def wrapped(notes: Sequence[str], checks: Checks) -> list[str]:
    """The notes, and then the findings that fail."""
    failed = [f"CHECK {finding.name}: {finding.message}" for finding in checks.failures]
    return [filled(note) for note in (*notes, *failed)]


def filled(text: str) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent="  ")


def _row(name: str, values: Sequence[float], width: int, why_not: str) -> str:
    shown = values[:1] if math.isnan(values[1]) else values
    text = f"  {name}".ljust(width)
    if len(text) > width:  # its figures go on the next line
        text = f"{filled(text)}\n{' ' * width}"
    text += "".join(f"{value:>12.{5 if j < 4 else 2}g}" for j, value in enumerate(shown))
    return text + f"  ({why_not})" * (len(shown) == 1)


def _described(fit: Estimates, label: str) -> Iterator[str]:
    if label not in fit.terms:
        for name, text in fit.design.formulas.items():
            yield f"the {'logit' if name == 'zero' else 'log'} of {name} follows {text}"
        return
    k = fit.terms.index(label)
    axes, field = fit.design.terms[k].axes, fit.model.grids[k].at(fit.theta)
    if fit.design.terms[k].smooth:
        test = smooth_test(fit, k)
        pvalue = chdtrc(test.df, test.chisq)
        yield f"{test.edf:.2f} effective degrees of freedom; pvalue {pvalue:.2g}"
        return
    own = zip(axes, fit.rows.terms[k].points, strict=True)
    sizes = " by ".join(f"{len(p):,} of {a.name}" for a, p in own if not isinstance(a, Covariates))
    for (_, parameter), name in fit.design.terms[k].ties.items():
        yield f'its {parameter} is the shared "{name}"'
    knots = fit.model.knots.get(label)
    yield sizes + (f"; approximated on {len(knots):,} knots" if knots is not None else "")
    for d, factor in zip(field.grid.dimensions, field.factors, strict=True):
        if factor.kernel.saturated:
            levels = listed(axes[d.source or 0].labels, 20, quotes=False)
            yield f"levels {levels}; sd_k is that of level k over that of the first"
        for phrase in factor.kernel.describe(factor.values):
            unit = axes[d.source or 0].unit
            yield phrase + (f" {unit}" if unit and phrase[-1].isdigit() else "")
