"""Arrays and seeds."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kronfit.errors import InputError

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None


def generator_from(rng: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise InputError(
            f"rng must be a whole number from 0, or a Generator, not {rng!r}."
        ) from None
