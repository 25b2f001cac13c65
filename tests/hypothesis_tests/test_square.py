import numpy as np
import pandas as pd
import pytest
from hypothesis_tests.oracle import ar1, covariance, normal
from scipy import stats

import kronfit as kf


def hollow(Y, fill=np.nan):
    return np.where(np.eye(len(Y), dtype=bool), fill, Y)


@pytest.mark.parametrize("size", [6, 19])
@pytest.mark.parametrize("undefined", [False, True])
def test_statistic_matches_dense_and_ignores_scales(size, undefined):
    Y = hollow(normal(size, size), 0) if undefined else normal(size, size)
    null = np.linalg.slogdet(covariance(Y[None], ["diagonal"] * 2))[1]
    expected = null - size * np.linalg.slogdet(Y @ Y.T / size)[1]
    scaled = Y * np.geomspace(1e-6, 1e6, size)[:, None] * np.geomspace(1e4, 1e-4, size)
    assert kf.test_square(scaled, simulations=9).statistic == pytest.approx(expected)


def test_every_way_to_leave_out_the_diagonal_agrees():
    Y = normal(7, 7)
    names = list("abcdefg")
    expected = kf.test_square(hollow(Y), simulations=99)
    assert "undefined" in expected.notes[0]
    for data, options in [
        (hollow(Y, 0), {}),
        (Y[None], {"diagonal": "undefined"}),
        (np.ma.array(Y, mask=np.eye(7)), {}),
        (pd.DataFrame(hollow(Y), names, names)[names[::-1]], {}),
    ]:
        assert tuple(kf.test_square(data, simulations=99, **options)) == pytest.approx(
            tuple(expected)
        )


def test_size_and_power_with_no_diagonal():
    scales = np.outer(np.arange(1, 6), np.arange(5, 0, -1))
    pvalues = [
        kf.test_square(hollow(scales * normal(5, 5, seed=s)), simulations=49, rng=s).pvalue
        for s in range(150)
    ]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.01
    root = np.linalg.cholesky(ar1(0.8, 20))
    assert kf.test_square(hollow(root @ normal(20, 20) @ root.T), simulations=99).pvalue == 0.01


def test_a_common_mean_is_pointed_out():
    assert "common mean" in kf.test_square(normal(9, 9) + 3, simulations=19).notes[0]


@pytest.mark.parametrize(
    ("Y", "error", "message"),
    [
        (normal(4, 5), "InputError", "one square matrix"),
        (normal(2, 4, 4), "InputError", "one square matrix"),
        (hollow(normal(4, 4))[::-1], "InputError", "only the diagonal"),
        (ar1(0.5, 4), "InputError", "symmetric"),
        ([["a", "b"], ["c", "d"]], "InputError", "real numbers"),
        (1j * normal(3, 3), "InputError", "real numbers"),
        (normal(5, 5) - normal(5, 5).mean(axis=0), "NoTestError", "singular"),
        (normal(4, 4) * [1, 0, 1, 1], "NoTestError", "Column 1"),
        (hollow(normal(2, 2)), "NoTestError", "at least 3"),
    ],
)
def test_refusals(Y, error, message):
    with pytest.raises(getattr(kf, error), match=message):
        kf.test_square(Y)
