import datetime as dt
import gzip
import re
import warnings

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kronfit.errors import InputError, KronfitError, TooLargeError
from kronfit.io.files import FileNote
from kronfit.io.tables import read_table
from kronfit.spacetime.formula.build import build_design
from kronfit.text import command_line

pytestmark = pytest.mark.filterwarnings("ignore::kronfit.io.files.FileNote")

CLEAN = """\
area,name,day,cases,rate,big
01001,North East,2020-01-15,3,2.5,12345.5
01003,Sud,2020-02-03,,0.75,1234.25
02001,Ouést,2020-03-04,10,-1.125,999.5
02001,Sud,2020-03-24,7,4,1
"""
TRUTH = pd.DataFrame(
    {
        "area": ["01001", "01003", "02001", "02001"],
        "name": ["North East", "Sud", "Ouést", "Sud"],
        "day": pd.to_datetime(["2020-01-15", "2020-02-03", "2020-03-04", "2020-03-24"]).as_unit(
            "us"
        ),
        "cases": [3, np.nan, 10, 7],
        "rate": [2.5, 0.75, -1.125, 4],
        "big": [12345.5, 1234.25, 999.5, 1],
    }
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def with_dates(layout):
    text = CLEAN
    for day in TRUTH["day"]:
        text = text.replace(f"{day:%Y-%m-%d}", f'"{day.strftime(layout)}"')
    return text


FORMS = {
    "clean": CLEAN,
    "mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("12345", "12.345").replace("1234,", "1.234,"),
    "thousands gaps": EUROPEAN.replace("12345", "12\u00a0345"),
    "thousands commas": CLEAN.replace("12345.5", '"12,345.5"'),
    "separator line": "sep=;\n" + EUROPEAN,
    "title": "Cases by area, 2020\n\n" + CLEAN,
    "padded title": "Cases by area;;;;;\n;;;;;\nExported;2020-05-01;;;;\n" + EUROPEAN,
    "group names": "where,,when,counts,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n01003", "\n\n  \n,,,,,\n01003") + "\n\n",
    "rule": CLEAN.replace("big\n", "big\n-,-,---,-,-,-\n"),
    "spaces": CLEAN.replace(",", " , ").replace("North East", "North\u00a0 East"),
    "space before a quote": CLEAN.replace(",North East", ', "North East"'),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "label case": CLEAN.replace("02001,Sud", "02001,sud"),
    "label with a full stop": CLEAN.replace("02001,Sud", "02001,Sud."),
    "zeros kept from a spreadsheet": re.sub(r"(?m)^(0\d+)", r'="\1"', CLEAN),
    "split accents": CLEAN.replace("é", "e\u0301"),
    "typographic minus": CLEAN.replace("-1.125", "\u22121.125"),
    "footnote": CLEAN + "\nSource: a registry\n",
    "totals": CLEAN + "Total,,,20,6.125,14580.25\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    **{f"missing {na}": CLEAN.replace(",,", f",{na},") for na in ("NA", "n/a", "-", "NULL", ".")},
    **{
        f"dates {layout}": with_dates(layout)
        for layout in (
            *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%Y/%m/%d", "%Y%m%d"),
            *("%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%d%b%Y", "%m/%d/%Y %I:%M %p"),
        )
    },
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="data.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table(tmp_path / name, **options)

    return read


def assert_true(frame):
    pd.testing.assert_frame_equal(frame.reset_index(drop=True), TRUTH, check_exact=True)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(read, form):
    assert_true(read(FORMS[form]))
    assert_true(read(FORMS[form], columns=list(TRUTH)))


@pytest.mark.parametrize("odd", ["", "\n", "  \n", '"x\ny",1\n', 'x, "1"\n'])
def test_long_files_have_the_same_rows_and_lines_as_short_ones(read, odd):
    half = "".join(f'"a,{i}",{i}\n' for i in range(300))
    text = f"A title\n\nname,x\n{half}{odd}{half}Source: a registry\n"
    frame = read(text).query("name.str.startswith('a')")
    assert frame["x"].tolist() == [*range(300)] * 2
    lines = text.split("\n")
    assert [lines[k - 1] for k in frame.index] == half.splitlines() * 2
    with pytest.raises(InputError, match=r"Line 304 .* 3 fields"):
        read(f"A title\n\nname,x\n{half}1,2,3\n{half}")


@pytest.mark.parametrize("gap", [",", ";", "\t"])
@pytest.mark.parametrize("usual", [["7", "-12"], ["1.5", "2.1"], ["1.234"], ["0.25", "1e-07"]])
@pytest.mark.parametrize(
    "odd",
    [
        *("", "NA", "-", "-999", "-999.0", "007", "1.10", "35E4", "987", "x", "1e999", "+3"),
        *('"1,234"', '"1,[2"', "9007199254740993", "2020-01-01", "true", "null"),
    ],
)
def test_one_odd_value_has_the_same_effect_in_a_long_column(read, gap, usual, odd):
    def outcome(repeats):
        cells = [usual[0], odd, *usual * repeats]
        text = f"k{gap}x\n" + "".join(f"a{gap}{cell}\n" for cell in cells)
        try:
            na = ["-999"] if "-999" in odd else None
            column = read(text, columns=["x"], na=na, delimiter=gap)["x"]
        except InputError as error:
            return str(error)
        return column.dtype, repr(column[:4].tolist())

    assert outcome(1001) == outcome(3)


def test_long_columns_of_dates_in_digits(read):
    frame = read("day,date\n" + "20200131,43831\n20200201,43862\n20200202,43891\n" * 400)
    assert frame.iloc[1].tolist() == [pd.Timestamp("2020-02-01")] * 2


def test_a_number_for_missing_is_missing_however_it_is_stored(read, tmp_path):
    pd.DataFrame({"x": [-999.0, 1.5], "n": [2, -999]}).to_parquet(tmp_path / "a.parquet")
    stored = read_table(tmp_path / "a.parquet", na=["-999"])
    for frame in (stored, read("x,n\n-999.00,2\n1.5,-999\n", na=[-999])):
        assert frame.fillna(0).to_numpy().tolist() == [[0, 2], [1.5, 0]]


def test_columns_are_found_in_any_case(read):
    assert_true(read(CLEAN.replace("area,name", "AREA ,Name"), columns=list(TRUTH)))
    with pytest.raises(InputError, match="Did you mean 'cases'"):
        read(CLEAN, columns=["casse"])


def test_index_holds_the_lines_of_the_file(read):
    frame = read('Title\n\na,b\n1,"two\nlines"\n\n2,x\n')
    assert (frame.index.name, frame.index.tolist()) == ("line", [4, 7])
    assert read("a,b\n1,2\n\n3,4\n").index.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,x\n1,1\n2,oops\n3,2\n", r"'x', 'oops' on line 3 .* not a number"),
        ("a,x\n1,1\n2,#DIV/0!\n3,2\n", "line 3"),
        ("a,x\n1,5%\n2,7%\n", "'5%' on line 2"),
        ("a,x\n,kg\n1,1\n2,2\n", "units"),
        ('a,x\n1,"1,234"\n2,"5,678"\n', "'x'.*ambiguous.*--decimal"),
        ("a;x\n1;1.234\n2;987\n", "'x'.*ambiguous.*--decimal"),
        ("a\tx\n1\t1.234\n2\t987\n", "ambiguous"),
        ('a,x\n"1,5",1.234\n"2,5",2.345\n', "ambiguous"),
        ("a;x\n1;1.5\n2;2,5\n3;3,5\n", "'1.5' on line 2"),
        ("a,x\n1,03/04/2020\n2,05/04/2020\n", "'x'.*--dates dmy.*03 April.*--dates mdy.*04 March"),
        ("a,x\n1,20/01/15\n2,20/01/16\n", "--dates ymd"),
        ("a,x\n1,13/04/2020\n2,14/04/2020\n3,04/15/2020\n", "line 4.*not a date"),
        ("a,x\n1,2020-02-28\n2,2020-02-30\n", "line 3.*not a date"),
        ("a,x\n1,Jan-24\n2,Feb-24\n", "%b-%y"),
        ("a,x\n1,AA\n2,Aa\n3,Aa\n4,AA\n", "--case keep"),
        ("a,x\n1,true\n2,false\n3,maybe\n", "line 4"),
    ],
)
@command_line()
def test_a_mess_stops_only_those_who_need_the_column(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, columns=["x"])
    assert read(text, columns=["a"])["a"].dtype.kind in "if"
    with pytest.warns(FileNote, match="left as text"):
        frame = read(text)
    assert not frame.attrs
    if "case" not in message:
        with pytest.raises(InputError, match="'x'"):
            build_design("a ~ x", frame.assign(a=1.0))
    assert isinstance(frame["x"].iloc[0], str)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('x\n"1,234"\n5\n', {"decimal": ","}, [1.234, 5]),
        ('x\n"1,234"\n5\n', {"decimal": "."}, [1234, 5]),
        ('x,y\n"1,234",0.5\n5,1\n', {}, [1234, 5]),
        ("x;y\n1.234;0,5\n5;1\n", {}, [1234, 5]),
        ("x;y\n1.234;0.5\n5;1\n", {}, [1.234, 5]),
        ("x,y\n1.234,1\n5,1\n", {}, [1.234, 5]),
        ("x\n03/04/2020\n", {"dates": "dmy"}, [pd.Timestamp("2020-04-03")]),
        ("x\n03/04/2020\n", {"dates": "mdy"}, [pd.Timestamp("2020-03-04")]),
        ("x\nJan-24\n", {"dates": "%b-%y"}, [pd.Timestamp("2024-01-01")]),
        ("x\n31/12/61\n31/12/70\n", {}, [pd.Timestamp("1961-12-31"), pd.Timestamp("1970-12-31")]),
        ("x\n2020-01\n2020-02\n", {}, [pd.Timestamp("2020-01-01"), pd.Timestamp("2020-02-01")]),
        (
            "x\n2020-01-01T01:00+01:00\n2020-01-01T00:00Z\n",
            {},
            [pd.Timestamp("2020", tz="UTC")] * 2,
        ),
        ("x\n2007-08\n2008-09\n", {}, ["2007-08", "2008-09"]),
        ("x\n2007-2008\n0-4\n", {}, ["2007-2008", "0-4"]),
        ("x\nMarion 12\n", {}, ["Marion 12"]),
        ("x\nNone\nLow\n-\n", {}, ["None", "Low", "-"]),
        ("x\nNA\nZA\n", {"na": []}, ["NA", "ZA"]),
        ("x\nAA\nAa\n", {"case": "keep"}, ["AA", "Aa"]),
        ("x\n21\n2A\n22\n", {"labels": ["x"]}, ["21", "2A", "22"]),
        ("x\n1.1\n1.10\n", {"labels": ["x"]}, ["1.1", "1.10"]),
        ("x\n1e3\n12\n", {"labels": ["x"]}, ["1e3", "12"]),
        ("x\n10\n9\n", {"labels": ["x"]}, [10, 9]),
        ("x\n12345678901234567890\n", {}, ["12345678901234567890"]),
        ("x\n0.1234567890123456789\n1e300\n", {}, [0.1234567890123456789, 1e300]),
        ("x\nTRUE\nfalse\n", {}, [True, False]),
        ('"x" "y"\n"1" 5 6\n"2" 7 8\n"3" 9 1\n', {"delimiter": " "}, [5, 7, 9]),
        ("x  y\n1  2\n3  4\n", {}, [1, 3]),
        (",x\n0,5\n1,6\n", {}, [5, 6]),
        ("x,y\nx,y\n1,2\n", {"header": 2}, [1]),
    ],
)
def test_values(read, text, options, expected):
    assert read(text, columns=["x"], **options)["x"].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("\n \n", "no data"),
        ("a,b\n", "no rows"),
        ("\u200b\na\n", "is blank"),
        ("1,2\n3,4\n", "names the columns"),
        ("a,b,c\n1,2,3\n4,5\n", "Line 3 .* 2 fields"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "Line 3 .* 3 fields"),
        ('a,b\n1,2\n3,"x\n4,y\n5,z\n', "line 3 .* quotation"),
        ("a,b\n1,1\n".encode("utf-16-le"), "utf-16"),
        ("a,b\né,1\n".encode("cp1252"), "--encoding cp1252"),
    ],
)
@command_line()
def test_broken_files_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_serial_numbers_of_monthly_dates(read):
    frame = read("date,people,date2\n43831,43831,43831\n43862,43862,43832\n43891,43891,43833\n")
    assert frame["date"].tolist() == list(pd.date_range("2020-01-01", periods=3, freq="MS"))
    assert frame.dtypes.iloc[1:].tolist() == ["int64", "int64"]


def test_a_very_long_field(read):
    assert read(f'x,shape\n1,"{"0 1," * 100_000}"\n2,a\n', columns=["x"])["x"].tolist() == [1, 2]


def test_dates_that_a_spreadsheet_may_have_swapped(tmp_path):
    workbook(tmp_path / "a.xlsx", {"S": [["day"], [dt.date(2020, 12, 1)], ["13/01/2020"]]})
    with pytest.raises(InputError, match="swapped"):
        read_table(tmp_path / "a.xlsx", columns=["day"])


def test_repeated_names_are_never_chosen_between(read):
    assert list(read("a,x,x\n1,2,3\n")) == ["a", "x (2)", "x (3)"]
    with pytest.raises(InputError, match="2 columns 'x'"):
        read("a,x,x\n1,2,3\n", columns=["x"])


def test_encodings_and_gzip(read):
    assert_true(read(CLEAN.encode("utf-16"), encoding="utf-16"))
    assert_true(read(gzip.compress(CLEAN.encode()), "data.csv.gz"))
    with pytest.raises(InputError, match="unknown encoding"):
        read(CLEAN, encoding="nonsense")


def test_only_local_files_within_the_limits(read, tmp_path):
    for path in ("https://example.invalid/a.csv", tmp_path, tmp_path / "absent.csv", None):
        with pytest.raises(InputError):
            read_table(path)
    with pytest.raises(TooLargeError, match="20,000 columns"):
        read("a," * 30_000 + "\n" + "1," * 30_000)
    with (tmp_path / "huge.csv").open("wb") as stream:
        stream.truncate(2_100_000_000)
    with pytest.raises(TooLargeError, match="2 GB"):
        read_table(tmp_path / "huge.csv")


def test_parquet(tmp_path, read):
    TRUTH.set_index("area").to_parquet(tmp_path / "a.parquet")
    assert_true(read_table(tmp_path / "a.parquet", columns=list(TRUTH)))
    grade = pd.Categorical(["low", "high"], ["low", "high"], ordered=True)
    pd.DataFrame({"grade": grade, "day": [dt.date(2020, 1, 2)] * 2, "code": ["1", "2"]}).to_parquet(
        tmp_path / "b.pq"
    )
    frame = read_table(tmp_path / "b.pq")
    assert frame["code"].tolist() == ["1", "2"]
    assert frame["grade"].dtype == grade.dtype
    assert frame["day"].tolist() == [pd.Timestamp("2020-01-02")] * 2
    with pytest.raises(InputError, match="Parquet"):
        read(CLEAN, "c.parquet")


def workbook(path, sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_excel(tmp_path):
    path = tmp_path / "a.xlsx"
    rows = [list(TRUTH), *TRUTH.astype(object).where(TRUTH.notna(), "NA").to_numpy().tolist()]
    workbook(path, {"About": [["Read me"], ["Please"]], "Data": [[], ["A title"], [], *rows]})
    frame = read_table(path, columns=list(TRUTH))
    assert_true(frame)
    assert frame.index.tolist() == [5, 6, 7, 8]
    assert_true(read_table(path, sheet="data"))
    with pytest.raises(InputError, match="several sheets"):
        read_table(path)


def test_excel_errors_merged_labels_and_far_cells(tmp_path):
    path = tmp_path / "a.xlsx"
    book = workbook(path, {"S": [["g", "x", "y"], ["a", 1.234, 1], [None, 987, "#DIV/0!"]]})
    book["S"].merge_cells("A2:A3")
    book.save(path)
    assert read_table(path)[["g", "x"]].to_numpy().tolist() == [["a", 1.234], ["a", 987]]
    with pytest.raises(InputError, match=r"'#DIV/0!' on line 3"):
        read_table(path, columns=["y"])
    book["S"]["XFD1048576"] = 1
    book.save(path)
    with pytest.raises(TooLargeError, match="stray cells"):
        read_table(path)


@pytest.mark.parametrize("prefix", ["", "X", "income_"])
def test_wide(read, prefix):
    text = f"Incomes\nstate,lon,{prefix}1929,{prefix}1931,Total\n"
    text += "01,-86.5,323,,323\n02,-111,600,429,1029\n"
    frame = read(text, wide=("year", "income"), columns=["state", "year", "income"])
    assert frame.index.tolist() == [3, 4, 3, 4]
    assert frame.fillna(-1).to_dict("list") == {
        "state": ["01", "02", "01", "02"],
        "year": [1929, 1929, 1931, 1931],
        "income": [323, 600, -1, 429],
    }
    with pytest.raises(InputError, match=rf"'x' on line 4 .* under {prefix}1931"):
        read(text.replace("429", "x"), wide=("year", "income"), columns=["income"])


def test_wide_with_a_column_for_each_site(read):
    frame = read("day,BEL,BIR\n1,5,6\n2,7,8\n", wide=("site", "knots"), ids=["day"])
    assert frame.to_numpy().tolist() == [[1, "BEL", 5], [2, "BEL", 7], [1, "BIR", 6], [2, "BIR", 8]]


PIECES = [
    *',;\t"\n\n\n .-/01a',
    "NA",
    "2020",
    "13",
    "1,234",
    "Jan",
    "Total",
    "1e999",
    "\0",
    "é",
    "٣",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=30), st.sampled_from([None, ("t", "v")]))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces, wide):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_text("".join(pieces), encoding="utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FileNote)
        try:
            frame = read_table(path, wide=wide)
        except KronfitError:
            return
    assert len(frame) > 0


def test_real_files_equal_what_pandas_reads(shared):
    for path in sorted((shared / "data/spacetime").glob("*.csv")):
        expected = pd.read_csv(path)
        frame = read_table(path).reset_index(drop=True)
        if "date" in expected:
            expected["date"] = pd.to_datetime(expected["date"])
        pd.testing.assert_frame_equal(frame, expected, check_dtype=False, rtol=1e-13)
