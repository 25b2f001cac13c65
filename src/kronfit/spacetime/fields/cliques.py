"""The regression of each cell on its neighbours, with its derivatives in the parameters."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from kronfit.arrays import Array
from kronfit.linalg.cores import in_parallel, workers_for
from kronfit.linalg.vecchia import JITTER, conditionals
from kronfit.spacetime.fields.summed import SumCovariance

ENTRIES = 1 << 18  # of the cliques' matrices in one chunk
MOST_KEPT = 1200  # chunks, beyond which their pairs are found afresh each time to save memory


class Regressions(NamedTuple):
    """For each cell: the coefficients on its neighbours, and the variance that they leave."""

    coefficients: Array
    left: Array


class Linearised(NamedTuple):
    """The regressions, and their derivatives by slot."""

    value: Regressions
    by_slot: dict[int, Regressions]

    def moved(self, steps: Mapping[int, float]) -> Regressions:
        """To the first order."""
        coefficients, left = self.value
        for slot, step in steps.items():
            coefficients = coefficients + np.float64(step) * self.by_slot[slot].coefficients
            left = left + step * self.by_slot[slot].left
        return Regressions(coefficients, left)


class Chunk(NamedTuple):
    """Some cliques that lie close together, and so share most of their `pairs` of cells. `pair`
    says which each entry of each clique's matrix is."""

    cliques: Array
    pairs: Array
    pair: Array


class Cliques:
    """A clique is a cell's `neighbours`, with -1 for none, and last that cell of `own`.

    Cells that are near in `places` share neighbours.
    """

    def __init__(self, neighbours: Array, own: Array, places: Array) -> None:
        self.neighbours, self._present = neighbours, neighbours >= 0
        self._members = np.c_[np.where(self._present, neighbours, own[:, None]), own].astype(
            np.int32
        )
        order = KDTree(places[own]).indices if len(own) else own
        self._parts = np.array_split(
            order, self._members.size * self._members.shape[1] // ENTRIES + 1
        )
        self._workers, self._kept = workers_for(30 * len(self._parts)), dict[int, Chunk]()

    def _chunk(self, k: int, keep: bool) -> Chunk:
        if k in self._kept:
            return self._kept[k]
        members = self._members[self._parts[k]]
        cells, local = np.unique(members, return_inverse=True)
        local = local.reshape(members.shape).astype(np.int32)
        keys = np.minimum(local[:, :, None], local[:, None]).astype(np.intp)
        keys *= len(cells) - 1
        keys += local[:, :, None] + local[:, None]
        if len(cells) ** 2 > 40 * keys.size:
            used, pair = np.unique(keys, return_inverse=True)
        else:
            seen = np.zeros(len(cells) ** 2, bool)
            seen[keys] = True
            used, number = np.flatnonzero(seen), np.empty(len(seen), np.int32)
            number[used] = np.arange(len(used))
            pair = cast(Any, number.take(keys))
        pairs = cells.astype(np.int32)[np.array(np.divmod(used, len(cells)))]
        chunk = Chunk(self._parts[k], pairs, pair.astype(np.min_scalar_type(len(used))))
        return self._kept.setdefault(k, chunk) if keep else chunk

    def chunks(self) -> Iterator[Chunk]:
        return (self._chunk(k, True) for k in range(len(self._parts)))

    def regress(
        self, covariance: SumCovariance, slopes: bool = True, once: bool = False
    ) -> Linearised:
        """If it is done only `once`, or is very large, nothing is kept, and derivatives are in
        single precision."""
        once = once or len(self._parts) > MOST_KEPT
        slots, (n, m) = covariance.slots * slopes, self.neighbours.shape
        coefficients, left = np.empty((n, m)), np.empty(n)
        by_coefficients = np.empty((len(slots), n, m), np.float32 if once else float)
        by_left, floor = np.empty((len(slots), n)), 1e-8 * covariance.variances.mean() + 1e-200

        def fill(k: int) -> None:
            own, pairs, pair = self._chunk(k, not once)
            entries, moved = covariance.between(pairs[0].astype(int), pairs[1].astype(int), slopes)
            matrices, present = entries.take(pair), self._present[own]
            size = covariance.variances[self._members[own]].max(axis=1) + floor
            b, d = conditionals(matrices, present, size)
            coefficients[own], left[own] = b, d + JITTER * size
            if slopes:
                # The derivative of each matrix, times the contrast that gives the cell's residual.
                contrast = np.c_[-b, np.ones(len(b))]
                starts = np.arange(0, pair.size + 1, m + 1, dtype=np.int32)
                sums = (
                    np.repeat(contrast, m + 1, axis=0).ravel(),
                    pair.astype(np.int32).ravel(),
                    starts,
                )
                products = sparse.csr_array(sums, shape=(contrast.size, len(entries))) @ np.stack(
                    [moved[slot] for slot in slots], axis=1
                )
                products = products.reshape(len(b), m + 1, -1)
                solved = np.linalg.solve(
                    matrices[:, :-1, :-1], products[:, :-1] * present[..., None]
                )
                by_coefficients[:, own] = solved.transpose(2, 0, 1)
                by_left[:, own] = np.einsum("ki,kiq->qk", contrast, products)

        in_parallel(fill, range(len(self._parts) * (n > 0)), self._workers)
        by_slot = dict(zip(slots, map(Regressions, by_coefficients, by_left), strict=True))
        return Linearised(Regressions(coefficients, left), by_slot)
