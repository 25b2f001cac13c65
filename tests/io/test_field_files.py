"""Files as R, INLA, GeoDa, LibreOffice and statistical offices write them."""

import gc
import sys
import warnings
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import kronfit as kf
from kronfit.cli import main
from kronfit.io.files import FileNote
from kronfit.spacetime.formula.build import build_design

pytestmark = pytest.mark.filterwarnings("ignore::kronfit.io.files.FileNote")


@pytest.fixture
def file(tmp_path):
    def file(text, name="a.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return file


def graph(path):
    return {frozenset(row.dropna()) for _, row in kf.read_neighbours(path).iterrows()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.adj", "4\n1 1 2\n2 2 1 3\n3 1 2\n4 0\n"),
        ("a.graph", "# a map\n4 0 1 1\n1 2\n0 2 # the middle\n2 1 1 3 0"),
        ("a.gal", "4\n1 1\n2\n2 2\n1 3\n3 1\n2\n4 0\n\n"),
        ("a.gal", "0 4 map ID\n1 1\n2\n2 2\n1 3\n3 1\n2\n4 0\n\n"),
        ("a.gwt", "0 4 unknown unknown\n1 2 1\n2 1 0.5\n2 3 0.5\n3 2 1\n"),
        ("a.csv", '"","V1","V2","V3","V4"\n"1",0,1,0,0\n"2",1,0,1,0\n"3",0,1,0,0\n"4",0,0,0,0\n'),
        ("a.txt", '"V1" "V2" "V3" "V4"\n"1" 0 1 0 0\n"2" 0.5 0 0.5 0\n"3" 0 1 0 0\n"4" 0 0 0 0\n'),
        ("a.csv", '"V1","V2","V3","V4"\n0,1,0,0\n1,0,1,0\n0,1,0,0\n0,0,0,0\n'),
    ],
)
def test_graphs_that_may_hold_row_numbers_say_so(file, name, text):
    with pytest.warns(FileNote) as notes:
        assert graph(file(text, name)) == {frozenset(pair) for pair in ([1, 2], [2, 3], [4])}
    assert any("row numbers" in str(note.message) for note in notes)


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("a.gal", "0 3 map ID\n3 1\n1\n1 2\n3 2\n2 1\n1\n", [3, 1, 2]),
        ("a.gwt", "0 3 map ID\n07 2A 1\n2A 09 1\n", ["07", "2A", "09"]),
        ("a.csv", '"","a.b","X01","c"\n"a b",0,1,0\n"01",1,0,1\n"c",0,1,0\n', ["a b", "01", "c"]),
        ("a.txt", '"V1" "V2" "V3"\n"3" 0 1 0\n"1" 1 0 1\n"2" 0 1 0\n', [3, 1, 2]),
        ("a.txt", '"from" "to"\n"1" "a" "b"\n"2" "b" "c"\n', ["a", "b", "c"]),
        ("a.csv", "c,b,a,\n0,1,0,a\n1,0,1,b\n0,1,0,c\n", ["a", "b", "c"]),
        ("a.csv", ",a,b,c,remark\na,0,1,0,ok\nb,1,0,1,\nc,0,1,0,\n", ["a", "b", "c"]),
        ("a.csv", "a,b\n5,6.0\n6,7.0\n", [5, 6, 7]),
    ],
)
def test_graphs_with_ids(file, name, text, labels):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert graph(file(text, name)) == {frozenset(labels[:2]), frozenset(labels[1:])}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.adj", "3\n1 1 2\n2 3 1\n", "Line 3"),
        ("a.gwt", "0 3 map ID\n1 2\n", "Line 2"),
        ("a.gwt", "0 2 map ID\n1 2 1\n2 3 1\n", "announces 2"),
        ("a.gal", "0\n", "no pairs"),
    ],
)
def test_damaged_graphs(file, name, text, message):
    with pytest.raises(kf.InputError, match=message):
        graph(file(text, name))


@pytest.mark.parametrize("gap", [" ", "\t", ","])
def test_a_table_from_write_table(file, gap):
    text = '"site"_"n"_"seen"\n"7"_"a b"_1e+05_TRUE\n"2"_"c"_NA_FALSE\n'.replace("_", gap)
    frame = kf.read_table(file(text), columns=["site", "n", "seen"]).fillna(0)
    assert frame.to_numpy().tolist() == [["a b", 1e5, True], ["c", 0, False]]


ROWS = "site,year,n\nNorth East,2020,1\nSouth,2021,2\n"


@pytest.mark.parametrize(
    "footer",
    [
        "Source:,a registry\n",
        "Note,rounded,\n",
        "Source: a registry, 2020\n",
        "\np,not yet final,\n",
    ],
)
def test_footnotes_of_two_cells(file, footer):
    with pytest.warns(FileNote, match="a note"):
        assert kf.read_table(file(ROWS + footer))["n"].tolist() == [1, 2]


def test_a_last_row_of_two_labels_is_data(file):
    assert len(kf.read_table(file("site,gear,remark\nA,net,ok\nNorth East,long line,\n"))) == 2


def test_quoted_commas_and_line_breaks(file):
    frame = kf.read_table(file('site,n,remark\nA,1,ok\nB,2,"torn, reset, hauled\nagain"\nC,3,ok\n'))
    assert frame["n"].to_dict() == {2: 1, 3: 2, 5: 3}
    for text in ('a,b\n1,x\n2,"\n3,"\n', 'a,b\n1,x\n2,"y\n3,z\n4,"w"\n'):
        with pytest.raises(kf.InputError, match=r"line 3 .* quotation"):
            kf.read_table(file(text))


@pytest.mark.parametrize("end", ["", "Grand total,,21\n", "Total,,21\n"])
@pytest.mark.parametrize("word", ["Total", "Subtotal", "Year total"])
def test_subtotals(file, word, end):
    rows = f"a,1,1\nb,1,2\nc,1,3\n{word},1,6\na,2,4\nb,2,5\nc,2,6\n{word},2,15\n"
    path = file("site,year,n\n" + rows + end)
    with pytest.warns(FileNote, match="totals"):
        assert kf.read_table(path)["n"].tolist() == [1, 2, 3, 4, 5, 6]
    assert kf.read_table(path, totals="keep")["n"].tolist()[3] == 6


@pytest.mark.parametrize("mark", [".", ","])
def test_totals_in_two_margins(file, mark):
    cells = pd.DataFrame(np.arange(1, 7).reshape(3, 2) * 400.25, list("abc"), ["F", "M"])
    margins = cells.assign(Total=cells.sum(axis=1))
    margins.loc["Total"] = margins.sum()
    rows = [f"{area};{sex};{n:,}\n" for (area, sex), n in margins.stack().items()]
    text = "".join(rows).translate(str.maketrans(".,", ",." if mark == "," else ".,"))
    with pytest.warns(FileNote, match="Lines 4, 7, 10, 11, 12.* left out"):
        assert kf.read_table(file("area;sex;n\n" + text))["n"].tolist() == cells.stack().tolist()


def test_totals_that_add_up_nothing_are_reported(file):
    path = file("site,n\na,1\nb,NA\nc,3\nTotal,6\na,4\nb,5\nc,6\nTotal,15\n")
    with pytest.warns(FileNote, match="Lines 5, 9 .* read as data"):
        assert len(kf.read_table(path)) == 8


def test_a_label_is_not_a_total_because_its_code_is_the_largest(file):
    kinds = ["None", "Partial", "Total"] * 4
    rows = "".join(f"{kind},{k % 3},{k}\n" for k, kind in enumerate(kinds))
    assert len(kf.read_table(file("knee,code,score\n" + rows))) == 12


def test_total_as_a_true_label(file):
    rows = "".join(f"{kind},{k},{k * k}\n" for k in range(5) for kind in ("Total", "Partial"))
    assert len(kf.read_table(file("knee,week,score\n" + rows))) == 10


def test_wide_tables_with_unnamed_columns(file):
    path = file(",1929,1930,\nAlabama,323,267,\nArizona,600,520,revised\n")
    frame = kf.read_table(path, wide=("year", "income"), columns=["state", "year", "income"])
    assert frame.iloc[3].tolist() == ["Arizona", 1930, 520]
    path = file('"","day","BEL","BIR"\n"1",5,1.5,2.5\n"2",6,3.5,4.5\n')
    frame = kf.read_table(path, wide=("site", "knots"), ids=["day"])
    assert frame["knots"].tolist() == [1.5, 3.5, 2.5, 4.5]
    with pytest.raises(kf.InputError, match="Column 3 has numbers and no name"):
        kf.read_table(file("state,1929,,1931\na,1,2,3\nb,4,5,6\n"), wide=("year", "income"))


def write_ods(path):
    def cell(value, span=1):
        kind = f'"float" o:value="{value}"' if isinstance(value, int) else '"string"'
        head = f'table:number-rows-spanned="{span}" o:value-type={kind}'.replace("o:", "office:")
        return f"<table:table-cell {head}><text:p>{value}</text:p></table:table-cell>"

    covered = '<table:covered-table-cell table:number-columns-repeated="3"/>'
    rows = [
        "".join(map(cell, ["site", "year", "n", "k"])),
        cell("a", 2) + cell(2020, 2) + cell(7, 2) + cell(1),
        covered + cell(2),
        "".join(map(cell, ["b", 2021, 3, 3])),
    ]
    blank = '<table:table-row table:number-rows-repeated="2"><table:table-cell/></table:table-row>'
    body = blank + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )


def write_xlsx(path):
    book = openpyxl.Workbook()
    for row in (["site", "year", "n", "k"], ["a", 2020, 7, 1], [None] * 3 + [2], ["b", 2021, 3, 3]):
        book.active.append(row)
    for column in "ABC":
        book.active.merge_cells(f"{column}2:{column}3")
    book.save(path)


@pytest.mark.parametrize(("name", "write"), [("a.ods", write_ods), ("a.xlsx", write_xlsx)])
def test_a_merged_label_is_in_each_row_and_a_merged_number_in_one(tmp_path, name, write):
    write(path := tmp_path / name)
    with pytest.warns(FileNote, match="'n', a number merged"):
        frame = kf.read_table(path, labels=["year"])
    assert frame.fillna(0).to_numpy().tolist() == [
        ["a", 2020, 7, 1],
        ["a", 2020, 0, 2],
        ["b", 2021, 3, 3],
    ]
    formula = "k ~ ar1(year, rho=0.5, variance=1)"
    assert main(["glmm", str(path), formula, "--save", str(tmp_path / "fit")]) == 0
    assert kf.load(tmp_path / "fit").design.frame["year"].tolist() == [2020, 2020, 2021]


@pytest.mark.parametrize(("name", "column"), [("a.csv", "line"), ("a.parquet", "row")])
def test_line_numbers_are_never_a_column(tmp_path, name, column):
    data = pd.DataFrame({column.title(): [5, 5, 6], "y": [1, 2, 3]})
    kf.write_table(data, tmp_path / name)
    frame = kf.read_table(tmp_path / name)
    assert build_design(f"y ~ iid({column})", frame)[0].frame[column].tolist() == [5, 5, 6]
    with pytest.raises(kf.InputError, match=f"no column '{column}'"):
        build_design(f"y ~ iid({column})", frame[["y"]].query("y > 1"))


def test_text_in_parquet_stays_text(tmp_path):
    pd.DataFrame({"plot": ["1.10", "1.20", "35E4"]}).to_parquet(tmp_path / "a.parquet")
    assert kf.read_table(tmp_path / "a.parquet")["plot"].tolist() == ["1.10", "1.20", "35E4"]


def test_decimals_stored_as_text_in_parquet_are_numbers(tmp_path):
    frame = pd.DataFrame({"x": ["1.5", "4.0"], "plot": ["1.10", "2.3"]})
    frame.to_parquet(tmp_path / "a.parquet")
    assert kf.read_table(tmp_path / "a.parquet").to_numpy().tolist() == [[1.5, "1.10"], [4, "2.3"]]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_fault_leaves_no_noise_from_the_open_file(file):
    with pytest.raises(kf.InputError, match="line 2"):
        kf.read_table(file('a,b\n"x"y,1\n'))
    gc.collect()


def test_labels_that_are_dates_or_decimals_sort_as_such(file):
    path = file("y;day;dose\n1;01/02/2020;10,5\n2;13/01/2020;2,50\n3;13/01/2020;10,5\n")
    frame = kf.read_table(path, labels=["day", "dose"])
    columns = build_design("y ~ day + dose", frame)[0].columns
    assert columns[1:] == ("day[T.01/02/2020]", "dose[T.10,5]")


def test_only_parquet_needs_pyarrow(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(kf.MissingExtraError, match=r"\[parquet\]"):
        kf.read_table(file("PAR1", "a.parquet"))
    with pytest.raises(kf.MissingExtraError, match=r"\[parquet\]"):
        kf.write_table(pd.DataFrame(np.eye(2)), file("", "b.parquet"))
