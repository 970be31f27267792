"""The step between two rows' times."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

DAY = 86_400  # seconds
MONTH = 30.4 * DAY
JITTER = 0.02  # maximum distance of a time from its grid point, as a fraction of the step

_NOMINAL_SECONDS = {"seconds": 1, "months": MONTH, "month ends": MONTH, "business days": DAY}
_OFFSET_ALIASES = {
    "business days": "B",
    "month ends": "ME",
    "business month starts": "BMS",
    "business month ends": "BME",
    "half-month starts": "SMS",
    "half-month ends": "SME",
    "business hours": "bh",
}


class Step(NamedTuple):
    size: float
    unit: str  # "counts", "seconds", "months", a key of _OFFSET_ALIASES, or a pandas offset alias

    def __str__(self) -> str:
        size, unit = self.size, self.unit
        for name, seconds in ("days", DAY), ("hours", 3600), ("minutes", 60):
            if unit == "seconds" and size % seconds == 0:
                size, unit = size / seconds, name
        return f"{size:g} {unit.removesuffix('s' * (size == 1))}"

    @property
    def offset(self) -> Any:
        if self.unit == "seconds":
            return pd.Timedelta(seconds=self.size)
        if self.unit == "months":
            return pd.DateOffset(months=int(self.size))
        return to_offset(_OFFSET_ALIASES.get(self.unit, self.unit)) * int(self.size)

    @property
    def seconds(self) -> float:
        """The typical duration, since calendar steps vary."""
        if self.unit in _NOMINAL_SECONDS:
            return self.size * _NOMINAL_SECONDS[self.unit]
        return self.size * estimate_duration(self.offset.base).total_seconds()

    def range(self, first: pd.Index, count: int) -> pd.Index:
        """`count` times, from the one in `first` on."""
        if not isinstance(first, pd.DatetimeIndex):
            size = int(self.size) if self.size % 1 == 0 else self.size
            return pd.Index(first[0] + size * np.arange(count))
        # Without the offset, which pandas cannot always name.
        times = pd.date_range(first[0], periods=count, freq=self.offset)
        return pd.DatetimeIndex(times, freq=None)  # type: ignore[arg-type]


def estimate_duration(offset: Any) -> pd.Timedelta:
    """Return the median duration of three consecutive steps of a pandas offset."""
    times = pd.date_range("2001-01-01", periods=4, freq=offset)
    return (times[1:] - times[:-1]).sort_values()[1]


def find_step(times: pd.Index) -> tuple[Step, np.ndarray]:
    """Return the most frequent step of two or more increasing `times`, and their grid indices.

    The index of a time that is off the grid is fractional. A calendar offset such as business
    hours is chosen only if it fits better than a uniform step.
    """
    best = find_uniform_step(times)
    if not isinstance(times, pd.DatetimeIndex) or _measure_misfit(best[1]) == (0, False):
        return best
    units = [*_OFFSET_ALIASES, *([times.freq.base.freqstr] if times.freq else [])]
    candidates = filter(None, (_fit_calendar_unit(times, unit) for unit in units))
    return min([best, *candidates], key=lambda candidate: _measure_misfit(candidate[1]))


def _measure_misfit(indices: np.ndarray) -> tuple[float, bool]:
    """Return the number of grid points without a time, and whether any time is inexact.

    The number is infinite if a time is more than JITTER from the grid.
    """
    max_error = np.abs(indices - indices.round()).max()
    gap_count = np.inf if max_error > JITTER else max(round(indices[-1]) + 1 - len(indices), 0)
    return gap_count, bool(max_error > 1e-9)


def _fit_calendar_unit(times: pd.DatetimeIndex, unit: str) -> tuple[Step, np.ndarray] | None:
    offset = Step(1, unit).offset
    if not all(map(offset.is_on_offset, times[:: len(times) // 50 + 1])):
        return None
    indices = pd.date_range(times[0], times[-1], freq=offset).get_indexer(times)
    if (indices < 0).any():
        return None
    size = _find_mode(np.diff(indices))
    return Step(size, unit), indices / size


def _find_mode(gaps: np.ndarray) -> float:
    sizes, counts = np.unique(gaps[gaps > 0], return_counts=True)
    return float(sizes[counts.argmax()])


def find_uniform_step(times: pd.Index) -> tuple[Step, np.ndarray]:
    """`find_step`, restricted to counts, seconds, months and single business days."""
    unit, offsets = "counts", np.asarray(times)
    if isinstance(times, pd.DatetimeIndex):
        unit, offsets = "seconds", np.asarray((times - times[0]).total_seconds())
        if times.is_normalized or len(set(times[:50].time)) == 1 == len(set(times.time)):
            # Not is_month_end, whose meaning depends on times.freq.
            is_month_end = bool((times.day == times.days_in_month).all())
            if (times.day.nunique() == 1 and times.day[0] <= 28) or is_month_end:
                unit = "month ends" if is_month_end else "months"
                offsets = np.asarray(times.year * 12 + times.month)
            elif _skips_weekends(times):
                days = times.tz_localize(None).to_numpy().astype("datetime64[D]")
                return Step(1, "business days"), np.busday_count(days[0], days)
    offsets = (offsets - offsets[0]).astype(np.float64)
    gaps = np.diff(offsets)
    # Clocks jitter, and a spreadsheet's times are binary fractions of a day.
    is_coarse = unit == "seconds" and np.median(gaps) >= 10
    digits = 0 if is_coarse else 6 - int(np.log10(np.median(gaps)))
    gaps = gaps.round(digits)
    size = _find_mode(gaps)
    if unit == "counts" and size % 1:  # it was written with few digits
        size = float(f"{offsets[-1] / np.round(gaps / size).sum():.7g}")
    return Step(size, unit), offsets / size


def _skips_weekends(days: pd.DatetimeIndex) -> bool:
    gaps = (days[1:] - days[:-1]).days
    return bool(days.day_of_week.max() < 5 and (gaps == 1).mean() >= 0.5 and (gaps > 2).any())
