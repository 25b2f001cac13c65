"""Wald tests of coefficients, of whole fixed terms, and of smooths."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr

from kronfit.errors import InputError
from kronfit.linalg.blas import eigh, matmul, threads_for
from kronfit.spacetime.posterior.smooths import columns_of
from kronfit.spacetime.results.estimates import Estimates, interval_table


def coefficient_table(fit: Estimates, level: float, ratios: bool) -> pd.DataFrame:
    estimate, se = (fit.coef[name].to_numpy() for name in ("estimate", "se"))
    table = interval_table(estimate, se, level, fit.coef.index)
    if ratios:
        if fit.family.link not in ("log", "logit"):
            raise InputError(f"Ratios need the log or the logit link, not {fit.family.link}.")
        with np.errstate(over="ignore"):
            table = table.apply(np.exp).assign(se=np.exp(estimate) * se)
    return table.assign(z=estimate / se, pvalue=2 * ndtr(-np.abs(estimate / se)))


def anova_table(fit: Estimates) -> pd.DataFrame:
    rows = {name: (df, np.nan, chisq) for name, df, chisq in _fixed_terms(fit)}
    for k, term in enumerate(fit.design.terms):
        if term.smooth:
            rows[term.label] = smooth_test(fit, k)
    table = pd.DataFrame.from_dict(rows, "index", float, ["df", "edf", "chisq"]).rename_axis("term")
    table["pvalue"] = chdtrc(table["df"], table["chisq"])
    table = table.astype({"df": int})
    return table if table["edf"].notna().any() else table.drop(columns="edf")


def _fixed_terms(fit: Estimates) -> Iterator[tuple[str, int, float]]:
    """A term's statistic is that of itself with the terms that contain it, less theirs (Fox 2016,
    section 15.3), so that no choice of baseline matters."""
    design, root, X = fit.design, fit.coefficient_root, fit.rows.X
    terms, usable = design.parsed.fixed, np.isfinite(fit.coef["se"].to_numpy())

    def tested(numbers: list[int]) -> tuple[int, float]:
        every = np.flatnonzero(np.isin(design.owners, numbers))
        own = every[usable[every]]
        contrasts = np.eye(len(own))
        first = np.flatnonzero(np.equal(design.owners, min(numbers, default=-1)))
        if not design.intercept and len(first) > 1 and (X[:, first].sum(axis=1) == 1).all():
            levels = np.flatnonzero(np.isin(own, first))  # they hold the intercept, so are compared
            contrasts[levels, levels[:1]] -= 1
            contrasts = np.delete(contrasts, levels[:1], axis=0)
        half = contrasts @ root[own]
        size = np.linalg.norm(half, axis=1)
        z = np.linalg.lstsq(half / size[:, None], contrasts @ fit.beta[own] / size)[0]
        return len(half), float(z @ z)

    for number, term in enumerate(terms, 1):
        higher = [k for k, other in enumerate(terms, 1) if set(other) > set(term)]
        (df, chisq), (less_df, less) = tested([number, *higher]), tested(higher)
        name = ":".join(node.text for node in term.values())
        yield name, df - less_df, max(chisq - less, 0.0) if df > less_df else np.nan


class SmoothTest(NamedTuple):
    df: int
    edf: float
    chisq: float


def smooth_test(fit: Estimates, k: int) -> SmoothTest:
    """The curve at the fitted rows against its posterior covariance, reduced to the rank that its
    effective degrees of freedom suggest (Wood 2013). That rank is rounded up."""
    model, latent = fit.model, fit.latent
    owners, names = fit.design.unpenalised, np.array(fit.design.columns)
    estimated, posterior = model.coefficients.estimated, latent.posterior
    own = [j for j, name in enumerate(names[estimated]) if owners.get(name) == k]
    Z = columns_of(model, k, fit.theta)
    X = fit.rows.X[:, estimated].T
    scale = np.linalg.norm(X, axis=1)
    with threads_for(model.solver.order):
        columns, p = np.vstack([X / scale[:, None], Z]), len(X)
        weighted = columns * posterior.weights
        G = matmul(weighted - posterior.solve(weighted) * posterior.weights, columns.T)
        # Z's coefficients are standard normal, and G already integrates them out.
        fixed = np.linalg.inv(G[:p, :p])
        across = -fixed @ G[:p, p:]
        shrunk = G[p:, p:] + G[p:, :p] @ across
        covariance = np.block(
            [[fixed[np.ix_(own, own)], across[own]], [across[own].T, np.eye(len(Z)) - shrunk]]
        )
        estimate = np.r_[(fit.beta[estimated] * scale)[own], matmul(Z, latent.a[:, None])[:, 0]]
        triangle: Any = np.linalg.qr(columns[[*own, *range(p, len(columns))]].T, "r")
        variances, directions = eigh(triangle @ covariance @ triangle.T)
    edf = len(own) + np.trace(shrunk)
    wider = edf + np.trace(shrunk) - np.sum(shrunk * shrunk.T)
    df = int(np.clip(np.ceil(wider - 0.05), 1, len(variances)))
    z = (directions.T @ triangle @ estimate)[-df:]
    return SmoothTest(df, float(edf), float(z @ (z / np.maximum(variances[-df:], 1e-300))))
