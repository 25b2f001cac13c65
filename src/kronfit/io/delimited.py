"""The cells of a CSV or TSV file."""

import csv
import gzip
import io
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from kronfit.errors import InputError, TooLargeError
from kronfit.io.cells import HEAD_ROWS, Sheet
from kronfit.io.files import MAX_TEXT_BYTES, reading
from kronfit.limits import require_memory
from kronfit.text import option, quoted

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.I)
_PIECE = 2**16


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """The file's text, some whole lines at a time, with every kind of line end as a newline."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    size, count = path.stat().st_size, 0
    if size <= MAX_TEXT_BYTES:
        require_memory(6 * size, f"Reading {path}", "Save the columns you need as Parquet.")
    with reading(path, "text"), opener(path, "rt", encoding=encoding) as stream:
        try:
            while max(size, count) <= MAX_TEXT_BYTES:
                if not (text := stream.read(_PIECE) + stream.readline(MAX_TEXT_BYTES)):
                    return
                if not count and 3 * text.count("\0", 0, 100) > len(text[:100]):
                    raise UnicodeError
                count += len(text)
                yield text.replace("\0", "")
        except UnicodeError:
            raise InputError(
                f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save it as "
                f"'CSV UTF-8', or name its encoding: {option('encoding', 'cp1252')} for "
                "Windows in Western Europe and the Americas, utf-16 for Excel's 'Unicode Text'."
            ) from None
    raise TooLargeError(
        f"{path} holds more than {MAX_TEXT_BYTES / 1e9:g} GB of text. Save it as Parquet."
    )


def read_delimited(path: Path, encoding: str, delimiter: str | None) -> tuple[Sheet, str]:
    """The cells of the file, and the character that separates them."""
    text = next(pieces := read_text(path, encoding), "")
    if declared := _SEPARATOR_LINE.match(text):
        text, delimiter = text[declared.end() - 1 :], delimiter or declared[1]
    head = text[:30_000].lstrip().split("\n")[:HEAD_ROWS]
    if not delimiter:
        from clevercsv import Detector

        candidates = list("\t;|," + " " * (" " in head[0].strip()))
        dialect = Detector().detect("\n".join(head), candidates)
        delimiter = (dialect and dialect.delimiter) or ","
    delimiter = {"tab": "\t", "\\t": "\t"}.get(delimiter, delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"The delimiter must be one character or 'tab', not {quoted(delimiter)}.")
    ends = array("q", [0])
    # A column of polygons has fields far longer than the csv module allows by default.
    usual = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        grid = Sheet.of(path, _rows(chain([text], pieces), delimiter, ends))
    except csv.Error:
        raise InputError(
            f'On line {ends[-1] + 1} of {path}, a quotation mark (") opens a value and does not '
            "close at its end. Remove it, or quote the whole value and double the quotes inside."
        ) from None
    finally:
        csv.field_size_limit(usual)
    grid = replace(grid, lines=np.asarray(ends)[grid.lines - 1] + 1)
    _name_the_corner(grid, all(line.startswith('"') for line in head[:2]))
    return grid, delimiter


def _rows(pieces: Iterator[str], delimiter: str, ends: array) -> Iterator[list[str]]:
    """Each row's fields. The line that it ends on joins `ends`."""
    if delimiter != " ":  # spaces after a closing quote are no fault
        padding = re.compile(rf'"[ \xa0]+(?=[{re.escape(delimiter)}\n]|$)')
        pieces = (padding.sub('"', text) for text in pieces)
    lines = chain.from_iterable(map(io.StringIO, pieces))
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    for row in reader:
        # Two stray quotes, such as ditto marks, make one value of several rows.
        if (line := line + 1) != reader.line_num:
            line = reader.line_num
            spans = (c for c in row if "\n" in c and c.endswith((delimiter, "\n")))
            if any(cell.count(delimiter) >= max(len(row) - 1, 1) for cell in spans):
                raise csv.Error
        ends.append(line)
        yield row


def _name_the_corner(grid: Sheet, in_quotes: bool) -> None:
    """R's `write.table` gives the column of row names no field in the header."""
    widths, numbers = grid.widths, grid.cells.numbers
    if len(grid) > 1 and (widths[1:] == widths[0] + 1).all() and grid.columns(-1).initials().any():
        names = grid[1:].columns(0).tolist()
        numbered = len(names) > 2 and names == [str(i + 1) for i in range(len(names))]
        if numbered or (in_quotes and len(set(names)) == len(names)):
            numbers[0], widths[0] = np.roll(numbers[0], 1), widths[0] + 1
