"""How often the 95% intervals of `kf.mle` hold, on simulated and on real samples.

python benchmarks/mle_coverage.py [--datasets 400]
"""

import argparse
from functools import partial

import numpy as np
from harness import SHARED, print_table

import kronfit as kf

# n, the shape, the law, and the share of entries that is missing.
CASES = [
    (30, (4, 60), "normal", 0),
    (12, (4, 30), "normal", 0),
    (6, (10, 30), "normal", 0),
    (40, (6, 5), "normal", 0),
    (40, (6, 5), "t(5)", 0),
    (30, (4, 60), "t(5)", 0),
    (40, (6, 12), "rows vary", 0),
    (40, (6, 5), "t(5)", 0.1),
]


def ar1(rho, size):
    return rho ** np.abs(np.subtract.outer(range(size), range(size)))


def draw(rng, n, shape, law, gaps):
    """Each law has the covariance kron(AR(1) 0.6, AR(1) 0.8)."""
    Z = rng.standard_normal((n, *shape))
    if law == "t(5)":
        Z /= np.sqrt(rng.chisquare(5, (n, 1, 1)) / 3)
    if law == "rows vary":  # each sample has a row covariance of its own
        Z = rng.standard_normal((n, shape[0], shape[0])) @ Z / shape[0] ** 0.5
    A, B = (np.linalg.cholesky(ar1(rho, m)) for rho, m in zip((0.6, 0.8), shape, strict=True))
    return np.where(rng.random(Z.shape) < gaps, np.nan, A @ Z @ B.T)


def covered(fit):
    def share(table, truth):
        return ((table.lower <= truth) & (truth <= table.upper)).mean()

    rows, columns = fit.correlations(1), fit.correlations(2)
    precision = np.linalg.inv(ar1(0.8, fit.shape[1]))
    partial = -precision / np.sqrt(np.outer(*[precision.diagonal()] * 2))
    return [
        share(rows, 0.6 ** (rows.second - rows["first"])),
        share(columns, 0.8 ** (columns.second - columns["first"])),
        share(fit.correlations(2, partial=True), partial[columns["first"], columns.second]),
        share(fit.params[1:], 1),
        share(fit.params[:1], 1),
        (np.abs(fit.mean) <= 1.96 * fit.mean_se).mean(),
    ]


def simulated(datasets):
    for n, shape, law, gaps in CASES:
        rng = np.random.default_rng(0)
        fits = [kf.mle(draw(rng, n, shape, law, gaps)) for _ in range(datasets)]
        rates = [f"{rate:.0%}" for rate in np.mean(list(map(covered, fits)), axis=0)]
        name = law + f", {gaps:.0%} missing" * bool(gaps)
        yield n, "{} x {}".format(*shape), name, fits[0].errors, *rates


def disagreement(name, errors, splits=20):
    """The share of row correlations on which two random halves differ by 1.96 standard errors."""
    Y, rng, rates = np.load(SHARED / f"data/matrix/{name}.npy"), np.random.default_rng(0), []
    fit = partial(kf.mle, errors=errors)
    for _ in range(splits):
        a, b = (fit(Y[half]).correlations(1) for half in np.array_split(rng.permutation(len(Y)), 2))
        rates.append((abs(a.estimate - b.estimate) > 1.96 * np.hypot(a.se, b.se)).mean())
    return f"{np.mean(rates):.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=400)
    header = "n", "Shape", "Law", "Errors", "Row correlations", "Column correlations"
    header += "Column partial", "Relative variances", "Variance", "Mean"
    print_table(header, simulated(parser.parse_args().datasets))
    real = ("eeg_64x64", "famafrench", "vegf")
    rows = ((name, disagreement(name, "auto"), disagreement(name, "model")) for name in real)
    print_table(("Data", "Default", "Model-based"), rows)
