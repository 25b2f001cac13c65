"""Draws readme.png. Run it from the repository: python docs/images/readme.py"""

from pathlib import Path

import numpy as np

import kronfit as kf

data, _ = kf.datasets.us_income()
data["relative"] = np.log(data.income / data.groupby("year").income.transform("mean"))
fit = kf.glmm(
    "relative ~ 0 + exponential(lon, lat):ar1(year)",
    data,
    family="gaussian",
)
figure = fit.plot("field", times=[1930, 1970, 2009])
figure.suptitle("Income per head against the mean of the 48 US states (log ratio)", fontsize=11)
path = Path(__file__).with_suffix(".png")
figure.savefig(path, dpi=100, bbox_inches="tight")
