"""Refusing a job that would not fit in memory, before anything is allocated."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from kronfit.errors import TooLargeError


@cache
def memory_budget() -> float:
    """The bytes that one job may use: 80% of the machine's memory, or of the container's."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return 0.8 * total


def require_memory(needed: float, what: str, advice: str) -> None:
    """Raise `TooLargeError` if `what` needs more bytes than the budget."""
    if needed > memory_budget():
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, "
            f"and {memory_budget() / 1e9:,.1f} GB can be used here. {advice}"
        )
