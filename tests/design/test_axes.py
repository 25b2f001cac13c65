import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from scipy.spatial.distance import pdist

from kronfit.errors import InputError
from kronfit.spacetime.formula.axes import EARTH_RADIUS
from kronfit.spacetime.formula.build import build_design


def build(right, objects=None, neighbours=None, **columns):
    data = pd.DataFrame(columns).assign(y=1.0)
    return build_design(f"y ~ {right}", data, objects=objects, neighbours=neighbours)


def at(rows):
    return rows.terms[0].points[0][rows.terms[0].index[0]].squeeze(axis=1)


def dates(text):
    return pd.to_datetime(text.split(), format="ISO8601")


PICK = [0, 1, 2, 5, 9, 14, 15]
WAVES = ["low", "mid", "high", "top"]


@pytest.mark.parametrize(
    ("values", "lags", "unit"),
    [
        ([1, 2, 3, 6, 10], [0, 1, 2, 5, 9], None),
        (["1", "02", "10"], [0, 1, 9], None),
        (pd.Categorical([1, 2, 10], ordered=True), [0, 1, 9], None),
        (dates("2020-02-27 2020-02-28 2020-03-01"), [0, 1, 3], "day"),
        (["2020-02-27", "2020-02-28", "2020-03-01"], [0, 1, 3], "day"),
        *[
            (pd.date_range("2019-11-01", periods=16, freq=freq)[PICK], PICK, unit)
            for freq, unit in [
                *[(f, "month") for f in ("MS", "ME", "BMS", "BME")],
                *[("QE", "quarter"), ("YS", "year"), ("YE", "year"), ("W", "week")],
                *[("h", "hour"), ("min", "minute"), ("s", "second")],
            ]
        ],
        *[
            (pd.period_range("2019-11-01", periods=16, freq=freq)[PICK], PICK, unit)
            for freq, unit in [("M", "month"), ("Q", "quarter"), ("Y", "year"), ("W", "week")]
        ],
        (pd.date_range("2020-01-15", periods=6, freq="28D"), [0, 4, 8, 12, 16, 20], "week"),
        (dates("2021-01-30 2021-02-28 2021-03-30"), [0, 1, 2], "month"),
        (
            dates("2021-01-16T12 2021-02-15 2021-03-16T12 2021-04-16 2021-05-16T12 2021-07-16T12"),
            [0, 1, 2, 3, 4, 6],
            "month",
        ),
        (dates("2020-01-01 2020-01-02T12 2020-01-05"), [0, 1.5, 4], "day"),
        (pd.date_range("2021-03-27", periods=3, tz="Europe/Paris"), [0, 1, 2], "day"),
        (pd.date_range("2021-10-31", periods=5, freq="h", tz="Europe/Paris"), range(5), "hour"),
        (["2021-03-27T00:00+01:00", "2021-03-28T00:00+01:00"], [0, 1], "day"),
        (pd.to_timedelta([2, 3, 7], "D"), [0, 1, 5], "day"),
        (["2019-12", "2020-01", "2020-04"], [0, 1, 4], "month"),
        (["Dec 2019", "January 2020", "Apr 2020"], [0, 1, 4], "month"),
        (["2019Q4", "2020-Q1", "2020 q3"], [0, 1, 3], "quarter"),
        (["2020-W52", "2020-W53", "2021-W02"], [0, 1, 3], "week"),
        ([202010, 202011, 202012, 202101, 202103], [0, 1, 2, 3, 5], "month"),
        ([2020365, 2020366, 2021001], [0, 1, 2], "day"),
        ([20200130, 20200131, 20200201, 20200203], [0, 1, 2, 4], "day"),
        (["20200130", "20200131", "20200201"], [0, 1, 2], "day"),
        ([2021013022, 2021013023, 2021013100], [0, 1, 2], "hour"),
        ([202101302358, 202101302359, 202101310000], [0, 1, 2], "minute"),
        ([20210130235958.0, 20210130235959.0, 20210131000000.0], [0, 1, 2], "second"),
        (["30/01/2020", "31/01/2020", "02/02/2020"], [0, 1, 3], "day"),
        ([2020.0, 2020.25, 2020.5, 2021.25], [0, 0.25, 0.5, 1.25], None),
        (2020 + np.array([0, 1, 2, 5]) / 1000, [0, 1, 2, 5], "step"),
        (pd.date_range("2020", periods=16, freq="ms")[PICK], PICK, "step"),
        ([2010, 2020, 2030, 2040, 2050, 2100], [0, 10, 20, 30, 40, 90], None),
        (1e9 * np.array([3, 4, 6]), [0, 1, 3], "step"),
        (["2007-2008", "2008-2009", "2011-2012"], [0, 1, 4], "year"),
        (["2007-08", "2008-09", "2010/11"], [0, 1, 3], "year"),
        (["wave 2", "wave 9", "Wave 10"], [0, 7, 8], "step"),
        (pd.Categorical(["low", "mid", "top"], WAVES, ordered=True), [0, 1, 3], "step"),
        (pd.Categorical(["Q4", "Q1"], ["Q4", "Q1"], ordered=True), [0, 1], "step"),
    ],
)
def test_lags_come_from_the_values(values, lags, unit):
    design, rows = build("ar1(t)", t=values[::-1])
    times = at(rows)[::-1]
    assert (times - times[0]).tolist() == list(lags)
    axis = design.terms[0].axes[0]
    assert axis.unit == unit
    (note,) = design.notes
    assert note.startswith(f"Lags in t are counted in {unit or 'its own unit'}s")
    assert axis.labels.tolist() == list(values)
    assert at(design.rows({"t": values[-1:]})) == times[-1]


def test_new_times_are_on_the_fitted_scale():
    design, _ = build("ar1(t)", t=dates("2021-01-31 2021-02-28 2021-03-31"))
    new = ["2024-02-29", "2020-12-31", "2021-04-15"]
    assert at(design.rows({"t": new})).tolist() == [37, -1, 2.5]
    for bad in ([3], ["soon"]):
        with pytest.raises(InputError, match="such as 2021-01-31"):
            design.rows({"t": bad})


def test_a_stated_unit():
    design, rows = build("periodic(t, period=365.25, unit='day')", t=dates("2021-01-01 2021-02-01"))
    assert at(rows).tolist() == [0, 31] and design.terms[0].axes[0].unit == "day"
    with pytest.raises(InputError, match='Add unit="day" or unit="month"'):
        build("periodic(t, period=365.25)", t=dates("2021-01-01 2021-02-01"))
    with pytest.raises(InputError, match="does not hold dates"):
        build("ar1(t, unit='day')", t=[1, 2])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["spring", "autumn", "winter"], "no evident order"),
        (pd.Categorical(["spring", "autumn"]), "no evident order"),
        (["03/04/2020", "04/04/2020"], "ambiguous"),
        (["2007-2008", "2009-2013"], "no evident order"),
        (["2020-01-01", "2020-01-02", "2020-02-30"], "'2020-02-30' in row 2"),
        ([202050, 202051, 202052, 202053, 202101, 202102], "packed"),
        ([202003, 202004, 202103, 202104], "packed"),
        ([20203, 20204, 20211, 20212], "packed"),
        ([2020.11, 2020.12, 2021.01, 2021.02], "packed"),
        ([2020.3, 2020.4, 2021.1, 2021.2], "packed"),
        ([200129, 200130, 200131, 200201, 200202, 200203], "packed"),
        ([940, 945, 950, 955, 1000, 1005], "packed"),
        ([9910, 9911, 9912, 10001, 10002, 10003], "packed"),
        ([2021013022, 2021013023, 2021013024, 2021013101, 2021013102, 2021013103], "packed"),
        (["2020-W52", "2021-W53"], 'weeks="cdc"'),
    ],
)
def test_doubtful_times_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        build("ar1(t)", t=values)


def test_site_names_are_not_coordinates():
    with pytest.raises(InputError, match="no evident order"):
        build("exponential(site)", site=["S1", "S2", "S3"])


LON, LAT = np.array([179.5, -179.5, 10.0, 350.0]), np.array([-10.0, -10.0, 60.0, 89.0])


def chords():
    lon, lat = np.radians(LON), np.radians(LAT)
    i, j = np.triu_indices(4, 1)
    haversine = np.sin((lat[i] - lat[j]) / 2) ** 2
    haversine += np.cos(lat[i]) * np.cos(lat[j]) * np.sin((lon[i] - lon[j]) / 2) ** 2
    return 2 * EARTH_RADIUS * np.sqrt(haversine)


def distances(rows):
    return pdist(rows.terms[0].points[0][rows.terms[0].index[0]])


@pytest.mark.parametrize(
    ("lon", "lat"),
    [
        *[("lon", "lat"), ("LONG", "LAT"), ("lng", "Latitude"), ("start_lon", "start_lat")],
        *[("decimalLongitude", "decimalLatitude"), ("Longitude (deg)", "Latitude (deg)")],
    ],
)
def test_degrees_become_chords_in_either_order(lon, lat):
    for names in (f"`{lon}`, `{lat}`", f"`{lat}`, `{lon}`"):
        design, rows = build(f"exponential({names})", **{lon: LON, lat: LAT})
        np.testing.assert_allclose(distances(rows), chords())
        assert design.terms[0].axes[0].geographic and "chordal, in km" in design.notes[0]


def test_geographic_overrides():
    _, rows = build("matern(a, b, geographic=True)", a=LON, b=LAT)
    np.testing.assert_allclose(distances(rows), chords())
    design, rows = build("matern(lon, lat, geographic=False)", lon=LON, lat=LAT)
    np.testing.assert_allclose(distances(rows), pdist(np.c_[LON, LAT]))
    assert "plane coordinates" in design.notes[0] and "geographic=True" in design.notes[0]
    with pytest.raises(InputError, match=r"beyond 90 in rows 2, 3.*geographic=False"):
        build("matern(lon, lat)", lon=LON, lat=2 * LAT)


def test_sites_are_the_distinct_coordinates():
    _, rows = build("exponential(lon, lat)", lon=[180, -180, 5, 5.00001], lat=[1, 1, 1, 1])
    assert len(rows.terms[0].points[0]) == 3


AREAS = [1001, 1003, 1005, 1007]
LINKS = np.array([[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
NEAR = {1001: [1003], 1003: [1001, 1005], 1005: [1003], 1007: []}


def libpysal_graph(new):
    libpysal = pytest.importorskip("libpysal")
    if new:
        return libpysal.graph.Graph.from_dicts(NEAR).transform("r")
    return libpysal.weights.W(NEAR, silence_warnings=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame({"from": [1001, 1005, 1007], "to": [1003, 1003, None]}),
        lambda: pd.DataFrame({"a": ["01001", "1003", "1007"], "b": [1003, 1005, 1007]}),
        lambda: pl.DataFrame({"a": [1001, 1003, 1003, 1007], "b": [1003, 1001, 1005, None]}),
        lambda: {"a": ["01001", "01003", "01007"], "b": ["01003", "01005", ""]},
        lambda: [(1001, 1003), (1001, 1003), (1003, 1005), (1007, 1007)],
        lambda: pd.DataFrame([(1001, 1003), (1003, 1005), (1007, 1007)]).rename_axis("line"),
        lambda: NEAR,
        lambda: pd.DataFrame(LINKS, AREAS, [str(a) for a in AREAS]).iloc[::-1],
        lambda: (sparse.csr_array(LINKS), AREAS),
        lambda: libpysal_graph(new=True),
        lambda: libpysal_graph(new=False),
    ],
)
def test_every_form_of_graph_with_an_island_and_an_area_without_data(make):
    design, rows = build("leroux(area)", neighbours=make(), area=[1007, 1001, 1005])
    again, same = build_design(design.formula, design.frame, objects=design.objects)
    for one, its in ((design, rows), (again, same)):
        laplacian = one.terms[0].axes[0].kernel.laplacian.toarray()
        np.testing.assert_array_equal(laplacian, np.diag(LINKS.sum(axis=1)) - LINKS)
        assert at(its).tolist() == [3, 0, 2] and len(its.terms[0].points[0]) == 4
    assert "no data for 1 of the 4 areas" in design.notes[0] and "1003" in design.notes[0]
    new = design.rows({"area": ["1003"]})
    assert at(new) == 1 and len(new.terms[0].points[0]) == 4


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ([("a", "x")], r"not in the graph \(neighbours\): 'b', 'c', in rows 1, 2"),
        ([("a", "b"), ("B", "c")], "'B', 'b'"),
        ([("a", "b", 1.0)], "3 columns"),
        ([("a", "a")], "no pair"),
        (sparse.eye_array(3), "without labels"),
        ((np.array([[0, 1, 2], [1, 0, 3], [2, 3, 0]]), list("abc")), "unequal weights"),
        ((np.eye(3), list("ab")), "one label for each row"),
        ("edges.csv", "read it first"),
        (7, "must be"),
    ],
)
def test_bad_graphs(graph, message):
    with pytest.raises(InputError, match=message):
        build("icar(area)", neighbours=graph, area=list("abc"))


def test_named_graphs_and_matrices():
    values = np.array([[1, 0.2, 0.5], [0.2, 1, 0.1], [0.5, 0.1, 1]])
    matrix = pd.DataFrame(values, list("cab"), list("cab"))[list("abc")]
    objects = {"kin": matrix, "roads": [("a", "b")]}
    design, rows = build('known(s, matrix="kin") + bym2(s, graph=roads)', objects, s=list("ab"))
    assert at(rows).tolist() == [1, 2] and set(design.objects) == {"kin", "roads"}
    np.testing.assert_array_equal(design.terms[0].axes[0].kernel.matrix([0, 1, 2]), values)
    with pytest.raises(InputError, match="not in the matrix kin: 'z'"):
        design.rows({"s": ["z"]})
    with pytest.raises(InputError, match="square DataFrame"):
        build('known(s, matrix="kin")', {"kin": values}, s=list("ab"))
