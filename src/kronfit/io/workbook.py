"""The cells of an Excel or OpenDocument workbook, as text."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from kronfit.data.labels import fold
from kronfit.errors import InputError, TooLargeError
from kronfit.io.files import MAX_TEXT_BYTES, check_size, reading
from kronfit.io.grid import HEAD_ROWS, Cells, Sheet
from kronfit.text import listed, option

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
# An invisible character that starts a cell's text if it repeats that of a merged cell above.
MERGED = "\u2063"
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_sheet(path: Path, sheet: str | None, wanted: Sequence[str]) -> Sheet:
    """The named sheet, or else the only one that holds the wanted columns."""
    with reading(path, "a workbook"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_TEXT_BYTES:
                    raise TooLargeError(
                        f"{path} unpacks to more than {MAX_TEXT_BYTES / 1e9:g} GB. Save it as CSV."
                    )
        try:
            with CalamineWorkbook.from_path(path) as book:
                return _cells(path, book, _choose(path, book, sheet, wanted))
        except CalamineError as error:
            if "limit exceeded" in str(error):
                raise TooLargeError(f"{path}: {error}. Remove any stray cells.") from None
            raise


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


def _cells(path: Path, book: CalamineWorkbook, name: str) -> Sheet:
    is_ods = path.suffix.lower() == ".ods"
    sheet = book.get_sheet_by_name(name, load_merged_cells=not is_ods)
    check_size(path, sheet.height, sheet.width)
    rows = [[_text(cell) for cell in row] for row in sheet.to_python(preserve_errors=True)]
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in (
        _ods_merges(path, name) if is_ods else sheet.merged_cell_ranges
    ):
        if 0 <= first - top < len(rows) and 0 <= column - left < len(rows[0]):
            text = rows[first - top][column - left].strip()
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = text and MERGED + text
    return Sheet.of(Cells.of(rows), range(top + 1, top + 1 + len(rows)), list(map(len, rows)))


def _ods_merges(path: Path, name: str) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The cells that span several rows. Calamine gives these for every format but this one."""
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as stream:
        row, inside = 0, False
        for event, element in iterparse(stream, ("start", "end")):
            if element.tag == f"{_ODS}table" and event == "start":
                row, inside = 0, element.get(f"{_ODS}name") == name
            elif element.tag == f"{_ODS}table-row" and event == "end":
                column = 0
                for cell in element if inside else ():
                    if (span := int(cell.get(f"{_ODS}number-rows-spanned", 1))) > 1:
                        yield (row, column), (row + span - 1, column)
                    column += int(cell.get(f"{_ODS}number-columns-repeated", 1))
                row += int(element.get(f"{_ODS}number-rows-repeated", 1))
                element.clear()


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return cell.value if isinstance(cell, CellError) else str(cell)
