"""The structures that a factor may have. Each is a point that can say how to move from itself.

A factor has determinant 1, and its coordinates are scaled so that the expected information is the
identity. A step along the score is then a Fisher scoring step, whatever the structure.
"""

from functools import cached_property
from typing import Self

import numpy as np

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.linalg.symmetric import cholesky_or_none


class IdentityFactor:
    """A factor that stays as it is. `root` is its Cholesky factor; `size` counts coordinates."""

    size = 0
    at_boundary = False

    def __init__(self, root: Array) -> None:
        self.root = root * np.exp(-np.log(root.diagonal()).mean())

    @cached_property
    def whitener(self) -> Array:
        return unfold.lower_inverse(self.root)

    def score(self, covariance: Array) -> Array:
        """The part of a whitened covariance that this structure can take up."""
        return np.zeros(0)

    def moved(self, step: Array) -> Self:
        return self

    def refitted(self, covariance: Array) -> Self:
        """A long move towards a whitened covariance, for starting values."""
        return self

    def step_size(self, step: Array) -> float:
        """The largest change of a log-eigenvalue, or a bound that is close when it exceeds 2."""
        return unfold.norm(step) * len(self.root) ** 0.5

    def resting(self) -> Self:
        """The factor, with any parameter that has reached a bound held there."""
        return self

    def released(self, covariance: Array) -> Self:
        """The factor, with any held parameter set free that the score draws off its bound."""
        return self


class DiagonalFactor(IdentityFactor):
    def __init__(self, root: Array) -> None:
        super().__init__(root)
        self.size = len(root)

    def score(self, covariance: Array) -> Array:
        return (covariance.diagonal() - covariance.diagonal().mean()) / len(self.root) ** 0.5

    def moved(self, step: Array) -> Self:
        return type(self)(self.root * np.exp(step * len(step) ** 0.5 / 2))

    def refitted(self, covariance: Array) -> Self:
        return type(self)(self.root * np.sqrt(covariance.diagonal() + 1e-12 * covariance.trace()))

    def step_size(self, step: Array) -> float:
        return float(np.abs(step).max()) * len(step) ** 0.5


class UnstructuredFactor(IdentityFactor):
    def __init__(self, root: Array) -> None:
        super().__init__(root)
        self.size = root.size

    def score(self, covariance: Array) -> Array:
        m = len(covariance)
        part = unfold.plus_identity((covariance + covariance.T) / 2, -covariance.trace() / m)
        return part.ravel() / m**0.5

    def _matrix(self, step: Array) -> Array:
        return step.reshape(self.root.shape) * len(self.root) ** 0.5

    def moved(self, step: Array) -> Self:
        return self.refitted(unfold.exponential(self._matrix(step)))

    def refitted(self, covariance: Array) -> Self:
        root = cholesky_or_none(covariance)
        return self if root is None else type(self)(unfold.lower_product(self.root, root))

    def step_size(self, step: Array) -> float:
        bound = super().step_size(step)
        return bound if bound < 2 else unfold.spectral_norm(self._matrix(step))
