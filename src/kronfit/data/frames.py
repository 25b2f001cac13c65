"""The user's data, of whichever library, as a pandas frame of the columns that a model needs."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from kronfit.data.labels import plain_column
from kronfit.data.readings import FileData, FileRows
from kronfit.errors import InputError
from kronfit.text import listed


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
    plain = dict(zip(found, map(_plain, columns), strict=True))
    return pd.DataFrame(plain, index=index, copy=True)


def _plain(column: Any) -> Any:
    plain = plain_column(column)
    return plain.array if isinstance(plain, pd.Series) else plain


def column_names(data: Any, what: str = "data") -> list[str]:
    return [str(name) for name in _source(data, what).names]


def _source(data: Any, what: str) -> "_Pandas | _Xarray | _Narwhals":
    if isinstance(data, pd.DataFrame | FileData):
        return _Pandas(data.frame if isinstance(data, FileData) else data)
    if type(data).__module__.startswith("xarray."):
        return _Xarray(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    if isinstance(data, Mapping):
        try:
            columns = {k: v if isinstance(v, pd.Series) else _plain(v) for k, v in data.items()}
            return _Pandas(pd.DataFrame(columns))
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
        levels = [n for n in frame.index.names if not (n is None or isinstance(n, FileRows))]
        self.levels = [n for n in levels if n not in columns]
        self.names = columns + self.levels

    def take(self, names: list[Any]) -> tuple[list[Any], pd.Index]:
        index = self.frame.index
        found = [index.get_level_values(n) if n in self.levels else self.frame[n] for n in names]
        return [c.to_numpy() if isinstance(c.dtype, np.dtype) else c.array for c in found], index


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
        if dtype == nw.Boolean and column.null_count():
            return pd.array(column.to_list(), dtype="boolean")
        if dtype == nw.Decimal:
            column = column.cast(nw.Float64)
        if dtype.is_nested():
            raise InputError(f"Column {column.name!r} holds {dtype}, not one value for each row.")
        return column.to_numpy()
