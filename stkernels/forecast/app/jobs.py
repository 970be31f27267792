"""A training job, with the progress that the page polls."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .. import summaries
from ..fitted import Fitted
from ..forecaster import Forecaster
from ..report import Report
from ..series import Series
from ..training import Epoch
from .messages import collect_warnings, format_error

JobState = Literal["running", "finished", "stopped", "failed"]


class _StopRequested(Exception):
    pass


@dataclass(eq=False)
class TrainingJob:
    run_directory: Path
    state: JobState = "running"
    status: str = "Reading the data"
    progress: float = 0
    summary_lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    loss_title: str = ""
    error: str = ""
    stop_event: threading.Event = field(default_factory=threading.Event)

    def execute(
        self, forecaster: Forecaster, load_data: Callable[[], Any], fit_options: dict[str, Any]
    ) -> None:
        """Train and write the report. `state` is set last, when the other fields are final."""
        try:
            with collect_warnings(self.warnings):
                is_finished = self._train(forecaster, load_data(), fit_options)
        except Exception as error:  # the executor would discard it
            self.error, self.status, self.state = format_error(error), "Failed", "failed"
            return
        if is_finished:
            self.progress, self.status, self.state = 1, "Finished", "finished"
        else:
            outcome = "the best model so far is kept" if self.epochs else "no epoch had finished"
            self.status, self.state = f"Stopped; {outcome}", "stopped"

    def _train(self, forecaster: Forecaster, data: Any, fit_options: dict[str, Any]) -> bool:
        """Return False if the job was stopped."""
        loaded_series: list[Series] = []

        def record_start(fitted: Fitted, series: Series) -> None:
            loaded_series.append(series)
            self.summary_lines = list(summaries.of_run(fitted, series))
            self.loss_title, self.epochs = fitted.loss_title, list(fitted.state.epochs)

        is_finished = True
        try:
            forecaster.fit(
                data,
                self.run_directory,
                on_graph=self._record_progress,
                on_start=record_start,
                on_step=lambda done, total: self._record_progress("Training", done, total),
                on_epoch=lambda epoch: self.epochs.append(epoch),
                **fit_options,
            )
        except _StopRequested:
            is_finished = False
        if self.epochs:
            self.status = "Writing the report"
            self.summary_lines += summaries.describe_methods(forecaster.fitted)
            # From the series in memory, because the file may have changed during training.
            Report(forecaster, loaded_series[0]).write(self.run_directory)
        return is_finished

    def _record_progress(self, stage: str, done: int, total: int) -> None:
        if self.stop_event.is_set():
            raise _StopRequested
        self.status, self.progress = f"{stage}: {done} of {total}", done / max(total, 1)
