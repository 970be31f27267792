"""A causal graph as an edge list and a picture."""

from pathlib import Path

import numpy as np
import pandas as pd

from ..graph import CausalGraph
from . import outputs, pictures, runs
from .errors import ForecastError


def claim(edges: Path, source: Path, overwrite: bool) -> tuple[Path, Path]:
    """The edge list's and the picture's paths, once it is known that they can be written."""
    if edges.suffix.lower() != ".csv":
        raise ForecastError(f"--out must end in .csv, not {edges.name!r}")
    paths = edges, edges.with_suffix(".png")
    for path in paths:
        if path.exists() and path.samefile(source):
            raise ForecastError(f"{path} is the data itself; choose another --out")
        if path.exists() and not overwrite:
            raise ForecastError(f"{path} exists; choose another --out, or pass --overwrite")
    runs.make_writable(edges.parent)
    return paths


def write(graph: CausalGraph, names: list[str], edges: Path, picture: Path) -> None:
    senders, receivers = np.array(names, dtype=object)[graph.edge_index.cpu().numpy()]
    table = {"from": senders, "to": receivers}
    table |= {"weight": graph.weights.cpu().numpy(), "lag": graph.lags.cpu().numpy()}
    runs.replace(edges, outputs.encode_table(pd.DataFrame(table)))
    title, unit = f"{graph.num_edges} causal edges", "Causation entropy (nats)"
    runs.replace(
        picture, outputs.png(pictures.heat_map(pictures.cells_of(graph), names, title, unit))
    )
