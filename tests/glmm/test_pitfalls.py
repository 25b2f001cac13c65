"""What has hurt users of other tools, from the table to the fit."""

import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from glmm_cases import EDGES, USUAL, survey, table

import kronfit as kf
from kronfit.spacetime.search import objective

DATA = survey()


@pytest.fixture(scope="module")
def fit():
    return kf.glmm(USUAL, DATA, "poisson")


def poisson(data, formula=USUAL, **options):
    return kf.glmm(formula, data, "poisson", **options)


def value(fit, name, column="estimate"):
    return fit.params.set_index("parameter").loc[name, column]


@pytest.mark.parametrize("order", [["site", "time"], ["time", "site"]])
def test_row_order(fit, order):
    ordered = DATA.sort_values(order)
    other = poisson(ordered)
    assert other.loglik == pytest.approx(fit.loglik, abs=1e-8)
    pd.testing.assert_frame_equal(fit.predict(ordered).sort_index(), other.predict(DATA), atol=1e-6)


def test_lags_come_from_the_times():
    gappy = poisson(DATA[DATA.time.isin([1, 2, 3, 6, 10])])
    assert gappy.covariance().factors["time"][3, 4] == pytest.approx(value(gappy, "rho") ** 4)


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (pd.date_range("2020-02-25", periods=12), "day"),
        (pd.date_range("2020-01-31", periods=12, freq="ME"), "month"),
        (pd.Index([f"{y}-{y + 1}" for y in range(2007, 2019)]), "year"),
    ],
)
def test_dates_and_ordered_labels(fit, times, unit):
    dated = poisson(DATA.assign(time=times[DATA.time]))
    assert dated.loglik == pytest.approx(fit.loglik, abs=1e-8)
    assert unit in dated.summary()


def test_labels_with_no_order_are_refused():
    with pytest.raises(kf.InputError, match="time"):
        poisson(DATA.assign(time=np.array(["wet", "dry", "mild"])[DATA.time % 3]))


def test_units(fit):
    other = poisson(
        DATA.assign(
            x=5e5 + 1e5 * DATA.x,
            y=4e6 + 1e5 * DATA.y,
            z=1e9 + 1e3 * DATA.z,
            time=DATA.time * 86400.0,
        )
    )
    assert other.loglik == pytest.approx(fit.loglik, abs=1e-5)
    assert value(other, "range") == pytest.approx(1e5 * value(fit, "range"), rel=1e-3)
    np.testing.assert_allclose(1e3 * other.coef.loc["z"], fit.coef.loc["z"], rtol=1e-3)
    np.testing.assert_allclose(other.predict(), fit.predict(), rtol=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "student"])
@pytest.mark.parametrize("scale", [1e-8, 1e9])
def test_units_of_the_response(family, scale):
    data = survey("gaussian", dispersion=0.3)
    plain, scaled = (kf.glmm(USUAL, data.assign(r=(data.r + 50) * s), family) for s in (1, scale))
    assert scaled.loglik + len(data) * np.log(scale) == pytest.approx(plain.loglik, abs=1e-4)
    np.testing.assert_allclose(scaled.coef / scale, plain.coef, rtol=1e-3)


def test_longitude_across_the_date_line():
    formula = "r ~ z + exponential(lon, lat):ar1(time)"
    west, across = (
        poisson(DATA.assign(lon=(east + 4 * DATA.x + 180) % 360 - 180, lat=4 * DATA.y), formula)
        for east in (10, 178)
    )
    assert across.loglik == pytest.approx(west.loglik, abs=1e-5)
    assert "km" in across.summary()
    assert 30 < value(across, "range") < 400


@pytest.mark.parametrize("kernel", ["exponential", "gaussian"])
def test_sites_at_one_place(kernel):
    first, formula = DATA[DATA.site == 0].iloc[0], USUAL.replace("exponential", kernel)
    fits = [
        poisson(
            DATA.assign(
                x=DATA.x.mask(DATA.site == 1, first.x + gap), y=DATA.y.mask(DATA.site == 1, first.y)
            ),
            formula,
        )
        for gap in (0, 1e-9)
    ]
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-3)
    np.testing.assert_allclose(
        fits[0].predict(DATA.assign(x=DATA.x + 0.01)),
        fits[1].predict(DATA.assign(x=DATA.x + 0.01)),
        rtol=1e-2,
    )


def test_an_empty_response_is_left_out_and_counted():
    holed = poisson(DATA.assign(r=DATA.r.mask(DATA.index < 5)))
    assert holed.loglik == pytest.approx(poisson(DATA[5:]).loglik)
    assert "5 rows with an empty response" in holed.summary()


@pytest.mark.parametrize("column", ["z", "x", "time", "area"])
def test_empty_inputs(column):
    data, formula = DATA.assign(area=1.0).astype(float), USUAL + " + offset(log(area))"
    data.loc[17, column] = 0 if column == "area" else np.nan
    with pytest.raises(kf.InputError, match=f"{column}.*17"):
        poisson(data, formula)
    assert poisson(data, formula, missing="drop").n_obs == len(data) - 1


@pytest.mark.parametrize(("bad", "options"), [(-1, {}), (0.5, {}), (2000, {"trials": "n"})])
def test_impossible_counts(bad, options):
    data = DATA.assign(n=1000, r=DATA.r.astype(float).mask(DATA.index == 17, bad))
    with pytest.raises(kf.InputError, match=r"'r'.*17"):
        kf.glmm(USUAL, data, "binomial" if options else "poisson", **options)


@pytest.mark.parametrize(
    ("formula", "family", "rows", "message"),
    [
        (USUAL + " + I(2 * z)", "poisson", "z < 99", r"I\(2 \* z\)"),
        ("I(z > 0) ~ z + iid(site)", "binomial", "z < 99", "z cannot be estimated .separation"),
        ("I(0 * r) ~ iid(site)", "nbinom2", "z < 99", "separation"),
        (USUAL, "poisson", "time == 3", "rho .* only one value of time"),
        (USUAL, "poisson", "site == 3", "range .* only one value of x, y"),
        (
            "r ~ iid(site):iid(time)",
            "gaussian",
            "z < 99",
            r"iid\(time\).variance; gaussian.dispersion",
        ),
        ("r ~ iid(site) + iid(site, name='again')", "poisson", "z < 99", "confounded"),
        ("I(0 * r + 3) ~ iid(site)", "gaussian", "z < 99", "3 in every row"),
    ],
)
def test_what_cannot_be_estimated_is_named(formula, family, rows, message):
    with pytest.raises(kf.InputError, match=message):
        kf.glmm(formula, DATA.query(rows), family)


def test_a_variance_at_zero(fit):
    balanced = pd.concat([DATA.assign(g=0), DATA.assign(g=1)])
    result = poisson(balanced, USUAL + " + iid(g)", method="laplace")
    last = result.params.iloc[-1]
    assert last.estimate < 1e-6
    assert last[["se", "lower", "upper"]].isna().all()
    assert not result.check()
    assert "iid(g) is at its boundary" in result.summary()
    np.testing.assert_allclose(result.coef, poisson(balanced, method="laplace").coef, rtol=1e-3)
    assert fit.check()


def test_rho_at_one():
    first = survey(times=2, missing=0).query("time == 0")
    result = poisson(pd.concat([first.assign(time=t) for t in range(5)]))
    assert value(result, "rho") > 0.9999
    assert np.isnan(value(result, "rho", "se"))
    assert "rho of exponential(x, y):ar1(time) is at its boundary, 1" in " ".join(
        result.summary().split()
    )


@pytest.mark.parametrize("unit", [1e-5, 0.5, 4, 86400])
@pytest.mark.parametrize("rho", [0.7, -0.6])
def test_the_unit_of_time_does_not_matter(unit, rho, tmp_path):
    data, new = survey(rho=rho), DATA[:30].assign(time=np.arange(30) % 3 + 11)
    plain, scaled = (poisson(data.assign(time=data.time * k)) for k in (1, unit))
    assert scaled.loglik == pytest.approx(plain.loglik, abs=1e-4)
    scaled.save(tmp_path / "fit")
    found = kf.load(tmp_path / "fit").predict(new.assign(time=new.time * unit))
    np.testing.assert_allclose(found, plain.predict(new), rtol=0.01)


def test_weights_that_make_the_likelihood_unbounded_are_an_error():
    """Identical rows in each cell show no noise at all."""
    with pytest.raises(kf.ConvergenceError, match="identical rows"):
        kf.glmm(USUAL, survey("gaussian", dispersion=0.3).assign(w=3), weights="w")


def test_no_convergence_is_an_error(monkeypatch):
    monkeypatch.setattr(objective, "EXACT", objective.Settings(max_steps=2))
    with pytest.raises(kf.ConvergenceError, match="still climbing") as caught:
        poisson(DATA)
    assert len(caught.value.state["trace"]) == 2
    assert len(caught.value.state["params"]) == 3


@pytest.mark.parametrize("kernel", ["leroux", "icar", "bym2"])
def test_islands_and_areas_without_data(kernel):
    data, formula = table(), f"r ~ {kernel}(site):ar1(time)"
    result = poisson(data[data.site != 1], formula, neighbours=EDGES)
    assert np.isfinite(result.predict(data).to_numpy()).all()
    with pytest.raises(kf.InputError, match="77"):
        poisson(data.replace({"site": {2: 77}}), formula, neighbours=EDGES)


def test_uncertainty_grows_away_from_the_data():
    result = poisson(DATA[DATA.time != 5])
    row = DATA[DATA.time == 4].nlargest(1, "r")
    later = result.predict(pd.concat([row.assign(time=t) for t in (4, 5, 14, 60)]), "link")
    apart = result.predict(pd.concat([row.assign(x=row.x + d) for d in (0, 0.01, 0.05, 9)]), "link")
    for found in (later, apart):
        assert (np.diff(found.se) > 0).all()
        assert found.estimate.iloc[-1] == pytest.approx(
            result.coef.estimate @ [1, row.z.item()], abs=1e-4
        )


def test_the_offset_is_needed_and_kept():
    data = DATA.assign(area=np.where(DATA.site % 2, 1.0, 20.0))
    data["r"] = np.random.default_rng(0).poisson((1 + data.r) * data.area)
    result = poisson(data, USUAL + " + offset(log(area))")
    with pytest.raises(kf.InputError, match="area"):
        result.predict(DATA)
    np.testing.assert_allclose(
        result.predict(data.assign(area=2 * data.area)).estimate, 2 * result.fitted
    )


def test_unseen_levels():
    result = poisson(DATA.assign(g=np.where(DATA.z > 0, "a", "b")), "r ~ g + iid(site)")
    with pytest.raises(kf.InputError, match="'c'"):
        result.predict({"g": ["c"], "site": [1]})
    found = result.predict({"g": ["a"], "site": [999]}, "link").iloc[0]
    assert found.estimate == pytest.approx(result.coef.estimate.iloc[0])
    assert found.se**2 == pytest.approx(value(result, "variance") + result.vcov.iloc[0, 0])


def test_a_million_cells_in_bounded_memory(fit):
    grid = pd.MultiIndex.from_product(
        [np.linspace(0, 1, 50), np.linspace(0, 1, 50), range(400)], names=["x", "y", "time"]
    )
    grid = grid.to_frame(index=False).assign(z=0.0)
    tracemalloc.start()
    total = fit.total(grid)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6e8
    assert 0 < total.se.item() < total.estimate.item()


def test_a_fit_too_large_is_refused_at_once():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(200_000, 3)), columns=["x", "y", "r"])
    began = time.process_time()
    with pytest.raises(kf.TooLargeError, match=r"200,000 .* GB .* fewer distinct sites"):
        kf.glmm("r ~ exponential(x, y, knots=None)", data)
    assert time.process_time() - began < 20


def test_a_reloaded_fit_predicts_the_same(fit, tmp_path):
    fit.save(tmp_path / "fit")
    new = DATA.assign(x=DATA.x + 0.01, time=DATA.time + 1)
    pd.testing.assert_frame_equal(
        kf.load(tmp_path / "fit").predict(new), fit.predict(new), rtol=1e-7
    )
