"""How a fit read each of its columns, so that new rows can be read in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

# The fields that a file settles. The others follow from the formula and the fitted values.
WRITING = ("decimal", "delimiter", "order", "na")


@dataclass(frozen=True)
class Reading:
    """How to read one column. With no `kind`, its values decide.

    An "axis" holds numbers or dates if it can, and otherwise labels. `decimal` and `order` settle
    what the new rows leave open, the former only in a file with the same `delimiter`. `na` lists
    the spellings of a missing value, if not the usual ones. `like` is a fitted date or duration,
    which gives the century, the zone or the length of a period. The fitted `labels` are never
    missing values. In a `shared` column, a number merged over rows of a sheet belongs to each.
    """

    kind: Literal["label", "axis", "number", "logical", "date"] | None = None
    decimal: str | None = None
    delimiter: str | None = None
    order: str | None = None
    na: Sequence[str] | None = None
    like: Any = None
    labels: Any = ()
    shared: bool = False

    @property
    def year(self) -> int | None:
        return getattr(self.like, "year", None)


@dataclass(frozen=True)
class FileData:
    """A file's columns, with how each was written. A model takes it in place of a table."""

    frame: pd.DataFrame
    readings: Mapping[str, Reading]


class FileRows(str):
    """The name of an index that numbers the lines of a file, and so is none of its columns."""
