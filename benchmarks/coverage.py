"""How often 95% intervals cover the truth, on data simulated without kronfit.

    python benchmarks/coverage.py [--replicates 1000] [--workers 2]

Each data set has 60 new sites on the unit square and 30 times. A fifth of the cells is held out.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.special import expit

import kronfit as kf
from kronfit.parallel import seeded_map

SITES, TIMES = 60, 30
SLOPES = {"by_cell": 0.5, "by_site": -0.3}
FIELD = {"variance": 0.6, "range": 0.3, "rho": 0.7}
FORMULA = "y ~ by_cell + by_site + exponential(east, north):ar1(time)"

# name: (options of the fit, the response given eta)
CASES = {
    "gaussian": ({"family": "gaussian"}, lambda eta, rng: rng.normal(eta, 0.5)),
    "poisson": ({"family": "poisson"}, lambda eta, rng: rng.poisson(np.exp(1 + eta))),
    "nbinom2": (
        {"family": "nbinom2"},
        lambda eta, rng: rng.poisson(np.exp(1 + eta) * rng.gamma(3, 1 / 3, eta.shape)),
    ),
    "binomial, 10 trials": (
        {"family": "binomial", "trials": "n"},
        lambda eta, rng: rng.binomial(10, expit(eta)),
    ),
    "binomial, 0/1": ({"family": "binomial"}, lambda eta, rng: rng.binomial(1, expit(eta))),
}
INTERCEPT = {"poisson": 1.0, "nbinom2": 1.0}


def grid(sites, times, rng):
    """A time-major table of cells, and the distances and the lags."""
    places, steps = rng.random((sites, 2)), np.arange(times)
    east, north = np.tile(places.T, times)
    table = pd.DataFrame({"east": east, "north": north, "time": np.repeat(steps, sites)})
    return table, cdist(places, places), np.abs(steps - steps[:, None])


def field(distance, lag, rng, variance, range, rho):
    space, time = np.linalg.cholesky(np.exp(-distance / range)), np.linalg.cholesky(rho**lag)
    return variance**0.5 * (time @ rng.normal(size=(len(lag), len(distance))) @ space.T).ravel()


def covers(table, truth):
    return (table["lower"] <= truth) & (truth <= table["upper"])


def replicate(name, _, rng):
    options, respond = CASES[name]
    data, distance, lag = grid(SITES, TIMES, rng)
    data["by_cell"], data["n"] = rng.normal(size=len(data)), 10
    data["by_site"] = np.tile(field(distance, np.zeros((1, 1)), rng, 1.0, 0.3, 0.0), TIMES)
    eta = field(distance, lag, rng, **FIELD) + sum(data[x] * b for x, b in SLOPES.items())
    data["y"] = respond(eta.to_numpy(), rng)
    held = rng.random(len(data)) < 0.2
    try:
        fit = kf.glmm(FORMULA, data[~held], **options)
    except kf.KronfitError:
        return {"failed": 1}
    new, params = data[held], fit.params.set_index("parameter")
    cells = covers(fit.predict(new, scale="link"), eta[held] + INTERCEPT.get(name, 0.0))
    some = new.sample(20, random_state=rng)
    values = covers(fit.predict(some, interval="observation", rng=rng), some["y"])
    result = {"failed": 0, "cells": cells.mean(), "observations": values.mean()}
    for table, truths in ((fit.coef, SLOPES), (params, FIELD)):
        for key, truth in truths.items():
            result[key] = float(covers(table.loc[key], truth))
            result[f"{key} bias"] = table.loc[key, "estimate"] / truth - 1
    return result


def main(replicates=1000, workers=None):
    print(f"{replicates} data sets a row, {SITES} sites x {TIMES} times; the target is 92-98%.\n")
    covered = [*SLOPES, "cells", "observations", *FIELD]
    biased = [f"{key} bias" for key in ("by_cell", *FIELD)]
    print("| case | failed |", " | ".join([*covered, *biased]), "|")
    print("| --- " * (2 + len(covered) + len(biased)) + "|")
    for seed, name in enumerate(CASES):
        job = partial(replicate, name)
        runs = pd.DataFrame(seeded_map(job, range(replicates), rng=seed, workers=workers))
        figures = [f"{runs[key].mean():.1%}" for key in covered]
        figures += [f"{runs[key].median():+.1%}" for key in biased]
        print(f"| {name} | {runs['failed'].sum()} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--workers", type=int)
    main(**vars(parser.parse_args()))
