"""Cross-validation: refit without some rows, and score the forecasts of those rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arguments import number
from kronfit.arrays import Array, Rng, Seed, generator_from
from kronfit.errors import ConvergenceError, InputError, NotEstimableError
from kronfit.parallel import seeded_map
from kronfit.spacetime.assessment.folds import Folds, make_folds
from kronfit.spacetime.posterior.scores import score_rows
from kronfit.spacetime.results.result import Result


@dataclass(frozen=True, repr=False, eq=False)
class Validation:
    """`rows` has each held-out row, under the data's index. The scores are means over those rows.

    `log_score` is the log predictive density, so higher is better. For `crps` and `rmse` lower is
    better, and `coverage` should be near `level`.
    """

    by: str
    level: float
    rows: pd.DataFrame
    log_score: float
    crps: float
    rmse: float
    coverage: float

    @property
    def folds(self) -> pd.DataFrame:
        """The same scores for each fold."""
        groups = self.rows.groupby("fold", observed=True)
        scores = [{"rows": len(rows)} | _means(rows) for _, rows in groups]
        return pd.DataFrame(scores, groups.size().index)

    def to_dict(self) -> dict[str, Any]:
        folds = self.folds.rename(index=str).reset_index().to_dict("records")
        return {"by": self.by, "level": self.level} | _means(self.rows) | {"folds": folds}

    def summary(self) -> str:
        return (
            f"Cross-validation by {self.by}: {len(self.rows):,} rows held out\n"
            f"log score {self.log_score:.4f} (higher is better), CRPS {self.crps:.4g}, "
            f"RMSE {self.rmse:.4g}, {100 * self.level:g}% intervals cover {self.coverage:.1%}\n\n"
            f"{self.folds.to_string(float_format='{:.4g}'.format)}"
        )

    def __repr__(self) -> str:
        return self.summary()


def _means(rows: pd.DataFrame) -> dict[str, float]:
    def mean(values: pd.Series) -> float:
        return float(np.average(values, weights=rows["weight"]))

    return {
        "log_score": mean(rows["log_score"]),
        "crps": mean(rows["crps"]),
        "rmse": mean((rows["observed"] - rows["estimate"]) ** 2) ** 0.5,
        "coverage": mean(rows["covered"]),
    }


def require_fit(fit: Any, caller: str) -> Result:
    if not isinstance(fit, Result):
        raise InputError(f"{caller} takes a fit from kronfit.glmm, not a {type(fit).__name__}.")
    return fit


def cross_validate(
    fit: Result,
    by: Any = "row",
    *,
    folds: int = 5,
    axis: str | None = None,
    horizon: int = 1,
    level: float = 0.95,
    rng: Seed = 0,
    workers: int | None = None,
) -> Validation:
    """Refit the model without each fold in turn, and score its forecasts of that fold.

    `by` is "row" or "site" for random folds of rows or of whole sites, "block" for compact regions,
    or a fold label for each row of the data. With "time", each of the last `folds` times is
    forecast from the data up to `horizon` observed times before it. `axis` names the sites or the
    times, such as "x, y", where the formula leaves a doubt.
    """
    require_fit(fit, "cross_validate")
    generator, level = generator_from(rng), number("level", level, 0.0, 1.0)
    plan = make_folds(*fit.located(), by, folds, axis, horizon, generator)
    rounds, y, job = range(len(plan.labels)), fit.observed, partial(_score_fold, fit, plan, level)
    scored = seeded_map(job, rounds, rng=generator, workers=workers, title="Cross-validating")
    positions = np.concatenate([np.flatnonzero(plan.code == k) for k in rounds])
    order, held = np.argsort(positions), np.sort(positions)
    columns = {"fold": pd.Index(plan.labels)[plan.code[held]].array, "observed": y[held]}
    columns |= {name: np.concatenate([s[name] for s in scored])[order] for name in scored[0]}
    rows = pd.DataFrame(columns | {"weight": fit.primary.model.weights[held]}, fit.data.index[held])
    return Validation(by if isinstance(by, str) else "given folds", level, rows, **_means(rows))


def _score_fold(fit: Result, plan: Folds, level: float, k: int, rng: Rng) -> dict[str, Array]:
    held, context = np.flatnonzero(plan.code == k), f"In the fit without fold {plan.labels[k]}:"
    try:
        estimate, laws = fit.forecast(plan.training(k), held)
    except ConvergenceError as error:
        raise ConvergenceError(f"{context} {error}", error.state) from error
    except NotEstimableError as error:
        raise NotEstimableError(
            f"{context} {error} (If a fixed effect has a level that only this fold holds, make "
            "it a random term, or use other folds.)"
        ) from error
    return {"estimate": estimate} | score_rows(laws, fit.observed[held], level, rng)
