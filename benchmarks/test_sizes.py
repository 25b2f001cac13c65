"""The size and power of each hypothesis test at the 5% level, on seeded data.

    python benchmarks/test_sizes.py [--datasets 1000] [--workers 2] [--only TEXT]

Every data set goes through the public function, with simulations of its own. It exits with 1 if a
size is outside its bounds. About ten minutes on one core.
"""

import argparse
import math
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

import kronfit as kf
from kronfit.matrix.hypothesis import projection
from kronfit.matrix.hypothesis.data import read_data
from kronfit.parallel import seeded_map
from kronfit.results import monte_carlo_pvalue

LEVEL = 0.05
SIMULATIONS = 99


def ar1(rho, size):
    return rho ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def even(rho, size):
    return rho + (1 - rho) * np.eye(size)


def unequal(size):
    return np.diag(np.linspace(1, 4, size))


def product(rho, shape):
    return reduce(np.kron, [ar1(rho, size) for size in shape])


@dataclass(frozen=True)
class Case:
    """`kind` sets the bounds: "exact", "bonferroni", "bootstrap", or "shown" for none."""

    name: str
    kind: str
    n: int
    shape: tuple[int, ...]
    test: Callable
    null: np.ndarray
    truth: np.ndarray
    against: str


def pvalue(function, Y, rng, **options):
    return function(Y, simulations=SIMULATIONS, rng=rng, **options).pvalue


def unguarded_projection(components, Y, rng):
    """The bootstrap at sample sizes that the public function refuses."""
    data = read_data(Y, "free")
    law = projection.bootstrap(data.residuals, data.basis, components, SIMULATIONS, rng, 1)
    return monte_carlo_pvalue(projection.observe(data.residuals, components), law)[0]


def factor(null, kind, n, shape, note="", rho=0.5, **options):
    size, others = shape[-1], product(0.8, shape[:-1])
    factors = {
        "identity": np.eye(size),
        "diagonal": unequal(size),
        "cs": even(0.4, size),
        "ar1": ar1(0.6, size),
    }
    truth, against = (even(rho, size), "cs") if null == "ar1" else (ar1(rho, size), "AR(1)")
    test = partial(pvalue, kf.test_factor, axis=len(shape), null=null, **options)
    covariances = np.kron(others, factors[null]), np.kron(others, truth)
    return Case(f"factor: {null}{note}", kind, n, shape, test, *covariances, f"{against} {rho}")


def square(diagonal, size):
    shape, note = (size, size), ", no diagonal" * (diagonal == "undefined")
    test = partial(pvalue, kf.test_square, diagonal=diagonal)
    covariances = np.kron(unequal(size), unequal(size)), product(0.6, shape)
    return Case(f"square{note}", "exact", 1, shape, test, *covariances, "AR(1) 0.6, both axes")


def separability(name, kind, n, shape, rho=0.7, test=None, against="noise", **options):
    test = test or partial(pvalue, kf.test_separability, **options)
    if against == "noise":
        truth = product(0.9, shape) + np.eye(math.prod(shape))
    else:
        truth = product(0.5, shape) + product(-0.5, shape)
    name = f"separability: {name}" + (f", rho {rho}" if rho != 0.7 else "")
    return Case(name, kind, n, shape, test, product(rho, shape), truth, against)


def cases():
    small, default = (6, 5), partial(unguarded_projection, (2, 2))
    single = partial(unguarded_projection, (1, 1))
    return [
        factor("identity", "exact", 5, small),
        factor("diagonal", "exact", 5, small),
        factor("cs", "exact", 10, small),
        factor("identity", "exact", 5, small, " against AR(1)", alternative="ar1"),
        factor("diagonal", "exact", 3, (4, 3, 3)),
        factor("identity", "exact", 3, (4, 11), ", column subsets", 0.7),
        factor("diagonal", "exact", 3, (4, 11), ", column subsets", 0.7),
        factor("diagonal", "bonferroni", 3, (20, 5), ", row subsets", 0.7),
        factor("identity", "shown", 5, small, ", chi-square", method="chi2"),
        factor("ar1", "bootstrap", 3, (4, 4)),
        factor("ar1", "bootstrap", 20, small),
        factor("cs", "bootstrap", 3, (4, 11), ", column subsets", 0.7),
        square("auto", 10),
        square("undefined", 10),
        separability("likelihood ratio", "exact", 16, (4, 3)),
        separability("likelihood ratio, chi-square", "shown", 16, (4, 3), method="lrt-chi2"),
        separability("core", "exact", 10, small),
        separability("core", "exact", 24, small),
        separability("core", "exact", 5, (4, 3, 3)),
        separability("core, subsets", "bonferroni", 3, (4, 11)),
        separability("core", "exact", 50, small, against="opposite", method="core"),
        separability("projection, refused", "shown", 5, small, 0.0, default),
        separability("projection, refused", "shown", 10, small, 0.7, default),
        separability("projection, refused", "shown", 15, small, 0.7, default),
        separability("projection", "bootstrap", 25, small, 0.0),
        separability("projection", "bootstrap", 25, small),
        separability("projection", "bootstrap", 25, (16, 12), 0.95),
        separability("projection", "bootstrap", 25, (10, 2)),
        separability("projection", "bootstrap", 25, (4, 3, 3)),
        separability("projection", "bootstrap", 50, small, against="opposite"),
        separability("one projection, refused", "shown", 25, small, 0.95, single),
        separability("one projection", "bootstrap", 200, (2, 2)),
        separability("one projection", "bootstrap", 200, (4, 3), 0.95, components=1),
    ]


def rejects(case, root, heavy, _, rng):
    Y = rng.standard_normal((case.n, len(root))) @ root.T
    if heavy:
        Y /= np.sqrt(rng.chisquare(6, (case.n, 1)) / 6)
    return case.test(Y.reshape(case.n, *case.shape), rng) <= LEVEL


def rate(case, covariance, heavy, count, workers):
    seed = zlib.crc32(repr((case.name, case.n, case.shape, heavy)).encode())
    study = partial(rejects, case, np.linalg.cholesky(covariance), heavy)
    return float(np.mean(seeded_map(study, range(count), rng=seed, workers=workers)))


def main(datasets=1000, workers=1, only=""):
    """Print the table, and return whether every size is within its bounds."""
    slack = 0.02 * math.sqrt(1000 / datasets)
    few, passed = datasets // 4, True
    print("| Test | n | Shape | Size, normal | Size, t(6) | Power | Against | Bounds |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for case in (case for case in cases() if only in case.name):
        bootstrap = case.kind == "bootstrap" or "refused" in case.name
        normal = rate(case, case.null, False, datasets, workers)
        heavy = rate(case, case.null, True, datasets if bootstrap else few, workers)
        power = rate(case, case.truth, False, few, workers)
        low, high = (LEVEL - slack if case.kind == "exact" else 0), LEVEL + slack
        bounds = ""
        if case.kind != "shown":
            ok = low <= normal <= high and (heavy <= high or not bootstrap)
            bounds = f"{100 * low:.0f}-{high:.0%}" + ", both" * bootstrap + ", MISSED" * (not ok)
            passed &= ok
        shape = " x ".join(map(str, case.shape))
        # One matrix has one scale, so its t(6) form is normal.
        figures = [f"{normal:.1%}", f"{heavy:.1%}" * (case.n > 1), f"{power:.0%}"]
        print("|", " | ".join([case.name, str(case.n), shape, *figures, case.against, bounds]), "|")
        sys.stdout.flush()
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--only", default="", help="run the tests whose name has this text")
    sys.exit(not main(**vars(parser.parse_args())))
