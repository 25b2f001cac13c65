"""The samples that a test works on: their residuals, less any levels that add nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.linalg.masked import in_memory
from kronfit.matrix.existence import square_pair
from kronfit.matrix.existence.judge import judge
from kronfit.matrix.existence.witness import Evidence, find_dependence
from kronfit.matrix.hypothesis.subsets import Blocks, NoTestError
from kronfit.matrix.samples.chunked import Axes, Samples
from kronfit.matrix.samples.means import MeanDesign, design_for
from kronfit.matrix.samples.residuals import Residuals, residuals_of
from kronfit.matrix.samples.source import read_samples
from kronfit.matrix.theory.verdict import Verdict
from kronfit.text import option


@dataclass(frozen=True)
class Replicates:
    """Samples in memory, to be completed if they have gaps.

    `refuted` means that no law of the null could give them.
    """

    values: Array
    axes: Axes
    design: MeanDesign
    notes: tuple[str, ...] = ()
    refuted: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.axes.shape

    @property
    def n(self) -> int:
        return len(self.values)

    @property
    def dof(self) -> int:
        return self.n - self.design.rank

    @property
    def basis(self) -> Array:
        """Orthonormal columns that span the design of the mean."""
        return self.design.rows(0, self.n) / math.sqrt(self.n)

    @cached_property
    def fitted(self) -> Residuals:
        return residuals_of(Samples(self.values, self.axes), self.design, "a test")

    @cached_property
    def residuals(self) -> Array:
        """One for each sample."""
        flat = self.values.reshape(self.n, -1).astype(float)
        return self.design.subtract(flat, 0, self.fitted.coefficients).reshape(self.values.shape)

    def contrasts(self) -> Array:
        """`dof` independent samples of mean zero, with the scatter of the residuals."""
        return self.fitted.gathered(standard=False).reshape(-1, *self.shape)

    def standardise(self, samples: Array, but: int | None = None) -> Array:
        """Take out the units of the levels of every axis, but one, to keep rounding small."""
        for axis, scale in zip(self.fitted.kept, self.fitted.scales, strict=True):
            even = np.exp(np.log(scale).mean(keepdims=True)) if axis == but else scale
            samples = samples * even.reshape(-1, *[1] * (len(self.shape) - axis - 1))
        return samples

    def take(self, levels: tuple[Any, ...]) -> "Replicates":
        """The data at some levels of each axis, given by slices or positions."""
        values = self.values
        for axis, keep in enumerate(levels):
            values = values[(slice(None),) * (axis + 1) + (keep,)]
        return replace(self, values=values, axes=self.axes.take(dict(enumerate(levels))))

    def screened(
        self,
        blocks: Callable[["Replicates"], Blocks],
        tested: int | None = None,
        *,
        structured: bool = False,
        any_variances: bool = False,
    ) -> "Replicates":
        """Data on whose every block the likelihood is bounded, as it is in general position.

        A level that repeats others says nothing about another axis, or about separability, and
        is left out. On the `tested` axis it refutes the null, unless it is just a constant and
        the null allows `any_variances`. `structured` means that the axis keeps a structure under
        the alternative, so that only the other axes are examined.
        """
        data = self
        while True:
            try:
                cover = blocks(data).every()
            except NoTestError as error:
                raise NoTestError(" ".join([*data.notes, str(error)])) from None
            for windows in cover:
                part = data.take(windows)
                if (found := part._degeneracy(tested, structured)) is not None:
                    break
            else:
                return data
            axis, vanishing, words = found
            constant = np.count_nonzero(vanishing.any(axis=1)) == vanishing.shape[1]
            if axis == tested and not (constant and any_variances):
                note = f"{words} That cannot happen under the null, so the ratio is infinite."
                return replace(data, notes=(*data.notes, note), refuted=True)
            pivots = scipy.linalg.qr(vanishing.T, mode="r", pivoting=True)[1]
            dropped = windows[axis].start + np.sort(pivots[: vanishing.shape[1]])
            if len(dropped) == data.shape[axis]:
                raise NoTestError(f"{words} Nothing is left to test.")
            note = f"{words} The test leaves out {data.axes.spell(axis, dropped)}."
            keep: list[Any] = [slice(None)] * len(data.shape)
            keep[axis] = np.delete(np.arange(data.shape[axis]), dropped)
            data = replace(data.take(tuple(keep)), notes=(*data.notes, note))

    def _degeneracy(self, tested: int | None, structured: bool) -> tuple[int, Array, str] | None:
        """An axis, combinations of its levels that vanish, and a sentence about them."""
        fitted, found = self.fitted, Evidence(Verdict.UNIQUE)
        if not structured:
            if square_pair.is_regular(fitted):  # the full verdict is slow on its many maximisers
                return None
            found = judge(fitted, 1e-8, None, np.random.default_rng(0))
            if found.verdict not in (Verdict.UNBOUNDED, Verdict.UNDECIDED):
                return None
        # A dependence on another axis can force one on the tested axis, so it is sought first.
        others = [k for k, axis in enumerate(fitted.kept) if axis != tested]
        witness = find_dependence(fitted, others).witness or found.witness
        if witness is None and structured:
            return None
        if witness is None:
            close = " and ".join(self.axes.spell_one(k, at) for k, at in found.close.items())
            raise NoTestError(
                "It could not be shown that the likelihood is bounded, as the test needs. "
                + (f"Drop {close}: there is very nearly a dependence." if close else found.reason)
            )
        words = witness.describe(self.axes)
        if (dependent := witness.dependent_axis()) is None:
            raise NoTestError(
                f"{words} No separable covariance of full rank gives such data, and the likelihood "
                "is unbounded. Test the rows or the columns outside that block."
            )
        return *dependent, words


def read_data(
    Y: Any, mean: Any, sample: Any = None, axes: Any = None, value: Any = None
) -> Replicates:
    samples = read_samples(Y, sample, axes, value)
    design = design_for(mean, samples)
    if design.tied:
        raise InputError(
            "With a mean that is shared between cells the null law depends on the covariance, "
            f"so the tests do not take one. {option('mean', 'free')} is valid, and costs one "
            "sample."
        )
    size = math.prod(samples.values.shape)
    require_memory(64.0 * size, "A test on these samples", "Test a subset of the samples.")
    data = Replicates(in_memory(samples.values), samples.axes, design)
    if data.dof < 1:
        raise NoTestError(
            f"The mean uses up all {data.n} of the samples, so nothing is left to test. For one "
            "square matrix of mean zero, use kf.test_square."
        )
    if not np.isnan(data.values).any() and not data.residuals.any():
        raise NoTestError("The samples do not vary about their mean, so there is nothing to test.")
    return data
