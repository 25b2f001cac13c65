import pandas as pd
import pytest

from kronfit.errors import InputError
from kronfit.io.neighbours import read_neighbours

pytestmark = pytest.mark.filterwarnings("ignore::kronfit.io.files.FileNote")

PAIRS = "01,02\n02,2A\n09,\n"
GAL = "0 4 areas CODE\n01 1\n02\n09 0\n\n02 2\n01 2A\n2A 1\n02\n"
MATRIX = ",2A,X01,02,09\n01,0,0,1,0\n02,1,1,0,0\n2A,0,0,1,\n09,0,0,0,0\n"


@pytest.fixture
def read(tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text)
        return read_neighbours(tmp_path / name)

    return read


def graph(pairs):
    return {frozenset(row.dropna()) for _, row in pairs.iterrows()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "from,to\n" + PAIRS),
        ("a.csv", PAIRS),
        ("a.csv", "09,\n01,02\n02,2A\n"),
        ("a.csv", "Borders in 2020\n\nfrom;to\n" + PAIRS.replace(",", ";")),
        ("a.csv", "Borders,\nExported,2020-01-01\n\nfrom,to\n" + PAIRS),
        ("a.txt", "01 02\n02 2A\n09 NA\n"),
        ("a.csv", ",from,to\n0,01,02\n1,02,2A\n2,09,NA\n"),
        ("a.csv", "focal,neighbor,weight\n01,02,1\n02,2A,1.0\n09,09,0\n"),
        ("a.csv", "remark,from,to\nby road,01,02\n,02,2A\n,09,\n"),
        ("a.csv", f"```\nfrom,to\n{PAIRS}Source: a map,\n```\n"),
        ("a.csv", MATRIX),
        ("a.GAL", GAL),
        ("a.gal", GAL.replace("0 4 areas CODE", "4").replace("\n\n", "\n")),
    ],
)
def test_every_form_gives_the_same_graph(read, name, text):
    assert graph(read(name, text)) == {frozenset(p) for p in (["01", "02"], ["02", "2A"], ["09"])}


def test_both_columns_have_one_type(read, tmp_path):
    assert read("a.csv", "a,b\n10,01\n").to_numpy().tolist() == [["10", "01"]]
    assert read("a.csv", "a,b\n1,2\n3,\n").dtypes.tolist() == ["Int64", "Int64"]
    pd.DataFrame({"a": [1, 2], "b": [2, 3]}).to_parquet(tmp_path / "a.parquet")
    assert read_neighbours(tmp_path / "a.parquet").to_numpy().tolist() == [[1, 2], [2, 3]]


def test_the_default_header_of_pandas_is_not_a_pair_of_text_labels(read):
    assert graph(read("a.csv", "0,1\nA,B\nB,C\n")) == {frozenset("AB"), frozenset("BC")}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.gal", GAL.replace("02 2", "02 1"), "Line 7"),
        ("a.gal", GAL.replace("0 4", "0 5"), "announces 5"),
        ("a.gal", GAL.replace("01 2A", "01 2B"), "'2B'"),
        ("a.gal", "from,to\n", "number of areas"),
        ("a.gal", " \n", "number of areas"),
        ("a.csv", "a,b,weight\n1,2,0.5\n", "weights other than 1"),
        ("a.csv", "a,b,c\n1,2,3\n", "two columns"),
        ("a.csv", "a,b,touch\nA,B,yes\nB,C,no\nC,D,no\n", "two columns"),
        ("a.csv", "a,b\n", "no pairs"),
        ("a.csv", MATRIX.replace("02,1,1", "02,1,3"), "Line 3"),
    ],
)
def test_bad_graphs_are_refused(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)
