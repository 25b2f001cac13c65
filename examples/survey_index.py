"""A survey that visits new sites every year: a depth curve, an index of abundance, and maps.

It writes its figures and tables to the folder `survey`. The catches are simulated.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import kronfit as kf

out = Path("survey")
out.mkdir(exist_ok=True)
field = "offset(log(swept)) + exponential(x, y):ar1(year)"


def write_example_files():
    def with_depth(table):
        return table.assign(depth=50 + 2 * table["x"] + 20 * np.sin(table["y"] / 15))

    rng = np.random.default_rng(0)
    tows = with_depth(pd.DataFrame(rng.uniform(0, 100, (600, 2)), columns=["x", "y"]))
    tows["year"] = rng.choice([2015, 2017, 2018, 2021, 2023], len(tows))
    tows["swept"] = rng.uniform(0.5, 1.5, len(tows))
    mean = "offset(2.5 - ((depth - 130) / 70) ** 2)"
    truth = {"variance": 1.0, "range": 15, "rho": 0.8, "dispersion": 2.0, "power": 1.5}
    tows["catch"] = kf.simulate(f"catch ~ 0 + {mean} + {field}", tows, "tweedie", params=truth)[0]
    kf.write_table(tows, out / "tows.csv")
    cells = pd.MultiIndex.from_product([np.arange(2, 100, 4)] * 2, names=["x", "y"])
    kf.write_table(with_depth(cells.to_frame(index=False)).assign(area=16), out / "cells.csv")


write_example_files()
tows, cells = kf.read_table(out / "tows.csv"), kf.read_table(out / "cells.csv")

formula = f"catch ~ 0 + C(year) + s(depth) + {field}"
fit = kf.glmm(formula, tows, "tweedie")
print(fit.summary())
print(kf.compare(tweedie=fit, hurdle=kf.glmm(formula, tows, "delta_gamma")))

# A swept area of 1 makes each prediction a density.
grid = cells.assign(swept=1.0).merge(tows[["year"]].drop_duplicates(), how="cross")
index = fit.total(grid, by="year", weights="area")
print("\nBiomass by year:", index.round(2), sep="\n")
kf.write_table(index.reset_index(), out / "index.csv")
kf.write_table(fit.anova().reset_index(), out / "tests.csv")
kf.write_table(fit.params, out / "parameters.csv")

fit.plot("effect", name="depth").savefig(out / "depth.pdf")
fit.plot("total", new=grid, by="year", weights="area").savefig(out / "index.pdf")
fit.plot("total", new=grid, by="year", mean_of=["x", "y"]).savefig(out / "centre.pdf")
fit.plot("map", new=grid).savefig(out / "density.pdf")
print(f"\nThe figures and tables are in {out}/.")
