"""Checks of simple arguments. `what` names the argument in the message."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from kronfit.errors import InputError


def one_of(what: str, value: Any, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{what} must be {' or '.join(map(repr, allowed))}; got {value!r}.")


def whole_number(what: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number, at least {least}; got {value!r}.")
    return int(value)


def number(what: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float, if it lies strictly between `low` and `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        limit = f"above {low:g}" if math.isinf(high) else f"between {low:g} and {high:g}"
        limit = limit if math.isfinite(low) else "that is finite"
        raise InputError(f"{what} must be a number {limit}; got {value!r}.")
    return float(value)
