"""Gaps, cross-validation and a test on real data, each as a multiple of a plain fit. One thread.

python benchmarks/mle_jobs.py
"""

from functools import partial

import numpy as np
from harness import SHARED, print_table
from mle import race
from threadpoolctl import threadpool_limits

import kronfit as kf


def jobs():
    """Each job's name, the job, what it is measured by, and the most times that it is to take."""
    eeg, mortality = (np.load(SHARED / f"data/matrix/{x}.npy") for x in ("eeg_64x256", "mortality"))
    rng, dead = np.random.default_rng(0), eeg.copy()
    for subject in dead:
        subject[rng.choice(64, 3, replace=False)] = np.nan
    gappy = np.where(rng.random(mortality.shape) < 0.1, np.nan, mortality)
    plain, test = partial(kf.mle, eeg), partial(kf.test_factor, eeg, 2)
    yield "EEG, 3 channels missing in each subject", partial(kf.mle, dead), plain, 20
    yield "Mortality, 10% missing", partial(kf.mle, gappy), partial(kf.mle, mortality), 50
    yield 'EEG, `shrinkage="cv"`', partial(kf.mle, eeg, shrinkage="cv"), plain, 15
    yield "EEG, `params` and both tables of correlations", partial(tables, eeg), plain, ""
    yield "EEG, `test_factor`, against 999 simulations", test, partial(test, simulations=999), 0.1


def tables(Y):
    fit = kf.mle(Y)
    return fit.params, fit.correlations(1), fit.correlations(2)


def rows():
    for name, job, unit, target in jobs():
        (ours, base), _ = race([job, unit])
        yield name, ours, base, ours / base, target


if __name__ == "__main__":
    with threadpool_limits(1):
        print_table(("Job", "Seconds", "Plain (s)", "Ratio", "Target"), rows())
