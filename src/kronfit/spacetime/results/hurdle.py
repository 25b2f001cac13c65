"""Hurdle (delta) models: whether the response is above zero, and then its size (Cragg 1971)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kronfit.arguments import one_of
from kronfit.arrays import Array
from kronfit.errors import NotEstimableError
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.formula.design import Design
from kronfit.spacetime.formula.expansion import is_call, summands
from kronfit.spacetime.formula.syntax import parse
from kronfit.spacetime.results.findings import Checks
from kronfit.spacetime.results.fit import Fit
from kronfit.spacetime.results.result import Result
from kronfit.spacetime.results.summary import Text, wrapped


class Parts(NamedTuple):
    presence: Fit
    positive: Fit


def without_offsets(formula: str) -> str:
    """The formula for presence: an offset scales the amount, not the odds of there being any."""
    left, right = parse(formula)
    parts = list(summands(right, "+"))
    kept = [f"{sign} {node.text}" for sign, node in parts if not is_call(node, ["offset"])]
    if left is None or len(kept) == len(parts):
        return formula
    return f"{left.text} ~ {' '.join(kept).removeprefix('+ ') or 1}"


def rows_of(part: str | None, design: Design, rows: Rows) -> Rows:
    """The rows as one part sees them."""
    if part is None:
        return rows
    assert rows.y is not None
    if (rows.y < 0).any():
        design.fail(rows.y < 0, "a hurdle model needs values of zero or more")
    present = rows.y > 0
    if present.all() or not present.any():
        raise NotEstimableError(
            f"A hurdle model needs both zeros and positive values in {design.response}."
        )
    return (
        rows.take(np.flatnonzero(present))
        if part == "positive"
        else replace(rows, y=present.astype(float))
    )


class HurdleFit(Result):
    """Two independent fits, `parts`. Tables have the part as the first level of their index."""

    def __init__(self, presence: Fit, positive: Fit) -> None:
        self.parts, self.reml = Parts(presence, positive), presence.reml
        self.solver = ", ".join(dict.fromkeys(fit.solver for fit in self.parts))

    @property
    def _factors(self) -> Sequence[Fit]:
        return self.parts

    @property
    def family_name(self) -> str:
        return f"delta_{self.parts.positive.family.name.removeprefix('truncated_')}"

    @property
    def observed(self) -> Array:
        y = self.parts.presence.observed.copy()
        y[y > 0] = self.parts.positive.observed
        return y

    def named_part(self, name: str | None) -> Fit:
        one_of("part", name or "positive", Parts._fields)
        return self.parts[name != "presence"]

    def transformed(self, change: Callable[[Fit], Fit]) -> "HurdleFit":
        return HurdleFit(*map(change, self.parts))

    def _table(self, make: Callable[[Any], pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(
            {part: make(fit) for part, fit in self.parts._asdict().items()}, names=["part"]
        )

    @property
    def coef(self) -> pd.DataFrame:
        return self._table(lambda fit: fit.coef)

    @property
    def params(self) -> pd.DataFrame:
        return self._table(lambda fit: fit.params)

    def check(self) -> Checks:
        own = [f._replace(name=f"{fit.part} {f.name}") for fit in self.parts for f in fit.check()]
        return Checks([*own, *self._calibration()])

    def summary(self) -> Text:
        figures = f"log-likelihood {self.loglik:.3f}; AIC {self.aic:.1f}"
        lines = [f"Hurdle model {self.family_name}: {figures}"]
        lines += [f"Part: {fit.part}\n{fit.summary()}" for fit in self.parts]
        return Text("\n\n".join(lines + wrapped([], Checks(self._calibration()))))

    def to_dict(self) -> dict[str, Any]:
        parts = {part: fit.to_dict() for part, fit in self.parts._asdict().items()}
        return self._figures() | {
            "coef": {part: own["coef"] for part, own in parts.items()},
            "params": [
                {"part": part} | row for part, own in parts.items() for row in own["params"]
            ],
            "check": [finding._asdict() for finding in self.check()],
            "parts": parts,
        }
