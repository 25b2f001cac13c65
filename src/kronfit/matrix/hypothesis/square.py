"""Dependence among the rows and the columns of one square matrix.

The test is that of Volfovsky and Hoff (2015), "Testing for nodal dependence in relational data
matrices". Its statistic ignores the scale of each row and column, so its null law can be simulated.
"""

from functools import partial
from typing import Any

import numpy as np

from kronfit.arguments import one_of
from kronfit.arrays import Array, Seed
from kronfit.errors import InputError
from kronfit.linalg.factor import column_order, real_array
from kronfit.linalg.masked import in_memory
from kronfit.matrix.hypothesis.batch_fit import fit
from kronfit.matrix.hypothesis.montecarlo import MonteCarloTest, Simulation
from kronfit.matrix.hypothesis.patterns import DIAGONAL, UNSTRUCTURED
from kronfit.matrix.hypothesis.subsets import Blocks, NoTestError
from kronfit.matrix.samples.chunked import numeric
from kronfit.matrix.theory.thresholds import by
from kronfit.results import TestResult

METHOD = "Likelihood-ratio test of row and column dependence in one matrix, exact Monte Carlo"


def test_square(
    Y: Any,
    *,
    diagonal: str = "auto",
    simulations: int = 999,
    rng: Seed = 0,
    workers: int | None = None,
) -> TestResult:
    """Test that the entries of one square matrix of mean zero are independent.

    Each row and each column may have its own variance. The diagonal is left out if it has a NaN,
    if it is all zero, or if `diagonal="undefined"`.
    """
    one_of("diagonal", diagonal, ("auto", "undefined"))
    matrix, undefined = _read(Y, diagonal == "undefined")
    test = square_test(len(matrix), undefined)
    _require_invertible(matrix)
    notes = ["The diagonal was treated as undefined."] if undefined else []
    entries = matrix[~np.eye(len(matrix), dtype=bool)]
    if abs(entries.sum()) > 3 * np.sqrt(np.sum(entries**2)):
        notes.append(
            "The entries are far from averaging zero. One matrix cannot tell a common mean from "
            "dependence, and the test counts it as dependence. If it is a mean, subtract it."
        )
    return test.result(
        test.observe(matrix[None]),
        test.null_law(Simulation(simulations, rng, workers)),
        tuple(notes),
        method=METHOD,
        null="the entries are independent, with mean zero",
        assumptions="normal entries, whose variance is a row's part times a column's",
    )


test_square.__test__ = False  # type: ignore[attr-defined]


def square_test(size: int, undefined: bool) -> MonteCarloTest:
    if size < 2 + undefined:
        raise NoTestError(f"The test needs at least {2 + undefined} rows; there are {size}.")
    shape = (size, size)
    return MonteCarloTest(partial(_ratio, undefined), Blocks(shape, shape), 1)


def _ratio(undefined: bool, batch: Array, accuracy: float) -> Array:
    size = batch.shape[-1]
    if undefined:
        batch = batch * (1 - np.eye(size))  # zeros stay zeros when rows and columns are rescaled
    null = fit(batch, [DIAGONAL] * 2, accuracy / size**2)
    free = fit(null.white(), [UNSTRUCTURED] * 2, 0.0)
    return size**2 * np.maximum(null.logdet - null.last_logdet - free.logdet, 0)


def _read(Y: Any, undefined: bool) -> tuple[Array, bool]:
    if hasattr(Y, "iloc") and hasattr(Y, "columns") and (order := column_order(Y.index, Y.columns)):
        Y = Y.iloc[:, order]  # so that the diagonal is the true one
    matrix = in_memory(numeric(Y, "The matrix")).astype(float)
    if matrix.ndim == 3 and len(matrix) == 1:
        matrix = matrix[0]
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise InputError(
            f"This test takes one square matrix, and got shape {by(matrix.shape)}. "
            "For replicated matrices use kf.test_factor."
        )
    own = np.diag(matrix)
    undefined = undefined or bool(np.isnan(own).any()) or not own.any()
    if undefined:
        np.fill_diagonal(matrix, 0)
    real_array(matrix, "The matrix, in which only the diagonal may be undefined,")
    if len(matrix) > 1 and np.array_equal(matrix, matrix.T):
        raise InputError(
            "The matrix is symmetric, so its entries are dependent by construction. "
            "The test is for directed relations."
        )
    return matrix / (np.abs(matrix).max() or 1), undefined


def _require_invertible(matrix: Array) -> None:
    for axis, name in ((1, "Row"), (0, "Column")):
        largest = np.abs(matrix).max(axis=axis, keepdims=True)
        if not largest.all():
            at = int(np.argmin(largest))
            raise NoTestError(f"{name} {at} is all zero. Drop that row and that column.")
        matrix = matrix / largest
    if np.linalg.matrix_rank(matrix) < len(matrix):
        raise NoTestError(
            "The matrix is singular, so the likelihood ratio is infinite. Subtracting the row or "
            "column means does this: subtract at most the overall mean, or a regression."
        )
