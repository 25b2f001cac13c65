"""Refusing a job that would not fit in memory, before anything is allocated."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from kronfit.errors import TooLargeError

if sys.platform == "linux":
    import resource


def memory_budget() -> float:
    """The bytes that one job may use: 80% of what the machine, container or scheduler allows."""
    return 0.8 * min(_memory(), _free_address_space())


def require_memory(needed: float, what: str, advice: str) -> None:
    """Raise `TooLargeError` if `what` needs more bytes than the budget."""
    if needed > (budget := memory_budget()):
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, "
            f"and {budget / 1e9:,.1f} GB can be used here. {advice}"
        )


@cache
def _memory() -> float:
    return min(psutil.virtual_memory().total, cgroup_limit(Path("/")))


def _free_address_space() -> float:
    """What `ulimit -v` leaves. Libraries and mapped files count against it, resident or not."""
    if sys.platform == "linux":
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            return max(limit - psutil.Process().memory_info().vms, 0)
    return math.inf


def cgroup_limit(root: Path) -> float:
    """The lowest memory limit on this process's control group, or on any group above it.

    Slurm, for one, limits the job and runs the process in a group some levels below it.
    """
    lowest = math.inf
    for mount, group in _memory_groups(root):
        for folder in (group, *group.parents):
            for name in ("memory.max", "memory.limit_in_bytes"):  # versions 2 and 1
                with suppress(OSError, ValueError):  # no such file, or the word "max"
                    lowest = min(lowest, int((mount / folder / name).read_text()))
    return lowest


def _memory_groups(root: Path) -> Iterator[tuple[Path, Path]]:
    """Each folder where groups are mounted, and this process's group in it. See cgroups(7)."""
    yield root / "sys/fs/cgroup", Path()
    with suppress(OSError, ValueError):
        groups = {}
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = Path(path)
        for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
            fields = line.split(" ")
            top, mount, kind = fields[3], fields[4], fields[fields.index("-") + 1]
            # A container may mount only its own part of the tree, from `top` down.
            if kind in groups and groups[kind].is_relative_to(top):
                yield root / mount.lstrip("/"), groups[kind].relative_to(top)
