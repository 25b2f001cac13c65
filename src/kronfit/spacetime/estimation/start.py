"""Starting values, from a fit of the fixed effects alone. They do not depend on units."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lstsq

from kronfit.arrays import Array
from kronfit.kernels.parameter import Parameter
from kronfit.linalg.blas import matmul, weighted_gram
from kronfit.spacetime.estimation.coefficients import Coefficients
from kronfit.spacetime.families import Family, Response
from kronfit.spacetime.families.linked import UNITLESS

REACHED = 1e-3  # how near a row's log density is to its limit, for it to be tried for separation


@dataclass(frozen=True)
class Start:
    """`variance` is the guess for all random terms together. `towards` is +1 or -1 for the rows
    that the fixed effects have all but taken to that infinity, and 0 for the others."""

    coefficients: Array
    variance: float
    parameters: list[Parameter]
    towards: Array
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

    value = objective(eta)
    for _ in range(0 if family.quadratic or not len(b) else 60):
        weight = weights * family.information(response, eta, values)
        score = matmul((weights * family.slopes(response, eta, values).score)[None], basis.T)[0]
        if not (np.isfinite(score).all() and np.isfinite(weight).all()):
            break
        step = lstsq(weighted_gram(basis, weight), score, 1e-15, lapack_driver="gelsy")[0]
        moved = matmul(step[None], basis)[0]
        if step @ score < 1e-7 or (step @ score < 1e-2 and np.abs(moved).max() < 0.01):
            break
        for length in 0.5 ** np.arange(30):
            if (trial := objective(eta + length * moved)) >= value:
                b, eta, value = b + length * step, eta + length * moved, trial
                break
        else:
            break
    towards = family.separated(response)
    if towards.any() and family.link in UNITLESS:  # under the others the approach is too slow
        at_limit = family.log_kernel(response, family.edge(towards), values)
        towards = towards * (at_limit - family.log_kernel(response, eta, values) < REACHED)

    parameters = family.parameters(response, eta)
    values = {p.name: p.start for p in parameters}
    weight = family.information(response, eta, values)
    # A random effect of variance v adds about v W^2 to the variance of the score, which is W.
    scatter = (family.slopes(response, eta, values).score ** 2).sum() / (weight**2).sum()
    noise = weight.sum() / (weight**2).sum()
    variance = 0.7 * scatter if parameters else max(scatter - noise, 0.2 * noise)
    if family.link in UNITLESS and not family.quadratic:
        variance = min(np.log1p(variance), 2.0)
    variance = float(variance) if variance > 0 else 1.0
    if not random:
        return Start(b, variance, parameters, towards, 0.0)
    if family.quadratic:
        return Start(
            b, variance, [replace(p, start=0.3 * p.start) for p in parameters], towards, 0.0
        )
    f = np.zeros_like(eta)
    for _ in range(4):
        slope = weights * family.slopes(response, eta + f, values).score - f / variance
        change = slope / (weights * family.information(response, eta + f, values) + 1 / variance)
        f += np.clip(np.nan_to_num(change), -(variance**0.5), variance**0.5)
    # The random terms will take up some of the scatter that the family now accounts for.
    nearer = family.parameters(response, eta + f)
    parameters = [replace(p, start=q.start) for p, q in zip(parameters, nearer, strict=True)]
    return Start(b, variance, parameters, towards, f)
