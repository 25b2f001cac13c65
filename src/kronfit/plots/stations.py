"""The names of stations that the model knows only by their coordinates or codes."""

from typing import Any

import numpy as np
import pandas as pd

from kronfit.data.frames import as_frame, column_names
from kronfit.data.labels import code_labels, find_labels
from kronfit.errors import InputError
from kronfit.spacetime.results.result import Result
from kronfit.text import listed, option

Names = dict[tuple[Any, ...], Any]


def station_names(fit: Result, columns: list[str], table: Any, label: str | None) -> Names:
    """A name for each of the distinct values of `columns` that has one.

    They come from the `table` if there is one. Otherwise stations without labels of their own take
    them from a column of the model, or from a level of the data's index.
    """
    data = fit.data
    if table is not None and columns:
        return _from_table(data, columns, table, label)
    if all(data[name].dtype.kind not in "iuf" for name in columns):
        return {}
    index = [data.index.get_level_values(j) for j in range(data.index.nlevels)]
    for values in [*(data[name] for name in data if name not in columns), *index]:
        if _is_text(values) and (found := _one_each(data[columns], values)):
            return found
    return {}


def _from_table(data: pd.DataFrame, columns: list[str], table: Any, label: str | None) -> Names:
    every = column_names(table, "names")
    taken = {name.casefold() for name in columns}
    offered = [label] if label else [n for n in every if n.strip().casefold() not in taken]
    given = as_frame(table, [*columns, *offered], what="names").reset_index(drop=True)
    keys, matched = {}, np.ones(len(given), dtype=bool)
    for name in columns:
        own, fitted = code_labels(given[name]), code_labels(data[name]).levels
        codes = np.append(find_labels(own.levels, fitted), -1)[own.codes]
        keys[name], matched = fitted[codes], matched & (codes >= 0)
    if not matched.any():
        raise InputError(f"No row of the names has the {listed(columns)} of a fitted row.")
    for name in offered:
        usable = matched & given[name].notna().to_numpy()
        if (label or _is_text(given[name])) and (
            found := _one_each(pd.DataFrame(keys)[usable], given[name][usable])
        ):
            return found
    raise InputError(
        f"Among {listed(offered, 12)}, no column has a name of its own for each "
        f"{', '.join(columns)}. Add one, or for numbers name it with {option('label')}."
    )


def _is_text(values: Any) -> bool:
    return code_labels(values).levels.inferred_type == "string"


def _one_each(keys: pd.DataFrame, values: Any) -> Names:
    """The values by key, if each key has one value and no two share it."""
    pairs = keys.reset_index(drop=True).assign(**{"`name`": np.asarray(values)}).drop_duplicates()
    if pairs["`name`"].duplicated().any() or pairs.duplicated(list(keys)).any():
        return {}
    return {tuple(key): name for *key, name in pairs.itertuples(False, None)}
