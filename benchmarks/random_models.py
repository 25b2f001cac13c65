"""The search on small random models: failures, higher peaks from other starts, and the default
method beside expectation propagation.

    python benchmarks/random_models.py [--models 600] [--seed 0] [--workers 2]

Each model has a random family, one to three terms, 8 to 30 sites, 4 to 14 times and a random share
of its cells. It is fitted by default, and then from four random starts by the method that was used.
"""

import argparse
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
from harness import print_table

import kronfit as kf
from kronfit.parallel import seeded_map

FAMILIES = {
    "gaussian": {"dispersion": 0.5},
    "student": {"dispersion": 0.3, "df": 5},
    "poisson": {},
    "nbinom2": {"dispersion": 3},
    "zipoisson": {"zero": 0.2},
    "binomial": {},
    "gamma": {"dispersion": 0.4},
    "tweedie": {"dispersion": 1, "power": 1.5},
}
# Each term, and the parameters that it has besides its variance.
FIELDS = {
    "exponential(x, y):ar1(time)": ["range", "rho"],
    "matern(x, y, nu=1.5):iid(time)": ["range"],
    "exponential(x, y):rw1(time)": ["range"],
    "iid(site):ar1(time)": ["rho"],
    "leroux(site):ar1(time)": ["mix", "rho"],
}
EFFECTS = {
    "iid(site)": [],
    "ar1(time)": ["rho"],
    "gaussian(x, y)": ["range"],
    "icar(site)": [],
}
STARTS, HIGHER = 4, 0.05


def draw(terms, rng, wide):
    """Values of the terms' parameters: ordinary ones, or `wide` ones to start from."""
    ranges = (
        {"variance": (0.03, 3), "range": (0.02, 2)}
        if wide
        else {"variance": (0.1, 1.5), "range": (0.08, 0.6)}
    )

    def one(name):
        if name in ranges:
            return float(np.exp(rng.uniform(*np.log(ranges[name]))))
        return rng.uniform(-0.6 if wide and name == "rho" else 0.05, 0.95)

    return {(term, name): one(name) for term, own in terms.items() for name in ["variance", *own]}


def random_model(rng):
    sites, times = rng.integers(8, 31), rng.integers(4, 15)
    data = pd.MultiIndex.from_product([range(sites), range(times)], names=["site", "time"])
    data = data.to_frame(index=False).sample(frac=rng.uniform(0.5, 1), random_state=rng)
    data[["x", "y"]], data["z"] = rng.random((sites, 2))[data["site"]], rng.normal(size=len(data))
    chosen = [
        rng.choice(list(FIELDS)),
        *rng.choice(list(EFFECTS), rng.choice([0, 0, 1, 1, 2]), False),
    ]
    terms, family = {str(t): (FIELDS | EFFECTS)[t] for t in chosen}, rng.choice(list(FAMILIES))
    model = {"formula": "r ~ z + " + " + ".join(terms), "data": data, "family": str(family)}
    model["neighbours"] = [(k, k + step) for step in (1, 3) for k in range(sites - step)]
    truth = (
        {"Intercept": rng.uniform(-1, 1.5), "z": 0.4} | FAMILIES[family] | draw(terms, rng, False)
    )
    data["r"] = kf.simulate(**model, params=truth, rng=rng)[0]
    return model, terms


def estimates(fit):
    return pd.concat([fit.coef, fit.params], ignore_index=True)


def trial(_, rng):
    warnings.simplefilter("ignore", kf.FitWarning)
    model, terms = random_model(rng)
    result = {"model": f"{model['family']}: {model['formula']}", "raised": "", "higher": 0.0}
    result |= {"kept": False, "unsettled": False, "shift": 0.0}
    try:
        fit = kf.glmm(**model)
    except kf.KronfitError as error:
        return result | {"raised": str(error)}
    for _ in range(STARTS):
        with suppress(kf.KronfitError):
            other = kf.glmm(**model, method=fit.method, start=draw(terms, rng, True))
            if other.loglik > fit.loglik + HIGHER and other.method == "laplace":
                # Laplace's method has false peaks, so expectation propagation is the judge.
                fit, other = (kf.glmm(**model, method="ep", start=own) for own in (fit, other))
            result["higher"] = max(result["higher"], other.loglik - fit.loglik)
    if fit.method == "laplace" and model["family"] != "gaussian":
        result["kept"] = True
        try:
            ours, theirs = estimates(fit), estimates(kf.glmm(**model, method="ep", start=fit))
        except kf.ConvergenceError:
            return result | {"unsettled": True}
        gap = (ours["estimate"] - theirs["estimate"]).abs()
        result["shift"] = (gap / theirs["se"])[gap > 0.02 * theirs["estimate"].abs()].max()
    return result


def main(models, seed, workers):
    runs = pd.DataFrame(seeded_map(trial, range(models), rng=seed, workers=workers))
    higher = runs["higher"] > HIGHER
    header = "models", "raised", f"another start higher by {HIGHER}", "highest by", "Laplace kept"
    row = (
        models,
        (runs["raised"] != "").sum(),
        higher.sum(),
        runs["higher"].max(),
        runs["kept"].sum(),
        runs["unsettled"].sum(),
        (runs["shift"] > 0.25).sum(),
    )
    header += "of those, EP raised", "or moved by 0.25 se and 2%", "largest such gap, in se"
    print_table(header, [(*row, runs["shift"].max())])
    for k, run in runs[higher | (runs["raised"] != "")].iterrows():
        print(k, run["model"], run["raised"] or f"{run['higher']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    main(**vars(parser.parse_args()))
