"""A table of fits by AIC, for fits whose likelihoods can be compared."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.spacetime.assessment.validate import observed, require_fit
from kronfit.spacetime.results.fit import Fit
from kronfit.text import option

Parts = Sequence[Fit]


def compare(*fits: Any, **named: Any) -> pd.DataFrame:
    """Rank fits by AIC, best first. Give them one by one, by keyword, or as a list or a dict.

    `delta_error` is the Monte Carlo standard error of `delta_aic`, which only the iterative solver
    has. `tied` marks the fits that are within two such errors of the best, and then the best too.
    """
    given = fits[0] if len(fits) == 1 and isinstance(fits[0], Mapping | list | tuple) else fits
    pairs = [*(given.items() if isinstance(given, Mapping) else enumerate(given)), *named.items()]
    if len(pairs) < 2:
        raise InputError("compare needs two or more fits.")
    names, results = zip(*pairs, strict=True)
    parts = [require_fit(fit, "compare") for fit in results]
    for name, other in zip(names[1:], parts[1:], strict=True):
        if reason := _obstacle(parts[0], other):
            raise InputError(f"The fits {names[0]!r} and {name!r} cannot be compared: {reason}")

    figures = "n_parameters", "loglik", "loglik_error", "aic"
    records = [
        {"family": _family(own)}
        | {figure: getattr(fit, figure) for figure in figures}
        | {"formula": "; ".join(dict.fromkeys(part.formula for part in own))}
        for fit, own in zip(results, parts, strict=True)
    ]
    index = pd.Index(names, name="fit", tupleize_cols=False)
    table = pd.DataFrame(records, index).sort_values("aic", kind="stable")
    aic, error = table["aic"].to_numpy(), table["loglik_error"].to_numpy()
    gap, gap_error = aic - aic[0], np.r_[0.0, 2 * np.hypot(error[1:], error[0])]
    tied = gap < 2 * gap_error
    tied[0] = tied.any()
    # A narrow display drops the middle columns, so the ranking goes at the two ends.
    order = "aic", "delta_aic", "delta_error", "tied", "formula", "family", "loglik_error"
    table = table.assign(delta_aic=gap, delta_error=gap_error, tied=tied)
    return table[[*order, "loglik", "n_parameters"]]


def _family(parts: Parts) -> str:
    return "delta_" * (len(parts) - 1) + parts[-1].family.name


def _obstacle(a: Parts, b: Parts) -> str | None:
    counts = a[0].model.n, b[0].model.n
    if counts[0] != counts[1]:
        return (
            f"they use {counts[0]:,} and {counts[1]:,} rows. If rows with empty values were left "
            "out, drop them from the data before fitting both."
        )
    if not _same_values(observed(a), observed(b)):
        return (
            f"their responses, {a[-1].design.response} and {b[-1].design.response}, hold different "
            "values. For a model of log(y) that compares with models of y, use "
            f"{option('family', 'lognormal')}."
        )
    if not _same_values(a[0].model.weights, b[0].model.weights):
        return "their rows have different weights."
    if not _same_rows(a, b):
        return "they were fitted to different rows, or give the rows different weights."
    if not np.array_equal(_atoms(a), _atoms(b)):
        return (
            f"of {_family(a)} and {_family(b)}, one gives probabilities where the other gives "
            "densities. Compare their CRPS from cross_validate."
        )
    if a[0].reml != b[0].reml:
        return "only one was fitted by REML. Refit it with reml=False."
    if a[0].reml and not _same_fixed_effects(a, b):
        return "under REML the fixed effects and links must be the same. Refit with reml=False."
    if _priors(a) != _priors(b):
        return "they have different priors. Refit with the same ones, or use cross_validate."
    return None


def _priors(parts: Parts) -> set[str]:
    return {str(item) for part in parts for item in part.model.options.priors.items()}


def _same_values(a: Array, b: Array) -> bool:
    return bool(np.allclose(np.sort(a), np.sort(b), rtol=1e-9, atol=0))


def _same_rows(a: Parts, b: Parts) -> bool:
    """Equal values could belong to other rows, so match by the index or by the shared columns."""
    frames = [parts[0].design.frame.iloc[parts[0].rows.kept] for parts in (a, b)]
    shared = [name for name in frames[0] if name in frames[1]]

    def hashes(frame: pd.DataFrame, parts: Parts, columns: list[str]) -> Array:
        table = frame[columns].set_axis(range(len(columns)), axis=1)
        ranks = np.unique(observed(parts), return_inverse=True)[1]
        table = table.assign(y=ranks, weight=parts[0].model.weights)
        return np.sort(pd.util.hash_pandas_object(table, index=not columns).to_numpy())

    return any(
        np.array_equal(hashes(frames[0], a, columns), hashes(frames[1], b, columns))
        for columns in ([], shared)
    )


def _atoms(parts: Parts) -> Array:
    """For the sorted responses, whether the model gives each a probability and not a density."""
    y, family = np.sort(observed(parts)), parts[-1].family
    return family.discrete | ((y == 0) & (len(parts) > 1 or family.name == "tweedie"))


def _same_fixed_effects(a: Parts, b: Parts) -> bool:
    """The restricted likelihood changes even when a column of the design is only rescaled."""

    def design(part: Fit) -> Array:
        X = part.rows.X[:, sorted(part.model.estimated, key=part.design.columns.__getitem__)]
        return np.sort(X, axis=0)

    def same(x: Array, y: Array) -> bool:
        return x.shape == y.shape and bool(np.all(np.abs(x - y) <= 1e-9 * np.abs(x).max(axis=0)))

    return len(a) == len(b) and all(
        p.family.link == q.family.link and same(design(p), design(q))
        for p, q in zip(a, b, strict=True)
    )
