"""The cells of a CSV or TSV file."""

import csv
import gzip
import io
import re
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from clevercsv import Detector

from kronfit.errors import InputError, TooLargeError
from kronfit.io.files import MAX_TEXT_BYTES, check_size, reading
from kronfit.io.grid import HEAD_ROWS, Cells, Sheet
from kronfit.limits import require_memory
from kronfit.text import option, quoted

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.I)


def read_text(path: Path, encoding: str) -> str:
    """The file's text, with every kind of line end as a newline."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    size = path.stat().st_size
    if size <= MAX_TEXT_BYTES:
        require_memory(6 * size, f"Reading {path}", "Save the columns you need as Parquet.")
        with reading(path, "text"), opener(path, "rt", encoding=encoding) as stream:
            try:
                text = stream.read(MAX_TEXT_BYTES + 1 if opener is gzip.open else -1)
                if 3 * text.count("\0", 0, 100) > len(text[:100]):
                    raise UnicodeError
            except UnicodeError:
                raise InputError(
                    f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save it as "
                    f"'CSV UTF-8', or name its encoding: {option('encoding', 'cp1252')} for "
                    "Windows in Western Europe and the Americas, utf-16 for Excel's 'Unicode Text'."
                ) from None
        if len(text) <= MAX_TEXT_BYTES:
            return text
    raise TooLargeError(
        f"{path} holds more than {MAX_TEXT_BYTES / 1e9:g} GB of text. Save it as Parquet."
    )


def read_delimited(path: Path, encoding: str, delimiter: str | None) -> tuple[Sheet, str]:
    """The cells of the file, and the character that separates them."""
    text = read_text(path, encoding)
    if declared := _SEPARATOR_LINE.match(text):
        text, delimiter = text[declared.end() - 1 :], delimiter or declared[1]
    head = text[:30_000].replace("\0", "").lstrip().split("\n")[:HEAD_ROWS]
    if not delimiter:
        candidates = list("\t;|," + " " * (" " in head[0].strip()))
        dialect = Detector().detect("\n".join(head), candidates)
        delimiter = (dialect and dialect.delimiter) or ","
    delimiter = {"tab": "\t", "\\t": "\t"}.get(delimiter, delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"The delimiter must be one character or 'tab', not {quoted(delimiter)}.")
    if delimiter != " ":
        text = re.sub(rf'"[ \xa0]+(?=[{re.escape(delimiter)}\n]|$)', '"', text)
    lines, widths = array("q", [1]), array("q")
    # A column of polygons has fields far longer than the csv module allows by default.
    usual = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        cells = Cells.of(chain.from_iterable(_batches(text, delimiter, lines, widths)))
    except csv.Error:
        raise InputError(
            f'On line {lines[-1]} of {path}, a quotation mark (") opens a value and does not close '
            "at its end. Remove it, or put the whole value in quotes and double those inside."
        ) from None
    finally:
        csv.field_size_limit(usual)
    check_size(path, len(widths), max(widths, default=0))
    grid = Sheet.of(cells, lines[:-1], widths)
    _name_the_corner(grid, all(line.startswith('"') for line in head[:2]))
    return grid, delimiter


def _batches(text: str, delimiter: str, lines: array, widths: array) -> Iterator[list[list[str]]]:
    """The rows, some at a time. Each one's width, and the line after it, join the arrays."""
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        rows: list[list[str]] = []
        try:
            rows.extend(islice(reader, 200))
        finally:  # count the lines up to a fault too
            if reader.line_num - lines[-1] + 1 == len(rows):
                lines.extend(range(lines[-1] + 1, reader.line_num + 2))
            else:
                for row in rows:
                    lines.append(lines[-1] + _height(row, delimiter))
        if not rows:
            return
        widths.extend(map(len, rows))
        yield rows


def _height(row: list[str], delimiter: str) -> int:
    """A row's lines. Two stray quotes, such as ditto marks, make one value of several rows."""
    tall = [cell for cell in row if "\n" in cell]
    for cell in tall:
        if cell.endswith((delimiter, "\n")) and cell.count(delimiter) >= max(len(row) - 1, 1):
            raise csv.Error
    return 1 + sum(cell.count("\n") for cell in tall)


def _name_the_corner(grid: Sheet, in_quotes: bool) -> None:
    """R's `write.table` gives the column of row names no field in the header."""
    codes = grid.cells.codes
    if len(grid) > 1 and (grid.widths[1:] == grid.widths[0] + 1).all() and codes[:, -1].any():
        names = grid[1:].columns(0).tolist()
        numbered = len(names) > 2 and names == [str(i + 1) for i in range(len(names))]
        if numbered or (in_quotes and len(set(names)) == len(names)):
            codes[0], grid.widths[0] = np.roll(codes[0], 1), grid.widths[0] + 1
