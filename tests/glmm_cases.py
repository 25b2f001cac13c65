"""Small awkward data sets, and the Laplace approximation in plain dense algebra."""

import json

import numpy as np
import pandas as pd

import kronfit as kf
from kronfit.spacetime.estimation.model import Options, build_model
from kronfit.spacetime.estimation.optimum import Optimum
from kronfit.spacetime.families import get_family
from kronfit.spacetime.fields.knots import shares_of
from kronfit.spacetime.formula.build import build_design
from kronfit.spacetime.results.fit import Fit

# Two components, and the island 6.
EDGES = pd.DataFrame([(0, 1), (1, 2), (0, 2), (2, 3), (4, 5), (6, 6)], columns=["a", "b"])
OWN = pd.DataFrame(0.5 ** np.abs(np.subtract.outer(range(7), range(7))))


class Hats(kf.kernels.Exponential):
    """A broken line: a prior on five nodes, and a map with signed weights."""

    name, stationary, nodes = "hats", False, np.linspace(-3, 13, 5)[:, None]

    def loadings(self, points):
        return np.maximum(1 - np.abs(points - self.nodes.T) / 4, 0) * [1, -1, 2, 1, 0.5]

    def practical_range(self, values):
        return None


OBJECTS = {"neighbours": EDGES, "own": OWN, "hats": Hats}


def table(family="poisson", complete=False, seed=0, sites=7, times=(1, 2, 3, 6, 10), link=None):
    """Shuffled rows. Unless complete, some cells are missing and others repeated."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(size=(sites, 2))
    data = pd.MultiIndex.from_product(
        [range(sites), times, ["a", "b", "c"]], names=["site", "time", "kind"]
    ).to_frame(index=False)
    data = data.sample(frac=1 if complete else 0.8, replace=not complete, random_state=seed)
    data = data.reset_index(drop=True)
    n = len(data)
    data["x"], data["y"] = xy[data.site].T
    data["z"], data["g"], data["n"] = rng.normal(size=n), rng.integers(4, size=n), 6
    data["w"] = rng.uniform(0.5, 2, n)
    cell = rng.normal(size=(sites, len(times)))[data.site, np.searchsorted(times, data.time)]
    eta = 0.5 + 0.3 * data.z.to_numpy() + 0.6 * cell
    chosen = get_family(family, link)
    values = {"dispersion": 3.0 if "binom" in family or family == "beta" else 0.4}
    values |= {"power": 1.4, "df": 3.0, "zero": 0.2}
    data["r"] = chosen.sample(eta, values, np.full(n, 6.0) if chosen.uses_trials else None, rng)
    return data


def new_rows(data, labels_known):
    """Fitted cells, a skipped time, times before and after, and new sites where those can be."""
    new = data.sample(12, random_state=1).reset_index(drop=True)
    new.loc[2:8, "time"] = [4, 5, 8, 12, 13, -3, 0]
    new.loc[7:, ["x", "y"]] += [0.07, -0.04]
    new.loc[11, "x"] = 4.0
    if not labels_known:
        new.loc[7:, ["site", "g"]] = 99
    return new


def model_of(formula, data, family="poisson", weights=None, **options):
    chosen = get_family(family)
    trials = "n" if chosen.uses_trials else None
    design, rows = build_design(formula, data, trials=trials, weights=weights, objects=OBJECTS)
    return build_model(design, rows, chosen, Options(**options))


def somewhere(model, seed=0):
    """An x away from the start, where no parameter has a special value."""
    x = model.working([p.start for p in model.parameters])
    return x + np.random.default_rng(seed).uniform(-0.3, 0.3, len(x))


def fit_at(model, x, spread=None):
    spread = np.zeros((len(x), 0)) if spread is None else spread
    unknown = np.zeros(len(x), bool)
    return Fit(model, Optimum(x, 0.0, 0.0, 0.0, spread, unknown, 0.0, None, []))


def prior_covariance(model, theta, a, b):
    """The prior covariance between two sets of coded rows, entry by entry."""
    total = np.zeros((len(a.offset), len(b.offset)))
    for grid, left, right in zip(model.grids, a.terms, b.terms, strict=True):
        part = np.full_like(total, theta[grid.slot])
        for d in grid.dimensions:
            if d.source is None:
                continue
            kernel, values = d.factor.kernel, {k: theta[slot] for k, slot in d.slots.items()}
            p, q = (t.points[d.source][t.index[d.source]] for t in (left, right))

            def matrix(p, q, kernel=kernel, values=values):
                return kernel.evaluate(kernel.geometry(p, q), values)

            if d.loadings is None:
                part *= matrix(p, q)
            elif kernel.nodes is not None:
                on_nodes = matrix(kernel.nodes, kernel.nodes)
                part *= kernel.loadings(p) @ on_nodes @ kernel.loadings(q).T
            else:
                knots = d.factor.points
                on_knots = _shares(knots, p) @ matrix(knots, knots) @ _shares(knots, q).T
                if a is b:
                    np.fill_diagonal(on_knots, 1.0)
                part *= on_knots
        if left.multiplier is not None:
            part *= np.outer(left.multiplier, right.multiplier)
        total += part
    return total


def _shares(knots, points):
    index, shares, _ = shares_of(knots, points)
    dense = np.zeros((len(points), len(knots)))
    np.put_along_axis(dense, index, shares, axis=1)
    return dense


class Oracle:
    """`flat` is the prior variance of the coefficients; a huge one stands in for REML."""

    def __init__(self, model, x, flat=0.0):
        self.model, self.theta, self.beta = (
            model,
            model.parameters.natural(x),
            model.coefficients.beta(x),
        )
        family, rows, values = model.family, model.rows, model.parameters.family_values(self.theta)
        K = prior_covariance(model, self.theta, rows, rows) + flat * rows.X @ rows.X.T
        fixed, a, eye = rows.X @ self.beta + rows.offset, np.zeros(model.n), np.eye(model.n)
        for step in range(400):
            eta = fixed + K @ a
            score, self.W, _ = (
                model.weights * s for s in family.slopes(model.response, eta, values)
            )
            steer = np.maximum(
                self.W, model.weights * family.information(model.response, eta, values)
            )
            change = np.linalg.solve(eye + steer[:, None] * K, score - a)
            a += change * (0.5 if step < 4 else 1.0)
            if np.abs(change).max() < 1e-12:
                break
        self.a, self.G = a, np.linalg.solve(eye + self.W[:, None] * K, np.diag(self.W))
        density = model.weights @ family.log_density(model.response, fixed + K @ a, values)
        self.value = density - a @ K @ a / 2 - np.linalg.slogdet(eye + K * self.W)[1] / 2

    def posterior(self, new):
        """The mode and covariance of eta at coded rows, given all parameters."""
        cross = prior_covariance(self.model, self.theta, new, self.model.rows)
        prior = prior_covariance(self.model, self.theta, new, new)
        return new.X @ self.beta + new.offset + cross @ self.a, prior - cross @ self.G @ cross.T


def survey(family="poisson", sites=30, times=12, seed=0, missing=0.2, **params):
    """A larger seeded data set from the usual model, in the column r."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"site": np.tile(range(sites), times), "time": np.repeat(range(times), sites)}
    )
    data[["x", "y"]] = rng.uniform(size=(sites, 2))[data.site]
    data["z"] = rng.normal(size=len(data))
    truth = {"Intercept": 1.0, "z": 0.5, "variance": 1.0, "range": 0.25, "rho": 0.7} | params
    data["r"] = kf.simulate(USUAL, data, family, params=truth, rng=rng)[0]
    return data.sample(frac=1 - missing, random_state=seed).reset_index(drop=True)


USUAL = "r ~ z + exponential(x, y):ar1(time)"


def reference_case(shared, name):
    cases, folder = (
        json.loads((shared / "reference/glmm.json").read_text()),
        shared / "data/spacetime",
    )
    case = cases[name]
    data = pd.read_csv(folder / case["data"])
    edges = pd.read_csv(folder / case["neighbours"]) if case["neighbours"] else None
    options = {"family": case["family"], "trials": case["trials"], "neighbours": edges}
    return case, data.query(case["rows"]) if case["rows"] else data, options, list(cases)
