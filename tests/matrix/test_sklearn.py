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
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(flat, y).predict_proba(flat)
    assert_allclose(KroneckerLDA().fit(flat, y).predict_proba(flat), expected, atol=1e-8)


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
        KroneckerQDA().fit(X[:32], y[:32])
    assert "class b" in caught.value.__notes__[0]
