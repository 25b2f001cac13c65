import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis_tests.oracle import ar1, coloured, normal, ratio
from scipy import stats

import kronfit as kf
from kronfit.matrix.hypothesis.subsets import bounded, largest_blocks
from kronfit.matrix.samples.means import ConstantAlong, Regression


def statistic(Y, *arguments, **options):
    return kf.test_factor(Y, *arguments, simulations=1, **options).statistic


@pytest.mark.parametrize("name", ["famafrench", "vegf", "weather"])
def test_reference_statistics(shared, name):
    case = json.loads((shared / "reference/matrix.json").read_text())[name]
    Y = np.load(shared / "data/matrix" / case["data"])
    Y = Y[~np.isnan(Y).any((1, 2))]
    for key, expected in case["factor_lrt_tensr"].items():
        side, null = key.split("_")
        assert statistic(Y, 1 if side == "rows" else 2, null) == pytest.approx(expected, rel=1e-8)
    if "columns_ar1_MixMatrix" in case:
        expected = 2 * (case["loglik"] - case["columns_ar1_MixMatrix"]["loglik"])
        assert statistic(Y, 2, "ar1") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("null", ["identity", "diagonal", "cs", "ar1"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((6, 4, 3), 1),
        ((30, 4, 3), 2),  # more samples than cells
        ((2, 5, 4), 2),  # castles down to nothing
        ((3, 8, 3), 2),  # castles under the null too
        ((2, 4, 4), 1),  # a square pair
        ((7, 3, 18), 1),  # castles along the other axis, which is the last
        ((9, 3, 18), 2),  # a long axis takes other paths
        ((3, 4, 3, 2), 2),
        ((1, 4, 3, 4), 3),
    ],
)
def test_statistic_matches_plain_flip_flop(shape, axis, null):
    Y = normal(*shape)
    expected = ratio(Y, axis, null)
    assert statistic(Y, axis, null, mean="zero") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("alternative", ["diagonal", "cs", "ar1"])
def test_structured_alternative_needs_no_subsets(alternative):
    Y = normal(2, 3, 20)
    result = kf.test_factor(Y, 2, alternative=alternative, mean="zero", simulations=19)
    assert result.statistic == pytest.approx(ratio(Y, 2, "identity", alternative), rel=1e-6)
    assert not result.notes
    assert result.df == (19 if alternative == "diagonal" else 1)


@pytest.mark.parametrize("null", ["identity", "diagonal", "cs", "ar1"])
def test_agrees_with_two_fits_and_lags_come_from_the_labels(null):
    times = [1, 2, 3, 6, 10]
    Y = coloured(normal(12, 3, 5), np.eye(3), np.linalg.cholesky(ar1(0.7, times)))
    Y = xr.DataArray(Y, {"year": times}, ("id", "site", "year")).isel(year=[3, 0, 4, 1, 2])
    expected = 2 * (kf.mle(Y).loglik - kf.mle(Y, structure={"year": null}).loglik)
    assert statistic(Y, "year", null) == pytest.approx(expected, rel=1e-6)
    table = Y.to_dataframe("y").reset_index().sample(frac=1, random_state=0)
    columns = {"sample": "id", "axes": ["site", "year"], "value": "y"}
    assert statistic(table, "year", null, **columns) == pytest.approx(expected, rel=1e-6)


@given(st.integers(0, 9999), st.integers(3, 9), st.integers(2, 5), st.integers(2, 6))
def test_the_null_law_has_no_parameters(seed, n, rows, columns):
    Y = normal(n, rows, columns, seed=seed)
    whole = largest_blocks((rows, columns), n - 1, 1).block[0] == rows
    left = normal(rows, rows, seed=seed + 1) if whole else np.diag(np.arange(1.0, rows + 1))
    moved = coloured(Y, left, np.diag(np.geomspace(1e-6, 1e6, columns)))
    assert statistic(moved, 2, "diagonal") == pytest.approx(statistic(Y, 2, "diagonal"), 1e-6, 1e-6)


def test_units_and_means_do_not_matter():
    Y = normal(5, 6, 4)
    moved = coloured(Y + 100 * normal(6, 4), np.diag(np.geomspace(1e-8, 1e8, 6)), 1e6 * np.eye(4))
    for null in ("identity", "ar1"):
        a, b = (kf.test_factor(data, 2, null, simulations=99) for data in (Y, moved))
        assert a.statistic == pytest.approx(b.statistic, rel=1e-7)
        assert a.pvalue == b.pvalue


def test_regression_mean():
    Y, X = normal(9, 4, 3), normal(9, 2, seed=1)
    design = np.column_stack([np.ones(9), X])
    residuals = coloured(Y[None], np.eye(9) - design @ np.linalg.pinv(design))[0]
    shifted = Y + np.tensordot(X, normal(2, 4, 3), 1)
    for null in ("diagonal", "ar1"):
        found = statistic(shifted, 1, null, mean=Regression(X))
        assert found == pytest.approx(ratio(residuals, 1, null), rel=1e-6)


def test_a_given_matrix_as_the_null():
    Y, known = normal(8, 3, 4), ar1(0.6, 4) * np.outer([1, 2, 3, 4], [1, 2, 3, 4])
    moved = coloured(Y, np.eye(3), np.linalg.cholesky(known))
    assert statistic(moved, 2, 7 * known) == pytest.approx(statistic(Y, 2))
    labelled = xr.DataArray(moved, {"c": list("wxyz")}, ("a", "b", "c"))
    frame = pd.DataFrame(known, list("wxyz"), list("wxyz")).iloc[::-1, ::-1]
    assert statistic(labelled, "c", frame) == pytest.approx(statistic(Y, 2))


def test_exact_pvalue_approaches_chi_square_only_for_large_n():
    Y = normal(2000, 4, 3, seed=3)
    exact, rough = kf.test_factor(Y, 1, simulations=9999), kf.test_factor(Y, 1, method="chi2")
    assert "exact Monte Carlo" in exact.method
    assert rough.pvalue == pytest.approx(stats.chi2.sf(exact.statistic, 9))
    assert abs(exact.pvalue - rough.pvalue) < 4 * exact.mc_error


@pytest.mark.parametrize(("null", "shape"), [("diagonal", (3, 4, 11)), ("cs", (4, 3, 4))])
def test_pvalues_are_uniform_under_the_null(null, shape):
    size = shape[2]
    factor = np.diag(np.arange(1.0, size + 1)) if null == "diagonal" else 0.8 + 0.2 * np.eye(size)
    roots = normal(shape[1], shape[1]), np.linalg.cholesky(factor)
    pvalues = [
        kf.test_factor(
            coloured(normal(*shape, seed=s), *roots), 2, null, simulations=49, rng=s
        ).pvalue
        for s in range(1, 121)
    ]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.01


def test_bootstrap_allows_for_heavy_tails():
    root = np.linalg.cholesky(ar1(0.6, 5))
    pvalues = []
    for seed in range(40):
        scales = np.sqrt(np.random.default_rng(seed).chisquare(4, (30, 1, 1)))
        Y = coloured(normal(30, 6, 5, seed=seed + 99), np.eye(6), root) / scales
        result = kf.test_factor(Y, 2, "ar1", simulations=19, rng=seed)
        pvalues.append(result.pvalue)
    assert "parametric bootstrap" in result.method
    assert 0.38 < np.mean(pvalues) < 0.67
    even = coloured(normal(30, 6, 5), np.eye(6), np.linalg.cholesky(0.6 + 0.4 * np.eye(5)))
    assert kf.test_factor(even, 2, "ar1", simulations=99).pvalue == 0.01


def test_column_subsets_when_the_likelihood_is_unbounded():
    Y = normal(2, 4, 11)
    result = kf.test_factor(Y, 2, mean="zero", simulations=99)
    assert result.details == {"subset_shape": (4, 8), "subsets": 2}
    parts = ratio(Y[..., :8], 2, "identity") + ratio(Y[..., 3:], 2, "identity")
    assert result.statistic == pytest.approx(parts)
    assert "2 subsets of 4 x 8" in result.notes[0]
    assert largest_blocks((4, 7), 2, 1).block == (4, 6)
    with pytest.raises(kf.NoTestError, match="no chi-square law"):
        kf.test_factor(Y, 2, mean="zero", method="chi2")


def test_row_subsets_are_combined_by_bonferroni():
    Y = normal(3, 20, 5)
    result = kf.test_factor(Y, 2, simulations=99)
    parts = [kf.test_factor(Y[:, i : i + 5], 2, simulations=399) for i in range(0, 20, 5)]
    assert result.statistic == pytest.approx(max(part.statistic for part in parts))
    assert result.pvalue == pytest.approx(min(1, 4 * min(part.pvalue for part in parts)))
    assert "Bonferroni" in result.notes[0]


@given(st.lists(st.integers(2, 300), min_size=2, max_size=3), st.integers(2, 5), st.booleans())
def test_subsets_exist_from_two_degrees_of_freedom_and_cover_every_cell(shape, dof, factor):
    blocks = largest_blocks(tuple(shape), dof, 1 if factor else None)
    assert bounded(blocks.block, dof)
    for axis, size in enumerate(shape):
        assert {i for window in blocks.windows(axis) for i in range(size)[window]} == {*range(size)}


def test_real_data_with_no_mle(shared):
    Y = np.load(shared / "data/matrix/mortality.npy")[[2, 10, 11]]
    for axis, block in ((1, (56, 49)), (2, (49, 49))):
        result = kf.test_factor(Y, axis, "diagonal", simulations=39)
        assert np.isfinite(result.statistic)
        assert result.details["subset_shape"] == block


@pytest.mark.parametrize("shape", [(2, 5, 5), (2, 3, 12), (1, 4, 4)])
def test_too_few_samples_point_to_the_square_test(shape):
    with pytest.raises(kf.NoTestError, match=r"kf\.test_square"):
        kf.test_factor(normal(*shape), 2)


def test_dependent_levels():
    Y = normal(9, 4, 3)
    extra = np.concatenate([Y, Y[:, :1] + Y[:, 2:3], np.full((9, 1, 3), 0.1)], axis=1)
    other = kf.test_factor(extra, 2, simulations=19)
    assert other.statistic == pytest.approx(statistic(Y, 2))
    assert "leaves out rows" in other.notes[0]
    for null in ("diagonal", "ar1"):
        own = kf.test_factor(extra[:, :5], 1, null, simulations=19)
        assert own.statistic == np.inf
        assert own.pvalue <= 0.05
    constant = extra[:, [0, 1, 5, 2, 3]]
    assert statistic(constant, 1, "diagonal") == pytest.approx(statistic(Y, 1, "diagonal"))
    assert statistic(constant, 1, "identity") == np.inf


def test_a_zero_block_is_refused():
    Y = normal(9, 4, 4)
    Y[:, :3, :2] = 0
    with pytest.raises(kf.NoTestError, match="zero on the block"):
        kf.test_factor(Y, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 0}, "no axis 0"),
        ({"null": "banded"}, "null must be"),
        ({"null": "cs", "alternative": "ar1"}, "not a special case"),
        ({"null": np.eye(5)}, "5 rows"),
        ({"method": "exact"}, "method must be"),
        ({"simulations": 0}, "simulations"),
        ({"workers": 0}, "workers"),
        ({"mean": ConstantAlong(1)}, "shared between cells"),
        ({"Y": normal(4, 3)}, r"Y\[None\]"),
        ({"Y": np.full((6, 4, 3), np.nan)}, "missing"),
        ({"Y": normal(6, 4, 1)}, "one level"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(kf.InputError, match=message):
        kf.test_factor(**{"Y": normal(6, 4, 3), "axis": 2, **options})


def test_a_missing_entry_is_named_by_its_labels():
    names = ["subject", "side", "day"]
    table = pd.MultiIndex.from_product([list("abcdef"), ["l", "r"], [1, 2, 3]], names=names)
    table = table.to_frame(index=False).assign(volt=np.random.default_rng(0).normal(size=36))
    with pytest.raises(kf.InputError, match="subject b, side l, day 2"):
        kf.core_shrinkage(table.drop(7), sample="subject", axes=names[1:], value="volt")
