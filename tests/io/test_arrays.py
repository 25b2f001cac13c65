import numpy as np
import pandas as pd
import pytest

from kronfit.errors import InputError
from kronfit.io import arrays
from kronfit.io.arrays import read_array
from kronfit.text import command_line

Y = np.arange(24.0).reshape(2, 3, 4)


def test_npy_is_mapped_only_when_large(tmp_path, monkeypatch):
    np.save(tmp_path / "y.npy", Y)
    assert type(read_array(tmp_path / "y.npy")) is np.ndarray
    monkeypatch.setattr(arrays, "MAPPED_BYTES", 100)
    mapped = read_array(tmp_path / "y.npy")
    assert isinstance(mapped, np.memmap) and not mapped.flags.writeable
    np.testing.assert_array_equal(mapped, Y)


@command_line()
def test_npz_asks_which_array(tmp_path):
    np.savez(tmp_path / "y.npz", a=Y, b=-Y)
    with pytest.raises(InputError, match="--variable a"):
        read_array(tmp_path / "y.npz")
    np.testing.assert_array_equal(read_array(tmp_path / "y.npz", variable="b"), -Y)


def test_pickles_text_and_short_files_are_refused(tmp_path):
    path = tmp_path / "y.npy"
    for array in (np.array([print], dtype=object), np.array(["a"]), Y * 1j):
        np.save(path, array)
        with pytest.raises(InputError, match="numbers"):
            read_array(path)
    np.save(path, Y)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="cut short"):
        read_array(path)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("NA,0.5\n2,1\n", None),
        (",0.5\n2,1\n", None),
        ("A title\n\nNA;0,5\n2;1\n", None),
        (",a,b\na,,0.5\nb,2,1\n", ["a", "b"]),
        (",b,a\na,0.5,\nb,1,2\n", ["a", "b"]),
        ("a,b\nNA,0.5\n2,1\n", ["a", "b"]),
        ("Trade\nfrom;01;02\n01;NA;0,5\n02;2;1\n", ["01", "02"]),
        (",7,8\n7,,0.5\n8,2,1\n", [7, 8]),
    ],
)
def test_a_matrix_written_as_a_table(tmp_path, text, labels):
    (tmp_path / "m.csv").write_text(text)
    matrix = read_array(tmp_path / "m.csv")
    np.testing.assert_array_equal(matrix, [[np.nan, 0.5], [2, 1]])
    if labels:
        assert list(matrix.index) == list(matrix.columns) == labels
    else:
        assert not isinstance(matrix, pd.DataFrame)
