"""Arrays: NPY, NPZ, NetCDF, and one matrix written out as a table."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.io.columns import Column
from kronfit.io.files import NETCDF, PathLike, choose_array, local_file, reading
from kronfit.io.grid import HEAD_ROWS, find_header, is_number, split_header
from kronfit.io.netcdf import read_netcdf
from kronfit.io.tables import PARQUET, Source, as_text, joined, make_rules, open_grid, open_table
from kronfit.limits import require_memory

MAPPED_BYTES = 256_000_000


def read_array(path: PathLike, *, variable: str | None = None, **options: Any) -> Any:
    """Read an array of numbers.

    NPY and NPZ give a NumPy array; an NPY file above 256 MB is memory-mapped, not loaded. NetCDF
    gives an `xarray.DataArray`, and needs the extra `netcdf`. `variable` chooses among the arrays
    of an NPZ or NetCDF file.

    Any other file is one matrix, written as a table. With labels above and beside it, it gives a
    DataFrame, and as bare numbers a NumPy array. `options` are `sheet`, `delimiter`, `encoding`,
    `decimal`, `na` and `case`, as for `read_table`.
    """
    file = local_file(path)
    suffix = file.suffix.lower()
    if suffix == ".npy":
        return _numeric(file, _npy(file))
    if suffix == ".npz":
        return _numeric(file, _npz(file, variable))
    if suffix in NETCDF:
        return _numeric(file, read_netcdf(file, variable))
    return _matrix(file, **options)


def read_labels(path: PathLike) -> Array:
    """An NPY array that may hold text."""
    return _npy(local_file(path))


def _numeric(file: Path, array: Any) -> Any:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{file} holds values of type {array.dtype}, and must hold real numbers.")
    return array


def _npy(file: Path) -> Array:
    # Mapping reads only the header, never unpickles, and fails if the file is too short for it.
    with reading(file, "an NPY array of numbers"):
        mapped = np.lib.format.open_memmap(file, mode="r")
        return mapped if mapped.nbytes > MAPPED_BYTES else np.array(mapped)


def _npz(file: Path, variable: str | None) -> Array:
    with reading(file, "an NPZ archive"), zipfile.ZipFile(file) as archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
        member = members[choose_array(file, list(members), variable)]
        require_memory(member.file_size, f"Reading {file}", "Save it as NPY, which is mapped.")
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)


def _matrix(
    file: Path,
    sheet: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
    na: list[str] | None = None,
    case: str | None = None,
) -> Any:
    rules = make_rules(decimal, None, na, case)
    if file.suffix.lower() in PARQUET:
        source = open_table(file, rules)
    else:
        grid, rules = open_grid(file, rules, (), sheet, delimiter, encoding)
        head = grid[:HEAD_ROWS].rows()
        at = find_header(head)
        start = next((i for i, row in enumerate(head) if _all_numbers(row)), len(head))
        if start <= at and not _has_numeric_labels(head[start], grid.columns[0][start + 1 :]):
            body = grid[start:]
            if (body.widths != body.widths[0]).any():
                line = body.lines[(body.widths != body.widths[0]).argmax()]
                raise InputError(f"Line {line} of {file} differs in length from the first row.")
            index = pd.Index(body.lines, name="line")
            return _numbers(Source(file, [], body.columns[: body.widths[0]], index, rules))
        names, body = split_header(file, grid, line=int(grid.lines[at]))
        source = Source(file, names, body.columns, pd.Index(body.lines, name="line"), rules)
    if len(source.names) < 2:
        raise InputError(f"{file} has one column. A matrix has labels above it and beside it.")
    rows = as_text(source.columns[0])
    heads = as_text(pd.array(source.names[1:], dtype="string"))
    if _all_numbers(rows.to_pylist()) and source.names[0] and len(rows) == len(source.names):
        # A square of numbers under a header has no column of labels.
        return pd.DataFrame(_numbers(source), index=source.names, columns=source.names)
    index, columns = (
        Column("labels", c, lambda _: f"the edge of {file}", rules).codes() for c in (rows, heads)
    )
    if "f" in (index.dtype.kind, columns.dtype.kind):
        raise InputError(
            f"{file} is neither a table of bare numbers nor one with labels above it and beside "
            "it. Look for a stray word or an empty cell in its first row and its first column."
        )
    matrix = pd.DataFrame(_numbers(replace(source, columns=source.columns[1:])), index, columns)
    # The diagonal pairs each label with itself, in whatever order the columns were written.
    same = matrix.index.is_unique and len(index) == len(columns) and set(index) == set(columns)
    return matrix.reindex(columns=matrix.index) if same else matrix


def _has_numeric_labels(top: list[str], side: Any) -> bool:
    """Below an empty corner, numbers are labels, unless the corner starts an empty diagonal."""
    beside = sorted(text.strip() for text in side.to_pylist())
    return top[0] == "" and (len(top) != len(beside) + 1 or sorted(top[1:]) == beside)


def _all_numbers(row: list[str]) -> bool:
    cells = [cell for cell in row if cell.casefold() not in ("", "na", "nan")]
    return len(cells) >= max(len(row) - 1, 1) and all(map(is_number, cells))


def _numbers(source: Source) -> Array:
    n = len(source.index)
    cells = Column("values", joined(source.columns), lambda k: source.place(k % n), source.rules)
    return cells.floats().reshape(-1, n).T.copy()
