"""Reading the user's samples from an array, an xarray DataArray or a long table."""

import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from kronfit.errors import InputError
from kronfit.limits import require_memory
from kronfit.matrix.samples.chunked import Axes, Samples, numeric
from kronfit.matrix.theory.thresholds import checked_shape


def read_samples(
    Y: Any,
    sample: str | None = None,
    axes: Sequence[str] | None = None,
    value: str | None = None,
) -> Samples:
    """Samples from an array, an xarray DataArray, or a long table with its columns named."""
    if isinstance(Y, Samples):
        return Y
    xarray = sys.modules.get("xarray")
    if xarray is not None and isinstance(Y, xarray.DataArray):
        from kronfit.matrix.samples.labelled import from_xarray

        found = from_xarray(Y, sample, axes)
    elif hasattr(Y, "columns") or not (sample is None and axes is None and value is None):
        from kronfit.matrix.samples.labelled import from_table

        found = from_table(Y, sample, axes, value)
    else:
        values = numeric(Y, "Y")
        found = Samples(values, Axes.plain(values.shape[1:]))
    shape = found.values.shape
    if len(shape) < 3:
        raise InputError(
            f"Y must have shape (n, m1, m2, ...), samples first; got {shape}. "
            "For a single matrix, pass Y[None]."
        )
    if np.isnan(sum(shape)):
        raise InputError("The Dask array has unknown chunk sizes. Call Y.compute_chunk_sizes().")
    if 0 in shape:
        raise InputError(f"Y is empty: its shape is {shape}.")
    lengths = checked_shape(shape[1:])
    require_memory(
        8 * (12 * sum(m * m for m in lengths) + 10 * prod(lengths)),
        f"A fit to samples of shape {lengths}",
        "Check that the first axis counts the samples, or shorten the longest axis.",
    )
    return found
