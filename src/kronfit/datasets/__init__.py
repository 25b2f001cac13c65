"""Real data to try kronfit on. The file NOTICE beside this one has the credit and the licence."""

from importlib.resources import files

import pandas as pd

__all__ = ["us_income"]


def us_income() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Income per head in the 48 contiguous US states, 1929-2009, and which states touch.

    Returns `(data, neighbours)`. `data` has a row for each state and year, with the columns
    `state`, `lon`, `lat` (the centroid), `year` and `income` (dollars of the day). `neighbours`
    lists each pair of touching states once. From libpysal (BSD licence), by the PySAL Developers.
    """
    data = _table("us_income.csv").melt(
        ["state", "lon", "lat"], var_name="year", value_name="income"
    )
    return data.astype({"year": "int64"}), _table("us_neighbours.csv")


def _table(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(name).open("rb") as stream:
        return pd.read_csv(stream)
