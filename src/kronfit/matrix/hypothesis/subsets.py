"""The largest blocks of a sample on which a likelihood is bounded, chosen from the shape alone.

Drton, Kuriki and Hoff (2021) propose testing on subsets. The way of combining them is our own.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import KronfitError
from kronfit.matrix.hypothesis.batch_fit import castling_axes, one_structured
from kronfit.matrix.hypothesis.patterns import IDENTITY, UNSTRUCTURED
from kronfit.matrix.theory.thresholds import by, castlings, zero_mean_verdict
from kronfit.matrix.theory.verdict import Verdict

Shape = tuple[int, ...]


class NoTestError(KronfitError):
    """The data are too few, or too degenerate, for the test."""


@dataclass(frozen=True)
class Blocks:
    """Windows of shape `block` that cover `shape`, overlapping as little as they can.

    Along the axis `pooled` the windows' statistics are added, and the sum is simulated. Along any
    other axis their joint law depends on an unknown factor, so those *groups* are tested apart.
    """

    shape: Shape
    block: Shape
    pooled: int | None = None

    @property
    def whole(self) -> bool:
        return self.block == self.shape

    def windows(self, axis: int) -> list[slice]:
        whole, size = self.shape[axis], self.block[axis]
        starts = np.linspace(0, whole - size, -(-whole // size)).round().astype(int).tolist()
        return [slice(start, start + size) for start in starts]

    @cached_property
    def groups(self) -> list[tuple[slice, ...]]:
        axes = range(len(self.shape))
        return list(
            product(*([slice(None)] if k == self.pooled else self.windows(k) for k in axes))
        )

    def stack(self, samples: Array) -> Array:
        """The groups of an array whose last axes have `shape`, along a new first axis."""
        lead = (slice(None),) * (samples.ndim - len(self.shape))
        return np.stack([samples[lead + group] for group in self.groups])

    def every(self) -> list[tuple[slice, ...]]:
        return list(product(*map(self.windows, range(len(self.shape)))))

    @property
    def group_shape(self) -> Shape:
        return tuple(self.shape[k] if k == self.pooled else m for k, m in enumerate(self.block))

    def notes(self) -> tuple[str, ...]:
        if self.whole:
            return ()
        count, groups = len(self.every()), len(self.groups)
        ways = []
        if count > groups:
            ways.append("statistics along the tested axis were added, and their sum was simulated")
        if groups > 1:
            ways.append(
                f"the largest of {groups} results is reported, with its p-value multiplied by "
                f"{groups} (Bonferroni), which can be conservative"
            )
        return (
            f"With so few samples the statistic is infinite or constant on {by(self.shape)}, so "
            f"the test used {count} subsets of {by(self.block)} adjacent levels, the largest "
            f"usable: {'; '.join(ways)}.",
        )


def bounded(shape: Sequence[int], dof: int) -> bool:
    return zero_mean_verdict(shape, dof) is not Verdict.UNBOUNDED


def informative(shape: Shape, dof: int, axis: int | None) -> bool:
    """Whether the likelihood depends on the factor of `axis`, or (None) the core on the data."""
    if axis is None:
        if dof < 2 or sum(m > 1 for m in shape) < 2:
            return False
        structures = [UNSTRUCTURED] * len(shape)
    else:
        structures = one_structured(len(shape), axis, IDENTITY)
    return all(
        size < vectors for _, size, vectors in castlings(shape, dof, castling_axes(structures))
    )


def largest_blocks(shape: Shape, dof: int, axis: int | None = None) -> Blocks:
    """Blocks for a test of `axis`, or of separability (None).

    Cutting only the tested axis comes first, because then the combined test is exact.
    """

    def usable(block: Shape) -> bool:
        enough = axis is None or block[axis] >= 2
        return enough and bounded(block, dof) and informative(block, dof, axis)

    if usable(shape):
        return Blocks(shape, shape, axis)
    if axis is not None:
        longest = min(shape[axis], dof * math.prod(shape) // shape[axis])
        for size in range(longest, 1, -1):
            if usable(block := (*shape[:axis], size, *shape[axis + 1 :])):
                return Blocks(shape, block, axis)
    if dof >= 2 or (axis is not None and sum(m > 1 for m in shape) > 2):
        for block in _by_size(shape, dof, axis):
            if usable(block):
                return Blocks(shape, block, axis)
    if dof < 2:
        raise NoTestError(
            f"The test needs 2 residual degrees of freedom, and the mean leaves {max(dof, 0)}. "
            "With one matrix, an unstructured factor on one axis can absorb any dependence along "
            "the other, in every subset. What can still be tested is that rows and columns are "
            "both independent: for one square matrix of mean zero, use kf.test_square."
        )
    raise NoTestError(
        f"With {dof} residual degrees of freedom, no subset of {by(shape)} gives a statistic that "
        "is finite and depends on the data. The test needs more samples or more levels."
    )


def _by_size(shape: Shape, dof: int, tested: int | None) -> Iterator[Shape]:
    """Smaller shapes, most cells first, in which every other axis has two vectors for each level.

    Past that point more levels cost information: castling shows that P - m levels, with P vectors,
    say as much about the other factors as m do.
    """
    heap, seen = [(0, shape)], {shape}
    while heap:
        _, block = heapq.heappop(heap)
        vectors = [dof * math.prod(block) // size for size in block]
        most = [count if k == tested else max(count // 2, 1) for k, count in enumerate(vectors)]
        if all(size <= limit for size, limit in zip(block, most, strict=True)):
            yield block
        for axis, size in enumerate(block):
            smaller = (*block[:axis], min(size - 1, most[axis]), *block[axis + 1 :])
            if size > 1 and smaller not in seen:
                seen.add(smaller)
                heapq.heappush(heap, (-math.prod(smaller), smaller))
