import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matrix.planted import conditioned, dense, direct_sum, disguised, transformed, with_verdict
from numpy.testing import assert_allclose

import kronfit as kf
from kronfit.matrix.existence import certificates
from kronfit.matrix.existence.descent import Descent
from kronfit.matrix.samples.whitened import Whitened

seeds = st.integers(0, 2**32).map(np.random.default_rng)
VERDICTS = ["unique", "nonunique", "not_attained", "unbounded"]
TURN = np.array([[0.0, -1.0], [1.0, 0.0]])


def diagnosed(Y):
    """The diagnosis at zero mean, after checking its witness from first principles."""
    found = kf.diagnose(Y, mean="zero")
    if (witness := found.witness) is not None:
        assert witness.excess > 0 if found.verdict == "unbounded" else witness.excess == 0
        slices = np.moveaxis(Y, witness.axes, (-2, -1))
        assert np.abs(witness.rows.T @ slices @ witness.columns).max() <= 1e-9 * np.abs(Y).max()
        for basis in (witness.rows, witness.columns):
            assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-12)
    elif Y.ndim == 3:
        assert found.verdict in ("unique", "undecided")
    return found


@settings(max_examples=200)
@given(seeds, st.integers(1, 4), st.lists(st.integers(1, 9), min_size=2, max_size=3))
def test_random_data_follow_the_thresholds(rng, n, shape):
    expected = kf.generic_verdict(shape, n, "zero")
    allowed = ["unique", "nonunique"] if expected == "data_dependent" else [expected]
    assert diagnosed(rng.standard_normal((n, *shape))).verdict in allowed


@given(seeds, st.integers(0, 3), st.integers(2, 7), st.integers(2, 7))
def test_a_regression_costs_its_rank(rng, rank, m1, m2):
    for n in range(rank + 1, rank + 5):
        mean = kf.Regression(rng.standard_normal((n, rank)) @ rng.standard_normal((rank, 4)))
        if (expected := kf.generic_verdict((m1, m2), n, mean)) != "data_dependent":
            assert mean.rank == rank + 1
            assert kf.diagnose(rng.standard_normal((n, m1, m2)), mean=mean).verdict == expected


@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from(VERDICTS),
    st.sampled_from([4, 7, 60]),
    st.sampled_from([(1, 1), (2, 1), (2, 3)]),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
)
def test_a_change_of_basis_keeps_the_verdict_and_moves_the_estimate(rng, verdict, n, ratio, sizes):
    Y = with_verdict(rng, verdict, n, ratio, sizes)
    A, B = (conditioned(rng, m, 100.0) for m in Y.shape[1:])
    units = [10 ** rng.uniform(-8, 8, m) for m in Y.shape[1:]]
    assert diagnosed(Y).verdict == diagnosed(A @ Y @ B.T).verdict == verdict
    assert kf.diagnose(Y * np.outer(*units), mean="zero").verdict == verdict
    if verdict == "unique":
        back = np.kron(np.linalg.inv(A), np.linalg.inv(B))
        moved = back @ dense(kf.mle(A @ Y @ B.T, mean="zero")) @ back.T
        assert_allclose(moved, dense(kf.mle(Y, mean="zero")), atol=1e-5)


@given(seeds, st.sampled_from(VERDICTS), st.sampled_from([1e5, 1e6, 1e7]))
def test_past_the_reach_of_double_precision_it_never_guesses(rng, verdict, condition):
    Y = disguised(rng, with_verdict(rng, verdict, 5, (1, 2), (2, 3)), condition)
    assert kf.diagnose(Y, mean="zero").verdict in (verdict, "undecided")


@pytest.mark.parametrize("verdict", VERDICTS[1:])
def test_noise_leads_through_undecided_to_unique(verdict):
    rng = np.random.default_rng(0)
    Y = disguised(rng, with_verdict(rng, verdict, 4, (1, 1), (3, 3)), 3.0)
    noise = rng.standard_normal(Y.shape)
    found = [diagnosed(Y + size * noise).verdict for size in (1e-15, 1e-10, 1e-3)]
    assert found == [verdict, "undecided", "unique"]


@settings(max_examples=150)
@given(seeds, st.integers(1, 3), st.integers(2, 5), st.integers(2, 5))
def test_sparse_integer_data_against_the_rank_of_a_blow_up(rng, n, m1, m2):
    Y = rng.choice([-1.0, 0.0, 0.0, 0.0, 1.0, 2.0], (n, m1, m2))
    blown = sum(np.kron(y, rng.standard_normal((2 * m2, 2 * m1))) for y in Y)
    found = diagnosed(Y)
    assert (found.verdict == "unbounded") == (np.linalg.matrix_rank(blown) < len(blown))
    other = diagnosed(disguised(rng, Y).mT)
    assert (other.verdict, other.dimension) == (found.verdict, found.dimension)


def test_unbounded_data_whose_residual_sits_exactly_on_the_bound():
    Y = np.array([[[0, -1, 0, -1, 0], [1, 0, 1, 0, 0]], [[0, 0, -1, 0, -1], [0, 0, -1, 0, -1]]])
    Y = np.concatenate([Y, [[[1, -1, 1, 0, 0], [0, 0, 0, 1, 1]]]])
    assert diagnosed(Y).verdict == "unbounded"


@pytest.mark.parametrize("m", [2, 3, 10])
def test_chains_are_not_attained(m):
    rng = np.random.default_rng(m)
    for Y in (np.array([np.eye(m), np.eye(m, k=1)]), np.triu(rng.standard_normal((3, m, m)))):
        assert diagnosed(Y).verdict == diagnosed(disguised(rng, Y)).verdict == "not_attained"


@pytest.mark.parametrize("copies", [1, 2, 3])
def test_dimension_counts_real_complex_and_quaternion_mixing(copies):
    rng = np.random.default_rng(copies)
    i, j = np.kron(TURN, np.diag([1, -1])), np.kron(np.eye(2), TURN)
    blocks = {1: rng.standard_normal((3, 3, 3)), 2: [np.eye(2), TURN], 4: [np.eye(4), i, j, i @ j]}
    for ways, block in blocks.items():
        found = diagnosed(disguised(rng, direct_sum(*[block] * copies)))
        assert found.verdict == ("unique" if copies == 1 else "nonunique")
        assert found.dimension == copies - 1 + ways * copies * (copies - 1) // 2


@given(seeds, st.integers(2, 9))
def test_a_square_pair_has_a_free_scale_for_each_real_block(rng, m):
    Y = rng.standard_normal((2, m, m))
    real = np.count_nonzero(np.linalg.eigvals(np.linalg.solve(*Y)).imag == 0)
    assert diagnosed(Y).dimension == (m + real) // 2 - 1


@pytest.mark.parametrize(
    ("size", "verdict", "dimension"),
    [
        ((2, 100, 99), "unique", 0),
        ((2, 100, 97), "unbounded", None),
        ((2, 42, 39), "nonunique", 5),
        ((3, 144, 55), "unique", 0),
        ((1, 6, 3, 2), "nonunique", 7),
        ((1, 2, 3, 4), "nonunique", 2),
    ],
)
def test_shapes_on_the_threshold(size, verdict, dimension):
    found = diagnosed(np.random.default_rng(0).standard_normal(size))
    assert (found.verdict, found.dimension) == (verdict, dimension)


@pytest.mark.parametrize("verdict", VERDICTS)
def test_large_blocks_and_tensors(verdict):
    rng = np.random.default_rng(1)
    assert (
        diagnosed(disguised(rng, with_verdict(rng, verdict, 4, (1, 1), (25, 15)))).verdict
        == verdict
    )
    tensor = with_verdict(rng, verdict, 12, (1, 1), (2, 3)).reshape(4, 3, 5, 5)
    expected = "undecided" if verdict == "not_attained" else verdict
    assert diagnosed(disguised(rng, tensor)).verdict == expected


@given(seeds, st.sampled_from(VERDICTS[1:3]), st.integers(1, 8))
def test_no_certificate_passes_at_any_iterate_when_a_subspace_is_tight(rng, verdict, size):
    Y = disguised(rng, with_verdict(rng, verdict, 6, (2, 1), (size, 3)))
    descent = Descent(Whitened.holding(Y, 1e-15))
    descent.evaluate()
    for _ in range(12):
        descent.newton_step(1e-12)
        hidden = certificates.slack(descent)
        assert not certificates.spreads_everywhere(descent, hidden)
        assert not certificates.curves_everywhere(descent, hidden, rng)


@pytest.mark.parametrize("shape", [(5, 3), (2, 4, 3)])
def test_hessian_is_the_second_derivative_of_the_profile(shape):
    rng = np.random.default_rng(0)
    descent = Descent(Whitened.holding(rng.standard_normal((4, *shape)), 1e-15))
    descent.evaluate()
    while descent.residual > 1e-10:
        descent.newton_step(1e-12)
    Z, x = descent.white.samples(), descent.random_tangent(rng)

    def objective(t):
        matrices = [np.eye(m) for m in shape]
        for k, step in zip(descent.moving, descent.unpack(x), strict=True):
            values, vectors = np.linalg.eigh(step)
            matrices[k] = vectors * np.exp(t * values / 2) @ vectors.T
        rows = np.moveaxis(transformed(Z, matrices), descent.longest + 1, 0).reshape(max(shape), -1)
        return np.linalg.slogdet(rows @ rows.T)[1] / max(shape)

    bend = (objective(1e-4) + objective(-1e-4) - 2 * objective(0)) / 1e-8
    assert x @ descent.hessian(x) == pytest.approx(bend, rel=1e-5)
    assert descent.disturbance(x) ** 2 == pytest.approx(bend, rel=1e-5)


@pytest.mark.parametrize("columns", [37, 38, 39])
def test_a_repeated_sample_adds_nothing(columns):
    Y = np.random.default_rng(0).standard_normal((2, 40, columns))
    assert diagnosed(Y[[0, 1, 0]]).verdict == kf.generic_verdict((40, columns), 2, "zero")


@given(seeds)
def test_a_jordan_block_in_an_ill_conditioned_basis(rng):
    Y = disguised(rng, np.array([np.eye(2), [[1, 1], [0, 1]]]), 1e4)
    assert kf.diagnose(Y, mean="zero").verdict == "not_attained"


def test_nothing_left_after_the_mean():
    for Y in (np.ones((1, 3, 2)), np.ones((5, 3, 2)), np.ones((4, 1, 1))):
        assert kf.diagnose(Y).verdict == "unbounded"
        with pytest.raises(kf.MLEError):
            kf.mle(Y, shrinkage=0.5)
