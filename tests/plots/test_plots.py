import base64
import io
import itertools
import sys
from html.parser import HTMLParser

import geopandas
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kronfit as kf
from kronfit.errors import MissingExtraError

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
pyplot = pytest.importorskip("matplotlib.pyplot")

NASTY = r"$\nope{$ <script>alert(1)</script>"
SITES, TIMES = 18, 10


@pytest.fixture(autouse=True)
def close_figures():
    pyplot.close("all")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    site, t = np.divmod(np.arange(SITES * TIMES), TIMES)
    xy = rng.uniform(0, [10, 6], (SITES, 2))
    factors = {"s": kf.kernels.exponential(range=4).matrix(xy)}
    factors["t"] = kf.kernels.ar1(rho=0.7).matrix(np.arange(TIMES))
    eta = kf.Kronecker(factors).sample(1, rng=rng).ravel()
    frame = pd.DataFrame({"x": xy[site, 0], "y": xy[site, 1], "t": t + 2000, "area": site})
    frame["w"] = rng.normal(size=len(t))
    frame["z"] = eta + frame.w + rng.normal(0, 0.4, len(t))
    frame["count"] = rng.poisson(np.exp(1 + eta))
    frame["catch"] = (rng.random(len(t)) < 0.55 + 0.4 * np.tanh(eta)) * rng.gamma(4, np.exp(eta))
    frame["wins"] = rng.binomial(20, 1 / (1 + np.exp(-eta)))
    frame["month"] = pd.date_range("2020-01-01", periods=TIMES, freq="MS")[t]
    frame["kind"] = rng.choice(["cod", "hake"], len(t))
    return frame.assign(games=20).sample(frac=0.9, random_state=1)


CHAIN = [(k, k + 1) for k in range(SITES - 1)]


@pytest.fixture(scope="module")
def fit(data):
    return kf.glmm("z ~ w + exponential(x, y):ar1(t)", data, family="gaussian")


@pytest.fixture(scope="module")
def areal(data):
    return kf.glmm("count ~ leroux(area):ar1(month)", data, family="poisson", neighbours=CHAIN)


def titled(figure, text):
    return next(panel for panel in figure.axes if panel.get_title() == text)


@pytest.mark.parametrize("show", ["estimate", "se"])
def test_maps_show_the_predicted_term(fit, show):
    mesh = titled(fit.plot(times=[2003, 2012], show=show), "t = 2012").collections[0]
    corners, values = mesh.get_coordinates(), mesh.get_array().ravel()
    centres = ((corners[1:, 1:] + corners[:-1, :-1]) / 2).reshape(-1, 2)[
        ~np.ma.getmaskarray(values)
    ]
    new = pd.DataFrame(centres, columns=["x", "y"]).assign(t=2012, w=0)
    assert len(new) > 1000
    np.testing.assert_allclose(values.compressed(), fit.predict(new, term=0)[show], atol=1e-8)


def test_a_map_stays_whole_across_the_date_line(data):
    moved = data.assign(lon=(data.x + 355) % 360 - 180, lat=data.y)
    figure = kf.glmm("z ~ w + exponential(lat, lon):ar1(t)", moved, family="gaussian").plot()
    assert 170 < figure.axes[0].get_xlim()[0] < figure.axes[0].get_xlim()[1] < 190


def test_areas_without_positions_are_labelled_stripes(areal):
    panel = areal.plot().axes[0]
    rows = [int(label.get_text()) for label in panel.get_yticklabels()]
    months = [label.get_text() for label in panel.get_xticklabels()]
    new = pd.DataFrame(itertools.product(rows, months), columns=["area", "month"])
    expected = areal.predict(new, term=0).estimate
    np.testing.assert_allclose(panel.images[0].get_array().ravel(), expected, atol=1e-8)


def test_areas_with_positions(areal, data):
    centres = data.groupby("area")[["x", "y"]].first().iloc[::-1]
    dots = areal.plot(areas=centres, times="2020-03-01").axes[0].collections[0]
    expected = areal.predict({"area": centres.index, "month": ["2020-03-01"] * SITES}, term=0)
    np.testing.assert_allclose(dots.get_array(), expected.estimate, atol=1e-8)
    shapes = geopandas.GeoSeries.from_xy(centres.x, centres.y).buffer(0.3)
    drawn = areal.plot(areas=shapes, times="2020-03-01").axes[0].collections[0]
    np.testing.assert_allclose(drawn.get_facecolor(), dots.to_rgba(dots.get_array()))


def test_a_third_axis_is_held_at_a_level(data):
    fit = kf.glmm("z ~ w + iid(area):ar1(t):cs(kind)", data, family="gaussian")
    figure = fit.plot(at={"kind": "hake"}, times=[2004])
    rows = [int(label.get_text()) for label in figure.axes[0].get_yticklabels()]
    expected = fit.predict(pd.DataFrame({"area": rows, "t": 2004, "kind": "hake", "w": 0}), term=0)
    np.testing.assert_allclose(figure.axes[0].images[0].get_array().ravel(), expected.estimate)
    assert "kind = hake" in figure.get_suptitle()


def drawn_series(panel, style="-"):
    lines = [line for line in panel.lines if line.get_linestyle() == style]
    return np.concatenate([line.get_xydata() for line in lines])


def test_series_show_the_predictions_and_a_forecast(fit, data):
    area = data.area.value_counts().index[0]
    rows = data[data.area == area].sort_values("t")
    future = rows[:3].assign(t=[2010, 2011, 2012])
    key = tuple(rows[["x", "y"]].iloc[0])
    (panel,) = fit.plot("series", groups=[key], new=future).axes
    for style, frame in (("-", rows), ("--", future)):
        expected = np.c_[frame.t, fit.predict(frame).estimate]
        np.testing.assert_allclose(drawn_series(panel, style), expected)
    band = panel.collections[0].get_paths()[0].vertices[:, 1]
    assert band.min() == pytest.approx(fit.predict(rows).lower.min())
    np.testing.assert_allclose(drawn_series(panel, "None")[:, 1], rows.z)


def test_pooled_series_are_proportions_of_the_trials(data):
    fit = kf.glmm("wins ~ iid(area):ar1(t)", data, family="binomial", trials="games")
    (panel,) = fit.plot("series", by=[]).axes
    np.testing.assert_allclose(drawn_series(panel)[:, 1], fit.fitted.groupby(data.t).mean())
    np.testing.assert_allclose(
        drawn_series(panel, "None")[:, 1], data.groupby("t").wins.mean() / 20
    )


def test_the_quantile_plot_shows_the_residuals(fit):
    dots = fit.plot("residuals", rng=5).axes[0].lines[-1]
    np.testing.assert_array_equal(dots.get_ydata(), np.sort(fit.residuals(rng=5)))


def test_the_variogram_matches_its_definition_and_the_closed_form(fit, data):
    panel = fit.plot("variogram", simulations=1500).axes[1]
    fitted, observed = panel.lines
    wide = data.assign(r=data.z - fit.rows.X @ fit.beta).pivot(
        index="t", columns="area", values="r"
    )
    lags = observed.get_xdata().astype(int)
    assert lags.tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(
        observed.get_ydata(), [np.nanmean(wide.diff(k) ** 2) / 2 for k in lags]
    )
    value = fit.params.set_index("parameter").estimate
    exact = value["dispersion"] + value["variance"] * (1 - value["rho"] ** lags)
    np.testing.assert_allclose(fitted.get_ydata(), exact, rtol=0.04)


def test_fixed_effects_do_not_swamp_the_variogram_of_zeros_and_ones(data):
    far = data.assign(w=data.w * 3, seen=(data.w * 6 + data["count"] > 3) * 1)
    fit = kf.glmm("seen ~ w + iid(area):ar1(t, rho=0.7, variance=1)", far, family="binomial")
    _, observed = fit.plot("variogram").axes[0].lines
    raw = fit.family.initial(fit.model.response)
    assert observed.get_ydata().max() < raw.var() < (raw - fit.rows.X @ fit.beta).var()


def test_distances_between_areas_are_borders_crossed(areal):
    dots = areal.plot("variogram", simulations=3).axes[0].lines[3]
    assert dots.get_xdata()[:4].tolist() == [0, 1, 2, 3]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), min_size=1), st.integers(0, 6))
def test_pairs_are_those_of_a_full_search(rows, lag):
    from kronfit.plots.pairs import Pairs

    (groups, when), times = np.array(rows).T, np.array([0.0, 1, 2, 5, 6])
    pairs, rng = Pairs(groups, times, when), np.random.default_rng(0)
    expected = [
        (i, j)
        for i, j in itertools.combinations(range(len(rows)), 2)
        if groups[i] == groups[j] and abs(times[when[i]] - times[when[j]]) == lag
    ]
    for most in (10**6, 2):
        found = np.sort(pairs.within(lag - 0.5, lag + 0.5, most, rng), axis=0).T
        assert len(found) == min(most, len(expected))
        assert set(map(tuple, found)) <= set(expected)
        assert most == 2 or sorted(map(tuple, found)) == expected


def test_factor_maps_and_thresholds():
    estimate = kf.mle(np.random.default_rng(0).normal(size=(9, 3, 4, 2)))
    for panel, factor in zip(estimate.plot().axes, estimate.factors, strict=False):
        spread = np.sqrt(factor.diagonal())
        np.testing.assert_allclose(panel.images[0].get_array(), factor / np.outer(spread, spread))
    _, unique, exists = kf.plots.plot(kf.plan((6, 3), n=3)).axes[1].patches
    sizes = [kf.sample_size((6, m)) for m in range(1, 19)]
    assert (unique.get_data().values + 0.5).tolist() == [size.unique for size in sizes]
    assert (exists.get_data().values + 0.5).tolist() == [size.exists for size in sizes]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.images, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def read_report(fit):
    page = Page(kf.plots.report(fit))
    assert not page.tags & {"script", "link", "a"} and not pyplot.get_fignums()
    for source in page.images:
        png = base64.b64decode(source.removeprefix("data:image/png;base64,"))
        assert pyplot.imread(io.BytesIO(png)).std() > 0.02
    return page


@pytest.mark.parametrize(
    ("formula", "family", "figures"),
    [
        ("catch ~ offset(w/9) + exponential(x, y):ar1(month)", "delta_gamma", 6),
        ("count ~ w", "poisson", 2),
        ("count ~ w:iid(area) + periodic(t, period=4):ar1(t)", "poisson", 5),
        ("count ~ matern(x, y, w)", "poisson", 3),
    ],
)
def test_reports(data, formula, family, figures):
    fit = kf.glmm(formula, data, family=family)
    page = read_report(fit)
    assert len(page.images) == figures
    assert f"{fit.loglik:.3f}" in page.text and f"{fit.coef.estimate.iloc[0]:.5g}" in page.text
    assert all(finding.message in page.text for finding in fit.check())


def test_the_report_has_the_tables_and_figures_of_newer_models(data):
    formula = "count ~ kind + s(w, k=5) + (1 + z | area)"
    fit = kf.glmm(formula, data, "zipoisson", zero="~ kind", method="laplace")
    page = read_report(fit)
    tests, pair = fit.anova(), fit.correlations("(1 + z | area)").iloc[0]
    ratio = fit.coefficients(ratios=True).estimate.iloc[1]
    for value in (*tests.chisq, tests.edf.iloc[-1], pair.estimate, ratio):
        assert f"{value:.5g}" in page.text
    assert "logit(zero) ~ kind" in page.text
    assert len(page.images) == 3  # the groups' effects, the predictors' effects, the residuals


def test_the_variogram_keeps_a_smooth_at_its_fitted_curve(data):
    wavy = data.assign(z=data.z + 8 * np.sin(2 * data.w))
    fit = kf.glmm("z ~ s(w) + iid(area):ar1(t)", wavy)
    fitted, observed = fit.plot("variogram").axes[0].lines
    assert observed.get_ydata().max() < 3 < wavy.z.var() / 5
    np.testing.assert_allclose(fitted.get_ydata(), observed.get_ydata(), rtol=0.35)


def test_labels_stay_text_in_figures_and_pages(data):
    data = data.assign(**{NASTY: data.z}, area=[f"{NASTY}{k}" for k in data.area])
    fit = kf.glmm(f"`{NASTY}` ~ w + iid(area):ar1(t, name='{NASTY}')", data, family="gaussian")
    assert f"GLMM for `{NASTY}`" in read_report(fit).text
    cells = itertools.product(range(9), ["$^$", "$_$"], ["$a^$", "$b^$", "<i>"])
    long = pd.DataFrame(cells, columns=["area", NASTY, "k"])
    long["v"] = np.random.default_rng(0).normal(size=len(long))
    estimate = kf.mle(long, sample="area", axes=[NASTY, "k"], value="v")
    page = read_report(estimate)
    assert NASTY in page.text and "i" not in page.tags
    with matplotlib.rc_context({"text.usetex": True}):
        figure = estimate.plot()
    figure.canvas.draw()
    assert "$^$" in [label.get_text() for label in figure.axes[0].get_yticklabels()]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("factors", {}, "'field' or 'series'"),
        ("field", {"colour": "red"}, "no option colour"),
        ("field", {"term": "nope"}, "no term"),
        ("field", {"part": "positive"}, "hurdle"),
        ("field", {"times": ["soon"]}, "soon"),
        ("field", {"times": range(100)}, "at most 48"),
        ("field", {"at": {"kind": "cod"}}, "at="),
        ("field", {"areas": pd.DataFrame()}, "areas="),
        ("series", {"by": "area"}, "columns that the model uses"),
        ("series", {"groups": [(0, 0)]}, "No row"),
        ("series", {"last": 0}, "last"),
    ],
)
def test_bad_options_leave_no_figure_open(fit, kind, options, message):
    with pytest.raises(kf.InputError, match=message):
        fit.plot(kind, **options)
    assert not pyplot.get_fignums()


def test_without_matplotlib(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for function in (kf.plots.plot, kf.plots.report):
        with pytest.raises(MissingExtraError, match=r"\[plot\]"):
            function(fit)
