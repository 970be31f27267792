"""The state that all browser tabs share: the data files, the runs and one training job."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from .. import run_format, runs, summaries
from ..errors import ForecastError
from ..forecaster import Forecaster
from ..options import Options, sort_out
from ..report import Report
from ..series import Series
from ..training import Checkpoint, Epoch
from .data_files import DataFiles
from .jobs import TrainingJob
from .messages import collect_warnings

Result = TypeVar("Result")


class RunSummary(NamedTuple):
    completed_epochs: int
    max_epochs: int
    is_finished: bool
    training_file: str | None


class Forecast(NamedTuple):
    observations: pd.DataFrame  # the rows before the forecast, for the plot
    predictions: pd.DataFrame
    messages: list[str]  # the reader's notes, and warnings


class Workspace:
    """All models run on one worker thread, because they share the process's random state."""

    def __init__(self, runs_directory: Path, device: str | None) -> None:
        self.runs_directory, self.device = runs_directory, device
        self.data_files = DataFiles(runs_directory)
        self.job: TrainingJob | None = None
        self._worker = ThreadPoolExecutor(1)

    @property
    def is_training(self) -> bool:
        return self.job is not None and self.job.state == "running"

    def list_runs(self) -> list[str]:
        """Return the run names, newest first."""
        model_files = self.runs_directory.glob(f"*/{runs.MODEL_FILE}")
        newest_first = sorted(model_files, key=lambda path: path.stat().st_mtime, reverse=True)
        return [path.parent.name for path in newest_first]

    def summarize_run(self, run_name: str) -> RunSummary:
        description = runs.read_description(self.runs_directory / run_name)
        options = Options(**{key: description["options"][key] for key in ("epochs", "patience")})
        epochs = [Epoch(*(epoch[key] for key in Epoch._fields)) for epoch in description["epochs"]]
        state = Checkpoint(epochs, {}, {}, {})
        training_file = self.data_files.locate_source(description["origin"]["source"])
        is_finished = state.is_finished(options)
        return RunSummary(len(state.epochs), options.epochs, is_finished, training_file)

    def start_training(self, file: str | None, form_values: dict[str, Any]) -> None:
        if file is None:
            raise ForecastError("no file is selected under Data")
        read_options, settings = sort_out(form_values)
        forecaster = Forecaster(**settings, device=self.device)
        stem = "".join(c if c.isalnum() else "-" for c in Path(file).name.partition(".")[0])[:40]
        names = (f"{stem}-{settings['model']}-{number}" for number in count(1))
        run_name = next(name for name in names if not (self.runs_directory / name).exists())
        self._submit_job(
            run_name, forecaster, lambda: self.data_files.prepare_file(file), read_options
        )

    def resume_training(self, run_name: str) -> None:
        forecaster = Forecaster(device=self.device)

        def load_data() -> Series:
            fitted = run_format.read_run(self.runs_directory / run_name, None, forecaster.device)
            return self.data_files.read_training_data(fitted)

        self._submit_job(run_name, forecaster, load_data, {"resume": True})

    def stop_training(self) -> None:
        if self.job:
            self.job.stop_event.set()

    async def run_in_worker(self, function: Callable[[], Result]) -> Result:
        self._require_idle()
        return await asyncio.wrap_future(self._worker.submit(function))

    def compute_forecast(self, run_name: str, file: str, form_values: dict[str, Any]) -> Forecast:
        """Forecast the steps after the end of `file`, as `stkernels predict` does."""
        read_options, settings = sort_out(form_values)
        messages: list[str] = []
        with collect_warnings(messages):
            forecaster = self._load_forecaster(run_name)
            fitted, options = forecaster.fitted, forecaster.options
            series = fitted.read_data(self.data_files.prepare_file(file), read_options | settings)
            predictions = forecaster.predict(series, **settings)
            values = fitted.windows(series, forecaster.device, **settings).raw
        observations = pd.DataFrame(
            values.flatten(1).cpu().numpy(), series.times, predictions.columns
        )
        observations = observations[observations.index < predictions.index[0]]
        row_count = max(options.history, 4 * options.horizon)
        notes = [f"Note: {note}." for note in series.notes]
        notes += summaries.describe_methods(fitted)
        return Forecast(observations.tail(row_count), predictions, notes + messages)

    def load_report(self, run_name: str) -> Report:
        forecaster = self._load_forecaster(run_name)
        return Report(forecaster, self.data_files.read_training_data(forecaster.fitted))

    def _load_forecaster(self, run_name: str) -> Forecaster:
        return Forecaster.load(self.runs_directory / run_name, device=self.device)

    def _require_idle(self) -> None:
        if self.is_training:
            raise ForecastError("a model is training; stop it, or wait until it has finished")

    def _submit_job(
        self,
        run_name: str,
        forecaster: Forecaster,
        load_data: Callable[[], Any],
        fit_options: dict[str, Any],
    ) -> None:
        self._require_idle()
        self.job = TrainingJob(self.runs_directory / run_name)
        self._worker.submit(self.job.execute, forecaster, load_data, fit_options)
