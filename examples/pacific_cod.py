"""An index of Pacific cod in Queen Charlotte Sound, from a model whose left-out tows add up.

    python examples/pacific_cod.py pcod.csv grid.csv

It writes its figures and tables to the folder `cod`.

The data come with the R package sdmTMB, from Fisheries and Oceans Canada. To export them:

    write.csv(sdmTMB::pcod, "pcod.csv"); write.csv(sdmTMB::qcs_grid, "grid.csv")

The usual Tweedie model, with year effects and two fields, fails the `calibration` check: it
overpredicts left-out tows by over a quarter. Here depth, and a part for presence, say where cod are
absent, which leaves the amounts a field of small variance.
"""

import sys
from pathlib import Path

import kronfit as kf

tows, cells = (kf.read_table(path).rename(columns=str.lower) for path in sys.argv[1:3])
tows = tows.rename(columns={"time": "year"})

fixed = "density ~ 0 + C(year) + poly(log(depth), 2)"
formulas = [f"{fixed} + exponential(x, y):ar1(year)", f"{fixed} + exponential(x, y)"]
fit = kf.glmm(formulas, tows, "delta_gamma")
print(fit.summary())
print(fit.loo())

# Densities are in kg per square km, and each cell has 4 square km.
grid = cells[["x", "y", "depth"]].merge(tows[["year"]].drop_duplicates(), how="cross")
index = fit.total(grid, by="year", weights=4 / 1000)
index["mean tow"] = tows.groupby("year")["density"].mean() * len(cells) * 4 / 1000
print("\nBiomass in tonnes, beside the mean tow times the area:")
print(index.round(2))

out = Path("cod")
out.mkdir(exist_ok=True)
kf.write_table(index.reset_index(), out / "index.csv")
kf.write_table(fit.anova().reset_index(), out / "tests.csv")
kf.write_table(fit.params.reset_index("part"), out / "parameters.csv")

fit.plot("effect", name="depth").savefig(out / "depth.pdf")
fit.plot("total", new=grid, by="year", weights=4 / 1000).savefig(out / "index.pdf")
fit.plot("map", new=grid, times=[2003, 2009, 2017]).savefig(out / "density.pdf")
print(f"\nThe figures and tables are in {out}/.")
