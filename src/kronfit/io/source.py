"""A file as named columns that are still to be read, whatever its format and layout."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kronfit.data.dates import STAMP
from kronfit.data.labels import fold, tidy
from kronfit.data.readings import FileData, FileRows, Reading
from kronfit.errors import InputError
from kronfit.io import workbook
from kronfit.io.columns import Column
from kronfit.io.delimited import read_delimited
from kronfit.io.files import ARRAY_SUFFIXES, check_size, note, parquet_library, reading
from kronfit.io.grid import Cells, Sheet, is_number, is_total
from kronfit.io.rules import Rules
from kronfit.limits import require_memory
from kronfit.text import label_text, listed, option, quoted

PARQUET = (".parquet", ".pq")
_NOT_TABLES = {
    **dict.fromkeys(ARRAY_SUFFIXES, "an array, not a table"),
    **dict.fromkeys((".rds", ".rdata", ".rda"), "R's own format; save it with write.csv()"),
    **dict.fromkeys((".sav", ".dta", ".sas7bdat", ".shp", ".dbf"), "not read; export it as CSV"),
    ".zip": "an archive; unpack it first",
}


@dataclass(frozen=True)
class Source:
    """Each column is `Cells`, or a pandas array if the file gave it a type.

    In a wide table made long, `heads` name the columns that the last one was stacked from.
    """

    path: Path
    names: list[str]
    columns: list[Any]
    index: pd.Index
    rules: Rules
    heads: Sequence[str] = ()

    @classmethod
    def of(cls, path: Path, names: list[str], body: Sheet, rules: Rules) -> "Source":
        columns = [body.columns(j) for j in range(len(names))]
        index = pd.Index(body.lines, name=FileRows("line"))
        return cls(path, names, columns, index, replace(rules, cells=body.cells))

    def place(self, row: int, stacked: bool = False) -> str:
        head = f", under {self.heads[row * len(self.heads) // len(self.index)]}," if stacked else ""
        return f"{self.index.name} {self.index[row % len(self.index)]} of {self.path}{head}"

    def matches(self, name: str) -> list[int]:
        """The positions of a column, in another letter case if need be."""
        found = [j for j, own in enumerate(self.names) if own == name]
        return found or [j for j, own in enumerate(self.names) if fold(own) == fold(name)]

    def find(self, name: str) -> int:
        if len(found := self.matches(name)) > 1:
            raise InputError(f"{self.path} has {len(found)} columns {quoted(name)}. Rename one.")
        if not found:
            near = get_close_matches(name, self.names, 1)
            hint = f" Did you mean {quoted(near[0])}?" if near else ""
            raise InputError(
                f"{self.path} has no column {quoted(name)}.{hint} "
                f"Its columns are {listed(self.names)}."
            )
        return found[0]

    def distinct_names(self) -> list[str]:
        """A name that is repeated or empty is numbered each time, so that none is mistaken."""
        repeated = pd.Index(self.names).duplicated(keep=False)
        return [
            f"{name or 'column'} ({j + 1})" if repeated[j] or not name else name
            for j, name in enumerate(self.names)
        ]

    def column(self, j: int, use: Reading) -> Column:
        stacked = bool(self.heads) and j == len(self.names) - 1
        return Column(
            self.names[j], self.columns[j], lambda row: self.place(row, stacked), self.rules, use
        )

    def read(self, uses: Mapping[str, Reading]) -> FileData:
        """The named columns, each read by its use."""
        values, readings = {}, {}
        for name, use in uses.items():
            values[name] = self.columns[j := self.find(name)]
            if isinstance(values[name], Cells):
                column = self.column(j, use)
                values[name], readings[name] = column.read(), column.reading
        return FileData(pd.DataFrame(values, index=self.index), readings)

    def end_to_end(self, name: str, columns: Sequence[Any], use: Reading) -> Any:
        """Several columns read as one, so that they get one type."""
        return Column(name, joined(columns), self.place, self.rules, use).read()


def open_grid(
    file: Path,
    rules: Rules,
    wanted: Sequence[str] = (),
    sheet: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
) -> tuple[Sheet, Rules]:
    """The rows of a text file or a workbook that are not blank."""
    if (suffix := file.suffix.lower()) in _NOT_TABLES:
        raise InputError(f"{file} is {_NOT_TABLES[suffix]}.")
    if suffix in workbook.SUFFIXES:
        grid, delimiter = workbook.read_sheet(file, sheet, wanted), None
    else:
        grid, delimiter = read_delimited(file, encoding, delimiter)
    if not len(grid):
        raise InputError(f"{file} holds no data.")
    return grid, replace(rules, delimiter=delimiter)


def open_parquet(file: Path, rules: Rules) -> Source:
    parquet = parquet_library()
    with reading(file, "Parquet"), file.open("rb") as stream:
        reader = parquet.ParquetFile(stream)
        size = reader.metadata
        check_size(file, size.num_rows, size.num_columns)
        require_memory(24 * size.num_rows * size.num_columns, f"Reading {file}", "Drop columns.")
        frame = reader.read().to_pandas(date_as_object=False)
        frame = frame.reset_index(drop=not any(frame.index.names))
        columns = [_stored(column) for _, column in frame.items()]
    if frame.empty:
        raise InputError(f"{file} has no rows of data.")
    index = pd.RangeIndex(1, len(frame) + 1, name=FileRows("row"))
    return Source(file, [tidy(str(n)) for n in frame], columns, index, replace(rules, typed=True))


def _stored(column: pd.Series) -> Any:
    kind = pd.api.types.infer_dtype(column)
    if kind == "string":
        codes, texts = pd.factorize(column)
        return Cells(codes + 1, np.array(["", *map(str.strip, texts.tolist())], dtype=object))
    if kind == "boolean" and column.hasnans:
        return column.astype("boolean").array
    return (column.astype(float) if kind == "decimal" else column).array


def texts_of(column: Any) -> list[str]:
    cells = column.tolist()
    return (
        cells if isinstance(column, Cells) else ["" if pd.isna(x) else label_text(x) for x in cells]
    )


def joined(columns: Sequence[Any]) -> Cells:
    """The columns as text, end to end."""
    if all(isinstance(c, Cells) and c.texts is columns[0].texts for c in columns):
        return Cells(np.concatenate([column.codes for column in columns]), columns[0].texts)
    return Cells.of(map(texts_of, columns))


def lengthen(
    source: Source, wide: Sequence[str], ids: Sequence[str] | None, wanted: Sequence[str]
) -> Source:
    """One row for each cell of a table that has one column a time."""
    names, path = list(source.names), source.path
    # The corner above the row labels is often empty, so the one column not found is that one.
    lacking = [name for name in wanted if not source.matches(name)]
    if not names[0] and len(set(lacking)) == 1 and not get_close_matches(lacking[0], names):
        note(f"The first column of {path} has no name, and is read as {quoted(lacking[0])}.")
        names[0] = lacking[0]
        source = replace(source, names=names)
    times = _header_times(names)
    labels = set(range(len(names))) - set(times) if ids is None else set(map(source.find, ids))
    spread = [j for j, name in enumerate(names) if j not in labels and name and not is_total(name)]
    kept = sorted(labels | {j for j, name in enumerate(names) if not name})
    if not spread:
        raise InputError(
            f"No column of {path} is named by a number or a date. Name the columns that "
            f"are not to be stacked, as in {option('ids', names[0])}."
        )
    heads = [names[j] for j in spread]
    unnamed = [j for j in kept if j > spread[0] and not names[j]]
    unnamed = [j for j in unnamed if any(map(is_number, texts_of(source.columns[j])))]
    if unnamed or len(set(heads)) < len(heads):
        which = f"Column {unnamed[0] + 1} has numbers and no name." if unnamed else "Some repeat."
        raise InputError(f"Each stacked column of {path} needs a name of its own. {which}")
    n, m = len(source.index), len(spread)
    check_size(path, n * m, len(kept) + 2)
    rows = np.tile(np.arange(n), m)
    keys = [times[j] for j in spread] if times.keys() >= set(spread) else heads
    values = [source.columns[j] for j in spread]
    typed = not any(isinstance(column, Cells) for column in values)
    when = Cells.of([keys])
    if source.rules.typed:  # names are always stored as text
        when = Column(
            wide[0], when, source.place, replace(source.rules, typed=False), Reading("axis")
        ).read()
    columns = [source.columns[j].take(rows) for j in kept]
    columns.append(when.take(np.repeat(np.arange(m), n)))
    columns.append(pd.concat(map(pd.Series, values)).array if typed else joined(values))
    names = [*(names[j] for j in kept), *wide]
    return Source(path, names, columns, source.index[rows], source.rules, heads)


def _header_times(names: list[str]) -> dict[int, str]:
    """The columns named by a number or a date, or else by one prefix and a number (X1929)."""
    times = {j: name for j, name in enumerate(names) if is_number(name) or STAMP.fullmatch(name)}
    prefixed: dict[str, dict[int, str]] = {}
    for j, name in enumerate(names):
        if parts := re.fullmatch(r"(\D+)(\d[-\d./]*)", name):
            prefixed.setdefault(parts[1].casefold(), {})[j] = parts[2]
    runs = [run for run in prefixed.values() if len(run) > 1]
    return times or (runs[0] if len(runs) == 1 else {})
