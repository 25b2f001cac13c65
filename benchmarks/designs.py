"""Conditioning on neighbours against the dense solver, on four designs of survey.

Each has a lasting field and one that changes from year to year. The held-out rows are from the same
design, and their error is that of eta against its true value. The default changes over near
this size, so the sparse solver is asked for.
"""

import argparse
import itertools
import time
import warnings

import numpy as np
import pandas as pd
from harness import print_table

import kronfit as kf
from kronfit.spacetime.families import get_family

YEARS, SIDE = 8, 200.0
FORMULA = "y ~ z + matern(X, Y, nu=1) + matern(X, Y, nu=1):ar1(year)"
LASTING, YEARLY = "matern(X, Y, nu=1)", "matern(X, Y, nu=1):ar1(year)"
TRUTH = {"Intercept": 0.5, "z": 0.3, "rho": 0.6, (LASTING, "variance"): 0.8}
TRUTH |= {(LASTING, "range"): 30.0, (YEARLY, "variance"): 0.5, (YEARLY, "range"): 10.0}
FAMILY = {
    "uniform": "tweedie",
    "clustered": "poisson",
    "coastal": "binomial",
    "revisited": "gaussian",
}


def sites(design, n, rng):
    points = SIDE * rng.random((n, 2))
    if design == "clustered":  # four in five are in one city
        city = rng.random(n) < 0.8
        points[city] = SIDE / 2 + rng.normal(0, SIDE / 40, (city.sum(), 2))
    elif design == "coastal":
        along = 3 * points[:, 0]
        points = np.c_[along, 30 * np.sin(along / 40) + rng.exponential(3, n)]
    elif design == "revisited":
        points = points[rng.integers(n // 5, size=n)]
    return points


def survey(design, n, seed):
    rng, family = np.random.default_rng(seed), FAMILY[design]
    data = pd.DataFrame(sites(design, n, rng), columns=["X", "Y"])
    data["year"] = rng.integers(YEARS, size=n)
    data["z"] = np.sin(data.X / 15) + rng.normal(0, 0.5, n)
    data["eta"] = kf.simulate(FORMULA, data, params=TRUTH | {"dispersion": 1e-12}, rng=rng)[0]
    values = {"dispersion": 0.25 if family == "gaussian" else 2.0, "power": 1.5}
    law = get_family(family)
    return data.assign(y=law.sample(data.eta.to_numpy(), values, None, rng))


def compared(design, rows, seed):
    data = survey(design, rows + 1000, seed)
    train, held, found = data[:rows], data[rows:], []
    grid = held[["X", "Y", "z"]].merge(pd.DataFrame({"year": range(YEARS + 1)}), how="cross")
    for solver in ("sparse", "dense"):
        began = time.perf_counter()
        method = found[0][0].method if found else "auto"
        fit = kf.glmm(FORMULA, train, FAMILY[design], method=method, solver=solver)
        table = pd.concat([fit.coef, fit.params])[["estimate", "se"]].to_numpy()
        seconds = time.perf_counter() - began
        answers = fit.predict(held, "link"), fit.total(grid, "year"), fit.predict(held, term=0)
        found.append((fit, seconds, table, *(a[["estimate", "se"]].to_numpy() for a in answers)))
    (fit, seconds, *ours), (exact, slow, *theirs) = found
    gaps = [np.abs(a[:, 0] - b[:, 0]) / b[:, 1] for a, b in zip(ours, theirs, strict=True)]
    ratios = [np.abs(a[:, 1] / b[:, 1] - 1) for a, b in zip(ours, theirs, strict=True)]
    errors = [np.sqrt(np.mean((own[1][:, 0] - held.eta) ** 2)) for own in (ours, theirs)]
    return (
        f"{design}, {FAMILY[design]}",
        fit.model.job.summed.count if fit.model.job.summed else "none",
        f"{seconds:.1f} / {slow:.0f}",
        f"{fit.loglik - exact.loglik:.2f}",
        f"{np.nanmax(gaps[0]):.2f}, {np.nanmax(ratios[0]):.1%}",
        f"{errors[0] / errors[1] - 1:+.1%}",
        f"{gaps[1].mean():.2f}, {ratios[1].mean():.1%}",
        f"{gaps[2].max():.2f}, {ratios[2].max():.1%}",
        f"{gaps[3].mean():.2f}, {ratios[3].mean():.1%}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(FAMILY))
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    given = parser.parse_args()
    warnings.simplefilter("ignore", kf.FitWarning)
    print("Each pair is a gap in standard errors, and a change in the standard error.")
    header = ["design", "neighbours", "seconds / dense", "log-likelihood", "worst estimate"]
    header += ["held-out error", "mean cell", "worst total", "mean cell of one term"]
    cases = itertools.product(given.designs, [given.rows], given.seeds)
    print_table(header, itertools.starmap(compared, cases))
