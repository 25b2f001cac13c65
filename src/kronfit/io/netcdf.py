"""One variable of a NetCDF file, with its dimensions and coordinates.

The values are the netCDF4 library's, because xarray applies neither valid ranges nor the format's
default fills. xarray finds the coordinates and reads their calendars.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from kronfit.errors import MissingExtraError
from kronfit.io.files import choose_array, reading
from kronfit.limits import require_memory
from kronfit.linalg.masked import in_memory

# These describe the stored numbers, and would mislead about the unpacked ones.
_STORAGE = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_RANGES = ("valid_range", "valid_min", "valid_max")


def read_netcdf(file: Path, variable: str | None) -> Any:
    try:
        import netCDF4
        import xarray
    except ImportError:
        raise MissingExtraError.naming("netcdf", "Reading NetCDF") from None
    with reading(file, "NetCDF"), netCDF4.Dataset(file.resolve()) as source:
        _check_length(file, source)
        dataset = xarray.open_dataset(
            xarray.backends.NetCDF4DataStore(source),
            decode_coords="all",
            mask_and_scale=False,
            decode_times=False,
            decode_timedelta=False,
        )
        arrays = {
            str(name): array
            for name, array in dataset.data_vars.items()
            if array.dtype.kind in "biuf" and not _is_time(array)
        }
        stacks = [name for name, array in arrays.items() if array.ndim > 2]
        names = stacks if variable is None and stacks else list(arrays)
        array = arrays[choose_array(file, names, variable)]
        needed = 3 * array.size * (4 if array.dtype == np.float32 else 8)
        require_memory(needed, f"Reading {file}", "Save it as NPY, which is mapped.")
        coordinates = {
            name: _dated(_unpacked(source[str(name)], stored.variable))
            for name, stored in array.coords.items()
        }
        values = _unpacked(source[str(array.name)], array.variable)
        return xarray.DataArray(values, coordinates, name=array.name, attrs=values.attrs)


def _check_length(file: Path, source: Any) -> None:
    """In the classic formats, the library reads whatever lies past the end of a file as zeros."""
    if source.disk_format == "NETCDF3":
        stored = sum(int(v.size) * v.dtype.itemsize for v in source.variables.values())
        if stored >= file.stat().st_size:
            raise ValueError("it is shorter than its variables")


def _is_time(variable: Any) -> bool:
    return " since " in str(variable.attrs.get("units"))


def _unpacked(source: Any, stored: Any) -> Any:
    if stored.dtype.kind not in "iuf":
        return stored.load()
    source.set_auto_maskandscale(True)  # xarray has switched it off
    values = in_memory(source[...])
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    packed = {"scale_factor", "add_offset"} & {*stored.attrs}
    spent = (*_STORAGE, *(_RANGES if packed else ()))
    return type(stored)(
        stored.dims, values, {k: v for k, v in stored.attrs.items() if k not in spent}
    )


def _dated(numbers: Any) -> Any:
    """Times as dates in their calendar. Those of no fixed length, such as months, stay numbers."""
    import xarray

    if not _is_time(numbers):
        return numbers
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xarray.SerializationWarning)  # on giving cftime dates
        try:
            dates = xarray.decode_cf(xarray.Dataset({"dates": numbers}))["dates"].variable.load()
        except (ValueError, OverflowError):
            return numbers
    # cftime has no missing date, and would give the origin.
    return dates.where(numbers.notnull()) if numbers.isnull().any() else dates
