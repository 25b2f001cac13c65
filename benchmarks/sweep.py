"""Random models of ordinary kinds: each task's time, as a multiple of its predicted cost.

    python benchmarks/sweep.py [--models 40] [--seed 0] [--first 0]

The unit is the cost of one evaluation of the likelihood, as predicted when the solver is chosen.
`predicted` says how many units each task should take. Times are of the processor, on one thread.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from harness import print_table
from random_models import FAMILIES, draw
from scipy.spatial import Delaunay
from threadpoolctl import threadpool_limits

import kronfit as kf
from kronfit.plots import report
from kronfit.spacetime.solvers.base import seconds

# Each term, and the parameters that it has besides its variance.
AT_POINTS = {
    "exponential(x, y):ar1(time)": ["range", "rho"],
    "matern(x, y, nu=1):iid(time)": ["range"],
    "matern(x, y, nu=1.5):ar1(time)": ["range", "rho"],
    "exponential(x, y):rw1(time)": ["range"],
}
IN_AREAS = {
    "leroux(site):ar1(time)": ["mix", "rho"],
    "icar(site):rw1(time)": [],
    "iid(site):ar1(time)": ["rho"],
}
LASTING = {"points": {"matern(x, y, nu=1)": ["range"]}, "areas": {"bym2(site)": ["mix"]}}
EFFECTS = {"iid(time)": [], "iid(observer)": [], "z:iid(observer)": []}
COLUMNS = "z", "z + C(time)", "z + ns(depth, df=5)", "z * C(gear) + depth"
PATTERNS = "complete", "gaps", "staggered", "revisited", "scattered", "areas"
TASKS = "fit", "predict", "total", "draws", "validation", "report"
NEW_SITES, NEW_TIMES, DRAWS, FOLDS = 1000, 5, 100, 5


def random_rows(pattern, rng):
    sites, times = np.exp(rng.uniform(np.log([20, 6]), np.log([250, 60]))).astype(int)
    site, time = np.indices((sites, times)).reshape(2, -1)
    if pattern == "scattered":
        site = np.arange(rng.integers(500, 2000))
        time = rng.integers(min(times, 15), size=len(site))
    data = pd.DataFrame({"site": site, "time": time})
    if pattern == "staggered":
        opened = rng.uniform(-0.3, 0.7, sites)[site] * times
        data = data[(time >= opened) & (time < opened + 0.6 * times)]
    share = {"gaps": 0.7, "revisited": 2.0}.get(pattern, 1.0)
    data = data.sample(frac=share, replace=share > 1, random_state=rng, ignore_index=True)
    places, n = rng.random((site.max() + 1, 2)), len(data)
    data[["x", "y"]], data[["z", "depth"]] = places[data["site"]], rng.normal(size=(n, 2))
    corners = Delaunay(places).simplices
    edges = np.unique(np.sort(np.r_[corners[:, :2], corners[:, 1:], corners[:, ::2]]), axis=0)
    return data.assign(observer=rng.integers(25, size=n), gear=rng.integers(3, size=n)), edges


def random_job(rng):
    """The pattern of rows, the arguments of the fit, and new rows to predict at."""
    pattern, family = rng.choice(PATTERNS), str(rng.choice([*FAMILIES, "delta_gamma"]))
    (data, edges), areas = random_rows(pattern, rng), pattern == "areas"
    fields, others = IN_AREAS if areas else AT_POINTS, LASTING["areas" if areas else "points"]
    columns, known = rng.choice(COLUMNS), fields | others | EFFECTS
    effects = [e for e in EFFECTS if not (e == "iid(time)" and "C(time)" in columns)]
    chosen = [rng.choice(list(fields)), *rng.choice(effects, rng.integers(2), False)]
    terms = {str(t): known[t] for t in [*chosen, *list(others)[: rng.integers(2)]]}
    mapped = any(term.startswith(("leroux", "icar", "bym2")) for term in terms)
    graph = {"neighbours": edges.tolist()} if mapped else {}
    source = "tweedie" if family == "delta_gamma" else family
    truth = (
        {"Intercept": rng.uniform(-1, 1.5), "z": 0.4} | FAMILIES[source] | draw(terms, rng, False)
    )
    if any("rw1" in term for term in terms):  # its variance is that of one step
        truth[chosen[0], "variance"] *= 6 / data["time"].nunique()
    random = " + ".join(terms)
    data["r"] = kf.simulate(f"r ~ z + {random}", data, source, params=truth, rng=rng, **graph)[0]

    new = data.sample(NEW_SITES, replace=True, random_state=rng).drop(columns="time")
    new[["x", "y"]] = rng.random((NEW_SITES, 2))
    new = new.merge(data[["time"]].drop_duplicates()[:NEW_TIMES], how="cross")
    model = {"formula": f"r ~ {columns} + {random}", "data": data, "family": family} | graph
    return pattern, model, new


def predicted(part, rows):
    """Seconds for each task on one linear predictor, with `rows` new rows."""
    model, order = part.model, float(part.model.solver.order)
    unit = model.cost.seconds + seconds(entries=model.n * (500 + 10 * model.p), calls=1000)
    search = (10 + 2 * len(model.parameters.free)) * unit
    predict = 4 * unit + seconds(4 * rows * order**2, rows * (3000 + 10 * order), 2e4)
    return {
        "fit": search + 0.25,  # which the search may spend on other starts
        "predict": predict,
        "total": predict + seconds(calls=3e4),
        "draws": predict + 2 * unit + seconds((NEW_SITES + order) ** 3, 100 * DRAWS * rows),
        "validation": FOLDS * (search / 2 + 4 * unit) + seconds(entries=5e4 * model.n),
        "report": 20 * unit + 1.5,  # most of it for the figures
    }


def timed(job):
    began = time.process_time()
    return job(), time.process_time() - began


def trial(number, seed):
    pattern, model, new = random_job(np.random.default_rng([seed, number]))
    fit, seconds_to_fit = timed(lambda: kf.glmm(**model))
    jobs = {
        "predict": lambda: fit.predict(new),
        "total": lambda: fit.total(new, by="time"),
        "draws": lambda: fit.draws(new, DRAWS),
        "validation": lambda: kf.cross_validate(fit, folds=FOLDS),
        "report": lambda: report(fit),
    }
    times = pd.Series({"fit": seconds_to_fit} | {k: timed(job)[1] for k, job in jobs.items()})
    ratios = times / pd.DataFrame(fit.each(lambda part: predicted(part, len(new)))).sum()
    name = f"{number}: {model['family']}, {pattern}, {fit.n_obs:,} rows; {model['formula'][4:]}"
    return name, fit.solver, seconds_to_fit, *ratios[list(TASKS)]


def main(models, seed, first):
    warnings.simplefilter("ignore", kf.FitWarning)
    rows = []

    def trials():
        for number in range(first, first + models):
            rows.append(trial(number, seed))
            yield rows[-1]

    with threadpool_limits(1):
        report(kf.glmm(**random_job(np.random.default_rng(1))[1]))  # loads what the tasks import
        print_table(("model", "solver", "fit (s)", *TASKS), trials())
    ratios = pd.DataFrame([row[3:] for row in rows], columns=TASKS)
    summary = {"median": ratios.median(), "worst": ratios.max(), "over 3": (ratios > 3).sum()}
    print_table(("time over prediction", *TASKS), [(k, *row) for k, row in summary.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0)
    main(**vars(parser.parse_args()))
