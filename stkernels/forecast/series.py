"""Readings in memory, however they came."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .errors import ForecastError
from .options import ReadOptions

MAX_VALUES = 2**30
MAX_MAGNITUDE = 1e100  # squares and their sums stay finite


@dataclass(frozen=True, eq=False)
class Series:
    values: np.ndarray  # [T, N] or [T, N, C], float64; NaN is a missing reading
    names: list[str] | None = None
    times: pd.Index | None = None  # evenly spaced dates, or numbers that count the steps
    shared_unit: bool = False  # true of an array of sensors, but not of a table's columns
    channel_names: list[str] | None = None
    source: str | None = None  # the file that they were read from
    read_with: ReadOptions = ReadOptions()  # noqa: RUF009
    notes: tuple[str, ...] = ()  # what reading did that its user should know
    non_target_columns: tuple[str, ...] = ()  # ids and calendar fields: no default targets

    def __post_init__(self) -> None:
        values = self.values
        if values.ndim not in (2, 3) or values.size == 0:
            raise ForecastError(
                "the data must be [steps, series] or [steps, series, channels], "
                f"not {list(values.shape)}"
            )
        if (too_large := (values > MAX_MAGNITUDE) | (values < -MAX_MAGNITUDE)).any():
            place = np.unravel_index(too_large.argmax(), values.shape)
            name = self.names[place[1]] if self.names else int(place[1])
            raise ForecastError(
                f"series {name!r} is {values[place]} at step {place[0] + 1}; "
                "leave a missing reading empty, or make it NaN"
            )

    @property
    def channels(self) -> np.ndarray:
        """The values as [T, N, C]."""
        return np.atleast_3d(self.values)

    @property
    def dates(self) -> pd.DatetimeIndex | None:
        return self.times if isinstance(self.times, pd.DatetimeIndex) else None


def fingerprint(values: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()


def require_within_limit(count: float) -> None:
    if count > MAX_VALUES:
        raise ForecastError(f"the data has more than the limit of {MAX_VALUES:,} values")
