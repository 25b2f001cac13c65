"""`kf.mle`, verdict included, beside a tuned NumPy flip-flop: one thread, residual 1e-8.

Each true factor has random eigenvectors and condition number 100. The peer is loaded from
$KRONFIT_SHARED/peers (default ../shared). Run: python benchmarks/mle.py
"""

import os
import runpy
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import kronfit as kf

SHARED = Path(os.environ.get("KRONFIT_SHARED", Path(__file__).resolve().parents[2] / "shared"))
# (n, m1, m2), the mean, and how many times faster than the peer kronfit is to be.
CASES = [
    ((1000, 16, 16), "free", 1.5),
    ((120, 64, 256), "free", 2),
    ((20, 500, 300), "free", 2),
    ((100_000, 8, 12), "free", 2),
    ((3, 50, 50), "zero", 1),
    ((3, 60, 25), "zero", 2),
    ((2, 100, 99), "zero", 100),
]
THREADED_CASE = (110, 60, 240), 2
MEMORY_CASES = [(100_000, 8, 12), (120, 64, 256), (4000, 64, 256)]


def simulate(size, seed=0):
    rng = np.random.default_rng(seed)
    a, b = (np.linalg.qr(rng.standard_normal((m, m)))[0] * np.logspace(0, 1, m) for m in size[1:])
    return a @ rng.standard_normal(size) @ b.T


def race(calls, seconds=2.0):
    """The best time and the result of each call, taking turns so that both meet the same load."""
    best, spent, results = [np.inf] * len(calls), [0.0] * len(calls), [None] * len(calls)
    for turn in range(50):
        for i, call in enumerate(calls):
            if spent[i] < seconds or (turn < 3 and best[i] < 5):
                began = time.perf_counter()
                results[i] = call()
                took = time.perf_counter() - began
                best[i], spent[i] = min(best[i], took), spent[i] + took
    return best, results


def residual(Y, mean, fit):
    """Recomputed from the raw data: the larger Frobenius norm of a whitened covariance minus I."""
    a, b = (np.linalg.inv(root) for root in fit.roots)
    Z = a @ (Y - Y.mean(axis=0) * (mean == "free")) @ b.T / fit.variance**0.5
    unfolded = [np.moveaxis(Z, k, 0).reshape(Z.shape[k], -1) for k in (1, 2)]
    return max(np.linalg.norm(U @ U.T / U.shape[1] - np.eye(len(U))) for U in unfolded)


def main():
    flipflop = runpy.run_path(str(SHARED / "peers" / "flipflop.py"))["flipflop"]
    print("| n, m1, m2 | kronfit (s) | flip-flop (s) | ratio | target | verdict | residual |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with threadpool_limits(1):
        for size, mean, target in CASES:
            Y = simulate(size)
            calls = [partial(kf.mle, Y, mean=mean), partial(flipflop, Y, center=mean == "free")]
            (ours, theirs), (fit, peer) = race(calls)
            unfinished = "" if peer["converged"] else "over "
            print(
                f"| {', '.join(map(str, size))} | {ours:.4f} | {unfinished}{theirs:.4f} "
                f"| {unfinished}{theirs / ours:.1f} | {target} | {fit.verdict} "
                f"| {residual(Y, mean, fit):.0e} |",
                flush=True,
            )
    size, target = THREADED_CASE
    Y = simulate(size)
    (ours, theirs), _ = race([partial(kf.mle, Y), partial(flipflop, Y)])
    print(
        f"| {', '.join(map(str, size))}, default threads | {ours:.4f} | {theirs:.4f} "
        f"| {theirs / ours:.1f} | {target} | | |"
    )
    print("\n| n, m1, m2 | peak, data included (MB) | data (MB) | ratio | target |")
    print("| --- | --- | --- | --- | --- |")
    for size in MEMORY_CASES:
        Y = simulate(size)
        tracemalloc.start()
        kf.mle(Y)
        peak = tracemalloc.get_traced_memory()[1] + Y.nbytes
        tracemalloc.stop()
        print(
            f"| {', '.join(map(str, size))} | {peak / 1e6:.0f} | {Y.nbytes / 1e6:.0f} "
            f"| {peak / Y.nbytes:.2f} | at most 3 |"
        )


if __name__ == "__main__":
    main()
