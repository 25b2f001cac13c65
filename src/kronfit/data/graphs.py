"""Neighbour graphs and the user's own matrices, from any of their forms to one plain form."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kronfit.arrays import Array
from kronfit.data.frames import as_frame, column_names
from kronfit.data.labels import code_labels, find_labels, fold
from kronfit.errors import InputError
from kronfit.text import label_text, listed

_FORMS = (
    "Give a two-column table of label pairs, a dict of each area's neighbours, a square "
    "DataFrame labelled by area, a pair (sparse matrix, labels), polygons in a GeoDataFrame, or a "
    "libpysal graph."
)


def edge_list(graph: Any, name: str, column: str = "") -> pd.DataFrame:
    """The graph as pairs of labels, in columns a and b. An island is paired with itself.

    `column` is the data's column of areas, which also labels polygons.
    """
    if hasattr(type(graph), "sindex"):
        graph = _touching(graph, name, column)
    try:
        ends = [pd.Series(end) for end in _ends(graph, name)]
        both = code_labels(pd.concat(ends))
    except (TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{name} cannot be read as a graph ({error}). {_FORMS}") from error
    a, b = np.split(both.codes, 2)
    a, b = np.where(a < 0, b, a), np.where(b < 0, a, b)
    if not (a != b).any():
        raise InputError(f"{name} holds no pair of neighbours. {_FORMS}")
    levels = _one_type(both.levels)
    return pd.DataFrame({"a": levels[a[a >= 0]], "b": levels[b[a >= 0]]})


def _touching(areas: Any, name: str, column: str) -> pd.DataFrame:
    """The pairs of polygons that share at least one point: queen contiguity."""
    table = areas if isinstance(areas, pd.DataFrame) else areas.to_frame()
    if fold(column) in map(fold, column_names(table)):
        labels = as_frame(table, [column], what=name)[column].array
    elif table.index.name is not None or table.index.dtype.kind not in "iu":
        labels = table.index.array
    else:
        raise InputError(
            f"{name} holds polygons, but no column {column!r} to say which area each one is. "
            f"Rename one of {listed(column_names(table))}, or make it the index."
        )
    shapes = areas.geometry
    if (bad := ~shapes.geom_type.isin(["Polygon", "MultiPolygon"]) | shapes.is_empty).any():
        raise InputError(
            f"{name} has no polygon for {listed(labels[bad.to_numpy()])}. Only polygons touch."
        )
    # A long table repeats each polygon for every time.
    once = ~pd.DataFrame({"label": labels, "shape": shapes.to_wkb().array}).duplicated().to_numpy()
    a, b = shapes[once].sindex.query(shapes[once], predicate="intersects")
    return pd.DataFrame({"a": labels[once][a], "b": labels[once][b]})


def _one_type(levels: pd.Index) -> pd.Index:
    """Undo what reading does to codes: floats beside an empty cell, text in one column only."""
    if levels.inferred_type in ("floating", "mixed-integer-float"):
        numbers = levels.to_numpy(dtype=float)
        return levels if (numbers % 1).any() else pd.Index(numbers.astype(np.int64))
    if not levels.inferred_type.startswith("mixed"):
        return levels
    texts = pd.Index([label for label in levels if isinstance(label, str)])
    found = find_labels(levels, texts)
    return pd.Index([texts[j] if j >= 0 else label_text(levels[i]) for i, j in enumerate(found)])


def adjacency(edges: pd.DataFrame) -> tuple[pd.Index, Any]:
    """The sorted labels of all areas, and the symmetric 0/1 matrix of their links."""
    both = code_labels(pd.concat([edges["a"], edges["b"]]))
    a, b = np.split(both.codes.astype(np.int32), 2)  # SciPy 1.14's graph searches need 32 bits
    a, b = a[a != b], b[a != b]
    shape = (len(both.levels),) * 2
    matrix = sparse.csr_array((np.ones(2 * len(a)), (np.r_[a, b], np.r_[b, a])), shape=shape)
    matrix.data[:] = 1.0
    return both.levels, matrix


def _ends(graph: Any, name: str) -> tuple[Any, Any]:
    if type(graph).__module__.startswith("libpysal."):
        labels = graph.unique_ids if hasattr(graph, "unique_ids") else graph.id_order
        return links(graph.sparse, pd.Index(labels), name)
    if isinstance(graph, tuple) and len(graph) == 2 and len(getattr(graph[0], "shape", ())) == 2:
        return links(graph[0], pd.Index(graph[1]), name)
    if sparse.issparse(graph):
        raise InputError(
            f"{name} is a matrix without labels, so its rows cannot be matched to the areas. "
            "Pass the pair (matrix, labels)."
        )
    if isinstance(graph, str | bytes):
        raise InputError(f"{name} is text. To use a file, read it first. {_FORMS}")
    if isinstance(graph, Mapping):
        graph = _mapped_pairs(graph, name)
    if isinstance(graph, list | tuple | set | np.ndarray):
        graph = pd.DataFrame(graph if isinstance(graph, np.ndarray) else list(graph))
    if _is_labelled_matrix(graph):
        square = labelled_matrix(graph, name)
        return links(square.to_numpy(), square.index, name)
    if isinstance(graph, pd.DataFrame) and graph.shape[1] == 2:
        graph = graph.reset_index(drop=True)  # a named index would count as a third column
    columns = column_names(graph, name)
    if len(columns) != 2:
        raise InputError(f"{name} has {len(columns)} columns: {listed(columns)}. {_FORMS}")
    frame = as_frame(graph, columns, what=name)
    return frame[columns[0]].array, frame[columns[1]].array


def _mapped_pairs(graph: Mapping[Any, Any], name: str) -> Any:
    if not all(isinstance(v, Iterable) and not isinstance(v, str) for v in graph.values()):
        raise InputError(f"{name} is a dict, so each of its values must be a list. {_FORMS}")
    rows = list(graph.values())
    weighted = all(hasattr(row, "items") for row in rows)
    if len(graph) == 2:
        held = [row.values() if isinstance(row, Mapping) else row for row in rows]
        cells = [cell for row in held for cell in row]
        two_areas = weighted and all(key in graph for row in rows for key, _ in row.items())
        if not two_areas and not any(isinstance(x, Mapping) or x in graph for x in cells):
            return pd.DataFrame(dict(graph))  # two columns
    if weighted:
        return _weighted_pairs(graph, name)
    rows = [list(row) for row in rows]
    if len(rows) > 2 and all(len(row) == len(rows) and set(row) <= {0, 1} for row in rows):
        return pd.DataFrame(rows, list(graph), list(graph))  # as DataFrame.to_dict("list") gives
    return [(area, other) for area, row in zip(graph, rows, strict=True) for other in (area, *row)]


def _weighted_pairs(graph: Mapping[Any, Any], name: str) -> pd.DataFrame:
    """Each area's neighbours with their weights or, as in networkx, with a dict of attributes."""
    entries = [(a, b, weight) for a, row in graph.items() for b, weight in [(a, 0), *row.items()]]
    first, second, weights = zip(*entries, strict=True)
    numbers = [w.get("weight", 1) if isinstance(w, Mapping) else w for w in weights]
    both = code_labels([*first, *second])
    places = tuple(np.split(both.codes, 2))
    matrix = sparse.coo_array((np.array(numbers, float), places), shape=(len(both.levels),) * 2)
    return pd.DataFrame(dict(zip("ab", links(matrix, both.levels, name), strict=True)))


def _is_labelled_matrix(graph: Any) -> bool:
    if hasattr(graph, "dims"):
        return True
    if not isinstance(graph, pd.DataFrame) or graph.shape[0] != graph.shape[1]:
        return False
    if len(graph) == 2 and isinstance(graph.index, pd.RangeIndex):
        return False
    return len(graph) != 2 or find_labels(graph.index, graph.columns).min() >= 0


def links(matrix: Any, labels: pd.Index, name: str) -> tuple[Any, Any]:
    """The two ends of each link in a matrix of weights, and each area paired with itself."""
    if matrix.shape != (len(labels),) * 2 or not labels.is_unique:
        raise InputError(
            f"{name} is a {matrix.shape[0]} x {matrix.shape[1]} matrix with "
            f"{labels.nunique()} distinct labels. It must be square, with one label for each row."
        )
    entries = sparse.coo_array(matrix)
    linked = (entries.row != entries.col) & (entries.data != 0)
    rows, columns, weights = entries.row[linked], entries.col[linked], entries.data[linked]
    typical = np.zeros(len(labels))
    typical[rows] = weights
    if not (weights > 0).all() or not np.allclose(weights, typical[rows], rtol=1e-6, atol=0):
        raise InputError(
            f"{name} has negative, empty or unequal weights. Areal kernels take a graph in which "
            "two areas are neighbours or are not: pass (matrix > 0) if that is what is meant."
        )
    own = np.arange(len(labels))
    return labels[np.r_[own, rows]].array, labels[np.r_[own, columns]].array


def labelled_matrix(matrix: Any, name: str) -> pd.DataFrame:
    """A square frame of floats, with its columns in the order of its rows."""
    if hasattr(matrix, "dims") and getattr(matrix, "ndim", 0) == 2:
        matrix = matrix.to_pandas()
    if not isinstance(matrix, pd.DataFrame):
        raise InputError(
            f"{name} must be a square DataFrame whose index and columns hold the labels, not a "
            f"{type(matrix).__name__}. Use pandas.DataFrame(matrix, index=labels, columns=labels)."
        )
    order = find_labels(matrix.index, matrix.columns)
    if not np.array_equal(np.sort(order), np.arange(matrix.shape[1])):
        raise InputError(
            f"The rows and columns of {name} must carry the same labels, once each. The rows are "
            f"{listed(matrix.index, 4)}, and the columns {listed(matrix.columns, 4)}."
        )
    try:
        values: Array = matrix.to_numpy(dtype=float)[:, order]
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold only numbers: {error}.") from error
    labels = pd.Index(matrix.index.tolist(), tupleize_cols=False)
    return pd.DataFrame(values, index=labels, columns=labels)
