"""Values as messages and JSON show them."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date
from itertools import islice
from typing import Any

_on_command_line = ContextVar("kronfit_on_command_line", default=False)


@contextmanager
def command_line() -> Iterator[None]:
    """Within this, `option` spells options as flags."""
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)


def option(name: str, value: Any = None) -> str:
    """An option as the user would type it: solver="auto" in Python, or --solver auto."""
    if not _on_command_line.get():
        return f"{name}=" + ("" if value is None else repr(value).replace("'", '"'))
    flag = "--" + name.replace("_", "-")
    if value is None or value is True:
        return flag
    if isinstance(value, Mapping):
        return " ".join(f"{flag} {shlex.quote(f'{k}={v}')}" for k, v in value.items())
    values = (value or [""]) if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(item))}" for item in values)


def label_text(label: Any) -> str:
    """A label as a person would write it: 2007 for 2007.0, and a date without its midnight."""
    if isinstance(label, float) and label.is_integer() and abs(label) < 1e16:
        return str(int(label))
    if isinstance(label, date):
        return str(label).removesuffix(" 00:00:00")
    return str(label)


def quoted(text: object) -> str:
    shown = str(text)
    return repr(shown if len(shown) <= 60 else shown[:57] + "...")


def listed(items: Iterable[Any], most: int = 8, *, quotes: bool = True, last: str = ", ") -> str:
    """The first few items, with text in quotes. `last` stands before the final one."""
    rest = iter(items)
    shown = [
        quoted(x) if quotes and isinstance(x, str) else label_text(x) for x in islice(rest, most)
    ]
    if more := sum(1 for _ in rest):
        return f"{', '.join(shown)} and {more:,} more"
    return last.join(filter(None, [", ".join(shown[:-1]), *shown[-1:]])) or "none"


def plain(value: Any) -> Any:
    """`value` in the types of JSON, with null for a number that is not finite."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        times = getattr(value.dtype, "kind", "") in ("M", "m")
        return plain((value.astype(str) if times else value).tolist())
    return None if str(value) in ("NaT", "<NA>") else str(value)
