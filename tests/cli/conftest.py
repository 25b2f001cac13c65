import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from kronfit.cli import main


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in a scratch folder, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        result = Run(main(list(map(str, words))), *capsys.readouterr())
        assert result.code == code, result.err
        assert "Traceback" not in result.err
        return result

    return run


@pytest.fixture
def counts(run):
    """Counts in a chain of eight areas over six years, also as counts.csv and edges.csv."""
    rng = np.random.default_rng(1)
    areas = [f"0{k}" for k in range(1, 9)]
    data = pd.DataFrame({"area": areas * 6, "year": np.repeat(np.arange(2001, 2007), 8)})
    data["x"] = rng.normal(size=48).round(2)
    field = 0.3 * rng.normal(size=(6, 8)).cumsum(axis=0).cumsum(axis=1).ravel() / 2
    data["cases"] = rng.poisson(np.exp(2.5 + 0.3 * data["x"] + field))
    edges = pd.DataFrame({"a": areas[:-1], "b": areas[1:]})
    data.to_csv("counts.csv", index=False)
    edges.to_csv("edges.csv", index=False)
    return data, edges
