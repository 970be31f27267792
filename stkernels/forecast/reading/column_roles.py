"""Tests of whether a column's name and values look like a time, an id or a row number."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from . import numbers

# A numeric column with one of these names is the time.
TIME_NAME = re.compile(
    r"time|time[_ ]?stamp|date|date[_ ]?time|step|datum|zeit|zeitstempel|fecha|日期|时间",
    re.IGNORECASE,
)
# One with one of these is the time if its values are evenly spaced.
TIME_LIKE_NAME = re.compile(
    rf"t|ts|ds|kw|wk|tag|jahr|monat|woche|{TIME_NAME.pattern}"
    r"|.*(time|date|step|epoch|hour|day|week|month|year|quarter|period).*",
    re.IGNORECASE,
)
CALENDAR_FIELDS = {
    field: re.compile(pattern, re.IGNORECASE)
    for field, pattern in {
        "year": r"year|yr|yyyy|jahr",
        "quarter": r"quarter|qtr|quartal",
        "month": r"month|mnth|mo|monat",
        "week": r"(iso|epi)?[\W_]?week([\W_]?(no|num|number|of.?year))?|wk|woche",
        "day": r"day([\W_]?(no|num|number|index|of.?month))?|dy|dd|tag",
        "day_of_year": r"doy|day.?of.?year|julian.?day",
        "day_of_week": r"weekday|dow|day.?of.?week",
        "hour": r"hour([\W_]?(ending|of.?day))?|hr|hh|stunde",
        "minute": r"min(ute)?",
        "second": r"second",
    }.items()
}
INTRADAY_NAME = re.compile(
    r"time([\W_]?of.?day)?|hh?mm(ss)?|hrmn|(uhr)?zeit|(.*[\W_]|time|settlement)?(slot|period|interval)",
    re.IGNORECASE,
)
_ID_NAME = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z](ID|Id)")
_ENTITY_NAME = re.compile(
    r"(.*[\W_])?(sensor|station|node|series|site|device|meter|detector|variable|turbine|store"
    r"|item|sku|location|region|country|city)([\W_]?(id|no|nr|number|code|name))?",
    re.IGNORECASE,
)


def matches_sample(column: pd.Series, predicate: Callable[[str], object]) -> bool:
    """Return whether `predicate` holds for most of the column's first non-empty cells."""
    cells = column.iloc[:200].dropna().iloc[:9]
    return sum(bool(predicate(" ".join(str(cell).split()))) for cell in cells) > len(cells) / 2


def is_text(column: pd.Series) -> bool:
    if column.dtype.kind in "biuf":
        return False
    cells = [str(cell).strip() for cell in column.dropna().iloc[:100]]
    is_value = [numbers.is_number(cell) or cell.lower() in ("true", "false") for cell in cells]
    return sum(is_value) < len(cells) / 2


def to_numeric(column: pd.Series) -> pd.Series:
    """Return NaN for a cell that is not a number."""
    if column.dtype.kind in "biuf":
        return column.astype(float) if column.dtype.kind == "b" or column.hasnans else column
    return pd.to_numeric(column.astype(str), errors="coerce")


def is_integer(column: pd.Series) -> bool:
    return bool((to_numeric(column) % 1 == 0).all())


def is_evenly_spaced(values: pd.Series | pd.Index) -> bool:
    """Return whether most gaps between three or more distinct `values` equal the smallest."""
    gaps = np.diff(np.unique(np.asarray(values, float)))
    return bool(len(gaps) > 1 and np.isclose(gaps, gaps.min(), rtol=0.02, atol=0).mean() >= 0.8)


def is_monotonic(column: pd.Series) -> bool:
    return column.is_monotonic_increasing or column.is_monotonic_decreasing


def is_row_number(column: pd.Series) -> bool:
    name = str(column.name).lower()
    if name not in ("", "unnamed: 0", "#", "no.", "row", "no", "index") or not is_integer(column):
        return False
    if name not in ("no", "index"):  # which may also be nitric oxide, or a price index
        return True
    values = to_numeric(column)
    is_ordered = len(values) > 20 and is_monotonic(values)
    is_counter = values.is_unique and (is_ordered or is_evenly_spaced(values))
    return is_counter or bool((np.diff(values) == 1).mean() >= 0.7 if len(values) > 1 else False)


def has_id_name(name: str, strict: bool = False) -> bool:
    """If `strict`, exclude names such as "sensor", which a column of values may also have."""
    return bool(_ID_NAME.fullmatch(name) or (not strict and _ENTITY_NAME.fullmatch(name)))


def get_calendar_field(name: str) -> str | None:
    return next((key for key, pattern in CALENDAR_FIELDS.items() if pattern.fullmatch(name)), None)


def has_time_part_name(name: str) -> bool:
    return bool(get_calendar_field(name) or INTRADAY_NAME.fullmatch(name))


def find_non_targets(frame: pd.DataFrame, times: pd.Index | None) -> tuple[str, ...]:
    """Return the columns of `frame` that hold ids or restate the time, unless all do."""
    names = tuple(name for name in frame.columns if _is_non_target(name, frame, times))
    return names if len(names) < frame.shape[1] else ()


def _is_non_target(name: str, frame: pd.DataFrame, times: pd.Index | None) -> bool:
    field = get_calendar_field(name)
    if not (field or has_id_name(name, strict=True) or TIME_LIKE_NAME.fullmatch(name)):
        return False
    column = frame[name]
    if not is_integer(column):
        return False
    if has_id_name(name, strict=True):
        return True
    values = to_numeric(column)
    if field and isinstance(times, pd.DatetimeIndex):
        field_values = times.isocalendar().week if field == "week" else getattr(times, field)
        if values.groupby(np.asarray(field_values)).nunique().max() == 1:
            return True
    elif field and field != "minute":  # "min" is as often a minimum
        return values.nunique() == 1 or bool(values.diff().isin((0, 1)).mean() >= 0.7)
    if times is None:
        return False
    by_time = values.groupby(np.asarray(times.factorize(sort=True)[0])).agg(["min", "max"])
    is_function_of_time = bool((by_time["min"] == by_time["max"]).all())
    return is_function_of_time and is_monotonic(by_time["min"]) and is_evenly_spaced(values)
