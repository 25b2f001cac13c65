import contextlib
import json
import time

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from hypothesis import given, settings
from hypothesis import strategies as st

from kronfit import kernels
from kronfit.errors import InputError, KronfitError, TooLargeError
from kronfit.spacetime.formula.build import build_design
from kronfit.spacetime.formula.expansion import columns_used
from kronfit.spacetime.formula.expressions import FUNCTIONS


def table(n=240):
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "y": rng.poisson(3, n),
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 5, n),
            "t": rng.integers(1, 13, n),
            "a": rng.choice(list("pq"), n),
            "b": rng.choice(list("uvw"), n),
            "g": rng.choice(list("ijk"), n),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 50, n), "D"),
        }
    )


DATA = table()


def span_equal(A, B):
    rank = np.linalg.matrix_rank
    return A.shape == B.shape and rank(A) == rank(B) == rank(np.hstack([A, B])) == A.shape[1]


@pytest.mark.parametrize(
    "right",
    [
        *("1", "x + z", "x*z", "a", "0 + a", "a + b - 1", "a*b", "a:b", "0 + a:b", "a/b", "a/x"),
        *("x:a", "x + x:a", "x*a*b", "a*b*g - a:b:g", "(a + b + x)**2", "a:b + a:g", "a:b:g"),
        *("C(t) + x", "-1 + x:a + x:b", "a + a + x", "(a + b):(x + z)", "b + a:b:x"),
    ],
)
def test_fixed_effects_match_formulaic(right):
    design, rows = build_design(f"y ~ {right}", DATA)
    oracle = model_matrix(right, DATA)
    assert span_equal(rows.X, oracle.to_numpy(float))
    if right not in ("a:b", "a:b + a:g", "a:b:g"):  # these leave a choice of equivalent codings
        assert sorted(design.columns) == sorted(oracle.columns)
        np.testing.assert_allclose(rows.X, oracle[list(design.columns)].to_numpy(float))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("poly(x, 3)", "poly(x, 3)"),
        ("poly(x, degree=2, raw=TRUE)", "poly(x, 2, raw=True)"),
        ("bs(x, df=6)", "bs(x, df=6)"),
        ("bs(z, knots=c(2, 3), degree=2)", "bs(z, knots=[2, 3], degree=2)"),
        ("scale(z)", "scale(z)"),
        ("center(z)", "center(z)"),
    ],
)
def test_transforms_match_formulaic_on_old_and_new_rows(ours, theirs):
    design, rows = build_design(f"y ~ {ours}", DATA)
    oracle = model_matrix(theirs, DATA).to_numpy()
    np.testing.assert_allclose(rows.X, oracle, atol=1e-12)
    np.testing.assert_allclose(design.rows(DATA[5:8]).X, oracle[5:8], atol=1e-12)


def test_natural_splines_span_the_truncated_power_basis_beyond_the_data_too():
    design, _ = build_design("y ~ ns(z, df=4)", DATA)
    knots = np.quantile(DATA.z, np.linspace(0, 1, 5))
    z = np.linspace(-2, 8, 50)
    cube = np.maximum(z[:, None] - knots, 0) ** 3
    d = (cube[:, :-1] - cube[:, -1:]) / (knots[-1] - knots[:-1])
    oracle = np.column_stack([np.ones(50), z, d[:, :-1] - d[:, -1:]])
    X = design.rows({"z": z}).X
    np.testing.assert_allclose(X @ np.linalg.lstsq(X, oracle)[0], oracle, atol=1e-9)
    assert X.shape == oracle.shape


def test_cyclic_splines_repeat():
    design, _ = build_design("y ~ cc(t, df=4, period=12)", DATA)
    X = design.rows({"t": [0.0, 12, 2.5, 14.5, -9.5]}).X
    np.testing.assert_allclose(X[[0, 2, 2]], X[[1, 3, 4]], atol=1e-12)
    assert np.abs(X[0] - X[2]).max() > 0.5


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I(x^2)", lambda d: d.x**2),
        ("I(-z^2)", lambda d: -(d.z**2)),
        ("I(2*z^2 + 1)", lambda d: 2 * d.z**2 + 1),
        ("I(z^-1)", lambda d: 1 / d.z),
        ("I(z^2^0.5)", lambda d: d.z ** (2**0.5)),
        ("I(z - x - 1)", lambda d: d.z - d.x - 1),
        ("I(x/z*2)", lambda d: d.x / d.z * 2),
        ("I(2*t %% 5)", lambda d: 2 * (d.t % 5)),
        ("I(x > 0 & z < 3 | t == 1)", lambda d: (d.x > 0) & (d.z < 3) | (d.t == 1)),
        ("I(!x > 0)", lambda d: d.x <= 0),
        ("np.sin(2*np.pi*t/12)", lambda d: np.sin(2 * np.pi * d.t / 12)),
        ("ifelse(x > 0, log(x), 0)", lambda d: np.log(d.x.where(d.x > 0, 1))),
        ('I(b != "v")', lambda d: d.b != "v"),
        ('I(day >= "2020-01-20")', lambda d: d.day >= "2020-01-20"),
        ("I(z - mean(z))", lambda d: d.z - d.z.mean()),
        ("day", lambda d: (d.day - pd.Timestamp("1970-01-01")).dt.days),
    ],
)
def test_expressions(text, expected):
    design, rows = build_design(f"y ~ {text}", DATA)
    assert design.columns == ("Intercept", text)
    np.testing.assert_allclose(rows.X[:, 1], expected(DATA).astype(float), atol=1e-14)
    np.testing.assert_array_equal(design.rows(DATA[:1]).X, rows.X[:1])


def test_awkward_column_names():
    data = DATA.rename(columns={"x": "max temp", "z": "scale", "t": "class", "a": "Sepal.Kind"})
    design, rows = build_design("y ~ `max temp` + scale(scale) + class + Sepal.Kind", data)
    assert design.columns[1:] == ("max temp", "scale(scale)", "class", "Sepal.Kind[T.q]")
    assert rows.X[:, 2].std(ddof=1) == pytest.approx(1)


def test_a_column_called_pi_is_the_column_only_if_the_fit_had_it():
    design, rows = build_design("y ~ I(pi*z)", DATA)
    np.testing.assert_array_equal(design.rows(DATA.assign(pi=1.0)).X, rows.X)
    design, rows = build_design("y ~ I(pi*z)", DATA.assign(pi=2.0))
    np.testing.assert_array_equal(rows.X[:, 1], 2 * DATA.z)
    assert "not the constant" in design.notes[0]


@pytest.mark.parametrize("text", ['C(b, ref="v")', "C(b, Treatment(reference='v'))"])
def test_baseline(text):
    design, rows = build_design(f"y ~ {text}", DATA)
    assert design.columns[1:] == (f"{text}[T.u]", f"{text}[T.w]")
    np.testing.assert_array_equal(rows.X[:, 1], DATA.b == "u")


def test_random_terms():
    design, rows = build_design(
        "log(y + 1) ~ x + offset(log(z)) + offset(t) + matern(x,z,nu = 3/2, knots=40):ar1(t, "
        "rho=-0.5, variance=2) + (1 | a/b) + z:x:iid(g) + ar1(t) + ar1(t, name='slow')",
        DATA,
    )
    assert [term.label for term in design.terms] == [
        "matern(x, z, nu=3/2, knots=40):ar1(t, rho=-0.5, variance=2)",
        *("iid(a)", "iid(a):iid(b)", "z:x:iid(g)", "ar1(t)", "slow"),
    ]
    first = design.terms[0]
    assert (first.variance, first.knots, design.terms[1].knots) == (2, 40, "auto")
    assert [axis.name for axis in first.axes] == ["x, z", "t"]
    assert (first.axes[0].kernel.nu, first.axes[1].kernel.fixed) == (1.5, {"rho": -0.5})
    assert design.response == "log(y + 1)"
    np.testing.assert_allclose(rows.offset, np.log(DATA.z) + DATA.t)
    np.testing.assert_allclose(rows.terms[3].multiplier, DATA.z * DATA.x)
    assert rows.terms[0].multiplier is None


def test_two_factors_on_one_column_get_their_own_axis_names():
    design, _ = build_design("y ~ periodic(t, period=4):ar1(t)", DATA)
    assert [axis.name for axis in design.terms[0].axes] == ["t", "t (2)"]


def test_own_kernel():
    class Mine(kernels.Exponential):
        pass

    design, _ = build_design("y ~ mine(x, range=2)", DATA, objects={"mine": Mine, "idle": 1})
    assert type(design.terms[0].axes[0].kernel) is Mine
    assert design.objects == {"mine": Mine}


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x^2", r"I\(x\^2\)"),
        ("y ~ (x + 1)^2", r"I\("),
        ("y ~ (0 | g)", r"as in \(1 \+ x \| g\)"),
        ("y ~ (ar1(x) | g)", "cannot be read"),
        ("y ~ te(x, z)", r"s\(x, y\).*matern\(x\)"),
        ("cbind(y, t) ~ x", "trials="),
        ("y ~ ar1(t) + ar1( t )", "name="),
        ("y ~ iid(a):ar1(t) + ar1(t):iid(a)", "twice"),
        ("y ~ (1 | g) + iid(g)", "twice"),
        ("y ~ ar1(t):ar1(t)", "twice in one term"),
        ("y ~ ar1(t, name='u') + iid(g, name='u')", "Two random terms"),
        ("y ~ ar1(t, variance=1):iid(g, variance=2)", "only one"),
        ("y ~ ar1(t, variance=-1)", "variance"),
        ("y ~ ar1(t, 0.5)", "by keyword"),
        ("y ~ ar1(t, knots=5)", "knots"),
        ("y ~ exponential(x, z, knots=2.5)", "knots="),
        ("y ~ exponential('x')", "not in quotes"),
        ("y ~ exponentail(x)", r"Did you mean exponential\(\)"),
        ("y ~ a:ar1(t)", r"iid\(a\)"),
        ("y ~ log(ar1(t))", "inside an expression"),
        ("y ~ x:offset(z)", "interaction"),
        ("y ~ x - z", r"I\(a - b\)"),
        ("y ~ x/z", "ratio"),
        ("y ~ 2*x", r"I\(2\*x\)"),
        ("y ~ x > 0", r"I\(x > 0\)"),
        ("y ~ I(0 < x < 1)", "&"),
        ("y ~ I(a == 'r')", "no row"),
        ("y ~ log(z, 10)", "1 argument"),
        ("y ~ poly(t, 12)", "distinct"),
        ("y ~ dya", "Did you mean 'day'"),
        ("y ~ max temp", "backticks"),
        ("y ~ (x", r"needs '\)'"),
        ("y = x", "no '~'"),
        ("~ x", "no response"),
        ("a ~ x", r'I\(a == "q"\)'),
        ("y ~ leroux(g)", "neighbours="),
        ("y ~ known(g)", "matrix="),
    ],
)
def test_refusals_say_what_to_write(formula, message):
    with pytest.raises(InputError, match=message):
        build_design(formula, DATA)


@pytest.mark.parametrize(
    "call", ["open({!r}, 'w')", "np.save({!r}, x)", "x.to_csv({!r})", "{{open({!r}, 'w')}}"]
)
def test_nothing_off_the_allow_list_runs(call, tmp_path):
    call = call.format(str(tmp_path / "made"))
    for formula in (f"y ~ {call}", f"y ~ I({call})", f"y ~ ar1(t, rho={call})", f"{call} ~ x"):
        with pytest.raises(InputError):
            build_design(formula, DATA)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "right",
    [
        "x + " * 6000 + "x",
        "(" * 26 + "x" + ")" * 26,
        "I(" + "-" * 5000 + "x)",
        "I(x" + "^x" * 5000 + ")",
        "*".join(f"(x{i} + z{i})" for i in range(30)),
        ":".join(f"x{i}" for i in range(2000)),
        "(" + "+".join(f"x{i}" for i in range(900)) + ")" + ":z" * 5000,
        "poly(x, 1e9)",
        "bs(x, df=1e9)",
        "C(x):C(z)",
    ],
    ids=lambda right: right[:12],
)
def test_limits_are_refused_quickly(right):
    start = time.process_time()
    with pytest.raises(TooLargeError):
        build_design(f"y ~ {right}", DATA)
    assert time.process_time() - start < 2


def test_the_deepest_and_longest_formulas_work():
    deep = "I(1 | 1 & 1 < 1 + 2*z // " * 25 + "z" + ")" * 25
    assert (build_design(f"y ~ 0 + {deep}", DATA)[1].X == 1).all()
    _, rows = build_design("y ~ I(" + "z+" * 4999 + "z)", DATA)
    np.testing.assert_allclose(rows.X[:, 1], 5000 * DATA.z)


def test_columns_used():
    used = columns_used("y ~ sin(pi*t) + C(a) + b + iid(t) + (1|g) + leroux(site):ar1(year)")
    assert set(used) == {"y", "t", "a", "b", "g", "site", "year"}
    assert {name for name in used if used[name].kind == "label"} == {"a", "g", "site"}


CALLS = [*FUNCTIONS, *kernels.KERNELS, "offset", "c", "Q"]
KEYWORDS = "df knots degree raw period ref name variance rho nu unit graph matrix geographic self"
ATOMS = [*DATA.columns, "0", "1", "2", "0.5", "1e300", "pi", "'p'", "'day'", "True", "None", "[]"]
SYMBOLS = ["+", "-", "*", "/", ":", "^", "|", "&", "==", "<", "%%"]


def grow(inner):
    keyword = st.builds("{}={}".format, st.sampled_from(KEYWORDS.split()), inner)
    arguments = st.lists(inner | keyword, max_size=2).map(lambda a: "".join(f", {x}" for x in a))
    return (
        st.builds("{} {} {}".format, inner, st.sampled_from(SYMBOLS), inner)
        | st.builds("{}({}{})".format, st.sampled_from(CALLS), inner, arguments)
        | st.builds(str.format, st.sampled_from(["({})", "-{}", "!{}", "[{}]"]), inner)
    )


EXPRESSIONS = st.recursive(st.sampled_from(ATOMS), grow, max_leaves=6)
SOUP = st.lists(st.sampled_from([*ATOMS, *SYMBOLS, *CALLS, *"()(),=~`'[] "])).map("".join)
GRAPH = [("i", "j"), ("j", "k")]


@settings(max_examples=500)
@given(st.just("y") | EXPRESSIONS, EXPRESSIONS | SOUP | st.text(max_size=20))
def test_only_kronfit_errors_come_out(left, right):
    with contextlib.suppress(KronfitError):
        design, rows = build_design(f"{left} ~ {right}", DATA, neighbours=GRAPH, missing="drop")
        assert np.isfinite(rows.X).all() and np.isfinite(rows.y).all()
        np.testing.assert_allclose(design.rows(DATA.iloc[rows.kept]).X, rows.X, atol=1e-12)


def test_reference_formulas(shared):
    folder = shared / "data" / "spacetime"
    for case in json.loads((shared / "reference" / "glmm.json").read_text()).values():
        data = pd.read_csv(folder / case["data"])
        design, rows = build_design(
            case["formula"],
            data.query(case["rows"]) if case["rows"] else data,
            trials=case["trials"],
            neighbours=case["neighbours"] and pd.read_csv(folder / case["neighbours"]),
        )
        assert len(rows.y) == case["n_obs"]
        assert [len(p) for p in rows.terms[0].points] == [case["n_sites"], case["n_times"]]
        theirs = [name.replace(" ", "") for name in case["coef"]]
        assert list(design.columns) == ["Intercept", *theirs[1:]]
