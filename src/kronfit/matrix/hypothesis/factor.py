"""Likelihood-ratio tests of the structure of one factor."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from kronfit.arguments import one_of
from kronfit.arrays import Array, Seed
from kronfit.errors import InputError
from kronfit.linalg.blas import along
from kronfit.matrix.general.structures import on_levels, parameter_count, with_lags
from kronfit.matrix.hypothesis import montecarlo
from kronfit.matrix.hypothesis.batch_fit import drop_in_logdet, fit, one_structured
from kronfit.matrix.hypothesis.gaps import completed
from kronfit.matrix.hypothesis.montecarlo import Draw, MonteCarloTest, Simulation
from kronfit.matrix.hypothesis.patterns import Pattern
from kronfit.matrix.hypothesis.replicates import Replicates, read_data
from kronfit.matrix.hypothesis.subsets import (
    Blocks,
    NoTestError,
    Shape,
    bounded,
    informative,
    largest_blocks,
)
from kronfit.matrix.samples.chunked import Axes
from kronfit.results import TestResult, check_simulations
from kronfit.text import option

NULLS = {
    "identity": "a multiple of the identity",
    "diagonal": "diagonal",
    "cs": "compound symmetric",
    "ar1": "AR(1)",
}
NORMAL = "independent normal samples with a separable covariance"
REWEIGHTINGS = 4
_FEW, _MANY_DF = 49, 200  # simulations that suffice, from these degrees of freedom


def test_factor(
    Y: Any,
    axis: int | str,
    null: Any = "identity",
    *,
    alternative: str = "unstructured",
    mean: Any = "free",
    method: str = "auto",
    simulations: int | None = None,
    rng: Seed = 0,
    workers: int | None = None,
    sample: Any = None,
    axes: Any = None,
    value: Any = None,
) -> TestResult:
    """Test that the factor of one axis has the structure `null`, the others being unstructured.

    `axis` counts as in `Y` (1 for rows), or is a name. `null` is "identity", "diagonal", "cs",
    "ar1", or a matrix known up to scale. The p-value is the exact Monte Carlo one where the null
    law is free of parameters, and otherwise a parametric bootstrap; `method="chi2"` asks for the
    large-sample one. There are 999 `simulations` by default, or 49 and a fitted chi-square law if
    the samples are so large that this is as good. `Y`, `mean`, `sample`, `axes` and `value` are
    as in `mle`.
    """
    one_of("method", method, ("auto", "chi2"))
    count = check_simulations(montecarlo.SIMULATIONS if simulations is None else simulations)
    data = read_data(Y, mean, sample, axes, value)
    at = data.axes.find(axis)
    described = NULLS.get(null) if isinstance(null, str) else "a multiple of the given matrix"
    whitener, structure = None, null
    if not isinstance(null, str):
        whitener, null = _whitener(data, at, null, alternative), "identity"
    require_nested(null, alternative, data.shape[at])
    if "ar1" in (null, alternative):
        data = replace(data, axes=with_lags(data.axes, [at]))

    data = completed(data, rng, {at + 1: structure})

    def plan(data: Replicates) -> Ratio:
        times = tuple(data.axes.lags[at].times) if at in data.axes.lags else ()
        return Ratio(data.shape, data.n, data.dof, at, null, alternative, times)

    data = data.screened(
        lambda data: plan(data).blocks,
        at,
        structured=alternative != "unstructured",
        any_variances=null == "diagonal",
    )
    ratio = plan(data)
    test = ratio.test()
    samples = data.standardise(data.contrasts(), None if null == "diagonal" else at)
    if whitener is not None:
        samples = along(whitener, samples, at + 1)
    observed = math.inf if data.refuted else test.observe(samples)
    claim = f"the factor of the {data.axes.names[at]} axis is {described}"
    words: dict[str, Any] = {"null": claim, "notes": data.notes}
    title = f"Likelihood-ratio test, {null} against {alternative}"
    if method == "chi2":
        if not ratio.blocks.whole:
            raise NoTestError(
                "With so few samples the likelihood ratio of the whole is infinite or constant, so "
                f"it has no chi-square law. {option('method', 'auto')} tests subsets."
            )
        needs = f"{NORMAL}, and a large n; in small samples it rejects far too often"
        return montecarlo.chi_square(observed, ratio.df, title, assumptions=needs, **words)
    words["df"] = ratio.df if ratio.blocks.whole else None
    if data.refuted and not ratio.pivotal:
        return TestResult(observed, 0.0, title, assumptions=NORMAL, **words)
    if ratio.pivotal:
        draw, how, assumptions = None, "exact Monte Carlo", NORMAL
    else:
        draw, how = ratio.fitted_null(data), "parametric bootstrap"
        assumptions = "independent samples with a separable covariance, normal up to a scale each"
    if simulations is None and ratio.is_large:
        law = test.null_law(Simulation(_FEW, rng, workers), draw)
        if np.isfinite(law).all():
            how = f"{title}, chi-square law fitted to {how} draws"
            figures = montecarlo.smoothed(observed, law)
            return TestResult(**figures, method=how, assumptions=assumptions, **words)
    law = test.null_law(Simulation(count, rng, workers), draw)
    return test.result(observed, law, method=f"{title}, {how}", assumptions=assumptions, **words)


test_factor.__test__ = False  # type: ignore[attr-defined]


def require_nested(null: str, alternative: str, size: int) -> None:
    one_of("null", null, NULLS)
    one_of("alternative", alternative, (*NULLS, "unstructured"))
    if null == alternative or (null != "identity" and alternative != "unstructured"):
        raise InputError(
            f"The structure {null!r} is not a special case of {alternative!r}, so there is no "
            "likelihood-ratio test between them. Compare the AIC of two kf.mle fits."
        )
    if size < 2:
        raise InputError("The axis has one level, so its factor has no structure to test.")


class Ratio:
    """Twice the log-likelihood ratio, added over the windows of the tested axis.

    It is taken on the whole shape if it is finite there, and else on the largest subsets.
    """

    def __init__(
        self, shape: Shape, n: int, dof: int, axis: int, null: str, alternative: str, times: Any
    ) -> None:
        if shape[axis] < 2:
            raise NoTestError("One usable level is left on the axis, so there is nothing to test.")
        self.n, self.dof, self.axis = n, dof, axis
        self.null, self.alternative = (
            Pattern(kind, times if kind == "ar1" else ()) for kind in (null, alternative)
        )
        if alternative != "unstructured" and _has_maximum(shape, dof, axis, self.alternative):
            self.blocks = Blocks(shape, shape, axis)
        else:
            self.blocks = largest_blocks(shape, dof, axis)

    @property
    def df(self) -> int:
        size = self.blocks.block[self.axis]
        return parameter_count(self.alternative.kind, size) - parameter_count(self.null.kind, size)

    @property
    def pivotal(self) -> bool:
        """Whether maps that leave the statistic alone take white data to every null law.

        Compound symmetry has such maps, which scale the mean of the levels and the rest apart,
        but they mix the windows.
        """
        one_window = len(self.blocks.windows(self.axis)) == 1
        return self.null.kind in ("identity", "diagonal") or (self.null.kind == "cs" and one_window)

    @property
    def is_large(self) -> bool:
        """Whether simulation is slow, and the null law a sum of very many like terms."""
        shape = self.blocks.shape
        ample = self.dof * math.prod(shape) >= 2 * max(shape) ** 2
        rows = min(self.dof, math.prod(shape)) if self.pivotal else self.dof
        whole = self.blocks.whole and self.df >= _MANY_DF
        return whole and ample and montecarlo.is_costly(rows, shape)

    def test(self) -> MonteCarloTest:
        return MonteCarloTest(self, self.blocks, self.dof)

    def __call__(self, batch: Array, accuracy: float) -> Array:
        weight = self.n * math.prod(self.blocks.block)
        tolerance = accuracy * math.sqrt(2 * self.df) / weight
        total = np.zeros(len(batch))
        for window in self.blocks.windows(self.axis):
            part = batch[(slice(None),) * (self.axis + 2) + (window,)]
            pair = self.null.on(window), self.alternative.on(window)
            total += weight * drop_in_logdet(part, self.axis, *pair, tolerance)
        return total

    def fitted_null(self, data: Replicates) -> Draw:
        """A sampler of the null model, with the fitted factor and a fitted scale for each sample.

        The scales keep the test valid for heavy tails. They are found by a few reweightings towards
        Tyler's (1987) estimator, because a plain fit adapts to the largest samples and hides them.
        """
        groups = self.blocks.stack(data.standardise(data.residuals, self.axis))
        structures = one_structured(len(data.shape), self.axis, self.null)
        variances = np.ones(data.n)
        for _ in range(REWEIGHTINGS):
            weighted = np.moveaxis(np.moveaxis(groups, 1, -1) / np.sqrt(variances), -1, 1)
            fitted = fit(weighted, structures, 1e-5, castle=False)
            variances *= (fitted.white() ** 2).reshape(len(groups), data.n, -1).mean((0, 2))
            variances = np.maximum(variances / variances.mean(), 1e-6)
        # Taking out the mean has mixed the samples, and so evened out their scales.
        leverage = (data.basis**2).sum(axis=1)
        variances = (variances * self.dof / data.n - leverage) / np.maximum(1 - 2 * leverage, 1 / 3)
        roots = fitted.roots[self.axis]
        assert roots is not None
        roots = roots / np.linalg.norm(roots, axis=(1, 2), keepdims=True)
        root = np.linalg.cholesky((roots @ roots.mT).mean(axis=0))
        scales = np.sqrt(np.maximum(variances, 0.02))
        shape, axis, design = self.blocks.group_shape, self.axis, data.design

        def draw(count: int, rng: np.random.Generator) -> Array:
            white = rng.standard_normal((len(scales), count, math.prod(shape)))
            white *= scales[:, None, None] / np.linalg.norm(white, axis=2, keepdims=True)
            coloured = along(root, white.reshape(-1, count, *shape), axis + 2)
            # The data sets pass for one more axis, so that the mean is taken out of all at once.
            return (
                Replicates(coloured, Axes.plain(coloured.shape[1:]), design)
                .contrasts()
                .swapaxes(0, 1)
            )

        return draw


def _has_maximum(shape: Shape, dof: int, axis: int, structure: Pattern) -> bool:
    """For a structured factor there is no formula, so fit a few data sets in general position."""
    if dof < 1 or not informative(shape, dof, axis):
        return False
    if bounded(shape, dof):
        return True
    others = [m for k, m in enumerate(shape) if k != axis]
    if not bounded(others, dof * shape[axis]):
        return False
    trials = montecarlo.draw_white(dof, shape, 3, np.random.default_rng(0))
    found = fit(trials, one_structured(len(shape), axis, structure), 1e-7, steps=400)
    return bool(
        np.isfinite(found.logdet).all() and np.allclose(found.logdet, found.last_logdet, atol=1e-6)
    )


def _whitener(data: Replicates, axis: int, matrix: Any, alternative: str) -> Array:
    if alternative != "unstructured":
        raise InputError(
            f"A given matrix can be tested only against {option('alternative', 'unstructured')}."
        )
    factor = on_levels(matrix, data.axes, axis, "The null matrix")
    return factor.whiten(np.eye(factor.size))
