"""Reads a user's graph, a matrix or an edge list, and lines its nodes up with the series."""

import re
import warnings
from collections.abc import Sequence
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...graph import Graph
from ..errors import ForecastError, listed
from ..options import ReadOptions
from ..series import Series
from . import numbers
from .arrays import read_array
from .faults import naming_file
from .text import COMPRESSIONS, SUFFIXES, Text

# What an edge list's header may call the sender and the receiver.
ENDS = [
    ("from", "to"),
    ("source", "target"),
    ("src", "dst"),
    ("sender", "receiver"),
    ("cause", "effect"),
]
_NAME_ENDS = "give an edge list the header from,to"
_NO_DISTANCES = "--distance-weights needs an edge list with a column named distance or cost"
_ONLY_THE_TABLE = "remove any title, units or totals"


def read_graph(
    path: str | PathLike[str],
    series: Series,
    *,
    directed: bool = False,
    distance_weights: bool = False,
) -> Graph:
    """A matrix whose row receives, or an edge list, whose edges go both ways unless `directed`.

    Edges from a cause to an effect, or with a lag, are always directed. With `distance_weights`,
    a column named cost or distance gives the weights exp(−d²/σ²), where σ is its deviation.
    """
    path, nodes = Path(path).expanduser(), series.values.shape[1]
    with naming_file(path):
        if path.suffix.lower() in (".npy", ".npz"):
            if distance_weights:
                raise ForecastError(_NO_DISTANCES)
            return _matrix_graph(read_array(path, ReadOptions()), nodes)
        if path.suffix.lower() not in (*SUFFIXES, *COMPRESSIONS):
            raise ForecastError(
                "a graph is causal, correlation, identity, or a .csv, .tsv, .txt, .npy or .npz file"
            )
        text = Text.read(path, ReadOptions(encoding=series.read_with.encoding))
        if not text.top:
            raise ForecastError("the file is empty")
        headers = {number: [cell.lower() for cell in row] for number, row in text.top.items()}
        found = [(n, pair) for n in headers for pair in ENDS if set(pair) <= set(headers[n])]
        row, ends = found[0] if found else (min(headers), ())
        header, below = headers[row], [cells for n, cells in text.top.items() if n >= row]
        mark = numbers.decimal_mark(cell for cells in below for cell in cells)[0] or "."
        # Only an empty cell is missing: a series may be called NA, and a NaN weight is an error.
        cells = text.cells(row - (not ends), max(map(len, below)), [""], decimal=mark)
        cells = cells.dropna(how="all").rename(columns=lambda column: str(column + 1))
        wanted = ("distance", "cost") if distance_weights else ("weight",)
        weight = [name for name in wanted if name in header and ends][:1]
        if distance_weights and not weight:
            raise ForecastError(_NO_DISTANCES)
        if not ends:
            return _unnamed_table_graph(cells.dropna(how="all", axis=1), series, directed, mark)
        cells = cells.iloc[:, [header.index(name) for name in (*ends, *weight)]]
        is_causal = "cause" in ends or "lag" in header
        return _edge_graph(cells, series, directed or is_causal, mark, distance_weights)


def _unnamed_table_graph(cells: pd.DataFrame, series: Series, directed: bool, mark: str) -> Graph:
    """A matrix, with or without labels, or two columns of edges.

    Three columns could be edges with a weight, a cost or a row number, so they need a header.
    """
    (rows, width), nodes = cells.shape, series.values.shape[1]
    top, left = ([_key(cell) for cell in line] for line in (cells.iloc[0, 1:], cells.iloc[1:, 0]))
    has_both_labels = pd.isna(cells.iloc[0, 0]) and top == left and len(set(top)) == len(top) > 1
    if rows == width == nodes and not has_both_labels:
        matrix = _matrix(cells, mark)
        if nodes == 3 and np.isin(matrix[:, :2], (0, 1, 2)).all() and matrix[:, :2].max() == 2:
            raise ForecastError(f"it could be a matrix or 3 edges; {_NAME_ENDS}")
        return _matrix_graph(matrix, nodes)
    labels = {_key(cell) for cell in cells.iloc[0]}
    has_all_names = bool(series.names) and labels >= set(map(_key, series.names or []))
    is_superset = has_all_names and rows > nodes and width > 2
    if (rows == nodes + 1 or is_superset) and width in (rows - 1, rows):
        return _labelled_matrix_graph(cells, series, mark)
    if width == 2 and rows != 2:
        return _edge_graph(cells, series, directed, mark)
    raise ForecastError(
        f"it has {rows} rows of {width} cells, but the data has {nodes} series; "
        f"{_ONLY_THE_TABLE}, and save a matrix of {nodes} by {nodes}, or {_NAME_ENDS}"
    )


def _key(label: Any) -> Any:
    """A spreadsheet turns the id 007 into 7, or 7.0, so ids that are numbers match by value."""
    text = re.sub(r"^'(?=\s*[=+@-])", "", str(label)).strip()  # see outputs.as_text_cell
    if whole := re.fullmatch(r"(-?[0-9]+)(\.0*)?", text):
        return int(whole[1])
    return float(text) if re.fullmatch(r"-?[0-9]*\.[0-9]+", text) else text


def find_nodes(labels: Sequence[Any], series: Series) -> np.ndarray:
    """Labels are the series' names or, if none contradicts that, their positions from 0."""
    codes, distinct = pd.factorize(pd.Series(labels, dtype=object), use_na_sentinel=False)
    keys, nodes = [_key(label) for label in distinct], series.values.shape[1]
    by_name: dict[Any, int] = {}
    for node, name in enumerate(series.names or []):
        if by_name.setdefault(_key(name), node) != node and _key(name) in keys:
            raise ForecastError(f"two series have the number {_key(name)} as their name")
    unnamed = [key for key in keys if key not in by_name]
    if not unnamed:
        return np.array([by_name[key] for key in keys], dtype=np.int64)[codes]
    unknown = [key for key in unnamed if not (isinstance(key, int) and 0 <= key < nodes)]
    if not unknown and all(by_name.get(key, key) == key for key in keys):
        return np.array(keys, dtype=np.int64)[codes]
    raise ForecastError(
        f"{(unknown or unnamed)[0]!r} is not a series; call them "
        f"{'all by name, or if no name is a number, all ' * bool(by_name)}"
        f"by position from 0 to {nodes - 1}"
    )


def _find_known_nodes(labels: Sequence[Any], series: Series, is_edge_list: bool) -> np.ndarray:
    """`find_nodes`, with -1 for the name of a node that has no series, and a warning that lists it.

    The `labels` of an edge list are its senders, then its receivers.
    """
    keys = {label: _key(label) for label in dict.fromkeys(labels)}
    names = {_key(name) for name in series.names or []}
    unknown = dict.fromkeys(key for key in keys.values() if key not in names)
    is_known = np.array([keys[label] in names for label in labels], dtype=bool)
    has_overlap = (is_known.reshape(2, -1).all(axis=0) if is_edge_list else is_known).any()
    are_indices = all(key in range(series.values.shape[1]) for key in unknown)
    folded_names = {str(name).casefold() for name in names}
    is_misspelled = any(str(key).casefold() in folded_names for key in unknown)
    if are_indices or is_misspelled or not has_overlap:
        return find_nodes(labels, series)
    warnings.warn(
        "the graph's edges are left out for the nodes that have no series in the data: "
        + listed(list(map(repr, unknown))),
        stacklevel=2,
    )
    nodes = np.full(len(labels), -1)
    nodes[is_known] = find_nodes(list(compress(labels, is_known)), series)
    return nodes


def _matrix(cells: pd.DataFrame, mark: str) -> np.ndarray:
    columns = [numbers.as_numbers(column, mark, "an absent edge") for _, column in cells.items()]
    matrix = pd.concat(columns, axis=1).to_numpy(dtype=np.float64)
    for row, column in np.argwhere(np.isnan(matrix) & cells.notna().to_numpy())[:1]:
        raise ForecastError(
            f"row {cells.index[row]} has {cells.iat[row, column]!r} as an edge's weight or "
            "distance; write a number, or remove the edge"
        )
    return np.where(np.isnan(matrix), 0, matrix)


def _matrix_graph(matrix: np.ndarray, nodes: int) -> Graph:
    if matrix.shape != (nodes, nodes) or matrix.dtype.kind not in "biuf":
        raise ForecastError(
            f"it is {list(matrix.shape)} of {matrix.dtype}, but {nodes} series need "
            f"[{nodes}, {nodes}] of numbers"
        )
    return Graph.from_dense(matrix.astype(np.float32))


def _labelled_matrix_graph(cells: pd.DataFrame, series: Series, mark: str) -> Graph:
    """Without labels of their own, the rows are in the order of the columns."""
    node_count, size = series.values.shape[1], len(cells) - 1
    if cells.iloc[0, -size:].isna().any():
        raise ForecastError("a column has no label; the rows' labels go in the first column")
    labels = [*cells.iloc[0, -size:], *(cells.iloc[1:, 0] if cells.shape[1] > size else [])]
    if size > node_count:
        nodes = _find_known_nodes(labels, series, is_edge_list=False)
    else:
        nodes = find_nodes(labels, series)
    # Sorting puts the unknown nodes, -1, first.
    rows, columns = (axis.argsort()[-node_count:] for axis in (nodes[-size:], nodes[:size]))
    for axis in nodes[-size:], nodes[:size]:
        if sorted(axis[axis >= 0]) != list(range(node_count)):
            raise ForecastError(
                f"it has a row too many for {node_count} series, a label twice, or no label for "
                "a series"
            )
    matrix = _matrix(cells.iloc[1:, -size:], mark)
    return _matrix_graph(matrix[np.ix_(rows, columns)], node_count)


def _edge_graph(
    cells: pd.DataFrame, series: Series, directed: bool, mark: str, is_distance: bool = False
) -> Graph:
    """The columns are the sender, the receiver and perhaps the weight."""
    if (is_incomplete := cells.isna().any(axis=1)).any():
        raise ForecastError(f"row {is_incomplete.idxmax()} has an empty cell; {_ONLY_THE_TABLE}")
    labels = [*cells.iloc[:, 0], *cells.iloc[:, 1]]
    ends = _find_known_nodes(labels, series, is_edge_list=True).reshape(2, -1)
    is_kept = (ends >= 0).all(axis=0)
    cells, ends = cells.iloc[np.flatnonzero(is_kept)], ends[:, is_kept]
    weights = _matrix(cells.iloc[:, 2:], mark)[:, 0] if cells.shape[1] > 2 else np.ones(len(cells))
    if is_distance and len(weights):
        weights = np.exp(-np.square(weights / (weights.std() or np.inf))).astype(np.float32)
    if not directed:
        ends, weights = np.hstack([ends, ends[::-1]]), np.tile(weights, 2)
    ends, weights = ends[:, weights != 0], weights[weights != 0]
    merged = pd.Series(weights).groupby([ends[1], ends[0]]).max()
    edge_index = np.stack([merged.index.get_level_values(level) for level in (1, 0)])
    return Graph(edge_index, series.values.shape[1], merged.to_numpy())
