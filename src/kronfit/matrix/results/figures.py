"""The figures of an estimate that are worked out on first use, and saved with it."""

from math import inf, nan

import numpy as np

from kronfit.arrays import Array
from kronfit.matrix.general.structures import FREE_VARIANCES
from kronfit.matrix.results import information, sandwich
from kronfit.matrix.results.record import EstimateRecord
from kronfit.matrix.samples.chunked import Sums


def shapes(fit: EstimateRecord) -> dict[str, tuple[int, ...]]:
    """Each figure's name and shape. All but `dof` and `checksum` are sampling variances."""
    found: dict[str, tuple[int, ...]] = {"overall": (1,), "dof": (1,)}
    for k, (name, m) in enumerate(zip(fit.structure, fit.shape, strict=True)):
        if name in FREE_VARIANCES:
            found[f"levels_{k}"] = (m,)
        if k in fit.factor_parameters:
            found[f"parameters_{k}"] = (len(fit.factor_parameters[k]),)
        if name == "unstructured" or k in fit.factor_parameters:
            found[f"pairs_{k}"] = (m, m)
            found |= {} if k in fit.kept else {f"partial_{k}": (m, m)}
    if fit.corrected:
        found |= {"mean": fit.coefficients.shape, "checksum": (2,)}
    return found


def figure(fit: EstimateRecord, name: str) -> Array:
    if name not in fit.figures:
        if fit.errors == "none" and name != "checksum":
            return np.full(shapes(fit)[name], nan)
        fit.figures.update(_work_out(fit, name))
    return fit.figures[name]


def every_figure(fit: EstimateRecord) -> dict[str, Array]:
    names = [name for name in shapes(fit) if fit.errors != "none" or name == "checksum"]
    return {name: figure(fit, name) for name in names}


def _work_out(fit: EstimateRecord, name: str) -> dict[str, Array]:
    kind, _, axis = name.partition("_")
    k, empirical = int(axis or 0), fit.errors == "sandwich"
    if kind == "checksum":
        assert fit.fitted is not None
        return {name: np.array(fit.fitted.samples.add_up(_checksum))}
    if kind == "mean":
        return {name: sandwich.mean(fit)}
    if kind == "parameters":
        kernel, found = fit.kernels[k], np.full(shapes(fit)[name], nan)
        covariance = kernel.rates @ figure(fit, f"kernel_{k}") @ kernel.rates.T
        found[np.array([not p.held for p in kernel.estimates], bool)] = covariance.diagonal()
        return {name: found}
    if kind in ("pairs", "partial"):
        if k in fit.kernels:
            covariance = figure(fit, f"kernel_{k}")
            return {name: information.kernel_pairs(fit, k, covariance, kind == "partial")}
        return {name: (sandwich if empirical else information).pairs(fit, k, kind == "partial")}
    if empirical:
        return sandwich.variances(fit)
    if kind == "levels":
        return {name: information.levels(fit, k)}
    if kind == "kernel":
        return {name: information.kernel_covariance(fit, k)}
    return {"overall": np.array([information.overall(fit)]), "dof": np.array([inf])}


def _checksum(chunk: Array, start: int) -> Sums:
    """Two sums that tell different data apart, in whatever order they come."""
    return np.nansum(np.abs(chunk)), np.nansum(np.sqrt(np.abs(chunk)))
