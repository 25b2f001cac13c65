"""A random term: its kernels and their axes, its options, and any covariate that multiplies it."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from kronfit.arguments import number
from kronfit.arrays import Array
from kronfit.data.calendars import Written
from kronfit.data.graphs import adjacency, edge_list, labelled_matrix
from kronfit.data.labels import find_labels
from kronfit.errors import InputError, TooLargeError
from kronfit.kernels import KERNELS, Kernel
from kronfit.kernels.radial import STRETCHES, Radial
from kronfit.kernels.smooth import Smooth
from kronfit.spacetime.fields.rows import TermRows
from kronfit.spacetime.formula.axes import Axis, Coordinates, Levels, Times
from kronfit.spacetime.formula.bases import Covariates, Smoothed
from kronfit.spacetime.formula.expansion import EFFECTS, Product, is_call
from kronfit.spacetime.formula.expressions import FUNCTIONS, Evaluator, constant
from kronfit.spacetime.formula.syntax import Node
from kronfit.text import label_text, listed, option

REPLACEABLE = "s", "rw2", "factors"  # saved fits may have kernels of their own by these names
MAX_SMOOTHS = 50


class Objects:
    """What a formula can refer to by name. `used` gathers the plain forms of those it does."""

    def __init__(self, objects: Any, neighbours: Any) -> None:
        if objects is not None and not isinstance(objects, Mapping):
            raise InputError('objects= must be a dict, such as {"roads": edges}.')
        self.given = dict(objects or {})
        if neighbours is not None:
            self.given["neighbours"] = neighbours
        self.used: dict[str, Any] = {}
        self.kernels = dict(KERNELS)
        for name, value in self.given.items():
            if isinstance(value, type) and issubclass(value, Kernel):
                if name in (*KERNELS, *FUNCTIONS, "offset", "c", "Q") and name not in REPLACEABLE:
                    raise InputError(f"Your kernel cannot be called {name}: that name is taken.")
                self.kernels[name] = value

    def plain(self, name: Any, call: Node, keyword: Literal["graph", "matrix"]) -> Any:
        if not isinstance(name, str) or name not in self.given:
            if name == "neighbours":
                raise InputError(
                    f"{call.text} needs a graph. Pass {option('neighbours')}, a two-column table "
                    "of the pairs of areas that are neighbours."
                )
            raise InputError(
                f'{call.text} needs {keyword}="name", where objects={{"name": ...}} holds that '
                f"{keyword}. The objects given are: {listed(list(self.given))}."
            )
        if keyword == "graph":
            self.used[name] = edge_list(self.given[name], name, str(call.args[0].value))
        else:
            self.used[name] = labelled_matrix(self.given[name], name)
        return self.used[name]


@dataclass(frozen=True)
class Level:
    """The one with this `code`, of the `levels` of a category."""

    node: Node
    levels: pd.Index
    code: int

    def rows(self, evaluator: Evaluator) -> Array:
        """1 in the rows that have it, and 0 in the others."""
        labels = evaluator.labels(self.node)
        codes = find_labels(labels.levels, self.levels)
        if (codes < 0).any():
            raise InputError(
                f"{self.node.text} has {listed(labels.levels[codes < 0])}, and the fit has no "
                f"smooth for that. It saw {listed(self.levels)}."
            )
        return (codes == self.code)[labels.codes].astype(float)


@dataclass(frozen=True)
class Term:
    """`variance` is a value held fixed. `slopes` are the covariates that multiply the field.

    `ties` gives names to parameters that are shared, by their axis, or None for the variance, and
    their own name. With a `level`, the term is confined to the rows that have it.
    """

    label: str
    axes: tuple[Axis, ...]
    variance: float | None = None
    knots: int | Literal["auto"] | None = "auto"
    slopes: tuple[Node, ...] = ()
    ties: Mapping[tuple[int | None, str], str] = field(default_factory=dict)
    level: "Level | None" = None

    @property
    def smooth(self) -> bool:
        """Whether it is a curve or a surface alone, and so counts as a fixed effect."""
        return all(isinstance(axis, Smoothed) for axis in self.axes)

    @property
    def nodes(self) -> list[Node]:
        """The pieces of the formula that it reads."""
        by = [self.level.node] if self.level else []
        return [*(axis.call for axis in self.axes), *self.slopes, *by]

    def rows(self, evaluator: Evaluator) -> TermRows:
        points, index = zip(*(axis.locate(evaluator) for axis in self.axes), strict=True)
        multiplier = self.level.rows(evaluator) if self.level else None
        if self.slopes:
            with np.errstate(all="ignore"):
                multiplier = np.prod([evaluator.column(node) for node in self.slopes], axis=0)
            evaluator.table.require(np.isfinite(multiplier), f"{self.label} is infinite")
        return TermRows(points, index, multiplier)

    def unpenalised(self, rows: TermRows) -> list[tuple[str, Array]]:
        """The named columns that the term's kernels add to the fixed effects."""
        columns = []
        for axis, points, index in zip(self.axes, rows.points, rows.index, strict=True):
            for name, values in axis.unpenalised(points).items():
                if np.shape(values) != (len(points),) or not np.isfinite(values).all():
                    raise InputError(
                        f"The unpenalised column {name!r} of {axis.call.text} must have one "
                        "finite value for each point."
                    )
                scale = 1.0 if rows.multiplier is None else rows.multiplier
                columns.append((f"{self.label}[{name}]", np.asarray(values)[index] * scale))
        return columns


def read_terms(product: Product, objects: Objects, evaluator: Evaluator) -> list[Term]:
    """One term or, for a smooth by a category, one for each level."""
    nodes = list(product.values())
    smooths = [n for n in nodes if is_call(n, ["s"]) and objects.kernels["s"] is Smooth]
    by = [node for node in nodes if evaluator.is_category(node) or evaluator.is_logical(node)]
    if not (len(smooths) == len(by) == 1 and len(nodes) == 2):
        return [_term(_label(nodes), nodes, objects, evaluator, None)]
    evaluator.check_category(by[0])
    if len(levels := evaluator.labels(by[0]).levels) > MAX_SMOOTHS:
        raise TooLargeError(
            f"{_label(nodes)} would be {len(levels):,} smooths, and the limit is {MAX_SMOOTHS}. "
            f"For curves that share their smoothness, multiply the smooth by iid({by[0].text})."
        )
    terms = [
        _term(_label(nodes), smooths, objects, evaluator, Level(by[0], levels, code))
        for code in range(len(levels))
    ]
    named = zip(terms, map(label_text, levels), strict=True)
    return [replace(term, label=f"{term.label}[{level}]") for term, level in named]


def _label(nodes: Sequence[Node]) -> str:
    """Without the factors that another's text already shows."""
    shown = {value.key for node in nodes for name, value in node.keywords if name == "by"}
    if bars := [node.text for node in nodes if is_call(node, [EFFECTS])]:
        shown |= {node.key for node in nodes if is_call(node, [EFFECTS, "iid"])}
    return ":".join([*bars, *(node.key for node in nodes if node.key not in shown)])


def _term(
    label: str, nodes: Sequence[Node], objects: Objects, evaluator: Evaluator, level: Level | None
) -> Term:
    axes: list[Axis] = []
    options: dict[str, Any] = {}
    ties: dict[tuple[int | None, str], str] = {}
    kernels = [*objects.kernels, EFFECTS]
    slopes = [_slope(node, label, evaluator) for node in nodes if not is_call(node, kernels)]
    for node in (node for node in nodes if is_call(node, kernels)):
        if node.value == EFFECTS:
            axes.append(Covariates(node, evaluator))
            continue
        kind = objects.kernels[node.value]
        given = [
            (name, value) for name, value in node.keywords if kind is not Smooth or name != "by"
        ]
        keywords = {name: _keyword(name, value) for name, value in given}
        for name in ("name", "variance", "knots")[: 2 + (kind.domain == "coordinates")]:
            if name in keywords and name in options:
                raise InputError(f"{label} is given {name}= twice. A term has only one.")
            if name in keywords:
                options[name] = keywords.pop(name)
        for name in [*kind.bounds, *(("range", *STRETCHES) if issubclass(kind, Radial) else ())]:
            if isinstance(keywords.get(name), str):
                ties[len(axes), name] = keywords.pop(name)
        axes.append(_axis(node, keywords, objects, evaluator, level, not slopes))
        if repeats := sum(axis.call.args[0].key == node.args[0].key for axis in axes[:-1]):
            axes[-1].name += f" ({repeats + 1})"  # the axes of a Kronecker product need own names
    if isinstance(options.get("variance"), str):
        ties[None, "variance"] = options.pop("variance")
    for name in ties.values():
        if not name.isidentifier():
            raise InputError(
                f"In {label}, {name!r} is in quotes, so it would name a shared parameter. Write a "
                'number without quotes, or a name such as "r".'
            )
    return _with_options(
        Term(label, tuple(axes), slopes=tuple(slopes), ties=ties, level=level), options
    )


def _keyword(name: str, node: Node) -> Any:
    if name in ("name", "graph", "matrix", "unit", "weeks") and node.kind == "name":
        return node.value
    return constant(node)


def _slope(node: Node, label: str, evaluator: Evaluator) -> Node:
    if evaluator.is_category(node):
        evaluator.check_category(node)
        inner = node.args[0] if node.args else node
        raise InputError(
            f"In {label}, {node.text} is a category, and only numbers can multiply a random "
            f"term. For an independent copy of the field at each level, write iid({inner.text})."
        )
    return node


def _with_options(term: Term, options: dict[str, Any]) -> Term:
    name, knots = options.get("name", term.label), options.get("knots", "auto")
    if not isinstance(name, str) or not name.strip():
        raise InputError(f'{term.label}: name= must be text, as in name="local".')
    if isinstance(knots, float) and knots.is_integer() and 2 <= knots < 2**31:
        knots = int(knots)
    elif knots not in (None, "auto"):
        raise InputError(f'{term.label}: knots= must be a whole number above 1, None or "auto".')
    variance = options.get("variance")
    if variance is not None:
        variance = number(f"variance of {term.label}", variance, 0.0, math.inf)
    return replace(term, label=name, variance=variance, knots=knots)


def _axis(
    call: Node,
    keywords: dict[str, Any],
    objects: Objects,
    evaluator: Evaluator,
    level: Level | None,
    centred: bool,
) -> Axis:
    kind: Any = objects.kernels[call.value]
    if kind is not KERNELS.get(call.value):
        objects.used[call.value] = kind
    columns = [[n for n in arg.walk() if evaluator.is_column(n)] for arg in call.args]
    if not columns or not all(columns) or (kind.domain != "coordinates" and len(columns) > 1):
        wanted = "one or more columns" if kind.domain == "coordinates" else "one column"
        raise InputError(
            f"{call.text}: {call.value}() takes {wanted}, not in quotes, and its other arguments "
            "by keyword. Join factors over different columns with :, as in iid(site):ar1(time)."
        )

    def make(*data: Any) -> Any:
        try:
            inspect.signature(kind.__init__).bind(None, *data, **keywords)
        except TypeError as error:
            raise InputError(f"{call.text} has a wrong keyword: {error}.") from error
        return kind(*data, **keywords)

    if kind is Smooth:
        return Smoothed(call, make(), evaluator, level.rows(evaluator) if level else None, centred)
    if kind.domain == "areas":
        name = keywords.pop("graph", "neighbours")
        labels, links = adjacency(objects.plain(name, call, "graph"))
        return Levels(call, make(links), evaluator, labels, f"the graph ({name})")
    if kind.domain == "matrix":
        name = keywords.pop("matrix", None)
        matrix = objects.plain(name, call, "matrix")
        return Levels(call, make(matrix.to_numpy()), evaluator, matrix.index, f"the matrix {name}")
    if kind.domain == "labels":
        return Levels(call, make(), evaluator)
    first = call.args[0]
    single = len(call.args) == 1 and evaluator.is_column(first)
    if single and ({"unit", "weeks"} & set(keywords) or _holds_dates(first.value, evaluator)):
        unit, weeks = keywords.pop("unit", None), keywords.pop("weeks", None)
        return Times(call, make(), evaluator, unit, weeks)
    geographic = keywords.pop("geographic", None)
    return Coordinates(call, make(), evaluator, geographic)


def _holds_dates(name: str, evaluator: Evaluator) -> bool:
    """Whether a column needs a clock: it holds dates, labels, or times such as 20200131."""
    if evaluator.table.kind(name) != "number":
        return True
    distinct = pd.unique(evaluator.table.numbers(name))
    return evaluator.learnt.version > 1 and Written.is_packed(distinct)
