"""New rows are read as the fitted rows were, in any format and however few they are."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kronfit as kf
from kronfit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::kronfit.io.files.FileNote")

GROUP, TIME = np.divmod(np.arange(48), 8)
DAYS = pd.to_datetime([f"19{30 + 3 * k}-04-{9 + k:02}" for k in range(8)])
LABELS = {
    "packed months": [200101, 200102, 200103, 200110, 200111, 200112],
    "packed days": [20200101, 20200102, 20200103, 20200110, 20200111, 20200112],
    "months": [f"2020-{k:02}" for k in range(1, 7)],
    "outline": ["1.1", "1.10", "1.2", "1.20", "2.1", "2.10"],
    "rectangles": ["35E4", "35E5", "36E4", "350E3", "36F1", "37F1"],
    "zeros": ["01", "1", "001", "02", "2A", "10"],
    "countries": ["NA", "ZA", "AA", "Aa", "=X", "None"],
    "decimals": [0.1, 0.25, 1e-5, 2.0, 1 / 3, -4.5],
    "single precision": np.array([0.1, 0.2, 0.3, 1.7, 2, 4], dtype=np.float32),
    "dates": DAYS[:6],
    "periods": pd.period_range("2020-01", periods=6, freq="M"),
    "zoned": pd.date_range("2021-10-30 22:00", periods=6, freq="h", tz="Europe/Paris"),
}
TIMES = {
    "years": 2000 + np.arange(8),
    "days": DAYS,
    "zoned": pd.date_range("2021-03-25", periods=8, tz="Europe/Paris"),
    "packed": pd.date_range("2021-01-28", periods=8).strftime("%Y%m%d").astype(int),
    "seasons": [f"20{k:02}-{k + 1:02}" for k in range(5, 13)],
    "months": [f"2011-{k:02}" for k in range(5, 13)],
    "weeks": pd.period_range("2020-12-01", periods=8, freq="W"),
    "annual": pd.period_range("2020", periods=8, freq="Y"),
    "durations": pd.to_timedelta(np.arange(8) * 6, "h"),
    "ordered": pd.Categorical(list("hgfedcba"), list("hgfedcba"), ordered=True),
}
WRITERS = {
    "a.csv": kf.write_table,
    "a.tsv": kf.write_table,
    "a.xlsx": kf.write_table,
    "a.parquet": kf.write_table,
    "b.csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False),
    "b.csv.gz": lambda frame, path: frame.to_csv(path, quoting=1),
}


def table(label=range(6), time=range(8)):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": pd.Index(label)[GROUP], "t": pd.Index(time)[TIME]})
    data["x"], data["flag"] = rng.uniform(1, 9, 48).round(3), rng.random(48) < 0.5
    effects = 2 * np.sin(2.0 * GROUP) + np.sin(TIME / 2) + data["x"] * data["flag"]
    return data.assign(y=effects + rng.normal(0, 0.3, 48))


def predicted(run, *words, **options):
    return pd.read_csv(io.StringIO(run("predict", *words).out), **options)


@pytest.fixture(scope="module", params=range(len(LABELS)), ids=list(LABELS))
def saved(request, tmp_path_factory):
    k, folder = request.param, tmp_path_factory.mktemp("rows")
    data = table(list(LABELS.values())[k], list(TIMES.values())[k % len(TIMES)])
    formula = "y ~ x:flag + iid(g, variance=2) + ar1(t, rho=0.8, variance=1)"
    fit = kf.glmm(formula, data)
    fit.save(folder / "a.fit")
    return data, fit, folder


@settings(max_examples=4)
@given(rows=st.lists(st.integers(0, 47), min_size=1, max_size=12))
@pytest.mark.parametrize("name", WRITERS)
def test_any_fitted_rows_in_any_format_predict_their_fitted_values(saved, name, rows):
    data, fit, folder = saved
    path, out = folder / name, folder / "out.csv"
    WRITERS[name](data.iloc[rows], path)
    assert main(["predict", str(folder / "a.fit"), str(path), "--out", str(out)]) == 0
    np.testing.assert_allclose(pd.read_csv(out)["estimate"], fit.fitted.iloc[rows], atol=1e-6)
    again = fit.predict(kf.read_table(path, like=fit))
    np.testing.assert_allclose(again["estimate"], fit.fitted.iloc[rows], atol=1e-6)


@pytest.mark.parametrize("label", ["packed months", "packed days", "months", "outline", "dates"])
def test_labels_in_a_long_file_and_a_short_one(run, label):
    data = table(LABELS[label])
    data.to_csv("all.csv", index=False), data.iloc[[0, -1]].to_csv("two.csv", index=False)
    expected = kf.glmm("y ~ iid(g)", table()).fitted
    run("glmm", "all.csv", "y ~ iid(g)", "--save", "fit")
    np.testing.assert_allclose(
        predicted(run, "fit", "two.csv")["estimate"], expected[[0, 47]], 1e-5
    )
    fit = kf.glmm("y ~ iid(g)", kf.read_table("all.csv"))
    np.testing.assert_allclose(fit.predict(data)["estimate"], expected, 1e-5)


def test_the_fit_keeps_the_order_the_century_the_mark_and_the_missing_values(run):
    data = table(time=DAYS).assign(x=lambda d: d["x"].where(d.index > 0, 0.5))
    data.to_csv("all.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    run("glmm", "all.csv", "y ~ x + t + iid(g)", "--save", "fit", "--na", "-999")
    expected = kf.glmm("y ~ x + t + iid(g)", data).fitted[1]
    Path("new.csv").write_text(f"g;t;x\n0;10/04/33;{data['x'][1]:.3f}\n".replace(".", ","))
    assert predicted(run, "fit", "new.csv")["estimate"].item() == pytest.approx(expected)
    as_text = pd.read_csv("new.csv", sep=";", dtype=str)
    assert kf.load("fit").predict(as_text)["estimate"].item() == pytest.approx(expected)
    Path("new.csv").write_text("g;t;x\n0;10/04/33;-999\n")
    assert "'x' is empty in line 2" in run("predict", "fit", "new.csv", code=2).err
    Path("new.csv").write_text('g,t,x\n0,10/04/33,"1,234"\n')
    assert "ambiguous" in run("predict", "fit", "new.csv", code=2).err


def test_unused_columns_pass_through(run):
    kf.glmm("y ~ iid(g)", table()).save("fit")
    lines = ["g,box,plot,day,shift,name,n", "0,35E4,1.10,03/04/20,-1.50,North,7"]
    lines += ["1,36E5,1.1,2020-01,+2,north,NA"]
    Path("new.csv").write_text("\n".join(lines))
    printed = run("predict", "fit", "new.csv")
    assert [line.rsplit(",", 4)[0] for line in printed.out.splitlines()] == lines
    assert printed.err == ""
    first = run("predict", "fit", "new.csv", "--json").json["predictions"][0]
    assert list(first.values())[:7] == [0, "35E4", "1.10", "03/04/20", "-1.50", "North", 7]


def test_new_groups_are_counted(run):
    kf.glmm("y ~ iid(g)", table()).save("fit")
    Path("new.csv").write_text("g,k\n0,1\n9,1\n9,2\n")
    assert "2 of 3 rows are in groups of g" in run("predict", "fit", "new.csv").err
    assert "fitted data have no column 'k'" in run("predict", "fit", "--by", "k", code=2).err


def test_a_mark_for_missing_values_is_explained(run):
    table().astype({"y": str}).assign(y=lambda d: d["y"].where(TIME > 0, "X")).to_csv("a.csv")
    assert "--na X" in run("glmm", "a.csv", "y ~ iid(g)", code=2).err
    assert run("glmm", "a.csv", "y ~ iid(g)", "--na", "X", "--json").json["n_obs"] == 42


def test_the_fitted_rows_of_a_hurdle_with_an_offset_and_an_empty_response(run):
    data = table().assign(y=lambda d: np.exp(d["y"] / 9) * d["flag"].where(d.index != 3))
    kf.glmm("y ~ offset(log(x)) + iid(g)", data.astype({"y": float}), "delta_gamma").save("fit")
    assert predicted(run, "fit")["x"].tolist() == data["x"].drop(3).tolist()
