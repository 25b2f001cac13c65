"""A survey that visits new sites every year: an index of abundance, with intervals.

The catches are simulated.
"""

import numpy as np
import pandas as pd

import kronfit as kf


def with_depth(table):
    return table.assign(depth=50 + 2 * table["x"] + 20 * np.sin(table["y"] / 15))


rng = np.random.default_rng(0)
years = [2015, 2017, 2018, 2021, 2023]
tows = with_depth(pd.DataFrame(rng.uniform(0, 100, (600, 2)), columns=["x", "y"]))
tows = tows.assign(year=rng.choice(years, len(tows)), swept=rng.uniform(0.5, 1.5, len(tows)))

field = "offset(log(swept)) + exponential(x, y):ar1(year)"
truth = {"Intercept": 3.0, "depth": -0.01, "variance": 1.0, "range": 15, "rho": 0.8}
truth |= {"dispersion": 2.0, "power": 1.5}
tows["catch"] = kf.simulate(f"catch ~ depth + {field}", tows, "tweedie", params=truth)[0]

formula = f"catch ~ 0 + C(year) + ns(depth, df=2) + {field}"
fit = kf.glmm(formula, tows, "tweedie")
print(fit.summary())
print(kf.compare(tweedie=fit, hurdle=kf.glmm(formula, tows, "delta_gamma")))

# The survey area as cells of 4 x 4 km, in every year.
centres = np.arange(2, 100, 4)
grid = pd.MultiIndex.from_product([centres, centres, years], names=["x", "y", "year"])
grid = with_depth(grid.to_frame(index=False)).assign(swept=1.0, area=16.0)
print("\nBiomass by year:")
print(fit.total(grid, by="year", weights="area").round(0))
