"""The axes whose rows are weighted sums of a few nodes: smooths, and effects that vary by group."""

from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.kernels.labelled import Effects
from kronfit.kernels.smooth import Smooth
from kronfit.linalg.blas import threads_for
from kronfit.spacetime.formula.axes import Axis, Coordinates, ascending, distinct_rows
from kronfit.spacetime.formula.expansion import expanded
from kronfit.spacetime.formula.expressions import Evaluator
from kronfit.spacetime.formula.fixed import FixedEffects, check_rank
from kronfit.spacetime.formula.syntax import Node


class Smoothed(Coordinates):
    """The basis is centred over the fitted rows that are `used`, if it is `centred` at all."""

    def __init__(
        self, call: Node, kernel: Smooth, evaluator: Evaluator, used: Array | None, centred: bool
    ) -> None:
        super().__init__(call, kernel, evaluator, False)
        points, index = self.locate(evaluator)
        counts = np.bincount(index, used, len(points))
        try:
            with threads_for(kernel.k or 0):
                self.kernel = kernel.on(points, counts, [arg.text for arg in call.args], centred)
        except InputError as error:
            raise type(error)(f"{call.text}: {error}") from None

    def note(self) -> str | None:
        return None


class Covariates(Axis):
    """The columns of the formula before a bar. Its labels are their names."""

    def __init__(self, call: Node, evaluator: Evaluator) -> None:
        super().__init__(call, Effects(), evaluator)
        self.name, terms = "effect", dict(call.keywords)["terms"]
        self._columns = FixedEffects(expanded(None, terms, ()), evaluator)
        matrix = self._columns.matrix(evaluator)
        try:
            check_rank(matrix, self._columns.columns)
        except InputError as error:
            raise InputError(
                f"In {call.text}: {error}".replace("fixed effects", "effects")
            ) from None

    @property
    def labels(self) -> pd.Index:
        return pd.Index(self._columns.columns, name=self.name)

    def locate(self, evaluator: Evaluator) -> tuple[Array, Array]:
        columns: Any = self._columns.matrix(evaluator).T
        points, _, index = ascending(*distinct_rows(columns))
        return points, index
