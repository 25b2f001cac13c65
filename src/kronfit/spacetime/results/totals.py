"""Totals of the expected response over groups of rows, with their intervals.

The variance has three parts: that of the linear approximation in eta, what the link's curvature
adds to that, and the delta method's for the estimates. A total of positive amounts is taken to be
lognormal with that mean and variance (Fenton 1960).
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr

from kronfit.arrays import Array, Rng
from kronfit.errors import InputError
from kronfit.spacetime.families.base import values_at
from kronfit.spacetime.fields.extension import summing
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.formula.groups import Grouping
from kronfit.spacetime.posterior.latent import WIDEST, Moments
from kronfit.spacetime.posterior.sums import UNINFORMED, Curvature, sum_errors
from kronfit.spacetime.results.estimates import interval_table, z_value
from kronfit.spacetime.results.predictor import Predictor

#: A variance that is estimated by maximum likelihood from n values about their mean has an error s
#: in its logarithm, where s^2 = 2 / n. Student's 95% interval takes it exp(1.7 s^2) times as large.
STUDENT = 1.7
AREA_DRAWS = 400


class Variances(NamedTuple):
    linear: Array
    curved: Array
    estimates: Array


class _Cells:
    """The rows' expected responses, and the variances of any weighted sums of those."""

    def __init__(self, at: Predictor) -> None:
        self._at, self._moments = at, at.moments(errors=False)
        self.mean, self._others = at.expected(self._moments)
        self._priors = [f.latent.prior_variances(r) for f, r in zip(at.fits, at.rows, strict=True)]
        pairs = zip(self._moments, self._priors, strict=True)
        self.uninformed = sum(eta.latent - UNINFORMED * own.sum(axis=0) for eta, own in pairs) > 0

    def variances(self, group: Array, amounts: Array) -> Array:
        """`Variances`, as rows."""
        parts = zip(self._moments, self._priors, self._others, strict=True)
        return np.sum(
            [
                _variances(self._at, k, eta, prior, group, amounts * others * ~self._at.certain)
                for k, (eta, prior, others) in enumerate(parts)
            ],
            axis=0,
        )


def _amounts(at: Predictor, grouping: Grouping) -> Array:
    return grouping.amounts * (1 if at.trials is None else at.trials)


def _require_densities(amounts: Array, mean: Array, what: str) -> None:
    if (amounts < 0).any() or (mean < 0).any():
        raise InputError(f"{what} needs weights and predictions of zero or more.")


def mean_table(
    at: Predictor, grouping: Grouping, columns: Mapping[str, Array], level: float, grouped: bool
) -> pd.DataFrame:
    """Each mean is a ratio of two totals, whose error is that of one sum of departures from it."""
    (group, index, _), amounts, cells, tables = grouping, _amounts(at, grouping), _Cells(at), {}
    _require_densities(amounts, cells.mean, "A weighted mean")
    totals = np.bincount(group, amounts * cells.mean)
    shares = amounts / np.where(totals > 0, totals, np.nan)[group]
    for name, values in columns.items():
        estimate = np.bincount(group, shares * cells.mean * values)
        variances = cells.variances(group, np.nan_to_num(shares * (values - estimate[group])))
        tables[name] = interval_table(
            estimate, np.sqrt(variances.sum(0)) + 0 * estimate, level, index
        )
    table = pd.concat(tables, names=["mean_of"])
    return table if grouped else table.droplevel(-1)


def area_table(at: Predictor, grouping: Grouping, level: float, rng: Rng) -> pd.DataFrame:
    """The squared total over the sum of squared densities (Thorson et al. 2016), from joint draws,
    since a few dense cells can decide it."""
    (group, index, amounts), tail = grouping, float(ndtr(-z_value(level)))
    sums, found = summing(group, amounts, len(index)), []
    for part in blocks(AREA_DRAWS, len(group) / 8):
        draws = at.draws(part.stop - part.start, None, rng).T
        _require_densities(amounts, draws, "An effective area")
        with np.errstate(invalid="ignore"):
            found.append((sums @ draws) ** 2 / (sums @ draws**2))
    areas = np.hstack(found)
    lower, upper = np.quantile(areas, [tail, 1 - tail], axis=1)
    columns = {
        "estimate": areas.mean(axis=1),
        "se": areas.std(axis=1),
        "lower": lower,
        "upper": upper,
    }
    return pd.DataFrame(columns, index)


def total_table(at: Predictor, grouping: Grouping, level: float) -> pd.DataFrame:
    (group, index, _), amounts, cells = grouping, _amounts(at, grouping), _Cells(at)
    estimate, variances = np.bincount(group, amounts * cells.mean), cells.variances(group, amounts)
    table = interval_table(estimate, np.sqrt(variances.sum(axis=0)), level, index)
    if (amounts >= 0).all():
        _skew(table, at, Variances(*variances), np.bincount(group, amounts), z_value(level))
    table.loc[np.bincount(group, ~at.certain) == 0, ["se"]] = np.nan
    table.loc[table["se"].isna() & (estimate == 0), "upper"] = np.nan
    table.loc[table["se"].isna() & (estimate > 0), "lower"] = np.nan
    if at.fits[0].design.version == 1:
        return table
    sizes = np.abs(amounts * cells.mean)
    return table.assign(
        uninformed=np.bincount(group, sizes * cells.uninformed)
        / np.maximum(np.bincount(group, sizes), 1e-300)
    )


def _variances(
    at: Predictor, k: int, eta: Moments, prior: Array, group: Array, amounts: Array
) -> Variances:
    """What factor k of the response gives to each total's variance."""
    fit, rows, law = at.fits[k], at.rows[k], at.laws[k]
    latent, values = fit.latent, at.values[k]
    with np.errstate(over="ignore", invalid="ignore"):
        slope = law.expected_slope(eta.mean, eta.latent, values) * (at.limits[k] == 0)
    if fit.design.version == 1:  # of the first order
        linear, curved, effects, _ = sum_errors(latent, rows, group, amounts * slope)
        return Variances(linear, curved, (effects**2).sum(axis=1))

    step = 0.01 * np.sqrt(eta.latent)
    with np.errstate(all="ignore"):
        above, below = (law.expected_slope(eta.mean + h, eta.latent, values) for h in (step, -step))
        bend = np.nan_to_num((above - below) / (2 * step * slope), posinf=0.0, neginf=0.0)
    curvature = Curvature(bend, eta.latent)
    linear, curved, effects, elasticities = sum_errors(
        latent, rows, group, amounts * slope, curvature
    )
    # Parameters also move the mean through eta's variance, or directly, as zero inflation does.
    changes = {
        j: slope * bend / 2 * own for j, own in latent.variance_slopes(eta.latent, prior).items()
    }
    changes |= latent.family_changes(rows, partial(law.expected, eta.mean, eta.latent))
    for j, change in changes.items():
        effects += np.outer(np.bincount(group, amounts * change), fit.optimum.root[j])
    weights = np.abs(amounts * slope) + 1e-300
    widening = np.bincount(group, weights * latent.widening(eta.latent, prior)) / np.bincount(
        group, weights
    )
    forecast = np.exp(np.minimum(STUDENT * (elasticities**2).sum(axis=1), WIDEST))
    widening = np.maximum(widening, forecast)
    return Variances(linear * widening, curved * widening, (effects**2).sum(axis=1) * forecast)


def _skew(table: pd.DataFrame, at: Predictor, variances: Variances, size: Array, z: float) -> None:
    """Where the mean has a least value the interval is lognormal, and logit-normal given a most."""
    fit, estimate = at.fits[-1], table["estimate"].to_numpy()
    with np.errstate(all="ignore"):
        values = values_at(at.values[-1], slice(1))
        least, most = np.sort(at.laws[-1].mean(fit.family.edges, values))
        least *= len(at.fits) == 1
        if np.isinf(least) or (fit.design.version == 1 and fit.family.link != "log"):
            return
        bounded = most <= 1 and fit.design.version > 1
        least = least * (abs(least) > 1e-60)
        above = estimate - least * size
        share = above / (size * (most - least)) if bounded else 0.0
        relative = np.nan_to_num(np.array(variances) / (above * (1 - share)) ** 2)
        # The mean slope of a logistic variable is p (1 - p) less its variance.
        flatter = np.maximum(1 - share * (1 - share) * relative.sum(axis=0), 0.5)
        linear, curved, estimates = relative / flatter**2
        sd = np.sqrt(np.maximum(np.log1p(linear + curved), linear) + estimates)
        for name, sign in (("lower", -1), ("upper", 1)):
            shift = sign * z * sd - (0.5 - share) * sd**2
            end = (
                size * (most - least) * expit(logit(share) + shift)
                if bounded
                else above * np.exp(shift)
            )
            table[name] = least * size + end
