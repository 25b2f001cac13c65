"""Fits of real data against answers that TMB gave."""

import numpy as np
import pandas as pd
import pytest
from glmm_cases import reference_case

import kronfit as kf

CASES = """flu_nbinom2_leroux flu_poisson glasgow_resp_poisson glasgow_resp_poisson_leroux
glasgow_sales_binomial irish_wind_gaussian_site noaa_tmax_gaussian ny_ozone_gaussian_site
ohio_poisson_leroux pcod_bernoulli pcod_tweedie wren_nbinom2_site""".split()  # noqa: SIM905


def named(fit, params):
    """The reference's parameters under kronfit's names."""
    owners = {name: (fit.terms[1], name[5:]) for name in params if name.startswith("site_")}
    owners |= {name: (fit.family.name, name) for name in ("dispersion", "power")}
    own = {name: (fit.terms[0], name.replace("lambda", "mix")) for name in params} | owners
    return {own[name]: value for name, value in params.items()}


@pytest.mark.parametrize("name", CASES)
def test_reference_fit(shared, name):
    case, data, options, names = reference_case(shared, name)
    assert sorted(names) == CASES
    fit = kf.glmm(case["formula"], data, **options)
    assert fit.n_obs == case["n_obs"]
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-3)

    probe = case["probe"]
    fixed = named(fit, probe["params"]) | dict(
        zip(fit.coef.index, probe["coef"].values(), strict=True)
    )
    at_probe = kf.glmm(case["formula"], data, fixed=fixed, **options)
    assert at_probe.loglik == pytest.approx(probe["loglik"], abs=1e-4)

    coef = pd.DataFrame(case["coef"]).T.set_axis(fit.coef.index)
    assert ((fit.coef.estimate - coef.estimate) / coef.se).abs().max() < 0.02
    np.testing.assert_allclose(fit.coef.se, coef.se, rtol=0.02)
    params = fit.params.set_index(["term", "parameter"])
    for key, value in named(fit, case["params"]).items():
        assert abs(params.estimate[key] - value) < 0.02 * params.se[key]

    used = data.iloc[fit.rows.kept]
    rows = used.iloc[np.round(np.linspace(1, len(used), 8)).astype(int) - 1]
    found, latent = fit.predict(rows, "link", conditional=True), pd.DataFrame(case["latent"])
    np.testing.assert_allclose(found.estimate, latent.eta, atol=1e-3)
    np.testing.assert_allclose(found.se, latent.latent_sd, rtol=1e-3)
