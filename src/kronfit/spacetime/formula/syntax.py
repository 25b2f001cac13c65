"""The text of a formula as a tree. Operators bind as in R, and nothing is evaluated here."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from kronfit.errors import InputError, TooLargeError

MAX_LENGTH = 20_000
MAX_NESTING = 25

_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<name>[^\W\d][\w.]*|`[^`]+`)
      | (?P<string>"[^"]*"|'[^']*')
      | (?P<symbol>\*\*|\|\||//|%%|%/%|[<>=!]=|[-+*/^%:|&!~<>=(),\[\]])
      | (?P<other>\S)""",
    re.VERBOSE,
)
_SYNONYMS = {"**": "^", "%%": "%", "%/%": "//"}
_CONSTANTS = {"True": True, "TRUE": True, "False": False, "FALSE": False, "None": None}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_LEVELS = [("|", "||"), ("&",), COMPARISONS, ("+", "-"), ("*", "/"), ("%", "//"), (":",), ("^",)]
_BINDING = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols}


@dataclass(frozen=True, eq=False)
class Node:
    """One piece of a formula. `text` is as it was typed.

    `value` is a constant, the name of a column or function, the symbol of a prefix operator, or
    for a chain such as a + b - c, the symbols between its operands.
    """

    kind: Literal["constant", "name", "call", "list", "group", "prefix", "chain"]
    value: Any
    text: str
    args: tuple["Node", ...] = ()
    keywords: tuple[tuple[str, "Node"], ...] = ()

    @property
    def key(self) -> str:
        """The text with standard spacing, which is equal for equal pieces."""
        parts = [arg.key for arg in self.args]
        if self.kind == "chain":
            return parts[0] + "".join(s + p for s, p in zip(self.value, parts[1:], strict=True))
        inside = ", ".join(parts + [f"{name}={node.key}" for name, node in self.keywords])
        match self.kind:
            case "call":
                return f"{self.value}({inside})"
            case "list":
                return f"[{inside}]"
            case "group":
                return f"({inside})"
            case "prefix":
                return self.value + inside
            case "name":
                return self.value if re.fullmatch(r"[^\W\d][\w.]*", self.value) else self.text
        return self.text

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, keywords apart: those hold constants, never columns."""
        yield self
        for arg in self.args:
            yield from arg.walk()

    def ungrouped(self) -> "Node":
        return self.args[0].ungrouped() if self.kind == "group" else self


def parse(text: str) -> tuple[Node | None, Node]:
    """The two sides of the tilde. The left one may be absent."""
    if not isinstance(text, str):
        raise InputError(
            f"The formula must be text, such as 'y ~ x + ar1(time)', not a {type(text).__name__}."
        )
    if len(text) > MAX_LENGTH:
        raise TooLargeError(
            f"The formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}."
        )
    if "~" not in text:
        raise InputError(
            "The formula has no '~'. Put the response on its left and the terms on its right, "
            "as in 'y ~ x + ar1(time)'."
        )
    parser = _Parser(text)
    left = None if parser.sees("~") else parser.expression(0, 0)
    parser.expect("~")
    right = parser.expression(0, 0)
    if parser.token.kind != "end":
        raise parser.unexpected("an operator such as + or :")
    return left, right


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [
            _Token(str(found.lastgroup), _SYNONYMS.get(found[0], found[0]), *found.span())
            for found in _TOKEN.finditer(text)
        ]
        self.tokens += [_Token("end", "", len(text), len(text))] * 2
        self.at = 0

    @property
    def token(self) -> _Token:
        return self.tokens[self.at]

    def sees(self, *symbols: str) -> bool:
        return self.token.kind == "symbol" and self.token.text in symbols

    def take(self) -> _Token:
        self.at += 1
        return self.tokens[self.at - 1]

    def expect(self, symbol: str) -> None:
        if not self.sees(symbol):
            raise self.unexpected(f"'{symbol}'")
        self.take()

    def since(self, start: int) -> str:
        return re.sub(r"\s*\n\s*", " ", self.text[start : self.tokens[self.at - 1].end])

    def unexpected(self, wanted: str) -> InputError:
        token = self.token
        before = self.text[: token.start].strip()[-40:]
        if token.kind == "end":
            return InputError(f"The formula ends after '{before}', where it needs {wanted}.")
        place = f"after '{before}'" if before else "at its start"
        hint = ""
        if token.kind != "symbol":
            hint = " Put a column name with spaces or signs in backticks, as in `max temp`."
        return InputError(
            f"The formula has {token.text[:40]!r} {place}, where it needs {wanted}.{hint}"
        )

    def expression(self, lowest: int, depth: int) -> Node:
        """Operands joined by operators that bind at level `lowest` or tighter."""
        start = self.token.start
        node = self.operand(depth)
        while self.sees(*_BINDING) and (level := _BINDING[self.token.text]) >= lowest:
            symbols, operands = [], [node]
            while self.sees(*_LEVELS[level]):
                symbols.append(self.take().text)
                if symbols[-1] == "^":  # a^b^c is a^(b^c)
                    operands.append(self.expression(level, depth + 1))
                else:
                    operands.append(self.expression(level + 1, depth))
            node = Node("chain", tuple(symbols), self.since(start), tuple(operands))
        return node

    def operand(self, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise TooLargeError(f"The formula is nested more than {MAX_NESTING} levels deep.")
        if self.token.kind in ("end", "other") or (
            self.token.kind == "symbol" and not self.sees("(", "[", "-", "+", "!")
        ):
            raise self.unexpected("a column, a number or a call")
        kind, text, start, _ = self.take()
        if kind == "number":
            if not math.isfinite(float(text)):
                raise InputError(f"The number {text[:40]} in the formula is too large.")
            return Node("constant", float(text), text)
        if kind == "string":
            return Node("constant", text[1:-1], text)
        if text in _CONSTANTS:
            return Node("constant", _CONSTANTS[text], text)
        if kind == "name" and self.sees("("):
            self.take()
            return self.call(re.sub(r"^(np|numpy)\.", "", text), ")", start, depth)
        if kind == "name":
            return Node("name", text.strip("`"), text)
        if text == "[":
            return self.call("c", "]", start, depth)
        if text == "(":
            inner = self.expression(0, depth + 1)
            self.expect(")")
            return Node("group", None, self.since(start), (inner,))
        inner = self.expression(_BINDING["<" if text == "!" else "^"], depth + 1)
        return Node("prefix", text, self.since(start), (inner,))

    def call(self, name: str, closing: str, start: int, depth: int) -> Node:
        args: list[Node] = []
        keywords: dict[str, Node] = {}
        while not self.sees(closing):
            if self.token.kind == "name" and self.tokens[self.at + 1].text == "=":
                keyword = self.take().text
                if keyword in keywords:
                    raise InputError(f"{name}() is given {keyword}= twice.")
                self.take()
                keywords[keyword] = self.expression(0, depth + 1)
            else:
                args.append(self.expression(0, depth + 1))
            if not self.sees(",", closing):
                raise self.unexpected(f"',' or '{closing}'")
            if self.sees(","):
                self.take()
        self.take()
        node = Node("call", name, self.since(start), tuple(args), tuple(keywords.items()))
        if name == "c" and not keywords:
            return replace(node, kind="list", value=None)
        if name == "Q" and not keywords and [a.kind for a in args] == ["constant"]:
            return Node("name", str(args[0].value), node.text)
        return node
