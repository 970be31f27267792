"""The status, progress and loss curves of the training job."""

from typing import Any

from nicegui import ui

from .jobs import TrainingJob
from .widgets import create_message_label

PROGRESS_COLORS = {
    "running": "primary",
    "finished": "positive",
    "stopped": "warning",
    "failed": "negative",
}
LOSS_FIELDS = {"training": "train_loss", "validation": "validation_loss"}


class TrainingCard:
    def __init__(self) -> None:
        self._plotted: tuple[TrainingJob, int] | None = None
        with ui.card().classes("w-full"):
            with ui.row().classes("w-full items-baseline justify-between"):
                self._status = ui.label("Choose the data, and press Start.").classes("text-lg")
                self._run_name = create_message_label("text-gray-600")
            self._progress = ui.linear_progress(0, show_value=False, size="10px")
            self._progress.props("instant-feedback")
            self._warnings = create_message_label("text-amber-800")
            self._summary = create_message_label("text-gray-600")
            series: list[Any] = [{"name": name, "type": "line", "data": []} for name in LOSS_FIELDS]
            options = {
                "animation": False,
                "legend": {"top": 0},
                "grid": {"top": 40, "bottom": 45, "left": 70, "right": 20},
                "xAxis": {
                    "name": "Epoch",
                    "nameLocation": "middle",
                    "nameGap": 25,
                    "minInterval": 1,
                    "min": 1,
                },
                "yAxis": {"scale": True},
                "series": series,
            }
            self._chart = ui.echart(options, renderer="svg").classes("w-full h-56")
            self._chart.set_visibility(False)

    def show_job(self, job: TrainingJob) -> None:
        self._status.text, self._progress.value = job.status, job.progress
        self._progress.props(f"color={PROGRESS_COLORS[job.state]}")
        self._run_name.text = f"Training job for {job.run_directory.name}"
        self._warnings.text = "\n".join(job.warnings)
        self._summary.text = "\n".join(job.summary_lines)
        epochs = list(job.epochs)
        if self._plotted != (job, len(epochs)):
            self._plotted = job, len(epochs)
            self._chart.set_visibility(bool(epochs))
            self._chart.options["yAxis"]["name"] = job.loss_title
            for series in self._chart.options["series"]:
                loss_field = LOSS_FIELDS[series["name"]]
                series["data"] = [[epoch.number, getattr(epoch, loss_field)] for epoch in epochs]
            self._chart.update()
