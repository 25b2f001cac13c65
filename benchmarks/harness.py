"""Running kronfit and its peers, each in a process of its own, and printing the results.

Run as a script, this is the child that fits one model.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

SHARED = Path(os.environ.get("KRONFIT_SHARED", Path(__file__).resolve().parents[2] / "shared"))
GPBOOST_PYTHON = os.environ.get("GPBOOST_PYTHON", sys.executable)
USUAL = "response ~ x1 + exponential(x, y):ar1(time)"
_SCRATCH = tempfile.TemporaryDirectory(prefix="kronfit-benchmarks-")
SCRATCH = Path(_SCRATCH.name)


def print_table(header, rows):
    print("| " + " | ".join(header) + " |\n|" + " --- |" * len(header))
    for row in rows:
        print(
            "| " + " | ".join(f"{v:.3g}" if isinstance(v, float) else str(v) for v in row) + " |",
            flush=True,
        )
    print()


@cache
def simulated(family, sites, times, seed=7):
    """The training and test files that the peers' simulator writes, with 20% of cells missing."""
    prefix = SCRATCH / f"{family}-{sites}-{times}-{seed}"
    sizes = ["--n_sites", str(sites), "--n_times", str(times), "--seed", str(seed)]
    script = SHARED / "peers/simulate.py"
    subprocess.run(
        [sys.executable, script, "--family", family, *sizes, "--out", prefix], check=True
    )
    return f"{prefix}_train.csv", f"{prefix}_test.csv"


@cache
def peer(script, *arguments):
    """A peer's JSON result, with `seconds` for the fit and its standard errors."""
    command = [GPBOOST_PYTHON] * script.endswith(".py") + [SHARED / "peers" / script, *arguments]
    out = SCRATCH / "peer.json"
    subprocess.run([*command, "--out", out], check=True, capture_output=True)
    result = json.loads(out.read_text())
    return result | {"seconds": result["seconds_fit"] + result["seconds_se"]}


def in_r(code):
    """The value of some R code, which runs in the scratch folder."""
    value = f"jsonlite::toJSON({{ {code} }}, digits = 10, auto_unbox = TRUE)"
    (SCRATCH / "job.R").write_text(f'writeLines({value}, "out.json")')
    subprocess.run([SHARED / "peers/r", "job.R"], cwd=SCRATCH, check=True, capture_output=True)
    return json.loads((SCRATCH / "out.json").read_text())


def tmb_poisson(sites, times):
    train, _ = simulated("poisson", sites, times)
    return peer("tmb", "--data", train, "--family", "poisson")


def kronfit(data, formula=USUAL, family="poisson", repeats=3, environment=None, **options):
    """The best of `repeats` fits, standard errors included, and the process's peak memory."""
    job = {"data": str(data), "formula": formula, "family": family, "repeats": repeats} | options
    child = subprocess.run(
        [sys.executable, __file__, json.dumps(job)],
        check=True,
        stdout=subprocess.PIPE,
        env=os.environ | (environment or {}),
    )
    return json.loads(child.stdout)


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _fit(
    data, formula, family, repeats, rows=None, neighbours=None, test=None, predict=0, **options
):
    import pandas as pd

    from kronfit import glmm

    table = pd.read_parquet(data) if data.endswith(".parquet") else pd.read_csv(data)
    table = table.query(rows) if rows else table
    edges = pd.read_csv(neighbours) if neighbours else None
    times, predicting = [], []
    for _ in range(repeats):
        fit, began = None, time.perf_counter()
        fit = glmm(formula, table, family, neighbours=edges, **options)
        estimates = pd.concat([fit.coef, fit.params.set_index("parameter")])[["estimate", "se"]]
        times.append(time.perf_counter() - began)
        if predict:  # each at a site of its own, on a fit that has not predicted before
            new = table.sample(predict, replace=True, random_state=0)
            new["x"] = (new["x"] + new["x1"].cumsum().to_numpy()) % 1
            began = time.perf_counter()
            fit.predict(new)
            predicting.append(time.perf_counter() - began)
    result = {"seconds": min(times), "first": times[0], "peak_rss_mb": peak_megabytes()}
    result |= {"loglik": fit.loglik, "loglik_error": fit.loglik_error, "solver": fit.solver}
    result["method"] = fit.method
    result["estimates"] = {name: (estimate, se) for name, estimate, se in estimates.itertuples()}
    if test:
        held = pd.read_csv(test)
        errors = fit.predict(held, scale="link")["estimate"] - held["eta_true"]
        result["heldout_rmse"] = (errors**2).mean() ** 0.5
    if predict:
        result["predict_seconds"] = min(predicting)
    return result


if __name__ == "__main__":
    json.dump(_fit(**json.loads(sys.argv[1])), sys.stdout)
