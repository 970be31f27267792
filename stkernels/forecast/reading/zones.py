"""UTC offsets and zone abbreviations at the end of a timestamp."""

import re
from datetime import timedelta, timezone

import pandas as pd

from ..errors import ForecastError

_OFFSET = r"(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>[01]?\d)(?::?(?P<minutes>[0-5]\d))?"
_ZONE_SUFFIX = re.compile(
    r"(?P<clock>(?:\d:\d\d|[T ,_]\d\d?(?:[.h]?\d\d){0,2})(?:[.,]\d+)?(?:\s*[ap]\.?m\.?)?)"
    rf"\s*\(?(?P<zone>{_OFFSET}|Z|UTC|GMT|(?-i:[A-Z]{{3,5}}))\)?"
    r"(?:\s*(?:\(.*\)|\[.*\])|\s+[A-Z]{3,5})?$",  # a name after the offset adds nothing
    re.IGNORECASE,
)
# pandas parses no abbreviation but UTC. Ambiguous ones, such as IST, are left out.
_ABBREVIATIONS_BY_HOURS = {
    -10: "HST",
    -9: "AKST",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "MDT",
    -5: "EST CDT",
    -4: "EDT",
    0: "Z UTC GMT WET",
    1: "CET MEZ WEST BST",
    2: "CEST MESZ EET",
    3: "EEST MSK",
    9: "JST KST",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_OFFSETS = {
    name: timedelta(hours=hours)
    for hours, names in _ABBREVIATIONS_BY_HOURS.items()
    for name in names.split()
}


def split_zone(text: str) -> tuple[str, str]:
    """Return the local time in `text`, and its zone or an empty string."""
    match = _ZONE_SUFFIX.search(text)
    return (text[: match.end("clock")], match["zone"].upper()) if match else (text, "")


def apply_zones(local_times: pd.DatetimeIndex, zones: pd.Index) -> pd.DatetimeIndex:
    """Attach each time's zone. Several offsets become UTC, and a time without one becomes NaT.

    The times stay naive if they are whole days, or all have one abbreviation of unknown offset.
    """
    names = set(zones.unique()) - {""}
    if not names or (
        len(local_times) > 1 and (local_times - local_times.normalize()).nunique() == 1
    ):
        return local_times
    offsets = {name: _parse_offset(name) for name in names}
    if names == {"CST", "CDT"}:  # CST alone may be China's
        offsets["CST"] = timedelta(hours=-6)
    if unknown := sorted(name for name, offset in offsets.items() if offset is None):
        if len(names) == 1:
            return local_times
        raise ForecastError(
            f"the UTC offset of the zone {unknown[0]!r} is unknown or ambiguous; "
            "replace the abbreviations with offsets such as +01:00"
        )
    common_offset = next(iter(offsets.values())) if len(set(offsets.values())) == 1 else None
    utc_times = (local_times - pd.to_timedelta(zones.map(offsets))).tz_localize("UTC")
    return utc_times.tz_convert(timezone(common_offset or timedelta(0)))


def _parse_offset(zone: str) -> timedelta | None:
    # Not dateutil, which inverts the sign of GMT+1 as POSIX does.
    if match := re.fullmatch(_OFFSET, zone):
        offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
        return -offset if match["sign"] == "-" else offset
    return _OFFSETS.get(zone)
