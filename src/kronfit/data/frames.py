"""The user's data, of whichever library, as a pandas frame of the columns that a model needs."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from kronfit.errors import InputError
from kronfit.text import listed

# The key in `DataFrame.attrs` under which the file readers say why a column stayed text.
UNREADABLE = "unreadable"


def as_frame(
    data: Any, needed: Collection[str], optional: Collection[str] = (), what: str = "data"
) -> pd.DataFrame:
    """A copy of the columns `needed`, and of those in `optional` that exist, with every row.

    A needed name with no exact match takes the one column that differs in case or outer spaces,
    unless that column is wanted under its own name.
    """
    source = _source(data, what)
    names = [str(name) for name in source.names]
    wanted = dict.fromkeys([*needed, *(name for name in optional if name in names)])
    spare = [name for name in names if name not in wanted]
    found = {}
    for name in wanted:
        close = [n for n in names if n == name] or [
            n for n in spare if n.strip().casefold() == name.casefold()
        ]
        if len(close) > 1:
            raise InputError(f"The {what} have more than one column {name!r}. Rename one.")
        if not close:
            close = get_close_matches(name[:100], spare, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"There are {listed(names, 20)}."
            raise InputError(f"The {what} have no column {name!r}. {hint}")
        spare = [n for n in spare if n != close[0]]
        found[name] = close[0]
    columns, index = source.take([source.names[names.index(name)] for name in found.values()])
    frame = pd.DataFrame(dict(zip(found, columns, strict=True)), index=index, copy=True)
    faults = data.attrs.get(UNREADABLE, {}) if isinstance(data, pd.DataFrame) else {}
    if faults := {name: faults[own] for name, own in found.items() if own in faults}:
        frame.attrs[UNREADABLE] = faults
    return frame


def column_names(data: Any, what: str = "data") -> list[str]:
    return [str(name) for name in _source(data, what).names]


def _source(data: Any, what: str) -> "_Pandas | _Xarray | _Narwhals":
    if isinstance(data, pd.DataFrame):
        return _Pandas(data)
    if type(data).__module__.startswith("xarray."):
        return _Xarray(data)
    if isinstance(data, Mapping) or (isinstance(data, np.ndarray) and data.dtype.names):
        try:
            return _Pandas(pd.DataFrame(dict(data) if isinstance(data, Mapping) else data))
        except (ValueError, TypeError) as error:
            raise InputError(f"The {what} are not columns of one length: {error}.") from error
    import narwhals as nw

    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        raise InputError(
            f"The {what} must be a pandas, polars or Arrow table, an xarray dataset or a dict of "
            f"columns, not a {type(data).__name__}. To use a file, read it first."
        )
    return _Narwhals(frame)


class _Pandas:
    """The named levels of the index count as columns."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        columns = list(frame.columns)
        self.levels = [n for n in frame.index.names if n is not None and n not in columns]
        self.names = columns + self.levels

    def take(self, names: list[Any]) -> tuple[list[Any], pd.Index]:
        index = self.frame.index
        found = [index.get_level_values(n) if n in self.levels else self.frame[n] for n in names]
        return [column.array for column in found], index


class _Xarray:
    """One row for each cell of the variables used, the first dimension varying slowest."""

    def __init__(self, data: Any) -> None:
        if hasattr(data, "to_dataset"):
            data = data.to_dataset(name="value" if data.name is None else data.name)
        self.data = data
        self.names = list(dict.fromkeys([*data.variables, *data.sizes]))

    def take(self, names: list[Any]) -> tuple[list[Any], pd.Index]:
        used = [self.data[name].variable for name in names]
        order = dict.fromkeys(d for v in self.data.data_vars.values() for d in v.dims)
        order.update(dict.fromkeys(self.data.sizes))
        sizes = {d: self.data.sizes[d] for d in order if any(d in v.dims for v in used)}
        columns = [variable.set_dims(sizes).values.ravel() for variable in used]
        return columns, pd.RangeIndex(int(np.prod(list(sizes.values()))))


class _Narwhals:
    """Columns go through NumPy, because polars needs pyarrow to make a pandas frame."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self.names = frame.collect_schema().names()

    def take(self, names: list[Any]) -> tuple[list[Any], pd.Index]:
        frame = self.frame.select(names or self.names[:1]).lazy().collect()
        return [self.convert(frame[name]) for name in names], pd.RangeIndex(len(frame))

    @staticmethod
    def convert(column: Any) -> Any:
        import narwhals as nw

        dtype = column.dtype
        if dtype == nw.Enum:
            return pd.Categorical(column.cast(nw.String).to_numpy(), dtype.categories, ordered=True)
        if dtype == nw.Categorical:
            ordered = column.implementation.is_pyarrow() and nw.is_ordered_categorical(column)
            levels = column.cat.get_categories().to_list() if ordered else None
            return pd.Categorical(column.cast(nw.String).to_numpy(), levels, ordered=ordered)
        if dtype == nw.Datetime and dtype.time_zone:
            utc = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
            return pd.DatetimeIndex(utc, tz="UTC").tz_convert(dtype.time_zone).array
        if dtype == nw.Decimal:
            column = column.cast(nw.Float64)
        if dtype.is_nested():
            raise InputError(f"Column {column.name!r} holds {dtype}, not one value for each row.")
        return column.to_numpy()
