"""Tables as people save them: CSV, TSV, Excel and Parquet."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from kronfit.arrays import Array
from kronfit.data.frames import UNREADABLE
from kronfit.errors import InputError
from kronfit.io import dates as calendar
from kronfit.io import workbook
from kronfit.io.columns import Column, Rules
from kronfit.io.delimited import read_delimited
from kronfit.io.files import ARRAY_SUFFIXES, PathLike, check_size, local_file, note, reading
from kronfit.io.grid import Grid, concatenated, fold, is_number, is_total, split_header, tidy
from kronfit.io.numbers import matches
from kronfit.limits import require_memory
from kronfit.text import listed, option, quoted

PARQUET = (".parquet", ".pq")
_NOT_TABLES = {
    **dict.fromkeys(ARRAY_SUFFIXES, "an array, not a table"),
    **dict.fromkeys((".rds", ".rdata", ".rda"), "R's own format; save it with write.csv()"),
    **dict.fromkeys((".sav", ".dta", ".sas7bdat", ".shp", ".dbf"), "not read; export it as CSV"),
    ".zip": "an archive; unpack it first",
}


@dataclass(frozen=True)
class Source:
    """A file's named columns: Arrow text still to be typed, or a pandas array that has a type."""

    path: Path
    names: list[str]
    columns: list[Any]
    index: pd.Index
    rules: Rules

    def place(self, row: int) -> str:
        return f"{self.index.name} {self.index[row]} of {self.path}"

    def find(self, name: str) -> int:
        """The position of a column, in another letter case if need be."""
        found = [j for j, own in enumerate(self.names) if own == name]
        found = found or [j for j, own in enumerate(self.names) if fold(own) == fold(name)]
        if len(found) > 1:
            raise InputError(f"{self.path} has {len(found)} columns {quoted(name)}. Rename one.")
        if not found:
            near = get_close_matches(name, self.names, 1)
            hint = f" Did you mean {quoted(near[0])}?" if near else ""
            raise InputError(
                f"{self.path} has no column {quoted(name)}.{hint} "
                f"Its columns are {listed(self.names)}."
            )
        return found[0]


def read_table(
    path: PathLike,
    *,
    columns: Sequence[str] | None = None,
    labels: Sequence[str] = (),
    wide: tuple[str, str] | None = None,
    ids: Sequence[str] | None = None,
    sheet: str | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    decimal: Literal[".", ","] | None = None,
    dates: str | None = None,
    na: Sequence[str] | None = None,
    case: Literal["ignore", "keep"] | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Excel or Parquet file. The index holds each row's line in the file.

    Parameters
    ----------
    columns
        Read only these, in any letter case, and raise if one has a stray or ambiguous value.
        Without it such a column stays text, and a model that uses it raises instead.
    labels
        Columns of codes, where "2A" beside "21" is no mistake.
    wide
        For a table with one column a time: the names to give the time and the value, such as
        `("year", "income")`. The result has one row a cell.
    ids
        With `wide`, the columns that are not times. By default, those whose names are neither
        numbers nor dates.
    sheet, header, delimiter, encoding
        The workbook's sheet, the line of the column names, the separator, the text encoding.
    decimal
        The decimal mark, where the file does not show it.
    dates
        "dmy", "mdy" or "ymd" where the file does not show the order, or a `strptime` format.
    na
        The spellings of a missing value, in place of the usual ones. An empty cell always is one.
    case
        Whether labels that differ only in letter case are one ("ignore") or two ("keep").
    """
    wanted, rules = names_of(columns), make_rules(decimal, dates, na, case)
    if wide is not None and (isinstance(wide, str) or len(set(wide)) != 2):
        raise InputError('`wide` takes two names, for time and value: wide=("year", "income").')
    if wide is None and ids is not None:
        raise InputError("`ids` names the label columns of a wide table, so it needs `wide` too.")
    expected = [name for name in wanted if name not in (wide or ())] + names_of(ids)
    source = open_table(path, rules, expected, sheet, header, delimiter, encoding)
    places: dict[int, Callable[[int], str]] = {}
    if wide is not None:
        source, places = _lengthen(source, wide, None if ids is None else names_of(ids))
    elif header is None and not wanted and all(map(is_number, source.names)):
        raise InputError(f"{path} starts with numbers. Add a first row that names the columns.")
    coded = {source.find(name) for name in names_of(labels)}
    if columns is None:
        chosen = dict(zip(_distinct(source.names), range(len(source.names)), strict=True))
    else:
        chosen = {name: source.find(name) for name in wanted}
    typed, unreadable = {}, {}
    for name, j in chosen.items():
        typed[name] = source.columns[j]
        if is_text(typed[name]):
            place = places.get(j, source.place)
            try:
                column = Column(name, typed[name], place, source.rules)
                typed[name] = column.codes() if j in coded else column.values()
            except InputError as error:
                if columns is not None:
                    raise
                unreadable[name] = str(error)
                note(f"Column {quoted(name)} is left as text. {error}")
                as_written = replace(source.rules, case="keep")
                typed[name] = Column(name, source.columns[j], place, as_written).labels()
    frame = pd.DataFrame(typed, index=source.index, copy=False).copy()
    if unreadable:
        frame.attrs[UNREADABLE] = unreadable
    return frame


def names_of(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names or ()]


def is_text(column: Any) -> bool:
    return isinstance(column, pa.Array | pa.ChunkedArray)


def make_rules(
    decimal: str | None = None,
    dates: str | None = None,
    na: Sequence[str] | None = None,
    case: str | None = None,
) -> Rules:
    if decimal not in (None, ".", ","):
        raise InputError(f"`decimal` is '.' or ',', not {quoted(decimal)}.")
    if case not in (None, "ignore", "keep"):
        raise InputError(f"`case` is 'ignore' or 'keep', not {quoted(case)}.")
    if dates is not None and dates not in calendar.ORDERS and not _is_format(dates):
        raise InputError(
            f"`dates` is dmy, mdy, ymd or a format such as %d/%m/%Y, not {quoted(dates)}."
        )
    return Rules(decimal, dates, None if na is None else names_of(na), case)


def _is_format(text: str) -> bool:
    try:
        pd.to_datetime(["0"], format=text, errors="coerce")
    except (ValueError, TypeError, re.error):
        return False
    return "%" in text


def open_grid(
    file: Path,
    rules: Rules,
    wanted: Sequence[str] = (),
    sheet: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
) -> tuple[Grid, Rules]:
    """The rows of a text file or a workbook that are not blank."""
    suffix = file.suffix.lower()
    if suffix in _NOT_TABLES:
        raise InputError(f"{file} is {_NOT_TABLES[suffix]}.")
    if suffix in workbook.SUFFIXES:
        grid = workbook.read_sheet(file, sheet, wanted)
        # A number in a cell is the same number whatever the user's decimal mark.
        rules = replace(rules, cells=True)
    else:
        grid, delimiter = read_delimited(file, encoding, delimiter)
        rules = replace(rules, delimiter=delimiter)
    grid = grid.without_blank_rows()
    if not len(grid):
        raise InputError(f"{file} holds no data.")
    return grid, rules


def open_table(
    path: PathLike,
    rules: Rules,
    wanted: Sequence[str] = (),
    sheet: str | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
) -> Source:
    file = local_file(path)
    if file.suffix.lower() in PARQUET:
        return _open_parquet(file, rules)
    grid, rules = open_grid(file, rules, wanted, sheet, delimiter, encoding)
    names, body = split_header(file, grid, wanted, header)
    index = pd.Index(body.lines, name="line")
    return Source(file, names, body.columns, index, replace(rules, columns=body.columns))


def _open_parquet(file: Path, rules: Rules) -> Source:
    from pyarrow import parquet

    with reading(file, "Parquet"), file.open("rb") as stream:
        reader = parquet.ParquetFile(stream)
        size = reader.metadata
        check_size(file, size.num_rows, size.num_columns)
        require_memory(24 * size.num_rows * size.num_columns, f"Reading {file}", "Drop columns.")
        frame = reader.read().to_pandas(date_as_object=False)
        frame = frame.reset_index(drop=not any(frame.index.names))
        columns = [_stored(frame.iloc[:, j]) for j in range(frame.shape[1])]
    if frame.empty:
        raise InputError(f"{file} has no rows of data.")
    rules = replace(rules, columns=[column for column in columns if is_text(column)])
    index = pd.RangeIndex(1, len(frame) + 1, name="row")
    return Source(file, [tidy(str(name)) for name in frame], columns, index, rules)


def _stored(column: pd.Series) -> Any:
    kind = pd.api.types.infer_dtype(column)
    if kind == "string":
        texts = as_text(column)
        # Digits that were stored as text are codes, as they are in a data frame.
        return column.array if matches(texts, r"^\d*$").all() else texts
    if kind == "boolean" and column.hasnans:
        return column.astype("boolean").array
    return (column.astype(float) if kind == "decimal" else column).array


def _distinct(names: list[str]) -> list[str]:
    """Names for every column. One that is repeated is numbered each time, so none is mistaken."""
    counts = pd.Series(names).value_counts()
    return [
        name if name and counts[name] == 1 else f"{name or 'column'} ({j})"
        for j, name in enumerate(names, 1)
    ]


def _lengthen(
    source: Source, wide: tuple[str, str], ids: list[str] | None
) -> tuple[Source, dict[int, Callable[[int], str]]]:
    """One row for each cell of a table that has one column a time."""
    times = _header_times(source.names)
    if ids is None:
        kept = [j for j in range(len(source.names)) if j not in times]
    else:
        kept = [source.find(name) for name in ids]
    spread = [j for j, name in enumerate(source.names) if j not in kept and not is_total(name)]
    if not spread:
        raise InputError(
            f"No column of {source.path} is named by a number or a date. Name the columns that "
            f"are not to be stacked, as in {option('ids', source.names[0])}."
        )
    heads = [source.names[j] for j in spread]
    if not all(heads) or len(set(heads)) < len(heads):
        raise InputError(f"Each stacked column of {source.path} needs a name of its own.")
    n, m = len(source.index), len(spread)
    check_size(source.path, n * m, len(kept) + 2)
    rows: Array = np.tile(np.arange(n), m)
    keys = [times[j] for j in spread] if times.keys() >= set(spread) else heads
    when = Column(wide[0], pa.array(keys), lambda _: f"the header of {source.path}", source.rules)
    columns = [source.columns[j].take(rows) for j in kept]
    columns.append(pd.Series(when.values()).repeat(n).array)
    columns.append(_stack([source.columns[j] for j in spread]))
    names = [*(source.names[j] for j in kept), *wide]
    long = Source(source.path, names, columns, source.index[rows], source.rules)
    return long, {len(names) - 1: lambda row: f"{long.place(row)}, under {heads[row // n]},"}


def _header_times(names: list[str]) -> dict[int, str]:
    """The columns named by a number or a date, or else by one prefix and a number (X1929)."""
    times = {
        j: name for j, name in enumerate(names) if is_number(name) or calendar.STAMP.match(name)
    }
    prefixed: dict[str, dict[int, str]] = {}
    for j, name in enumerate(names):
        if parts := re.fullmatch(r"(\D+)(\d[-\d./]*)", name):
            prefixed.setdefault(parts[1].casefold(), {})[j] = parts[2]
    runs = [run for run in prefixed.values() if len(run) > 1]
    return times or (runs[0] if len(runs) == 1 else {})


def _stack(columns: list[Any]) -> Any:
    if not any(map(is_text, columns)):
        return pd.concat([pd.Series(column) for column in columns]).array
    return joined(columns)


def as_text(column: Any) -> Any:
    if is_text(column):
        return column
    return pa.array(column, from_pandas=True).cast(pa.string()).fill_null("")


def joined(columns: list[Any]) -> Any:
    """The columns as text, end to end."""
    return concatenated([as_text(column) for column in columns])
