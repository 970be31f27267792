"""The selection of a data file, and uploads."""

import shutil
from collections.abc import Callable

from nicegui import events, ui

from ..reading.text import MAX_BYTES
from .data_files import DataFiles
from .messages import format_error
from .widgets import ErrorBanner

REFRESH_SECONDS = 2


class DataPicker:
    """The selection is cleared when an upload begins, so no action can use the previous file."""

    def __init__(
        self, files: DataFiles, banner: ErrorBanner, on_change: Callable[[], None]
    ) -> None:
        self._files, self._banner, self._on_change = files, banner, on_change
        self.has_user_choice = False
        # A small file's HTTP request can overtake its "added" event, so this can be -1.
        self._pending_uploads = 0
        self._select = ui.select(
            files.list_labels(),
            label="Data",
            value=str(files.demo_path),
            on_change=self._handle_selection,
        ).classes("w-full")
        self._upload = ui.upload(
            label="Or upload a file",
            auto_upload=True,
            max_file_size=MAX_BYTES,
            on_upload=self._save_upload,
            on_rejected=self._reject_upload,
        )
        self._upload.classes("w-full").props("flat bordered")
        self._upload.on("added", self._begin_upload, args=[])
        self._upload.on("failed", lambda: self._end_upload(None, "the upload failed"), args=[])
        ui.add_css(".q-uploader__list { display: none }")  # the Data field shows the file
        ui.timer(REFRESH_SECONDS, self._refresh_files)

    @property
    def file(self) -> str | None:
        return self._select.value

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._select.options)

    @property
    def is_uploading(self) -> bool:
        return self._pending_uploads > 0

    def _refresh_files(self) -> None:
        if (labels := self._files.list_labels()) != self._select.options:
            self._select.set_options(labels)
            self._on_change()

    def _handle_selection(self) -> None:
        self.has_user_choice = True
        self._on_change()

    def _begin_upload(self) -> None:
        self._pending_uploads += 1
        if self.is_uploading:
            self._banner.clear()
            self._select.value = None

    def _reject_upload(self) -> None:
        self._select.value = None
        self._banner.show(f"the file exceeds the upload limit of {MAX_BYTES >> 30} GiB")

    async def _save_upload(self, upload: events.UploadEventArguments) -> None:
        path = None
        try:
            path = self._files.create_upload_path(upload.file.name)
            await upload.file.save(path)
        except (ValueError, OSError) as error:
            if path:
                shutil.rmtree(path.parent)  # a truncated file must not be listed
            self._end_upload(None, f"the upload was not saved: {format_error(error)}")
        else:
            self._end_upload(str(path), "")

    def _end_upload(self, file: str | None, error: str) -> None:
        self._pending_uploads -= 1
        self._banner.show(error)
        self._select.set_options(self._files.list_labels(), value=file)
        self._upload.reset()
