"""The cells of a file as text, packed so that a cell costs little until its column is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.labels import tidy
from kronfit.io.files import check_size

HEAD_ROWS = 200
# Rows and bytes are taken a few at a time, so that they stay in the processor's cache.
_BATCH, _PIECE = 200, 2**18


@dataclass(frozen=True)
class Cells:
    """Cell k of `packed` runs from `starts[k]` to a zero byte. `numbers` lays some of them out."""

    packed: bytes
    starts: Array
    numbers: Array

    @classmethod
    def unpack(cls, packed: bytes) -> "Cells":
        data, count = np.frombuffer(packed, np.uint8), 0
        starts = np.zeros(packed.count(0) + 1, np.uint32 if len(data) < 2**32 else np.int64)
        for at in range(0, len(data), _PIECE):
            ends = np.flatnonzero(data[at : at + _PIECE] == 0)
            starts[count + 1 : count + 1 + len(ends)] = ends + (at + 1)
            count += len(ends)
        return cls(packed, starts, np.arange(count, dtype=np.intc))

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Cells":
        return cls.unpack(_pack([text.replace("\0", "") for text in texts]))

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, where: Any) -> "Cells":
        return replace(self, numbers=self.numbers[where])

    def initials(self) -> Array:
        """The first byte of each cell, which is 0 in an empty one."""
        return np.frombuffer(self.packed, np.uint8)[self.starts[self.numbers]]

    def joined(self) -> bytes:
        """A column's cells with zero bytes between them. Adjacent cells are copied together."""
        cuts = np.ones(len(self) + 1, bool)
        cuts[1:-1] = np.diff(self.numbers) != 1
        starts, ends = self.starts[self.numbers[cuts[:-1]]], self.starts[self.numbers[cuts[1:]] + 1]
        return b"\0".join(map(self.packed.__getitem__, map(slice, starts, ends - 1)))

    def tolist(self) -> list[str]:
        return self.joined().decode().split("\0")[: len(self)]

    def distinct(self) -> tuple[Array, list[str]]:
        """Each row's position among the column's distinct texts, and those texts."""
        index, texts = pd.factorize(np.fromiter(self.tolist(), object, len(self)))
        return index, texts.tolist()


@dataclass(frozen=True)
class Sheet:
    """Rows of cells, with the line that each starts on and its number of fields before padding."""

    cells: Cells
    lines: Array
    widths: Array

    @classmethod
    def of(cls, path: Path, rows: Iterable[Sequence[str]]) -> "Sheet":
        """The rows that are not blank, counted from 1. They are packed column by column."""
        batches: list[list[bytes]] = []
        sizes, width, rows = [], 0, iter(rows)
        while batch := list(islice(rows, _BATCH)):
            sizes.append(np.fromiter(map(len, batch), np.intc))
            width = max(width, int(sizes[-1].max()))
            check_size(path, _BATCH * len(batches) + len(batch), width)
            batch += [()] * (_BATCH - len(batch))
            batches.append(list(map(_pack, zip_longest(*batch, fillvalue=""))))
        widths = np.concatenate([np.zeros(0, np.intc), *sizes])
        shape, count = (width, _BATCH * len(batches)), len(widths)
        cells = Cells.unpack(b"".join(chain(*zip_longest(*batches, fillvalue=bytes(_BATCH)))))
        cells = replace(cells, numbers=cells.numbers.reshape(shape).T[:count])
        sheet = cls(cells, np.arange(1, count + 1), widths)
        blank = np.arange(count)
        for j in range(width):
            blank = blank[cells.take((blank, j)).initials() == 0]
        return sheet[np.delete(np.arange(count), blank)] if len(blank) else sheet

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: Any) -> "Sheet":
        return Sheet(self.cells.take(rows), self.lines[rows], self.widths[rows])

    def columns(self, which: Any) -> Cells:
        return self.cells.take((slice(None), which))

    def rows(self) -> list[list[str]]:
        columns = (self.columns(j).tolist() for j in range(self.cells.numbers.shape[1]))
        return [list(map(tidy, row)) for row in zip(*columns, strict=True)]


def _pack(texts: Sequence[str]) -> bytes:
    """The texts without outer spaces, each with a zero byte after it."""
    text = "\0".join(texts)
    if text.split(maxsplit=1) != [text]:
        text = "\0".join(map(str.strip, texts))
    return text.encode() + b"\0" if texts else b""
