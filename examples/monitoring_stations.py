"""Monitoring stations: fill the gaps, forecast, and map the chance of passing a limit.

It writes its figures and tables to the folder `stations`. The readings are simulated.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import kronfit as kf

out = Path("stations")
out.mkdir(exist_ok=True)
# A field that changes from day to day, and a lasting one.
terms = "matern(lon, lat, name='daily'):ar1(date) + exponential(lon, lat, name='lasting')"


def write_example_file():
    rng = np.random.default_rng(0)
    stations = pd.DataFrame({"lon": rng.uniform(5, 10, 35), "lat": rng.uniform(47, 51, 35)})
    stations = stations.round(3).assign(station=[f"Station {k + 1}" for k in range(35)])
    days = pd.DataFrame({"date": pd.date_range("2024-06-01", "2024-07-31")})
    data = stations.merge(days, how="cross")
    truth = {"Intercept": 4.0, "daily.variance": 0.1, "daily.range": 120, "rho": 0.6}
    truth |= {"lasting.variance": 0.05, "lasting.range": 60, "dispersion": 0.01}
    data["ozone"] = np.exp(kf.simulate(f"y ~ {terms}", data, params=truth)[0]).round(1)
    data.loc[rng.uniform(size=len(data)) < 0.15, "ozone"] = np.nan
    kf.write_table(data, out / "readings.csv")


write_example_file()
data = kf.read_table(out / "readings.csv")
fit = kf.glmm(f"ozone ~ {terms}", data, "lognormal")
print(fit.summary())
kf.write_table(fit.params, out / "parameters.csv")

gaps = data[data["ozone"].isna()].drop(columns="ozone")
kf.write_table(gaps.join(fit.predict(gaps, interval="observation")), out / "gaps_filled.csv")

# The fit knows the stations by their coordinates, and takes their names from the table.
stations = data[["station", "lon", "lat"]].drop_duplicates()
future = stations.merge(pd.DataFrame({"date": pd.date_range("2024-08-01", periods=5)}), how="cross")
fit.plot("series", names=stations, new=future).savefig(out / "series.pdf")

cells = [np.linspace(5, 10, 26), np.linspace(47, 51, 31)]
grid = pd.MultiIndex.from_product(cells, names=["lon", "lat"]).to_frame(index=False)
days = ["2024-07-30", "2024-07-31", "2024-08-01"]
fit.plot("map", new=grid, times=days).savefig(out / "ozone.pdf")
fit.plot("map", new=grid, times=days, exceed=80).savefig(out / "above_80.pdf")

print("\nHow well does the model predict at a station that it has not seen?")
print(kf.cross_validate(fit, by="site", folds=3))
print(f"\nThe figures and tables are in {out}/.")
