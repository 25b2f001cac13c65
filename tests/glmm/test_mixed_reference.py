"""Against glmmTMB, on simulated data. benchmarks/against_glmmtmb.py wrote both files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kronfit as kf

DATA = pd.read_csv(Path(__file__).with_name("mixed.csv"))
ANSWERS = json.loads(Path(__file__).with_name("mixed.json").read_text())


@pytest.mark.parametrize("name", ANSWERS)
def test_laplace_agrees_with_glmmtmb(name):
    case = ANSWERS[name]
    fit = kf.glmm(case["formula"], DATA, case["family"], method="laplace", **case["formulas"])
    coef = fit.named_part(None).coef
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-3)
    assert np.abs((coef.estimate - case["coef"]) / case["se"]).max() < 0.02
    np.testing.assert_allclose(coef.se, case["se"], rtol=0.02)
