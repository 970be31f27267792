"""The page's layout. It polls the workspace, so a reload or a second tab shows the same job."""

from collections.abc import Callable

from nicegui import ui

from ..errors import ForecastError
from .data_picker import DataPicker
from .forecast_panel import ForecastPanel
from .form import OptionsForm
from .jobs import JobState, TrainingJob
from .messages import format_error
from .results import Results
from .training_card import TrainingCard
from .widgets import ErrorBanner
from .workspace import RunSummary, Workspace

POLL_SECONDS = 0.3


class Page:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._shown_job: tuple[TrainingJob, JobState] | None = None
        self._forecast_panel: ForecastPanel | None = None
        ui.query("body").classes("bg-slate-100")
        with ui.header(fixed=False).classes("items-baseline py-2"):
            ui.label("stkernels").classes("text-xl font-medium")
            ui.label("From a data file to a forecast")
        self._banner = ErrorBanner()
        with ui.row().classes("w-full items-start"):
            with ui.card().classes("w-96"):
                self._picker = DataPicker(workspace.data_files, self._banner, self._handle_new_data)
                self._form = OptionsForm()
                with ui.row():
                    self._start = ui.button("Start", icon="play_arrow", on_click=self._start_job)
                    self._stop = ui.button("Stop", icon="stop", on_click=workspace.stop_training)
            with ui.column().classes("flex-1 min-w-[32rem]"):
                self._training_card = TrainingCard()
                with ui.card().classes("w-full") as self._run_card:
                    with ui.row().classes("items-center"):
                        self._run = ui.select([], label="Run", on_change=self._show_run)
                        self._run.classes("w-80")
                        self._run_status = ui.row().classes("items-center")
                    self._run_content = ui.column().classes("w-full")
        if workspace.job is None:
            self._select_run(next(iter(workspace.list_runs()), None))
        self._poll_workspace()
        ui.timer(POLL_SECONDS, self._poll_workspace)

    def _start_job(self) -> None:
        self._submit_action(
            lambda: self._workspace.start_training(
                self._picker.file, self._form.get_training_values()
            )
        )

    def _resume_job(self) -> None:
        self._submit_action(lambda: self._workspace.resume_training(self._run.value))

    def _submit_action(self, action: Callable[[], None]) -> None:
        self._banner.clear()
        try:
            action()
        except Exception as error:
            self._banner.show(format_error(error))
        self._poll_workspace()

    def _handle_new_data(self) -> None:
        if self._forecast_panel:
            self._forecast_panel.sync_with_picker()
        self._poll_workspace()

    def _poll_workspace(self) -> None:
        job = self._workspace.job
        state = job and job.state  # read once, because the worker thread changes it
        self._start.set_enabled(state != "running" and not self._picker.is_uploading)
        self._stop.set_enabled(state == "running")
        if job and state:
            self._training_card.show_job(job)
            if self._shown_job != (job, state):
                self._shown_job = job, state
                self._banner.show(job.error)
                self._select_run(None if state == "running" else job.run_directory.name)
        self._run_card.set_visibility(state != "running" and bool(self._run.options))

    def _select_run(self, run_name: str | None) -> None:
        """Select nothing if `run_name` was never stored, so no other run passes for its result."""
        run_names = self._workspace.list_runs()
        self._run.set_options(run_names, value=None)  # so that the same run is loaded again
        self._run.value = run_name if run_name in run_names else None

    def _show_run(self) -> None:
        self._forecast_panel = None
        self._run_status.clear()
        self._run_content.clear()
        if (run_name := self._run.value) is None:
            return
        try:
            summary = self._workspace.summarize_run(run_name)
        except (ForecastError, OSError) as error:
            self._banner.show(format_error(error))
            return
        results = Results(self._workspace, run_name, self._banner)
        with self._run_status:
            _create_status_badge(summary)
            if not (summary.is_finished and results.has_report):
                ui.button("Resume", icon="replay", on_click=self._resume_job)
        if summary.completed_epochs:
            with self._run_content:
                results.create_summary()
                self._create_tabs(run_name, summary, results)

    def _create_tabs(self, run_name: str, summary: RunSummary, results: Results) -> None:
        builders = results.get_tab_builders()
        with ui.tabs().props("dense no-caps").classes("w-full") as tabs:
            for title in ("Forecast", *builders):
                ui.tab(title)
        with ui.tab_panels(tabs, value="Forecast", animated=False).classes("w-full"):
            with ui.tab_panel("Forecast"):
                self._forecast_panel = ForecastPanel(
                    self._workspace,
                    run_name,
                    summary.training_file,
                    self._picker,
                    self._form,
                    self._banner,
                )
            for title, create_content in builders.items():
                with ui.tab_panel(title):
                    create_content()


def _create_status_badge(summary: RunSummary) -> None:
    progress = f"{summary.completed_epochs} of {summary.max_epochs} epochs"
    if not summary.is_finished:
        badge = ui.badge(f"Incomplete: {progress}", color="warning", text_color="black")
    elif summary.completed_epochs < summary.max_epochs:
        badge = ui.badge(f"Complete: early stopping after {progress}", color="positive")
    else:
        badge = ui.badge(f"Complete: {progress}", color="positive")
    badge.classes("text-sm")
