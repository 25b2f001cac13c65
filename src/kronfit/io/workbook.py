"""The cells of an Excel or OpenDocument workbook, as text."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from kronfit.errors import InputError, TooLargeError
from kronfit.io.files import MAX_SHEET_CELLS, MAX_TEXT_BYTES, check_size, reading
from kronfit.io.grid import HEAD_ROWS, Grid, fold
from kronfit.text import listed, option

# The first three formats tell of merged cells.
SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")


def read_sheet(path: Path, sheet: str | None, wanted: Sequence[str]) -> Grid:
    """The named sheet, or else the only one that holds the wanted columns."""
    with reading(path, "a workbook"):
        _check_extent(path)
        with CalamineWorkbook.from_path(path) as book:
            return _cells(
                book, _choose(path, book, sheet, wanted), path.suffix.lower() in SUFFIXES[:3]
            )


def _check_extent(path: Path) -> None:
    """The library lays out the whole rectangle, so one far-off cell could fill the memory."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_TEXT_BYTES:
            raise TooLargeError(
                f"{path} unpacks to more than {MAX_TEXT_BYTES / 1e9:g} GB. Save it as CSV."
            )
        for name in archive.namelist():
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                # Only a cell with content has a closing tag.
                cells = re.findall(rb'c r="([A-Z]{1,3})(\d+)"[^>/]*>', archive.read(name))
                letters = max({cell[0] for cell in cells}, key=lambda s: (len(s), s), default=b"")
                width = sum((code - 64) * 26**k for k, code in enumerate(reversed(letters)))
                check_size(path, int(cells[-1][1]) if cells else 0, width, MAX_SHEET_CELLS)


def _choose(path: Path, book: CalamineWorkbook, sheet: str | None, wanted: Sequence[str]) -> str:
    if sheet is not None:
        for name in book.sheet_names:
            if fold(name) == fold(str(sheet)):
                return name
        raise InputError(f"{path} has no sheet {sheet!r}. It has {listed(book.sheet_names)}.")
    names = [
        entry.name
        for entry in book.sheets_metadata
        if entry.typ == SheetTypeEnum.WorkSheet and entry.visible == SheetVisibleEnum.Visible
    ]
    if len(names) > 1:
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        heads = {name: sheets[name].to_python(nrows=HEAD_ROWS) for name in names}
        names = [name for name in names if len(heads[name]) > 1]
        columns = {fold(name) for name in wanted}
        names = [
            name
            for name in names
            if any(columns <= {fold(_text(cell)) for cell in row} for row in heads[name])
        ] or names
    if len(names) > 1:
        raise InputError(
            f"{path} has tables on several sheets: {listed(names)}. "
            f"Choose one, as in {option('sheet', names[0])}."
        )
    return (names or book.sheet_names)[0]


def _cells(book: CalamineWorkbook, name: str, merged: bool) -> Grid:
    sheet = book.get_sheet_by_name(name, load_merged_cells=merged)
    rows = [[_text(cell) for cell in row] for row in sheet.to_python(preserve_errors=True)]
    top, left = sheet.start or (0, 0)
    if rows and merged:
        # A label merged down several rows belongs to each of them.
        for (first, column), (last, _) in sheet.merged_cell_ranges:
            if first >= top and 0 <= column - left < len(rows[0]):
                for row in rows[first - top + 1 : last - top + 1]:
                    row[column - left] = rows[first - top][column - left]
    return Grid.from_rows(rows, range(top + 1, top + 1 + len(rows)))


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return cell.value if isinstance(cell, CellError) else str(cell)
