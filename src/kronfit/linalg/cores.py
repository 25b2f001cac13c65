"""Independent parts of one computation, on the cores that the BLAS could not keep busy."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import TypeVar

from kronfit.linalg.blas import allowed_threads, threads_for

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

#: Python's own work between the calls runs on one core at a time. So each further thread needs
#: matrices of this much higher an order.
ORDER_PER_THREAD = 60


@cache
def _cores() -> int:
    from joblib import cpu_count  # it knows the limits of containers, but is slow to load

    return cpu_count()


def workers_for(order: float) -> int:
    """How many threads gain from working side by side on matrices of this order."""
    useful = int(order // ORDER_PER_THREAD)
    return min(useful, allowed_threads(), _cores()) if useful > 1 and allowed_threads() > 1 else 1


def in_parallel(
    function: Callable[[Item], Outcome], items: Sequence[Item], workers: int
) -> list[Outcome]:
    """`function` of each item, in order. Each worker has one BLAS thread, and starts no others."""
    if min(workers, len(items)) <= 1:
        return [function(item) for item in items]
    with threads_for(0):
        pool = ThreadPoolExecutor(workers)
        try:
            pending = [pool.submit(copy_context().run, function, item) for item in items]
            return [job.result() for job in pending]
        finally:
            pool.shutdown(cancel_futures=True)
