"""Dates that are stored as numbers: 20240131, year and week, serial dates and Unix time."""

import re

import numpy as np
import pandas as pd

from ..steps import DAY, find_step

_WEEK_NAME = re.compile(r"week|woche|^(kw|wk)$", re.IGNORECASE)
_DATE_NAME = re.compile(r"date|datum|fecha|日期", re.IGNORECASE)


def convert_numbers(numbers: pd.Series) -> pd.Index:
    """Return dates if `numbers` and their name fit a known encoding, or else the numbers."""
    if not numbers.hasnans:
        for convert in convert_compact_dates, _convert_serial_dates, _convert_unix_times:
            if (dates := convert(numbers)) is not None:
                return dates
    return pd.Index(numbers)


def convert_compact_dates(numbers: pd.Series) -> pd.DatetimeIndex | None:
    """Convert YYYYWW, YYYYMM, or YYYYMMDD with optional HH, MM and SS."""
    if not (1e5 <= numbers.min() <= numbers.max() < 1e14 and (numbers % 1 == 0).all()):
        return None
    numbers = numbers.astype(np.int64)
    digit_count = len(str(numbers.min()))
    years = numbers // 10 ** (digit_count - 4)
    if digit_count % 2 or not years.between(1800, 2100).all():
        return None
    has_week_name = _WEEK_NAME.search(str(numbers.name))
    counts_weeks = (numbers % 100).max() > 12 and (np.diff(np.unique(numbers)) == 1).sum() > 12
    if digit_count == 6 and (has_week_name or counts_weeks):
        dates = convert_year_weeks(years, numbers % 100)
    else:
        clock_modulus = 10 ** max(digit_count - 8, 0)
        hour_24 = 24 * max(clock_modulus // 100, 1)  # which pandas does not parse
        is_day_end = numbers % clock_modulus == hour_24
        texts = (numbers - hour_24 * is_day_end).astype(str)
        parsed = pd.to_datetime(texts, format="%Y%m%d%H%M%S"[: digit_count - 2], errors="coerce")
        dates = pd.DatetimeIndex(parsed + pd.to_timedelta(is_day_end.astype(int), unit="D"))
    return None if dates.hasnans else dates


def convert_year_weeks(years: pd.Series, weeks: pd.Series) -> pd.DatetimeIndex:
    """Return the first day of each week, or NaT where the year has no such week.

    Weeks are ISO weeks, unless the years with a week 53 are those of epidemiological (MMWR)
    weeks, which start on Sunday. In both calendars week 1 contains 4 January.
    """
    january_4 = pd.to_datetime(pd.DataFrame({"year": years, "month": 1, "day": 4}), errors="coerce")
    candidates = []
    for days_before_monday in 0, 1:
        days = 7 * (weeks - 1) - (january_4.dt.day_of_week + days_before_monday) % 7
        starts = january_4 + pd.to_timedelta(days.where(weeks.between(1, 53)), unit="D")
        is_valid = (starts + pd.Timedelta(days=3)).dt.year == years
        candidates.append(pd.DatetimeIndex(starts.where(is_valid)))
    return min(candidates, key=lambda candidate: np.count_nonzero(candidate.isna()))


def _convert_serial_dates(numbers: pd.Series) -> pd.DatetimeIndex | None:
    """Convert a spreadsheet's days since 1899-12-30, if they cannot be a plain counter."""
    if not 20_000 <= numbers.min() <= numbers.max() <= 80_000:
        return None
    seconds = numbers.to_numpy(float) * DAY
    whole_minutes = 60 * (seconds / 60).round()
    is_rounded = np.abs(seconds - whole_minutes).max() <= 5  # four decimals resolve 8.64 seconds
    if is_rounded and len(np.unique(whole_minutes)) == numbers.nunique():
        seconds = whole_minutes
    gaps = np.diff(np.unique(seconds.round()))
    step = np.median(gaps) if len(gaps) else DAY
    # An hour is 0.041666... days, which no counter steps by; 0.25 and 1 are ambiguous.
    is_day_fraction = step % 60 == 0 and DAY % step == 0 and step % 864 != 0
    is_timestamp = "stamp" in str(numbers.name).lower() and (step <= DAY or step == 7 * DAY)
    dates = pd.Timestamp("1899-12-30") + pd.to_timedelta(seconds.round(), unit="s")
    if is_day_fraction or is_timestamp or _DATE_NAME.search(str(numbers.name)):
        return dates
    # Nor does a counter follow the calendar's months or weekends.
    is_calendar = len(gaps) > 5 and find_step(dates.unique().sort_values())[0].unit != "seconds"
    return dates if is_calendar else None


def _convert_unix_times(numbers: pd.Series) -> pd.DatetimeIndex | None:
    for unit, scale in ("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9):
        if 6e8 * scale <= numbers.min() <= numbers.max() <= 4e9 * scale:
            exact = numbers.astype(np.int64) if (numbers % 1 == 0).all() else numbers
            return pd.DatetimeIndex(pd.to_datetime(exact, unit=unit, utc=True))  # type: ignore[call-overload]
    return None
