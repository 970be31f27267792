"""Finds a table's time among its numeric columns."""

from itertools import permutations

import pandas as pd

from ..errors import ForecastError
from ..steps import JITTER, find_step
from . import column_roles as roles
from .id_columns import count_keys, identifies_rows, is_label
from .numeric_times import convert_numbers

_LEADING_COLUMN_COUNT = 4  # columns that may be a time or an id without having such a name


def find_named_counter(frame: pd.DataFrame, id_columns: list[str]) -> str | None:
    """Return the numeric column that its name, or its encoding of dates, marks as the time."""
    first = frame.columns[0]
    columns = [name for name in frame.columns if name not in id_columns]
    names = [name for name in columns if roles.TIME_LIKE_NAME.fullmatch(name)]
    names = [name for name in names if frame[name].count() and not roles.is_text(frame[name])]
    explicit = [name for name in names if roles.TIME_NAME.fullmatch(name)]
    explicit = [n for n in explicit if roles.is_integer(frame[n])] + [first] * (first in explicit)
    if explicit:
        return explicit[0]
    if frame.shape[1] > 1:
        for name in dict.fromkeys([*names, *columns[:_LEADING_COLUMN_COUNT]]):
            if _is_time_axis(frame, name, has_time_name=name in names):
                return name
    return first if first in names and roles.get_calendar_field(first) == "year" else None


def _is_time_axis(frame: pd.DataFrame, name: str, has_time_name: bool) -> bool:
    values, is_first = roles.to_numeric(frame[name]), name == frame.columns[0]
    if values.isna().mean() > 0.1 or values.nunique() < 2 or roles.has_id_name(name):
        return False
    if values.hasnans:  # a few invalid times are an error later, and do not make it a series
        frame, values = frame.loc[values.notna()], values.dropna()
    times = convert_numbers(values)
    if isinstance(times, pd.DatetimeIndex):
        if has_time_name and (is_first or roles.is_monotonic(values)):
            return True
        is_candidate = _is_date_grid(times)
    else:
        is_candidate = has_time_name and roles.is_evenly_spaced(values)
    if not is_candidate:
        return False
    if is_first and name.lower() in ("t", "ts", "ds") and roles.is_monotonic(values):
        return True
    # A few unordered values are evenly spaced by chance.
    is_unordered = values.is_unique and len(values) < 20 and not roles.is_monotonic(values)
    return not is_unordered and identifies_rows(times, frame.drop(columns=name))


def _is_date_grid(times: pd.DatetimeIndex) -> bool:
    """Return whether the dates fill a grid, which values in the same numeric range would not."""
    if len(distinct := times.unique().sort_values()) < 3:
        return False
    step, indices = find_step(distinct)
    is_on_grid = abs(indices - indices.round()).max() <= JITTER
    return bool(is_on_grid and step.seconds % 60 == 0 and indices[-1] < 1.25 * len(distinct))


def find_panel_counter(frame: pd.DataFrame, id_columns: list[str]) -> str | None:
    """Return the unnamed counter of a long table: with an id, it enumerates a dense grid."""
    leading = {name: frame[name].nunique() for name in frame.columns[:_LEADING_COLUMN_COUNT]}
    names = [name for name, count in leading.items() if 1 < count <= len(frame) / 2]
    pairs = []
    for time_name, id_name in permutations(names if frame.shape[1] > 2 else [], 2):
        values = roles.to_numeric(frame[time_name])
        if time_name in id_columns or is_label(frame[time_name]) or values.hasnans:
            continue
        has_label = id_name in id_columns or is_label(frame[id_name])
        is_dense = leading[time_name] * leading[id_name] <= (4 if has_label else 1.25) * len(frame)
        if not (is_dense and roles.is_evenly_spaced(values)):
            continue
        if count_keys(pd.Index(values), frame[[id_name]]) == len(frame):
            if has_label:
                return time_name
            pairs.append([time_name, id_name])
    if pairs and len(frame) >= 12 and not all(map(roles.has_time_part_name, pairs[0])):
        raise ForecastError(
            f"the columns {pairs[0]} look like a time and an id, in either order; "
            "pass --time-column and --id-column"
        )
    return None


def is_row_counter(frame: pd.DataFrame, has_header: bool) -> bool:
    """Return whether the first column only numbers the rows, and so orders them."""
    name, values = frame.columns[0], roles.to_numeric(frame.iloc[:, 0])
    if has_header and name.lower() in ("", "unnamed: 0"):
        return not roles.is_text(frame[name])
    if has_header and name.lower() == "index" and roles.is_row_number(frame[name]):
        return True
    is_counter_name = name.lower() in ("id", "no", "no.", "#", "index") or "row" in name.lower()
    if frame.shape[1] == 1 or len(values) < 3 or (has_header and not is_counter_name):
        return False
    gaps = values.diff().iloc[1:]
    is_even = bool(((gaps - gaps.iloc[0]).abs() <= 1e-5 * abs(gaps.iloc[0])).all())
    return is_even and bool(gaps.iloc[0] > 0 or (has_header and gaps.iloc[0] < 0))
