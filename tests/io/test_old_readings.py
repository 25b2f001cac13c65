"""Fits saved by release 0.1.0 read their columns as that release did."""

import json
from pathlib import Path

import numpy as np
import pytest

import kronfit as kf

FOLDER = Path(__file__).parent / "readings1"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())


@pytest.mark.parametrize("name", ANSWERS)
def test_predictions_are_unchanged_even_after_saving_again(name, tmp_path):
    old = kf.load(FOLDER / f"{name}.fit")
    old.save(tmp_path / "again.fit")
    for fit in (old, kf.load(tmp_path / "again.fit")):
        predicted = fit.predict(fit.design.frame.iloc[[40, 3]])
        np.testing.assert_allclose(predicted[["estimate", "se"]], ANSWERS[name], rtol=1e-6)
