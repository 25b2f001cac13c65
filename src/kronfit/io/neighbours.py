"""Which areas touch: a list of pairs, a labelled 0/1 matrix, or a GAL file."""

from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from kronfit.errors import InputError
from kronfit.io.columns import Column, Rules
from kronfit.io.delimited import read_text
from kronfit.io.files import PathLike, local_file, note
from kronfit.io.grid import (
    HEAD_ROWS,
    Grid,
    filled,
    find_header,
    fold,
    is_number,
    split_header,
    without_footer,
)
from kronfit.io.tables import PARQUET, as_text, joined, make_rules, open_grid, open_table
from kronfit.text import listed, quoted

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
    labels above it and beside it; or a GAL file. An area with no neighbours has a row whose
    `neighbour` is missing. The options are those of `read_table`.
    """
    file, rules = local_file(path), make_rules(na=na, case=case)
    unit = "line"
    if file.suffix.lower() == ".gal":
        grid = _gal(file, read_text(file, encoding))
    elif file.suffix.lower() in PARQUET:
        source, unit = open_table(file, rules), "row"
        texts = [as_text(c) for c in source.columns]
        grid = Grid(texts, source.index.to_numpy(), np.full(len(source.index), len(texts)))
        grid = _pairs(file, source.names, grid, rules)
    else:
        grid, rules = open_grid(file, rules, (), sheet, delimiter, encoding)
        grid = _pairs(file, *_split(file, grid), rules)
    n, lines = len(grid), grid.lines
    both = joined(grid.columns)
    column = Column("area", both, lambda row: f"{unit} {lines[row % n]} of {file}", rules)
    labels = pd.Series(column.codes())
    if labels.dtype.kind == "f" and (labels.dropna() % 1 == 0).all():
        labels = labels.astype("Int64")
    pairs = {"area": labels.array[:n], "neighbour": labels.array[n:]}
    return pd.DataFrame(pairs)


def _split(file: Path, grid: Grid) -> tuple[list[str], Grid]:
    """The header and the rows below it. A list of pairs may come without a header."""
    head = grid[:HEAD_ROWS].rows()
    at = find_header(head)
    columns = [column for column in grid.columns if filled(column[at:]).any()]
    if len(columns) != 2:
        return split_header(file, grid)
    grid = Grid(columns, grid.lines, grid.widths)
    head = grid[:HEAD_ROWS].rows()
    counts = Counter(fold(text) for column in columns for text in column.to_pylist())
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


def _pairs(file: Path, names: list[str], body: Grid, rules: Rules) -> Grid:
    if len(names) == 2:
        return body
    labels = [fold(text) for text in body.columns[0].to_pylist()]
    if len(names) == len(body) + 1 and len(set(labels)) == len(labels) and len(names) > 3:
        return _from_matrix(file, names, body, rules)
    # pandas and R write a first column of row numbers, and libpysal a last one of weights.
    keep = [j for j, name in enumerate(names) if name and fold(name) not in _WEIGHTS]
    if 2 < len(keep) <= _MOST_COLUMNS:
        keep = _without_remarks(file, names, body, keep)
    if len(keep) != 2:
        raise InputError(
            f"{file} has the columns {listed(names)}. Neighbours are two columns of labels, one "
            "pair a row; or a square table of 0 and 1 with labels; or a .gal file."
        )
    for j, name in enumerate(names):
        if fold(name) in _WEIGHTS:
            own = np.array(body.columns[keep[0]]) == np.array(body.columns[keep[1]])
            if not (_numbers(file, name, body, j, rules) == 1)[~own].all():
                raise InputError(
                    f"Column {quoted(name)} of {file} holds weights other than 1. Areas are "
                    "neighbours or not: keep the rows that are, and delete that column."
                )
    return Grid([body.columns[j] for j in keep], body.lines, body.widths)


def _without_remarks(file: Path, names: list[str], body: Grid, keep: list[int]) -> list[int]:
    """The two columns that share labels, unless another could say which rows are links."""
    texts = {j: {fold(text) for text in body.columns[j].unique().to_pylist()} - {""} for j in keep}
    a, b = max(combinations(keep, 2), key=lambda pair: len(texts[pair[0]] & texts[pair[1]]))
    others = [j for j in keep if j not in (a, b)]
    telling = any(is_number(text) or text in _ANSWERS for j in others for text in texts[j])
    if telling or not texts[a] & texts[b]:
        return keep
    note(
        f"Every row of {file} is read as a link, whatever is in {listed(names[j] for j in others)}."
    )
    return [a, b]


def _numbers(file: Path, name: str, body: Grid, j: int, rules: Rules) -> pd.Series:
    column = Column(name, body.columns[j], lambda row: f"line {body.lines[row]} of {file}", rules)
    return pd.Series(column.floats())


def _from_matrix(file: Path, names: list[str], body: Grid, rules: Rules) -> Grid:
    labels = body.columns[0].to_pylist()
    position = {fold(label): i for i, label in enumerate(labels)}
    rows = [(label, "") for label in labels]
    lines = body.lines.tolist()
    linked = set()
    for j, name in enumerate(names[1:], 1):
        # R puts an X before a column name that starts with a digit.
        k = position.get(fold(name), position.get(fold(name).removeprefix("x")))
        if k is None:
            raise InputError(f"{file} has a column {quoted(name)}, and no row with that label.")
        cells = _numbers(file, name, body, j, rules).where(filled(body.columns[j]), 0)
        if not cells.isin([0, 1]).all():
            line = body.lines[(~cells.isin([0, 1])).argmax()]
            raise InputError(f"Line {line} of {file} has neither 0 nor 1 under {quoted(name)}.")
        for i in np.flatnonzero(cells).tolist():
            if i != k:
                rows.append((labels[i], labels[k]))
                lines.append(body.lines[i])
                linked |= {i, k}
    keep = [i for i in range(len(rows)) if i not in linked]
    return Grid.from_rows([rows[i] for i in keep], [lines[i] for i in keep])


def _gal(file: Path, text: str) -> Grid:
    """A header with the number of areas; then for each, its label, a count and that many labels."""
    rows = [(line, row.split()) for line, row in enumerate(text.split("\n"), 1) if row.strip()]
    head = rows[0][1] if rows else [""]
    declared = head[1] if len(head) > 1 else head[0]
    if not declared.isdecimal():
        raise InputError(f"{file} does not start with the number of areas, as a GAL file does.")
    words = [(line, word) for line, row in rows[1:] for word in row]
    pairs, lines, areas, at = [], [], set(), 0
    while at < len(words):
        line, area = words[at]
        count = words[at + 1][1] if at + 1 < len(words) and words[at + 1][0] == line else ""
        starts_line = at == 0 or words[at - 1][0] != line
        counted = count.isdecimal() and len(count) < 10 and at + 2 + int(count) <= len(words)
        if not (starts_line and counted):
            raise InputError(
                f"Line {line} of {file} should hold a label and its number of neighbours, with "
                "that many labels below. A count may be wrong, or a label may hold a space."
            )
        others = [word for _, word in words[at + 2 : at + 2 + int(count)]] or [""]
        pairs += [(area, other) for other in others]
        lines += [line] * len(others)
        areas.add(area)
        at += 2 + int(count)
    if str(len(areas)) != declared.lstrip("0"):
        raise InputError(f"{file} announces {declared} areas and lists {len(areas)}.")
    if unknown := sorted({other for _, other in pairs} - areas - {""}):
        raise InputError(f"{file} names neighbours that have no entry: {listed(unknown)}.")
    return Grid.from_rows(pairs, lines)
