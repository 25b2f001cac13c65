"""Text in figures, under the user's own matplotlib settings."""

import io
import re

import numpy as np
import pandas as pd
import pytest

import kronfit as kf

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
pyplot = pytest.importorskip("matplotlib.pyplot")


def drawn_text(figure):
    stream = io.StringIO()
    figure.savefig(stream, format="svg")
    pyplot.close(figure)
    return "\n".join(re.findall(r"<text.*?</text>", stream.getvalue(), re.S))


@pytest.mark.parametrize("setting", ["axes.formatter.use_mathtext", "text.usetex"])
def test_numbers_are_typeset_and_labels_stay_plain(setting):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product(
        [range(12), ["$5-$9", "b"], pd.date_range("2020", periods=5, freq="MS")], names=list("igt")
    )
    data = pd.DataFrame({"y": rng.normal(size=(12, 2, 5)).cumsum(axis=2).ravel()}, index)
    data = data.reset_index().assign(y=lambda d: 1e7 * d.y)
    estimate = kf.mle(data, sample="i", axes=["g", "t"], value="y")
    fit = kf.glmm("y ~ iid(i):ar1(t)", data)
    with matplotlib.rc_context({setting: True, "svg.fonttype": "none"}):
        texts = [drawn_text(estimate.plot())]
        texts += [drawn_text(fit.plot(kind)) for kind in ("field", "series", "residuals")]
    assert ">$5-$9<" in texts[0]
    assert all("<tspan" in text and "mathdefault" not in text for text in texts)
