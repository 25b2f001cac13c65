"""Results to standard output and messages to standard error, as plain text or JSON."""

import json
import re
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from kronfit.text import plain

# A label in a file must not be able to steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _write(text: str, stream: TextIO) -> None:
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def tell(message: str) -> None:
    _write(message, sys.stderr)


def show(*results: Any, as_json: bool) -> None:
    """Print results that have `to_dict()`, and `summary()` or a text form."""
    if as_json:
        show_json({key: value for result in results for key, value in result.to_dict().items()})
    else:
        texts = [str(r.summary() if hasattr(r, "summary") else r) for r in results]
        show_text("\n\n".join(texts))


def show_text(text: str) -> None:
    _write(text, sys.stdout)


def show_json(value: Any) -> None:
    print(json.dumps(plain(value), allow_nan=False))


def show_table(
    table: Any, out: str | None, as_json: bool, key: str, copied: Collection[str] = ()
) -> None:
    """Write a table to the file `out`, or print it as CSV; or as JSON, under `key`."""
    from kronfit.io.output import save_table, write_delimited

    if out is not None:
        save_table(table, out, copied)
        tell(f"Wrote {len(table):,} rows to {out}.")
    if as_json:
        show_json({key: table.to_dict("records")})
    elif out is None and sys.stdout.isatty():
        show_text(table.to_string(index=False, max_rows=60, min_rows=40))
        if len(table) > 60:
            tell(f"For all {len(table):,} rows, give --out FILE.")
    elif out is None:
        sys.stdout.flush()
        write_delimited(table, sys.stdout.buffer, ",", copied)


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Let Ctrl-C end the process even inside a long LAPACK call, where Python cannot see it.

    For work that leaves nothing to clean up: no open output, no worker processes.
    """
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
