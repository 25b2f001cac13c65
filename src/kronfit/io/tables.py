"""Tables as people save them: CSV, TSV, Excel and Parquet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import pandas as pd

from kronfit.arguments import one_of
from kronfit.data.readings import Reading
from kronfit.errors import InputError
from kronfit.io.files import PathLike, local_file, note
from kronfit.io.grid import Cells, is_number, split_header, without_subtotals
from kronfit.io.rules import Rules
from kronfit.io.source import PARQUET, Source, lengthen, open_grid, open_parquet
from kronfit.text import option, quoted


def read_table(
    path: PathLike,
    *,
    columns: Sequence[str] | None = None,
    labels: Sequence[str] = (),
    wide: tuple[str, str] | None = None,
    ids: Sequence[str] | None = None,
    sheet: str | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    decimal: Literal[".", ","] | None = None,
    dates: str | None = None,
    na: Sequence[str] | None = None,
    case: Literal["ignore", "keep"] | None = None,
    totals: Literal["drop", "keep"] = "drop",
    like: Any = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Excel or Parquet file. The index holds each row's line in the file.

    Parameters
    ----------
    columns
        Read only these, in any letter case, and raise if one has a stray or ambiguous value.
        Without it such a column stays text, and a model that uses it raises instead.
    labels
        Columns of codes, which keep their exact text: "2A" beside "21" is no mistake.
    wide
        For a table with one column a time: the names to give the time and the value, such as
        `("year", "income")`. The result has one row a cell.
    ids
        With `wide`, the columns that are not times. By default, those whose names are neither
        numbers nor dates.
    sheet, header, delimiter, encoding
        The workbook's sheet, the line of the column names, the separator, the text encoding.
    decimal
        The decimal mark, where the file does not show it.
    dates
        "dmy", "mdy" or "ymd" where the file does not show the order, or a `strptime` format.
    na
        The spellings of a missing value, in place of the usual ones. An empty cell always is one.
    case
        Whether labels that differ only in letter case are one ("ignore") or two ("keep").
    totals
        With "keep", rows of subtotals within the table are read as data.
    like
        A fitted GLMM. The columns that it uses are read as they were in the fit.
    """
    wanted, uses = _names(columns), fitted_readings(like)
    source = open_table(
        path, wanted or list(uses), wide, ids, sheet, header, delimiter, encoding, totals,
        decimal=decimal, dates=dates, na=na, case=case,
    )  # fmt: skip
    by_place = {j: use for name, use in uses.items() for j in source.matches(name)}
    by_place |= {source.find(name): Reading("label") for name in _names(labels)}
    if columns is not None:
        return source.read({n: by_place.get(source.find(n), Reading()) for n in wanted}).frame
    values = dict(zip(source.distinct_names(), source.columns, strict=True))
    for j, name in enumerate(values):
        if isinstance(values[name], Cells):
            try:
                values[name] = source.column(j, by_place.get(j, Reading())).read()
            except InputError as error:
                note(f"Column {quoted(name)} is left as text. {error}")
                as_written = replace(source, rules=replace(source.rules, case="keep"))
                values[name] = as_written.column(j, Reading()).labels()
    return pd.DataFrame(values, index=source.index)


def fitted_readings(fit: Any) -> dict[str, Reading]:
    """How a GLMM, or each part of a hurdle model, read its columns."""
    parts = [] if fit is None else getattr(fit, "parts", [fit])
    if not all(hasattr(part, "design") for part in parts):
        raise InputError(f"like= must be a fit from glmm, not a {type(fit).__name__}.")
    return {name: use for part in parts for name, use in part.design.readings.items()}


def open_table(
    path: PathLike,
    wanted: Sequence[str] = (),
    wide: Sequence[str] | None = None,
    ids: Sequence[str] | None = None,
    sheet: str | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    totals: str = "drop",
    **options: Any,
) -> Source:
    """The table's columns, unread. The names that are `wanted` help to find it in the file."""
    if wide is not None and (isinstance(wide, str) or len(set(wide) - {""}) != 2):
        raise InputError(
            f"{option('wide')} takes two names, for time and value, as in year,income."
        )
    if wide is None and ids is not None:
        raise InputError(f"{option('ids')} is for a wide table, so it needs {option('wide')} too.")
    one_of(option("totals"), totals, ("drop", "keep"))
    file, rules = local_file(path), Rules(**options)
    expected = [name for name in wanted if name not in (wide or ())] + _names(ids)
    if file.suffix.lower() in PARQUET:
        source = open_parquet(file, rules)
    else:
        grid, rules = open_grid(file, rules, expected, sheet, delimiter, encoding)
        names, body = split_header(file, grid, expected, header, wide is not None)
        if not (header or wanted or wide) and all(map(is_number, names)):
            raise InputError(f"{path} starts with numbers. Add a first row that names the columns.")
        source = Source.of(
            file, names, body if totals == "keep" else without_subtotals(file, body), rules
        )
    return source if wide is None else lengthen(source, wide, ids and _names(ids), expected)


def _names(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names or ()]
