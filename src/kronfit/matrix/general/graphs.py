"""Sparse precision factors, by the graphical lasso along each axis in turn.

This is KGlasso (Tsiligkaridis, Hero and Zhou 2013), with the penalty put on the correlations as in
Gemini (Zhou 2014), so that units do not matter. Where the penalty is to be chosen, the
lasso only proposes graphs. Each is refitted without a penalty and pruned of its weak edges (Zhou,
Rutimann, Xu and Buhlmann 2011), and the extended BIC (Foygel and Drton 2010) picks one.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from math import log
from typing import Any, NamedTuple

import numpy as np

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import ConvergenceError, InputError, MissingExtraError, TooLargeError
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul
from kronfit.linalg.symmetric import cholesky, cholesky_or_none, invert
from kronfit.matrix.general.ascent import Ascent, ascend
from kronfit.matrix.general.factors import IdentityFactor
from kronfit.matrix.general.fitting import Problem, start
from kronfit.matrix.general.objective import GeneralModel, Iterate
from kronfit.matrix.samples.chunked import Axes, Sums
from kronfit.progress import progress

MOST_LEVELS = 1000
_GAMMA = 0.5  # the extended BIC's weight on the number of possible edges
_PATH = 0.7 ** np.arange(1, 20)  # penalties, as shares of the least that leaves no edge
_PATIENCE = 3  # penalties in a row that do worse, at which the search stops
_CHOOSING_ROUNDS, _ROUNDS, _TOLERANCE = 3, 200, 1e-4
_FIRST_WEIGHT = 0.05  # of the shrinkage that gives a start at any n


class SparseFit(NamedTuple):
    state: Ascent
    penalties: dict[int, float]
    edges: dict[int, Array]


def penalties_for(sparse: Any, axes: Axes, structure: tuple[str, ...]) -> dict[int, float | None]:
    """By axis, the penalty, or None where it is to be chosen."""
    if sparse is None:
        return {}
    if not isinstance(sparse, Mapping):
        raise InputError(f'Give sparse by axis, as in {{1: "ebic"}} or {{1: 0.1}}; got {sparse!r}.')
    found: dict[int, float | None] = {}
    for axis, given in sparse.items():
        k, chosen = axes.find(axis), isinstance(given, str) and given == "ebic"
        if structure[k] != "unstructured" or axes.shape[k] < 2:
            raise InputError(
                f"A sparse {axes.names[k]} axis needs several levels and no structure."
            )
        if axes.shape[k] > MOST_LEVELS:
            raise TooLargeError(f"A sparse axis may have {MOST_LEVELS:,} levels.")
        found[k] = None if chosen else number('A penalty, unless it is "ebic",', given, 0)
    return found


def fit_sparse(
    data: Problem, df: float, weight: float, asked: dict[int, float | None]
) -> SparseFit:
    model, point = start(data, df, max(weight, _FIRST_WEIGHT))
    model, penalties, edges, trace = replace(model, weight=weight), {}, {}, []
    with progress("Fitting the graphs") as report:
        for turn in range(_ROUNDS):
            before = point
            for k, given in asked.items():
                old, whitened = point.factors[k], model.at(point).covariances[k]
                covariance = matmul(matmul(old.root, whitened), old.root.T)
                sizes = np.sqrt(covariance.diagonal())
                correlations = covariance / sizes / sizes[:, None]
                if given is None and turn < _CHOOSING_ROUNDS:
                    fibres = _effective_fibres(model, point, k)
                    penalties[k], edges[k] = _chosen(correlations, fibres)
                if given is None:
                    precision = _refitted(correlations, edges[k])
                else:
                    penalties[k], precision = given, _lasso(correlations, given)
                if precision is None:
                    raise ConvergenceError(
                        f"The graphical lasso failed at the penalty {penalties[k]:.3g}, as it does "
                        "for nearly dependent levels. Give a larger one, or add shrinkage."
                    )
                edges[k] = _edges(precision)
                root = sizes[:, None] * cholesky(invert(precision)[0])
                factors = (*point.factors[:k], IdentityFactor(root), *point.factors[k + 1 :])
                growth = 2 * float(np.log(root.diagonal()).mean())
                point = replace(point, factors=factors, log_scale=point.log_scale + growth)
            state = ascend(model, point, _TOLERANCE / 100)
            model, point = state.model, state.point
            moves = (matmul(point.factors[k].whitener, before.factors[k].root) for k in asked)
            change = max(np.abs(move - np.eye(len(move))).max() for move in moves)
            trace.append((state.value.loglik, change))
            report.advance(note=f"change {change:.1e}")
            if state.failure or (change < _TOLERANCE and turn >= _CHOOSING_ROUNDS):
                return SparseFit(replace(state, trace=trace), penalties, edges)
    return SparseFit(state.failed(f"The graphs still changed after {_ROUNDS} rounds."), {}, {})


def _edges(precision: Array) -> Array:
    return (precision != 0) & ~np.eye(len(precision), dtype=bool)


def _lasso(correlations: Array, penalty: float) -> Array | None:
    """The precision matrix, or None where the solver breaks down."""
    try:
        from sklearn.covariance import graphical_lasso
        from sklearn.exceptions import ConvergenceWarning
    except ImportError as error:
        raise MissingExtraError.naming("sklearn", "A sparse factor") from error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        try:
            precision = graphical_lasso(correlations, penalty, tol=1e-6, enet_tol=1e-8)[1]
        except FloatingPointError:
            return None
    return None if cholesky_or_none(precision) is None else precision


def _chosen(correlations: Array, fibres: float) -> tuple[float, Array]:
    """The graph of least extended BIC, and the largest penalty that led to it."""
    m = len(correlations)
    cost, largest = log(fibres) + 4 * _GAMMA * log(m), np.abs(correlations - np.eye(m)).max()
    best, most, worse = (float(largest), np.zeros((m, m), bool)), 0.0, 0
    for penalty in largest * _PATH:
        precision = _lasso(correlations, penalty) if penalty * fibres**0.5 > 0.5 else None
        if precision is None or (precision := _refitted(correlations, _edges(precision))) is None:
            break
        squares = precision**2 / np.outer(precision.diagonal(), precision.diagonal())
        edges = _edges(precision) & (fibres * squares > cost * (1 - squares))
        if (precision := _refitted(correlations, edges)) is None:
            break
        score = fibres * np.linalg.slogdet(precision).logabsdet - cost * edges.sum() / 2
        if score > most + 1e-3:
            best, most, worse = (float(penalty), edges), score, 0
        elif (worse := worse + (score < most - cost)) >= _PATIENCE:
            break
    return best


def _refitted(correlations: Array, edges: Array) -> Array | None:
    """The MLE of the precision for this graph (Hastie, Tibshirani and Friedman 2009, 17.3.1)."""
    fitted, precision = correlations.copy(), np.zeros(correlations.shape)
    neighbours = list(map(np.flatnonzero, edges))
    try:
        for _ in range(_ROUNDS):
            before = fitted.copy()
            for j, own in enumerate(neighbours):
                slopes = np.linalg.solve(fitted[own][:, own], correlations[own, j])
                fitted[j] = fitted[:, j] = slopes @ fitted[own]
                fitted[j, j], left = 1.0, max(1 - slopes @ correlations[own, j], 1e-14)
                precision[j, own], precision[j, j] = -slopes / left, 1 / left
            if np.abs(fitted - before).max() < 1e-8:
                break
    except np.linalg.LinAlgError:  # too few vectors for a maximum
        return None
    precision = (precision + precision.T) / 2
    return None if cholesky_or_none(precision) is None else precision


def _effective_fibres(model: GeneralModel, point: Iterate, k: int) -> float:
    """The independent vectors that would fix the correlations as well as the samples do.

    It is less than the number of fibres where the samples differ more than the model allows.
    """
    samples, design, whiteners = model.samples, model.design, point.whiteners
    coefficients = model.coefficients + (0.0 if point.shift is None else point.shift)
    shape, n, m = samples.axes.shape, samples.n, samples.axes.shape[k]

    def squares(chunk: Array, first: int) -> Sums:
        residuals = np.nan_to_num(design.subtract(chunk, first, coefficients))
        z = unfold.each_along(whiteners, residuals.reshape(-1, *shape))
        grams = (unfold.gram(np.moveaxis(one, k, 0).reshape(m, -1), 0) for one in z)
        total, second = np.zeros((m, m)), np.zeros((m, m))
        for gram in grams:
            total, second = total + gram, second + gram**2
        return total, second

    total, second = samples.add_up(squares)
    spare = n - (0 if design.tied else design.rank)
    nominal = max(spare * samples.values.size / (n * m), 2.0)
    if spare < 3:
        return nominal
    variances = (second - total**2 / n) / np.outer(total.diagonal(), total.diagonal())
    spread = variances[~np.eye(m, dtype=bool)].mean() * n**2 / ((n - 1) * spare)
    return float(np.clip(1 / spread, 2.0, nominal))
