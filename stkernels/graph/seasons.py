"""Finds the number of steps in a season that series share."""

from typing import Any, NamedTuple

import numpy as np

from .preparation import is_varying, standardized, without_profile

FEWEST_CYCLES = 3  # to remove a season; it takes one more to find it in the values
_DAY, _WEEK, _YEAR = 86_400, 7 * 86_400, 365.25 * 86_400  # seconds


class Seasons(NamedTuple):
    period: int | None
    week: int | None = None  # seven periods, if they have a profile of their own


def find_seasons(values: np.ndarray, period: int | str | None, times: Any) -> Seasons:
    if period is None or period == "none":
        return Seasons(None)
    if period != "auto":
        longest = len(values) // FEWEST_CYCLES
        if not isinstance(period, int | np.integer) or not 2 <= period <= longest:
            raise ValueError(
                f"period must be auto, none, or from 2 to {longest} steps, "
                f"which is {FEWEST_CYCLES} cycles; not {period!r}"
            )
        return Seasons(int(period))
    found = period_of_times(times) or period_of_values(values)
    if not found or len(values) < FEWEST_CYCLES * 7 * found:
        return Seasons(found)
    days = _mean_autocorrelation(without_profile(values, found))[::found]
    return Seasons(found, 7 * found if days[7] - days[[3, 4, 10, 11]].mean() > 0.03 else None)


def gaps_between(times: Any) -> np.ndarray:
    """In seconds, and none unless `times` is an index of dates."""
    if getattr(getattr(times, "dtype", None), "kind", None) != "M":
        return np.zeros(0)
    return np.asarray((times[1:] - times[:-1]).total_seconds())


def period_of_times(times: Any) -> int | None:
    """A day, or else a week or a year: the first that is several whole steps long."""
    if not len(gaps := gaps_between(times)):
        return None
    step = float(np.median(gaps))
    if not step > 0 or np.abs(gaps / step - 1).max() > 0.15:  # months differ by a tenth
        return None
    for season, slack in (_DAY, 1e-4), (_WEEK, 1e-4), (_YEAR, 0.025):
        period = round(season / step)
        if period > 1 and abs(season / step / period - 1) < slack:
            return period if len(times) >= FEWEST_CYCLES * period else None
    return None


def _mean_autocorrelation(values: np.ndarray) -> np.ndarray:
    steps, varying = len(values), standardized(values[:, is_varying(values)])
    power = np.zeros(steps + 1)
    for column in varying.T:
        clipped = column.clip(-4, 4)
        centred = np.nan_to_num(clipped - np.nanmean(clipped))
        power += np.abs(np.fft.rfft(centred / np.linalg.norm(centred), 2 * steps)) ** 2
    return np.fft.irfft(power)[:steps] / max(varying.shape[1], 1) / (1 - np.arange(steps) / steps)


def period_of_values(values: np.ndarray) -> int | None:
    """The shortest lag at all of whose multiples the series' mean autocorrelation peaks."""
    steps, correlation = len(values), _mean_autocorrelation(values)
    running = np.r_[0, correlation.cumsum()]
    scores = np.zeros(steps // (FEWEST_CYCLES + 1) + 1)
    for period in range(2, len(scores)):
        lags = np.arange(period, 0.8 * steps, period).astype(int)
        # Each peak over the cycle around it, so that a trend counts for nothing.
        first = lags - period // 2
        levels = (running[first + period] - running[first]) / period
        peaks = correlation[lags] - levels
        if (lowest := peaks[:3].min() - 0.03) > 0:
            # Bartlett's variance: slow series have broad peaks by chance.
            memory = np.square(correlation[1 : period // 2] - levels[0]).sum()
            scores[period] = peaks.mean() * (lowest > 2 * np.sqrt((1 + 2 * memory) / steps))
    if scores.max() < 0.03 + 1 / np.sqrt(steps):
        return None
    # A multiple of the period scores as well as it does, and so may a lag close to it.
    shortest = int(np.argmax(scores >= 0.7 * scores.max()))
    return shortest + int(scores[shortest : shortest + shortest // 3 + 1].argmax())
