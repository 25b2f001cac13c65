"""Plain, dense versions of what the hypothesis tests compute."""

from functools import reduce

import numpy as np
from scipy import optimize


def ar1(rho, times):
    times = np.arange(times) if np.isscalar(times) else np.asarray(times)
    return rho ** np.abs(np.subtract.outer(times, times))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def coloured(Y, *roots):
    for axis, root in enumerate(roots, start=1):
        Y = np.moveaxis(np.tensordot(root, Y, (1, axis)), 0, axis)
    return Y


def closest(kind, scatter, times=None):
    size = len(scatter)
    if kind == "unstructured":
        return scatter
    if kind == "diagonal":
        return np.diag(np.diag(scatter))

    def scaled(rho):
        shape = ar1(rho, size if times is None else times)
        if kind == "cs":
            shape = rho + (1 - rho) * np.eye(size)
        return shape * np.trace(np.linalg.solve(shape, scatter)) / size

    if kind == "identity":
        return scaled(0.0)
    low = -1 / (size - 1) if kind == "cs" else -1
    best = optimize.minimize_scalar(
        lambda rho: np.linalg.slogdet(scaled(rho))[1], bounds=(low, 1), options={"xatol": 1e-10}
    )
    return scaled(best.x)


def covariance(Y, kinds, times=None, sweeps=3000):
    """The fitted covariance of zero-mean samples, by textbook flip-flop."""
    factors, last = [np.eye(size) for size in Y.shape[1:]], np.inf
    for _ in range(sweeps):
        for axis, kind in enumerate(kinds):
            others = [np.linalg.inv(f) for k, f in enumerate(factors) if k != axis]
            weight = reduce(np.kron, others)
            flat = np.moveaxis(Y, axis + 1, 1).reshape(len(Y), Y.shape[axis + 1], -1)
            scatter = (flat @ weight @ flat.mT).mean(axis=0) / len(weight)
            factors[axis] = closest(kind, scatter, times)
        level = sum(np.linalg.slogdet(f)[1] / len(f) for f in factors)
        if last - level < 1e-14:
            break
        last = level
    return reduce(np.kron, factors)


def ratio(Y, axis, null, alternative="unstructured", times=None):
    """Twice the log-likelihood ratio, for zero-mean samples. `axis` counts as in Y."""
    kinds = [
        [k if a == axis else "unstructured" for a in range(1, Y.ndim)] for k in (null, alternative)
    ]
    narrow, wide = (np.linalg.slogdet(covariance(Y, kind, times))[1] for kind in kinds)
    return len(Y) * (narrow - wide)


def core(Y):
    rows = Y.reshape(len(Y), -1)
    product = np.linalg.solve(
        covariance(Y, ["unstructured"] * (Y.ndim - 1)), rows.T @ rows / len(Y)
    )
    return np.trace(product @ product) / len(product) - 1
