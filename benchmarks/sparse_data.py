"""Bias, coverage and failures of the default fit on sparse data, simulated without kronfit.

    python benchmarks/sparse_data.py [--replicates 400] [--designs grid scattered] [--workers 2]

Each data set has 1,500 rows to fit and 375 held out: on a grid of 75 sites x 25 times, or at a new
site for every row in 10 times. The field is exponential:ar1 with variance 1, range 0.25 on the unit
square and rho 0.7. Totals are of the expected response: over the fitted rows, over the held-out
rows, and over 75 sites at a time 30 steps after the last.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from coverage import covers, field, grid
from harness import print_table
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import expit

import kronfit as kf
from kronfit.parallel import seeded_map

FIELD = {"variance": 1.0, "range": 0.25, "rho": 0.7}
FORMULA = "y ~ z + exponential(east, north):ar1(time)"
SLOPE, ZERO, SHAPE = 0.3, 0.2, 3.0
CASES = [("binomial", p) for p in (0.03, 0.1, 0.5, 0.9, 0.97)]
CASES += [("poisson", m) for m in (0.05, 0.2, 1.0, 5.0)]
CASES += [("nbinom2", 0.2), ("zipoisson", 0.05), ("zipoisson", 1.0), ("zinbinom2", 0.2)]


def mean_of(family, eta):
    return expit(eta) if family == "binomial" else np.exp(eta) * (1 - ZERO * ("zi" in family))


def intercept(family, mean):
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    z, weights = z * np.sqrt(FIELD["variance"] + SLOPE**2), weights / weights.sum()
    return brentq(lambda b: weights @ mean_of(family, b + z) - mean, -10, 10)


def respond(family, eta, rng):
    if family == "binomial":
        return rng.binomial(1, expit(eta))
    rate = np.exp(eta) * (rng.gamma(SHAPE, 1 / SHAPE, len(eta)) if "nbinom" in family else 1)
    return rng.poisson(rate) * (rng.random(len(eta)) > ZERO * ("zi" in family))


def on_grid(rng):
    data, distance, lag = grid(75, 25, rng)
    return data.assign(f=field(distance, lag, rng, **FIELD))


def scattered(rng):
    data = pd.DataFrame(rng.random((1875, 2)), columns=["east", "north"])
    times = rng.integers(10, size=len(data))
    covariance = np.exp(-cdist(data, data) / FIELD["range"])
    covariance *= FIELD["variance"] * FIELD["rho"] ** np.abs(times - times[:, None])
    return data.assign(time=times, f=np.linalg.cholesky(covariance) @ rng.normal(size=len(data)))


DESIGNS = {"grid": on_grid, "scattered": scattered}


def simulated(design, family, mean, rng):
    """The rows to fit, those held out, and a far forecast, each with its true eta."""
    data = DESIGNS[design](rng).sample(frac=1, random_state=rng)
    far, distance, lag = grid(75, 1, rng)
    far = far.assign(time=data["time"].max() + 30, f=field(distance, lag, rng, **FIELD))
    data = pd.concat([data, far], ignore_index=True)
    data["z"] = rng.normal(size=len(data))
    data["eta"] = intercept(family, mean) + SLOPE * data["z"] + data["f"]
    data["y"] = respond(family, data["eta"].to_numpy(), rng)
    return data[:1500], data[1500:1875], data[1875:]


def replicate(design, family, mean, _, rng):
    rows, held, far = simulated(design, family, mean, rng)
    warnings.simplefilter("ignore", kf.FitWarning)
    try:
        began = time.process_time()
        fit = kf.glmm(FORMULA, rows, family)
    except kf.KronfitError:
        return {"raised": 1}
    result = {"raised": 0, "seconds": time.process_time() - began, "ep": fit.method == "ep"}
    variance = fit.params.iloc[0]
    result |= {"variance": variance["estimate"], "its interval": covers(variance, 1.0)}
    result["cells"] = covers(fit.predict(held, "link"), held["eta"]).mean()
    for name, part in (("fitted", rows), ("held out", held), ("forecast", far)):
        result[name] = covers(fit.total(part), mean_of(family, part["eta"]).sum()).item()
    return result | {"calibration": "calibration" in [f.name for f in fit.check().failures]}


def study(design, cases, replicates, workers):
    for family, mean in cases:
        job, seed = partial(replicate, design, family, mean), CASES.index((family, mean))
        runs = pd.DataFrame(seeded_map(job, range(replicates), rng=seed, workers=workers))
        variance = runs["variance"]
        shares = "its interval", "cells", "fitted", "held out", "forecast", "ep", "calibration"
        yield (
            f"{family}, {mean:g}",
            f"{runs['raised'].sum()} of {replicates}",
            f"{variance.mean():.2f} ± {variance.sem():.2f}",
            f"{variance.median():.2f}",
            *(f"{runs[name].astype(float).mean():.1%}" for name in shares),
        )


def main(replicates, designs, cases, workers):
    header = "family, mean", "raised", "mean variance", "median", "its interval", "cells"
    header += "fitted total", "held-out total", "forecast total", "by EP", "miscalibrated"
    for design in designs:
        print(f"{design}\n")
        print_table(header, study(design, [CASES[k] for k in cases], replicates, workers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(CASES)))
    parser.add_argument("--workers", type=int)
    main(**vars(parser.parse_args()))
