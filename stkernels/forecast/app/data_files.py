"""The data files that the web UI may read: the demo data, local files and uploads."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

from .. import runs
from ..errors import ForecastError
from ..fitted import Fitted
from ..reading import SUFFIXES
from ..series import Series
from ..synthetic import synthetic_traffic


class DataFiles:
    """Paths are relative where possible, so they stay valid if the working directory is renamed."""

    def __init__(self, runs_directory: Path) -> None:
        self.demo_path = runs_directory / "demo-traffic.csv"
        self._upload_directory = runs_directory / "uploads"

    def list_labels(self) -> dict[str, str]:
        """Return the label of each file, by path."""
        local_files = sorted([*Path().glob("*"), *Path().glob("data/*")])
        labels = {str(self.demo_path): "Demo: generated traffic"}
        labels |= {str(path): str(path) for path in local_files if path.suffix.lower() in SUFFIXES}
        upload_counts: dict[str, int] = {}
        for path in sorted(self._upload_directory.glob("*/*"), key=lambda p: p.stat().st_mtime):
            count = upload_counts[path.name] = upload_counts.get(path.name, 0) + 1
            labels[str(path)] = f"{path.name} ({'uploaded' if count == 1 else f'upload {count}'})"
        return labels

    def create_upload_path(self, file_name: str) -> Path:
        """Return a path in a new private directory, so that no upload replaces another."""
        runs.make_writable(self._upload_directory)
        directory_name = Path(tempfile.mkdtemp(prefix="", dir=self._upload_directory)).name
        return self._upload_directory / directory_name / Path(file_name).name

    def prepare_file(self, file: str) -> str:
        """Return `file`, after generating it if it is the demo data."""
        if Path(file) == self.demo_path and not self.demo_path.exists():
            series = synthetic_traffic()
            table = pd.DataFrame(series.values, series.times, series.names)
            runs.make_writable(self.demo_path.parent)
            runs.replace(self.demo_path, table.to_csv().encode())
        return file

    def locate_source(self, source: str | None) -> str | None:
        """Return the current path of the file that a run recorded as `source`.

        After the working directory was renamed, that is the listed file whose relative path is
        the longest suffix of `source`.
        """
        if not source:
            return None
        files, recorded = list(self.list_labels()), Path(source)
        if recorded.is_file():
            return next((file for file in files if Path(file).resolve() == recorded), source)
        moved = [f for f in files if recorded.parts[-len(Path(f).parts) :] == Path(f).parts]
        return max(moved, key=len, default=None)

    def read_training_data(self, fitted: Fitted) -> Series:
        """Return the rows that `fitted` was trained on, without any that were appended since."""
        origin = fitted.origin
        if (file := self.locate_source(origin.source)) is None:
            raise ForecastError(
                f"the run's training data ({origin.source or 'no file'}) is missing"
            )
        series = fitted.read_data(self.prepare_file(file), {})
        times = None if series.times is None else series.times[: origin.rows]
        series = replace(series, values=series.values[: origin.rows], times=times)
        if not origin.is_same(series):
            raise ForecastError(
                f"the first {origin.rows} rows of {file} have changed since training; the run can "
                "still forecast, but resuming it and plotting its test window need those rows"
            )
        return series
