"""Starting values, from a fit of the fixed effects alone. They do not depend on units."""

from dataclasses import dataclass, replace

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels.parameter import Parameter
from kronfit.linalg.blas import matmul
from kronfit.spacetime.estimation.coefficients import Coefficients
from kronfit.spacetime.families import Family, Response

_UNITLESS = ("log", "logit", "probit", "cloglog")


@dataclass(frozen=True)
class Start:
    """`variance` is the guess for all random terms together. Where the likelihood has no maximum
    in the coefficients, `escape` is the direction in which it keeps rising."""

    coefficients: Array
    variance: float
    parameters: list[Parameter]
    escape: Array | None
    #: The random part of eta that each row would have if that part were its own.
    guess: Array | float


def find_start(
    family: Family, response: Response, fixed: Coefficients, weights: Array, random: bool
) -> Start:
    """By Fisher scoring (McCullagh and Nelder 1989, section 2.5), with steps halved as needed."""
    near, basis, offset = family.initial(response), fixed.columns, fixed.offset
    b = matmul((near - offset)[None], basis.T)[0] / len(near)
    eta = offset + matmul(b[None], basis)[0]
    values = {p.name: p.start for p in family.parameters(response, eta)}

    def objective(eta: Array) -> float:
        return float((weights * family.log_kernel(response, eta, values)).sum())

    value, step, moved = objective(eta), np.zeros_like(b), np.zeros_like(eta)
    for _ in range(0 if family.quadratic or not len(b) else 60):
        weight = weights * family.information(response, eta, values)
        score = matmul((weights * family.slopes(response, eta, values).score)[None], basis.T)[0]
        if not (np.isfinite(score).all() and np.isfinite(weight).all()):
            break
        step = np.linalg.lstsq(matmul(basis * weight, basis.T), score, rcond=1e-15)[0]
        moved = matmul(step[None], basis)[0]
        if step @ score < 1e-7 or (step @ score < 1e-2 and np.abs(moved).max() < 0.01):
            break
        for length in 0.5 ** np.arange(30):
            if (trial := objective(eta + length * moved)) >= value:
                b, eta, value = b + length * step, eta + length * moved, trial
                break
        else:
            break
    escape = step if _escapes(family.separated(response), moved, family.link) else None

    parameters = family.parameters(response, eta)
    values = {p.name: p.start for p in parameters}
    weight = family.information(response, eta, values)
    # A random effect of variance v adds about v W^2 to the variance of the score, which is W.
    scatter = (family.slopes(response, eta, values).score ** 2).sum() / (weight**2).sum()
    noise = weight.sum() / (weight**2).sum()
    variance = 0.7 * scatter if parameters else max(scatter - noise, 0.2 * noise)
    if family.link in _UNITLESS and not family.quadratic:
        variance = min(np.log1p(variance), 2.0)
    variance = float(variance) if variance > 0 else 1.0
    if not random:
        return Start(b, variance, parameters, escape, 0.0)
    if family.quadratic:
        return Start(
            b, variance, [replace(p, start=0.3 * p.start) for p in parameters], escape, 0.0
        )
    f = np.zeros_like(eta)
    for _ in range(4):
        slope = weights * family.slopes(response, eta + f, values).score - f / variance
        change = slope / (weights * family.information(response, eta + f, values) + 1 / variance)
        f += np.clip(np.nan_to_num(change), -(variance**0.5), variance**0.5)
    # The random terms will take up some of the scatter that the family now accounts for.
    nearer = family.parameters(response, eta + f)
    parameters = [replace(p, start=q.start) for p, q in zip(parameters, nearer, strict=True)]
    return Start(b, variance, parameters, escape, f)


def _escapes(direction: Array, moved: Array, link: str) -> bool:
    """Whether a step that did not shrink moves only rows whose likelihood rises for ever."""
    size = np.abs(moved).max(initial=0.0)
    if size < (0.05 if link in _UNITLESS else np.inf):
        return False
    against = np.where(direction == 0, np.abs(moved), -direction * moved)
    return bool(against.max() < 1e-3 * size)
