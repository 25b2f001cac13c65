"""Fitting the general models: starting values, proofs of failure, and the profile of df."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import exp, inf, log
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.linalg import unfold
from kronfit.matrix.existence.judge import judge
from kronfit.matrix.existence.witness import (
    FINE_ROUNDING,
    Evidence,
    completed,
    find_dependence,
    magnifies_rounding,
)
from kronfit.matrix.general.ascent import Ascent, ascend
from kronfit.matrix.general.objective import GeneralModel, Iterate
from kronfit.matrix.general.observed import ObservedMoments, observed_moments
from kronfit.matrix.general.parametric import first_factor
from kronfit.matrix.general.structures import FREE_VARIANCES, FactorModel
from kronfit.matrix.samples.chunked import Axes, Samples
from kronfit.matrix.samples.means import MeanDesign
from kronfit.matrix.samples.residuals import Residuals, complete_part, least_squares, residuals_of
from kronfit.matrix.samples.units import balance
from kronfit.matrix.samples.whitened import HELD_ENTRIES
from kronfit.matrix.theory.verdict import Verdict

DF_RANGE = (0.1, 1e4)


class Control(NamedTuple):
    """When an iteration stops, and the random numbers for its checks."""

    tolerance: float
    limit: int | None
    rng: np.random.Generator


class Problem:
    """Samples and the model for them, after least squares for the mean.

    Complete samples have `residuals`, and those with missing entries have `observed`.
    """

    def __init__(self, samples: Samples, design: MeanDesign, models: Sequence[FactorModel]) -> None:
        self.samples, self.design, self.models = samples, design, models
        self.structure = tuple(model.name for model in models)
        moments: Residuals | ObservedMoments
        self.residuals = self.observed = None
        if (coefficients := least_squares(samples, design)) is None:
            moments = self.observed = observed_moments(samples, design)
        else:
            moments = self.residuals = Residuals(samples, design, coefficients)
        self.coefficients = moments.coefficients
        self.variances = moments.variances.reshape(samples.axes.shape)


def proved_unbounded(
    data: Problem, shrunk: bool, rng: np.random.Generator, sparse: Collection[int] = ()
) -> Evidence | None:
    """What is unbounded at the least-squares mean, for normal data, is so for the matrix t too."""
    axes, variances, structure = data.samples.axes, data.variances, data.structure
    if not variances.any():
        return Evidence(Verdict.UNBOUNDED, completed({0: np.eye(axes.shape[0])}, axes.shape, 0.0))
    if shrunk:
        return None
    for k, name in enumerate(structure):
        if name not in FREE_VARIANCES:
            continue
        if data.observed and len(empty := np.flatnonzero(data.observed.shares[k].diagonal() == 0)):
            raise InputError(f"Nothing is observed in {axes.spell(k, empty)}. Drop it from Y.")
        if (constant := unfold.margin(variances, k) == 0).any():
            witness = completed({k: np.eye(axes.shape[k])[:, constant]}, axes.shape, 0.0)
            return Evidence(Verdict.UNBOUNDED, witness)
    if (residuals := data.residuals) is None:
        return None
    free = [j for j, k in enumerate(residuals.kept) if structure[k] == "unstructured"]
    free = [j for j in free if residuals.kept[j] not in sparse]
    if len(free) == len(residuals.kept):
        found = judge(residuals, 1e-6, None, rng)
    else:
        found = find_dependence(residuals, free)
        found = found if found.witness is None else found.unless_swamped(data.samples)
    return found if found.verdict is Verdict.UNBOUNDED else None


def _dependence_among_observed(data: Problem) -> Evidence | None:
    """A linear dependence among levels that have no missing entry."""
    samples, shape = data.samples, data.samples.axes.shape
    if data.observed is None or not (samples.remote or samples.values.size <= HELD_ENTRIES):
        return None
    for k, share in enumerate(data.observed.shares):
        whole = np.flatnonzero(share.diagonal() > 1 - 1e-12)
        if data.structure[k] != "unstructured" or len(whole) < 2:
            continue
        values = np.take(samples.values, whole, axis=k + 1)
        part = residuals_of(Samples(values, Axes.plain(values.shape[1:])), data.design, "this")
        witness = find_dependence(part, [part.kept.index(k)]).witness
        if witness is not None:
            own = witness.rows if witness.axes[0] == k + 1 else witness.columns
            basis = np.eye(shape[k])[:, whole] @ own
            return Evidence(Verdict.UNBOUNDED, completed({k: basis}, shape, witness.error))
    return None


def dependence_at_rounding(data: Problem, state: Ascent) -> Evidence | None:
    """For samples with gaps: a dependence among the complete ones, which the fit has followed."""
    if data.observed is None or (part := complete_part(data.samples, data.design)) is None:
        return None
    whiteners = [state.point.whiteners[k] / s for k, s in zip(part.kept, part.scales, strict=True)]
    if not (state.failure or magnifies_rounding(part, whiteners)):
        return None
    free = [
        j
        for j, k in enumerate(part.kept)
        if data.structure[k] == "unstructured" and part.count * part.size >= 2 * part.dims[j] ** 2
    ]
    found = find_dependence(part, free)
    if found.witness is None or (dependent := found.witness.dependent_axis()) is None:
        return None
    root, combinations = state.point.factors[dependent[0]].root, dependent[1].T
    left = unfold.row_squares(combinations @ root) / (combinations**2 @ unfold.row_squares(root))
    return found if left.max() < 2 * FINE_ROUNDING else None


def target_of(data: Problem) -> list[Array]:
    """Each axis's variances in the diagonal Kronecker product that suits those of the cells."""
    target = []
    for k, scale in enumerate(balance(data.variances)):
        varies = unfold.margin(data.variances, k) > 0
        typical = np.exp(np.log(scale[varies]).mean())
        target.append(np.where(varies, scale, typical) ** -2)
    return target


def start(data: Problem, df: float, weight: float) -> tuple[GeneralModel, Iterate]:
    axes, structure, target = data.samples.axes, data.structure, target_of(data)
    unseen = data.observed and data.observed.unseen
    model = GeneralModel(data.samples, data.design, data.coefficients, df, weight, target, unseen)
    factors = tuple(map(first_factor, data.models, axes.names, map(np.sqrt, target)))
    level = sum(
        np.log(t).mean() if name in FREE_VARIANCES else np.log(t.mean())
        for t, name in zip(target, structure, strict=True)
    )
    exact = data.residuals is not None and df == inf and not data.design.tied
    moves = data.design.rank and not exact
    point = Iterate(factors, float(level), np.zeros_like(data.coefficients) if moves else None)
    for k in [*range(len(factors))] * 2:
        if structure[k] in FREE_VARIANCES:
            trial = model.refitted(point, k)
            point = trial if trial.noise < 1e-6 else point
    return model, point


def fit(data: Problem, df: float | None, weight: float, control: Control) -> Ascent:
    """`df=None` estimates it. Without a penalty, only a strict local maximum is accepted."""
    (model, point), (tolerance, limit, rng) = start(data, df or 10.0, weight), control
    state = (_profile_df if df is None else ascend)(model, point, tolerance, limit)
    if state.failure or weight:
        return state
    if state.residual > 1e-7:  # the curvature can be told only this near the maximum
        nearer = ascend(state.model, state.point, 1e-7, limit)
        trace = [*state.trace[:-1], *nearer.trace]
        state = replace(
            nearer, trace=trace, df_variance=state.df_variance, scale_slope=state.scale_slope
        )
    if state.failure or state.is_strict_maximum(rng):
        return state
    return state.failed("The likelihood is flat in some direction: the data do not determine it.")


def evidence_of_failure(data: Problem, state: Ascent) -> Evidence:
    levels = [nearly_dependent(factor.root, 1e9) for factor in state.point.factors]
    close = {k: found for k, found in enumerate(levels) if len(found)}
    proof = None
    if not state.model.weight:
        proof = _dependence_among_observed(data) or dependence_at_rounding(data, state)
    evidence = proof or Evidence(Verdict.UNDECIDED, close=close, reason=state.failure)
    return evidence.unless_swamped(data.samples)


def nearly_dependent(root: Array, inflation: float) -> Array:
    """The levels whose variance is this many times that left when the others are known."""
    precisions = unfold.row_squares(unfold.lower_inverse(root).T)
    return np.flatnonzero(unfold.row_squares(root) * precisions > inflation)


def _profile_df(model: GeneralModel, point: Iterate, tolerance: float, limit: int | None) -> Ascent:
    """Maximise the profile likelihood of log df, whose curvature gives the variance."""
    fits: dict[float, Ascent] = {}

    def at(log_df: float) -> Ascent:
        good = [x for x, state in fits.items() if not state.failure]
        near = fits[min(good, key=lambda x: abs(x - log_df))] if good else None
        base, first = (model, point) if near is None else (near.model, near.point)
        fits[log_df] = ascend(replace(base, df=exp(log_df)), first, tolerance, limit)
        return fits[log_df]

    def objective(log_df: float) -> float:
        state = at(log_df)
        # Small df is where a fit runs away, so a failure must send the search upwards.
        return 1e6 - log_df if state.failure else state.value.objective

    low, high = map(log, DF_RANGE)
    options = {"xatol": 1e-4}
    best = float(minimize_scalar(objective, bounds=(low, high), options=options).x)  # type: ignore[call-overload]
    state = fits[best]
    if state.failure:
        return state
    if best > high - 0.1:
        return ascend(replace(state.model, df=inf), state.point, tolerance, limit)
    step = 0.05
    below, above = at(best - step), at(best + step)
    bend = below.value.objective + above.value.objective - 2 * state.value.objective
    if best < low + 0.01 or below.failure or above.failure or bend <= 0:
        return state.failed(
            "The likelihood kept rising as df fell. Hold df fixed at a larger value."
        )
    slope = (_log_size(above.point) - _log_size(below.point)) / (2 * step)
    variance = 2 * step**2 / (bend * model.samples.values.size)
    return replace(state, df_variance=variance, scale_slope=slope)


def _log_size(point: Iterate) -> float:
    return point.log_scale + sum(log(unfold.row_squares(f.root).mean()) for f in point.factors)
