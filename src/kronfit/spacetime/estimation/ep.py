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
from kronfit.linalg.blas import inner
from kronfit.spacetime.estimation.approximation import (
    Approximation,
    Evaluation,
    Guess,
    Normal,
    SiteState,
)
from kronfit.spacetime.estimation.conditional import Conditional
from kronfit.spacetime.estimation.mode import find_mode
from kronfit.spacetime.estimation.model import Model
from kronfit.spacetime.estimation.tilted import Sites, Tilted, node_count, tilt
from kronfit.spacetime.search.objective import Undefined
from kronfit.spacetime.solvers.base import Posterior, Stopping, Sweep

MAX_SWEEPS, MAX_CHORD_STEPS = 60, 8
COARSE = 2e-3  # the tolerance from which the quadrature need not be exact
LEAST_DAMPING = 0.1
NARROWEST = 1e-6  # the least W v at which differences of moments still give W
DIFFERENCE_ERROR, DIFFERENCE_SWEEPS = 1e-3, 5  # squared, and relative to the first sweep's


class Site(NamedTuple):
    """Normal stand-ins for the likelihoods: their precisions, and their slopes at the values f."""

    precision: Array
    slope: Array
    f: Array

    def towards(self, other: "Site", share: float) -> "Site":
        slope = self.slope - self.precision * (other.f - self.f)
        precision = self.precision + share * (other.precision - self.precision)
        return Site(precision, slope + share * (other.slope - slope), other.f)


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
                self.settings, error_share=0.005, difference=(0.02, 1e-4, 4e-3), **looser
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
            if found.slack <= tolerance and found.unsettled <= self._goal(found.slack, tolerance):
                return self._normal(problem, found)
            damping = max(damping / 2, LEAST_DAMPING) if error > last else min(1.3 * damping, 1.0)
            good, last, posterior = found.used, error, None
            site = good.towards(found.asked, damping)
            del found  # before the next one is made
        raise Undefined

    def _goal(self, slack: float, tolerance: float) -> float:
        return max(self._finest, 0.05 * min(slack, tolerance) * (slack > 10 * self.settled))

    def _first_sites(self, problem: Conditional, guess: Guess) -> tuple[Site, Posterior | None]:
        """Those of the guess or, if it has none, Laplace's, with their factorisation."""
        total, first = self.sites.total, self.sites.first
        if guess.weights is None or guess.a is None or guess.eta is None:
            mode = find_mode(problem, guess.eta, 1e-2 * self.model.n)
            return Site(total(mode.posterior.weights), total(mode.a), mode.f[first]), mode.posterior
        f = guess.eta - problem.fixed
        centre = total(f * self.sites.shares(problem, guess.eta))
        return Site(total(guess.weights), total(guess.a), centre), None

    def _beside(self, problem: Conditional, near: Evaluation, shift: Array) -> Normal:
        """The gap that `near` left between the sites used and asked for is kept as it was."""
        assert near.sites is not None
        site = self._first_sites(problem, self._guess(near, shift))[0]
        gap, errors = self.sites.total(near.sites.weights - near.weights), []
        site = site._replace(precision=site.precision - gap)
        while True:
            found = self._round(problem, site, 0.0, None, near.sites.nodes)
            site = found.asked._replace(precision=found.asked.precision - gap)
            change = (site.precision - found.used.precision) * found.variance
            errors.append(inner(change, change))
            if (
                errors[-1] <= DIFFERENCE_ERROR * errors[0] + 1e-14
                or len(errors) == DIFFERENCE_SWEEPS
            ):
                return self._normal(problem, found)

    def _guess(self, near: Evaluation, shift: Array) -> Guess:
        if near.sites is None:
            return Guess(
                near.eta + near.shift + shift, near.weights, near.a + near.u - near.weights * shift
            )
        own = near.sites
        change = np.clip(own.growth * shift, -1, 1)
        weights = own.weights * np.exp(change)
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
        floor = NARROWEST / (np.abs(precision) + 1 / model.unit**2)
        cavity = np.maximum(1 / np.maximum(sweep.variances[sites.first], floor) - precision, 0.0)
        variance = 1 / (cavity + precision)
        sd, best, gap = np.sqrt(variance), None, math.inf
        nodes = node_count(problem, sites, sd, tolerance > COARSE) if nodes is None else nodes
        for _ in range(MAX_CHORD_STEPS):
            rhs = precision * f + slope
            moved = posterior.solve(
                (sites.on_rows(rhs) * shares)[None], Stopping("mode", 1e-9, 1e-2)
            )
            before, f = f, moved[0, sites.first]
            a = rhs - precision * f
            tilted = tilt(problem, sites, f, a, cavity, sd, nodes)
            excess = tilted.shift / tilted.variance
            last, gap = gap, inner(tilted.shift, excess)
            if not math.isfinite(gap) or (best and gap > last):
                break
            asked = Site(1 / tilted.variance - cavity, a + excess, f)
            change = (asked.precision - precision) * variance
            # The last step's Newton decrement, shrunk as the gaps were, allows for correlation.
            unsettled = 10 * gap
            if best:
                unsettled = gap * max(abs(inner(slope - best.used.slope, f - before)) / last, 1.0)
            parts = posterior, sweep, variance, tilted, nodes, inner(change, change) / 4, unsettled
            best = Round(Site(precision, a, f), asked, *parts)
            stale = best.slack > tolerance > 0 and (unsettled < best.slack or gap > 0.3 * last)
            if stale or unsettled <= self._goal(best.slack, tolerance):
                break
            slope, sd = asked.slope, np.sqrt(tilted.variance)
        if best is None:
            raise Undefined
        return best

    def _normal(self, problem: Conditional, found: Round) -> Normal:
        sites, tilted, (_, slope, f) = self.sites, found.tilted, found.used
        value = float((tilted.log_integral - 0.5 * np.log(found.variance)).sum())
        value += problem.log_constant() - 0.5 * (inner(slope, f) + found.posterior.logdet())
        shares = sites.shares(problem, problem.fixed + sites.on_rows(f))
        a, by_family, pooled = slope, {}, sites.cell is not None
        if pooled or problem.values:
            score, *parts = tilted.average(problem, sites, partial(_derivatives, problem, pooled))
            slots = self.model.parameters.family_slots.values()
            by_family = dict(zip(slots, zip(parts[::2], parts[1::2], strict=True), strict=True))
            a = score + sites.on_rows(slope - sites.total(score)) * shares
        asked = found.asked.precision
        by_mean = -tilted.third / tilted.variance**3
        growth = np.clip(
            by_mean * asked / (asked * asked + (1e-3 / found.variance) ** 2),
            -3 / self.model.unit - 2,
            3 / self.model.unit + 2,
        )
        state = SiteState(sites.on_rows(asked) * shares, sites.on_rows(growth), found.nodes)
        solved = found.posterior, found.sweep, value, found.slack + found.unsettled
        return Normal(
            sites.on_rows(f),
            a,
            *solved,
            by_family,
            sites=state,
            average=partial(tilted.average, problem, sites),
        )


def _derivatives(problem: Conditional, score: bool, eta: Array, unbounded: Array) -> list[Array]:
    """The `score` if asked for; then each family parameter's effect on density and on score."""
    found = [problem.slopes(eta).score * (eta == unbounded) if score else 0 * eta]
    for own in problem.sensitivities(eta).values():
        found += [own.log_density, own.score * (eta == unbounded)]
    return found
