"""A file's cells as text, and where in them the table starts and ends."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.data.labels import fold, tidy
from kronfit.errors import InputError
from kronfit.io.files import note
from kronfit.text import listed, option, quoted

HEAD_ROWS = 200
FOOT_ROWS = 20
_NUMBER = re.compile(r"[-+]?[.,]*\d[\d.,]*([eE][-+]?\d+)?")
_TOTALS = r"(grand |sub-? ?)?totals?|sum|(zwischen)?summe|gesamt|insgesamt|totaal|totale"
is_total = re.compile(rf"({_TOTALS}):?", re.I).fullmatch
_has_total = re.compile(rf"({_TOTALS})\b.*|.*\b({_TOTALS}):?", re.I).fullmatch
_is_remark = re.compile(
    r"(sources?|notes?|quelle|[*†‡]+|\(\w\)|\w\))|[^\d:][^:]*:( .*)?", re.I
).fullmatch


@dataclass(frozen=True)
class Cells:
    """Cell k holds `texts[codes[k]]`, so that repeated text is stored once. Code 0 is empty."""

    codes: Array
    texts: Array

    @classmethod
    def of(cls, rows: Iterable[Iterable[str]]) -> "Cells":
        """The cells of all the rows, end to end."""
        seen = defaultdict(count(1).__next__, {"": 0})
        codes = np.fromiter(map(seen.__getitem__, chain.from_iterable(rows)), np.intc)
        texts = np.fromiter(map(str.strip, seen), object)
        codes[np.isin(codes, np.flatnonzero(texts == "")[1:])] = 0
        return cls(codes, texts)

    def take(self, where: Any) -> "Cells":
        return Cells(self.codes[where], self.texts)

    def tolist(self) -> list[Any]:
        return self.texts[self.codes].tolist()


@dataclass(frozen=True)
class Sheet:
    """Rows of cells, with the line that each starts on and its number of fields before padding."""

    cells: Cells
    lines: Array
    widths: Array

    @classmethod
    def of(cls, cells: Cells, lines: Any, widths: Any) -> "Sheet":
        """The rows that are not blank."""
        widths = np.asarray(widths, dtype=int)
        codes = np.zeros((len(widths), widths.max(initial=0)), np.intc)
        codes[np.arange(codes.shape[1]) < widths[:, None]] = cells.codes
        grid, filled = cls(Cells(codes, cells.texts), np.asarray(lines), widths), codes.any(axis=1)
        return grid if np.all(filled) else grid[filled]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: Any) -> "Sheet":
        return Sheet(self.cells.take(rows), self.lines[rows], self.widths[rows])

    def columns(self, which: Any) -> Cells:
        return self.cells.take((slice(None), which))

    def rows(self) -> list[list[str]]:
        return [[tidy(text) for text in row] for row in self.cells.tolist()]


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
    if (odd := (body.widths < named) | body.cells.codes[:, width:].any(axis=1)).any():
        raise InputError(
            f"Line {body.lines[odd][0]} of {path} has {body.widths[odd][0]} fields, and the header "
            f"on line {line} has {width}. The line may be cut short, or a value may hold the "
            "separator and need quotes around it."
        )
    keep = np.flatnonzero(np.array(names, object).astype(bool) | body.cells.codes.any(axis=0))
    return [names[j] for j in keep], Sheet(body.columns(keep), body.lines, body.widths)


def without_footer(path: Path, body: Sheet, width: int) -> Sheet:
    """Leave out notes and a row of totals below the data, whose rows have `width` cells."""
    end = len(body)
    for row in reversed(body[-FOOT_ROWS:].rows()):
        first, *others = [cell for cell in row if cell] or [""]
        codes = body.cells.codes[:end, row.index(first)]
        once = (codes == codes[-1]).sum() == 1
        short = body.widths[end - 1] < width
        apart = end > 1 and body.lines[end - 1] > body.lines[end - 2] + 1
        if others:
            words = len(others) == 1 and " " in others[0] and width > 2 and (short or apart)
            remark = once and (words or (_is_remark(first) and len(others) < max(width - 1, 2)))
            remark = remark and (width > 2 or not is_number(others[0]))
        else:
            remark = short or re.search(" " if width > 2 else "^```|: ", first)
        if is_number(first) or not (remark or (is_total(first) and once)):
            break
        reason = "a note" if remark else "a row of totals"
        note(f"Line {body.lines[end - 1]} of {path} ({quoted(first)}) is left out as {reason}.")
        end -= 1
    return body[:end]


def without_subtotals(path: Path, body: Sheet) -> Sheet:
    """Leave out rows labelled as totals, if in some column they do add up the other rows."""
    texts, codes = body.cells.texts, body.cells.codes
    labelled = np.array([(t[:1] > "9" or t[-1:] > "9") and bool(_has_total(t)) for t in texts])
    totals = labelled[codes].any(axis=1)
    if not 0 < 3 * totals.sum() <= len(body):
        return body
    # Without their marks, numbers with equally many decimals still add up.
    plain = [
        t if re.fullmatch(r"-?\d+(\.\d+)?", t) else "0"
        for t in (t.replace(",", ".") for t in texts)
    ]
    digits = [re.sub(r"[., ]", "", t) if re.fullmatch(r"\d[\d., ]*", t) else "0" for t in texts]
    for values in (np.array(plain, float), np.array(digits, float)):
        own, rest = (values[codes[rows]].sum(axis=0) for rows in (totals, ~totals))
        # With a grand total as well, they add up to twice the rest.
        if any((np.isclose(own, k * rest, rtol=2e-3, atol=0) & (rest != 0)).any() for k in (1, 2)):
            note(
                f"Lines {listed(body.lines[totals], 5)} of {path} are left out, as totals of the "
                f"other rows. To read them, give {option('totals', 'keep')}."
            )
            return body[~totals]
    return body
