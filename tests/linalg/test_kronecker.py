import pickle
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.sparse.linalg import cg

from kronfit.errors import InputError, TooLargeError
from kronfit.linalg.kronecker import Kronecker


def covariance(size, rng):
    root = rng.standard_normal((size, size + 3))
    return root @ root.T / size


def example(sizes=(3, 4, 2), seed=0):
    rng = np.random.default_rng(seed)
    factors = {name: covariance(m, rng) for name, m in zip("abcd", sizes, strict=False)}
    return Kronecker(factors, 1.7), 1.7 * reduce(np.kron, factors.values())


def lags(rho, size):
    return rho ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def test_first_row_is_time_major():
    cov = Kronecker({"time": lags(0.5, 3), "site": [[1, 0.4], [0.4, 1]]}, variance=4)
    assert_allclose(cov.dense()[0], [4, 1.6, 2, 0.8, 1, 0.4])
    assert_allclose(cov.reorder("site", "time").dense()[0], [4, 2, 1, 1.6, 0.8, 0.4])


def test_entry_two_km_and_two_steps_apart():
    km = np.array([0.0, 2.0, 7.0])
    space = np.exp(-np.abs(np.subtract.outer(km, km)) / 3)
    cov = Kronecker({"time": lags(0.6, 4), "site": space}, variance=2.25)
    value = cov.entry({"time": 1, "site": 0}, {"site": 1, "time": 3})
    assert value == pytest.approx(0.4159, abs=5e-5)


def test_row_four_column_three():
    space = [[1, 0.5, 0.1], [0.5, 1, 0.3], [0.1, 0.3, 1]]
    cov = Kronecker({"time": lags(0.7, 2), "site": space}, variance=1.5)
    assert cov.dense()[3, 2] == pytest.approx(0.105)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 999))
def test_algebra_matches_dense(sizes, seed):
    cov, dense = example(sizes, seed)
    block = np.random.default_rng(seed).standard_normal((len(dense), 3))
    close = {"rtol": 1e-7, "atol": 1e-9}
    assert_allclose(cov.dense(), dense)
    for b in (block, block[:, 0], np.asfortranarray(block), block[:, :0]):
        assert_allclose(cov @ b, dense @ b, **close)
        assert_allclose(dense @ cov.solve(b), b, **close)
    assert_allclose(block.T @ cov, block.T @ dense, **close)
    assert_allclose(cov @ (1j * block), 1j * dense @ block, **close)
    assert_allclose(cov.logdet(), np.linalg.slogdet(dense)[1], **close)
    assert_allclose(cov.inverse().dense() @ dense, np.eye(len(dense)), **close)
    assert_allclose(cov.eigenvalues(), np.linalg.eigvalsh(dense), **close)
    assert_allclose(cov.diagonal(), np.diag(dense))
    normal = stats.multivariate_normal(block[:, 0], dense)
    assert_allclose(cov.logpdf(block.T, mean=block[:, 0]), normal.logpdf(block.T), **close)
    assert_allclose(cov.logpdf(block[:, 1], block[:, 0]), normal.logpdf(block[:, 1]), **close)


def test_cholesky_factor_is_an_operator_too():
    cov, dense = example()
    root, lower = cov.cholesky(), np.linalg.cholesky(dense)
    b = np.arange(24.0)
    assert_allclose(root.dense(), lower, atol=1e-12)
    assert_allclose(root.T @ b, lower.T @ b)
    assert_allclose(lower @ root.solve(b), b, atol=1e-10)
    assert_allclose(lower.T @ root.T.solve(b), b, atol=1e-10)
    assert_allclose(root.inverse() @ b, root.solve(b))
    assert root.logdet() == pytest.approx(cov.logdet() / 2)


def test_reorder_block_and_select():
    cov, dense = example()
    order = cov.permutation("c", "a", "b")
    assert_allclose(cov.reorder("c", "a", "b").dense(), dense[np.ix_(order, order)])
    grid = dense.reshape(3, 4, 2, 3, 4, 2)
    assert (cov.factors["b"] < 0).any()
    for i, j in np.ndindex(4, 4):
        assert_allclose(cov.block("b", i, j).dense(), grid[:, i, :, :, j].reshape(6, 6))
    keep = np.arange(24).reshape(3, 4, 2)[:, [3, 1]].ravel()
    smaller = cov.select({"b": [3, 1]})
    assert_allclose(smaller.dense(), dense[np.ix_(keep, keep)])
    assert smaller.labels == {"b": (3, 1)}


@pytest.mark.parametrize(("sizes", "count"), [((3, 4, 2), 60), ((3, 4, 2), 1), ((40, 50, 45), 30)])
def test_observed_cells_with_repeats(sizes, count):
    rng = np.random.default_rng(1)
    factors = {name: rng.standard_normal((m, m)) for name, m in zip("abc", sizes, strict=True)}
    table = pd.DataFrame({name: rng.integers(len(f), size=count) for name, f in factors.items()})
    table = pd.concat([table, table[:2]])
    dense = 2 * np.prod([f[np.ix_(table[a], table[a])] for a, f in factors.items()], axis=0)
    cells = Kronecker(factors, 2).cells(table)
    block = rng.standard_normal((len(table), 3))
    assert_allclose(cells.dense(), dense)
    assert_allclose(cells.diagonal(), np.diag(dense))
    assert_allclose(cells @ block, dense @ block)
    assert_allclose(cells.T @ block[:, 0], dense.T @ block[:, 0])


def test_samples_have_the_covariance_even_if_singular():
    cov = Kronecker({"time": lags(0.6, 3), "site": [[1, 2, 0], [2, 4, 0], [0, 0, 1]]}, 2)
    assert_allclose(np.cov(cov.sample(100_000).T), cov.dense(), atol=0.12)
    assert_array_equal(cov.sample(), cov.sample(2)[0])
    assert not np.array_equal(cov.sample(), cov.sample(rng=1))
    cells = cov.cells({"time": [2, 0, 2], "site": [1, 0, 1]})
    assert_allclose(np.cov(cells.sample(100_000).T), cells.dense(), atol=0.12)


@pytest.mark.parametrize("seed", range(20))
def test_singular_factor_refuses_to_solve(seed):
    root = np.random.default_rng(seed).standard_normal((5, 4))
    cov = Kronecker({"time": np.eye(2), "site": root @ root.T})
    assert cov.check().ok
    assert cov.check()["site"].rank == 4
    assert_allclose(cov @ np.ones(10), cov.dense().sum(axis=1))
    b = np.ones(10)
    for call in (
        lambda: cov.solve(b),
        lambda: cov.logpdf(b),
        cov.logdet,
        cov.inverse,
        cov.cholesky,
    ):
        with pytest.raises(InputError, match="'site' is singular"):
            call()


def test_units_do_not_make_a_factor_singular():
    scale = np.array([1e-8, 1, 1e8])
    cov = Kronecker({"a": lags(0.5, 3) * np.outer(scale, scale)})
    assert cov.check()["a"].rank == 3
    assert_allclose(cov.solve(scale) * scale, np.linalg.solve(lags(0.5, 3), np.ones(3)))


def test_check_names_each_fault():
    faulty = {"skew": [[1, 0.5], [0, 1]], "wide": [[1, 2], [2, 1]], "big": 2 * np.eye(3)}
    report = Kronecker(faulty).check()
    assert not report
    assert str(report).splitlines() == [
        "skew: 2 x 2, NOT symmetric, unit diagonal, NOT positive semidefinite",
        "wide: 2 x 2, symmetric, unit diagonal, NOT positive semidefinite",
        "big: 3 x 3, symmetric, diagonal not 1, positive definite",
    ]
    for name, message in [("skew", "not symmetric"), ("wide", "not positive semidefinite")]:
        with pytest.raises(InputError, match=message):
            Kronecker({name: faulty[name]}).sample()


def test_labels_come_from_frames_and_are_never_positions():
    sites = pd.DataFrame([[1, 0.4], [0.4, 2]], index=["x", "y"], columns=["x", "y"])
    cov = Kronecker({"year": lags(0.5, 3), "site": sites[["y", "x"]]}, labels={"year": [2, 1, 5]})
    assert cov.labels == {"year": (2, 1, 5), "site": ("x", "y")}
    assert cov.entry({"year": 2, "site": "y"}, {"year": 5, "site": "y"}) == 0.5
    assert cov.inverse().reorder("site", "year").labels == cov.labels
    with pytest.raises(InputError, match="'year' has no 0"):
        cov.block("year", 0, 1)


def test_dates_and_coordinates_as_labels():
    days = pd.date_range("2020-01-01", periods=3)
    labels = {"day": days.to_numpy(), "site": np.array([[0.0, 1.0], [2.0, 3.0]])}
    cov = Kronecker({"day": lags(0.5, 3), "site": sparse.eye_array(2)}, labels=labels)
    cells = cov.cells({"day": pd.Series(days[[0, 2]]), "site": [(2, 3), (2, 3)]})
    assert_allclose(cells.dense(), lags(0.25, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Kronecker([np.eye(2)]), "by name"),
        (lambda: Kronecker({"a": np.ones((2, 3))}), "square"),
        (lambda: Kronecker({"a": [[1, np.nan], [0, 1]]}), r"position \[0, 1\]"),
        (lambda: Kronecker({"a": [["x"]]}), "real numbers"),
        (lambda: Kronecker({"a": np.eye(2)}, -1), "variance"),
        (lambda: Kronecker({"a": np.eye(2)}, 0).logdet(), "variance is 0"),
        (lambda: Kronecker({"a": np.eye(2)}, labels={"a": [1, 1]}), "distinct"),
        (lambda: Kronecker({"a": np.eye(2)}, labels={"b": [1, 2]}), "no axis 'b'"),
        (lambda: Kronecker({"a": pd.DataFrame([[1]], ["x"], ["y"])}), "differ in labels"),
        (lambda: example()[0].solve(np.ones((3, 4, 2))), "ravel"),
        (lambda: example()[0].reorder("a", "a", "b"), "once"),
        (lambda: example()[0].cells({"a": [0], "b": [0]}), "once"),
        (lambda: example()[0].cells({"a": [0], "b": [0], "c": [0, 1]}), "lengths"),
        (lambda: example()[0].cells({"a": [0], "b": [-1], "c": [0]}), "has no -1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_large_grid_is_never_formed():
    cov = Kronecker({"time": lags(0.5, 500), "site": lags(0.3, 600)})
    x = cov.sample()
    assert_allclose(cov @ cov.solve(x), x, atol=1e-10)
    with pytest.raises(TooLargeError, match="GB"):
        cov.dense()


def test_is_a_scipy_operator_that_owns_its_factors():
    matrix = lags(0.5, 4)
    cov = Kronecker({"a": matrix, "b": lags(0.2, 3)})
    before = cov.dense()
    matrix[0, 0] = 9
    assert_array_equal(pickle.loads(pickle.dumps(cov)).dense(), before)
    assert_allclose(cg(cov, np.ones(12), rtol=1e-12)[0], cov.solve(np.ones(12)))
