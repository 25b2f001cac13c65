import datetime as dt
import io
import json
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from kronfit.errors import InputError, KronfitError, TooLargeError
from kronfit.io import archive

DAYS = pd.to_datetime(["2020-03-28 12:00", None, "2020-03-30 12:00"])
FRAME = pd.DataFrame(
    {
        "float": [0.1, np.nan, -np.inf],
        "small": np.array([1, 2, 3], dtype=np.uint8),
        "bool": [True, False, True],
        "text": ["01", None, "é"],
        "string": pd.array(["a", None, ""], dtype="string"),
        "objects": np.array([1, True, "1"], dtype=object),
        "plain dates": [dt.date(2020, 1, 1), None, dt.date(1500, 1, 1)],
        "decimals": [Decimal("1.10"), Decimal(2), pd.NA],
        "ordered": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
        "cut": pd.cut([1, 5, 9], [0, 4, 10]),
        "naive": DAYS.as_unit("s"),
        "zoned": DAYS.tz_localize("Europe/Paris"),
        "utc": DAYS.tz_localize("UTC"),
        "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=5.5))),
        "months": DAYS.to_period("M"),
        "weeks": DAYS.to_period("W-WED"),
        "lags": DAYS - DAYS[0],
        "counts": pd.array([2**60, None, 1], dtype="Int64"),
        "flags": pd.array([True, None, False], dtype="boolean"),
    },
    index=pd.Index([7, 7, 9], name="line"),
)


def round_trip(state, folder):
    archive.write_state("glmm", state, folder / "fit")
    return archive.read_state(folder / "fit")[1]


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.iloc[:0],
        FRAME[[]].reset_index(drop=True),
        FRAME.set_index(["zoned", "text"]),
        pd.DataFrame(np.eye(2), index=["a", "b"], columns=[3, 3]),
        pd.DataFrame({"text": pd.Series(["a", "b"], dtype=object)}),
    ],
)
def test_frames_come_back_exactly(tmp_path, frame):
    pd.testing.assert_frame_equal(round_trip(frame, tmp_path), frame, check_exact=True)


def test_nested_values_come_back_exactly(tmp_path):
    state = {
        "plain": [None, True, 2**70, 0.1, -0.0, "\ud800", (1, (2,)), float("inf"), float("nan")],
        "keys": {1: "a", ("x", 2): {"$": "array"}},
        "times": [DAYS[0], pd.Period("2020Q1"), dt.datetime(2020, 1, 1), dt.timedelta(2), pd.NaT],
        "arrays": [np.array(["a", "bc"]), np.array(1.5), np.arange(6.0).reshape(2, 3).T],
        "objects": np.array([[1, True], [1.0, "1"]], dtype=object),
        "series": FRAME["ordered"],
    }
    assert repr(round_trip(state, tmp_path)) == repr(state)


def test_arrow_columns_keep_their_values(tmp_path):
    frame = pd.DataFrame({"a": [1.5, None], "b": ["x", None]})
    back = round_trip(frame.convert_dtypes(dtype_backend="pyarrow"), tmp_path)
    pd.testing.assert_frame_equal(back, frame)


def test_other_objects_are_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(InputError, match="cannot be saved"):
        round_trip({"f": print}, tmp_path)
    with pytest.raises(InputError, match="Only results"):
        archive.save({}, tmp_path / "fit")
    assert not list(tmp_path.iterdir())


def test_a_file_with_any_byte_changed_is_refused_or_unaffected(tmp_path):
    state = {"a": np.arange(5.0), "b": "text"}
    round_trip(state, tmp_path)
    good = (tmp_path / "fit").read_bytes()
    for k in range(len(good)):
        for bad in (good[:k] + bytes([good[k] ^ 0x11]) + good[k + 1 :], good[:k]):
            (tmp_path / "bad").write_bytes(bad)
            try:
                back = archive.read_state(tmp_path / "bad")[1]
            except KronfitError:
                continue
            assert repr(back) == repr(state)


def crafted(path, state, array=b"", **fields):
    manifest = {"format": "kronfit", "version": 1, "kind": "mle", "written_by": "9", **fields}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("fit.json", json.dumps(manifest)[:-1] + f', "state": {state}}}')
        file.writestr("arrays/0.npy", array)
    return path


def test_hostile_files_are_refused(tmp_path, monkeypatch):
    path, array = tmp_path / "fit", '{"$": "array", "file": 0}'
    pickled, huge = io.BytesIO(), io.BytesIO()
    np.save(pickled, np.array([print], dtype=object))
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(huge, header)
    for message, arguments, fields in [
        ("type object", (array, pickled.getvalue()), {}),
        ("size that it states", (array, huge.getvalue()), {}),
        ("40 deep", ("[" * 50 + "]" * 50,), {}),
        ("cannot be read", ("[" * 100_000 + "]" * 100_000,), {}),
        ("cannot be read", ('{"$": "os.system"}',), {}),
        ("rows at most", ('{"$": "range", "bounds": [0, 1000000000000, 1], "name": null}',), {}),
        ("Install kronfit '9'", ("1",), {"version": archive.VERSION + 1}),
        ("kind 'os.system'", ("1",), {"kind": "os.system"}),
    ]:
        with pytest.raises(InputError, match=message):
            archive.read_state(crafted(path, *arguments, **fields))
    monkeypatch.setattr(archive, "MAX_BYTES", 1000)
    with pytest.raises(TooLargeError):
        archive.read_state(crafted(path, array, bytes(2000)))
