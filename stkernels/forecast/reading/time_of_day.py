"""Times of day: clock strings, intervals, and numbers such as 2300."""

import re

import numpy as np
import pandas as pd

from ..steps import DAY
from .zones import split_zone

CLOCK_PATTERN = (
    r"(?P<hour>\d\d?)(?:[:.h](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?)?"
    r"\s*(?P<half>[ap]\.?m\.?)?"
)
INTERVAL_SEPARATOR = r"(?:\s+(?:-|to|bis)\s+|\s*[–—~]\s*)"
# The prefix is how Python and pandas write a timedelta. The lookahead excludes plain numbers.
_CLOCK = re.compile(
    rf"^(?=.*(?::|\..*\.|m))(?:(?P<days>\d+) days?,? )?{CLOCK_PATTERN}$", re.IGNORECASE
)
_INTERVAL_END = re.compile(
    rf"(\d:\d\d(?:\s*[ap]m)?){INTERVAL_SEPARATOR}(?:\d.*)?\d:\d\d.*", re.IGNORECASE
)
_HYPHENATED = re.compile(r"(\d\d?:\d\d(?::\d\d)?)-(\d\d?:\d\d(?::\d\d)?)$")
_SLOT_COUNTS = (24, 48, 96, 144, 288, 1440)  # per day


def _split_start(text: str) -> tuple[str, str]:
    """Return the local time at which `text` starts, as 00:00 in "00:00 - 00:15", and its zone."""
    return split_zone(_INTERVAL_END.sub(r"\1", text))


def strip_suffix(cell: str) -> str:
    """Return `cell` without its zone or the end of its interval."""
    return _split_start(_HYPHENATED.sub(r"\1", cell))[0]


def is_clock(cell: str) -> bool:
    return bool(_CLOCK.match(strip_suffix(cell)))


def split_local_times(texts: pd.Series) -> tuple[pd.Series, pd.Index]:
    """Return the local time and the zone of each of the distinct `texts`, without interval ends."""
    # In 00:00-00:15 the suffix is no UTC offset, because each start has its own.
    if _HYPHENATED.search(texts.iloc[0]):
        pairs = texts.str.extract(_HYPHENATED).dropna().drop_duplicates()
        starts, ends = pairs[0], pairs[1]
        is_chained = len(pairs) > 2 or (len(pairs) == 2 and ends.isin(starts).any())
        if starts.is_unique and ends.is_unique and is_chained:
            texts = texts.str.replace(_HYPHENATED, r"\1", regex=True)
    local_times, zones = zip(*map(_split_start, texts), strict=True)
    return pd.Series(local_times, dtype=object), pd.Index(zones, dtype=object)


def compute_seconds(fields: pd.DataFrame) -> pd.Series:
    """Return seconds since midnight from the groups of CLOCK_PATTERN; NaN if out of range."""
    hour, minute = (fields[name].astype(float).fillna(0) for name in ("hour", "minute"))
    second = fields["second"].fillna("0").astype(str).str.replace(",", ".").astype(float)
    half = fields["half"].fillna("").astype(str).str[:1].str.lower()
    hour = hour.where(half == "", hour % 12 + 12 * (half == "p"))
    return (3600 * hour + 60 * minute + second).where((hour <= 24) & (minute < 60))


def parse_clocks(texts: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return seconds since midnight, or NaN, and the zone of each of the distinct `texts`."""
    local_times, zones = split_local_times(texts)
    fields = local_times.str.extract(_CLOCK)
    seconds = compute_seconds(fields) + DAY * fields["days"].astype(float).fillna(0)
    return seconds.where(fields["hour"].notna()).to_numpy(), zones


def convert_to_seconds(numbers: pd.Series, is_hour: bool) -> np.ndarray | None:
    """Interpret `numbers` as hours, HHMM, HHMMSS, fractions of a day or slot indices.

    Return seconds since midnight, or None if no form fits. `is_hour` says that the column's name
    is that of an hour; otherwise hours and slots must cover the whole day.
    """
    values = numbers.to_numpy(float)
    low, high, is_integer = values.min(), values.max(), bool((values % 1 == 0).all())
    if not low >= 0:
        return None
    if is_hour and high <= 25:  # the day on which daylight saving time ends has 25 hours
        return 3600 * values
    if not is_integer:
        return (DAY * values).round() if high <= 1 else None
    if low <= 1 and (slot_count := high - low + 1) in _SLOT_COUNTS:
        return (values - low) * DAY / slot_count
    if high >= 100 and (values % 100 < 60).all():
        hhmmss = values * 100 if high <= 2400 else values
        hours, minutes = hhmmss // 10_000, hhmmss // 100 % 100
        if hours.max() <= 24 and minutes.max() < 60:
            return 3600 * hours + 60 * minutes + hhmmss % 100
    return None


def to_timedelta(seconds: np.ndarray | pd.Series) -> pd.TimedeltaIndex:
    return pd.to_timedelta((np.asarray(seconds, float) * 1e6).round(), unit="us")
