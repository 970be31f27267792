"""Finds the columns of a table that give its rows' times, and combines them."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import ForecastError
from ..options import ReadOptions
from ..steps import DAY
from . import column_roles as roles
from . import dates, time_of_day
from .counter_columns import find_named_counter, find_panel_counter, is_row_counter
from .id_columns import count_keys, find_id_candidates, identifies_rows, is_label, split_id_option
from .numeric_times import convert_numbers, convert_year_weeks
from .zones import apply_zones

_TIME_LIKE_TEXT = re.compile(
    rf"\b(19|20)\d\d\D+\d|\d\D+(19|20)\d\d\b|\d:\d\d|\b{dates.MONTH_PATTERN}\W+\d"
    rf"|\d\W+{dates.MONTH_PATTERN}\b|^\d\d?[/.]\d\d?\b",
    re.IGNORECASE,
)


class TimeColumns(NamedTuple):
    times: pd.Index  # of each row: dates, or numbers
    names: list[str]  # of the columns that they came from
    notes: tuple[str, ...] = ()


def find_times(frame: pd.DataFrame, options: ReadOptions, has_header: bool) -> TimeColumns | None:
    """Return the times of `frame`, whose column names are distinct strings, if it has any."""
    named = options.time_column
    if named is not None and named not in frame.columns:
        raise ForecastError(f"there is no column {named!r} for --time-column")
    id_columns = split_id_option(options.id_column, frame) if options.id_column else []
    textual = [n for n, d in frame.dtypes.items() if d.kind not in "biuf" and n not in id_columns]
    date_names = [str(n) for n in textual if roles.matches_sample(frame[n], dates.is_date)]
    clock_names = [str(n) for n in textual if roles.matches_sample(frame[n], time_of_day.is_clock)]
    # 18.00.00 matches both.
    date_names = [name for name in date_names if name not in clock_names] or date_names[:1]
    clock_names = [name for name in clock_names if name not in date_names]
    if named in clock_names:
        clock_names, named = [named], None
    clock_name = next(iter(clock_names), None)
    fields = {roles.get_calendar_field(name): name for name in frame.columns[::-1]}
    fields = {field: name for field, name in fields.items() if field and name not in id_columns}

    if named in date_names or (date_names and named is None):
        result = _read_date_columns(frame, named, date_names, options.date_order)
    elif named in (None, fields.get("year")) and (combined := _combine_fields(frame, fields)):
        return _add_time_of_day(frame, combined, clock_name, fields, id_columns, always=True)
    elif days := _combine_day_counter(frame, named, clock_name, fields, id_columns):
        return days
    elif (counter := named or find_named_counter(frame, id_columns)) is not None:
        result = _read_counter(frame[counter])
    elif clock_name is not None:
        return _read_clock_without_date(frame, clock_name, id_columns)
    else:
        _require_no_unparsed_times(frame[textual])
        counter = find_panel_counter(frame, id_columns)
        if counter is None and not is_row_counter(frame, has_header):
            return None
        result = _read_counter(frame[frame.columns[0] if counter is None else counter])
    if isinstance(result.times, pd.DatetimeIndex):
        return _add_time_of_day(frame, result, clock_name, fields, id_columns)
    return result


def _read_date_columns(
    frame: pd.DataFrame, named: str | None, date_names: list[str], order: str | None
) -> TimeColumns:
    """Further date columns, such as the ends of intervals, are consumed with the first."""
    column = frame[date_names[0] if named is None else named]
    is_parsed = column.dtype.kind == "M"
    times = pd.DatetimeIndex(column) if is_parsed else dates.parse_dates(column, order)
    if named is None and frame[date_names].nunique().nunique() > 1:
        raise ForecastError(f"the columns {date_names} hold times; name one with --time-column")
    return TimeColumns(times, date_names)


def _read_counter(column: pd.Series) -> TimeColumns:
    values = roles.to_numeric(column)
    if roles.is_text(column):
        raise _make_format_error(column)
    dates.require_parsed(column, ~np.isfinite(values.to_numpy(float)))
    if (values % 1 == 0).all():
        values = values.astype(np.int64)
    return TimeColumns(convert_numbers(values), [str(column.name)])


def _read_field(column: pd.Series) -> pd.Series:
    """Read a calendar field that is a number, a label such as Q1 or H01, or a month's name."""
    if not roles.is_text(column):
        return roles.to_numeric(column).astype(float)
    texts = column.astype(str).str.strip()
    months = pd.to_datetime(texts.str[:3], format="%b", errors="coerce").dt.month
    digits = texts.str.extract(r"(\d+)")[0].astype(float)
    return digits.where(digits.notna(), months)


def _combine_fields(frame: pd.DataFrame, fields: dict[str | None, str]) -> TimeColumns | None:
    """Build days from a column of years and those of the finest subdivision that is present."""
    if "year" not in fields or not (years := _read_field(frame[fields["year"]])).median() > 999:
        return None
    choices = [("month", "day"), ("day_of_year",), ("week",), ("month",), ("quarter",), ("day",)]
    if not (chosen := next((keys for keys in choices if set(keys) <= set(fields)), None)):
        return None
    values = {field: _read_field(frame[fields[field]]) for field in chosen}
    if chosen == ("week",):
        times = convert_year_weeks(years, values["week"])
    else:
        month = 3 * values["quarter"] - 2 if "quarter" in values else values.get("month", 1)
        day = values.get("day", 1) if "month" in values else 1
        parts = pd.DataFrame({"year": years, "month": month, "day": day})
        times = pd.DatetimeIndex(pd.to_datetime(parts, errors="coerce"))
        if chosen in (("day_of_year",), ("day",)):
            times += pd.to_timedelta(values[chosen[0]].to_numpy() - 1, unit="D")
    names = [fields[field] for field in ("year", *chosen)]
    if times.hasnans:
        row = frame.index[times.isna()][0]
        raise ForecastError(f"row {row} has no valid date in the columns {names}")
    return TimeColumns(times, [*names, *[fields[f] for f in ("month", "day") if f in fields]])


def _read_clock(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each row's seconds since midnight, and its zone."""
    codes, texts = dates.factorize_texts(column)
    seconds, zones = time_of_day.parse_clocks(texts)
    dates.require_parsed(column, np.isnan(seconds)[codes])
    return seconds[codes], zones[codes]


def _add_time_of_day(
    frame: pd.DataFrame,
    days: TimeColumns,
    clock_name: str | None,
    fields: dict[str | None, str],
    id_columns: list[str],
    always: bool = False,
) -> TimeColumns:
    """Add a clock column to whole `days`. Numeric fields count if days repeat, or `always`."""
    times = pd.DatetimeIndex(days.times)
    if not times.is_normalized:  # a clock column then repeats the time of day
        return days if clock_name is None else TimeColumns(times, [*days.names, clock_name])
    if clock_name is not None:
        seconds, zones = _read_clock(frame[clock_name])
        times = apply_zones(times.tz_localize(None) + time_of_day.to_timedelta(seconds), zones)
        dates.require_parsed(frame[clock_name], np.logical_and(times.isna(), days.times.notna()))
        return TimeColumns(times, [*days.names, clock_name])
    if not (always or times.has_duplicates):
        return days
    others = frame.drop(columns=days.names)
    seconds, names = _read_numeric_clock(others, times, fields, id_columns)
    return TimeColumns(times + time_of_day.to_timedelta(seconds), [*days.names, *names])


def _read_numeric_clock(
    frame: pd.DataFrame, days: pd.Index, fields: dict[str | None, str], id_columns: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Return the seconds since midnight that the numeric columns give, and those columns."""
    seconds, names = np.zeros(len(frame)), []
    if (hour_name := fields.get("hour")) is not None and hour_name in frame:
        hours = _read_field(frame[hour_name])
        dates.require_parsed(frame[hour_name], hours.isna())
        if (converted := time_of_day.convert_to_seconds(hours, is_hour=True)) is None:
            raise ForecastError(
                f"column {hour_name!r} has values from {hours.min():g} to {hours.max():g}, which "
                "are neither hours nor HHMM; if it holds the times, name it with --time-column"
            )
        seconds, names = converted, [hour_name]
    elif not _has_one_row_per_day(frame, days, id_columns):
        for name in filter(roles.INTRADAY_NAME.fullmatch, frame.columns):
            converted = time_of_day.convert_to_seconds(_read_field(frame[name]), is_hour=False)
            if converted is not None:
                return converted, [name]
    for field, unit in ("minute", 60), ("second", 1):
        # A column "min" without an hour, or with values that are no minutes, is a minimum.
        if field in fields and (names or fields[field].lower() == "minute"):
            values = _read_field(frame[fields[field]])
            if fields[field].lower() == field or values.isin(range(60)).all():
                seconds, names = seconds + unit * values.to_numpy(), [*names, fields[field]]
    return seconds, names


def _find_labels(frame: pd.DataFrame, times: pd.Index, id_columns: list[str]) -> list[str]:
    return id_columns or [n for n in find_id_candidates(frame, times) if is_label(frame[n])]


def _has_one_row_per_day(frame: pd.DataFrame, days: pd.Index, id_columns: list[str]) -> bool:
    if not any(map(roles.INTRADAY_NAME.fullmatch, frame.columns)):
        return False
    return count_keys(days, frame[_find_labels(frame, days, id_columns)]) >= 0.9 * len(days)


def _combine_day_counter(
    frame: pd.DataFrame,
    named: str | None,
    clock_name: str | None,
    fields: dict[str | None, str],
    id_columns: list[str],
) -> TimeColumns | None:
    """Combine a column of day numbers with a time of day, into seconds since day 0."""
    day_names = [fields[field] for field in ("day_of_year", "day") if field in fields]
    if named is not None and clock_name is None and named not in day_names:
        return None
    if (day_name := named or next(iter(day_names), None)) is None:
        return None
    days = roles.to_numeric(frame[day_name])
    is_day_of_month = "month" in fields and frame[fields["month"]].nunique() > 1
    if days.is_unique or is_day_of_month or not roles.is_integer(days) or days.max() > 9999:
        return None
    if clock_name is not None:
        seconds, names = _read_clock(frame[clock_name])[0], [clock_name]
    else:
        others = frame.drop(columns=day_name)
        seconds, names = _read_numeric_clock(others, pd.Index(days), fields, id_columns)
    times = _to_seconds_index(DAY * days.to_numpy(float) + seconds)
    names = [day_name, *names]
    if len(names) == 1 or not identifies_rows(times, frame.drop(columns=names)):
        return None
    return TimeColumns(times, names, (f"the times are seconds since day 0 of column {day_name!r}",))


def _read_clock_without_date(frame: pd.DataFrame, name: str, id_columns: list[str]) -> TimeColumns:
    """Count a new day wherever a series' clock passes midnight."""
    seconds, others = _read_clock(frame[name])[0], frame.drop(columns=name)
    labels = _find_labels(others, pd.Index(seconds), id_columns)
    for candidate in find_id_candidates(others.drop(columns=labels), pd.Index(seconds)):
        if not roles.is_text(frame[candidate]):
            raise ForecastError(
                f"column {name!r} has times of day without a date, and column {candidate!r} could "
                "number the days or the series; pass --time-column or --id-column to say which"
            )
    groups = [others[label].to_numpy() for label in labels] or np.zeros(len(frame))
    gaps = pd.Series(seconds).groupby(groups, dropna=False).diff().fillna(0)
    day_changes = -np.sign(gaps) * (gaps.abs().between(DAY / 2, DAY, inclusive="left"))
    days = day_changes.groupby(groups, dropna=False).cumsum().to_numpy()
    note = f"column {name!r} has no date, so the times are seconds since the first row's midnight"
    return TimeColumns(_to_seconds_index(DAY * days + seconds), [name], (note,))


def _to_seconds_index(seconds: np.ndarray) -> pd.Index:
    return pd.Index(seconds.astype(np.int64) if (seconds % 1 == 0).all() else seconds)


def _require_no_unparsed_times(frame: pd.DataFrame) -> None:
    for name, column in frame.items():
        is_time_like = roles.TIME_NAME.fullmatch(str(name)) or roles.matches_sample(
            column, _TIME_LIKE_TEXT.search
        )
        if is_time_like and roles.is_text(column):
            raise _make_format_error(column)


def _make_format_error(column: pd.Series) -> ForecastError:
    cells = column.dropna()
    return ForecastError(
        f"row {cells.index[0]} has {cells.iloc[0]!r} in column {column.name!r}, which looks like a "
        "time in an unsupported format; write times as in 2024-01-31 13:00"
    )
