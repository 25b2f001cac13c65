"""Neighbour graphs and the user's own matrices, from any of their forms to one plain form."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kronfit.arrays import Array
from kronfit.data.frames import as_frame, column_names
from kronfit.data.labels import code_labels, find_labels
from kronfit.errors import InputError
from kronfit.text import label_text, listed

_FORMS = (
    "Give a two-column table of label pairs, a dict of each area's neighbours, a square "
    "DataFrame labelled by area, a pair (sparse matrix, labels), or a libpysal graph."
)


def edge_list(graph: Any, name: str) -> pd.DataFrame:
    """The graph as pairs of labels, in columns a and b. An island is paired with itself."""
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
    links = sparse.csr_array((np.ones(2 * len(a)), (np.r_[a, b], np.r_[b, a])), shape=shape)
    links.data[:] = 1.0
    return both.levels, links


def _ends(graph: Any, name: str) -> tuple[Any, Any]:
    if type(graph).__module__.startswith("libpysal."):
        labels = graph.unique_ids if hasattr(graph, "unique_ids") else graph.id_order
        return _links(graph.sparse, pd.Index(labels), name)
    if isinstance(graph, tuple) and len(graph) == 2 and len(getattr(graph[0], "shape", ())) == 2:
        return _links(graph[0], pd.Index(graph[1]), name)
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
        return _links(square.to_numpy(), square.index, name)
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
    if len(graph) == 2 and not any(label in graph for v in graph.values() for label in v):
        return pd.DataFrame(dict(graph))  # two columns, not two areas
    return [(area, other) for area, others in graph.items() for other in (area, *others)]


def _is_labelled_matrix(graph: Any) -> bool:
    if hasattr(graph, "dims"):
        return True
    if not isinstance(graph, pd.DataFrame) or graph.shape[0] != graph.shape[1]:
        return False
    if len(graph) == 2 and isinstance(graph.index, pd.RangeIndex):
        return False
    return len(graph) != 2 or find_labels(graph.index, graph.columns).min() >= 0


def _links(matrix: Any, labels: pd.Index, name: str) -> tuple[Any, Any]:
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
