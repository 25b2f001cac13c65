"""Smooths on simulated curves: their error beside mgcv's, their bands' coverage, and their test.

The error is the root mean square, over the rows, of the fitted linear predictor less the true one.
mgcv has the same number of basis functions, and chooses the smoothness by its default and by REML.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from harness import SCRATCH, in_r, print_table

import kronfit as kf

# The term, here and in mgcv; the family; the rows; and the curve.
CURVES = {
    "hump": ("s(x)", "s(x)", "gaussian", 200, lambda x, z: 2 * np.exp(-(((x - 0.4) / 0.18) ** 2))),
    "gentle": ("s(x)", "s(x)", "gaussian", 100, lambda x, z: 2 * (x - 0.3) ** 2),
    "straight": ("s(x)", "s(x)", "gaussian", 200, lambda x, z: x),
    "flat": ("s(x)", "s(x)", "poisson", 200, lambda x, z: 1 + 0 * x),
    "waves": ("s(x, k=20)", "s(x, k=20)", "poisson", 300, lambda x, z: np.sin(14 * x) + x),
    "presence": ("s(x)", "s(x)", "binomial", 400, lambda x, z: 2 * np.sin(5 * x) - 1),
    "cycle": (
        *("s(x, period=1)", 's(x, bs="cc"), knots=list(x=c(0, 1))', "poisson", 200),
        lambda x, z: np.exp(np.sin(2 * np.pi * x)) / 2,
    ),
    "surface": (
        *("s(x, z)", "s(x, z)", "gaussian", 500),
        lambda x, z: 3 * np.exp(-((x - 0.3) ** 2 + (z - 0.6) ** 2) / 0.08) + z,
    ),
}


def simulated(family, rows, curve, replicates):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.random((rows * replicates, 2)), columns=["x", "z"])
    data["set"], eta = np.arange(len(data)) // rows, curve(data.x, data.z)
    noise = {
        "gaussian": lambda: eta + rng.normal(size=len(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "binomial": lambda: 1 * (rng.logistic(size=len(eta)) < eta),
    }
    return data.assign(eta=eta, y=noise[family]())


def compared(name, replicates):
    ours, theirs, family, rows, curve = CURVES[name]
    data, found = simulated(family, rows, curve, replicates), []
    for _, own in data.groupby("set"):
        fit = kf.glmm(f"y ~ {ours}", own, family)
        table, test = fit.predict(scale="link"), fit.anova().iloc[0]
        covered = own.eta.between(table.lower, table.upper).mean()
        found.append(
            [np.mean((table.estimate - own.eta) ** 2), covered, test.edf, test.pvalue < 0.05]
        )
    error, covered, edf, rejected = np.mean(found, axis=0)
    data.to_csv(SCRATCH / "curves.csv", index=False)
    peer = in_r(
        f"""library(mgcv); sets <- split(read.csv("curves.csv"), ~ set)
        sapply(c("GCV.Cp", "REML"), function(method) mean(sapply(sets, function(d) {{
            m <- gam(y ~ {theirs}, data = d, family = {family}, method = method)
            mean((predict(m) - d$eta)^2) }})))"""
    )
    ratios = (f"{(error / own) ** 0.5:.3f}" for own in peer)
    return f"{name}, {family}", error**0.5, *ratios, f"{covered:.1%}", edf, f"{rejected:.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", nargs="*", default=list(CURVES))
    parser.add_argument("--replicates", type=int, default=200)
    given = parser.parse_args()
    warnings.simplefilter("ignore", kf.FitWarning)
    header = [
        "curve",
        "error",
        "over mgcv's default",
        "over its REML",
        "covered",
        "edf",
        "p < 0.05",
    ]
    print_table(header, (compared(name, given.replicates) for name in given.curves))
