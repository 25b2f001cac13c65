"""The memory budget, under control groups laid out in a folder and under `ulimit -v`."""

import math
import subprocess
import sys

import pytest

from kronfit.limits import cgroup_limit

V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2 = "46 36 0:42 {} {} rw - cgroup2 cgroup2 rw\n"
UNLIMITED = 2**63 - 4096
LAYOUTS = {
    "container, version 2": ("0::/", V2.format("/", "/sys/fs/cgroup"), {"memory.max": 500}),
    "no /proc": (None, None, {"memory.max": 500}),
    "container, version 1": (
        "4:memory:/docker/ab\n3:cpu,cpuacct:/other",
        V1.format("/docker/ab"),
        {"memory/memory.limit_in_bytes": 500, "memory/other/memory.limit_in_bytes": 9},
    ),
    "Slurm, version 2": (
        "0::/slurm/job_7/step_0/task_0",
        V2.format("/", "/sys/fs/cgroup"),
        {
            "slurm/memory.max": 900,
            "slurm/job_7/memory.max": 500,
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_8/memory.max": 9,
        },
    ),
    "Slurm, both versions": (
        "4:memory:/slurm/job:7/step_0\n0::/",
        V1.format("/") + V2.format("/", "/sys/fs/cgroup/unified"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/slurm/job:7/memory.limit_in_bytes": 500,
            "memory/slurm/job:7/step_0/memory.limit_in_bytes": UNLIMITED,
        },
    ),
    "a group within a container": (
        "0::/pod/a/job",
        V2.format("/pod/b", "/mnt/other") + V2.format("/pod/a", "/sys/fs/cgroup"),
        {"memory.max": 900, "job/memory.max": 500},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_lowest_limit_above_the_process_counts(tmp_path, layout):
    groups, mounts, limits = LAYOUTS[layout]
    assert cgroup_limit(tmp_path) == math.inf
    files = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    if groups:
        files |= {"proc/self/cgroup": groups + "\n", "proc/self/mountinfo": mounts}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_limit(tmp_path) == 500


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_a_job_past_ulimit_is_refused_and_one_within_it_runs():
    code = """
import resource, numpy as np, psutil, kronfit as kf
small, large = (kf.Kronecker({"a": np.eye(m), "b": np.eye(m)}) for m in (30, 90))
limit = psutil.Process().memory_info().vms + 400_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(small.dense().shape)
try:
    large.dense()
except kf.TooLargeError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "(900, 900)" in done.stdout and "0.3 GB can be used" in done.stdout, done.stderr
