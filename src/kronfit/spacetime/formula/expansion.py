"""What the operators of a formula mean: which fixed terms, offsets and random terms it holds."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product
from typing import Any

from kronfit.data.readings import Reading
from kronfit.errors import InputError, TooLargeError
from kronfit.kernels import KERNELS
from kronfit.kernels.labelled import Effects
from kronfit.spacetime.formula.expressions import CATEGORICAL, CONSTANTS, FUNCTIONS
from kronfit.spacetime.formula.syntax import Node, parse
from kronfit.text import option

MAX_TERMS = 1000
MAX_FACTORS = 8

# The factors of one term, in the order typed, by their keys.
Product = dict[str, Node]

#: The call that stands for the left of a bar, as in (1 + x | g). It cannot be typed.
EFFECTS = Effects.name
_TENSOR = (
    "For variables in one unit write s(x, y). For others, scale them first, as in "
    "s(scale(x), scale(y)), or multiply kernels, as in matern(x):matern(y)."
)
_REFUSED = {
    **dict.fromkeys(["te", "ti", "t2"], _TENSOR),
    "cbind": "Put the successes on the left of the ~, and name the column of totals in {trials}.",
}


@dataclass(frozen=True)
class Formula:
    """`nesting` holds the factors on the left of a slash, which have to be categories.

    `others` are the formulas for the family's parameters, by name.
    """

    response: Node | None
    intercept: bool
    fixed: tuple[Product, ...]
    offsets: tuple[Node, ...]
    random: tuple[Product, ...]
    nesting: frozenset[str]
    others: Mapping[str, "Formula"] = field(default_factory=dict)

    @property
    def response_names(self) -> list[str]:
        return names_in([self.response] if self.response else [])

    @property
    def factors(self) -> list[Node]:
        own = factors_of([*self.fixed, *self.random])
        return own + [node for other in self.others.values() for node in other.factors]

    @property
    def predictor_names(self) -> list[str]:
        return names_in([*self.factors, *self.offsets])

    def uses(self, kernels: Mapping[str, Any]) -> dict[str, Reading]:
        """For each name in the formula, what its use says of how to read it."""
        labelled = [name for name, k in kernels.items() if k.domain not in ("coordinates", "time")]
        values = [
            node
            for node in (*self.factors, *self.offsets)
            if not (is_call(node, [*CATEGORICAL, *labelled]) and node.args)
            or node.args[0].kind != "name"
        ]
        as_values = {*self.response_names, *names_in(values)}
        on_axes = names_in(node for node in self.factors if is_call(node, kernels))
        return {
            name: Reading(None if name in as_values else "label", shared=name in on_axes)
            for name in (*self.response_names, *self.predictor_names)
        }


def factors_of(terms: Iterable[Product]) -> list[Node]:
    nodes = (node for term in terms for node in term.values())
    return [one for node in nodes for one in (node.args if is_call(node, [EFFECTS]) else [node])]


def columns_used(*texts: str) -> dict[str, Reading]:
    """The columns that some formulas name, and how to read each."""
    found: dict[str, Reading] = {}
    for text in texts:
        for name, use in read_formula(text, KERNELS).uses(KERNELS).items():
            if name not in CONSTANTS and (name not in found or use.kind is None):
                found[name] = use
    return found


def names_in(nodes: Iterable[Node]) -> list[str]:
    """The columns, and constants such as pi, that some pieces of a formula refer to."""
    return list(dict.fromkeys(n.value for node in nodes for n in node.walk() if n.kind == "name"))


def is_call(node: Node, names: Collection[str]) -> bool:
    return node.kind == "call" and node.value in names


def read_formula(text: str, kernels: Collection[str]) -> Formula:
    """Expand a formula into terms. `kernels` are the names of the calls that are random factors."""
    left, right = parse(text)
    for side in filter(None, (left, right)):
        _check_calls(side, kernels)
    return expanded(left, right, [*kernels, EFFECTS])


def read_other(name: str, text: Any, kernels: Collection[str]) -> Formula:
    """The formula for one of the family's parameters."""
    if not isinstance(text, str):
        raise InputError(f'{option(name)} must be a formula, such as "~ gear".')
    found = read_formula(text if "~" in text else f"~ {text}", kernels)
    if found.response or found.random or found.offsets or not (found.intercept or found.fixed):
        raise InputError(
            f'{option(name)} takes fixed effects alone, with nothing before the ~, as in "~ gear".'
        )
    return found


def expanded(left: Node | None, right: Node, kernels: Collection[str]) -> Formula:
    algebra = _Algebra(kernels)
    intercept = True
    signed = []
    for sign, node in summands(right, "+"):
        if node.kind == "constant" and node.text in ("0", "1"):
            intercept = (node.text == "1") == (sign == "+")
        else:
            signed.append((sign, node))
    terms = algebra.total(signed)
    random = [term for term in terms if any(is_call(n, kernels) for n in term.values())]
    offsets = [n for term in terms for n in term.values() if is_call(n, ["offset"])]
    for node in offsets:
        if len(node.args) != 1 or node.keywords:
            raise InputError(f"{node.text} must hold one expression, as in offset(log(area)).")
    fixed = [term for term in terms if not any(map(algebra.is_special, term.values()))]
    return Formula(
        response=left,
        intercept=intercept,
        fixed=tuple(sorted(fixed, key=len)),
        offsets=tuple(offsets),
        random=tuple(random),
        nesting=frozenset(algebra.nesting),
    )


def _check_calls(root: Node, kernels: Collection[str]) -> None:
    known = [*FUNCTIONS, *kernels, "offset"]
    for node in root.walk():
        if node.kind != "call" or node.value in known:
            continue
        if node.value in _REFUSED:
            advice = _REFUSED[node.value].format(trials=option("trials"))
            raise InputError(f"{node.text} cannot be used. {advice}")
        close = get_close_matches(node.value[:40].lower(), known, n=1)
        raise InputError(
            f"{node.value}() is not a kernel or a function that formulas allow. "
            + (f"Did you mean {close[0]}()? " if close else "")
            + f"The kernels are {', '.join(kernels)}. Compute anything else as a column first."
        )


def check_bars(formula: Formula, kernels: Collection[str]) -> None:
    """Refuse glmmTMB's ar1(t + 0 | g), in which the bar would be a logical or."""
    for node in formula.factors:
        inner = node.args[0].ungrouped() if is_call(node, [*kernels, "exp"]) and node.args else node
        if inner is not node and inner.kind == "chain" and inner.value[0] == "|":
            kernel = "exponential" if node.value == "exp" else node.value
            within, groups = (
                ", ".join(names_in([side])) for side in inner.args[:: len(inner.value)]
            )
            raise InputError(
                f"{node.text} is written as in glmmTMB. Here a group is a factor of its own: write "
                f"{kernel}({within or 'time'}):iid({groups}). Lags then come from the values, and "
                "not from the order of a factor's levels."
            )


def summands(node: Node, sign: str) -> Iterator[tuple[str, Node]]:
    flipped = "-" if sign == "+" else "+"
    if node.kind == "prefix" and node.value != "!":
        yield from summands(node.args[0], sign if node.value == "+" else flipped)
    elif node.kind == "chain" and node.value[0] in ("+", "-"):
        for symbol, operand in zip(("+", *node.value), node.args, strict=True):
            yield from summands(operand, sign if symbol == "+" else flipped)
    else:
        yield sign, node


def _shown(term: Product) -> str:
    return ":".join(node.text for node in term.values())


def _limit(count: int) -> None:
    if count > MAX_TERMS:
        raise TooLargeError(f"The formula expands to more than {MAX_TERMS:,} terms.")


class _Algebra:
    def __init__(self, kernels: Collection[str]) -> None:
        self.kernels = kernels
        self.nesting: set[str] = set()
        self.products = 0

    def is_special(self, node: Node) -> bool:
        """Equal fixed terms are one term. Equal kernels or offsets are not, so never merge."""
        return is_call(node, self.kernels) or is_call(node, ["offset"])

    def expand(self, node: Node) -> list[Product]:
        node = node.ungrouped()
        if node.kind in ("name", "call"):
            by = [value for name, value in node.keywords if name == "by" and is_call(node, ["s"])]
            return [{own.key: own for own in (node, *by)}]
        symbol = node.value[0] if node.kind in ("chain", "prefix") else None
        if symbol in ("+", "-"):
            return self.total(summands(node, "+"))
        if symbol in ("|", "||"):
            return self.group_effect(node)
        if symbol == "^":
            return self.power(node)
        if symbol not in (":", "*", "/"):
            raise InputError(
                f"{node.text} is not a term. Outside a call, + * : and / combine terms; put "
                "arithmetic and comparisons inside I(), as in I(2*x) or I(x > 0)."
            )
        terms = self.expand(node.args[0])
        for symbol, operand in zip(node.value, node.args[1:], strict=True):
            others = self.expand(operand)
            if symbol == ":":
                terms = self.cross(terms, others)
            elif symbol == "*":
                terms = self.distinct(terms + others + self.cross(terms, others))
            else:
                outer = {key: factor for term in terms for key, factor in term.items()}
                self.nesting.update(outer)
                terms = self.distinct(terms + self.cross([outer], others))
        return terms

    def total(self, signed: Iterable[tuple[str, Node]]) -> list[Product]:
        terms: dict[frozenset[str], Product] = {}
        for sign, node in signed:
            for term in self.expand(node):
                if sign == "+":
                    self.add(terms, term)
                elif terms.pop(frozenset(term), None) is None:
                    raise InputError(
                        f"The formula takes away {_shown(term)}, which it does not hold. A minus "
                        "sign removes a term; put a difference inside I(), as in I(a - b)."
                    )
        return list(terms.values())

    def add(self, terms: dict[frozenset[str], Product], term: Product) -> None:
        if frozenset(term) in terms and any(map(self.is_special, term.values())):
            raise InputError(
                f"The formula holds {_shown(term)} twice. Remove one, or if two random terms are "
                'meant, give a kernel in one of them a name, as in name="local".'
            )
        terms.setdefault(frozenset(term), term)
        _limit(len(terms))

    def distinct(self, terms: Iterable[Product]) -> list[Product]:
        found: dict[frozenset[str], Product] = {}
        for term in terms:
            self.add(found, term)
        return list(found.values())

    def cross(self, left: list[Product], right: list[Product]) -> list[Product]:
        self.products += len(left) * len(right)
        _limit(self.products // 30)  # most products of a power are repeats
        return self.distinct(self.product(a, b) for a in left for b in right)

    def product(self, a: Product, b: Product) -> Product:
        for key, node in (a | b).items():
            if is_call(node, ["offset"]):
                raise InputError(f"{node.text} cannot be in an interaction. Add it with +.")
            if key in a and key in b and is_call(node, self.kernels):
                raise InputError(f"{node.text} is twice in one term. Remove one.")
        if len(a | b) > MAX_FACTORS:
            raise TooLargeError(
                f"{_shown(a | b)} is past the limit of {MAX_FACTORS} factors a term."
            )
        return a | b

    def power(self, node: Node) -> list[Product]:
        base, exponent = node.args
        terms = self.expand(base)
        if len(terms) < 2 or exponent.kind != "constant" or not exponent.text.isdecimal():
            raise InputError(f"{node.text} is not a power here. Write I({node.text}).")
        if exponent.value < 1 or any(self.is_special(n) for t in terms for n in t.values()):
            raise InputError(f"{node.text} cannot be expanded. Write out its terms.")
        result = terms
        for _ in range(min(int(exponent.value), len(terms)) - 1):
            result = self.distinct(result + self.cross(result, terms))
        return result

    def group_effect(self, node: Node) -> list[Product]:
        """As in lme4: one bar lets the effects correlate, and two make each term independent."""
        effect, groups = node.args[0], node.args[-1]
        inner = expanded(None, effect, self.kernels)
        if (
            len(node.args) != 2
            or inner.random
            or inner.offsets
            or not (inner.intercept or inner.fixed)
        ):
            raise InputError(
                f"({node.text}) cannot be read. Put the effects that vary before one bar, and the "
                f"groups after it, as in (1 + x | {groups.text})."
            )
        sets: list[Node | None] = [effect] if inner.fixed else [None]
        if node.value[0] == "||":
            sets = [None] if inner.intercept else []
            sets += [parse(f"~ 0 + {_shown(term)}")[1] for term in inner.fixed]
        nesting, terms = set(self.nesting), self.expand(groups)
        self.nesting = nesting  # groups are labels whatever their type
        products = []
        for term, own in product(terms, sets):
            calls = [Node("call", "iid", f"iid({n.text})", (n,)) for n in term.values()]
            if own is not None:
                used = tuple(factors_of(expanded(None, own, ()).fixed))
                text = f"({own.text} | {_shown(term)})"
                calls.append(Node("call", EFFECTS, text, used, (("terms", own),)))
            products.append({call.key: call for call in calls})
        return products
