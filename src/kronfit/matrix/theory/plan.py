"""Study design: the thresholds of a shape, and what can be done with a given n."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import product
from math import pi, prod
from typing import Any

from kronfit.errors import InputError, TooLargeError
from kronfit.matrix.theory import thresholds
from kronfit.matrix.theory.verdict import Verdict

Runs = tuple[tuple[int, int], ...]
_RUNS_SHOWN, _TABLE_UP_TO = 12, 300
# Every data-dependent shape castles to a pair of 2 x 2 matrices. Their MLE is unique if their
# pencil has no real eigenvalue, which has this chance (Edelman, Kostlan and Shub 1994).
_NO_REAL_EIGENVALUES = 1 - pi / 4


@dataclass(frozen=True)
class Lengths:
    """The lengths of one axis that work with the other axes as they are, as (first, last) runs."""

    axis: int
    unique: Runs
    exists: Runs


@dataclass(frozen=True)
class Plan:
    """`bounded`, `exists`, `unique` and `steps_defined` are the smallest n for each.

    `probability` is the chance of a unique MLE at this n, for normal samples.
    """

    shape: tuple[int, ...]
    mean_rank: int
    bounded: int
    exists: int
    unique: int
    steps_defined: int
    n: int | None = None
    verdict: Verdict | None = None
    lengths: tuple[Lengths, ...] = ()
    probability: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        mean = {0: "zero mean", 1: "free mean"}.get(self.mean_rank)
        lines = [
            f"Samples of {thresholds.by(self.shape)}, "
            f"{mean or f'regression mean of rank {self.mean_rank}'}, in general position",
            f"  likelihood bounded from n = {self.bounded}",
            f"  MLE exists from         n = {self.exists}",
            f"  MLE unique from         n = {self.unique}",
        ]
        if self.steps_defined < self.exists:
            lines.append(
                f"With n = {_spell(((self.steps_defined, self.exists - 1),))}, every flip-flop "
                "step is defined although no MLE exists."
            )
        if self.verdict is not None:
            lines.append(f"With n = {self.n}: {self.verdict} ({self.verdict.meaning}).")
        if self.verdict is Verdict.DATA_DEPENDENT:
            lines.append(f"  chance that it is unique: 1 - pi/4 = {self.probability:.4f}")
        for lengths in self.lengths:
            noun = f"length of axis {lengths.axis}"
            if len(self.shape) == 2:
                noun = f"number of {('rows', 'columns')[lengths.axis - 1]}"
            lines.append(f"  {noun} for a unique MLE: {_spell(lengths.unique)}")
            if lengths.exists != lengths.unique:
                lines.append(f"  {noun} for any maximum:  {_spell(lengths.exists)}")
        return "\n".join(lines)


def _spell(runs: Runs) -> str:
    words = [str(a) if a == b else f"{a} to {b}" for a, b in runs]
    if len(words) > _RUNS_SHOWN:
        words[_RUNS_SHOWN // 2 : -_RUNS_SHOWN // 2] = ["..."]
    return ", ".join(words) or "none"


def _runs(spans: Iterable[tuple[int, int]]) -> Runs:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def _workable(shape: tuple[int, ...], k: int, dof: int) -> Lengths:
    others = shape[:k] + shape[k + 1 :]
    room, longest = dof * prod(others), max(others, default=1)
    # Castling maps a length m to room - m with the same verdict. Past the longest other axis and
    # up to room / 2 all are unique, so only lengths within `longest` of either end need a look.
    near = range(min(longest, room) + 1)
    verdicts = {
        m: thresholds.zero_mean_verdict((*others, m), dof)
        for m in {*near, *(room - m for m in near)} - {0}
    }
    middle = [(longest + 1, room - longest - 1)] if room > 2 * longest + 1 else []
    return Lengths(
        k + 1,
        _runs(middle + [(m, m) for m, v in verdicts.items() if v is Verdict.UNIQUE]),
        _runs(middle + [(m, m) for m, v in verdicts.items() if v is not Verdict.UNBOUNDED]),
    )


def plan(shape: Iterable[int], n: int | None = None, mean: Any = "free") -> Plan:
    """The thresholds of a shape; given n, also its verdict and the axis lengths that would work."""
    lengths, lost = thresholds.checked_shape(shape), thresholds.samples_lost(mean)
    sizes = (*thresholds.sample_size(lengths, lost), thresholds.steps_defined_from(lengths) + lost)
    if n is None:
        return Plan(lengths, lost, *sizes)
    verdict = thresholds.generic_verdict(lengths, n, lost)
    workable = tuple(_workable(lengths, k, max(int(n) - lost, 0)) for k in range(len(lengths)))
    chance = (
        _NO_REAL_EIGENVALUES if verdict is Verdict.DATA_DEPENDENT else verdict is Verdict.UNIQUE
    )
    return Plan(lengths, lost, *sizes, int(n), verdict, workable, float(chance))


def threshold_table(shape: Iterable[int], mean: Any = "free") -> list[dict[str, int]]:
    """The sample sizes for every matrix shape up to this one."""
    lengths, lost = thresholds.checked_shape(shape), thresholds.samples_lost(mean)
    if len(lengths) != 2:
        raise InputError("The table is for matrices: give the most rows and the most columns.")
    if max(lengths) > _TABLE_UP_TO:
        raise TooLargeError(f"The table goes up to {_TABLE_UP_TO} rows and columns.")
    shapes = product(*(range(min(2, m), m + 1) for m in lengths))
    return [
        {"rows": a, "columns": b, **thresholds.sample_size((a, b), lost)._asdict()}
        for a, b in shapes
    ]
