"""Masked entries as NaN. `np.asarray` drops a mask, and so turns a fill such as -999 into data."""

import sys
from collections import deque
from itertools import chain
from typing import Any

import numpy as np

from kronfit.arrays import Array


def is_dask(values: Any) -> bool:
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(values, module.Array)


def masked_as_nan(values: Any) -> Any:
    """`values` with NaN for each masked entry, at any depth of lists. Tables are left alone."""
    if isinstance(values, list | tuple | deque):
        return values if _is_bare(values) else [masked_as_nan(part) for part in values]
    if hasattr(values, "columns"):
        return values
    if hasattr(values, "dims"):  # xarray, which may wrap a Dask array
        values = getattr(values, "data", values)
    if is_dask(values):
        values = values.compute()
    elif hasattr(values, "__array__"):
        values = np.asanyarray(values)  # a variable of an open NetCDF file gives a masked array
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if values.dtype.kind not in "fiubO" or not np.ma.is_masked(values):
        return values.data
    return np.ma.filled(values.astype(float) if values.dtype.kind in "iub" else values, np.nan)


def _is_bare(parts: Any) -> bool:
    """Whether nested lists hold only plain numbers or arrays. One pass a level keeps it quick."""
    while (kinds := set(map(type, parts))) == {list}:
        parts = list(chain.from_iterable(parts))
    return kinds <= {float, int, np.float64, np.ndarray}


def in_memory(values: Any, dtype: Any = None) -> Array:
    """A NumPy array, with NaN where `values` is masked. An ordinary array is not copied."""
    return np.asarray(values if type(values) is np.ndarray else masked_as_nan(values), dtype)
