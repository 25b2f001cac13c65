"""A verdict with its evidence, in the user's terms, and what would help."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kronfit.errors import InputError
from kronfit.linalg import unfold
from kronfit.matrix.existence.span import find_span, redundant_levels
from kronfit.matrix.existence.witness import Evidence, Witness
from kronfit.matrix.general.fitting import Problem
from kronfit.matrix.general.structures import STRUCTURES, with_lags
from kronfit.matrix.samples.chunked import Axes
from kronfit.matrix.theory.thresholds import by, sample_size, steps_defined_from
from kronfit.matrix.theory.verdict import Verdict
from kronfit.text import option, plain

_ONE_DEPENDENCE = 8  # levels; among more than these, dropping one is unlikely to be enough
_EXACT = 1e-9  # the size of a zero block that owes nothing to the rounding of the digits
#: Words that name an axis whose levels are in order, as AR(1) needs them to be.
_ORDERED = re.compile(r"time|date|day|week|month|year|hour|visit|lag|\bage\b|^t$", re.IGNORECASE)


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


def explain(found: Evidence, data: Problem, within_span: bool) -> Diagnosis:
    """Why there is no estimate, and what would help. `within_span` means that rank was "auto"."""
    loglik = None
    if found.verdict is Verdict.NONUNIQUE:
        assert data.residuals is not None and found.descent is not None
        loglik = data.residuals.loglik(found.descent.objective)
    axes, n = data.samples.axes, data.samples.n
    lost = 0 if data.design.tied else data.design.rank
    reasons = [found.reason] if found.reason else []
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
        if found.witness.error > _EXACT:
            reasons.append("That holds to the precision with which the data were recorded.")
    if found.dimension:
        reasons.append(f"The maximisers form a set of dimension {found.dimension}.")
    for k, levels in found.close.items():
        reasons.append(f"There is very nearly a linear dependence among {axes.spell(k, levels)}.")
    advice = tuple(_advice(found, data, within_span))
    return Diagnosis(found.verdict, found.witness, found.dimension, loglik, tuple(reasons), advice)


def _advice(found: Evidence, data: Problem, within_span: bool) -> Iterator[str]:
    axes, design = data.samples.axes, data.design
    if not data.variances.any():
        yield "more samples, or a simpler mean: nothing varies about this one"
        return
    dependent = found.witness.dependent_axis() if found.witness and not found.by_shape else None
    involved = [*([dependent[0]] if dependent else []), *found.close]
    spanned = all(data.structure[k] == "unstructured" and k not in design.tied for k in involved)
    # With gaps, the span is found from the complete samples, which may be too few.
    if involved and spanned and not within_span and find_span(data.samples, design, involved):
        yield f"{option('rank', 'auto')}, to fit within the span that the data have"
    if dependent:
        k, basis = dependent
        sizes = np.sqrt(unfold.margin(data.variances, k))
        standard = np.linalg.qr(basis * np.where(sizes > 0, sizes, 1.0)[:, None])[0]
        yield f"drop {axes.spell(k, redundant_levels(standard))}"
    for k, levels in found.close.items():
        if len(levels) <= _ONE_DEPENDENCE and (not dependent or k != dependent[0]):
            yield f"drop {axes.spell_one(k, levels)}"
    free = [k for k, s in enumerate(data.structure) if s == "unstructured" and axes.shape[k] > 1]
    needed = sample_size(axes.shape, 0 if design.tied else design.rank).unique
    if too_few := bool(data.samples.n < needed and free):
        yield f"more samples: unstructured factors of this shape need n = {needed}"
    elif not involved:
        yield "more samples, if they do not share this pattern"
    if found.verdict is Verdict.NONUNIQUE:
        yield f"{option('nonunique', 'any')}, if any one of the maximisers will do"
    if too_few and (simpler := _simpler_structure(data, free)):
        yield f"a structured factor, such as {option('structure', simpler)}"
    yield f"{option('shrinkage', 'cv')}, a penalised estimate that always exists"


def _simpler_structure(data: Problem, free: list[int]) -> dict[int | str, str]:
    """Structures for the longest free axes, until the rest have ample vectors along them."""
    axes, design = data.samples.axes, data.design
    entries = (data.samples.n - (0 if design.tied else design.rank)) * data.variances.size
    chosen = {k: name for k, name in enumerate(data.structure) if name in STRUCTURES[1:]}
    rest = sorted(free, key=lambda k: axes.shape[k])
    while rest:
        k = rest.pop()
        chosen[k] = "ar1" if _is_ordered(axes, k) else "cs"
        if 2 * sum(axes.shape[j] ** 2 for j in rest) <= entries:
            break
    return {axes.key(k): name for k, name in sorted(chosen.items())}


def _is_ordered(axes: Axes, k: int) -> bool:
    """Numbers alone do not show it: channels are numbered too."""
    if (labels := axes.labels[k]) is None:
        return False
    if not (labels.dtype.kind in "Mm" or k in axes.categories or _ORDERED.search(axes.names[k])):
        return False
    try:
        with_lags(axes, [k])
    except InputError:
        return False
    return True
