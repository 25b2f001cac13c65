"""Each family against the stored answers of glmmTMB and mgcv; families.R makes them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kronfit as kf
from kronfit.spacetime.families import FAMILIES, HURDLES, Response, get_family

STORED = json.loads(Path(__file__).with_name("families.json").read_text())


def label(case):
    options = [
        key if key != "family" and key != "link" else v for key, v in case["options"].items() if v
    ]
    return "-".join(options)


def test_every_family_has_a_stored_fit():
    """A hurdle's fit holds that of its truncated counts."""
    mixed = json.loads((Path(__file__).parents[1] / "glmm/mixed.json").read_text()).values()
    stored = {case["options"]["family"] for case in STORED["cases"]} | {c["family"] for c in mixed}
    assert stored | {HURDLES[name] for name in stored & set(HURDLES)} == {*FAMILIES, *HURDLES}


@pytest.mark.parametrize("case", STORED["cases"], ids=label)
def test_fit_matches_glmmtmb(case):
    fit = kf.glmm(
        case["formula"], pd.DataFrame(STORED["data"]), method="laplace", **case["options"]
    )
    assert fit.loglik == pytest.approx(sum(part["loglik"] for part in case["parts"]), abs=1e-3)
    parts = fit.parts if case["options"]["family"] in HURDLES else [fit]
    for part, stored in zip(parts, case["parts"], strict=True):
        distance = (part.coef["estimate"].to_numpy() - stored["coef"]) / stored["se"]
        assert np.abs(distance).max() < 0.02
        np.testing.assert_allclose(part.coef["se"], stored["se"], rtol=0.02)
        params = part.params.set_index("parameter")
        for name, value in stored.get("values", {}).items():
            assert abs(params.loc[name, "estimate"] - value) < 0.02 * params.loc[name, "se"]


def test_tweedie_density_matches_mgcv():
    for row in pd.DataFrame(STORED["tweedie_at_mean_2"]).itertuples():
        values = {"dispersion": row.phi, "power": row.power}
        found = get_family("tweedie").log_density(Response(np.array([row.y])), np.log([2]), values)
        assert found[0] == pytest.approx(row.log_density, rel=1e-9, abs=1e-8)
