"""A summed field at new rows: each is regressed on its nearest fitted cells.

What those leave is independent of the fitted cells. Where its covariance between new cells matters,
they are ordered after the fitted ones, and each is conditioned on earlier cells of both kinds.
"""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from kronfit.arrays import Array
from kronfit.limits import require_memory
from kronfit.linalg.substitution import substitute
from kronfit.linalg.vecchia import earlier_neighbours, nearest
from kronfit.spacetime.fields.cliques import Cliques, Linearised
from kronfit.spacetime.fields.neighbours import SummedField, candidates
from kronfit.spacetime.fields.summed import SumCovariance
from kronfit.spacetime.fields.targets import Target

#: Neighbours: of the whole sum; of some of its terms, which are harder to tell from the others;
#: and for the covariance of what they leave.
WHOLE, PART, RESIDUAL = 32, 128, 20


class Kriging:
    """The regressions of the cells of `targets` on `count` fitted cells. Given `fitted` ones to
    choose from, they are on the best of those and of the earlier targets."""

    def __init__(
        self, field: SummedField, targets: Sequence[Target], count: int, fitted: Array | None = None
    ) -> None:
        self._targets, self.size, n = targets, len(targets[0]), field.grid.size
        need = (30.0 + 4 * len(field.grid.slots)) * count * self.size
        require_memory(need, f"A field at {self.size:,} new cells", "Ask for fewer at once.")
        covariance, own = self._covariance(field), n + np.arange(self.size)
        embeddings = covariance.embeddings(n)
        if fitted is None:
            self.neighbours = candidates(embeddings, count, lambda x, k: nearest(x[:n], x[n:], k))
        else:
            new = candidates([x[n:] for x in embeddings], count, earlier_neighbours)
            self.neighbours = covariance.informative(
                own, np.c_[fitted, new + n * (new >= 0)], count
            )
        self._cliques = Cliques(self.neighbours, own, embeddings[0])
        self._columns = n + self.size * (fitted is not None)
        self._slopes: dict[SummedField, Linearised] = {}

    def _covariance(self, field: SummedField) -> SumCovariance:
        return SumCovariance(field.fields, field.grid.cells, self._targets)

    def at(self, field: SummedField, slopes: bool = True) -> tuple[sparse.csr_array, Array]:
        """The coefficients, with a column for each possible neighbour, and the variances left."""
        base, found = field.base, self._slopes.get(field.base)
        if found is None or (field is not base and not found.by_slot):
            slopes = slopes or field is not base
            found = self._slopes[base] = self._cliques.regress(self._covariance(base), slopes, True)
        (coefficients, left), present = field.stepped(found), self.neighbours >= 0
        entries = coefficients[present], self.neighbours[present], np.r_[0, present.sum(1).cumsum()]
        return sparse.csr_array(entries, shape=(self.size, self._columns)), left


class NeighbourTarget:
    """New rows, with a target for each of the terms in the sum."""

    def __init__(self, field: SummedField, targets: Sequence[Target]) -> None:
        self._field, self._fitted = field, field.grid.size
        n, used = self._fitted, [target.multiplier.any() for target in targets]
        first, code = SumCovariance(field.fields, field.grid.cells, targets).distinct()
        new = first >= n
        #: Each row's place among the fitted cells followed by the distinct new ones.
        self.cell = np.where(new, n + np.cumsum(new) - 1, first)[code[n:]]
        self._new, self._kriging = [target.take(first[new] - n) for target in targets], None
        if new.any():
            count = WHOLE if all(used) else PART if any(used) else 1
            self._kriging = Kriging(field, self._new, count)

    def __len__(self) -> int:
        return len(self.cell)

    def take(self, rows: Array | slice) -> "NeighbourTarget":
        some = copy(self)
        some.cell = self.cell[rows]
        vars(some).pop("_joint", None)
        return some

    def weights(self, field: SummedField) -> tuple[sparse.csr_array, Array]:
        """Each row's weights on the fitted cells, and the variance that those leave."""
        matrix, left = sparse.eye_array(self._fitted, format="csr"), np.zeros(self._fitted)
        if self._kriging:
            coefficients, own = self._kriging.at(field)
            matrix, left = sparse.vstack([matrix, coefficients], "csr"), np.r_[left, own]
        return matrix[self.cell], left[self.cell]

    @cached_property
    def _joint(self) -> tuple[Kriging, sparse.csr_array] | None:
        """The new cells of these rows in a random order, and the map from those to the rows."""
        rows = np.flatnonzero(self.cell >= self._fitted)
        if not (len(rows) and self._kriging):
            return None
        cells, cell = np.unique(self.cell[rows] - self._fitted, return_inverse=True)
        order = np.random.default_rng(0).permutation(len(cells))
        targets, fitted = [t.take(cells[order]) for t in self._new], self._kriging.neighbours
        kriging = Kriging(self._field, targets, RESIDUAL, fitted[cells[order], :WHOLE])
        entries = np.ones(len(rows)), (rows, np.argsort(order)[cell])
        return kriging, sparse.csr_array(entries, shape=(len(self), len(cells)))

    def residual(self, field: SummedField) -> "Residual":
        if self._joint is None:
            return Residual(sparse.csr_array((len(self), 1)), sparse.csr_array((1, 1)), np.zeros(1))
        coefficients, left = self._joint[0].at(field, False)
        return Residual(self._joint[1], coefficients[:, self._fitted :], left)


class Residual:
    """What the fitted cells leave at the rows: R z, for `size` independent standard normal z."""

    def __init__(self, to_rows: sparse.csr_array, coefficients: Any, left: Array) -> None:
        self._to_rows, self._sd, self.size = to_rows, np.sqrt(left)[:, None], len(left)
        self._coefficients = coefficients

    def colour(self, z: Array) -> Array:
        """R times each column."""
        return self._to_rows @ substitute(self._coefficients, self._sd * z)

    def loadings(self, amounts: sparse.csr_array) -> Array:
        """R' times each row of `amounts`, as a column."""
        sums = (amounts @ self._to_rows).T.toarray()
        turned = self._coefficients.T.tocsr()[::-1, ::-1]
        return self._sd * substitute(turned, sums[::-1])[::-1]
