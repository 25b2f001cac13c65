"""The sparse factorisation against dense algebra, on random graphs."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from kronfit.linalg import fronts
from kronfit.linalg.multifrontal import SparseCholesky


@given(st.integers(1, 260), st.floats(0, 8), st.sampled_from([1, 5, 80]), st.integers(0, 10**6))
def test_any_graph(n, degree, leaf, seed):
    rng = np.random.default_rng(seed)
    matrix = np.triu(rng.normal(size=(n, n)) * (rng.random((n, n)) < degree / n), 1)
    matrix += matrix.T
    matrix += np.diag(np.abs(matrix).sum(axis=1) + 0.1)
    i, j = np.nonzero(np.triu(matrix))
    with mock.patch.object(fronts, "LEAF", leaf):
        plan = fronts.Fronts(i, j, n)
    factor, inverse = SparseCholesky(plan, matrix[i, j]), np.linalg.inv(matrix)
    assert factor.logdet == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-8)
    b = rng.normal(size=(n, 3))
    np.testing.assert_allclose(factor.solve(b), inverse @ b, atol=1e-9)
    np.testing.assert_allclose(factor.inverse_at_entries(), inverse[i, j], atol=1e-9)
    for count in (20, 300, 900):  # by solves, and by factorising again
        v = rng.normal(size=(count, n)) * (rng.random((count, n)) < 3 / n)
        forms = factor.forms(sparse.csr_array(v[:, ::-1])[:, np.arange(n)[::-1]])  # unsorted
        np.testing.assert_allclose(forms, np.vecdot(v @ inverse, v), atol=1e-9)
    with pytest.raises(np.linalg.LinAlgError):
        SparseCholesky(plan, matrix[i, j] * np.where((i == j) & (i == n // 2), -1, 1))


def test_the_factor_of_a_lattice_stays_sparse():
    line = sparse.eye_array(100, k=1)
    plan = fronts.Fronts(*sparse.kronsum(line, line).nonzero(), 100**2)
    assert sum(front.size * front.width for front in plan.fronts) < 100 * 100**2
    assert max(front.width for front in plan.fronts) < 220
