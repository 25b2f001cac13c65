"""`kf.mle` on 4 GB of memory-mapped samples, and the resident memory that takes (Linux).

The file's cached pages are left out: the figure is the process's anonymous memory, read every
5 ms. Run: python benchmarks/mle_disk.py [gigabytes]. The file is written to a temporary folder.
"""

import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import kronfit as kf

SHAPES = [(64, 256), (8, 12)]


def correlation(m):
    return 0.7 ** np.abs(np.subtract.outer(np.arange(m), np.arange(m)))


def write(path, shape, gigabytes):
    n, step = int(gigabytes * 1e9 / (8 * np.prod(shape))) + 1, 2**21 // np.prod(shape)
    Y = np.lib.format.open_memmap(path, "w+", float, (n, *shape))
    a, b = (np.linalg.cholesky(correlation(m)) for m in shape)
    rng = np.random.default_rng(0)
    for i in range(0, n, step):
        Y[i : i + step] = a @ rng.standard_normal(Y[i : i + step].shape) @ b.T + 3
    Y.flush()


def measure(path):
    Y, peak, done = np.load(path, mmap_mode="r"), 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.005):
            memory = psutil.Process().memory_info()
            peak = max(peak, memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    fit = kf.mle(Y)
    took = time.perf_counter() - began
    done.set()
    error = max(np.abs(f - correlation(len(f))).max() for f in fit.factors)
    print(
        f"| {', '.join(map(str, Y.shape))} | {Y.nbytes / 1e9:.1f} | {took:.0f} | {peak / 1e6:.0f} "
        f"| 1000 | {fit.verdict} | {error:.0e} |"
    )


def main(gigabytes=4.0):
    print("| n, m1, m2 | file (GB) | time (s) | resident (MB) | target | verdict | factor error |")
    print("| --- | --- | --- | --- | --- | --- | --- |", flush=True)
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "samples.npy"
            write(path, shape, gigabytes)
            command = [sys.executable, __file__, str(path)]
            done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
            print(done.stdout, end="", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].endswith(".npy"):
        measure(sys.argv[1])
    else:
        main(*map(float, sys.argv[1:]))
