"""The samples behind an estimate, kept for the standard errors and contrasts that need them."""

from dataclasses import dataclass, replace

import numpy as np

from kronfit.arrays import Array
from kronfit.errors import InputError
from kronfit.linalg.masked import in_memory
from kronfit.matrix.samples.chunked import Samples
from kronfit.matrix.samples.means import MeanDesign

COPIED_UP_TO = 1 << 21  # entries
_WATCHED = 16  # samples


@dataclass(frozen=True, eq=False)
class FittedSamples:
    """A copy of few samples, or else the user's own, with an `excerpt` to show if they change.

    `coefficients` are those of the fitted mean on the basis of the `design`.
    """

    _samples: Samples
    design: MeanDesign
    coefficients: Array
    excerpt: Array | None = None

    @classmethod
    def of(cls, samples: Samples, design: MeanDesign, coefficients: Array) -> "FittedSamples":
        samples = replace(samples, column=None)
        if samples.remote:
            return cls(samples, design, coefficients)
        if samples.values.size > COPIED_UP_TO:
            return cls(samples, design, coefficients, _excerpt(samples))
        return cls(replace(samples, values=np.array(samples.values)), design, coefficients)

    @property
    def borrowed(self) -> bool:
        return self.excerpt is not None or self._samples.remote

    @property
    def samples(self) -> Samples:
        if self.excerpt is not None and not np.array_equal(
            self.excerpt, _excerpt(self._samples), equal_nan=True
        ):
            raise InputError(
                "Y has been changed since the fit, and this result needs the samples. Ask for it "
                'before changing Y, pass a copy, or fit with errors="model".'
            )
        return self._samples


def _excerpt(samples: Samples) -> Array:
    rows = np.linspace(0, samples.n - 1, _WATCHED).astype(int)
    steps = (slice(None, None, -(-m // 8)) for m in samples.axes.shape)
    return in_memory(samples.values[(rows, *steps)])
