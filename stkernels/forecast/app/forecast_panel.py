"""A run's forecast from a selected data file: its plot and its download."""

from pathlib import Path
from typing import Any

from nicegui import background_tasks, ui

from .. import outputs, pictures
from ..options import flag
from ..report import PANELS
from .data_picker import DataPicker
from .form import OptionsForm
from .messages import format_error
from .widgets import ErrorBanner, create_message_label, encode_data_url
from .workspace import Forecast, Workspace


class ForecastPanel:
    """Uses the file that the user chose under Data, or until then the run's `training_file`."""

    def __init__(
        self,
        workspace: Workspace,
        run_name: str,
        training_file: str | None,
        picker: DataPicker,
        form: OptionsForm,
        banner: ErrorBanner,
    ) -> None:
        self._workspace, self._run_name, self._training_file = workspace, run_name, training_file
        self._picker, self._form, self._banner = picker, form, banner
        self._picker_file = picker.file
        self._forecast: Forecast | None = None
        self._request_count = 0  # only the latest request may update the panel
        with ui.row().classes("items-center"):
            file = picker.file if picker.has_user_choice else training_file
            self._file = ui.select(self._list_files(), label="Forecast from", value=file)
            self._file.classes("w-64").on_value_change(self._schedule_update)
            self._variable = ui.select([], label="Variable", with_input=True, clearable=True)
            self._variable.classes("w-48").on_value_change(self._redraw_plot)
            for button in (
                ui.button("Forecast", icon="refresh", on_click=self._update_on_click),
                ui.button("Download the forecast", icon="download", on_click=self._download),
            ):
                button.props("outline").bind_enabled_from(self._file, "value", bool)
        self._caption = create_message_label("text-gray-600")
        self._messages = create_message_label("text-amber-800")
        self._plot = ui.image()
        self._schedule_update()

    def sync_with_picker(self) -> None:
        file = self._file.value if self._picker.file == self._picker_file else self._picker.file
        self._picker_file, labels = self._picker.file, self._list_files()
        self._file.set_options(labels, value=file if file in labels else None)

    def _list_files(self) -> dict[str, str]:
        labels = self._picker.labels
        if self._training_file:
            labels.setdefault(self._training_file, self._training_file)
        return labels

    def _schedule_update(self) -> None:
        background_tasks.create(self._update_forecast())

    async def _update_forecast(self, banner: ErrorBanner | None = None) -> Forecast | None:
        """Read the file and plot its forecast. Return None on an error or a newer request."""
        if self._file.is_deleted:
            return None
        self._request_count += 1
        request, file = self._request_count, self._file.value
        self._forecast, self._messages.text = None, ""
        self._plot.set_visibility(False)
        if file is None:
            self._caption.text = "Choose a file to forecast from."
            return None
        label = self._file.options[file]
        self._caption.text = f"Forecasting from {label}…"
        try:
            values = self._form.get_reading_values() if file == self._picker.file else {}
            forecast = await self._workspace.run_in_worker(
                lambda: self._workspace.compute_forecast(self._run_name, file, values)
            )
        except Exception as error:
            if self._is_current(request):
                self._caption.text = f"There is no forecast from {label}:"
                self._messages.text = format_error(error)
                if banner:
                    banner.show(self._messages.text)
            return None
        if not self._is_current(request):
            return None
        self._forecast, steps = forecast, forecast.predictions.index
        self._caption.text = (
            f"Forecast from {label}{_format_options(values)}: {steps[0]} to {steps[-1]}."
        )
        self._messages.text = "\n".join(forecast.messages)
        self._variable.set_options(list(forecast.predictions.columns))
        background_tasks.create(self._redraw_plot())
        return forecast

    def _is_current(self, request: int) -> bool:
        return request == self._request_count and not self._file.is_deleted

    async def _redraw_plot(self) -> None:
        if (forecast := self._forecast) is None:
            return
        request, variable = self._request_count, self._variable.value
        columns = list(forecast.predictions.columns[:PANELS]) if variable is None else [variable]
        tables = forecast.observations[columns], forecast.predictions[columns]
        try:
            png = await self._workspace.run_in_worker(
                lambda: outputs.png(pictures.forecasts(*tables, "Past the data's end"))
            )
        except Exception as error:
            if self._is_current(request):
                self._messages.text = format_error(error)
            return
        if self._is_current(request):
            self._plot.set_source(encode_data_url(png))
            self._plot.set_visibility(True)

    async def _update_on_click(self) -> Forecast | None:
        self._banner.clear()
        return await self._update_forecast(self._banner)

    async def _download(self) -> None:
        if forecast := await self._update_on_click():
            content = outputs.csv_bytes(outputs.forecast_csv(forecast.predictions))
            file_name = f"{self._run_name}-forecast-from-{Path(self._file.value).stem}.csv"
            ui.download.content(content, file_name, "text/csv")


def _format_options(values: dict[str, Any]) -> str:
    flags = [
        f"{flag(name)} {', '.join(value) if isinstance(value, list) else value}"
        for name, value in values.items()
    ]
    return f", read with {' '.join(flags)}" if flags else ""
