"""What a constraint to sum to zero adds to a covariance."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kronfit.arrays import Array
from kronfit.kernels.base import Kernel, Values


class Centring(Kernel):
    """h(s) + h(t) is g(s) g(t) for one g, less the same for another. This is one of the two.

    With any c > 0, g is (h + sign c) / sqrt(2 c). `loadings` gives that from points and the sign,
    in a column for each of `count` groups that are centred apart. A parameter `mix` multiplies it.
    """

    name = "centring"

    def __init__(self, sign: int, loadings: Callable[[Array, int], Any], count: int = 1) -> None:
        super().__init__()
        self._sign, self._loadings = sign, loadings
        self.nodes = np.arange(count, dtype=float)[:, None]

    def evaluate(self, geometry: Any, values: Values) -> Array:
        return self._sign * values.get("mix", 1.0) * (geometry == 0)

    def derivative(self, geometry: Any, values: Values, name: str, matrix: Array) -> Array:
        return self.evaluate(geometry, {})

    def loadings(self, points: Array) -> Any:
        return self._loadings(points, self._sign)
