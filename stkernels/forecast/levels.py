"""Level normalization: keeps a network's inputs in the range that it was trained on."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .layout import Layout
from .options import Options
from .scaler import Scaler, compute_moments, fill_gaps

DRIFT_BLOCK_COUNT = 8
# The fraction of a series' variance between the blocks. docs/accuracy.md has the measurements.
TARGET_DRIFT_THRESHOLD = 0.4
COVARIATE_DRIFT_THRESHOLD = 0.2
MAX_INPUT = 8.0  # in standard deviations; bounds the effect of one series on the others


class Levels(NamedTuple):
    """Statistics of each series and channel, as [N, C] in the scaler's standardized units."""

    is_masked: np.ndarray  # constant or almost empty in training, so hidden from the network
    is_drifting: np.ndarray
    scale: np.ndarray  # the standard deviation within a window if drifting, else 1
    mean: np.ndarray  # the mean, minimum and maximum of the training windows' means
    minimum: np.ndarray
    maximum: np.ndarray

    @staticmethod
    def fit(
        values: np.ndarray,
        training_row_count: int,
        layout: Layout,
        scaler: Scaler,
        options: Options,
        season: int | None,
    ) -> "Levels":
        """`values` is [T, N, C], the training and validation rows. Only `is_drifting` uses both."""
        history, horizon = options.history, options.horizon
        standardized = scaler.transform(values)
        training = standardized[:training_row_count]
        min_count = min(history + horizon, training_row_count / 10)
        is_masked = np.isnan(compute_moments(values[:training_row_count])[1])
        is_masked |= (~np.isnan(training)).sum(axis=0) < min_count
        standardized[:, is_masked] = np.nan
        thresholds = np.full(is_masked.shape, COVARIATE_DRIFT_THRESHOLD)
        thresholds[layout.targets, : layout.outputs] = TARGET_DRIFT_THRESHOLD
        is_drifting = compute_drift_ratio(standardized, season) > thresholds
        residuals = training - _compute_rolling_mean(training, history + horizon, 1)
        scale = np.nan_to_num(np.hypot(*compute_moments(residuals)), nan=1)
        means = _compute_rolling_mean(fill_gaps(training, 0), history, history)[history - 1 :]
        statistics = means.mean(axis=0), means.min(axis=0), means.max(axis=0)
        return Levels(is_masked, is_drifting, np.where(is_drifting, scale, 1), *statistics)


def compute_drift_ratio(values: np.ndarray, season: int | None) -> np.ndarray:
    """Return the fraction of each series' variance that the means of consecutive blocks explain.

    It is near 0 for a stationary or seasonal series, and near 1 for a trend or a random walk.
    """
    mean, std = compute_moments(values)
    # Blocks of whole seasons, so that a season does not count as drift.
    period = season if season and 2 * season <= len(values) else 1
    block_length = period * math.ceil(len(values) / DRIFT_BLOCK_COUNT / period)
    blocks = np.split((values - mean) / std, range(block_length, len(values), block_length))
    sums = np.stack([np.nansum(block, axis=0) for block in blocks])
    counts = np.stack([(~np.isnan(block)).sum(axis=0) for block in blocks])
    return (sums**2 / counts.clip(min=1)).sum(axis=0) / counts.sum(axis=0).clip(min=1)


def _compute_rolling_mean(values: np.ndarray, length: int, min_count: int) -> np.ndarray:
    table = pd.DataFrame(values.reshape(len(values), -1), copy=False)
    return table.rolling(length, min_count).mean().to_numpy().reshape(values.shape)


class LevelNormalizer:
    """Applies `Levels` to batches on a device, without host reads."""

    def __init__(self, levels: Levels, device: torch.device) -> None:
        self.is_drifting = torch.tensor(levels.is_drifting, device=device)
        self.scale, self.mean, self.minimum, self.maximum = (
            torch.tensor(array, dtype=torch.float32, device=device)
            for array in (levels.scale, levels.mean, levels.minimum, levels.maximum)
        )

    def normalize(self, windows: Tensor, shift: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the network's inputs for `windows + shift`, and the offsets that were subtracted.

        `windows` is [B, history, N, C], and the offsets are [B, 1, N, C]. The offset of a drifting
        series is its last value. That of any other is 0 while the window's mean is in the training
        range; outside it, the offset grows continuously until the last value is the training mean.
        """
        level, last = windows.mean(dim=1, keepdim=True), windows[:, -1:]
        excess = level - level.clamp(self.minimum, self.maximum)
        weight = (2 * excess / (level - self.mean)).nan_to_num().clamp(0, 1)
        offset = torch.where(self.is_drifting, last + shift, weight * (last - self.mean))
        return ((windows + shift - offset) / self.scale).clamp(-MAX_INPUT, MAX_INPUT), offset
