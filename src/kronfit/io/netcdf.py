"""One variable of a NetCDF file, with its dimensions and coordinates."""

from pathlib import Path
from typing import Any

from kronfit.errors import MissingExtraError
from kronfit.io.files import choose_array, reading
from kronfit.limits import require_memory


def read_netcdf(file: Path, variable: str | None) -> Any:
    try:
        import h5netcdf  # noqa: F401
        import xarray
    except ImportError:
        raise MissingExtraError.naming("netcdf", "Reading NetCDF") from None
    with reading(file, "NetCDF"):
        with file.open("rb") as stream:
            engine = "scipy" if stream.read(3) == b"CDF" else "h5netcdf"
        with xarray.open_dataset(file, engine=engine, decode_coords="all") as dataset:
            arrays = {str(k): a for k, a in dataset.data_vars.items() if a.dtype.kind in "biuf"}
            stacks = [name for name, array in arrays.items() if array.ndim > 2]
            names = stacks if variable is None and stacks else list(arrays)
            array = arrays[choose_array(file, names, variable)]
            require_memory(3 * array.nbytes, f"Reading {file}", "Save it as NPY, which is mapped.")
            return array.load()
