"""Solves with I - B, for a sparse and strictly lower triangular B, a level at a time.

The variables of one level depend only on earlier levels, so one sparse product serves them all
(Saad 2003, section 11.6). Vectors are the columns of an array.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from kronfit.arrays import Array


def depths(neighbours: Array) -> Array:
    """For each variable, the longest chain of `neighbours` that leads back from it; -1 is none."""
    depth, start = np.r_[np.zeros(len(neighbours), np.int32), -1], 0
    while start < len(neighbours):
        part = slice(start, start := min(start + start // 30 + 8, len(neighbours)))
        while not np.array_equal(
            found := depth[neighbours[part]].max(1, initial=-1) + 1, depth[part]
        ):
            depth[part] = found
    return depth[:-1]


class Schedule:
    """Where B has entries: row i in the columns `neighbours[i]`, but for those that are -1.

    The variables should come in order of their `depths`.
    """

    def __init__(self, neighbours: Array) -> None:
        self.size, present = len(neighbours), neighbours >= 0
        # A level ends just before the first variable that has a neighbour in it.
        latest, cuts = np.maximum.accumulate(neighbours.max(1, initial=-1)), [0]
        while cuts[-1] < self.size:
            cuts.append(int(np.searchsorted(latest, cuts[-1])))
        self.spans = [slice(*pair) for pair in pairwise(cuts)]
        starts = np.r_[0, np.cumsum(present.sum(axis=1))].astype(np.int32)
        entries = (
            np.flatnonzero(present).astype(np.int32),
            neighbours[present].astype(np.int32),
            starts,
        )
        #: For B and B': each entry's position in an array that is shaped like `neighbours`.
        self._positions = [sparse.csr_array(entries, shape=(self.size,) * 2)]
        self._positions.append(self._positions[0].T.tocsr())

    def matrix(self, values: Array, transposed: bool = False) -> sparse.csr_array:
        own = self._positions[transposed]
        return sparse.csr_array((values.take(own.data), own.indices, own.indptr), shape=own.shape)


class Triangle:
    """I - B, where B has these `values`."""

    def __init__(self, levels: Schedule, values: Array) -> None:
        self._down = list(_strips(levels.matrix(values), levels.spans))
        self.up = list(_strips(levels.matrix(values, True), levels.spans[::-1]))

    def solve(self, x: Array, shrink: Array | None = None) -> Array:
        """Overwrite x with (I - diag(shrink) B)^-1 x. Returns B times that."""
        predicted = np.empty_like(x)
        for span, strip in self._down:
            predicted[span] = own = strip @ x
            x[span] += own if shrink is None else shrink[span] * own
        return predicted

    def solve_transposed(self, x: Array, shrink: Array | None = None, less: Any = None) -> None:
        """Overwrite x with the y for which y = x + B'(shrink y - less), and `less` too."""
        passed = x if shrink is None else np.zeros_like(x) if less is None else less
        for span, strip in self.up:
            x[span] += strip @ passed
            if shrink is not None:
                passed[span] = shrink[span] * x[span] - passed[span]


def _strips(matrix: sparse.csr_array, spans: list[slice]) -> Iterator[tuple[slice, Any]]:
    for span in spans:
        starts = matrix.indptr[span.start : span.stop + 1]
        own, shape = slice(starts[0], starts[-1]), (span.stop - span.start, matrix.shape[1])
        parts = matrix.data[own], matrix.indices[own], starts - starts[0]
        yield span, sparse.csr_array(parts, shape=shape)
