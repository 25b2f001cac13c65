"""Independent parts of one computation, on the cores that the BLAS could not keep busy."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from typing import TypeVar

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import allowed_threads, matmul, on_one_thread, threads_for

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

#: Python's own work between the calls runs on one core at a time. So each further thread needs
#: matrices of this much higher an order.
ORDER_PER_THREAD = 60
WORTH_SHARING = 1e8  # multiplications
#: Whether other threads may be waiting for the interpreter's lock.
in_worker = ContextVar("kronfit_worker", default=False)


@cache
def _cores() -> int:
    from joblib import cpu_count  # it knows the limits of containers, but is slow to load

    return cpu_count()


def workers_for(order: float) -> int:
    """How many threads gain from working side by side on matrices of this order."""
    useful = int(order // ORDER_PER_THREAD)
    return min(useful, allowed_threads(), _cores()) if useful > 1 and allowed_threads() > 1 else 1


def spare_workers(order: float) -> int:
    """The same, unless the BLAS has those cores: its threads spin for a while after each call."""
    return workers_for(order) if on_one_thread() else 1


def in_parallel(
    function: Callable[[Item], Outcome], items: Sequence[Item], workers: int
) -> list[Outcome]:
    """`function` of each item, in order. Each worker has one BLAS thread, and starts no others."""
    if min(workers, len(items)) <= 1:
        return [function(item) for item in items]

    def work(item: Item) -> Outcome:
        in_worker.set(True)
        return function(item)

    with threads_for(0):
        pool = ThreadPoolExecutor(workers)
        try:
            pending = [pool.submit(copy_context().run, work, item) for item in items]
            return [job.result() for job in pending]
        finally:
            pool.shutdown(cancel_futures=True)


def shared_matmul(a: Array, b: Array) -> Array:
    """`a @ b`, with its rows shared between any spare cores."""
    workers = spare_workers(len(a)) if a.size * b.shape[1] > WORTH_SHARING else 1
    parts = in_parallel(lambda rows: matmul(rows, b), np.array_split(a, workers), workers)
    return parts[0] if workers == 1 else np.vstack(parts)
