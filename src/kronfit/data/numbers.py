"""Numbers written as text, with a decimal point or a decimal comma."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.text import option

_GAPS = " '\u2019\u00a0\u202f\u2009"
# What was meant as a number, whether or not it can be read as one: 12%, $5, (3.5), <0.1.
NUMBER_LIKE = re.compile(
    rf"[-+(<>~\u2212$€£ ]*[.,]*[0-9][0-9.,{_GAPS}]*([eE][-+]?[0-9]+)?[-)%$€£* ]*"
)
_THOUSANDS = {".": "," + _GAPS, ",": "." + _GAPS}
_NUMBER = {
    mark: re.compile(
        rf"[-+\u2212]?(((\d+|[1-9]\d{{0,2}}([{gaps}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"(e[-+]?\d+)?|inf|infinity)",
        re.I | re.A,
    )
    for mark, gaps in _THOUSANDS.items()
}


class Unreadable(InputError):
    """Some of a column's distinct values, in the mask `bad`. The caller knows their rows."""

    def __init__(self, bad: Array, fault: str, advice: str = "") -> None:
        super().__init__(bad, fault, advice)
        self.bad, self.fault, self.advice = bad, fault, advice

    def __str__(self) -> str:
        return f"A value is {self.fault}. {self.advice}".strip()


def matching(pattern: re.Pattern[str], texts: Sequence[str]) -> Array:
    return np.array([pattern.fullmatch(text) is not None for text in texts], dtype=bool)


def possible_marks(texts: Sequence[str]) -> str:
    """The decimal marks under which every text is a number: "", ".", "," or both."""
    return "".join(mark for mark, number in _NUMBER.items() if all(map(number.fullmatch, texts)))


def read_numbers(
    texts: Sequence[str], mark: str | None = None, settle: Callable[[str], str | None] | None = None
) -> tuple[Array, str | None]:
    """The numbers, and their decimal mark if that matters.

    Where 1,234 can be read in two ways, `settle` is given the mark in it, and names the decimal
    mark if it knows.
    """
    joined = "\n".join(texts)
    if mark != "," and joined.isascii() and "_" not in joined:
        with suppress(ValueError):  # float() is ten times faster than the patterns
            values = np.array(texts, dtype=object).astype(float)
            if mark or "." not in joined or not all(map(_NUMBER[","].fullmatch, texts)):
                return values, "." if "." in joined else mark
    marks = [fits for fits in possible_marks(texts) if mark in (None, fits)]
    if not marks:
        bad = min((~matching(_NUMBER[each], texts) for each in mark or ".,"), key=np.sum)
        raise Unreadable(bad, "not a number" + f" with the decimal mark {mark!r}" * bool(mark))
    seen = next((each for each in ".," if each in joined), None)
    if len(marks) == 2 and seen:
        if not (settled := settle and settle(seen)):
            raise Unreadable(
                np.array([seen in text for text in texts]),
                "ambiguous: the mark may set off decimals or thousands",
                f"Read the file with {option('decimal', '.')} or {option('decimal', ',')}.",
            )
        marks = [settled]
    plain = str.maketrans(marks[0] + "\u2212", ".-", _THOUSANDS[marks[0]])
    values = np.array(joined.translate(plain).split(), dtype=object).astype(float)
    return values, marks[0] if seen else mark
