"""One matrix written as a table, with labels above and beside it or without."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.labels import find_labels, fold
from kronfit.data.readings import Reading
from kronfit.errors import InputError
from kronfit.io.grid import HEAD_ROWS, Cells, find_header, is_number, split_header
from kronfit.io.rules import Rules
from kronfit.io.source import PARQUET, Source, open_grid, open_parquet, texts_of


def read_matrix(
    file: Path,
    sheet: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    **options: Any,
) -> Any:
    """A DataFrame if the matrix has labels, and otherwise a NumPy array."""
    if file.suffix.lower() in PARQUET:
        return labelled(open_parquet(file, Rules(**options)))
    grid, rules = open_grid(file, Rules(**options), (), sheet, delimiter, encoding)
    head = grid[:HEAD_ROWS].rows()
    at = find_header(head)
    start = next((i for i, row in enumerate(head) if _all_numbers(row)), len(head))
    if start > at or _has_numeric_labels(head[start], grid[start + 1 :].columns(0).tolist()):
        return labelled(Source.of(file, *split_header(file, grid, line=grid.lines[at]), rules))
    body = grid[start:]
    if (odd := body.widths != body.widths[0]).any():
        raise InputError(
            f"Line {body.lines[odd][0]} of {file} differs in length from the first row."
        )
    return _numbers(Source.of(file, [""] * body.widths[0], body, rules), 0)


def labelled(source: Source, na: list[str] | None = None) -> pd.DataFrame:
    """The matrix under a header. A square one has its columns in the order of its rows."""
    source = in_usual_order(source)
    names, rows = source.names, texts_of(source.columns[0])
    if len(names) < 2:
        raise InputError(f"{source.path} has one column. A matrix has labels above and beside it.")
    if _all_numbers(rows) and names[0] and len(rows) == len(names):  # no column of labels
        return pd.DataFrame(_numbers(source, 0, na), index=names, columns=names)
    heads = names[1:]
    if len(heads) == len(rows) and set(heads) != set(rows):
        # R numbers columns that have no names, and makes other names fit for variables.
        from_r = {re.sub(r"[^\w.]", ".", re.sub(r"^(?=[\W\d_])", "X", row)): row for row in rows}
        if set(heads) == set(from_r) or not re.fullmatch("[VX]1", heads[0]):
            heads = [head if head in rows else from_r.get(head, head) for head in heads]
        elif heads == [f"{heads[0][0]}{j + 1}" for j in range(len(heads))]:
            heads = rows
    index, columns = (
        pd.Index(source.end_to_end("labels", [Cells.of([edge])], Reading("axis")))
        for edge in (rows, heads)
    )
    if "f" in (index.dtype.kind, columns.dtype.kind):
        raise InputError(
            f"{source.path} is neither a table of bare numbers nor one with labels above it and "
            "beside it. Look for a stray word or an empty cell in its first row and first column."
        )
    values, order = _numbers(source, 1, na), find_labels(index, columns)
    if np.array_equal(np.sort(order), np.arange(len(columns))):
        values, columns = values[:, order], index
    return pd.DataFrame(values, index, columns)


def in_usual_order(source: Source) -> Source:
    """A square matrix with its column of labels first, and without columns of remarks."""
    names = [fold(name) for name in source.names]
    for j in (0, len(names) - 1) if len(names) > len(source.index) > 1 else ():
        labels = set(map(fold, texts_of(source.columns[j])))
        if (
            len(labels) == len(source.index)
            and names[j] not in labels
            and labels <= set(names) - {""}
        ):
            keep = [j] + [
                k
                for k, name in enumerate(names)
                if k != j and (name in labels or any(map(is_number, texts_of(source.columns[k]))))
            ]
            columns = [source.columns[k] for k in keep]
            return replace(source, names=[source.names[k] for k in keep], columns=columns)
    return source


def _has_numeric_labels(top: list[str], side: list[str]) -> bool:
    """Below an empty corner, numbers are labels, unless the corner starts an empty diagonal."""
    return top[0] == "" and (len(top) != len(side) + 1 or sorted(top[1:]) == sorted(side))


def _all_numbers(row: list[str]) -> bool:
    cells = [cell for cell in row if cell.casefold() not in ("", "na", "nan")]
    return len(cells) >= max(len(row) - 1, 1) and all(map(is_number, cells))


def _numbers(source: Source, first: int, na: list[str] | None = None) -> Array:
    cells = source.end_to_end("values", source.columns[first:], Reading("number", na=na))
    return np.array(cells.reshape(-1, len(source.index)).T, dtype=float, order="C")
