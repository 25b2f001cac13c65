"""Arrays: NPY, NPZ, NetCDF, and one matrix written out as a table."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.io.files import NETCDF, PathLike, choose_array, local_file, reading
from kronfit.io.matrices import read_matrix
from kronfit.io.netcdf import read_netcdf
from kronfit.limits import require_memory

MAPPED_BYTES = 256_000_000


def read_array(path: PathLike, *, variable: str | None = None, **options: Any) -> Any:
    """Read an array of numbers.

    NPY and NPZ give a NumPy array; an NPY file above 256 MB is memory-mapped, not loaded. NetCDF
    gives an `xarray.DataArray`, and needs the extra `netcdf`. `variable` chooses among the arrays
    of an NPZ or NetCDF file.

    Any other file is one matrix, written as a table. With labels above and beside it, it gives a
    DataFrame, and as bare numbers a NumPy array. `options` are `sheet`, `delimiter`, `encoding`,
    `decimal`, `na` and `case`, as for `read_table`.
    """
    file = local_file(path)
    suffix = file.suffix.lower()
    if suffix == ".npy":
        return _numeric(file, _npy(file))
    if suffix == ".npz":
        return _numeric(file, _npz(file, variable))
    if suffix in NETCDF:
        return _numeric(file, read_netcdf(file, variable))
    return read_matrix(file, **options)


def read_labels(path: PathLike) -> Array:
    """An NPY array that may hold text."""
    return _npy(local_file(path))


def _numeric(file: Path, array: Any) -> Any:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{file} holds values of type {array.dtype}, and must hold real numbers.")
    return array


def _npy(file: Path) -> Array:
    # Mapping reads only the header, never unpickles, and fails if the file is too short for it.
    with reading(file, "an NPY array of numbers"):
        mapped = np.lib.format.open_memmap(file, mode="r")
        return mapped if mapped.nbytes > MAPPED_BYTES else np.array(mapped)


def _npz(file: Path, variable: str | None) -> Array:
    with reading(file, "an NPZ archive"), zipfile.ZipFile(file) as archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
        member = members[choose_array(file, list(members), variable)]
        require_memory(member.file_size, f"Reading {file}", "Save it as NPY, which is mapped.")
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
