"""Standard errors, contrasts and criteria, against the truth and against textbook formulas."""

import json
import pickle

import numpy as np
import pytest
from hypothesis_tests.oracle import ar1
from matrix.planted import correlated, drawn
from matrix.version2 import make
from numpy.testing import assert_allclose
from scipy import stats

import kronfit as kf
from kronfit.matrix.results import fitted_samples

Y = correlated(0, 30, 3, 4)
ARM = np.repeat(["a", "b"], [12, 18])


def coverage(table, truth):
    return ((table.lower <= truth) & (truth <= table.upper)).mean()


@pytest.mark.parametrize(
    ("size", "df", "errors"),
    [((30, 4, 60), None, "sandwich"), ((6, 8, 24), None, "model"), ((40, 4, 12), 5, "sandwich")],
)
def test_intervals_hold_beside_a_long_axis_and_with_heavy_tails(size, df, errors):
    rng, rates = np.random.default_rng(0), []
    for _ in range(100):
        fit = kf.mle(drawn(rng, size[0], ar1(0.6, size[1]), ar1(0.8, size[2]), df=df))
        rows, partial = fit.correlations(1), fit.correlations(2, partial=True)
        apart = partial[partial.second - partial["first"] > 1]
        truth = 0.6 ** (rows.second - rows["first"])
        rates.append([coverage(rows, truth), coverage(apart, 0), coverage(fit.params[1:], 1)])
    assert_allclose(np.mean(rates, axis=0), 0.95, atol=0.035)
    assert fit.errors == errors and errors in fit.summary()


def test_the_variance_is_corrected_near_the_threshold():
    rng = np.random.default_rng(0)
    rows = [kf.mle(rng.normal(size=(5, 12, 12)), mean="zero").params[:1] for _ in range(60)]
    assert np.mean([row.estimate[0] for row in rows]) > 1.04
    assert np.mean([coverage(row, 1) for row in rows]) > 0.9
    assert all(coverage(row, row.estimate) == 1 for row in rows)


def test_halves_of_real_subjects_agree_within_their_errors(shared):
    X, rng = np.load(shared / "data/matrix/eeg_64x64.npy"), np.random.default_rng(0)
    rates = {"auto": [], "model": []}
    for halves in (np.array_split(rng.permutation(61), 2) for _ in range(3)):
        for errors, found in rates.items():
            a, b = (kf.mle(X[half], errors=errors).correlations(1) for half in halves)
            found.append((abs(a.estimate - b.estimate) > 1.96 * np.hypot(a.se, b.se)).mean())
    assert np.mean(rates["auto"]) < 0.1 < 0.25 < np.mean(rates["model"])


@pytest.mark.parametrize("structure", [None, ["diagonal", "toeplitz"], ["cs", "matern"]])
def test_the_sandwich_is_the_jackknife_and_for_normal_data_the_model(structure):
    rng = np.random.default_rng(1)

    def table(data, column, **options):
        fit = kf.mle(data, structure=structure, **options)
        parts = fit.params, fit.correlations(2), fit.correlations(2, partial=True)
        return np.concatenate([part[column] for part in parts])

    truth = ar1(0.3, 3), kf.kernels.Matern(range=1.5).matrix(np.arange(4))
    heavy, normal = drawn(rng, 80, *truth, df=8), drawn(rng, 6000, *truth)
    left_out = [table(np.delete(heavy, i, 0), "estimate", errors="model") for i in range(80)]
    assert_allclose(table(heavy, "se"), np.std(left_out, axis=0) * 79**0.5, rtol=0.2)
    assert_allclose(table(normal, "se"), table(normal, "se", errors="model"), rtol=0.07)


def test_partial_correlations_are_those_of_the_inverse():
    fit = kf.mle(Y)
    precision, pairs = np.linalg.inv(fit.factors[1]), np.triu_indices(4, 1)
    expected = -precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
    assert_allclose(fit.correlations(2, partial=True).estimate, expected[pairs])


@pytest.mark.parametrize("errors", ["sandwich", "model"])
@pytest.mark.parametrize(
    ("options", "gaps"),
    [({}, 0.1), ({"mean": "additive"}, 0), ({"mean": kf.ConstantAlong(1)}, 0), ({"df": 4}, 0)],
)
def test_errors_of_the_mean_match_its_spread(options, gaps, errors):
    truth, rng = (
        kf.mle(drawn(np.random.default_rng(0), 200, ar1(0.4, 3), ar1(0.3, 2)), **options),
        1,
    )
    draws = truth.sample(50 * 40, rng=rng).reshape(50, 40, 3, 2)
    draws[np.random.default_rng(2).random(draws.shape) < gaps] = np.nan
    fits = [kf.mle(data, errors=errors, **options) for data in draws]
    scores = [(fit.mean - truth.mean) / fit.mean_se for fit in fits]
    assert 0.8 < np.std(scores) < 1.2


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_a_contrast_of_two_groups_is_welchs(gaps):
    data = np.where(np.random.default_rng(0).random(Y.shape) < gaps, np.nan, Y)
    fit = kf.mle(data, mean=kf.Groups(ARM))
    table, flat = fit.contrast({"a": 1, "b": -1}, simulations=99), data.reshape(30, -1)
    welch = stats.ttest_ind(flat[:12], flat[12:], equal_var=False, nan_policy="omit")
    assert_allclose(table.estimate / table.se, welch.statistic)
    assert table[["row", "column"]].iloc[5].tolist() == [1, 1]
    assert (table.p_adjusted >= table.pvalue).all()
    if not gaps:
        assert_allclose(table.se, np.hypot(*fit.mean_se).ravel())


def test_a_free_mean_has_the_one_sample_t_test_and_a_slope_its_own_estimate():
    table, expected = kf.mle(Y).contrast(simulations=9), stats.ttest_1samp(Y.reshape(30, -1), 0)
    assert_allclose(table.pvalue, expected.pvalue)
    assert_allclose(table.lower, expected.confidence_interval().low)
    fit = kf.mle(Y, mean=kf.Regression(np.arange(30.0)))
    slopes = fit.contrast({"x1": 2}, simulations=9)
    assert_allclose(slopes.estimate, 2 * fit.mean[1].ravel())
    assert_allclose(slopes.se, 2 * fit.mean_se[1].ravel())


@pytest.mark.parametrize("gaps", [0, 0.05])
def test_adjusted_pvalues_hold_over_all_cells_and_find_the_one_that_differs(gaps):
    rng, false, found = np.random.default_rng(0), [], []
    for _ in range(80):
        data = drawn(rng, 30, ar1(0.7, 3), ar1(0.7, 4), df=6)
        data[:12, 0, 0] += 4
        data[rng.random(data.shape) < gaps] = np.nan
        fit = kf.mle(data, mean=kf.Groups(ARM), shrinkage=1)
        adjusted = fit.contrast({"a": 1, "b": -1}, simulations=19, rng=rng).p_adjusted
        found.append(adjusted[0] <= 0.2)
        false.append(adjusted[1:].min() <= 0.2)
    assert np.mean(found) > 0.95 and 0.03 < np.mean(false) < 0.3


@pytest.mark.parametrize(
    ("mean", "weights", "message"),
    [
        (kf.Groups(ARM), {"a": 1, "c": -1}, "include c"),
        (kf.Groups(ARM), [1, -1], "weight for each term"),
        (kf.Groups(ARM), {"a": 0}, "all zero"),
        ("free", {"a": 1}, "leave out"),
        ("additive", None, "free in each cell"),
        (kf.Regression(np.ones((30, 1))), {"x1": 1}, "collinear"),
    ],
)
def test_bad_contrasts(mean, weights, message):
    with pytest.raises(kf.InputError, match=message):
        kf.mle(Y, mean=mean).contrast(weights)


def test_errors_do_not_follow_a_later_change_of_the_samples(monkeypatch):
    data, expected = Y.copy(), kf.mle(Y).params
    fit = kf.mle(data)
    data[:] = 0
    assert fit.params.equals(expected)
    monkeypatch.setattr(fitted_samples, "COPIED_UP_TO", 10)
    fit = kf.mle(data := Y.copy())
    assert pickle.loads(pickle.dumps(kf.mle(Y))).fitted is None
    assert pickle.loads(pickle.dumps(kf.mle(Y))).params.equals(expected)
    data *= 2
    with pytest.raises(kf.InputError, match="changed since the fit"):
        fit.summary()


def test_bic_and_compare():
    noise = np.random.default_rng(0).normal(size=(1, 6, 5, 12))
    names = "unstructured", "diagonal", "identity"
    table = kf.compare({s: kf.mle(noise, mean="zero", structure=[s] * 3) for s in names})
    assert table.bic["identity"] < table.bic["diagonal"] < table.bic["unstructured"]
    assert table.delta_aic.iloc[0] == 0 == table.delta_bic.min()
    others = {"different values": kf.mle(Y + 1), "entries": kf.mle(Y[1:])}
    for message, other in (others | {"no AIC": kf.mle(Y, shrinkage=0.1), "not from": 3}).items():
        with pytest.raises(kf.InputError, match=message):
            kf.compare(kf.mle(Y), other)


@pytest.mark.parametrize("name", make.MODELS)
def test_estimates_saved_before_the_sandwich_give_their_old_answers(name, tmp_path):
    expected = json.loads((make.HERE / "answers.json").read_text())[name]
    fit = kf.load(make.HERE / f"{name}.fit")
    fit.save(tmp_path / "again")
    for found in (fit, kf.load(tmp_path / "again")):
        assert_allclose(make.answers(found), expected, rtol=1e-9, atol=1e-14)
        assert str(found.verdict) in found.summary()
