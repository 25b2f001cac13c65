"""A table of predictions, with their intervals and exceedance probabilities."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from kronfit.arrays import Array, Rng
from kronfit.linalg.blas import transposed
from kronfit.spacetime.families.quadrature import normal_average
from kronfit.spacetime.fields.targets import blocks
from kronfit.spacetime.posterior.latent import Moments
from kronfit.spacetime.results.estimates import interval_table, z_value
from kronfit.spacetime.results.lattice import Lattice
from kronfit.spacetime.results.predictor import Predictor

QUANTILE_DRAWS = 4000
FIBONACCI = 987, 610  # a lattice rule on the square (Sloan and Joe 1994), as good as those draws


def linear_table(
    at: Predictor, eta: Moments, level: float, threshold: float | None, whole: bool
) -> pd.DataFrame:
    """Of the `whole` of eta, which may be infinite, or of one term."""
    limit = at.limits[0] * whole if whole else np.zeros(len(at.index))
    centre, se = eta.mode + limit, np.sqrt(eta.variance)
    table = interval_table(centre, np.where(limit == 0, se, np.nan), level, at.index)
    if threshold is None:
        return table
    return table.assign(exceedance=ndtr((centre - threshold) / np.maximum(se, 1e-100)))


def response_table(
    at: Predictor,
    moments: Sequence[Moments],
    observed: bool,
    level: float,
    threshold: float | None,
    rng: Rng,
) -> pd.DataFrame:
    """Of the mean response or, if `observed`, of a new observation."""
    estimate, z = at.expected(moments)[0], z_value(level)
    family, values, centre = at.fits[0].family, at.values[0], moments[0].mode
    if not observed and len(moments) == 1:
        se = np.sqrt(moments[0].variance)
        with np.errstate(over="ignore", invalid="ignore"):
            sd = np.abs(at.laws[0].expected_slope(moments[0].mean, moments[0].latent, values)) * se
        *ends, above = _monotone(partial(at.laws[0].mean, values=values), centre, se, z, threshold)
    elif observed and family.name == "gaussian" and family.quadratic:
        undo, variance = (
            at.undone.undo if at.undone else np.positive,
            moments[0].variance + values["dispersion"],
        )
        mean = normal_average(undo, centre, variance)
        sd = np.sqrt(normal_average(lambda y: (undo(y) - mean) ** 2, centre, variance))
        *ends, above = _monotone(undo, centre, np.sqrt(variance), z, threshold)
    else:
        trials = at.trials if observed else None
        estimate = estimate * (1 if trials is None else trials)
        sd, *ends, above = _simulated(at, moments, observed, trials, level, threshold or 0, rng)
    columns = {"se": sd, "lower": ends[0], "upper": ends[1]} | (
        {} if threshold is None else {"exceedance": above}
    )
    table = pd.DataFrame(
        {"estimate": estimate} | {k: at.known(v) for k, v in columns.items()}, at.index
    )
    if not observed:  # the data bound such a mean only on the side where it lies
        table.loc[at.certain, "se"] = np.nan
        table.loc[at.certain & (estimate == 0), "upper"] = np.nan
        table.loc[at.certain & (estimate > 0), "lower"] = np.nan
    return table


def _monotone(
    function: Callable[[Array], Array], centre: Array, sd: Array, z: float, threshold: float | None
) -> list[Array]:
    """Two quantiles of a monotone function of a normal variable; and, by bisection, the chance
    that it is above the threshold."""
    with np.errstate(over="ignore"):
        below, above = function(centre - z * sd), function(centre + z * sd)
        upwards = np.where(above < below, -sd, sd)
        low, high = np.full((2, len(centre)), [[-9.0], [9.0]])
        for _ in range(0 if threshold is None else 45):
            middle = (low + high) / 2
            passed = function(centre + upwards * middle) > threshold
            low, high = np.where(passed, low, middle), np.where(passed, middle, high)
    return [np.minimum(below, above), np.maximum(below, above), ndtr(-high)]


def _simulated(
    at: Predictor,
    moments: Sequence[Moments],
    observed: bool,
    trials: Array | None,
    level: float,
    threshold: float,
    rng: Rng,
) -> Array:
    """The standard deviation, two quantiles and the exceedance, from stratified draws."""
    if observed or at.fits[0].design.version == 1:
        strata = ndtri((np.arange(QUANTILE_DRAWS) + 0.5) / QUANTILE_DRAWS)
        normals = [rng.permutation(strata)[:, None] for _ in moments]
    else:  # a hurdle's mean is a smooth function of two normal variables
        count, stride = FIBONACCI
        normals = [
            ndtri((np.arange(count)[:, None] * k % count + 0.5) / count) for k in (1, stride)
        ]
    result, tails = np.empty((4, len(at.index))), [(1 - level) / 2, (1 + level) / 2]
    fit, eta = at.fits[-1], moments[-1]
    if observed and at.undone is None and fit.design.version > 1 and not fit.design.others:

        def simulate(mean: Array, sd: Array, trials: Array | None) -> Array:
            with np.errstate(over="ignore"):
                return fit.family.sample(mean + sd * normals[-1], fit.family_values, trials, rng)

        if lattice := Lattice.of(fit.family, fit.model.unit, eta.mean, eta.variance**0.5, trials):
            present = np.ones(len(at.index))
            for first, own in zip(at.fits[:-1], moments, strict=False):
                present *= first.family.expected(own.mean, own.variance, first.family_values)
            return lattice.summarise(simulate, present, tails, threshold, rng)
    for part in blocks(result.shape[1], 4 * len(normals[0])):
        etas = [
            m.mean[part] + np.sqrt(m.variance[part]) * z
            for m, z in zip(moments, normals, strict=True)
        ]
        y = at.respond(
            etas, None if trials is None else trials[part], rng if observed else None, part
        )
        y = transposed(y)
        y.sort()
        ends = y.T[np.quantile(np.arange(y.shape[1]), tails, method="inverted_cdf").astype(int)]
        result[:, part] = y.std(axis=1), *ends, (y > threshold).mean(axis=1)
    return result
