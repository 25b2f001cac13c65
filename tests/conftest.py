import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile(
    "kronfit", derandomize=True, deadline=None, max_examples=25, database=None
)
settings.load_profile("kronfit")

SHARED = Path(os.environ.get("KRONFIT_SHARED", Path(__file__).resolve().parents[2] / "shared"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference answers, which the project cannot ship."""
    if not (SHARED / "reference").is_dir():
        if os.environ.get("KRONFIT_REQUIRE_SHARED"):
            pytest.fail(f"the reference data are required, and {SHARED} does not hold them")
        pytest.skip("the reference data are not beside the checkout (set KRONFIT_SHARED)")
    return SHARED
