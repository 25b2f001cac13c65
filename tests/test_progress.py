import io
import sys

import pytest
from glmm_cases import USUAL, survey

import kronfit as kf
from kronfit import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "notebook", "shown"),
    [(Terminal, False, True), (io.StringIO, True, True), (io.StringIO, False, False)],
)
def test_a_long_fit_reports_only_to_someone_watching(stream, notebook, shown, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", errors := stream())
    monkeypatch.setenv("TERM", "xterm")
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", object())
    kf.glmm(USUAL, survey(), "poisson")
    assert ("step 2: log-likelihood" in errors.getvalue()) == shown
    assert bool(errors.getvalue()) == shown
