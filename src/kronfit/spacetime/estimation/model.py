"""A GLMM as arrays: its structure, its response, its coefficients and its solver.

The optimiser's vector x starts with the coefficients on an orthogonal basis, measured from their
starting values, so that the search does not depend on the covariates' units.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.linalg import qr, solve_triangular

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.limits import require_memory
from kronfit.linalg.blas import matmul
from kronfit.spacetime.estimation.parameters import NotEstimableError, Structure
from kronfit.spacetime.estimation.start import find_start
from kronfit.spacetime.families import Family, Response
from kronfit.spacetime.fields.knots import on_knots, place_knots, spatial_axis
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.solvers.choose import Job, choose, knot_counts


@dataclass(frozen=True)
class Options:
    """`fixed` and `priors` go by the names that `Model.find` takes. `knots` maps a term's label to
    its knots, or to None for none; other terms follow the formula."""

    reml: bool = False
    solver: str = "auto"
    fixed: Mapping[str, float] = field(default_factory=dict)
    priors: Mapping[str, Any] = field(default_factory=dict)
    knots: Mapping[str, Array | None] = field(default_factory=dict)
    seed: int = 0


class Model(Structure):
    #: The design's orthogonal columns, one a row, and eta where x and the random terms are zero.
    basis: Array
    offset: Array

    def __init__(self, design: Design, rows: Rows, family: Family, options: Options) -> None:
        assert rows.y is not None
        self.design, self.rows, self.family, self.options = design, rows, family, options
        self.response, self.n = Response(rows.y, rows.trials), len(rows.y)
        self.weights = np.ones(self.n) if rows.weights is None else rows.weights
        self._set_basis()
        with np.errstate(all="ignore"):
            start = find_start(
                family, self.response, self.basis, self.offset, self.weights, bool(design.terms)
            )
        if start.escape is not None:
            self._refuse_separation(start.escape)
        #: The size of a sizeable change in eta.
        self.unit = start.variance**0.5
        self._origin, self.guess = start.coefficients, start.guess
        self.offset = self.offset + matmul(start.coefficients[None], self.basis)[0]
        self.basis *= self.unit

        super().__init__(design, rows, family, start.parameters, start.variance, options.fixed)
        self.refuse_single_levels()
        self.priors = self.read_priors(options.priors)
        self.knots = self._place_knots()
        self.solver = choose(self.job, options.solver)

    def _set_basis(self) -> None:
        X, fixed, columns = self.rows.X, self.options.fixed, self.design.columns
        self.estimated = [j for j, name in enumerate(columns) if name not in fixed]
        self._given = np.array([number(f"fixed[{c!r}]", fixed.get(c, 0.0)) for c in columns])
        self.offset = self.rows.offset + matmul(self._given[None], X.T)[0]
        self.p = len(self.estimated)
        q, r = qr(X[:, self.estimated], mode="economic", overwrite_a=True, check_finite=False)
        if (
            len(r) < self.p
            or not (np.abs(r.diagonal()) > 1e-13 * np.abs(r).max(0, initial=0)).all()
        ):
            raise NotEstimableError("These rows cannot tell all the coefficients apart.")
        self.basis = np.ascontiguousarray(q.T) * self.n**0.5
        self._unmix = solve_triangular(r, np.eye(self.p)) * self.n**0.5

    def coefficients(self, x: Array) -> Array:
        beta = self._given.copy()
        beta[self.estimated] = self._unmix @ (self._origin + self.unit * x[: self.p])
        return beta

    @property
    def coefficient_map(self) -> Array:
        """The derivative of the coefficients in the first part of x."""
        slopes = np.zeros((len(self._given), self.p))
        slopes[self.estimated] = self._unmix * self.unit
        return slopes

    def on_basis(self, changes: Array) -> Array:
        """Changes of the coefficients, one a column, as changes of x."""
        return solve_triangular(self._unmix, changes[self.estimated]) / self.unit

    def _refuse_separation(self, escape: Array) -> None:
        reach = np.abs(self._unmix @ escape) * np.abs(self.rows.X[:, self.estimated]).max(axis=0)
        names = [
            self.design.columns[self.estimated[j]]
            for j in np.flatnonzero(reach > 1e-2 * reach.max())
        ]
        raise NotEstimableError(
            f"The coefficients of {', '.join(names)} cannot be estimated (separation): they pick "
            f"out rows where {self.design.response} is always zero, or always a success, so the "
            "likelihood keeps rising as they grow. Drop or merge those predictors or rows, or "
            "make a factor a random term with iid()."
        )

    def working(self, theta: Any, beta: Array | None = None) -> Array:
        """The x of these parameters, moved within their bounds."""
        b = np.zeros(self.p)
        if beta is not None:
            b = self.on_basis(beta) - self._origin / self.unit
        free = [(self.parameters[k], theta[k]) for k in self.free]
        return np.r_[b, [p.scale.working(min(max(v, p.low), p.high)) for p, v in free]]

    @property
    def job(self) -> Job:
        weights = self.weights if self.family.quadratic else None
        return Job(self.grids, weights, self.p + len(self.free) + 4, self.options.seed)

    def _place_knots(self) -> dict[str, Array | None]:
        placed = dict(self.options.knots)
        terms = self.design.terms
        automatic = any(t.knots == "auto" and t.label not in placed for t in terms)
        counts = knot_counts(self.job, self.options.solver) if automatic else [None] * len(terms)
        for k, (term, grid) in enumerate(zip(terms, self.grids, strict=True)):
            axis, count = spatial_axis(grid), counts[k] if term.knots == "auto" else term.knots
            if (
                axis
                and isinstance(count, int)
                and count < axis.factor.size
                and term.label not in placed
            ):
                require_memory(80.0 * count**2, f"A field on {count:,} knots", "Use fewer knots.")
                placed[term.label] = place_knots(axis.factor.points, count)
            if axis and (knots := placed.setdefault(term.label, None)) is not None:
                self.grids[k] = on_knots(grid, axis, knots)
        return placed
