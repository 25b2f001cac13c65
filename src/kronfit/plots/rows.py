"""The rows that a figure of predictions is drawn from."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.frames import as_frame, column_names
from kronfit.data.labels import code_labels, find_labels
from kronfit.errors import InputError
from kronfit.plots.canvas import short
from kronfit.spacetime.results.result import Result
from kronfit.text import listed, option

#: An offset is of expected counts if the observed ones add up to within this factor of them.
EXPECTED = 5.0


def read_rows(fit: Result, new: Any, named: Iterable[str] = (), at: Any = None) -> pd.DataFrame:
    """Every column of `new`, spelt as in the fit or as `named`; or the fitted rows.

    `at` picks the rows with these values, and fills a column that is absent.
    """
    at = held_values(at)
    frame = fit.data
    if new is not None:
        given, columns = column_names(new, "new data"), {}
        for name in dict.fromkeys([*frame, *named, *at]):
            alike = [own for own in given if own.strip().casefold() == str(name).casefold()]
            if name in alike or len(alike) == 1:
                columns[name] = name if name in alike else alike[0]
        whole = as_frame(new, given, what="new data")
        frame = whole.drop(columns=list(columns.values()))
        frame = frame.assign(**{name: whole[own].array for name, own in columns.items()})
    if not len(frame):
        raise InputError("The new data have no rows to draw.")
    for name, value in at.items():
        if name in frame:
            frame = frame[rows_with(frame[name], [value])]
        elif name in fit.data:
            frame = frame.assign(**{name: value})
        else:
            raise InputError(f"{option('at')} names {name!r}, and there are {listed(frame, 20)}.")
    return frame


def held_values(at: Any) -> Mapping[str, Any]:
    if at is not None and not isinstance(at, Mapping):
        raise InputError('at= must be a dict, such as {"species": "cod"}.')
    return at or {}


def held_note(at: Any) -> str:
    return "".join(f", {short(name)} = {short(value)}" for name, value in held_values(at).items())


def rows_with(column: pd.Series, values: list[Any]) -> Array:
    """A mask of the rows that have one of these labels, each of which must occur."""
    labels = code_labels(column)
    codes = find_labels(pd.Index(values), labels.levels)
    if (codes < 0).any():
        raise InputError(
            f"No row has {column.name} = {short(values[codes.argmin()])}. "
            f"There are {listed(labels.levels)}."
        )
    return np.isin(labels.codes, codes)


def at_times(frame: pd.DataFrame, times: pd.DataFrame) -> pd.DataFrame:
    """The rows at these times. If they have no time, they are repeated at each."""
    (column,) = times
    if column in frame:
        return frame[rows_with(frame[column], times[column].tolist())]
    when, rows = np.divmod(np.arange(len(times) * len(frame)), len(frame))
    return frame.iloc[rows].assign(**{column: times[column].array.take(when)})


def require_columns(frame: pd.DataFrame, names: Iterable[str], fitted: bool) -> None:
    try:
        as_frame(frame.iloc[:0], list(names), what="fitted data" if fitted else "new data")
    except InputError as error:
        advice = f" A fit keeps only its model's columns: give the whole table as {option('new')}."
        raise InputError(f"{error}{advice * fitted}") from None


def names_of(columns: Any) -> list[str]:
    """From None, a name or several."""
    names = list(columns) if pd.api.types.is_list_like(columns) else [columns]
    if columns is not None and not all(isinstance(name, str) for name in names):
        raise InputError(f"Expected the names of columns, and got {columns!r}.")
    return [] if columns is None else names


def response_name(fit: Result, scale: str | None, offset: bool) -> str:
    """What the predictions are of."""
    design = fit.named_part(None).design
    node, part = design.parsed.response, getattr(fit, "part", None)
    name = short(", ".join(design.parsed.response_names) if scale == "original" else node.text, 40)
    if design.trials:
        name += f" / {short(design.trials)}"
    name = {"presence": f"P({name} > 0)", "positive": f"{name}, if above 0"}.get(part or "", name)
    if has_offset(fit) and not offset:
        name = "relative risk" if usual_rate(fit) == 1 else f"{name} without the offset"
    return name + ", link scale" * (scale == "link")


def has_offset(fit: Result) -> bool:
    return any(fit.each(lambda own: bool(own.design.parsed.offsets)))


def usual_rate(fit: Result) -> float | None:
    """1 if the offset is of expected counts, the overall rate for another, and None for none."""
    last = fit.named_part(None)
    if not has_offset(last) or last.family.link != "log":
        return None
    offsets = last.rows.offset if last.n_obs == fit.n_obs else last.design.rows(fit.data).offset
    rate = float(fit.observed.sum() / np.exp(offsets).sum())
    counts = last.family.discrete and not last.part
    return 1.0 if counts and 1 / EXPECTED < rate < EXPECTED else float(f"{rate:.3g}") or None
