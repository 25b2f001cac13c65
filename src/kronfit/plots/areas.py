"""The user's polygons or centres, matched to the labels of the data."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kronfit.arrays import Array
from kronfit.data.frames import as_frame
from kronfit.data.labels import code_labels, find_labels
from kronfit.data.table import DataNote
from kronfit.errors import InputError
from kronfit.plots.places import Dots, Places, Polygons, in_degrees, named_as_degrees
from kronfit.text import listed, option


class NoMatch(InputError):
    """The areas have none of the labels that they were tried against."""


class Atlas(NamedTuple):
    """Each of the `places` has one of the labels of the data's `column`: its `codes`, or -1."""

    places: Places
    column: str
    codes: Array

    def spread(self, values: Array) -> Array:
        """From a value for each label, along the last axis, to one for each place."""
        return np.where(self.codes >= 0, values[..., self.codes], np.nan)


class _Match(NamedTuple):
    found: int
    source: str | None
    column: str
    codes: Array


def read_areas(areas: Any, label: str | None, known: Mapping[str, pd.Index]) -> Atlas:
    """`known` has the distinct labels of each column of the data that may name the areas.

    The areas' own labels are in the column `label`, or in an index that was set, or else in the
    column that has most of the data's.
    """
    shaped = hasattr(areas, "total_bounds")
    if shaped:
        areas = areas[~(areas.geometry.is_empty | areas.geometry.isna())]
    elif not (isinstance(areas, pd.DataFrame) and areas.shape[1] == 2 + (label in areas.columns)):
        raise InputError(
            "areas= must be a GeoDataFrame, or a DataFrame with two columns of coordinates that "
            "is indexed by the areas' labels."
        )
    if not len(areas):
        raise InputError(f"{option('areas')} holds no shapes.")
    best = _best(dict(_offered(areas, label, shaped)), known, label is None and shaped)
    labels = known[best.column]
    if best.found < len(labels):
        warnings.warn(
            f"{len(labels) - best.found:,} of the {len(labels):,} labels of {best.column} are not "
            f"among the areas, and are not drawn: {listed(labels.delete(_used(best.codes)), 5)}.",
            DataNote,
            stacklevel=2,
        )
    places: Places
    if not shaped:
        centres = areas.drop(columns=label or [], errors="ignore")
        places = Dots(centres, named_as_degrees(centres))
    elif (areas.geom_type == "Point").all():
        places = Dots(areas.get_coordinates(), in_degrees(areas))
    else:
        places = Polygons(areas.geometry)
    return Atlas(places, best.column, best.codes)


def _offered(areas: Any, label: str | None, shaped: bool) -> Iterator[tuple[str | None, Any]]:
    """The columns that may hold the labels, with None for the index."""
    tabular = shaped and isinstance(areas, pd.DataFrame)
    table = pd.DataFrame(areas.drop(columns=areas.geometry.name) if tabular else areas)
    if label is not None:
        yield label, as_frame(table, [label], what="areas")[label]
        return
    index = areas.index
    if index.name is not None or index.dtype.kind not in "iu" or not tabular or not table.shape[1]:
        yield None, index
        return
    for name, column in table.items():
        if column.map(np.isscalar).any():
            yield str(name), column
    yield None, index


def _best(offered: dict[str | None, Any], known: Mapping[str, pd.Index], sought: bool) -> _Match:
    matches = []
    for source, values in offered.items():
        own = code_labels(values)
        for column, labels in known.items():
            codes = np.append(find_labels(own.levels, labels), -1)[own.codes]
            found = len(_used(codes))
            # Among several columns, a few matches are chance, and so are row numbers but for all.
            enough = min(len(labels), len(codes)) // 2 + 1 if sought and len(offered) > 1 else 1
            if source is None and len(offered) > 1:
                enough = len(labels)
            if found >= enough:
                matches.append(_Match(found, source, column, codes))
    if not matches:
        wanted = "; ".join(f"{name} has {listed(own, 3)}" for name, own in list(known.items())[:3])
        have = "; ".join(
            f"{'the index' if name is None else name} has {listed(pd.unique(own)[:2])}"
            for name, own in list(offered.items())[:12]
            if name is not None or len(offered) == 1
        )
        raise NoMatch(
            f"The areas' labels do not match the data's. In the data, {wanted}. In the areas, "
            f"{have}. Name the areas' column of labels with {option('label')}, or correct it."
        )
    best = max(matches, key=lambda match: match.found)
    for other in matches:
        rival = other.found == best.found and other.column == best.column
        if rival and not np.array_equal(other.codes, best.codes):
            both = " and ".join(m.source or "the index" for m in (best, other))
            raise InputError(
                f"In the areas, {both} both hold labels of {best.column}, and they disagree. "
                f"Choose one, as in {option('label', best.source)}."
            )
    return best


def _used(codes: Array) -> Array:
    return np.unique(codes[codes >= 0])
