"""Permutation tests that groups of samples have the same mean, or the same covariance.

Both compare the groups' averages of a vector made from each whitened sample. The sum of squares
between the groups leaves out each sample's product with itself (Chen and Qin 2010), and is
studentised, so that it also holds where the groups differ in size and in spread.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import helmert

from kronfit.arguments import number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg import unfold
from kronfit.linalg.blas import matmul
from kronfit.matrix.hypothesis.batch_fit import triangle
from kronfit.matrix.hypothesis.gaps import completed, null_fit
from kronfit.matrix.hypothesis.montecarlo import Simulation
from kronfit.matrix.hypothesis.replicates import Replicates, read_data
from kronfit.matrix.hypothesis.subsets import NoTestError
from kronfit.matrix.samples.means import Groups, MeanDesign
from kronfit.results import TestResult, check_simulations

SHRINKAGE = 0.05


def test_mean(
    Y: Any,
    groups: Any,
    *,
    shrinkage: float = SHRINKAGE,
    simulations: int = 999,
    rng: Seed = 0,
    workers: int | None = None,
    sample: Any = None,
    axes: Any = None,
    value: Any = None,
) -> TestResult:
    """Test that the groups have the same mean in every cell, by permuting their labels.

    `groups` has a label for each sample, or names a column. The samples are whitened by a fit that
    ignores the groups, with this `shrinkage`, so it exists at any n. `Y`, `sample`, `axes` and
    `value` are as in `mle`.
    """
    simulation = Simulation(check_simulations(simulations), rng, workers)
    data, codes = _grouped(Y, groups, 2, sample, axes, value)
    law, residuals = null_fit(replace(data, design=MeanDesign("free", 1)), None, _weight(shrinkage))
    return _permutation_test(
        law.terms(residuals).whitened.reshape(data.n, -1),
        codes,
        simulation,
        method="Permutation test of equal means, on whitened samples",
        null="the groups have the same mean",
        assumptions="independent samples. It is exact if the groups have one law, gaps included",
    )


def test_equal(
    Y: Any,
    groups: Any,
    axis: int | str | None = None,
    *,
    shrinkage: float = SHRINKAGE,
    simulations: int = 999,
    rng: Seed = 0,
    workers: int | None = None,
    sample: Any = None,
    axes: Any = None,
    value: Any = None,
) -> TestResult:
    """Test that the groups have the same Kronecker covariance, each about its own mean.

    With `axis`, only that axis's factor is compared, up to scale. What is permuted are small random
    blocks of samples, so the statistic depends on `rng`. The other arguments are as in `test_mean`.
    """
    generator, weight = generator_from(rng), _weight(shrinkage)
    simulation = Simulation(check_simulations(simulations), generator, workers)
    data, codes = _grouped(Y, groups, 4, sample, axes, value)
    tested = range(len(data.shape)) if axis is None else [data.axes.find(axis)]
    if axis is not None and data.shape[tested[0]] < 2:
        raise InputError("The axis has one level, so its factor has nothing to compare.")
    width = sum(data.shape[k] ** 2 for k in tested)
    require_memory(32.0 * data.n * width, "The samples' covariances", "Test one short axis.")
    data = completed(data, generator, None, weight)
    blocks, owners = _blocks(codes, generator)
    contrasts = helmert(blocks.shape[1]) @ data.residuals.reshape(data.n, -1)[blocks]
    pooled = replace(data, values=contrasts.reshape(-1, *data.shape), design=MeanDesign("zero", 0))
    law, residuals = null_fit(pooled, None, weight)
    z = law.terms(residuals).whitened.reshape(len(blocks), -1, *data.shape)
    sizes = np.maximum(unfold.row_squares(z.reshape(len(z), -1)), 1e-12)
    parts = [np.log(sizes)[:, None]] if axis is None else []
    for k in tested:  # each block's score for the factor, in the metric of the information
        rows = np.moveaxis(z, k + 2, 1).reshape(len(z), data.shape[k], -1)
        parts.append((rows @ rows.mT).reshape(len(z), -1) * (data.shape[k] ** 0.5 / sizes)[:, None])
    what = "covariance" if axis is None else f"factor on the {data.axes.names[tested[0]]} axis"
    return _permutation_test(
        np.hstack(parts),
        owners,
        simulation,
        method=f"Permutation test of equal covariances, on blocks of {blocks.shape[1]} samples",
        null=f"the groups have the same {what}",
        assumptions="independent samples. It is exact if the groups differ only in their means",
        notes=data.notes,
    )


test_mean.__test__ = test_equal.__test__ = False  # type: ignore[attr-defined]


def _weight(shrinkage: Any) -> float:
    return 1.0 if shrinkage == 1 else number("shrinkage", shrinkage, 0, 1)


def _blocks(codes: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Random blocks of samples from one group, all of one size, and the group of each.

    Residuals about a group's mean are dependent, and permuting them rejects too often. The
    differences within a block are free of the mean, and independent of those in other blocks.
    """
    counts = np.bincount(codes)
    size = max(2, round((counts.min() / 2) ** 0.5))
    members = (rng.permutation(np.flatnonzero(codes == group)) for group in range(len(counts)))
    blocks = np.concatenate([own[len(own) % size :] for own in members]).reshape(-1, size)
    return blocks, codes[blocks[:, 0]]


def _grouped(Y: Any, groups: Any, fewest: int, *layout: Any) -> tuple[Replicates, Array]:
    data = read_data(Y, groups if isinstance(groups, Groups) else Groups(groups), *layout)
    codes, terms = data.basis.argmax(axis=1), data.design.terms
    assert terms is not None
    if len(terms) < 2:
        raise InputError(
            f"All the samples are in the group {terms[0]}. The test needs two or more."
        )
    if (counts := np.bincount(codes)).min() < fewest:
        raise NoTestError(
            f"The test needs {fewest} samples in each group, and the group "
            f"{terms[counts.argmin()]} has {counts.min()}."
        )
    return data, codes


def _permutation_test(
    vectors: Array, codes: Array, simulation: Simulation, **words: Any
) -> TestResult:
    vectors, counts, n = vectors - vectors.mean(axis=0), np.bincount(codes), len(codes)
    if vectors.shape[1] > n:  # only their inner products matter
        vectors = np.ascontiguousarray(triangle(vectors.T).T)
    squares, shares = unfold.row_squares(vectors), counts / n

    def statistic(labels: Array) -> Array:
        members = (labels[:, None] == np.arange(len(counts))[:, None]).reshape(-1, n).astype(float)
        between = unfold.row_squares(matmul(members, vectors)).reshape(len(labels), -1) / counts
        within = ((members @ squares).reshape(between.shape) - between) / (counts - 1)
        excess = between.sum(axis=1) - within @ (1 - shares)
        own = (1 - shares) ** 2 * counts / (counts - 1) - shares**2
        return excess / np.sqrt(np.maximum(within**2 @ own + (within @ shares) ** 2, 1e-300))

    def draw(count: int, rng: np.random.Generator) -> Array:
        return rng.permuted(np.tile(codes, (count, 1)), axis=1)

    law = simulation.run(statistic, draw, n * len(counts))
    return TestResult.from_simulations(statistic(codes[None])[0], law, **words)
