import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kronfit.linalg.blas import along, matmul
from kronfit.linalg.krylov import conjugate_gradients, inverse_root
from kronfit.linalg.recursion import recur
from kronfit.linalg.symmetric import invert, invert_indefinite, root

SEEDS = st.integers(0, 10**6)


def positive(n, rng):
    a = rng.normal(size=(n, n + 3))
    return a @ a.T / n + 0.2 * np.eye(n)


@given(SEEDS, st.tuples(*[st.integers(0, 4)] * 3), st.sampled_from("CF"), st.sampled_from("CF"))
def test_matmul_in_any_order(seed, shape, first, second):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=shape[:2]).copy(first), rng.normal(size=shape[1:]).copy(second)
    np.testing.assert_allclose(matmul(a, b), a @ b, atol=1e-12)


@pytest.mark.parametrize("shape", [(2, 3, 4), (1, 5, 2), (3, 70, 80)])
@pytest.mark.parametrize("axis", range(3))
def test_along(shape, axis):
    rng = np.random.default_rng(0)
    x, matrix = rng.normal(size=shape), rng.normal(size=(shape[axis] + 1, shape[axis]))
    expected = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    np.testing.assert_allclose(along(matrix, x, axis), expected, atol=1e-11)


@pytest.mark.parametrize("n", [1, 7, 67, 150, 301])
def test_invert(n):
    a = positive(n, np.random.default_rng(n))
    inverse, logdet = invert(a.copy("F"))
    np.testing.assert_allclose(inverse @ a, np.eye(n), atol=1e-10)
    assert logdet == pytest.approx(np.linalg.slogdet(a)[1])


@given(SEEDS, st.integers(1, 12))
def test_invert_indefinite_counts_negative_eigenvalues(seed, n):
    a = np.random.default_rng(seed).normal(size=(n, n))
    a += a.T
    inverse, logdet, negative = invert_indefinite(a)
    np.testing.assert_allclose(inverse @ a, np.eye(n), atol=1e-7)
    assert logdet == pytest.approx(np.linalg.slogdet(a)[1], abs=1e-8)
    assert negative == (np.linalg.eigvalsh(a) < 0).sum()


def test_root_of_a_singular_matrix():
    a = np.random.default_rng(0).normal(size=(6, 3))
    lower = root(a @ a.T)
    assert lower.shape == (6, 3)
    np.testing.assert_allclose(lower @ lower.T, a @ a.T, atol=1e-12)


@pytest.mark.parametrize("steps", [9, 1003])
@pytest.mark.parametrize(
    ("width", "links"), [(3, 1), (3, 3), (20, 1), (20, 20), (150, 1), (150, 150)]
)
@pytest.mark.parametrize("backward", [False, True])
def test_recur_solves_the_bidiagonal_system(steps, width, links, backward):
    rng = np.random.default_rng(0)
    link, x = rng.uniform(-1, 1, (steps, links)), rng.normal(size=(2, steps, width))
    link[0] = 0
    y = recur(link, x.copy(), backward)
    moved = np.roll(link * y, -1, axis=1) if backward else link * np.roll(y, 1, axis=1)
    np.testing.assert_allclose(y - moved, x, atol=1e-12)


def test_krylov_methods():
    rng = np.random.default_rng(0)
    a, b = positive(40, rng), rng.normal(size=(3, 40))
    values, vectors = np.linalg.eigh(a)
    run = conjugate_gradients(lambda x: x @ a, b, 1e-9)
    np.testing.assert_allclose(run.solution @ a, b, atol=1e-7)
    np.testing.assert_allclose(run.quadrature(np.log), (b @ vectors) ** 2 @ np.log(values))
    expected = (b @ vectors / np.sqrt(values)) @ vectors.T
    np.testing.assert_allclose(inverse_root(lambda x: x @ a, b, 1e-9), expected, atol=1e-6)
    with pytest.raises(np.linalg.LinAlgError):
        conjugate_gradients(lambda x: -x, b, 1e-9)
