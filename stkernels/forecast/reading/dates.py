"""Parses dates and timestamps in text."""

import re
import warnings

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..errors import ForecastError
from .numeric_times import convert_year_weeks
from .time_of_day import (
    CLOCK_PATTERN,
    INTERVAL_SEPARATOR,
    compute_seconds,
    split_local_times,
    strip_suffix,
    to_timedelta,
)
from .zones import apply_zones

MONTH_PATTERN = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NUMERIC = re.compile(
    r"^(?P<a>\d{1,4})(?P<mark>[-/.] ?| )(?P<b>\d\d?)(?P=mark)(?P<c>\d{1,4})\.?"
    rf"(?:(?:[T ,_]+| - ){CLOCK_PATTERN})?$",
    re.IGNORECASE,
)
# With a month's name or without a day, the field order is unambiguous.
_UNAMBIGUOUS = re.compile(
    rf"(?:[a-z]+,? )?(?:\d\d?\.?[- /]?{MONTH_PATTERN}[-, /]*\d\d"
    rf"|{MONTH_PATTERN}\.?[- ](?:\d\d?,? )?\d{{4}}|\d{{4}}[- ]{MONTH_PATTERN}\b).*"
    r"|[12]\d{3}(?:[-/](?:0[1-9]|1[0-2])|-?Q[1-4])|\d\d?/\d{4}|\d{8}[T ]\d\d:?\d\d.*",
    re.IGNORECASE,
)
_ISO_WEEK = r"^([12]\d{3})[- ]?W(\d\d?)$"
_YEAR_WEEK = r"^([12]\d{3})(?:[- ]?W|-)([0-5]?\d)$"  # 2024-05 is a week only in a column of weeks
_DAY = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
# Other spellings, and their equivalents among the forms above.
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (rf"^({_DAY})(?:{INTERVAL_SEPARATOR}|/){_DAY}$", r"\1"),
        (r"^(\d{4})年(\d\d?)月(\d\d?)日", r"\1-\2-\3"),
        (r"^(\d{4}) ?M(\d\d)$", r"\1-\2"),
        (r"^(\d{4}) (Q\d)$", r"\1\2"),
        (r"^(Q\d)[-/ ](\d{4})$", r"\2\1"),
        (rf"^[a-z]{{3}} ({MONTH_PATTERN}) +(\d\d?) (\d\d:.*) (\d{{4}})$", r"\2 \1 \4 \3"),
    ]
]
_ORDERS = {"dmy": "cba", "mdy": "cab", "ymd": "abc"}  # the groups of the year, month and day


def _rewrite_spelling(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def is_date(cell: str) -> bool:
    local_time = strip_suffix(_rewrite_spelling(cell))
    if match := _NUMERIC.match(local_time):
        lengths = len(match["a"]), len(match["c"])
        # Neither 1.234.567 nor 1 2 3 is a date.
        return 3 not in lengths and (4 in lengths or match["mark"] != " ")
    return bool(_UNAMBIGUOUS.fullmatch(local_time) or re.match(_YEAR_WEEK, local_time))


def factorize_texts(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each row's index into the column's distinct texts, which a long table repeats."""
    codes, distinct = pd.factorize(column.astype(object).where(column.notna(), ""))
    return codes, pd.Series([" ".join(str(cell).split()) for cell in distinct], dtype=object)


def require_parsed(column: pd.Series, is_invalid: ArrayLike) -> None:
    if np.any(is_invalid):
        index = int(np.argmax(is_invalid))
        cell = "" if pd.isna(column.iloc[index]) else str(column.iloc[index]).strip()
        raise ForecastError(
            f"row {column.index[index]} has {cell!r} in column {column.name!r}, "
            "which is not a time like the others"
        )


def parse_dates(column: pd.Series, order: str | None) -> pd.DatetimeIndex:
    """`order` is that of --date-order. Times with several UTC offsets are returned in UTC."""
    codes, texts = factorize_texts(column)
    local_times, zones = texts, pd.Index([""] * len(texts))
    if (fields := texts.str.extract(_NUMERIC))["a"].hasnans:
        local_times, zones = split_local_times(texts.map(_rewrite_spelling))
        fields = local_times.str.extract(_NUMERIC)
    week_pattern = _YEAR_WEEK if "week" in str(column.name).lower() else _ISO_WEEK
    if re.match(week_pattern, local_times[0]):
        weeks = local_times.str.extract(week_pattern).astype(float)
        candidates = [pd.Series(convert_year_weeks(weeks[0], weeks[1]))]
    elif pd.isna(fields["a"].iloc[0]):
        candidates = [_parse_unambiguous(local_times)]
    elif len(fields["a"].iloc[0]) == 4:
        candidates = [_assemble_dates(fields, "ymd")]
    else:
        orders = [order] if order else ["dmy", "mdy"]
        candidates = [_assemble_dates(fields, candidate_order) for candidate_order in orders]
    dates = min(candidates, key=lambda candidate: candidate.isna().sum())
    zoned_dates = apply_zones(pd.DatetimeIndex(dates), zones)
    require_parsed(column, zoned_dates.isna()[codes])
    if len(candidates) > 1:
        _require_one_order(dates, candidates, _assemble_dates(fields, "ymd"), texts)
    return zoned_dates[codes]


def _parse_unambiguous(texts: pd.Series) -> pd.Series:
    is_day_end = texts.str.contains(r"[ T]24:00(?::00)?$")
    texts = texts.where(texts.str.fullmatch(_UNAMBIGUOUS)).str.replace(
        r"[ T]24:00(?::00)?$", "", regex=True
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns that it parses each text separately
        dates = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True)
    return dates.dt.tz_localize(None) + pd.to_timedelta(is_day_end.astype(int), unit="D")


def _require_one_order(
    dates: pd.Series, candidates: list[pd.Series], year_first: pd.Series, texts: pd.Series
) -> None:
    # 31/01/24 could always be in 2031, but that rarely makes the rows closer in time.
    is_closer = year_first.max() - year_first.min() < dates.max() - dates.min()
    for other in candidates + [year_first] * is_closer:
        if not other.hasnans and (differs := other != dates).any():
            index = int(differs.argmax())
            raise ForecastError(
                f"the dates fit two orders: {texts[index]!r} could be {dates[index]:%d %B %Y} or "
                f"{other[index]:%d %B %Y}; pass --date-order dmy, mdy or ymd"
            )


def _assemble_dates(fields: pd.DataFrame, order: str) -> pd.Series:
    """Return NaT where the groups of _NUMERIC form no valid time in `order`."""
    year, month, day = (fields[name].astype(float) for name in _ORDERS[order])
    year = year.where(year > 99, year + 1900 + 100 * (year < 69))
    is_valid = year.between(1678, 2261) & month.between(1, 12) & day.between(1, 31)
    days = pd.DataFrame({"year": year, "month": month, "day": day}).where(is_valid)
    dates = pd.to_datetime(days, errors="coerce").dt.as_unit("ns")
    return dates + to_timedelta(compute_seconds(fields))
