import json

import numpy as np
import pytest
from hypothesis_tests.oracle import ar1, coloured, core, covariance, normal
from numpy.testing import assert_allclose
from scipy import optimize, stats

import kronfit as kf
from kronfit.matrix.hypothesis import projection
from kronfit.matrix.hypothesis.separability import separability_departure
from kronfit.matrix.samples.means import Groups


def run(Y, **options):
    return kf.test_separability(Y, **{"simulations": 19, **options})


def noisy(n, seed=0):
    """A smooth field plus white noise, which is not separable."""
    roots = np.linalg.cholesky(ar1(0.9, 5)), np.linalg.cholesky(ar1(0.9, 4))
    return coloured(normal(n, 5, 4, seed=seed), *roots) + normal(n, 5, 4, seed=seed + 1)


@pytest.mark.parametrize("name", ["famafrench", "vegf", "weather"])
def test_reference_values(shared, name):
    case = json.loads((shared / "reference/matrix.json").read_text())[name]
    Y = np.load(shared / "data/matrix" / case["data"])
    Y = Y[~np.isnan(Y).any((1, 2))]
    table = case["projection_test_covsep"]
    for rows, columns, expected in zip(table["L1"], table["L2"], table["p"], strict=True):
        found = run(Y, method="projection-chi2", components=(rows, columns))
        assert found.pvalue == pytest.approx(expected, rel=1e-8, abs=1e-300)
    if "separability_lrt" in case:
        assert run(Y, method="lrt").statistic == pytest.approx(case["separability_lrt"], rel=1e-9)


@pytest.mark.parametrize("shape", [(12, 4, 3), (40, 4, 3), (14, 2, 3, 2)])
def test_likelihood_ratio_matches_dense(shape):
    Y = normal(*shape)
    rows = Y.reshape(len(Y), -1)
    fitted = covariance(Y, ["unstructured"] * (Y.ndim - 1))
    expected = len(Y) * (
        np.linalg.slogdet(fitted)[1] - np.linalg.slogdet(rows.T @ rows / len(Y))[1]
    )
    result = run(Y, method="lrt-chi2", mean="zero")
    assert result.statistic == pytest.approx(expected)
    assert result.df == (63 if len(shape) == 3 else 68)


@pytest.mark.parametrize(
    "shape", [(5, 4, 3), (3, 7, 4), (3, 9, 5), (2, 5, 5), (30, 3, 2), (3, 4, 3, 2)]
)
def test_core_statistic_matches_dense_and_is_invariant(shape):
    Y = normal(*shape)
    moved = coloured(Y, *(normal(m, m, seed=m) for m in shape[1:]))
    assert run(moved, method="core", mean="zero").statistic == pytest.approx(core(Y), rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "method"),
    [
        ((8, 4, 3), "Core-spectrum"),
        ((8, 2, 3), "Likelihood-ratio"),
        ((9, 4, 3), "Spatial-sign"),
        ((20, 30, 2), "Core-spectrum"),
        ((300, 2, 2), "Spatial-sign"),
        ((30, 2, 2, 2, 2, 2), "Spatial-sign"),
    ],
)
def test_default_follows_n(shape, method):
    result = run(normal(*shape))
    assert method in result.method
    assert ("normal" in result.assumptions) == ("exact" in result.method)
    assert json.loads(json.dumps(result.to_dict()))["details"]["share"] <= 1


@pytest.mark.parametrize("method", ["signs", "lrt", "core", "projection"])
def test_each_method_finds_a_nugget(method):
    assert run(noisy(300), method=method, simulations=99).pvalue == 0.01


def test_default_survives_heavy_tails_where_the_exact_test_does_not():
    rejected = {"auto": 0, "core": 0}
    for seed in range(30):
        scales = np.sqrt(np.random.default_rng(seed).chisquare(6, (40, 1, 1)))
        Y = coloured(normal(40, 5, 4, seed=seed + 50), ar1(0.5, 5), ar1(0.5, 4)) / scales
        for method in rejected:
            rejected[method] += run(Y, method=method, rng=seed).pvalue <= 0.05
    assert rejected["auto"] <= 3
    assert rejected["core"] >= 22


def test_projection_is_chi_square_for_large_normal_tensors():
    roots = [np.diag(np.sqrt(0.4 ** np.arange(m))) for m in (3, 4, 3)]
    batch = coloured(normal(600 * 400, 3, 4, 3), *roots).reshape(600, 400, 3, 4, 3)
    values = projection.statistic(batch, (2, 2, 1))
    assert stats.kstest(values, stats.chi2(4).cdf).pvalue > 0.01


@pytest.mark.parametrize("shape", [(30, 3), (120, 2)])
def test_default_holds_its_level_when_the_rows_are_independent(shape):
    roots = np.eye(shape[0]), np.linalg.cholesky(ar1(0.7, shape[1]))
    samples = [coloured(normal(25, *shape, seed=seed), *roots) for seed in range(12)]
    assert sum(run(Y).pvalue <= 0.05 for Y in samples) <= 1


@pytest.mark.parametrize("balanced", [False, True])
def test_thinning_a_long_axis_changes_nothing(balanced):
    Y = normal(5, 40, 3)
    thin = projection.thin(Y, (2, 2))
    assert thin.shape == (5, 15, 3)
    expected = projection.observe(Y, (2, 2), balanced)
    assert projection.observe(thin, (2, 2), balanced) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["auto", "projection"])
def test_wildly_different_units(method):
    result = run(noisy(300) * np.geomspace(1e-12, 1e12, 4), method=method, simulations=99)
    assert result.pvalue == 0.01
    assert ("standardised" in result.notes[0]) == (method == "projection")


def test_group_means_are_taken_out_of_every_resample():
    Y, groups = noisy(40), np.arange(40) % 3
    shifted = Y + 50 * normal(3, 5, 4)[groups]
    a, b = (run(data, mean=Groups(groups), simulations=199) for data in (Y, shifted))
    assert a.statistic == pytest.approx(b.statistic)
    assert a.pvalue == b.pvalue


@pytest.mark.parametrize("shape", [(3, 5, 4), (3, 4, 11), (5, 3, 12)])
def test_subsets_where_the_core_is_constant_or_undefined(shape):
    results = [run(normal(*shape, seed=seed)) for seed in (1, 2)]
    assert "subsets" in results[0].notes[0]
    assert results[0].statistic != pytest.approx(results[1].statistic)


def test_a_repeated_row_is_left_out_and_a_constant_cell_refutes():
    Y = normal(20, 3, 3)
    assert run(Y[:, [0, 1, 2, 2]]).statistic == pytest.approx(run(Y).statistic)
    Y[:, 0, 0] = 1
    assert run(Y, method="lrt").statistic == np.inf


@pytest.mark.parametrize("shape", [(7, 4, 3), (40, 2, 3), (4, 9, 8), (2, 30, 7)])
def test_departure_matches_the_rearranged_covariance(shape):
    Y = normal(*shape)
    rearranged = np.einsum("iab,icd->acbd", Y, Y).reshape(shape[1] ** 2, -1)
    squares = np.linalg.svdvals(rearranged) ** 2
    departure = separability_departure(Y, mean="zero", standardise=False)
    assert_allclose(departure.spectrum, squares[:5] / squares.sum(), rtol=1e-6)
    assert departure.share == departure.spectrum[0]


def test_departure_of_a_tensor():
    Y = normal(6, 2, 3, 2)
    rows = Y.reshape(6, -1)
    scatter = rows.T @ rows

    def misfit(x):
        parts = x[:4].reshape(2, 2), x[4:13].reshape(3, 3), x[13:].reshape(2, 2)
        return (scatter - np.kron(np.kron(*parts[:2]), parts[2])).ravel()

    best = optimize.least_squares(misfit, np.concatenate([np.eye(m).ravel() for m in (2, 3, 2)]))
    departure = separability_departure(Y, mean="zero", standardise=False)
    assert departure.share == pytest.approx(1 - 2 * best.cost / np.sum(scatter**2), rel=1e-6)
    assert departure.spectrum.shape == (3, 5)
    assert (departure.spectrum[:, 0] >= departure.share).all()


def test_an_exactly_separable_sample_is_fully_explained():
    Y = coloured(np.eye(72).reshape(72, 9, 8), normal(9, 9), normal(8, 8))
    assert_allclose(
        separability_departure(Y, mean="zero", standardise=False).spectrum,
        [1, 0, 0, 0, 0],
        atol=1e-9,
    )


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((12, 4, 3), {"method": "lrt"}, "NoTestError", "as many residual"),
        ((24, 4, 3), {"method": "projection"}, "NoTestError", "from 24"),
        ((99, 4, 3), {"components": 1}, "NoTestError", "from 199"),
        ((2, 4, 3), {}, "NoTestError", "test_square"),
        ((30, 4, 3), {"components": 3}, "InputError", "one less"),
        ((30, 4, 3), {"components": 2, "method": "core"}, "InputError", "belongs"),
        ((30, 4, 1), {}, "InputError", "two levels"),
        ((30, 4, 3), {"method": "best"}, "InputError", "method must"),
    ],
)
def test_refusals(shape, options, error, message):
    with pytest.raises(getattr(kf, error), match=message):
        run(normal(*shape), **options)
