"""One seeded map over joblib, for cross-validation, bootstraps and Monte Carlo tests."""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import TypeVar

import numpy as np
from joblib import Parallel, delayed, wrap_non_picklable_objects

from kronfit.arrays import Seed, generator_from
from kronfit.errors import InputError
from kronfit.linalg.blas import threads_for
from kronfit.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")


def seeded_map(
    function: Callable[[Item, np.random.Generator], Result],
    items: Iterable[Item],
    *,
    rng: Seed = 0,
    workers: int | None = None,
    title: str = "Simulating",
) -> list[Result]:
    """Return `function(item, generator)` for each item, in order.

    Each item has a random stream of its own and one BLAS thread, so the result does not depend on
    the number of workers or on where they run. `workers=None` follows `joblib.parallel_config`
    (one worker by default, the whole cluster with `backend="dask"`), and -1 uses every core.
    """
    if workers is not None and (not isinstance(workers, Integral) or workers == 0):
        raise InputError(
            f"workers must be a positive whole number, or -1 for all; got {workers!r}."
        )
    jobs = list(items)
    # Spawning from the caller's own SeedSequence would change it, and so its next result.
    seeds = np.random.SeedSequence(generator_from(rng).integers(2**63, size=2).tolist())
    try:
        parallel = Parallel(n_jobs=workers, return_as="generator")
    except ValueError:
        # The multiprocessing back end returns all results at once, and cannot pickle a closure.
        parallel, function = Parallel(n_jobs=workers), wrap_non_picklable_objects(function)
    calls = (
        delayed(_call)(function, item, seed)
        for item, seed in zip(jobs, seeds.spawn(len(jobs)), strict=True)
    )
    results = []
    # The thread limit is global to a process: the outer one holds it for all threaded workers.
    with progress(title, len(jobs)) as report, threads_for(0):
        for result in parallel(calls):
            results.append(result)
            report.advance()
    return results


def _call(
    function: Callable[[Item, np.random.Generator], Result],
    item: Item,
    seed: np.random.SeedSequence,
) -> Result:
    with threads_for(0):
        # SFC64 is the fastest of NumPy's generators, and drawing is much of a small simulation.
        return function(item, np.random.Generator(np.random.SFC64(seed)))
