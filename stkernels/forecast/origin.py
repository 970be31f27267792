"""What a run remembers of its data, in order to know it again."""

import base64
import sys
import zlib
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from .alignment import Signature, find_stop_by_hashes
from .layout import Layout
from .series import Series, fingerprint

MAX_ZONE_DIFFERENCE = pd.Timedelta(hours=26)  # from UTC-12 to UTC+14


@dataclass(frozen=True)
class Origin:
    source: str | None  # the file
    read_with: dict[str, Any]  # the options that were given for it
    rows: int
    fingerprint: str  # of its values
    names: list[list[str] | None]  # of its series and channels
    times: list[str] | None  # the first and the last
    trained_times: list[str] | None  # likewise, of the rows that the weights were fitted to
    trained_signature: str | None = None  # an encoded `Signature` of those rows
    trained_marks: str | None = None  # format 1 has a CRC-32 of each row instead

    @staticmethod
    def of(data: Series, layout: Layout, trained_rows: int) -> "Origin":
        given = {
            entry.name: getattr(data.read_with, entry.name) for entry in fields(data.read_with)
        }
        return Origin(
            data.source,
            {name: value for name, value in given.items() if value not in (None, ())},
            len(data.values),
            fingerprint(data.values),
            [data.names, data.channel_names],
            _ends(data, len(data.values)),
            _ends(data, trained_rows),
            Signature.compute(_select_columns(data, layout)[:trained_rows]).encode(),
        )

    def is_start_of(self, data: Series) -> bool:
        return fingerprint(data.values[: self.rows]) == self.fingerprint

    def is_same(self, data: Series) -> bool:
        # Format 1 has no channel names for a headerless long table.
        names = [data.names, self.names[1] and data.channel_names]
        facts = len(data.values), names, _ends(data, len(data.values))
        return facts == (self.rows, self.names, self.times) and self.is_start_of(data)

    def rows_trained_on(self, data: Series, layout: Layout) -> int:
        """Return the index after the last row of `data` that was trained on, by times or values."""
        stop, stop_range = 0, None
        if self.trained_times and (dates := data.dates) is not None:
            first, last = map(pd.Timestamp, self.trained_times)
            if first.tz is None or dates.tz is None:
                first, last = first.tz_localize(None), last.tz_localize(None)
                dates = dates.tz_localize(None)
            stop = int((dates <= last).sum()) if dates[-1] >= first else 0
            # Times without a zone, or with a wrong one, may be shifted; the values decide.
            earliest, latest = (
                int((dates <= last + sign * MAX_ZONE_DIFFERENCE).sum()) for sign in (-1, 1)
            )
            if not latest or dates[-1] < first - MAX_ZONE_DIFFERENCE:
                return 0
            stop_range = range(earliest, latest + 1 if latest < len(dates) else sys.maxsize)
        values = _select_columns(data, layout)
        if self.trained_signature:
            return max(stop, Signature.decode(self.trained_signature).find_stop(values, stop_range))
        trained_hashes = np.frombuffer(base64.b64decode(self.trained_marks or ""), "<u4")
        hash_stop = find_stop_by_hashes(_hash_rows(values), trained_hashes)
        return max(stop, hash_stop) if stop_range is None or hash_stop in stop_range else stop


def _ends(data: Series, rows: int) -> list[str] | None:
    return None if data.dates is None else [str(data.dates[i]) for i in (0, rows - 1)]


def _select_columns(data: Series, layout: Layout) -> np.ndarray:
    return layout.select(data).reshape(len(data.values), -1)


def _hash_rows(values: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(values.clip(-1e38, 1e38)).astype("<f4")
    return np.array([zlib.crc32(row) for row in rows], "<u4")
