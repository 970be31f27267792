"""Puts rows on an even grid of times."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ForecastError
from ..missing import blank_markers
from ..options import Reading, ReadOptions
from ..series import Series, require_within_limit
from ..steps import DAY, JITTER, estimate_duration, find_step


class RepeatedTimeError(ForecastError):
    """Rows with the same time and id have different values."""


def on_grid(
    values: np.ndarray, columns: list[str], times: pd.Index, ids: np.ndarray, options: Reading
) -> tuple[np.ndarray, pd.Index | None, tuple[str, ...]]:
    """Rows [R, columns], each with a time and an id from 0, as [T, ids, columns].

    Also gives the grid's times, and notes on what was done.
    """
    codes, distinct = pd.factorize(times, sort=True)
    distinct, repeats = pd.Index(distinct).rename(None), options.repeats
    grid: pd.Index | None
    if options.freq == "none" or len(distinct) == 1:
        grid, places = None if options.freq == "none" else distinct, np.arange(len(distinct))
    elif options.freq and isinstance(distinct, pd.DatetimeIndex):
        (grid, places), repeats = _bins(distinct, options.freq), repeats or "mean"
    else:
        grid, places = _own_grid(distinct)
    steps, count = int(places[-1]) + 1, int(ids.max()) + 1
    require_within_limit(steps * count * values.shape[1])

    slots, notes = places[codes] * count + ids, []
    if len(slots) == steps * count and (np.diff(slots) == 1).all():  # the usual case needs no copy
        return values.reshape(steps, count, -1), grid, ()
    if (is_repeat := pd.Index(slots).duplicated(keep=False)).any():
        if repeats == "mean":
            blank_markers(values[:, :, None], options.missing, columns, None)
        groups = pd.DataFrame(values[is_repeat]).groupby(slots[is_repeat])
        if not repeats and (differs := (groups.max() > groups.min()).any(axis=1)).any():
            raise RepeatedTimeError(
                f"the time {times[slots == differs.idxmax()][0]} is on several rows, whose "
                "readings differ; pass --repeats mean, first or last"
            )
        merged = groups.agg(repeats or "first")
        notes.append(f"{is_repeat.sum()} rows that share a step became {len(merged)}")
    table = np.full((steps * count, values.shape[1]), np.nan)
    table[slots] = values
    if is_repeat.any():
        table[merged.index] = merged
    if skipped := steps - len(np.unique(places)):
        notes.append(f"{skipped} of the {steps} steps have no row, and count as missing")
    return table.reshape(steps, count, -1), grid, tuple(notes)


def _own_grid(times: pd.Index) -> tuple[pd.Index, np.ndarray]:
    if isinstance(times, pd.DatetimeIndex) and times.tz and find_step(times)[0].seconds >= DAY:
        times = times.tz_localize(None)  # days on the local clock, which are not all as long
    step, exact = find_step(times)
    places = exact.round().astype(np.int64)
    resampling = "--freq, as in 5min, D or MS, to average onto even steps, or "
    advice = f"pass {resampling * (step.unit != 'counts')}--freq none to ignore the times"
    if (is_off := np.abs(exact - places) > JITTER).any():
        at = int(is_off.argmax())
        raise ForecastError(
            f"the times are irregular: most are {step} apart, but {times[at]} follows "
            f"{times[at - 1]}; {advice}"
        )
    if places[-1] >= 2 * len(times):
        at = int(np.diff(places).argmax())
        raise ForecastError(
            f"the times are irregular: most steps of {step} have no row, as between {times[at]} "
            f"and {times[at + 1]}; {advice}"
        )
    first = times[:1]
    if isinstance(first, pd.DatetimeIndex) and step.seconds >= 10:
        first += pd.to_timedelta(first.tz_localize(None).round("s") - first.tz_localize(None))
    return step.range(first, int(places[-1]) + 1), places


def _offset(freq: str) -> Any:
    try:
        offset = pd.tseries.frequencies.to_offset(freq)
    except ValueError:
        offset = None
    if offset is None or offset.n < 1:
        raise ForecastError(f"write --freq as in 30s, 5min, h, D, W or MS, not {freq!r}")
    return offset


def _bins(times: pd.DatetimeIndex, freq: str) -> tuple[pd.Index, np.ndarray]:
    offset = _offset(freq)
    step = estimate_duration(offset)
    if (times[-1] - times[0]) / step > 20 * len(times):
        raise ForecastError(
            f"at --freq {freq}, under 5% of the steps from {times[0]} to {times[-1]} have a row; "
            "choose a longer step, or correct the times"
        )
    if step.total_seconds() >= 0.9 * DAY:
        times = times.tz_localize(None)
    # A row that is a moment early belongs to the step that it was meant for.
    nudged = pd.Series(0, times + min(JITTER * step, pd.Timedelta(seconds=1)))
    if isinstance(offset, pd.offsets.BusinessHour):  # which resample does not support
        return _bin_business_hours(pd.DatetimeIndex(nudged.index), offset)
    is_intraday = isinstance(offset, pd.offsets.Tick) and step.days < 1
    sizes = nudged.resample(offset, origin="epoch" if is_intraday else "start_day").size()
    return sizes.index, np.repeat(np.arange(len(sizes)), sizes)


def _bin_business_hours(times: pd.DatetimeIndex, offset: Any) -> tuple[pd.Index, np.ndarray]:
    local_times = times.tz_localize(None)
    hours = pd.date_range(local_times[0].normalize(), local_times[-1], freq=offset.base)
    indices = hours.get_indexer(local_times.floor("h"))
    if (indices < 0).any():
        raise ForecastError(
            f"{times[indices < 0][0]:%Y-%m-%d %H:%M} is outside the business hours of --freq "
            f"{offset.freqstr}, 09:00 to 17:00 on weekdays; pass --freq h, or --freq none"
        )
    indices //= offset.n
    return hours[:: offset.n][indices[0] :].tz_localize(times.tz), indices - indices[0]


def with_start(series: Series, options: ReadOptions) -> Series:
    """Gives times to data that has none."""
    if options.start is None:
        return series
    if series.dates is not None:
        raise ForecastError("the data has its own times, so it takes no --start")
    if options.freq in (None, "none"):
        raise ForecastError("--start needs --freq, as in 5min")
    try:
        start = pd.to_datetime(options.start, format="ISO8601")
    except ValueError as error:
        raise ForecastError(
            f"write --start as in 2024-01-31 or '2024-01-31 13:00', not {options.start!r}"
        ) from error
    offset = _offset(str(options.freq))
    if type(offset) is pd.offsets.Week:  # from the day that was given, and not from Sunday
        offset = pd.offsets.Week(offset.n)
    if not offset.is_on_offset(start):
        raise ForecastError(f"no step of --freq {options.freq} falls on --start {options.start}")
    try:
        return replace(series, times=pd.date_range(start, periods=len(series.values), freq=offset))
    except (ValueError, OverflowError) as error:
        raise ForecastError(f"--start and --freq give times out of range: {error}") from error
