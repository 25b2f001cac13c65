import sys

import numpy as np
import pytest
import xarray as xr

from kronfit.errors import InputError, MissingExtraError
from kronfit.io.arrays import read_array

Y = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_netcdf_keeps_labels_and_missing_values(tmp_path, engine):
    array = xr.DataArray(Y, dims=["year", "site", "month"], coords={"year": [2001, 2002]})
    array = array.where(array != 5).rename("rain")
    dataset = xr.Dataset({"rain": array, "height": ("site", [1.0, 2, 3])})
    dataset.to_netcdf(tmp_path / "y.nc", engine=engine, encoding={"rain": {"_FillValue": -9.0}})
    xr.testing.assert_identical(read_array(tmp_path / "y.nc"), array)


def test_netcdf_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "y.nc").write_bytes(b"CDF")
    with pytest.raises(InputError, match="NetCDF"):
        read_array(tmp_path / "y.nc")
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(MissingExtraError, match=r"\[netcdf\]"):
        read_array(tmp_path / "y.nc")
