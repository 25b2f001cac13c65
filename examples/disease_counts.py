"""Disease counts by area: relative risks, and where they are high.

The states, their borders and their incomes are real. The cases are simulated.
"""

import numpy as np

import kronfit as kf

data, neighbours = kf.datasets.us_income()
data = data.query("year >= 1995").copy()
data["wealth"] = np.log(data["income"] / data.groupby("year")["income"].transform("mean"))
data["expected"] = np.random.default_rng(0).uniform(20, 200, len(data))

formula = "cases ~ wealth + offset(log(expected)) + leroux(state):ar1(year)"
truth = {"Intercept": 0.0, "wealth": -0.8, "variance": 0.15, "mix": 0.8, "rho": 0.85}
data["cases"] = kf.simulate(formula, data, "poisson", params=truth, neighbours=neighbours)[0]

fit = kf.glmm(formula, data, "poisson", neighbours=neighbours)
print(fit.summary())

without_borders = kf.glmm(formula.replace("leroux", "iid"), data, "poisson")
print(kf.compare(leroux=fit, independent=without_borders))

# With an expected count of 1, the mean is the relative risk.
latest = data.query("year == 2009").set_index("state").assign(expected=1.0)
risk = fit.predict(latest, exceed=1.25)
print("\nRelative risk in 2009, and the probability that it is above 1.25:")
print(risk.nlargest(5, "exceedance").round(2))
