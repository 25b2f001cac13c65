"""A table of estimates by AIC, for those whose likelihoods are of the same data."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import pandas as pd

from kronfit.errors import InputError
from kronfit.matrix.results.figures import figure
from kronfit.matrix.results.record import EstimateRecord


def comparison(names: Sequence[Any], fits: Sequence[Any]) -> pd.DataFrame:
    for name, fit in zip(names, fits, strict=True):
        if not isinstance(fit, EstimateRecord):
            raise InputError(f"The fit {name!r} is not from kf.mle, and others are.")
        if np.isnan(fit.aic):
            raise InputError(
                f"The fit {name!r} is penalised or robust, so it has no AIC. Compare the sums of "
                "logpdf on samples that were held out."
            )
        if reason := _obstacle(fits[0], fit):
            raise InputError(f"The fits {names[0]!r} and {name!r} cannot be compared: {reason}")
    records = [
        {"aic": fit.aic, "bic": fit.bic, "structure": ", ".join(fit.structure)}
        | {"mean": fit.mean_model, "law": "normal" if fit.df == inf else f"t({fit.df:.3g})"}
        | {"loglik": fit.loglik, "n_parameters": fit.n_parameters}
        for fit in fits
    ]
    index = pd.Index(names, name="fit", tupleize_cols=False)
    table = pd.DataFrame(records, index).sort_values("aic", kind="stable")
    table.insert(1, "delta_aic", table["aic"] - table["aic"].min())
    table.insert(3, "delta_bic", table["bic"] - table["bic"].min())
    return table


def _obstacle(a: EstimateRecord, b: EstimateRecord) -> str | None:
    if a.corrected != b.corrected:
        return "one was saved by an earlier release, with another BIC. Fit it again."
    kept = [sorted(levels.tolist() for levels in fit.kept.values()) for fit in (a, b)]
    if kept[0] != kept[1]:
        return "they differ in rank, so their densities are of different levels."
    if a.entries != b.entries:
        return f"they use {a.entries:,} and {b.entries:,} entries."
    if a.corrected and not np.allclose(figure(a, "checksum"), figure(b, "checksum"), 1e-7, 0):
        return "they were fitted to different values."
    return None
