"""The plain flip-flop of Dutilleul (1999), run whatever the verdict, to show what it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from kronfit.arguments import number, whole_number
from kronfit.arrays import Array, Seed, generator_from
from kronfit.errors import InputError
from kronfit.linalg import unfold
from kronfit.linalg.blas import eigh, matmul, threads_for
from kronfit.linalg.symmetric import cholesky_or_none, mirror
from kronfit.matrix.api import TOLERANCE, diagnose
from kronfit.matrix.general.likelihood import checked_roots
from kronfit.matrix.samples.means import design_for
from kronfit.matrix.samples.residuals import residuals_of
from kronfit.matrix.samples.source import read_samples
from kronfit.matrix.samples.whitened import Whitened
from kronfit.matrix.theory.verdict import Verdict
from kronfit.progress import progress
from kronfit.text import plain

if TYPE_CHECKING:
    import pandas as pd

_NOISE_LIMIT = 1e-6  # the rounding of the whitened data, at which the sweeps mean little
_OUTCOMES = {
    "converged": "converged after {} sweeps",
    "singular": "stopped after {} sweeps, as a factor became singular",
    "unfinished": "was still moving after {} sweeps",
}


@dataclass(frozen=True, eq=False, repr=False)
class FlipFlop:
    """The last iterate, as `variance` times the product of `factors` with mean diagonal 1.

    `trace` has a row for the start and for each sweep: the log-likelihood, the residual, and each
    factor's condition number. `outcome` is "converged", "singular" or "unfinished". The `verdict`
    is that of `diagnose`, and so does not depend on the sweeps.
    """

    factors: tuple[Array, ...]
    variance: float
    trace: "pd.DataFrame"
    outcome: str
    verdict: Verdict

    @property
    def loglik(self) -> float:
        return float(self.trace["loglik"].iloc[-1])

    def summary(self) -> str:
        last = self.trace.iloc[-1]
        conditions = ", ".join(f"{value:.3g}" for value in last.iloc[3:])
        return (
            f"Flip-flop {_OUTCOMES[self.outcome].format(len(self.trace) - 1)}.\n"
            f"  log-likelihood {self.loglik:.4f}, residual {last['residual']:.1e}, "
            f"condition numbers {conditions}\n"
            f"Verdict: {self.verdict} ({self.verdict.meaning})."
        )

    __repr__ = summary

    def to_dict(self) -> dict[str, Any]:
        trace = self.trace.to_dict("records")
        return plain({**vars(self), "loglik": self.loglik, "trace": trace})

    def plot(self, kind: str | None = None, **options: Any) -> Any:
        """The log-likelihood, the residual and the condition numbers, sweep by sweep."""
        from kronfit.plots import plot

        return plot(self, kind, **options)


def flipflop(
    Y: Any,
    start: Sequence[Any] | str | None = None,
    sweeps: int = 500,
    *,
    mean: Any = "free",
    tol: float = TOLERANCE,
    rng: Seed = 0,
    **columns: Any,
) -> FlipFlop:
    """Update each factor in turn given the others, from the first axis to the last.

    `start` has a matrix for each axis, with None for the identity, or is "random". `Y`, `mean`,
    `sample`, `axes` and `value` are as in `mle`. The samples must be complete.
    """
    import pandas as pd

    sweeps, tol = whole_number("sweeps", sweeps), number("tol", tol, 0, 1)
    samples = read_samples(Y, **columns)
    design, shape = design_for(mean, samples), samples.axes.shape
    if design.tied or min(shape) < 2:
        raise InputError("Flip-flop needs axes of two levels or more, and a free mean or none.")
    residuals = residuals_of(samples, design, "flip-flop")
    if not residuals.variances.any():
        raise InputError("The samples do not vary about their mean.")
    each, rows, outcome = range(len(shape)), [], "unfinished"
    with threads_for(max(shape)), progress("Flip-flop", sweeps) as report:
        white = Whitened.of(residuals)
        for k, root in enumerate(_first_roots(start, shape, generator_from(rng))):
            white.transform(k, unfold.lower_inverse(root * residuals.scales[k][:, None]))
        for sweep in range(sweeps + 1):
            grams = list(map(mirror, white.half_grams(each)))
            level = float(grams[0].trace()) / shape[0]  # the variance is always at its best
            residual = sum(unfold.norm(g / level - np.eye(len(g))) ** 2 for g in grams) ** 0.5
            roots = [r / s[:, None] for r, s in zip(white.roots, residuals.scales, strict=True)]
            loglik = residuals.loglik(white.objective() + np.log(level))
            rows.append((sweep, loglik, residual, *(np.linalg.cond(r) ** 2 for r in roots)))
            if residual <= tol:
                outcome = "converged"
            elif sweep < sweeps and not _sweep(white):
                outcome = "singular"
            if outcome != "unfinished":
                break
            report.advance()
    sizes = [unfold.norm(root) ** 2 / len(root) for root in roots]
    header = ["sweep", "loglik", "residual", *(f"condition[{name}]" for name in samples.axes.names)]
    return FlipFlop(
        tuple(matmul(root, root.T) / size for root, size in zip(roots, sizes, strict=True)),
        level * prod(sizes),
        pd.DataFrame(rows, columns=header),
        outcome,
        diagnose(samples, mean=design).verdict,
    )


def _sweep(white: Whitened) -> bool:
    """False if it could not be finished, because a factor is singular to rounding."""
    for k in range(len(white.dims)):
        (gram,) = white.half_grams([k])
        values = eigh(mirror(gram.copy()))[0]
        if values[0] <= 1e-15 * values[-1] or cholesky_or_none(gram) is None:
            return False
        white.whiten(k, gram)
    return white.noise < max(_NOISE_LIMIT, 1e4 * white.rounding)


def _first_roots(start: Any, shape: tuple[int, ...], rng: np.random.Generator) -> list[Array]:
    if isinstance(start, str):
        if start != "random":
            raise InputError(f'start must be "random" or a list of matrices; got {start!r}.')
        start = [unfold.gram(rng.standard_normal((m, 2 * m)), 0) for m in shape]
    roots = checked_roots([None] * len(shape) if start is None else start, shape)
    return [np.eye(m) if root is None else root for root, m in zip(roots, shape, strict=True)]
