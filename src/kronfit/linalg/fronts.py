"""The plan for factorising a sparse symmetric matrix: an order that keeps the factor sparse, and a
tree of dense fronts (Duff and Reid 1983; Liu 1992). The order is METIS's nested dissection."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from kronfit.arrays import Array

LEAF = 80  # up to this many variables share a front even if unrelated, to save on calls


@dataclass(frozen=True)
class Front:
    """It eliminates the variables `own`, which links the later ones in `boundary`. Those are at the
    places `in_parent` of the front `parent`, or that is -1."""

    own: slice
    boundary: Array
    parent: int
    in_parent: Array

    @property
    def size(self) -> int:
        return self.own.stop - self.own.start

    @property
    def width(self) -> int:
        return self.size + len(self.boundary)


class Fronts:
    """For a matrix of this `size` with entries at `rows` and `columns`, which name each pair once.
    The fronts also hold the entries of the matrix `zeros`.

    `order` lists the variables as they are eliminated, and `rank` is its inverse.
    """

    def __init__(self, rows: Array, columns: Array, size: int, zeros: Any = None) -> None:
        self.entries = rows, columns
        pattern = sparse.csr_array((np.ones(len(rows), np.float32), self.entries), (size, size))
        pattern = pattern + pattern.T
        links = sparse.triu(pattern if zeros is None else pattern + zeros, 1, "csr")
        dissected = _nested_dissection(links + links.T)
        front, parents = _amalgamated(_elimination_tree(_reordered(links, dissected)))
        self.order = dissected[np.argsort(front, kind="stable")]
        self.rank, links = np.argsort(self.order), _reordered(links, self.order)
        ends = np.cumsum(np.bincount(front)).tolist()
        spans = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
        members: list[Array] = []
        inherited: list[list[Array]] = [[] for _ in range(len(spans) + 1)]
        for own, parent, below in zip(spans, parents, inherited, strict=False):
            linked = links.indices[links.indptr[own.start] : links.indptr[own.stop]]
            members.append(
                np.unique(np.concatenate([np.arange(own.start, own.stop), linked, *below]))
            )
            inherited[parent].append(members[-1][own.stop - own.start :])
        self.fronts = []
        for own, parent, held in zip(spans, parents, members, strict=True):
            boundary = held[own.stop - own.start :]
            self.fronts.append(
                Front(own, boundary, parent, np.searchsorted(members[parent], boundary))
            )
        self._front = np.sort(front)
        self._keys = np.concatenate([k * len(front) + held for k, held in enumerate(members)])
        self._first_keys = np.cumsum([0, *map(len, members)])
        s, b = np.array([(front.size, len(front.boundary)) for front in self.fronts], float).T
        #: For the factor with the inverse on its fronts, and for one solve.
        self.flops, self.solve_flops = (s**3 + 4 * s * s * b + 3 * s * b * b).sum(), 4 * s @ (s + b)

    def _positions(self, front: Array, rank: Array) -> Array:
        """Where these variables are in these fronts, or -1."""
        keys = front * len(self.rank) + rank
        at = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.where(self._keys[at] == keys, at - self._first_keys[front], -1)

    @cached_property
    def places(self) -> list[Array]:
        """For each front: which of the entries it holds, and their rows and columns in it."""
        first, second = (self.rank[own] for own in self.entries)
        low, high = np.minimum(first, second), np.maximum(first, second)
        order = np.argsort(low * len(self.rank) + high)
        front, starts = self._front[low[order]], np.array([f.own.start for f in self.fronts])
        found = np.array([order, low[order] - starts[front], self._positions(front, high[order])])
        return np.split(found, np.searchsorted(front, np.arange(1, len(self.fronts))), axis=1)

    def holders(self, vectors: sparse.csr_array) -> tuple[Array, Array]:
        """For each row, the front that holds all its entries, or -1; and each entry's place."""
        counts, rank = np.diff(vectors.indptr), self.rank[vectors.indices]
        row, first = (
            np.repeat(np.arange(len(counts)), counts),
            np.full(len(counts), len(self.rank) - 1),
        )
        np.minimum.at(first, row, rank)
        front = self._front[first]
        position = self._positions(front[row], rank)
        front[row[position < 0]] = -1
        return front, position


def _nested_dissection(graph: Any) -> Array:
    if not graph.nnz or graph.shape[0] <= LEAF:
        return np.arange(graph.shape[0])
    import pymetis  # only large models need it

    parts = (part.astype(pymetis.zero_copy_dtype()) for part in (graph.indptr, graph.indices))
    return np.array(pymetis.nested_dissection(pymetis.CSRAdjacency(*parts))[0])


def _reordered(links: Any, order: Array) -> Any:
    """The upper triangle in this order. Each entry's value is its column."""
    first, second = np.sort(np.argsort(order)[np.array(links.tocoo().coords)], axis=0).astype(
        np.int32
    )
    return sparse.csr_array((second.astype(float), (first, second)), shape=links.shape)


def _elimination_tree(links: Any) -> list[int]:
    """Each variable's parent, or -1. Only the links of a minimum spanning tree join subtrees."""
    first, second = np.sort(minimum_spanning_tree(links).tocoo().coords, axis=0)
    parent, top, order = [-1] * links.shape[0], list(range(links.shape[0])), np.argsort(second)
    for i, j in zip(first[order].tolist(), second[order].tolist(), strict=True):
        while top[i] != i:
            top[i] = top[top[i]]
            i = top[i]
        parent[i] = top[i] = j
    return parent


def _amalgamated(parent: list[int]) -> tuple[Array, list[int]]:
    """Each variable's front, and each front's parent, numbered so that a subtree is a run.

    A path of the tree, which is a separator, makes one front. Small subtrees are packed together.
    """
    n = len(parent)
    size, branches = [1] * (n + 1), [0] * (n + 1)
    for i, above in enumerate(parent):
        size[above] += size[i]
        branches[above] += size[i] > LEAF
    front, fronts = [-1] * (n + 1), list[int]()
    packing: dict[int, tuple[int, int]] = {}
    for i in reversed(range(n)):
        above, own = parent[i], front[parent[i]]
        if size[i] > LEAF:
            joins = above >= 0 and branches[above] == 1
        elif not (joins := above >= 0 and size[above] <= LEAF):
            own, used = packing.get(front[above], (0, LEAF))
            joins = used + size[i] <= LEAF
            packing[front[above]] = (own, used + size[i]) if joins else (len(fronts), size[i])
        if not joins:
            own = len(fronts)
            fronts.append(front[above])
        front[i] = own
    children: list[list[int]] = [[] for _ in range(len(fronts) + 1)]
    for k, above in enumerate(fronts):
        children[above].append(k)
    visited, pending = [], children[-1]
    while pending:
        visited.append(k := pending.pop())
        pending += children[k]
    number = np.r_[np.argsort(visited[::-1]), -1]
    return number[front[:n]], number[np.array(fronts)[visited[::-1]]].tolist()
