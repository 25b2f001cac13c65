"""A transformed response, such as log(y + 1), back in the units of y."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from kronfit.arrays import Array, Rng
from kronfit.errors import InputError
from kronfit.spacetime.families import Family
from kronfit.spacetime.families.base import Values
from kronfit.spacetime.families.quadrature import normal_average
from kronfit.spacetime.formula.expansion import names_in
from kronfit.spacetime.formula.expressions import CONSTANTS, constant
from kronfit.spacetime.formula.syntax import COMPARISONS, Node
from kronfit.text import option

Function = Callable[[Array], Array]


def _root(x: Array, power: float) -> Array:
    return np.maximum(x, 0.0) ** (1 / power)


_INVERSES: dict[str, Function] = {
    "log": np.exp,
    "log2": np.exp2,
    "log10": partial(np.power, 10.0),
    "log1p": np.expm1,
    "sqrt": partial(_root, power=0.5),
    "square": partial(_root, power=2.0),
    "cbrt": lambda x: x**3,
    **dict.fromkeys(["asinh", "arcsinh"], np.sinh),
    **dict.fromkeys(["asin", "arcsin"], lambda x: np.sin(np.clip(x, -np.pi / 2, np.pi / 2))),
    **dict.fromkeys(["logit", "qlogis"], expit),
}
# These select or round values, and leave them in their units.
_SAME_UNITS = ["abs", "round", "floor", "ceil", "ceiling", "sign", "clip", "where", "ifelse"]
_SAME_UNITS += ["minimum", "maximum", "pmin", "pmax"]


@dataclass(frozen=True)
class Transformation:
    """`steps` undo the response `text`, outermost first. One that is None cannot be undone."""

    text: str
    steps: list[Function | None]
    linear: bool

    @classmethod
    def of(cls, response: Node) -> "Transformation":
        """It ends at a column, or where several columns are combined, as in log(catch / hours)."""
        node, linear = response.ungrouped(), True
        steps: list[Function | None] = []
        while node.kind != "name" and (found := _outermost(node)):
            inner, step, straight = found
            node, steps, linear = inner.ungrouped(), [*steps, step], linear and straight
        return cls(response.text, steps, linear)

    def undo(self, x: Array) -> Array:
        for step in self.steps:
            assert step is not None
            x = step(x)
        return x


def _outermost(node: Node) -> tuple[Node, Function | None, bool] | None:
    """The operand that holds the data, the inverse of the operation, and whether that is linear."""
    varying = [arg for arg in node.args if set(names_in([arg])) - set(CONSTANTS)]
    symbols = node.value if node.kind == "chain" else [node.value]
    if len(varying) != 1 or {*symbols} & {*COMPARISONS, *_SAME_UNITS, "&", "|", "!"}:
        return None
    inner, (symbol, *_) = varying[0], symbols
    if symbol == "I" or node.kind == "prefix":
        return inner, np.negative if symbol == "-" else np.positive, True
    if node.kind == "call" and symbol != "power":
        return inner, _INVERSES.get(symbol), False
    if symbol in ("^", "power"):
        power = constant(node.args[-1]) if len(node.args) == 2 and inner is node.args[0] else 0
        return inner, partial(_root, power=power) if power > 0 else None, power == 1
    before = ("", *symbols)[node.args.index(inner)]
    if before == "/" or not {*symbols} <= {*"+-*/"}:
        return inner, None, False

    def at(value: float) -> float:
        args = tuple(Node("constant", value, "") if arg is inner else arg for arg in node.args)
        return constant(Node("chain", node.value, node.text, args))

    intercept, slope = at(0.0), at(1.0) - at(0.0)
    return inner, (lambda x: (x - intercept) / slope) if slope else None, True


class OriginalScale:
    """What predictions need of a family, for the untransformed response.

    Its mean averages the inverse over the family's noise, and is not the inverse of the mean.
    """

    def __init__(self, family: Family, transformation: Transformation) -> None:
        self.family, self.undo, self.edges = family, transformation.undo, family.edges
        self._linear = transformation.linear
        if None in transformation.steps or not (self._linear or family.name == "gaussian"):
            raise InputError(
                f"{transformation.text} cannot be undone to give a mean. That needs the gaussian "
                "family, and a logarithm, root, logit or arcsine. Model the values themselves with "
                f"a link, or use {option('scale', 'response')}."
            )

    def mean(self, eta: Array, values: Values) -> Array:
        centre = self.family.mean(eta, values)
        return (
            self.undo(centre)
            if self._linear
            else normal_average(self.undo, centre, values["dispersion"])
        )

    def expected(self, centre: Array, variance: Array, values: Values) -> Array:
        if self._linear:
            return self.undo(self.family.expected(centre, variance, values))
        if self.family.quadratic:
            return normal_average(self.undo, centre, variance + values["dispersion"])
        return normal_average(partial(self.mean, values=values), centre, variance)

    def expected_slope(self, centre: Array, variance: Array, values: Values) -> Array:
        step = 1e-3 * np.sqrt(variance) + 1e-7 * np.abs(centre) + 1e-100
        above, below = (self.expected(centre + h, variance, values) for h in (step, -step))
        return (above - below) / (2 * step)

    def sample(self, eta: Array, values: Values, trials: Any, rng: Rng) -> Array:
        return self.undo(self.family.sample(eta, values, trials, rng))
