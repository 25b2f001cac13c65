"""Progress of long jobs, on standard error, in a terminal or a notebook only."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import Any

QUIET_SECONDS = 1.5
_busy = ContextVar("kronfit_progress", default=False)


class Progress:
    """One line that appears once the job has run for `QUIET_SECONDS`."""

    def __init__(self, title: str, total: int | None, visible: bool) -> None:
        self._title, self._total, self._visible = title, total, visible
        self._began = time.monotonic()
        self._done = 0
        self._bar: Any = None
        self._lock = Lock()

    def advance(self, steps: int = 1, note: str = "") -> None:
        self._done += steps
        if not self._visible or time.monotonic() - self._began < QUIET_SECONDS:
            return
        with self._lock:
            if self._bar is None:
                self._bar = _open_bar(self._total)
        text = f"{self._title} {note}"
        self._bar.update(self._bar.task_ids[0], completed=self._done, description=text)
        self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _open_bar(total: int | None) -> Any:
    from rich import progress as bars
    from rich.console import Console

    text = bars.TextColumn("{task.description}", markup=False)
    columns = [text, bars.BarColumn(), bars.TimeRemainingColumn()] if total else [text]
    bar = bars.Progress(
        bars.SpinnerColumn(),
        *columns,
        console=Console(stderr=True, force_jupyter=False, force_terminal=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=total)
    bar.start()
    bar.console.show_cursor(True)  # or a process that is killed would leave it hidden
    return bar


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Progress]:
    """Report on a job. A job inside another one, such as a refit in a bootstrap, stays silent."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    report = Progress(title, total, watched and not _busy.get())
    token = _busy.set(True)
    try:
        yield report
    finally:
        _busy.reset(token)
        report.close()
