"""Tables inside workbooks and Parquet files."""

import csv
import io
import re
import warnings
import zipfile
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import require_extra
from ..series import require_within_limit
from .faults import choose
from .text import require_small_enough


def sheet_as_csv(path: Path, wanted: str | None, mark: str) -> bytes:
    """Tab-separated, so that a sheet goes the way of any other table. Notes are no data sheet."""
    require_extra("formats", "a workbook", "openpyxl")
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        require_small_enough(sum(member.file_size for member in archive.infolist()))
    with (
        warnings.catch_warnings(),
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        warnings.simplefilter("ignore")  # of styles and extensions that it skips
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs store wrong ones, which would cut the table
        names = [sheet.title for sheet in book.worksheets if wanted or _holds_readings(sheet)]
        content = io.StringIO()
        rows = book[choose(names, wanted, "data sheets", "--sheet")].iter_rows()
        csv.writer(content, delimiter="\t").writerows(
            [_format_cell(cell, mark, book.epoch) for cell in row] for row in rows
        )
    return content.getvalue().encode()


def _format_cell(cell: Any, mark: str, epoch: datetime) -> Any:
    value = cell.value
    if isinstance(value, float):
        # With a fourth decimal, the mark cannot be taken for a thousands separator.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", str(value)).replace(".", mark)
    # openpyxl returns the clock time 24:00, the serial number 1, as a date just after the epoch.
    is_near_epoch = isinstance(value, datetime) and timedelta(0) < value - epoch < timedelta(days=3)
    if is_near_epoch and not re.search("[dy]", re.sub(r"\[.*?\]", "", cell.number_format), re.I):
        return f"1 day, {value:%H:%M:%S}"
    return value


def _holds_readings(sheet: Any) -> bool:
    rows = sheet.iter_rows(max_row=200, values_only=True)
    return sum(any(str(cell).lstrip("-")[:1].isdigit() for cell in row) for row in rows) > 2


def read_parquet(path: Path) -> pd.DataFrame:
    require_extra("formats", "a Parquet file", "pyarrow")
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    require_within_limit(metadata.num_rows * metadata.num_columns)
    return pd.read_parquet(path, engine="pyarrow")
