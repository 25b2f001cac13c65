"""The user's options for a file, and what the file as a whole shows of how it is written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from kronfit.arguments import one_of
from kronfit.data.dates import ORDERS
from kronfit.data.numbers import possible_marks
from kronfit.data.readings import Reading
from kronfit.errors import InputError
from kronfit.io.grid import Cells
from kronfit.text import option, quoted

MISSING = (
    *("NA", "N/A", "n/a", "N/a", "#N/A", "#NA", "<NA>", "n.a.", "N.A."),
    *("NaN", "nan", "NAN", "NaT", "NULL", "null", "Null", "\\N", "."),
)
# These may be true labels, so they mean "missing" only among numbers or dates.
MISSING_NUMBER = (
    *("na", "Na", "None", "none", "NONE", "missing", "Missing", "MISSING"),
    *("-", "--", "\u2013", "\u2014", "?", "..", "...", ":"),
)
SAMPLE = 1000


@dataclass(frozen=True)
class Rules:
    """The user's options, and what is known of the file as a whole.

    A workbook has no `delimiter`, and hands over its own numbers with a point. `cells` are all of
    the file's. In a `typed` file, text was stored as text, and so is not a number unless asked for.
    """

    decimal: str | None = None
    dates: str | None = None
    na: Sequence[str] | None = None
    case: str | None = None
    delimiter: str | None = None
    cells: Cells | None = None
    typed: bool = False

    def __post_init__(self) -> None:
        one_of(option("decimal"), self.decimal or ".", (".", ","))
        one_of(option("case"), self.case or "keep", ("ignore", "keep"))
        try:
            if self.dates not in (None, *ORDERS):
                pd.to_datetime(
                    ["0"], format=str(self.dates)[str(self.dates).index("%") :], errors="coerce"
                )
        except (ValueError, re.error):
            raise InputError(
                f"{option('dates')} is dmy, mdy, ymd or a format such as %d/%m/%Y, "
                f"not {quoted(self.dates)}."
            ) from None
        if self.na is not None:
            na = [self.na] if isinstance(self.na, str) else list(map(str, self.na))
            object.__setattr__(self, "na", na)

    @cached_property
    def shown(self) -> str:
        """The decimal marks that some column cannot be read without."""
        missing = {"", *MISSING, *MISSING_NUMBER, *(self.na or ())}
        columns = self.cells.take(slice(SAMPLE)).tolist() if self.cells and self.delimiter else []
        marks = {possible_marks(list(set(c) - missing)) for c in zip(*columns, strict=True)}
        return "".join(sorted(marks & {".", ","}))

    def decimal_mark(self, texts: Sequence[str], fitted: Reading, seen: str) -> str | None:
        """The decimal mark, where `seen` may set off decimals or thousands."""
        delimiter, shown = self.delimiter, self.shown
        if fitted.decimal and fitted.delimiter == delimiter and fitted.decimal in (shown or ".,"):
            return fitted.decimal
        # 987 beside 1.234, and never 1.23, is how thousands look.
        bare = any(re.fullmatch(r"[1-9]\d\d", text) for text in texts)
        if seen == "." and shown != "," and delimiter != ";" and (delimiter == "," or not bare):
            return "."
        # Other columns may show that a mark sets off decimals. That it sets off thousands, they
        # show only if the delimiter agrees.
        usual = {",": ".", ";": ","}.get(delimiter or "", shown)
        if seen == usual and seen in shown:
            return seen
        return shown if len(shown) == 1 and shown in (seen, usual) else None
