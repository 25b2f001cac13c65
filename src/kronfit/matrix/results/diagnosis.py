"""A verdict with its evidence, in the user's terms, and what would help."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg

from kronfit.matrix.existence.witness import Evidence, Witness
from kronfit.matrix.general.fitting import Problem
from kronfit.matrix.theory.thresholds import by, sample_size, steps_defined_from
from kronfit.matrix.theory.verdict import Verdict
from kronfit.text import option, plain


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """`dimension` is that of the set of maximisers, and `loglik` the maximum, where known."""

    verdict: Verdict
    witness: Witness | None
    dimension: int | None
    loglik: float | None
    reasons: tuple[str, ...]
    advice: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"Verdict: {self.verdict} ({self.verdict.meaning}).", *self.reasons]
        if self.advice:
            lines += ["What would help:", *(f"  - {line}" for line in self.advice)]
        return "\n".join(lines)

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        witness = self.witness and self.witness.to_dict()
        return plain({**vars(self), "verdict": str(self.verdict), "witness": witness})


def explain(found: Evidence, data: Problem) -> Diagnosis:
    """Why there is no estimate, and what would help."""
    loglik, structure = None, data.structure
    if found.verdict is Verdict.NONUNIQUE:
        assert data.residuals is not None and found.descent is not None
        loglik = data.residuals.loglik(found.descent.objective)
    axes, n = data.samples.axes, data.samples.n
    lost = 0 if data.design.tied else data.design.rank
    free = [k for k, name in enumerate(structure) if name == "unstructured" and axes.shape[k] > 1]
    needed = sample_size(axes.shape, lost).unique
    reasons, advice = [found.reason] if found.reason else [], []
    if found.by_shape:
        whose = "any data" if found.verdict is Verdict.UNBOUNDED else "almost all data"
        reasons.append(
            f"That is so for {whose} of shape {by(axes.shape)} with n = {n}"
            + (f", of which the mean uses up {lost}." if lost else ".")
        )
        if found.verdict is Verdict.UNBOUNDED and n - lost >= steps_defined_from(axes.shape):
            reasons.append("Every flip-flop step is defined, but the steps lead nowhere.")
    elif found.witness is not None:
        reasons.append(found.witness.describe(axes))
    if found.dimension:
        reasons.append(f"The maximisers form a set of dimension {found.dimension}.")
    if found.witness is not None and not found.by_shape:
        advice += _levels_to_drop(found.witness, data)
    for k, levels in found.close.items():
        reasons.append(f"There is very nearly a linear dependence among {axes.spell(k, levels)}.")
        advice.append(f"drop one of {axes.spell(k, levels)}")
    if n < needed and free:
        advice.append(f"more samples: unstructured factors of this shape need n = {needed}")
    elif not advice:
        advice.append("more samples, if they do not share this pattern")
    if found.verdict is Verdict.NONUNIQUE:
        advice.append(f"{option('nonunique', 'any')}, if any one of the maximisers will do")
    if data.variances.any():
        if free:
            k = max(free, key=lambda k: axes.shape[k])
            if found.witness is not None and (dependent := found.witness.dependent_axis()):
                k = dependent[0]
            axis = axes.names[k] if axes.container else k + 1
            advice.append(f"a structured factor, such as {option('structure', {axis: 'ar1'})}")
        advice.append(f"{option('shrinkage', 'cv')}, a penalised estimate that always exists")
    return Diagnosis(
        found.verdict, found.witness, found.dimension, loglik, tuple(reasons), tuple(advice)
    )


def _levels_to_drop(witness: Witness, data: Problem) -> list[str]:
    if (dependent := witness.dependent_axis()) is None:
        return []
    k, basis = dependent
    m, count = basis.shape
    if count == m:
        return []
    # In standard units, and the last of equals first: that is the copy, or the total.
    sizes = np.sqrt(np.moveaxis(data.variances, k, 0).reshape(m, -1).mean(axis=1))
    weights = np.where(sizes > 0, sizes, 1.0) * (1 + 1e-6 * np.arange(m))
    order = scipy.linalg.qr((basis * weights[:, None]).T, mode="r", pivoting=True)[1]
    return [f"drop {data.samples.axes.spell(k, np.sort(order[:count]))}"]
