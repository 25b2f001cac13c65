import contextlib
import subprocess
import sys
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from kronfit.errors import InputError, KronfitError, TooLargeError
from kronfit.spacetime.formula.build import build_design

FORMULA = "y ~ w + kind + offset(log(area)) + exponential(e, n):ar1(day) + iid(site)"


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    site, day = np.divmod(np.arange(35), 7)
    return pd.DataFrame(
        {
            "y": rng.poisson(3, 35).astype(float),
            "w": rng.normal(size=35),
            "kind": rng.choice(["sand", "mud"], 35),
            "area": rng.uniform(1, 2, 35),
            "site": np.array(list("edcba"))[site],
            "e": np.array([3.0, 1, 1, 0, 2])[site],
            "n": np.array([0.0, 5, 4, 9, 9])[site],
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(day**2, "D"),
        }
    )


def flat(rows):
    """Everything about each row, as one matrix."""
    points = [p[i] for term in rows.terms for p, i in zip(term.points, term.index, strict=True)]
    return np.column_stack([rows.X, rows.offset, *points])


def test_row_order_changes_nothing(data):
    design, rows = build_design(FORMULA, data)
    order = np.random.default_rng(1).permutation(35)
    _, shuffled = build_design(FORMULA, data.iloc[order])
    np.testing.assert_array_equal(flat(shuffled), flat(rows)[order])
    np.testing.assert_array_equal(flat(design.rows(data.iloc[order[:4]])), flat(rows)[order[:4]])
    assert shuffled.terms[0].points[0].tolist() == [[0, 9], [1, 4], [1, 5], [2, 9], [3, 0]]
    assert design.terms[0].axes[0].labels.tolist() == [(0, 9), (1, 4), (1, 5), (2, 9), (3, 0)]
    np.testing.assert_array_equal(flat(rows)[:, 4:6], data[["e", "n"]])


def as_polars(frame):
    return pl.DataFrame({name: frame[name].tolist() for name in frame})


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.to_dict("list"),
        lambda d: d.to_records(index=False),
        lambda d: d.convert_dtypes(),
        lambda d: d.astype(object),
        lambda d: d.astype({"kind": "category", "site": "category", "day": "category"}),
        lambda d: d.set_index(["site", "day"]),
        lambda d: d.rename(columns=lambda name: f" {name.upper()}"),
        lambda d: d.assign(area=[Decimal(a) for a in d.area], day=d.day.dt.date),
        lambda d: d.assign(day=d.day.astype(str)),
        as_polars,
        lambda d: as_polars(d).lazy().cast({"kind": pl.Categorical, "day": pl.Date}),
        lambda d: pytest.importorskip("pyarrow").Table.from_pandas(d),
        lambda d: pytest.importorskip("pyarrow") and d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.to_xarray(),
    ],
)
def test_every_kind_of_table_gives_the_same_rows(data, convert):
    data.loc[3, "y"] = np.nan
    design, rows = build_design(FORMULA, data)
    other, same = build_design(FORMULA, convert(data))
    np.testing.assert_array_equal(flat(same), flat(rows))
    np.testing.assert_array_equal(same.y, rows.y)
    np.testing.assert_array_equal(flat(design.rows(convert(data))), flat(other.rows(data)))


def test_polars_needs_no_pyarrow():
    script = """
import sys; sys.modules["pyarrow"] = None
import datetime as dt, polars as pl
from kronfit.spacetime.formula.build import build_design
data = pl.DataFrame({
    "y": [1, 2, None, 4], "g": ["a", "b", None, "a"],
    "s": pl.Series(["low", "top", "low", "mid"], dtype=pl.Enum(["low", "mid", "high", "top"])),
    "t": [dt.datetime(2020, m, 1) for m in (2, 3, 4, 6)],
}).with_columns(pl.col("t").dt.replace_time_zone("Europe/Paris"))
design, rows = build_design("y ~ g + ar1(t):ar1(s)", data)
print([p.ravel().tolist() for p in rows.terms[0].points], "formulaic" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.strip() == "[[0.0, 1.0, 4.0], [0.0, 1.0, 3.0]] False", run.stderr


def test_a_grid_in_xarray_is_broadcast():
    grid = xr.DataArray(
        np.arange(6.0).reshape(2, 3),
        dims=["t", "site"],
        coords={"t": [1, 4], "depth": ("site", [5.0, 7, 6])},
        name="y",
    )
    _, rows = build_design("y ~ depth + iid(site):ar1(t)", grid)
    assert rows.y.tolist() == [0, 1, 2, 3, 4, 5]
    assert flat(rows)[:, [1, 3, 4]].T.tolist() == [[5, 7, 6] * 2, [0, 1, 2] * 2, [1, 1, 1, 4, 4, 4]]


def test_the_frame_is_a_copy_that_rebuilds_the_design(data):
    data.loc[2, ["y", "w"]] = np.nan
    design, rows = build_design(FORMULA, data.assign(unused=1))
    assert design.notes[0] == "1 row with an empty response was left out."
    assert set(design.frame) == set(data) and len(design.frame) == 35
    assert rows.kept.tolist() == [0, 1, *range(3, 35)]
    data.loc[:, "w"] = 0.0
    np.testing.assert_array_equal(flat(build_design(FORMULA, design.frame)[1]), flat(rows))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("w", np.nan, "'w' is empty"),
        ("w", np.inf, "'w' is infinite"),
        ("e", np.nan, "'e' is empty"),
        ("day", pd.NaT, "'day' is empty"),
        ("kind", None, "'kind' is empty"),
        ("site", " ", "'site' is empty"),
        ("area", 0.0, r"offset\(log\(area\)\) is infinite"),
    ],
)
def test_unusable_rows_are_named_or_dropped(data, column, value, message):
    data.index += 100
    _, expected = build_design(FORMULA + " + scale(n)", data.drop([104, 109]))
    data.loc[[104, 109], column] = value
    with pytest.raises(InputError, match=message + ".* in rows 104, 109.*drop"):
        build_design(FORMULA, data)
    design, rows = build_design(FORMULA + " + scale(n)", data, missing="drop")
    np.testing.assert_array_equal(flat(rows), flat(expected))
    assert "2 rows with an empty or infinite value were left out." in design.notes
    with pytest.raises(InputError, match=message):
        design.rows(data)


def test_dropping_does_not_eat_the_data(data):
    with pytest.raises(InputError, match="depends on all the rows"):
        build_design("y ~ log(w - min(w))", data, missing="drop")


def test_an_undefined_response_is_never_dropped(data):
    data.loc[5, "y"] = 0
    with pytest.raises(InputError, match=r"log\(y\) is infinite or undefined in rows? 5"):
        build_design("log(y) ~ w", data[5:], missing="drop")


def test_weights_and_trials(data):
    data["k"] = np.arange(35) % 5
    design, rows = build_design("y ~ w", data.assign(m=9), weights="k", trials="m")
    assert design.notes == ["7 rows with a weight of zero were left out."]
    assert rows.weights.tolist() == [1, 2, 3, 4] * 7 and (rows.trials == 9).all()
    assert design.rows(data).trials is None and len(design.rows(data).weights) == 35
    with pytest.raises(InputError, match="'k' is negative"):
        build_design("y ~ w", data.assign(k=-1), weights="k")


def test_fail_names_the_lines_of_a_file(data):
    data.index = pd.RangeIndex(2, 37, name="line")
    data.loc[2, "y"], data.loc[7, "y"] = np.nan, -1
    design, rows = build_design(FORMULA, data)
    with pytest.raises(InputError, match=r"'y' is not valid in line 7: too small\. .* -1"):
        design.fail(rows.y < 0, "too small")


@pytest.mark.parametrize("right", ["w", "log(w + 9)", "exponential(w)", "ar1(w)", "w:iid(site)"])
def test_a_stray_word_is_an_error(data, right):
    data["w"] = data.w.astype(str)
    data.loc[11, "w"] = "broken"
    with pytest.raises(InputError, match=r"'w' .* 'broken' in row 11"):
        build_design(f"y ~ {right}", data)


def test_numbers_as_text(data):
    data["k"] = ["1", "2", "3", "4", "5+"] * 7
    assert len(build_design("y ~ C(k)", data)[0].columns) == 5
    assert (
        build_design("y ~ k", data.assign(k=["01", "02"] * 17 + ["01"]))[0].columns[1] == "k[T.02]"
    )
    with pytest.raises(InputError, match="numbers as text"):
        build_design("y ~ k", data.assign(k=["1,5", "2,5"] * 17 + ["3"]))
    for values, message in [
        (["1,234", "5,678"], "ambiguous.*decimal="),
        (["03/04/2020", "05/04/2020"], "ambiguous.*dates="),
        (["5%", "7%"], "'5%', '7%' in rows"),
        (["true", "maybe"], "'maybe' in rows"),
    ]:
        with pytest.raises(InputError, match=message):
            build_design("y ~ k", data.assign(k=values * 17 + values[:1]))


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("w + area + e + I(2*w - area)", r"'I\(2\*w - area\)' is a .* of 'w', 'area' in"),
        ("w + I(0*w + 0.1)", "is constant"),
        ("I(0*w)", "zero in every row"),
        ("site + e", "'e' is a linear combination of 'Intercept', 'site"),
        ("I(w + 1e9) + w", r"'w' is a .*I\(w \+ 1e9\)"),
        ("C(w) + e", "36 columns, and 35 rows"),
        ("C(e > 9)", "single level"),
    ],
)
def test_collinear_predictors_are_named(data, right, message):
    with pytest.raises(InputError, match=message):
        build_design(f"y ~ {right}", data)


def test_collinearity_is_found_in_many_rows():
    g = np.arange(600_000) % 3
    with pytest.raises(InputError, match="collinear"):
        build_design("g ~ C(g) + I(g/10)", {"g": g})


@pytest.mark.parametrize("right", ["I(w + 1e9)", "I(w*1e-200) + I(e*1e200)", "kind*I(w + 1e9)"])
def test_units_do_not_make_collinearity(data, right):
    assert np.isfinite(build_design(f"y ~ {right}", data)[1].X).all()


def test_a_design_too_large_for_memory_is_refused(data, monkeypatch):
    monkeypatch.setattr("kronfit.limits.memory_budget", lambda: 1000)
    with pytest.raises(TooLargeError, match="35 rows and 5 columns"):
        build_design("y ~ site", data)


def test_new_data(data):
    design, _ = build_design(FORMULA, data)
    new = data[:3].drop(columns="y").assign(site=["new", "b", "newer"])
    rows = design.rows(new)
    assert flat(rows)[:, -1].tolist() == [5, 1, 6] and rows.y is None
    assert design.rows(new[:0]).X.shape == (0, 3)
    with pytest.raises(InputError, match="kind has 'rock' in rows 0, 1, 2"):
        design.rows(new.assign(kind="rock"))
    with pytest.raises(InputError, match="no column 'area'"):
        design.rows(new.drop(columns="area"))
    with pytest.raises(InputError, match="no column 'y'"):
        design.rows(new, response=True)
    with pytest.raises(InputError, match="held numbers"):
        design.rows(new.assign(w=data.day))
    with pytest.raises(InputError, match="'new', 'newer'"):
        build_design("y ~ unstructured(site)", data)[0].rows(new)


def test_no_response_is_needed_to_simulate(data):
    for formula in ("y ~ w + iid(site)", "~ w + iid(site)"):
        design, rows = build_design(formula, data.drop(columns="y"), require_response=False)
        assert rows.y is None and rows.X.shape == (35, 2) and list(design.frame) == ["w", "site"]


@pytest.mark.parametrize("bad", ["a.csv", None, np.ones((3, 2)), {"y": [1], "w": [1, 2]}, {}])
def test_other_objects_are_refused(bad):
    with pytest.raises(InputError):
        build_design("y ~ w", bad)


CELLS = [
    st.floats(),
    st.integers(-(10**30), 10**30),
    st.booleans(),
    st.text("0123456789-/ .,QWa", max_size=10),
    st.from_regex(
        r"[0-9]{4}-(W?[01][0-9]|Q[1-4])(-[0-3][0-9](T10:00(Z|\+0[12]:00)?)?)?", fullmatch=True
    ),
    st.dates(),
    st.datetimes(),
    st.timedeltas(),
    st.sampled_from(
        [pd.Period("2020-01"), pd.Period("2021"), date(2020, 1, 1), (1, 2), [1], 1j, b"a"]
    ),
]
COLUMNS = st.one_of(
    st.lists(c | st.none(), min_size=4, max_size=4) for c in [*CELLS, st.one_of(CELLS)]
)
USES = [
    "v",
    "C(v)",
    "scale(v)",
    "poly(v, 2)",
    "bs(v)",
    "ns(v, 2)",
    "ar1(v)",
    "iid(v)",
    "I(v == 'a')",
]


@settings(max_examples=300)
@given(COLUMNS, COLUMNS, st.sampled_from([*USES, "exponential(v, y)", "ar1(v, unit='month')"]))
def test_only_kronfit_errors_come_out_of_odd_columns(old, new, right):
    old, new = ({"y": [1, 2, 3, 4], "v": pd.Series(v, dtype=object)} for v in (old, new))
    with contextlib.suppress(KronfitError):
        design, rows = build_design(f"y ~ {right}", old, missing="drop")
        assert np.isfinite(flat(rows)).all()
        assert np.isfinite(flat(design.rows(new))).all()
