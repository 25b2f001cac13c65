"""Samples on disk and on a Dask cluster give the answers of samples in memory."""

import os
import signal
import time

import dask.array as da
import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from matrix.planted import correlated, dense, disguised, with_verdict
from numpy.testing import assert_allclose

import kronfit as kf
from kronfit.matrix.samples import chunked as samples
from kronfit.matrix.samples import whitened as frame

Y = correlated(0, 24, 6, 5) + 10
GAPPY = np.where(np.random.default_rng(0).random(Y.shape) < 0.05, np.nan, Y)
MODELS = [
    (Y, {}),
    (correlated(1, 300, 3, 2), {}),
    (correlated(2, 11, 3, 4, 2), {"mean": "zero"}),
    (Y, {"mean": kf.Groups(np.arange(24) % 7)}),
    (Y, {"structure": {1: "ar1"}, "df": 6}),
    (GAPPY, {"shrinkage": 0.1}),
]


def assert_same(fit, expected):
    assert fit.verdict == expected.verdict
    assert fit.loglik == pytest.approx(expected.loglik, rel=1e-9)
    assert_allclose(dense(fit), dense(expected), atol=1e-6 * expected.variance)
    assert_allclose(fit.mean, expected.mean, atol=1e-6)


@pytest.fixture
def streamed(monkeypatch, tmp_path):
    """Puts an array on disk, and makes even a small one too large to hold."""

    def mapped(array):
        monkeypatch.setattr(frame, "HELD_ENTRIES", 0)
        monkeypatch.setattr(samples, "CHUNK_ENTRIES", 3 * array[0].size)
        np.save(tmp_path / "Y.npy", array)
        return np.load(tmp_path / "Y.npy", mmap_mode="r")

    return mapped


@pytest.mark.parametrize(("data", "options"), MODELS)
def test_memory_mapped_fits(streamed, data, options):
    expected = kf.mle(data, **options)
    assert_same(kf.mle(streamed(data), **options), expected)


@pytest.mark.parametrize("verdict", ["unique", "nonunique", "not_attained", "unbounded"])
def test_memory_mapped_verdicts(streamed, verdict):
    rng = np.random.default_rng(0)
    data = streamed(disguised(rng, with_verdict(rng, verdict, 20, (1, 1), (2, 3))) + 1)
    found = kf.diagnose(data)
    assert found.verdict == verdict
    assert verdict == "unique" or found.witness.verify(data) < 1e-11


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as c,
    ):
        yield c


def test_fits_on_a_cluster(client):
    for data, options in (MODELS[1], MODELS[3], (GAPPY, {"shrinkage": 0.9})):
        chunks = (len(data) // 2 + 1, 2, -1)
        assert_same(kf.mle(da.from_array(data, chunks), **options), kf.mle(data, **options))
    copied = da.from_array(Y[:, [0, 1, 2, 0]], (5, -1, -1))
    assert "rows 0 and 3" in str(kf.diagnose(copied))


def test_only_small_results_reach_the_client(client, monkeypatch):
    sizes, add_up = [], samples.Samples.add_up

    def measured(*args, **options):
        parts = add_up(*args, **options)
        sizes.append(sum(np.size(part) for part in parts))
        return parts

    monkeypatch.setattr(samples.Samples, "add_up", measured)
    data = da.random.default_rng(0).standard_normal((400, 40, 30), chunks=(100, -1, -1))
    assert kf.mle(data).verdict == "unique"
    assert max(sizes) <= 40 * 40


def test_cross_validation_runs_on_the_cluster(client):
    expected = kf.mle(Y, shrinkage="cv")
    with joblib.parallel_config(backend="dask"):
        assert_allclose(kf.mle(Y, shrinkage="cv").cv, expected.cv)


def test_a_worker_killed_midway_changes_nothing(client, monkeypatch):
    data = da.random.default_rng(1).standard_normal((60, 12, 9), chunks=(10, -1, -1)).persist()
    expected, before = kf.mle(data.compute()), set(client.run(os.getpid).values())
    passes, add_up = [], samples.Samples.add_up

    def interrupted(*args, **options):
        passes.append(None)
        if len(passes) == 5:  # this worker holds samples, and others' passes are yet to come
            holder = next(address for address, keys in client.has_what().items() if keys)
            os.kill(client.run(os.getpid, workers=[holder])[holder], signal.SIGKILL)
        return add_up(*args, **options)

    monkeypatch.setattr(samples.Samples, "add_up", interrupted)
    assert_same(kf.mle(data), expected)
    assert len(passes) > 8
    deadline = time.monotonic() + 60
    while len(client.nthreads()) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(before - set(client.run(os.getpid).values())) == 1
