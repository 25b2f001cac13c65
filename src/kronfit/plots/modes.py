"""The linear predictor at its posterior mode, which costs much less than its errors."""

from dataclasses import replace

import numpy as np

from kronfit.arrays import Array
from kronfit.spacetime.fields.rows import Rows
from kronfit.spacetime.results.fit import Fit


def mode_at(fit: Fit, rows: Rows) -> Array:
    values = np.empty(len(rows.offset))
    for block in fit.latent.blocks(rows, fit.latent.targets(rows)):
        values[block.rows] = block.mode
    return values


def with_smooths_fixed(fit: Fit) -> Rows:
    """The fitted rows with each smooth's curve moved into the offset, as one more fixed effect."""
    rows, smooth = fit.rows, [term.smooth for term in fit.design.terms]
    if not any(smooth):
        return rows

    def keeping(smooths: bool) -> Rows:
        pairs = zip(rows.terms, smooth, strict=True)
        terms = (own if kind == smooths else own.silenced(fit.n_obs) for own, kind in pairs)
        return replace(rows, terms=tuple(terms))

    return replace(keeping(False), offset=mode_at(fit, replace(keeping(True), X=0 * rows.X)))
