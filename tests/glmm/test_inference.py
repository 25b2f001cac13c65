"""Effects, partial predictions, tests of terms, ratios, weighted means and effective areas."""

import numpy as np
import pandas as pd
import pytest
from glmm_cases import survey
from scipy import stats

import kronfit as kf
from kronfit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::kronfit.FitWarning")
FIELD = "exponential(x, y):ar1(time)"
DATA = survey(sites=40, times=6)
DATA = DATA.assign(
    gear=np.array(["a", "b", "c"])[DATA.site % 3],
    hours=1.0 + DATA.site % 2,
    depth=np.cos(DATA.index),
)
DATA["r"] = DATA.r * (1 + 2 * (np.abs(DATA.depth) < 0.5))


@pytest.fixture(scope="module")
def fit():
    return kf.glmm(
        f"r ~ z * gear + s(depth) + offset(log(hours)) + {FIELD} + iid(site)", DATA, "nbinom2"
    )


def test_predictions_add_up_and_ask_only_for_their_columns(fit):
    plain = DATA[["z", "gear", "depth", "hours"]]
    fixed = fit.predict(plain, "link", random=False).estimate
    field = fit.predict(DATA[["x", "y", "time"]], term=FIELD).estimate
    site = fit.predict(DATA[["site"]], term="iid(site)").estimate
    np.testing.assert_allclose(fixed + field + site, fit.predict(scale="link").estimate, atol=1e-7)
    kept = fit.predict(plain.assign(site=DATA.site), "link", random=["iid(site)"])
    np.testing.assert_allclose(kept.estimate, fixed + site, atol=1e-7)
    pd.testing.assert_frame_equal(fit.predict(random=fit.terms), fit.predict(), rtol=1e-5)
    assert fit.needs(random=False, offset=False) == ["z", "gear", "depth"]
    with pytest.raises(kf.InputError, match="no term 'iid"):
        fit.predict(random=["iid(plot)"])


def test_without_random_terms_the_error_is_the_coefficients():
    fit = kf.glmm(f"r ~ z + {FIELD}", DATA, "poisson")
    X = np.c_[np.ones(len(DATA)), DATA.z]
    found = fit.predict(DATA[["z"]], "link", random=False)
    np.testing.assert_allclose(found.se**2, np.vecdot(X @ fit.vcov.to_numpy(), X), rtol=1e-6)
    total = fit.total(DATA[["z"]], random=False).estimate.iloc[0]
    assert total == pytest.approx(np.exp(found.estimate).sum())


def test_effects(fit):
    curve = fit.effect("depth")
    assert list(curve) == ["depth", "estimate", "se", "lower", "upper"] and len(curve) == 100
    typical = curve[["depth"]].assign(z=DATA.z.quantile(0.5, "lower"), gear=DATA.gear.mode()[0])
    pd.testing.assert_frame_equal(
        curve.iloc[:, 1:], fit.predict(typical, random=False, offset=False)
    )
    own = fit.effect("s(depth)")
    assert np.ptp(fit.effect("depth", scale="link").estimate - own.estimate) < 1e-8
    assert list(fit.effect("gear").gear) == ["a", "b", "c"]
    lines = fit.effect("z", by="gear", values=[0, 1], scale="link").groupby("gear").estimate.diff()
    beta = fit.coef.estimate
    np.testing.assert_allclose(
        lines.dropna(), beta["z"] + np.r_[0, beta[["z:gear[T.b]", "z:gear[T.c]"]]]
    )
    for arguments, message in [
        ({"name": "height"}, "no predictor or smooth 'height'"),
        ({"name": "hours"}, "only through an offset"),
        ({"name": "z", "at": {"Gear": "a"}}, "'Gear' is not another of the predictors"),
        ({"name": "z", "by": "depth"}, "50 at most"),
    ]:
        with pytest.raises(kf.InputError, match=message):
            fit.effect(**arguments)


def test_a_trend_is_the_effect_of_time():
    fit = kf.glmm("r ~ z + rw1(time) + iid(site)", DATA, "poisson")
    trend = fit.effect("time", scale="link")
    assert list(trend.time) == list(range(6))
    assert np.ptp(trend.estimate - fit.predict(trend[["time"]], term=0).estimate) < 1e-8


def test_terms_are_tested_as_by_sums_of_squares():
    """For normal data with a known variance, each Wald statistic is a fall in the deviance."""

    def fitted(terms):
        return kf.glmm(f"log1p(r) ~ {terms}", DATA, fixed={"dispersion": 1.0})

    falls = {
        "z": ("gear", "z + gear"),
        "gear": ("z", "z + gear"),
        "z:gear": ("z + gear", "z * gear"),
    }
    expected = [2 * (fitted(more).loglik - fitted(fewer).loglik) for fewer, more in falls.values()]
    for terms in ("z * gear", "0 + z * gear", 'z * C(gear, ref="c")'):
        table = fitted(terms).anova()
        assert list(table.df) == [1, 2, 2] and list(table) == ["df", "chisq", "pvalue"]
        np.testing.assert_allclose(table.chisq, expected, rtol=1e-6)
        np.testing.assert_allclose(table.pvalue, stats.chi2.sf(expected, [1, 2, 2]), rtol=1e-5)


def test_coefficients_and_ratios(fit):
    tests, ratios = fit.coefficients(), fit.coefficients(ratios=True, level=0.9)
    pd.testing.assert_frame_equal(tests.iloc[:, :4], fit.coef)
    assert tests.pvalue["z"] == pytest.approx(fit.contrast({"z": 1}).pvalue.iloc[0])
    np.testing.assert_allclose(
        np.log(ratios.upper), tests.estimate + 1.644854 * tests.se, rtol=1e-5
    )
    assert fit.anova().pvalue["s(depth)"] < 1e-4
    with pytest.raises(kf.InputError, match="log or the logit"):
        kf.glmm("r ~ z", DATA).coefficients(ratios=True)


@pytest.mark.parametrize("family", ["poisson", "delta_poisson"])
def test_centres_of_gravity_and_areas_match_joint_draws(family):
    fit = kf.glmm(f"r ~ z + {FIELD}", DATA, family)
    cells = np.mgrid[0:1:9j, 0:1:9j, 1:3].reshape(3, -1).T
    grid = pd.DataFrame(cells, columns=["x", "y", "time"]).assign(z=0.0, area=lambda d: 1 + d.x)
    centres, areas = (
        fit.total(grid, "time", weights="area", mean_of=["x", "y"]),
        fit.effective_area(grid, "time", weights="area"),
    )
    for time, rows in grid.groupby("time"):
        density = fit.draws(rows, 4000, rng=1)
        amounts = density * rows.area.to_numpy()
        for name in "xy":
            drawn, found = amounts @ rows[name] / amounts.sum(axis=1), centres.loc[name, time]
            assert abs(found.estimate - drawn.mean()) < 0.3 * found.se
            assert found.se == pytest.approx(drawn.std(), rel=0.2)
        drawn = amounts.sum(axis=1) ** 2 / (amounts * density).sum(axis=1)
        np.testing.assert_allclose(
            areas.loc[time, ["estimate", "se"]], [drawn.mean(), drawn.std()], rtol=0.15
        )
    assert list(fit.total(grid, mean_of="x").index) == ["x"]


def test_a_comparison_prints_narrowly_and_says_each_thing_once(fit):
    other = kf.glmm(fit.formula.replace("*", "+"), DATA, "nbinom2")
    table = kf.compare(full=fit, additive=other)
    text = " ".join(repr(table).split())
    assert max(map(len, repr(table).splitlines())) <= 100
    assert "delta_error" in table and "delta_error" not in text
    assert text.count("nbinom2") == 1 and other.formula in text


def test_every_table_goes_to_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("data.csv", index=False)
    DATA[["z", "gear", "depth"]].to_csv("plain.csv", index=False)
    formula = "r ~ z + gear + s(depth) + (1 + z | site)"
    assert not main(
        [
            "glmm",
            "data.csv",
            formula,
            "--family",
            "nbinom2",
            "--dispersion",
            "~ hours",
            "--save",
            "fit.kf",
        ]
    )
    fit = kf.load("fit.kf")
    expected = {
        "table fit.kf": fit.coefficients(),
        "table fit.kf ratios --level 0.9": fit.coefficients(ratios=True, level=0.9),
        "table fit.kf params": fit.params.iloc[:, 2:],
        "table fit.kf anova": fit.anova(),
        "table fit.kf correlations --term 1": fit.correlations(1),
        "table fit.kf vcov": fit.vcov,
        "table fit.kf check": pd.DataFrame({"ok": [finding.ok for finding in fit.check()]}),
        "table fit.kf loo": fit.loo().rows,
        "table fit.kf residuals": fit.residuals().to_frame(),
        "effect fit.kf depth --at gear=b --at z=1.5 --values 0,0.5": fit.effect(
            "depth", at={"gear": "b", "z": 1.5}, values=[0, 0.5]
        ),
        "predict fit.kf plain.csv --no-random": fit.predict(DATA, random=False),
        "predict fit.kf data.csv --random 1 --interval observation": fit.predict(
            DATA, interval="observation"
        ),
        "predict fit.kf data.csv --by time --mean-of x,y": fit.total(
            DATA, "time", mean_of=["x", "y"]
        ),
        "predict fit.kf data.csv --area --weights hours": fit.effective_area(DATA, weights="hours"),
    }
    for command, table in expected.items():
        assert not main([*command.split(), "--out", "out.csv"])
        np.testing.assert_allclose(
            pd.read_csv("out.csv")[list(table)].astype(float),
            table.astype(float),
            rtol=1e-6,
            err_msg=command,
        )
