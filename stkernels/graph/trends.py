"""Removes each series' deterministic trend. Columns are series, and NaN is missing.

A shared trend is a confounder: every series' last value is a noisy measurement of it, so
conditioning on the target's own last value does not remove it.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.legendre import legvander

from .preparation import OUTLIER, standardized, without_profile

MIN_SAMPLES = 20
MAX_DEGREE = 40
MAX_LEVEL_SHIFTS = 3
SHIFT_WINDOW = 5  # samples on each side of a candidate level shift
AUTOREGRESSION_ORDER = 4
# Penalties on twice the log-likelihood. On a random walk, each degree gains about 2 by chance.
DEGREE_PENALTY = 4
NONLINEARITY_PENALTY = 12
LEVEL_SHIFT_PENALTY = 30
MIN_SCALE_TREND_GAIN = 16
UNIT_ROOT_CRITICAL_VALUE, UNIT_ROOT_INCREMENT = 20, 5  # the increment is per fitted term
MAX_FIT_COUNT = 3  # each fit excludes the outliers among the previous fit's residuals
MIN_RELATIVE_RESIDUAL = 1e-6  # below this, residuals are rounding errors


class Trend(NamedTuple):
    values: np.ndarray  # [T], with zero mean
    gain: float  # in penalized twice log-likelihood, over no trend


def remove_trends(
    values: np.ndarray, period: int | None, max_degree: int = MAX_DEGREE
) -> np.ndarray:
    """Return standardized `values` [T, N] without the trend in each column's level and scale.

    Trends are fitted jointly with one mean per phase of `period`, which is not removed. A column
    that is exactly its trend becomes NaN.
    """
    return np.stack([_remove_trend(column, period or 1, max_degree) for column in values.T], axis=1)


def _remove_trend(column: np.ndarray, period: int, max_degree: int) -> np.ndarray:
    if np.count_nonzero(~np.isnan(column)) < MIN_SAMPLES:
        return column
    residuals, is_inlier = column, np.zeros(len(column), bool)
    for _ in range(MAX_FIT_COUNT):
        was_inlier, is_inlier = is_inlier, np.abs(standardized(residuals[:, None])[:, 0]) <= OUTLIER
        if np.array_equal(was_inlier, is_inlier):
            break
        inliers = np.where(is_inlier, column, np.nan)
        residuals = column - _fit_trend(inliers, period, max_degree).values
    if np.nanmax(residuals) - np.nanmin(residuals) < MIN_RELATIVE_RESIDUAL:
        return np.full_like(column, np.nan)

    center = np.nanmedian(residuals)
    magnitudes = np.abs(residuals - center)
    floor = max(0.1 * np.nanmedian(magnitudes), MIN_RELATIVE_RESIDUAL)
    log_scale = _fit_trend(np.log(magnitudes + floor), period, max_degree)
    if log_scale.gain < MIN_SCALE_TREND_GAIN:
        return residuals
    return center + (residuals - center) * np.exp(-log_scale.values)


def _fit_trend(column: np.ndarray, period: int, max_degree: int) -> Trend:
    """Fit a line, or a polynomial with level shifts if that leaves stationary residuals."""
    steps, rows = np.arange(len(column)), np.flatnonzero(~np.isnan(column))
    centered = without_profile(column[:, None], period)[:, 0]
    fit_rows = np.flatnonzero(~np.isnan(centered))
    if len(fit_rows) < MIN_SAMPLES:
        return Trend(np.zeros(len(column)), 0)

    def center_by_phase(basis: np.ndarray) -> np.ndarray:
        return without_profile(np.where(np.isnan(column)[:, None], np.nan, basis), period)[fit_rows]

    # A polynomial of degree far above √n oscillates between n equally spaced points.
    max_degree = min(max_degree, int(1.5 * len(fit_rows) ** 0.5), len(fit_rows) // 5)
    # With more degrees than cycles, it would be nearly collinear with the phase means.
    max_degree = max(1, min(max_degree, len(fit_rows) // period))
    times = 2 * (steps.clip(rows[0], rows[-1]) - rows[0]) / np.ptp(rows) - 1
    basis = legvander(times, max_degree)[:, 1:]  # level shifts are prepended
    design, target = center_by_phase(basis), centered[fit_rows]

    def solve_trend(term_count: int, gain: float) -> tuple[Trend, np.ndarray]:
        weights = np.linalg.lstsq(design[:, :term_count], target, rcond=None)[0]
        values = basis[:, :term_count] @ weights
        values = values.clip(values[fit_rows].min(), values[fit_rows].max())  # it diverges in gaps
        residuals = target - design[:, :term_count] @ weights
        return Trend(values - values[rows].mean(), gain), residuals

    trend, _ = solve_trend(*_select_terms(design[:, :1], target, 0))
    previous_gain = -np.inf
    for shift_count in range(MAX_LEVEL_SHIFTS + 1):
        term_count, gain = _select_terms(design, target, shift_count)
        if gain <= previous_gain:
            break
        previous_gain = gain
        candidate, residuals = solve_trend(term_count, gain)
        if _rejects_unit_root(residuals, term_count):
            trend = candidate
        shift = (steps >= fit_rows[_find_level_shift(residuals)])[:, None]
        basis, design = np.c_[shift, basis], np.c_[center_by_phase(shift), design]
    return trend


def _rejects_unit_root(residuals: np.ndarray, term_count: int) -> bool:
    """Test n(1 − ρ), the Dickey-Fuller statistic, which grows with the fit's `term_count`.

    A flexible fit to a stochastic trend leaks future values into the past, so that a child would
    seem to predict its parent. A line does not do so measurably.
    """
    critical_value = UNIT_ROOT_CRITICAL_VALUE + UNIT_ROOT_INCREMENT * term_count
    differences = np.diff(residuals)
    return len(residuals) * (differences @ differences) > 2 * critical_value * (
        residuals @ residuals
    )


def _find_level_shift(residuals: np.ndarray) -> int:
    """Return the index at which the means of the windows before and after it differ most."""
    means = sliding_window_view(residuals, SHIFT_WINDOW).mean(axis=1)
    return SHIFT_WINDOW + int(np.abs(means[SHIFT_WINDOW:] - means[:-SHIFT_WINDOW]).argmax())


def _select_terms(design: np.ndarray, target: np.ndarray, shift_count: int) -> tuple[int, float]:
    """Return how many leading columns of `design` maximize the penalized likelihood, and its gain.

    The noise model is autoregressive, so that slow noise is not taken for a trend.
    """
    windows = sliding_window_view(target, AUTOREGRESSION_ORDER + 1)
    sample_count, regressors = len(windows), design[AUTOREGRESSION_ORDER:]
    table = np.c_[np.ones(sample_count), windows[:, :-1], regressors, windows[:, -1]]
    # This square root of the Gram matrix has the same R factor as `table`, and is much smaller.
    eigenvalues, eigenvectors = np.linalg.eigh(table.T @ table)
    gram_root = (eigenvectors * np.sqrt(eigenvalues.clip(min=0))).T
    # The models are nested, so R's last column gives each one's residual sum of squares.
    squares = np.asarray(np.linalg.qr(gram_root, mode="r"))[AUTOREGRESSION_ORDER + 1 :, -1] ** 2
    log_sums = np.log(np.maximum(squares[::-1].cumsum()[::-1], np.finfo(float).tiny))
    gains = sample_count * (log_sums[0] - log_sums[shift_count + 1 :])
    degrees = np.arange(1, len(gains) + 1)
    gains -= DEGREE_PENALTY * degrees + NONLINEARITY_PENALTY * (degrees > 1)
    best = int(gains.argmax())
    return shift_count + best + 1, float(gains[best]) - LEVEL_SHIFT_PENALTY * shift_count
