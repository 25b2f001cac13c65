"""The mean response at fitted cells, where the posterior of eta is not normal.

Expectation propagation gives eta's mean and variance, but a normal law with those puts mass where
the cell's own rows rule it out. That matters when the variance is large. The tilted law has the
right shape (Cseke and Heskes 2011), and a shift of the normal one reproduces its mean response.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.kernels.factor import Factor
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.fields.rows import Rows

NEWTON_STEPS = 4


def shape_shifts(
    problem: Conditional, eta: Array, variance: Array, average: Callable[..., Array]
) -> Array:
    """For each fitted row."""
    family, values, moved = problem.model.family, problem.values, eta
    wanted, sd = average(lambda inside, _: [family.mean(inside, values)])[0], np.sqrt(variance)
    first = wanted - family.expected(eta, variance, values)
    for _ in range(NEWTON_STEPS):
        gap = wanted - family.expected(moved, variance, values)
        step = np.nan_to_num(gap / family.expected_slope(moved, variance, values))
        moved = moved + np.clip(step, -sd / 2, sd / 2)
    return np.where(
        np.abs(wanted - family.expected(moved, variance, values)) <= np.abs(first), moved - eta, 0.0
    )


def fitted_row(problem: Conditional, rows: Rows) -> Array:
    """For each row, a fitted row with the same random part, or -1."""
    model = problem.model
    if rows is model.rows:
        return np.arange(model.n)
    own, other = [], []
    for term, fitted, new in zip(model.design.terms, model.rows.terms, rows.terms, strict=True):
        for j, axis in enumerate(term.axes):
            own.append(fitted.index[j])
            other.append(
                Factor(axis.kernel, fitted.points[j], {}).locate(new.points[j])[new.index[j]]
            )
        if new.multiplier is not None:
            own.append(np.ones(model.n) if fitted.multiplier is None else fitted.multiplier)
            other.append(new.multiplier)
    cells = pd.MultiIndex.from_arrays(own)
    first = np.flatnonzero(~cells.duplicated())
    return np.r_[first, -1][cells[first].get_indexer(pd.MultiIndex.from_arrays(other))]
