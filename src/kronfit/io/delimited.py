"""The cells of a CSV or TSV file."""

import csv
import gzip
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from kronfit.errors import InputError, TooLargeError
from kronfit.io.files import MAX_TEXT_BYTES, check_size, reading
from kronfit.io.grid import HEAD_ROWS, Grid
from kronfit.limits import require_memory
from kronfit.text import option, quoted

# On a tie the first wins: a file with semicolons may have a comma in every row.
DELIMITERS = "\t;|,"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.I)
_HEAD_CHARACTERS = 2_000_000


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


def read_delimited(path: Path, encoding: str, delimiter: str | None) -> tuple[Grid, str]:
    """The cells of the file, and the character that separates them."""
    text = read_text(path, encoding)
    # A column of polygons has fields far longer than the csv module allows by default.
    usual = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        return _cells(path, text, delimiter)
    finally:
        csv.field_size_limit(usual)


def _cells(path: Path, text: str, delimiter: str | None) -> tuple[Grid, str]:
    if declared := _SEPARATOR_LINE.match(text):
        text, delimiter = text[declared.end() - 1 :], delimiter or declared[1]
    head = text[:_HEAD_CHARACTERS]
    delimiter = {"tab": "\t", "\\t": "\t"}.get(delimiter or "", delimiter) or _find_delimiter(head)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise InputError(f"The delimiter must be one character or 'tab', not {quoted(delimiter)}.")
    lines = text.count("\n") + 1
    check_size(path, lines, max(_widths(head, delimiter), default=0))
    grid = _in_three_parts(path, text, delimiter) if lines > 2 * HEAD_ROWS else None
    return grid or _irregular(path, text, delimiter), delimiter


def _widths(head: str, delimiter: str) -> list[int]:
    widths = []
    with suppress(csv.Error):
        for row in islice(_reader(head, delimiter), HEAD_ROWS):
            widths.append(len(row))
    return widths


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _find_delimiter(head: str) -> str:
    """The character that cuts the most lines into the same number of fields."""

    def support(delimiter: str) -> float:
        widths = [width for width in _widths(head, delimiter) if width]
        agreeing = max(Counter(width for width in widths if width > 1).values(), default=0)
        return agreeing / max(len(widths), 1)

    best = max(DELIMITERS, key=support)
    return " " if support(best) < 0.3 and support(" ") == 1 else best if support(best) else ","


def _in_three_parts(path: Path, text: str, delimiter: str) -> Grid | None:
    """The quick way, where titles and footnotes apart, each line is one row of one length."""
    start, end = 0, len(text)
    for _ in range(HEAD_ROWS // 2):
        start, end = text.index("\n", start) + 1, text.rindex("\n", 0, end - 1) + 1
    top, middle, bottom = text[:start], text[start:end], text[end:]
    if top.count('"') % 2 or bottom.count('"') % 2 or f'{delimiter} "' in middle:
        return None
    body = _regular(middle, delimiter, HEAD_ROWS // 2 + 1)
    if body is None:
        return None
    below = _irregular(path, bottom, delimiter, int(body.lines[-1]) + 1)
    return Grid.end_to_end([_irregular(path, top, delimiter), body, below])


def _regular(text: str, delimiter: str, first: int) -> Grid | None:
    sizes, lines = set(_widths(text[:_HEAD_CHARACTERS], delimiter)[:10]) - {0}, text.count("\n")
    if len(sizes) != 1 or delimiter == " " or not delimiter.isascii():
        return None
    names = [str(j) for j in range(sizes.pop())]
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(text.encode()),
            arrow_csv.ReadOptions(column_names=names, block_size=1 << 24),
            arrow_csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != lines:
        return None
    return Grid(table.columns, first + np.arange(lines), np.full(lines, len(names)))


def _irregular(path: Path, text: str, delimiter: str, first: int = 1) -> Grid:
    reader = _reader(text, delimiter)
    rows: list[tuple[str, ...]] = []
    lines, line = [], first
    try:
        for row in reader:
            if first + reader.line_num > line + 1 and _swallows_rows(row, rows, delimiter):
                raise csv.Error
            rows.append(tuple(row))
            lines.append(line)
            line = first + reader.line_num
    except csv.Error:
        raise InputError(
            f'A value that starts on line {line} of {path} runs on. A quotation mark (") there '
            "may never be closed."
        ) from None
    check_size(path, len(rows), max(map(len, rows), default=0))
    return Grid.from_rows(rows, lines)


def _swallows_rows(row: list[str], above: list[tuple[str, ...]], delimiter: str) -> bool:
    """Whether a value of several lines holds what look like further rows of the table."""
    width = len(above[-1]) if above else len(row)
    runs = [cell.count(delimiter) for cell in row if "\n" in cell]
    return len(row) < width or any(0 < width - 1 <= run for run in runs)
