"""Sentences that say what was read and what a run will do, for the terminal and the page."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from ..graph import CausalGraph, Graph
from . import baselines
from .clock import step_of
from .errors import listed
from .fitted import Fitted
from .series import Series
from .splits import split_rows
from .windows import Windows

SAID = ".* nodes are isolated|causal_graph: "  # warnings whose content these sentences have


def of_series(series: Series) -> Iterator[str]:
    rows, nodes, channels = series.channels.shape
    size = f"{nodes} series{f' of {channels} channels' * (channels > 1)}, {rows} rows"
    if (dates := series.dates) is not None:
        size += f", from {dates[0]} to {dates[-1]}, every {step_of(series)}"
    yield size + "."
    yield from (f"Note: {note}." for note in series.notes)


def of_run(fitted: Fitted, series: Series) -> Iterator[str]:
    layout, options = fitted.layout, fitted.options
    yield from of_series(series)
    spans = ", ".join(f"{len(span)} {name}" for name, span in split_rows(series, options).items())
    yield f"Rows: {spans}. {fitted.model} reads {options.history} and forecasts {options.horizon}."
    if series.values.ndim == 3:
        targets = listed(layout.channel_labels[: layout.outputs])
        yield f"The target is {targets}; the inputs are {listed(layout.channel_labels)}."
    if len(layout.targets) < len(layout.series):
        yield f"It forecasts {listed(layout.variables)}, from all {len(layout.series)} series."
    is_empty = np.isnan(series.channels).all(axis=(0, 2))[layout.positions(series)]
    if empty := list(compress(layout.series_labels, is_empty)):
        yield f"Note: there is no reading of {listed(empty)}."
    if (levels := fitted.levels) is not None:
        if names := list(compress(layout.series_labels, np.ravel(levels.is_masked.all(axis=1)))):
            yield f"Constant or empty in training, and so not an input: {listed(names)}."
        if names := list(compress(layout.series_labels, levels.is_drifting[:, 0])):
            yield f"Drifting, and so forecast relative to the last value: {listed(names)}."
    if fitted.clock.features:
        yield f"Calendar inputs: {' and '.join(fitted.clock.features)}."
    elif options.calendar and series.dates is None:
        yield "There are no times, and so no calendar inputs; --start and --freq give them."
    if markers := [f"{marker:g}" for marker in options.missing if marker != "none"]:
        yield f"A reading of {' or '.join(markers)} counts as missing."
    yield f"The loss is the {fitted.loss_title}."
    for graph, label in zip(fitted.graphs, fitted.graph_labels, strict=True):
        yield from of_graph(graph, label, layout.series_labels)
    if done := len(fitted.state.epochs):
        yield f"Resuming after epoch {done}."


def describe_methods(fitted: Fitted) -> Iterator[str]:
    """Name the variables that a baseline forecasts."""
    methods = np.array(fitted.select_methods())
    for method, title in baselines.TITLES.items():
        if names := list(compress(fitted.layout.variables, methods == method)):
            yield (
                f"The run forecasts {len(names)} of {len(methods)} variables with {title}, "
                f"because {fitted.model} did not beat it on validation data: {listed(names)}"
            )


def describe_forecast(fitted: Fitted, windows: Windows, origin: int) -> Iterator[str]:
    """Yield the warnings for a forecast from `origin`."""
    variables = fitted.layout.variables
    if blank_count := len(windows.raw) - origin:
        yield (
            f"the last {blank_count} rows have no target value, so the forecast starts after "
            f"row {origin}, the last that has one"
        )
    is_stale = windows.raw[origin - windows.history : origin].isnan().all(dim=0).flatten()
    if names := list(compress(variables, is_stale.tolist())):
        yield f"the last {windows.history} rows have no reading of {listed(names)}"
    is_replaced = np.array(fitted.select_methods()) != fitted.select_methods(origin)
    if names := list(compress(variables, is_replaced)):
        yield (
            f"the seasonal baseline needs {fitted.clock.season} rows, but the data has {origin}, "
            f"so the next best method forecasts {listed(names)}"
        )


def of_graph(graph: Graph, label: str, names: list[str]) -> Iterator[str]:
    yield f"The graph ({label}) has {graph.num_edges} edges; its density is {graph.density:.1%}."
    if isinstance(graph, CausalGraph):
        season = f"a period of {graph.period} steps" if graph.period else "no period"
        season += f" and a week of {graph.week}" if graph.week else ""
        yield f"It was found with {season} removed; --period N or none overrides that."
        yield from (f"Note: {note}." for note in graph.notes)
    if label != "identity" and (isolated := graph.isolated_nodes()):
        yield (
            f"{len(isolated)} of the series are isolated, with no edge from another: "
            + listed([names[node] for node in isolated])
        )
