"""Labelled samples in, labelled results out: xarray objects and long tables."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.calendars import as_dates
from kronfit.data.frames import as_frame, column_names
from kronfit.data.labels import code_labels, find_labels, plain_column
from kronfit.data.table import Table
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg.masked import in_memory
from kronfit.matrix.samples.chunked import Axes, Samples, numeric
from kronfit.text import label_text


def in_model_calendar(labels: Any) -> bool:
    """Whether the labels are cftime dates, in a calendar such as 360_day."""
    return all(hasattr(label, "calendar") for label in labels)


def plain_labels(labels: pd.Index) -> Any:
    """Labels as numbers, times or text: something that can be saved without pickle."""
    if isinstance(labels, pd.CategoricalIndex | pd.MultiIndex):
        labels = pd.Index(labels.tolist(), tupleize_cols=False)
    if labels.inferred_type in ("period", "date") or labels.dtype.kind == "M":
        labels = as_dates(labels)
    if getattr(labels := labels.infer_objects(), "tz", None) is not None:
        return labels.rename(None)
    array = plain_column(labels.to_numpy())
    if array.dtype.kind in "fiubmM" or in_model_calendar(array):
        return array
    return np.array([str(label) for label in labels])


def coded_groups(labels: Any, what: str) -> tuple[Array, Array]:
    """Each sample's code, and the groups in sorted order."""
    if isinstance(labels, list | tuple):
        flat = not {*map(type, labels)} & {list, tuple, np.ndarray}
    else:
        flat = (labels := np.atleast_1d(labels)).ndim == 1
    found = code_labels(labels) if flat else None
    if found is None or not len(found.codes) or (found.codes < 0).any():
        raise InputError(f"{what} needs one label for each sample, with none missing.")
    return found.codes, plain_labels(found.levels)


def _categories(columns: Sequence[Any]) -> dict[int, pd.Index]:
    dtypes: list[Any] = [getattr(column, "dtype", None) for column in columns]
    return {k: t.categories for k, t in enumerate(dtypes) if getattr(t, "ordered", False)}


def from_xarray(Y: Any, sample: str | None, axes: Sequence[str] | None) -> Samples:
    first = [sample] if sample is not None else [d for d in Y.dims if d not in (axes or ())][:1]
    order = [*first, *(axes or (d for d in Y.dims if d not in first))]
    if len(order) != Y.ndim or set(order) != set(Y.dims):
        raise InputError(f"sample and axes must name each of the dimensions {Y.dims} once.")
    Y = Y.transpose(*order)
    indexes = [Y.indexes.get(d) for d in order[1:]]
    labels = tuple(None if index is None else plain_labels(index) for index in indexes)

    def column(name: str) -> Array:
        if name not in Y.coords or Y[name].dims != Y.dims[:1]:
            raise InputError(f"Y has no coordinate {name!r} along {Y.dims[0]!r}.")
        return Y[name].to_numpy()

    names = tuple(map(str, order[1:]))
    index = (str(order[0]), plain_labels(Y.get_index(order[0])))
    found = Axes(Y.shape[1:], names, labels, "xarray", _categories(indexes))
    return Samples(numeric(Y.data, "Y"), found, column, index)


def _coded(table: Table, name: str) -> tuple[Array, Array]:
    """Each row's code, and the levels: sorted, unless the column's type gives an order."""
    found = table.labels(name)
    if (empty := found.codes < 0).any():
        where = table.name_rows(empty)
        raise InputError(f"Column {name!r} is empty in {where}. Fill or drop each such row.")
    labels = plain_labels(found.levels)
    if getattr(table.dtype(name), "ordered", False):
        return found.codes, labels
    keys = list(map(_natural, labels)) if labels.dtype.kind == "U" else None
    ranks = labels.argsort() if keys is None else sorted(range(len(keys)), key=keys.__getitem__)
    return np.argsort(ranks)[found.codes], labels[ranks]


def _natural(label: str) -> list[Any]:
    """A sort key that puts t2 before t10."""
    parts = re.split(r"([0-9]+)", label)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else p for i, p in enumerate(parts)]


def _per_sample(data: Any, codes: Array, name: str) -> Array:
    found = pd.Series(as_frame(data, [name])[name].to_numpy()).groupby(codes)
    if (found.nunique(dropna=False) > 1).any():
        raise InputError(f"Column {name!r} must have one value for each sample, but it varies.")
    return found.first().to_numpy()


def from_table(
    data: Any, sample: str | None, axes: Sequence[str] | None, value: str | None
) -> Samples:
    """A cell that has no row, or an empty value, is a missing entry."""
    try:
        column_names(data)
    except InputError:
        raise InputError(
            "sample, axes and value name the columns of a table, and Y is not one."
        ) from None
    if sample is None or value is None or axes is None or isinstance(axes, str) or len(axes) < 2:
        raise InputError(
            'Name the columns of a long table: sample="id", axes=["a", "b"], value="y". '
            "If the table is itself a single matrix, pass Y[None] of its values."
        )
    keys = [sample, *axes]
    if len({*keys, value}) <= len(keys):
        raise InputError("sample, axes and value must be different columns.")
    table = Table(as_frame(data, [*keys, value]))
    if not len(table):
        raise InputError("The table has no rows.")
    if table.kind(value) == "date":
        raise InputError(f"Column {value!r} must hold numbers, not {table.dtype(value)}.")
    values = table.numbers(value)
    codes, levels = zip(*(_coded(table, key) for key in keys), strict=True)
    shape = tuple(len(level) for level in levels)
    require_memory(
        16 * prod(shape), f"An array of {dict(zip(keys, shape, strict=True))}", "Check the columns."
    )
    cells = np.ravel_multi_index(codes, shape)
    if (repeated := pd.Index(cells).duplicated()).any():
        row = int(np.argmax(repeated))
        cell = ", ".join(f"{k}={v[c[row]]}" for k, v, c in zip(keys, levels, codes, strict=True))
        raise InputError(f"The table has several rows for {cell}. Average them, or add an axis.")
    single = table.dtype(value).kind == "f" and table.dtype(value).itemsize == 4
    array = np.full(shape, np.nan, np.float32 if single else float)
    array.flat[cells] = values
    categories = _categories([table.column(name) for name in axes])
    found = Axes(shape[1:], tuple(map(str, axes)), levels[1:], "pandas", categories)
    return Samples(array, found, partial(_per_sample, data, codes[0]), (sample, levels[0]))


def positions_in(known: Array, labels: Array, what: str, in_utc: bool) -> Array:
    index, wanted = pd.Index(known), pd.Index(labels)
    if not index.is_unique:
        raise InputError(f"{what} cannot be matched, because the fit has repeated labels.")
    if in_utc and getattr(wanted, "tz", None) and not getattr(index, "tz", None):
        wanted = wanted.tz_convert(None)
    found = find_labels(wanted, index)
    if (found < 0).any():
        unknown = label_text(wanted[found < 0][0])
        raise InputError(f"{what} include {unknown}, which the fit does not have.")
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
        places = positions_in(known, own, f"The values of {axes.names[k]!r}", axes.in_utc)
        if len({*places}) < len(places):
            raise InputError(f"The values of {axes.names[k]!r} are not distinct.")
        wider = np.full((*values.shape[: k + 1], len(known), *values.shape[k + 2 :]), np.nan)
        np.moveaxis(wider, k + 1, 0)[places] = np.moveaxis(values, k + 1, 0)
        values = wider
    return replace(samples, values=values, axes=replace(axes, shape=values.shape[1:]))


def square(axes: Axes, k: int, matrix: Array) -> pd.DataFrame:
    index = pd.Index(axes.levels(k), name=axes.names[k])
    return pd.DataFrame(matrix, index=index, columns=index)


def cell_table(axes: Axes) -> pd.DataFrame:
    """A row for each cell, in the flat order, with its level on each axis."""
    levels = [axes.levels(k) for k in range(len(axes.shape))]
    index = np.unravel_index(np.arange(prod(axes.shape)), axes.shape)
    return pd.DataFrame({a: own[i] for a, own, i in zip(axes.names, levels, index, strict=True)})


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
