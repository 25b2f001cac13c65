"""The model's use of a column decides how it is read, in the fit and in new rows."""

import pickle

import numpy as np
import pandas as pd
import pytest

import kronfit as kf
from kronfit.data.labels import find_labels
from kronfit.data.table import DataNote
from kronfit.errors import InputError
from kronfit.spacetime.formula.build import build_design
from kronfit.spacetime.formula.design import Selection


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    site, t = np.divmod(np.arange(120), 10)
    data = pd.DataFrame({"site": site, "t": t, "e": 400 + 7.0 * site, "n": 5000 + site**2})
    for name, levels in {"a": "pqr", "b": "uv", "c": "xy"}.items():
        data[name] = rng.choice(list(levels), 120)
    data["z"], data["flag"] = rng.normal(size=120), rng.random(120) < 0.5
    walk = rng.normal(size=(12, 10)).cumsum(axis=1).ravel()
    return data.assign(y=walk + rng.normal(0, 0.5, 120))


def same_span(X, Y):
    return X.shape[1] == np.linalg.matrix_rank(Y) == np.linalg.matrix_rank(np.c_[X, Y])


DAYS = pd.to_datetime(["2020-01-01", "2020-01-31"])


@pytest.mark.parametrize(
    ("wanted", "known", "found"),
    [
        (["2020-01", "2020-02"], DAYS, [0, -1]),
        (DAYS, ["2020-02", "2020-01"], [1, -1]),
        ([20200131], DAYS, [1]),
        (DAYS, [20200131, 20200101], [1, 0]),
        (["31/01/20", "01/01/20"], DAYS, [1, 0]),
        (["31 Jan 2020"], ["2020-01-01", "2020-01-31"], [1]),
        (["2020-01-31T01:00+01:00"], DAYS.tz_localize("UTC"), [1]),
        (DAYS, DAYS.tz_localize("Asia/Tokyo"), [0, 1]),
        (["0,50", "1e-05"], [1e-5, 0.5], [1, 0]),
        ([0.5], ["0.50", "0.25"], [0]),
        (["03/04/2020", "05/04/2020"], ["03/04/2020", "15/04/2020"], [0, -1]),
        (["1.10"], ["1.1", "1.2"], [-1]),
        (["north.", "Oue\u0301st", "a  b"], ["Ouést", "North", "a b"], [1, 0, 2]),
        (["aa"], ["AA", "Aa"], [-1]),
        (["TRUE"], [False, True], [1]),
        (["12345678901234568"], [12345678901234567], [-1]),
    ],
)
def test_a_label_stored_otherwise_finds_the_fitted_one(wanted, known, found):
    assert find_labels(pd.Index(wanted), pd.Index(known)).tolist() == found


@pytest.mark.parametrize(
    ("wanted", "known"), [([1.1], ["1.1", "1.10"]), ([1], ["01", "1"]), (["01/02/2020"], DAYS)]
)
def test_a_label_that_may_be_either_of_two_is_refused(wanted, known):
    with pytest.raises(InputError, match=r"may be|ambiguous"):
        find_labels(pd.Index(wanted), pd.Index(known))


def test_one_instant_in_two_zones(data):
    data["when"] = pd.Timestamp("2021-05-01", tz="UTC") + pd.to_timedelta(data["t"], "h")
    design, rows = build_design('y ~ when + I(when > "2021-05-01T06:00+02:00")', data)
    assert (rows.X[:, 2] == (data["t"] > 4)).all() and "in UTC" in design.notes[0]
    elsewhere = data["when"].dt.tz_convert("America/Los_Angeles")
    for when in (elsewhere, elsewhere.astype(str)):
        np.testing.assert_array_equal(design.rows(data.assign(when=when)).X, rows.X)


@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (1e-3, 1.6e9), (1e-9, 0), (8.64e13, 1e18)])
def test_a_fit_does_not_depend_on_the_unit_of_time(data, scale, shift):
    plain = kf.glmm("y ~ iid(site):ar1(t)", data)
    fit = kf.glmm("y ~ iid(site):ar1(t)", data.assign(t=shift + scale * data["t"]))
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-5)
    assert "counted in steps of" in str(fit.summary())


def test_weeks_of_the_cdc():
    data = {"y": [1, 2, 3], "t": ["2014-W52", "2014-W53", "2015-W01"]}
    design, rows = build_design('y ~ ar1(t, weeks="cdc")', data)
    assert rows.terms[0].points[0].ravel().tolist() == [0, 1, 2] and "MMWR" in design.notes[0]
    assert design.rows({"t": ["2015-01-04"]}).terms[0].points[0].item() == 2
    design, rows = build_design("y ~ ar1(t)", data | {"t": ["2015-W52", "2015-W53", "2016-W01"]})
    assert "ISO weeks" in design.notes[0]
    assert design.rows({"t": ["2016-01-04"]}).terms[0].points[0].item() == 2


def test_packed_dates_in_a_kernel_on_coordinates():
    _, rows = build_design("y ~ matern(t)", {"y": [1, 2, 3], "t": [20200130, 20200131, 20200201]})
    assert rows.terms[0].points[0].ravel().tolist() == [0, 1, 2]


def test_packed_times_that_turn_a_year_only_in_new_rows_are_refused():
    design, _ = build_design("y ~ ar1(t)", {"y": [1, 2, 3], "t": [202050, 202051, 202052]})
    with pytest.raises(InputError, match="packed"):
        design.rows({"t": [202101]})


@pytest.mark.parametrize(
    ("days", "lags", "unit"),
    [
        ([(2, 29), (2, 30), (3, 1)], [0, 1, 2], "day"),
        ([(1, 16), (2, 16), (4, 16)], [0, 1, 3], "month"),
    ],
)
def test_the_calendar_of_a_climate_model(days, lags, unit, tmp_path):
    cftime = pytest.importorskip("cftime")
    times = [cftime.datetime(2001, *day, calendar="360_day") for day in days]
    fit = kf.glmm("y ~ ar1(t, rho=0.5, variance=1)", {"y": [1, 2, 4, 2, 1, 5], "t": times * 2})
    fit.save(tmp_path / "a.fit")
    design = kf.load(tmp_path / "a.fit").design
    assert design.terms[0].axes[0].unit == unit
    for new in (times, list(map(str, times))):
        assert design.rows({"t": new}).terms[0].points[0].ravel().tolist() == lags


def test_new_sites_in_other_units_are_refused(data):
    design, _ = build_design("y ~ exponential(e, n)", data)
    assert design.notes == ["e and n are plane coordinates, in their own units."]
    assert len(design.rows(data.assign(e=data["e"] + 500)).X) == 120
    for scale in (1000, 0.001):
        with pytest.raises(InputError, match=r"e runs from .* in the fit from 400 to 477"):
            design.rows(data[["e", "n"]] * scale)


@pytest.mark.parametrize(
    ("right", "names"),
    [
        ("z:flag", ("Intercept", "z:flag[False]", "z:flag[True]")),
        ("z*flag", ("Intercept", "z", "flag", "z:flag")),
        ("0 + flag", ("flag[False]", "flag[True]")),
        ("z:I(t > 4)", ("Intercept", "z:I(t > 4)[False]", "z:I(t > 4)[True]")),
    ],
)
def test_logical_values_are_categories_as_in_r(data, right, names):
    design, rows = build_design(f"y ~ {right}", data)
    assert design.columns == names
    explicit = right.replace("flag", "C(flag)").replace("I(", "C(")
    np.testing.assert_array_equal(rows.X, build_design(f"y ~ {explicit}", data)[1].X)
    for flag in (data["flag"].astype(int), data["flag"].astype(str).str.upper()):
        np.testing.assert_array_equal(design.rows(data.assign(flag=flag)).X, rows.X)


@pytest.mark.parametrize("term", ["ar1(t + 0 | site)", "cs(0 + t | site)", "exp(t + 0 | site)"])
def test_the_bar_of_glmmtmb_is_no_logical_or(data, term):
    with pytest.raises(InputError, match=r"glmmTMB.*\(t\):iid\(site\)"):
        build_design(f"y ~ {term}", data)


@pytest.mark.parametrize("empty", [["rv"], ["pu"], ["pv"], ["qu"], ["pu", "rv"]])
@pytest.mark.parametrize("right", ["a*b", "a:b", "a/b", "0 + a:b", "z*a*b", "poly(z, 2)*a*b"])
def test_an_empty_cell_has_no_coefficient(data, right, empty):
    data["cell"] = data["a"] + data["b"]
    some = data[~data["cell"].isin(empty)]
    design, rows = build_design(f"y ~ {right}", some)
    by_cell = build_design("y ~ " + right[:-3] + "cell", some)[1]
    assert same_span(rows.X, by_cell.X)
    cell = f"a = {empty[0][0]} and b = {empty[0][1]}"
    assert cell in design.notes[0]
    np.testing.assert_array_equal(design.rows(some[:5]).X, rows.X[:5])
    with pytest.raises(InputError, match=f"no rows with {cell}"):
        design.rows(data[data["cell"] == empty[0]])


def test_empty_cells_among_three_categories(data):
    data["cell"] = data["b"] + data["c"] + data["flag"].astype(str)
    some = data[~data["cell"].isin(["uxFalse", "vyTrue"])]
    X = build_design("y ~ b*c*flag", some)[1].X
    assert same_span(X, build_design("y ~ cell", some)[1].X)
    some = data[data["a"] + data["c"] != "px"]
    both = pd.get_dummies(pd.DataFrame({"ab": some.a + some.b, "ac": some.a + some.c}), dtype=float)
    assert same_span(build_design("y ~ a:b + a:c", some)[1].X, both.to_numpy())


@pytest.mark.parametrize("right", ["a + copy", "a*copy", "a*b + z + I(2*z)"])
def test_true_collinearity_is_still_refused(data, right):
    with pytest.raises(InputError, match="collinear"):
        build_design(f"y ~ {right}", data[data.a + data.b != "pu"].assign(copy=data["a"]))


def test_rows_without_the_offset(data):
    design, rows = build_design("y ~ z + offset(log(e) + z)", data)
    new = design.rows(data[["z"]], Selection(offset=False))
    assert not new.offset.any() and (new.X == rows.X).all()
    assert list(design.select(data, Selection(offset=False))) == ["z"]
    with pytest.raises(InputError, match="no column 'e'"):
        design.rows(data[["z"]])


def test_new_groups_are_counted(data):
    design, _ = build_design("y ~ iid(site)", data)
    with pytest.warns(DataNote, match="2 of 3 rows .* site .* 99"):
        design.rows({"site": [1, 99, 99]})


def test_a_comparison_with_text_in_few_new_rows():
    design, _ = build_design('y ~ I(g == "AA")', {"y": [1, 2, 3], "g": ["AA", "Aa", "aa"]})
    assert design.rows({"g": ["Aa"]}).X[0, 1] == 0


@pytest.mark.parametrize("column", ["y", "site", "a", "flag"])
@pytest.mark.parametrize("container", ["dict", "list", "records"])
def test_masked_values_are_missing(data, column, container):
    data = data[["y", "site", "a", "flag"]]
    columns = {name: np.array(data[name].tolist()) for name in data}
    gaps = np.arange(120) % 9 == 0
    if container == "records":
        columns = np.ma.array(
            np.rec.fromarrays(columns.values(), names=list(columns)).view(np.ndarray)
        )
        columns.mask = False
        columns[column][gaps] = np.ma.masked
    else:
        masked = np.ma.array(columns[column], mask=gaps)
        columns[column] = masked if container == "dict" else list(masked)
    formula = "y ~ a:flag + iid(site)"
    rows, expected = (build_design(formula, d, missing="drop")[1] for d in (columns, data[~gaps]))
    np.testing.assert_array_equal(np.c_[rows.y, rows.X], np.c_[expected.y, expected.X])


def test_big_endian_columns(data):
    data["day"] = np.datetime64("2020-01-01", "s") + data["t"].to_numpy() * 86400
    formula, names = "y ~ z + exponential(e, n):ar1(day) + iid(site)", ["y", "z", "e", "n", "site"]
    big = {name: data[name].to_numpy().astype(data[name].dtype.newbyteorder(">")) for name in names}
    expected = build_design(formula, data)[1]
    for table in (big | {"day": data["day"].to_numpy().astype(">M8[s]")}, data.assign(**big)):
        design, rows = build_design(formula, table)
        np.testing.assert_array_equal(design.rows(table).X, expected.X)
        np.testing.assert_array_equal(rows.terms[0].index, expected.terms[0].index)


def test_designs_can_be_pickled(data):
    right = "ns(z, df=3) + scale(e) + poly(n, 2):b + cc(t, period=10) + I(abs(z - mean(z)))"
    design, rows = build_design(f"y ~ {right} + poly(t, 1, raw=True):bs(z) + iid(site)", data)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(design)).rows(data).X, rows.X)


def links(graph, areas=range(4)):
    design, _ = build_design("y ~ leroux(area)", {"y": range(4), "area": areas}, neighbours=graph)
    return design.terms[0].axes[0].kernel.laplacian.toarray() < 0


CHAIN = np.eye(4, k=1) + np.eye(4, k=-1)


@pytest.mark.parametrize("form", ["dict", "list", "series", "index"])
def test_zero_weights_are_not_links(form):
    np.testing.assert_array_equal(links(pd.DataFrame(CHAIN).to_dict(form)), CHAIN)


def test_dicts_of_attributes_and_of_columns():
    np.testing.assert_array_equal(links({0: {1: {}}, 1: {2: {}}, 2: {3: {"weight": 1}}}), CHAIN)
    np.testing.assert_array_equal(
        links(pd.DataFrame({"a": [0, 1, 2], "b": [1, 2, 3]}).to_dict()), CHAIN
    )


def test_polygons_as_neighbours():
    geopandas, shapely = pytest.importorskip("geopandas"), pytest.importorskip("shapely")
    order = [2, 0, 3, 1]
    boxes = [shapely.box(k, k // 3, k + 1, k // 3 + 1) for k in order]  # the last shares a corner
    areas = geopandas.GeoDataFrame({"Area": order}, geometry=boxes)
    for graph in (
        areas,
        areas.rename(columns={"Area": "id"}).set_index("id"),
        pd.concat([areas] * 2),
    ):
        np.testing.assert_array_equal(links(graph), CHAIN)
    with pytest.raises(InputError, match="no column 'area'"):
        links(areas.rename(columns={"Area": "id"}))
    with pytest.raises(InputError, match="no polygon"):
        links(areas.set_geometry(areas.centroid))


@pytest.mark.parametrize(
    ("layout", "start", "step"),
    [
        *((layout, "2020-12-25", "D") for layout in ("%d%m%Y", "%m%d%Y", "%d%m%y", "%Y.%j")),
        *((layout, "2020-05-01", "MS") for layout in ("%y%m%d", "%m%Y")),
        *((layout, "2020-01-01 09:00", "15min") for layout in ("%H%M%S", "%H.%M")),
        ("%Y%m%d.%H", "2020-01-01 19:00", "h"),
        ("%Y%m%d", "1750-12-25", "D"),
    ],
)
def test_times_packed_in_any_order_are_refused(layout, start, step):
    times = pd.to_numeric(pd.date_range(start, periods=12, freq=step).strftime(layout))
    with pytest.raises(InputError, match="packed into numbers"):
        build_design("y ~ ar1(t)", {"y": np.arange(12), "t": times})


@pytest.mark.parametrize(
    "times",
    [
        [0, 15, 30, 45, 120, 240],
        [0, 1000, 2000, 5000, 10000, 20000],
        [0, 0.25, 0.5, 1, 2, 4],
        [2018.123, 2019.301, 2020.25, 2021.2, 2022.15, 2023.31],
        [40101, 40102, 40105, 40111, 40120, 40131],
        [12001, 12002, 12003, 12005, 12008, 12009],
    ],
)
def test_plain_numbers_that_could_be_packed_times_are_kept(times):
    rows = build_design("y ~ ar1(t)", {"y": np.arange(6), "t": times})[1]
    assert rows.terms[0].points[0].ravel().tolist() == times


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (["100000", "2A"], ["1e+05", "2A"]),
        ([1000, 2500], ["1,000", "2.500"]),
        ([False, True], ["F", "T"]),
    ],
)
def test_labels_as_r_and_spreadsheets_write_them(fitted, new):
    design = build_design("y ~ iid(g)", {"y": [1, 2], "g": fitted})[0]
    assert design.rows({"g": new}).terms[0].points[0].ravel().tolist() == [0, 1]


def test_a_label_that_may_have_decimals_or_thousands_is_refused():
    design = build_design("y ~ iid(g)", {"y": [1, 2], "g": [1, 1000]})[0]
    with pytest.raises(InputError, match="may be 1 or 1000"):
        design.rows({"g": ["1,000"]})


def test_dates_and_durations_do_not_stand_in_for_each_other():
    both = pd.to_timedelta([1, 2, 3], "D"), pd.date_range("2020", periods=3)
    for fitted, new in (both, both[::-1]):
        design = build_design("y ~ t", {"y": [1, 2, 4], "t": fitted})[0]
        with pytest.raises(InputError, match="like the fitted"):
            design.rows({"t": new})


def test_the_repeated_hour_at_the_end_of_summer_time_is_found_from_another_zone():
    hours = pd.date_range("2021-10-31", periods=6, freq="h", tz="Europe/Paris")
    assert find_labels(hours.tz_convert("UTC"), hours).tolist() == list(range(6))
