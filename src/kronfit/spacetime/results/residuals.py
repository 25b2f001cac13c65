"""Quantile residuals from one posterior draw of the random terms.

The true fields and a draw from their posterior have the same joint law with the data. Given the
draw, the responses are therefore independent and follow the family, so their probability
transforms are independent and uniform. At the mode they are not, because it chases the noise.
"""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import ndtri

from kronfit.arguments import one_of
from kronfit.arrays import Seed, generator_from
from kronfit.spacetime.posterior.draws import fitted_draw

if TYPE_CHECKING:
    from kronfit.spacetime.results.fit import Result

_EDGE = 2.0**-53


def residuals(fit: "Result", *, scale: str = "normal", rng: Seed = 0) -> pd.Series:
    """One residual for each fitted row, under the data's index.

    Under the true model they are independent and standard normal, or on `scale="uniform"` uniform.
    They are random: another `rng` gives another set, as valid. Do not average sets.
    """
    one_of("scale", scale, ("normal", "uniform"))
    # A stream of its own: data simulated from the same seed would share their noise with the draw.
    generator = np.random.default_rng(generator_from(rng).integers(2**63))
    (lower, upper), *amounts = (
        part.family.cdf(
            part.model.response, fitted_draw(part.latent, generator), part.family_values
        )
        for part in fit._parts
    )
    first, position = fit._parts[0], generator.random(len(lower))
    for _, below in amounts:  # within a hurdle's step at "present", the amount sets the position
        position[first.model.response.y > 0] = below
    uniform = np.clip(lower + position * (upper - lower), _EDGE, 1 - _EDGE)
    index = first.design.frame.index[first.rows.kept]
    return pd.Series(ndtri(uniform) if scale == "normal" else uniform, index, name="residual")
