"""Counts of 30 species at 100 sites in 20 years, whose fields share two common factors."""

import argparse
import time

import numpy as np
import pandas as pd
from harness import peak_megabytes, print_table
from scipy.spatial.distance import cdist

import kronfit as kf

FORMULA = "count ~ 0 + species + exponential(x, y):ar1(year):factors(species, rank=2)"


def simulated(sites, years, species, seed):
    rng = np.random.default_rng(seed)
    xy, loadings = rng.random((sites, 2)), rng.normal(0, 0.5, (species, 2))
    between = loadings @ loadings.T + np.diag(rng.uniform(0.3, 0.6, species) ** 2)
    lags = np.abs(np.subtract.outer(range(years), range(years)))
    roots = map(np.linalg.cholesky, (np.exp(-cdist(xy, xy) / 0.2), 0.6**lags, between))
    field = np.einsum(
        "ai,bj,ck,ijk->abc", *roots, rng.normal(size=(sites, years, species)), optimize=True
    )
    site, year, kind = np.indices(field.shape).reshape(3, -1)
    data = pd.DataFrame({"x": xy[site, 0], "y": xy[site, 1], "year": 2000 + year})
    data["species"] = np.array([f"sp{k:02}" for k in range(species)])[kind]
    data["count"] = rng.poisson(np.exp(rng.normal(0.5, 0.7, species)[kind] + field.ravel()))
    sd = np.sqrt(between.diagonal())
    return data, (between / sd / sd[:, None])[np.triu_indices(species, 1)]


def fitted(*size):
    data, truth = simulated(*size)
    began = time.perf_counter()
    fit = kf.glmm(FORMULA, data, "poisson")
    table, seconds = fit.correlations(), time.perf_counter() - began
    covered = np.mean((table.lower < truth) & (truth < table.upper))
    error = float(np.sqrt(np.mean((table.estimate - truth) ** 2)))
    return (
        size[:3],
        seconds,
        peak_megabytes() / 1024,
        fit.solver,
        fit.method,
        error,
        f"{covered:.1%}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs=3, type=int, default=[100, 20, 30])
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    header = [
        "sites, years, species",
        "seconds",
        "GB",
        "solver",
        "method",
        "error of a correlation",
        "covered",
    ]
    print_table(header, [fitted(*given.size, given.seed)])
