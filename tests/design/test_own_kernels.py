"""What a kernel of the user's own declares reaches the design."""

from copy import copy

import numpy as np
import pandas as pd
import pytest

import kronfit as kf
from kronfit.data.table import DataNote
from kronfit.spacetime.formula.build import build_design


class Trend(kf.kernels.Exponential):
    """A field beside a straight line, which is centred on the fitted points."""

    name = "trend"

    def bind(self, points):
        bound = copy(self)
        bound.centre = points.mean()
        return bound

    def unpenalised(self, points):
        return {"slope": points[:, 0] - self.centre}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.permutation(60) % 11.0, "z": rng.uniform(1, 2, 60)})
    return data.assign(y=data.z * (data.x + 2 * np.sin(data.x)) + rng.normal(size=60))


@pytest.mark.parametrize("times", ["", "z:"])
def test_unpenalised_columns_are_fixed_effects_in_fitted_and_new_rows(data, times, tmp_path):
    objects = {"trend": Trend}
    fit = kf.glmm(f"y ~ z + {times}trend(x, range=2, name='f')", data, objects=objects)
    by_hand = kf.glmm(f"y ~ z + {times}I(x - 5) + {times}exponential(x, range=2)", data)
    assert fit.design.columns == ("Intercept", "z", "f[slope]")
    np.testing.assert_allclose(fit.beta, by_hand.beta, rtol=1e-6)
    fit.save(tmp_path / "a.fit")
    new = pd.DataFrame({"x": [14, 2.5, 14], "z": [1, 2, 3]})
    for model in (fit, kf.load(tmp_path / "a.fit", objects=objects)):
        np.testing.assert_allclose(model.predict(new), by_hand.predict(new), rtol=1e-6)


def test_faulty_unpenalised_columns_are_refused(data):
    class Short(Trend):
        def unpenalised(self, points):
            return {"slope": points[1:, 0]}

    with pytest.raises(kf.InputError, match=r"'slope' of short\(x\) must have one"):
        build_design("y ~ short(x)", data, objects={"short": Short})
    spanned = build_design("y ~ x + trend(x)", data, objects={"trend": Trend})[0]
    assert spanned.columns == ("Intercept", "x")
    with pytest.raises(kf.InputError, match="Two kernels"):
        build_design("y ~ trend(x):trend(z)", data, objects={"trend": Trend})


def test_an_exchangeable_kernel_takes_new_labels(data):
    class Alike(kf.kernels.Kernel):
        name, domain, exchangeable = "alike", "labels", True

        def evaluate(self, geometry, values):
            return (geometry == 0).astype(float)

    design = build_design("y ~ alike(x)", data, objects={"alike": Alike})[0]
    with pytest.warns(DataNote, match="new groups"):
        assert design.rows({"x": [99]}).terms[0].points[0].tolist() == [[11]]
