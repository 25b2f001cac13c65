"""The calls that work in place on blocks of matrices, and the threads that they allow."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kronfit.linalg import cores, symmetric
from kronfit.linalg.blas import allowed_threads, matmul, summed_gram, transposed
from kronfit.linalg.cores import in_parallel

LAYOUTS = [
    lambda m: m,
    np.asfortranarray,
    lambda m: np.pad(m, 3)[3:-3, 3:-3],
    lambda m: np.asfortranarray(np.pad(m, 2))[2:-2, 2:-2],
    lambda m: np.repeat(m, 2, axis=1)[:, ::2],
    lambda m: m[::-1].copy()[::-1],
    lambda m: m.astype(m.dtype.newbyteorder()),
]
layouts, dtypes = st.sampled_from(LAYOUTS), st.sampled_from([np.float32, np.float64])


@given(st.tuples(*[st.sampled_from([1, 2, 131, 190])] * 3), layouts, layouts, dtypes)
@settings(max_examples=150)
def test_products_in_any_layout(shape, first, second, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=size).astype(dtype) for size in (shape[:2], shape[1:]))
    np.testing.assert_allclose(matmul(first(a), second(b)), a @ b, atol=1e-4)
    np.testing.assert_array_equal(transposed(first(a)), a.T)
    np.testing.assert_allclose(
        summed_gram(np.stack([a, 2 * a]), np.array([1.0, -1])), -3 * a @ a.T, atol=2e-3
    )


@given(st.sampled_from([1, 64, 65, 113, 301]), layouts, dtypes)
def test_inverses_in_any_layout(n, layout, dtype):
    half = np.random.default_rng(n).normal(size=(n, 2 * n))
    matrix = (half @ half.T / n).astype(dtype)
    kept = layout(matrix.copy())
    np.testing.assert_allclose(
        symmetric.cholesky_or_none(kept), np.linalg.cholesky(matrix), atol=1e-4
    )
    np.testing.assert_array_equal(kept, matrix)
    inverse, logdet = symmetric.invert(kept)
    np.testing.assert_allclose(inverse @ matrix, np.eye(n), atol=1e-4)
    assert logdet == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-3)
    assert symmetric.cholesky_or_none(layout(-matrix)) is None


@pytest.mark.parametrize("positive", [0, 4, 9])
def test_a_factor_with_signs(positive):
    lower = np.tril(np.random.default_rng(0).random((9, 9))) + np.eye(9)
    signs = np.where(np.arange(9) < positive, 1, -1)
    np.testing.assert_allclose(
        symmetric.signed_cholesky(lower * signs @ lower.T, positive), lower, atol=1e-12
    )


def test_workers_keep_the_order_and_the_error_state_and_pass_errors_on():
    def work(k):
        assert allowed_threads() == 1 and threading.current_thread() is not threading.main_thread()
        return np.float64(k) / 0

    with np.errstate(all="ignore"):
        assert in_parallel(work, [1, -1, 2], 2) == [np.inf, -np.inf, np.inf]
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        in_parallel(work, [1, -1, 2], 2)


def test_a_product_shared_between_cores_is_the_same(monkeypatch):
    monkeypatch.setattr(cores, "WORTH_SHARING", 0)
    monkeypatch.setattr(cores, "spare_workers", lambda order: 3)
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in ((8, 5), (5, 7)))
    np.testing.assert_allclose(cores.shared_matmul(a, b), a @ b, atol=1e-12)
