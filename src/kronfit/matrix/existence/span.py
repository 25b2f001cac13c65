"""The span of the residuals along each axis, for fits to data of deficient rank.

Average referencing, the removal of components and filtering each make some levels of an axis
linear combinations of the others. Pivoted QR (Businger and Golub 1965) picks levels that span the
rest. The model is fitted to those, and extended to the rest by their regression on them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from kronfit.arrays import Array
from kronfit.linalg import unfold
from kronfit.matrix.existence.witness import NEARLY_ZERO, spectrum
from kronfit.matrix.samples.chunked import Samples
from kronfit.matrix.samples.means import MeanDesign
from kronfit.matrix.samples.residuals import Residuals, complete_part, least_squares

_MARGIN = 2000  # times the precision of the storage, which whitening must not bring to the fore


@dataclass(frozen=True)
class Span:
    """By axis: the levels that are `kept`, and the `loadings` of all levels on those.

    A sample is its kept part times the loadings, plus its share of the `offsets`, which are
    coefficients on the design of the mean.
    """

    kept: dict[int, Array]
    loadings: list[Array]
    offsets: Array


def redundant_levels(null: Array) -> Array:
    """One level for each vanishing combination, in standard units, that it would do to drop."""
    # The last of equals goes first: that is the copy, or the total.
    weights = 1 + 1e-3 * np.arange(len(null)) / len(null)
    order = scipy.linalg.qr((null * weights[:, None]).T, mode="r", pivoting=True)[1]
    return np.sort(order[: null.shape[1]])


def find_span(samples: Samples, design: MeanDesign, axes: Iterable[int]) -> Span | None:
    """None if the residuals have full rank along these axes. Only complete samples are used."""
    if (coefficients := least_squares(samples, design)) is not None:
        residuals: Residuals | None = Residuals(samples, design, coefficients)
    else:
        residuals = complete_part(samples, design)
    if residuals is None or not residuals.variances.any():
        return None
    shape, kept = samples.axes.shape, {}
    loadings = [np.eye(m) for m in shape]
    for k in set(axes) & set(residuals.kept):
        j = residuals.kept.index(k)
        found = spectrum(residuals, j)
        vanishing = found.rounded | (found.values < max(NEARLY_ZERO, _MARGIN * samples.rounding))
        rank = shape[k] - int(vanishing.sum())
        # Too few vectors span less than the whole axis whatever their law.
        if 0 < rank < min(shape[k], residuals.count * residuals.size // shape[k]):
            null, scale = found.vectors[vanishing].T, residuals.scales[j]
            dropped = redundant_levels(null)
            kept[k] = np.delete(np.arange(shape[k]), dropped)
            weights = np.eye(shape[k])[:, kept[k]]
            weights[dropped] = -scipy.linalg.solve(null[dropped].T, null[kept[k]].T)
            weights[unfold.margin(residuals.variances, j) == 0] = 0.0
            loadings[k] = weights * scale[kept[k]] / scale[:, None]
    if not kept:
        return None
    mean = residuals.coefficients.reshape(-1, *shape)
    explained = unfold.each_along(loadings, restricted(mean, kept)) if len(mean) else mean
    return Span(kept, loadings, (mean - explained).reshape(residuals.coefficients.shape))


def restricted(values: Array, kept: Mapping[int, Array]) -> Array:
    """An array of samples, on the levels that are kept."""
    for k, levels in kept.items():
        values = np.take(values, levels, axis=k + 1)
    return values


def within(samples: Samples, span: Span) -> Samples:
    axes = samples.axes.take(span.kept)
    return replace(samples, values=restricted(samples.values, span.kept), axes=axes)
