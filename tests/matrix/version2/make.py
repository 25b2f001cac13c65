"""Wrote the files beside it, with kronfit as it was before the sandwich (commit 031be01)."""

import json
from pathlib import Path

import numpy as np

import kronfit as kf

HERE = Path(__file__).parent
Y = np.sin(np.arange(240.0) ** 2).reshape(20, 3, 4).cumsum(axis=2)
GAPPY = np.where(np.arange(240).reshape(Y.shape) % 17 == 0, np.nan, Y)
MODELS = {
    "groups": (Y, {"mean": kf.Groups(np.arange(20) % 2)}),
    "gaps": (GAPPY, {"structure": ["cs", "diagonal"], "mean": kf.ConstantAlong(2)}),
    "heavy": (Y**3, {"structure": {2: "ar1"}, "df": "estimate"}),
    "shrunk": (Y, {"shrinkage": 0.2}),
}


def answers(fit):
    tables = fit.params, fit.intervals(0.8), fit.correlations(1), fit.correlations(2)
    numbers = [table[["estimate", "se", "lower", "upper"]].to_numpy().ravel() for table in tables]
    return np.r_[fit.loglik, fit.aic, fit.bic, fit.n_parameters, fit.rho, *numbers].tolist()


if __name__ == "__main__":
    fits = {name: kf.mle(data, **options) for name, (data, options) in MODELS.items()}
    for name, fit in fits.items():
        fit.save(HERE / f"{name}.fit")
    (HERE / "answers.json").write_text(json.dumps({k: answers(fit) for k, fit in fits.items()}))
