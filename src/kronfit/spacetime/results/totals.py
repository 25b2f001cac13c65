"""Totals of the expected response over groups of rows, with their intervals.

The variance has three parts: that of the linear approximation in eta, what the link's curvature
adds to that, and the delta method's for the estimates. A total of positive amounts is taken to be
lognormal with that mean and variance (Fenton 1960).
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from kronfit.arrays import Array
from kronfit.spacetime.families.base import values_at
from kronfit.spacetime.formula.groups import Grouping
from kronfit.spacetime.posterior.latent import WIDEST, Moments
from kronfit.spacetime.posterior.sums import UNINFORMED, Curvature, sum_errors
from kronfit.spacetime.results.estimates import interval_table, z_value
from kronfit.spacetime.results.predictor import Predictor

#: A variance that is estimated by maximum likelihood from n values about their mean has an error s
#: in its logarithm, where s^2 = 2 / n. Student's 95% interval takes it exp(1.7 s^2) times as large.
STUDENT = 1.7


class Variances(NamedTuple):
    linear: Array
    curved: Array
    estimates: Array


def total_table(at: Predictor, grouping: Grouping, level: float) -> pd.DataFrame:
    (group, index, amounts), moments = grouping, at.moments(errors=False)
    if at.trials is not None:
        amounts = amounts * at.trials
    mean, others = at.expected(moments)
    estimate, uncertain = np.bincount(group, amounts * mean), amounts * ~at.certain
    priors = [fit.latent.prior_variances(rows) for fit, rows in zip(at.fits, at.rows, strict=True)]
    vague = sum(m.latent - UNINFORMED * p.sum(axis=0) for m, p in zip(moments, priors, strict=True))
    parts = at.by_part(
        lambda k: _variances(at, k, moments[k], priors[k], group, uncertain * others[k])
    )
    variances = np.sum(parts, axis=0)
    table = interval_table(estimate, np.sqrt(variances.sum(axis=0)), level, index)
    if (amounts >= 0).all():
        _skew(table, at, Variances(*variances), np.bincount(group, amounts), z_value(level))
    table.loc[np.bincount(group, ~at.certain) == 0, ["se"]] = np.nan
    table.loc[table["se"].isna() & (estimate == 0), "upper"] = np.nan
    table.loc[table["se"].isna() & (estimate > 0), "lower"] = np.nan
    if at.fits[0].design.version == 1:
        return table
    sizes = np.abs(amounts * mean)
    return table.assign(
        uninformed=np.bincount(group, sizes * (vague > 0))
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
