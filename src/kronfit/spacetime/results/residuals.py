"""Quantile residuals (Dunn and Smyth 1996) from one posterior draw (Waagepetersen 2006).

The true fields and a draw from their posterior have the same joint law with the data. Given the
draw, the responses are therefore independent and follow the family, so their probability
transforms are independent and uniform. At the mode they are not, because it chases the noise.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from kronfit.arrays import Array, Rng
from kronfit.spacetime.posterior.draws import fitted_draw
from kronfit.spacetime.results.estimates import Estimates

_EDGE = 2.0**-53


def residuals(fits: Sequence[Estimates], scale: str, rng: Rng) -> Array:
    """A second fit is for the rows above zero."""
    # A stream of its own: data simulated from the same seed would share their noise with the draw.
    generator = np.random.default_rng(rng.integers(2**63))
    (lower, upper), *amounts = (
        part.family.cdf(
            part.model.response, fitted_draw(part.latent, generator), part.family_values
        )
        for part in fits
    )
    first, position = fits[0], generator.random(len(lower))
    for low, high in amounts:  # within a hurdle's step at "present", the amount sets the position
        present = first.model.response.y > 0
        position[present] = high - (high - low) * position[present]
    uniform = np.clip(lower + position * (upper - lower), _EDGE, 1 - _EDGE)
    return ndtri(uniform) if scale == "normal" else uniform
