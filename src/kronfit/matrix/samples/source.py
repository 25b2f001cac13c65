"""The user's samples, in memory, on disk or on Dask, and the one way to pass over them."""

import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.matrix.theory.thresholds import checked_shape
from kronfit.text import listed

CHUNK_ENTRIES = 1 << 19
_NAMED = 8
_BRANCHES = 8

Parts = tuple[Any, ...]
Combine = Callable[[Parts, Parts], Parts]


def add(a: Parts, b: Parts) -> Parts:
    return tuple(x + y for x, y in zip(a, b, strict=True))


@dataclass(frozen=True)
class Axes:
    """The axes of one sample. `container` says how labelled results are handed back."""

    shape: tuple[int, ...]
    names: tuple[str, ...]
    labels: tuple[Array | None, ...]
    container: str | None = None
    #: The axes whose labels are text that was merely sorted.
    unordered: tuple[int, ...] = ()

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

    def spell(self, k: int, indices: Sequence[int] | Array) -> str:
        """A phrase such as "rows 0, 14 and 17", in the user's labels."""
        levels = map(str, self.levels(k)[np.asarray(indices, int)])
        plural = self.container is None and len(self.shape) == 2 and len(indices) > 1
        return f"{self.names[k]}{'s' * plural} {listed(levels, _NAMED, quotes=False, last=' and ')}"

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
        return _is_dask(self.values)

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

    def axis(self, axis: int | str) -> int:
        return self.axes.find(axis)

    def add_up(self, function: Callable[..., Parts], *args: Any, combine: Combine = add) -> Parts:
        """Combine `function(chunk, index of its first sample, *args)` over chunks of samples.

        A chunk has one flat sample a row and must not be written to. On Dask the function runs
        where the data lie, so it and its arguments are pickled, and only its results travel.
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


def chunks_of(block: Array, first: int = 0) -> Iterator[tuple[Array, int]]:
    size = prod(block.shape[1:])
    step = max(1, CHUNK_ENTRIES // size)
    for i in range(0, len(block), step):
        yield np.asarray(block[i : i + step], dtype=float).reshape(-1, size), first + i


def _over_block(
    function: Callable[..., Parts], args: Parts, combine: Combine, block: Array, first: int
) -> Parts:
    return reduce(combine, (function(*chunk, *args) for chunk in chunks_of(block, first)))


def _is_dask(values: Any) -> bool:
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(values, module.Array)


def numeric(values: Any, what: str) -> Any:
    """`values` as a real array, with no copy if it is one. Masked entries become NaN."""
    if not _is_dask(values):
        try:
            if np.ma.isMaskedArray(values) and values.dtype.kind in "fiub":
                values = np.ma.filled(values.astype(np.result_type(values.dtype, "f4")), np.nan)
            values = np.asarray(values)
        except ValueError:
            raise InputError(f"{what} must be one array, but its parts differ in shape.") from None
    if values.dtype.kind not in "fiub":
        raise InputError(f"{what} must hold real numbers, not values of type {values.dtype}.")
    return values


def read_samples(
    Y: Any,
    sample: str | None = None,
    axes: Sequence[str] | None = None,
    value: str | None = None,
) -> Samples:
    """Samples from an array, an xarray DataArray, or a long table with its columns named."""
    if isinstance(Y, Samples):
        return Y
    xarray = sys.modules.get("xarray")
    if xarray is not None and isinstance(Y, xarray.DataArray):
        from kronfit.matrix.samples.labelled import from_xarray

        found = from_xarray(Y, sample, axes)
    elif hasattr(Y, "columns") or not (sample is None and axes is None and value is None):
        from kronfit.matrix.samples.labelled import from_table

        found = from_table(Y, sample, axes, value)
    else:
        values = numeric(Y, "Y")
        found = Samples(values, Axes.plain(values.shape[1:]))
    shape = found.values.shape
    if len(shape) < 3:
        raise InputError(
            f"Y must have shape (n, m1, m2, ...), samples first; got {shape}. "
            "For a single matrix, pass Y[None]."
        )
    if np.isnan(sum(shape)):
        raise InputError("The Dask array has unknown chunk sizes. Call Y.compute_chunk_sizes().")
    if 0 in shape:
        raise InputError(f"Y is empty: its shape is {shape}.")
    lengths = checked_shape(shape[1:])
    require_memory(
        8 * (12 * sum(m * m for m in lengths) + 10 * prod(lengths)),
        f"A fit to samples of shape {lengths}",
        "Check that the first axis counts the samples, or shorten the longest axis.",
    )
    return found
