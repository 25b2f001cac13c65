"""A table of fits by AIC, for fits whose likelihoods can be compared."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.spacetime.assessment.validate import require_fit
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.result import Result
from kronfit.spacetime.results.summary import WIDTH, filled
from kronfit.text import option


class Ranking(pd.DataFrame):
    """A table that prints within 100 columns: its figures, and then the formulas. Whatever is the
    same in every row is said once, and Monte Carlo errors only if there are any."""

    def __repr__(self) -> str:
        table = pd.DataFrame(self).drop(columns="loglik_error", errors="ignore")
        if "delta_error" in table and not table["delta_error"].any():
            table = table.drop(columns=["delta_error", "tied"])
        words = [name for name in ("family", "method", "formula") if name in table]
        same = [name for name in words if table[name].nunique() == 1]
        lines = [f"All have the {name} {table[name].iloc[0]}." for name in same]
        if differing := [name for name in words if name not in same]:
            lines += [f"{name}: {'; '.join(own)}" for name, *own in table[differing].itertuples()]
        figures = table.drop(columns=words).rename_axis(None)
        text = figures.to_string(float_format="{:.2f}".format, line_width=WIDTH)
        return "\n".join([text, *[""] * bool(lines), *map(filled, lines)])


def compare(*fits: Any, **named: Any) -> pd.DataFrame:
    """Rank fits by AIC, best first. Give them one by one, by keyword, or as a list or a dict.

    `delta_error` is the Monte Carlo standard error of `delta_aic`, which only the iterative solver
    has. `tied` marks the fits that are within two such errors of the best, and then the best too.
    `elpd` is the leave-one-out score. If some fits used expectation propagation, those for which
    the default kept Laplace's method are refitted by it, so that the likelihoods are alike.
    Estimates from `mle` have their AIC and BIC, and none of these columns.
    """
    given = fits[0] if len(fits) == 1 and isinstance(fits[0], Mapping | list | tuple) else fits
    pairs = [*(given.items() if isinstance(given, Mapping) else enumerate(given)), *named.items()]
    if len(pairs) < 2:
        raise InputError("compare needs two or more fits.")
    names, results = zip(*pairs, strict=True)
    for fit in results:
        if hasattr(fit, "comparison"):  # an estimate from `mle`, which this layer does not import
            return fit.comparison(names, results)
    results = tuple(require_fit(fit, "compare") for fit in results)
    for name, other in zip(names[1:], results[1:], strict=True):
        if reason := _obstacle(results[0], other):
            raise InputError(f"The fits {names[0]!r} and {name!r} cannot be compared: {reason}")

    if any("ep" in fit.each(_approximation) for fit in results):
        results = tuple(
            fit.transformed(partial(_by_propagation, name))
            for name, fit in zip(names, results, strict=True)
        )

    figures = "method", "n_parameters", "loglik", "loglik_error", "aic"
    records = [
        {"family": fit.family_name}
        | {figure: getattr(fit, figure) for figure in figures}
        | {"elpd": fit.loo().elpd, "elpd_se": fit.loo().se}
        | {"formula": "; ".join(dict.fromkeys(fit.each(lambda part: part.formula)))}
        for fit in results
    ]
    index = pd.Index(names, name="fit", tupleize_cols=False)
    table = pd.DataFrame(records, index).sort_values("aic", kind="stable")
    aic, error = table["aic"].to_numpy(), table["loglik_error"].to_numpy()
    gap, gap_error = aic - aic[0], np.r_[0.0, 2 * np.hypot(error[1:], error[0])]
    tied = gap < 2 * gap_error
    tied[0] = tied.any()
    order = "aic", "delta_aic", "delta_error", "tied", "formula", "family", "method"
    table = table.assign(delta_aic=gap, delta_error=gap_error, tied=tied)
    return Ranking(table[[*order, "loglik_error", "loglik", "n_parameters", "elpd", "elpd_se"]])


def _approximation(fit: Fit) -> str | None:
    return None if fit.model.exact else fit.method


def _by_propagation(name: Any, fit: Fit) -> Fit:
    if _approximation(fit) != "laplace":
        return fit
    if not fit.optimum.vetted:
        raise InputError(
            f"The fit {name!r} cannot be compared: its likelihood is by Laplace's method, and "
            f"another's by expectation propagation. Fit them all with one {option('method')}."
        )
    return fit.refit(method="ep")


def _obstacle(a: Result, b: Result) -> str | None:
    counts = a.n_obs, b.n_obs
    if counts[0] != counts[1]:
        return (
            f"they use {counts[0]:,} and {counts[1]:,} rows. If rows with empty values were left "
            "out, drop them from the data before fitting both."
        )
    if not _same_values(a.observed, b.observed):
        return (
            f"their responses, {a.primary.design.response} and {b.primary.design.response}, "
            "hold different values. To compare a model of log(y) with models of y, use "
            f"{option('family', 'lognormal')}."
        )
    if not _same_values(a.primary.model.weights, b.primary.model.weights):
        return "their rows have different weights."
    if not _same_rows(a, b):
        return "they were fitted to different rows, or give the rows different weights."
    if not np.array_equal(_atoms(a), _atoms(b)):
        return (
            f"of {a.family_name} and {b.family_name}, one gives probabilities where the other "
            "gives densities. Compare their CRPS from cross_validate."
        )
    if a.reml != b.reml:
        return "only one was fitted by REML. Refit it with reml=False."
    if a.reml and not _same_fixed_effects(a, b):
        return "under REML the fixed effects and links must be the same. Refit with reml=False."
    if _priors(a) != _priors(b):
        return "they have different priors. Refit with the same ones, or use cross_validate."
    return None


def _priors(fit: Result) -> set[str]:
    return {str(item) for own in fit.each(lambda p: p.model.options.priors) for item in own.items()}


def _same_values(a: Array, b: Array) -> bool:
    return bool(np.allclose(np.sort(a), np.sort(b), rtol=1e-9, atol=0))


def _same_rows(a: Result, b: Result) -> bool:
    """Equal values could belong to other rows, so match by the index or by the shared columns."""
    frames = [a.data, b.data]
    shared = [name for name in frames[0] if name in frames[1]]

    def hashes(frame: pd.DataFrame, fit: Result, columns: list[str]) -> Array:
        table = frame[columns].set_axis(range(len(columns)), axis=1)
        ranks = np.unique(fit.observed, return_inverse=True)[1]
        table = table.assign(y=ranks, weight=fit.primary.model.weights)
        return np.sort(pd.util.hash_pandas_object(table, index=not columns).to_numpy())

    return any(
        np.array_equal(hashes(frames[0], a, columns), hashes(frames[1], b, columns))
        for columns in ([], shared)
    )


def _atoms(fit: Result) -> Array:
    """For the sorted responses, whether the model gives each a probability and not a density."""
    at_zero = fit.primary.family.has_zeros
    return fit.named_part(None).family.discrete | ((np.sort(fit.observed) == 0) & at_zero)


def _same_fixed_effects(a: Result, b: Result) -> bool:
    """The restricted likelihood changes even when a column of the design is only rescaled."""

    def design(part: Fit) -> Array:
        X = part.rows.X[
            :, sorted(part.model.coefficients.estimated, key=part.design.columns.__getitem__)
        ]
        return np.sort(X, axis=0)

    def same(x: Array, y: Array) -> bool:
        return x.shape == y.shape and bool(np.all(np.abs(x - y) <= 1e-9 * np.abs(x).max(axis=0)))

    links = [fit.each(lambda part: part.family.link) for fit in (a, b)]
    return links[0] == links[1] and all(map(same, a.each(design), b.each(design)))
