"""On real data: the size of the tests of groups, and the outliers that the robust fit finds.

python benchmarks/mle_groups.py [--datasets 1000]
"""

import argparse

import numpy as np
from harness import SHARED, print_table

import kronfit as kf

DATA = SHARED / "data/matrix"
TESTS = {
    "`test_mean`": lambda Y, y, **how: kf.test_mean(Y, y, **how).pvalue,
    "`test_equal`": lambda Y, y, **how: kf.test_equal(Y, y, **how).pvalue,
    "`test_equal`, channels": lambda Y, y, **how: kf.test_equal(Y, y, 1, **how).pvalue,
    "`contrast`, any cell": lambda Y, y, **how: (
        kf.mle(Y, mean=kf.Groups(y), tol=0.1).contrast({1: 1, 0: -1}, **how).p_adjusted.min()
    ),
}


def sizes(datasets):
    """The groups of an EEG study, with their labels permuted, and as they are."""
    Y, y = np.load(DATA / "eeg_64x64.npy"), np.load(DATA / "eeg_64x64.labels.npy")
    for name, test in TESTS.items():
        rng = np.random.default_rng(0)
        pvalues = [test(Y, rng.permutation(y), simulations=39, rng=rng) for _ in range(datasets)]
        yield name, f"{np.mean(np.array(pvalues) <= 0.05):.1%}", test(Y, y)


def outliers(repeats=5):
    """15% of the samples are moved by one standard deviation in each cell, all the same way."""
    weather = np.load(DATA / "weather.npy")
    weather = weather[~np.isnan(weather).any(axis=(1, 2))]
    data = {"weather": weather, "normal, like weather": kf.mle(weather).sample(len(weather))}
    data |= {name: np.load(DATA / f"{name}.npy") for name in ("eeg_64x64", "famafrench", "vegf")}
    for name, Y in data.items():
        rng, rates = np.random.default_rng(0), []
        for _ in range(repeats):
            planted = rng.permutation(len(Y)) < round(0.15 * len(Y))
            shift = Y.std(axis=0) * rng.choice([-1, 1], Y.shape[1:])
            flagged = kf.mle(Y + planted[:, None, None] * shift, robust=True).outliers().outlier
            rates.append([flagged[planted].mean(), flagged[~planted].mean()])
        untouched = kf.mle(Y, robust=True).outliers().outlier.mean()
        yield name, len(Y), *(f"{rate:.1%}" for rate in (*np.mean(rates, axis=0), untouched))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=1000)
    datasets = parser.parse_args().datasets
    print_table(("Data", "n", "Planted, found", "Others flagged", "With none planted"), outliers())
    print_table(("Test", "Size, permuted labels", "p, true labels"), sizes(datasets))
