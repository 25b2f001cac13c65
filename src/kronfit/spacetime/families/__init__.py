"""Response distributions, by name."""

from collections.abc import Callable

from kronfit.errors import InputError
from kronfit.spacetime.families.base import Family, Response
from kronfit.spacetime.families.beta import Beta
from kronfit.spacetime.families.betabinomial import BetaBinomial
from kronfit.spacetime.families.binomial import Binomial
from kronfit.spacetime.families.gamma import Gamma
from kronfit.spacetime.families.gaussian import GaussianFamily
from kronfit.spacetime.families.inflated import ZeroInflated
from kronfit.spacetime.families.lognormal import Lognormal
from kronfit.spacetime.families.nbinom1 import NegativeBinomial1
from kronfit.spacetime.families.nbinom2 import NegativeBinomial2
from kronfit.spacetime.families.poisson import Poisson
from kronfit.spacetime.families.student import Student
from kronfit.spacetime.families.truncated import Truncated
from kronfit.spacetime.families.tweedie import Tweedie

__all__ = ["FAMILIES", "HURDLES", "Family", "Response", "get_family"]

FAMILIES: dict[str, Callable[[str | None], Family]] = {
    "gaussian": GaussianFamily,
    "student": Student,
    "poisson": Poisson,
    "nbinom2": NegativeBinomial2,
    "nbinom1": NegativeBinomial1,
    "zipoisson": lambda link: ZeroInflated(Poisson(link)),
    "zinbinom2": lambda link: ZeroInflated(NegativeBinomial2(link)),
    "zinbinom1": lambda link: ZeroInflated(NegativeBinomial1(link)),
    "truncated_poisson": lambda link: Truncated(Poisson(link)),
    "truncated_nbinom2": lambda link: Truncated(NegativeBinomial2(link)),
    "binomial": Binomial,
    "betabinomial": BetaBinomial,
    "beta": Beta,
    "gamma": Gamma,
    "lognormal": Lognormal,
    "tweedie": Tweedie,
}

HURDLES = {
    "delta_gamma": "gamma",
    "delta_lognormal": "lognormal",
    "delta_poisson": "truncated_poisson",
    "delta_nbinom2": "truncated_nbinom2",
}
"""Models fitted in two parts, with the family of the values above 0."""


def get_family(name: str, link: str | None = None) -> Family:
    """The family of that name, with its default link unless another is named."""
    if not isinstance(name, str) or name.lower() not in FAMILIES:
        raise InputError(
            f"There is no family {name!r}. Use one of: {', '.join([*FAMILIES, *HURDLES])}."
        )
    return FAMILIES[name.lower()](link)
