"""Evaluating the expressions of a formula. The tables here are all that a formula can run."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from kronfit.arrays import Array
from kronfit.data.calendars import in_days
from kronfit.data.labels import Labels, code_labels, find_labels
from kronfit.data.table import Table
from kronfit.errors import InputError
from kronfit.spacetime.formula.syntax import COMPARISONS, Node
from kronfit.spacetime.formula.transforms import TRANSFORMS, Transform
from kronfit.text import label_text, listed

CONSTANTS = {"pi": np.pi, "np.pi": np.pi, "numpy.pi": np.pi, "np.e": np.e}


def _logical(test: Callable[..., Any]) -> Callable[..., Any]:
    """A test that gives 0 or 1, and stays undefined where an operand is."""
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, test(a, b))


def _choose(test: Any, yes: Any, no: Any) -> Any:
    return np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no))


_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%": np.mod,
    "//": np.floor_divide,
    "<": _logical(np.less),
    "<=": _logical(np.less_equal),
    ">": _logical(np.greater),
    ">=": _logical(np.greater_equal),
    "==": _logical(np.equal),
    "!=": _logical(np.not_equal),
    "&": _logical(np.logical_and),
    **dict.fromkeys(["|", "||"], _logical(np.logical_or)),
}
_NUMPY = (
    "log log2 log10 log1p exp expm1 sqrt cbrt square abs sign floor ceil "
    "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh radians deg2rad"
)
# Name -> the function and its number of arguments.
_ELEMENTWISE: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), 1) for name in _NUMPY.split()},
    **{f"a{name}": (getattr(np, f"arc{name}"), 1) for name in ("sin", "cos", "tan", "sinh")},
    "I": (np.positive, 1),
    "round": (np.rint, 1),
    "ceiling": (np.ceil, 1),
    **dict.fromkeys(["logit", "qlogis"], (logit, 1)),
    **dict.fromkeys(["expit", "plogis"], (expit, 1)),
    **dict.fromkeys(["minimum", "pmin"], (np.minimum, 2)),
    **dict.fromkeys(["maximum", "pmax"], (np.maximum, 2)),
    "power": (np.power, 2),
    "clip": (np.clip, 3),
    **dict.fromkeys(["where", "ifelse"], (_choose, 3)),
}
CATEGORICAL = ("C", "factor", "as.factor")
FUNCTIONS = (*_ELEMENTWISE, *TRANSFORMS, *CATEGORICAL, "Treatment")


@dataclass
class Learnt:
    """What the fitted rows settle for all later data: transforms, and how columns are read.

    `version` is that of the saved format whose meaning holds. In version 1, logical values and
    packed times are plain numbers, lags are never counted in steps, and text is taken on trust.
    """

    version: int = 2
    transforms: dict[str, Transform] = field(default_factory=dict)
    dates: dict[str, bool] = field(default_factory=dict)
    compared: dict[str, pd.Index] = field(default_factory=dict)


class Evaluator:
    def __init__(self, table: Table, learnt: Learnt) -> None:
        self.table = table
        self.learnt = learnt

    def is_column(self, node: Node) -> bool:
        return node.kind == "name" and node.value in self.table

    def is_category(self, node: Node) -> bool:
        if self.is_column(node):
            return self.table.kind(node.value) in ("text", "category")
        return node.kind == "call" and node.value in CATEGORICAL

    def is_logical(self, node: Node) -> bool:
        """Whether a column or an expression is true or false, and so a category as in R."""
        node = node.ungrouped()
        if self.learnt.version == 1:
            return False
        if node.kind == "call":
            return node.value == "I" and len(node.args) == 1 and self.is_logical(node.args[0])
        if node.kind in ("chain", "prefix"):
            return node.value[0] in (*COMPARISONS, "&", "|", "||", "!")
        return self.is_column(node) and self.table.is_logical(node.value)

    def check_category(self, node: Node) -> None:
        if (
            self.learnt.version > 1
            and node.kind == "name"
            and self.table.kind(node.value) == "text"
        ):
            self.table.check_category(node.value)

    def labels(self, node: Node) -> Labels:
        """The distinct values of a column or an expression."""
        if node.kind == "call" and node.value in CATEGORICAL:
            reference(node)
            return self.labels(node.args[0])
        if self.is_column(node):
            return self.table.labels(node.value)
        return code_labels(self.column(node))

    def column(self, node: Node) -> Array:
        """One finite number for each row."""
        values = self.columns(node)
        if values.ndim > 1:
            raise InputError(f"{node.text} gives several columns, and one is needed here.")
        return values

    def columns(self, node: Node) -> Array:
        """Finite numbers: a vector, or for a basis a matrix, with one row for each row."""
        values = self.unchecked(node)
        finite = np.isfinite(values)
        what = f"Column {node.value!r}" if self.is_column(node) else node.text
        good = finite if values.ndim == 1 else np.logical_and.reduce(finite, axis=1)
        self.table.require(good, f"{what} is infinite or undefined")
        return values

    def unchecked(self, node: Node) -> Array:
        with np.errstate(all="ignore"):
            values = self._transform(node) if _is_transform(node) else self._value(node)
        return values if np.ndim(values) else np.full(len(self.table), values)

    def _value(self, node: Node) -> Any:
        if node.kind == "constant" and isinstance(node.value, float | bool):
            return float(node.value)
        if node.kind == "name":
            return self._named(node.value)
        if node.kind == "group":
            return self._value(node.args[0])
        if node.kind == "prefix":
            value = self._value(node.args[0])
            return (
                _choose(value, 0.0, 1.0) if node.value == "!" else float(f"{node.value}1") * value
            )
        if node.kind == "chain" and node.value[0] != ":":
            return self._chain(node)
        if node.kind == "call" and node.value in _ELEMENTWISE:
            function, count = _ELEMENTWISE[node.value]
            if len(node.args) != count or node.keywords:
                raise InputError(
                    f"{node.text}: {node.value}() takes {count} argument{'s' * (count > 1)}, "
                    "without keywords."
                )
            return function(*[self._value(arg) for arg in node.args])
        if _is_transform(node) and (values := self._transform(node)).ndim == 1:
            return values
        raise InputError(
            f"{node.text} is not a number, so it cannot be used inside an expression. Kernels, "
            "offsets, categories and spline bases are terms: join them with + or :."
        )

    def _named(self, name: str) -> Any:
        if name not in self.table:
            if name not in CONSTANTS:
                raise InputError(
                    f'{name} stands where a constant is needed. Put text in quotes: "{name}".'
                )
            return CONSTANTS[name]
        is_date = self.table.kind(name) == "date"
        if self.learnt.dates.setdefault(name, is_date) != is_date and len(self.table):
            held = "dates" if self.learnt.dates[name] else "numbers"
            raise InputError(f"Column {name!r} held {held} in the fit, so it must do so here.")
        return self.table.numbers(name)

    def _chain(self, node: Node) -> Any:
        if node.value[0] in COMPARISONS:
            if len(node.args) > 2:
                raise InputError(f"{node.text} chains comparisons. Join them with &.")
            if any(isinstance(a.value, str) and a.kind == "constant" for a in node.args):
                return self._compare_with_text(node)
        value = self._value(node.args[0])
        for symbol, operand in zip(node.value, node.args[1:], strict=True):
            value = _OPERATORS[symbol](value, self._value(operand))
        return value

    def _compare_with_text(self, node: Node) -> Array:
        (symbol,), (column, text) = node.value, node.args
        if not self.is_column(column):
            raise InputError(f'{node.text} must have a column on its left, as in sex == "F".')
        if self.learnt.dates.get(column.value, self.table.kind(column.value) == "date"):
            if not pd.notna(day := pd.to_datetime(text.value, format="ISO8601", errors="coerce")):
                raise InputError(f'{node.text}: write the date as in "2020-03-31".')
            zone = getattr(self.table.dtype(column.value), "tz", None)
            day = day.tz_convert(zone) if zone and day.tz and self.learnt.version > 1 else day
            return _OPERATORS[symbol](self._named(column.value), in_days(pd.Index([day]))[0])
        if symbol not in ("==", "!="):
            raise InputError(f"{node.text}: labels can be compared only with == and !=.")
        labels = self.table.labels(column.value)
        known = self.learnt.compared.setdefault(column.value, labels.levels)
        code = find_labels(pd.Index([text.value]), known)[0]
        if code < 0:
            raise InputError(
                f"{node.text}: no row of {column.value!r} is {text.text}. "
                f"It holds {listed(labels.levels)}."
            )
        same = find_labels(labels.levels, known) == code
        return np.append(same == (symbol == "=="), np.nan)[labels.codes]

    def _transform(self, node: Node) -> Array:
        learn = TRANSFORMS[node.value]
        options = [constant(arg) for arg in node.args[1:]]
        keywords = {name: constant(value) for name, value in node.keywords}
        try:
            inspect.signature(learn).bind(node.args[0], *options, **keywords)
        except (TypeError, IndexError):
            usage = ", ".join(inspect.signature(learn).parameters)
            raise InputError(f"{node.text} does not match {node.value}({usage}).") from None
        x = self.column(node.args[0])
        if node.key not in self.learnt.transforms:
            try:
                self.learnt.transforms[node.key] = learn(x, *options, **keywords)
            except ValueError as error:  # ours, or SciPy's for knots that overflow
                kind = type(error) if isinstance(error, InputError) else InputError
                raise kind(f"{node.text}: {str(error).rstrip('.')}.") from error
        return self.learnt.transforms[node.key](x)


def _is_transform(node: Node) -> bool:
    return node.kind == "call" and node.value in TRANSFORMS


def constant(node: Node) -> Any:
    """The value of a keyword: a number, text, True, False, None, or a list of them."""
    if node.kind == "constant":
        return node.value
    if node.kind == "list":
        return [constant(arg) for arg in node.args]
    if any(map(_is_transform, node.walk())):
        raise InputError(f"{node.text} stands where a constant is needed. Write its value.")
    with np.errstate(all="ignore"):
        value = float(Evaluator(Table(pd.DataFrame()), Learnt())._value(node))
    if not np.isfinite(value):
        raise InputError(f"{node.text} is not a finite number.")
    return value


def reference(node: Node) -> str | None:
    """The baseline that C(g, ref="b") or C(g, Treatment("b")) asks for."""
    options = [*node.args[1:], *(value for _, value in node.keywords)]
    if node.args and not options:
        return None
    if node.args and len(options) == 1 and {k for k, _ in node.keywords} <= {"ref", "reference"}:
        option = options[0]
        if option.kind == "call" and option.value == "Treatment":
            return reference(Node("call", "C", node.text, (node, *option.args), option.keywords))
        return label_text(constant(option))
    raise InputError(f'{node.text}: write C(column), or C(column, ref="baseline").')
