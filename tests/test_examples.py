import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["disease_counts", "monitoring_stations", "survey_index"])
def test_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert names["fit"].check()
    assert "Log-likelihood" in capsys.readouterr().out


def test_the_cod_index_passes_its_checks(shared, tmp_path, monkeypatch):
    folder, grid = shared / "data/spacetime", tmp_path / "grid.csv"
    pd.read_csv(folder / "pcod_grid.csv")[::9].to_csv(grid)
    monkeypatch.setattr(sys, "argv", ["", str(folder / "pcod.csv"), str(grid)])
    names = runpy.run_path(str(EXAMPLES / "pacific_cod.py"), run_name="__main__")
    assert names["fit"].check()
    assert (names["index"]["estimate"] / names["index"]["mean tow"]).between(0.6, 1.25).all()
