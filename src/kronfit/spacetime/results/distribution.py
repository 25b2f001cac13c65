"""Where a population is: its centre of gravity and effective area (Thorson et al. 2016).

Both are ratios that a few dense cells can decide, so their errors come from joint draws.
"""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np
import pandas as pd
from scipy.special import ndtr

from kronfit.arrays import Array, Rng
from kronfit.errors import InputError
from kronfit.spacetime.fields.extension import summing
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.formula.groups import Grouping
from kronfit.spacetime.results.estimates import z_value
from kronfit.spacetime.results.predictor import Predictor

DRAWS = 500
#: By Markov's inequality a density is so many times its mean at most once in as many draws. The
#: normal approximation to a smooth can put it there far more often, so draws are cut off there.
HIGHEST = 1000.0


def _means(at: Predictor, amounts: Array, what: str) -> Array:
    mean = at.expected(at.moments(errors=False))[0]
    if (amounts < 0).any() or (mean < 0).any():
        raise InputError(f"{what} needs weights and predictions of zero or more.")
    return mean


def _draws(at: Predictor, mean: Array, rng: Rng) -> Iterator[Array]:
    """A column for each."""
    for part in blocks(DRAWS, len(mean) / 8):
        yield np.clip(at.draws(part.stop - part.start, None, rng), 0.0, HIGHEST * mean).T


def _table(estimate: Array, draws: Array, level: float, index: pd.Index) -> pd.DataFrame:
    tail = float(ndtr(-z_value(level)))
    lower, upper = np.quantile(draws, [tail, 1 - tail], axis=1)
    return pd.DataFrame(
        {"estimate": estimate, "se": draws.std(axis=1), "lower": lower, "upper": upper}, index
    )


def mean_table(
    at: Predictor, grouping: Grouping, columns: Mapping[str, Array], level: float, rng: Rng
) -> pd.DataFrame:
    """The estimate is the ratio of the expected totals."""
    group, index, amounts = grouping
    amounts = amounts * (1 if at.trials is None else at.trials)
    mean = _means(at, amounts, "A weighted mean")
    sums = [
        summing(group, amounts * values, len(index))
        for values in (np.ones(len(group)), *columns.values())
    ]
    parts = chain([mean[:, None]], _draws(at, mean, rng))
    totals, *moments = np.concatenate([[own @ part for own in sums] for part in parts], axis=2)
    with np.errstate(invalid="ignore"):
        ratios = dict(zip(columns, moments / totals, strict=True))
    tables = {name: _table(own[:, 0], own[:, 1:], level, index) for name, own in ratios.items()}
    return pd.concat(tables, names=["mean_of"])


def area_table(at: Predictor, grouping: Grouping, level: float, rng: Rng) -> pd.DataFrame:
    """The squared total over the sum of squared densities. The estimate is its draws' mean."""
    group, index, amounts = grouping
    sums, mean = summing(group, amounts, len(index)), _means(at, amounts, "An effective area")
    with np.errstate(invalid="ignore"):
        areas = np.hstack([(sums @ own) ** 2 / (sums @ own**2) for own in _draws(at, mean, rng)])
    return _table(areas.mean(axis=1), areas, level, index)
