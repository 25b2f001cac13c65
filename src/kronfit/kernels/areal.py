"""Kernels on areas that are linked by a graph of neighbours."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.base import Values
from kronfit.kernels.labelled import Tabulated
from kronfit.kernels.parameter import Between, Parameter
from kronfit.linalg.blas import matmul
from kronfit.linalg.symmetric import invert


class Areal(Tabulated):
    """`adjacency` is a symmetric matrix whose nonzero entries mark neighbours."""

    domain = "areas"

    def __init__(self, adjacency: Any, **fixed: float) -> None:
        super().__init__(**fixed)
        links: Any = sparse.csr_array(adjacency, dtype=float)
        links = (links != 0).astype(float)
        if links.shape[0] != links.shape[1] or (links != links.T).nnz:
            raise InputError(f"The adjacency matrix of {self.name} must be square and symmetric.")
        self.size = links.shape[0]
        self.laplacian = sparse.csr_array(sparse.diags_array(links.sum(axis=1)) - links)

    def checked(self, key: str, value: Any) -> float:
        closed = (0,) if isinstance(self, Leroux) else (0, 1)
        if key in self.bounds and not isinstance(value, bool) and value in closed:
            return float(value)
        return super().checked(key, value)

    def parameters(self, points: Array) -> list[Parameter]:
        return [Parameter(name, Between(), 0.5, 1e-7, 1 - 1e-7) for name in self.bounds]


class Leroux(Areal):
    """The inverse of mix (D - A) + (1 - mix) I (Leroux, Lei and Breslow 2000), not rescaled."""

    name = "leroux"
    bounds = {"mix": (0.0, 1.0)}  # noqa: RUF012
    _last: tuple[float, Array] | None = None

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        identity = sparse.eye_array(self.size, format="csr")
        return identity, self.laplacian - identity

    def precision(self, values: Values, name: str | None = None) -> Any:
        identity, slope = self._parts
        return slope if name else identity + values["mix"] * slope

    def table(self, values: Values) -> Array:
        last = self._last
        if last is None or last[0] != values["mix"]:
            last = self._last = values["mix"], invert(self.precision(values).toarray("F"))[0].T
        return last[1]

    def table_derivative(self, values: Values, name: str) -> Array:
        table = self.table(values)
        return -matmul(table, self.precision(values, name) @ table)

    def describe(self, values: Values) -> list[str]:
        return ["not rescaled, so the variance is not a marginal one"]


class ICAR(Areal):
    """The pseudo-inverse of D - A on each connected component (Besag, York and Mollié 1991).

    Each sums to zero, and its variances have geometric mean 1. An island is independent, with
    variance 1 (Freni-Sterrantino, Ventrucci and Rue 2018).
    """

    name = "icar"

    @cached_property
    def _scaled(self) -> Array:
        count, component = connected_components(self.laplacian, directed=False)
        table = np.eye(self.size)
        for label in np.flatnonzero(np.bincount(component, minlength=count) > 1):
            areas = np.flatnonzero(component == label)
            constant = 1 / len(areas)
            block = invert(self.laplacian[areas][:, areas].toarray("F") + constant)[0] - constant
            table[np.ix_(areas, areas)] = block / np.exp(np.log(block.diagonal()).mean())
        return table

    def table(self, values: Values) -> Array:
        return self._scaled


class BYM2(ICAR):
    """mix times `ICAR` plus (1 - mix) times the identity (Riebler et al. 2016)."""

    name = "bym2"
    bounds = {"mix": (0.0, 1.0)}  # noqa: RUF012

    def table(self, values: Values) -> Array:
        return values["mix"] * self._scaled + (1 - values["mix"]) * np.eye(self.size)

    def table_derivative(self, values: Values, name: str) -> Array:
        return self._scaled - np.eye(self.size)
