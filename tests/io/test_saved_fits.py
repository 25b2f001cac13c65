"""Fits of each kind through save and load. The files in version1/ are never written again."""

import copy
import json
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kronfit as kf
from kronfit.io import archive

VERSION1 = Path(__file__).parent / "version1"
KINDS = ["glmm", "areal", "hurdle", "mle"]


@cache
def fit(kind):
    rng = np.random.default_rng(4)
    if kind == "mle":
        index = pd.MultiIndex.from_product(
            [range(12), list("abc"), [1, 2, 4, 5]], names=list("igt")
        )
        long = pd.DataFrame({"y": rng.normal(size=144)}, index).reset_index()
        return kf.mle(long, sample="i", axes=["g", "t"], value="y", structure={"t": "ar1"})
    sites = pd.DataFrame(rng.uniform(0, 10, (8, 2)).round(2), columns=["x", "y"])
    sites["area"] = [f"0{k}" for k in range(8)]
    days = pd.date_range("2020-01-01", periods=8, freq="MS", tz="Europe/Paris")
    data = sites.merge(pd.DataFrame({"day": days}), how="cross")
    data["z"], data["arm"] = rng.normal(size=64), pd.Categorical(["b", "a"] * 32, ["b", "a"], True)
    formula = "count ~ poly(z, 2) + arm + exponential(x, y):ar1(day)"
    field = rng.normal(size=(8, 8)).cumsum(axis=0).cumsum(axis=1).ravel()
    mean = np.exp(2 + 0.3 * data["z"] + 0.7 * field / field.std())
    data["count"] = rng.poisson(mean)
    data["catch"] = rng.gamma(9, mean / 9) * (rng.random(64) < 0.7)
    if kind == "hurdle":
        return kf.glmm(["catch ~ z", "catch ~ z + iid(area):ar1(day)"], data, "delta_gamma")
    if kind == "areal":
        edges = pd.DataFrame({"a": sites["area"][:-1].array, "b": sites["area"][1:].array})
        formula = "sqrt(count) ~ z + leroux(area, mix=0.7):ar1(day)"
        return kf.glmm(formula, data, neighbours=edges, reml=True, priors={"variance": (9, 0.1)})
    return kf.glmm(formula, data, "poisson")


def answers(result):
    """Numbers that a user would get from a fit."""
    table = result.predict() if hasattr(result, "predict") else result.correlations(1)
    return {
        "loglik": [result.loglik],
        "params": result.params["estimate"].tolist(),
        "estimate": table["estimate"].tolist()[:6],
        "se": table["se"].tolist()[:6],
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_reloaded_fit_gives_the_same_answers(tmp_path, kind):
    for _ in range(2):
        fit(kind).save(tmp_path / "fit")
    loaded = kf.load(tmp_path / "fit")
    assert str(loaded.summary()) == str(fit(kind).summary())
    for name, values in answers(fit(kind)).items():
        np.testing.assert_allclose(answers(loaded)[name], values, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_files_still_load(kind):
    found = answers(kf.load(VERSION1 / f"{kind}.fit"))
    for name, values in json.loads((VERSION1 / "answers.json").read_text())[kind].items():
        np.testing.assert_allclose(found[name], values, rtol=1e-5)


def test_a_fit_replaces_only_another_fit(tmp_path):
    (tmp_path / "data.csv").write_text("a\n1\n")
    with pytest.raises(kf.InputError, match="not a saved fit"):
        fit("mle").save(tmp_path / "data.csv")
    assert (tmp_path / "data.csv").read_text() == "a\n1\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: state.update(data=state["data"].assign(count=state["data"]["count"] + 1)),
            "likelihood",
        ),
        (lambda state: state.update(formula="count ~ __import__('os').getcwd()"), None),
        (lambda state: state.update(formula="count ~ " + "(" * 5000 + "z" + ")" * 5000), None),
    ],
)
def test_an_edited_fit_is_refused(tmp_path, change, message):
    kind, state = archive.read_state(VERSION1 / "glmm.fit")
    change(state)
    archive.write_state(kind, state, tmp_path / "fit")
    with pytest.raises(kf.InputError, match=message):
        kf.load(tmp_path / "fit")


JUNK = [
    None,
    True,
    -1,
    0,
    10**30,
    1e308,
    np.nan,
    "",
    "x",
    [],
    [[]],
    {},
    np.zeros(0),
    np.ones((2, 2)),
]


def places(node):
    keys = node if isinstance(node, dict | pd.DataFrame) else range(len(node))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list | pd.DataFrame):
            yield from places(node[key])


def damage(state, rng):
    found = list(places(state))
    node, key = found[rng.integers(len(found))]
    value, how = node[key], rng.integers(4)
    if how == 0:
        del node[key]
    elif how == 1 and isinstance(value, np.ndarray | pd.DataFrame):
        node[key] = value[:-1]
    elif how == 2 and isinstance(value, np.ndarray | pd.Series) and value.dtype.kind in "if":
        node[key] = value * rng.choice([0, -1, 1e150, np.nan])
    else:
        node[key] = JUNK[rng.integers(9 if isinstance(node, pd.DataFrame) else len(JUNK))]


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_state_loads_whole_or_raises_a_kronfit_error(tmp_path, kind, rounds=60):
    name, good = archive.read_state(VERSION1 / f"{kind}.fit")
    rng, refused = np.random.default_rng(0), 0
    for _ in range(rounds):
        state = copy.deepcopy(list(good) if name == "mle" else good)
        damage(state, rng)
        archive.write_state(name, state, tmp_path / "fit")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                loaded = kf.load(tmp_path / "fit")
                assert loaded.summary() and loaded.to_dict() and answers(loaded)
            except kf.KronfitError:
                refused += 1
    assert refused > rounds / 2


@pytest.mark.parametrize("name", ["walk", "unstructured", "logged", "separated"])
def test_version_1_fits_keep_the_meanings_that_have_since_changed(name, tmp_path):
    stored, first = (
        json.loads((VERSION1 / "meanings.json").read_text()),
        kf.load(VERSION1 / f"{name}.fit"),
    )
    old, new = stored["fits"][name], pd.DataFrame(stored["new"])
    first.save(tmp_path / "fit")
    for loaded in (first, kf.load(tmp_path / "fit")):
        assert (loaded.method, loaded.loglik) == ("laplace", old["loglik"])
        assert loaded.params.parameter.tolist() == old["names"]
        np.testing.assert_allclose(loaded.coef.estimate, old["coef"])
        np.testing.assert_allclose(loaded.params.estimate, old["params"])
        np.testing.assert_allclose(
            loaded.predict(new, exceed=1), old["predict"], rtol=1e-5, atol=1e-9
        )
        np.testing.assert_allclose(loaded.total(new, by="k"), old["total"], rtol=1e-5)
