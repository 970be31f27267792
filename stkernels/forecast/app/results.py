"""A run's stored report: score tables and plots."""

import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from nicegui import events, ui

from .. import outputs, runs
from ..report import FORECASTS
from .messages import format_error
from .widgets import ErrorBanner, create_score_table, encode_data_url
from .workspace import Workspace

PLOT_FILES = {"Error by step": "error_by_step.png", "Graph": "graph.png", "Loss": "loss.png"}


class Results:
    def __init__(self, workspace: Workspace, run_name: str, banner: ErrorBanner) -> None:
        self._workspace, self._banner = workspace, banner
        self._load_report = cache(partial(workspace.load_report, run_name))
        self._report_directory = workspace.runs_directory / run_name / runs.REPORT_FOLDER
        try:
            metrics = (workspace.runs_directory / run_name / runs.METRICS_FILE).read_text()
            self._scores: dict[str, Any] = json.loads(metrics)
        except (OSError, ValueError):
            self._scores = {}

    @property
    def has_report(self) -> bool:
        return bool(self._scores)

    def create_summary(self) -> None:
        scores = self._scores
        if not scores:
            ui.label("This run has no report yet. Resume it to make one.")
            return
        if rows := {title: scores[key] for key, title in FORECASTS.items() if key in scores}:
            create_score_table("", rows)
        ui.label(scores.get("masking") or scores["refit"]).classes("text-xs text-gray-500")

    def get_tab_builders(self) -> dict[str, Callable[[], Any]]:
        """Return the function that creates each tab's content, by title."""
        builders: dict[str, Callable[[], Any]] = {}
        if "test" in self._scores:
            by_variable, by_step = (self._scores[key]["test"] for key in ("by_variable", "by_step"))
            steps = {str(step): scores for step, scores in enumerate(by_step, 1)}
            builders = {
                "Last test window": partial(self._create_test_window, list(by_variable)),
                "By variable": partial(create_score_table, "Variable", by_variable),
                "By step": partial(create_score_table, "Step", steps),
            }
        for title, file_name in PLOT_FILES.items():
            if (path := self._report_directory / file_name).exists():
                builders[title] = partial(_create_image, path, "max-w-3xl")
        return builders

    def _create_test_window(self, variables: list[str]) -> None:
        select = ui.select(variables, label="Variable", with_input=True).classes("w-64")
        image = _create_image(self._report_directory / "forecast_1.png")

        async def plot_variable(selection: events.ValueChangeEventArguments) -> None:
            try:
                png = await self._workspace.run_in_worker(
                    lambda: outputs.png(self._load_report().forecasts([selection.value]))
                )
            except Exception as error:
                self._banner.show(format_error(error))
            else:
                image.set_source(encode_data_url(png))

        select.on_value_change(plot_variable)


def _create_image(path: Path, classes: str = "") -> ui.image:
    return ui.image(encode_data_url(path.read_bytes()) if path.exists() else "").classes(classes)
