"""Cross-validation: refit without some rows, and score the forecasts of those rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arguments import number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import ConvergenceError, InputError
from kronfit.parallel import seeded_map
from kronfit.spacetime.assessment.folds import Folds, make_folds
from kronfit.spacetime.assessment.scores import Forecast, score_rows
from kronfit.spacetime.estimation.parameters import NotEstimableError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.results.fit import Fit, Result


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


def require_fit(fit: Any, caller: str) -> Sequence[Fit]:
    """The parts of a result of `kronfit.glmm`."""
    if not isinstance(fit, Result):
        raise InputError(f"{caller} takes a fit from kronfit.glmm, not a {type(fit).__name__}.")
    return fit._parts


def observed(parts: Sequence[Fit]) -> Array:
    """The response at every fitted row, put together again if the model is a hurdle."""
    y = parts[0].model.response.y.copy()
    for amounts in parts[1:]:
        y[y > 0] = amounts.model.response.y
    return y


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
    parts, level = require_fit(fit, "cross_validate"), number("level", level, 0.0, 1.0)
    every, index = fit._rows(None)
    # Of a hurdle's parts, the last is the one sure to know the positions in the user's data.
    k = max(range(len(parts)), key=lambda k: (bool(parts[k].terms), k))
    placed = replace(every[k], kept=parts[k].design.kept) if k else every[0]
    generator = generator_from(rng)
    plan = make_folds(parts[k].design, placed, by, folds, axis, horizon, generator)

    rounds, y = range(len(plan.labels)), observed(parts)
    job = partial(_score_fold, parts, every, plan, level)
    scored = seeded_map(job, rounds, rng=generator, workers=workers, title="Cross-validating")
    positions = np.concatenate([np.flatnonzero(plan.code == k) for k in rounds])
    order, held = np.argsort(positions), np.sort(positions)
    columns = {"fold": pd.Index(plan.labels)[plan.code[held]].array, "observed": y[held]}
    columns |= {name: np.concatenate([s[name] for s in scored])[order] for name in scored[0]}
    rows = pd.DataFrame(columns | {"weight": parts[0].model.weights[held]}, index[held])
    return Validation(by if isinstance(by, str) else "given folds", level, rows, **_means(rows))


def _score_fold(
    parts: Sequence[Fit],
    every: Sequence[Rows],
    plan: Folds,
    level: float,
    k: int,
    rng: np.random.Generator,
) -> dict[str, Array]:
    y, training, held = observed(parts), plan.training(k), np.flatnonzero(plan.code == k)
    context = f"In the fit without fold {plan.labels[k]}:"
    forecasts, trials = [], every[0].trials
    estimate = np.ones(len(held)) if trials is None else trials[held]
    for part, rows, used in zip(parts, every, (training, training[y > 0]), strict=False):
        try:
            if not used.any():
                raise NotEstimableError("No rows are left.")
            refit = part.refit(part.rows.take(np.flatnonzero(used)))
        except ConvergenceError as error:
            raise ConvergenceError(f"{context} {error}", error.state) from error
        except NotEstimableError as error:
            raise NotEstimableError(
                f"{context} {error} (If a fixed effect has a level that only this fold holds, make "
                "it a random term, or use other folds.)"
            ) from error
        new = rows.take(held)
        eta = refit.latent.moments(new)
        estimate = estimate * refit.family.expected(eta.mean, eta.latent, refit.family_values)
        forecasts.append(
            Forecast(refit.family, refit.family_values, eta.mean, eta.variance, new.trials)
        )
    return {"estimate": estimate} | score_rows(forecasts, y[held], level, rng)
