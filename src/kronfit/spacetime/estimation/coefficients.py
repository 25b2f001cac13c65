"""The fixed effects as the search sees them: orthogonal columns, whatever the covariates' units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr, solve_triangular

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.errors import NotEstimableError
from kronfit.linalg.blas import matmul
from kronfit.spacetime.fields.rows import Rows


@dataclass(frozen=True)
class Coefficients:
    """With b the first part of the search's x, X beta + offset = b' columns + `offset`.

    beta is `origin` plus `jacobian` b, which moves only the coefficients that are `estimated`.
    """

    columns: Array
    offset: Array
    origin: Array
    jacobian: Array
    estimated: list[int]

    @classmethod
    def of(cls, rows: Rows, names: Sequence[str], fixed: Mapping[str, float]) -> "Coefficients":
        """By a QR decomposition, so that each column has a mean square of 1."""
        estimated = [j for j, name in enumerate(names) if name not in fixed]
        origin = np.array([number(f"fixed[{name!r}]", fixed.get(name, 0.0)) for name in names])
        p, scale = len(estimated), len(rows.X) ** 0.5
        q, r = qr(rows.X[:, estimated], mode="economic", overwrite_a=True, check_finite=False)
        if len(r) < p or not (np.abs(r.diagonal()) > 1e-13 * np.abs(r).max(0, initial=0)).all():
            raise NotEstimableError("These rows cannot tell all the coefficients apart.")
        jacobian = np.zeros((len(names), p))
        jacobian[estimated] = solve_triangular(r, np.eye(p)) * scale
        offset = rows.offset + matmul(origin[None], rows.X.T)[0]
        return cls(np.ascontiguousarray(q.T) * scale, offset, origin, jacobian, estimated)

    def centred(self, b: Array, unit: float) -> "Coefficients":
        """The same, measured from b and in multiples of `unit`."""
        moved = replace(self, offset=self.eta(b), origin=self.beta(b))
        return replace(moved, columns=self.columns * unit, jacobian=self.jacobian * unit)

    def beta(self, x: Array) -> Array:
        return self.origin + self.jacobian @ x[: len(self.columns)]

    def eta(self, x: Array) -> Array:
        return self.offset + matmul(x[None, : len(self.columns)], self.columns)[0]

    def working(self, changes: Array) -> Array:
        """Changes of beta, one a column, as changes of b."""
        return solve_triangular(self.jacobian[self.estimated], changes[self.estimated])
