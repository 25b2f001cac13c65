"""Where in a sheet of cells the table starts and ends, and which of its rows are not data."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, product, starmap
from pathlib import Path

import numpy as np

from kronfit.arrays import Array
from kronfit.data.labels import fold, tidy
from kronfit.data.numbers import NUMBER, matching, read_numbers
from kronfit.errors import InputError
from kronfit.io.cells import HEAD_ROWS, Cells, Sheet
from kronfit.io.files import note
from kronfit.text import listed, option, quoted

FOOT_ROWS = 20
_NUMBER = re.compile(r"[-+]?[.,]*\d[\d.,]*([eE][-+]?\d+)?")
_TOTALS = r"(grand |sub-? ?)?totals?|sum|(zwischen)?summe|gesamt|insgesamt|totaal|totale"
is_total = re.compile(rf"({_TOTALS}):?", re.I).fullmatch
_has_total = re.compile(rf"({_TOTALS})\b.*|.*\b({_TOTALS}):?", re.I).fullmatch
_is_remark = re.compile(
    r"(sources?|notes?|quelle|[*†‡]+|\(\w\)|\w\))|[^\d:][^:]*:( .*)?", re.I
).fullmatch


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def find_header(rows: list[list[str]], wanted: Sequence[str] = (), timed: bool = False) -> int:
    """The position of the row of column names, below any title or export details.

    With `timed`, the names may be numbers, as in a table with one column a year.
    """
    names = {fold(name) for name in wanted}
    # The corner above a column of row labels is often empty.
    sizes = [len(set(row) - {""}) + (row[0] == "") for row in rows]
    hits = [len(names and names & set(map(fold, row))) for row in rows]
    width = sum(any(cells) for cells in zip(*rows[len(rows) // 2 :], strict=True))
    wide = [i for i, size in enumerate(sizes) if 2 * size > width]
    if named := [i for i in wide if hits[i]]:
        return max(named, key=hits.__getitem__)
    first = next(i for i, size in enumerate(sizes) if size >= min(width, max(sizes)))
    if timed:  # a name may be missing
        first = min([first, *(i for i in wide if sum(map(is_number, rows[i])) > 1)])
    worded = [i for i in wide if i <= first and not any(map(is_number, rows[i]))]
    return worded[-1] if worded else first


def split_header(
    path: Path,
    grid: Sheet,
    wanted: Sequence[str] = (),
    line: int | None = None,
    timed: bool = False,
) -> tuple[list[str], Sheet]:
    """The column names, and the rows of data below them. `line` is the header's, if known."""
    if line is not None and line not in grid.lines:
        raise InputError(f"The header cannot be on line {line} of {path}, which holds nothing.")
    line = line or grid.lines[find_header(grid[:HEAD_ROWS].rows(), wanted, timed)]
    grid = grid[int(np.searchsorted(grid.lines, line)) :]
    (names, *below), width = grid[:2].rows(), grid.widths[0]
    if not any(names):
        raise InputError(f"Line {line} of {path} should name the columns, and is blank.")
    # A rule under the header, or a row of units that has none, holds only dashes.
    ruled = width > 1 and any(not "".join(row).strip("-=") for row in below)
    body = without_footer(path, grid[1 + int(ruled) :], sum(map(bool, names)))
    if not len(body):
        raise InputError(f"{path} has column names, on line {line}, but no rows of data.")
    named = max(j for j, name in enumerate(names) if name) + 1
    if (
        odd := (body.widths < named) | body.columns(slice(width, None)).initials().any(axis=1)
    ).any():
        raise InputError(
            f"Line {body.lines[odd][0]} of {path} has {body.widths[odd][0]} fields, and the header "
            f"on line {line} has {width}. The line may be cut short, or a value may hold the "
            "separator and need quotes around it."
        )
    keep = [j for j, name in enumerate(names) if name or body.columns(j).initials().any()]
    if len(keep) < len(names):
        body = replace(body, cells=body.columns(keep))
    return [names[j] for j in keep], body


def without_footer(path: Path, body: Sheet, width: int) -> Sheet:
    """Leave out notes and a row of totals below the data, whose rows have `width` cells."""
    end = len(body)
    for row in reversed(body[-FOOT_ROWS:].rows()):
        first, *others = [cell for cell in row if cell] or [""]
        if is_number(first):
            break
        short = body.widths[end - 1] < width
        apart = end > 1 and body.lines[end - 1] > body.lines[end - 2] + 1
        if others:
            words = len(others) == 1 and " " in others[0] and width > 2 and (short or apart)
            remark = words or (_is_remark(first) and len(others) < max(width - 1, 2))
            remark = remark and (width > 2 or not is_number(others[0]))
        else:
            remark = short or re.search(" " if width > 2 else "^```|: ", first)
        if not (remark or is_total(first)):
            break
        # A label that recurs is data, or a subtotal.
        above = body[: end - 1].columns(row.index(first)).tolist()
        if (others or not remark) and first in map(tidy, set(above)):
            break
        reason = "a note" if remark else "a row of totals"
        note(f"Line {body.lines[end - 1]} of {path} ({quoted(first)}) is left out as {reason}.")
        end -= 1
    return body[:end]


def without_subtotals(path: Path, body: Sheet) -> Sheet:
    """Leave out rows labelled as totals, if in some column they do add up the other rows."""
    columns = [body.columns(j) for j in range(body.cells.numbers.shape[1])]
    marked = np.array([_labelled(column, _has_total) for column in columns])
    totals, keep = np.max(marked, axis=0), option("totals", "keep")
    # A row is counted again in each margin and in a grand total, and a total has several parts.
    counts = np.arange(1, 2 ** min(marked.any(axis=1).sum(), 4) + 1)
    if totals.any() and 3 * marked.sum(axis=1).max() <= len(body) + 2:
        for values in starmap(_summands, product(columns, ".,")):
            own, rest = values[totals], values[~totals]
            adds_up = np.isclose(own.sum(), counts * rest.sum(), rtol=2e-3, atol=0).any()
            if adds_up and len(set(rest)) > 2 and abs(own.mean()) > 1.2 * abs(rest.mean()):
                note(
                    f"{_lines(path, body, totals)} left out, as totals of the other rows. To read "
                    f"them, give {keep}."
                )
                return body[~totals]
    if totals.any() and (plain := np.any([_labelled(c, is_total) for c in columns], 0)).any():
        note(
            f"{_lines(path, body, plain)} labelled as totals but read as data, since they do not "
            f"add up the other rows. Delete them if they are totals, or else give {keep}."
        )
    return body


def _lines(path: Path, body: Sheet, rows: Array) -> str:
    lines = listed(body.lines[rows], 5)
    return f"Lines {lines} of {path} are" if rows.sum() > 1 else f"Line {lines} of {path} is"


def _labelled(column: Cells, test: Callable[[str], object]) -> Array:
    # Most columns hold no such word, which is far quicker to see than their distinct texts.
    worded = column.joined().translate(None, b"\0.-0123456789").lower()
    if not any(stem in worded for stem in (b"tota", b"sum", b"gesamt")):
        return np.zeros(len(column), bool)
    index, texts = column.distinct()
    return np.array([bool(test(tidy(text))) for text in texts])[index]


def _summands(column: Cells, mark: str) -> Array:
    """The column's numbers under one decimal mark, with 0 for anything else."""
    index, texts = column.distinct()
    values, numeric = np.zeros(len(texts)), matching(NUMBER[mark], texts)
    values[numeric] = read_numbers(list(compress(texts, numeric)), mark)[0]
    return np.nan_to_num(values, posinf=0, neginf=0)[index]
