"""Leave-one-out predictions and their scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.spacetime.posterior.scores import Forecast, log_scores
from kronfit.spacetime.results.findings import Finding
from kronfit.text import option

#: The totals disagree if they differ by both this share and this many standard errors.
MISCALIBRATED = 0.1, 2.0


@dataclass(frozen=True, repr=False, eq=False)
class LeaveOneOut:
    """Each row as the other rows predict it. Sums count each row by its weight."""

    _observed: Array
    _estimate: Array
    _laws: list[Forecast]
    _weights: Array
    _index: pd.Index

    @cached_property
    def rows(self) -> pd.DataFrame:
        """`observed`, `estimate` and `log_score`, under the data's index."""
        scores = log_scores(self._laws, self._observed)
        columns = {"observed": self._observed, "estimate": self._estimate, "log_score": scores}
        return pd.DataFrame(columns, self._index)

    @property
    def elpd(self) -> float:
        """The sum of the log predictive densities. Higher is better."""
        return float(self._weights @ self.rows["log_score"])

    @property
    def se(self) -> float:
        """The standard error of `elpd`, from the scatter of the rows."""
        departures = self.rows["log_score"] - self.elpd / self._weights.sum()
        return float(np.sqrt(self._weights @ departures**2))

    @property
    def calibration(self) -> float:
        """The predictions' total over the observed total; NaN if the response can be negative."""
        total = self._weights @ self._observed
        signed = self._observed.min() < 0 or total == 0
        return np.nan if signed else float(self._weights @ self._estimate / total)

    def finding(self, family: str) -> Finding:
        ratio, errors = self.calibration, self._estimate - self._observed
        if np.isnan(ratio):
            return Finding("calibration", True, "The response has no total to be compared with.")
        errors = np.clip(errors, -1e100, 1e100)
        z = abs(self._weights @ errors) / np.sqrt(self._weights @ errors**2 + 1e-300)
        message = f"Left-out predictions add up to {ratio:.2f} times the observed total."
        if abs(ratio - 1) < MISCALIBRATED[0] or z < MISCALIBRATED[1]:
            return Finding("calibration", True, message)
        other = "delta_gamma" if family == "tweedie" else "nbinom2" if family == "poisson" else None
        return Finding(
            "calibration",
            False,
            f"{message} Totals away from the data are likely to be as far off. The random terms "
            "are probably not normal: look for predictors that explain where the response is "
            "lowest" + (f", or try {option('family', other)}." if other else "."),
        )

    def to_dict(self) -> dict[str, Any]:
        return {"elpd": self.elpd, "se": self.se, "calibration": self.calibration}

    def __repr__(self) -> str:
        text = (
            f"Leave-one-out over {len(self._index):,} rows: elpd {self.elpd:.1f} (se {self.se:.1f})"
        )
        return text + f"; calibration {self.calibration:.3f}" * (not np.isnan(self.calibration))
