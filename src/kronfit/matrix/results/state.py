"""An estimate as JSON values and arrays: its part of the saved format. Keep it stable.

Format 1 lacks `steps`, `in_utc` and the arrays `times_k`. Without `errors`, a state is from before
the sandwich: it has `rho` in place of `parameters`, and no figures.
"""

from dataclasses import astuple, replace
from math import inf, isfinite, prod
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels import KERNELS, parameter
from kronfit.matrix.general.parametric import FactorParameter, KernelFactor
from kronfit.matrix.general.structures import STRUCTURES, WITH_RHO, FactorModel, with_lags
from kronfit.matrix.results import figures
from kronfit.matrix.results.estimate import Estimate
from kronfit.matrix.samples.chunked import Axes, Lags
from kronfit.matrix.samples.labelled import in_model_calendar
from kronfit.matrix.samples.lags import version1_lags
from kronfit.matrix.theory.thresholds import checked_shape
from kronfit.matrix.theory.verdict import Verdict
from kronfit.text import plain

_NUMBERS = ("loglik", "scale", "df_variance", "scale_slope", "shrinkage")
_COUNTS = ("n", "mean_parameters", "n_missing")
_VERDICTS = (Verdict.UNIQUE, Verdict.NONUNIQUE, Verdict.LOCAL, Verdict.PENALISED)
_SCALES = {name: getattr(parameter, name) for name in ("Real", "Positive", "Between", "Decay")}


def to_state(fit: Estimate) -> tuple[dict[str, Any], dict[str, Array]]:
    state = {
        **{name: float(getattr(fit, name)) for name in _NUMBERS},
        **{name: int(getattr(fit, name)) for name in _COUNTS},
        **{name: list(getattr(fit, name)) for name in ("shape", "names", "structure", "notes")},
        "steps": list(fit.steps),
        "in_utc": fit.axes.in_utc,
        "inflation": plain(fit.inflation),
        "parameters": [
            list(map(_packed, fit.factor_parameters[k])) if k in fit.factor_parameters else None
            for k in range(len(fit.shape))
        ],
        "penalties": [fit.penalties.get(k) for k in range(len(fit.shape))],
        "errors": fit.errors,
        "corrected": fit.corrected,
        "verdict": str(fit.verdict),
        "container": fit.axes.container,
        "mean_model": fit.mean_model,
        "df": plain(fit.df),
        "df_estimated": fit.df_estimated,
        "dimension": fit.dimension,
    }
    names = "coefficients", "terms", "trace", "cv", "screening", "sample_labels"
    arrays = {name: getattr(fit, name) for name in names} | figures.every_figure(fit)
    for k, root in enumerate(fit.roots):
        arrays[f"root_{k}"], arrays[f"labels_{k}"] = root, fit.labels[k]
        arrays[f"observed_{k}"] = fit.observed and fit.observed[k]
        arrays[f"kept_{k}"], arrays[f"edges_{k}"] = fit.kept.get(k), fit.edges.get(k)
    arrays |= {f"times_{k}": lags.times for k, lags in fit.axes.lags.items()}
    return state, {
        name: array if isinstance(array, pd.Index) else np.ascontiguousarray(array)
        for name, array in arrays.items()
        if array is not None
    }


def _packed(own: FactorParameter) -> list[Any]:
    """A scale of the user's own is code, so its interval becomes symmetric."""
    scale: Any = own.scale if type(own.scale) in _SCALES.values() else parameter.Real()
    return [own.name, own.value, own.held, type(scale).__name__, *map(float, astuple(scale))]


def _unpacked(name: str, value: float, held: bool, scale: str, *ends: float) -> FactorParameter:
    own = FactorParameter(str(name), float(value), _SCALES[scale](*map(float, ends)), bool(held))
    _require(own.scale.slope(own.scale.working(own.value)) > 0, "a parameter")
    return own


def from_state(state: dict[str, Any], arrays: dict[str, Array]) -> Estimate:
    try:
        return _restored(state, arrays)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(f"The saved estimate is damaged: {error}") from None


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is not valid")


def _restored(state: dict[str, Any], arrays: dict[str, Array]) -> Estimate:
    shape = checked_shape(state["shape"])
    each = range(len(shape))

    def listed(name: str, kinds: Any, length: int | None = len(shape)) -> tuple[Any, ...]:
        values = state[name]
        _require(isinstance(values, list) and length in (None, len(values)), name)
        _require(all(isinstance(value, kinds) for value in values), name)
        return tuple(values)

    def numbers(name: str, *lengths: int | None, gaps: bool = False) -> Array:
        array = arrays[name]
        _require(array.dtype == float and (gaps or (array.size and np.isfinite(array).all())), name)
        _require(all(m in (None, k) for m, k in zip(lengths, array.shape, strict=True)), name)
        return array

    def labels(name: str, length: int) -> Array | None:
        array = arrays.get(name)
        if array is not None:
            _require(isinstance(array, np.ndarray | pd.DatetimeIndex), name)
            _require(array.shape == (length,), name)
            _require(array.dtype.kind in "fiubUMm" or in_model_calendar(array), name)
        return array

    def lags(k: int) -> Lags:
        if "steps" in state:
            found = Lags(numbers(f"times_{k}", shape[k]), listed("steps", str | None)[k])
        elif axes.labels[k] is None:
            found = with_lags(axes, [k]).lags[k]
        else:
            found = version1_lags(axes.labels[k])
        distinct = len(np.unique(found.times[np.isfinite(found.times)]))
        _require(found.step and distinct == shape[k], "the lags")
        return found

    for name in _NUMBERS:
        _require(type(state[name]) in (int, float) and isfinite(state[name]), name)
    for name in _COUNTS:
        _require(type(state[name]) is int and 0 <= state[name] < 2**63, name)
    _require(state["n_missing"] < state["n"] * prod(shape) and state["scale"] > 0, "n or scale")
    _require(0 <= state["shrinkage"] <= 1 and state["df_variance"] >= 0, "shrinkage or df_variance")
    _require(abs(state["scale_slope"]) < 1e100, "scale_slope")
    _require(state["dimension"] is None or type(state["dimension"]) is int, "dimension")
    _require(state["verdict"] in _VERDICTS, "verdict")
    _require(state["container"] in (None, "pandas", "xarray"), "container")
    df = inf if state["df"] is None else float(state["df"])
    _require(df == inf or (df > 0 and len(shape) == 2), "df")
    kept = {k: arrays[f"kept_{k}"] for k in each if f"kept_{k}" in arrays}
    roots = tuple(numbers(f"root_{k}", m, len(kept.get(k, range(m)))) for k, m in enumerate(shape))
    for k, root in enumerate(roots):
        square = root[kept.get(k, slice(None))]
        triangular = (square.diagonal() > 0).all() and not np.triu(square, 1).any()
        _require(triangular and square.shape == (root.shape[1],) * 2, "a factor")
        _require(np.abs(root).max() <= len(root) ** 0.5 * 1.001, "a factor")
    coefficients = numbers("coefficients", None, prod(shape), gaps=state["n_missing"] > 0)
    kind = state["mean_model"]
    terms = labels("terms", len(coefficients))
    plain = kind in ("zero", "free", "constant", "additive") and len(coefficients) == 1
    _require(plain if terms is None else kind in ("groups", "regression"), "the mean")
    names, structure = listed("names", str), listed("structure", str)
    _require(len({*names}) == len(names), "names")
    axes = Axes(
        shape, names, tuple(labels(f"labels_{k}", shape[k]) for k in each), state["container"]
    )
    in_utc = state.get("in_utc", state["container"] == "pandas")
    _require(isinstance(in_utc, bool), "in_utc")
    current = "errors" in state
    timed = [k for k in each if (state["steps"][k] if current else structure[k] == "ar1")]
    axes = replace(axes, lags={k: lags(k) for k in timed}, in_utc=in_utc)
    if current:
        kernels = {}
        own = enumerate(listed("parameters", list | None))
        parameters = {k: tuple(_unpacked(*p) for p in axis) for k, axis in own if axis is not None}
    else:
        rho = listed("rho", int | float | None)
        kernels = {k: _kernel(s, axes, k, rho[k]) for k, s in enumerate(structure) if s in WITH_RHO}
        parameters = {k: kernel.estimates for k, kernel in kernels.items()}
    _require(all(k in parameters or structure[k] in STRUCTURES[:3] for k in each), "structure")
    inflation = listed("inflation", int | float, len(shape) + 1)
    _require(all(0 < x < inf for x in inflation), "inflation")
    observed = None
    if state["n_missing"]:
        observed = tuple(numbers(f"observed_{k}", m, m) for k, m in enumerate(shape))
    fit = Estimate(
        axes=axes,
        verdict=Verdict(state["verdict"]),
        roots=roots,
        structure=structure,
        mean_model=kind,
        coefficients=coefficients,
        terms=terms,
        trace=numbers("trace", None, 2),
        kept=kept,
        kernels=kernels,
        factor_parameters=parameters,
        inflation=inflation,
        df=df,
        df_estimated=bool(state["df_estimated"]),
        cv=numbers("cv", None, 2) if "cv" in arrays else None,
        dimension=state["dimension"],
        observed=observed,
        notes=listed("notes", str, None),
        **{name: state[name] for name in (*_NUMBERS, *_COUNTS)},
    )
    _require(fit.entries > 0, "n_missing")
    if not current:
        sound = fit.verdict in (Verdict.UNIQUE, Verdict.LOCAL) and fit.residual_df > 0
        return replace(fit, errors="model" if sound else "none", corrected=False)
    _require(state["errors"] in ("sandwich", "model", "none"), "errors")
    _require(isinstance(state["corrected"], bool), "corrected")
    penalties = {k: x for k, x in enumerate(listed("penalties", float | None)) if x is not None}
    edges = {k: arrays[f"edges_{k}"] for k in penalties}
    _require(all(e.dtype == bool and e.shape == (shape[k],) * 2 for k, e in edges.items()), "edges")
    fit = replace(
        fit, errors=state["errors"], corrected=state["corrected"], penalties=penalties, edges=edges
    )
    if "screening" in arrays:
        screening = numbers("screening", None, 2)
        fit = replace(
            fit, screening=screening, sample_labels=labels("sample_labels", len(screening))
        )
    for name, lengths in figures.shapes(fit).items():
        if fit.errors != "none" or name == "checksum":
            fit.figures[name] = numbers(name, *lengths, gaps=True)
            _require(not (fit.figures[name] < 0).any(), name)
    return fit


def _kernel(name: str, axes: Axes, k: int, rho: float) -> KernelFactor:
    points = axes.lags[k].times if k in axes.lags else np.arange(axes.shape[k], dtype=float)
    kernel = KernelFactor(FactorModel(name, KERNELS[name](), points[:, None]), [float(rho)])
    _require(axes.shape[k] > 1 and abs(kernel.estimates[0].value - rho) < 1e-9, "rho")
    return kernel
