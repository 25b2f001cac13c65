import json

import joblib
import numpy as np
import pytest

import kronfit as kf
from kronfit.errors import InputError
from kronfit.parallel import seeded_map
from kronfit.results import TestResult, check_simulations, monte_carlo_pvalue


def draws(**options):
    return seeded_map(lambda item, rng: (item, rng.random()), range(7), **options)


def test_same_result_for_any_number_of_workers():
    alone = draws()
    assert [item for item, _ in alone] == list(range(7))
    assert len({value for _, value in alone}) == 7
    assert draws(workers=2) == alone
    with joblib.parallel_config(backend="threading", n_jobs=3):
        assert draws() == alone


@pytest.mark.parametrize("workers", [1, 2])
def test_the_multiprocessing_back_end(workers):
    Y = np.random.default_rng(0).normal(size=(12, 3, 3))

    def answers():
        test = kf.test_factor(Y, 1, "ar1", simulations=19)
        return draws(), test.pvalue, kf.mle(Y, shrinkage="cv").loglik

    alone = answers()
    with joblib.parallel_config(backend="multiprocessing", n_jobs=workers):
        assert answers() == alone


def test_seeds_repeat_and_generators_advance():
    seed, generator = np.random.SeedSequence(4), np.random.default_rng(4)
    assert draws(rng=seed) == draws(rng=seed) != draws(rng=5)
    assert draws(rng=generator) != draws(rng=generator)


def test_ties_and_failures_count_against_rejection():
    assert monte_carlo_pvalue(3.0, [1, 2, 3 - 1e-13, np.nan])[0] == 3 / 5
    assert monte_carlo_pvalue(np.inf, [1.0] * 19) == (0.05, pytest.approx(0.05))


def test_result_reads_like_scipy():
    words = {"method": "A test", "null": "all is well", "assumptions": "nothing"}
    result = TestResult.from_simulations(2, np.zeros(999), details={"x": np.ones(2)}, **words)
    assert tuple(result) == (2, 0.001)
    assert "data reject the hypothesis that all is well" in result.sentence
    assert json.loads(json.dumps(result.to_dict()))["details"] == {"x": [1, 1]}
    assert "Too few" in TestResult.from_simulations(2, np.zeros(9), **words).sentence
    assert "do not reject" in repr(TestResult(1.0, 0.4, **words))


@pytest.mark.parametrize("count", [0, 2.5, True, "9", 10**9])
def test_bad_simulation_counts(count):
    with pytest.raises(InputError, match="simulations"):
        check_simulations(count)
