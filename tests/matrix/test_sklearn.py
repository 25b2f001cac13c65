import numpy as np
import pandas as pd
import pytest
from matrix.planted import correlated, dense
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import kronfit as kf
from kronfit.sklearn import KroneckerCovariance, KroneckerLDA, KroneckerQDA

y = np.repeat(["a", "b", "c"], [30, 20, 40])
X = correlated(0, 90, 4, 3) + 8 * (y == "b")[:, None, None] - 8 * (y == "c")[:, None, None]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [KroneckerCovariance, KroneckerLDA, KroneckerQDA])
def test_scikit_learn_conventions(kind):
    results = check_estimator(kind(shrinkage=0.1), on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 30 and not failed


@pytest.mark.parametrize("kind", [KroneckerLDA, KroneckerQDA])
def test_classifiers_in_a_pipeline_and_a_grid_search(kind):
    pipeline = make_pipeline(StandardScaler(), kind(shape=(4, 3)))
    grid = {f"{kind.__name__.lower()}__shrinkage": [None, 0.5]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(X.reshape(90, -1), y)
    assert search.best_score_ > 0.85


def test_with_one_axis_it_is_ordinary_lda():
    flat = X.reshape(90, -1)
    plain = KroneckerLDA(shrinkage=None, calibrate=False)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(flat, y).predict_proba(flat)
    assert_allclose(plain.fit(flat, y).predict_proba(flat), expected, atol=1e-8)


def test_covariance_estimator():
    model = KroneckerCovariance().fit(X)
    assert_allclose(model.covariance_, dense(kf.mle(X)))
    assert_allclose(model.precision_ @ model.covariance_, np.eye(12), atol=1e-9)
    assert model.score(X) * 90 == pytest.approx(model.estimate_.loglik)
    assert_allclose(model.mahalanobis(X), (model.transform(X) ** 2).sum(axis=1))
    search = GridSearchCV(KroneckerCovariance(), {"shrinkage": [0.01, 1.0]}).fit(X)
    assert search.best_params_ == {"shrinkage": 0.01}


def test_pipelines_that_return_tables():
    flat = pd.DataFrame(X.reshape(90, -1), range(100, 190)).add_prefix("cell")
    steps = StandardScaler(), KroneckerCovariance((4, 3))
    expected = make_pipeline(*steps).fit_transform(flat)
    table = make_pipeline(*steps).set_output(transform="pandas").fit_transform(flat)
    assert_allclose(table, expected)
    assert table.index.equals(flat.index) and table.columns[-1] == "kroneckercovariance11"
    folded = KroneckerCovariance().set_output(transform="pandas").fit_transform(X)
    assert folded.columns.equals(table.columns)
    classifier = make_pipeline(*steps, KroneckerLDA((4, 3))).set_output(transform="pandas")
    assert classifier.fit(flat, y).score(flat, y) > 0.85


def test_a_class_that_is_too_small_is_named():
    with pytest.raises(kf.MLEError) as caught:
        KroneckerQDA(shrinkage=None).fit(X[:32], y[:32])
    assert "class b" in caught.value.__notes__[0]


@pytest.mark.parametrize("classes", [2, 3])
def test_coefficients_and_discriminants(classes):
    flat, labels = (part[: 50 if classes == 2 else 90] for part in (X.reshape(90, -1), y))
    model = KroneckerLDA((4, 3)).fit(flat, labels)
    linear, scores = flat @ model.coef_.T + model.intercept_, model.decision_function(flat)
    if classes == 3:
        linear, scores = np.diff(linear), np.diff(scores)
    assert_allclose(linear.reshape(scores.shape), scores, atol=1e-8)
    found = KroneckerLDA(shrinkage=None).fit(flat, labels).transform(flat)
    expected = LinearDiscriminantAnalysis(solver="eigen").fit(flat, labels).transform(flat)
    assert_allclose(np.abs(found), np.abs(expected - expected.mean(axis=0)), atol=1e-6)


@pytest.mark.parametrize("kind", [KroneckerLDA, KroneckerQDA])
def test_default_probabilities_are_calibrated_where_the_plain_ones_are_not(kind):
    rng, labels = np.random.default_rng(0), np.arange(1060) % 2
    data = rng.normal(size=(1060, 10, 12)) + 0.15 * labels[:, None, None]
    data -= data.mean(axis=1, keepdims=True) * (np.arange(12) < 2)

    def overconfidence(model):
        chances = model.fit(data[:60], labels[:60]).predict_proba(data[60:])
        return chances.max(axis=1).mean() - (chances.argmax(axis=1) == labels[60:]).mean()

    assert abs(overconfidence(kind())) < 0.1 < overconfidence(kind(shrinkage=0.01, calibrate=False))


def test_the_default_on_average_referenced_eeg(shared):
    data, labels = (np.load(shared / f"data/matrix/eeg_64x64{end}.npy") for end in ("", ".labels"))
    data = data - data.mean(axis=1, keepdims=True)
    model = KroneckerLDA().fit(data[::2], labels[::2])
    assert model.score(data[1::2], labels[1::2]) > 0.7 and model.temperature_ > 3
    assert model.estimate_.fitted is None
