"""One spatial field at 50,000 scattered sites, beside GPBoost, with standard errors.

GPBoost is tried with each of its ways of solving, and the fastest counts. It runs in the Python
that $GPBOOST_PYTHON names, or in this one. The error is that of eta at 5,000 held-out sites.
"""

import argparse
import json
import subprocess

import numpy as np
import pandas as pd
from harness import GPBOOST_PYTHON, SCRATCH, kronfit, print_table

import kronfit as kf

FORMULA, HELD = "response ~ x1 + matern(x, y, nu=1.5)", 5000
SETTINGS = "cholesky", "iterative vadu", "iterative fitc"
PEER = """
import json, sys, time, gpboost, numpy as np, pandas as pd
train, test = map(pd.read_csv, sys.argv[1:3])
family, (method, *preconditioner) = sys.argv[3], sys.argv[4].split()
X, began = (lambda d: np.c_[np.ones(len(d)), d.x1]), time.perf_counter()
model = gpboost.GPModel(
    gp_coords=train[["x", "y"]].to_numpy(), cov_function="matern", cov_fct_shape=1.5,
    gp_approx="vecchia", likelihood=family, matrix_inversion_method=method)
options = {"cg_preconditioner_type": name for name in preconditioner}
model.fit(y=train.response.to_numpy(float), X=X(train), params=options)
model.get_coef(std_err=True), model.get_cov_pars(std_err=True)
seconds = time.perf_counter() - began
eta = model.predict(
    gp_coords_pred=test[["x", "y"]].to_numpy(), X_pred=X(test), predict_response=False)["mu"]
print(json.dumps([seconds, float(np.sqrt(np.mean((eta - test.eta_true) ** 2)))]))
"""


def files(family, rows):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.random((rows + HELD, 2)), columns=["x", "y"])
    data["x1"] = rng.normal(size=len(data))
    truth = {"Intercept": 0.0, "x1": 0.5, "variance": 1.0, "range": 0.03, "dispersion": 1e-12}
    data["eta_true"] = kf.simulate(FORMULA, data, params=truth, rng=rng)[0]
    mean = np.exp(data.eta_true)
    data["response"] = (
        rng.poisson(mean) if family == "poisson" else rng.binomial(1, mean / (1 + mean))
    )
    paths = [str(SCRATCH / f"{family}-{name}.csv") for name in ("train", "test")]
    data[:rows].to_csv(paths[0], index=False)
    data[rows:].to_csv(paths[1], index=False)
    return paths


def peer(paths, family, setting, limit):
    """Its seconds and error. A setting that takes longer than `limit` is stopped."""
    likelihood = family.replace("binomial", "bernoulli_logit")
    command = [GPBOOST_PYTHON, "-c", PEER, *paths, likelihood, setting]
    try:
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=limit)
    except subprocess.TimeoutExpired:
        return np.inf, np.nan
    return json.loads(done.stdout.splitlines()[-1])


def compared(family, rows, settings):
    paths, best = files(family, rows), (1e4, np.nan, "none")
    ours = kronfit(paths[0], FORMULA, family, repeats=1, test=paths[1])
    for setting in settings:
        best = min(best, (*peer(paths, family, setting, best[0] + 10), setting))
    own = ours["seconds"], ours["peak_rss_mb"] / 1024, f"{ours['heldout_rmse']:.4f}", ours["method"]
    return family, *own, best[2], best[0], f"{best[1]:.4f}", best[0] / ours["seconds"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="*", default=["poisson", "binomial"])
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--settings", nargs="*", default=SETTINGS)
    given = parser.parse_args()
    header = ["family", "seconds", "GB", "error", "method", "GPBoost", "seconds", "error", "ratio"]
    print_table(header, (compared(f, given.rows, given.settings) for f in given.families))
