"""A file's cells as text, and where in them the table starts and ends."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.io.files import note
from kronfit.text import quoted

HEAD_ROWS = 200
FOOT_ROWS = 20
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b"))
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|insgesamt|totaal|totale", re.I)


def tidy(text: str) -> str:
    """Text without stray or invisible spaces, and with accents in one form."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def fold(text: str) -> str:
    return tidy(text).casefold()


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def mask(flags: Any) -> Array:
    """An Arrow array of booleans as a NumPy one, with False for null."""
    return np.asarray(pc.fill_null(flags, False))


def trimmed(column: Any) -> Any:
    return pc.utf8_trim_whitespace(column)


def concatenated(columns: Sequence[Any]) -> Any:
    chunks = [chunk for column in columns for chunk in getattr(column, "chunks", [column])]
    return pa.chunked_array(chunks, pa.string())


@dataclass(frozen=True)
class Grid:
    """Rows of text of one length, by column, with the line of the file that each starts on.

    `widths` counts the fields that each row had before it was padded.
    """

    columns: list[Any]
    lines: Array
    widths: Array

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[str]], lines: Sequence[int] | Array) -> "Grid":
        nested = pa.array(rows, pa.large_list(pa.string()))
        cells, offsets = nested.flatten(), np.asarray(nested.offsets)
        widths = np.diff(offsets)
        columns = [
            cells.take(pa.array(offsets[:-1] + j, mask=widths <= j)).fill_null("")
            for j in range(widths.max(initial=0))
        ]
        return cls(columns, np.asarray(lines, dtype=np.int64), widths)

    @classmethod
    def end_to_end(cls, parts: Sequence["Grid"]) -> "Grid":
        def column(part: Grid, j: int) -> Any:
            return part.columns[j] if j < len(part.columns) else pa.repeat("", len(part))

        width = max(len(part.columns) for part in parts)
        return cls(
            [concatenated([column(part, j) for part in parts]) for j in range(width)],
            np.concatenate([part.lines for part in parts]),
            np.concatenate([part.widths for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice | Array) -> "Grid":
        if isinstance(rows, slice):
            columns = [column[rows] for column in self.columns]
        else:
            columns = [column.filter(pa.array(rows)) for column in self.columns]
        return Grid(columns, self.lines[rows], self.widths[rows])

    def rows(self) -> list[list[str]]:
        by_column = [map(tidy, column.to_pylist()) for column in self.columns]
        return [list(row) for row in zip(*by_column, strict=True)]

    def without_blank_rows(self) -> "Grid":
        blank = np.ones(len(self), dtype=bool)
        for column in self.columns:
            blank &= ~filled(column)
            if not blank.any():
                return self
        return self[~blank]


def filled(column: Any) -> Array:
    return mask(pc.not_equal(trimmed(column), ""))


def find_header(rows: list[list[str]], wanted: Sequence[str] = ()) -> int:
    """The position of the row of column names, below any title or export details."""
    names = {fold(name) for name in wanted}
    # The corner above a column of row labels is often empty.
    sizes = [len(set(row) - {""}) + (row[0] == "") for row in rows]
    hits = [len(names & {cell.casefold() for cell in row}) for row in rows]
    width = sum(any(cells) for cells in zip(*rows[len(rows) // 2 :], strict=True))
    named = [i for i in range(len(rows)) if hits[i] and 2 * sizes[i] > width]
    if named:
        return max(named, key=hits.__getitem__)
    full = [i for i, size in enumerate(sizes) if size >= width]
    first = full[0] if full else sizes.index(max(sizes))
    worded = [
        i
        for i in range(first + 1)
        if 2 * sizes[i] > width and not any(is_number(cell) for cell in rows[i])
    ]
    return worded[-1] if worded else first


def split_header(
    path: Path, grid: Grid, wanted: Sequence[str] = (), line: int | None = None
) -> tuple[list[str], Grid]:
    """The column names, and the rows of data below them. `line` is the header's, if known."""
    if line is None:
        at = find_header(grid[:HEAD_ROWS].rows(), wanted)
    elif line in grid.lines:
        at = int(np.searchsorted(grid.lines, line))
    else:
        raise InputError(f"The header cannot be on line {line} of {path}, which holds nothing.")
    names, width = grid[at : at + 1].rows()[0], int(grid.widths[at])
    if not any(names):
        raise InputError(f"Line {grid.lines[at]} of {path} should name the columns, and is blank.")
    # A rule under the header, or a row of units that has none, holds only dashes.
    ruled = width > 1 and any(not "".join(row).strip("-=") for row in grid[at + 1 : at + 2].rows())
    body = without_footer(path, grid[at + 1 + ruled :], sum(map(bool, names)))
    if not len(body):
        raise InputError(f"{path} has column names, on line {grid.lines[at]}, but no rows of data.")
    if _has_row_numbers(body, width):
        names, width = ["", *names[:-1]], width + 1
    named = max(j for j, name in enumerate(names) if name) + 1
    odd = body.widths < named
    for column in body.columns[width:]:
        odd |= filled(column)
    if odd.any():
        row = int(odd.argmax())
        raise InputError(
            f"Line {body.lines[row]} of {path} has {body.widths[row]} fields, and the header on "
            f"line {grid.lines[at]} has {width}. The line may be cut short, or a value may hold "
            "the separator and need quotes around it."
        )
    keep = [j for j, name in enumerate(names) if name or filled(body.columns[j]).any()]
    return [names[j] for j in keep], replace(body, columns=[body.columns[j] for j in keep])


def _has_row_numbers(body: Grid, width: int) -> bool:
    """R's `write.table` numbers the rows, and gives that column no field in the header."""
    if len(body) < 3 or (body.widths != width + 1).any() or not filled(body.columns[width]).any():
        return False
    return body.columns[0].to_pylist() == [str(i + 1) for i in range(len(body))]


def is_total(text: str) -> bool:
    return _TOTAL.fullmatch(text) is not None


def without_footer(path: Path, body: Grid, width: int) -> Grid:
    """Leave out notes and a row of totals below the data."""
    end = len(body)
    for row in reversed(body[-FOOT_ROWS:].rows()):
        cells = [cell for cell in row if cell]
        alone = len(cells) == 1 and not is_number(cells[0])
        wordy = alone and re.search(" " if width > 2 else "^```|: ", cells[0])
        if wordy or (alone and body.widths[end - 1] < width):
            reason = "a note"
        elif is_total(cells[0] if cells else "") and _is_alone(body, row.index(cells[0]), end):
            reason = "a row of totals"
        else:
            break
        note(f"Line {body.lines[end - 1]} of {path} ({quoted(cells[0])}) is left out as {reason}.")
        end -= 1
    return body[:end]


def _is_alone(body: Grid, column: int, end: int) -> bool:
    cells = body.columns[column]
    return not mask(pc.equal(cells[: end - 1], cells[end - 1])).any()
