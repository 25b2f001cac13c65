import sys

import netCDF4
import numpy as np
import pytest
import xarray as xr

import kronfit as kf
from kronfit.errors import InputError, MissingExtraError
from kronfit.io.arrays import read_array

Y = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize("layout", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4"])
def test_netcdf_keeps_labels_and_missing_values(tmp_path, layout):
    array = xr.DataArray(Y, dims=["year", "site", "month"], coords={"year": [2001, 2002]})
    array = array.where(array != 5).rename("rain")
    dataset = xr.Dataset({"rain": array, "height": ("site", [1.0, 2, 3])})
    dataset.to_netcdf(tmp_path / "y.nc", format=layout, encoding={"rain": {"_FillValue": -9.0}})
    xr.testing.assert_identical(read_array(tmp_path / "y.nc"), array)


def write(path, values, dtype, layout="NETCDF4", times=None, **attributes):
    """The numbers go into the file as they are. The last of them is never written."""
    with netCDF4.Dataset(path, "w", format=layout) as file:
        dims = [file.createDimension(n, m) for n, m in (("a", 1), ("b", 1), ("t", len(values) + 1))]
        target = variable = file.createVariable("v", dtype, dims)
        if times is not None:
            target = file.createVariable("t", "f8", ["t"])
            target[:] = times
        target.setncatts(attributes)
        variable.set_auto_maskandscale(False)
        variable[0, 0, :-1] = np.array(values, dtype)
    return path


NAN = np.nan
PACKED = {"scale_factor": 0.5, "add_offset": 100.0}


@pytest.mark.parametrize("layout", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "attributes", "expected"),
    [
        ("f4", {}, [-99, 0, 4, 50]),
        ("i4", {}, [-99, 0, 4, 50]),
        ("f8", {"valid_range": [0.0, 4.0]}, [NAN, 0, 4, NAN]),
        ("f4", {"valid_min": np.float32(0)}, [NAN, 0, 4, 50]),
        ("i2", {"valid_max": np.int16(4)}, [-99, 0, 4, NAN]),
        ("f8", {"missing_value": [-99.0, 50.0]}, [NAN, 0, 4, NAN]),
        ("i2", PACKED, [50.5, 100, 102, 125]),
        ("i2", {**PACKED, "valid_range": np.int16([0, 10])}, [NAN, 100, 102, NAN]),
    ],
)
def test_missing_values_are_the_librarys(tmp_path, layout, dtype, attributes, expected):
    path = write(tmp_path / "v.nc", [-99, 0, 4, 50], dtype, layout, **attributes)
    array = read_array(path)
    np.testing.assert_array_equal(array[0, 0], [*expected, NAN])
    with netCDF4.Dataset(path) as file:
        np.testing.assert_array_equal(array, file["v"][:].astype(float).filled(NAN))
    array.to_netcdf(tmp_path / "again.nc")
    xr.testing.assert_identical(read_array(tmp_path / "again.nc"), array)


def test_coordinates_are_masked_and_unpacked_too(tmp_path):
    coordinates = {
        "age": ("s", [30.0, -1.0], {"valid_min": 0.0}),
        "a": ("a", np.int16([2, 4, 6]), {"scale_factor": 0.5}),
        "b": np.array(["w", "x", "y", "z"]),
        "day": ("s", [59.0, NAN], {"units": "days since 2001-01-01", "calendar": "360_day"}),
        "height": 2.0,
    }
    xr.DataArray(Y, coordinates, list("sab"), "v").to_netcdf(tmp_path / "v.nc")
    array = read_array(tmp_path / "v.nc")
    np.testing.assert_array_equal(array.age, [30, NAN])
    assert array.a.values.tolist() == [1, 2, 3] and array.b.values.tolist() == list("wxyz")
    assert str(array.day.values[0]) == "2001-02-30 00:00:00" and array.day.isnull()[1]
    assert array.height == 2


@pytest.mark.parametrize(
    ("origin", "calendar"),
    [("2000-02-27", name) for name in ("standard", "noleap", "all_leap", "360_day", "julian")]
    + [("1582-10-03", "standard"), ("2500-02-27", "proleptic_gregorian")],
)
def test_times_are_in_their_calendar(tmp_path, origin, calendar):
    how, times = {"units": f"days since {origin}", "calendar": calendar}, np.arange(5)
    array = read_array(write(tmp_path / "v.nc", [1, 2, 3, 4], "f8", times=times, **how))
    assert [*map(str, array.indexes["t"])] == [*map(str, netCDF4.num2date(times, **how))]
    samples = xr.DataArray(np.random.default_rng(0).normal(size=(9, 2, 5)), dims=array.dims)
    fit = kf.mle(samples.assign_coords(t=array.t), structure={"t": "ar1"})
    assert fit.steps[1] == "day" and fit.loglik == kf.mle(samples, structure={"t": "ar1"}).loglik


def test_months_since_a_date_stay_numbers(tmp_path):
    path = write(tmp_path / "v.nc", [1], "f8", times=[0.5, 1.5], units="months since 1960-01-01")
    assert read_array(path).t.values.tolist() == [0.5, 1.5]


@pytest.mark.parametrize("layout", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, layout):
    path = write(tmp_path / "v.nc", np.arange(1000), "f8", layout)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(InputError, match="cut short"):
        read_array(path)


def test_netcdf_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "y.nc").write_bytes(b"CDF")
    with pytest.raises(InputError, match="NetCDF"):
        read_array(tmp_path / "y.nc")
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(MissingExtraError, match=r"\[netcdf\]"):
        read_array(tmp_path / "y.nc")
