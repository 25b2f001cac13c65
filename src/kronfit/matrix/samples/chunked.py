"""Samples and their axes, in memory, on disk or on Dask, and the one way to pass over them."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.linalg.masked import in_memory, is_dask
from kronfit.text import listed

CHUNK_ENTRIES = 1 << 19
_NAMED = 8
_BRANCHES = 8

Sums = tuple[Any, ...]  # what one chunk contributes to a pass
Combine = Callable[[Sums, Sums], Sums]


def add(a: Sums, b: Sums) -> Sums:
    return tuple(x + y for x, y in zip(a, b, strict=True))


class Lags(NamedTuple):
    """The time of each level of an ar1 axis, in steps, and the length of a step in words."""

    times: Array
    step: str


@dataclass(frozen=True)
class Axes:
    """The axes of one sample. `container` says how labelled results are handed back."""

    shape: tuple[int, ...]
    names: tuple[str, ...]
    #: For each axis: None, an array, or a pandas index for times that have a zone.
    labels: tuple[Any, ...]
    container: str | None = None
    #: By axis: all the categories of an ordered categorical, and the lags under ar1.
    categories: Mapping[int, Any] = field(default_factory=dict)
    lags: Mapping[int, Lags] = field(default_factory=dict)
    #: Whether labels with no zone are in UTC, as saved format 1 has those of a table.
    in_utc: bool = False

    @classmethod
    def plain(cls, shape: tuple[int, ...]) -> "Axes":
        names = tuple(f"axis{k + 1}" for k in range(len(shape)))
        return cls(shape, ("row", "column") if len(shape) == 2 else names, (None,) * len(shape))

    def find(self, axis: int | str) -> int:
        """The position within a sample of an axis given by name, or by its number in Y."""
        if isinstance(axis, str) and axis in self.names:
            return self.names.index(axis)
        if isinstance(axis, Integral) and 1 <= int(axis) <= len(self.shape):
            return int(axis) - 1
        known = ", ".join(f"{k + 1} or {name!r}" for k, name in enumerate(self.names))
        raise InputError(f"There is no axis {axis!r}. Axis 0 counts samples; the others: {known}.")

    def levels(self, k: int) -> Array:
        labels = self.labels[k]
        return np.arange(self.shape[k]) if labels is None else labels

    def take(self, kept: Mapping[int, Any]) -> "Axes":
        """Some levels of some axes, given by slices or positions. They keep their labels."""
        labels = [self.levels(k)[kept[k]] if k in kept else x for k, x in enumerate(self.labels)]
        shape = tuple(len(labels[k]) if k in kept else m for k, m in enumerate(self.shape))
        lags = {
            k: own._replace(times=own.times[kept.get(k, slice(None))])
            for k, own in self.lags.items()
        }
        return replace(self, shape=shape, labels=tuple(labels), lags=lags)

    def key(self, k: int) -> int | str:
        """What the user would call axis k in an option."""
        return self.names[k] if self.container else k + 1

    def spell(self, k: int, indices: Sequence[int] | Array) -> str:
        """A phrase such as "rows 0, 14 and 17", in the user's labels."""
        levels = map(str, self.levels(k)[np.asarray(indices, int)])
        name, several = self.names[k], len(indices) > 1
        if several:
            name += "s" if self.container is None and len(self.shape) == 2 else " levels"
        return f"{name} {listed(levels, _NAMED, quotes=False, last=' and ')}"

    def spell_one(self, k: int, indices: Array) -> str:
        return "one of " * (len(indices) > 1) + self.spell(k, indices)

    def spell_cell(self, cell: int) -> str:
        index = np.unravel_index(cell, self.shape)
        return ", ".join(self.spell(k, [int(i)]) for k, i in enumerate(index))


@dataclass(frozen=True)
class Samples:
    """An array of shape (n, m1, m2, ...). `column` gives a named variable, one value a sample."""

    values: Any
    axes: Axes
    column: Callable[[str], Array] | None = None
    #: The name and the labels of the sample axis.
    index: tuple[str, Array] | None = None

    @property
    def n(self) -> int:
        return int(self.values.shape[0])

    @property
    def remote(self) -> bool:
        return is_dask(self.values)

    @property
    def mapped(self) -> bool:
        owner = self.values
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return isinstance(owner, mmap.mmap)

    @property
    def rounding(self) -> float:
        """The relative error of an entry, from its storage and from a few products."""
        kind = self.values.dtype
        return max(float(np.finfo(kind).eps) / 2 if kind.kind == "f" else 0.0, 8e-16)

    def take(self, rows: Array) -> "Samples":
        """Some of the samples, by position."""
        index = self.index and (self.index[0], self.index[1][rows])
        return Samples(self.values[rows], self.axes, index=index)

    def add_up(self, function: Callable[..., Sums], *args: Any, combine: Combine = add) -> Sums:
        """Combine `function(chunk, index of its first sample, *args)` over chunks of samples.

        A chunk has one flat sample a row and must not be written to. On Dask the function runs
        where the data lie, so it is pickled with its arguments and all that it closes over.
        """
        task = partial(_over_block, function, args, combine)
        if not self.remote:
            return task(self.values, 0)
        import dask

        array = self.values
        if any(len(chunks) > 1 for chunks in array.chunks[1:]):
            array = array.rechunk({0: "auto", **dict.fromkeys(range(1, array.ndim), -1)})
        sizes, work = array.chunks[0], dask.delayed(task, pure=False)
        blocks = zip(array.to_delayed().ravel(), np.cumsum((0, *sizes)), sizes, strict=False)
        parts = [work(block, int(start)) for block, start, size in blocks if size]
        merge = dask.delayed(partial(reduce, combine), pure=False)
        while len(parts) > 1:
            parts = [merge(parts[i : i + _BRANCHES]) for i in range(0, len(parts), _BRANCHES)]
        return parts[0].compute()


def _over_block(
    function: Callable[..., Sums], args: Sums, combine: Combine, block: Array, first: int
) -> Sums:
    size = prod(block.shape[1:])
    step = max(1, CHUNK_ENTRIES // size)

    def visit(i: int) -> Sums:
        return function(in_memory(block[i : i + step], float).reshape(-1, size), first + i, *args)

    return reduce(combine, map(visit, range(0, len(block), step)))


def numeric(values: Any, what: str) -> Any:
    """`values` as a real array, with no copy if it is one. Masked entries become NaN.

    A Dask array stays as it is, and its blocks may be masked: read them through `in_memory`.
    """
    if not is_dask(values):
        try:
            values = in_memory(values)
        except ValueError:
            raise InputError(f"{what} must be one array, but its parts differ in shape.") from None
    if values.dtype.kind not in "fiub":
        raise InputError(f"{what} must hold real numbers, not values of type {values.dtype}.")
    return values
