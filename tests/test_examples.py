import runpy
import sys
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from matplotlib import pyplot

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example, whose fit must pass its checks, and which must write figures and tables."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert names["fit"].check()
        assert "Log-likelihood" in capsys.readouterr().out
        assert len(list(names["out"].glob("*.pdf"))) >= 3
        assert pd.read_csv(names["out"] / "parameters.csv")["se"].gt(0).all()
        return names

    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    yield run
    pyplot.close("all")


def test_the_disease_model_finds_the_effect_of_wealth(run):
    wealth = run("disease_counts")["fit"].coef.loc["wealth"]
    assert wealth["lower"] < -0.8 < wealth["upper"] < 0


def test_every_gap_at_the_stations_is_filled(run):
    names = run("monitoring_stations")
    filled = pd.read_csv(names["out"] / "gaps_filled.csv")
    assert filled["estimate"].count() == names["data"]["ozone"].isna().sum() > 0


def test_the_survey_finds_the_best_depth(run):
    curve = run("survey_index")["fit"].effect("depth")
    assert curve["depth"][curve["estimate"].idxmax()] == pytest.approx(130, abs=25)


def test_the_cod_index_passes_its_checks(run, shared):
    folder = shared / "data/spacetime"
    pd.read_csv(folder / "pcod_grid.csv")[::9].to_csv("grid.csv")
    index = run("pacific_cod", folder / "pcod.csv", "grid.csv")["index"]
    assert (index["estimate"] / index["mean tow"]).between(0.6, 1.25).all()
