"""The verdict for complete samples with unstructured factors: fit, and prove what the fit shows.

Drton, Kuriki and Hoff (2021) study the question for data in general position. Here it is decided
for the data at hand, in floating point, so a verdict can also be "undecided".
"""

from collections.abc import Generator
from contextlib import closing
from itertools import combinations
from math import prod
from typing import Literal

import numpy as np

from kronfit.matrix.existence import castling, certificates
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.existence.maximisers import many_maximisers
from kronfit.matrix.existence.witness import (
    Evidence,
    Witness,
    completed,
    dependence,
    magnifies_rounding,
    witness_for,
)
from kronfit.matrix.existence.zero_blocks import COARSEST, Obstructions
from kronfit.matrix.samples.chunked import Axes, Samples
from kronfit.matrix.samples.means import MeanDesign
from kronfit.matrix.samples.residuals import Residuals
from kronfit.matrix.samples.whitened import Whitened
from kronfit.matrix.theory.verdict import Verdict
from kronfit.progress import progress

NEWTON_STEPS = 150
_FINEST_RESIDUAL = 1e-14  # the target once a converged fit has failed to prove uniqueness
_RUNAWAY_RESIDUAL, _RUNAWAY_STEP = 1e-3, 0.3  # a residual this small, yet steps this long
_SLICE_RESIDUAL = 1e-8  # the target of a fit to the slices of a tensor
# Noise is the rounding of the data, relative to the whitened data. It grows as a fit drifts.
_NOISE_LIMIT = 1e-2  # at which the whitened data no longer mean anything
_SUSPECT_GROWTH = 1e6  # in the first sweeps, which suggests a linear dependence
_FIRST_SEARCH_GROWTH, _NEXT_SEARCH_GROWTH = 20, 5  # before each search for a zero block
_SETTLED = 0.03  # times the root of the first noise: a fit below this has not drifted
_SPLIT = 1e-11  # after a drift, a block within this of the first noise counts as zero
_GENERIC_SPLIT = 1e-10  # the same, for a shape whose maximum is never unique

Event = Literal["converged", "drifting", "stopped", "out of steps"]


def judge(
    residuals: Residuals, tolerance: float, steps: int | None, rng: np.random.Generator
) -> Evidence:
    if residuals.generic_verdict is Verdict.UNBOUNDED:
        return Evidence(Verdict.UNBOUNDED, _witness_of_shape(residuals, rng), by_shape=True)
    found = _fit_and_certify(residuals, tolerance, steps or NEWTON_STEPS, rng)
    return found.unless_swamped(residuals.samples)


def _fit_and_certify(
    residuals: Residuals, tolerance: float, steps: int, rng: np.random.Generator
) -> Evidence:
    """Fit, and answer each event of the fit with the proof that it calls for."""
    descent, obstructions = Descent(Whitened.of(residuals)), Obstructions(residuals, rng)
    descent.warm_up()
    descent.sweep_while_fast(tolerance)
    first_noise = descent.white.noise
    suspect = first_noise > _SUSPECT_GROWTH * residuals.rounding
    suspect = suspect or magnifies_rounding(residuals, descent.white.whiteners)
    if suspect and obstructions.dependence.witness:
        return obstructions.dependence
    if descent.residual > tolerance:
        whitener = castling.short_cut(descent.white, residuals.count, tolerance)
        if whitener is not None:
            descent.jump(whitener)
    with closing(_newton_events(descent, tolerance, steps, first_noise)) as events:
        for event, bounded in events:
            if event == "drifting" and (found := obstructions.find(descent, bounded)):
                return found
            if (
                event == "converged"
                and residuals.generic_verdict is not Verdict.NONUNIQUE
                and certificates.is_unique(descent, bounded, tolerance, rng)
            ):
                return Evidence(Verdict.UNIQUE, dimension=0, descent=descent)
    if found := _negative_verdict(descent, obstructions, bounded, first_noise, rng):
        return found
    if event == "out of steps":
        reason = f"The fit was still moving after {steps} steps."
    elif len(residuals.dims) > 2:
        reason = "The fit found no certified maximum, nor a proof that there is none."
    else:
        reason = "The data are too near a degenerate case for their precision to tell."
    return Evidence(Verdict.UNDECIDED, close=obstructions.dependence.close, reason=reason)


def _newton_events(
    descent: Descent, target: float, steps: int, first_noise: float
) -> Generator[tuple[Event, bool], None, None]:
    """Take Newton steps. Each event comes with whether any iterate has proved boundedness."""
    next_search, bounded = _FIRST_SEARCH_GROWTH * first_noise, False
    with progress("Fitting the Kronecker MLE") as report:
        for step in range(steps + 1):
            if not (noise := descent.white.noise) < _NOISE_LIMIT:
                break
            bounded = bounded or certificates.is_bounded(descent)
            if descent.stalled or descent.has_converged(target):
                yield "converged", bounded
                if descent.stalled or target <= _FINEST_RESIDUAL:
                    break
                target = _FINEST_RESIDUAL
            runaway = descent.residual < _RUNAWAY_RESIDUAL and descent.last_step > _RUNAWAY_STEP
            if noise > next_search and (runaway or not bounded):
                next_search = _NEXT_SEARCH_GROWTH * noise
                yield "drifting", bounded
            if step == steps:
                yield "out of steps", bounded
                return
            descent.newton_step(target)
            report.advance(note=f"residual {descent.residual:.1e}")
    yield "stopped", bounded


def _negative_verdict(
    descent: Descent,
    obstructions: Obstructions,
    bounded: bool,
    first_noise: float,
    rng: np.random.Generator,
) -> Evidence | None:
    """Why a fit ended without a unique maximum: there are many, or there is none."""
    residuals, noise = obstructions.residuals, descent.white.noise
    if noise < _SETTLED * first_noise**0.5:
        found = many_maximisers(residuals, descent, 10 * noise, rng)
        found = found or obstructions.find(descent, bounded)
    else:
        # Drift shrinks the block that stands in the way of a maximum, and rounding grows with it,
        # so after a long drift only a split at the level of the first noise counts.
        generic = residuals.generic_verdict is Verdict.NONUNIQUE
        limit, split = (_NOISE_LIMIT, _GENERIC_SPLIT) if generic else (COARSEST, _SPLIT)
        found = obstructions.find(descent, bounded)
        if found is None and noise < limit:
            found = many_maximisers(residuals, descent, 10 * first_noise + split, rng)
    if not found and len(residuals.dims) > 2 and (witness := _witness_in_slices(residuals, rng)):
        return Evidence(Verdict.UNBOUNDED, witness)
    return found


def _witness_of_shape(residuals: Residuals, rng: np.random.Generator) -> Witness | None:
    dims, count, shape = residuals.dims, residuals.count, residuals.samples.axes.shape
    if not count:
        return completed({0: np.eye(shape[0])}, shape, 0.0)
    if max(dims) ** 2 > count * residuals.size:
        return dependence(residuals, dims.index(max(dims)))[0]
    if len(dims) > 2:
        return _witness_in_slices(residuals, rng)
    return castling.witness_of_shape(residuals)


def _witness_in_slices(residuals: Residuals, rng: np.random.Generator) -> Witness | None:
    """A tensor's likelihood is unbounded if that of its slices along some two axes is."""
    sketch = residuals.sketch(rng)
    rounding = residuals.rounding * (1 + float(residuals.offsets.mean())) ** 0.5
    for a, b in combinations(range(len(residuals.dims)), 2):
        shape = (residuals.dims[a], residuals.dims[b])
        slices = np.moveaxis(sketch, (a + 1, b + 1), (-2, -1)).reshape(-1, *shape)
        samples = Samples(slices, Axes.plain(shape))
        part = Residuals(samples, MeanDesign("zero", 0), np.zeros((0, prod(shape))), rounding)
        found = judge(part, _SLICE_RESIDUAL, None, rng)
        if found.verdict is Verdict.UNBOUNDED and found.witness is not None:
            witness = witness_for(residuals, {a: found.witness.rows, b: found.witness.columns})
            if witness.error <= min(10 * found.witness.error + 1e-13, COARSEST):
                return witness
    return None
