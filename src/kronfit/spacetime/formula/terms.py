"""A random term: its kernels and their axes, its options, and any covariate that multiplies it."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from kronfit.arguments import number
from kronfit.data.calendars import Written
from kronfit.data.graphs import adjacency, edge_list, labelled_matrix
from kronfit.errors import InputError
from kronfit.kernels import KERNELS, Kernel
from kronfit.spacetime.fields.rows import TermRows
from kronfit.spacetime.formula.axes import Axis, Coordinates, Levels, Times
from kronfit.spacetime.formula.expansion import Product, is_call
from kronfit.spacetime.formula.expressions import FUNCTIONS, Evaluator, constant
from kronfit.spacetime.formula.syntax import Node
from kronfit.text import listed, option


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
                if name in (*KERNELS, *FUNCTIONS, "offset", "c", "Q"):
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
class Term:
    """`variance` is a value held fixed. `slopes` are the covariates that multiply the field."""

    label: str
    axes: tuple[Axis, ...]
    variance: float | None = None
    knots: int | Literal["auto"] | None = "auto"
    slopes: tuple[Node, ...] = ()

    def rows(self, evaluator: Evaluator) -> TermRows:
        points, index = zip(*(axis.locate(evaluator) for axis in self.axes), strict=True)
        multiplier = None
        if self.slopes:
            with np.errstate(all="ignore"):
                multiplier = np.prod([evaluator.column(node) for node in self.slopes], axis=0)
            evaluator.table.require(np.isfinite(multiplier), f"{self.label} is infinite")
        return TermRows(points, index, multiplier)


def read_term(product: Product, objects: Objects, evaluator: Evaluator) -> Term:
    label = ":".join(product)
    axes: list[Axis] = []
    slopes, options = [], {}
    for node in product.values():
        if not is_call(node, objects.kernels):
            slopes.append(_slope(node, label, evaluator))
            continue
        keywords = {name: _keyword(name, value) for name, value in node.keywords}
        spatial = objects.kernels[node.value].domain == "coordinates"
        for name in ("name", "variance", "knots")[: 2 + spatial]:
            if name in keywords and name in options:
                raise InputError(f"{label} is given {name}= twice. A term has only one.")
            if name in keywords:
                options[name] = keywords.pop(name)
        axes.append(_axis(node, keywords, objects, evaluator))
        if repeats := sum(axis.call.args[0].key == node.args[0].key for axis in axes[:-1]):
            axes[-1].name += f" ({repeats + 1})"  # the axes of a Kronecker product need own names
    return _with_options(Term(label, tuple(axes), slopes=tuple(slopes)), options)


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


def _axis(call: Node, keywords: dict[str, Any], objects: Objects, evaluator: Evaluator) -> Axis:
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

    def make(*data: Any) -> Kernel:
        try:
            inspect.signature(kind.__init__).bind(None, *data, **keywords)
        except TypeError as error:
            raise InputError(f"{call.text} has a wrong keyword: {error}.") from error
        return kind(*data, **keywords)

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
