"""An estimate as JSON values and arrays: its part of the saved format. Keep it stable.

Format 1 lacks `steps`, `in_utc` and the arrays `times_k`.
"""

from dataclasses import replace
from math import inf, isfinite, nan, prod
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.matrix.general.factors import KERNELS, STRUCTURES, KernelFactor, positions, with_lags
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


def to_state(fit: Estimate) -> tuple[dict[str, Any], dict[str, Array]]:
    state = {
        **{name: float(getattr(fit, name)) for name in _NUMBERS},
        **{name: int(getattr(fit, name)) for name in _COUNTS},
        **{name: list(getattr(fit, name)) for name in ("shape", "names", "structure", "notes")},
        "steps": list(fit.steps),
        "in_utc": fit.axes.in_utc,
        **{name: list(map(plain, getattr(fit, name))) for name in ("rho", "inflation")},
        "verdict": str(fit.verdict),
        "container": fit.axes.container,
        "mean_model": fit.mean_model,
        "df": plain(fit.df),
        "df_estimated": fit.df_estimated,
        "dimension": fit.dimension,
    }
    arrays = {name: getattr(fit, name) for name in ("coefficients", "terms", "trace", "cv")}
    for k, root in enumerate(fit.roots):
        arrays[f"root_{k}"], arrays[f"labels_{k}"] = root, fit.labels[k]
        arrays[f"observed_{k}"] = fit.observed and fit.observed[k]
    arrays |= {f"times_{k}": lags.times for k, lags in fit.axes.lags.items()}
    return state, {
        name: array if isinstance(array, pd.Index) else np.ascontiguousarray(array)
        for name, array in arrays.items()
        if array is not None
    }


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

    def numbers(name: str, *lengths: int | None) -> Array:
        array = arrays[name]
        _require(array.dtype == float and array.size and np.isfinite(array).all(), name)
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
    roots = tuple(numbers(f"root_{k}", m, m) for k, m in enumerate(shape))
    for root in roots:
        triangular = (root.diagonal() > 0).all() and not np.triu(root, 1).any()
        _require(triangular and np.abs(root).max() <= len(root) ** 0.5 * 1.001, "a factor")
    coefficients, kind = numbers("coefficients", None, prod(shape)), state["mean_model"]
    terms = labels("terms", len(coefficients))
    plain = kind in ("zero", "free", "constant") and len(coefficients) == 1
    _require(plain if terms is None else kind in ("groups", "regression"), "the mean")
    names, structure = listed("names", str), listed("structure", str)
    _require(len({*names}) == len(names) and {*structure} <= {*STRUCTURES}, "names or structure")
    axes = Axes(
        shape, names, tuple(labels(f"labels_{k}", shape[k]) for k in each), state["container"]
    )
    in_utc = state.get("in_utc", state["container"] == "pandas")
    _require(isinstance(in_utc, bool), "in_utc")
    timed = {k: lags(k) for k in each if structure[k] == "ar1"}
    axes = replace(axes, lags=timed, in_utc=in_utc)
    rho = tuple(nan if x is None else float(x) for x in listed("rho", int | float | None))
    for k in (k for k in each if structure[k] in KERNELS):
        parameter = KernelFactor(structure[k], positions(axes, k, structure[k])).parameter
        _require(shape[k] > 1 and parameter.low <= rho[k] <= parameter.high, "rho")
    inflation = listed("inflation", int | float, len(shape) + 1)
    _require(all(0 < x < inf for x in inflation), "inflation")
    observed = None
    if state["n_missing"]:
        observed = tuple(numbers(f"observed_{k}", m, m) for k, m in enumerate(shape))
    return Estimate(
        axes=axes,
        verdict=Verdict(state["verdict"]),
        roots=roots,
        structure=structure,
        mean_model=kind,
        coefficients=coefficients,
        terms=terms,
        trace=numbers("trace", None, 2),
        rho=rho,
        inflation=inflation,
        df=df,
        df_estimated=bool(state["df_estimated"]),
        cv=numbers("cv", None, 2) if "cv" in arrays else None,
        dimension=state["dimension"],
        observed=observed,
        notes=listed("notes", str, None),
        **{name: state[name] for name in (*_NUMBERS, *_COUNTS)},
    )
