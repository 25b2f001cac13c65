"""Numbers written as text, with a decimal point or a decimal comma."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kronfit.arrays import Array
from kronfit.io.grid import mask

_GAPS = " '\u2019\u00a0\u202f\u2009"
# What was meant as a number, whether or not it can be read as one: 12%, $5, (3.5), <0.1.
ATTEMPT = rf"^[-+(<>~\x{{2212}}$€£ ]*[\d.,]*\d[\d.,{_GAPS}]*([eE][-+]?\d+)?[-)%$€£* ]*$"


def other(mark: str) -> str:
    return "," if mark == "." else "."


def matches(texts: Any, pattern: str) -> Array:
    return mask(pc.match_substring_regex(texts, pattern))


def readable(texts: Any, mark: str) -> Array:
    """Which texts are numbers if `mark` is the decimal mark. Thousands come in threes."""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{other(mark)}{_GAPS}]\d{{3}})+)"
    digits = rf"({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    return matches(texts, rf"^[-+\x{{2212}}]?({digits}|(?i:inf|infinity))$")


def marks(texts: Any) -> str:
    """The decimal marks under which every text is a number: "", ".", "," or both."""
    present = texts.drop_null()
    return "".join(mark for mark in ".," if readable(present, mark).all())


def to_floats(texts: Any, mark: str) -> Array:
    if matches(texts, f"[{other(mark)}{_GAPS}\u2212]").any():
        texts = pc.replace_substring_regex(texts, f"[{other(mark)}{_GAPS}]", "")
        texts = pc.replace_substring(texts, "\u2212", "-")
    return np.asarray(pc.cast(pc.replace_substring(texts, mark, "."), pa.float64()))


def plain_floats(texts: Any) -> Array | None:
    """The quick way, for numbers as programs write them."""
    try:
        # A cast that fails goes on to the last row, slowly, so try a few rows first.
        pc.cast(texts.drop_null()[:100], pa.float64())
        return np.asarray(pc.cast(texts, pa.float64()))
    except pa.ArrowInvalid:
        return None
