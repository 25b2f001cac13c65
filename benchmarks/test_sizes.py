"""The size and power of each hypothesis test at the 5% level, on seeded data.

    python benchmarks/test_sizes.py [--datasets 1000] [--workers 2] [--only TEXT]

An exact test's null law has no parameters, so one simulation of it serves all its data sets. Each
bootstrap has simulations of its own. It exits with 1 if a size is outside its bounds.
"""

import argparse
import math
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from scipy.special import chdtrc

import kronfit as kf
from kronfit.matrix.hypothesis import projection
from kronfit.matrix.hypothesis.factor import Ratio
from kronfit.matrix.hypothesis.montecarlo import Simulation, compress
from kronfit.matrix.hypothesis.replicates import read_data
from kronfit.matrix.hypothesis.separability import exact_test
from kronfit.matrix.hypothesis.square import square_test
from kronfit.parallel import seeded_map
from kronfit.results import monte_carlo_pvalue

LEVEL = 0.05
SHARED_SIMULATIONS = 9999


def ar1(rho, size):
    return rho ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def even(rho, size):
    return rho + (1 - rho) * np.eye(size)


def unequal(size):
    return np.diag(np.linspace(1, 4, size))


def product(rho, shape):
    return reduce(np.kron, map(ar1, np.broadcast_to(rho, len(shape)), shape))


@dataclass(frozen=True)
class Case:
    """`kind` sets the bounds: "exact", "any tails", "bonferroni", "bootstrap", or "shown"."""

    name: str
    kind: str
    n: int
    shape: tuple[int, ...]
    test: Callable
    null: np.ndarray
    truth: np.ndarray
    against: str


class Exact:
    """The p-values of many data sets, from one simulated law or from chi-square."""

    def __init__(self, test, df=None):
        self.test, self.df, self.law = test, df, None

    def __call__(self, batch, seed, workers):
        if batch.shape[1] > 1:
            batch = read_data(batch.swapaxes(0, 1), "free").contrasts().swapaxes(0, 1)
        if self.test.dof > batch[0, 0].size:
            batch = np.stack([compress(samples) for samples in batch])
        values = self.test.of_groups(batch, 1e-4).max(axis=1)
        if self.df:
            return chdtrc(self.df, values)
        if self.law is None:
            self.law = self.test.null_law(Simulation(SHARED_SIMULATIONS, seed, workers))
        return [self.test.pvalue(value, self.law)[0] for value in values]


def one_by_one(pvalue, batch, seed, workers):
    return seeded_map(pvalue, batch, rng=seed, workers=workers)


def factor_bootstrap(null, Y, rng):
    return kf.test_factor(Y, Y.ndim - 1, null, simulations=39, rng=rng).pvalue


def projection_bootstrap(components, Y, rng):
    """As `kf.test_separability`, but also at the sample sizes that it refuses."""
    data, counts = read_data(Y, "free"), projection.checked_components(components, Y.shape[1:])
    law = projection.bootstrap(data.residuals, data.basis, counts, Simulation(99, rng))
    return monte_carlo_pvalue(projection.observe(data.residuals, counts), law)[0]


def public(function, gaps, Y, rng):
    return function(np.where(rng.random(Y.shape) < gaps, np.nan, Y), simulations=39, rng=rng).pvalue


def factor(null, kind, n, shape, note="", rho=0.5, alternative="unstructured"):
    size, others = shape[-1], product(0.8, shape[:-1])
    factors = {
        "identity": np.eye(size),
        "diagonal": unequal(size),
        "cs": even(0.4, size),
        "ar1": ar1(0.6, size),
    }
    truth, against = (even(rho, size), "cs") if null == "ar1" else (ar1(rho, size), "AR(1)")
    ratio = Ratio(shape, n, n - 1, len(shape) - 1, null, alternative, tuple(range(size)))
    test = Exact(ratio.test(), ratio.df if kind == "shown" else None)
    if not ratio.pivotal:
        test = partial(one_by_one, partial(factor_bootstrap, null))
    if "missing" in note:
        function = partial(kf.test_factor, axis=len(shape), null=null)
        test = partial(one_by_one, partial(public, function, 0.1))
    covariances = np.kron(others, factors[null]), np.kron(others, truth)
    return Case(f"factor: {null}{note}", kind, n, shape, test, *covariances, f"{against} {rho}")


def square(undefined, size):
    shape, test = (size, size), Exact(square_test(size, undefined))
    covariances = np.kron(unequal(size), unequal(size)), product(0.6, shape)
    name = "square" + ", no diagonal" * undefined
    return Case(name, "exact", 1, shape, test, *covariances, "AR(1) 0.6 on both")


def separability(name, kind, n, shape, rho=0.7, against="noise", df=None):
    method = name.split(",")[0]
    if method in ("lrt", "core"):
        test = Exact(exact_test(method, shape, n, n - 1), df)
    elif method == "default":
        test = partial(one_by_one, partial(public, kf.test_separability, 0.1 * ("missing" in name)))
    else:
        test = partial(one_by_one, partial(projection_bootstrap, 1 if "one" in method else None))
    if against == "noise":
        truth = product(0.9, shape) + np.eye(math.prod(shape))
    else:
        truth = product(0.5, shape) + product(-0.5, shape)
    name = f"separability: {name}" + (f", rho {rho}" if rho != 0.7 else "")
    return Case(name, kind, n, shape, test, product(rho, shape), truth, against)


def cases():
    small = (6, 5)
    return [
        factor("identity", "exact", 5, small),
        factor("diagonal", "exact", 5, small),
        factor("diagonal", "exact", 50, small, rho=0.15),
        factor("cs", "exact", 10, small),
        factor("identity", "exact", 5, small, " within ar1", alternative="ar1"),
        factor("diagonal", "exact", 3, (4, 3, 3)),
        factor("identity", "exact", 3, (4, 11), ", column subsets", 0.7),
        factor("diagonal", "exact", 3, (4, 11), ", column subsets", 0.7),
        factor("diagonal", "bonferroni", 3, (20, 5), ", row subsets", 0.7),
        factor("identity", "shown", 5, small, ", chi-square"),
        factor("diagonal", "exact", 20, small, ", 10% missing", 0.25),
        square(False, 10),
        square(True, 10),
        separability("default", "any tails", 10, small),
        separability("default", "any tails", 25, small),
        separability("default", "any tails", 60, (5, 4), 0),
        separability("default", "any tails", 25, (20, 3), (0, 0.7)),
        separability("default", "any tails", 25, (12, 10), 0.95),
        separability("default", "any tails", 25, (4, 3, 3)),
        separability("default", "any tails", 30, (2, 2)),
        separability("default", "any tails", 50, small, against="opposite"),
        separability("default, 10% missing", "any tails", 40, small),
        separability("lrt", "exact", 16, (4, 3)),
        separability("lrt, chi-square", "shown", 16, (4, 3), df=63),
        separability("core", "exact", 10, small),
        separability("core", "exact", 24, small),
        separability("core", "exact", 5, (4, 3, 3)),
        separability("core, subsets", "bonferroni", 3, (4, 11)),
        separability("core", "exact", 50, small, against="opposite"),
        separability("projection, refused", "shown", 10, small),
        separability("projection, refused", "shown", 15, small),
        separability("projection", "bootstrap", 25, small),
        separability("projection", "bootstrap", 25, (20, 3), (0, 0.7)),
        separability("projection", "bootstrap", 25, (12, 10), 0.95),
        separability("projection", "bootstrap", 25, (20, 2)),
        separability("projection", "bootstrap", 100, (10, 2), 0.9),
        separability("projection", "bootstrap", 25, (4, 3, 3)),
        separability("projection", "bootstrap", 50, small, against="opposite"),
        separability("one projection, refused", "shown", 25, small, 0.95),
        separability("one projection", "bootstrap", 200, (2, 2)),
        separability("one projection", "bootstrap", 200, (4, 3), 0.95),
        factor("ar1", "bootstrap", 3, (4, 4)),
        factor("ar1", "bootstrap", 20, small),
        factor("cs", "bootstrap", 3, (4, 11), ", column subsets", 0.7),
    ]


def rate(case, covariance, heavy, count, workers):
    rng = np.random.default_rng(zlib.crc32(repr((case.name, case.n, case.shape, heavy)).encode()))
    batch = rng.standard_normal((count, case.n, len(covariance))) @ np.linalg.cholesky(covariance).T
    if heavy:
        batch /= np.sqrt(rng.chisquare(6, (count, case.n, 1)) / 6)
    pvalues = case.test(batch.reshape(count, case.n, *case.shape), rng, workers)
    return float(np.mean(np.array(pvalues) <= LEVEL))


def main(datasets=1000, workers=1, only=""):
    """Print the table, and return whether every size is within its bounds."""
    slack = 0.02 * math.sqrt(1000 / datasets)
    passed = True
    print("| Test | n | Shape | Size, normal | Size, t(6) | Power | Against | Bounds |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for case in (case for case in cases() if only in case.name):
        both = case.kind in ("bootstrap", "any tails")
        normal = rate(case, case.null, False, datasets, workers)
        heavy = rate(case, case.null, True, datasets, workers)
        count = datasets if isinstance(case.test, Exact) else datasets // 4
        power = rate(case, case.truth, False, count, workers)
        low, high = (LEVEL - slack if case.kind in ("exact", "any tails") else 0), LEVEL + slack
        bounds = ""
        if case.kind != "shown":
            ok = low <= normal <= high and (low <= heavy <= high or not both)
            bounds = f"{100 * low:.0f}-{high:.0%}" + ", both" * both + ", MISSED" * (not ok)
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
