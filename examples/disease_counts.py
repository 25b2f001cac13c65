"""Disease counts by area and year: relative risks, and where they are high.

    python examples/disease_counts.py [states.shp]

It writes its figures and tables to the folder `disease`. With a file of the states' polygons the
maps are drawn on those, and otherwise as dots. The states, their borders and their incomes are
real. The cases are simulated.
"""

import sys
from pathlib import Path

import numpy as np

import kronfit as kf

out = Path("disease")
out.mkdir(exist_ok=True)
main_effects = "cases ~ wealth + offset(log(expected)) + bym2(state) + rw1(year)"


def write_example_files():
    data, neighbours = kf.datasets.us_income()
    data = data.query("year >= 2002").copy()
    data["wealth"] = np.log(data["income"] / data.groupby("year")["income"].transform("mean"))
    data["expected"] = np.random.default_rng(0).uniform(20, 200, len(data)).round(1)
    truth = {"Intercept": 0.0, "wealth": -0.8, "mix": 0.6, "bym2(state).variance": 0.05}
    truth |= {"rw1(year).variance": 0.002, "icar(state):rw1(year).variance": 0.005}
    formula = f"{main_effects} + icar(state):rw1(year)"
    data["cases"] = kf.simulate(formula, data, "poisson", params=truth, neighbours=neighbours)[0]
    kf.write_table(data, out / "counts.csv")
    kf.write_table(neighbours, out / "neighbours.csv")


write_example_files()
data = kf.read_table(out / "counts.csv")
neighbours = kf.read_neighbours(out / "neighbours.csv")
if len(sys.argv) > 1:
    import geopandas

    areas = geopandas.read_file(sys.argv[1])
else:
    areas = data.groupby("state")[["lon", "lat"]].first()

# Knorr-Held's four interactions, with penalised-complexity priors.
interactions = {
    "I": "iid(state):iid(year)",
    "II": "iid(state):rw1(year)",
    "III": "icar(state):iid(year)",
    "IV": "icar(state):rw1(year)",
}
priors = {"variance": (1, 0.01), "mix": (0.5, 0.5)}
fits = {
    name: kf.glmm(f"{main_effects} + {term}", data, "poisson", neighbours=neighbours, priors=priors)
    for name, term in interactions.items()
}
comparison = kf.compare(**fits)
fit = fits["IV"]
print(comparison, fit.summary(), sep="\n\n")

risks = data[["state", "year"]].join(fit.predict(offset=False, exceed=1.25))
kf.write_table(comparison.reset_index(), out / "models.csv")
kf.write_table(fit.coefficients(ratios=True).reset_index(names="term"), out / "rate_ratios.csv")
kf.write_table(fit.params, out / "parameters.csv")
kf.write_table(risks, out / "risks.csv")

shown = {"areas": areas, "times": [2002, 2005, 2009]}
fit.plot("map", show="risk", **shown).savefig(out / "risk.pdf")
fit.plot("map", show="exceedance", exceed=1.25, **shown).savefig(out / "exceedance.pdf")
fit.plot("field", term="rw1(year)").savefig(out / "trend.pdf")
fit.plot("effect").savefig(out / "wealth.pdf")
print(f"\nThe figures and tables are in {out}/.")
