import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from hypothesis_tests.oracle import ar1, normal
from numpy.testing import assert_allclose

import kronfit as kf
from kronfit.matrix.hypothesis import montecarlo
from kronfit.matrix.hypothesis.factor import Ratio
from kronfit.matrix.hypothesis.separability import exact_test


def several_tests(**options):
    Y = normal(30, 5, 4)
    return [
        kf.test_factor(Y, 2, simulations=299, **options).to_dict(),
        kf.test_factor(Y, 2, "ar1", simulations=99, **options).to_dict(),
        kf.test_separability(Y, simulations=99, **options).to_dict(),
    ]


@pytest.fixture
def small_jobs(monkeypatch):
    monkeypatch.setattr(montecarlo, "JOB", 20_000)


def test_same_result_for_any_workers_and_another_for_another_seed(small_jobs):
    assert several_tests() == several_tests(workers=2) != several_tests(rng=1)


def test_same_result_on_a_dask_cluster(small_jobs):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, processes=True, **settings) as cluster,
        Client(cluster) as client,
    ):
        with joblib.parallel_config(backend="dask"):
            remote = several_tests()
        ran = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(ran.values()) >= 3
    assert remote == several_tests()


def test_bartlett_draws_are_wishart_and_stop_growing_with_n():
    rng = np.random.default_rng(0)
    rows = montecarlo.draw_white(9, (2, 2), 40_000, rng).reshape(-1, 4, 4)
    scatter = rows.mT @ rows
    assert_allclose(scatter.mean(axis=0), 9 * np.eye(4), atol=0.08)
    assert_allclose(scatter.var(axis=0), 9 * (1 + np.eye(4)), rtol=0.05)
    assert montecarlo.draw_white(10**9, (2, 3), 5, rng).shape == (5, 6, 2, 3)


@pytest.mark.parametrize(("dof", "shape"), [(19, (10, 10)), (3, (4, 3)), (5, (4, 3, 2))])
def test_simulated_statistics_are_as_accurate_as_they_need_be(dof, shape):
    batch = normal(60, dof, *shape)
    for test in (
        Ratio(shape, dof, dof, 1, "diagonal", "unstructured", ()).test(),
        exact_test("core", shape, dof, dof),
    ):
        exact = test.of_groups(batch, 0.0)
        accuracy = montecarlo.accuracy_for(999)
        assert np.abs(test.of_groups(batch, accuracy) - exact).mean() < accuracy * exact.std()
        assert_allclose(test.of_groups(batch[7:8], 0.0), exact[7:8], rtol=1e-6)


def test_power_is_the_rejection_rate_of_the_public_test():
    truth = kf.Kronecker({"row": ar1(0.7, 3), "column": ar1(0.4, 3)})
    for n in (6, 14):  # on either side of one sample a cell
        pvalues = [
            kf.test_factor(truth.sample(n, rng=s).reshape(n, 3, 3), 2, simulations=99, rng=s).pvalue
            for s in range(150)
        ]
        found = kf.power((3, 3), n, covariance=truth)
        assert found.power == pytest.approx(np.mean(np.array(pvalues) <= 0.05), abs=0.12)
        assert kf.power((3, 3), n, covariance=truth.dense()).power == pytest.approx(
            found.power, abs=0.05
        )


@pytest.mark.parametrize(
    ("shape", "n", "options"),
    [
        ((4, 3), 5, {}),
        ((4, 11), 3, {"null": "diagonal"}),
        ((4, 3), 500, {"test": "separability", "method": "lrt"}),
        ((4, 3), 8, {"test": "separability", "mean": 2}),
        ((6, 6), 1, {"test": "square"}),
    ],
)
def test_power_under_the_null_is_the_level(shape, n, options):
    assert 0.03 < kf.power(shape, n, correlation=0, **options).power < 0.07


def test_power_of_the_bootstraps():
    found = kf.power((5, 4), 100, test="separability", correlation=0.9, replicates=20, mean=3)
    assert "signs" in found.method
    assert found.power >= 0.9
    assert kf.power((5, 4), 40, null="ar1", correlation=0.5, replicates=10).power >= 0.9


def test_sample_size_reaches_the_target():
    found = kf.samples_for_power((5, 4), 0.8, correlation=0.3)
    assert found.power >= 0.8 > kf.power((5, 4), found.n - 3, correlation=0.3).power
    assert f"n = {found.n}" in found.summary()
    assert found.to_dict()["n"] == found.n
    with pytest.raises(kf.TooLargeError, match="still below"):
        kf.samples_for_power((2, 2), correlation=0, replicates=100)


@pytest.mark.parametrize(
    "options",
    [
        {"test": "other"},
        {"level": 5},
        {"correlation": 1},
        {"axis": 3},
        {"covariance": np.eye(5)},
        {"test": "square"},
        {"method": "core"},
    ],
)
def test_bad_power_options(options):
    with pytest.raises(kf.InputError):
        kf.power((4, 3), 10, **options)
