"""The power of a test, and the number of samples that it needs, by simulation."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from kronfit.arguments import one_of, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import InputError, TooLargeError
from kronfit.limits import require_memory
from kronfit.linalg.blas import matmul
from kronfit.linalg.kronecker import Kronecker
from kronfit.matrix.hypothesis import separability, signs
from kronfit.matrix.hypothesis.factor import Ratio, require_nested
from kronfit.matrix.hypothesis.montecarlo import (
    MonteCarloTest,
    Simulation,
    accuracy_for,
    draw_white,
)
from kronfit.matrix.hypothesis.replicates import Replicates, read_data
from kronfit.matrix.hypothesis.square import square_test
from kronfit.matrix.hypothesis.subsets import NoTestError, Shape
from kronfit.matrix.samples.means import Regression
from kronfit.matrix.theory.thresholds import by, checked_shape, samples_lost
from kronfit.parallel import seeded_map
from kronfit.results import check_simulations

MAX_N, MAX_N_BOOTSTRAP = 100_000, 1000
EXACT_REPLICATES, BOOTSTRAP_REPLICATES = 2000, 200


@dataclass(frozen=True, repr=False)
class Power:
    """The share of simulated studies of `n` samples that rejected, and its Monte Carlo error."""

    n: int
    power: float
    mc_error: float
    level: float
    replicates: int
    method: str
    truth: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        return (
            f"With n = {self.n}, the power at the {100 * self.level:g}% level is {self.power:.1%} "
            f"(Monte Carlo error {self.mc_error:.1%}, {self.replicates} simulated studies).\n"
            f"Test: {self.method}.\nTruth: normal samples; {self.truth}."
        )

    __repr__ = summary


def power(
    shape: Iterable[int],
    n: int,
    *,
    test: str = "factor",
    correlation: float = 0.3,
    covariance: Any = None,
    axis: int | None = None,
    null: str = "identity",
    alternative: str = "unstructured",
    method: str = "auto",
    mean: Any = "free",
    level: float = 0.05,
    replicates: int | None = None,
    rng: Seed = 0,
    workers: int | None = None,
) -> Power:
    """How often a test rejects, for `n` normal samples of this shape.

    `test` is "factor" (with `axis`, by default the last, `null` and `alternative`),
    "separability" (with `method`) or "square". The truth is `covariance`: a `Kronecker`, a list of
    them to be added, or a matrix over the cells. Without it, `correlation` sets a standard one,
    which the result describes. `mean` is "free", "zero" or the rank of a regression design.
    """
    shape, n = checked_shape(shape), whole_number("n", n)
    one_of("test", test, ("factor", "separability", "square"))
    one_of("method", method, separability.METHODS[:5] if test == "separability" else ("auto",))
    _fraction("level", level, 0.001)
    at = len(shape) - 1 if axis is None else whole_number("axis", axis) - 1
    if at >= len(shape):
        raise InputError(f"axis must be from 1 to {len(shape)}, as in the data; got {axis}.")
    lost = samples_lost(mean)
    dof = n - lost
    resampled: Callable[[Replicates, Simulation], float] | None = None
    if test == "factor":
        require_nested(null, alternative, shape[at])
        ratio = Ratio(shape, n, dof, at, null, alternative, tuple(range(shape[at])))
        exact = ratio.test()
        name = f"likelihood ratio on axis {at + 1}, {null} against {alternative}"
        resampled = None if ratio.pivotal else partial(_factor_pvalue, ratio)
    elif test == "separability":
        separability.require_axes(shape)
        method = separability.default_method(shape, dof) if method == "auto" else method
        name = f"separability, method {method!r}"
        if method in ("projection", "signs"):
            resampled = _projection_pvalue if method == "projection" else _sign_pvalue
        else:
            exact = separability.exact_test(method, shape, n, dof)
    else:
        if n != 1 or shape != (shape[0],) * 2:
            raise InputError(f"The square test takes n = 1 square matrix; got {n} of {by(shape)}.")
        exact, name = square_test(shape[0], False), "dependence in one square matrix"
    if covariance is None:
        terms, truth = _standard_truth(test, shape, at, null, correlation)
    else:
        terms, truth = _given_truth(covariance, shape), "the given covariance"

    generator = generator_from(rng)
    default = EXACT_REPLICATES if resampled is None else BOOTSTRAP_REPLICATES
    count = check_simulations(default if replicates is None else replicates, "replicates")
    simulations = math.ceil(5 / level) - 1
    if resampled is None:
        # The null law has no parameters, so one simulation of it serves every study.
        law = exact.null_law(Simulation(max(count, simulations), generator, workers))
        statistics = _statistics(exact, terms, Simulation(count, generator, workers))
        pvalues = [exact.pvalue(float(value), law)[0] for value in statistics]
        if not exact.blocks.whole:
            name += f", on subsets of {by(exact.blocks.block)}"
    else:
        if dof < 2:
            raise NoTestError(f"The mean leaves {dof} residual degrees of freedom; a test needs 2.")
        groups = np.arange(n)[:, None] % max(lost, 1) == np.arange(lost)
        design = Regression(groups.astype(float)) if lost > 1 else ("zero", "free")[lost]

        def study(_: int, rng: np.random.Generator) -> float:
            data = read_data(_draw(terms, (n, *shape), 1, rng)[0], design)
            return resampled(data, Simulation(simulations, rng))

        pvalues = seeded_map(study, range(count), rng=generator, workers=workers)
    rate = float(np.mean(np.array(pvalues) <= level))
    # An exact test's critical value is simulated too, which adds about as much error again.
    variance = rate * (1 - rate) / count * (2 if resampled is None else 1)
    return Power(n, rate, math.sqrt(variance), float(level), count, name, truth)


def samples_for_power(shape: Iterable[int], target: float = 0.8, **options: Any) -> Power:
    """The `power` at the smallest n found to reach `target`. It takes the options of `power`.

    The search doubles n and then bisects, with the same seed at each n. For the default test of
    separability it starts where that becomes the sign test.
    """
    shape = checked_shape(shape)
    _fraction("target", target, 0.01)
    if options.get("test") == "square":
        raise InputError("The square test uses one matrix. Call power() with n = 1 at each size.")
    options["rng"] = int(generator_from(options.get("rng", 0)).integers(2**63))
    lost = samples_lost(options.get("mean", "free"))

    def enough(n: int) -> Power | None:
        try:
            found = power(shape, n, **options)
        except NoTestError:
            return None
        return found if found.power >= target else None

    # A bootstrap's cost grows with n, and an exact test's does not.
    if options.get("test") == "separability":
        exact = options.get("method") in ("lrt", "core")
    else:
        exact = options.get("null") != "ar1"
    low, high, limit = lost, lost + 2, MAX_N if exact else MAX_N_BOOTSTRAP
    if options.get("test") == "separability" and options.get("method", "auto") == "auto":
        separability.require_axes(shape)
        high = lost + signs.signs_from(shape)
    while (best := enough(high)) is None:
        if high >= limit:
            raise TooLargeError(
                f"The power is still below {target:.0%} at n = {high:,}, where the search stops. "
                "The departure is very small, or the test is blind to it. power() takes any n."
            )
        low, high = high, 2 * high
    while high - low > max(1, high // 100):
        middle = (low + high) // 2
        if found := enough(middle):
            high, best = middle, found
        else:
            low = middle
    return best


def _fraction(name: str, value: Any, margin: float) -> None:
    if not isinstance(value, Real) or not margin <= float(value) <= 1 - margin:
        raise InputError(f"{name} must be from {margin} to {1 - margin}; got {value!r}.")


def _standard_truth(
    test: str, shape: Shape, axis: int, null: str, rho: float
) -> tuple[list[Kronecker], str]:
    if not isinstance(rho, Real) or not -1 < rho < 1:
        raise InputError(f"correlation must lie between -1 and 1; got {rho!r}.")
    require_memory(64.0 * sum(m * m for m in shape), f"A study of {by(shape)}", "Use fewer levels.")
    white = {f"axis {k}": np.eye(m) for k, m in enumerate(shape, start=1)}
    lags = {name: np.abs(np.subtract.outer(*[np.arange(len(m))] * 2)) for name, m in white.items()}
    decaying = {name: float(rho) ** lag for name, lag in lags.items()}
    if test == "square":
        return [Kronecker(decaying)], f"AR(1) correlation {rho:g} along both axes"
    if test == "separability":
        text = f"AR(1) correlation {rho:g} along every axis, plus white noise of equal variance"
        return [Kronecker(decaying), Kronecker(white)], text
    name = f"axis {axis + 1}"
    if null == "ar1":
        even = np.where(lags[name] == 0, 1.0, rho)
        return [Kronecker(white | {name: even})], f"correlation {rho:g} between all of {name}"
    return [Kronecker(white | {name: decaying[name]})], f"AR(1) correlation {rho:g} along {name}"


def _given_truth(covariance: Any, shape: Shape) -> list[Kronecker]:
    several = isinstance(covariance, list | tuple) and any(
        isinstance(c, Kronecker) for c in covariance
    )
    terms = [
        term if isinstance(term, Kronecker) else Kronecker({"covariance": term})
        for term in (covariance if several else [covariance])
    ]
    for term in terms:
        if term.sizes not in (shape, (math.prod(shape),)):
            raise InputError(f"The covariance has sizes {by(term.sizes)}, not {by(shape)}.")
    return terms


def _draw(terms: list[Kronecker], shape: Shape, count: int, rng: np.random.Generator) -> Array:
    """`count` data sets; `shape` begins with the number of samples."""
    draws = [term.sample(count * shape[0], rng=rng) for term in terms]
    return np.sum(draws, axis=0).reshape(count, *shape)


def _statistics(test: MonteCarloTest, terms: list[Kronecker], studies: Simulation) -> Array:
    """The statistic of each study, whose covariance is the sum of `terms`."""
    dof, shape, cells = test.dof, test.blocks.shape, math.prod(test.blocks.shape)
    statistic = partial(test.of_groups, accuracy=accuracy_for(studies.size))
    if dof <= cells:
        return studies.run(statistic, partial(_draw, terms, (dof, *shape)), dof * cells).max(axis=1)
    root = Kronecker({"covariance": sum(term.dense() for term in terms)}).cholesky().dense()

    def draw(count: int, rng: np.random.Generator) -> Array:
        white = draw_white(dof, shape, count, rng)
        return matmul(white.reshape(-1, cells), root.T).reshape(white.shape)

    return studies.run(statistic, draw, cells * cells).max(axis=1)


def _factor_pvalue(ratio: Ratio, data: Replicates, simulation: Simulation) -> float:
    test = ratio.test()
    law = test.null_law(simulation, ratio.fitted_null(data))
    return test.pvalue(test.observe(data.contrasts()), law)[0]


def _sign_pvalue(data: Replicates, simulation: Simulation) -> float:
    return separability.sign_test(data, simulation).pvalue


def _projection_pvalue(data: Replicates, simulation: Simulation) -> float:
    return separability.projection_test(data, "projection", None, simulation).pvalue
