import os

import numpy as np
import openpyxl
import pandas as pd
import pytest

from kronfit.errors import InputError
from kronfit.io.output import atomic, check_output, write_table
from kronfit.io.tables import read_table

TABLE = pd.DataFrame(
    {
        "=site": ["=1+1", "007", "@a"],
        "day": pd.to_datetime(["2020-01-01", None, "2020-01-03"]).as_unit("us"),
        "estimate": [-1.5, np.nan, np.inf],
        "seen": [True, False, True],
    }
)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_what_is_written_reads_back(tmp_path, suffix):
    write_table(TABLE, tmp_path / f"out{suffix}")
    frame = read_table(tmp_path / f"out{suffix}").reset_index(drop=True)
    pd.testing.assert_frame_equal(frame.set_axis(TABLE.columns, axis=1), TABLE)
    assert len(os.listdir(tmp_path)) == 1


def test_labels_stay_text_in_spreadsheets(tmp_path):
    write_table(TABLE, tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(c.value, c.data_type) for c in cells] == [(s, "s") for s in ("=site", *TABLE["=site"])]
    write_table(TABLE, tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[:2] == ["'=site,day,estimate,seen", "'=1+1,2020-01-01,-1.5,True"]


@pytest.mark.parametrize("rows", [0, 50_001])
def test_numbers_are_written_exactly_under_one_header(tmp_path, rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=rows) * 10.0 ** rng.integers(-30, 9, rows), "k": 1})
    write_table(frame.set_axis([0] * rows), tmp_path / "out.csv")
    head, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert (head, [float(line[:-2]) for line in lines]) == ("x,k", frame["x"].tolist())
    if rows:
        assert read_table(tmp_path / "out.csv")["x"].tolist() == frame["x"].tolist()


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["out.csv"])


def test_inputs_are_safe_under_any_name(tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("a\n1\n")
    (tmp_path / "soft.csv").symlink_to(data)
    (tmp_path / "hard.csv").hardlink_to(data)
    for name in ("data.csv", "soft.csv", "hard.csv"):
        with pytest.raises(InputError, match="one of the inputs"):
            check_output(tmp_path / name, [data])


@pytest.mark.parametrize("name", ["absent/out.csv", "out.doc", "."])
def test_bad_places_are_refused(tmp_path, name):
    with pytest.raises(InputError):
        write_table(TABLE, tmp_path / name)
