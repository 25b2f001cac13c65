"""The covariance and family parameters as tables, with correlations shown as correlations."""

from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.labelled import Effects, Factors, Unstructured
from kronfit.limits import require_memory
from kronfit.spacetime.fields.grid import Dimension
from kronfit.spacetime.posterior.latent import STEP
from kronfit.spacetime.results.estimates import Estimates, interval_table, z_value
from kronfit.text import label_text

COLUMNS = ["estimate", "se", "lower", "upper"]


def parameter_table(fit: Estimates) -> pd.DataFrame:
    """By slot. Where the search's parameters mean little, they give way to what they make."""
    parameters, optimum, z = fit.model.parameters, fit.optimum, z_value(0.95)
    names, numbers = [p.name for p in parameters], np.full((len(parameters), 4), np.nan)
    numbers[:, 0], errors = fit.theta, optimum.errors
    for slot, j in parameters.position.items():
        scale, x, se = parameters[slot].scale, optimum.x[j], errors[j]
        if se > 0 and not optimum.undetermined[j]:
            numbers[slot, 1:] = se * scale.slope(x), *map(scale.natural, (x - z * se, x + z * se))
    for slot, name, row in _restated(fit) if fit.design.version > 1 else ():
        names[slot], numbers[slot] = name, numbers[slot] if row is None else row
    table = pd.DataFrame({"term": parameters.owners, "parameter": names})
    return table.assign(**dict(zip(COLUMNS, numbers.T, strict=True)))


def _restated(fit: Estimates) -> Iterator[tuple[int, str, Any]]:
    """Slots with their names in the user's labels, and their figures if those change too."""
    for varying in fit.model.parameters.varying.values():
        if varying.intercept:
            estimate, se = _with_errors(fit, varying.slots, varying.coefficients)
            row = interval_table(estimate, se, 0.95, None).iloc[0]
            yield varying.slots[0], f"{varying.name}[Intercept]", row
    for k, grid in enumerate(fit.model.grids):
        for d in (d for d in grid.dimensions if d.source is not None):
            kernel, axis = d.factor.kernel, fit.design.terms[k].axes[d.source or 0]
            if isinstance(kernel, Unstructured):
                table = _correlations(fit, k, d, 0.95)
                pairs = combinations(range(1, d.factor.size + 1), 2)
                for (i, j), (labels, *row) in zip(pairs, table.itertuples(), strict=True):
                    yield d.slots[f"cor_{i}_{j}"], f"cor[{', '.join(map(label_text, labels))}]", row
            if isinstance(kernel, Effects):
                yield from _variances(fit, grid.slot, d, axis.labels)
            for name, slot in d.slots.items() if isinstance(kernel, Factors) else ():
                what, level, *factor = name.split("_")
                yield (
                    slot,
                    f"{what}[{', '.join([label_text(axis.labels[int(level) - 1]), *factor])}]",
                    None,
                )


def _variances(
    fit: Estimates, slot: int, d: Dimension, labels: pd.Index
) -> Iterator[tuple[int, str, Any]]:
    """Of effects that vary by group, in place of the ratios of their standard deviations."""
    slots = [slot, *(d.slots[f"sd_{j}"] for j in range(2, len(labels) + 1))]
    logs, se = _with_errors(
        fit, slots, lambda theta: np.log(theta[slot] * _matrix(d, theta).diagonal())
    )
    table = interval_table(logs, se, 0.95, None).apply(np.exp).assign(se=np.exp(logs) * se)
    return zip(slots, (f"variance[{name}]" for name in labels), table.to_numpy(), strict=True)


def _matrix(d: Dimension, theta: Array) -> Array:
    return d.factor.at({name: theta[slot] for name, slot in d.slots.items()}).matrix


def _with_errors(
    fit: Estimates, slots: Iterable[int], function: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """A function of the parameters in those slots, and its errors by the delta method."""
    parameters, x, root = fit.model.parameters, fit.optimum.x, fit.optimum.root
    at, estimate = parameters.positions(slots), function(fit.theta)
    slopes = np.empty((len(at), len(estimate)))
    for own, step in zip(slopes, STEP * np.eye(len(x))[at], strict=True):
        ahead, behind = (function(parameters.natural(x + h)) for h in (step, -step))
        own[:] = (ahead - behind) / (2 * STEP)
    se = np.linalg.norm(slopes.T @ root[at], axis=1)
    return estimate, np.where(se < 1e-7, np.nan, se)


def correlations(fit: Estimates, k: int, level: float) -> pd.DataFrame:
    axes = [
        d for d in fit.model.grids[k].dimensions if d.factor.kernel.domain == "labels" and d.slots
    ]
    if not axes:
        raise InputError(
            f"{fit.terms[k]} estimates no correlation between labelled levels, as unstructured(), "
            "factors(), cs() and (1 + x | g) do. See fit.covariance()."
        )
    return pd.concat([_correlations(fit, k, d, level) for d in axes])


def _correlations(fit: Estimates, k: int, d: Dimension, level: float) -> pd.DataFrame:
    """By the delta method on Fisher's z scale, so that intervals stay between -1 and 1."""
    assert d.source is not None
    size = d.factor.size
    require_memory(
        (100.0 + 4 * len(d.slots)) * size**2,
        f"A table of the pairs of {size:,} levels",
        "Use fit.params.",
    )
    first, second = np.triu_indices(size, 1)

    def pairs(theta: Array) -> Array:
        matrix = _matrix(d, theta)
        sd = np.sqrt(matrix.diagonal())
        return (matrix / sd / sd[:, None])[first, second]

    estimate, se = _with_errors(fit, d.slots.values(), pairs)
    se[np.abs(estimate) > 0.9999] = np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        margin = z_value(level) * se / (1 - estimate**2)
        ends = np.tanh(np.arctanh(estimate) + np.array([-margin, margin]))
    axis = fit.design.terms[k].axes[d.source]
    names = [axis.name, f"with {axis.name}"]
    index = pd.MultiIndex.from_arrays([axis.labels[first], axis.labels[second]], names=names)
    return pd.DataFrame(np.c_[estimate, se, ends.T], index, COLUMNS)
