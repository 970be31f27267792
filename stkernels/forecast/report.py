"""A run's scores, tables and pictures."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from . import outputs, pictures, report_files, run_format, runs
from .errors import ForecastError
from .forecaster import Forecaster
from .prediction import Predictor
from .series import Series

FORECASTS = {
    "validation": "validation",
    "test": "test",
    "test_last_value": "test, last value",
    "test_seasonal": "test, seasonal",
}
PANELS = 12  # of forecasts on a page
MOST_NODES = 10_000  # of a dense learned graph


class Report:
    """A refit has no scores, and its pictures show the forecast past the data's end."""

    def __init__(self, forecaster: Forecaster, series: Series, missing: Any = ()) -> None:
        self.forecaster, self.series, self.fitted = forecaster, series, forecaster.fitted
        self.windows = self.fitted.windows(series, forecaster.device, missing)
        self.missing = missing
        self.is_scored = not (self.fitted.options.refit and self.fitted.origin.is_same(series))
        self.origins = forecaster.scored_origins(series) if self.is_scored else {}
        self.scores = forecaster.score(self.windows, self.origins) if self.is_scored else {}

    def table(self, part: str) -> pd.DataFrame:
        """`part` is "step", "horizon" or "variable". The baselines' scores are there too."""
        frames = []
        for name, rows in self.scores[f"by_{part}"].items():
            frame = pd.DataFrame(list(rows.values()) if part == "variable" else rows, dtype=float)
            frames.append(frame.add_prefix(f"{name}_".removeprefix("test_")))
        table = pd.concat(frames, axis=1)
        table.insert(
            0, part, self.fitted.layout.variables if part == "variable" else table.index + 1
        )
        return table

    def error_by_step(self) -> Figure:
        key, title = (
            ("mae", "Test MAE")
            if self.fitted.is_in_real_units
            else ("normalized_rmse", "Test normalised RMSE")
        )
        lines = {
            FORECASTS[name].partition(", ")[2] or "model": [row[key] for row in rows]
            for name, rows in self.scores["by_step"].items()
        }
        return pictures.curves(dict(lines), "Steps ahead", title)

    def forecasts(self, variables: Sequence[str]) -> Figure:
        if unknown := [name for name in variables if name not in self.fitted.layout.variables]:
            raise ForecastError(f"the model does not forecast {unknown[0]!r}")
        truth, forecast = (table[list(variables)] for table in self._last_window)
        title = "The last test window" if self.is_scored else "Past the data's end"
        return pictures.forecasts(truth, forecast, title)

    @cached_property
    def _last_window(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Its readings, with the rows before it, and its forecast."""
        windows, rows, names = self.windows, len(self.series.values), self.fitted.layout.variables
        origin = self.origins["test"][-1] if self.is_scored else rows
        shown = slice(
            max(0, origin - max(windows.history, 4 * windows.horizon)), origin + windows.horizon
        )
        times = pd.RangeIndex(rows) if self.series.times is None else self.series.times
        truth = pd.DataFrame(windows.raw[shown].flatten(1).cpu().numpy(), times[shown], names)
        if self.is_scored:
            values = Predictor(self.fitted, windows, origin).forecast_origin(origin)
            forecast = pd.DataFrame(values, truth.index[-windows.horizon :], names)
        else:
            forecast = self.forecaster.predict(self.series, missing=self.missing)
        return truth, forecast

    def graph(self) -> Figure | None:
        network: Any = self.fitted.network
        names = self.fitted.layout.series_labels
        if hasattr(network, "learned_graph") and len(names) <= MOST_NODES:
            side = min(len(names), pictures.MOST_PIXELS)
            cells = torch.nn.functional.adaptive_max_pool2d(network.learned_graph()[None], side)
            return pictures.heat_map(cells[0].cpu().numpy(), names, "The learned graph", "Weight")
        if not self.fitted.graphs:
            return None
        graph, title = self.fitted.graphs[0], f"The graph ({self.fitted.graph_labels[0]})"
        if self.fitted.model == "gat-transformer":
            origins = self.origins.get("test") or range(
                self.windows.history, len(self.series.values)
            )
            (batch,) = self.windows.batches(origins[:: -(-len(origins) // 16)], 16)
            graph, title = network.attention(self.windows.gather_inputs(batch)[0]), "Mean attention"
        return pictures.heat_map(pictures.cells_of(graph), names, title, "Weight")

    def write(self, directory: Path, variables: Sequence[str] = ()) -> None:
        """Write metrics.json and report/ under the lock, unless `directory` has another model."""
        contents = self._render_files(variables)
        with runs.claimed(directory, overwrite=True):
            run_format.require_same_model(directory, self.fitted)
            report_files.write_report(directory, contents, self.series.source)

    def _render_files(self, variables: Sequence[str]) -> dict[str, bytes]:
        """Return the report's contents by relative path."""
        plotted = (
            variables or self.fitted.layout.variables[: PANELS * report_files.DEFAULT_PAGE_COUNT]
        )
        contents = {
            report_files.get_page_name(number): outputs.png(
                self.forecasts(plotted[start : start + PANELS])
            )
            for number, start in enumerate(range(0, len(plotted), PANELS), 1)
        }
        figures = {"loss": pictures.loss_curves(self.fitted.state.epochs, self.fitted.loss_title)}
        if self.is_scored:
            figures["error_by_step"] = self.error_by_step()
            for part in report_files.TABLES:
                contents[report_files.get_table_name(part)] = outputs.encode_table(self.table(part))
        if graph := self.graph():
            figures["graph"] = graph
        for name, figure in figures.items():
            contents[report_files.get_plot_name(name)] = outputs.png(figure)
        scores = self.scores or {"refit": "It was trained on all rows, so it has no test score."}
        return contents | {runs.METRICS_FILE: json.dumps(scores, indent=1).encode() + b"\n"}
