"""The covariance and family parameters as tables, with correlations shown as correlations."""

from itertools import combinations

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.spacetime.fields.grid import Dimension
from kronfit.spacetime.posterior.latent import STEP
from kronfit.spacetime.results.estimates import Estimates, z_value
from kronfit.text import label_text

COLUMNS = ["estimate", "se", "lower", "upper"]


def parameter_table(fit: Estimates) -> pd.DataFrame:
    """By slot. The search's partial correlations give way to the correlations that they make."""
    parameters, optimum, z = fit.model.parameters, fit.optimum, z_value(0.95)
    names, numbers = [p.name for p in parameters], np.full((len(parameters), 4), np.nan)
    numbers[:, 0], errors = fit.theta, optimum.errors
    for slot, j in parameters.position.items():
        scale, x, se = parameters[slot].scale, optimum.x[j], errors[j]
        if se > 0 and not optimum.undetermined[j]:
            numbers[slot, 1:] = se * scale.slope(x), *map(scale.natural, (x - z * se, x + z * se))
    for k, grid in enumerate(fit.model.grids if fit.design.version > 1 else ()):
        for d in (d for d in grid.dimensions if d.factor.kernel.saturated):
            table = _correlations(fit, k, d, 0.95)
            pairs = combinations(range(1, d.factor.size + 1), 2)
            for (i, j), (labels, *row) in zip(pairs, table.itertuples(), strict=True):
                slot = d.slots[f"cor_{i}_{j}"]
                names[slot], numbers[slot] = f"cor[{', '.join(map(label_text, labels))}]", row
    table = pd.DataFrame({"term": parameters.owners, "parameter": names})
    return table.assign(**dict(zip(COLUMNS, numbers.T, strict=True)))


def correlations(fit: Estimates, k: int, level: float) -> pd.DataFrame:
    axes = [
        d for d in fit.model.grids[k].dimensions if d.factor.kernel.domain == "labels" and d.slots
    ]
    if not axes:
        raise InputError(
            f"{fit.terms[k]} estimates no correlation between labelled levels, as unstructured() "
            "and cs() do. See fit.covariance()."
        )
    return pd.concat([_correlations(fit, k, d, level) for d in axes])


def _correlations(fit: Estimates, k: int, d: Dimension, level: float) -> pd.DataFrame:
    """By the delta method on Fisher's z scale, so that intervals stay between -1 and 1."""
    assert d.source is not None
    parameters, x, size = fit.model.parameters, fit.optimum.x, d.factor.size
    require_memory(100.0 * size**2, f"A table of the pairs of {size:,} levels", "Use fit.params.")
    first, second = np.triu_indices(size, 1)

    def at(x: Array) -> Array:
        theta = parameters.natural(x)
        matrix = d.factor.at({name: theta[slot] for name, slot in d.slots.items()}).matrix
        sd = np.sqrt(matrix.diagonal())
        return (matrix / sd / sd[:, None])[first, second]

    estimate, effects = at(x), np.zeros((len(first), fit.optimum.root.shape[1]))
    for j in parameters.positions(d.slots.values()):
        step = STEP * np.eye(len(x))[j]
        effects += np.outer((at(x + step) - at(x - step)) / (2 * STEP), fit.optimum.root[j])
    se = np.linalg.norm(effects, axis=1)
    se[(se < 1e-7) | (np.abs(estimate) > 0.9999)] = np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        margin = z_value(level) * se / (1 - estimate**2)
        ends = np.tanh(np.arctanh(estimate) + np.array([-margin, margin]))
    axis = fit.design.terms[k].axes[d.source]
    names = [axis.name, f"with {axis.name}"]
    index = pd.MultiIndex.from_arrays([axis.labels[first], axis.labels[second]], names=names)
    return pd.DataFrame(np.c_[estimate, se, ends.T], index, COLUMNS)
