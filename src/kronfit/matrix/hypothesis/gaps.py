"""Filling the gaps in samples, so that a test for complete ones can be used.

Each gap takes one draw from its law given the rest, under the model that the null hypothesis fits.
If the null is true, the filled samples then have the law of complete ones (Little and Rubin 2002).
If it is false, the draws dilute the departure by their share of the entries.
"""

from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from kronfit.arrays import Array, Seed, generator_from
from kronfit.linalg.blas import threads_for
from kronfit.matrix.general.ascent import ascend
from kronfit.matrix.general.fitting import Problem, proved_unbounded, start
from kronfit.matrix.general.likelihood import Density
from kronfit.matrix.general.structures import models_for
from kronfit.matrix.hypothesis.replicates import Replicates
from kronfit.matrix.hypothesis.subsets import NoTestError
from kronfit.matrix.samples.chunked import Samples

_TOLERANCE = 1e-3


def null_fit(data: Replicates, structure: Any = None, weight: float = 0.0) -> tuple[Density, Array]:
    """The fitted law, and the flat residuals, with their gaps. `weight` is that of shrinkage."""
    models, axes = models_for(structure, data.axes)
    problem, state = Problem(Samples(data.values, axes), data.design, models), None
    with threads_for(max(data.shape)):
        if proved_unbounded(problem, weight > 0, np.random.default_rng(0)) is None:
            state = ascend(*start(problem, inf, weight), _TOLERANCE)
    if state is None or state.failure:
        raise NoTestError(
            "The test needs a fit of the null model, and these samples have none: see "
            "kf.diagnose. Drop any levels that repeat others, or the samples with gaps."
        )
    shift = 0.0 if state.point.shift is None else state.point.shift
    flat = data.values.reshape(data.n, -1).astype(float)
    residuals = data.design.subtract(flat, 0, state.model.coefficients + shift)
    return Density(state.point.whiteners), residuals


def completed(
    data: Replicates, rng: Seed, structure: Any = None, weight: float = 0.0
) -> Replicates:
    """The data themselves if they are complete, and otherwise their filled residuals."""
    if not (count := int(np.isnan(data.values).sum())):
        return data
    law, residuals = null_fit(data, structure, weight)
    values = law.filled(residuals, generator_from(rng)).reshape(data.values.shape)
    note = (
        f"Missing entries ({count:,}) were filled by a draw from the fitted null model, so the "
        "statistic depends on the seed, and the level is approximate."
    )
    return replace(data, values=values, notes=(*data.notes, note))
