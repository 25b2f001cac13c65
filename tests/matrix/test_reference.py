"""Agreement with answers that were computed without kronfit."""

import json

import numpy as np
import pytest
from matrix.planted import disguised

import kronfit as kf
from kronfit.sklearn import KroneckerLDA, KroneckerQDA

SELECTIONS = {
    "Y": lambda Y: Y,
    "Y[:5]": lambda Y: Y[:5],
    "Y[:7]": lambda Y: Y[:7],
    "Y[[2, 10, 11]]": lambda Y: Y[[2, 10, 11]],
    "Y[~np.isnan(Y).any((1, 2))]": lambda Y: Y[~np.isnan(Y).any((1, 2))],
}


@pytest.fixture(scope="module")
def cases(shared):
    found = json.loads((shared / "reference" / "matrix.json").read_text())
    for case in found.values():
        case["Y"] = SELECTIONS[case["select"]](np.load(shared / "data" / "matrix" / case["data"]))
    return found


def test_verdicts_and_logliks(cases):
    assert len(cases) == 12
    for name, case in cases.items():
        found = kf.diagnose(case["Y"])
        assert found.verdict == case["verdict"], name
        if case["loglik"] is None:
            assert found.witness.verify(case["Y"]) < 1e-13 and found.witness.excess > 0
        else:
            fit = kf.mle(case["Y"], nonunique="any")
            assert fit.loglik == pytest.approx(case["loglik"], rel=1e-9), name
            assert fit.logpdf(case["Y"]).sum() == pytest.approx(case["loglik"], rel=1e-9), name


def test_degenerate_samples_in_any_units_and_bases(shared):
    rng = np.random.default_rng(0)
    for name, case in json.loads((shared / "reference" / "degenerate.json").read_text()).items():
        Y = np.array(case["data"])
        rows, columns = (10 ** rng.uniform(-8, 8, m) for m in Y.shape[1:])
        for view in (Y, Y.mT, Y * rows[:, None] * columns, disguised(rng, Y, 1e3)):
            assert kf.diagnose(view, mean="zero").verdict == case["verdict"], name


@pytest.mark.parametrize("name", ["famafrench", "weather"])
def test_matrix_t_and_ar1_reach_the_lower_bounds(cases, name):
    case = cases[name]
    fits = {
        "matrix_t_df5_MixMatrix": kf.mle(case["Y"], df=5),
        "matrix_t_free_MixMatrix": kf.mle(case["Y"], df="estimate"),
        "columns_ar1_MixMatrix": kf.mle(case["Y"], structure={2: "ar1"}),
    }
    for key, fit in fits.items():
        assert fit.verdict == "local"
        assert -1e-6 < fit.loglik - case[key]["loglik"] < 1e-4, key
    _, free, ar1 = fits.values()
    assert free.df == pytest.approx(case["matrix_t_free_MixMatrix"]["df"], rel=1e-3)
    assert ar1.rho[1] == pytest.approx(case["columns_ar1_MixMatrix"]["rho"], abs=1e-5)


@pytest.mark.parametrize("name", ["famafrench", "vegf", "weather"])
def test_core_shrinkage_weight(cases, name):
    Y, expected = cases[name]["Y"], cases[name]["core_shrinkage_covKCD"]["w_tol_1e_14"]
    assert kf.core_shrinkage(Y, dof=len(Y)).weight == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("key", "kind"), [("lda", KroneckerLDA), ("qda", KroneckerQDA)])
def test_discriminant_errors(shared, cases, key, kind):
    X, y = cases["landsat"]["Y"], np.load(shared / "data" / "matrix" / "landsat.labels.npy")
    errors = (kind(shrinkage=None).fit(X[:4435], y[:4435]).predict(X[4435:]) != y[4435:]).sum()
    assert errors == cases["landsat"][f"{key}_MixMatrix"]["test_errors_of_2000"]


def test_darwin_names_the_total_and_the_rounded_mean(cases):
    Y = cases["darwin"]["Y"]
    text = str(kf.diagnose(Y))
    assert "among rows 0, 2, 3, 8, 14 and 17" in text and "drop rows 8 and 17" in text
    assert "among rows 2, 3 and 8" in str(kf.diagnose(Y[:, :17]))
    assert kf.mle(Y, rank="auto").rank == (16, 25)
    assert kf.mle(np.delete(Y, [8, 17], axis=1)).notes == ()


def test_real_data_in_single_precision_keep_their_verdicts(cases):
    for name in ("eeg_64x256", "mortality", "darwin", "trade", "vegf_7"):
        assert kf.diagnose(cases[name]["Y"].astype(np.float32)).verdict == cases[name]["verdict"]


def test_weather_with_its_gaps(shared):
    fit = kf.mle(np.load(shared / "data" / "matrix" / "weather.npy"))
    assert (fit.verdict, fit.n_missing) == ("local", 101)
