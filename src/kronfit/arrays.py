"""Arrays and seeds."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kronfit.errors import InputError

Array: TypeAlias = NDArray[Any]
Rng: TypeAlias = np.random.Generator
Seed: TypeAlias = int | Rng | np.random.SeedSequence | None


def generator_from(rng: Seed) -> Rng:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise InputError(
            f"rng must be a whole number from 0, or a Generator, not {rng!r}."
        ) from None
