"""The training mean and standard deviation of each series and channel."""

from typing import NamedTuple

import numpy as np
import pandas as pd

CONSTANT_TOLERANCE = 1e-14  # of a series' range, relative to its magnitude


class Scaler(NamedTuple):
    mean: np.ndarray  # [N, C], float64
    deviation: np.ndarray  # 1 where the training values are constant or missing

    @staticmethod
    def fit(values: np.ndarray, pooled: bool = False) -> "Scaler":
        """`values` is [T, N, C]. With `pooled`, all series of a channel share their statistics."""
        samples = values.reshape(-1, values.shape[2]) if pooled else values
        mean, std = compute_moments(samples)
        statistics = mean, np.nan_to_num(std, nan=1)
        return Scaler(*(np.broadcast_to(array, values.shape[1:]).copy() for array in statistics))

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Standardize in float64, so that a large offset does not cancel the variation."""
        standardized = values - self.mean
        standardized /= self.deviation
        return standardized


def compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation along axis 0, ignoring NaN.

    The standard deviation is NaN where the values are constant or all missing.
    """
    is_observed = ~np.isnan(values)
    count = is_observed.sum(axis=0).clip(min=1)
    mean = values.sum(axis=0, where=is_observed) / count
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    is_varying = maximum - minimum > CONSTANT_TOLERANCE * np.abs(mean)
    # Dividing by a power of two is exact, and keeps the squares from underflowing.
    unit = np.ldexp(1.0, np.frexp(np.where(is_varying, maximum - minimum, 1))[1])
    variance = np.square((values - mean) / unit).sum(axis=0, where=is_observed) / count
    return mean, np.where(is_varying, unit * np.sqrt(variance), np.nan)


def fill_gaps(values: np.ndarray, default: np.ndarray | float) -> np.ndarray:
    """Forward-fill NaN along axis 0. Those before a series' first value become `default`."""
    if not np.isnan(values).any():
        return values
    table = pd.DataFrame(values.reshape(len(values), -1), copy=False)
    filled = table.ffill().to_numpy().reshape(values.shape)
    return np.where(np.isnan(filled), default, filled)
