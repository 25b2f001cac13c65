"""What the user asks of each factor: a name, a kernel or a matrix, bound to the axis's levels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels import KERNELS, Kernel, Known, Unstructured
from kronfit.linalg.factor import NamedFactor, real_array
from kronfit.matrix.samples.chunked import Axes, Lags
from kronfit.text import listed

FREE_VARIANCES = ("unstructured", "diagonal")
#: The structures with the one parameter `rho`.
WITH_RHO = ("cs", "ar1")
_NO_KERNEL = ("unstructured", "identity", "diagonal", "toeplitz")
STRUCTURES = (*_NO_KERNEL, *WITH_RHO, "exponential", "matern", "gaussian")


@dataclass(frozen=True, eq=False)
class Structure:
    """A factor given by a `kernel`: a name, one of `kf.kernels`, or a matrix known up to scale.

    `coordinates` has a row for each level; a data frame is matched by its index. By default they
    are the axis's labels. With `nugget`, an estimated share of the variance is independent noise.
    """

    kernel: Any
    coordinates: Any = None
    nugget: bool = False


@dataclass(frozen=True, eq=False)
class FactorModel:
    """A structure on one axis. `points` has a row for each level."""

    name: str
    kernel: Kernel | None = None
    points: Array | None = None
    nugget: bool = False


def models_for(structure: Any, axes: Axes) -> tuple[tuple[FactorModel, ...], Axes]:
    """One model for each axis, and the axes with the labels read as times where that is needed."""
    entries: list[Any] = ["unstructured"] * len(axes.shape)
    if isinstance(structure, Mapping):
        for axis, entry in structure.items():
            entries[axes.find(axis)] = entry
    elif isinstance(structure, Sequence) and not isinstance(structure, str):
        if len(structure) != len(entries):
            raise InputError(f"structure needs {len(entries)} entries, one for each axis.")
        entries = list(structure)
    elif structure is not None:
        raise InputError(
            'Give structure by axis, as in {2: "ar1"} or ["unstructured", "ar1"]; '
            f"got {structure!r}."
        )
    models = []
    for k, entry in enumerate(entries):
        asked = entry if isinstance(entry, Structure) else Structure(entry)
        kernel = _kernel(asked, axes, k)
        if axes.shape[k] == 1:  # there is nothing to structure
            models.append(FactorModel("unstructured"))
        elif isinstance(kernel, str) and kernel != "toeplitz":
            models.append(FactorModel(kernel))
        else:
            points, axes = _points(asked, kernel, axes, k)
            models.append(_bound(kernel, points, asked.nugget))
    return tuple(models), axes


def _kernel(asked: Structure, axes: Axes, k: int) -> Kernel | str:
    given = asked.kernel
    if isinstance(given, type) and issubclass(given, Kernel):
        given = given.name if KERNELS.get(given.name) is given else given()
    if isinstance(given, Unstructured) and not given.fixed:
        given = given.name
    if isinstance(given, Kernel):
        if given.nodes is not None:
            raise InputError(f"{given.name} is a basis, and a factor needs a covariance function.")
        return given
    if not isinstance(given, str) and (hasattr(given, "shape") or isinstance(given, list)):
        return Known(on_levels(given, axes, k, "The matrix in structure").matrix)
    if not isinstance(given, str) or given not in (*STRUCTURES, "rw1", "iid"):
        raise InputError(
            f"A structure is one of {', '.join(STRUCTURES)}, a kernel such as "
            f"kf.kernels.Periodic(12), or a matrix; got {given!r}."
        )
    if given not in _NO_KERNEL:
        return KERNELS[given]()
    if asked.nugget or (asked.coordinates is not None and given != "toeplitz"):
        raise InputError(f"The structure {given!r} takes no nugget and no coordinates.")
    return given


def _bound(kernel: Kernel | str, points: Array, nugget: bool) -> FactorModel:
    if isinstance(kernel, str):
        return FactorModel(kernel, None, points)
    kernel = kernel.bind(np.unique(points, axis=0))
    name = repr(kernel) if kernel.fixed else kernel.name
    return FactorModel(name + " + nugget" * bool(nugget), kernel, points, bool(nugget))


def _points(asked: Structure, kernel: Kernel | str, axes: Axes, k: int) -> tuple[Array, Axes]:
    m, name, labels = axes.shape[k], axes.names[k], axes.labels[k]
    kind, domain = (kernel, "time") if isinstance(kernel, str) else (kernel.name, kernel.domain)
    if domain not in ("time", "coordinates"):
        if asked.coordinates is not None:
            raise InputError(f"{kind} takes no coordinates.")
        if (size := getattr(kernel, "size", 0)) not in (0, m):
            raise InputError(f"{kind} was given {size} levels, and the {name} axis has {m}.")
        return np.arange(m, dtype=float)[:, None], axes
    if asked.coordinates is not None:
        points = _coordinates(asked.coordinates, axes, k)
        if domain == "time" and points.shape[1] > 1:
            raise InputError(f"{kind} takes one coordinate for each level of {name!r}.")
        return points, axes
    numeric = labels is not None and labels.dtype.kind in "fiu"
    if numeric and kind not in ("ar1", "toeplitz"):  # a range or a period is in the labels' units
        return real_array(labels, f"The values of {name!r}")[:, None], axes
    try:
        axes = with_lags(axes, [k])
    except InputError as error:
        advice = " Or give each level its coordinates." * (domain == "coordinates")
        raise InputError(str(error).replace("ar1", kind, 1) + advice) from None
    return axes.lags[k].times[:, None], axes


def _coordinates(given: Any, axes: Axes, k: int) -> Array:
    what = f"The coordinates of {axes.names[k]!r}"
    points = real_array(given, what)
    if hasattr(given, "iloc") and axes.labels[k] is not None:
        points = points[rows_for(axes, k, given.index, what)]
    if points.ndim not in (1, 2) or len(points) != axes.shape[k] or not points.size:
        raise InputError(f"{what} need {axes.shape[k]} rows; got shape {points.shape}.")
    return points.reshape(len(points), -1)


def rows_for(axes: Axes, k: int, index: Any, what: str) -> Array:
    """Where each level of axis k lies in a pandas index."""
    import pandas as pd

    from kronfit.data.labels import find_labels

    if not index.is_unique:
        raise InputError(f"{what} repeat {listed(index[index.duplicated()].tolist())}.")
    rows = find_labels(pd.Index(axes.levels(k)), index)
    if (rows < 0).any():
        raise InputError(f"{what} lack {axes.spell(k, np.flatnonzero(rows < 0))}.")
    return rows


def on_levels(matrix: Any, axes: Axes, k: int, what: str) -> NamedFactor:
    """A user's matrix in the order of the levels of axis k: by label, where both have labels."""
    name, factor = axes.names[k], NamedFactor(axes.names[k], matrix)
    if factor.size != axes.shape[k]:
        raise InputError(
            f"{what} has {factor.size} rows, and the {name} axis has {axes.shape[k]} levels."
        )
    if factor.labels is None or axes.labels[k] is None:
        return factor
    order = factor.positions(axes.labels[k])
    return NamedFactor(name, factor.matrix[np.ix_(order, order)])


def with_lags(axes: Axes, timed: Iterable[int]) -> Axes:
    """The axes, with the labels of those in `timed` read as times."""
    return replace(axes, lags={**axes.lags, **{k: _lags(axes, k) for k in timed}})


def _lags(axes: Axes, k: int) -> Lags:
    if axes.labels[k] is None:
        return Lags(np.arange(axes.shape[k], dtype=float), "level")
    from kronfit.matrix.samples.lags import read_lags  # pandas is slow to import

    return read_lags(axes, k)


def parameter_count(name: str, m: int) -> int:
    """For the structures that the tests take, less the scale."""
    return {"unstructured": m * (m + 1) // 2 - 1, "diagonal": m - 1, "identity": 0}.get(name, 1)
