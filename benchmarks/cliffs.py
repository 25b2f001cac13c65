"""Models and tasks that could cost far more than their plain neighbours, and the gain from cores.

The data are simulated without kronfit, as for `against_tmb.py`. A time is the best of two.
"""

import subprocess
import sys
import time
import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
from coverage import field, grid
from harness import peak_megabytes, print_table
from threadpoolctl import threadpool_limits

import kronfit as kf

FIELD = "exponential(x, y):ar1(time)"
EFFECTS = f"{FIELD} + iid(site) + iid(time)"


@cache
def counts(sites, times, mean=0.5, missing=0.2, effects=0.0, rho=0.7):
    """`effects` is the standard deviation of those of the sites and of the times."""
    rng = np.random.default_rng([sites, times])
    data, distance, lag = grid(sites, times, rng)
    data = data.set_axis(["x", "y", "time"], axis=1).assign(site=np.tile(range(sites), times))
    data["z"] = rng.normal(size=len(data))
    eta = mean + 0.5 * data["z"] + field(distance, lag, rng, 1.0, 0.2, rho)
    eta += effects * (rng.normal(size=sites)[data["site"]] + rng.normal(size=times)[data["time"]])
    return data.assign(r=rng.poisson(np.exp(eta)))[rng.random(len(data)) >= missing]


def tows(rows, years=10):
    """Each at a site of its own."""
    return counts(rows, years, missing=0.0).query(f"site % {years} == time")


def best(job):
    times = []
    for _ in range(2):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return min(times)


def fitting(data, terms=FIELD, family="poisson", **options):
    return best(lambda: kf.glmm(f"r ~ z + {terms}", data, family, **options).params)


def pairs():
    """Each case's name, its time, that of its plain neighbour, and the target for their ratio."""
    for name, column, data in (("80", "time", counts(100, 80)), ("300", "site", counts(300, 30))):
        yield (
            f"`C({column})`, {name} levels",
            fitting(data, f"C({column}) + {FIELD}"),
            fitting(data),
            2.5,
        )
    for name, data in (("200 x 30", counts(200, 30)), ("1,500 tows", tows(1500))):
        for nu in (0.7, 1):
            matern = f"matern(x, y, nu={nu}):ar1(time)"
            yield f"`matern(nu={nu})`, {name}", fitting(data, matern), fitting(data), 1.3
    both = fitting(counts(500, 20, effects=0.5), EFFECTS)
    yield "site and time effects, 500 x 20", both, fitting(counts(500, 20)), 2
    data, walk = counts(100, 25), "exponential(x, y):rw1(time{})".format
    yield (
        "centred `rw1`, 100 x 25",
        fitting(data, walk("")),
        fitting(data, walk(", anchored=True")),
        "",
    )

    data = counts(400, 20, mean=2.0).assign(r=lambda d: d["r"] * (d["site"] % 3 == 0) * 1.0)
    hurdle = kf.glmm(("r ~ 1", f"r ~ z + {FIELD}"), data, "delta_gamma").parts.positive
    yield (
        "a hurdle's positive part, at a third of 400 sites",
        best(lambda: type(hurdle).of(hurdle.model)),
        fitting(data[data["r"] > 0], family="gamma"),
        1,
    )
    fit = kf.glmm(f"r ~ z + {FIELD}", counts(100, 50), "poisson")
    new = new_sites(20_000, 1).assign(time=np.arange(20_000) % 50)
    observed = best(lambda: fit.predict(new, interval="observation"))
    yield "intervals for 20,000 observations", observed, best(lambda: fit.predict(new)), 10

    for sites, times in ((60, 60), (300, 100)):
        usual, full = (
            fitting(counts(sites, times), solver="iterative"),
            counts(sites, times, 5.0, 0.0),
        )
        opened = np.random.default_rng(0).uniform(-0.25, 0.75, sites)[full["site"]] * times
        staggered = full[(full["time"] - opened).between(0, 0.6 * times)]
        name = f"iterative, {sites} x {times}"
        yield f"{name}: staggered, large counts", fitting(staggered, solver="iterative"), usual, 3
        confounded = counts(sites, times, effects=0.5), f"{FIELD} + iid(site)"
        yield f"{name}: and a site effect", fitting(*confounded, solver="iterative"), usual, 3


def new_sites(sites, times):
    places = pd.DataFrame(np.random.default_rng(0).random((sites, 3)), columns=["x", "y", "z"])
    return places.merge(pd.DataFrame({"time": range(times)}), how="cross")


def cores():
    for name, data, terms, *solver in (
        ("60 x 1,500", counts(60, 1500), FIELD),
        ("140 x 400", counts(140, 400), FIELD),
        ("250 x 100", counts(250, 100), FIELD),
        ("250 x 100, rho 0.95", counts(250, 100, rho=0.95), FIELD),
        ("350 x 40", counts(350, 40), FIELD),
        ("700 x 15", counts(700, 15), FIELD),
        ("250 x 30, and a site effect", counts(250, 30, effects=0.5), f"{FIELD} + iid(site)"),
        ("500 x 20, and site and time effects", counts(500, 20, effects=0.5), EFFECTS),
        ("150 x 40, two fields", counts(150, 40), f"{FIELD} + matern(x, y, nu=1):iid(time)"),
        ("2,000 tows", tows(2000), FIELD),
        ("300 x 100, iterative", counts(300, 100), FIELD, "iterative"),
    ):
        timed = partial(fitting, data, terms, solver=solver[0] if solver else "auto")
        with threadpool_limits(1):
            one = timed()
        yield name, one, (every := timed()), one / every, "1.5"


def draws():
    fit, began = kf.glmm(f"r ~ z + {FIELD}", counts(200, 10), "poisson"), time.perf_counter()
    fit.draws(new_sites(20_000, 10), 100)
    row = "20,000 new sites x 10 years", time.perf_counter() - began, peak_megabytes() / 1024, "2"
    print_table(("100 draws", "seconds", "peak GB", "target"), [row])


def main():
    rows = ((name, own, plain, own / plain, str(target)) for name, own, plain, target in pairs())
    print_table(("case", "seconds", "plain (s)", "ratio", "target"), rows)
    subprocess.run([sys.executable, __file__, "draws"], check=True)  # for its own peak of memory
    print_table(("Poisson", "one thread (s)", "default (s)", "gain", "target"), cores())


if __name__ == "__main__":
    warnings.simplefilter("ignore", kf.FitWarning)
    draws() if sys.argv[1:] == ["draws"] else main()
