"""The result of a hypothesis test, and the Monte Carlo p-value."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kronfit.arguments import whole_number
from kronfit.errors import TooLargeError
from kronfit.text import plain

MAX_SIMULATIONS = 10_000_000
LEVEL = 0.05  # of the plain sentence only


@dataclass(frozen=True, repr=False)
class TestResult:
    """A test's outcome. It unpacks as SciPy's do: `statistic, pvalue = result`.

    `null` is a clause, such as "the covariance is separable". `mc_error` is the standard error
    that simulation adds to `pvalue`, and is 0 when nothing was simulated. `notes` tell of anything
    done in place of the usual test, and `details` holds figures particular to the method.
    """

    __test__ = False

    statistic: float
    pvalue: float
    method: str
    null: str
    assumptions: str
    mc_error: float = 0.0
    simulations: int = 0
    df: float | None = None
    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_simulations(cls, statistic: float, simulated: ArrayLike, **rest: Any) -> "TestResult":
        """The result of comparing a statistic with draws from its null law; large is extreme."""
        pvalue, error = monte_carlo_pvalue(statistic, simulated)
        count = int(np.size(simulated))
        return cls(float(statistic), pvalue, mc_error=error, simulations=count, **rest)

    @property
    def sentence(self) -> str:
        """The conclusion in plain words."""
        floor = 1 / (self.simulations + 1)
        figure = f"p = {self.pvalue:.3g}"
        if self.simulations and math.isclose(self.pvalue, floor):
            figure += f", the smallest that {self.simulations} simulations can give"
        if self.simulations and floor > LEVEL:
            return f"Too few simulations were run to test at the {LEVEL:.0%} level ({figure})."
        verb = "reject" if self.pvalue <= LEVEL else "do not reject"
        text = (
            f"At the {LEVEL:.0%} level the data {verb} the hypothesis that {self.null} ({figure})."
        )
        if abs(self.pvalue - LEVEL) < 2 * self.mc_error:
            text += " This is within Monte Carlo error of the level: run more simulations."
        return text

    def to_dict(self) -> dict[str, Any]:
        """Every field, and the sentence, as plain Python values."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return plain({**values, "sentence": self.sentence})

    def summary(self) -> str:
        figures = f"statistic {self.statistic:.6g}"
        if self.df is not None:
            figures += f", df {self.df:g}"
        figures += f", p-value {self.pvalue:.3g}"
        if self.simulations:
            figures += f" (Monte Carlo error {self.mc_error:.2g}, {self.simulations} simulations)"
        lines = [self.method, figures, self.sentence, *self.notes, f"Assumes {self.assumptions}."]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)

    def __repr__(self) -> str:
        return self.summary()

    def __iter__(self) -> Iterator[float]:
        return iter((self.statistic, self.pvalue))


def monte_carlo_pvalue(observed: float, simulated: ArrayLike) -> tuple[float, float]:
    """(1 + draws at least as large as `observed`) / (1 + draws), and its standard error.

    Ties to rounding, and draws that failed (NaN), count as large: neither can cause a rejection.
    """
    draws = np.ravel(simulated)
    slack = 1e-10 * abs(observed) if math.isfinite(observed) else 0.0
    larger = draws.size - int(np.count_nonzero(draws < observed - slack))
    pvalue = (1 + larger) / (1 + draws.size)
    return pvalue, math.sqrt(pvalue * (1 - pvalue) / draws.size)


def check_simulations(count: Any, name: str = "simulations") -> int:
    """`count` as an int, if it is an acceptable number of simulations."""
    if whole_number(name, count) > MAX_SIMULATIONS:
        raise TooLargeError(f"{name} is {count:,}, and the limit is {MAX_SIMULATIONS:,}.")
    return int(count)
