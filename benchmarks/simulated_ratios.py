"""999 simulated likelihood ratios against 999 plain flip-flop fits, and their cost as n grows.

    python benchmarks/simulated_ratios.py

kronfit's time is that of the whole public test, random numbers included. The peer is handed its
data, and fits only the alternative.
"""

import os
import runpy
import time
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import kronfit as kf

SHARED = Path(os.environ.get("KRONFIT_SHARED", Path(__file__).resolve().parents[2] / "shared"))
SHAPE = (10, 10)


def seconds(*calls, repeats=7):
    """The least CPU time of each call. They take turns, so that both meet the same load."""
    times = np.empty((repeats, len(calls)))
    for repeat, which in np.ndindex(times.shape):
        began = time.process_time()
        calls[which]()
        times[repeat, which] = time.process_time() - began
    return times.min(axis=0)


def main():
    flipflop = runpy.run_path(str(SHARED / "peers" / "flipflop.py"))["flipflop"]
    rng = np.random.default_rng(0)
    batch = rng.standard_normal((999, 20, *SHAPE))
    print("| Case | kronfit | Peer | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    with threadpool_limits(1):
        for null in ("identity", "diagonal"):
            ours, peer = seconds(
                partial(kf.test_factor, batch[0], 2, null), lambda: [flipflop(Y) for Y in batch]
            )
            print(
                f"| 999 likelihood ratios ({null}), 10 x 10, n = 20 | {ours:.3f} s "
                f"| {peer:.3f} s (flipflop.py) | {peer / ours:.1f}x faster | 5x |"
            )
        tests = {
            "factor": partial(kf.test_factor, axis=2),
            "separability": partial(kf.test_separability, method="lrt"),
        }
        for name, test in tests.items():
            costs = []
            for n in (102, 10_000):
                Y = rng.standard_normal((n, *SHAPE))
                # The difference leaves out the one pass over the observed data.
                few, many = seconds(
                    *(partial(test, Y, simulations=k) for k in (1, 1000)), repeats=3
                )
                costs.append(many - few)
            print(
                f"| 999 simulations ({name}), 10 x 10, n = 10,000 | {costs[1]:.3f} s "
                f"| {costs[0]:.3f} s (n = 102) | {costs[1] / costs[0]:.2f}x the cost | flat |"
            )


if __name__ == "__main__":
    main()
