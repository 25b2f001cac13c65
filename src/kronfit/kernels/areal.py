"""Kernels on areas that are linked by a graph of neighbours."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import eigvalsh
from scipy.sparse.csgraph import connected_components

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.base import Kernel, Values
from kronfit.kernels.centring import Centring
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

    def excess(self, mix: float) -> tuple[Array, Array]:
        """The matrix's eigenvalues less 1, and their derivatives in `mix`."""
        raise NotImplementedError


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

    @cached_property
    def _spectrum(self) -> Array:
        return np.maximum(eigvalsh(self.laplacian.toarray()), 0.0) - 1

    def excess(self, mix: float) -> tuple[Array, Array]:
        variances = 1 / (1 + mix * self._spectrum)
        return -mix * self._spectrum * variances, -self._spectrum * variances**2

    def describe(self, values: Values) -> list[str]:
        return ["not rescaled, so the variance is not a marginal one"]


class ICAR(Areal):
    """The pseudo-inverse of D - A on each connected component (Besag, York and Mollié 1991).

    Each sums to zero, and its variances have geometric mean 1. An island is independent, with
    variance 1 (Freni-Sterrantino, Ventrucci and Rue 2018).
    """

    name = "icar"

    @cached_property
    def _groups(self) -> list[Array]:
        """The areas of each component that is not an island."""
        count, component = connected_components(self.laplacian, directed=False)
        sizes = np.bincount(component, minlength=count)
        return [np.flatnonzero(component == label) for label in np.flatnonzero(sizes > 1)]

    @cached_property
    def _scaled(self) -> tuple[Array, Array]:
        """The matrix; and by area, what its component's pseudo-inverse was divided by."""
        table, scales = np.eye(self.size), np.ones(self.size)
        for areas in self._groups:
            constant = 1 / len(areas)
            block = invert(self.laplacian[areas][:, areas].toarray("F") + constant)[0] - constant
            scales[areas] = np.exp(np.log(block.diagonal()).mean())
            table[np.ix_(areas, areas)] = block / scales[areas[0]]
        return table, scales

    def table(self, values: Values) -> Array:
        return self._scaled[0]

    def sparse_parts(self) -> tuple[list[Kernel], list[Kernel]]:
        """Giving one area of each component a standard normal law makes the precision proper.
        Centring that field gives this one."""
        pins = np.ones(self.size)
        for areas in self._groups:
            pins[areas[1:]] = 0.0
        precision = sparse.diags_array(self._scaled[1]) @ self.laplacian + sparse.diags_array(pins)
        pinned = _Share(precision, 0.0, 1.0)
        if not self._groups:
            return [pinned], []
        added, taken = (Centring(sign, self._shifted, len(self._groups)) for sign in (1, -1))
        return [pinned, added], [taken]

    def _shifted(self, points: Array, sign: int) -> Array:
        table, loadings = self._scaled[0], np.zeros((self.size, len(self._groups)))
        for k, areas in enumerate(self._groups):
            h = table[areas[0], areas] - (table[areas[0], areas[0]] + 1) / 2
            loadings[areas, k] = (h + sign) / np.sqrt(2)
        return loadings[points[:, 0].astype(int)]


class _Share(Tabulated):
    """The inverse of a sparse precision, times `base` + `slope` mix. With no `mix`, that is 1."""

    name, domain = "share", "areas"

    def __init__(self, precision: Any, base: float, slope: float) -> None:
        super().__init__()
        self._precision, self._base, self._slope = sparse.csr_array(precision), base, slope
        self.size = precision.shape[0]

    def _weight(self, values: Values) -> float:
        return max(self._base + self._slope * values.get("mix", 1.0), 1e-12)

    @cached_property
    def _inverse(self) -> Array:
        return invert(self._precision.toarray("F"))[0].T

    def precision(self, values: Values, name: str | None = None) -> Any:
        weight = self._weight(values)
        return self._precision * (-self._slope / weight**2 if name else 1 / weight)

    def table(self, values: Values) -> Array:
        return self._weight(values) * self._inverse

    def table_derivative(self, values: Values, name: str) -> Array:
        return self._slope * self._inverse


class BYM2(ICAR):
    """mix times `ICAR` plus (1 - mix) times the identity (Riebler et al. 2016)."""

    name = "bym2"
    bounds = {"mix": (0.0, 1.0)}  # noqa: RUF012

    def table(self, values: Values) -> Array:
        return values["mix"] * self._scaled[0] + (1 - values["mix"]) * np.eye(self.size)

    def table_derivative(self, values: Values, name: str) -> Array:
        return self._scaled[0] - np.eye(self.size)

    @cached_property
    def _spectrum(self) -> Array:
        return np.maximum(eigvalsh(self._scaled[0]), 0.0) - 1

    def excess(self, mix: float) -> tuple[Array, Array]:
        return mix * self._spectrum, self._spectrum

    def sparse_parts(self) -> tuple[list[Kernel], list[Kernel]]:
        added, taken = super().sparse_parts()
        return [*added, _Share(sparse.eye_array(self.size), 1.0, -1.0)], taken
