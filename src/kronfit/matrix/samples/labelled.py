"""Labelled samples in, labelled results out: xarray objects and long tables."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg.masked import in_memory
from kronfit.matrix.samples.chunked import Axes, Samples, numeric


def plain_labels(labels: Any) -> Array:
    """Labels as numbers, dates or text: something that can be saved without pickle."""
    index = pd.Index(labels)
    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(index.tolist())
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index.inferred_type == "date":
        index = pd.to_datetime(index)
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None).to_numpy()
    array = index.infer_objects().to_numpy()
    return array if array.dtype.kind in "fiubm" else np.array([str(x) for x in index])


def from_xarray(Y: Any, sample: str | None, axes: Sequence[str] | None) -> Samples:
    first = [sample] if sample is not None else [d for d in Y.dims if d not in (axes or ())][:1]
    order = [*first, *(axes or (d for d in Y.dims if d not in first))]
    if len(order) != Y.ndim or set(order) != set(Y.dims):
        raise InputError(f"sample and axes must name each of the dimensions {Y.dims} once.")
    Y = Y.transpose(*order)
    labels = tuple(plain_labels(Y.indexes[d]) if d in Y.indexes else None for d in order[1:])

    def column(name: str) -> Array:
        if name not in Y.coords or Y[name].dims != Y.dims[:1]:
            raise InputError(f"Y has no coordinate {name!r} along {Y.dims[0]!r}.")
        return Y[name].to_numpy()

    names = tuple(map(str, order[1:]))
    index = (str(order[0]), plain_labels(Y.get_index(order[0])))
    return Samples(numeric(Y.data, "Y"), Axes(Y.shape[1:], names, labels, "xarray"), column, index)


def _column(frame: Any, name: str) -> Any:
    if name not in frame.columns:
        raise InputError(f"The table has no column {name!r}. Its columns: {frame.columns}.")
    return frame[name]


def _coded(frame: Any, name: str) -> tuple[Array, Array]:
    """Each row's code, and the levels: sorted, unless the column's type gives an order."""
    column = _column(frame, name)
    if column.null_count():
        row, index = int(np.argmax(column.is_null().to_numpy())), nw.maybe_get_index(frame)
        lines = index is not None and index.name == "line"
        where = f"line {index[row]}" if lines and index is not None else f"row {row} (from 0)"
        raise InputError(f"Column {name!r} is empty in {where}. Fill or drop that row.")
    if nw.is_ordered_categorical(column):
        order = getattr(column.dtype, "categories", None) or column.to_pandas().cat.categories
        codes = pd.Categorical(column.to_list(), order).remove_unused_categories()
        return codes.codes.astype(int), plain_labels(codes.categories)
    numbers, levels = pd.factorize(column.to_numpy(), sort=True, use_na_sentinel=False)
    labels = plain_labels(levels)
    if labels.dtype.kind != "U":
        return numbers, labels
    ranks = sorted(range(len(labels)), key=lambda i: _natural(str(labels[i])))
    return np.argsort(ranks)[numbers], labels[ranks]


def _natural(label: str) -> list[Any]:
    """A sort key that puts t2 before t10."""
    parts = re.split(r"([0-9]+)", label)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else p for i, p in enumerate(parts)]


def _per_sample(frame: Any, codes: Array, name: str) -> Array:
    found = pd.Series(_column(frame, name).to_numpy()).groupby(codes)
    if (found.nunique(dropna=False) > 1).any():
        raise InputError(f"Column {name!r} must have one value for each sample, but it varies.")
    return found.first().to_numpy()


def from_table(
    table: Any, sample: str | None, axes: Sequence[str] | None, value: str | None
) -> Samples:
    """A cell that has no row, or an empty value, is a missing entry."""
    frame: Any = nw.from_native(table, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise InputError("sample, axes and value name the columns of a table, and Y is not one.")
    if sample is None or value is None or axes is None or isinstance(axes, str) or len(axes) < 2:
        raise InputError(
            'Name the columns of a long table: sample="id", axes=["a", "b"], value="y". '
            "If the table is itself a single matrix, pass Y[None] of its values."
        )
    keys = [sample, *axes]
    if len({*keys, value}) <= len(keys):
        raise InputError("sample, axes and value must be different columns.")
    values = _column(frame, value)
    if not values.dtype.is_numeric():
        # kronfit's own readers record where a column of numbers has a stray word.
        known = getattr(table, "attrs", {}).get("unreadable", {})
        raise InputError(
            known.get(value, f"Column {value!r} must hold numbers, not {values.dtype}.")
        )
    codes, levels = zip(*(_coded(frame, key) for key in keys), strict=True)
    shape = tuple(len(level) for level in levels)
    require_memory(
        16 * prod(shape), f"An array of {dict(zip(keys, shape, strict=True))}", "Check the columns."
    )
    if not len(frame):
        raise InputError("The table has no rows.")
    cells = np.ravel_multi_index(codes, shape)
    if (repeated := pd.Index(cells).duplicated()).any():
        row = int(np.argmax(repeated))
        cell = ", ".join(f"{k}={v[c[row]]}" for k, v, c in zip(keys, levels, codes, strict=True))
        raise InputError(f"The table has several rows for {cell}. Average them, or add an axis.")
    single = values.dtype == nw.Float32
    array = np.full(shape, np.nan, np.float32 if single else float)
    array.flat[cells] = values.cast(nw.Float64).fill_null(np.nan).to_numpy()
    unordered = tuple(
        k for k, name in enumerate(axes) if not nw.is_ordered_categorical(frame[name])
    )
    found = Axes(shape[1:], tuple(map(str, axes)), levels[1:], "pandas", unordered)
    return Samples(array, found, partial(_per_sample, frame, codes[0]), (sample, levels[0]))


def positions_in(known: Array, labels: Array, what: str) -> Array:
    index = pd.Index(known)
    if not index.is_unique:
        raise InputError(f"{what} cannot be matched, because the fit has repeated labels.")
    found = index.get_indexer(pd.Index(labels))
    if (found < 0).any():
        raise InputError(f"{what} include {labels[found < 0][0]}, which the fit does not have.")
    return found


def aligned(samples: Samples, axes: Axes) -> Samples:
    """The samples on the levels of `axes`, in their order. A level that they lack is missing."""
    values = in_memory(samples.values, float)
    for k, (own, known) in enumerate(zip(samples.axes.labels, axes.labels, strict=True)):
        if (
            own is None
            or known is None
            or (own.dtype == known.dtype and np.array_equal(own, known))
        ):
            continue
        places = positions_in(known, own, f"The values of {axes.names[k]!r}")
        if len({*places}) < len(places):
            raise InputError(f"The values of {axes.names[k]!r} are not distinct.")
        wider = np.full((*values.shape[: k + 1], len(known), *values.shape[k + 2 :]), np.nan)
        np.moveaxis(wider, k + 1, 0)[places] = np.moveaxis(values, k + 1, 0)
        values = wider
    return replace(samples, values=values, axes=replace(axes, shape=values.shape[1:]))


def square(axes: Axes, k: int, matrix: Array) -> pd.DataFrame:
    index = pd.Index(axes.levels(k), name=axes.names[k])
    return pd.DataFrame(matrix, index=index, columns=index)


def cells(axes: Axes, values: Array, lead: tuple[str, Array] | None = None) -> Any:
    """Values on the cells of a sample, perhaps with one more axis in front, in the user's type."""
    levels = {name: axes.levels(k) for k, name in enumerate(axes.names)}
    if lead is not None:
        levels = {lead[0] + "_" * (lead[0] in levels): lead[1], **levels}
    if axes.container == "xarray":
        try:
            import xarray
        except ImportError:  # a saved fit, opened where xarray is not installed
            pass
        else:
            return xarray.DataArray(values, coords=levels, dims=list(levels))
    indexes = [pd.Index(level, name=name) for name, level in levels.items()]
    rows = indexes[0] if len(indexes) == 2 else pd.MultiIndex.from_product(indexes[:-1])
    return pd.DataFrame(values.reshape(len(rows), -1), index=rows, columns=indexes[-1])
