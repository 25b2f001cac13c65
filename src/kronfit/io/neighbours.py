"""Which areas touch: a list of pairs, a labelled 0/1 matrix, or a file of GeoDa's or INLA's."""

import re
from collections import Counter
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kronfit.data.graphs import links
from kronfit.data.labels import fold
from kronfit.data.readings import Reading
from kronfit.errors import InputError
from kronfit.io import lists
from kronfit.io.delimited import read_text
from kronfit.io.files import PathLike, local_file, note
from kronfit.io.grid import (
    HEAD_ROWS,
    Cells,
    Sheet,
    find_header,
    is_number,
    split_header,
    without_footer,
)
from kronfit.io.matrices import in_usual_order, labelled
from kronfit.io.rules import Rules
from kronfit.io.source import PARQUET, Source, open_grid, open_parquet, texts_of
from kronfit.text import label_text, listed, quoted

_WEIGHTS = ("weight", "weights", "w")
_ANSWERS = ("true", "false", "t", "f", "yes", "no", "y", "n")
_MOST_COLUMNS = 20


def read_neighbours(
    path: PathLike,
    *,
    sheet: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    na: list[str] | None = None,
    case: str | None = None,
) -> pd.DataFrame:
    """Read a graph of areas as a table of pairs, with the columns `area` and `neighbour`.

    The file is a table of two columns, with or without a header; a square table of 0 and 1 with
    labels above it and beside it; or a .gal, .gwt, .adj or .graph file. An area with no neighbours
    has a row whose `neighbour` is missing. The options are those of `read_table`.
    """
    file, rules = local_file(path), Rules(na=na, case=case)
    if file.suffix.lower() in lists.SUFFIXES:
        source = Source(file, [], [], pd.Index([1], name="line"), replace(rules, delimiter=" "))
        ends = [
            Cells.of([end])
            for end in zip(*lists.read_list(file, read_text(file, encoding)), strict=True)
        ]
    elif file.suffix.lower() in PARQUET:
        ends = _ends(source := open_parquet(file, rules))
    else:
        grid, rules = open_grid(file, rules, (), sheet, delimiter, encoding)
        ends = _ends(source := Source.of(file, *_split(file, grid), rules))
    if not ends:
        raise InputError(f"{file} lists no pairs of neighbours.")
    source = replace(source, rules=replace(source.rules, typed=False))
    labels = pd.Series(source.end_to_end("area", ends, Reading("label")))
    if labels.dtype.kind == "f" and (labels.dropna() % 1 == 0).all():
        labels = labels.astype("Int64")
    half = len(labels) // 2
    return pd.DataFrame({"area": labels.array[:half], "neighbour": labels.array[half:]})


def _split(file: Path, grid: Sheet) -> tuple[list[str], Sheet]:
    """The header and the rows below it. A list of pairs may come without a header."""
    used = grid[find_header(grid[:HEAD_ROWS].rows()) :].cells.codes.any(axis=0)
    if used.sum() != 2:
        return split_header(file, grid)
    grid = replace(grid, cells=grid.columns(used))
    head = grid[:HEAD_ROWS].rows()
    counts = Counter(fold(text) for row in grid.cells.tolist() for text in row)
    numbered = sum(map(is_number, counts)) > 2

    def is_pair(row: list[str]) -> bool:
        return any((numbered and is_number(text)) or counts[fold(text)] > 1 for text in row if text)

    full = [i for i, row in enumerate(head) if all(row)] or [0]
    first = next((i for i in full if is_pair(head[i])), full[0] + 1)
    above = [i for i in full if i < first]
    if above:
        # Export details have two fields as well, and a blank line between them and the header.
        gaps = [i for i in above[1:] if grid.lines[i] > grid.lines[i - 1] + 1]
        start = (gaps or above)[0] + 1
    else:
        # Above the first pair, one word and an empty field is an island, not a title.
        islands = [i for i in range(first) if grid.widths[i] > 1 and " " not in head[i][0]]
        start = (islands or [first])[0]
    if start >= len(grid):
        raise InputError(f"{file} lists no pairs of neighbours.")
    return ["area", "neighbour"], without_footer(file, grid[start:], 1)


def _ends(source: Source) -> list[Any]:
    """The two columns of labels."""
    source = in_usual_order(source)
    file, names, size = source.path, source.names, len(source.index)
    if len(names) == 2:
        return source.columns
    first = texts_of(source.columns[0])
    beside = len(names) == size + 1 and len(set(map(fold, first))) == size
    if len(names) > 3 and (beside or (len(names) == size and all(map(is_number, first)))):
        return _from_matrix(source)
    # pandas and R write a first column of row numbers, and libpysal a last one of weights.
    keep = [j for j, name in enumerate(names) if name and fold(name) not in _WEIGHTS]
    if 2 < len(keep) <= _MOST_COLUMNS:
        keep = _without_remarks(source, keep)
    if len(keep) != 2:
        raise InputError(
            f"{file} has the columns {listed(names)}. Neighbours are two columns of labels, one "
            f"pair a row; a square table of 0 and 1 with labels; or "
            f"{listed(lists.SUFFIXES, quotes=False, last=' or ')}."
        )
    ends = [source.columns[j] for j in keep]
    own = np.array(texts_of(ends[0]), object) == np.array(texts_of(ends[1]), object)
    for name, column in zip(names, source.columns, strict=True):
        if (
            fold(name) in _WEIGHTS
            and (source.end_to_end(name, [column], Reading("number")) != 1)[~own].any()
        ):
            raise InputError(
                f"Column {quoted(name)} of {file} holds weights other than 1. Areas are "
                "neighbours or not: keep the rows that are, and delete that column."
            )
    return ends


def _without_remarks(source: Source, keep: list[int]) -> list[int]:
    """The two columns that share labels, unless another could say which rows are links."""
    texts = {j: set(map(fold, set(texts_of(source.columns[j])))) - {""} for j in keep}
    a, b = max(combinations(keep, 2), key=lambda pair: len(texts[pair[0]] & texts[pair[1]]))
    others = [j for j in keep if j not in (a, b)]
    telling = any(is_number(text) or text in _ANSWERS for j in others for text in texts[j])
    if telling or not texts[a] & texts[b]:
        return keep
    remarks = listed(source.names[j] for j in others)
    note(f"Every row of {source.path} is read as a link, whatever is in {remarks}.")
    return [a, b]


def _from_matrix(source: Source) -> list[Cells]:
    matrix = labelled(source, na=[])
    if len(strangers := matrix.columns[~matrix.columns.isin(matrix.index)]):
        raise InputError(
            f"{source.path} has a column {listed(strangers[:1])}, and no row with that label."
        )
    values, labels = matrix.fillna(0).to_numpy(), list(map(label_text, matrix.index))
    # Rows that add up to 1 are spdep's default.
    odd = ~np.isin(values, (0, 1)) & ~np.isclose(values.sum(axis=1, keepdims=True), 1, atol=1e-4)
    for row, j in np.argwhere(odd)[:1]:
        raise InputError(
            f"Line {source.index[row]} of {source.path} has neither 0 nor 1 under "
            f"{quoted(labels[j])}."
        )
    if len(source.names) == len(labels) and all(re.fullmatch(r"[VX]\d+", x) for x in labels):
        labels = [label[1:] for label in labels]  # R's names for columns
    if all(map(str.isdecimal, labels)) and labels == sorted(labels, key=int):
        lists.note_row_numbers(source.path, set(labels))
    pairs = list(zip(*links(values, pd.Index(labels), str(source.path)), strict=True))
    linked = {label for pair in pairs[len(labels) :] for label in pair}
    pairs = [(label, "") for label in labels if label not in linked] + pairs[len(labels) :]
    return [Cells.of([end]) for end in zip(*pairs, strict=True)]
