"""Tests that the covariance of replicated matrices or tensors is a Kronecker product."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kronfit.arguments import one_of, whole_number
from kronfit.arrays import Array, Seed
from kronfit.errors import InputError
from kronfit.matrix.general.structures import parameter_count
from kronfit.matrix.hypothesis import projection, signs
from kronfit.matrix.hypothesis.batch_fit import fit
from kronfit.matrix.hypothesis.departure import TERMS, Departure, measure
from kronfit.matrix.hypothesis.gaps import completed
from kronfit.matrix.hypothesis.montecarlo import (
    SIMULATIONS,
    MonteCarloTest,
    Simulation,
    chi_square,
    compress,
    is_costly,
)
from kronfit.matrix.hypothesis.patterns import UNSTRUCTURED
from kronfit.matrix.hypothesis.replicates import Replicates, read_data
from kronfit.matrix.hypothesis.subsets import Blocks, NoTestError, Shape, largest_blocks
from kronfit.matrix.theory.thresholds import by
from kronfit.results import TestResult, check_simulations
from kronfit.text import option

METHODS = ("auto", "signs", "lrt", "core", "projection", "lrt-chi2", "projection-chi2")
NULL = "the covariance is separable"
LARGE_N = "many independent normal samples{}; otherwise it rejects far too often"
NORMAL = "independent normal samples; with heavy tails it rejects far too often"
TITLES = {
    "lrt": "Likelihood-ratio test of separability",
    "core": "Core-spectrum test of separability",
    "projection": "Studentised projection test of separability",
}
# The residual degrees of freedom from which the bootstrap runs. One projection alone needs more.
# benchmarks/test_sizes.py measures the size at both, and the power below.
BOOTSTRAP_FROM = 24
SINGLE_PROJECTION_FROM = 199
_FEWER = 199  # simulations of the sign test, where each is costly


def test_separability(
    Y: Any,
    *,
    method: str = "auto",
    components: int | Sequence[int] | None = None,
    mean: Any = "free",
    simulations: int | None = None,
    rng: Seed = 0,
    workers: int | None = None,
    sample: Any = None,
    axes: Any = None,
    value: Any = None,
) -> TestResult:
    """Test that the covariance of the samples is a Kronecker product.

    The default is the spatial-sign test, which survives heavy tails, from 9 samples or twice as
    many as the MLE needs. Below that it is an exact test for normal data: "lrt" if there are more
    samples than cells, and otherwise "core". `components` sets how many leading eigenvectors of
    each axis the projection test uses. There are 999 `simulations` by default, or 199 for the sign
    test on large samples. `details` holds the size of the departure, as `separability_departure`
    gives it. `Y`, `mean`, `sample`, `axes` and `value` are as in `mle`.
    """
    one_of("method", method, METHODS)
    simulation = Simulation(
        check_simulations(SIMULATIONS if simulations is None else simulations), rng, workers
    )
    data = read_data(Y, mean, sample, axes, value)
    require_axes(data.shape)
    data = completed(data, rng)
    if components is not None and method == "auto":
        method = "projection"
    if method == "auto":
        method = default_method(data.shape, data.dof)
    if method.startswith("projection"):
        result = projection_test(data, method, components, simulation)
    elif components is not None:
        raise InputError(
            f"{option('components')} belongs to the projection test, not to {method!r}."
        )
    elif method == "signs":
        if simulations is None and is_costly(
            signs.simulated_samples(data.dof, data.shape), data.shape
        ):
            simulation = simulation._replace(size=_FEWER)
        result = sign_test(data, simulation)
    else:
        result = _normal_test(data, method, simulation)
    departure = measure(data.standardise(data.contrasts()))
    return replace(
        result,
        notes=(*result.notes, str(departure)),
        details={**result.details, **departure.to_dict()},
    )


test_separability.__test__ = False  # type: ignore[attr-defined]


def separability_departure(
    Y: Any,
    *,
    terms: int = TERMS,
    standardise: bool = True,
    mean: Any = "free",
    sample: Any = None,
    axes: Any = None,
    value: Any = None,
) -> Departure:
    """The share of the sample covariance that the nearest Kronecker product, and each further
    term, explains. It needs no MLE. Without `standardise` it depends on the levels' units."""
    data = read_data(Y, mean, sample, axes, value)
    require_axes(data.shape)
    data = completed(data, 0)
    samples = data.standardise(data.contrasts()) if standardise else data.contrasts()
    return measure(samples, whole_number("terms", terms))


def require_axes(shape: Shape) -> None:
    if len(shape) < 2 or min(shape) < 2:
        raise InputError(
            f"Separability needs two axes or more, each with two levels or more; a sample has "
            f"shape {by(shape)}. Drop any axis of length 1."
        )


def default_method(shape: Shape, dof: int) -> str:
    if dof >= signs.signs_from(shape):
        return "signs"
    return "lrt" if dof >= math.prod(shape) else "core"


def sign_test(data: Replicates, simulation: Simulation) -> TestResult:
    if data.dof < (least := signs.signs_from(data.shape)):
        raise NoTestError(
            f"For {by(data.shape)} the sign test needs {least} residual degrees of freedom, and "
            f"there are {data.dof}. Leave out {option('method')} to get a test for normal data."
        )
    data = data.screened(lambda data: Blocks(data.shape, data.shape))
    if min(data.shape) < 2:
        raise NoTestError(f"Only {by(data.shape)} levels are usable, so there is nothing to test.")
    samples = signs.independent(data)
    observed, trends = signs.observe(samples)
    return TestResult.from_simulations(
        observed,
        signs.null_law(len(samples), trends, simulation),
        method="Spatial-sign test of separability, Monte Carlo",
        null=NULL,
        assumptions="independent samples, each elliptical with any tails",
        notes=data.notes,
    )


def bootstrap_from(components: Shape) -> int:
    return BOOTSTRAP_FROM if math.prod(components) > 1 else SINGLE_PROJECTION_FROM


def projection_test(
    data: Replicates, method: str, components: Any, simulation: Simulation
) -> TestResult:
    counts = projection.checked_components(components, data.shape)
    words: dict[str, Any] = {"null": NULL, "details": {"components": counts}, "notes": data.notes}
    title = f"{TITLES['projection']} ({by(counts)} components)"
    residuals, balanced = projection.thin(data.residuals, counts), method == "projection"
    observed = float(projection.statistic(residuals[None], counts, balanced=balanced)[0])
    if math.isnan(observed):
        residuals = projection.thin(data.standardise(data.residuals), counts)
        observed = projection.observe(residuals, counts, balanced)
        words["notes"] += ("A few levels held all the variance, so the levels were standardised.",)
    if method == "projection-chi2":
        needs = LARGE_N.format(", and factors with well separated leading eigenvalues")
        return chi_square(observed, math.prod(counts), title, assumptions=needs, **words)
    if data.dof < (least := bootstrap_from(counts)):
        raise NoTestError(
            f"With {by(counts)} components the bootstrap can be trusted from {least} residual "
            f"degrees of freedom, and there are {data.dof}. Leave out {option('method')} and "
            f"{option('components')} to get a test that is valid at this n."
        )
    return TestResult.from_simulations(
        observed,
        projection.bootstrap(residuals, data.basis, counts, simulation),
        method=f"{title}, empirical bootstrap",
        assumptions="independent, identically distributed errors with finite fourth moments. It "
        "is conservative, and sees only departures along the leading components",
        **words,
    )


def exact_test(method: str, shape: Shape, n: int, dof: int) -> MonteCarloTest:
    """The "lrt" or "core" test for this shape."""
    cells = math.prod(shape)
    if method == "core":
        return MonteCarloTest(_core, largest_blocks(shape, dof), dof)
    if dof < cells:
        raise NoTestError(
            f"The likelihood ratio needs as many residual degrees of freedom as cells ({cells:,}), "
            f"and there are {dof}. {option('method', 'core')} works with fewer."
        )
    return MonteCarloTest(partial(_ratio, n), Blocks(shape, shape), dof)


def _normal_test(data: Replicates, method: str, simulation: Simulation) -> TestResult:
    kind = method.removesuffix("-chi2")
    data = data.screened(lambda data: exact_test(kind, data.shape, data.n, data.dof).blocks)
    test, notes = exact_test(kind, data.shape, data.n, data.dof), data.notes
    df = _df(data.shape) if kind == "lrt" else None
    if df == 0:
        raise NoTestError(f"Only {by(data.shape)} levels are usable, so there is nothing to test.")
    samples = compress(data.standardise(data.contrasts()))
    if kind == "lrt" and _singular(samples):
        observed = math.inf
        notes += ("Some cells are constant or linearly dependent, as no separable law allows.",)
    else:
        observed = test.observe(samples)
    if df is not None and method != kind:
        title, needs = TITLES[kind], LARGE_N.format("")
        return chi_square(observed, df, title, null=NULL, assumptions=needs, notes=notes)
    return test.result(
        observed,
        test.null_law(simulation),
        notes,
        method=f"{TITLES[kind]}, exact Monte Carlo",
        null=NULL,
        assumptions=NORMAL,
        df=df,
    )


def _df(shape: Shape) -> int:
    count = partial(parameter_count, "unstructured")
    return count(math.prod(shape)) - sum(map(count, shape))


def _singular(samples: Array) -> bool:
    """Judged after whitening by the Kronecker MLE, which takes out the factors' conditioning."""
    structures = [UNSTRUCTURED] * (samples.ndim - 1)
    white = fit(samples[None], structures, 0.0, castle=False).white().reshape(len(samples), -1)
    return bool(np.linalg.matrix_rank(white, rtol=1e-11) < len(white))


def _ratio(n: int, batch: Array, accuracy: float) -> Array:
    count, cells, *shape = batch.shape  # one stand-in sample a cell
    tolerance = accuracy * math.sqrt(2 * _df(tuple(shape))) / (n * cells)
    separable = fit(batch, [UNSTRUCTURED] * len(shape), tolerance).logdet
    free = fit(batch.reshape(count, cells, cells), [UNSTRUCTURED], tolerance).logdet
    return n * cells * np.maximum(separable - free, 0)


def _core(batch: Array, accuracy: float) -> Array:
    """tr(C^2) / cells - 1, for the sample covariance C of data whitened by the Kronecker MLE.

    C has the spectrum of the samples' Gram matrix. Castling only multiplies that matrix's
    departure from a multiple of the identity, by `contraction`. Sung and Hoff (2025) test
    separability by this spectrum.
    """
    count, samples, *shape = batch.shape
    # This statistic is not stationary at the MLE: its error is the root of the log-determinant's.
    fitted = fit(batch, [UNSTRUCTURED] * len(shape), accuracy**2 / batch[0].size)
    rows = fitted.white().reshape(count, samples, -1)
    gram = rows @ rows.mT
    excess = np.einsum("bij,bij->b", gram, gram) / np.einsum("bii->b", gram) ** 2 - 1 / samples
    value = math.prod(shape) * (1 / samples + fitted.contraction**2 * excess) - 1
    return np.where(np.isfinite(fitted.logdet), value, np.nan)
