"""Wrote the files beside it, with release 0.1.0. Each fit has columns that now read otherwise."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import kronfit as kf

assert kf.__version__ == "0.1.0"
rng = np.random.default_rng(0)
site, t = np.divmod(np.arange(48), 6)
walk = rng.normal(size=(8, 6)).cumsum(axis=1).ravel()
data = pd.DataFrame({"site": site, "z": rng.normal(size=48), "flag": rng.random(48) < 0.5})
data["y"] = walk + data["z"] * data["flag"] + rng.normal(0, 0.5, 48)
data["hour"] = np.array([2021013021, 2021013022, 2021013023, 2021013100, 2021013101, 2021013102])[t]
data["second"] = t / 200
data["share"] = rng.choice(["10%", "20%"], 48)
data["day"] = rng.choice(["03/04/2020", "05/04/2020"], 48)
data["text"] = [f"{x:.3f}" for x in rng.uniform(1, 9, 48)]
formulas = {
    "logical": "y ~ z:flag + z:I(site > 3) + iid(site)",
    "packed": "y ~ iid(site):ar1(hour)",
    "seconds": "y ~ iid(site):ar1(second)",
    "text": "y ~ share + day + log(text) + iid(site)",
    "bar": "y ~ iid(site) + ar1(second + 0 | flag, rho=0.5)",
}
here, answers = Path(__file__).parent, {}
for name, formula in formulas.items():
    fit = kf.glmm(formula, data)
    fit.save(here / f"{name}.fit")
    answers[name] = fit.predict(data.iloc[[40, 3]])[["estimate", "se"]].to_numpy().tolist()
(here / "answers.json").write_text(json.dumps(answers) + "\n")
