"""Effects, totals and maps show the numbers of the matching tables, from Python and from files."""

import sys

import geopandas
import matplotlib
import numpy as np
import pandas as pd
import pytest
import shapely
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm

import kronfit as kf
from kronfit.cli import main
from kronfit.data.table import DataNote
from kronfit.plots import detached as plot

matplotlib.use("agg")

YEARS = [2003, 2004, 2007]
ENDS = ["estimate", "lower", "upper"]


@pytest.fixture(scope="module")
def tows():
    rng = np.random.default_rng(1)
    sites = pd.DataFrame(rng.uniform(0, 10, (40, 2)).round(3), columns=["x", "y"])
    sites["station"] = [f"Reef {k}" for k in range(40)]
    data = sites.merge(pd.DataFrame({"year": YEARS}), how="cross")
    data["depth"] = rng.uniform(20, 200, len(data))
    data["gear"] = rng.choice(["net", "trap"], len(data))
    eta = 2 + np.sin(data.x / 2 + data.year) - ((data.depth - 100) / 60) ** 2
    data["fish"] = rng.poisson(np.exp(eta))
    return data.assign(kg=data.fish * rng.gamma(5, 0.2, len(data)))


@pytest.fixture(scope="module")
def survey(tows, tmp_path_factory):
    """As it is after saving."""
    formula = "fish ~ gear + s(depth, k=6) + exponential(x, y):iid(year)"
    path = tmp_path_factory.mktemp("fits") / "survey.fit"
    kf.glmm(formula, tows, "poisson", method="laplace").save(path)
    return kf.load(path)


@pytest.fixture(scope="module")
def grid():
    cells = pd.MultiIndex.from_product([np.arange(0.5, 10)] * 2, names=["X", "Y"])
    cells = cells.to_frame(index=False).query("X + Y > 3").sample(frac=1, random_state=0)
    return cells.assign(depth=20 + 18 * cells.X, gear="net", size=2.0)


@pytest.fixture(scope="module")
def districts():
    shapes = [shapely.box(k % 4, k // 4, k % 4 + 1, k // 4 + 1) for k in range(12)]
    table = {"fid_": range(1, 13), "code": [f"{1001 + k:05}" for k in range(12)]}
    return geopandas.GeoDataFrame(table, geometry=shapes, crs=4326).iloc[::-1]


@pytest.fixture(scope="module")
def cases():
    rng = np.random.default_rng(2)
    cells = [range(1001, 1013), YEARS, ["f", "m"]]
    data = pd.MultiIndex.from_product(cells, names=["area", "year", "sex"]).to_frame(index=False)
    data["expected"] = rng.uniform(20, 80, len(data))
    return data.assign(cases=rng.poisson(data.expected * np.exp((data.area - 1006) / 10)))


@pytest.fixture(scope="module")
def disease(cases):
    formula = "cases ~ sex + offset(log(expected)) + iid(area) + rw1(year)"
    return kf.glmm(formula, cases, "poisson", method="laplace")


def maps(figure):
    return {panel.get_title(): panel.collections[0] for panel in figure.axes[:-1]}


def band(panel, k=0):
    heights = panel.collections[k].get_paths()[0].vertices[:, 1]
    return heights.min(), heights.max()


def test_effects_are_points_for_categories_and_curves_over_a_rug(survey, tows):
    gear, depth = plot(survey, "effect", level=0.8).axes
    table = survey.effect("gear", level=0.8)
    np.testing.assert_allclose(gear.lines[0].get_ydata(), table.estimate)
    bars = np.array(gear.collections[0].get_segments())[:, :, 1]
    np.testing.assert_allclose(bars, table[["lower", "upper"]])
    assert [tick.get_text() for tick in gear.get_xticklabels()] == ["net", "trap"]
    table = survey.effect("depth", level=0.8)
    np.testing.assert_allclose(depth.lines[0].get_xydata(), table[["depth", "estimate"]])
    np.testing.assert_allclose(band(depth), (table.lower.min(), table.upper.max()))
    rug = np.array(depth.collections[1].get_segments())[:, 0, 0]
    np.testing.assert_allclose(rug, np.sort(tows.depth))
    (own,) = plot(survey, "effect", name="s(depth)").axes
    np.testing.assert_allclose(own.lines[0].get_ydata(), survey.effect("s(depth)").estimate)


def test_an_interaction_has_a_curve_for_each_level_where_it_has_data(tows):
    data = tows[(tows.gear == "net") | (tows.depth < 120)]
    fit = kf.glmm("fish ~ depth * gear", data, "poisson")
    (panel,) = plot(fit, "effect", name="depth").axes
    table = fit.effect("depth", by="gear").query("gear == 'trap'")
    drawn = panel.lines[1].get_ydata()
    np.testing.assert_allclose(drawn[table.depth < 110], table.estimate[table.depth < 110])
    assert np.isnan(drawn[table.depth > 125]).all()
    assert [text.get_text().strip() for text in panel.get_legend().texts] == ["net", "trap"]


def test_a_hurdle_has_effects_surfaces_totals_and_maps(tows, grid):
    fit = kf.glmm(["kg ~ depth", "kg ~ C(year) + depth + s(x, y, k=12)"], tows, "delta_gamma")
    depth, _, surface, _ = plot(fit, "effect").axes
    np.testing.assert_allclose(depth.lines[0].get_ydata(), fit.effect("depth").estimate)
    assert surface.get_title() == "s(x, y, k=12), positive part"
    mesh = surface.collections[0]
    i, j = np.argwhere(~mesh.get_array().mask)[1000]
    centre = mesh.get_coordinates()[i : i + 2, j : j + 2].mean(axis=(0, 1))
    expected = fit.parts.positive.predict({"x": centre[:1], "y": centre[1:]}, term=0).estimate
    assert mesh.get_array()[i, j] == pytest.approx(expected[0])
    rows = grid.assign(year=2004)
    index = plot(fit, "total", new=grid).axes[0].lines[0].get_ydata()
    assert index[1] == pytest.approx(fit.total(rows).estimate.iloc[0])
    cells = maps(plot(fit, "map", new=rows, part="presence"))["year = 2004"].get_array()
    assert cells.max() == pytest.approx(fit.parts.presence.predict(rows).estimate.max())


def test_the_positive_part_is_drawn_from_its_own_rows(tows):
    formula = "kg ~ s(x, y, k=8, by=gear) + iid(station):iid(year)"
    fit = kf.glmm(["kg ~ 1", formula], tows, "delta_gamma", method="laplace")
    sites = plot(fit, "effect", name="s(x, y)").axes[0].collections[1].get_offsets()
    assert len(sites) == tows.query("kg > 0 and gear == 'net'").station.nunique()
    assert plot(fit, "variogram", simulations=2).axes[0].lines[1].get_xdata().tolist() == [1]


def test_totals_use_a_grid_at_every_time(survey, grid):
    rows = grid.merge(pd.DataFrame({"year": YEARS}), how="cross")
    table = survey.total(rows, by="year", weights="size")
    for new in (grid, rows):
        (panel,) = plot(survey, "total", new=new, by="year", weights="size").axes
        np.testing.assert_allclose(panel.lines[0].get_xydata(), np.c_[YEARS, table.estimate])
        np.testing.assert_allclose(band(panel), (table.lower.min(), table.upper.max()))
    centres = survey.total(rows, by="year", mean_of=["X", "Y"])
    panels = plot(survey, "total", new=grid, mean_of=["X", "Y"]).axes
    for panel, name in zip(panels, "XY", strict=True):
        np.testing.assert_allclose(panel.lines[0].get_ydata(), centres.loc[name].estimate)
    area = plot(survey, "total", new=rows, show="area").axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(area, survey.effective_area(rows, "year").estimate)


@pytest.mark.parametrize(
    ("options", "column"),
    [({}, "estimate"), ({"show": "se"}, "se"), ({"exceed": 3}, "exceedance")],
)
def test_a_grid_is_mapped_as_cells(survey, grid, options, column):
    drawn = maps(plot(survey, "map", new=grid, **options))
    assert list(drawn) == [f"year = {year}" for year in YEARS]
    mesh, expected = drawn["year = 2007"], survey.predict(grid.assign(year=2007), exceed=3)
    image = mesh.get_array()
    assert isinstance(mesh, QuadMesh) and image.count() == len(grid)
    np.testing.assert_allclose(image[grid.Y.astype(int), grid.X.astype(int)], expected[column])


def test_scattered_rows_are_dots_even_without_a_random_term(tows):
    fit = kf.glmm("fish ~ C(year) + depth", tows, "poisson")
    dots = maps(plot(fit, "map", new=tows, times=2004))["year = 2004"]
    shown = pd.Series(dots.get_array(), dots.get_offsets()[:, 0])
    np.testing.assert_allclose(shown[tows.x[tows.year == 2004]], fit.fitted[tows.year == 2004])
    with pytest.raises(kf.InputError, match="needs places"):
        plot(fit, "map")


def test_risks_and_exceedance_on_polygons(disease, cases, districts):
    rows = cases.query("year == 2007 and sex == 'm'").iloc[::-1]
    expected = disease.predict(rows, offset=False, exceed=1)
    for show, column in (("risk", "estimate"), ("exceedance", "exceedance")):
        drawn = maps(plot(disease, "map", areas=districts, show=show, at={"sex": "m"}))
        np.testing.assert_allclose(drawn["year = 2007"].get_array(), expected[column])
    both = maps(plot(disease, "map", areas=districts, show="risk", times=[2007]))["year = 2007"]
    sums = cases.assign(fitted=disease.fitted).query("year == 2007").groupby("area")
    np.testing.assert_allclose(both.get_array(), (sums.fitted.sum() / sums.expected.sum())[::-1])
    assert isinstance(both.norm, LogNorm) and both.norm(1.0) == pytest.approx(0.5)
    with pytest.raises(kf.InputError, match="differ in 'sex'"):
        plot(disease, "map", areas=districts, show="exceedance")


def test_a_rate_is_not_called_a_relative_risk(cases, districts):
    data = cases.assign(people=cases.expected * 1e4)
    fit = kf.glmm("cases ~ offset(log(people)) + iid(area)", data, "poisson", method="laplace")
    figure = plot(fit, "map", areas=districts, show="risk")
    overall = data.cases.sum() / data.people.sum()
    assert "relative" not in figure.get_suptitle()
    assert maps(figure)[""].norm(overall) == pytest.approx(0.5, abs=0.01)


def test_labels_of_polygons_are_found_or_refused(disease, districts):
    rival = districts.assign(old=districts.code.to_numpy()[::-1])
    with pytest.raises(kf.InputError, match="code and old both hold labels of area"):
        plot(disease, "map", areas=rival)
    old, own = (plot(disease, term=0, areas=rival, label=name) for name in ("old", "code"))
    np.testing.assert_array_equal(maps(old)[""].get_array(), maps(own)[""].get_array()[::-1])
    with pytest.raises(kf.InputError, match=r"area has 1001.*fid_ has 12"):
        plot(disease, "map", areas=districts.drop(columns="code"))
    with pytest.warns(DataNote, match="1 of the 12 labels of area.*1012"):
        figure = plot(disease, term=0, areas=districts.replace({"01012": "lake"}))
    assert maps(figure)[""].get_array().mask.tolist() == [True] + [False] * 11


def test_independent_years_are_time(survey):
    assert list(maps(plot(survey))) == [f"year = {year}" for year in YEARS]
    held, timed = plot(survey, at={"year": 2004}), plot(survey, times=2004)
    np.testing.assert_allclose(*(f.axes[0].collections[0].get_array() for f in (held, timed)))
    assert plot(survey, "series").axes[0].lines[0].get_xdata().tolist() == YEARS
    assert "year" in [panel.get_xlabel() for panel in plot(survey, "residuals").axes]
    assert plot(survey, "variogram", simulations=2).axes[1].get_xlabel().startswith("lag in year")


@pytest.mark.parametrize(
    ("name", "labels", "timed"),
    [
        ("surveyYear", [1, 2, 3], True),
        ("annee", YEARS, True),
        ("visit", ["2020-01-05", "2020-02-05", "2020-04-05"], True),
        ("soak_time", [1, 2, 3], False),
        ("season", ["dry", "wet", "cool"], False),
    ],
)
def test_which_groups_are_time(tows, name, labels, timed):
    data = tows.assign(**{name: tows.year.map(dict(zip(YEARS, labels, strict=True)))})
    fit = kf.glmm(f"kg ~ exponential(x, y, range=3):iid({name})", data)
    assert (name in [panel.get_xlabel() for panel in plot(fit, "residuals").axes]) == timed
    assert list(maps(plot(fit))) == [f"{name} = {label}" for label in sorted(labels)]


def test_stations_have_their_names(survey, tows):
    wanted = tows[tows.station == "Reef 7"]
    indexed = kf.glmm("kg ~ exponential(x, y, range=3):iid(year)", tows.set_index("station"))
    for fit, options, y in ((survey, {"names": tows}, "fish"), (indexed, {}, "kg")):
        (panel,) = plot(fit, "series", groups="Reef 7", **options).axes
        assert panel.get_title() == "Reef 7"
        np.testing.assert_allclose(panel.lines[-1].get_ydata(), wanted[y])
    with pytest.raises(kf.InputError, match="no column has a name of its own"):
        plot(survey, "series", names=tows.drop(columns="station"))


def test_slopes_by_group_their_correlation_and_a_walks_line(tows):
    data = tows.assign(u=tows.depth / 100, g=np.arange(len(tows)) // 15, t=np.arange(120) % 8)
    fit = kf.glmm("y ~ u + (1 + u | g) + rw2(t)", data.assign(y=data.y + data.g * data.u + data.t))
    intercepts, slopes = plot(fit, term=0).axes
    groups = [int(tick.get_text()) for tick in slopes.get_xticklabels()]
    at = [fit.predict({"g": groups, "u": [u] * 8}, term=0).estimate for u in (0, 1)]
    np.testing.assert_allclose(intercepts.lines[0].get_ydata(), at[0], atol=1e-8)
    np.testing.assert_allclose(slopes.lines[0].get_ydata(), at[1] - at[0], atol=1e-8)
    image = plot(fit, "correlations").axes[0].images[0].get_array()
    assert image[0, 1] == image[1, 0] == fit.correlations(0).estimate.iloc[0]
    walk = plot(fit, term=1).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(walk, fit.predict({"t": range(8)}, term=1).estimate, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("effect", {"name": "salt"}, "no predictor or smooth 'salt'"),
        ("total", {"weights": "size"}, "no column 'size'.*new="),
        ("total", {"new": {"x": [None], "y": [1], "depth": [50], "gear": ["net"]}}, "in row 0\\."),
        ("total", {"times": [1999]}, "No row has year = 1999"),
        ("map", {"show": "risk"}, "offset"),
        ("map", {"show": "exceedance"}, "exceed=10"),
        ("map", {"show": "se", "exceed": 1}, "applies to"),
        ("map", {"new": {"x": [1], "y": [2]}}, "no column 'gear'"),
        ("map", {"at": {"gear": "rod"}}, "No row has gear = rod"),
        ("map", {"coords": ["x"]}, "two columns"),
        ("correlations", {}, "no correlations"),
    ],
)
def test_bad_options(survey, kind, options, message):
    with pytest.raises(kf.InputError, match=message):
        plot(survey, kind, **options)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        assert main(line.split()) == code, capsys.readouterr().err
        return capsys.readouterr().err

    return run


def test_the_command_draws_what_python_does(run, survey, grid, tmp_path):
    survey.save("survey.fit")
    grid.to_csv("grid.csv", sep=";", decimal=",", index=False)
    run("plot survey.fit map --new grid.csv --exceed 3 --times 2004 --dpi 40")
    plot(survey, "map", new=grid, exceed=3, times=[2004]).savefig("own.png", dpi=40)
    assert (tmp_path / "figure.png").read_bytes() == (tmp_path / "own.png").read_bytes()
    run("plot survey.fit total --grid grid.csv --weights 4 --out index.pdf")
    assert (tmp_path / "index.pdf").read_bytes().startswith(b"%PDF")
    kf.mle(np.random.default_rng(0).normal(size=(9, 3, 2))).save("mle.fit")
    run("plot mle.fit --out factors.svg")
    assert "Factors of the covariance" in (tmp_path / "factors.svg").read_text()
    assert "no option --exceed" in run("plot survey.fit effect --exceed 2", 2)
    assert ".png" in run("plot survey.fit --out figure.jpg", 2)
    assert "glmm only" in run("report mle.fit --new grid.csv", 2)


@pytest.mark.parametrize("suffix", ["geojson", "gpkg", "shp"])
def test_files_of_polygons(run, disease, districts, tmp_path, suffix):
    disease.save("disease.fit")
    districts.to_file(f"areas.{suffix}")
    run(f"plot disease.fit field --term 0 --areas areas.{suffix} --dpi 40")
    plot(disease, term=0, areas=districts).savefig("own.png", dpi=40)
    assert (tmp_path / "figure.png").read_bytes() == (tmp_path / "own.png").read_bytes()


def test_faults_in_files_of_polygons(run, disease, districts, tmp_path, monkeypatch):
    disease.save("disease.fit")
    for layer in ("old", "new"):
        districts.to_file("two.gpkg", layer=layer)
    (tmp_path / "cut.geojson").write_text('{"type": "FeatureCollection", "features": [{')
    command = "plot disease.fit map --areas "
    assert "--layer old" in run(command + "two.gpkg", 2)
    assert "no column 'name'" in run(command + "two.gpkg --layer new --label name", 2)
    assert "do not match" in run(command + "two.gpkg --layer new --label fid_", 2)
    assert "cannot be read" in run(command + "cut.geojson", 2)
    monkeypatch.setitem(sys.modules, "geopandas", None)
    assert ".[maps]" in run(command + "two.gpkg", 2)
    assert not (tmp_path / "figure.png").exists()


def test_the_report_takes_polygons_and_a_grid(run, disease, districts, cases, tmp_path):
    disease.save("disease.fit")
    districts.to_file("areas.geojson")
    cases.query("sex == 'f'").to_csv("women.csv", index=False)
    run("report disease.fit --areas areas.geojson --new women.csv")
    page = (tmp_path / "report.html").read_text()
    for figure in ("Predicted relative risk", "Probability that the relative risk", "Total"):
        assert f'alt="{figure}' in page
