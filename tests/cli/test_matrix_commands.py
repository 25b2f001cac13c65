import numpy as np
import pandas as pd
import pytest
import xarray as xr

import kronfit as kf
from kronfit.matrix.samples import means

Y = np.random.default_rng(0).normal(size=(14, 4, 3))
GROUPS, AGE = np.array(["a", "b"] * 7), np.arange(14.0) ** 2
LONG = ["long.csv", "--sample", "id", "--axes", "gene,day", "--value", "level"]


@pytest.fixture(autouse=True)
def files(run):
    np.save("y.npy", Y)
    np.save("groups.npy", GROUPS)
    array = xr.DataArray(Y, {"id": range(14), "gene": list("ABCD"), "day": [1, 2, 3]}, name="level")
    array.transpose("gene", "id", "day").to_netcdf("y.nc")
    long = array.to_dataframe().reset_index()
    long = long.assign(arm=GROUPS[long["id"]], age=AGE[long["id"]])
    long.sample(frac=1, random_state=0).to_csv("long.csv", index=False)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["y.npy"], {}),
        (["y.nc", "--sample", "id"], {}),
        (LONG, {}),
        (["y.npy", "--mean", "zero"], {"mean": "zero"}),
        (["y.npy", "--groups", "groups.npy"], {"mean": means.Groups(GROUPS)}),
        ([*LONG, "--groups", "arm"], {"mean": means.Groups(GROUPS)}),
        ([*LONG, "--covariates", "age"], {"mean": means.Regression(AGE[:, None])}),
        ([*LONG, "--constant-along", "day"], {"mean": means.ConstantAlong(2)}),
        ([*LONG, "--structure", "day=ar1"], {"structure": {2: "ar1"}}),
        (["y.npy", "--structure", "cs,diagonal"], {"structure": ["cs", "diagonal"]}),
        (["y.npy", "--shrinkage", "0.3"], {"shrinkage": 0.3}),
        (["y.npy", "--df", "5"], {"df": 5}),
    ],
)
def test_mle_prints_what_python_finds(run, words, options):
    printed, expected = run("mle", *words, "--json").json, kf.mle(Y, **options)
    assert printed["loglik"] == pytest.approx(expected.loglik, rel=1e-9)
    assert printed["verdict"] == expected.verdict


def test_mle_outputs(run):
    text = run("mle", *LONG, "--save", "fit", "--out", "params.csv").out
    assert run("summary", "fit").out == text
    written, fit = pd.read_csv("params.csv").set_index("parameter"), kf.load("fit")
    assert len(written) == len(fit.params) + 6 + 3
    assert written.se["cor[A, C]"] == pytest.approx(fit.correlations("gene").se[1])
    assert "from kronfit mle" in run("predict", "fit", code=2).err


def test_no_mle_is_exit_code_1_and_a_diagnosis_is_a_result(run):
    np.save("few.npy", Y[:2])
    printed = run("mle", "few.npy", "--json", "--save", "fit", code=1)
    assert printed.json["verdict"] == "unbounded" and "unbounded" in printed.err
    assert run("mle", "few.npy", "--diagnose", "--json").json["verdict"] == "unbounded"


def test_tests_print_what_python_finds(run):
    common = ["--simulations", 99, "--seed", 3, "--json"]
    matrix = np.random.default_rng(1).normal(size=(6, 6))
    np.savetxt("square.csv", matrix, delimiter=",")
    np.savetxt("null.csv", np.eye(3) + 0.5, delimiter=",")
    for words, test in [
        (["factor", *LONG, "--axis", "day"], lambda **k: kf.test_factor(Y, 2, **k)),
        (
            ["factor", "y.npy", "--axis", 2, "--null", "null.csv"],
            lambda **k: kf.test_factor(Y, 2, np.eye(3) + 0.5, **k),
        ),
        (["separability", "y.npy"], lambda **k: kf.test_separability(Y, **k)),
        (["square", "square.csv"], lambda **k: kf.test_square(matrix, **k)),
    ]:
        printed = run("test", *words, *common).json
        expected = tuple(test(simulations=99, rng=3))
        assert (printed["statistic"], printed["pvalue"]) == pytest.approx(expected)


def test_plan(run):
    printed = run("plan", 64, 256, "--n", 5, "--json").json
    assert (printed["unique"], printed["verdict"]) == (6, "nonunique")
    assert run("plan", "64x256").out == run("plan", 64, 256).out
    assert run("plan", 64, 256, "--mean", 3, "--json").json["unique"] == 8
    powers = [
        run("plan", 4, 3, "--test", "factor", "--n", n, "--replicates", 200, "--json").json["power"]
        for n in (6, 60)
    ]
    assert powers[0]["power"] < 0.6 < 0.9 < powers[1]["power"]


@pytest.mark.parametrize(
    "words",
    [
        ["mle", "long.csv"],
        ["mle", "y.npy", "--structure", "cs"],
        ["mle", "y.npy", "--shrinkage", "lots"],
        ["mle", "y.npy", "--groups", "arm"],
        ["mle", "y.npy", "--mean", "zero", "--groups", "groups.npy"],
        ["mle", "y.npy", "--tol", "-1"],
        ["test", "factor", "y.npy", "--axis", "7"],
        ["test", "separability", "y.npy", "--components", "a"],
        ["test", "square", "y.npy"],
        ["mle", "y.npy", "--table", "outliers"],
        ["mle", "y.npy", "--contrast", "a=1"],
        ["mle", "y.npy", "--structure", "1=matern(2)"],
        ["mle", "y.npy", "--structure", "1=leroux()"],
        ["mle", "y.npy", "--coordinates", "1=y.npy"],
        ["mle", "y.npy", "--sparse", "1=many"],
        ["flipflop", "y.npy", "--start", "identity"],
        ["plan", "3", "3", "3", "--table"],
        ["plan"],
        ["plan", "0", "3"],
        ["plan", "3", "3", "--mean", "some"],
        ["plan", "3", "3", "--power", "7"],
    ],
)
def test_bad_input(run, words):
    assert run(*words, code=2).out == ""


def test_eeg(run, shared):
    printed = run("mle", shared / "data/matrix/eeg_64x256.npy", "--json").json
    assert printed["verdict"] == "unique"
    assert printed["loglik"] == pytest.approx(-68089.1778, abs=1e-3)


PLACES = pd.DataFrame({"gene": list("DABC"), "x": [0.0, 1, 3, 4], "y": [2.0, 0, 1, 5]})


def test_structures_from_files(run):
    PLACES.to_csv("places.csv", index=False)
    pd.DataFrame({"from": list("ACB"), "to": list("CBD")}).to_csv("links.csv", index=False)
    np.savetxt("known.csv", np.eye(3) + 0.5, delimiter=",")
    links = np.zeros((4, 4))
    links[[0, 2, 1], [2, 1, 3]] = 1
    matern = kf.Structure(kf.kernels.Matern(2.5), PLACES.set_index("gene").sort_index().to_numpy())
    periodic = kf.Structure(kf.kernels.Periodic(5, length=1), nugget=True)
    for words, structure in [
        (["gene=matern(nu=2.5)", "--coordinates", "gene=places.csv"], {1: matern}),
        (
            ["leroux(links.csv, mix=0.5),toeplitz"],
            [kf.kernels.Leroux(links + links.T, mix=0.5), "toeplitz"],
        ),
        (["day=known.csv", "--structure", "gene=diagonal"], ["diagonal", np.eye(3) + 0.5]),
        (["day=periodic(period=5, length=1)+nugget"], {2: periodic}),
    ]:
        printed = run("mle", *LONG, "--json", "--structure", *words).json
        assert printed["loglik"] == pytest.approx(kf.mle(Y, structure=structure).loglik)


def test_tables_of_the_mle(run):
    def rows(key, *words):
        return pd.DataFrame(run("mle", *LONG, *words, "--json").json[key])

    grouped = kf.mle(Y, mean=kf.Groups(GROUPS))
    table = rows("contrast", "--groups", "arm", "--contrast", "a=1,b=-1")
    assert table.p_adjusted.tolist() == grouped.contrast({"a": 1, "b": -1}).p_adjusted.tolist()
    table = rows("mean", "--groups", "arm", "--table", "mean")
    assert table.se.tolist() == pytest.approx(grouped.mean_se.ravel())
    assert table.iloc[13, :3].tolist() == ["b", "A", 2]
    table = rows("contributions", "--groups", "arm", "--table", "contributions")
    distances = grouped.mahalanobis(Y, at=GROUPS)
    assert table.groupby("id").contribution.sum().tolist() == pytest.approx(distances**2)
    table = rows("outliers", "--robust", "--table", "outliers")
    assert table.pvalue.tolist() == pytest.approx(kf.mle(Y, robust=True).outliers().pvalue)
    table = rows("partial", "--table", "partial").query("axis == 'day'")
    assert table.estimate.tolist() == pytest.approx(
        kf.mle(Y).correlations(2, partial=True).estimate
    )
    table = rows("graph", "--sparse", "gene=0.05", "--table", "graph")
    assert len(table) == len(kf.mle(Y, sparse={1: 0.05}).graph(1)) > 0


def test_advice_in_flags_works_and_saved_estimates_compare(run):
    np.save("referenced.npy", (Y - Y.mean(axis=1, keepdims=True)).round(4))
    assert "--rank auto" in run("mle", "referenced.npy", code=1).err
    assert run("mle", "referenced.npy", "--rank", "auto", "--json").json["rank"] == [3, 3]
    run("mle", "y.npy", "--save", "free")
    run("mle", "y.npy", "--save", "additive", "--mean", "additive")
    assert run("compare", "free", "additive", "--json").json["fits"][0]["fit"] == "additive"


def test_tests_of_groups_print_what_python_finds(run):
    for words, expected in [
        (["mean", *LONG, "--groups", "arm"], kf.test_mean(Y, GROUPS)),
        (["equal", "y.npy", "--groups", "groups.npy", "--axis", 1], kf.test_equal(Y, GROUPS, 1)),
        (
            ["factor", *LONG, "--axis", 1, "--groups", "arm"],
            kf.test_factor(Y, 1, mean=kf.Groups(GROUPS)),
        ),
    ]:
        printed = run("test", *words, "--json").json
        assert (printed["statistic"], printed["pvalue"]) == pytest.approx(tuple(expected))


def test_flipflop_and_the_table_of_thresholds(run, tmp_path):
    printed = run("flipflop", "y.npy", "--start", "random", "--out", "t.csv", "--plot", "t.png").out
    assert "converged" in printed and (tmp_path / "t.png").read_bytes()[1:4] == b"PNG"
    assert pd.read_csv("t.csv").loglik.iloc[-1] == pytest.approx(kf.mle(Y).loglik)
    assert run("flipflop", "y.npy", "--sweeps", 1, "--json").json["outcome"] == "unfinished"
    lines = run("plan", 8, 4, "--table", "--mean", "zero").out.splitlines()
    assert lines[-1].split() == ["8", "4/5", "3", "2/3"]
    assert "0.2146" in run("plan", 2, 2, "--n", 3).out
