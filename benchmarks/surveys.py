"""Large surveys at scattered sites: the fit, its errors, and the yearly totals on a grid.

One unit is sdmTMB's time for the first, on the mesh of the peers' `survey` job. The error is that
of eta on the grid, against its true value. Each of kronfit's jobs has a process of its own.
"""

import json
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd
from harness import SCRATCH, SHARED, in_r, peak_megabytes, print_table

FIXED, SPACE = "response ~ 0 + C(year) + poly(log(depth), 2)", "matern(X, Y, nu=1)"
TRUTH = [1.5, 40, 1.0, 12, 0.6, 3.0, 1.5]  # in the order of `params`
CASES = {
    "survey": (12_000, 12, "tweedie"),
    "tenfold": (120_000, 12, "tweedie"),
    "large": (200_000, 20, "poisson"),
}


def simulated(tows, years, family):
    options = {"tows": tows, "years": years, "family": family, "out": SCRATCH / "s"}
    subprocess.run(
        [sys.executable, SHARED / "peers/survey.py", *(f"--{k}={v}" for k, v in options.items())],
        check=True,
    )


def sdmtmb():
    return in_r(
        """library(sdmTMB); d <- read.csv("s_tows.csv"); g <- read.csv("s_grid.csv")
        seconds <- system.time({
          m <- sdmTMB(response ~ 0 + factor(year) + poly(log(depth), 2), d,
            make_mesh(d, c("X", "Y"), cutoff = 18), time = "year", family = tweedie(),
            spatiotemporal = "ar1", share_range = FALSE)
          p <- predict(m, newdata = g, return_tmb_object = TRUE)
          get_index(p, bias_correct = TRUE) })[["elapsed"]]
        c(seconds, sqrt(mean((p$data$est - g$eta_true)^2)))"""
    )


def job(folder, family):
    import kronfit as kf

    warnings.simplefilter("ignore", kf.FitWarning)
    tows, grid = (pd.read_csv(f"{folder}/s_{name}.csv") for name in ("tows", "grid"))
    glmm, began = kf.glmm, time.perf_counter()
    fit = glmm(f"{FIXED} + {SPACE} + {SPACE}:ar1(year)", tows, family)
    params, fitted = fit.params, time.perf_counter() - began
    yearly = fit.total(grid, by="year")
    seconds, memory = time.perf_counter() - began, peak_megabytes() / 1024

    grid["region"], cells = grid.X // 128 * 4 + grid.Y // 128, fit.predict(grid, "link")
    covered = [grid.eta_true.between(cells.lower, cells.upper).mean()]
    for table in (yearly, fit.total(grid, by=["year", "region"])):
        truth = np.exp(grid.eta_true).groupby([grid[name] for name in table.index.names]).sum()
        covered.append(truth.between(table.lower, table.upper).mean())
    errors = (params.estimate - TRUTH[: len(params)]) / params.se
    return {
        "how": f"{fit.solver}, {fit.method}, {fit.model.job.summed.count}",
        "figures": [
            fitted,
            seconds,
            memory,
            float(np.sqrt(np.mean((cells.estimate - grid.eta_true) ** 2))),
        ],
        "errors": " ".join(f"{error:+.1f}" for error in errors),
        "covered": ", ".join(f"{share:.1%}" for share in covered),
        "failed": ", ".join(finding.name for finding in fit.check().failures),
        "move": fit.optimum.neighbour_move,
    }


def rows(names):
    unit = np.nan
    for name in names:
        simulated(*CASES[name])
        command = [sys.executable, __file__, "--job", SCRATCH, CASES[name][2]]
        ours = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        if name == "survey":
            unit, error = sdmtmb()
            yield "sdmTMB", "", "", unit, "", error, 1.0, "", "", "", ""
        yield (
            name,
            ours["how"],
            *ours["figures"],
            ours["figures"][1] / unit,
            *(ours[k] for k in ("errors", "covered", "move", "failed")),
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        json.dump(job(*sys.argv[2:]), sys.stdout)
    else:
        header = [
            "case",
            "solver, method, neighbours",
            "fit (s)",
            "with totals (s)",
            "GB",
            "error",
            "units",
        ]
        header += [
            "parameters, in standard errors",
            "cells, years and regions covered",
            "last move",
            "failed checks",
        ]
        print_table(header, rows(sys.argv[1:] or CASES))
