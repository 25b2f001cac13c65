"""Which rows each round of a cross-validation fits to, and which it holds out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import dijkstra

from kronfit.arguments import whole_number
from kronfit.arrays import Array, Rng
from kronfit.errors import InputError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.axes import Axis, Coordinates, Levels, Times
from kronfit.spacetime.formula.design import Design
from kronfit.text import listed

SCHEMES = ("row", "site", "block", "time")


class Folds(NamedTuple):
    """Round k holds out the rows whose `code` is k, and is called `labels[k]`.

    It fits to all other rows or, given a `horizon`, to those with a code of k - horizon or less.
    """

    code: Array
    labels: list[Any]
    horizon: int | None = None

    def training(self, k: int) -> Array:
        return self.code != k if self.horizon is None else self.code <= k - self.horizon


class Located(NamedTuple):
    """An axis, its points that have data, and each row's point."""

    axis: Axis
    used: Array
    points: Array
    point: Array


def make_folds(
    design: Design,
    rows: Rows,
    by: Any,
    count: int,
    axis: str | None,
    horizon: int,
    rng: Rng,
) -> Folds:
    if not isinstance(by, str):
        return _given(by, design, rows)
    if by not in SCHEMES:
        raise InputError(
            f"by= must be one of {listed(SCHEMES)}, or a fold label for each row, such as "
            f"data[{by!r}]; got {by!r}."
        )
    whole_number("folds", count, 1 + (by != "time"))
    whole_number("horizon", horizon)
    labels = list(range(1, count + 1)) if count <= len(rows.kept) else []
    if by == "row":
        _require(len(rows.kept), count, "rows")
        return Folds(rng.permutation(len(rows.kept)) % count, labels)
    where = _find_axis(design, rows, by, axis)
    if by == "time":
        return _future(where, count, horizon)
    _require(len(where.used), count, f"distinct values of {where.axis.name}")
    code = rng.permutation(len(where.used)) % count if by == "site" else _blocks(where, count)
    return Folds(code[where.point], labels)


def _require(have: int, need: int, what: str) -> None:
    if have < need:
        raise InputError(f"These folds need {need} {what}, and there are {have}. Lower folds=.")


def _given(by: Any, design: Design, rows: Rows) -> Folds:
    if np.shape(by) != (len(design.frame),):
        raise InputError(f"by= must hold one fold label for each of {len(design.frame)} rows.")
    if isinstance(by, pd.Series) and not by.index.equals(design.frame.index):
        raise InputError("by= has another index than the data. Give it in the data's own order.")
    code, labels = pd.factorize(pd.Series(by).iloc[rows.kept], sort=True)
    if code.min() < 0 or len(labels) < 2:
        raise InputError("by= must give every row a fold label, and hold two or more labels.")
    return Folds(code, list(labels))


def is_time(axis: Axis) -> bool:
    return isinstance(axis, Times) or axis.kernel.domain == "time"


def _is_map(axis: Axis) -> bool:
    return axis.kernel.laplacian is not None or len(axis.call.args) > 1


def _find_axis(design: Design, rows: Rows, by: str, name: str | None) -> Located:
    """The named axis, or else the only one that is plainly of the kind that `by` needs."""
    found = [
        (axis, term.axes, points, index)
        for term, placed in zip(design.terms, rows.terms, strict=True)
        for axis, points, index in zip(term.axes, placed.points, placed.index, strict=True)
    ]
    names = list(dict.fromkeys(entry[0].name for entry in found))
    own, other = (is_time, _is_map) if by == "time" else (_is_map, is_time)
    rules: Sequence[Callable[[Axis, Sequence[Axis]], bool]] = (
        lambda axis, term: own(axis),
        lambda axis, term: not other(axis) and any(map(other, term)),
        lambda axis, term: by != "time" and not other(axis),
    )
    if name is not None:
        rules = (lambda axis, term: axis.name.replace(" ", "") == str(name).replace(" ", ""),)
    matches = next(filter(None, ([e for e in found if rule(*e[:2])] for rule in rules)), [])
    if len({entry[0].name for entry in matches}) != 1:
        raise InputError(
            f'by="{by}" needs to know which axis of the random terms to split. Name it in axis= '
            f"(the model has {listed(names) or 'none'}), or give by= a fold label for each row."
        )
    axis, _, points, index = min(matches, key=lambda entry: not own(entry[0]))
    used, index = np.unique(index, return_inverse=True)
    return Located(axis, used, points[used], index)


def _future(where: Located, count: int, horizon: int) -> Folds:
    labels = where.axis.labels[where.used]
    if _is_map(where.axis) or (isinstance(where.axis, Levels) and labels.dtype.kind not in "iufM"):
        raise InputError(f'by="time" needs numbers or dates, and {where.axis.name} has no order.')
    _require(len(labels), count + horizon + 1, f"distinct values of {where.axis.name}")
    order = labels.argsort() if isinstance(where.axis, Levels) else np.arange(len(labels))
    code = np.argsort(order) - (len(labels) - count)
    return Folds(code[where.point], labels[order[-count:]].tolist(), horizon)


def _blocks(where: Located, count: int) -> Array:
    """Compact blocks with near-equal numbers of sites, by cutting across the longest direction."""
    kernel = where.axis.kernel
    if kernel.laplacian is None and not isinstance(where.axis, Coordinates | Times):
        raise InputError(
            f'by="block" needs coordinates or a graph, and {where.axis.name} has neither. '
            'Use by="site", or give by= a fold label for each row.'
        )

    def distances(origin: int, members: Array) -> Array:
        if kernel.laplacian is None:
            return np.linalg.norm(where.points[members] - where.points[origin], axis=1)
        steps = dijkstra(abs(kernel.laplacian), indices=where.used[origin], unweighted=True)
        return steps[where.used[members]]

    def farthest(origin: int, members: Array) -> int:
        away = distances(origin, members)
        return int(members[np.argmax(np.where(np.isfinite(away), away, -1))])

    code = np.empty(len(where.used), dtype=np.intp)
    pending = [(np.arange(len(where.used)), 0, count)]
    while pending:
        members, first, blocks = pending.pop()
        if blocks == 1:
            code[members] = first
            continue
        one_end = farthest(members[len(members) // 2], members)
        near = distances(one_end, members)
        far = distances(farthest(one_end, members), members)
        # Areas in another component of the graph are infinitely far, and go last.
        members = members[
            np.argsort(near**2 - np.where(np.isfinite(far), far, 0) ** 2, kind="stable")
        ]
        half = blocks // 2
        cut = len(members) * half // blocks
        pending += [(members[:cut], first, half), (members[cut:], first + half, blocks - half)]
    return code
