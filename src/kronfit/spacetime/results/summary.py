"""A fit in words and tables."""

import math
import textwrap
from collections.abc import Iterator, Sequence

from kronfit.spacetime.results.check import Checks
from kronfit.spacetime.results.estimates import Estimates

HEADER = ("estimate", "se", "lower", "upper")


class Text(str):
    """A string that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def summarise(fit: Estimates, checks: Checks) -> Text:
    model, loglik, noise = fit.model, fit.optimum.loglik, fit.optimum.error
    method = "REML" if fit.reml else "maximum likelihood"
    method += " with priors" * bool(model.parameters.priors)
    method += ", Laplace approximation" * (bool(model.grids) and not fit.family.quadratic)
    error = f" (Monte Carlo error {noise:.2g})" if noise else ""
    lines = [
        fit.formula,
        f"Family {fit.family.name}, {fit.family.link} link; {method}",
        f"{model.n:,} rows; solver {fit.solver}",
        f"Log-likelihood {loglik:.3f}{error}; AIC {2 * (len(fit.optimum.x) - loglik):.1f}",
    ]
    names = [*fit.design.columns, *(p.name for p in model.parameters), "Coefficients"]
    width = max(map(len, names)) + 2
    lines += ["", "Coefficients".ljust(width) + "".join(f"{name:>12}" for name in HEADER)]
    lines += [_row(str(name), values, width, "fixed") for name, *values in fit.coef.itertuples()]
    owner = None
    for slot, (_, term, name, *values) in enumerate(fit.params.itertuples()):
        if term != owner:
            lines += ["", owner := term]
            lines += [f"  ({phrase})" for phrase in _described(fit, term)]
        lines.append(
            _row(name, values, width, "fixed" if slot in model.parameters.held else "see below")
        )
    notes = ["Intervals are 95%.", *fit.design.notes]
    notes += [f"CHECK {finding.name}: {finding.message}" for finding in checks.failures]
    wrapped = (textwrap.fill(note, 100, subsequent_indent="  ") for note in notes)
    return Text("\n".join([*lines, "", *wrapped]))


def _row(name: str, values: Sequence[float], width: int, why_not: str) -> str:
    shown = values[:1] if math.isnan(values[1]) else values
    text = f"  {name}".ljust(width) + "".join(f"{value:>12.5g}" for value in shown)
    return text + f"  ({why_not})" * (len(shown) == 1)


def _described(fit: Estimates, label: str) -> Iterator[str]:
    if label not in fit.terms:
        return
    k = fit.terms.index(label)
    axes, field = fit.design.terms[k].axes, fit.model.grids[k].at(fit.theta)
    sizes = " by ".join(
        f"{len(p):,} of {a.name}" for a, p in zip(axes, fit.rows.terms[k].points, strict=True)
    )
    knots = fit.model.knots.get(label)
    yield sizes + (f"; approximated on {len(knots):,} knots" if knots is not None else "")
    for d, factor in zip(field.grid.dimensions, field.factors, strict=True):
        for phrase in factor.kernel.describe(factor.values):
            unit = axes[d.source or 0].unit
            yield phrase + (f" {unit}" if unit and phrase[-1].isdigit() else "")
