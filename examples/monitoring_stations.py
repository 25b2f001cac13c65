"""Monitoring stations: fill the gaps, forecast, and predict where there is no station.

The readings are simulated.
"""

import numpy as np
import pandas as pd

import kronfit as kf

rng = np.random.default_rng(0)
stations = pd.DataFrame({"lon": rng.uniform(5, 10, 35), "lat": rng.uniform(47, 51, 35)})
data = stations.merge(
    pd.DataFrame({"date": pd.date_range("2024-06-01", "2024-07-31")}), how="cross"
)

# A field that changes from day to day, and a lasting one.
terms = "matern(lon, lat, name='daily'):ar1(date) + exponential(lon, lat, name='lasting')"
truth = {"Intercept": 4.0, "daily.variance": 0.1, "daily.range": 120, "rho": 0.6}
truth |= {"lasting.variance": 0.05, "lasting.range": 60, "dispersion": 0.01}
data["ozone"] = np.exp(kf.simulate(f"y ~ {terms}", data, params=truth)[0])
data.loc[rng.uniform(size=len(data)) < 0.15, "ozone"] = np.nan

fit = kf.glmm(f"ozone ~ {terms}", data, "lognormal")
print(fit.summary())

gaps = data[data["ozone"].isna()]
print("\nSome of the gaps, filled:")
print(gaps.drop(columns="ozone").join(fit.predict(gaps, interval="observation")).head())

town = pd.DataFrame({"lon": 7.85, "lat": 48.0, "date": pd.date_range("2024-07-30", periods=5)})
print("\nA town with no station, and the probability of a reading above 80:")
print(fit.predict(town.set_index("date"), interval="observation", exceed=80).round(2))

print("\nHow well does the model predict at a station that it has not seen?")
print(kf.cross_validate(fit, by="site", folds=3))
