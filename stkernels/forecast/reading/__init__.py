"""Reads a file of series. No file that is read here can run code."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ForecastError
from ..options import Reading, ReadOptions, names_of, sort_out, validated
from ..series import Series
from . import arrays, containers, hdf, tables, text
from .faults import naming_file
from .frames import from_frame
from .timeline import with_start

SUFFIXES = (*text.SUFFIXES, *text.COMPRESSIONS, *arrays.SUFFIXES, ".h5", ".hdf5")
SUFFIXES += (".xlsx", ".xlsm", ".parquet")


def read_series(path: str | PathLike[str], **options: Any) -> Series:
    """Reads a table, wide or long, or an array. The options are the fields of `ReadOptions`.

    Columns that are named in `drop` may hold text, and come back empty. The markers in `missing`
    stay out of any average of rows.
    """
    return as_series(Path(path), **options)


def as_series(data: Any, **options: Any) -> Series:
    """From a Series, a file, a DataFrame, an array or a tensor."""
    how = validated(Reading, split_missing_text(options))
    if isinstance(data, Series):
        series = data
    elif isinstance(data, str | PathLike):
        with naming_file(path := Path(data).expanduser()):
            series = replace(_read(path, how), source=str(path.resolve()))
    elif isinstance(data, pd.DataFrame | pd.Series):
        series = from_frame(pd.DataFrame(data), how)
    else:
        try:
            array = np.asanyarray(data.detach().cpu().double() if hasattr(data, "detach") else data)
        except ValueError as error:
            raise ForecastError(f"the data is no array: {error}") from error
        series = arrays.from_array(array, how.axes)
    used = {name: getattr(how, name) for name in names_of(ReadOptions)}
    if how.names:
        used["names"] = str(path := Path(how.names).expanduser().resolve())
        series = _named(series, path, how)
    used = {name: value for name, value in used.items() if value not in (None, ())}
    return replace(with_start(series, how), read_with=replace(series.read_with, **used))


def split_missing_text(options: dict[str, Any]) -> dict[str, Any]:
    """Move the sentinels in `missing` that are text to `missing_text`, as the flag does."""

    def to_list(value: Any) -> list[Any]:
        return [] if value is None else np.asarray(value, dtype=object).ravel().tolist()

    reading, settings = sort_out({"missing": to_list(options.get("missing"))})
    missing_text = [*to_list(options.get("missing_text")), *reading.get("missing_text", [])]
    return options | {
        "missing": settings.get("missing"),
        "missing_text": list(dict.fromkeys(missing_text)) or None,
    }


def _read(path: Path, options: Reading) -> Series:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ForecastError(f"the name must end in one of {' '.join(SUFFIXES)}")
    if not path.stat().st_size:
        raise ForecastError("the file is empty")
    if suffix in arrays.SUFFIXES:
        return arrays.from_array(arrays.read_array(path, options), options.axes)
    if suffix in (".h5", ".hdf5"):
        found = hdf.read_hdf(path, options.key)
        if isinstance(found, np.ndarray):
            return arrays.from_array(found, options.axes)
        return from_frame(found, options)
    if suffix == ".parquet":
        return from_frame(containers.read_parquet(path), options)
    if suffix in (".xlsx", ".xlsm"):
        sheet = containers.sheet_as_csv(path, options.sheet, options.decimal or ".")
        return tables.read_table(text.Text(sheet, "\t", options.skip_rows or 0), options)
    return tables.read_table(text.Text.read(path, options), options)


def _named(series: Series, path: Path, options: ReadOptions) -> Series:
    with naming_file(path):
        lines = path.read_text(options.encoding or text.ENCODING).splitlines()
        names = [line.strip() for line in lines if line.strip()]
        if not len(set(names)) == len(names) == series.values.shape[1]:
            raise ForecastError(
                f"it has {len(names)} names, of which {len(set(names))} differ, "
                f"but the data has {series.values.shape[1]} series"
            )
    return replace(series, names=names)
