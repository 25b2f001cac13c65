"""Expectation propagation (Minka 2001), with all sites updated at once (van Gerven et al. 2009).

Each site's likelihood is replaced by a normal one of precision W, such that the approximation has
the tilted law's mean m and variance v there. The log-likelihood is

    L = sum log int p(y | m + d) exp(-a d + W d^2 / 2) N(d; 0, v) dd - a'm / 2 - logdet(I + K W) / 2

which never divides by W or by 1 - W v. It is stationary in the sites, so its gradient has no
implicit term (Seeger 2005). Unlike the usual iteration, this one settles the means by chord steps
on each factorisation, since a solve costs far less than the variances do.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg.blas import inner, weighted_gram
from kronfit.spacetime.estimation.approximation import (
    Approximation,
    Evaluation,
    Guess,
    Normal,
    SiteState,
)
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.mode import chord_step, find_mode
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.tilted import Sites, Tilted, node_count, tilt
from kronfit.spacetime.families.base import Sensitivity
from kronfit.spacetime.search.objective import Undefined
from kronfit.spacetime.solvers.base import Posterior, Stopping, Sweep

MAX_SWEEPS, MAX_CHORD_STEPS = 60, 8
COARSE = 2e-3  # the tolerance from which the quadrature need not be exact
LEAST_DAMPING = 0.1
ASTRAY = 0.02  # the slack of each site, past which guessed sites that do not improve are dropped
DIFFERENCE_ERROR, DIFFERENCE_SWEEPS = 2e-3, 4  # as a share of the curvature along the step
NARROWEST = 1e-6  # the least W v at which differences of moments still give W


class Site(NamedTuple):
    """Normal stand-ins for the likelihoods: their precisions, and their slopes at the values f."""

    precision: Array
    slope: Array
    f: Array

    def towards(self, other: "Site", share: float) -> "Site":
        slope = self.slope - self.precision * (other.f - self.f)
        precision = self.precision + share * (other.precision - self.precision)
        return Site(precision, slope + share * (other.slope - slope), other.f)

    def matched(self, tilted: Tilted, cavity: Array) -> "Site":
        """Those that give each cavity the mean and variance of its tilted law."""
        return Site(
            1 / tilted.variance - cavity, self.slope + tilted.shift / tilted.variance, self.f
        )


class Round(NamedTuple):
    """One factorisation at the sites `used`, and the sites that its tilted laws ask for.

    `slack` is the error in the value from the gap between their precisions, and `unsettled` that
    from the gap between their means.
    """

    used: Site
    asked: Site
    posterior: Posterior
    sweep: Sweep
    variance: Array
    tilted: Tilted
    nodes: int
    slack: float
    unsettled: float


class ExpectationPropagation(Approximation):
    name = "ep"

    def __init__(self, model: Model, reml: bool) -> None:
        super().__init__(model, reml)
        self.sites = Sites(model, reml)
        if model.solver.exact:
            # The gradient is off by the root of the slack, and the sites settle only so far.
            looser: dict[str, Any] = {"final_gain": 1e-3, "final_step": 0.01, "newton_step": 0.05}
            self.settings = replace(
                self.settings, error_share=0.005, care=1e-3, difference=(0.02, 1e-4, 4e-3), **looser
            )
        self._finest = 1e-10 if model.solver.exact else 1e-6 + 1e-9 * model.n

    def approximate(self, problem: Conditional, guess: Guess, tolerance: float) -> Normal:
        site, posterior = self._first_sites(problem, guess)
        good, damping, last = site._replace(precision=np.maximum(site.precision, 0)), 1.0, math.inf
        for _ in range(MAX_SWEEPS):
            try:
                found = self._round(problem, site, tolerance, posterior)
            except np.linalg.LinAlgError:  # too much negative precision
                if site.precision.min() >= 0:
                    raise
                damping, site = max(damping / 2, LEAST_DAMPING), good.towards(site, 0.3)
                continue
            error = found.slack + found.unsettled
            if found.slack <= tolerance and found.unsettled <= self._goal(found, tolerance):
                return self._normal(problem, found)
            astray = error > last / 2 and found.slack > ASTRAY * len(found.variance)
            if astray and guess.weights is not None:
                return self.approximate(problem, Guess(guess.eta), tolerance)
            damping = max(damping / 2, LEAST_DAMPING) if error > last else min(1.3 * damping, 1.0)
            good, last, posterior = found.used, error, None
            site = good.towards(found.asked, damping)
            del found  # before the next one is made
        raise Undefined

    def _goal(self, found: Round, tolerance: float) -> float:
        """How unsettled the means may be left."""
        share = 0.05 * (found.slack > 10 * self.settled or found.posterior.rough)
        return max(self._finest, share * min(found.slack, tolerance))

    def _first_sites(self, problem: Conditional, guess: Guess) -> tuple[Site, Posterior | None]:
        """Those of the guess or, if it has none, Laplace's, with their factorisation."""
        total, first = self.sites.total, self.sites.first
        if guess.weights is None or guess.a is None or guess.eta is None:
            mode = find_mode(problem, guess.eta, 1e-2 * self.model.n, patient=False)
            return Site(total(mode.posterior.weights), total(mode.a), mode.f[first]), mode.posterior
        f = guess.eta - problem.fixed
        centre = total(f * self.sites.shares(problem, guess.eta))
        site = Site(total(guess.weights), total(guess.a), centre)
        if guess.variances is None:
            return site, None
        # Laplace's sites would give Laplace's gradient, however little slack they left.
        cavity, variance = self._cavities(site.precision, guess.variances)
        sd = np.sqrt(variance)
        nodes = node_count(problem, self.sites, sd, True)
        tilted = tilt(problem, self.sites, centre, site.slope, cavity, sd, nodes)
        return site.matched(tilted, cavity), None

    def _cavities(self, precision: Array, variances: Array) -> tuple[Array, Array]:
        """By site: the cavity's precision, and the posterior variance that goes with it."""
        floor = NARROWEST / (np.abs(precision) + 1 / self.model.unit**2)
        cavity = np.maximum(1 / np.maximum(variances[self.sites.first], floor) - precision, 0.0)
        return cavity, 1 / (cavity + precision)

    def _beside(self, problem: Conditional, near: Evaluation, shift: Array) -> Normal:
        """The gap that `near` left between the sites used and asked for is kept as it was."""
        assert near.sites is not None
        site = self._first_sites(problem, self._guess(problem.x, near, shift))[0]
        gap, step = self.sites.total(near.sites.weights - near.weights), problem.x - near.x
        size = step @ near.curvature @ step
        site = site._replace(precision=site.precision - gap)
        for _ in range(DIFFERENCE_SWEEPS if size else 1):
            found = self._round(problem, site, 0.0, None, near.sites.nodes)
            site = found.asked._replace(precision=found.asked.precision - gap)
            change = (site.precision - found.used.precision) * found.variance
            if inner(change, change) / 2 < DIFFERENCE_ERROR * size:
                break
        return self._normal(problem, found)

    def _own_curvature(self, problem: Conditional, point: Evaluation) -> tuple[Array, Array]:
        """A site's precision is already its curvature. Within it, each row has its own."""
        assert point.sites is not None
        sites, tangent, expected = self.sites, point.tangent[: self.p], point.sites.expected_weights
        slope = point.sites.growth * point.sites.weights
        if expected is None:
            return np.zeros((self.p, self.p)), slope
        means = sites.total(tangent * sites.shares(problem, point.eta))
        excess, pooled = expected - point.weights, sites.total(expected - point.weights)
        pulls = sites.total(tangent * excess) - means * pooled
        within = weighted_gram(tangent, excess) - weighted_gram(means, pooled)
        return within - weighted_gram(pulls, point.variances[sites.first]), slope

    def _guess(self, x: Array, near: Evaluation, shift: Array) -> Guess:
        if near.sites is None:
            slope = near.a + near.u - near.weights * shift
            return Guess(near.eta + near.shift + shift, near.weights, slope, near.variances)
        own = near.sites
        direct = sum((x[j] - near.x[j]) * slope for j, slope in own.by_family.items())
        weights = own.weights * np.exp(np.clip(own.growth * shift + direct, -1, 1))
        return Guess(near.eta + shift, weights, near.a - (own.weights + weights) / 2 * shift)

    def _round(
        self,
        problem: Conditional,
        site: Site,
        tolerance: float,
        posterior: Posterior | None,
        nodes: int | None = None,
    ) -> Round:
        model, sites, (precision, slope, f) = self.model, self.sites, site
        shares = sites.shares(problem, problem.fixed + sites.on_rows(f))
        posterior = posterior or problem.condition(sites.on_rows(precision) * shares)
        sweep = posterior.sweep(len(model.parameters))
        cavity, variance = self._cavities(precision, sweep.variances)
        sd, best, gap = np.sqrt(variance), None, math.inf
        nodes = node_count(problem, sites, sd, tolerance > COARSE) if nodes is None else nodes
        for _ in range(MAX_CHORD_STEPS):
            known = sites.on_rows(best.used.slope) * shares if best else None
            rows = sites.on_rows(f), known, sites.on_rows(slope) * shares
            moved, _ = chord_step(problem, posterior, *rows, Stopping("mode", 1e-9, 1e-2))
            before, f = f, moved[sites.first]
            a = slope - precision * (f - before)
            tilted = tilt(problem, sites, f, a, cavity, sd, nodes)
            last, gap = gap, inner(tilted.shift, tilted.shift / tilted.variance)
            if not math.isfinite(gap) or (best and gap > last):
                break
            used = Site(precision, a, f)
            asked = used.matched(tilted, cavity)
            change = (asked.precision - precision) * variance
            # The last step's Newton decrement, shrunk as the gaps were, allows for correlation.
            unsettled = 10 * gap
            if best:
                unsettled = gap * max(abs(inner(slope - best.used.slope, f - before)) / last, 1.0)
            parts = posterior, sweep, variance, tilted, nodes, inner(change, change) / 4, unsettled
            best = Round(used, asked, *parts)
            stale = best.slack > tolerance > 0 and (unsettled < best.slack or gap > 0.3 * last)
            if stale or unsettled <= self._goal(best, tolerance):
                break
            slope, sd = asked.slope, np.sqrt(tilted.variance)
        if best is None:
            raise Undefined
        return best

    def _normal(self, problem: Conditional, found: Round) -> Normal:
        sites, tilted, (_, slope, f) = self.sites, found.tilted, found.used
        value = float((tilted.log_integral - 0.5 * np.log(found.variance)).sum())
        value += problem.log_constants.sum() - 0.5 * (inner(slope, f) + found.posterior.logdet())
        shares = sites.shares(problem, problem.fixed + sites.on_rows(f))
        a, expected = slope, None
        if sites.cell is not None:
            score, expected = tilted.average(problem, sites, partial(_slopes, problem))
            a = score + sites.on_rows(slope - sites.total(score)) * shares
        effects = tilted.by_family(problem, sites) if problem.values else {}
        by_family = {slot: (own.log_density, own.score) for slot, own in effects.items()}
        solved = found.posterior, found.sweep, value, found.slack + found.unsettled
        state = self._state(problem, found, effects, shares, expected)
        average = partial(tilted.average, problem, sites)
        return Normal(sites.on_rows(f), a, *solved, by_family, sites=state, average=average)

    def _state(
        self,
        problem: Conditional,
        found: Round,
        effects: dict[int, Sensitivity],
        shares: Array | float,
        expected: Array | None,
    ) -> SiteState:
        sites, tilted, asked = self.sites, found.tilted, found.asked.precision
        inverse = asked / (asked * asked + (1e-3 / found.variance) ** 2)  # bounded, near 0
        steepest, parameters = 3 / self.model.unit + 2, self.model.parameters
        growth = np.clip(-tilted.third / tilted.variance**3 * inverse, -steepest, steepest)
        at, slopes = parameters.position, parameters.slopes(problem.x)
        by_family = {
            at[slot]: sites.on_rows(sites.total(own.weight) * inverse * slopes[at[slot]])
            for slot, own in effects.items()
        }
        cavity = 1 / found.variance - found.used.precision, (found.variance - tilted.variance) / 2
        weights = sites.on_rows(asked) * shares
        return SiteState(weights, sites.on_rows(growth), found.nodes, by_family, cavity, expected)


def _slopes(problem: Conditional, eta: Array, unbounded: Array) -> list[Array]:
    """The score and the weight, which are zero beyond the link's domain."""
    return [slope * (eta == unbounded) for slope in problem.slopes(eta)[:2]]
