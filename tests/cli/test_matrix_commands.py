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
    assert len(pd.read_csv("params.csv")) == len(kf.load("fit").params)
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
