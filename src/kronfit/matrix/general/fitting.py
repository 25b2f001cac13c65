"""Fitting the models that `model.py` describes: starting values, proofs of failure, and df."""

from dataclasses import dataclass, replace
from math import exp, inf, log

import numpy as np
from scipy.optimize import minimize_scalar

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.matrix.existence.judge import Finding, find_dependence, judge, trusted
from kronfit.matrix.existence.witness import completed
from kronfit.matrix.general import missing
from kronfit.matrix.general.ascent import Ascent, ascend
from kronfit.matrix.general.factors import FREE_VARIANCES, first_factor
from kronfit.matrix.general.model import Model, Point
from kronfit.matrix.samples import unfold
from kronfit.matrix.samples.balance import balance
from kronfit.matrix.samples.means import Design
from kronfit.matrix.samples.residuals import Residuals, least_squares, residuals_of
from kronfit.matrix.samples.source import Axes, Samples
from kronfit.matrix.samples.whitened import HELD_ENTRIES
from kronfit.matrix.theory.verdict import Verdict

DF_RANGE = (0.1, 1e4)


@dataclass(frozen=True)
class Data:
    """Samples after least squares. One of `residuals` and `survey` is set, as they are complete."""

    samples: Samples
    design: Design
    coefficients: Array
    residuals: Residuals | None
    survey: missing.Survey | None

    @classmethod
    def of(cls, samples: Samples, design: Design) -> "Data":
        coefficients = least_squares(samples, design)
        if coefficients is not None:
            return cls(
                samples, design, coefficients, Residuals(samples, design, coefficients), None
            )
        survey = missing.survey(samples, design)
        return cls(samples, design, survey.coefficients, None, survey)

    @property
    def variances(self) -> Array:
        source = self.residuals or self.survey
        assert source is not None
        return source.variances.reshape(self.samples.axes.shape)


def proved_unbounded(
    data: Data, structure: tuple[str, ...], penalised: bool, rng: np.random.Generator
) -> Finding | None:
    """What is unbounded at the least-squares mean, for normal data, is so for the matrix t too."""
    axes, variances = data.samples.axes, data.variances
    if not variances.any():
        return Finding(Verdict.UNBOUNDED, completed({0: np.eye(axes.shape[0])}, axes.shape, 0.0))
    if penalised:
        return None
    for k, name in enumerate(structure):
        if name not in FREE_VARIANCES:
            continue
        if data.survey is not None and len(
            empty := np.flatnonzero(unfold.margin(data.survey.counts, k) == 0)
        ):
            raise InputError(f"Nothing is observed in {axes.spell(k, empty)}. Drop it from Y.")
        if (constant := unfold.margin(variances, k) == 0).any():
            witness = completed({k: np.eye(axes.shape[k])[:, constant]}, axes.shape, 0.0)
            return Finding(Verdict.UNBOUNDED, witness)
    if (residuals := data.residuals) is None:
        return None
    free = [j for j, k in enumerate(residuals.kept) if structure[k] == "unstructured"]
    if len(free) == len(residuals.kept):
        found = judge(residuals, 1e-6, None, rng)
    else:
        found = find_dependence(residuals, free)
        found = found if found.witness is None else trusted(found, data.samples)
    return found if found.verdict is Verdict.UNBOUNDED else None


def _dependence_among_observed(data: Data, structure: tuple[str, ...]) -> Finding | None:
    """A linear dependence among levels that have no missing entry."""
    samples, shape = data.samples, data.samples.axes.shape
    if data.survey is None or not (samples.remote or samples.values.size <= HELD_ENTRIES):
        return None
    for k, share in enumerate(data.survey.shares):
        whole = np.flatnonzero(share.diagonal() > 1 - 1e-12)
        if structure[k] != "unstructured" or len(whole) < 2:
            continue
        values = np.take(samples.values, whole, axis=k + 1)
        part = residuals_of(Samples(values, Axes.plain(values.shape[1:])), data.design, "this")
        witness = find_dependence(part, [part.kept.index(k)]).witness
        if witness is not None:
            own = witness.rows if witness.axes[0] == k + 1 else witness.columns
            basis = np.eye(shape[k])[:, whole] @ own
            return Finding(Verdict.UNBOUNDED, completed({k: basis}, shape, witness.error))
    return None


def start(data: Data, structure: tuple[str, ...], df: float, weight: float) -> tuple[Model, Point]:
    variances, axes = data.variances, data.samples.axes
    target = []
    for k, scale in enumerate(balance(variances)):
        varies = unfold.margin(variances, k) > 0
        typical = np.exp(np.log(scale[varies]).mean())
        target.append(np.where(varies, scale, typical) ** -2)
    model = Model(data.samples, data.design, data.coefficients, df, weight, target)
    factors = tuple(
        first_factor(name, axes, k, np.sqrt(target[k])) for k, name in enumerate(structure)
    )
    level = sum(
        np.log(t).mean() if name in FREE_VARIANCES else np.log(t.mean())
        for t, name in zip(target, structure, strict=True)
    )
    exact = data.residuals is not None and df == inf and not data.design.tied
    moves = data.design.rank and not exact
    point = Point(factors, float(level), np.zeros_like(data.coefficients) if moves else None)
    for k in [*range(len(factors))] * 2:
        if structure[k] in FREE_VARIANCES:
            trial = model.refitted(point, k)
            point = trial if model.noise(trial) < 1e-6 else point
    return model, point


@dataclass
class Outcome:
    """`df_variance` and `scale_slope` say how uncertain log df is, and how log scale follows it."""

    ascent: Ascent
    finding: Finding
    df_variance: float = 0.0
    scale_slope: float = 0.0


def fit(
    data: Data,
    structure: tuple[str, ...],
    df: float | None,
    weight: float,
    tolerance: float,
    limit: int | None,
    rng: np.random.Generator,
) -> Outcome:
    """`df=None` estimates it. The finding is local or penalised for a maximum."""
    model, point = start(data, structure, df or 10.0, weight)
    if df is None:
        state, variance, slope = _profile_df(model, point, tolerance, limit)
    else:
        state, variance, slope = ascend(model, point, tolerance, limit), 0.0, 0.0
    if not (state.failure or weight):
        if state.residual > 1e-7:  # the curvature can be told only this near the maximum
            earlier, state = state.trace[:-1], ascend(state.model, state.point, 1e-7, limit)
            state.trace[:0] = earlier
        if not (state.failure or state.is_strict_maximum(rng)):
            state.failure = (
                "The likelihood is flat in some direction: the data do not determine it."
            )
    finding = Finding(Verdict.PENALISED if weight else Verdict.LOCAL)
    if state.failure:
        close = {
            k: levels
            for k, f in enumerate(state.point.factors)
            if len(levels := nearly_dependent(f.root, 1e9))
        }
        finding = Finding(Verdict.UNDECIDED, close=close, reason=state.failure)
        finding = (None if weight else _dependence_among_observed(data, structure)) or finding
        finding = trusted(finding, data.samples)
    return Outcome(state, finding, variance, slope)


def nearly_dependent(root: Array, inflation: float) -> Array:
    """The levels whose variance is this many times that left when the others are known."""
    precisions = unfold.row_squares(unfold.lower_inverse(root).T)
    return np.flatnonzero(unfold.row_squares(root) * precisions > inflation)


def _profile_df(
    model: Model, point: Point, tolerance: float, limit: int | None
) -> tuple[Ascent, float, float]:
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
        return state, 0.0, 0.0
    if best > high - 0.1:
        return ascend(replace(state.model, df=inf), state.point, tolerance, limit), 0.0, 0.0
    step = 0.05
    below, above = at(best - step), at(best + step)
    bend = below.value.objective + above.value.objective - 2 * state.value.objective
    if best < low + 0.01 or below.failure or above.failure or bend <= 0:
        state.failure = "The likelihood kept rising as df fell. Hold df fixed at a larger value."
        return state, 0.0, 0.0
    slope = (_log_size(above.point) - _log_size(below.point)) / (2 * step)
    return state, 2 * step**2 / (bend * model.samples.values.size), slope


def _log_size(point: Point) -> float:
    return point.log_scale + sum(log(unfold.row_squares(f.root).mean()) for f in point.factors)
