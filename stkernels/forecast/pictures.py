"""Draws what it is given. A series' name is never read as mathematics."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..graph import Graph
from .training import Epoch

MOST_LABELS = 60
MOST_PIXELS = 1000  # on a side of a heat map; beyond that a cell shows a block's strongest edge


def _short(name: str) -> str:
    return name if len(name) <= 30 else name[:29] + "…"


def curves(lines: dict[str, Sequence[float | None]], across: str, up: str) -> Figure:
    """Each line runs over 1, 2, ..."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, values in lines.items():
        marker = "o" if len(values) <= 30 else None
        axes.plot(range(1, len(values) + 1), np.array(values, float), marker=marker, label=label)
    axes.set(xlabel=across, ylabel=up)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.legend()
    return figure


def loss_curves(epochs: list[Epoch], loss: str) -> Figure:
    lines: dict[str, Sequence[float | None]] = {"training": [epoch.train_loss for epoch in epochs]}
    if epochs[0].validation_loss is not None:
        lines["validation"] = [epoch.validation_loss for epoch in epochs]
    return curves(lines, "Epoch", loss)


def forecasts(truth: pd.DataFrame, forecast: pd.DataFrame, title: str) -> Figure:
    """A panel for each column. Both frames have times, or row numbers, as their index."""
    count = truth.shape[1]
    columns = min(count, 3 if count > 4 else 2)
    rows = -(-count // columns)
    size = (9, 4) if count == 1 else (4.5 * columns, 2.3 * rows + 0.6)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, sharex=True).ravel()
    for column, axes in enumerate(grid[:count]):
        axes.plot(truth.index, truth.iloc[:, column], color="0.25", linewidth=1, label="truth")
        marker = "." if len(forecast) <= 24 else None
        axes.plot(forecast.index, forecast.iloc[:, column], "C1", marker=marker, label="forecast")
        axes.axvline(forecast.index[0], color="C0", linestyle="--", label="forecast starts")
        axes.set_title(_short(truth.columns[column]), fontsize=10, parse_math=False)
        axes.tick_params(labelsize=8, labelbottom=column + columns >= count)
        axes.grid(alpha=0.25)
    for axes in grid[count:]:
        axes.remove()
    if isinstance(truth.index, pd.DatetimeIndex):
        locator = dates.AutoDateLocator(truth.index.tz, minticks=3, maxticks=8)
        grid[0].xaxis.set_major_locator(locator)
        grid[0].xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, truth.index.tz))
    grid[0].legend(fontsize=8)
    figure.suptitle(title, fontsize=11)
    return figure


def cells_of(graph: Graph) -> np.ndarray:
    """A matrix for `heat_map`, with NaN where there is no edge."""
    nodes, side = graph.num_nodes, min(graph.num_nodes, MOST_PIXELS)
    senders, receivers = graph.edge_index.cpu().numpy() * side // nodes
    cells = np.full((side, side), np.nan)
    np.fmax.at(cells, (receivers, senders), graph.weights.cpu().numpy())
    return cells


def heat_map(cells: np.ndarray, names: list[str], title: str, unit: str) -> Figure:
    nodes, figure = len(names), Figure(figsize=(10, 9), layout="constrained")
    axes = figure.subplots()
    # The scale ends below the very strongest edges, which would leave the rest one colour.
    top = 1 if np.isnan(cells).all() else np.nanquantile(cells, 0.99 if nodes > 20 else 1)
    extent = (-0.5, nodes - 0.5, nodes - 0.5, -0.5)
    image = axes.imshow(cells, "viridis", vmin=0, vmax=top, extent=extent, interpolation="none")
    figure.colorbar(image, label=unit, shrink=0.7, extend="max" if nodes > 20 else "neither")
    axes.set(xlabel="From", ylabel="To")
    axes.set_title(title, parse_math=False)
    shown = range(0, nodes, -(-nodes // MOST_LABELS))
    labels = [_short(names[i]) for i in shown]
    axes.set_xticks(shown, labels, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(shown, labels, fontsize=8, parse_math=False)
    return figure
