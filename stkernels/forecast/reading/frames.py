"""From a table's columns, wide or long, to series."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pandas as pd

from ..errors import ForecastError
from ..options import Reading
from ..series import Series, require_within_limit
from . import dates, numbers, timeline
from .column_roles import TIME_LIKE_NAME, find_non_targets, has_id_name, is_row_number, is_text
from .id_columns import encode_ids, find_id_columns, require_complete_key, require_one_spelling
from .numeric_times import convert_numbers
from .time_columns import find_times


def from_frame(
    frame: pd.DataFrame, options: Reading, mark: str = ".", has_header: bool = True
) -> Series:
    """Without a header, the columns of `frame` are named by their number in the file, from 1."""
    require_within_limit(frame.size)
    if frame.empty:
        raise ForecastError("the table has no readings")
    dropped = {name.strip() for entry in options.drop for name in (entry, *entry.split(","))}
    frame = _parse_grouped_times(_with_plain_labels(frame), mark)
    times, table, notes = _split_times(frame, options, dropped, has_header)
    # Options address the series of a headerless wide table as those of an array, by index from 0.
    # With an id column or --time-column, every option and message uses the file's column numbers.
    if times is None and not has_header and options.id_column is None:
        table = _number_from_zero(table)
    id_columns = find_id_columns(table, times, options.id_column, dropped)
    frame = table.drop(columns=id_columns)
    if frame.columns.empty:
        raise ForecastError("the table has times but no series")
    is_labeled = has_header or bool(id_columns) or options.time_column is not None
    frame = frame if is_labeled else _number_from_zero(frame)
    labels = list(frame.columns) if is_labeled else None
    if times is None and labels and sum(map(dates.is_date, labels[:9])) > 2:
        raise ForecastError("the header holds times; turn the table, so that a row is a step")
    values = _parse_values(frame, dropped, mark, options.missing_text)
    non_targets = find_non_targets(frame.loc[:, ~frame.columns.isin(dropped)], times)
    if times is None:
        return Series(values, labels, non_target_columns=non_targets)

    ids, names = encode_ids(table[id_columns]) if id_columns else (np.zeros(len(values), int), None)
    try:
        values, grid, grid_notes = timeline.on_grid(
            values, list(frame.columns), times, ids, options
        )
    except timeline.RepeatedTimeError:
        require_complete_key(table, times, id_columns, dropped)  # --repeats would merge series
        raise
    notes += grid_notes  # values: [T, ids, columns]
    if names is None:
        return Series(values[:, 0], labels, grid, notes=notes, non_target_columns=non_targets)
    require_one_spelling(names, ~np.isnan(values).all(axis=2))
    if values.shape[2] == 1:
        return Series(values[:, :, 0], names, grid, notes=notes)
    return Series(
        values, names, grid, channel_names=labels, notes=notes, non_target_columns=non_targets
    )


def _number_from_zero(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis([str(index) for index in range(frame.shape[1])], axis=1)


def _parse_grouped_times(frame: pd.DataFrame, mark: str) -> pd.DataFrame:
    """Parse numeric times such as 45,363.5, which pandas leaves as text."""
    for name in filter(TIME_LIKE_NAME.fullmatch, frame.columns):
        if frame[name].dtype.kind == "O" and not (has_id_name(name) or is_text(frame[name])):
            with suppress(ForecastError):  # reported once the column's role is known
                frame = frame.assign(**{name: pd.to_numeric(numbers.as_numbers(frame[name], mark))})
    return frame


def _split_times(
    frame: pd.DataFrame, options: Reading, dropped: Collection[str], has_header: bool
) -> tuple[pd.Index | None, pd.DataFrame, tuple[str, ...]]:
    """Return the rows' times, the other columns, and notes.

    A dropped column stays among the other columns. It gives the times only if nothing else does,
    since the rows may be out of order.
    """
    excluded = set(dropped) - {options.time_column, options.id_column} if has_header else set()
    kept = frame.loc[:, ~frame.columns.isin(excluded)]
    result = find_times(kept, options, has_header) if kept.shape[1] else None
    if result is None and kept.shape != frame.shape and options.start is None:
        with suppress(ForecastError):  # --drop is how to discard times that cannot be parsed
            result = find_times(frame, options, has_header)
    if result is None:
        return None, frame, ()
    if result.times.hasnans:
        raise ForecastError(f"row {frame.index[result.times.isna()][0]} has no time")
    consumed = {*result.names, *([frame.columns[0]] if is_row_number(frame.iloc[:, 0]) else [])}
    return result.times, frame.drop(columns=list(consumed - excluded)), result.notes


def _parse_values(
    frame: pd.DataFrame, dropped: Collection[str], mark: str, missing_text: Collection[str]
) -> np.ndarray:
    values = np.full(frame.shape, np.nan)
    is_kept = ~frame.columns.isin(dropped)
    is_number = is_kept & [dtype.kind in "biuf" for dtype in frame.dtypes]
    values[:, is_number] = frame.loc[:, is_number].to_numpy(np.float64, na_value=np.nan)
    for index in np.flatnonzero(is_kept & ~is_number).tolist():
        column = frame.iloc[:, index]
        values[:, index] = numbers.as_numbers(column.mask(column.isin(missing_text)), mark)
    return values


def _with_plain_labels(frame: pd.DataFrame) -> pd.DataFrame:
    """Names become strings, and an index that means something becomes columns."""
    index = frame.index
    names = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in frame.columns]
    frame = frame.set_axis(names, axis=1)
    if isinstance(index, pd.PeriodIndex):
        frame, index = frame.set_axis(index.to_timestamp()), index.to_timestamp()
    is_default = index.dtype.kind in "iu" and index.name is None
    if not is_default or isinstance(convert_numbers(index.to_series()), pd.DatetimeIndex):
        labels = [str(name or " " * level) for level, name in enumerate(index.names)]
        # A level that is also a column would come twice.
        others = frame.drop(columns=list(set(labels) & set(names))).reset_index(drop=True)
        frame = pd.concat([index.to_frame(index=False).set_axis(labels, axis=1), others], axis=1)
        frame = frame.set_axis(frame.index + 1)
    elif not index.is_unique:
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ForecastError(f"more than one column is named {repeated!r}")
    return frame
