import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from glmm_cases import USUAL, survey

import kronfit as kf

FORMULA = "cases ~ x + leroux(area):ar1(year)"
MODEL = [FORMULA, "--family", "poisson", "--neighbours", "edges.csv"]


@pytest.fixture
def fit(counts):
    return kf.glmm(FORMULA, counts[0], "poisson", neighbours=counts[1])


def test_glmm_prints_what_python_finds(run, fit):
    printed = run("glmm", "counts.csv", *MODEL, "--json", "--save", "fit")
    assert printed.json["loglik"] == pytest.approx(fit.loglik, abs=1e-8)
    assert printed.json["coef"]["x"]["se"] == pytest.approx(fit.coef.loc["x", "se"])
    assert run("summary", "fit").out == run("glmm", "counts.csv", *MODEL).out


def test_untidy_files_give_the_same_fit(run, counts, fit):
    data, edges = counts
    messy = data.rename(columns=str.upper).assign(remark=["1,234", "see above", "7"] * 16)
    text = "Cases by area\n\n" + messy.to_csv(sep=";", decimal=",", index=False)
    Path("messy.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    edges.astype(int).to_excel("edges.xlsx", index=False)
    kf.write_table(data, "counts.xlsx")
    kf.write_table(data, "counts.parquet")
    for name in ("messy.csv", "counts.xlsx", "counts.parquet"):
        printed = run("glmm", name, *MODEL[:-1], "edges.xlsx", "--json")
        assert (printed.json["loglik"], printed.err) == (pytest.approx(fit.loglik, abs=1e-8), "")


def test_wide_table(run, counts):
    counts[0].pivot(index="area", columns="year", values="cases").to_csv("wide.csv")
    model = ["cases ~ iid(area):ar1(year)", "--family", "poisson", "--json"]
    wide = run("glmm", "wide.csv", *model, "--wide", "year,cases")
    assert wide.json == run("glmm", "counts.csv", *model).json


def test_fixed_parameters_priors_and_objects(run, counts):
    data, edges = counts
    areas = sorted(set(data["area"]))
    kin = pd.DataFrame(0.5 ** np.abs(np.subtract.outer(range(8), range(8))), areas, areas)
    kin.to_csv("kin.csv")
    formula = "cases ~ x + leroux(area, graph=road):ar1(year) + known(area, matrix=kin)"
    options = ["--graph", "road=edges.csv", "--matrix", "kin=kin.csv", "--fixed", "rho=0.6"]
    options += ["--family", "poisson", "--prior", "variance=1,0.1", "--reml", "--json"]
    expected = kf.glmm(
        formula,
        data,
        "poisson",
        objects={"road": edges, "kin": kin},
        fixed={"rho": 0.6},
        priors={"variance": (1, 0.1)},
        reml=True,
    )
    printed = run("glmm", "counts.csv", formula, *options).json
    assert printed["loglik"] == pytest.approx(expected.loglik, abs=1e-8)
    assert [p["se"] for p in printed["params"] if p["parameter"] == "rho"] == [None]


def test_predict_keeps_the_new_rows_and_their_order(run, fit):
    fit.save("fit")
    Path("new.csv").write_text("Area,Year,x,estimate\n08,2008,0.5,=1\n01,2001,0,b\n")
    new = pd.DataFrame({"area": ["08", "01"], "year": [2008, 2001], "x": [0.5, 0]})
    expected = fit.predict(new, exceed=10)
    text = run("predict", "fit", "new.csv", "--exceed", 10).out
    assert text.splitlines()[1].startswith("08,2008,0.5,'=1,")
    np.testing.assert_allclose(pd.read_csv(io.StringIO(text))[list(expected)], expected, rtol=1e-5)
    assert run("predict", "fit", "new.csv", "--out", "new.xlsx").out == ""
    assert kf.read_table("new.xlsx")["Area"].tolist() == ["08", "01"]
    assert len(run("predict", "fit", "--json").json["predictions"]) == 48


def test_totals(run, fit, counts):
    fit.save("fit")
    totals = pd.DataFrame(
        run("predict", "fit", "counts.csv", "--by", "year", "--json").json["totals"]
    )
    np.testing.assert_allclose(totals.set_index("year"), fit.total(counts[0], "year"), rtol=1e-5)
    (whole,) = run("predict", "fit", "--total", "--json").json["totals"]
    assert whole["estimate"] == pytest.approx(totals["estimate"].sum())


def test_hurdle_with_two_formulas(run, counts):
    data = counts[0].assign(catch=lambda d: d["cases"] * (np.arange(48) % 3 > 0))
    data.to_csv("catch.csv", index=False)
    formulas = ["catch ~ 1", "catch ~ x + (1 | area)"]
    options = ["--family", "delta_gamma", "--positive", formulas[1], "--save", "fit", "--json"]
    expected = kf.glmm(formulas, data, "delta_gamma")
    assert run("glmm", "catch.csv", formulas[0], *options).json["loglik"] == expected.loglik
    predicted = pd.DataFrame(run("predict", "fit", "--json").json["predictions"])
    np.testing.assert_allclose(predicted["estimate"], expected.fitted, rtol=1e-5)


def test_compare_validate_and_test_a_fit(run, fit):
    fit.save("fit")
    run("glmm", "counts.csv", "cases ~ x", "--family", "poisson", "--save", "plain")
    ranked = run("compare", "plain", "fit", "--json").json["fits"]
    assert [row["fit"] for row in ranked] == ["fit", "plain"]
    scores = run(
        "validate", "fit", "--by", "time", "--folds", 2, "--out", "held.csv", "--json"
    ).json
    assert scores["crps"] == pytest.approx(kf.cross_validate(fit, "time", folds=2).crps, rel=1e-4)
    assert pd.read_csv("held.csv")["observed"].tolist() == fit.rows.y[-16:].tolist()
    tested = run("test", "separability", "fit", "--simulations", 9, "--json").json
    assert tested["pvalue"] == kf.check_separability(fit, simulations=9).pvalue


def test_report(run, fit):
    fit.save("fit")
    run("report", "fit", "--out", "page.html")
    assert "leroux(area)" in Path("page.html").read_text(encoding="utf-8")


def test_errors_name_the_line_of_the_file(run, counts):
    counts[0].assign(cases=lambda d: d["cases"].mask(d.index == 5, -1)).to_csv("a.csv", index=False)
    assert "line 7" in run("glmm", "a.csv", *MODEL, code=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["glmm", "absent.csv", FORMULA], "no file"),
        (["glmm", "counts.csv", "cases ~ ("], "formula"),
        (["glmm", "counts.csv", "cases ~ z"], "no column 'z'"),
        (["glmm", "counts.csv", "cases ~ x", "--family", "[red]"], "[red]"),
        (["glmm", "counts.csv", *MODEL, "--save", "counts.csv"], "one of the inputs"),
        (["glmm", "counts.csv", "cases ~ x", "--save", "edges.csv"], "not a saved fit"),
        (["glmm", "counts.csv", *MODEL, "--fixed", "rho"], "name and a value"),
        (["glmm", "counts.csv", *MODEL, "--wide", "year"], "two names"),
        (["glmm", "counts.csv", *MODEL, "--seed", "-1"], "seed"),
        (["glmm", "counts.csv", "cases", "~", "x"], "in quotes"),
        (["predict", "counts.csv"], "not a saved fit"),
        (["predict", "fit", "counts.csv", "--out", "./counts.csv"], "one of the inputs"),
        (["report", "fit", "--out", "counts.csv"], ".html"),
    ],
)
def test_bad_input_changes_no_file(run, counts, words, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    printed = run(*words, code=2)
    assert message in printed.err and printed.out == ""
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_ohio(run, shared):
    folder = shared / "data/spacetime"
    formula = (
        "deaths ~ I(gender-1) * I(race-1) + I((time-1978)/10) + offset(log(population))"
        " + leroux(site):ar1(time)"
    )
    options = ["--family", "poisson", "--neighbours", folder / "ohio_lung_adjacency.csv", "--json"]
    printed = run("glmm", folder / "ohio_lung.csv", formula, *options).json
    cases = json.loads((shared / "reference/glmm.json").read_text()).values()
    (case,) = (case for case in cases if case["formula"] == formula)
    assert printed["loglik"] == pytest.approx(case["loglik"], abs=1e-3)
    assert printed["solver"] != "dense"


def test_method_rates_scales_and_doubts(run):
    data = survey(Intercept=-4, variance=4, range=0.05, rho=0.3).assign(
        area=lambda d: 1 + d.site % 3
    )
    data.to_csv("d.csv", index=False), data.drop(columns="area").to_csv("new.csv", index=False)
    formula = f"{USUAL} + offset(log(area))"
    run("glmm", "d.csv", formula, "--family", "poisson", "--method", "laplace", "--save", "a.fit")
    printed = run("predict", "a.fit", "new.csv", "--no-offset", "--out", "rates.csv")
    assert "CHECK laplace" in printed.err and "--method ep" in printed.err
    expected = kf.load("a.fit").predict(data.assign(area=1)).estimate
    np.testing.assert_allclose(pd.read_csv("rates.csv").estimate, expected)
    run("glmm", "d.csv", "log(r + 1) ~ z", "--save", "b.fit")
    assert "--scale original" in run("predict", "b.fit", "--total", code=2).err
    run("predict", "b.fit", "--total", "--scale", "original", "--out", "total.csv")
    expected = kf.load("b.fit").predict(scale="original").estimate.sum()
    assert pd.read_csv("total.csv").estimate.item() == pytest.approx(expected)
