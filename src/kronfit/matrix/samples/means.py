"""Models for the mean: zero, free, a regression, groups, additive, or constant along axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg.blas import along, matmul
from kronfit.linalg.masked import in_memory
from kronfit.matrix.samples.chunked import Samples, numeric


@dataclass(frozen=True)
class MeanDesign:
    """The mean of the flat samples is `basis @ coefficients`, for a basis with B'B = n I.

    No basis stands for a column of ones, or for no column if the rank is 0. `expand` turns the
    coefficients into those of the user's `terms`. The mean does not vary along the `tied` axes or,
    if it is "additive", is a sum of one effect for each of them.
    """

    kind: str
    rank: int
    basis: Array | None = None
    expand: Array | None = None
    terms: Array | None = None
    tied: tuple[int, ...] = ()

    def rows(self, start: int, count: int) -> Array:
        if self.basis is None:
            return np.ones((count, self.rank))
        return self.basis[start : start + count]

    def subtract(self, chunk: Array, start: int, coefficients: Array) -> Array:
        """The residuals of a chunk, as a new array."""
        if self.basis is None:
            return chunk - coefficients if self.rank else chunk.copy()
        return chunk - matmul(self.rows(start, len(chunk)), coefficients)

    def collect(self, chunk: Array, start: int) -> Array:
        """A chunk's share of B'Y."""
        return matmul(self.rows(start, len(chunk)).T, chunk)

    def take(self, rows: Array, n: int) -> "MeanDesign":
        """The same mean for some of its n samples, on a basis that suits those."""
        if self.basis is None or self.expand is None:
            return self
        if not self.rank:
            return replace(self, basis=self.basis[rows])
        values, vectors = scipy.linalg.eigh(self.basis[rows].T @ self.basis[rows] / len(rows))
        keep = values > 1e-10 / n
        change = vectors[:, keep] / np.sqrt(values[keep])
        basis, expand = self.basis[rows] @ change, self.expand @ change
        return replace(self, rank=int(keep.sum()), basis=basis, expand=expand)

    @property
    def ties(self) -> list[tuple[int, tuple[int, ...]]]:
        """The projection on this mean, as a weighted sum of averages over some axes."""
        if self.kind != "additive":
            return [(1, self.tied)]
        effects = [(1, tuple(j for j in self.tied if j != k)) for k in self.tied]
        return [*effects, (1 - len(self.tied), self.tied)]

    def project(self, cells: Array, averages: Sequence[Array]) -> Array:
        """The part of each array in `cells` that the mean can take up.

        Entry k of `averages` is the matrix that projects on the constants along axis k.
        """
        lead = cells.ndim - len(averages)

        def average(part: Array, k: int) -> Array:
            return along(averages[k], part, lead + k)

        return reduce(np.add, (w * reduce(average, axes, cells) for w, axes in self.ties))

    def parameter_count(self, shape: tuple[int, ...]) -> int:
        free = (w * prod(m for k, m in enumerate(shape) if k not in axes) for w, axes in self.ties)
        return self.rank * sum(free)


@dataclass(frozen=True, eq=False)
class Regression:
    """Each entry has its own coefficients on `covariates`, which has one row a sample.

    With labelled samples, `covariates` may be a list of column or coordinate names.
    """

    covariates: Any
    intercept: bool = True

    @property
    def rank(self) -> int:
        return self.design(None).rank

    @property
    def _columns(self) -> Any:
        given = [self.covariates] if isinstance(self.covariates, str) else self.covariates
        named = isinstance(given, list | tuple) and all(isinstance(x, str) for x in given)
        return given if named else None

    def values(self, samples: Samples | None) -> Array:
        if self._columns:
            return covariate_rows(np.column_stack([_named(samples, x) for x in self._columns]))
        _refuse_unaligned(samples)
        return covariate_rows(self.covariates)

    def design(self, samples: Samples | None) -> MeanDesign:
        X, names = self.values(samples), self._columns or getattr(self.covariates, "columns", None)
        n, q = X.shape
        names = [f"x{j + 1}" for j in range(q)] if names is None else list(map(str, names))
        # Standard columns make the rank, and so the verdict, independent of their units.
        centre = X[0] + (X - X[0]).mean(axis=0) if self.intercept else np.zeros(q)
        width = np.abs(X - centre).max(axis=0)
        size = np.abs(X).max(axis=0)
        width[width <= 1e-15 * size] = np.inf
        u, s, vt = scipy.linalg.svd((X - centre) / width, full_matrices=False)
        keep = s > 1e-14 * np.sqrt(n * q) * max(1.0, 0.1 * (size / width).max())
        basis = np.sqrt(n) * u[:, keep]
        expand = np.sqrt(n) * vt[keep].T / s[keep] / width[:, None]
        if self.intercept:
            basis = np.column_stack([np.ones(n), basis - basis.mean(axis=0)])
            expand = np.block(
                [[np.ones((1, 1)), -centre[None] @ expand], [np.zeros((q, 1)), expand]]
            )
            names = ["(Intercept)", *names]
        return MeanDesign("regression", basis.shape[1], basis, expand, np.array(names))


@dataclass(frozen=True, eq=False)
class Groups:
    """A free mean for each group: `labels` has one entry a sample, or names a column."""

    labels: Any

    @property
    def rank(self) -> int:
        return self.design(None).rank

    def values(self, samples: Samples | None) -> Any:
        if isinstance(self.labels, str):
            return _named(samples, self.labels)
        _refuse_unaligned(samples)
        return self.labels

    def design(self, samples: Samples | None) -> MeanDesign:
        from kronfit.matrix.samples.labelled import coded_groups

        codes, levels = coded_groups(self.values(samples), "Groups")
        require_memory(8 * len(codes) * len(levels), "The design of the groups", "Use fewer.")
        weights = np.sqrt(len(codes) / np.bincount(codes))
        basis = (codes[:, None] == np.arange(len(levels))) * weights
        return MeanDesign("groups", len(levels), basis, np.diag(weights), levels)


class ConstantAlong:
    """A mean that does not vary along these axes, given by name or by their number in Y."""

    def __init__(self, *axes: int | str) -> None:
        self.axes = axes

    def design(self, samples: Samples) -> MeanDesign:
        tied = {k for k in map(samples.axes.find, self.axes) if samples.axes.shape[k] > 1}
        return MeanDesign("constant" if tied else "free", 1, tied=tuple(sorted(tied)))


def covariate_rows(covariates: Any) -> Array:
    X = in_memory(numeric(covariates, "The covariates"), float)
    if X.ndim not in (1, 2) or not X.size:
        raise InputError(f"The covariates need one row for each sample; got shape {X.shape}.")
    X = X.reshape(len(X), -1)
    if not np.isfinite(X).all():
        i, j = np.argwhere(~np.isfinite(X))[0]
        raise InputError(f"Covariate {j} of sample {i} (both from 0) is {X[i, j]}.")
    return X


def _named(samples: Samples | None, name: str) -> Array:
    if samples is None or samples.column is None:
        raise InputError(f"{name!r} names a column, which needs a long table or a DataArray.")
    return samples.column(name)


def _refuse_unaligned(samples: Samples | None) -> None:
    if samples is not None and samples.axes.container == "pandas":
        raise InputError(
            "The samples of a long table have no order of their own. Put the groups or "
            'covariates in the table and name them, as in Groups("arm") or Regression(["age"]).'
        )


def design_for(mean: Any, samples: Samples) -> MeanDesign:
    if isinstance(mean, MeanDesign):
        return mean
    if isinstance(mean, str) and mean in ("free", "zero"):
        return MeanDesign(mean, int(mean == "free"))
    if isinstance(mean, str) and mean == "additive":
        tied = tuple(k for k, m in enumerate(samples.axes.shape) if m > 1)
        return MeanDesign(mean, 1, tied=tied) if len(tied) > 1 else MeanDesign("free", 1)
    if not isinstance(mean, Regression | Groups | ConstantAlong):
        shown = repr(mean) if isinstance(mean, str) else f"a value of type {type(mean).__name__}"
        raise InputError(
            "mean must be 'free', 'zero', 'additive', kf.Regression(X), kf.Groups(labels) or "
            f"kf.ConstantAlong(axis); got {shown}. To use a known mean, subtract it from Y."
        )
    design = mean.design(samples)
    if design.basis is not None and len(design.basis) != samples.n:
        raise InputError(f"The mean describes {len(design.basis)} samples, and Y has {samples.n}.")
    return design
