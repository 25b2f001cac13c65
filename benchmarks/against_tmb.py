"""The GLMM beside TMB and GPBoost: simulated data, real data, families and accuracy."""

import json
import statistics
from functools import partial

from harness import SHARED, peer, print_table, simulated, tmb_poisson
from harness import kronfit as default

from kronfit.spacetime.families import FAMILIES

kronfit = partial(default, method="laplace")  # the likelihood that TMB maximises


def sizes():
    for sites, times, target in ((50, 20, ""), (100, 50, ""), (200, 100, "200"), (150, 37, "")):
        theirs, train = tmb_poisson(sites, times), simulated("poisson", sites, times)[0]
        ours, usual = kronfit(train, repeats=5), default(train)
        yield (
            f"{sites} x {times}",
            *(ours["seconds"], ours["first"], theirs["seconds"]),
            *(theirs["seconds"] / ours["seconds"], target),
            f"{theirs['seconds'] / usual['seconds']:.3g} ({usual['method']})",
            f"{ours['peak_rss_mb']:.0f} / {theirs['peak_rss_mb']:.0f}",
            abs(ours["loglik"] - theirs["loglik"]),
        )


def real_data():
    folder, ratios = SHARED / "data/spacetime", []
    for name, case in json.loads((SHARED / "reference/glmm.json").read_text()).items():
        edges = case["neighbours"] and str(folder / case["neighbours"])
        graph = ("--adjacency", edges) if edges else ()
        theirs = peer("tmb", "--data", folder / case["data"], *case["tmb_args"], *graph)
        options = {key: case[key] for key in ("formula", "family", "rows", "trials")}
        ours = kronfit(folder / case["data"], neighbours=edges, **options)
        ratios.append(theirs["seconds"] / ours["seconds"])
        usual = default(folder / case["data"], neighbours=edges, **options)
        shape = f"{case['n_sites']} x {case['n_times']}"
        yield (
            name,
            shape,
            ours["solver"],
            ours["seconds"],
            theirs["seconds"],
            ratios[-1],
            "8",
            f"{usual['seconds']:.3g} ({usual['method']})",
        )
    yield "geometric mean", "", "", "", "", statistics.geometric_mean(ratios), "50", ""


def families(sites=100, times=50):
    import numpy as np
    import pandas as pd

    from kronfit.spacetime.families import get_family

    train = simulated("poisson", sites, times)[0]
    table, base = pd.read_csv(train), kronfit(train)["seconds"]
    for name in FAMILIES:
        family, table["trials"] = get_family(name), 10
        dispersion = 10.0 if "beta" in name else 3.0 if "nbinom2" in name else 0.5
        values = {"dispersion": dispersion, "power": 1.5, "df": 5.0, "zero": 0.2}
        trials = table["trials"].to_numpy(float) if family.uses_trials else None
        eta = table["eta_true"].to_numpy()
        table["response"] = family.sample(eta, values, trials, np.random.default_rng(0))
        table.to_parquet(path := f"{train}.{name}.parquet")
        options = {"family": name, "trials": "trials" if family.uses_trials else None}
        seconds, ep = (default(path, method=m, **options)["seconds"] for m in ("laplace", "ep"))
        yield name, seconds, seconds / base, "3", ep / seconds, "3"


def held_out():
    for sites, times in ((50, 20), (100, 50)):
        train, test = simulated("poisson", sites, times)
        files = "--data", train, "--test", test
        others = peer("tmb", *files), peer("gpboost_fit.py", *files, "--inversion", "cholesky")
        results = kronfit(train, test=test), *others
        yield (
            f"{sites} x {times}",
            *(f"{r['heldout_rmse']:.5f}" for r in results),
            others[1]["seconds"] / results[0]["seconds"],
        )


def main():
    speed = "kronfit (s)", "first call (s)", "TMB (s)", "ratio", "target"
    others = "ratio by default", "peak MB, kronfit / TMB", "log-likelihood difference"
    print_table(("Poisson", *speed, *others), sizes())
    print_table(
        ("data", "sites x times", "solver", speed[0], *speed[2:], "by default (s)"), real_data()
    )
    print_table(
        (
            "family, 100 x 50",
            "seconds",
            "times Poisson",
            "target",
            "EP, in times Laplace",
            "target",
        ),
        families(),
    )
    print_table(
        ("held-out RMSE of eta", "kronfit", "TMB", "GPBoost", "GPBoost's time, in kronfit's"),
        held_out(),
    )
    fit = kronfit(simulated("poisson", 200, 100)[0], predict=20_000)
    times = fit["predict_seconds"], fit["seconds"]
    print_table(
        ("200 x 100", "predicting (s)", "fitting (s)"),
        [("20,000 new sites, with standard errors", *times)],
    )


if __name__ == "__main__":
    main()
