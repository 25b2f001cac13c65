"""Choosing the weight of the penalty by cross-validation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import outer
from kronfit.linalg.masked import in_memory
from kronfit.matrix.general.ascent import ascend
from kronfit.matrix.general.fitting import Problem, start, target_of
from kronfit.matrix.general.likelihood import Density
from kronfit.matrix.general.structures import FactorModel
from kronfit.matrix.samples.chunked import Axes, Samples
from kronfit.matrix.samples.means import MeanDesign
from kronfit.matrix.samples.whitened import Whitened, laid_out
from kronfit.text import option

WEIGHTS = (1.0, 0.85, 0.7, 0.5, 0.35, 0.2, 0.1, 0.05, 0.02, 0.01, 3e-3, 1e-3, 1e-4, 1e-5, 1e-6)
FOLDS = 5
_CELLS_HELD_OUT = 200
_SWEEPS, _SETTLED = 100, 1e-3  # the change of the log-determinant per cell at which sweeps stop


def _independent_residuals(data: Problem, df: float) -> Array:
    samples, design, residuals = data.samples, data.design, data.residuals
    if residuals is not None and (df == inf or residuals.count < 2):
        return residuals.gathered(standard=False).reshape(residuals.count, -1)
    # A rotation would mix the gaps or the outliers into all samples.
    flat = in_memory(samples.values, float).reshape(samples.n, -1)
    return design.subtract(flat, 0, data.coefficients)


def _by_ascent(data: Problem, df: float) -> Iterator[list[Array]]:
    """The whiteners for each weight in turn, each started from the last."""
    model, point = start(data, df, WEIGHTS[0])
    for weight in WEIGHTS:
        point = ascend(replace(model, weight=weight), point, 1e-3 * weight**0.5, 200).point
        yield point.whiteners


def _by_sweeps(data: Problem) -> Iterator[list[Array]]:
    """The same for complete normal samples, by flip-flop on the blend, in single precision."""
    scales, shape = [variances**-0.5 for variances in target_of(data)], data.variances.shape
    standard = laid_out(data.samples.values * outer(scales)).astype(np.float32)
    white, traces = Whitened([standard], shape, data.samples.n, 0.0), np.ones(len(shape))
    for weight in WEIGHTS:
        for _ in range(_SWEEPS):
            before = white.objective()
            for k in range(len(shape)):
                (blend,) = white.half_grams([k])
                blend *= 1 - weight
                share = weight * float(np.prod(np.delete(traces, k)))
                white.whiten(k, blend + share * unfold.half_gram(white.whiteners[k], 0))
                traces[k] = unfold.norm(white.whiteners[k]) ** 2 / shape[k]
            if abs(white.objective() - before) < _SETTLED:
                break
        yield [a * scale for a, scale in zip(white.whiteners, scales, strict=True)]


def _scores(
    residuals: Array, axes: Axes, models: Sequence[FactorModel], df: float, held_out: Array, _: Any
) -> Array:
    """The log density of what is held out, for each weight until that clearly gets worse."""
    if len(residuals) > 1:
        train, test, known = np.delete(residuals, held_out, axis=0), residuals[held_out], None
    else:
        train, test = residuals.copy(), residuals
        train[0, held_out] = np.nan
        known, df = train, inf
    data = Problem(Samples(train.reshape(-1, *axes.shape), axes), MeanDesign("zero", 0), models)
    scores = np.full(len(WEIGHTS), -inf)
    if not data.variances.any():
        return np.zeros(len(WEIGHTS))
    plain = {*data.structure} == {"unstructured"} and data.observed is None and df == inf
    for i, whiteners in enumerate(_by_sweeps(data) if plain else _by_ascent(data, df)):
        law = Density(whiteners, df)
        scores[i] = law.terms(test.copy()).logpdf.sum()
        if known is not None:
            scores[i] -= law.terms(known.copy()).logpdf.sum()
        if i >= np.argmax(scores) + 4:
            break
    return scores


def choose_weight(data: Problem, df: float, rng: np.random.Generator) -> tuple[float, Array]:
    """The best weight, and each weight with its held-out log-likelihood.

    Samples are held out where there are at least two, and otherwise cells of the only one.
    """
    from kronfit.parallel import seeded_map  # joblib is slow to import

    advice = f"Give {option('shrinkage')} a number."
    require_memory(32 * data.samples.values.size, "Cross-validation", advice)
    residuals = _independent_residuals(data, df)
    if len(residuals) > 1:
        folds = np.array_split(rng.permutation(len(residuals)), min(FOLDS, len(residuals)))
    else:
        cells = rng.permutation(np.flatnonzero(~np.isnan(residuals[0])))
        if len(cells) < 2:
            raise InputError(f"There is too little to cross-validate. {advice}")
        folds = [part[:_CELLS_HELD_OUT] for part in np.array_split(cells, min(FOLDS, len(cells)))]
    score = partial(_scores, residuals, data.samples.axes, data.models, df)
    totals = np.sum(seeded_map(score, folds, title="Cross-validating"), axis=0)
    table = np.column_stack([WEIGHTS, totals])
    return WEIGHTS[int(np.argmax(totals))], table[np.isfinite(totals)]
