"""The size and the power of `check_separability` at the 5% level.

    python benchmarks/glmm_separability.py [--scale 1] [--workers 2] [--method score]

The null is one field. Each alternative shares the same variance between a broad field and a local
one, of which one lasts and the other is brief. "Wrong kernel" is separable, but Matern with
smoothness 3/2 where the fit is exponential. A tenth of the cells is missing.

Each score test takes 19 simulations. The likelihood ratio is costly, so it takes one for each data
set, and the critical value comes from those of all the data sets together.
"""

import argparse
from functools import partial

import numpy as np
from coverage import CASES, field, grid
from scipy.stats import binom

import kronfit as kf
from kronfit.parallel import seeded_map

TRUTHS = {  # variance, range and rho of each field
    "null": [(1.0, 0.3, 0.6)],
    "wrong kernel": [(1.0, 0.3, 0.6)],
    "broad lasts": [(0.5, 1.0, 0.9), (0.5, 0.1, 0.1)],
    "local lasts": [(0.5, 1.0, 0.1), (0.5, 0.1, 0.9)],
}
# method, case, sites and times, null data sets, data sets for each other truth
STUDIES = [
    ("score", "gaussian", (40, 25), 200, 50),
    ("score", "poisson", (40, 25), 200, 50),
    ("score", "binomial, 0/1", (40, 25), 200, 50),
    ("sum", "poisson", (30, 15), 300, 50),
]


def one_test(method, case, shape, truth, _, rng):
    """The p-value, the statistic and its first simulated value."""
    options, respond = CASES[case]
    data, distance, lag = grid(*shape, rng)
    if truth == "wrong kernel":  # exp(-distance / 0.3) is then (1 + d / 0.15) exp(-d / 0.15)
        distance = 0.3 * (distance / 0.15 - np.log1p(distance / 0.15))
    data["y"] = respond(sum(field(distance, lag, rng, *own) for own in TRUTHS[truth]), rng)
    data = data[rng.random(len(data)) > 0.1]
    try:
        fit = kf.glmm("y ~ exponential(east, north):ar1(time)", data, **options)
        simulations = 19 if method == "score" else 1
        result = kf.check_separability(fit, method=method, simulations=simulations, rng=rng)
    except kf.KronfitError:
        return np.nan, np.nan, np.nan
    return result.pvalue, result.statistic, result.details["simulated"][0]


def main(scale=1.0, workers=None, method=None):
    print("| method | case | cells | size | bound |", " | ".join([*TRUTHS][1:]), "| failed |")
    print("| --- " * 9 + "|")
    for seed, (own, case, shape, nulls, others) in enumerate(STUDIES):
        if method not in (None, own):
            continue
        rates, failed = [], 0
        counts = [max(round(scale * count), 1) for count in (nulls, others, others, others)]
        for k, (truth, count) in enumerate(zip(TRUTHS, counts, strict=True)):
            job = partial(one_test, own, case, shape, truth)
            runs = seeded_map(job, range(count), rng=4 * seed + k, workers=workers)
            pvalues, statistics, simulated = np.transpose(runs)
            critical = np.nanquantile(simulated, 0.95, method="higher")
            rejected = pvalues <= 0.05 if own == "score" else statistics > critical
            rates.append(f"{rejected.mean():.1%} of {count}")
            failed += np.isnan(pvalues).sum()
        bound = binom.ppf(0.99, counts[0], 0.05) / counts[0]  # for a test of exactly 5%
        cells = own, case, "{} x {}".format(*shape), rates[0], f"{bound:.1%}", *rates[1:], failed
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the data sets")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--method", choices=["score", "sum"])
    main(**vars(parser.parse_args()))
