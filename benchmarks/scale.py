"""Large GLMMs. One unit is TMB's time for Poisson data at 200 x 100, measured in the same run."""

import numpy as np
import pandas as pd
from harness import SCRATCH, SHARED, kronfit, peer, print_table, simulated, tmb_poisson
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist

import kronfit as kf

TRUTH = {"Intercept": 0.5, "x1": 0.5, "variance": 1.0, "range": 0.2, "rho": 0.7, "mix": 0.8}
LEROUX = "response ~ x1 + leroux(site):ar1(time)"
TYPE_IV = "response ~ x1 + bym2(site) + rw1(time) + icar(site):rw1(time)"
DISPERSION = {"gaussian": 0.25}


def field(covariance, times, rng):
    w = rng.standard_normal((times, len(covariance))) @ np.linalg.cholesky(covariance).T
    for t in range(1, times):
        w[t] = TRUTH["rho"] * w[t - 1] + (1 - TRUTH["rho"] ** 2) ** 0.5 * w[t]
    return w


def write(name, family, xy, site, time, w, rng):
    x1 = rng.standard_normal(len(w))
    eta = TRUTH["Intercept"] + TRUTH["x1"] * x1 + w
    if family == "gaussian":
        response = eta + DISPERSION[family] ** 0.5 * rng.standard_normal(len(w))
    else:
        response = rng.poisson(np.exp(eta))
    table = pd.DataFrame({"site": site, "x": xy[site, 0], "y": xy[site, 1], "time": time})
    table, path = table.assign(x1=x1, response=response), SCRATCH / name
    table.to_csv(path, index=False) if name.endswith(".csv") else table.to_parquet(path)
    return path


def stations(family, sites, times, missing):
    rng = np.random.default_rng(sites + times)
    xy = rng.uniform(size=(sites, 2))
    w = field(np.exp(-cdist(xy, xy) / TRUTH["range"]), times, rng)
    time, site = np.nonzero(rng.uniform(size=w.shape) >= missing)
    return write(f"stations-{sites}-{times}.parquet", family, xy, site, time, w[time, site], rng)


def areas(columns=62, rows=50, times=20, interaction=False):
    """A jittered lattice, with about six neighbours an area, as counties have.

    The field is `LEROUX`'s or, with `interaction`, that of `TYPE_IV`.
    """
    rng = np.random.default_rng(1)
    xy = np.indices((columns, rows)).reshape(2, -1).T + rng.uniform(
        -0.35, 0.35, (columns * rows, 2)
    )
    corners = Delaunay(xy).simplices
    edges = np.unique(np.sort(np.r_[corners[:, :2], corners[:, 1:], corners[:, ::2]]), axis=0)
    edges = edges[np.linalg.norm(xy[edges[:, 0]] - xy[edges[:, 1]], axis=1) < 2]
    pd.DataFrame(edges, columns=["a", "b"]).to_csv(SCRATCH / "edges.csv", index=False)
    precision = np.zeros((len(xy), len(xy)))
    precision[edges[:, 0], edges[:, 1]] = precision[edges[:, 1], edges[:, 0]] = -TRUTH["mix"]
    np.fill_diagonal(precision, 1 - TRUTH["mix"] - precision.sum(axis=1))
    w = field(np.linalg.inv(precision), times, rng)
    if interaction:
        site, time = np.indices(w.shape).reshape(2, -1)[::-1]
        truth = {
            "Intercept": 0,
            "dispersion": 1e-12,
            "mix": TRUTH["mix"],
            "bym2(site).variance": 0.3,
        }
        truth |= {"rw1(time).variance": 0.02, "icar(site):rw1(time).variance": 0.03}
        rows = pd.DataFrame({"site": site, "time": time})
        w = kf.simulate(TYPE_IV.replace("x1", "1"), rows, params=truth, neighbours=edges).reshape(
            w.shape
        )
    time, site = np.indices(w.shape).reshape(2, -1)
    return write("areas.csv", "poisson", xy, site, time, w.ravel(), rng), SCRATCH / "edges.csv"


def worst_error(result, family, others=None):
    """The largest distance of an estimate from the truth, or from `others`, in standard errors."""
    truth = others or TRUTH | {"dispersion": DISPERSION.get(family)}
    return max(abs(value - truth[name]) / se for name, (value, se) in result["estimates"].items())


def large():
    unit = tmb_poisson(200, 100)["seconds"]

    def row(case, family, path, seconds, gigabytes, **options):
        fit = kronfit(path, family=family, repeats=1, **options)
        error = worst_error(fit, family) if options.get("formula", LEROUX) == LEROUX else ""
        memory = fit["peak_rss_mb"] / 1024
        return (
            case,
            fit["solver"],
            fit["seconds"],
            seconds,
            fit["seconds"] / unit,
            memory,
            gigabytes,
            error,
        )

    yield row(
        "Poisson, 2000 x 500, 20% missing",
        "poisson",
        stations("poisson", 2000, 500, 0.2),
        3 * unit,
        4,
    )
    yield row("Gaussian, 4000 x 2000", "gaussian", stations("gaussian", 4000, 2000, 0), 3 * unit, 6)
    data, edges = areas()
    eighth = peer("tmb", "--data", data, "--adjacency", edges)["seconds"] / 8
    leroux = row(
        "Poisson, Leroux, 3100 x 20",
        "poisson",
        data,
        eighth,
        2,
        formula=LEROUX,
        neighbours=str(edges),
    )
    yield leroux
    data, edges = areas(interaction=True)
    yield row(
        "Poisson, BYM2 and type IV, 3100 x 20",
        "poisson",
        data,
        2 * leroux[2],
        2,
        formula=TYPE_IV,
        neighbours=str(edges),
    )
    cod = "density ~ depth_scaled + I(depth_scaled^2) + exponential(x, y):ar1(time)"
    yield row(
        "Tweedie, all of pcod",
        "tweedie",
        SHARED / "data/spacetime/pcod.csv",
        0.06 * unit,
        1,
        formula=cod,
    )


def agreement():
    for family, sites, times in (
        ("poisson", 100, 50),
        ("poisson", 200, 100),
        ("nbinom2", 60, 30),
        ("gaussian", 150, 40),
    ):
        train = simulated(family, sites, times)[0]
        exact, rough = (
            kronfit(train, family=family, repeats=1, solver=s) for s in ("markov", "iterative")
        )
        values = {name: value for name, (value, _) in exact["estimates"].items()}
        yield f"{family}, {sites} x {times}", worst_error(rough, family, values), "0.25"


def growth():
    for family, solver, sites, times, missing in (
        ("poisson", "markov", 100, 100, 0.2),
        ("gaussian", "spectral", 300, 500, 0),
        ("poisson", "iterative", 500, 100, 0.2),
    ):
        short, long = (
            kronfit(stations(family, sites, n, missing), family=family, repeats=1, solver=solver)
            for n in (times, 10 * times)
        )
        ratios = (long[key] / short[key] for key in ("seconds", "peak_rss_mb"))
        yield f"{solver}, {sites} x {times}", *ratios, "12"


def main():
    sizes = "seconds", "target (s)", "units", "peak GB", "target (GB)"
    print_table(("case", "solver", *sizes, "worst error (standard errors)"), large())
    print_table(
        ("iterative against exact", "largest difference (standard errors)", "target"), agreement()
    )
    print_table(("ten times as many times", "time ratio", "memory ratio", "target"), growth())


if __name__ == "__main__":
    main()
