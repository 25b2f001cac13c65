"""The samples, their mean and their structure, as the matrix commands name them."""

import ast
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from kronfit.cli import options
from kronfit.cli.options import Files, SampleOptions, split
from kronfit.errors import InputError

_GROUPS = "One mean a group. An NPY file with a label for each sample, or a column of the table."
_COVARIATES = (
    "A regression mean. An NPY file with a row for each sample, or columns of the long table. "
    "An intercept is added."
)
Groups = Annotated[str | None, Parameter(help=_GROUPS)]
Covariates = Annotated[str | None, Parameter(help=_COVARIATES)]
_CALL = re.compile(r"(\w+)\((.*)\)")


def read(
    path: str,
    layout: SampleOptions,
    files: Files,
    mean: str = "free",
    groups: str | None = None,
    covariates: str | None = None,
    constant_along: str | None = None,
) -> tuple[Any, Any]:
    """The samples, and the model for their mean."""
    from kronfit.matrix.samples import means
    from kronfit.matrix.samples.source import read_samples

    if sum(map(bool, (mean != "free", groups, covariates, constant_along))) > 1:
        raise InputError("Give one of --mean, --groups, --covariates and --constant-along.")
    Y, names = layout.read(path, files, _names(groups), _names(covariates))
    samples = read_samples(Y, **names)
    if groups or covariates:
        from kronfit.io.arrays import read_array, read_labels

        if groups:
            return samples, means.Groups(groups if _names(groups) else read_labels(groups))
        return samples, means.Regression(_names(covariates) or read_array(str(covariates)))
    if constant_along:
        return samples, means.ConstantAlong(*map(options.axis, split(constant_along)))
    return samples, mean


def _names(source: str | None) -> list[str]:
    """The columns or coordinates that an option names, unless it names a file."""
    return [] if source is None or source.lower().endswith(".npy") else split(source)


def _entries(texts: list[str] | None) -> list[str]:
    """The parts between the commas that are outside brackets."""
    return [part.strip() for text in texts or () for part in re.split(r",(?![^()]*\))", text)]


def named_files(*texts: list[str] | None) -> list[str]:
    """The files among the values of --structure and --coordinates."""
    values = (entry.split("=", 1)[-1].strip() for text in texts for entry in _entries(text))
    return [_without_nugget(value) for value in values if Path(_without_nugget(value)).is_file()]


def _without_nugget(text: str) -> str:
    return re.sub(r"\s*\+\s*nugget$", "", text)


def structure(
    texts: list[str] | None, coordinates: list[str] | None, axes: Any, files: Files
) -> dict[int, Any]:
    """By the axis's number: entries such as ar1, time=matern(nu=2.5)+nugget or channel=cov.csv."""
    from kronfit.matrix.general.structures import Structure

    entries = [re.split(r"=(?![^()]*\))", entry, maxsplit=1) for entry in _entries(texts)]
    if all(len(entry) == 2 for entry in entries):
        asked = {axes.find(options.axis(a.strip())): text.strip() for a, text in entries}
    elif all(len(entry) == 1 for entry in entries) and len(entries) == len(axes.shape):
        asked = {k: text for k, (text,) in enumerate(entries)}
    else:
        raise InputError(
            f"--structure takes {len(axes.shape)} entries, one for each axis; or an axis and its "
            "entry, as in --structure time=ar1."
        )
    named = options.assignments(coordinates, "--coordinates", "channel=positions.csv")
    places = {axes.find(options.axis(name)): path for name, path in named.items()}
    if unused := places.keys() - asked.keys():
        raise InputError(
            f"--coordinates needs a kernel on {axes.names[min(unused)]} in --structure."
        )
    return {
        k + 1: Structure(
            _kernel(_without_nugget(text), axes, k, files),
            _coordinates(places[k], axes, k, files) if k in places else None,
            nugget=text != _without_nugget(text),
        )
        for k, text in asked.items()
    }


def _kernel(text: str, axes: Any, k: int, files: Files) -> Any:
    from kronfit.kernels import KERNELS

    if not (call := _CALL.fullmatch(text)):
        return files.array(text, main=False) if Path(text).suffix else text
    if (kind := KERNELS.get(call[1])) is None or kind.domain == "matrix":
        raise InputError(f"There is no kernel {call[1]!r}. For a known matrix, name its file.")
    words = [word.strip() for word in call[2].split(",") if word.strip()]
    given: list[Any] = []
    if kind.domain == "areas":
        if not words or "=" in words[0]:
            raise InputError(f"Name the file of neighbours, as in {call[1]}(neighbours.csv).")
        given.append(_adjacency(words.pop(0), axes, k, files))
    try:
        pairs = (word.split("=") for word in words)
        keywords = {name.strip(): ast.literal_eval(value.strip()) for name, value in pairs}
    except (ValueError, SyntaxError):
        raise InputError(f"Give {call[1]} numbers by name, as in matern(nu=2.5).") from None
    return kind(*given, **keywords)


def _adjacency(path: str, axes: Any, k: int, files: Files) -> Any:
    from kronfit.data.graphs import adjacency, edge_list
    from kronfit.matrix.general.structures import rows_for

    areas, links = adjacency(edge_list(files.neighbours(path), path))
    rows = rows_for(axes, k, areas, f"The neighbours in {path}")
    return links[rows][:, rows]


def _coordinates(path: str, axes: Any, k: int, files: Files) -> Any:
    """An array with a row for each level, or a table with the axis's column and numbers."""
    import numpy as np

    from kronfit.data.readings import Reading
    from kronfit.io.files import ARRAY_SUFFIXES
    from kronfit.io.grid import is_number
    from kronfit.io.source import texts_of
    from kronfit.matrix.general.structures import rows_for

    if Path(path).suffix.lower() in ARRAY_SUFFIXES:
        return files.array(path, main=False)
    name = axes.names[k]
    # The options for the layout of a table describe the main file.
    own = replace(files, sheet=None, delimiter=None, header=None, wide=None, ids=None)
    table = own.table(path, [name])
    numeric = (any(map(is_number, texts_of(column))) for column in table.columns)
    others = [other for other, used in zip(table.names, numeric, strict=True) if used]
    others = [other for other in others if other not in ("", table.names[table.find(name)])]
    uses = dict.fromkeys(others, Reading("number")) | {name: Reading("axis")}
    points = table.read(uses).frame.set_index(name)
    points = points.iloc[rows_for(axes, k, points.index, f"The coordinates in {path}")]
    for other, column in points.items():
        if len(bad := np.flatnonzero(~np.isfinite(column.to_numpy(float)))):
            raise InputError(f"{path} has no finite {other!r} for {axes.spell(k, bad)}.")
    return points.to_numpy()
