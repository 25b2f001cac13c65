"""Nested state as plain JSON plus a list of arrays, and back, exactly.

Whatever JSON cannot hold is an object with a "$" key that names its type. Decoding builds only
the types listed here, so no file can make it import or call anything else.
"""

import math
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError, MissingExtraError, TooLargeError
from kronfit.io.files import MAX_CELLS

MAX_DEPTH = 40
PLAIN_KINDS = "biufcmMU"
_MASKED = {
    "b": pd.arrays.BooleanArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
    "f": pd.arrays.FloatingArray,
}


def encode(state: Any) -> tuple[Any, list[Array]]:
    arrays: list[Array] = []

    def visit(value: Any, depth: int) -> Any:
        _check_depth(depth)
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, list):
            return [visit(item, depth + 1) for item in value]
        if isinstance(value, np.ndarray) and value.dtype.kind in PLAIN_KINDS:
            arrays.append(value)
            return {"$": "array", "file": len(arrays) - 1}
        if isinstance(value, Mapping) and all(isinstance(k, str) and k != "$" for k in value):
            return {key: visit(item, depth + 1) for key, item in value.items()}
        tag, parts = _take_apart(value)
        return {"$": tag, **{key: visit(part, depth + 1) for key, part in parts.items()}}

    return visit(state, 0), arrays


def decode(tree: Any, array: Callable[[int], Array]) -> Any:
    """`array(k)` reads the k-th array. A malformed tree raises some `Exception`."""

    def visit(node: Any, depth: int) -> Any:
        _check_depth(depth)
        if isinstance(node, list):
            return [visit(item, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        parts = {key: visit(item, depth + 1) for key, item in node.items() if key != "$"}
        if "$" not in node:
            return parts
        return array(parts["file"]) if node["$"] == "array" else _BUILDERS[node["$"]](**parts)

    return visit(tree, 0)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise TooLargeError(f"A saved fit may nest its values {MAX_DEPTH} deep at most.")


def _take_apart(value: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(value, tuple):
        return "tuple", {"items": list(value)}
    if isinstance(value, Mapping):
        return "dict", {"keys": list(value), "values": list(value.values())}
    if isinstance(value, pd.DataFrame):
        columns = [_values(column) for _, column in value.items()]
        return "frame", {"names": value.columns, "index": value.index, "columns": columns}
    if isinstance(value, pd.Series):
        return "series", {"name": value.name, "index": value.index, "values": _values(value)}
    if isinstance(value, pd.MultiIndex):
        return "multiindex", {"levels": [value.get_level_values(k) for k in range(value.nlevels)]}
    if isinstance(value, pd.RangeIndex):
        return "range", {"bounds": [value.start, value.stop, value.step], "name": value.name}
    if isinstance(value, pd.Index):
        return "index", {"name": value.name, "values": _values(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return "objects", _objects(value)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return _column(value)
    return _scalar(value)


def _values(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _objects(values: Array) -> dict[str, Any]:
    """Each distinct object once. 1, 1.0 and True are equal, so the type is part of the key."""
    seen: dict[Any, int] = {}
    try:
        codes = [seen.setdefault((type(item), item), len(seen)) for item in values.ravel().tolist()]
    except TypeError as error:
        raise InputError(f"A column that holds lists cannot be saved ({error}).") from error
    return {"items": [item for _, item in seen], "codes": _small(codes).reshape(values.shape)}


def _small(codes: Any) -> Array:
    codes = np.asarray(codes, dtype=np.int64)
    return codes.astype(np.min_scalar_type(-1 - int(codes.max(initial=0))))


def _column(values: Any) -> tuple[str, dict[str, Any]]:
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        parts = {"codes": values.codes, "categories": dtype.categories, "ordered": dtype.ordered}
        return "categorical", parts
    if isinstance(dtype, pd.StringDtype):
        codes, items = pd.factorize(values)
        return "text", {
            "items": list(items),
            "codes": _small(codes),
            "nan": dtype.na_value is not pd.NA,
        }
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", {"utc": values.tz_convert(None).to_numpy(), "zone": _zone_name(dtype.tz)}
    if isinstance(dtype, pd.PeriodDtype):
        return "periods", {"ordinals": values.asi8, "freq": values.freqstr}
    if isinstance(dtype, pd.IntervalDtype):
        return "intervals", {"left": values.left, "right": values.right, "closed": values.closed}
    if type(values) in _MASKED.values():
        known = values.to_numpy(dtype.numpy_dtype, na_value=False if dtype.kind == "b" else 0)
        return "masked", {"values": known, "mask": values.isna()}
    # Arrow-backed and sparse columns come back as the ordinary pandas column with their values.
    return "same", {"values": _values(pd.Series([None if x is pd.NA else x for x in values]))}


def _scalar(value: Any) -> tuple[str, dict[str, Any]]:
    if value is pd.NA or value is pd.NaT:
        return "missing", {"time": value is pd.NaT}
    if isinstance(value, float | Decimal):
        return "float" if isinstance(value, float) else "decimal", {"text": str(value)}
    if isinstance(value, np.generic):
        return "element", {"values": np.array([value])}
    if isinstance(value, pd.Timestamp | pd.Timedelta | pd.Period | pd.Interval):
        return "element", {"values": pd.Index([value])}
    if isinstance(value, datetime | timedelta):
        return "clock", {"value": pd.Index([value])[0]}
    if isinstance(value, date):
        return "date", {"text": value.isoformat()}
    if type(value).__module__.startswith("cftime"):
        fields = [*value.timetuple()[:6], value.microsecond]
        return "calendar", {"fields": fields, "name": value.calendar, "zero": value.has_year_zero}
    raise InputError(
        f"A value of type {type(value).__name__} cannot be saved. Use numbers, text or dates."
    )


def _zone_name(zone: tzinfo) -> str | float:
    """The IANA name, or the offset in seconds of a zone that has just one."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return name
    if (offset := zone.utcoffset(None)) is None:
        raise InputError(
            f"The time zone {zone!r} cannot be saved. Convert the column to a named zone, as "
            'with column.dt.tz_convert("Europe/Paris").'
        )
    return offset.total_seconds()


def _zoned(utc: Array, zone: str | float) -> Any:
    # ZoneInfo takes only IANA names. pandas would also open a file named after "dateutil/".
    clock = ZoneInfo(zone).key if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    return pd.DatetimeIndex(utc).tz_localize("UTC").tz_convert(clock).array


def _frame(names: pd.Index, index: pd.Index, columns: list[Any]) -> pd.DataFrame:
    series = {j: pd.Series(column, dtype=column.dtype) for j, column in enumerate(columns)}
    if any(len(column) != len(index) for column in columns):
        raise ValueError("a table's columns differ in length")
    frame = pd.DataFrame(series, index=pd.RangeIndex(len(index)))
    frame.columns, frame.index = names, index
    return frame


def _range(bounds: list[int], name: Any) -> pd.RangeIndex:
    if len(range(*bounds)) > MAX_CELLS:
        raise TooLargeError(f"A table in a saved fit may have {MAX_CELLS:,} rows at most.")
    return pd.RangeIndex(*bounds, name=name)


def _pick(items: list[Any], codes: Array) -> Array:
    return np.fromiter(items, dtype=object, count=len(items))[codes]


def _text(items: list[str], codes: Array, nan: bool) -> Any:
    distinct = pd.Series([*items, "", None], dtype=None if nan else "string")
    return _values(distinct).take(codes)


def _clock(value: pd.Timestamp | pd.Timedelta) -> datetime | timedelta:
    return value.to_pydatetime() if isinstance(value, pd.Timestamp) else value.to_pytimedelta()


def _model_date(fields: list[int], name: str, zero: bool) -> Any:
    try:
        import cftime
    except ImportError:
        raise MissingExtraError.naming("netcdf", "A date in a model's calendar") from None
    make: Any = cftime.datetime
    return make(*fields, calendar=name, has_year_zero=zero)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda items: tuple(list.copy(items)),
    "dict": lambda keys, values: dict(zip(list.copy(keys), values, strict=True)),
    "frame": _frame,
    "series": lambda name, index, values: pd.Series(values, index, values.dtype, name),
    "multiindex": lambda levels: pd.MultiIndex.from_arrays(levels),
    "range": _range,
    "index": lambda name, values: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    "objects": _pick,
    "categorical": lambda codes, categories, ordered: pd.Categorical.from_codes(
        codes, categories, ordered
    ),
    "text": _text,
    "zoned": _zoned,
    "periods": lambda ordinals, freq: pd.PeriodIndex.from_ordinals(ordinals, freq=freq).array,
    "intervals": lambda left, right, closed: pd.arrays.IntervalArray.from_arrays(
        left, right, closed
    ),
    "masked": lambda values, mask: _MASKED[values.dtype.kind](values, mask),
    "same": lambda values: values,
    "missing": lambda time: pd.NaT if time else pd.NA,
    "float": lambda text: float(text),
    "decimal": lambda text: Decimal(text),
    "element": lambda values: values[0],
    "clock": _clock,
    "calendar": _model_date,
    "date": lambda text: date.fromisoformat(text),
}
