"""Transforms that learn from the fitted data: scaling, polynomials and splines.

Each takes the fitted values and returns the function that is applied to them and to new data.
That function is never a closure, so that a fit can be pickled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError, TooLargeError
from kronfit.limits import require_memory

Transform = Callable[[Array], Array]
MAX_BASIS = 500
MAX_DEGREE = 20


def scale(x: Array, center: Any = True, scale: Any = True) -> Transform:
    if not isinstance(center, bool) or not isinstance(scale, bool):
        raise InputError("center= and scale= must be True or False")
    shift = x.mean() if center else 0.0
    spread = np.sqrt(((x - shift) ** 2).sum() / max(len(x) - 1, 1)) if scale else 1.0
    if scale and (spread == 0 or (center and np.ptp(x) == 0)):
        raise InputError("the values are all equal, so they cannot be scaled")
    return partial(_scaled, shift, spread)


def _scaled(shift: float, spread: float, x: Array) -> Array:
    return (x - shift) / spread


def center(x: Array) -> Transform:
    return scale(x, scale=False)


def summary(statistic: Callable[[Array], Any]) -> Callable[[Array], Transform]:
    def learn(x: Array) -> Transform:
        return partial(np.full_like, fill_value=statistic(x))

    return learn


def poly(x: Array, degree: Any = 1, raw: Any = False) -> Transform:
    """Polynomials that are orthonormal over the fitted rows, by their three-term recurrence."""
    degree = _whole(degree, "degree", 1, MAX_DEGREE)
    _check_size(x, degree)
    if raw is True:
        return partial(_powers, degree)
    if raw is not False:
        raise InputError("raw= must be True or False")
    apply = partial(_orthonormal, degree, x.mean(), 1 / np.sqrt(len(x)), [])
    apply(x)
    return apply


def _powers(degree: int, x: Array) -> Array:
    return x[:, None] ** np.arange(1, degree + 1)


def _orthonormal(
    degree: int, middle: float, first: float, steps: list[tuple[float, float]], x: Array
) -> Array:
    """The first call, on the fitted values, fills in the `steps` of the recurrence."""
    z, columns = x - middle, np.empty((len(x), degree))
    before, current, norm = np.zeros(len(z)), np.full(len(z), first), 0.0
    for j in range(degree):
        shift = steps[j][0] if j < len(steps) else float((z * current**2).sum())
        following = (z - shift) * current - norm * before
        if j == len(steps):
            steps.append((shift, float(np.sqrt((following**2).sum()))))
        norm = steps[j][1]
        before, current = current, following / norm
        columns[:, j] = current
    return columns


def bs(x: Array, df: Any = None, knots: Any = None, degree: Any = 3) -> Transform:
    """B-splines without the first. Beyond the data, the end pieces continue."""
    from scipy.interpolate import BSpline

    degree = _whole(degree, "degree", 1, MAX_DEGREE)
    breaks = _breaks(x, df, knots, degree)
    padded = np.pad(breaks, degree, mode="edge")
    return BSpline(padded, np.eye(len(breaks) + degree - 1)[:, 1:], degree)


def ns(x: Array, df: Any = None, knots: Any = None) -> Transform:
    """Natural cubic splines, linear beyond the data.

    Coefficient j is the curve's value at knot j less its value at the lowest x.
    """
    from scipy.interpolate import CubicSpline

    breaks = _breaks(x, df, knots, 1)
    spline = CubicSpline(breaks, np.eye(len(breaks))[:, 1:], bc_type="natural")
    return partial(_linear_beyond, spline)


def _linear_beyond(spline: Any, x: Array) -> Array:
    inside = np.clip(x, spline.x[0], spline.x[-1])
    return spline(inside) + (x - inside)[:, None] * spline(inside, 1)


def cc(x: Array, df: Any = 3, period: Any = None) -> Transform:
    """Cyclic cubic splines on evenly spaced knots."""
    from scipy.interpolate import CubicSpline

    if not isinstance(period, float) or not 0 < period < np.inf:
        raise InputError("give the length of the cycle, as in cc(month, df=4, period=12)")
    df = _whole(df, "df", 2, MAX_BASIS)
    _check_size(x, df)
    values = np.eye(df + 1)[np.arange(df + 2) % (df + 1), 1:]
    spline = CubicSpline(np.linspace(0, 1, df + 2), values, bc_type="periodic")
    return partial(_cyclic, spline, period)


def _cyclic(spline: Any, period: float, x: Array) -> Array:
    return spline(x / period)


def _breaks(x: Array, df: Any, knots: Any, fewest: int) -> Array:
    """The ends of the data with the inner knots, for a basis of `fewest` columns plus one each."""
    if knots is None:
        df = fewest if df is None else _whole(df, "df", fewest, MAX_BASIS)
        _check_size(x, df)
        levels = np.linspace(0, 1, df - fewest + 2)
        breaks = np.quantile(x, levels)
        return breaks if (np.diff(breaks) > 0).all() else np.quantile(np.unique(x), levels)
    knots = knots if isinstance(knots, list) else [knots]
    if df is not None or not all(isinstance(knot, float) for knot in knots):
        raise InputError("give either df=, or knots= as a list of numbers")
    _check_size(x, _whole(len(knots), "the number of knots", 0, MAX_BASIS) + fewest)
    breaks = np.array([x.min(), *sorted(knots), x.max()])
    if not (np.diff(breaks) > 0).all():
        raise InputError(f"the knots must differ, and lie between {x.min():g} and {x.max():g}")
    return breaks


def _whole(value: Any, name: str, low: int, high: int) -> int:
    if type(value) not in (int, float) or not float(value).is_integer() or value < low:
        raise InputError(f"{name} must be a whole number, at least {low}")
    if value > high:
        raise TooLargeError(f"{name} is {value:g}, and the limit is {high}")
    return int(value)


def _check_size(x: Array, columns: int) -> None:
    distinct = len(np.unique(x))
    if distinct <= columns:
        raise InputError(f"{columns} columns need over {columns} distinct values, not {distinct}")
    require_memory(24.0 * len(x) * columns, "the basis", "Use fewer columns")


TRANSFORMS: dict[str, Callable[..., Transform]] = {
    "scale": scale,
    "standardize": scale,
    "center": center,
    "mean": summary(np.mean),
    "median": summary(np.median),
    "sd": summary(lambda x: np.sqrt(((x - x.mean()) ** 2).sum() / max(len(x) - 1, 1))),
    "min": summary(np.min),
    "max": summary(np.max),
    "poly": poly,
    "bs": bs,
    "ns": ns,
    "cr": ns,
    "cc": cc,
}
