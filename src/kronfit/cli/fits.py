"""Commands on saved fits, and `kronfit example`."""

from pathlib import Path
from typing import Any

from kronfit.cli.options import Json
from kronfit.cli.printing import show, show_text
from kronfit.errors import InputError


def load_glmm(path: str, purpose: str) -> Any:
    from kronfit.io.archive import load

    fit = load(path)
    if not hasattr(fit, "predict"):
        raise InputError(
            f"{purpose} needs a fit from kronfit glmm, and {path} is from kronfit mle."
        )
    return fit


def summary(fit: str, /, *, json: Json = False) -> None:
    """Print a saved fit again.

    Parameters
    ----------
    fit
        A fit saved by kronfit glmm or kronfit mle.
    """
    from kronfit.io.archive import load

    show(load(fit), as_json=json)


def example(folder: str = ".", /) -> None:
    """Write real data to try the commands on: incomes in 48 US states, 1929-2009.

    Parameters
    ----------
    folder
        Where to write income.csv and neighbours.csv.
    """
    from kronfit.datasets import us_income
    from kronfit.io.output import write_table

    data, neighbours = Path(folder, "income.csv"), Path(folder, "neighbours.csv")
    for path in (data, neighbours):
        if path.exists():
            raise InputError(f"{path} exists already. Name another folder.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    for table, path in zip(us_income(), (data, neighbours), strict=True):
        write_table(table, path)
    show_text(
        f"Wrote {data} and {neighbours} (data from libpysal, by the PySAL Developers). Try:\n"
        f'  kronfit glmm {data} "log(income) ~ C(year) + leroux(state):ar1(year)" '
        f"--neighbours {neighbours}"
    )
