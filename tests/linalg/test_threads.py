"""The number of BLAS threads, during and after fits that overlap."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import kronfit as kf
from kronfit.linalg.blas import THREADED_FROM, threads_for


def threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_threads():
    """Set from a thread that ends, since threadpoolctl may obey only the first living caller."""
    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(threadpool_limits, 2, "blas").result()
    if threads() != {2}:
        pytest.skip("this BLAS has no pool that the whole process shares")
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(before.restore_original_limits).result()


def test_only_small_work_is_held_to_one_thread():
    with threads_for(THREADED_FROM):
        assert threads() == {2}
    with pytest.raises(KeyError), threads_for(3):
        with threads_for(3):
            assert threads() == {1}
        assert threads() == {1}
        raise KeyError
    assert threads() == {2}


def test_the_first_to_start_may_be_the_first_to_end():
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        fits = [(one, ExitStack()), (other, ExitStack())]
        for thread, stack in fits:
            thread.submit(stack.enter_context, threads_for(3)).result()
        assert threads() == {1}
        for thread, stack in fits:
            thread.submit(stack.close).result()
    assert threads() == {2}


def test_fits_in_a_pool_of_threads():
    samples = np.random.default_rng(0).normal(size=(40, 10, 4, 3))
    with ThreadPoolExecutor(4) as pool:
        logliks = [fit.loglik for fit in pool.map(kf.mle, samples)]
    assert threads() == {2}
    assert logliks == pytest.approx([kf.mle(Y).loglik for Y in samples])
