"""The design matrix of the fixed effects, with treatment contrasts and full column rank."""

import math
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.labels import find_labels
from kronfit.errors import InputError, TooLargeError
from kronfit.limits import require_memory
from kronfit.linalg.blas import routine
from kronfit.spacetime.formula.cells import Crossing, Recipe, aliased
from kronfit.spacetime.formula.expansion import Formula
from kronfit.spacetime.formula.expressions import Evaluator, reference
from kronfit.spacetime.formula.syntax import Node
from kronfit.text import label_text, listed

MAX_COLUMNS = 5000
# Of columns scaled to unit length. A covariate of 1e9 + N(0, 1) beside an intercept gives 7e-10.
_SINGULAR = 1e-12

_TRUTHS = pd.Index([False, True])


class FixedEffects:
    """The levels and columns of the fitted rows, which new data are then coded by."""

    def __init__(self, formula: Formula, evaluator: Evaluator) -> None:
        self._factors = {key: node for term in formula.fixed for key, node in term.items()}
        self._levels = {
            key: _learn_levels(node, evaluator)
            for key, node in self._factors.items()
            if evaluator.is_category(node)
        }
        self._logical = {
            key
            for key, node in self._factors.items()
            if evaluator.is_logical(node) and np.ptp(evaluator.column(node))
        }
        self._levels |= dict.fromkeys(self._logical, _TRUTHS)
        if key := min(formula.nesting - set(self._levels), default=None):
            raise InputError(
                f"{key} is on the left of a / but is not a category. For a ratio write "
                f"I({key} / ...), and for nesting write C({key}) / ...."
            )
        self._formula = formula
        self._recipes: list[Recipe] = []
        self._sparse: list[Crossing] = []
        self.columns: tuple[str, ...] = ()
        #: Each column's term, counted from 1 so that 0 is the intercept.
        self.owners: list[int] = []
        self.notes: list[str] = []

    def matrix(self, evaluator: Evaluator) -> Array:
        """X for some rows. The first call, on the fitted rows, settles the columns."""
        values = self._values(evaluator)
        if not self.columns:
            plan = self._without_empty_cells(list(self._plan(values)), values)
            self.columns = tuple(name for _, name, _ in plan)
            self.owners, self._recipes = [own for own, *_ in plan], [own for *_, own in plan]
        for cells in self._sparse:
            if (unseen := ~cells.hold(values)).any():
                first = [values[key][unseen.argmax()] for key in cells.keys]
                raise InputError(
                    f"The fit has no rows with {self._cell_name(cells, first)}, and so no "
                    f"coefficient to predict {evaluator.table.name_rows(unseen)} from. Leave such "
                    "rows out, or fit the model without that interaction."
                )
        return self._fill(values, evaluator)

    def _without_empty_cells(
        self, plan: list[tuple[int, str, Recipe]], values: dict[str, Array]
    ) -> list[tuple[int, str, Recipe]]:
        """Leave out one column of an interaction for each combination of levels with no rows."""
        terms = [(), *map(tuple, self._formula.fixed)]
        for last, term in enumerate(terms):
            sizes = {key: len(self._levels[key]) for key in term if key in self._levels}
            if len(sizes) < 2 or not len((cells := Crossing(sizes, values)).empty):
                continue
            columns = [(number, recipe) for number, _, recipe in plan]
            lost = aliased(cells, terms[: last + 1], columns, set(self._levels))
            plan = [column for j, column in enumerate(plan) if j not in lost]
            self._sparse.append(cells)
            names = [self._cell_name(cells, codes) for codes in cells.empty[:3]]
            names += [f"{len(cells.empty) - 3:,} more"] * (len(cells.empty) > 3)
            self.notes.append(
                f"In {':'.join(term)} there are no rows, and so no coefficient, for: "
                f"{'; '.join(names)}."
            )
        return plan

    def _cell_name(self, cells: Crossing, codes: Any) -> str:
        pairs = zip(cells.keys, codes, strict=True)
        return " and ".join(f"{key} = {label_text(self._levels[key][j])}" for key, j in pairs)

    def _values(self, evaluator: Evaluator) -> dict[str, Array]:
        """Codes for each category, and a matrix for each numeric factor."""
        values, width = {}, 0
        for key, node in self._factors.items():
            if key not in self._levels:
                found = evaluator.columns(node)
                values[key] = found if found.ndim == 2 else found[:, None]
                width += values[key].shape[1]
                _limit(width, {key: node})
                _require_room(len(found), width)
                continue
            if key in self._logical:
                found = evaluator.column(node)
                evaluator.table.require(np.isin(found, (0, 1)), f"{node.text} is not true or false")
                values[key] = found.astype(np.intp)
                continue
            labels = evaluator.labels(node)
            codes = find_labels(labels.levels, self._levels[key])
            if (codes < 0).any():
                raise InputError(
                    f"{node.text} has {listed(labels.levels[codes < 0])} in "
                    f"{evaluator.table.name_rows((codes < 0)[labels.codes])}, and the fit has no "
                    f"coefficient for that. It saw {listed(self._levels[key])}. Only a random "
                    "effect, such as iid(group), can predict for new levels."
                )
            values[key] = codes[labels.codes]
        return values

    def _plan(self, values: dict[str, Array]) -> Iterator[tuple[int, str, Recipe]]:
        """Each column's term, counted from 1, with its name and its recipe."""
        spanned = {(frozenset[str](), frozenset[str]())} if self._formula.intercept else set()
        if count := len(spanned):
            yield 0, "Intercept", ()
        for number, term in enumerate(self._formula.fixed, 1):
            categories = [key for key in term if key in self._levels]
            numeric = frozenset(term) - set(categories)
            choices = {key: self._choices(key, values[key]) for key in term}
            _limit(math.prod(map(len, choices.values())), term)
            for coding in _codings(categories, numeric, spanned):
                options = [
                    [
                        (text if key in self._logical else f"{text}[T.{at}]", pick)
                        for text, at, pick in choices[key][1:]
                    ]
                    if coding.get(key) is False
                    else [
                        (f"{text}[{at}]" if at else text, pick) for text, at, pick in choices[key]
                    ]
                    for key in reversed(term)
                    if key in numeric or key in coding
                ]
                count += math.prod(map(len, options))
                _limit(count, term)
                for chosen in product(*options):  # the first factor varies fastest, as in R
                    name = ":".join(text for text, _ in reversed(chosen))
                    yield number, name, tuple(pick for _, pick in chosen)

    def _choices(self, key: str, values: Array) -> list[tuple[str, str, tuple[str, int]]]:
        node = self._factors[key]
        if key in self._levels:
            suffixes = [label_text(level) for level in self._levels[key][: MAX_COLUMNS + 1]]
        else:
            width = values.shape[1]
            suffixes = [str(j + 1) for j in range(width)] if width > 1 else [""]
        text = node.value if node.kind == "name" else node.text
        return [(text, suffix, (key, j)) for j, suffix in enumerate(suffixes)]

    def _fill(self, values: dict[str, Array], evaluator: Evaluator) -> Array:
        shape = len(evaluator.table), len(self._recipes)
        _require_room(*shape)
        X = np.ones(shape, order="F")
        for column, name, recipe in zip(X.T, self.columns, self._recipes, strict=True):
            with np.errstate(all="ignore"):
                for key, j in recipe:
                    column *= values[key] == j if key in self._levels else values[key][:, j]
            if len(recipe) > 1:
                evaluator.table.require(np.isfinite(column), f"{name} is infinite")
        return X


def _learn_levels(node: Node, evaluator: Evaluator) -> pd.Index:
    """The levels of a category, with the baseline first."""
    evaluator.check_category(node)
    levels = evaluator.labels(node).levels
    if len(levels) < 2:
        raise InputError(
            f"{node.text} has the single level {listed(levels)} in the rows used, so its effect "
            "cannot be estimated. Remove it from the formula."
        )
    baseline = reference(node) if node.kind == "call" else None
    if baseline is None:
        return levels
    first = find_labels(pd.Index([baseline]), levels)[0]
    if first < 0:
        raise InputError(f"{node.text}: no level is {baseline!r}. They are {listed(levels)}.")
    return levels[[first, *(j for j in range(len(levels)) if j != first)]]


def _codings(
    categories: list[str],
    numeric: frozenset[str],
    spanned: set[tuple[frozenset[str], frozenset[str]]],
) -> list[dict[str, bool]]:
    """The blocks of columns that a term adds to those `spanned` by earlier terms.

    A term spans the contrasts of every subset of its categories. A new subset joins one that
    lacks a single category, which then keeps all its levels (True) instead of losing one.
    """
    blocks: dict[frozenset[tuple[str, bool]], None] = {}
    for size in range(len(categories) + 1):
        for subset in combinations(categories, size):
            if (numeric, frozenset(subset)) in spanned:
                continue
            spanned.add((numeric, frozenset(subset)))
            block = frozenset((key, False) for key in subset)
            while joins := [k for k in subset[::-1] if block - {(k, False)} in blocks]:
                block -= {(joins[0], False)}
                del blocks[block]
                block |= {(joins[0], True)}
            blocks[block] = None
    return [dict(block) for block in blocks]


def _limit(count: int, term: dict[str, Node]) -> None:
    if count > MAX_COLUMNS:
        raise TooLargeError(
            f"With {':'.join(term)} the fixed effects have more than {MAX_COLUMNS:,} columns, "
            "which is the limit. A category with many levels can be a random effect: iid(column)."
        )


def _require_room(rows: int, width: int) -> None:
    require_memory(
        16.0 * rows * width,  # X, and the values that it is made from
        f"A design matrix of {rows:,} rows and {width:,} columns",
        "Use fewer fixed effects: a category with many levels can be iid(column).",
    )


def check_rank(X: Array, names: tuple[str, ...]) -> None:
    """Raise an error that names the first set of collinear columns."""
    rows, width = X.shape
    if width > rows:
        raise InputError(
            f"The fixed effects have {width:,} columns, and {rows:,} rows cannot estimate them. "
            "Use fewer terms, or make a category with many levels a random effect: iid(column)."
        )
    if not width:
        return
    size = np.maximum(X.max(axis=0), -X.min(axis=0))
    if not size.all():
        raise InputError(
            f"{listed([names[j] for j in np.flatnonzero(size == 0)])} is zero in every row used, "
            "so its coefficient cannot be estimated. Remove it, or merge levels that have no rows."
        )
    R = np.empty((0, width))
    step = max(4 * width, 2**16 // width)
    for start in range(0, rows, step):
        block = np.concatenate([R.T, (X[start : start + step] / size).T], axis=1).T
        R = np.triu(routine("geqrf")(block, lwork=64 * width, overwrite_a=True)[0][:width])
    R /= np.linalg.norm(R, axis=0)

    # Column j of the inverse is the combination of the first j columns that is nearest to zero.
    np.fill_diagonal(R, np.where(R.diagonal() == 0, 1e-20, R.diagonal()))
    inverse = np.abs(routine("trtri")(R)[0])
    sound = inverse.max(axis=0) < 1 / _SINGULAR
    if sound.all():
        return
    last = int(sound.argmin())
    weights = inverse[:last, last]
    others = [names[j] for j in np.flatnonzero(weights > 1e-10 * weights.max())]
    relation = "is constant, like" if others == ["Intercept"] else "is a linear combination of"
    raise InputError(
        f"The fixed effects are collinear: {names[last]!r} {relation} {listed(others, 12)} in the "
        "rows used, so their coefficients cannot be estimated. Remove one of them."
    )


def adds_to(X: Array, column: Array) -> bool:
    """Whether a column is more than a linear combination of X's."""
    size = np.maximum(np.abs(X).max(axis=0, initial=0.0), 1e-300)
    left = column - (X / size) @ np.linalg.lstsq(X / size, column)[0]
    return bool(np.linalg.norm(left) > 1e-7 * np.linalg.norm(column))
