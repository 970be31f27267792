"""The graphs that a model is trained on."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..graph import CausalGraph, Graph, causal_graph, correlation_graph
from ..graph.causal import Progress
from ..graph.graph import is_graph_list
from .errors import ForecastError
from .layout import Layout
from .options import Options, flag
from .reading.graphs import find_nodes, read_graph
from .series import Series

# The options that only one kind of graph has, and what to call that kind.
_OWNERS = {"threshold": "correlation", "lags": "causal"}
_OWNERS |= {"directed": "file", "distance_weights": "file"}
_TITLES = {"correlation": "the correlation graph", "causal": "the causal graph"}


def discover(
    values: np.ndarray, dates: pd.Index | None, progress: bool | Progress, **options: Any
) -> CausalGraph:
    """From [T, N]. The options are those of `causal_graph`."""
    try:
        return causal_graph(pd.DataFrame(values, index=dates), progress=progress, **options)
    except (TypeError, ValueError) as error:
        raise ForecastError(f"the causal graph: {error}") from error


@dataclass(frozen=True)
class GraphSource:
    graph: Any  # "causal", "correlation", "identity", a file, a Graph or an adjacency matrix
    names: list[str] | None = None  # of a given graph's nodes, where they are known

    @property
    def kind(self) -> str:
        if isinstance(self.graph, str) and self.graph in ("causal", "correlation", "identity"):
            return self.graph
        return "file" if isinstance(self.graph, str | PathLike) else "given"

    @property
    def is_users(self) -> bool:
        return self.kind in ("file", "given")

    @property
    def label(self) -> str:
        return Path(self.graph).name if self.kind == "file" else self.kind

    def estimate(
        self,
        training: np.ndarray,
        dates: pd.Index | None,
        options: Options,
        progress: bool | Progress,
        device: Any,
    ) -> Graph:
        """Only the first target channel's `training` rows [T, N] decide an edge."""
        if self.kind == "identity":
            return Graph(np.tile(np.arange(training.shape[1]), (2, 1)), training.shape[1])
        if self.kind == "correlation":
            given: dict[str, Any] = (
                {} if options.threshold is None else {"threshold": options.threshold}
            )
            return correlation_graph(training, mask_outages="none" not in options.missing, **given)
        settings = {name: getattr(options, name) for name in ("period", "lags", "seed")}
        try:
            return discover(training, dates, progress, device=device, **settings).cpu()
        except ForecastError as error:
            raise ForecastError(f"{error}; or choose another --graph") from error

    def read(self, data: Series, layout: Layout, options: Options) -> Graph:
        """A user's graph describes the data as it is. The series that the model omits leave it."""
        nodes, kept = data.values.shape[1], len(layout.series)
        if self.kind == "file":
            how = {name: getattr(options, name) for name in ("directed", "distance_weights")}
            graph, names = read_graph(self.graph, data, **how), None
        else:
            graph, names = self._given()
        edges = graph.edge_index.cpu().numpy()
        if names and data.names:
            edges = find_nodes(names, data)[edges]
        elif graph.num_nodes == kept:
            return Graph(edges, kept, graph.weights.cpu())
        elif graph.num_nodes != nodes:
            raise ForecastError(
                f"the graph has {graph.num_nodes} nodes, but the data {nodes} series"
            )
        places = np.full(nodes, -1)
        places[layout.positions(data)] = np.arange(kept)
        stays = (places[edges] >= 0).all(axis=0)
        return Graph(places[edges][:, stays], kept, graph.weights.cpu()[stays])

    def _given(self) -> tuple[Graph, list[Any] | None]:
        matrix, names = self.graph, None
        if isinstance(matrix, Graph):
            return matrix, self.names
        if isinstance(matrix, pd.DataFrame) and not isinstance(matrix.columns, pd.RangeIndex):
            names = list(matrix.columns)
            if not isinstance(matrix.index, pd.RangeIndex):
                if not matrix.index.is_unique or set(matrix.index) != set(names):
                    raise ForecastError("the graph's rows and columns must have the same labels")
                matrix = matrix.loc[names]
        try:
            return Graph.from_dense(matrix), names
        except (TypeError, ValueError) as error:
            raise ForecastError(f"the graph: {error}") from error


def graph_sources(graph: Any) -> list[GraphSource]:
    """`graph` is None, one graph, or a list of them."""
    is_list = graph is not None and is_graph_list(graph, str | PathLike | GraphSource)
    given = graph if is_list else [] if graph is None else [graph]
    return [entry if isinstance(entry, GraphSource) else GraphSource(entry) for entry in given]


def require_options_apply(sources: list[GraphSource], options: Options) -> None:
    for name, kind in _OWNERS.items():
        is_set = getattr(options, name) != getattr(Options, name)
        if is_set and all(source.kind != kind for source in sources):
            title = _TITLES.get(kind, "a graph's file")
            raise ForecastError(f"{flag(name)} is for {title} alone")
