"""Families written on one convenient scale of the mean, and carried to any link from there."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from kronfit.arrays import Array, Rng
from kronfit.errors import InputError
from kronfit.kernels.parameter import Parameter, Positive
from kronfit.spacetime.families.base import (
    Family,
    Response,
    Sensitivities,
    Sensitivity,
    Slopes,
    Values,
)
from kronfit.spacetime.families.links import CHANGES, LINKS, Jet

SPAN = 1e8
"""How far a dispersion may go from its natural size, either way."""

_RANGE = {"identity": (-np.inf, np.inf), "log": (1e-100, 1e100), "logit": (1e-100, 1 - 1e-16)}


class LinkedFamily(Family):
    """A subclass works with t, the mean under `links[0]`, which is also the default link.

    Its methods that take `mean` are given one inside the family's range: a draw of eta may leave
    the domain of a link such as the identity, and the mean then stops at the edge.
    """

    links: ClassVar[tuple[str, ...]]

    def __init__(self, link: str | None = None) -> None:
        self.link = self.links[0] if link is None else link
        if self.link not in self.links:
            raise InputError(
                f"The {self.name} family has no link {link!r}. Use one of: {', '.join(self.links)}."
            )

    @abstractmethod
    def _near(self, response: Response) -> Array:
        """A mean close to each observation, inside the family's range."""

    @abstractmethod
    def _kernel(self, response: Response, t: Array, values: Values) -> Array: ...

    @abstractmethod
    def _slopes(self, response: Response, t: Array, values: Values) -> Slopes: ...

    @abstractmethod
    def _information(self, response: Response, t: Array, values: Values) -> Array: ...

    def _sensitivities(self, response: Response, t: Array, values: Values) -> Sensitivities:
        return {}

    @abstractmethod
    def _cdf(self, response: Response, mean: Array, values: Values) -> Array:
        """P(Y <= y). A discrete family is also asked at y = -1, where its answer is ignored."""

    @abstractmethod
    def _sample(self, mean: Array, values: Values, trials: Array | None, rng: Rng) -> Array: ...

    def _change(self, eta: Array) -> Jet | None:
        return None if self.link == self.links[0] else CHANGES[self.links[0], self.link](eta)

    def _inside(self, eta: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.clip(LINKS[self.link].mean(eta), *_RANGE[self.links[0]])

    def initial(self, response: Response) -> Array:
        return LINKS[self.link].eta(self._near(response))

    def log_kernel(self, response: Response, eta: Array, values: Values) -> Array:
        jet = self._change(eta)
        return self._kernel(response, eta if jet is None else jet[0], values)

    def slopes(self, response: Response, eta: Array, values: Values) -> Slopes:
        if (jet := self._change(eta)) is None:
            return self._slopes(response, eta, values)
        t, t1, t2, t3 = jet
        score, weight, weight_slope = self._slopes(response, t, values)
        return Slopes(
            *_chain(score, weight, jet),
            (weight_slope * t1 * t1 + 3 * weight * t2) * t1 - score * t3,
        )

    def information(self, response: Response, eta: Array, values: Values) -> Array:
        if (jet := self._change(eta)) is None:
            return self._information(response, eta, values)
        return self._information(response, jet[0], values) * jet[1] ** 2

    def sensitivities(self, response: Response, eta: Array, values: Values) -> Sensitivities:
        if (jet := self._change(eta)) is None:
            return self._sensitivities(response, eta, values)
        return {
            name: Sensitivity(part.log_density, *_chain(part.score, part.weight, jet))
            for name, part in self._sensitivities(response, jet[0], values).items()
        }

    def mean(self, eta: Array, values: Values) -> Array:
        mean = LINKS[self.link].mean(eta)
        if self.links[0] == "logit":
            return np.minimum(mean, 1.0)
        return np.maximum(mean, 0.0) if self.links[0] == "log" else mean

    def expected(self, eta_mean: Array, eta_variance: Array, values: Values) -> Array:
        return LINKS[self.link].expected(eta_mean, eta_variance)

    def expected_slope(self, eta_mean: Array, eta_variance: Array, values: Values) -> Array:
        return LINKS[self.link].expected_slope(eta_mean, eta_variance)

    def separated(self, response: Response) -> Array:
        link = LINKS[self.link]
        full = self.uses_trials & (response.y == response.size)
        return np.where(response.y <= 0, link.toward_zero, full * link.toward_one)

    def cdf(self, response: Response, eta: Array, values: Values) -> tuple[Array, Array]:
        mean = self._inside(eta)
        upper = self._cdf(response, mean, values)
        if not self.discrete:
            return upper, upper
        lower = self._cdf(Response(response.y - 1, response.trials), mean, values)
        return np.where(response.y > 0, lower, 0.0), upper

    def sample(self, eta: Array, values: Values, trials: Array | None, rng: Rng) -> Array:
        return np.asarray(self._sample(self._inside(eta), values, trials, rng), dtype=float)


def _chain(score: Array, weight: Array, jet: Jet) -> tuple[Array, Array]:
    _, t1, t2, _ = jet
    return score * t1, weight * t1 * t1 - score * t2


def dispersion(start: float, size: float = 1.0, span: float = SPAN) -> Parameter:
    """A dispersion that may move a factor `span` either way from `size`."""
    low, high = size / span, size * span
    start = float(np.clip(np.nan_to_num(start, nan=size), 100 * low, high / 100))
    return Parameter("dispersion", Positive(), start, low, high)


def scaled_out(kernel: Array, slopes: Slopes, constant: Array | float, phi: float) -> Sensitivity:
    """The derivatives in phi when the kernel is proportional to 1 / phi.

    `constant` is the derivative of the log constant.
    """
    return Sensitivity(constant - kernel / phi, -slopes.score / phi, -slopes.weight / phi)
