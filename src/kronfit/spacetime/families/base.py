"""What a response distribution must provide. A family knows nothing of covariance."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kronfit.arrays import Array, Rng
from kronfit.errors import InputError
from kronfit.kernels.parameter import Parameter

#: Each of a family's parameters is a number, or an array with a value for each row.
Values = Mapping[str, Any]


class RowValues(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"For this the new data need the columns of the formula for the {name}, in every row."
        )


def values_at(values: Values, rows: Array | slice) -> Values:
    return RowValues({name: own[rows] if np.ndim(own) else own for name, own in values.items()})


@dataclass(frozen=True)
class Response:
    """The observed values, with the number of trials for the families that count successes."""

    y: Array
    trials: Array | None = None

    @property
    def size(self) -> Array:
        """The number of trials: one a row where none are given."""
        return np.ones_like(self.y) if self.trials is None else self.trials


class Slopes(NamedTuple):
    """Derivatives of the log density l in eta, by row: l', -l'' and -l'''."""

    score: Array
    weight: Array
    weight_slope: Array


class Sensitivity(NamedTuple):
    """Derivatives in one of the family's parameters (natural scale), by row."""

    log_density: Array
    score: Array
    weight: Array


Sensitivities = dict[str, Sensitivity]


class Family(ABC):
    """A distribution of the response given the linear predictor eta, its link included.

    The log density is `log_kernel + log_constant`; the second does not depend on eta, so the
    search for the mode skips it.
    """

    name: str
    link: str
    uses_trials = False
    discrete = False
    #: The eta at which the mean is, for all purposes, at the bottom and at the top of its range.
    edges: Array
    #: Whether the log density is smooth for every eta, has one peak, and bends on a scale of 1.
    regular = True
    #: Whether its parameters, and not eta alone, set the mean.
    shapes_mean = False

    @property
    def quadratic(self) -> bool:
        """Whether the weight is free of eta, which makes the Laplace approximation exact."""
        return False

    @property
    def has_zeros(self) -> bool:
        """Whether zero has a probability, and not a density."""
        return self.discrete

    @abstractmethod
    def check(self, response: Response) -> list[tuple[Array, str]]:
        """For each rule, a mask of the rows that break it, and the rule in words."""

    @abstractmethod
    def initial(self, response: Response) -> Array:
        """A finite eta close to each observation."""

    def parameters(self, response: Response, eta: Array) -> list[Parameter]:
        """The family's own parameters, with starts for a fit of the fixed effects alone."""
        return []

    @abstractmethod
    def log_kernel(self, response: Response, eta: Array, values: Values) -> Array: ...

    @abstractmethod
    def log_constant(self, response: Response, values: Values) -> Array: ...

    @abstractmethod
    def slopes(self, response: Response, eta: Array, values: Values) -> Slopes: ...

    @abstractmethod
    def information(self, response: Response, eta: Array, values: Values) -> Array:
        """A positive stand-in for the weight, such as its expectation, to steer steps by."""

    def sensitivities(self, response: Response, eta: Array, values: Values) -> Sensitivities:
        """One entry for each of `parameters`."""
        return {}

    @abstractmethod
    def mean(self, eta: Array, values: Values) -> Array:
        """The expected response (per trial, where there are trials). Monotone in eta."""

    @abstractmethod
    def expected(self, eta_mean: Array, eta_variance: Array, values: Values) -> Array:
        """The average of `mean` over a normal eta."""

    @abstractmethod
    def expected_slope(self, eta_mean: Array, eta_variance: Array, values: Values) -> Array:
        """The derivative of `expected` in `eta_mean`."""

    @abstractmethod
    def separated(self, response: Response) -> Array:
        """+1 where a row's likelihood keeps rising as eta grows, -1 as eta falls, else 0."""

    @abstractmethod
    def cdf(self, response: Response, eta: Array, values: Values) -> tuple[Array, Array]:
        """P(Y < y) and P(Y <= y)."""

    @abstractmethod
    def sample(self, eta: Array, values: Values, trials: Array | None, rng: Rng) -> Array: ...

    def edge(self, sign: Array) -> Array:
        """The finite stand-in for an infinite eta of this sign."""
        return np.where(sign > 0, self.edges.max(), self.edges.min())

    def log_density(self, response: Response, eta: Array, values: Values) -> Array:
        return self.log_kernel(response, eta, values) + self.log_constant(response, values)
