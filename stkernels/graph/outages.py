"""Detects zeros that stand for a sensor outage. Columns are series, and NaN is missing."""

from typing import NamedTuple

import numpy as np

MIN_RUN_LENGTH = 3
MIN_JUMP_RATIO = 3  # of a jump to or from zero, to the mean absolute first difference
MIN_DISTINCT_VALUES = 5  # a series with fewer is a switch or a setting
MIN_SCHEDULED_FRACTION = 1 / 8  # of the rows; one day in seven exceeds it


class ZeroRuns(NamedTuple):
    starts: np.ndarray
    lengths: np.ndarray
    is_abrupt: np.ndarray  # each adjacent value is far from zero


def compute_min_jump(column: np.ndarray) -> float:
    """Return the magnitude above which a step between a value of `column` and 0 is abrupt."""
    nonzero = column[(column != 0) & ~np.isnan(column)]
    if len(nonzero) < 2:
        return 0.0
    return max(MIN_JUMP_RATIO * np.abs(np.diff(nonzero)).mean(), np.median(np.abs(nonzero)) / 4)


def find_zero_runs(column: np.ndarray) -> ZeroRuns:
    """Return the maximal runs of zeros, as indices into the values of `column` that are not NaN."""
    observed = column[~np.isnan(column)]
    starts, stops = np.flatnonzero(np.diff(np.r_[False, observed == 0, False])).reshape(-1, 2).T
    magnitudes = np.r_[np.inf, np.abs(observed), np.inf]
    jumps = np.minimum(magnitudes[starts], magnitudes[stops + 1])
    return ZeroRuns(starts, stops - starts, jumps > compute_min_jump(observed))


def count_outages(column: np.ndarray) -> int:
    """Return the number of abrupt runs of zeros, or 0 if the zeros of `column` are plausible.

    They are plausible if they are the majority of the values (intermittent demand), are mostly
    approached gradually (counts, solar power), or recur on a schedule (opening hours).
    """
    zero_count, observed = np.count_nonzero(column == 0), column[~np.isnan(column)]
    if not MIN_RUN_LENGTH <= zero_count <= len(observed) / 2:
        return 0
    runs = find_zero_runs(column)
    if (
        runs.lengths[runs.is_abrupt].sum() <= zero_count / 2
        or len(np.unique(observed)) <= MIN_DISTINCT_VALUES
        or (zero_count >= MIN_SCHEDULED_FRACTION * len(observed) and _is_periodic(runs.starts))
    ):
        return 0
    return int(np.count_nonzero(runs.is_abrupt & (runs.lengths >= MIN_RUN_LENGTH)))


def _is_periodic(starts: np.ndarray) -> bool:
    intervals = np.diff(starts)
    if len(intervals) < 4:
        return False
    return bool(np.isclose(intervals, np.median(intervals), rtol=0.1).mean() >= 2 / 3)
