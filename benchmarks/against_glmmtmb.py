"""Slopes, formulas for the family, and count hurdles, against glmmTMB's Laplace fits.

With --keep it rewrites the data and answers that tests/glmm/test_mixed_reference.py reads.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from harness import SCRATCH, in_r, print_table

import kronfit as kf

# The formula, the family and its formulas; and glmmTMB's arguments after the formula.
CASES = {
    "slopes": ("normal ~ x + (1 + x | g)", "gaussian", {}, "gaussian"),
    "independent": ("count ~ x + (1 + x || g) + (1 | h)", "poisson", {}, "poisson"),
    "three effects": ("count ~ x + z + (1 + x + z | g) + (1 | h)", "nbinom2", {}, "nbinom2"),
    "category": ("normal ~ gear + (0 + gear | g)", "gaussian", {}, "gaussian"),
    "dispersion": ("count ~ x + (1 | g)", "nbinom2", {"dispersion": "~ gear + z"}, "nbinom2"),
    "variance": ("normal ~ x + (1 + x | g)", "gaussian", {"dispersion": "~ gear"}, "gaussian"),
    "tweedie": ("amount ~ x + (1 | g)", "tweedie", {"dispersion": "~ 0 + gear"}, "tweedie"),
    "zero": ("sparse ~ x + (1 | g)", "zipoisson", {"zero": "~ z"}, "poisson"),
    "both": (
        "sparse ~ x + (1 | g)",
        "zinbinom2",
        {"zero": "~ z", "dispersion": "~ gear"},
        "nbinom2",
    ),
    "poisson hurdle": ("sparse ~ x + z + (1 | g)", "delta_poisson", {}, "truncated_poisson"),
    "nbinom2 hurdle": ("sparse ~ x + z + (1 | g)", "delta_nbinom2", {}, "truncated_nbinom2"),
}
KEPT = Path(__file__).parents[1] / "tests/glmm/mixed"


def simulated(n=720):
    rng = np.random.default_rng(5)
    data = pd.DataFrame({"g": np.arange(n) % 36, "h": rng.integers(15, size=n)})
    data["x"], data["z"], gear = rng.uniform(0, 3, n), rng.normal(size=n), rng.integers(3, size=n)
    data["gear"] = np.array(["net", "trap", "trawl"])[gear]
    u = rng.normal(size=(36, 6))[data.g] * [0.6, 0.3, 0.3, 0.5, 0.5, 0.5]
    eta = 1 + u[:, 0] + (0.2 + u[:, 1] - 0.2 * u[:, 0]) * data.x + u[:, 2] * data.z
    mean, k = np.exp(eta + rng.normal(0, 0.3, 15)[data.h]), np.array([1.5, 4, 10])[gear]
    data["normal"] = eta + u[np.arange(n), 3 + gear] + rng.normal(size=n) / k**0.5
    data["count"] = rng.poisson(rng.gamma(k, mean / k))
    data["sparse"] = data["count"] * (rng.logistic(size=n) > data.z - 1)
    data["amount"] = rng.gamma(rng.poisson(np.sqrt(mean) * k / 6), 6 * np.sqrt(mean) / k)
    return data.round(3)


def glmmtmb(formula, family, formulas, theirs):
    zero = "~ ." if family.startswith("delta") else formulas.get("zero", "~ 0")
    return in_r(
        f"""library(glmmTMB); d <- read.csv("mixed.csv")
        m <- glmmTMB({formula}, d, {theirs}, ziformula = {zero},
            dispformula = {formulas.get("dispersion", "~ 1")})
        own <- coef(summary(m))$cond
        list(loglik = as.numeric(logLik(m)), coef = own[, 1], se = own[, 2])"""
    )


def compared(name, data, answers):
    formula, family, formulas, _ = CASES[name]
    answers[name] = {"formula": formula, "family": family, "formulas": formulas}
    answers[name] |= (theirs := glmmtmb(*CASES[name]))
    fit = kf.glmm(formula, data, family, method="laplace", **formulas)
    coef = fit.named_part(None).coef
    gap = np.abs((coef.estimate - theirs["coef"]) / theirs["se"]).max()
    return (
        name,
        f"{fit.loglik - theirs['loglik']:.1e}",
        gap,
        f"{np.abs(coef.se / theirs['se'] - 1).max():.2%}",
    )


if __name__ == "__main__":
    data, answers = simulated(), {}
    data.to_csv(SCRATCH / "mixed.csv", index=False)
    header = [
        "case",
        "log-likelihood off by",
        "coefficients, in standard errors",
        "standard errors",
    ]
    print_table(header, (compared(name, data, answers) for name in CASES))
    if "--keep" in sys.argv:
        data.to_csv(KEPT.with_suffix(".csv"), index=False)
        KEPT.with_suffix(".json").write_text(json.dumps(answers, indent=1) + "\n")
